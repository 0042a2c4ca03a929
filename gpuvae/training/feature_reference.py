"""Fit feature extractors on the training scans, so that features are comparable across cohorts."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from gpuvae import io
from gpuvae.config.recipe import Recipe
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.indexing import sample_evenly, split_into_batches
from gpuvae.loaders.batches import load_batches
from gpuvae.runtime.backend import Backend
from gpuvae.store.store import Store
from gpuvae.training.model import ViewVAE
from gpuvae.views import VIEWS, build_view_dataset

_MAX_REFERENCE_SCANS = 100
_MAX_REFERENCE_LATENT_DIM = 1024  # the reference takes time cubic in latent_dim


@torch.no_grad()
def fit_feature_state(
    store: Store,
    participant_ids: Sequence[str],
    networks: Mapping[str, ViewVAE],
    recipe: Recipe,
    backend: Backend,
) -> dict[str, torch.Tensor]:
    """Fit the summary features of each view with time, on a sample of the participants' scans.

    Views with more than `_MAX_REFERENCE_LATENT_DIM` latents are skipped.

    Returns:
        Each view's `FeatureExtractor.state` on the device, under `view/name`.
    """
    scan_indices = store.roster.get_scan_indices(participant_ids)
    shortest = min(scan_indices, key=lambda index: store.scans[index].frames)
    sample = np.union1d(sample_evenly(scan_indices, _MAX_REFERENCE_SCANS), [shortest])
    lengths = np.array([store.scans[index].frames for index in sample])
    spans = np.c_[lengths.cumsum() - lengths, lengths]
    states = {}
    for view, network in networks.items():
        if not VIEWS[view].has_time or network.latent_dim > _MAX_REFERENCE_LATENT_DIM:
            continue
        dataset = build_view_dataset(store, view)
        sampler = split_into_batches(
            np.flatnonzero(np.isin(dataset.scan_indices, sample)),
            network.get_frames_per_pass(backend),
        )
        loader = load_batches(dataset, sampler, backend, recipe.train.feed)
        rows = torch.cat([network.vae.encode(network.view(batch)) for batch in loader])
        latents = ViewLatents(backend.to_array(rows), spans)
        state = VIEWS[view].feature_extractors["summary"].fit(latents, recipe.probe).state
        states[view] = {
            name: backend.to_tensor(array).reshape(array.shape) for name, array in state.items()
        }
    return io.flatten_groups(states)
