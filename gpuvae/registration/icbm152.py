"""The brain-only ICBM152 2009a symmetric template that nilearn ships."""

import functools

import numpy as np
import torch

from gpuvae.registration.template_grid import build_template_grid
from gpuvae.registration.volumes import Volume, interpolate_volume

_WHITE_MATTER_QUANTILE = 0.85


@functools.cache
def load_icbm152(device: torch.device) -> Volume:
    """Return the template at 1 mm, with white matter near 1. Callers must not modify it."""
    from nilearn.datasets import load_mni152_template  # slow to import

    image = load_mni152_template(resolution=1)
    values = np.ascontiguousarray(image.dataobj, np.float32)
    values = values / np.quantile(values[values > 0], _WHITE_MATTER_QUANTILE)
    return Volume(torch.tensor(values, dtype=torch.float32, device=device), image.affine)


def build_template_mask(voxel_mm: float, device: torch.device) -> Volume:
    """Return the template's brain mask, from 0 to 1, on the grid of `build_template_grid`."""
    template = load_icbm152(device)
    shape, affine = build_template_grid(voxel_mm)
    mask = Volume((template.values > 0).float(), template.affine)
    return Volume(interpolate_volume(mask, affine, shape), affine)
