"""Estimate and correct site effects other than the mean image: gain, contrast and variance."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuvae.normative.geometry import Geometry
from gpuvae.normative.samples import Samples, to_tensor

# Gaussian sigmas, in the geometry's unit. Narrower ones would fit the controls' anatomy.
_GAIN_SIGMA = 10
_VARIANCE_SIGMA = 6
_VARIANCE_PRIOR_COUNT = 5  # prior sample size for a spatially uniform variance
_CONTRAST_EXPONENTS = 2 ** np.linspace(-1, 1, 41)
_CONTRAST_QUANTILES = np.linspace(0.02, 0.98, 25)
_GAIN_ITERATIONS = 4
_MAX_GAIN = 4


def _raise_to_power(values: Tensor, exponent: Tensor) -> Tensor:
    """Return `abs(values) ** exponent`, with the sign of `values`."""
    return values.sign() * values.abs().pow(exponent)


def _apply_curve(values: Tensor, curve: Tensor) -> Tensor:
    """Apply a contrast `curve` (offset, slope, exponent) to `values`."""
    offset, slope, exponent = curve
    return offset + slope * _raise_to_power(values, exponent)


def _fit_curve(source: Tensor, target: Tensor) -> Tensor:
    """Return the offset, slope and exponent that best map the quantiles of `source` to `target`."""
    levels = to_tensor(_CONTRAST_QUANTILES, source)
    exponents = to_tensor(_CONTRAST_EXPONENTS, source)
    powers = _raise_to_power(source.quantile(levels), exponents[:, None])
    expected = target.quantile(levels)
    centered = powers - powers.mean(dim=1, keepdim=True)
    covariances = centered @ (expected - expected.mean())
    slopes = covariances / centered.square().sum(dim=1).clamp(min=1e-30)
    offsets = expected.mean() - slopes * powers.mean(dim=1)
    return torch.stack([offsets, slopes, exponents])[:, (slopes * covariances).argmax()]


@dataclass(frozen=True, eq=False)
class IntensityCorrection:
    """Divides by each site's gain field, and then applies its contrast curve.

    The denoiser compares a voxel with its neighbours, so subtracting a site's mean is not enough.

    Attributes:
        gains: (n_sites, n_voxels).
        curves: (n_sites, 3): the offset, slope and exponent of a power law.
    """

    gains: Tensor
    curves: Tensor

    @classmethod
    def fit(
        cls, images: Tensor, targets: Tensor, std: Tensor, samples: Samples, geometry: Geometry
    ) -> "IntensityCorrection | None":
        """Match each site's mean reference image to its row of `targets` (n_sites, n_voxels).

        Returns None if neither effect is identifiable: the target is not mainly positive, or it
        varies less between voxels than `std`, the standard deviation between participants.
        """
        if not bool(targets.mean() > targets.std() > std):
            return None
        weights = samples.site_weights / samples.site_weights.sum(axis=1, keepdims=True)
        means = to_tensor(weights, images) @ images
        target_power = geometry.smooth_rows(targets.square(), _GAIN_SIGMA).clamp(min=1e-30)
        gains, corrected = torch.ones_like(means), means
        for _ in range(_GAIN_ITERATIONS):
            gains *= geometry.smooth_rows(corrected * targets, _GAIN_SIGMA) / target_power
            gains.clamp_(1 / _MAX_GAIN, _MAX_GAIN)
            curves = torch.stack(list(map(_fit_curve, means / gains, targets)))
            corrected = torch.stack(list(map(_apply_curve, means / gains, curves)))
        return cls(gains, curves)

    def apply(self, images: Tensor, site_indices: np.ndarray) -> Tensor:
        """Return the corrected copy of `images` (n, n_voxels)."""
        corrected = torch.empty_like(images)
        for row, site in enumerate(site_indices.tolist()):
            corrected[row] = _apply_curve(images[row] / self.gains[site], self.curves[site])
        return corrected


def _estimate_scales(sums: Tensor, counts: Tensor, geometry: Geometry) -> Tensor:
    """Return smooth standard deviations from sums of squares (n, n_voxels) and counts (n, 1)."""
    variances = geometry.smooth_rows(sums / counts, _VARIANCE_SIGMA)
    shrinkage = _VARIANCE_PRIOR_COUNT / (_VARIANCE_PRIOR_COUNT + counts)
    return variances.lerp(variances.mean(dim=1, keepdim=True), shrinkage).clamp(min=1e-12).sqrt()


def equalize_site_variance(z: Tensor, samples: Samples, geometry: Geometry) -> Tensor:
    """Divide each row of `z` (n, n_voxels) in place by its site's held-out standard deviation.

    Returns:
        (n_sites, n_voxels): the standard deviations for new samples.
    """
    weights = to_tensor(samples.site_weights, z)
    sums, counts = weights @ z.square(), weights.sum(dim=1, keepdim=True)
    scales = _estimate_scales(sums, counts, geometry)
    for rows in samples.iterate_reference_groups():
        sites = samples.site_indices[rows].tolist()
        excluded = weights[:, rows][sites]
        remainder = sums[sites] - excluded @ z[rows].square()
        held_out = _estimate_scales(
            remainder, counts[sites] - excluded.sum(1, keepdim=True), geometry
        )
        z[rows] *= scales[sites] / held_out
    for row, site in enumerate(samples.site_indices.tolist()):
        z[row] /= scales[site]
    return scales


def fit_length_exponent(z: Tensor, samples: Samples) -> float:
    """Return the within-site slope of the log standard deviation of `z` on the log frame count.

    It lies between 0, where only anatomy varies, and -0.5, where only noise does.
    """
    weights = samples.site_weights
    log_lengths = np.log(samples.frame_counts)
    centered = log_lengths - (weights @ log_lengths / weights.sum(axis=1))[samples.site_indices]
    log_scales = z.norm(dim=1).clamp(min=1e-20).log().cpu().numpy()
    weighted = samples.weights * centered
    slope = weighted @ log_scales / (weighted @ centered + 1e-3)
    return float(np.clip(slope, -0.5, 0))


def compute_length_scales(
    frame_counts: np.ndarray, frame_ranges: np.ndarray, exponent: float
) -> np.ndarray:
    """Return (n, 1): each sample's standard deviation relative to its site's shortest sample's.

    Args:
        frame_counts: (n,).
        frame_ranges: (n, 2): the reference group's minimum and maximum at each sample's site.
        exponent: From `fit_length_exponent`. Below the range, the worst case of -0.5 applies.
    """
    shortest, longest = frame_ranges.T
    ratios = np.minimum(frame_counts, longest) / shortest
    return np.asarray(ratios ** np.where(ratios < 1, -0.5, exponent))[:, None]
