"""Register T1 heads or brains to ICBM152: alignment, bias correction and brain extraction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpuvae.registration.affine import ALL_ROTATIONS, AffineAligner
from gpuvae.registration.bias import evaluate_bias_fields, fit_bias_fields
from gpuvae.registration.extraction import estimate_brain_masks
from gpuvae.registration.icbm152 import build_template_mask, load_icbm152
from gpuvae.registration.quality import RegistrationQuality
from gpuvae.registration.template_grid import build_template_grid
from gpuvae.registration.volumes import (
    Volume,
    resample_volume,
    smooth_volumes,
    standardize_intensities,
    to_tensor,
    transform_grid,
)

_SAMPLE_MM = 4.0  # the spacing of the points that fit the bias field and measure the quality
_DETAIL_SIGMAS_MM = (2.5, 12.0)  # the band in which alignment is measured
_MIN_SIGNAL = 0.15  # of white matter's intensity
_MAX_INTENSITY = 2.0


@dataclass(frozen=True, eq=False)
class Registration:
    """One scan in template space."""

    image: Volume  # brain only, with white matter at 1
    mask: Volume  # from 0 to 1
    transform: np.ndarray  # (4, 4), the template's mm to the scan's
    quality: RegistrationQuality


class Registrar:
    """Registers scans to the template on one grid and device. Threads may share it."""

    def __init__(self, voxel_mm: float, device: torch.device) -> None:
        self._voxel_mm = voxel_mm
        self._icbm152 = load_icbm152(device)
        self._aligner = AffineAligner(self._icbm152)
        self._shape, self._affine = build_template_grid(voxel_mm)
        self._mask = build_template_mask(voxel_mm, device).values
        self._stride = max(1, round(_SAMPLE_MM / voxel_mm))
        template = resample_volume(self._icbm152, self._affine, self._shape)
        self._is_brain = self._subsample(self._mask) > 0.5
        self._is_interior = self._subsample(smooth_volumes(self._mask, 3 / voxel_mm)) > 0.95
        self._template = self._subsample(template)[self._is_brain]
        blurred = smooth_volumes(template, _DETAIL_SIGMAS_MM[0] / voxel_mm)
        self._blurred_template = self._subsample(blurred)
        to_unit = np.c_[np.diag(2 / (np.array(self._shape) - 1)), [-1, -1, -1]]
        grids = (transform_grid(m, self._shape, template) for m in (to_unit, self._affine))
        self._points, self._points_mm = (
            self._subsample(grid.movedim(-1, 0))[:, self._is_brain].T for grid in grids
        )

    @cached_property
    def _exhaustive_aligner(self) -> AffineAligner:
        return AffineAligner(self._icbm152, ALL_ROTATIONS)

    def _subsample(self, images: Tensor) -> Tensor:
        return images[..., :: self._stride, :: self._stride, :: self._stride]

    def _measure_alignments(self, images: Tensor) -> Tensor:
        """Return (n,): the correlation of each image's fine detail with the template's.

        The brain's outline is excluded, since any ellipsoid matches it. So are large dark regions,
        which are lesions or missing data.
        """
        fine_mm, coarse_mm = _DETAIL_SIGMAS_MM
        images = self._subsample(smooth_volumes(images, fine_mm / self._voxel_mm))
        sigma = coarse_mm / self._voxel_mm / self._stride
        is_dark = (images < self._blurred_template / 2) & self._is_interior
        weights = self._is_interior & (smooth_volumes(is_dark.float(), sigma / 2) < 0.15)
        density = smooth_volumes(weights.float(), sigma).clamp(min=1e-3)
        first, second = (
            ((values - smooth_volumes(values * weights, sigma) / density) * weights).flatten(1)
            for values in (images, self._blurred_template)
        )
        return F.cosine_similarity(first, second)

    def _measure_coverage(self, scan: Volume, transform: np.ndarray) -> float:
        """Return the fraction of the template's brain in the bounding box of the scan's signal."""
        to_voxels = to_tensor(np.linalg.inv(scan.affine) @ transform, scan.values)
        voxels = self._points_mm @ to_voxels[:3, :3].T + to_voxels[:3, 3]
        bounds = []
        for axes in ((1, 2), (0, 2), (0, 1)):
            indices = np.flatnonzero(scan.values.amax(dim=axes).cpu().numpy())
            bounds.append((indices[0] - 1, indices[-1] + 1) if len(indices) else (0, 0))
        low, high = to_tensor(bounds, voxels).T
        return float(((voxels > low) & (voxels < high)).all(dim=1).float().mean())

    def _measure_quality(
        self, scans: Sequence[Volume], images: Tensor, transforms: np.ndarray
    ) -> list[RegistrationQuality]:
        values = self._subsample(images)[:, self._is_brain]
        is_white = self._template > 0.95
        is_grey = (self._template > 0.7) & (self._template < 0.82)
        white, grey = (values[:, selected].quantile(0.6, dim=1) for selected in (is_white, is_grey))
        signal_fractions = (values[:, self._template > 0.7] > _MIN_SIGNAL).float().mean(dim=1)
        stretches = np.linalg.svd(transforms[:, :3, :3], compute_uv=False)
        columns: list[Sequence[float] | np.ndarray] = [
            self._measure_alignments(images).tolist(),
            list(map(self._measure_coverage, scans, transforms)),
            signal_fractions.tolist(),
            (white / grey.clamp(min=1e-3)).tolist(),
            stretches.prod(axis=1),
            stretches[:, 0] / stretches[:, 2],
        ]
        return [RegistrationQuality(*row) for row in np.column_stack(columns).round(4).tolist()]

    def _register_with(self, aligner: AffineAligner, scans: Sequence[Volume]) -> list[Registration]:
        transforms = aligner.estimate_transforms(scans)
        images = torch.stack(
            [
                resample_volume(scan, transform @ self._affine, self._shape)
                for scan, transform in zip(scans, transforms, strict=True)
            ]
        )
        samples = self._subsample(images)[:, self._is_brain]
        coefficients = fit_bias_fields(samples, self._points, self._template)
        images = (images / evaluate_bias_fields(coefficients, self._shape)).clamp(0, _MAX_INTENSITY)
        masks = estimate_brain_masks(images, self._mask, self._voxel_mm)
        qualities = self._measure_quality(scans, images, transforms)
        return [
            Registration(
                Volume(image * mask, self._affine), Volume(mask, self._affine), transform, quality
            )
            for image, mask, transform, quality in zip(
                images, masks, transforms, qualities, strict=True
            )
        ]

    def register_scans(self, scans: Sequence[Volume]) -> list[Registration]:
        """Register a batch of `scans`, which may differ in shape, orientation and voxel size.

        A scan that fails is searched again from every orientation. Call `describe_failure` on each
        result's `quality` before using it.
        """
        scans = [standardize_intensities(scan) for scan in scans]
        results = self._register_with(self._aligner, scans)
        for index, result in enumerate(results):
            if result.quality.describe_failure():
                (retry,) = self._register_with(self._exhaustive_aligner, [scans[index]])
                if not retry.quality.describe_failure():
                    results[index] = retry
        return results
