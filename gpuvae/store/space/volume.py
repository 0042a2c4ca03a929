"""The volume form of a space: the masked voxels of a grid."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip

from gpuvae.store.grid import Grid
from gpuvae.store.space.base import Space

_MARGIN_VOXELS = 2


@dataclass(frozen=True, eq=False)
class VolumeSpace(Space):
    """A voxel grid and its mask. Its maps are .nii.gz files."""

    grid: Grid

    @cached_property
    def margin(self) -> np.ndarray:
        """A boolean volume of the voxels outside the mask that are within two voxels of it."""
        from scipy.ndimage import maximum_filter  # slow to import, and `check` does not need it

        return np.asarray(maximum_filter(self.mask, 2 * _MARGIN_VOXELS + 1) & ~self.mask)

    @property
    def element_names(self) -> tuple[str, str]:
        return "voxel", "voxels"

    @cached_property
    def coordinates_mm(self) -> np.ndarray:
        return nib.affines.apply_affine(self.grid.affine, np.argwhere(self.mask))

    def locate_columns(self, columns: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(self.coordinates_mm[columns].round(1), columns=list("xyz"))

    def label_clusters(self, is_member: np.ndarray) -> np.ndarray:
        """Number the components of `is_member` from 1, connecting voxels that share a face."""
        from scipy.ndimage import label

        return label(self.unmask(is_member))[0][self.mask]

    @property
    def file_suffixes(self) -> tuple[str, ...]:
        return (".nii.gz",)

    def to_image(self, rows: np.ndarray, tr: float | None = None) -> nib.Nifti1Image:
        image = nib.Nifti1Image(self.unmask(rows), self.grid.affine)
        image.header.set_xyzt_units("mm", "sec")
        if tr is not None:
            image.header["pixdim"][4] = tr
        return image

    def from_image(self, image: Any) -> np.ndarray:
        return np.asarray(image.dataobj)[self.mask].T

    def _serialize_rows(self, rows: np.ndarray) -> list[bytes]:
        return [igzip.compress(self.to_image(rows).to_bytes(), mtime=0)]

    def load_image(self, stem: Path) -> np.ndarray:
        return self.from_image(nib.load(self.get_image_paths(stem)[0]))

    def _get_geometry_arrays(self) -> dict[str, np.ndarray]:
        return {"space.affine": self.grid.affine}

    @classmethod
    def from_geometry_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        x, y, z = arrays["space.mask"].shape
        return cls(Grid((x, y, z), arrays["space.affine"]), arrays["space.mask"])
