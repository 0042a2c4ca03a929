"""Regress covariates out of NumPy arrays, CuPy arrays or tensors."""

from gpuvae.runtime.arrays import Array


def residualize(values: Array, basis: Array, train_count: int | None = None) -> Array:
    """Return `values` (n, ...) minus their least-squares fit on the columns of `basis` (n, rank).

    The coefficients are fitted on the first `train_count` rows, by default all, and `basis` must be
    orthonormal over those rows. Both arrays must have the same library, device and dtype.
    """
    flat = values.reshape(len(values), -1) if values.ndim > 2 else values
    fitted = basis @ (basis[:train_count].T @ flat[:train_count])
    return (flat - fitted).reshape(values.shape)
