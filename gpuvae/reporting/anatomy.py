"""Choose the anatomical image behind a volume's maps: ICBM152, or the cohort's mean image."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage

from gpuvae.store.grid import Grid
from gpuvae.store.space import VolumeSpace

# `nilearn.datasets` has this path, but is slow to import.
_TEMPLATE_FILE = "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
# TemplateFlow's adult spaces. MNIInfant and MNIPediatricAsym are other brains.
_MNI_ENTITY = re.compile(r"(?<![A-Za-z0-9])space-MNI152")
# The centres of the first and last voxels, in mm, of the grids that normalisation tools write.
_MNI_BOUNDING_BOXES = np.array(
    [
        [[-78, -112, -50], [78, 76, 85]],  # SPM8
        [[-78, -112, -70], [78, 76, 85]],  # SPM12
        [[-90, -126, -72], [90, 90, 108]],  # FSL, CAT12, HCP
        [[-96, -132, -78], [96, 96, 114]],  # ICBM152 2009c, as in fMRIPrep
        [[-98, -134, -72], [98, 98, 116]],  # ICBM152 2009a
    ]
)
_MIN_BRAIN_OVERLAP = 0.9
# Affine-registered IXI gives 0.63, and at most 0.39 after a shift of 6 mm.
_MIN_DETAIL_CORRELATION = 0.5
_DETAIL_SIGMA_MM = 8
_COMPARISON_VOXEL_MM = 4
_MIN_COMPARED_VOXELS = 200


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A background image. Its values are grey levels in (0, 1], and 0 outside the brain."""

    values: np.ndarray  # (x, y, z), float32
    affine: np.ndarray

    @classmethod
    def from_row(cls, space: VolumeSpace, row: np.ndarray) -> "Anatomy":
        """Scale `row` (n_voxels,) to grey levels. A constant row shows the mask."""
        low, high = np.percentile(row, [1, 99.5])
        levels = (row - low) / (high - low) if high > low else np.full(len(row), 0.75)
        return cls(space.unmask(0.2 + 0.8 * levels.clip(0, 1)), space.grid.affine)

    @cached_property
    def corners_mm(self) -> np.ndarray:
        """(8, 3): the corners of the bounding box of the nonzero voxels."""
        (box,) = ndimage.find_objects((self.values > 0).view(np.uint8))
        bounds = [(axis.start, axis.stop - 1) for axis in box]
        return nib.affines.apply_affine(self.affine, np.reshape(np.meshgrid(*bounds), (3, -1)).T)

    def sample(self, positions: Sequence[np.ndarray], affine: np.ndarray) -> np.ndarray:
        """Interpolate the image linearly on a lattice, with 0 beyond its edges.

        Args:
            positions: The lattice's coordinates along each of three axes.
            affine: Maps those coordinates to millimetres.
        """
        matrix, offset = nib.affines.to_matvec(np.linalg.inv(self.affine) @ affine)
        if not np.allclose(matrix, np.diag(np.diag(matrix)), atol=1e-6):
            lattice = np.stack(np.meshgrid(*positions, indexing="ij"), axis=-1)
            voxels = np.moveaxis(lattice @ matrix.T + offset, -1, 0)
            return ndimage.map_coordinates(self.values, voxels, order=1, mode="grid-constant")
        values = self.values  # parallel axes are interpolated one at a time, which is faster
        for axis in sorted(range(3), key=lambda index: len(positions[index])):
            voxels = matrix[axis, axis] * positions[axis] + offset[axis]
            indices = np.floor(voxels).astype(int) + np.array([[0], [1]])
            weights = (
                (1 - np.abs(indices - voxels)) * (indices >= 0) * (indices < values.shape[axis])
            )
            shape = np.where(np.arange(3) == axis, -1, 1)
            lower, upper = (
                values.take(index, axis, mode="clip") * weight.reshape(shape)
                for index, weight in zip(indices, weights.astype(np.float32), strict=True)
            )
            values = lower + upper
        return values


@functools.cache
def load_template() -> Anatomy:
    """Return the brain-only ICBM152 2009a template that nilearn ships, at 1 mm."""
    image: Any = nib.load(str(files("nilearn") / _TEMPLATE_FILE))
    values = np.ascontiguousarray(image.dataobj.get_unscaled())
    return Anatomy(values / np.float32(values.max()), image.affine)


def has_mni_bounding_box(grid: Grid) -> bool:
    """Return whether `grid` spans a standard MNI bounding box, to within a voxel."""
    corners = nib.affines.apply_affine(grid.affine, [(0, 0, 0), np.subtract(grid.shape, 1)])
    errors = np.abs(np.sort(corners, axis=0) - _MNI_BOUNDING_BOXES)
    return bool((errors <= grid.voxel_mm.max() + 0.01).all(axis=(1, 2)).any())


def _compute_brain_overlap(space: VolumeSpace, weights: np.ndarray) -> float:
    """Return the fraction of `weights` in the template's brain, or of that brain in the mask.

    The larger of the two counts, so that both lesion maps and whole heads can reach 1.
    """
    template = load_template()
    positions = [np.arange(size) for size in space.grid.shape]
    is_in_brain = template.sample(positions, space.grid.affine)[space.mask] > 0
    brain_mm3 = np.count_nonzero(template.values)
    return max(
        float(weights[is_in_brain].sum() / max(weights.sum(), 1e-30)),
        float(is_in_brain.sum() * space.grid.voxel_mm.prod() / brain_mm3),
    )


def correlate_with_template(space: VolumeSpace, row: np.ndarray) -> float:
    """Return the absolute correlation of the fine detail of `row` with the template's.

    Only voxels in both brains count, so a similar outline alone does not correlate.
    """
    step = np.maximum(1, _COMPARISON_VOXEL_MM // space.grid.voxel_mm).astype(int)
    strides = tuple(slice(None, None, size) for size in step)
    positions = [np.arange(0, *pair) for pair in zip(space.grid.shape, step, strict=True)]
    template = load_template().sample(positions, space.grid.affine)
    is_compared = ndimage.binary_erosion(space.mask[strides] & (template > 0))
    if is_compared.sum() < _MIN_COMPARED_VOXELS:
        return 0
    sigma = _DETAIL_SIGMA_MM / (step * space.grid.voxel_mm)
    weights = ndimage.gaussian_filter(is_compared.astype(np.float32), sigma)[is_compared]
    first, second = (
        volume[is_compared]
        - ndimage.gaussian_filter(volume * is_compared, sigma)[is_compared] / weights
        for volume in (space.unmask(row)[strides], template)
    )
    return float(abs(first @ second) / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-30))


def find_mni_evidence(
    space: VolumeSpace, mean_image: np.ndarray, file_names: list[str], is_anatomical: bool
) -> str:
    """Return why scans appear to be in MNI152 space, as a clause, or "" if they may not be.

    Either `mean_image` (n_voxels,) shows the template's anatomy, or the `file_names` or the grid
    imply that space and the image lies in the template's brain. A grid is weak evidence, so it
    does not count if the image `is_anatomical`, and can be the background itself.
    """
    if correlate_with_template(space, mean_image) >= _MIN_DETAIL_CORRELATION:
        return "the cohort's mean image matches it"
    if all(map(_MNI_ENTITY.search, file_names)):
        evidence = "the file names give an MNI152 space"
    elif not is_anatomical and has_mni_bounding_box(space.grid):
        evidence = "the scans have a standard MNI grid and lie within its brain"
    else:
        return ""
    overlap = _compute_brain_overlap(space, np.abs(mean_image))
    return evidence if overlap >= _MIN_BRAIN_OVERLAP else ""
