"""Grids in the space of the ICBM152 template. This module does not import torch."""

import nibabel as nib
import numpy as np

_HALF_WIDTH_MM = 78
_ORIGIN_MM = (-114, -72)  # of y and z
_EXTENT_MM = (192, 162)


def build_template_grid(voxel_mm: float) -> tuple[tuple[int, int, int], np.ndarray]:
    """Return the shape and affine of a grid around the template's brain, symmetric about x = 0."""
    x, y, z = (round(extent / voxel_mm) + 1 for extent in (2 * _HALF_WIDTH_MM, *_EXTENT_MM))
    origin = [-(x - 1) / 2 * voxel_mm, *_ORIGIN_MM]
    return (x, y, z), nib.affines.from_matvec(voxel_mm * np.eye(3), origin)
