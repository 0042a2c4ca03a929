"""Abstract base classes for VAEs and their encoder-decoder architectures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpuvae.loaders.dataset import RowStream


class LossTerms(NamedTuple):
    """The two terms of each frame's negative evidence lower bound, in nats. Each is (batch,)."""

    reconstruction: Tensor
    kl: Tensor


class VAE(nn.Module):
    """Abstract base class: an encoder, a prior and a decoder of rows (batch, n_voxels)."""

    latent_dim: int
    noise_dim: int  # standard normal values that the loss needs per frame
    values_per_frame: int  # size of the widest layer in encoding; determines the batch size
    training_values_per_frame: int
    kl_weight: float = 1
    default_step_count: int | None = None  # set if initialisation leaves little to learn
    learning_rate_scale: float = 1  # multiplies train.learning_rate
    starts_at_optimum = False  # if True, a validation split would only waste participants
    is_local = False  # whether each latent describes one patch

    def initialize_weights(self, load_rows: RowStream, volume_indices: np.ndarray) -> None:
        """Initialise the weights from the training volumes, before the first optimiser step."""

    def encode(self, rows: Tensor) -> Tensor:
        """Return the posterior mean (batch, latent_dim) of `rows` (batch, n_voxels)."""
        raise NotImplementedError

    @property
    def decoder(self) -> Callable[[Tensor], Tensor] | None:
        """The function from latents back to rows, or None if the latents cannot be decoded."""
        return None

    def get_latent_positions(self, voxels: Tensor) -> Tensor | None:
        """Return the centre of each local group of latents, or None if the latents are global.

        `voxels` (n_voxels, 3) and the result (n_positions, 3) are in voxel coordinates.
        """
        return None

    def compute_loss_terms(self, rows: Tensor, steps: Tensor, noise: Tensor) -> LossTerms:
        """Return the reconstruction and KL terms of each row (batch, n_voxels).

        `steps` (batch, 1) holds time steps. `noise` (batch, noise_dim) is standard normal.
        """
        raise NotImplementedError

    def forward(self, rows: Tensor, steps: Tensor, noise: Tensor) -> Tensor:
        """Return each frame's loss (batch,): the reconstruction term plus the weighted KL term."""
        terms = self.compute_loss_terms(rows, steps, noise)
        return terms.reconstruction + self.kl_weight * terms.kl


@dataclass(frozen=True, eq=False)
class SpatialAxis:
    """The axis of a parameter that indexes spatial positions, each with the same channels."""

    axis: int
    positions_mm: Tensor  # (n_positions, 3), relative to a centre
    is_input: bool  # the layer sums over this axis


def _gather_columns(rows: Tensor, columns: Tensor) -> Tensor:
    """Return `rows[:, columns]`. On a CPU, `index_select` would use only one thread."""
    return rows.gather(1, columns.expand(len(rows), -1))


class Architecture(nn.Module):
    """Abstract encoder-decoder network, whose frames are rows rearranged into its layout."""

    columns: Tensor  # the row column of each layout slot
    layout_mask: Tensor  # 1 for a slot that holds a voxel, 0 for padding
    slots: Tensor  # the layout slot of each row column
    units: Tensor  # output scale of the latents; the name is a saved weight key
    latent_dim: int
    values_per_frame: int  # size of the widest layer; determines the batch size
    default_step_count: int | None = None  # this and the next two are as in `VAE`
    learning_rate_scale: float = 1
    starts_at_optimum = False
    is_local = False  # whether each row of the layout has separate latents
    geometry_buffers: tuple[str, ...] = ()  # saved buffers that depend only on the space

    def __init__(self, layout: Tensor) -> None:
        """Register `layout`, which holds each slot's row column, or -1 for a padding slot."""
        super().__init__()
        flat = layout.flatten()
        self.register_buffer("units", torch.ones(()), persistent=False)
        self.register_buffer("columns", flat.clamp(min=0), persistent=False)
        self.register_buffer("layout_mask", (layout >= 0).float(), persistent=False)
        self.register_buffer("slots", flat.argsort()[int((flat < 0).sum()) :], persistent=False)

    def initialize_weights(
        self, load_rows: RowStream, volume_indices: np.ndarray, kl_weight: float
    ) -> None:
        """Initialise the weights from the training volumes, before the first optimiser step."""

    def to_layout(self, rows: Tensor) -> Tensor:
        """Rearrange `rows` (batch, n_voxels) into frames (batch, *layout), with zero padding."""
        return (
            _gather_columns(rows, self.columns)
            .view(-1, *self.layout_mask.shape)
            .mul_(self.layout_mask)
        )

    @property
    def noise_dim(self) -> int:
        """The number of standard normal values that the loss needs per frame."""
        return self.latent_dim

    def sample_layout(self, rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, float]:
        """Return the part of the layout that the loss is computed on: by default, all of it.

        Args:
            rows: (batch, n_voxels).
            noise: Standard normal (batch, noise_dim). Its last columns may select the part.

        Returns:
            The frames, their layout mask, and the fraction of the layout that they hold.
        """
        return self.to_layout(rows), self.layout_mask, 1

    def to_rows(self, frames: Tensor) -> Tensor:
        """Rearrange `frames` (batch, *layout) into rows (batch, n_voxels)."""
        return _gather_columns(frames.flatten(1), self.slots)

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and log variance, each (batch, latent_dim) in float32."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Return frames (batch, *layout) decoded from `latents` (batch, latent_dim)."""
        raise NotImplementedError

    def get_spatial_axes(self) -> dict[str, SpatialAxis]:
        """Return the spatial axis of each grid-dependent parameter, by parameter name."""
        raise NotImplementedError


def build_column_index(mask: Tensor) -> Tensor:
    """Return an array shaped like `mask` of each voxel's row column, or -1 outside the mask."""
    return mask.flatten().cumsum(0).view(mask.shape) * mask - 1


def compute_cell_centres(grid_shape: tuple[int, ...], cell_mm: Tensor) -> Tensor:
    """Return the cell centres (n_cells, 3) of a grid, in mm from the centre of the grid."""
    axes = [torch.arange(size) - (size - 1) / 2 for size in grid_shape]
    return torch.cartesian_prod(*axes) * cell_mm
