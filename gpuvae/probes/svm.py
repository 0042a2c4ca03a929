"""Support vector machines, from cuML on a GPU and from scikit-learn on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuvae import label_encoding
from gpuvae.config.recipe import Recipe
from gpuvae.feature_extractors.base import FeaturePurpose
from gpuvae.probes.base import FittedLinearProbe, Labels, Probe, ProbeInputs, ProbeResult
from gpuvae.probes.tuning import BlockScaler, ScanProblem, fit_on_scans, select_hyperparameter
from gpuvae.runtime.arrays import Array
from gpuvae.runtime.backend import Backend

COSTS = (1.0, 0.1, 10.0)  # the first wins a tie


@dataclass(frozen=True, eq=False)
class _ColumnEstimator:
    """Predicts one output column as `estimator(rows) * gain + offset`."""

    estimator: Any  # None if the training labels or features are constant
    backend: Backend
    is_classifier: bool = True
    gain: float = 1
    offset: float = 0

    def __call__(self, rows: Array) -> Array:
        xp = self.backend.xp
        estimator = self.estimator
        if estimator is None:
            return xp.full(len(rows), self.offset)
        predict = estimator.decision_function if self.is_classifier else estimator.predict
        output = xp.asarray(predict(self.backend.to_estimator_input(rows)), dtype=float).reshape(-1)
        return output * self.gain + self.offset

    def compute_weights(self, width: int) -> Array:
        """Return a linear kernel's coefficients (width,), multiplied by `gain`."""
        xp = self.backend.xp
        estimator = self.estimator
        return xp.asarray(estimator.coef_).reshape(-1) * self.gain if estimator else xp.zeros(width)


def _fit_column_estimators(
    problem: ScanProblem, cost: float, backend: Backend, kernel: str
) -> list[_ColumnEstimator]:
    """Fit one SVC or SVR for each output column, with `cost` as C.

    Classes are fitted one-vs-rest here, because cuML's multiclass SVC copies to the host.
    """
    to_input = backend.to_estimator_input
    # cuML divides by the features' variance to scale gamma, even with a linear kernel.
    has_constant_features = not problem.train.var()

    def fit_estimator(name: str, labels: np.ndarray, weights: np.ndarray) -> Any:
        estimator = backend.build_estimator(name, C=cost, kernel=kernel)
        columns = (to_input(column.astype("float32")) for column in (labels, weights))
        estimator.fit(to_input(problem.train), *columns)
        return estimator

    def fit_classifier(is_member: np.ndarray) -> _ColumnEstimator:
        if not 0 < is_member.sum() < len(is_member):
            return _ColumnEstimator(None, backend, offset=2 * is_member[0] - 1)
        if has_constant_features:
            return _ColumnEstimator(None, backend)
        weights = problem.compute_balanced_weights(is_member)
        column_estimator = _ColumnEstimator(fit_estimator("SVC", is_member, weights), backend)
        # At a low cost the intercept is arbitrary, so the threshold goes between the classes.
        threshold = column_estimator(problem.train) @ backend.xp.asarray(weights / weights.sum())
        return replace(column_estimator, offset=-float(threshold))

    if problem.n_classes:
        return list(
            map(fit_classifier, label_encoding.encode_labels(problem.labels, problem.n_classes).T)
        )
    centre = problem.labels.mean()
    if has_constant_features:
        return [_ColumnEstimator(None, backend, offset=centre)]
    scale = problem.labels.std() or 1
    estimator = fit_estimator("SVR", (problem.labels - centre) / scale, problem.weights)
    return [_ColumnEstimator(estimator, backend, is_classifier=False, gain=scale, offset=centre)]


def _predict_columns(estimators: list[_ColumnEstimator], rows: Array) -> Array:
    return estimators[0].backend.xp.stack(
        [column_estimator(rows) for column_estimator in estimators], axis=1
    )


def predict_svm(problem: ScanProblem, cost: float, backend: Backend, kernel: str) -> Array:
    """Fit an SVM with C = `cost` on `problem.train`, and return predictions (n_test, k)."""
    return _predict_columns(_fit_column_estimators(problem, cost, backend, kernel), problem.test)


def _build_linear_probe(
    estimators: list[_ColumnEstimator], scaler: BlockScaler
) -> FittedLinearProbe:
    """Combine linear-kernel estimators and their scaler into weights on the unscaled blocks."""
    xp = estimators[0].backend.xp
    width = sum(map(len, scaler.centres.values()))
    remaining = xp.stack(
        [column_estimator.compute_weights(width) for column_estimator in estimators], axis=1
    )
    intercept = _predict_columns(estimators, xp.zeros((1, width), dtype="float32"))[0]
    weights = {}
    for name, centre in sorted(scaler.centres.items()):
        weights[name] = remaining[: len(centre)] / scaler.scales[name]
        intercept = intercept - centre @ weights[name]
        remaining = remaining[len(centre) :]
    return FittedLinearProbe(weights, intercept)


def _fit_svm_probe(
    inputs: ProbeInputs, targets: Sequence[Labels], recipe: Recipe, backend: Backend
) -> list[ProbeResult]:
    """Fit each target, with C selected by inner cross-validation."""
    kernel = recipe.probe.kernel

    def solve_problem(problem: ScanProblem, scaler: BlockScaler) -> ProbeResult:
        cost, held_out = select_hyperparameter(
            problem, lambda p, c: predict_svm(p, c, backend, kernel), COSTS, recipe.seed
        )
        estimators = _fit_column_estimators(problem, cost, backend, kernel)
        return ProbeResult(
            predicted=_predict_columns(estimators, problem.test)[:, None],
            predict_held_out=lambda: (np.arange(len(held_out)), held_out),
            # With another kernel, the support vectors are participant-level data.
            build_fitted_probe=(lambda: _build_linear_probe(estimators, scaler))
            if kernel == "linear"
            else None,
        )

    return [fit_on_scans(inputs, labels, solve_problem) for labels in targets]


def _define_probe(feature_description: str, purpose: FeaturePurpose) -> Probe:
    return Probe(
        f"a support vector machine on {feature_description}",
        purpose,
        _fit_svm_probe,
        FittedLinearProbe.from_arrays,
    )


SVM: Probe = _define_probe("concatenated time steps", "steps")
MEAN_SVM: Probe = _define_probe("the time mean", "time_mean")
