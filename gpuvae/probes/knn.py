"""The k-nearest-neighbours probe, from cuML on a GPU and from scikit-learn on a CPU."""

from collections.abc import Sequence

import numpy as np

from gpuvae import label_encoding
from gpuvae.config.recipe import Recipe
from gpuvae.probes.base import Labels, Probe, ProbeInputs, ProbeResult
from gpuvae.probes.tuning import BlockScaler, ScanProblem, fit_on_scans, select_hyperparameter
from gpuvae.runtime.arrays import Array
from gpuvae.runtime.backend import Backend

NEIGHBOUR_COUNTS = (5, 15, 45)


def predict_knn(problem: ScanProblem, neighbour_count: float, backend: Backend) -> Array:
    """Fit k nearest neighbours on `problem.train`, and return predictions (n_test, k).

    Classes are regressed as indicators, which gives each class's fraction of the neighbours.
    """
    xp = backend.xp
    to_input = backend.to_estimator_input
    encoded = label_encoding.encode_labels(problem.labels, problem.n_classes)
    count = min(int(neighbour_count), len(encoded))
    estimator = backend.build_estimator("KNeighborsRegressor", n_neighbors=count)
    estimator.fit(to_input(problem.train), to_input(encoded.astype("float32")))
    outputs = xp.asarray(estimator.predict(to_input(problem.test)), dtype=float)
    mean = xp.asarray(encoded.mean(axis=0))
    return label_encoding.decode_predictions(
        outputs.reshape(len(problem.test), -1) - mean, mean, problem.n_classes
    )


def _fit_knn_probe(
    inputs: ProbeInputs, targets: Sequence[Labels], recipe: Recipe, backend: Backend
) -> list[ProbeResult]:
    """Fit each target, with the neighbour count selected by inner cross-validation."""

    def solve_problem(problem: ScanProblem, scaler: BlockScaler) -> ProbeResult:
        best_count, held_out = select_hyperparameter(
            problem, lambda p, n: predict_knn(p, n, backend), NEIGHBOUR_COUNTS, recipe.seed
        )
        return ProbeResult(
            predict_knn(problem, best_count, backend)[:, None],
            lambda: (np.arange(len(held_out)), held_out),
        )

    return [fit_on_scans(inputs, labels, solve_problem) for labels in targets]


KNN: Probe = Probe("nearest neighbours on concatenated time steps", "steps", _fit_knn_probe)
MEAN_KNN: Probe = Probe("nearest neighbours on the time mean", "time_mean", _fit_knn_probe)
