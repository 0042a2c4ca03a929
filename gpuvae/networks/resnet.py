"""The thesis's residual VAE, on any grid.

It computes the thesis's function with the operations rearranged for speed. The encoder's channels
come last. The decoder is all matrix products, as `upsampling` explains, and never computes voxels
that the final crop would drop.
"""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpuvae.networks.base import Architecture, SpatialAxis, build_column_index, compute_cell_centres
from gpuvae.networks.layers import WeightNormLayer, convolve_channels_last, multiply_batched
from gpuvae.networks.upsampling import TrilinearUpsampler

ENCODER_WIDTHS = (1, 16, 32, 64, 128, 256)
DECODER_WIDTHS = (256, 128, 64, 32, 16, 16)
# With He initialisation's gains, each block doubles the variance, and the first losses are so large
# that Adam's moment estimates take thousands of steps to recover.
_BRANCH_GAIN = 0.5**0.5
_OUTPUT_GAIN = 0.02
_LEVELS = len(ENCODER_WIDTHS) - 1


def _compute_decoder_lengths(length: int) -> list[int]:
    """Return the length needed at each decoder level, coarsest first, for one output axis."""
    cells = math.ceil(length / 2**_LEVELS)
    lengths = []
    for level in range(_LEVELS, 0, -1):
        lengths.append(length)
        # A convolution reads one voxel further, and so does upsampling.
        length = min((length + 1) // 2 + 1, cells * 2 ** (level - 1))
    return [cells, *reversed(lengths)]


class _ResidualBlock(nn.Module):
    """The layers of a residual block."""

    def __init__(self, width_in: int, width_out: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.spatial = WeightNormLayer(width_in, width_out, (3, 3, 3), generator=generator)
        self.pointwise = WeightNormLayer(
            width_out, width_out, gain=_BRANCH_GAIN, generator=generator
        )
        self.skip = WeightNormLayer(width_in, width_out, gain=_BRANCH_GAIN, generator=generator)


class _DownsamplingBlock(_ResidualBlock):
    """A residual block that halves the resolution."""

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.elu(
            convolve_channels_last(x, self.spatial.weight, self.spatial.bias, 2, padding=1)
        )
        return F.elu_(self.pointwise(hidden) + self.skip(x[:, ::2, ::2, ::2]))


class _UpsamplingBlock(_ResidualBlock):
    """A residual block that doubles the resolution."""

    def forward(self, cells: Tensor, upsampler: TrilinearUpsampler) -> Tensor:
        hidden = upsampler.convolve(cells, self.spatial.weight)
        hidden = F.elu_(hidden + self.spatial.bias[:, None].to(hidden.dtype))
        # Upsampling preserves constants, so both biases are added on the coarse grid.
        biases = (self.skip.bias + self.pointwise.bias)[:, None]
        skip = upsampler(multiply_batched(self.skip.weight, cells, addend=biases))
        return F.elu_(multiply_batched(self.pointwise.weight, hidden, addend=skip))


class ResNetArchitecture(Architecture):
    """A residual convolutional encoder and decoder of frames (batch, x, y, z)."""

    def __init__(
        self,
        mask: Tensor,
        voxel_mm: Tensor,
        latent_dim: int,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(build_column_index(mask))
        self.latent_dim = latent_dim
        self.values_per_frame = mask.numel() * DECODER_WIDTHS[-1]
        shapes = list(zip(*map(_compute_decoder_lengths, mask.shape), strict=True))
        self.cells = shapes[0]
        self._cell_positions_mm = compute_cell_centres(self.cells, voxel_mm * 2**_LEVELS)
        n_features = math.prod(self.cells) * ENCODER_WIDTHS[-1]
        self.encoder = nn.Sequential(
            *(
                _DownsamplingBlock(width_in, width_out, generator)
                for width_in, width_out in itertools.pairwise(ENCODER_WIDTHS)
            )
        )
        self.mean = WeightNormLayer(n_features, latent_dim, generator=generator)
        self.log_variance = WeightNormLayer(
            n_features, latent_dim, gain=_OUTPUT_GAIN, generator=generator
        )
        self.from_latents = WeightNormLayer(latent_dim, n_features, generator=generator)
        self.decoder = nn.ModuleList()
        for grids, (width_in, width_out) in zip(
            itertools.pairwise(shapes), itertools.pairwise(DECODER_WIDTHS), strict=True
        ):
            self.decoder.extend(
                [TrilinearUpsampler(*grids), _UpsamplingBlock(width_in, width_out, generator)]
            )
        self.to_voxels = WeightNormLayer(
            DECODER_WIDTHS[-1], 1, gain=_OUTPUT_GAIN, generator=generator
        )

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(frames[..., None]).flatten(1)
        return self.mean(hidden).float(), self.log_variance(hidden).float()

    def decode(self, latents: Tensor) -> Tensor:
        cells = self.from_latents(latents).view(len(latents) * self.cells[0], -1, DECODER_WIDTHS[0])
        cells = cells.mT
        layers = list(self.decoder)
        for upsampler, block in zip(layers[::2], layers[1::2], strict=True):
            cells = block(cells, upsampler)
        voxels = multiply_batched(self.to_voxels.weight, cells, addend=self.to_voxels.bias)
        return voxels.view(-1, *self.layout_mask.shape)

    def get_spatial_axes(self) -> dict[str, SpatialAxis]:
        input_axis, output_axis = (
            SpatialAxis(axis, self._cell_positions_mm, is_input=axis == 1) for axis in (1, 0)
        )
        output_axes = {
            f"from_latents.{name}": output_axis for name in ("direction", "gain", "bias")
        }
        return {"mean.direction": input_axis, "log_variance.direction": input_axis} | output_axes
