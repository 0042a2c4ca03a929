"""PCA of streamed rows, by subspace iteration or by cuML's or scikit-learn's IncrementalPCA.

Under autocast, subspace iteration computes its matrix products in the autocast dtype.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpuvae.indexing import sample_evenly, split_into_batches
from gpuvae.loaders.dataset import RowStream
from gpuvae.runtime.backend import Backend

MIN_RELATIVE_VARIANCE = 1e-6  # of the largest variance
_EXTRA_COMPONENTS = 32
_MAX_EXACT_ROWS = 1024  # with at most this many rows, the result is exact
_MAX_BATCH_SIZE = 512
_MAX_BATCH_VALUES = 2**24
_MIN_INCREMENTAL_BATCH_SIZE = 256
_CHUNK_ROWS_PER_COMPONENT = 32
_MIN_CHUNK_ROWS = 4096
_MAX_CHUNK_COUNT = 32
_MIN_ITERATION_COUNT = 12  # one for each chunk; with fewer chunks, the pass is repeated
_MAX_PASS_COUNT = 4


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """A fitted PCA projection."""

    centre: Tensor  # (n_voxels,)
    axes: Tensor  # (n_components, n_voxels), orthonormal, or zero past the rows' rank
    scale: Tensor | float = 1.0  # of each component
    # Only the subspace PCA sets the remaining fields.
    variances: Tensor = torch.zeros(0)  # noqa: RUF009
    total_variance: float = 0
    volume_indices: np.ndarray | None = None  # indices of the volumes that it was fitted on

    def encode(self, rows: Tensor) -> Tensor:
        """Project `rows` (n, n_voxels) to component scores (n, n_components)."""
        return ((rows - self.centre) @ self.axes.T).float() / self.scale

    def decode(self, latents: Tensor) -> Tensor:
        """Reconstruct rows (n, n_voxels) from component scores (n, n_components)."""
        return (latents * self.scale) @ self.axes + self.centre

    def is_fitted_on(self, volume_indices: np.ndarray, n_components: int) -> bool:
        """Return whether this PCA has `n_components` and was fitted on exactly these volumes."""
        if self.volume_indices is None:
            return False
        return len(self.axes) == n_components and np.array_equal(
            self.volume_indices, volume_indices
        )


def _compute_whitening(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues of `gram` in descending order, and the rows that whiten it.

    The row of a negligible eigenvalue is zero.
    """
    values, vectors = torch.linalg.eigh(gram.double())
    inverse = torch.where(values > MIN_RELATIVE_VARIANCE * values[-1], values.rsqrt(), 0)
    return values.flip(0).clamp(min=0).float(), (vectors * inverse).flip(1).T.float()


def _decompose_covariance(
    centre: Tensor, root: Tensor, n_components: int, total_variance: float
) -> PrincipalComponents:
    """Return the leading principal components of the covariance `root.T @ root`."""
    variances, whitening = _compute_whitening(root @ root.T)
    return PrincipalComponents(
        centre, whitening[:n_components] @ root, 1.0, variances[:n_components], total_variance
    )


def _fit_exact_pca(rows: Tensor, n_components: int) -> PrincipalComponents:
    """Return the exact PCA of `rows` (n, n_voxels)."""
    centre = rows.mean(dim=0)
    root = (rows - centre) / len(rows) ** 0.5
    return _decompose_covariance(centre, root, n_components, float(root.square().sum()))


