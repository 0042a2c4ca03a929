"""One score for focal and diffuse change, and its rank in the reference group."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_ndtr, ndtri_exp
from torch import Tensor

from gpuvae.normative.geometry import Geometry
from gpuvae.normative.samples import Samples

Z_THRESHOLD = 1.96  # beyond which a voxel's deviation is extreme
_PEAK_FRACTION = 0.0015  # of the voxels, whose |z| make a map's peak
_MIN_PEAK_VOXELS = 5
_REGION_SIGMA = 2  # in the geometry's unit
_PRIOR_DEGREES = 10  # degrees of freedom of the pooled variance, as a prior on a site's
# Subtracted from the three diffuse statistics' z, so that together they take about as much of the
# false positive rate as the peak does. Without it, a third fewer focal lesions are flagged.
_DIFFUSE_PENALTIES = np.array([0.5, 1, 1])
_WINSOR_LIMIT = 4.5  # median absolute deviations, or 3 standard deviations
_CHUNK_SIZE = 16


def count_peak_voxels(voxel_count: int) -> int:
    """Return how many of the largest |z| values make the peak of a map of `voxel_count`."""
    return min(max(round(_PEAK_FRACTION * voxel_count), _MIN_PEAK_VOXELS), voxel_count)


def compute_statistics(focal_z: Tensor, plain_z: Tensor, geometry: Geometry) -> np.ndarray:
    """Compute summary statistics of focal and plain z maps (n, n_voxels).

    Returns:
        (n, 4): the focal map's peak and log mean square, the smoothed plain map's log mean
        square, and the plain map's mean.
    """
    peak_count = count_peak_voxels(focal_z.shape[1])
    chunks = []
    for focal, plain in zip(focal_z.split(_CHUNK_SIZE), plain_z.split(_CHUNK_SIZE), strict=True):
        peaks = focal.abs().topk(peak_count, dim=1).values.mean(dim=1)
        regional = geometry.smooth_rows(plain, _REGION_SIGMA)
        powers = [z.square().mean(dim=1).clamp(min=1e-20).log() for z in (focal, regional)]
        chunks.append(torch.stack([peaks, *powers, plain.mean(dim=1)], dim=1))
    return torch.cat(chunks).cpu().numpy().astype(float)


def _winsorize(
    statistics: np.ndarray, is_member: np.ndarray, site_indices: np.ndarray
) -> np.ndarray:
    """Clip each site's outliers, so that one poor reference scan cannot mask every finding."""
    medians = np.array([np.median(statistics[mask], axis=0) for mask in is_member])[site_indices]
    limit = _WINSOR_LIMIT * np.median(np.abs(statistics - medians)[is_member.any(axis=0)], axis=0)
    return np.asarray(statistics.clip(medians - limit, medians + limit))


def _estimate_moments(
    statistics: np.ndarray, is_member: np.ndarray, prior_variance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each site's mean and predictive standard deviation, and the pooled variance.

    `is_member` (n_sites, n) marks the rows of `statistics` that each site's estimates use.
    """
    counts = is_member.sum(axis=1, keepdims=True)
    means = is_member @ statistics / counts
    squares = (is_member @ statistics**2 - counts * means**2).clip(min=1e-12)
    pooled = squares.sum(axis=0) / (counts - 1).sum() if prior_variance is None else prior_variance
    variances = (squares + _PRIOR_DEGREES * pooled) / (counts - 1 + _PRIOR_DEGREES)
    return means, np.sqrt(variances * (1 + 1 / counts)), pooled


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """The distribution of `compute_statistics` in each site's reference participants.

    Attributes:
        means, stds: (n_sites, 4).
        pooled_variance: (4,), within sites.
        peak_mean: (1,). With the pooled variance, it puts scores on the scale of a peak |z|.
    """

    means: np.ndarray
    stds: np.ndarray
    pooled_variance: np.ndarray
    peak_mean: np.ndarray

    @classmethod
    def fit(
        cls, statistics: np.ndarray, samples: Samples, prior: "ScoreModel | None" = None
    ) -> "tuple[ScoreModel, np.ndarray]":
        """Return the model, and every row's held-out scores as from `compute_scores`.

        With `prior`, the model of other sites, the scores are on that model's scale.
        """
        is_member = (samples.site_weights > 0) & samples.is_ranked
        clipped = _winsorize(statistics, is_member, samples.site_indices)
        prior_variance = prior.pooled_variance if prior else None
        peak_mean = prior.peak_mean if prior else clipped[samples.is_ranked, :1].mean(axis=0)
        model = cls(*_estimate_moments(clipped, is_member, prior_variance), peak_mean)
        scores = model.compute_scores(statistics, samples.site_indices)
        for rows in samples.iterate_reference_groups():
            is_other = is_member & (samples.group_ids != samples.group_ids[rows[0]])
            means, stds, _ = _estimate_moments(clipped, is_other, prior_variance)
            held_out = cls(means, stds, model.pooled_variance, peak_mean)
            scores[rows] = held_out.compute_scores(statistics[rows], samples.site_indices[rows])
        return model, scores

    def compute_scores(self, statistics: np.ndarray, site_indices: np.ndarray) -> np.ndarray:
        """Return (n, 2): the focal and the diffuse score."""
        z = (statistics - self.means[site_indices]) / self.stds[site_indices]
        # The mean can deviate in either direction, so its z comes from the two-sided p-value.
        z[:, -1] = -ndtri_exp(np.minimum(np.log(2) + log_ndtr(-np.abs(z[:, -1])), 0))
        focal_and_diffuse = np.c_[z[:, 0], (z[:, 1:] - _DIFFUSE_PENALTIES).max(axis=1)]
        return np.asarray(self.peak_mean + np.sqrt(self.pooled_variance[0]) * focal_and_diffuse)


def compute_p_values(scores: np.ndarray, saved_scores: np.ndarray, samples: Samples) -> np.ndarray:
    """Return each score's empirical p-value, from its rank among the reference scores.

    Those are `saved_scores` (sorted), and the reference samples outside the sample's own group.
    """
    is_other = samples.group_ids[:, None] != samples.group_ids[samples.is_ranked]
    higher_counts = (is_other & (scores[samples.is_ranked] >= scores[:, None])).sum(axis=1)
    higher_counts += len(saved_scores) - np.searchsorted(saved_scores, scores)
    return np.asarray((1 + higher_counts) / (1 + len(saved_scores) + is_other.sum(axis=1)))
