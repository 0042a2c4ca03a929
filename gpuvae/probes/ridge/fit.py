"""The linear probe: ridge regression in its dual form, for many targets and permutations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np
import torch

from gpuvae.feature_extractors.base import BlockCombinations, FeatureBlocks
from gpuvae.indexing import sample_evenly
from gpuvae.probes.ridge import lanczos
from gpuvae.probes.ridge.cholesky_solver import CholeskySolver
from gpuvae.probes.ridge.eigen_solver import tune_and_predict
from gpuvae.probes.ridge.kernels import NuisanceRegressor, ResidualKernels, compute_kernel
from gpuvae.probes.ridge.marginal_likelihood import (
    PENALTIES,
    Mixture,
    compute_column_offsets,
    list_mixtures,
)
from gpuvae.runtime.arrays import Array, get_array_module
from gpuvae.runtime.threads import map_in_threads

_MAX_EIGEN_SAMPLES = 1600  # above this n_train, Lanczos is used unless labels are permuted
_TIE_TOLERANCE = 6.0  # in twice the log likelihood
_MAX_TIED_CANDIDATES = 3
_MAX_LOO_SAMPLES = 1500
_MAX_FLOAT32_CONDITION = 4e5  # on n_train / penalty, which bounds the system's condition number


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """One target's ridge fit. All fields but the first describe only the observed labelling, 0."""

    centred_predictions: Array  # (n_test, n_labellings, k): minus the training mean
    mixture: dict[str, float]
    penalty: float
    smoother: Array  # (n_tracked, n_train): d prediction / d training label
    loo_indices: np.ndarray  # into the training rows
    loo_residuals: Array  # (len(loo_indices), k): leave-one-out residuals
    dual_coefficients: Array  # (n_train, k): the weight of each training row
    # A block's primal weights are centred_rows.T @ dual_coefficients * factor.
    block_factors: dict[str, float]


def _build_solver(
    kernels: ResidualKernels, candidates: list[Mixture], choice: int
) -> CholeskySolver:
    """Factorise the system for `choice`: candidate index * len(PENALTIES) + penalty index."""
    candidate_index, penalty_index = divmod(choice, len(PENALTIES))
    penalty = float(PENALTIES[penalty_index])
    is_large_and_stable = (
        _MAX_EIGEN_SAMPLES < kernels.nuisance.n_train < _MAX_FLOAT32_CONDITION * penalty
    )
    mixed = kernels.mix(
        candidates[candidate_index],
        kernels.dtype if is_large_and_stable else float,
        # The margin keeps the kernels' rounding from making the matrix indefinite.
        diagonal_margin=8 * float(np.finfo(kernels.dtype).eps),
    )
    return CholeskySolver(torch.from_dlpack(mixed), penalty)


def _list_near_ties(estimated_costs: Array) -> list[int]:
    """Return the indices of the lowest `estimated_costs`, whose order needs the exact cost."""
    return [
        int(index)
        for index in estimated_costs.argsort()[:_MAX_TIED_CANDIDATES]
        if estimated_costs[index] <= estimated_costs.min() + _TIE_TOLERANCE
    ]


def _fit_targets(
    kernels: ResidualKernels,
    candidates: list[Mixture],
    labels: Sequence[Array],
    loo_indices: np.ndarray,
    smoother_indices: np.ndarray,
    is_exact: bool,
) -> list[RidgeFit]:
    """Tune and fit targets that have the same confounds. See `fit_ridge` for the arguments.

    `loo_indices` identifies the last training rows, which get leave-one-out residuals. Unless
    `is_exact`, tuning is by Lanczos quadrature, and the only test rows of the kernels are those of
    `smoother_indices`. `kernels.predict` then returns all test rows after those.
    """
    xp = get_array_module(labels[0])
    nuisance = kernels.nuisance
    residuals = list(map(nuisance.residualize_labels, labels))
    labelling_offsets = np.cumsum([0, *(target.shape[1] for target in labels)]).tolist()
    column_offsets = compute_column_offsets(labels)
    predicted = None
    if is_exact:
        choices, predicted = tune_and_predict(kernels, candidates, residuals)
        shortlists = [[int(choices[offset])] for offset in labelling_offsets[:-1]]
    else:
        estimates = lanczos.estimate_costs(kernels, candidates, residuals)
        shortlists = list(map(_list_near_ties, estimates.T))
    loo_basis = nuisance.basis[nuisance.n_train - len(loo_indices) : nuisance.n_train]
    leverage = torch.from_dlpack(xp.square(loo_basis).sum(axis=1))
    smoother_rows = torch.tensor(
        smoother_indices if is_exact else np.arange(len(smoother_indices)), device=leverage.device
    )

    def fit_choice(target_index: int, choice: int) -> tuple[float, RidgeFit]:
        """Return the exact cost of `choice` for the target's observed labels, and its fit."""
        observed = torch.from_dlpack(residuals[target_index])[:, 0]
        candidate_index, penalty_index = divmod(choice, len(PENALTIES))
        mixture = candidates[candidate_index]
        solver = _build_solver(kernels, candidates, choice)
        dual = solver.solve(observed)
        if predicted is None:
            products = kernels.predict(mixture, xp.from_dlpack(dual))
            centred = products[nuisance.n_train + len(smoother_indices) :]
        else:  # observed and permuted labels use one solver, so that equal labels tie exactly
            centred = predicted[:, column_offsets[target_index] : column_offsets[target_index + 1]]
        return solver.compute_cost(observed, nuisance.rank), RidgeFit(
            centred_predictions=centred.reshape(len(centred), *labels[target_index].shape[1:]),
            mixture=mixture,
            penalty=float(PENALTIES[penalty_index]),
            smoother=xp.from_dlpack(solver.compute_smoother(smoother_rows)),
            loo_indices=loo_indices,
            loo_residuals=xp.from_dlpack(solver.compute_loo_residuals(dual, leverage)),
            dual_coefficients=xp.from_dlpack(dual),
            block_factors={name: weight * kernels.scales[name] for name, weight in mixture.items()},
        )

    return [
        min((fit_choice(index, choice) for choice in shortlist), key=itemgetter(0))[1]
        for index, shortlist in enumerate(shortlists)
    ]


