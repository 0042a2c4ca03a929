"""Non-linear registration of affinely aligned brains to a template, by Thirion's demons."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gpuvae.registration.volumes import (
    apply_axis_matrices,
    build_polynomial_basis,
    solve_weighted_least_squares,
)

_MOMENTUM = 0.5
# In a T1 scan, the edge of the fluid would otherwise outweigh that between grey and white matter.
_CONTRAST_EXPONENT = 3
# Of the template. Without it, a few percent of brightness in white matter is read as volume.
_SATURATION_QUANTILE = 0.85
_SHADING_DEGREE = 1  # a quadratic would also absorb the ventricles' size
_SHADING_GRID_SIZE = 20
_MAX_LOG_GAIN = 1.0
_LEVEL_FLOOR = 1e-3
_GRADIENT_FLOOR = 0.05  # added to the squared gradient, so that noise in flat regions moves nothing
_FOREGROUND_THRESHOLD = 0.25  # of the template's mean nonzero magnitude
_MIN_JACOBIAN = 0.1  # also replaces the negative determinants where a field folds


class Stage(NamedTuple):
    """One resolution level of the optimisation."""

    shrink_factor: int  # of the grid
    image_sigma: float  # in voxels of the full grid
    field_sigma: float  # in voxels of this stage's grid
    step_count: int


STAGES = (Stage(2, 1.0, 0.4, 8), Stage(1, 0.7, 0.6, 8), Stage(1, 0.3, 0.6, 6))


def _build_blur_matrices(sigma: float, like: Tensor) -> list[Tensor]:
    """Return a Gaussian filter matrix for each of the last three axes of `like`.

    Each row sums to 1, so that a constant displacement stays constant at the grid's faces.
    """
    matrices = []
    for size in like.shape[-3:]:
        indices = torch.arange(size, device=like.device)
        distances = (indices[:, None] - indices).abs() / sigma
        # Truncated, since the tails would be denormal floats, which are slow on a CPU.
        weights = torch.where(distances < 4, (-distances.square() / 2).exp(), 0)
        matrices.append(weights / weights.sum(dim=1, keepdim=True))
    return matrices


def _resize_volumes(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate `volumes` (n, c, x, y, z) to `shape`, keeping the corner voxels in place."""
    if tuple(volumes.shape[2:]) == tuple(shape):
        return volumes
    return F.interpolate(volumes, tuple(shape), mode="trilinear", align_corners=True)


