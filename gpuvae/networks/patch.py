"""The default architecture for images: matrix products on patches, never at full resolution.

The mask is tiled by patches of about 24 mm. One small network, shared by all patches, encodes each
to a short code and decodes it. The codes are either the latents, which preserves local detail and
trains well on few scans, or are mapped by a dense layer to whole-brain latents.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpuvae.indexing import sample_evenly
from gpuvae.loaders.dataset import RowStream
from gpuvae.networks.base import Architecture, SpatialAxis, build_column_index, compute_cell_centres
from gpuvae.networks.layers import SeededLinear

PATCH_MM = 24
LOCAL_CODE_DIM, DENSE_CODE_DIM = 48, 16  # values per patch
LOCAL_WIDTH = 64
DENSE_WIDTH = 32
# PCA initialisation leaves little to learn, and the default learning rate would destroy it.
LOCAL_STEP_COUNT = 20
LOCAL_LEARNING_RATE_SCALE = 0.1
_PATCHES_PER_STEP = 32  # per volume; local codes share one network, so a sample suffices
_PCA_PATCHES_PER_VOXEL = 64  # patches sampled for PCA, per voxel of a patch
_PCA_BATCH_SIZE = 256


def _tile_mask(mask: Tensor, patch_shape: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """Tile the mask's bounding box with patches.

    Returns:
        The row columns (n_patches, patch voxels), -1 outside the mask, and the patch grid's shape.
    """
    voxels = mask.nonzero()
    box = build_column_index(mask)[tuple(map(slice, voxels.amin(0), voxels.amax(0) + 1))]
    padding = [-size % step for size, step in zip(box.shape, patch_shape, strict=True)]
    box = F.pad(box, [pad for n in reversed(padding) for pad in (n // 2, n - n // 2)], value=-1)
    for axis, step in enumerate(patch_shape):
        box = box.unfold(axis, step, step)
    return box.reshape(-1, math.prod(patch_shape)), box.shape[:3]


class PatchNetwork(nn.Module):
    """An MLP applied to every patch: two linear layers around one residual block."""

    def __init__(
        self, width_in: int, width: int, width_out: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.first = SeededLinear(width_in, width, generator)
        self.last = SeededLinear(width, width_out, generator)
        # The two layers of the residual branch. Their names are saved weight keys.
        self.bend = SeededLinear(width, width, generator)
        self.mix = SeededLinear(width, width, generator)
        for layer in (self.first, self.last):
            nn.init.orthogonal_(layer.weight, generator=generator)
            nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.mix.weight)  # the network is initially linear

    def forward(self, patches: Tensor) -> Tensor:
        hidden = self.first(patches)
        result: Tensor = self.last(hidden + self.mix(F.elu(self.bend(hidden))))
        return result


@torch.no_grad()
def initialize_to_pca(encoder: PatchNetwork, decoder: PatchNetwork, scatter: Tensor) -> None:
    """Make local codes the principal components of patches whose scatter matrix is `scatter`."""
    axes = torch.linalg.eigh(scatter.double()).eigenvectors.flip(1).float()
    width = min(encoder.first.out_features, len(scatter))
    encoder.first.weight[:width] = axes[:, :width].T
    decoder.last.weight[:, :width] = axes[:, :width]
    for layer in (encoder.last, decoder.first):
        nn.init.eye_(layer.weight)
    encoder.last.weight[decoder.first.in_features :] = 0
    for network in (encoder, decoder):
        nn.init.zeros_(network.mix.bias)


def split_posterior(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Split an encoder's `outputs` (batch, ..., 2 * width) into flat means and log variances."""
    mean, raw_log_variance = outputs.float().chunk(2, dim=-1)
    # A narrow, slowly changing posterior lets the decoder learn before sampling noise grows.
    return mean.flatten(1), (raw_log_variance.flatten(1) / 10 - 4).clamp(-12, 4)


