"""Logarithms of many small matrices by Chebyshev interpolation, which needs only matrix products.

On a CPU that takes about half the time of their eigendecompositions.
"""

import functools
import math

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from gpuvae.runtime.arrays import Array, get_array_module

# The series is truncated where its terms have decayed by the dtype's epsilon to this power. The
# remaining error is about 1e-5 in float32, which is near the rounding error of the products.
_TOLERANCE_EXPONENT = 0.62


@functools.cache
def _fit_coefficients(upper_bound: float, divide: bool, epsilon: float) -> np.ndarray:
    """Interpolate log(1 + x), divided by x if `divide`, for x from 0 to `upper_bound`.

    Returns:
        c (n_powers, s), such that the function is the sum of c[j, i] * T_s(z) ** j * T_i(z). T_i is
        a Chebyshev polynomial, and z is x mapped to [-1, 1]. This form (Paterson and Stockmeyer's)
        takes about 2 * sqrt(degree) matrix products.
    """
    decay_rate = math.acosh(1 + 2 / upper_bound)  # from the singularity at x = -1
    degree = -_TOLERANCE_EXPONENT * math.log(epsilon) / decay_rate
    basis_size = math.ceil(math.sqrt(degree))
    power_count = math.ceil(degree / basis_size)
    nodes = chebyshev.chebpts1(basis_size * power_count)
    basis = chebyshev.chebvander(nodes, basis_size)
    powers = polynomial.polyvander(basis[:, -1], power_count - 1)
    design = (powers[:, :, None] * basis[:, None, :-1]).reshape(len(nodes), -1)
    x = (nodes + 1) * upper_bound / 2
    return np.linalg.solve(design, np.log1p(x) / (x if divide else 1)).reshape(power_count, -1)


def _evaluate_interpolant(matrices: Array, upper_bound: float, divide: bool) -> Array:
    """Evaluate `_fit_coefficients` at `matrices` (n, d, d), of eigenvalues up to `upper_bound`."""
    xp = get_array_module(matrices)
    dtype = matrices.dtype
    coefficients = _fit_coefficients(upper_bound, divide, float(np.finfo(dtype).eps))
    basis = xp.empty((coefficients.shape[1] + 1, *matrices.shape), dtype=dtype)
    basis[0] = xp.eye(matrices.shape[1], dtype=dtype)
    basis[1] = matrices * (2 / upper_bound) - basis[0]
    doubled = 2 * basis[1]
    for order in range(2, len(basis)):
        xp.subtract(doubled @ basis[order - 1], basis[order - 2], out=basis[order])
    terms = xp.asarray(coefficients, dtype=dtype) @ basis[:-1].reshape(len(basis) - 1, -1)
    terms = terms.reshape(-1, *matrices.shape)
    for power in range(len(terms) - 1, 0, -1):  # Horner's rule
        terms[power - 1] += basis[-1] @ terms[power]
    return terms[0]


def compute_log1p(matrices: Array, divide: bool = False) -> Array:
    """Return log(I + A) for each positive semidefinite A in `matrices` (n, d, d).

    With `divide`, return log(I + A) / A, which has the eigenvalue 1 where A has 0. Each result
    depends only on its own matrix.
    """
    xp = get_array_module(matrices)
    # The Frobenius norm bounds the eigenvalues. Matrices are batched by the next power of sqrt(2).
    squared_norms = xp.nan_to_num(xp.square(matrices).sum(axis=(1, 2)), posinf=1)
    exponents = xp.ceil(xp.log2(xp.maximum(squared_norms, 1)))
    result = xp.empty_like(matrices)
    for exponent in xp.unique(exponents).tolist():
        indices = xp.flatnonzero(exponents == exponent)
        result[indices] = _evaluate_interpolant(matrices[indices], 2 ** (exponent / 2), divide)
    return result
