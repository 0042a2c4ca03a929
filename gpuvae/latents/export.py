"""Export features: one row per sample, and a description of each column."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from gpuvae import io
from gpuvae.errors import CohortError
from gpuvae.feature_extractors.base import FeatureExtractor, average_rows_by_group
from gpuvae.feature_extractors.basic import IdentityExtractor
from gpuvae.indexing import split_into_batches
from gpuvae.latents.latents import Latents
from gpuvae.pca import PrincipalComponents, fit_subspace_pca
from gpuvae.runtime.arrays import Array
from gpuvae.training.model import Model, ViewVAE
from gpuvae.views import VIEWS

ColumnDescriptions = dict[str, dict[str, Any]]  # by name, as in a BIDS sidecar


def _average_features(
    latents: Latents,
    view: str,
    extractor: FeatureExtractor,
    scans: np.ndarray,
    row_indices: np.ndarray,
) -> Array:
    """Return (n_rows, width): the mean features of the `scans` that share each row index."""
    order = np.argsort(row_indices, kind="stable")
    return average_rows_by_group(
        extractor(latents.get_view_latents(view, scans[order]))[""], row_indices[order]
    )


def _describe_latent_columns(view: str, network: ViewVAE) -> ColumnDescriptions:
    """Return a description of each latent's column, with its centre in mm if it is local."""
    positions = network.get_latent_coordinates_mm()
    if positions is None:
        suffix = " Its mean over time." if VIEWS[view].has_time else ""
        return {
            f"{view}_{n}": {"Description": f"Latent {n} of the whole brain's {view} view.{suffix}"}
            for n in range(1, network.latent_dim + 1)
        }
    latents_per_position = network.latent_dim // len(positions)
    # Without a mesh, a vertex has no coordinates.
    centres = [None if np.isnan(xyz).any() else xyz.tolist() for xyz in positions.round(1)]
    return {
        f"{view}_{position}_{n}": {
            "Description": f"Latent {n} of the {view} view, at position {position}.",
            "CentreMillimetres": centre,
        }
        for position, centre in enumerate(centres, start=1)
        for n in range(1, latents_per_position + 1)
    }


def _describe_covariance_columns(view: str, latent_dim: int) -> ColumnDescriptions:
    """Return a description of the tangent covariance column of each pair of latents."""
    pairs = np.transpose(np.tril_indices(latent_dim)) + 1
    return {
        f"{view}_{a}_{b}": {
            "Description": f"Tangent covariance of the {view} view's latents {a} and {b}."
        }
        for a, b in pairs.tolist()
    }


@dataclass(frozen=True, eq=False)
class ViewExport:
    """One view's features, fitted once so that every cohort gets the same columns."""

    view: str
    features: FeatureExtractor
    components: PrincipalComponents | None

    @classmethod
    def fit(cls, model: Model, latents: Latents, view: str, n_components: int) -> "ViewExport":
        """Fit on the model's training participants, never on the other scans in `latents`.

        Args:
            model: The encoder of `latents`.
            latents: Used only if the model did not save the features' reference, or for PCA.
            view: One of the model's views.
            n_components: The number of principal components, or 0 for the features themselves.

        Raises:
            CohortError: If `latents` is needed and lacks some of the training participants.
        """
        # Adding the mirror image's latents would leave a column without a unique brain position.
        extractor_class = (
            VIEWS[view].feature_extractors["summary"] if VIEWS[view].has_time else IdentityExtractor
        )
        backend = latents.backend
        has_training_participants = len(latents.seen) >= len(model.people)
        scans = latents.roster.get_scan_indices(
            latents.seen if has_training_participants else latents.roster.people
        )
        if state := io.extract_group(view, model.feature_state):
            extractor = extractor_class(
                {
                    name: backend.to_array(tensor.to(backend.device))
                    for name, tensor in state.items()
                }
            )
        else:
            extractor = extractor_class.fit(
                latents.get_view_latents(view, scans), latents.recipe.probe
            )
        if not has_training_participants and (n_components or (extractor.state and not state)):
            raise CohortError(
                f"The {view} view's {'principal components' if n_components else 'features'} are "
                "fitted on the model's training participants, and some of those are not among "
                "these scans. Include them, or give the model's run as the source."
            )
        if not n_components:
            return cls(view, extractor, None)
        participant_ids = np.array([latents.roster.scans[index].person for index in scans])
        row_indices = pd.factorize(participant_ids, sort=True)[0]
        rows = backend.to_tensor(_average_features(latents, view, extractor, scans, row_indices))

        def iterate_rows(indices: np.ndarray, batch_size: int) -> Iterator[torch.Tensor]:
            return (rows[batch.tolist()] for batch in split_into_batches(indices, batch_size))

        component_count = max(min(n_components, len(rows) - 1, rows.shape[1]), 1)
        pca = fit_subspace_pca(iterate_rows, np.arange(len(rows)), component_count, rows.shape[1])
        return cls(view, extractor, pca)

    def __call__(self, latents: Latents, scans: np.ndarray, row_indices: np.ndarray) -> Array:
        """Return (n_rows, width), averaging the `scans` that share each of the `row_indices`."""
        rows = _average_features(latents, self.view, self.features, scans, row_indices)
        backend = latents.backend
        return (
            backend.to_array(self.components.encode(backend.to_tensor(rows)))
            if self.components
            else rows
        )

    def describe_columns(self, model: Model) -> ColumnDescriptions:
        """Return the BIDS sidecar entry of each exported column, by column name in order."""
        network = model.networks[self.view]
        if self.components:
            return {
                f"{self.view}_pc{n}": {
                    "Description": f"Principal component {n} of the {self.view} view's features."
                }
                for n in range(1, len(self.components.axes) + 1)
            }
        if self.features.name == "tangent":
            return _describe_covariance_columns(self.view, network.latent_dim)
        return _describe_latent_columns(self.view, network)
