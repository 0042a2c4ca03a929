"""Pool one probe's predictions over the folds, and build the result tables' rows from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuvae.cohort.samples import build_id_columns, get_participant_id
from gpuvae.cohort.variables import Variable
from gpuvae.config.components import CHANCE
from gpuvae.evaluation.intervals import Estimate, compute_difference_interval, compute_interval
from gpuvae.evaluation.permutation_tests import compute_permutation_p_value
from gpuvae.evaluation.study import Study
from gpuvae.metrics import Metric, compute_metric, list_metrics
from gpuvae.runtime.arrays import Array, get_array_module, to_host

Records = Iterator[dict[str, Any]]
_MIN_GROUPS_FOR_INTERVAL = 5


class PredictionKey(NamedTuple):
    """Identifies a set of predictions. The fields are columns of the result tables."""

    target: str
    model: str
    features: str
    probe: str


@dataclass(frozen=True, eq=False)
class FoldPredictions:
    """One probe's test predictions for one target and fold. The field names are saved keys."""

    row: PredictionKey
    fold: int
    people: list[str]  # the ids of the fold's test samples that have the target
    predicted: Array  # (n_samples, n_labellings, k); labelling 0 is the observed one
    # For the linear probe: d prediction / d label, for the samples in `Study.tracked_ids`.
    smoother: Array | None = None
    tracked: list[str] = field(default_factory=list)  # the training ids of the smoother's columns
    age_bias: tuple[float, float] | None = None  # slope and intercept of the gap against age
    # (n_samples, k): (prediction - prediction of the mirror image) / 2, with mirrored features.
    antisymmetric: Array | None = None


def format_predictions(target: Variable, predicted: Array) -> list[Any]:
    """Format predictions (n, k) for tables: values, binary scores, or multiclass labels."""
    values = to_host(predicted)
    return (
        target.decode_values(values.argmax(axis=1))
        if values.shape[1] > 1
        else values[:, 0].tolist()
    )


def build_gap_columns(age: float, predicted: float, expected_gap: float) -> dict[str, float]:
    """Return the value columns of one row of age_gap.tsv. `expected_gap` is the bias at `age`."""
    gap = predicted - age
    return {
        "observed": age,
        "predicted": predicted,
        "gap": gap,
        "corrected_gap": gap - expected_gap,
    }


