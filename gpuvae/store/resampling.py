"""Resample frames from a file's grid to the masked voxels of a target space."""

import functools
import itertools
import threading

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import csr_array

from gpuvae.cohort.image_header import Header
from gpuvae.store.grid import Grid
from gpuvae.store.space import VolumeSpace

_SIGMA_PER_FWHM = 1 / np.sqrt(8 * np.log(2))
_BLOCK_ROWS = 6
_SPARSITY_SAMPLE_STEP = 997  # prime, so that the sample does not follow the grid's rows
_MAX_SPARSE_FRACTION = 0.1
_MAX_CONCURRENT_BUILDS = 4  # building a resampler takes more memory than resampling a frame
_COINCIDENCE_TOLERANCE = 5e-3  # voxels


def _build_blur_matrix(size: int, sigma: float) -> np.ndarray:
    """Return the (size, size) matrix of a 1D Gaussian blur, with `sigma` in voxels."""
    return np.asarray(
        gaussian_filter1d(np.eye(size), sigma, axis=0) if sigma > 0.05 else np.eye(size)
    )


def _find_neighbours(positions: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (indices, weights) of each position's two neighbours. Weights are 0 out of bounds."""
    is_inside = (positions >= -0.5) & (positions <= size - 0.5)
    positions = positions.clip(0, size - 1)
    lower_indices = np.floor(positions).astype(int)
    fraction = positions - lower_indices
    return [
        (lower_indices, (1 - fraction) * is_inside),
        (np.minimum(lower_indices + 1, size - 1), fraction * is_inside),
    ]


def _build_interpolation_matrix(points: np.ndarray, shape: tuple[int, ...]) -> csr_array:
    """Return the matrix that linearly interpolates an F-ordered array at `points` (n, n_axes)."""
    columns = []
    weights = []
    for corner in itertools.product(*map(_find_neighbours, points.T, shape)):
        columns.append(np.ravel_multi_index([index for index, _ in corner], shape, order="F"))
        weights.append(np.prod([weight for _, weight in corner], axis=0, dtype=np.float32))
    rows = np.tile(np.arange(len(points)), len(columns))
    entries = (np.concatenate(weights), (rows, np.concatenate(columns)))
    return csr_array(entries, shape=(len(points), int(np.prod(shape))))


def binarize(frames: np.ndarray) -> np.ndarray:
    """Return a mask with any foreground label as 0 and 1, and any other image unchanged."""
    values = np.nan_to_num(frames) if frames.dtype.kind == "f" else frames
    background, label = values.min(), values.max()
    if label == 0 or (background, label) == (0, 1):
        return values
    is_foreground = values == label
    is_mask = (is_foreground | (values == background)).all()
    return is_foreground.astype(np.float32) if is_mask else frames


def _find_nonzero_span(is_nonzero: np.ndarray) -> slice:
    """Return the shortest slice that holds every True of the 1D `is_nonzero`, or its first item."""
    indices = np.flatnonzero(is_nonzero).tolist() or [0]
    return slice(indices[0], indices[-1] + 1)


class _BandedMatrix:
    """A banded matrix, stored as small dense blocks."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.nonzero_columns = _find_nonzero_span(matrix.any(axis=0))
        self._size = len(matrix)
        self._matrix = matrix.astype(np.float32)
        row_blocks = (slice(row, row + _BLOCK_ROWS) for row in range(0, len(matrix), _BLOCK_ROWS))
        self._blocks = [(rows, _find_nonzero_span(matrix[rows].any(axis=0))) for rows in row_blocks]

    def multiply(self, values: np.ndarray, offset: int) -> np.ndarray:
        """Multiply `values` along its second-to-last axis, which starts at column `offset`.

        The values for all other columns count as zero.
        """
        product = np.empty((*values.shape[:-2], self._size, values.shape[-1]), np.float32)
        for rows, columns in self._blocks:
            start, stop = max(columns.start, offset), min(columns.stop, offset + values.shape[-2])
            if start < stop:
                band = values[..., start - offset : stop - offset, :]
                np.matmul(self._matrix[rows, start:stop], band, out=product[..., rows, :])
            else:
                product[..., rows, :] = 0
        return product


class Resampler:
    """Maps frames (n, z, y, x), in the file's order, to rows (n, n_voxels) of a space.

    Where the voxels coincide, it only indexes them. Otherwise it blurs against aliasing and by
    `smooth_mm`, and interpolates linearly: axis by axis if the grids are parallel. For a binary
    space, a mask's foreground label becomes 1 first.
    """

    def __init__(self, source: Grid, space: VolumeSpace, smooth_mm: float = 0) -> None:
        self._is_binary = space.is_binary
        to_source = np.linalg.inv(source.affine) @ space.grid.affine
        steps = to_source[:3, :3]
        voxels = np.argwhere(space.mask)
        points = nib.affines.apply_affine(to_source, voxels)
        nearest = points.round().astype(int)
        # The variance that widens a source voxel's box kernel to a target voxel's.
        antialias_variance = np.maximum(np.square(steps).sum(axis=1) - 1, 0) / 12
        sigmas = np.sqrt(antialias_variance + (smooth_mm * _SIGMA_PER_FWHM / source.voxel_mm) ** 2)
        is_coincident = (
            np.abs(points - nearest).max() < _COINCIDENCE_TOLERANCE and sigmas.max() < 0.05
        )
        self._axis_matrices: list[_BandedMatrix] = []
        self._oblique_matrix: csr_array | None = None
        if is_coincident and ((nearest >= 0) & (nearest < source.shape)).all():
            self._gather_indices = np.ravel_multi_index(nearest.T, source.shape, order="F")
            return
        matrices = list(map(_build_blur_matrix, source.shape, sigmas))
        if (np.abs(steps) > 1e-5).sum() == 3:
            target_axes = np.abs(steps).argmax(axis=1)  # indexed by source axis
            box_min = voxels.min(axis=0)  # only the mask's bounding box is computed
            box_max = voxels.max(axis=0)
            for axis, target_axis in enumerate(target_axes):
                indices = np.arange(box_min[target_axis], box_max[target_axis] + 1)
                positions = indices * steps[axis, target_axis] + to_source[axis, 3]
                matrices[axis] = (
                    _build_interpolation_matrix(positions[:, None], (source.shape[axis],))
                    @ matrices[axis]
                )
            x, y, z = (voxels - box_min).T[target_axes]
            shape = [len(matrices[axis]) for axis in (0, 2, 1)]
            self._gather_indices = np.ravel_multi_index((x, z, y), shape)
        else:
            shape = [source.shape[axis] for axis in (1, 2, 0)]
            self._oblique_matrix = _build_interpolation_matrix(points[:, [1, 2, 0]], tuple(shape))
        self._axis_matrices = list(map(_BandedMatrix, matrices))

    def _find_relevant_box(self, frames: np.ndarray) -> list[slice]:
        """Return the ranges of z, y and x outside which `frames` add nothing to any row."""
        sample = frames.ravel()[::_SPARSITY_SAMPLE_STEP]
        if np.count_nonzero(sample) > _MAX_SPARSE_FRACTION * len(sample):
            return [matrix.nonzero_columns for matrix in reversed(self._axis_matrices)]
        is_nonzero = frames != 0
        z_range = _find_nonzero_span(is_nonzero.any(axis=(0, 2, 3)))
        plane = is_nonzero[:, z_range].any(axis=(0, 1))
        return [z_range, *(_find_nonzero_span(plane.any(axis=axis)) for axis in (1, 0))]

    def _blur_and_interpolate(self, frames: np.ndarray, box: list[slice]) -> np.ndarray:
        """Return rows (n, n_voxels) from float32 `frames` (n, z, y, x), cropped to `box`."""
        x_matrix, y_matrix, z_matrix = self._axis_matrices
        n, z, _, x = frames.shape
        frames = y_matrix.multiply(frames, box[1].start)
        frames = z_matrix.multiply(frames.reshape(n, z, -1), box[0].start)
        # This puts the axes in the order (x, z, y).
        frames = x_matrix.multiply(frames.reshape(n, -1, x).swapaxes(1, 2), box[2].start)
        flat = frames.reshape(n, -1)
        if self._oblique_matrix is None:
            return flat.take(self._gather_indices, axis=1)
        return np.asarray(self._oblique_matrix @ flat.T).T

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        if self._is_binary:
            frames = binarize(frames)
        if not self._axis_matrices:
            return frames.reshape(len(frames), -1).take(self._gather_indices, axis=1)
        box = self._find_relevant_box(frames)
        frames = frames[:, *box].astype(np.float32, copy=False)
        with np.errstate(invalid="ignore"):
            rows = self._blur_and_interpolate(frames, box)
        if np.isfinite(rows).all():
            return rows
        is_finite = np.isfinite(frames)
        # Averaging only the finite voxels stops NaN from propagating into the brain.
        non_finite_weight = self._blur_and_interpolate((~is_finite).astype(np.float32), box)
        return self._blur_and_interpolate(np.where(is_finite, frames, 0), box) / np.where(
            non_finite_weight < 0.5, 1 - non_finite_weight, np.nan
        )


class ResamplerCache:
    """An LRU cache of resamplers to one space, keyed by source grid, which most scans share."""

    def __init__(self, space: VolumeSpace, smooth_mm: float = 0) -> None:
        @functools.lru_cache(maxsize=4)
        def build_resampler(shape: tuple[int, int, int], affine: bytes) -> Resampler:
            return Resampler(Grid(shape, np.frombuffer(affine).reshape(4, 4)), space, smooth_mm)

        self._build_resampler = build_resampler
        self._semaphore = threading.Semaphore(_MAX_CONCURRENT_BUILDS)

    def __call__(self, header: Header) -> Resampler:
        """Return the resampler from the grid of `header`."""
        with self._semaphore:
            return self._build_resampler(header.shape, header.affine.tobytes())
