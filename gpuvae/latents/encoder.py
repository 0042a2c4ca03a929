"""Run a VAE's or a baseline's encoder over a store's volumes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuvae import io
from gpuvae.display import create_progress_bar
from gpuvae.errors import CohortError, TrainingError
from gpuvae.indexing import sample_evenly, split_into_batches
from gpuvae.loaders.batches import Batch, load_batches
from gpuvae.loaders.dataset import VolumeDataset
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import Backend
from gpuvae.store.space import Space
from gpuvae.training.model import ViewVAE
from gpuvae.views.base import View

MAX_VALUES_IN_MEMORY = 2**25  # of one view's latents
_MAX_RECONSTRUCTED_FRAMES = 16  # per scan


@dataclass(frozen=True, eq=False)
class Encoder:
    """A view, with functions from its rows (batch, n_voxels) to latents and optionally back."""

    view: View
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] | None
    batch_size: int
    device: torch.device | None = None
    is_local: bool = False  # as in `VAE`

    @classmethod
    def from_view_vae(cls, network: ViewVAE, backend: Backend, precision: str) -> "Encoder":
        """Move `network` to the device, and wrap its VAE in autocast at `precision`."""
        vae = network.to(backend.device).vae
        encode = backend.autocast(precision)(vae.encode)
        decode = backend.autocast(precision)(vae.decoder) if vae.decoder else None
        batch_size = network.get_frames_per_pass(backend)
        return cls(network.view, encode, decode, batch_size, backend.device, vae.is_local)

    def decode_images(self, latents: Tensor) -> Tensor:
        """Decode `latents` (n, latent_dim) to denormalised rows (n, n_voxels)."""
        assert self.decode is not None
        # Without CuPy, latents are on the host while the decoder is on the GPU.
        chunks = latents.to(self.device).split(self.batch_size)
        rows = torch.cat([self.view.denormalize_rows(self.decode(chunk)) for chunk in chunks])
        return rows.to(latents.device)


@dataclass(frozen=True, eq=False)
class ViewLoader:
    """Load a view's volumes onto the device, remapped to the mask of an encoder's `space`."""

    dataset: VolumeDataset
    backend: Backend
    loader_type: str
    space: Space

    def _map_store_columns(self) -> Tensor | None:
        """Return the store column of each voxel of `space` (-1 if absent), or None if masks match.

        Raises:
            CohortError: The grids differ.
        """
        store_space = self.dataset.store.space
        if not store_space.grid.matches(self.space.grid):
            raise CohortError(
                f"The store's grid ({store_space.grid.describe()}) is not the model's "
                f"({self.space.grid.describe()}), or has another origin. Prepare the scans on the "
                "model's grid: gpuvae prepare DATA --out STORE --like MODEL."
            )
        if np.array_equal(store_space.mask, self.space.mask):
            return None
        return torch.from_numpy(store_space.column_indices[self.space.mask]).to(self.backend.device)

    def load_batches(self, volume_indices: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Yield batches of the given volumes. Voxels outside the store's mask are zero."""
        store_columns = self._map_store_columns()
        for batch in load_batches(
            self.dataset,
            split_into_batches(volume_indices, batch_size),
            self.backend,
            self.loader_type,
        ):
            if store_columns is not None:
                for index, column in enumerate(self.dataset.columns):
                    if column.name in ("means", "deviations", "frames", "log_jacobians"):
                        batch[index] = batch[index][:, store_columns] * (store_columns >= 0)
            yield batch


@torch.no_grad()
def encode_volumes(
    loader: ViewLoader, encoder: Encoder, stage: str, scratch_directory: Path | None = None
) -> list[Tensor]:
    """Encode every volume, dividing the work between ranks.

    Args:
        loader: The volumes to encode.
        encoder: The view and its encoding function.
        stage: The label of the progress bar and of errors.
        scratch_directory: On a CPU, large results are memory-mapped from files here.

    Returns:
        The latents (n_volumes, latent_dim), then those of the mirror images if the view has them.

    Raises:
        TrainingError: A latent is not finite.
    """
    indices = loader.dataset.all_indices
    backend = loader.backend
    transforms = encoder.view.get_input_transforms()

    def allocate_output(chunk: Tensor) -> Tensor:
        shape = (len(indices), chunk.shape[1])
        if scratch_directory and not backend.on_gpu and math.prod(shape) > MAX_VALUES_IN_MEMORY:
            return torch.from_numpy(
                io.create_scratch_array(scratch_directory, shape, "the latents")
            )
        return chunk.new_zeros(shape)

    start, stop = (
        len(indices) * (distributed.get_rank() + end) // distributed.get_world_size()
        for end in (0, 1)
    )
    latents: list[Tensor] = []
    with create_progress_bar(stage, stop - start) as bar:
        # A rank with an empty shard still encodes one volume, to get the latents' shape.
        for batch in loader.load_batches(indices[start : max(stop, start + 1)], encoder.batch_size):
            chunks = [encoder.encode(transform(batch)) for transform in transforms]
            latents = latents or list(map(allocate_output, chunks))
            size = min(len(batch[0]), stop - start)
            for output, chunk in zip(latents, chunks, strict=True):
                output[start : start + size] = chunk[:size]
            start += size
            bar.update(size)
    for output in latents:
        for chunk in output.view(-1).split(backend.max_values_per_pass):
            distributed.all_reduce_sum([chunk])
    if not all(torch.isfinite(output.sum()) for output in latents):
        raise TrainingError(f"{stage}: the latents are not finite. Train the model again.")
    return latents


@torch.no_grad()
def compute_reconstruction_errors(
    loader: ViewLoader, encoder: Encoder, participant_ids: tuple[str, ...]
) -> dict[str, Any]:
    """Compute reconstruction errors on up to 16 frames of each scan of the given participants.

    Returns:
        `scans` (their indices), `errors` (each scan's mean squared error) and `variance` (the mean
            voxelwise variance of the volumes).
    """
    assert encoder.decode is not None
    scan_indices = loader.dataset.scan_indices
    volume_indices = loader.dataset.get_participant_volumes(participant_ids)
    scans, starts = np.unique(scan_indices[volume_indices], return_index=True)
    samples = [
        sample_evenly(group, _MAX_RECONSTRUCTED_FRAMES)
        for group in np.split(volume_indices, starts[1:])
    ]
    volume_count = sum(map(len, samples))
    offset = 0
    # Preallocated, because small tensors kept from each batch would fragment the CPU heap.
    errors = torch.empty(volume_count, device=loader.backend.device)
    total, sum_of_squares = torch.zeros(
        2, loader.space.n_voxels, device=loader.backend.device
    ).double()
    for batch in loader.load_batches(np.concatenate(samples), encoder.batch_size):
        rows = encoder.view(batch)
        residuals = encoder.decode(encoder.encode(rows)) - rows
        errors[offset : (offset := offset + len(rows))] = residuals.square().mean(dim=1)
        total = total + rows.sum(dim=0)
        sum_of_squares = sum_of_squares + rows.square().sum(dim=0)
    by_scan = errors.split([len(group) for group in samples])
    return {
        "scans": scans.tolist(),
        "errors": torch.stack([group.mean() for group in by_scan]).tolist(),
        "variance": float(
            (sum_of_squares - total.square() / volume_count).mean() / max(volume_count - 1, 1)
        ),
    }
