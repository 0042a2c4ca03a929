"""The marginal likelihood that tunes the linear probe. It needs no inner folds that could leak."""

import itertools
from collections.abc import Sequence

import numpy as np

from gpuvae.feature_extractors.base import BlockCombinations
from gpuvae.runtime.arrays import Array, get_array_module

PENALTIES = np.logspace(-3, 4, 22)  # in units of the mean squared norm of the features
_VIEW_WEIGHTS = (1.0, 0.25, 0.0)

Mixture = dict[str, float]  # the weight of each block's kernel


def _is_simple_weighting(weights: tuple[float, ...]) -> bool:
    """Return whether these view weights are among the candidates for more than two views.

    Either at most two weights are 1 and the rest are equal, or all are 1 except at most one 0.
    """
    reduced = [weight for weight in weights if weight != 1]
    return len(set(reduced)) <= 1 if weights.count(1) <= 2 else reduced in ([], [0])


def list_mixtures(block_combinations: BlockCombinations) -> list[Mixture]:
    """List the candidate kernel mixtures, each a dict of block weights that sum to 1.

    They cover each view at each weight, in each of its block combinations. More than two views
    would give thousands, so their weightings are restricted, and all views use their nth
    combination together.
    """
    mixtures = []
    has_many_views = len(block_combinations) > 2
    for weights in itertools.product(_VIEW_WEIGHTS, repeat=len(block_combinations)):
        if 1 not in weights or (has_many_views and not _is_simple_weighting(weights)):
            continue
        view_weights = {
            view: weight for view, weight in zip(block_combinations, weights, strict=True) if weight
        }
        view_combinations = [block_combinations[view] for view in view_weights]
        aligned = (
            [c[min(n, len(c) - 1)] for c in view_combinations]
            for n in range(max(map(len, view_combinations)))
        )
        for choice in aligned if has_many_views else itertools.product(*view_combinations):
            pairs = zip(choice, view_weights.values(), strict=True)
            mixture = {block: weight for combination, weight in pairs for block in combination}
            mixtures.append({block: w / sum(mixture.values()) for block, w in mixture.items()})
    return mixtures


def stack_label_columns(labels: Sequence[Array]) -> Array:
    """Concatenate each target's labels (n, n_labellings, k) into one (n, n_columns) matrix."""
    return get_array_module(labels[0]).concatenate(
        [target.reshape(len(target), -1) for target in labels], axis=1
    )


def compute_column_offsets(labels: Sequence[Array]) -> list[int]:
    """Return each target's first column in `stack_label_columns`, then the column count."""
    return np.cumsum([0, *(target[0].size for target in labels)]).tolist()


def compute_costs(
    log_determinants: Array, quadratic_forms: Array, labels: Sequence[Array], rank: int
) -> Array:
    """Return -2 times the restricted log likelihood, with the noise variance profiled out.

    Args:
        log_determinants: (n_penalties,): log det A, where A is the kernel plus a penalty.
        quadratic_forms: (n_penalties, n_columns): y' A^-1 y for each label column y.
        labels: Each target's labels (n_train, n_labellings, k). Only their shapes are used.
        rank: The rank of the nuisance regression.

    Returns:
        (n_penalties, total labellings). Lower is better.
    """
    xp = get_array_module(quadratic_forms)
    parts = xp.split(quadratic_forms, compute_column_offsets(labels)[1:-1], axis=1)
    pairs = zip(parts, labels, strict=True)
    summed = [part.reshape(-1, *target.shape[1:]).sum(axis=2) for part, target in pairs]
    data_term = (len(labels[0]) - rank) * xp.log(xp.concatenate(summed, axis=1) + 1e-300)
    # Each nuisance direction has eigenvalue 0 and no residual, so its term is subtracted.
    return data_term + (log_determinants - rank * xp.log(xp.asarray(PENALTIES)))[:, None]
