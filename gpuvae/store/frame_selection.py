"""Select a scan's frames, confound regressors and averaging window before reading its voxels."""

import math
from dataclasses import dataclass

import numpy as np

from gpuvae.cohort.cohort import Scan
from gpuvae.config.recipe import CleanSettings, PrepareSettings
from gpuvae.errors import ScanFileError
from gpuvae.store.fmriprep_confounds import (
    DISPLACEMENT_COLUMN,
    count_regressors,
    find_valid_confounds_file,
    load_regressors,
    read_confounds,
    resolve_confound_strategy,
)
from gpuvae.store.temporal_filter import (
    build_band_pass,
    count_degrees_of_freedom,
    estimate_degrees_of_freedom,
)

MIN_DEGREES_OF_FREEDOM = 8  # with fewer, independent voxels correlate at a mean |r| above 0.29


@dataclass(frozen=True, eq=False)
class FrameSelection:
    """The frames of one scan to read and keep, and how to clean and average them."""

    read_frame_count: int  # from the start of the file
    kept_indices: np.ndarray  # without non-steady-state, scrubbed and censored frames
    window: int  # kept frames that are averaged into one stored frame
    confounds: np.ndarray | None  # (read_frame_count, n_confounds)
    mean_fd: float | None  # millimetres

    @property
    def stored_frame_count(self) -> int:
        """The number of frames after window averaging."""
        return -(-len(self.kept_indices) // self.window)


def _compute_window_size(scan: Scan, prepare: PrepareSettings, clean: CleanSettings) -> int:
    """Return the averaging window in frames, or raise `ScanError` if the TR is unsuitable.

    The TR must be known for `window_seconds` or a filter, and the cutoffs below Nyquist.
    """
    is_in_seconds = prepare.window_seconds and not prepare.window
    if scan.tr is None and (is_in_seconds or clean.low_pass or clean.high_pass):
        setting = "prepare.window_seconds" if is_in_seconds else "A band-pass filter"
        raise ScanFileError(
            scan.path,
            f"{setting} needs the TR, and neither its header nor a sidecar has one, "
            "or its sidecar's VolumeTiming is unevenly spaced. If the frames are evenly spaced, "
            'give it a .json file of the same name with {"RepetitionTime": SECONDS}.',
        )
    if scan.tr and max(clean.low_pass, clean.high_pass) >= 0.5 / scan.tr:
        raise ScanFileError(
            scan.path,
            f"at TR {scan.tr:g} s, clean.low_pass and clean.high_pass must be below "
            f"{0.5 / scan.tr:g} Hz.",
        )
    return max(
        1, round(prepare.window_seconds / scan.tr) if is_in_seconds and scan.tr else prepare.window
    )


def _require_degrees_of_freedom(
    scan: Scan,
    clean: CleanSettings,
    kept_count: int,
    regressor_count: int,
    effective_dof: float = math.inf,
) -> None:
    """Raise ScanError if the counted or the effective degrees of freedom are too few."""
    counted_dof = count_degrees_of_freedom(kept_count, regressor_count, clean, scan.tr)
    if (degrees_of_freedom := min(counted_dof, effective_dof)) >= MIN_DEGREES_OF_FREEDOM:
        return
    steps, fixes = [], []
    if kept_count < scan.header.frames:
        fixes.append("keep more frames (clean.scrub_fd, clean.confounds, prepare.max_frames)")
    if (clean.low_pass or clean.high_pass) and scan.tr:
        steps.append(f"a band of {clean.high_pass:g} to {clean.low_pass or 0.5 / scan.tr:g} Hz")
        fixes.append("widen the band (clean.low_pass, clean.high_pass)")
    if regressor_count:
        steps.append(f"{regressor_count} regressors")
        fixes.append("set clean.confounds=none")
    raise ScanFileError(
        scan.path,
        f"{kept_count} of its {scan.header.frames} frames are kept. After "
        f"{' and '.join(steps) or 'censoring'}, they have {math.floor(degrees_of_freedom)} degrees "
        f"of freedom, and at least {MIN_DEGREES_OF_FREEDOM} are required. Exclude it, or "
        f"{', or '.join(fixes)}.",
    )


def compute_frame_capacity(scan: Scan, prepare: PrepareSettings, clean: CleanSettings) -> int:
    """Return an upper bound on the scan's frames in the store, without reading its voxels.

    Raises:
        ScanError: The settings cannot be applied to this scan, even if no frame is censored.
    """
    if scan.header.frames == 1:
        return 1
    path = find_valid_confounds_file(scan, clean)
    window = _compute_window_size(scan, prepare, clean)
    max_frames = min(scan.header.frames, prepare.max_frames or scan.header.frames)
    counts = count_regressors(path, resolve_confound_strategy(scan, clean)) if path else (0, 0)
    regressor_count, non_steady_count = counts
    if regressor_count or clean.low_pass or clean.high_pass:
        kept_count = min(max_frames, scan.header.frames - non_steady_count)
        _require_degrees_of_freedom(scan, clean, kept_count, regressor_count)
    return -(-max_frames // window)


def _validate_selection(
    scan: Scan, selection: FrameSelection, clean: CleanSettings, is_censored: bool
) -> None:
    """Raise ScanError if cleaning would leave the scan too few frames or degrees of freedom."""
    kept_count = len(selection.kept_indices)
    if kept_count < 2:
        raise ScanFileError(
            scan.path,
            f"{kept_count} of its {scan.header.frames} frames are left after "
            "scrubbing for head motion and dropping blank and non-steady-state frames. Exclude "
            "it, raise clean.scrub_fd, or use clean.confounds=simple instead of scrubbing.",
        )
    regressor_count = 0 if selection.confounds is None else selection.confounds.shape[1]
    is_filtered = clean.low_pass or clean.high_pass
    if is_censored or regressor_count or is_filtered:
        _require_degrees_of_freedom(scan, clean, kept_count, regressor_count)
    if is_filtered and scan.tr:
        band_pass = build_band_pass(selection.kept_indices, selection.confounds, clean, scan.tr)
        effective_dof = estimate_degrees_of_freedom(band_pass, kept_count)
        _require_degrees_of_freedom(scan, clean, kept_count, regressor_count, effective_dof)


def select_frames(
    scan: Scan,
    prepare: PrepareSettings,
    clean: CleanSettings,
    blank_indices: np.ndarray | None = None,
) -> FrameSelection:
    """Return the frames to keep of `scan` and their regressors.

    Args:
        blank_indices: Indices of the frames that were censored to zeros, if those are known.

    Raises:
        ScanError: The confounds cannot be used, or cleaning would leave too few degrees of
            freedom. The latter is not checked in a scan that `clean.max_mean_fd` excludes.
    """
    frame_count = scan.header.frames
    if frame_count == 1:
        return FrameSelection(1, np.zeros(1, dtype=int), 1, None, None)
    is_steady, is_censored = np.ones(frame_count, dtype=bool), np.zeros(frame_count, dtype=bool)
    confounds = mean_fd = None
    if path := find_valid_confounds_file(scan, clean):
        table = read_confounds(path)
        is_steady = ~table.filter(like="non_steady_state").gt(0).any(axis=1).to_numpy()
        if DISPLACEMENT_COLUMN in table and table[DISPLACEMENT_COLUMN].count():
            mean_fd = float(table[DISPLACEMENT_COLUMN][is_steady.cumsum() > 0].mean())
            is_censored |= (table[DISPLACEMENT_COLUMN] > (clean.scrub_fd or math.inf)).to_numpy()
        if (strategy := resolve_confound_strategy(scan, clean)) != "none":
            confounds, sample_mask = load_regressors(path, table, strategy)
            if sample_mask is not None:
                is_censored |= ~np.isin(np.arange(frame_count), sample_mask)
    if blank_indices is not None:
        is_censored[blank_indices] = True
    kept_indices = np.flatnonzero(is_steady & ~is_censored)[: prepare.max_frames or None]
    read_frame_count = (
        int(kept_indices[-1]) + 1 if prepare.max_frames and len(kept_indices) else frame_count
    )
    confounds = None if confounds is None else confounds[:read_frame_count]
    selection = FrameSelection(
        read_frame_count,
        kept_indices,
        _compute_window_size(scan, prepare, clean),
        confounds,
        mean_fd,
    )
    if not (mean_fd and clean.is_motion_excessive(mean_fd)):
        uncensored_count = min(int(is_steady.sum()), prepare.max_frames or frame_count)
        _validate_selection(
            scan, selection, clean, is_censored=len(kept_indices) < uncensored_count
        )
    return selection