class OutOfFoldPredictions:
    """The test predictions of all folds for one target, model and probe.

    Args:
        ensemble_indices: For a predictor's predictions in a single fold: (n,), equal for samples
            that the same models predicted. They take the place of folds in an AUC or r, and
            several imply cross-validation, whose refitting widens the CIs.
    """

    def __init__(
        self,
        study: Study,
        target: Variable,
        fold_predictions: list[FoldPredictions],
        ensemble_indices: np.ndarray | None = None,
    ) -> None:
        self.study = study
        self.target = target
        self.fold_predictions = fold_predictions
        self.key = fold_predictions[0].row
        self.sample_ids = [sample_id for fold in fold_predictions for sample_id in fold.people]
        sizes = [len(fold.people) for fold in fold_predictions]
        self.fold_indices = np.repeat([fold.fold for fold in fold_predictions], sizes)
        self._has_ensembles = ensemble_indices is not None
        self.strata = self.fold_indices if ensemble_indices is None else ensemble_indices
        self.groups = study.get_groups(self.sample_ids)
        self.metrics = list_metrics(len(target.classes))
        self._xp = xp = get_array_module(fold_predictions[0].predicted)
        self.predicted = xp.concatenate([fold.predicted[:, 0] for fold in fold_predictions])
        self.observed = xp.asarray(target.get_values(self.sample_ids))
        self._estimates: dict[Metric, Estimate] = {}

    @cached_property
    def _prediction_changes(self) -> tuple[np.ndarray, Array] | None:
        """The tracked samples' indices, and how each one's residual changes each prediction.

        It is None if that has no closed form.
        """
        xp = self._xp
        target = self.target
        tracked = self.study.tracked_ids
        is_fully_tested = len(self.sample_ids) == len(target.sample_ids)
        has_closed_form = self.fold_predictions[0].smoother is not None and len(target.classes) <= 2
        if not (has_closed_form and is_fully_tested) or target.by_visit:
            return None
        tracked_indices = [
            index for index, sample_id in enumerate(self.sample_ids) if sample_id in tracked
        ]
        position_by_id = {
            self.sample_ids[index]: position for position, index in enumerate(tracked_indices)
        }
        smoother = xp.zeros((len(position_by_id), len(position_by_id)))
        for fold in self.fold_predictions:
            if fold.tracked:
                rows = xp.asarray(
                    [position_by_id[i] for i in fold.people if i in position_by_id], dtype=int
                )
                columns = xp.asarray([position_by_id[sample_id] for sample_id in fold.tracked])
                smoother[rows[:, None], columns] = fold.smoother
        residual = self.observed - self.predicted[:, 0]
        residual -= self.observed.mean() if target.classes else 0
        rows = np.array(tracked_indices, dtype=int)
        return rows, smoother * residual[xp.asarray(rows)]

    def _estimate_on_rows(self, metric: Metric, rows: np.ndarray, weighted: bool) -> Estimate:
        """Return the metric's estimate on the samples at the ascending indices `rows`."""
        xp = self._xp
        device_rows = xp.asarray(rows)
        result = compute_metric(
            metric,
            self.observed[device_rows][None],
            self.predicted[device_rows][None],
            self.strata[rows],
            weighted=weighted,
        )
        refit_effects = None  # the matrix D of `intervals`
        if self._prediction_changes:
            tracked, changes = self._prediction_changes
            _, in_rows, in_tracked = np.intersect1d(rows, tracked, return_indices=True)
            selected = xp.asarray(in_tracked)
            refit_effects = result.slope[xp.asarray(in_rows), None] * changes[selected][:, selected]
        is_exact = self.key.model == CHANCE and metric.scale in ("rate", "correlation")
        return Estimate.from_metric_result(result, refit_effects, is_exact)

    def estimate_metric(self, metric: Metric) -> Estimate:
        """Return the metric's value with its variance terms. The result is cached."""
        if metric not in self._estimates:
            rows = np.arange(len(self.sample_ids))
            self._estimates[metric] = self._estimate_on_rows(metric, rows, self._has_ensembles)
        return self._estimates[metric]

    def build_score_rows(self, is_primary: bool = False) -> Records:
        """Yield a row of scores.tsv for each metric, with its 95% CI."""
        for metric in self.metrics:
            estimate = self.estimate_metric(metric)
            low, high = compute_interval(estimate, self.groups, len(set(self.strata)), metric.scale)
            yield self.key._asdict() | {
                "metric": metric.name,
                "value": estimate.value,
                "ci_low": low,
                "ci_high": high,
                "n": len(set(map(get_participant_id, self.sample_ids))),
                "primary": is_primary,
            }

    def build_prediction_rows(self) -> Records:
        """Yield a row of predictions.tsv for each sample."""
        columns = zip(
            build_id_columns(self.sample_ids, self.study.scans),
            self.fold_indices,
            self.target.decode_values(self.target.get_values(self.sample_ids)),
            format_predictions(self.target, self.predicted),
            strict=True,
        )
        for id_columns, fold, observed, predicted in columns:
            yield (
                id_columns
                | self.key._asdict()
                | {"fold": fold, "observed": observed, "predicted": predicted}
            )

    def build_comparison_rows(self, baseline: "OutOfFoldPredictions") -> Records:
        """Yield a row of comparisons.tsv for each metric: the paired difference from `baseline`."""
        for metric in self.metrics:
            estimate = self.estimate_metric(metric)
            baseline_estimate = baseline.estimate_metric(metric)
            low, high = compute_difference_interval(
                estimate, baseline_estimate, self.groups, len(self.fold_predictions), metric.scale
            )
            gains = metric.sign * np.array([low, high])
            yield {
                "target": self.key.target,
                "model": self.key.model,
                "baseline": baseline.key.model,
                "metric": metric.name,
                "value": estimate.value - baseline_estimate.value,
                "ci_low": low,
                "ci_high": high,
                "verdict": "better"
                if gains.min() > 0
                else "worse"
                if gains.max() < 0
                else "unclear",
            }

    def compute_p_value(self) -> float:
        """Return the permutation p-value of the predictions, adjusted for the confounds."""
        predicted = np.concatenate([to_host(fold.predicted) for fold in self.fold_predictions])
        scheme = self.study.get_permutation_scheme(self.target)
        rows = self.target.get_indices(self.sample_ids)
        return compute_permutation_p_value(
            scheme, rows, predicted, self.fold_indices, self.study.permutation_count
        )

    def score_subset(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the primary `metric`, its `value`, `ci_low` and `ci_high` on the samples `rows`.

        An AUC compares only samples of one fold. A site with more cases in a fold's test set has
        fewer in its training set, so pooling the folds would bias the site's AUC below 0.5.
        """
        metric = self.metrics[0]
        estimate = self._estimate_on_rows(metric, rows, weighted=True)
        groups = self.groups[rows]
        low = high = np.nan
        if len(set(groups)) >= _MIN_GROUPS_FOR_INTERVAL:
            fold_count = len(set(self.strata[rows]))
            # Of a pooled metric only one mean is estimated, but several folds imply refitting.
            fold_count = fold_count if metric.within_folds else min(fold_count, 2)
            low, high = compute_interval(estimate, groups, fold_count, metric.scale)
        return {"metric": metric.name, "value": estimate.value, "ci_low": low, "ci_high": high}

    def build_site_rows(self) -> Records:
        """Yield a row of sites.tsv for each site, with the primary metric and its 95% CI."""
        site_indices = self.study.get_site_indices(self.sample_ids)
        for index, name in enumerate(self.study.sites.classes if self.study.sites else ()):
            if len(rows := np.flatnonzero(site_indices == index)):
                count = len({get_participant_id(self.sample_ids[row]) for row in rows})
                yield self.key._asdict() | {"site": name} | self.score_subset(rows) | {"n": count}

    def build_age_gap_rows(self) -> Records:
        """Yield a row of age_gap.tsv for each sample, if the target is an age."""
        for fold in (fold for fold in self.fold_predictions if fold.age_bias):
            slope, intercept = fold.age_bias or (0, 0)
            columns = zip(
                build_id_columns(fold.people, self.study.scans),
                self.target.get_values(fold.people),
                to_host(fold.predicted[:, 0, 0]),
                strict=True,
            )
            for id_columns, age, predicted in columns:
                keys = {"target": self.key.target, "fold": fold.fold}
                yield id_columns | keys | build_gap_columns(age, predicted, slope * age + intercept)
