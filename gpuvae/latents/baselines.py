"""Baseline latents: simpler encoders than a trained VAE, fitted on the same participants."""

import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpuvae.cohort.splits import Fold
from gpuvae.config.components import CHANCE, CONFOUNDS
from gpuvae.config.recipe import Recipe
from gpuvae.display import create_progress_bar
from gpuvae.latents.atlas import get_voxel_labels
from gpuvae.latents.encode import encode_views
from gpuvae.latents.encoder import Encoder, ViewLoader
from gpuvae.latents.latents import Latents
from gpuvae.pca import PrincipalComponents, fit_incremental_pca, fit_subspace_pca
from gpuvae.runtime.backend import Backend
from gpuvae.store.store import Store
from gpuvae.training.model import ViewVAE
from gpuvae.views import VIEWS
from gpuvae.views.base import View

log = logging.getLogger(__name__)

MAX_COMPONENTS = 1024
MAX_VOXEL_VALUES = 250_000_000  # scans x voxels, which the voxel baseline holds in memory


def compute_regional_time_series(store: Store, path: Path, device: torch.device) -> Tensor:
    """Return each atlas region's mean signal (n_frames, n_regions), z-scored within each scan."""
    labels = get_voxel_labels(path, store.space)
    membership = (
        torch.from_numpy(labels[:, None] == np.unique(labels[labels != 0])).to(device).float()
    )
    series = []
    for scan in store.scans:
        frames = torch.tensor(store.frames[scan.start : scan.start + scan.frames], device=device)
        signal = (frames * torch.tensor(store.deviations[scan.row], device=device)) @ membership
        series.append(signal / signal.std(dim=0, correction=0).clamp(min=1e-30))
    return torch.cat(series)


@dataclass(eq=False)
class UntrainedLatentCache:
    """The untrained latents of the views that fit nothing, which all folds of a run share."""

    latents: Latents | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True, eq=False)
