"""Estimate how an image is shifted, rotated and scaled against a template."""

import numpy as np
from scipy.ndimage import gaussian_filter

AFFINE_PARAMETER_COUNT = 12
_GRADIENT_SIGMA_VOXELS = 1.0


def _to_volume(image: np.ndarray, mask: np.ndarray, background: float) -> np.ndarray:
    volume = np.full(mask.shape, background, np.float32)
    volume[mask] = image
    return volume


def _smooth_within_mask(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    weights = gaussian_filter(mask.astype(np.float32), _GRADIENT_SIGMA_VOXELS)
    return gaussian_filter(_to_volume(image, mask, 0), _GRADIENT_SIGMA_VOXELS)[mask] / weights[mask]


def build_affine_estimator(template: np.ndarray, mask: np.ndarray, background: float) -> np.ndarray:
    """Return the matrix that maps an image's difference from `template` to its misalignment.

    It is one Gauss-Newton step of affine registration, so it underestimates displacements of over
    a voxel. A linear gain field and an offset are fitted too, so that a scanner's bias is not read
    as a displacement.

    Args:
        template: (n_voxels,) values in `mask`.
        mask: 3D.
        background: The template's value outside `mask`, or NaN if that is unknown.

    Returns:
        (12, n_voxels) float32. The norm of the 12 parameters is the root mean square displacement
        of the mask's voxels, in voxels.
    """
    voxels = np.argwhere(mask)
    basis = np.linalg.qr(np.c_[np.ones(len(voxels)), voxels])[0].T * np.sqrt(len(voxels))

    def build_regressors(image: np.ndarray) -> np.ndarray:
        padded = np.pad(_to_volume(image, mask, background), 1, constant_values=background)
        gradient = np.nan_to_num(np.array(np.gradient(padded))[:, 1:-1, 1:-1, 1:-1][:, mask])
        motion = (basis[:, None] * gradient).reshape(-1, len(voxels))
        return np.vstack([motion, basis * template, basis[:1]])

    # Smoothed gradients as instruments widen the range of displacements that one step resolves.
    instruments = build_regressors(_smooth_within_mask(template, mask))
    inverse = np.linalg.pinv(instruments @ build_regressors(template).T, 1e-9)
    return (inverse[:AFFINE_PARAMETER_COUNT] @ instruments).astype(np.float32)