class PatchArchitecture(Architecture):
    """A patch-wise encoder and decoder of frames (batch, n_patches, patch voxels).

    If `latent_dim` is None, the latents are local: the codes of the patches.
    """

    def __init__(
        self,
        mask: Tensor,
        voxel_mm: Tensor,
        latent_dim: int | None,
        generator: torch.Generator | None = None,
    ) -> None:
        patch_shape = tuple(min(max(round(PATCH_MM / size), 4), 8) for size in voxel_mm.tolist())
        columns, grid_shape = _tile_mask(mask, patch_shape)
        occupied = (columns >= 0).any(dim=1)
        super().__init__(columns[occupied])
        self._voxel_positions_mm = compute_cell_centres(
            patch_shape, PATCH_MM / torch.tensor(patch_shape)
        )
        self._patch_positions_mm = compute_cell_centres(
            grid_shape, voxel_mm * torch.tensor(patch_shape)
        )[occupied]
        self.is_local = latent_dim is None
        if self.is_local:
            self.default_step_count = LOCAL_STEP_COUNT
            self.learning_rate_scale = LOCAL_LEARNING_RATE_SCALE
        self.code_dim = code_dim = LOCAL_CODE_DIM if self.is_local else DENSE_CODE_DIM
        width = LOCAL_WIDTH if self.is_local else DENSE_WIDTH
        n_patches, n_voxels = self.layout_mask.shape
        self.latent_dim = latent_dim or n_patches * code_dim
        self.values_per_frame = max(n_patches * n_voxels, 2 * self.latent_dim)
        # The patch encoder and decoder. Their names are saved weight keys.
        self.read = PatchNetwork(
            n_voxels, width, 2 * code_dim if self.is_local else code_dim, generator
        )
        self.paint = PatchNetwork(code_dim, width, n_voxels, generator)
        if not self.is_local:
            self.to_posterior = SeededLinear(n_patches * code_dim, 2 * self.latent_dim, generator)
            self.from_latents = SeededLinear(self.latent_dim, n_patches * code_dim, generator)
            nn.init.zeros_(self.from_latents.weight)
            nn.init.zeros_(self.from_latents.bias)

    @torch.no_grad()
    def initialize_weights(
        self, load_rows: RowStream, volume_indices: np.ndarray, kl_weight: float
    ) -> None:
        """Initialise local codes to the patches' principal components, a linear VAE's optimum.

        Dense latents keep their random initialisation: PCA's weak components are noise, which
        training does not learn.
        """
        if not self.is_local:
            return
        n_patches, n_voxels = self.layout_mask.shape
        scatter = self.layout_mask.new_zeros(n_voxels, n_voxels)
        sample = sample_evenly(
            volume_indices, math.ceil(_PCA_PATCHES_PER_VOXEL * n_voxels / n_patches)
        )
        for rows in load_rows(sample, _PCA_BATCH_SIZE):
            patches = self.to_layout(rows).flatten(0, 1)
            scatter.addmm_(patches.T, patches)
        initialize_to_pca(self.read, self.paint, scatter)

    @property
    def _samples_patches(self) -> bool:
        return self.is_local and len(self.layout_mask) > _PATCHES_PER_STEP

    @property
    def noise_dim(self) -> int:
        return _PATCHES_PER_STEP * (self.code_dim + 1) if self._samples_patches else self.latent_dim

    def sample_layout(self, rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, float]:
        """With local codes, draw one patch from each of 32 equal ranges of a frame's patches."""
        if not self._samples_patches:
            return super().sample_layout(rows, noise)
        patch_count = len(self.layout_mask)
        fraction = _PATCHES_PER_STEP / patch_count
        offsets = torch.special.ndtr(noise[:, -_PATCHES_PER_STEP:])
        positions = (torch.arange(_PATCHES_PER_STEP, device=rows.device) + offsets) / fraction
        indices = positions.long().clamp(max=patch_count - 1)
        layout_mask = F.embedding(indices, self.layout_mask)
        columns = F.embedding(indices, self.columns.view(patch_count, -1)).flatten(1)
        return rows.gather(1, columns).view_as(layout_mask) * layout_mask, layout_mask, fraction

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        codes = self.read(frames)
        posterior = codes if self.is_local else self.to_posterior(codes.flatten(1))
        return split_posterior(posterior)

    def decode(self, latents: Tensor) -> Tensor:
        codes = latents if self.is_local else self.from_latents(latents)
        frames: Tensor = self.paint(codes.unflatten(1, (-1, self.code_dim)))
        return frames

    def get_spatial_axes(self) -> dict[str, SpatialAxis]:
        voxels = self._voxel_positions_mm
        patches = self._patch_positions_mm
        return {
            "read.first.weight": SpatialAxis(1, voxels, is_input=True),
            "paint.last.weight": SpatialAxis(0, voxels, is_input=False),
            "paint.last.bias": SpatialAxis(0, voxels, is_input=False),
            "to_posterior.weight": SpatialAxis(1, patches, is_input=True),
            "from_latents.weight": SpatialAxis(0, patches, is_input=False),
            "from_latents.bias": SpatialAxis(0, patches, is_input=False),
        }
