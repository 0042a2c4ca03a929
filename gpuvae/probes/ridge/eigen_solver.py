"""Tune ridge exactly: one eigendecomposition of a mixture covers every penalty and labelling."""

from collections.abc import Sequence

import numpy as np

from gpuvae.probes.ridge.kernels import ResidualKernels
from gpuvae.probes.ridge.marginal_likelihood import (
    PENALTIES,
    Mixture,
    compute_costs,
    stack_label_columns,
)
from gpuvae.runtime.arrays import Array, get_array_module
from gpuvae.runtime.backend import eigh
from gpuvae.runtime.threads import map_in_threads

_MAX_THREADED_LABEL_SIZE = 2**23  # above this, per-thread copies would exhaust memory


def tune_and_predict(
    kernels: ResidualKernels, candidates: list[Mixture], labels: Sequence[Array]
) -> tuple[Array, Array]:
    """Select each labelling's kernel mixture and penalty by marginal likelihood, and predict.

    Args:
        kernels: The blocks' kernels. They are decomposed in their own precision.
        candidates: The kernel mixtures to compare.
        labels: Each target's residualised labels (n_train, n_labellings, k).

    Returns:
        Each labelling's choice, as candidate index * len(PENALTIES) + penalty index, and the
        predictions (n_test, n_columns) in the column order of `stack_label_columns`.
    """
    xp = get_array_module(labels[0])
    columns = stack_label_columns(labels)
    n = len(columns)
    squared_norms = xp.square(columns).sum(axis=0)
    widths = np.concatenate([np.full(target.shape[1], target.shape[2]) for target in labels])
    labelling_indices = xp.asarray(np.repeat(np.arange(len(widths)), widths))  # of each column

    def evaluate_mixture(mixture: Mixture) -> tuple[Array, Array, Array]:
        mixed = kernels.mix(mixture, kernels.dtype)
        eigenvalues, eigenvectors = eigh(mixed[:n])
        inverse = 1 / (xp.maximum(eigenvalues, 0) + xp.asarray(PENALTIES)[:, None])
        projected = eigenvectors.astype(float).T @ columns  # float64, so that equal labels tie
        log_determinants = -xp.log(inverse).sum(axis=1)
        squares = xp.square(projected)
        # Float32 eigenvectors change a column's norm enough to reorder costs that nearly tie.
        quadratic_forms = inverse @ squares * (squared_norms / (squares.sum(axis=0) + 1e-300))
        cost = compute_costs(log_determinants, quadratic_forms, labels, kernels.nuisance.rank)
        penalty_indices = cost.argmin(axis=0)
        projected *= inverse.T.take(penalty_indices[labelling_indices], axis=1)
        return cost.min(axis=0), penalty_indices, mixed[n:] @ eigenvectors @ projected

    results = map_in_threads(
        evaluate_mixture, candidates, xp is np and columns.size < _MAX_THREADED_LABEL_SIZE
    )
    min_cost, choices, predicted = next(results)
    for index, (cost, penalty_indices, mixture_predicted) in enumerate(results, start=1):
        is_better = cost < min_cost
        min_cost = xp.minimum(cost, min_cost)
        choices = xp.where(is_better, index * len(PENALTIES) + penalty_indices, choices)
        predicted = xp.where(is_better[labelling_indices], mixture_predicted, predicted)
    return choices, predicted
