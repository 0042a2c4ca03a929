"""Metrics, with the influence values that confidence intervals need.

All run on the device, batched over labellings. `observed` is (n_labellings, n) values or class
indices, and `predicted` is (n_labellings, n, k).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Literal

import numpy as np

from gpuvae.runtime.arrays import Array, get_array_module


@dataclass(frozen=True, eq=False)
class MetricResult:
    """A metric's value for each labelling. `influence` and `slope` are for labelling 0."""

    value: Array  # (n_labellings,); NaN where the metric is undefined
    influence: Array  # (n,): each sample's contribution to the sampling error
    slope: Array  # (n,): d value / d prediction
    variance_factor: Array = 0  # a rate's variance / (rate * (1 - rate)), from the class sizes


def _compute_ranks(values: Array) -> Array:
    """Return ranks from 1 along the last axis. Ties get their mean rank, by two stable sorts."""
    xp = get_array_module(values)

    def compute_ordinal_ranks(rows: Array) -> Array:
        return xp.argsort(xp.argsort(rows, axis=-1, kind="stable"), axis=-1)

    return (
        compute_ordinal_ranks(values) + compute_ordinal_ranks(values[..., ::-1])[..., ::-1]
    ) / 2 + 1


def _compute_normal_slope(rate: Array, is_positive: Array, scores: Array) -> Array:
    """Return d rate / d score (n,), assuming normal scores with equal variance in both classes."""
    xp = get_array_module(scores)
    normal = NormalDist()
    sizes = xp.where(is_positive, is_positive.sum(), (~is_positive).sum())
    means = (
        xp.where(is_positive, (scores * is_positive).sum(), (scores * ~is_positive).sum()) / sizes
    )
    std = float((scores - means).std())
    rate = float(rate)
    density = normal.pdf(normal.inv_cdf(rate)) / std if std > 0 and 0 < rate < 1 else 0
    return xp.where(is_positive, density, -density) / sizes


def _compute_binary_auc(is_positive: Array, scores: Array) -> MetricResult:
    """Return the ROC AUC of `scores` (n_labellings, n), with DeLong's influence values."""
    xp = get_array_module(scores)
    ranks = _compute_ranks(scores)
    n_positive = is_positive.sum(axis=1)
    n_negative = (~is_positive).sum(axis=1)
    pair_count = n_positive * n_negative
    u_statistic = (ranks * is_positive).sum(axis=1) - n_positive * (n_positive + 1) / 2
    value = xp.where(pair_count > 0, u_statistic / xp.maximum(pair_count, 1), np.nan)
    positive_mask = is_positive[0]
    influence = xp.zeros(is_positive.shape[1])
    if not pair_count[0]:
        return MetricResult(value, influence, influence)
    # DeLong's placements: the fraction of the other class that a sample is ranked correctly with.
    influence[positive_mask] = (
        (ranks[0, positive_mask] - _compute_ranks(scores[0, positive_mask])) / n_negative[0]
        - value[0]
    ) / n_positive[0]
    influence[~positive_mask] = (
        1
        - (ranks[0, ~positive_mask] - _compute_ranks(scores[0, ~positive_mask])) / n_positive[0]
        - value[0]
    ) / n_negative[0]
    slope = _compute_normal_slope(value[0], positive_mask, scores[0]) / math.sqrt(2)
    return MetricResult(value, influence, slope, (len(positive_mask) + 1) / (3 * pair_count[0]))


def _average_defined_results(
    results: list[MetricResult], weights: Sequence[float] | None = None
) -> MetricResult:
    """Average the results whose value is not NaN, equally or with `weights`."""
    xp = get_array_module(results[0].value)
    values = xp.stack([result.value for result in results])
    weight_column = xp.asarray(weights or [1.0] * len(results))[:, None]
    totals = (~xp.isnan(values) * weight_column).sum(axis=0)
    fractions = weight_column / xp.where(totals > 0, totals, 1)
    value = xp.nansum(values * weight_column, axis=0) / xp.where(totals > 0, totals, np.nan)
    pairs = list(zip(results, fractions[:, 0], strict=True))
    return MetricResult(
        value=value,
        influence=sum(result.influence * fraction for result, fraction in pairs),
        slope=sum(result.slope * fraction for result, fraction in pairs),
        variance_factor=sum(result.variance_factor * fraction**2 for result, fraction in pairs),
    )


def compute_auc(observed: Array, predicted: Array) -> MetricResult:
    """Return the ROC AUC. With more than two classes, it is the one-vs-rest mean."""
    k = predicted.shape[2]
    return _average_defined_results(
        [_compute_binary_auc(observed == c + (k == 1), predicted[..., c]) for c in range(k)]
    )


def _compute_recall(observed: Array, predicted: Array, label: int) -> MetricResult:
    """Return the fraction of class `label` that is classified correctly."""
    xp = get_array_module(observed)
    k = predicted.shape[2]
    is_correct = (predicted.argmax(axis=2) if k > 1 else predicted[..., 0] > 0) == observed
    is_member = observed == label
    size = xp.maximum(is_member.sum(axis=1), 1)
    recall = (is_correct & is_member).sum(axis=1) / size
    return MetricResult(
        value=xp.where(is_member.any(axis=1), recall, np.nan),
        influence=is_member[0] * (is_correct[0] - recall[0]) / size[0],
        slope=is_member[0] * _compute_normal_slope(recall[0], observed[0] == 1, predicted[0, :, 0]),
        variance_factor=is_member[0].any() / size[0],
    )


