"""The interface that volume and surface spaces share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import pandas as pd

from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.io import flatten_groups, write_atomically
from gpuvae.store.grid import Grid

# Formats with a file for each hemisphere have the keys `left` and `right`.
type Image = nib.Nifti1Image | nib.Cifti2Image | dict[str, Any]


@dataclass(frozen=True, eq=False)
class Space(ABC):
    """A grid and its mask. A row holds the mask's elements in the order of `values[mask]`.

    An element is a voxel, vertex or parcel. `n_voxels` counts any of them.
    """

    grid: Grid | SurfaceGrid
    mask: np.ndarray  # grid.shape, bool
    extra_modalities: tuple["Space", ...] = ()  # the spaces of the modalities after the first
    is_binary: bool = False  # masks are read into this space as 0 and 1, whatever their label
    # grid.shape, float32: what the deformation view registers scans to, if that view is used.
    deformation_template: np.ndarray | None = None

    def get_modality(self, modality_index: int) -> "Space":
        """Return the space of the modality at `modality_index`, where 0 is this one."""
        return (self, *self.extra_modalities)[modality_index]

    @cached_property
    def n_voxels(self) -> int:
        return int(self.mask.sum())

    @cached_property
    def column_indices(self) -> np.ndarray:
        """For each element of the grid, its column in a row, or -1 outside the mask."""
        columns = np.full(self.mask.shape, -1)
        columns[self.mask] = np.arange(self.n_voxels)
        return columns

    def unmask(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` (..., n_voxels) as float32 (*grid.shape, ...), zero outside the mask."""
        values = np.zeros(self.mask.shape + rows.shape[:-1], dtype=np.float32)
        values[self.mask] = rows.T
        return values

    @property
    @abstractmethod
    def element_names(self) -> tuple[str, str]:
        """The singular and plural noun for an element, such as `vertex` and `vertices`."""

    @property
    @abstractmethod
    def coordinates_mm(self) -> np.ndarray:
        """(n_voxels, 3): each element's position, or a parcel's centroid. NaN where unknown."""

    @abstractmethod
    def locate_columns(self, columns: np.ndarray) -> pd.DataFrame:
        """Return a row for each of `columns`, with `x`, `y`, `z` and any other identifiers."""

    @abstractmethod
    def label_clusters(self, is_member: np.ndarray) -> np.ndarray:
        """Number the connected components of `is_member` (n_voxels,) from 1. Others get 0."""

    @property
    @abstractmethod
    def file_suffixes(self) -> tuple[str, ...]:
        """What follows a map's stem in each of its file names, such as `.nii.gz`."""

    @abstractmethod
    def to_image(self, rows: np.ndarray, tr: float | None = None) -> Image:
        """Unmask one row (n_voxels,), or several, to a nibabel image in the input's format.

        Args:
            tr: Makes the rows a time series with this step in seconds, where 0 is unknown.
        """

    @abstractmethod
    def from_image(self, image: Any) -> np.ndarray:
        """Invert `to_image`."""

    @abstractmethod
    def _serialize_rows(self, rows: np.ndarray) -> list[bytes]:
        """Return the content of each file of `to_image(rows)`."""

    @abstractmethod
    def load_image(self, stem: Path) -> np.ndarray:
        """Return the row, or rows, that `save_image` wrote to `stem`."""

    def get_image_paths(self, stem: Path) -> list[Path]:
        """Return the files of the map at `stem`, a path without an extension."""
        return [stem.with_name(stem.name + suffix) for suffix in self.file_suffixes]

    def save_image(self, rows: np.ndarray, stem: Path) -> list[Path]:
        """Write `to_image(rows)` to `get_image_paths(stem)`, each atomically, and return those."""
        paths = self.get_image_paths(stem)
        for path, content in zip(paths, self._serialize_rows(rows), strict=True):
            with write_atomically(path) as partial_path:
                partial_path.write_bytes(content)
        return paths

    @abstractmethod
    def _get_geometry_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that `from_geometry_arrays` needs besides the mask."""

    @classmethod
    @abstractmethod
    def from_geometry_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore the grid and the mask from the result of `to_arrays`."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return every modality's grid, mask and any template as arrays, for `save_arrays`."""
        modality_arrays = flatten_groups(
            {str(index): space.to_arrays() for index, space in enumerate(self.extra_modalities)}
        )
        arrays = self._get_geometry_arrays() | {"space.mask": self.mask}
        if self.is_binary:
            arrays["space.is_binary"] = np.ones(1, dtype=bool)
        if self.deformation_template is not None:
            arrays["space.deformation_template"] = self.deformation_template
        return arrays | modality_arrays
