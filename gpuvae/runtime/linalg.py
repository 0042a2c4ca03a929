"""Small decompositions on the host, without the import time of `scipy.linalg`."""

import numpy as np


def compute_orthonormal_basis(matrix: np.ndarray, tolerance: float | None = None) -> np.ndarray:
    """Return an orthonormal basis (n, rank) of the columns of `matrix` (n, d).

    Args:
        tolerance: Singular values up to this fraction of the largest count as zero. By default,
            it is the rounding error.
    """
    basis, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    tolerance = tolerance or float(np.finfo(singular_values.dtype).eps * max(matrix.shape))
    return basis[:, singular_values > tolerance * singular_values.max(initial=0)]