def compute_balanced_accuracy(observed: Array, predicted: Array) -> MetricResult:
    """Return the mean recall of the classes that are present."""
    labels = range(max(predicted.shape[2], 2))
    result = _average_defined_results(
        [_compute_recall(observed, predicted, label) for label in labels]
    )
    slope = _compute_normal_slope(result.value[0], observed[0] == 1, predicted[0, :, 0]) / 2
    return replace(result, slope=slope)


def compute_mae(observed: Array, predicted: Array) -> MetricResult:
    """Return the mean absolute error."""
    errors = predicted[..., 0] - observed
    n = observed.shape[1]
    value = abs(errors).mean(axis=1)
    return MetricResult(
        value, (abs(errors[0]) - value[0]) / n, get_array_module(errors).sign(errors[0]) / n
    )


def compute_r2(observed: Array, predicted: Array) -> MetricResult:
    """Return the coefficient of determination, or NaN if `observed` is constant."""
    xp = get_array_module(observed)
    errors = predicted[..., 0] - observed
    squared_deviations = (observed - observed.mean(axis=1, keepdims=True)) ** 2
    total = xp.where(squared_deviations.sum(axis=1) > 0, squared_deviations.sum(axis=1), np.nan)
    value = 1 - (errors**2).sum(axis=1) / total
    influence = ((1 - value[0]) * squared_deviations[0] - errors[0] ** 2) / total[0]
    return MetricResult(value, influence, -2 * errors[0] / total[0])


def compute_pearson_r(observed: Array, predicted: Array) -> MetricResult:
    """Return Pearson's r: 0 for constant predictions, and NaN for constant observations."""
    xp = get_array_module(observed)
    n = observed.shape[1]

    def standardize(values: Array) -> tuple[Array, Array]:
        is_varying = values.max(axis=1) > values.min(axis=1)
        std = xp.where(is_varying, values.std(axis=1), np.inf)[:, None]
        return (values - values.mean(axis=1, keepdims=True)) / std, std[:, 0]

    (y, y_std) = standardize(observed)
    (p, p_std) = standardize(predicted[..., 0])
    value = (y * p).mean(axis=1)
    influence = (y[0] * p[0] - value[0] * (y[0] ** 2 + p[0] ** 2) / 2) / n
    slope = (y[0] - value[0] * p[0]) / (n * p_std[0])
    return MetricResult(xp.where(xp.isinf(y_std), np.nan, value), influence, slope)


@dataclass(frozen=True)
class Metric:
    """A registry entry: how a metric is computed, and which targets it applies to."""

    name: str
    label: str
    compute: Callable[[Array, Array], MetricResult]
    is_applicable: Callable[[int], bool]  # to a target with this many classes, 0 for regression
    scale: Literal["rate", "correlation", "error", "explained"]  # selects the CI method
    # Each fold's predictions have a different offset, which distorts some metrics if pooled.
    within_folds: bool = False

    @property
    def sign(self) -> int:
        """+1 if higher values are better, otherwise -1."""
        return -1 if self.scale == "error" else 1


def _is_classification(n_classes: int) -> bool:
    return n_classes > 0


def _is_binary(n_classes: int) -> bool:
    return n_classes == 2


def _is_regression(n_classes: int) -> bool:
    return n_classes == 0


# The first that applies to a target is its primary metric.
METRICS = {
    metric.name: metric
    for metric in (
        Metric("auc", "AUC", compute_auc, _is_classification, "rate", within_folds=True),
        Metric(
            "balanced_accuracy",
            "balanced accuracy",
            compute_balanced_accuracy,
            _is_classification,
            "rate",
        ),
        Metric("sensitivity", "sensitivity", partial(_compute_recall, label=1), _is_binary, "rate"),
        Metric("specificity", "specificity", partial(_compute_recall, label=0), _is_binary, "rate"),
        Metric("mae", "mean absolute error", compute_mae, _is_regression, "error"),
        Metric("r2", "R\u00b2", compute_r2, _is_regression, "explained"),
        Metric(
            "r", "Pearson's r", compute_pearson_r, _is_regression, "correlation", within_folds=True
        ),
    )
}


def list_metrics(n_classes: int) -> list[Metric]:
    """List the metrics for a target with `n_classes` (0 for regression), the primary one first."""
    return [metric for metric in METRICS.values() if metric.is_applicable(n_classes)]


PRIMARY_METRIC_NAMES = (list_metrics(2)[0].name, list_metrics(0)[0].name)


def compute_metric(
    metric: Metric,
    observed: Array,
    predicted: Array,
    fold_indices: np.ndarray,
    *,
    weighted: bool = False,
) -> MetricResult:
    """Compute `metric` on out-of-fold predictions, whose folds are `fold_indices` (n,).

    A `within_folds` metric is averaged over the folds where it is defined. Others are pooled.
    `weighted` weights each fold by its precision, for folds of very unequal sizes or classes. For
    an AUC, those are the weights of van Elteren's stratified rank test.
    """
    if not metric.within_folds:
        return metric.compute(observed, predicted)
    xp = get_array_module(observed)
    results = []
    weights = []
    for fold in np.unique(fold_indices):
        rows = xp.asarray(np.flatnonzero(fold_indices == fold))
        result = metric.compute(observed[:, rows], predicted[:, rows])
        influence, slope = xp.zeros((2, len(fold_indices)))
        influence[rows], slope[rows] = result.influence, result.slope
        results.append(replace(result, influence=influence, slope=slope))
        if weighted:  # r has no variance factor, and with 2 samples it is always 1 or -1
            factor = float(result.variance_factor)
            weights.append(1 / factor if factor else max(len(rows) - 2.0, 0))
    return _average_defined_results(results, weights)
