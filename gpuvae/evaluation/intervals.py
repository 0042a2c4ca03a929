"""95% CIs for cross-validated scores, including the variance that refitting adds.

Every sample is used for both testing and training, so errors in different folds are correlated.
If excluding sample j from training changes sample i's contribution to the score by D[i, j], the
sum of D[i, j] D[j, i] is added to the sampling variance. With no true effect, that about doubles
it. D has a closed form for the linear probe. For other probes, the variance is doubled.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # imports each subpackage on first use

from gpuvae.metrics import MetricResult
from gpuvae.runtime.arrays import Array, to_host

_RULE_OF_THREE_COUNT = 3  # disagreements between two probes that few trials cannot rule out
_MIN_TRIALS_FOR_CLOSED_FORM = 50  # with fewer, the closed form is too noisy to reduce the inflation


@dataclass(frozen=True, eq=False)
class Estimate:
    """A metric's value, with the terms that its confidence interval needs."""

    value: float
    influence: np.ndarray  # (n,)
    refit_effects: Array | None  # D, for some or all of the n samples; None if it is unknown
    effective_trials: float = math.inf  # for a rate: the effective n, given its class sizes
    is_exact: bool = False  # no sampling error, such as the AUC of a constant prediction

    @classmethod
    def from_metric_result(
        cls, result: MetricResult, refit_effects: Array | None, is_exact: bool
    ) -> "Estimate":
        """Build the estimate for the observed labelling of `result`."""
        variance_factor = float(result.variance_factor)
        effective_trials = 1 / variance_factor if variance_factor else math.inf
        return cls(
            float(result.value[0]),
            to_host(result.influence),
            refit_effects,
            effective_trials,
            is_exact,
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        refit_effects = (
            None
            if self.refit_effects is None or other.refit_effects is None
            else self.refit_effects - other.refit_effects
        )
        return Estimate(self.value - other.value, self.influence - other.influence, refit_effects)


@dataclass(frozen=True)
class _SamplingDistribution:
    """The approximate sampling distribution of an estimate."""

    variance: float
    inflation: float  # of the variance by refitting, from 1 to 2
    dof: float
    skew: float  # of the estimate

    @property
    def quantile(self) -> float:
        """The 97.5th percentile of Student's t."""
        return float(scipy.special.stdtrit(self.dof, 0.975))


def _estimate_distribution(
    estimate: Estimate, groups: np.ndarray, n_folds: int
) -> _SamplingDistribution:
    """Estimate the sampling distribution. Samples with equal `groups` form one cluster."""
    group_influence = np.bincount(np.unique(groups, return_inverse=True)[1], estimate.influence)
    sum_of_squares = float(group_influence @ group_influence)
    dof: float = max(len(group_influence) - n_folds, 1)  # each fold's mean uses one
    sampling_variance = sum_of_squares * len(group_influence) / dof
    refit_fraction = 1.0
    if n_folds == 1:
        refit_fraction = 0
    elif (
        estimate.refit_effects is not None
        and len(group_influence) == len(groups)
        and sampling_variance
    ):
        scale = (len(groups) / max(len(estimate.refit_effects), 1)) ** 2
        added = scale * float((estimate.refit_effects * estimate.refit_effects.T).sum())
        refit_fraction = min(
            max(added / sampling_variance, _MIN_TRIALS_FOR_CLOSED_FORM / estimate.effective_trials),
            1,
        )
    if not sum_of_squares:
        return _SamplingDistribution(0, 1 + refit_fraction, dof, 0)
    # If a few groups contribute nearly all the variance, it has fewer degrees of freedom.
    concentration = float((group_influence**4).sum()) / sum_of_squares**2 - 1 / len(group_influence)
    dof = min(dof, 2 / max(concentration, 1e-12))
    return _SamplingDistribution(
        sampling_variance * (1 + refit_fraction),
        1 + refit_fraction,
        dof,
        float((group_influence**3).sum()) / sum_of_squares**1.5,
    )


def _compute_variance_factor(estimate: Estimate, distribution: _SamplingDistribution) -> float:
    """Return a rate's variance / (rate * (1 - rate)), floored since rare classes understate it."""
    value = estimate.value
    empirical = distribution.variance / (value * (1 - value)) if 0 < value < 1 else 0
    return max(empirical, distribution.inflation / estimate.effective_trials)


def _compute_wilson_interval(
    estimate: Estimate, distribution: _SamplingDistribution
) -> tuple[float, float]:
    """Return the Wilson score interval of a rate."""
    value = estimate.value
    quantile = scipy.special.stdtrit(len(estimate.influence) - 1, 0.975)  # of Student's t
    shrinkage = quantile**2 * _compute_variance_factor(estimate, distribution)
    half_width = math.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4)
    low, high = ((value + shrinkage / 2 + sign * half_width) / (1 + shrinkage) for sign in (-1, 1))
    return max(min(low, value), 0), min(max(high, value), 1)


