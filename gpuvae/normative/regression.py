"""Voxelwise regression: each voxel's expected value and standard deviation, given covariates."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from torch import Tensor

from gpuvae.normative.samples import Samples, to_tensor

_POOLED_FRACTION = 0.05  # of a voxel's variance, so that nearly constant voxels are not amplified


@dataclass(frozen=True, eq=False)
class VoxelwiseRegression:
    """A fitted voxelwise regression.

    Attributes:
        slopes: (d, n_voxels), a row for each column of the design.
        uncertainty: (d, d), the slopes' covariance in units of the residual variance.
        spread: (n_voxels,), the residual standard deviation. Saved under this name.
        mean: (n_voxels,), the reference group's mean image.
    """

    slopes: Tensor
    uncertainty: Tensor
    spread: Tensor
    mean: Tensor

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def rms_std(self) -> Tensor:
        """The root mean square over voxels of the residual standard deviation."""
        return self.spread.square().mean().sqrt()

    def standardize(self, images: Tensor, design: Tensor) -> Tensor:
        """Return the z maps (n, n_voxels) of images that the regression was not fitted on."""
        leverage = (design @ self.uncertainty * design).sum(dim=1, keepdim=True)
        return (images - design @ self.slopes) * (1 + leverage).rsqrt() / self.spread


def fit_weighted_ridge(
    images: Tensor, design: np.ndarray, penalties: np.ndarray, samples: Samples
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit weighted ridge regression to the reference rows of `images`.

    Args:
        images: (n, n_voxels).
        design: (n, d).
        penalties: (d,).
        samples: The rows' weights and groups.

    Returns:
        The slopes, their uncertainty, and every row's residuals. These are exactly those of a fit
        without the row's group, divided by sqrt(1 + leverage).
    """
    weighted = design.T * samples.weights
    precision = weighted @ design + np.diag(penalties)
    uncertainty = np.linalg.inv(precision)
    slopes = to_tensor(uncertainty @ weighted, images) @ images
    residuals = images.addmm(to_tensor(design, images), slopes, alpha=-1)
    leverage = (design @ uncertainty * design).sum(axis=1)
    for rows in samples.iterate_reference_groups():
        projection = design[rows] @ np.linalg.inv(precision - weighted[:, rows] @ design[rows])
        residuals[rows] += to_tensor(projection @ weighted[:, rows], images) @ residuals[rows]
        leverage[rows] = (projection * design[rows]).sum(axis=1)
    residuals *= to_tensor((1 + leverage[:, None]) ** -0.5, images)
    return slopes, to_tensor(uncertainty, images), residuals


def _compute_regularized_std(variance: Tensor) -> Tensor:
    """Return each voxel's standard deviation, after shrinking `variance` towards its mean."""
    return variance.lerp(variance.mean(), _POOLED_FRACTION).clamp(min=1e-30).sqrt()


def fit_voxelwise_regression(
    images: Tensor, penalties: np.ndarray, samples: Samples
) -> tuple[VoxelwiseRegression, Tensor]:
    """Return the regression of `images` (n, n_voxels), and each row's held-out z map."""
    slopes, uncertainty, z = fit_weighted_ridge(images, samples.design, penalties, samples)
    weights = to_tensor(samples.weights / samples.weights.sum(), images)
    variance = weights @ z.square()
    std = _compute_regularized_std(variance)
    for rows in samples.iterate_reference_groups():
        remainder = (variance - weights[rows] @ z[rows].square()) / (1 - weights[rows].sum())
        z[rows] *= std / _compute_regularized_std(remainder)
    z /= std
    return VoxelwiseRegression(slopes, uncertainty, std, weights @ images), z
