"""The trained model: one VAE per view, with its space and its training participants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor, nn

from gpuvae import io
from gpuvae.config.components import resolve_architecture_name
from gpuvae.config.recipe import ModelSettings, Recipe
from gpuvae.display import SummaryMixin
from gpuvae.io.migration import upgrade_vae_weights
from gpuvae.loaders.batches import Batch
from gpuvae.networks import ARCHITECTURES, DEFAULT_LATENT_DIM
from gpuvae.networks.base import VAE
from gpuvae.networks.gaussian_vae import GaussianVAE
from gpuvae.networks.linear import LinearArchitecture
from gpuvae.networks.surface import MeshArchitecture, SurfaceLinearArchitecture
from gpuvae.pca import PrincipalComponents
from gpuvae.runtime.backend import Backend, select_backend
from gpuvae.store.contract import InputContract, SavedContract
from gpuvae.store.space import Space, SurfaceSpace, VolumeSpace
from gpuvae.store.store import SPACE_FILE
from gpuvae.training.leakage_detection import ParticipantsManifest, TrainingParticipants
from gpuvae.views import VIEWS

FEATURE_STATE = "features"  # the prefix of its arrays in a saved model
_MIN_FRAMES_PER_PASS = 4  # amortises the cost of reading the weights


def select_architecture_name(settings: ModelSettings, has_time: bool, space: Space) -> str:
    """Return the name of the architecture that `settings` selects for a view on `space`.

    By default, maps on a known mesh get local latents. Other surface views are linear.
    """
    if not isinstance(space, SurfaceSpace):
        return resolve_architecture_name(settings.architecture, has_time)
    is_local = settings.architecture == settings.latent_dim == "auto" and not has_time
    return "mesh" if is_local and not space.grid.is_parcellated and space.meshes else "linear"


def _build_gaussian_vae(
    space: Space, settings: ModelSettings, has_time: bool, generator: torch.Generator
) -> GaussianVAE:
    """Build an untrained Gaussian VAE for the mask of `space`, as `settings` specifies."""
    name = select_architecture_name(settings, has_time, space)
    default_latent_dim = DEFAULT_LATENT_DIM if has_time else None
    latent_dim = default_latent_dim if settings.latent_dim == "auto" else settings.latent_dim
    mask = torch.from_numpy(space.mask)
    if isinstance(space, VolumeSpace):
        voxel_mm = torch.tensor(space.grid.voxel_mm).float()
        architecture = ARCHITECTURES[name](mask, voxel_mm, latent_dim, generator)
    elif isinstance(space, SurfaceSpace) and name == "mesh":
        architecture = MeshArchitecture(space, generator)
    else:
        architecture = SurfaceLinearArchitecture(mask, latent_dim or DEFAULT_LATENT_DIM, generator)
    return GaussianVAE(
        architecture,
        time_prior=settings.prior == "time" and has_time,
        learned_noise=settings.noise == "learned",
        kl_weight=settings.kl_weight,
        generator=generator,
    )


class ViewVAE(nn.Module):
    """A view's input transform and its VAE, with initial weights seeded by `recipe.seed`."""

    def __init__(self, name: str, space: Space, recipe: Recipe) -> None:
        super().__init__()
        spec = VIEWS[name]
        self.space = space = space.get_modality(spec.modality_index)
        generator = torch.Generator().manual_seed(recipe.seed)
        custom_vae = spec.build_custom_vae and spec.build_custom_vae(
            torch.from_numpy(space.mask), generator
        )
        self.vae: VAE = custom_vae or _build_gaussian_vae(
            space, recipe.model, spec.has_time, generator
        )
        self.view = spec.build_view(space, recipe, spec.modality_index)
        self.latent_dim = self.vae.latent_dim
        self.architecture_name = (
            "mixture"
            if custom_vae
            else select_architecture_name(recipe.model, spec.has_time, space)
        )

    def get_frames_per_pass(self, backend: Backend, training: bool = False) -> int:
        """Return the number of frames that one forward pass should process on `backend`."""
        values_per_frame = (
            self.vae.training_values_per_frame if training else self.vae.values_per_frame
        )
        return max(_MIN_FRAMES_PER_PASS, backend.max_values_per_pass // values_per_frame)

    def get_latent_coordinates_mm(self) -> np.ndarray | None:
        """Return the centre (n_positions, 3) of each local group of latents, or None if global."""
        space = self.space
        is_volume = isinstance(space, VolumeSpace)
        elements = np.argwhere(space.mask) if is_volume else space.coordinates_mm
        positions = self.vae.get_latent_positions(torch.tensor(elements).float())
        if positions is None:
            return None
        affine = space.grid.affine if isinstance(space, VolumeSpace) else np.eye(4)
        return np.asarray(nib.affines.apply_affine(affine, positions.cpu().numpy()))

    def forward(self, batch: Batch, noise: Tensor, variant: Tensor | None = None) -> Tensor:
        """Return (3,): the loss, reconstruction term and KL term, each summed over the batch."""
        reconstruction, kl = self.vae.compute_loss_terms(
            self.view(batch, variant), batch[-1], noise
        )
        loss = reconstruction + self.vae.kl_weight * kl
        return torch.stack([loss, reconstruction, kl]).sum(dim=1)


class ModelManifest(ParticipantsManifest):
    """The manifest of a saved model. `Model` describes the fields."""

    artifact_type = "model"

    recipe: Recipe
    participant_ids: Annotated[tuple[str, ...], Field(alias="people")]
    history: list[dict[str, Any]]
    warnings: tuple[str, ...]
    fingerprint: str
    store_fingerprint: str
    levels: tuple[float, ...]
    contract: SavedContract


@dataclass(frozen=True, eq=False, repr=False)
class Model(SummaryMixin):
    """Trained VAEs. Open a saved model with `load_model`."""

    networks: dict[str, ViewVAE]
    space: Space
    recipe: Recipe
    people: tuple[str, ...]  # ids of the training participants
    trainees: TrainingParticipants  # identifies the training participants in other stores
    history: pd.DataFrame
    warnings: tuple[str, ...]
    fingerprint: str
    contract: InputContract
    store_fingerprint: str = ""  # of the training store
    levels: tuple[float, ...] = ()  # median global intensity of the training scans, per modality
    # The fitted state of feature extractors, under the keys `view/name`.
    feature_state: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The value of the `model` column in scores.tsv: `vae` or `ivae`."""
        return "ivae" if self.recipe.model.prior == "time" else "vae"

    def get_initial_pcas(self) -> dict[str, PrincipalComponents]:
        """Return the PCA that initialised each linear view. A loaded model has none."""
        return {
            view: module.pca
            for view, network in self.networks.items()
            for module in network.modules()
            if isinstance(module, LinearArchitecture) and module.pca
        }

    def build_summary(self) -> dict[str, object]:
        last = self.history.groupby("view").last().to_dict("index")
        views = {
            view: f"{network.architecture_name}, {network.latent_dim:,} latents, "
            f"{last[view]['step']:,} steps, loss {last[view]['loss']:,.1f}"
            for view, network in self.networks.items()
        }
        summary = {
            "type": self.name,
            "grid": self.space.grid.describe(),
            "participants": len(self.people),
        }
        return summary | views | ({"warning": " ".join(self.warnings)} if self.warnings else {})


def to_arrays(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, np.ndarray]:
    """Convert (name, tensor) pairs to a dict of contiguous NumPy arrays on the host."""
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors}


def save_tensors(path: Path, tensors: Iterable[tuple[str, Tensor]], **metadata: Any) -> None:
    """Write (name, tensor) pairs and `metadata` to a safetensors file."""
    io.save_arrays(path, to_arrays(tensors), **metadata)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the CPU tensors and the metadata of a file that `save_tensors` wrote."""
    arrays, metadata = io.load_arrays(path)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, metadata


def load_view_vae(
    view: str, arrays: dict[str, np.ndarray], space: Space, recipe: Recipe, backend: Backend
) -> ViewVAE:
    """Build the network of `view` on the device of `backend`, with the saved weights `arrays`."""
    network = ViewVAE(view, space, recipe)
    arrays = upgrade_vae_weights(arrays, network.state_dict())
    network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return network.to(backend.device)


def load_model(folder: io.PathLike, device: str = "auto") -> Model:
    """Load the model saved in the directory `folder` onto `device`: `auto`, `cpu` or `cuda`."""
    path = Path(folder).expanduser()
    manifest = io.read_manifest(path, ModelManifest)
    recipe = manifest.recipe
    arrays = io.load_arrays(path / SPACE_FILE)[0]
    contract = InputContract.load(arrays, recipe, manifest.contract)
    backend = select_backend(device)
    networks = {}
    for view in recipe.model.views:
        weights = io.load_arrays(path / f"{view}.safetensors")[0]
        networks[view] = load_view_vae(view, weights, contract.space, recipe, backend)
    return Model(
        networks,
        contract.space,
        recipe,
        manifest.participant_ids,
        TrainingParticipants.load(path, manifest),
        pd.DataFrame(manifest.history),
        manifest.warnings,
        manifest.fingerprint,
        contract,
        manifest.store_fingerprint,
        manifest.levels,
        {
            name: torch.from_numpy(array)
            for name, array in io.extract_group(FEATURE_STATE, arrays).items()
        },
    )
