"""Solve dual ridge equations by Cholesky factorisation in torch; NumPy cannot reuse a factor."""

import math

import torch
from torch import Tensor


class CholeskySolver:
    """The exact solver for one kernel K and penalty. Its cost is cubic in n_train.

    `kernel` (n_train + n_test, n_train) is overwritten, and factorised in its own precision. All
    other tensors are float64.
    """

    def __init__(self, kernel: Tensor, penalty: float) -> None:
        train, self._test = kernel.tensor_split([kernel.shape[1]])
        train.diagonal().add_(penalty)
        # The transpose is in LAPACK's order, so it is factorised in place.
        self._factor = torch.linalg.cholesky(train.T, out=train.T)
        self._penalty = penalty

    def solve(self, columns: Tensor) -> Tensor:
        """Return (K + penalty * I)^-1 @ `columns`, for `columns` (n_train, k)."""
        factor = self._factor
        intermediate = torch.linalg.solve_triangular(factor, columns.to(factor), upper=False)
        return torch.linalg.solve_triangular(factor.T, intermediate, upper=True).double()

    def compute_cost(self, labels: Tensor, rank: int) -> float:
        """Return the cost of `labels` (n_train, k), as `marginal_likelihood.compute_costs` does."""
        quadratic_form = (labels * self.solve(labels)).sum() + 1e-300
        diagonal = self._factor.diagonal().double()
        log_determinant = 2 * diagonal.log().sum() - rank * math.log(self._penalty)
        return float((len(labels) - rank) * quadratic_form.log() + log_determinant)

    def compute_smoother(self, rows: Tensor) -> Tensor:
        """Return d prediction / d training label, as (len(rows), n_train), for the test `rows`."""
        return self.solve(self._test[rows].T).T

    def compute_loo_residuals(self, dual: Tensor, leverage: Tensor) -> Tensor:
        """Return the leave-one-out residuals (m, k) of the last m training rows.

        `leverage` (m,) is those rows' diagonal of the nuisance regression's hat matrix.
        """
        # The inverse's trailing block depends only on the factor's trailing block.
        rows = slice(-len(leverage), None)
        inverse = torch.cholesky_inverse(self._factor[rows, rows].double())
        precision = inverse.diagonal() - leverage / self._penalty
        return dual[rows] / precision.clamp(min=1e-300)[:, None]
