"""Reduce the dimension of latents by IncrementalPCA on the device."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from gpuvae import io
from gpuvae.errors import CohortError
from gpuvae.indexing import split_into_batches
from gpuvae.latents.latents import Latents
from gpuvae.pca import PrincipalComponents, fit_incremental_pca
from gpuvae.runtime.arrays import Array


def _fit_view_pca(latents: Latents, view: str, max_components: int) -> PrincipalComponents:
    """Fit an unwhitened PCA to the view's latents of the training participants."""
    backend = latents.backend
    training_scans = latents.roster.get_scan_indices(latents.seen)

    def load_rows(indices: np.ndarray, batch_size: int) -> Iterator[Tensor]:
        for batch in split_into_batches(indices, batch_size):
            yield backend.to_tensor(latents[view][backend.xp.asarray(batch)])

    row_indices = np.flatnonzero(
        np.isin(latents.get_scan_and_frame_indices(view)[0], training_scans)
    )
    n_components = min(max_components, len(row_indices) - 1, latents[view].shape[1])
    return replace(fit_incremental_pca(load_rows, row_indices, n_components, backend), scale=1.0)


def reduce(latents: Latents, n_components: int) -> Latents:
    """Project each view's latents onto at most `n_components` unwhitened principal components.

    The PCA is fitted on the model's training participants only, so test data does not leak into it.

    Raises:
        CohortError: `n_components` is below 1, or there are fewer than 2 training participants.
    """
    if len(latents.seen) < 2 or n_components < 1:
        raise CohortError(
            "reduce requires n_components >= 1 and at least 2 training participants; "
            f"got {n_components} and {len(latents.seen)}."
        )
    backend = latents.backend
    pcas = {view: _fit_view_pca(latents, view, n_components) for view in latents}

    def project_rows(view: str, rows: Array) -> Array:
        return backend.to_array(pcas[view].encode(backend.to_tensor(rows)))

    return replace(
        latents,
        arrays={view: project_rows(view, latents[view]) for view in latents},
        mirrored={view: project_rows(view, rows) for view, rows in latents.mirrored.items()},
        fingerprint=io.compute_fingerprint(latents.fingerprint, n_components),
        model_fingerprint=io.compute_fingerprint(latents.model_fingerprint, n_components),
        local_views=(),
    )
