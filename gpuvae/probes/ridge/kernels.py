"""Linear kernels of samples' features, with the mean and any confounds regressed out."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from gpuvae.feature_extractors.base import FeatureBlocks
from gpuvae.probes.ridge.marginal_likelihood import Mixture
from gpuvae.residuals import residualize
from gpuvae.runtime.arrays import Array, get_array_module

_MIN_COLUMN_CHUNK_SIZE = 4096
_ROW_CHUNK_SIZE = 1024  # kernel rows that are converted to float64 together
# Regressing confounds out of a kernel divides its relative rounding error by the fraction of
# variance that remains. Below this fraction, they are regressed out of the features instead.
_MIN_RESIDUAL_FRACTION = 0.03


class NuisanceRegressor:
    """Regresses out the mean, and any confounds, with coefficients from the training rows."""

    def __init__(self, design: Array, n_train: int) -> None:
        xp = get_array_module(design)
        design = design - design[:n_train].mean(axis=0)
        design = xp.concatenate([xp.ones((len(design), 1)), design], axis=1)
        _, singular_values, right_vectors = xp.linalg.svd(design[:n_train], full_matrices=False)
        self.rank = int((singular_values > 1e-8 * singular_values[0]).sum())
        self.basis = design @ (right_vectors[: self.rank].T / singular_values[: self.rank])
        self.n_train = n_train

    def residualize(self, values: Array) -> Array:
        """Return the residuals of `values` (n, d): the training rows, then any test rows."""
        return residualize(values, self.basis[: len(values)].astype(values.dtype), self.n_train)

    def residualize_features(self, features: Array) -> Array:
        """Return `residualize(features)`. `features` is centred in place, which is faster."""
        features -= features[: self.n_train].mean(axis=0)
        return self.residualize(features) if self.rank > 1 else features

    def residualize_labels(self, labels: Array) -> Array:
        """Return the residuals of `labels` (n_train, ...), with rounding errors set to zero."""
        flat = labels.reshape(len(labels), -1)
        residuals = self.residualize(flat)
        return (residuals * (abs(residuals) > 1e-10 * abs(flat).max())).reshape(labels.shape)


def _iterate_column_chunks(block: Array, rows: Array, n_train: int) -> Iterator[Array]:
    """Yield copies of `block[rows]`, a memory-bounded range of columns at a time."""
    chunk_size = max(_MIN_COLUMN_CHUNK_SIZE, n_train)  # each chunk costs a pass over the kernel
    for start in range(0, block.shape[1], chunk_size):
        yield block[:, start : start + chunk_size][rows]


def compute_kernel(block: Array, rows: Array, nuisance: NuisanceRegressor) -> Array:
    """Return the linear kernel (len(rows), n_train) of residualised features.

    `rows` indexes `block`, training rows first. The kernel is zero if the residuals are only
    rounding errors, as for a constant block.
    """
    xp = get_array_module(block)
    n_train = nuisance.n_train
    kernel = xp.zeros((len(rows), n_train), dtype=block.dtype)
    sum_of_squares = 0.0
    for chunk in _iterate_column_chunks(block, rows, n_train):
        sum_of_squares += xp.vdot(chunk[:n_train], chunk[:n_train])
        train, test = xp.split(nuisance.residualize_features(chunk), [n_train])
        kernel[:n_train] += train @ train.T  # NumPy detects the symmetry, which halves the cost
        kernel[n_train:] += test @ train.T
    kernel *= xp.trace(kernel[:n_train]) > 1e-10 * sum_of_squares
    return kernel


class ResidualKernels:
    """Each block's kernel after a nuisance regression, scaled to a mean training diagonal of 1.

    The regression is a low-rank update that is applied on use, so all sets of confounds share one
    centred kernel for each block.

    Args:
        blocks: Features (n_samples, n_features) by block name.
        rows: Indices into the blocks, training rows first.
        centred_kernels: Each block's `compute_kernel` without confounds, for the training rows
            and any number of the next `rows`. They are not modified.
        nuisance: The regression, with a basis row for each of `rows`.
    """

    def __init__(
        self,
        blocks: FeatureBlocks,
        rows: Array,
        centred_kernels: FeatureBlocks,
        nuisance: NuisanceRegressor,
    ) -> None:
        self.nuisance = nuisance
        self._xp = xp = get_array_module(rows)
        self._blocks = blocks
        self._rows = rows
        row_count = len(next(iter(centred_kernels.values())))
        self._basis = nuisance.basis[:row_count]
        self._row_chunks = [
            slice(start, start + _ROW_CHUNK_SIZE) for start in range(0, row_count, _ROW_CHUNK_SIZE)
        ]
        self._kernels = dict(centred_kernels)
        self._projections: FeatureBlocks = {}  # kernel @ training basis, in float64
        self.scales: dict[str, float] = {}
        self.dtype = xp.result_type(*(kernel.dtype for kernel in centred_kernels.values()))
        for name, block in blocks.items():
            trace, residual_trace = self._project_kernel(name)
            if residual_trace < _MIN_RESIDUAL_FRACTION * trace:
                self._kernels[name] = compute_kernel(block, rows[:row_count], nuisance)
                _, residual_trace = self._project_kernel(name)
            self.scales[name] = nuisance.n_train / residual_trace if residual_trace > 1e-30 else 0.0

    def _project_kernel(self, name: str) -> tuple[float, float]:
        """Store the kernel's projection, and return its trace before and after the regression."""
        kernel = self._kernels[name]
        n_train = self.nuisance.n_train
        basis = self.nuisance.basis[:n_train]
        projection = self._xp.concatenate([kernel[rows] @ basis for rows in self._row_chunks])
        self._projections[name] = projection
        trace = float(kernel.diagonal().sum(dtype=float))
        return trace, trace - float((basis * projection[:n_train]).sum())

    def mix(self, mixture: Mixture, dtype: DTypeLike, diagonal_margin: float = 0) -> Array:
        """Return the weighted sum (kernel rows, n_train) of kernels, as `dtype`.

        `diagonal_margin` times the training diagonal before the regression is added to the result.
        """
        xp = self._xp
        basis = self._basis
        n_train = self.nuisance.n_train
        # Weights are rounded first, so that a kernel and its update get exactly the same one.
        weights = {
            name: float(np.array(weight * self.scales[name], dtype))
            for name, weight in mixture.items()
        }
        projection: Array = sum(
            weight * self._projections[name] for name, weight in weights.items()
        )
        left = xp.concatenate([projection, basis], axis=1)
        right = xp.concatenate(
            [basis[:n_train], self.nuisance.residualize(projection[:n_train])], axis=1
        )
        mixed = xp.empty((len(basis), n_train), dtype=dtype)
        for rows in self._row_chunks:
            chunk = left[rows] @ -right.T
            for name, weight in weights.items():
                chunk += weight * self._kernels[name][rows].astype(dtype, copy=False)
            mixed[rows] = chunk
        indices = xp.arange(n_train)
        for name, weight in weights.items():
            mixed[indices, indices] += diagonal_margin * weight * self._kernels[name].diagonal()
        return mixed

    def predict(self, mixture: Mixture, dual: Array) -> Array:
        """Return the mixed kernel times `dual` (n_train, k) for all `rows`, from the features."""
        n_train = self.nuisance.n_train
        dual = self.nuisance.residualize(dual).astype(self.dtype)
        products = self._xp.zeros((len(self._rows), dual.shape[1]))
        for name, weight in mixture.items():
            for chunk in _iterate_column_chunks(self._blocks[name], self._rows, n_train):
                features = self.nuisance.residualize_features(chunk)
                products += features @ (features[:n_train].T @ dual) * (weight * self.scales[name])
        return products

    def multiply(self, name: str, vectors: Array) -> Array:
        """Return `vectors` (n_vectors, n_train) times the training rows of the block's kernel."""
        residualize_columns = self.nuisance.residualize
        product = residualize_columns(vectors.T).T @ self._kernels[name][: self.nuisance.n_train]
        return residualize_columns(product.T).T * self.scales[name]
