"""Validate and read the confounds files of every fMRIPrep version."""

import functools
import re
import shutil
import tempfile
import threading
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.paths import ACQUISITION_ENTITIES
from gpuvae.config.recipe import CleanSettings
from gpuvae.errors import ScanFileError, format_truncated_list

_WARNINGS_LOCK = threading.Lock()  # catch_warnings is not safe in several threads at once
DISPLACEMENT_COLUMN = "framewise_displacement"

_MOTION_COLUMNS = [f"{motion_type}_{axis}" for motion_type in ("trans", "rot") for axis in "xyz"]
_TISSUE_COLUMNS = ["csf", "white_matter"]
# Each strategy's columns, and its count of regressors besides the cosines and components.
_STRATEGIES = {
    "none": ([], 0),
    "simple": ([*_MOTION_COLUMNS, *_TISSUE_COLUMNS], 26),
    "scrubbing": ([*_MOTION_COLUMNS, *_TISSUE_COLUMNS, DISPLACEMENT_COLUMN, "std_dvars"], 32),
    "compcor": (_MOTION_COLUMNS, 24),
}
# The names before fMRIPrep 1.2.
_LEGACY_COLUMN_NAMES = {axis.upper(): f"trans_{axis}" for axis in "xyz"} | {
    **{f"Rot{axis.upper()}": f"rot_{axis}" for axis in "xyz"},
    "CSF": "csf",
    "WhiteMatter": "white_matter",
    "FramewiseDisplacement": DISPLACEMENT_COLUMN,
    "stdDVARS": "std_dvars",
    "Cosine": "cosine",
    "NonSteadyStateOutlier": "non_steady_state_outlier",
}
_DENOISED_PATTERN = re.compile(
    r"(?<!no)(?<!non|not|pre)(?<!un)(denois|aroma|clean|regress|resid|errts)", re.IGNORECASE
)
# These labels describe the acquisition, as `task-aroma` and `rec-denoised` do.
_ACQUISITION_ENTITY = re.compile(rf"(?:{'|'.join(ACQUISITION_ENTITIES)})-[^_.]+")


def _normalize_column_name(column: str) -> str:
    """Return the current fMRIPrep name of `column`, keeping any numeric suffix."""
    stem = column.strip().rstrip("0123456789")
    return _LEGACY_COLUMN_NAMES.get(stem, stem) + column.strip()[len(stem) :]


@functools.lru_cache(maxsize=8)
def _parse_header(header: bytes) -> list[str]:
    return [
        _normalize_column_name(name) for name in header.decode("utf-8-sig", "replace").split("\t")
    ]


def resolve_confound_strategy(scan: Scan, clean: CleanSettings) -> str:
    """Return `clean.confounds`, with `auto` resolved by whether the scan is named as denoised."""
    if clean.confounds != "auto":
        return clean.confounds
    # Regressors would reintroduce the variance that denoising removed.
    processing = _ACQUISITION_ENTITY.sub("", scan.path.name)
    processing = re.sub(rf"(?<![^\W_]){re.escape(scan.person)}(?![^\W_])", "", processing)
    return "none" if _DENOISED_PATTERN.search(processing) else "simple"


def _require_columns(path: Path, lines: list[bytes], scan: Scan, clean: CleanSettings) -> None:
    """Raise `ScanError` if the last row of the confounds file lacks a value that `clean` needs."""
    names = _parse_header(lines[0])
    last_row = dict(zip(names, lines[-1].strip().split(b"\t"), strict=False))
    strategy = resolve_confound_strategy(scan, clean)
    required_columns, _ = _STRATEGIES[strategy]
    if missing_columns := [
        name for name in required_columns if last_row.get(name, b"n/a") in (b"n/a", b"")
    ]:
        raise ScanFileError(
            path,
            f"the '{strategy}' strategy needs {format_truncated_list(missing_columns)}, "
            "which this file lacks or has only as n/a. Choose another with --set "
            "clean.confounds=STRATEGY, or none.",
        )
    has_displacement = last_row.get(DISPLACEMENT_COLUMN, b"n/a") != b"n/a"
    if (clean.scrub_fd or clean.max_mean_fd) and not has_displacement:
        raise ScanFileError(
            path,
            f"clean.scrub_fd and clean.max_mean_fd need the column {DISPLACEMENT_COLUMN}, "
            "which this file lacks. Add it, or unset those settings.",
        )


def count_regressors(path: Path, strategy: str) -> tuple[int, int]:
    """Return the counts of `strategy`'s regressors and of non-steady-state frames.

    Only the header of the confounds file at `path` is read, so CompCor's components are omitted.
    """
    with path.open("rb") as file:
        names = _parse_header(file.readline())
    cosine_count = sum(name.startswith("cosine") for name in names) if strategy != "none" else 0
    non_steady_count = sum(name.startswith("non_steady_state") for name in names)
    return _STRATEGIES[strategy][1] + cosine_count, non_steady_count