class _BaselineBuilder:
    """Build each baseline's latents, fitted on a fold's training participants."""

    latent_dims: dict[str, int]
    store: Store
    fold: Fold
    recipe: Recipe
    backend: Backend
    initial_pcas: dict[str, PrincipalComponents]
    scratch_directory: Path | None
    cache: UntrainedLatentCache

    @property
    def _n_voxels(self) -> int:
        return sum(
            space.n_voxels for space in (self.store.space, *self.store.space.extra_modalities)
        )

    @property
    def _batch_size(self) -> int:
        return max(128, self.backend.max_values_per_pass // self._n_voxels)

    @property
    def _linear_views(self) -> list[str]:
        """The views to encode linearly, without those that differ from another only in its VAE."""
        views = [view for view in self.latent_dims if not VIEWS[view].build_custom_vae]
        voxels = {
            view: (VIEWS[view].modality_index, VIEWS[view].columns) for view in self.latent_dims
        }
        covered_voxels = {voxels[view] for view in views}
        return [
            view for view in self.latent_dims if view in views or voxels[view] not in covered_voxels
        ]

    def _fit_view(self, view: View, loader: ViewLoader) -> View:
        """Fit `view` in place on the training participants, and return it."""
        training = loader.dataset.get_participant_volumes(self.fold.train)
        view.to(loader.backend.device).fit(loader.load_batches(training, self._batch_size))
        return view

    def _build_view(self, name: str, loader: ViewLoader) -> View:
        spec = VIEWS[name]
        return self._fit_view(
            spec.build_view(loader.space, self.recipe, spec.modality_index), loader
        )

    def _encode_views(
        self, name: str, views: list[str], build_encoder: Callable[[str, ViewLoader], Encoder]
    ) -> Latents:
        """Encode `views` as the baseline `name`."""
        return encode_views(
            self.store,
            views,
            build_encoder,
            model_name=name,
            model_fingerprint="",
            space=self.store.space,
            training_ids=self.fold.train,
            recipe=self.recipe,
            backend=self.backend,
            test_ids=self.fold.test,
            scratch_directory=self.scratch_directory,
        )

    def build_pca_latents(self) -> Latents:
        """Return each view's PCA scores, with at most as many components as its VAE has latents."""

        def build_encoder(name: str, loader: ViewLoader) -> Encoder:
            view = self._build_view(name, loader)
            training = loader.dataset.get_participant_volumes(self.fold.train)

            def load_rows(volume_indices: np.ndarray, batch_size: int) -> Iterator[Tensor]:
                with create_progress_bar(f"fit PCA to {name}", len(volume_indices)) as bar:
                    for batch in loader.load_batches(volume_indices, batch_size):
                        yield view(batch)
                        bar.update(len(batch[0]))

            max_components = min(MAX_COMPONENTS, len(training) - 1, loader.space.n_voxels)
            n_components = max(1, min(self.latent_dims[name], max_components))
            autocast = loader.backend.autocast(self.recipe.train.precision)
            initial_pca = self.initial_pcas.get(name)
            if self.recipe.baselines.pca == "incremental":
                pca = fit_incremental_pca(load_rows, training, n_components, loader.backend)
            elif initial_pca and initial_pca.is_fitted_on(training, n_components):
                pca = initial_pca
            else:
                pca = autocast(fit_subspace_pca)(
                    load_rows, training, n_components, loader.space.n_voxels
                )
            return Encoder(view, autocast(pca.encode), pca.decode, self._batch_size)

        return self._encode_views("pca", self._linear_views, build_encoder)

    def build_untrained_latents(self) -> Latents:
        """Return the latents of randomly initialised, untrained VAEs."""

        def build_encoder(name: str, loader: ViewLoader) -> Encoder:
            network = ViewVAE(name, self.store.space, self.recipe)
            self._fit_view(network.view, loader)
            encoder = Encoder.from_view_vae(network, loader.backend, self.recipe.train.precision)
            return replace(encoder, decode=None)

        fitted_views = [view for view in self.latent_dims if VIEWS[view].is_fitted]
        latents = self._encode_views("untrained", fitted_views, build_encoder)
        with self.cache.lock:
            if self.cache.latents is None:
                views = [view for view in self.latent_dims if view not in fitted_views]
                self.cache.latents = self._encode_views("untrained", views, build_encoder)
        arrays = latents.arrays | self.cache.latents.arrays
        return replace(
            latents,
            arrays={view: arrays[view] for view in self.latent_dims},
            mirrored=latents.mirrored | self.cache.latents.mirrored,
        )

    def build_voxel_latents(self) -> Latents | None:
        """Return the 3D views' voxels as latents, or None if there are none or too many."""

        def build_encoder(name: str, loader: ViewLoader) -> Encoder:
            return Encoder(
                self._build_view(name, loader), lambda rows: rows, None, self._batch_size
            )

        views = [view for view in self._linear_views if not VIEWS[view].has_time]
        if views and len(self.store.scans) * self._n_voxels > MAX_VOXEL_VALUES:
            if not self.fold.index:
                log.warning("The voxels baseline is skipped: its images would not fit in memory.")
            return None
        return self._encode_views("voxels", views, build_encoder) if views else None

    def build_atlas_latents(self) -> Latents:
        """Return the atlas regions' time series as the latents of the fluctuation view."""
        atlas = Path(self.recipe.baselines.atlas)
        series = compute_regional_time_series(self.store, atlas, self.backend.device)
        return Latents(
            arrays={"fluctuation": self.backend.to_array(series)},
            mirrored={},
            roster=self.store.roster,
            model=ATLAS,
            seen=(),
            recipe=self.recipe,
            backend=self.backend,
            store=(str(self.store.path), self.store.fingerprint),
            fingerprint="",
            reconstruction={},
        )


@dataclass(frozen=True)
class Baseline:
    """A baseline model's report label, latent builder and evaluation options."""

    description: str  # in the report
    build_latents: Callable[[_BaselineBuilder], Latents | None] | None = (
        None  # None if it reads no scans
    )
    supports_identification: bool = True
    probe: str = ""  # if set, replaces the primary probe


ATLAS = "atlas"
BASELINES = {
    CHANCE: Baseline("chance"),
    "pca": Baseline("PCA", _BaselineBuilder.build_pca_latents),
    "untrained": Baseline("the untrained encoder", _BaselineBuilder.build_untrained_latents),
    "voxels": Baseline(
        "all voxels", _BaselineBuilder.build_voxel_latents, supports_identification=False
    ),
    ATLAS: Baseline("regional connectivity", _BaselineBuilder.build_atlas_latents, probe="ridge"),
    CONFOUNDS: Baseline("the confounds alone"),
}


def iterate_baseline_latents(
    latent_dims: dict[str, int],
    store: Store,
    fold: Fold,
    recipe: Recipe,
    backend: Backend,
    initial_pcas: dict[str, PrincipalComponents],
    scratch_directory: Path | None = None,
    cache: UntrainedLatentCache | None = None,
) -> Iterator[Latents]:
    """Yield the latents of each baseline in the recipe, fitted on the fold's training participants.

    Args:
        latent_dims: The VAE's views, each with its number of latents.
        initial_pcas: Each view's PCA from the VAE's initialisation, which the PCA baseline reuses.
        scratch_directory: As in `encode_views`.
        cache: Shared by the calls for the folds of one store and recipe.
    """
    cache = cache or UntrainedLatentCache()
    builder = _BaselineBuilder(
        latent_dims, store, fold, recipe, backend, initial_pcas, scratch_directory, cache
    )
    requested = set(recipe.baselines.models)
    if recipe.baselines.atlas and store.is_series:
        requested.add(ATLAS)
    for name, baseline in BASELINES.items():
        if (
            name in requested
            and baseline.build_latents
            and (latents := baseline.build_latents(builder))
        ):
            yield latents
