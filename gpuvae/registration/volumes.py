"""3D images as tensors with an affine: separable filtering, regridding and interpolation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_INTENSITY_SAMPLE_SIZE = 50_000
_LANCZOS_RADIUS = 3
_MIN_OVERSAMPLED_MM = 0.75  # bounds the memory of `resample_volume`

type Kernel = Callable[[np.ndarray, float], np.ndarray]


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D image on a device."""

    values: Tensor  # (x, y, z), float32
    affine: np.ndarray  # (4, 4), voxel indices to millimetres

    @property
    def voxel_mm(self) -> np.ndarray:
        return np.asarray(nib.affines.voxel_sizes(self.affine))

    @property
    def world_to_unit_cube(self) -> np.ndarray:
        """(4, 4): millimetres to coordinates in which the field of view spans -1 to 1."""
        shape = np.array(self.values.shape)
        return nib.affines.from_matvec(np.diag(2 / shape), 1 / shape - 1) @ np.linalg.inv(
            self.affine
        )


def to_tensor(array: object, like: Tensor) -> Tensor:
    """Copy a host `array` to a tensor with the device and dtype of `like`."""
    return torch.tensor(np.ascontiguousarray(array), dtype=like.dtype, device=like.device)


def standardize_intensities(scan: Volume) -> Volume:
    """Return `scan` with its background at 0 and its bright tissue near 1, clipped to 0 to 2.

    Non-finite values become 0. So does a constant background that lies amid the tissue's values,
    as that of a z-scored brain does.
    """
    values = scan.values
    sample = values.flatten()[:: values.numel() // _INTENSITY_SAMPLE_SIZE | 1]
    sample = sample[sample.isfinite()]
    corner = values[0, 0, 0]
    others = sample[sample != corner]
    if not len(others):
        return Volume(torch.zeros_like(values), scan.affine)
    lowest, low, high = others.quantile(to_tensor([0.001, 0.05, 0.98], values))
    background = sample.quantile(0.05)
    if len(others) < 0.8 * len(sample) and corner - low > (high - low) / 4:
        background = lowest
        values = torch.where(values == corner, lowest, values)
    else:
        high = torch.where(sample >= sample.mean(), sample, torch.nan).nanquantile(0.98)
    values = (values - background) / (high - background).clamp(min=1e-30)
    return Volume(values.nan_to_num_(0, 0, 0).clamp_(0, 2), scan.affine)


def apply_axis_matrices(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply the last three axes of `values` by one (new size, old size) matrix each."""
    x_matrix, y_matrix, z_matrix = matrices
    values = (x_matrix @ values.flatten(-2)).unflatten(-1, values.shape[-2:])
    return y_matrix @ values @ z_matrix.T


def _compute_gaussian(distances: np.ndarray, sigma: float) -> np.ndarray:
    # Truncated, since the tails would be denormal floats, which slow a CPU many times over.
    return np.exp(-0.5 * (distances / sigma) ** 2) * (np.abs(distances) < 4 * sigma)


def smooth_volumes(values: Tensor, sigma: float) -> Tensor:
    """Blur the last three axes of `values` by a Gaussian of `sigma` voxels, padding with zeros."""
    total = _compute_gaussian(np.arange(-1000, 1001), sigma).sum()
    matrices = [
        to_tensor(_compute_gaussian(indices[:, None] - indices, sigma) / total, values)
        for indices in map(np.arange, values.shape[-3:])
    ]
    return apply_axis_matrices(values, matrices)


def _regrid_volume(
    volume: Volume, origin: np.ndarray, steps: np.ndarray, shape: Sequence[int], kernel: Kernel
) -> Volume:
    """Filter `volume` onto a grid with parallel axes. Voxels outside its field of view are 0.

    Args:
        volume: The source.
        origin: (3,) the new grid's first voxel, in source voxels.
        steps: (3,) its spacing, in source voxels.
        shape: Its shape.
        kernel: Maps distances in mm and the source's voxel size to unnormalised weights.
    """
    matrices = []
    for axis, (size, voxel_mm) in enumerate(zip(volume.values.shape, volume.voxel_mm, strict=True)):
        positions = origin[axis] + steps[axis] * np.arange(shape[axis])[:, None]
        weights = kernel((positions - np.arange(size)) * voxel_mm, voxel_mm)
        is_inside = np.abs(positions - (size - 1) / 2) <= size / 2
        weights = is_inside * weights / np.where(is_inside, weights.sum(axis=1, keepdims=True), 1)
        matrices.append(to_tensor(weights, volume.values))
    affine = volume.affine @ nib.affines.from_matvec(np.diag(steps), origin)
    return Volume(apply_axis_matrices(volume.values, matrices), affine)


def blur_to_cube(
    volume: Volume, centre_mm: np.ndarray, size: int, voxel_mm: float, sigma_mm: float
) -> Volume:
    """Return `volume` blurred by `sigma_mm` on a cube of `size` voxels, along its own axes."""
    steps = voxel_mm / volume.voxel_mm
    centre = nib.affines.apply_affine(np.linalg.inv(volume.affine), centre_mm)

    def compute_weights(distances_mm: np.ndarray, source_mm: float) -> np.ndarray:
        return _compute_gaussian(distances_mm, max(sigma_mm, source_mm / 2))

    return _regrid_volume(
        volume, centre - steps * (size - 1) / 2, steps, [size] * 3, compute_weights
    )


def sample_points(values: Tensor, coordinates: Tensor) -> Tensor:
    """Interpolate `values` (n, x, y, z) linearly at unit-cube `coordinates` (n, ..., 3).

    Returns:
        (n, ...), with 0 outside the field of view.
    """
    grid = coordinates.reshape(len(values), 1, 1, -1, 3)
    sampled = F.grid_sample(values[:, None].permute(0, 1, 4, 3, 2), grid, align_corners=False)
    return sampled.view(coordinates.shape[:-1])


def transform_grid(matrix: np.ndarray, shape: Sequence[int], like: Tensor) -> Tensor:
    """Return (*shape, 3): the (4, 4) `matrix` applied to every voxel index of a grid."""
    x, y, z = (
        to_tensor(np.arange(size)[:, None] * matrix[:3, axis], like)
        for axis, size in enumerate(shape)
    )
    return (x[:, None, None] + y[:, None] + to_tensor(matrix[:3, 3], like)) + z


def interpolate_volume(volume: Volume, affine: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Interpolate `volume` linearly on the grid of `affine` and `shape`."""
    coordinates = transform_grid(volume.world_to_unit_cube @ affine, shape, volume.values)
    return sample_points(volume.values[None], coordinates[None])[0]


def resample_volume(volume: Volume, affine: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Resample `volume` on the grid of `affine` and `shape`, with little blur and no aliasing.

    Linear interpolation alone blurs by an amount that depends on the position between voxels. So
    a Lanczos filter first oversamples the part of `volume` that the grid covers.
    """
    target_mm = float(nib.affines.voxel_sizes(affine).min())
    spacing_mm = np.maximum(np.maximum(volume.voxel_mm, target_mm) / 2, _MIN_OVERSAMPLED_MM)
    steps = spacing_mm / volume.voxel_mm
    corners = nib.affines.apply_affine(
        np.linalg.inv(volume.affine) @ affine,
        np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(shape) - 1),
    )
    last_index = np.array(volume.values.shape) - 1
    start = np.floor(corners.min(axis=0)).clip(0, last_index)
    stop = np.ceil(corners.max(axis=0)).clip(0, last_index)

    def compute_weights(distances_mm: np.ndarray, source_mm: float) -> np.ndarray:
        distances = distances_mm / max(source_mm, target_mm)
        window = np.sinc(distances / _LANCZOS_RADIUS) * (np.abs(distances) < _LANCZOS_RADIUS)
        return np.asarray(np.sinc(distances) * window)

    sizes = np.ceil((stop - start) / steps).astype(int) + 1
    oversampled = _regrid_volume(volume, start, steps, sizes.tolist(), compute_weights)
    return interpolate_volume(oversampled, affine, shape)


def build_polynomial_basis(points: Tensor, degree: int) -> Tensor:
    """Return (n_terms, n): the monomials of `points` (n, 3) up to `degree`, the constant first."""
    x, y, z = points.T
    return torch.stack([x**i * y**j * z**k for i, j, k in list_exponents(degree)])


def list_exponents(degree: int) -> list[tuple[int, ...]]:
    """Return the exponents of x, y and z in each row of `build_polynomial_basis`."""
    return [powers for powers in np.ndindex(*[degree + 1] * 3) if sum(powers) <= degree]


def solve_weighted_least_squares(design: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Fit `targets` (..., n) by `design` (p, n) under `weights` (..., n). Returns (..., p).

    A small ridge keeps the result finite if all weights are 0.
    """
    weighted = design * weights[..., None, :]
    gram = (weighted @ design.T).double()
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-6).add_(1e-6)
    moments = ((weights * targets) @ design.T).double()[..., None]
    return torch.linalg.solve_ex(gram, moments).result[..., 0].float()
