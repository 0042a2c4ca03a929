"""Find where volume scans have data, and which parts of the brain they do not cover."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from gpuvae.cohort.cohort import Scan
from gpuvae.store import intensity_types, masking
from gpuvae.store.grid import Grid, get_canonical_grids
from gpuvae.store.intensity_types import IntensitySummary
from gpuvae.store.plan import REGISTRATION_HINT
from gpuvae.store.resampling import ResamplerCache
from gpuvae.store.space import Space, VolumeSpace

_MIN_SLICE_FRACTION = 0.25  # of the largest slice; a small brain may leave smaller slices blank
_MIN_DEPTH_MM = 15


class _MissingVoxelDetector:
    """Finds the voxels of a brain mask that a scan does not cover."""

    def __init__(self, brain: VolumeSpace) -> None:
        self._mask = brain.mask
        depth = ndimage.distance_transform_edt(np.pad(brain.mask, 1), brain.grid.voxel_mm)
        self._is_deep = depth[1:-1, 1:-1, 1:-1] > _MIN_DEPTH_MM
        self._in_plane_axes = [(1, 2), (0, 2), (0, 1)]
        self._slice_sizes = [brain.mask.sum(axis=axes) for axes in self._in_plane_axes]

    def __call__(self, has_data: np.ndarray, in_view: np.ndarray, is_series: bool) -> np.ndarray:
        """Return a 3D mask of the brain voxels that a scan misses.

        They lie outside its field of view, in blank slices, or in a series' deep blank regions.
        """
        has_data = has_data.reshape(self._mask.shape)
        is_missing = ~in_view.reshape(self._mask.shape)
        for axis, (axes, sizes) in enumerate(
            zip(self._in_plane_axes, self._slice_sizes, strict=True)
        ):
            is_blank_slice = ~has_data.any(axis=axes)
            if (sizes[is_blank_slice] >= _MIN_SLICE_FRACTION * sizes.max()).any():
                np.moveaxis(is_missing, axis, 0)[is_blank_slice] = True
        # In a 3D map, a blank region inside the brain may be anatomy.
        is_blank = self._mask & ~has_data
        if is_series and (is_blank & self._is_deep).any():
            blank_regions = ndimage.binary_opening(is_blank)
            is_missing |= ndimage.binary_propagation(
                blank_regions & self._is_deep, mask=blank_regions
            )
        return np.asarray(is_missing & self._mask)


class VolumeInspector:
    """The volume form of `quality_control.Inspector`, for `scans` resampled to `grid`."""

    misregistration_hint = REGISTRATION_HINT
    missing_description = "in slices that it does not cover"
    min_covered_fraction = 0.0
    count_inspected_frames = staticmethod(masking.count_inspected_frames)
    infer_intensity_type = staticmethod(intensity_types.infer_intensity_type)

    def __init__(self, grid: Grid, scans: Sequence[Scan]) -> None:
        self._grid = grid
        self._scan_grids = dict(zip(scans, get_canonical_grids(scans), strict=True))
        self._resamplers = ResamplerCache(VolumeSpace(grid, np.ones(grid.shape, bool)))

    def compute_foreground(self, scan: Scan) -> tuple[np.ndarray, IntensitySummary]:
        return masking.compute_foreground(scan, self._resamplers)

    def describe_misregistration(self, foreground: np.ndarray, brain: Space) -> str:
        assert isinstance(brain, VolumeSpace)
        return masking.describe_misregistration(foreground, brain)

    def build_missing_detector(self, brain: Space) -> Callable[[Scan, np.ndarray], np.ndarray]:
        detect_missing = _MissingVoxelDetector(VolumeSpace(self._grid, brain.mask))
        get_coverage_mask = functools.cache(lambda grid: grid.compute_coverage_mask(self._grid))
        return lambda scan, has_data: detect_missing(
            has_data, get_coverage_mask(self._scan_grids[scan]), scan.header.frames > 1
        )

    def read_mask(self, path: Path) -> np.ndarray:
        return masking.read_mask(path, self._grid)