def find_valid_confounds_file(scan: Scan, clean: CleanSettings) -> Path | None:
    """Return the path of the scan's validated confounds file, or None if there is none to use.

    Only the header and the last row are parsed, which keeps `check` fast.

    Raises:
        ScanError: If `clean` needs the file and it is missing, ambiguous, unreadable or incomplete.
    """
    paths = scan.confounds.paths
    is_needed = resolve_confound_strategy(scan, clean) != "none" or clean.scrub_fd
    if not paths:
        if clean.confounds not in ("auto", "none") or clean.scrub_fd:
            raise ScanFileError(
                scan.path,
                "clean.confounds and clean.scrub_fd need fMRIPrep's confounds file "
                "beside the scan. Add it, or unset those settings.",
            )
        return None
    if not is_needed and not (scan.confounds.is_unambiguous and paths[0].exists()):
        return None
    if not scan.confounds.is_unambiguous:
        candidates = format_truncated_list((path.name for path in paths), 3)
        raise ScanFileError(
            scan.path,
            f"cannot tell whether {candidates} holds its confounds. Keep one file, "
            "named as the scan is but ending in _confounds.tsv, or set clean.confounds=none.",
        )
    path = paths[0]
    try:
        lines = path.read_bytes().strip().splitlines()
    except OSError as error:
        raise ScanFileError(
            path,
            f"cannot be read ({error.strerror}). In a DataLad dataset, fetch it with "
            "`datalad get`. Or set clean.confounds=none.",
        ) from error
    if len(lines) - 1 != scan.header.frames:
        if not is_needed:
            return None
        raise ScanFileError(
            path,
            f"expected a row for each of the scan's {scan.header.frames} frames, found "
            f"{max(len(lines) - 1, 0)} rows. Restore the file that fMRIPrep wrote for this scan, "
            "or set clean.confounds=none.",
        )
    _require_columns(path, lines, scan, clean)
    return path


def read_confounds(path: Path) -> pd.DataFrame:
    """Read a confounds file, with legacy column names converted to the current ones."""
    try:
        table = pd.read_csv(path, sep="\t", na_values="n/a", dtype=float)
    except (OSError, ValueError) as error:
        raise ScanFileError(path, f"cannot read these confounds ({error}).") from error
    return table.rename(columns=_normalize_column_name)


def read_mean_displacement(path: Path) -> float:
    """Return the mean framewise displacement in mm, or NaN if absent. Avoids pandas, for speed."""
    header, *lines = path.read_bytes().strip().splitlines() or [b""]
    names = _parse_header(header)
    try:
        column = names.index(DISPLACEMENT_COLUMN)
        return fmean(float(line.split(b"\t", column + 1)[column]) for line in lines[1:])
    except (ValueError, IndexError):
        return np.nan


def _expand_confounds(table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that strategies use, with derivatives and squares added if missing.

    fMRIPrep wrote neither before version 1.4.
    """
    columns = dict(
        table.filter(regex="^(cosine|non_steady|[acw]_comp_cor|std_dvars|frame)").items()
    )
    for name in table.columns.intersection([*_MOTION_COLUMNS, *_TISSUE_COLUMNS]):
        derivative = table[name].diff()
        expansions = {
            name: table[name],
            f"{name}_derivative1": derivative,
            f"{name}_power2": table[name] ** 2,
            f"{name}_derivative1_power2": derivative**2,
        }
        columns |= {key: table.get(key, values) for key, values in expansions.items()}
    return pd.DataFrame(columns)


def load_regressors(
    path: Path, table: pd.DataFrame, strategy: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the nuisance regressors of nilearn's `strategy` for the confounds `table` at `path`.

    Returns:
        The regressors (n_frames, n_regressors), and the indices of the frames that the strategy
        keeps, or None if it keeps all.
    """
    from nilearn.interfaces.fmriprep import load_confounds_strategy  # slow to import

    # nilearn accepts only a scan path, and only with current fMRIPrep naming.
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "sub-1_desc-confounds_timeseries.tsv")
        _expand_confounds(table).to_csv(copy_path, sep="\t", index=False, na_rep="n/a")
        scan_path = str(copy_path.with_name("sub-1_space-MNI_desc-preproc_bold.nii.gz"))
        try:
            if strategy == "compcor":
                shutil.copyfile(path.with_suffix(".json"), copy_path.with_suffix(".json"))
            # With no frame kept, demeaning would turn every regressor into NaN.
            with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
                regressors, sample_mask = load_confounds_strategy(scan_path, strategy, demean=False)
        except (ValueError, KeyError, OSError) as error:
            raise ScanFileError(
                path,
                f"the '{strategy}' strategy cannot use these confounds ({error}). Choose "
                "another with --set clean.confounds=STRATEGY, or none.",
            ) from error
    if incomplete_columns := list(regressors.columns[regressors.isna().any()]):
        raise ScanFileError(
            path,
            f"n/a below the first row of {format_truncated_list(incomplete_columns)}. "
            "Restore fMRIPrep's file.",
        )
    return regressors.to_numpy(dtype=float), sample_mask
