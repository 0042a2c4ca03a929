"""Architectures for surface spaces."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpuvae.indexing import sample_evenly
from gpuvae.loaders.dataset import RowStream
from gpuvae.networks.base import Architecture, SpatialAxis
from gpuvae.networks.linear import LinearArchitecture
from gpuvae.networks.mesh_patches import MODE_COUNT, build_mesh_patches
from gpuvae.networks.patch import (
    LOCAL_LEARNING_RATE_SCALE,
    LOCAL_STEP_COUNT,
    PatchNetwork,
    initialize_to_pca,
    split_posterior,
)
from gpuvae.store.space import SurfaceSpace

MESH_CODE_DIM = 12  # latents per patch
_MAX_INITIAL_SCANS = 512
_INITIAL_BATCH_SIZE = 32
# The fraction of the latents' total variance that they share equally. A patch's mean has most of
# its variance, and would otherwise hide its local contrasts from a ridge probe.
_WHITENED_FRACTION = 0.75
_MIN_RELATIVE_VARIANCE = 1e-3


def _get_index_positions(indices: Tensor) -> Tensor:
    """Return `indices` as positions (n, 3), by which weights transfer between masks of one grid."""
    return F.pad(indices[:, None].float(), (0, 2))


class SurfaceLinearArchitecture(LinearArchitecture):
    """The linear architecture for a flat `mask`. It needs no mesh."""

    def __init__(
        self, mask: Tensor, latent_dim: int, generator: torch.Generator | None = None
    ) -> None:
        super().__init__(mask.view(-1, 1, 1), torch.ones(3), latent_dim, generator)
        self._positions_mm = _get_index_positions(mask.nonzero()[:, 0])


class MeshArchitecture(Architecture):
    """Local latents on a mesh: one network, shared by all patches, encodes their smooth modes.

    Patches differ in shape and in the order of their vertices, but their modes are comparable.
    """

    modes: Tensor  # (n_patches, patch_size, MODE_COUNT)
    default_step_count = LOCAL_STEP_COUNT
    learning_rate_scale = LOCAL_LEARNING_RATE_SCALE
    is_local = True
    # Rounding could change these on another machine, so they are saved with the weights.
    geometry_buffers = ("columns", "layout_mask", "slots", "modes")

    def __init__(self, space: SurfaceSpace, generator: torch.Generator | None = None) -> None:
        patches = build_mesh_patches(space)
        super().__init__(torch.tensor(patches.columns))
        self.register_buffer("modes", torch.tensor(patches.modes))
        for name in self.geometry_buffers:
            self.register_buffer(name, self.get_buffer(name))
        coordinates = torch.tensor(space.coordinates_mm.T).float()
        self._positions_mm = (self.to_layout(coordinates).sum(2) / self.layout_mask.sum(1)).T
        self.latent_dim = len(self.modes) * MESH_CODE_DIM
        self.values_per_frame = self.layout_mask.numel()
        self.encoder = PatchNetwork(MODE_COUNT, MODE_COUNT, 2 * MESH_CODE_DIM, generator)
        self.decoder = PatchNetwork(MESH_CODE_DIM, MODE_COUNT, MODE_COUNT, generator)
        self.register_buffer("units", torch.ones(self.latent_dim))

    def _project_on_modes(self, frames: Tensor) -> Tensor:
        """Return the coefficients (batch, n_patches, MODE_COUNT) of `frames`."""
        return torch.einsum("bpv,pvm->bpm", frames, self.modes)

    @torch.no_grad()
    def initialize_weights(
        self, load_rows: RowStream, volume_indices: np.ndarray, kl_weight: float
    ) -> None:
        """Initialise the codes to the coefficients' principal components, partly whitened."""
        batches = load_rows(sample_evenly(volume_indices, _MAX_INITIAL_SCANS), _INITIAL_BATCH_SIZE)
        with torch.autocast(self.modes.device.type, enabled=False):
            coefficients = torch.cat([self._project_on_modes(self.to_layout(r)) for r in batches])
            patches = coefficients.flatten(0, 1)
            initialize_to_pca(self.encoder, self.decoder, patches.T @ patches)
            variances = split_posterior(self.encoder(coefficients))[0].square().mean(dim=0)
        relative = (variances / variances.mean()).nan_to_num(1).clamp(min=_MIN_RELATIVE_VARIANCE)
        self.units.copy_((1 - _WHITENED_FRACTION + _WHITENED_FRACTION / relative).sqrt())

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        # Whitening would amplify the rounding errors of bfloat16.
        with torch.autocast(frames.device.type, enabled=False):
            return split_posterior(self.encoder(self._project_on_modes(frames)))

    def decode(self, latents: Tensor) -> Tensor:
        coefficients = self.decoder(latents.unflatten(1, (-1, MESH_CODE_DIM)))
        return torch.einsum("bpm,pvm->bpv", coefficients, self.modes)

    def get_spatial_axes(self) -> dict[str, SpatialAxis]:
        return {"units": SpatialAxis(0, self._positions_mm, is_input=False)}
