"""Extract the brain from heads that are aligned to a template and corrected for bias."""

import torch
from torch import Tensor

from gpuvae.registration.volumes import smooth_volumes

_TISSUE_RANGE = (0.4, 1.3)  # of white matter's intensity: above fluid and bone, and below fat
_TISSUE_SIGMA_MM = 2.0
_PRIOR_SIGMA_MM = 4.0
_PRIOR_WEIGHT = 1.6
_THRESHOLD = 1.1
_SOFTNESS = 0.05


def estimate_brain_masks(images: Tensor, template_mask: Tensor, voxel_mm: float) -> Tensor:
    """Return (n, x, y, z) soft brain masks, from 0 to 1.

    The template's mask is a prior whose edge moves by up to about 6 mm, to where tissue ends.
    Deeper voxels always count as brain, so ventricles and lesions stay inside the mask.

    Args:
        images: (n, x, y, z), with white matter at 1.
        template_mask: (x, y, z), from 0 to 1.
        voxel_mm: The isotropic voxel size.
    """
    low, high = _TISSUE_RANGE
    margins = torch.minimum(images - low, high - images)
    tissue = smooth_volumes(torch.sigmoid(margins / _SOFTNESS), _TISSUE_SIGMA_MM / voxel_mm)
    prior = smooth_volumes(template_mask, _PRIOR_SIGMA_MM / voxel_mm)
    evidence = tissue + _PRIOR_WEIGHT * prior - _THRESHOLD
    return (evidence / (4 * _SOFTNESS) + 0.5).clamp(0, 1)