def _build_unit_grid(shape: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each voxel's coordinates (3, x, y, z) from -1 to 1, and their spacing (3, 1, 1, 1)."""
    axes = [torch.linspace(-1, 1, size, device=device) for size in shape]
    spacing = torch.tensor([2 / (size - 1) for size in shape], device=device)
    return torch.stack(torch.meshgrid(axes, indexing="ij")), spacing.view(3, 1, 1, 1)


def _sample_volumes(volumes: Tensor, coordinates: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolate `volumes` (n, c, x, y, z) at the unit `coordinates` (n, 3, x, y, z)."""
    # grid_sample takes coordinates in the reverse order of the axes.
    return F.grid_sample(
        volumes.permute(0, 1, 4, 3, 2), coordinates.movedim(1, -1), mode, "border", True
    )


def warp_volumes(volumes: Tensor, displacement: Tensor, mode: str = "bilinear") -> Tensor:
    """Resample `volumes` (n, c, x, y, z) into template space.

    Args:
        displacement: (n, 3, x, y, z), from `register_nonlinear`.
        mode: `bilinear`, or `nearest` for labels.
    """
    identity, spacing = _build_unit_grid(displacement.shape[2:], displacement.device)
    return _sample_volumes(volumes, torch.addcmul(identity, displacement, spacing), mode)


def _compute_gradients(volumes: Tensor) -> Tensor:
    """Return the central differences (..., 3, x, y, z) of `volumes` (..., x, y, z)."""
    return torch.stack(torch.gradient(volumes, dim=(-3, -2, -1)), dim=-4)


def compute_log_jacobian(displacement: Tensor) -> Tensor:
    """Return the log determinant (n, x, y, z) of the Jacobian of `displacement` (n, 3, x, y, z).

    It is positive where a scan's structure is larger than the template's.
    """
    jacobian = _compute_gradients(displacement)
    jacobian.diagonal(dim1=1, dim2=2).add_(1)
    first, second, third = jacobian.unbind(dim=1)
    determinant = (first * torch.linalg.cross(second, third, dim=1)).sum(dim=1)
    return determinant.clamp(min=_MIN_JACOBIAN).log()


def normalize_intensities(volumes: Tensor, template: Tensor) -> Tensor:
    """Scale each of `volumes` (..., x, y, z) to a mean magnitude of 1 in `template`'s brain."""
    magnitudes = template.abs()
    is_foreground = magnitudes > _FOREGROUND_THRESHOLD * magnitudes.sum() / template.count_nonzero()
    totals = (volumes.abs() * is_foreground).sum(dim=(-3, -2, -1), keepdim=True)
    return volumes * torch.where(totals > 0, is_foreground.sum() / totals, 0)


def _fit_shading(volumes: Tensor, template: Tensor) -> Tensor:
    """Return the smooth gain (n, x, y, z) of each of `volumes`, relative to `template`.

    Its logarithm is a polynomial. Voxels that are dark in either image, as in a lesion or an
    enlarged ventricle, have little weight.
    """
    shape = [min(size, _SHADING_GRID_SIZE) for size in template.shape]
    images = torch.cat([volumes, template[None]])[:, None].abs()
    blurred = apply_axis_matrices(images, _build_blur_matrices(1.0, images))
    levels = _resize_volumes(blurred, shape).flatten(1).clamp(min=_LEVEL_FLOOR)
    moving, fixed = levels[:-1], levels[-1]
    weights = torch.minimum(moving, fixed).clamp(max=1) ** 4
    points = _build_unit_grid(shape, volumes.device)[0].flatten(1).T
    basis = build_polynomial_basis(points, _SHADING_DEGREE)
    log_gains = solve_weighted_least_squares(basis, (moving / fixed).log(), weights) @ basis
    log_gains = log_gains.clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN).view(-1, 1, *shape)
    return _resize_volumes(log_gains, template.shape)[:, 0].exp()


def _match_contrast(volumes: Tensor, template: Tensor) -> Tensor:
    """Return `volumes`, then `template`, (n + 1, x, y, z), with equal shading and more contrast."""
    images = normalize_intensities(torch.cat([volumes, template[None]]), template)
    images[:-1] /= _fit_shading(images[:-1], images[-1])
    sample = images[-1, ::2, ::2, ::2].abs()
    ceiling = sample.where(sample > _FOREGROUND_THRESHOLD, torch.nan).nanquantile(
        _SATURATION_QUANTILE
    )
    images = images.sign() * images.abs().fmin(ceiling) ** _CONTRAST_EXPONENT
    return normalize_intensities(images, images[-1])


def _optimize_field(moving: Tensor, fixed: Tensor, field: Tensor, stage: Stage) -> Tensor:
    """Return `field` (n, 3, x, y, z) after the stage's steps. It is in unit coordinates.

    `moving` is (n, 1, x, y, z), and `fixed` (1, 1, x, y, z).
    """
    identity, spacing = _build_unit_grid(fixed.shape[2:], fixed.device)
    blur_matrices = _build_blur_matrices(stage.field_sigma, fixed)
    gradient = _compute_gradients(fixed[:, 0])
    squared_norm = gradient.square().sum(dim=1, keepdim=True) + _GRADIENT_FLOOR
    gradient *= spacing
    previous = field
    for _ in range(stage.step_count):
        extrapolated = torch.lerp(previous, field, 1 + _MOMENTUM)
        residual = fixed - _sample_volumes(moving, extrapolated + identity)
        # The residual in the denominator limits a step to half a voxel, also in a lesion.
        extrapolated.addcmul_(gradient, residual / torch.addcmul(squared_norm, residual, residual))
        previous, field = field, apply_axis_matrices(extrapolated, blur_matrices)
    return field


@torch.no_grad()
def register_nonlinear(
    volumes: Tensor, template: Tensor, stages: Sequence[Stage] = STAGES
) -> Tensor:
    """Register each of `volumes` to `template`. A scan's result does not depend on its batch.

    Args:
        volumes: (n, x, y, z) float32, affinely aligned to `template`, in any intensity scale.
        template: (x, y, z), of the same contrast. Every axis must have at least 2 voxels.
        stages: The resolution levels, in order.

    Returns:
        Displacements (n, 3, x, y, z) in voxels. The template's voxel p is at p + displacement.
    """
    images = _match_contrast(volumes, template)[:, None]
    field = volumes.new_zeros(len(volumes), 3, 2, 2, 2)
    for stage in stages:
        shape = [max(2, -(-size // stage.shrink_factor)) for size in template.shape]
        blurred = apply_axis_matrices(images, _build_blur_matrices(stage.image_sigma, images))
        moving, fixed = _resize_volumes(blurred, shape).split([len(volumes), 1])
        field = _optimize_field(moving, fixed, _resize_volumes(field, shape), stage)
    spacing = _build_unit_grid(template.shape, template.device)[1]
    return _resize_volumes(field, template.shape) / spacing