def _refine_pca(
    batches: Iterable[Tensor],
    initial: PrincipalComponents,
    initial_row_count: int,
    dtype: torch.dtype,
) -> PrincipalComponents:
    """Refine `initial` by one subspace iteration over `batches` and `initial_row_count` other rows.

    The other rows are represented by the mean and low-rank covariance of `initial`. The iteration
    ends with a Nystrom approximation, which gains another half iteration.
    """
    n_components = len(initial.axes)
    basis = initial.axes.T.contiguous().to(dtype)  # voxel-major products are faster
    root = (initial_row_count * initial.variances).sqrt()[:, None] * initial.axes
    scores = root @ basis.float()
    product = root.T @ scores
    gram = scores.T @ scores
    offset = torch.zeros_like(initial.centre)
    sum_of_squares = product.new_full(
        (), initial_row_count * initial.total_variance, dtype=torch.float64
    )
    row_count = initial_row_count
    for batch in batches:
        centred = batch - initial.centre
        offset += centred.sum(dim=0)
        sum_of_squares += torch.linalg.vector_norm(centred, dim=1).square().sum()
        row_count += len(batch)
        rows = centred.to(dtype)
        scores = rows @ basis
        if dtype == product.dtype:
            product.addmm_(rows.T, scores)
        else:
            product += rows.T @ scores
        gram.addmm_(scores.T.float(), scores.float())
    offset /= row_count
    offset_scores = offset @ basis.float()
    whitening = _compute_whitening(gram / row_count - offset_scores.outer(offset_scores))[1]
    root = whitening @ (product.T / row_count - offset_scores.outer(offset))
    return _decompose_covariance(
        initial.centre + offset,
        root,
        n_components,
        float(sum_of_squares / row_count - offset @ offset),
    )


def _iterate_subspace(
    load_rows: RowStream,
    volume_indices: np.ndarray,
    pca: PrincipalComponents,
    batch_size: int,
    dtype: torch.dtype,
) -> PrincipalComponents:
    """Refine `pca` on all of `volume_indices`, with one subspace iteration for each chunk of them.

    Chunks interleave whole batches, so each spans the cohort and is read in contiguous blocks.
    """
    batches = split_into_batches(volume_indices, batch_size)
    chunk_size = max(_MIN_CHUNK_ROWS, _CHUNK_ROWS_PER_COMPONENT * len(pca.axes))
    chunk_count = min(math.ceil(len(volume_indices) / chunk_size), _MAX_CHUNK_COUNT)
    for _ in range(min(math.ceil(_MIN_ITERATION_COUNT / chunk_count), _MAX_PASS_COUNT)):
        row_count = 0
        for chunk_index in range(chunk_count):
            chunk = np.concatenate(batches[chunk_index::chunk_count])
            pca = _refine_pca(load_rows(chunk, batch_size), pca, row_count, dtype)
            row_count += len(chunk)
    return pca


def fit_subspace_pca(
    load_rows: RowStream, volume_indices: np.ndarray, n_components: int, n_voxels: int
) -> PrincipalComponents:
    """Fit an unwhitened PCA to the rows that `load_rows` yields for `volume_indices`.

    The result is exact for up to 1,024 volumes. For more, an exact PCA of a sample is refined by
    subspace iteration on all volumes.
    """
    batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_VALUES // n_voxels))
    subspace_dim = n_components + _EXTRA_COMPONENTS
    sample = sample_evenly(volume_indices, max(_MAX_EXACT_ROWS, subspace_dim + 1))
    rows = torch.cat(list(load_rows(sample, batch_size)))
    device = rows.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else rows.dtype
    with torch.autocast(device, enabled=False):
        pca = _fit_exact_pca(rows, subspace_dim)
        del rows
        if len(sample) < len(volume_indices):
            pca = _iterate_subspace(load_rows, volume_indices, pca, batch_size, dtype)
    return replace(
        pca,
        axes=pca.axes[:n_components],
        variances=pca.variances[:n_components],
        volume_indices=volume_indices,
    )


def fit_incremental_pca(
    load_rows: RowStream, volume_indices: np.ndarray, n_components: int, backend: Backend
) -> PrincipalComponents:
    """Fit a whitened IncrementalPCA, the thesis's baseline, to the rows that `load_rows` yields."""
    estimator = backend.build_estimator("IncrementalPCA", n_components=n_components)
    for rows in load_rows(volume_indices, max(2 * n_components, _MIN_INCREMENTAL_BATCH_SIZE)):
        estimator.partial_fit(backend.to_estimator_input(backend.to_array(rows)))
    fitted = (estimator.mean_, estimator.components_, estimator.explained_variance_)
    centre, axes, variance = (backend.to_tensor(array).float() for array in fitted)
    return PrincipalComponents(
        centre, axes, variance.clamp(min=MIN_RELATIVE_VARIANCE * variance[0] + 1e-30).sqrt()
    )
