"""A space is a grid and its mask, in a volume form and a surface form."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.io import extract_group
from gpuvae.store.grid import Grid
from gpuvae.store.space.base import Image, Space
from gpuvae.store.space.surface import SurfaceSpace
from gpuvae.store.space.volume import VolumeSpace

__all__ = ["Image", "Space", "SurfaceSpace", "VolumeSpace", "build_space", "restore_space"]


def build_space(grid: Grid | SurfaceGrid, mask: np.ndarray) -> Space:
    """Return the space of `grid`'s form. The boolean `mask` may be flat."""
    mask = mask.reshape(grid.shape)
    return VolumeSpace(grid, mask) if isinstance(grid, Grid) else SurfaceSpace(grid, mask)


def restore_space(arrays: Mapping[str, np.ndarray]) -> Space:
    """Restore a space from the result of `Space.to_arrays`."""
    form = VolumeSpace if "space.affine" in arrays else SurfaceSpace
    groups = (extract_group(str(index), arrays) for index in itertools.count())
    return replace(
        form.from_geometry_arrays(arrays),
        extra_modalities=tuple(map(restore_space, itertools.takewhile(bool, groups))),
        is_binary="space.is_binary" in arrays,
        deformation_template=arrays.get("space.deformation_template"),
    )
