"""Locate single T1 scans relative to a cohort's mean image."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpuvae.registration.affine import AffineAligner
from gpuvae.registration.pipeline import Registrar
from gpuvae.registration.volumes import (
    Volume,
    interpolate_volume,
    smooth_volumes,
    standardize_intensities,
)

_MIN_CORRELATION = 0.3
_MAX_OUTSIDE_FRACTION = 0.15  # of a brain's intensity; a head has far more
_LESION_RATIOS = (0.6, 1.4)  # to the mean image
_MAX_LESION_FRACTION = 0.015  # of the interior, which a stroke of about 35 ml exceeds
_REGISTRATION_VOXEL_MM = 2.0


@dataclass(frozen=True, eq=False)
class LocatedScan:
    """A scan, or the brain that was extracted from it, and where the mean image lies in it."""

    volume: Volume
    to_voxels: np.ndarray  # (4, 4), from the mean image's voxels to those of `volume`
    has_large_lesion: bool


class ScanLocator:
    """Aligns scans to one mean image. Threads may share it."""

    def __init__(self, mean_image: np.ndarray, affine: np.ndarray, device: torch.device) -> None:
        """`mean_image` is (x, y, z) float32, with 0 outside its mask."""
        self._reference = Volume(torch.tensor(mean_image, device=device), affine)
        self._aligner = AffineAligner(self._reference)
        self._voxel_mm = float(self._reference.voxel_mm.mean())
        mask = self._smooth((self._reference.values > 0).float(), 4)
        self._is_interior, self._is_outside = mask > 0.9, mask < 0.1

    @cached_property
    def _registrar(self) -> Registrar:
        return Registrar(_REGISTRATION_VOXEL_MM, self._reference.values.device)

    def _smooth(self, image: Tensor, sigma_mm: float) -> Tensor:
        return smooth_volumes(image, sigma_mm / self._voxel_mm)

    def _estimate_affine(self, scan: Volume) -> tuple[np.ndarray, Tensor]:
        """Return the map from the reference's voxels to the scan's mm, and the scan on them."""
        standardized = standardize_intensities(scan)
        affine = self._aligner.estimate_transforms([standardized])[0] @ self._reference.affine
        return affine, interpolate_volume(standardized, affine, self._reference.values.shape)

    def _resembles_reference(self, image: Tensor) -> bool:
        first, second = (
            (values - self._smooth(values, 8))[self._is_interior]
            for values in (image, self._reference.values)
        )
        correlation = F.cosine_similarity(first - first.mean(), second - second.mean(), dim=0)
        return bool(correlation > _MIN_CORRELATION)

    def _has_large_lesion(self, image: Tensor) -> bool:
        ratios = (self._smooth(image, 4) / self._smooth(self._reference.values, 4))[
            self._is_interior
        ]
        ratios = ratios / ratios.median()
        low, high = _LESION_RATIOS
        return bool(((ratios < low) | (ratios > high)).float().mean() > _MAX_LESION_FRACTION)

    def locate_scan(self, scan: Volume) -> LocatedScan | None:
        """Align `scan`, or return None if it does not resemble the mean image.

        If the mean image is a brain and `scan` a head, its brain is extracted first.
        """
        affine, image = self._estimate_affine(scan)
        if image[self._is_outside].sum() > _MAX_OUTSIDE_FRACTION * image.sum():
            (registration,) = self._registrar.register_scans([scan])
            if registration.quality.describe_failure():
                return None
            scan = registration.image
            affine, image = self._estimate_affine(scan)
        if not self._resembles_reference(image):
            return None
        return LocatedScan(scan, np.linalg.inv(scan.affine) @ affine, self._has_large_lesion(image))
