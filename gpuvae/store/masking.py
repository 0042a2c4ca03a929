"""Compute each scan's foreground mask, and compare it with the cohort's."""

from pathlib import Path

import numpy as np

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.image_header import read_header
from gpuvae.cohort.sidecars import find_brain_mask
from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.errors import ScanFileError
from gpuvae.store.grid import Grid
from gpuvae.store.intensity_types import IntensitySummary
from gpuvae.store.nifti_reader import iter_frame_chunks, read_masked_frames
from gpuvae.store.resampling import Resampler, ResamplerCache
from gpuvae.store.space import Space, VolumeSpace, build_space

_INSPECTED_FRAME_COUNT = 3
_FOREGROUND_THRESHOLD = 0.1  # of the robust maximum
_MIN_SIGN_FRACTION = 0.02  # of bright voxels with each sign, in signed data
_MIN_BACKGROUND_FRACTION = 0.6  # of the grid's faces
_MIN_DENSE_FRACTION = 0.1  # of the brain mask; a map that fills less is sparse
_MIN_DICE = 0.5
_MAX_CENTROID_DISTANCE_MM = 20.0


def build_unmasked_space(grid: Grid | SurfaceGrid) -> Space:
    """Return a space whose mask includes every element of `grid`."""
    return build_space(grid, np.ones(grid.shape, dtype=bool))


def read_mask(path: Path, grid: Grid) -> np.ndarray:
    """Read the mask file `path`, resample it to `grid`, and return it as flat booleans."""
    header = read_header(path)
    resampler = Resampler(Grid.from_header(header), VolumeSpace(grid, np.ones(grid.shape, bool)))
    return _threshold_mask(read_masked_frames(header, resampler, 1)[0])


def _threshold_mask(rows: np.ndarray) -> np.ndarray:
    """Return which voxels of the first row exceed half of its maximum."""
    values = np.nan_to_num(rows[0])
    return np.asarray(values > values.max() / 2)


def count_inspected_frames(scan: Scan) -> int:
    """Return the number of frames of `scan` that `compute_foreground` uses."""
    return min(scan.header.frames, _INSPECTED_FRAME_COUNT)


def _read_first_nonblank_frames(scan: Scan) -> np.ndarray:
    """Return the first chunk (n, z, y, x) that is not censored to zeros, in the file's units."""
    header = scan.volume_header
    for chunk in iter_frame_chunks(header, header.frames, count_inspected_frames(scan)):
        if chunk.dtype.kind == "f" and not np.isfinite(chunk).all():
            chunk = np.nan_to_num(chunk, posinf=0, neginf=0)
        if chunk.any():
            break
    return chunk


def _estimate_background(frame: np.ndarray) -> float:
    """Return the constant value on the faces of `frame`, as after z-scoring, or 0 if none."""
    faces = np.concatenate([np.moveaxis(frame, axis, 0)[[0, -1]].ravel() for axis in range(3)])
    if np.count_nonzero(faces) <= _MIN_BACKGROUND_FRACTION * len(faces):
        return 0
    median = np.median(faces)
    is_uniform = (faces == median).mean() > _MIN_BACKGROUND_FRACTION
    return float(median) if is_uniform and median and (frame != median).any() else 0


def compute_foreground(
    scan: Scan, resamplers: ResamplerCache
) -> tuple[np.ndarray, IntensitySummary]:
    """Compute a scan's foreground mask and intensity summary from its first frames.

    The foreground is fMRIPrep's brain mask, or else a threshold. Sparse maps use the threshold.

    Args:
        resamplers: To an unmasked space.

    Returns:
        Booleans (2, n_grid_voxels), the foreground and the nonzero voxels, and the summary.
    """
    frames = _read_first_nonblank_frames(scan)
    background = _estimate_background(frames[0])
    frames = frames - np.float32(background) if background else frames
    rows = resamplers(scan.volume_header)(frames).astype(np.float32, copy=False)
    magnitude = np.abs(rows).max(axis=0)
    foreground = has_data = magnitude > 0
    if not foreground.any():
        return np.stack([foreground, has_data]), IntensitySummary(
            foreground_fraction=0, robust_max=0, is_signed=False, is_binary=False
        )
    maximum = frames.max()
    is_binary = np.count_nonzero(frames) == np.count_nonzero(frames == maximum)
    robust_max = float(maximum if is_binary else np.percentile(magnitude[foreground], 98))
    is_bright = magnitude > _FOREGROUND_THRESHOLD * min(robust_max, float(magnitude.max()))
    negative_fraction = (rows[:, is_bright] < 0).mean()
    is_signed = bool(_MIN_SIGN_FRACTION <= negative_fraction <= 1 - _MIN_SIGN_FRACTION)
    if not is_signed:  # in centred data, such as z maps, a value near zero is still brain
        foreground = is_bright
    if not is_binary and (mask_file := find_brain_mask(scan.volume_header.data_file)):
        header = read_header(mask_file)
        brain = _threshold_mask(read_masked_frames(header, resamplers(header), 1)[0])
        if not brain.any():
            raise ScanFileError(mask_file, "blank within the cohort's grid. Replace it.")
        if scan.header.frames > 1 or has_data[brain].mean() >= _MIN_DENSE_FRACTION:
            foreground = brain
    summary = IntensitySummary(float(foreground.mean()), robust_max, is_signed, bool(is_binary))
    return np.stack([foreground, has_data]), summary


def compute_dice(foreground: np.ndarray, space: Space) -> float:
    """Return the Dice coefficient of the flat mask `foreground` and the mask of `space`."""
    intersection = np.count_nonzero(foreground & space.mask.ravel())
    return float(2 * intersection / (np.count_nonzero(foreground) + space.n_voxels))


def describe_misregistration(foreground: np.ndarray, space: VolumeSpace) -> str:
    """Return why the flat mask `foreground` is misaligned with `space`, or "" if it is aligned."""
    grid = space.grid
    offset = _compute_centroid(foreground.reshape(grid.shape)) - _compute_centroid(space.mask)
    distance = float(np.linalg.norm(offset * grid.voxel_mm))
    max_distance = max(min(_MAX_CENTROID_DISTANCE_MM, grid.extent_mm / 3), *grid.voxel_mm)
    dice = compute_dice(foreground, space)
    if dice >= _MIN_DICE and distance <= max_distance:
        return ""
    return f"its brain overlaps the others' by {dice:.0%} and is centred {distance:.0f} mm away"


def _compute_centroid(mask: np.ndarray) -> np.ndarray:
    """Return the centre of mass of the 3D `mask`, in voxel indices."""
    plane = mask.sum(axis=0, dtype=np.uint16)
    profiles = [np.array(list(map(np.count_nonzero, mask))), plane.sum(axis=1), plane.sum(axis=0)]
    return np.array([profile @ np.arange(len(profile)) / profile.sum() for profile in profiles])
