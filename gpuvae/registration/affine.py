"""Robust affine alignment of heads or brains to a brain-only reference image.

A search by FFT over translations, for several rotations and sizes, proposes starting points.
Inverse compositional Gauss-Newton steps refine them from coarse to fine. The intensity model has
a smooth gain, which absorbs bias fields, and robust weights, which discount lesions.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional as F

from gpuvae.registration.volumes import (
    Volume,
    blur_to_cube,
    build_polynomial_basis,
    interpolate_volume,
    sample_points,
    smooth_volumes,
    solve_weighted_least_squares,
    to_tensor,
    transform_grid,
)

_CUBE_MM = 288  # holds a brain wherever it lies in a head with a neck
_RADIUS_MM = 70.0  # the unit of length of the parameters, which conditions the normal equations
_RIM_FRACTION = 0.2  # of the blurred mask: adds the dark rim around the brain to the fitted region
# The search.
_SEARCH_VOXEL_MM = 9.0
_SEARCH_SCALES = (0.7, 0.82, 0.95)
_CANDIDATE_COUNT = 12
_FEATURE_WEIGHT = 4  # against the correlation of the intensities
_FEATURE_SIGMA_MM = 7.0
_FEATURE_SATURATION = 0.1
# The steps.
_RELAXATION = 1.6  # a scan matches the reference's gradients only in part, so steps fall short
_MAX_STEP = 0.12  # of any parameter
_CAUCHY_WIDTH = 2.5  # in mean absolute residuals
_EDGE_PENALTY = 10.0
# Lesions: regions in which deep tissue is much darker than the reference.
_LESION_RATIO = 0.58
_DEPTH_SIGMA_MM = 7.0
_LESION_SIGMA_MM = 8.0
_MAX_DARK_FRACTION = 0.4


@dataclass(frozen=True)
class _Schedule:
    voxel_mm: float
    sigma_mm: float
    step_count: int
    # Without limits, a scan with a large lesion fits best when its transform collapses.
    max_scaling: float
    max_distortion: float
    survivor_count: int  # of the candidates


_SCHEDULES = (
    _Schedule(9, 3.5, 10, 0.1, 0.04, 2),
    _Schedule(6, 2.5, 8, 0.08, 0.08, 1),
    _Schedule(4, 1.8, 8, 0.05, 0.05, 1),
)


def _build_generators() -> np.ndarray:
    """Return (12, 4, 4): 3 translations, 3 rotations, 1 scaling, 2 stretches and 3 shears."""
    generators = np.zeros((12, 4, 4))
    for axis, (row, column) in enumerate([(1, 2), (2, 0), (0, 1)]):
        generators[axis, axis, 3] = _RADIUS_MM
        generators[3 + axis, [row, column], [column, row]] = -1, 1
        generators[9 + axis, [row, column], [column, row]] = 1
    generators[6:9, range(3), range(3)] = [[1, 1, 1], [1, -1, 0], [0, 1, -1]]
    return generators


def _build_upright_rotations() -> np.ndarray:
    """Return (n, 3, 3): the rotations of a head in a scanner, where pitch varies most."""
    angles = [(pitch, 0, 0) for pitch in (-40, -20, 0, 20, 40)]
    angles += itertools.product((-20, 15), (-18, 18), (-18, 18))
    return np.asarray(Rotation.from_euler("xyz", angles, degrees=True).as_matrix())


# At a coarse level, the top of the brain can lock onto the scalp. These restart from inside it.
_RESTARTS = np.stack([np.eye(4), nib.affines.from_matvec(np.diag([1, 1, 0.92]), [0, 0, -6])])
UPRIGHT_ROTATIONS = _build_upright_rotations()
# The icosahedral group spreads evenly, and the octahedral one holds the exchanges of axes.
ALL_ROTATIONS = np.concatenate([Rotation.create_group(name).as_matrix() for name in "IO"])


def _extract_features(values: Tensor, voxel_mm: float) -> Tensor:
    """Return the saturated local contrast of `values`, which is 0 in air and inside lesions."""
    local_mean = smooth_volumes(values, _FEATURE_SIGMA_MM / voxel_mm)
    floor = 0.1 * values.amax(dim=(-3, -2, -1), keepdim=True) + 1e-12
    return torch.tanh((values - local_mean) / (local_mean + floor) / _FEATURE_SATURATION)


class _Level:
    """The reference at one resolution, as points in mm from its centre."""

    def __init__(self, reference: Volume, centre_mm: np.ndarray, schedule: _Schedule) -> None:
        self.schedule = schedule
        voxel_mm = schedule.voxel_mm / 2  # oversampled, for accurate gradients
        size = 4 * int(_CUBE_MM * 0.8 / voxel_mm / 4) + 1
        mask = Volume((reference.values > 0).float(), reference.affine)
        self.image, self.mask = (
            blur_to_cube(volume, centre_mm, size, voxel_mm, schedule.sigma_mm)
            for volume in (reference, mask)
        )
        values = self.image.values
        to_centred = nib.affines.from_matvec(np.eye(3), -centre_mm) @ self.image.affine
        is_selected = torch.zeros_like(values, dtype=torch.bool)
        is_selected[::2, ::2, ::2] = self.mask.values[::2, ::2, ::2] > _RIM_FRACTION
        points = transform_grid(to_centred, values.shape, values)[is_selected]
        self.points = F.pad(points, (0, 1), value=1.0)
        values = values / values[is_selected].mean()
        gradients = torch.stack(torch.gradient(values), dim=-1)[is_selected]
        gradients = gradients @ to_tensor(np.linalg.inv(to_centred[:3, :3]), values)
        self.generators = to_tensor(_build_generators(), values)
        limits = [np.inf] * 6 + [schedule.max_scaling] + [schedule.max_distortion] * 5
        self.limits = to_tensor(limits, values)
        derivatives = torch.einsum("ni,pij,nj->np", gradients, self.generators[:, :3], self.points)
        self.values = values[is_selected]
        self.features = Volume(_extract_features(values, voxel_mm), self.image.affine)
        self.point_features = self.features.values[is_selected]
        indices = is_selected[::2, ::2, ::2].nonzero()
        indices -= indices.amin(dim=0)
        self.box_shape = (indices.amax(dim=0) + 1).tolist()
        self.box_indices = indices[:, 2] + self.box_shape[2] * (
            indices[:, 1] + self.box_shape[1] * indices[:, 0]
        )
        depth = smooth_volumes(self.mask.values, _DEPTH_SIGMA_MM / voxel_mm)[is_selected]
        self.is_deep = ((depth > 0.8) & (self.values > 0.9)).float()
        self.deep_density = self._smooth_points(self.is_deep).clamp(min=1e-4)
        # Marrow and scalp may be bright where the reference is 0, so such residuals count less.
        self.edge_penalties = _EDGE_PENALTY * (1 - self.mask.values[is_selected])
        gain_basis = build_polynomial_basis(points / _RADIUS_MM, 2)
        gain_basis[1:] -= gain_basis[1:].mean(dim=1, keepdim=True)
        offset = torch.ones_like(self.values)[None]
        self.design = torch.cat([derivatives.T, gain_basis * self.values, offset])

    def _smooth_points(self, values: Tensor) -> Tensor:
        """Blur `values` (..., n_points) in space."""
        box = values.new_zeros(*values.shape[:-1], math.prod(self.box_shape))
        box[..., self.box_indices] = values
        sigma = _LESION_SIGMA_MM / self.schedule.voxel_mm
        box = smooth_volumes(box.unflatten(-1, self.box_shape), sigma)
        return box.flatten(-3).index_select(-1, self.box_indices)

    def _weigh_lesions(self, sampled: Tensor) -> Tensor:
        """Return weights that are 0 in and around large dark regions of the brain.

        A lesion that reaches the cortex would otherwise pull the outline inwards.
        """
        level = (sampled.square() * self.is_deep).sum(dim=-1, keepdim=True) / (
            (sampled * self.is_deep) @ self.values[:, None] + 1e-6
        )
        is_dark = torch.sigmoid((_LESION_RATIO * level * self.values - sampled) / 0.05)
        dark_fraction = self._smooth_points(is_dark * self.is_deep) / self.deep_density
        return (1 - dark_fraction / _MAX_DARK_FRACTION).clamp(min=0).square()

    def refine(
        self, scans: Sequence[Volume], cubes: Sequence[Volume], transforms: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Refine `transforms` (n_scans, n_candidates, 4, 4), from centred reference mm to scan mm.

        Returns:
            The transforms, and (n_scans, n_candidates) how well each fits.
        """
        values = torch.stack([cube.values for cube in cubes])
        to_cube, to_scan = (
            to_tensor([volume.world_to_unit_cube[None, :3] for volume in volumes], values)
            for volumes in (cubes, scans)
        )
        total = torch.zeros_like(self.limits)
        robust_weights = torch.ones_like(self.values)
        for _ in range(self.schedule.step_count):
            sampled = sample_points(values, self.points @ (to_cube @ transforms).mT)
            sampled = sampled / sampled.mean(dim=-1, keepdim=True).clamp(min=1e-6)
            is_in_view = ((to_scan @ transforms) @ self.points.T).abs().amax(dim=-2) < 1
            weights = is_in_view * self._weigh_lesions(sampled)
            step, robust_weights = self._solve_step(sampled, weights, robust_weights)
            step = (total + step).clamp(-self.limits, self.limits) - total
            total = total + step
            update = torch.einsum("...p,pij->...ij", -step, self.generators)
            transforms = transforms @ torch.linalg.matrix_exp(update)
        features = _extract_features(values, float(cubes[0].voxel_mm[0]))
        features = sample_points(features, self.points @ (to_cube @ transforms).mT)
        scores = _correlate(features, self.point_features, torch.ones_like(self.values))
        return transforms, scores + _correlate(sampled, self.values, weights) * weights.mean(dim=-1)

    def _solve_step(
        self, sampled: Tensor, weights: Tensor, robust_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the Gauss-Newton step (..., 12) for `sampled`, and the next robust weights."""
        coefficients = solve_weighted_least_squares(self.design, sampled, weights * robust_weights)
        residuals = sampled - coefficients @ self.design
        width = _CAUCHY_WIDTH * _average(residuals.abs(), weights).clamp(min=1e-3)
        errors = residuals.abs() + residuals.clamp(min=0) * self.edge_penalties
        count = len(self.generators)
        gain = coefficients[..., count, None].clamp(min=0.3)
        step = _RELAXATION * coefficients[..., :count] / gain
        step = step / (step.abs().amax(dim=-1, keepdim=True) / _MAX_STEP).clamp(min=1)
        return step, 1 / (1 + (errors / width).square())


def _average(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean over the last axis, which is kept."""
    return (values * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(min=1)


def _correlate(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted correlation over the last axis."""
    first, second = ((x - _average(x, weights)) * weights.sqrt() for x in (first, second))
    return F.cosine_similarity(first, second, dim=-1)


def _find_centre(volume: Volume) -> np.ndarray:
    """Return the centroid of the voxels brighter than the mean, in mm."""
    foreground = (volume.values > volume.values.mean()).float()
    slices = foreground.sum(dim=2)
    profiles = [slices.sum(dim=1), slices.sum(dim=0), foreground.sum(dim=(0, 1))]
    centre = [
        np.average(np.arange(len(profile)), weights=profile.cpu().numpy() + 1e-9)
        for profile in profiles
    ]
    return np.asarray(nib.affines.apply_affine(volume.affine, centre))


class AffineAligner:
    """Estimates affine transforms to one reference. It is immutable, so threads may share it."""

    def __init__(self, reference: Volume, rotations: np.ndarray = UPRIGHT_ROTATIONS) -> None:
        """Precompute the pyramid of `reference`, which is a brain on a background of 0.

        Args:
            reference: The fixed image.
            rotations: (n, 3, 3) the rotations from which the search starts.
        """
        self._centre_mm = _find_centre(reference)
        self._levels = [_Level(reference, self._centre_mm, schedule) for schedule in _SCHEDULES]
        self._starts = np.concatenate([rotations * scale for scale in _SEARCH_SCALES])
        self._search_shape = [round(_CUBE_MM / _SEARCH_VOXEL_MM)] * 3
        self._search_affine = nib.affines.from_matvec(
            np.eye(3) * _SEARCH_VOXEL_MM, [-_CUBE_MM / 2] * 3
        )
        features, images, masks = (
            torch.stack([self._rotate_reference(volume, start) for start in self._starts])
            for volume in (self._levels[0].features, self._levels[0].image, self._levels[0].mask)
        )
        masks = (masks > _RIM_FRACTION).float()
        axes = (-3, -2, -1)
        counts = masks.sum(axes, keepdim=True)
        kernels = torch.stack([features, images])
        kernels = (kernels - (kernels * masks).sum(axes, keepdim=True) / counts) * masks
        kernels /= (kernels.square().sum(axes, keepdim=True) * counts).sqrt()
        kernels = torch.fft.ifftshift(torch.cat([kernels, (masks / counts)[None]]), axes)
        self._spectra = torch.fft.rfftn(kernels, dim=axes).conj_physical()

    def _rotate_reference(self, volume: Volume, matrix: np.ndarray) -> Tensor:
        to_reference = nib.affines.from_matvec(np.linalg.inv(matrix), self._centre_mm)
        return interpolate_volume(volume, to_reference @ self._search_affine, self._search_shape)

    def _search_starts(self, cube: Volume, centre_mm: np.ndarray) -> Tensor:
        """Return (n_candidates, 4, 4): the starts with the highest normalised cross-correlation."""
        affine = nib.affines.from_matvec(np.eye(3), centre_mm) @ self._search_affine
        values = interpolate_volume(cube, affine, self._search_shape)
        values = values / values.square().mean().sqrt().clamp(min=1e-12)

        def correlate(image: Tensor, spectra: Tensor) -> Tensor:
            return torch.fft.irfftn(torch.fft.rfftn(image) * spectra, self._search_shape).flatten(1)

        features, images, masks = self._spectra
        variance = correlate(values.square(), masks) - correlate(values, masks).square()
        correlation = correlate(values, images) * variance.clamp(min=0.05).rsqrt()
        correlation += _FEATURE_WEIGHT * correlate(
            _extract_features(values, _SEARCH_VOXEL_MM), features
        )
        peaks, positions = correlation.max(dim=1)
        best = peaks.topk(_CANDIDATE_COUNT).indices
        transforms = to_tensor([nib.affines.from_matvec(start) for start in self._starts], values)
        transforms[:, :3, 3] = transform_grid(affine, values.shape, values).view(-1, 3)[positions]
        return transforms[best]

    def estimate_transforms(self, scans: Sequence[Volume]) -> np.ndarray:
        """Return (n_scans, 4, 4): for each scan, the map from the reference's mm to its own.

        A scan's result does not depend on the others in the batch. It is meaningless, but finite,
        for an image that does not resemble the reference.
        """
        centres = [_find_centre(scan) for scan in scans]
        transforms = None
        for level in self._levels:
            voxel_mm = level.schedule.voxel_mm * 2 / 3
            size = round(_CUBE_MM / voxel_mm)
            cubes = [
                blur_to_cube(scan, centre, size, voxel_mm, level.schedule.sigma_mm)
                for scan, centre in zip(scans, centres, strict=True)
            ]
            if transforms is None:
                transforms = torch.stack(list(map(self._search_starts, cubes, centres)))
            elif level is self._levels[1]:
                restarts = transforms[:, :, None] @ to_tensor(_RESTARTS, transforms)
                transforms = restarts.flatten(1, 2)
            transforms, scores = level.refine(scans, cubes, transforms)
            best = scores.nan_to_num(-1).topk(level.schedule.survivor_count).indices
            transforms = transforms.take_along_dim(best[:, :, None, None], dim=1)
        assert transforms is not None
        to_centred = nib.affines.from_matvec(np.eye(3), -self._centre_mm)
        return np.asarray(transforms[:, 0].double().cpu().numpy() @ to_centred)
