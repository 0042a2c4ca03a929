"""Estimate ridge costs for large cohorts by Lanczos quadrature, for all penalties together.

It needs only matrix products. A recurrence from a vector v gives nodes and weights for
v' f(kernel) v. From the labels, that yields their quadratic form. From random sign vectors, its
mean yields the log determinant. Both are upper bounds that fall with each step, so a fit whose
estimate has not converged cannot displace a better one.
"""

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

# Sign vectors are common to all mixtures, so that their errors largely cancel. The error per sample
# depends on their total number of values, so a larger cohort needs fewer vectors.
_SIGN_VALUE_COUNT = 48_000
_SIGN_VECTOR_RANGE = (4, 16)
_STEPS_PER_ROUND = 4
_MAX_ROUNDS = 50
_COST_TOLERANCE = 0.5  # on the change in one round, in twice the log likelihood
# A mixture stops once each penalty trails the best fit by a multiple of its own last change.
_BEST_PENALTY_PRUNING_FACTOR = 6
_PRUNING_FACTOR = 2
_RADAU_NODE = -PENALTIES[0] / 2  # below every eigenvalue, even after rounding


class _LanczosRecurrence:
    """The Lanczos recurrence on one kernel mixture, batched over the rows of `start_vectors`."""

    def __init__(self, mixture: Mixture, start_vectors: Array) -> None:
        self.mixture = mixture
        self._xp = xp = get_array_module(start_vectors)
        self._squared_norms = xp.square(start_vectors).sum(axis=1)
        self.vectors = (start_vectors / (xp.sqrt(self._squared_norms)[:, None] + 1e-300)).astype(
            "float32"
        )
        self._basis = self.vectors[:, None][:, :0]  # (n_vectors, capacity, n): all steps' vectors
        self._diagonal: list[Array] = []
        self._off_diagonal: list[Array] = []

    def advance(self, product: Array) -> None:
        """Run one step. `product` is `vectors` times the mixed kernel, and is overwritten."""
        xp = self._xp
        step = len(self._diagonal)
        if step == self._basis.shape[1]:
            extension = xp.empty((len(product), _STEPS_PER_ROUND, product.shape[1]), "float32")
            self._basis = xp.concatenate([self._basis, extension], axis=1)
        self._basis[:, step] = self.vectors
        self._diagonal.append((product * self.vectors).sum(axis=1))
        # The second pass keeps large eigenvalues from recurring, which would double the steps.
        for basis in (self._basis[:, max(step - 1, 0) : step + 1], self._basis[:, : step + 1]):
            product -= ((basis @ product[:, :, None]).swapaxes(1, 2) @ basis)[:, 0]
        self._off_diagonal.append(xp.linalg.norm(product, axis=1))
        self.vectors = product / (self._off_diagonal[-1][:, None] + 1e-30)

    def estimate_cost_terms(self, sign_count: int) -> tuple[Array, Array]:
        """Return log determinants (n_penalties,) and quadratic forms (n_penalties, n_columns).

        The first `sign_count` start vectors must be random signs, and the rest label columns.
        """
        xp = self._xp
        steps = xp.arange(len(self._diagonal))
        matrices = xp.zeros((len(self.vectors), len(steps), len(steps)))
        matrices[:, steps, steps] = xp.stack(self._diagonal, axis=1)
        # eigh reads only the lower triangle.
        matrices[:, steps[1:], steps[:-1]] = xp.stack(self._off_diagonal[:-1], axis=1)
        nodes, vectors = eigh(matrices)
        nodes = xp.maximum(nodes, 0)
        first = vectors[:, 0] * xp.sqrt(self._squared_norms)[:, None]
        last = vectors[:, -1] * self._off_diagonal[-1][:, None]
        penalties = xp.asarray(PENALTIES)[:, None]
        inverse = 1 / (nodes + penalties[:, :, None])
        logarithms = -(first**2 * xp.log(inverse)).sum(axis=2)
        # Gauss's rule underestimates the quadratic form. Radau's extra node bounds it above.
        pivots = (last**2 * (1 / (nodes - _RADAU_NODE) - inverse)).sum(axis=2)
        remainders = (first * last * inverse).sum(axis=2) ** 2 / (pivots + penalties + _RADAU_NODE)
        quadratic_forms = (first**2 * inverse).sum(axis=2) + remainders
        return logarithms[:, :sign_count].mean(axis=1), quadratic_forms[:, sign_count:]


def _advance_recurrences(recurrences: list[_LanczosRecurrence], kernels: ResidualKernels) -> None:
    """Advance every recurrence by one step, with one matrix product for each kernel."""
    xp = get_array_module(recurrences[0].vectors)
    products = {recurrence: xp.zeros_like(recurrence.vectors) for recurrence in recurrences}
    for name in kernels.scales:
        if matching := [recurrence for recurrence in recurrences if name in recurrence.mixture]:
            vectors = xp.concatenate([recurrence.vectors for recurrence in matching])
            stacked = kernels.multiply(name, vectors)
            for recurrence, product in zip(matching, xp.split(stacked, len(matching)), strict=True):
                products[recurrence] += recurrence.mixture[name] * product
    for recurrence in recurrences:
        recurrence.advance(products[recurrence])


def estimate_costs(
    kernels: ResidualKernels, candidates: list[Mixture], labels: Sequence[Array]
) -> Array:
    """Approximate `compute_costs` for every pair of kernel mixture and penalty.

    Args:
        kernels: The blocks' kernels.
        candidates: The kernel mixtures to compare.
        labels: Each target's residualised labels (n_train, n_labellings, k).

    Returns:
        (n_candidates * n_penalties, total labellings), with the penalty varying fastest.
    """
    xp = get_array_module(labels[0])
    rank = kernels.nuisance.rank
    n_train = len(labels[0])
    sign_count = int(np.clip(_SIGN_VALUE_COUNT // n_train, *_SIGN_VECTOR_RANGE))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (sign_count, n_train))
    start_vectors = xp.concatenate([xp.asarray(signs), stack_label_columns(labels).T])
    active = {
        index: _LanczosRecurrence(mixture, start_vectors)
        for index, mixture in enumerate(candidates)
    }
    costs = xp.full(
        (len(candidates), len(PENALTIES), sum(target.shape[1] for target in labels)), np.inf
    )
    for _ in range(_MAX_ROUNDS):
        previous_costs = costs.copy()
        for _ in range(_STEPS_PER_ROUND):
            _advance_recurrences(list(active.values()), kernels)
        for index, recurrence in active.items():
            costs[index] = compute_costs(*recurrence.estimate_cost_terms(sign_count), labels, rank)
        change = abs(costs - previous_costs)
        is_best_penalty = costs == costs.min(axis=1, keepdims=True)
        factors = xp.where(is_best_penalty, _BEST_PENALTY_PRUNING_FACTOR, _PRUNING_FACTOR)
        is_competitive = costs - costs.min(axis=(0, 1)) <= factors * change
        is_active = ((change > _COST_TOLERANCE) & is_competitive).any(axis=(1, 2))
        active = {index: recurrence for index, recurrence in active.items() if is_active[index]}
        if not active:
            break
    return costs.reshape(-1, costs.shape[2])