def _compute_margins(distribution: _SamplingDistribution) -> tuple[float, float]:
    """Return the interval's margins below and above the estimate, widened towards the skew.

    Data that miss a long tail understate the uncertainty on that side.
    """
    quantile = distribution.quantile
    # The Cornish-Fisher term for a t statistic, doubled since sample skew is biased towards 0.
    shift = distribution.skew * (2 * quantile**2 + 1) / 3
    standard_error = math.sqrt(distribution.variance)
    return (quantile + max(-shift, 0)) * standard_error, (quantile + max(shift, 0)) * standard_error


def compute_interval(
    estimate: Estimate, groups: np.ndarray, n_folds: int, scale: str
) -> tuple[float, float]:
    """Return the 95% CI (low, high) of `estimate`, within the metric's valid range.

    Args:
        estimate: The metric's value and influence terms.
        groups: (n,): each sample's group. Relatives and repeat visits form one group.
        n_folds: The number of cross-validation folds.
        scale: The metric's `Metric.scale`.
    """
    value = estimate.value
    if estimate.is_exact or not math.isfinite(value):
        return value, value
    distribution = _estimate_distribution(estimate, groups, n_folds)
    if scale == "rate":
        return _compute_wilson_interval(estimate, distribution)
    below, above = _compute_margins(distribution)
    n = len(np.unique(groups))
    if scale == "correlation" and abs(value) < 1 and distribution.variance:
        # Small folds understate the variance, so that of Fisher's z is the minimum.
        min_margin = distribution.quantile * math.sqrt(
            distribution.inflation / max(n - 3 * n_folds, 1)
        )
        below, above = (max(distance / (1 - value**2), min_margin) for distance in (below, above))
        return math.tanh(math.atanh(value) - below), math.tanh(math.atanh(value) + above)
    if scale == "explained":  # near 0 it depends on the fold means, which `influence` omits
        fold_mean_margin = distribution.quantile * 2 * (1 - value) / n
        # A long tail affects both the errors and the variance, so their ratio can move either way.
        margin = math.hypot(max(below, above), fold_mean_margin)
        return 1 - _shift_on_log_scale(1 - value, margin), 1 - _shift_on_log_scale(
            1 - value, -margin
        )
    if scale == "error":
        return _shift_on_log_scale(value, -below), _shift_on_log_scale(value, above)
    return value - below, value + above


def _shift_on_log_scale(error: float, change: float) -> float:
    """Apply `change` to `error` on a log scale, so that the result stays positive."""
    return error * math.exp(min(change / error, 50)) if error > 0 else 0


def compute_difference_interval(
    estimate: Estimate, baseline: Estimate, groups: np.ndarray, n_folds: int, scale: str
) -> tuple[float, float]:
    """Return the paired 95% CI of `estimate` minus `baseline`, which have the same samples.

    The other arguments are as in `compute_interval`.
    """
    difference = estimate - baseline
    value = difference.value
    if not math.isfinite(value):
        return math.nan, math.nan
    if baseline.is_exact:
        low, high = compute_interval(estimate, groups, n_folds, scale)
        return low - baseline.value, high - baseline.value
    below, above = _compute_margins(_estimate_distribution(difference, groups, n_folds))
    if scale == "explained":
        below = above = max(below, above)
    if scale in ("rate", "correlation"):
        # Each separate interval has a minimum width. Zou's method transfers it to the difference.
        (estimate_low, estimate_high), (low, high) = (
            compute_interval(e, groups, n_folds, scale) for e in (estimate, baseline)
        )
        norm_product = float(
            np.linalg.norm(estimate.influence) * np.linalg.norm(baseline.influence)
        )
        correlation = (
            float(estimate.influence @ baseline.influence) / norm_product if norm_product else 0
        )
        correlation = min(correlation, max(1 - _RULE_OF_THREE_COUNT / estimate.effective_trials, 0))

        def combine_margins(first: float, second: float) -> float:
            return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

        below = max(below, combine_margins(estimate.value - estimate_low, high - baseline.value))
        above = max(above, combine_margins(estimate_high - estimate.value, baseline.value - low))
    return value - below, value + above