def fit_ridge(
    blocks: FeatureBlocks,
    train: np.ndarray,
    test: np.ndarray,
    labels: Sequence[Array],
    confounds: Sequence[Array | None] = (),
    block_combinations: BlockCombinations | None = None,
    smoother_indices: np.ndarray | None = None,
) -> list[RidgeFit]:
    """Fit kernel ridge regression for each target, tuned by marginal likelihood.

    Args:
        blocks: Features (n_samples, n_features) by block name.
        train: The row indices to fit on.
        test: The row indices to predict.
        labels: Each target's encoded labels (n_train, n_labellings, k).
        confounds: For each target, None or the columns (n_samples, d) to regress out of its
            features and labels. Targets with the same object share their decompositions.
        block_combinations: Each view's candidate block sets. By default each block is a view.
        smoother_indices: The indices into `test` that get a smoother row. By default, all.
    """
    xp = get_array_module(labels[0])
    n_train = len(train)
    loo_indices = sample_evenly(np.arange(n_train), _MAX_LOO_SAMPLES)
    # Leave-one-out residuals are cheap for the last training rows.
    order = np.concatenate([np.delete(np.arange(n_train), loo_indices), loo_indices])
    inverse_order = xp.asarray(np.argsort(order))
    smoother_indices = np.arange(len(test)) if smoother_indices is None else smoother_indices
    is_exact = n_train <= _MAX_EIGEN_SAMPLES or any(target.shape[1] > 1 for target in labels)
    # A large cohort is predicted from its features, which spares most test rows of the kernels.
    kernel_rows = np.concatenate([train[order], test if is_exact else test[smoother_indices]])
    rows = xp.asarray(kernel_rows if is_exact else np.concatenate([kernel_rows, test]))
    candidates = list_mixtures(block_combinations or {name: [(name,)] for name in blocks})
    intercept = NuisanceRegressor(xp.zeros((len(rows), 0)), n_train)
    kernel_results = map_in_threads(
        lambda block: compute_kernel(block, rows[: len(kernel_rows)], intercept),
        [*blocks.values()],
        xp is np and n_train <= _MAX_EIGEN_SAMPLES,
    )
    centred_kernels = dict(zip(blocks, kernel_results, strict=True))
    confounds = confounds or [None] * len(labels)
    target_batches = defaultdict(list)
    for target_index, columns in enumerate(confounds):
        target_batches[id(columns)].append(target_index)
    fits = {}
    for target_indices in target_batches.values():
        columns = confounds[target_indices[0]]
        nuisance = intercept if columns is None else NuisanceRegressor(columns[rows], n_train)
        batch_fits = _fit_targets(
            ResidualKernels(blocks, rows, centred_kernels, nuisance),
            candidates,
            [labels[index][xp.asarray(order)] for index in target_indices],
            loo_indices,
            smoother_indices,
            is_exact,
        )
        for target_index, fit in zip(target_indices, batch_fits, strict=True):
            fits[target_index] = replace(
                fit,
                smoother=fit.smoother[:, inverse_order],
                dual_coefficients=fit.dual_coefficients[inverse_order],
            )
    return [fits[target_index] for target_index in range(len(labels))]
