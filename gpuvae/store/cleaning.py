"""Clean a scan's rows, and split them into a mean, a standard deviation and z-scored frames."""

from dataclasses import dataclass

import numpy as np

from gpuvae.config.recipe import CleanSettings
from gpuvae.store.frame_selection import FrameSelection
from gpuvae.store.temporal_filter import TemporalFilter, build_band_pass, build_regression

_BLOCK_VALUES = 2**18  # each block goes through every step while it is in the cache
_MAX_MATRIX_FRAMES = 400  # up to which one dense product is faster than the recursive filter
_RELATIVE_TOLERANCE = 1e-6  # float32 rounding noise, as a fraction of a voxel's mean


@dataclass(frozen=True, eq=False)
class CleanedScan:
    """A scan as stored: frame t is `mean + deviation * frames[t]`. Every field is per voxel."""

    mean: np.ndarray  # (n_voxels,), float32
    deviation: np.ndarray  # (n_voxels,), float32
    frames: np.ndarray  # (n_frames, n_voxels), float16
    minima: np.ndarray  # (n_voxels,), float32: of the cleaned values, in the file's units
    maxima: np.ndarray  # (n_voxels,), float32
    has_non_finite: np.ndarray  # (n_voxels,), bool: NaN or inf was replaced
    is_constant: np.ndarray  # (n_voxels,), bool: never in a 3D scan

    @property
    def low(self) -> float:
        return float(self.minima.min())

    @property
    def high(self) -> float:
        return float(self.maxima.max())

    @property
    def non_finite_voxels(self) -> int:
        return int(np.count_nonzero(self.has_non_finite))

    @property
    def constant_voxels(self) -> int:
        return int(np.count_nonzero(self.is_constant))


def _build_filter(
    selection: FrameSelection, clean: CleanSettings, tr: float | None
) -> TemporalFilter:
    """Return the filter that detrends, band-passes and regresses the kept frames."""
    frame_count = len(selection.kept_indices)
    if not (tr and (clean.low_pass or clean.high_pass)):
        return build_regression(selection.kept_indices, selection.confounds, clean.detrend)
    band_pass = build_band_pass(selection.kept_indices, selection.confounds, clean, tr)
    if frame_count > _MAX_MATRIX_FRAMES:
        return band_pass
    # Cleaning is linear in time, so cleaning the identity gives its matrix.
    return band_pass(np.eye(frame_count)).astype(np.float32).__matmul__


def find_blank_frames(rows: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that are all zero or NaN, as AFNI writes censored frames."""
    sample = rows[:, :: max(1, rows.shape[1] // 64)]
    candidates = np.flatnonzero(~np.nan_to_num(sample).any(axis=1))
    return np.array([frame for frame in candidates if not np.nan_to_num(rows[frame]).any()], int)


def average_windows(rows: np.ndarray, window: int) -> np.ndarray:
    """Average each `window` consecutive rows. A partial last window is kept."""
    full_length = len(rows) // window * window
    means = rows[:full_length].reshape(-1, window, rows.shape[1]).mean(axis=1)
    return (
        means if full_length == len(rows) else np.vstack([means, rows[full_length:].mean(axis=0)])
    )


def _impute_non_finite(block: np.ndarray) -> np.ndarray:
    """Replace NaN and inf in place with the voxel's mean, or 0. Return which voxels had any."""
    is_finite = np.isfinite(block)
    voxel_means = np.where(is_finite, block, 0).sum(axis=0) / np.maximum(is_finite.sum(axis=0), 1)
    np.copyto(block, voxel_means.astype(np.float32), where=~is_finite)
    return ~is_finite.all(axis=0)


def _clean_single_frame(rows: np.ndarray) -> CleanedScan:
    """Return a 3D scan's `rows` (1, n_voxels) as a mean image, with NaN and inf replaced by 0."""
    is_finite = np.isfinite(rows[0])
    mean = np.where(is_finite, rows[0], np.float32(0)).astype(np.float32, copy=False)
    deviation, frames = np.zeros_like(mean), np.zeros(rows.shape, np.float16)
    extrema = mean.copy()  # a surface's mean is imputed in place
    return CleanedScan(
        mean, deviation, frames, extrema, extrema, ~is_finite, np.zeros_like(is_finite)
    )


def clean_rows(
    rows: np.ndarray, selection: FrameSelection, clean: CleanSettings, tr: float | None
) -> CleanedScan:
    """Filter, window-average and z-score the selected frames of one scan.

    Args:
        rows: (selection.read_frame_count, n_voxels) in the file's units. The result's `frames`
            overwrite this buffer.
        tr: Seconds between frames, or None if unknown.
    """
    if len(selection.kept_indices) == 1:
        return _clean_single_frame(rows[selection.kept_indices])

    import torch  # slow to import, and only needed once voxels are processed

    n_voxels = rows.shape[1]
    temporal_filter = _build_filter(selection, clean, tr)
    mean, deviation, minima, maxima = np.empty((4, n_voxels), dtype=np.float32)
    # Writes to this view never overwrite a block that has not been read yet.
    frames = rows.view(np.float16)[: selection.stored_frame_count, :n_voxels]
    has_non_finite = np.zeros(n_voxels, bool)
    block_width = max(64, _BLOCK_VALUES // len(selection.kept_indices))
    for start in range(0, n_voxels, block_width):
        voxels = slice(start, start + block_width)
        block = rows[selection.kept_indices, voxels].astype(np.float32, copy=False)
        with np.errstate(invalid="ignore"):
            block_mean = block.mean(axis=0)
        if not np.isfinite(block_mean).all():
            has_non_finite[voxels] = _impute_non_finite(block)
            block_mean = block.mean(axis=0)
        block -= block_mean
        block = temporal_filter(block)
        if selection.window > 1:
            block = average_windows(block, selection.window)
        residual_mean = block.mean(axis=0)
        block -= residual_mean
        block_mean += residual_mean
        minima[voxels] = block.min(axis=0) + block_mean
        maxima[voxels] = block.max(axis=0) + block_mean
        std = np.sqrt(np.einsum("tv,tv->v", block, block) / len(block))
        std[std <= _RELATIVE_TOLERANCE * np.abs(block_mean)] = 0
        block *= np.divide(1, std, out=np.zeros_like(std), where=std > 0)
        mean[voxels], deviation[voxels] = block_mean, std
        torch.from_numpy(frames[:, voxels]).copy_(torch.from_numpy(block))  # NumPy's cast is slow
    return CleanedScan(mean, deviation, frames, minima, maxima, has_non_finite, deviation == 0)
