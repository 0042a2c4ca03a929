"""The thesis's VAE in plain PyTorch: the reference for speed and parity. Do not optimise it."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

ENCODER_WIDTHS = (1, 16, 32, 64, 128, 256)
DECODER_WIDTHS = (256, 128, 64, 32, 16, 16)


def apply_weight_norm(layer: nn.Module) -> nn.Module:
    """Initialise `layer` (Kaiming normal, zero bias) and return it with weight normalisation."""
    is_transposed = isinstance(layer, nn.ConvTranspose3d)  # its weight is (in, out, ...)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out" if is_transposed else "fan_in")
    nn.init.zeros_(layer.bias)
    return weight_norm(layer, dim=int(is_transposed))


class ResidualBlock(nn.Module):
    def __init__(self, conv: type[nn.Module], width_in: int, width_out: int, stride: int) -> None:
        super().__init__()
        self.spatial = apply_weight_norm(conv(width_in, width_out, 3, stride, 1))
        self.pointwise = apply_weight_norm(conv(width_out, width_out, 1))
        self.skip = apply_weight_norm(conv(width_in, width_out, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(self.pointwise(F.elu(self.spatial(x))) + self.skip(x))


class ThesisVAE(nn.Module):
    def __init__(self, latent_dim: int = 256, grid: tuple[int, ...] = (53, 63, 52)) -> None:
        super().__init__()
        self.grid, bottleneck_shape = grid, (256, *(math.ceil(size / 32) for size in grid))
        encoder_widths = itertools.pairwise(ENCODER_WIDTHS)
        self.encoder = nn.Sequential(
            *(
                ResidualBlock(nn.Conv3d, width_in, width_out, 2)
                for width_in, width_out in encoder_widths
            ),
            nn.Flatten(),
        )
        self.mean = apply_weight_norm(nn.Linear(math.prod(bottleneck_shape), latent_dim))
        self.log_variance = apply_weight_norm(nn.Linear(math.prod(bottleneck_shape), latent_dim))
        layers = [
            apply_weight_norm(nn.Linear(latent_dim, math.prod(bottleneck_shape))),
            nn.Unflatten(1, bottleneck_shape),
        ]
        for width_in, width_out in itertools.pairwise(DECODER_WIDTHS):
            layers += [nn.Upsample(scale_factor=2, mode="trilinear")]
            layers += [ResidualBlock(nn.ConvTranspose3d, width_in, width_out, 1)]
        self.decoder = nn.Sequential(*layers, apply_weight_norm(nn.ConvTranspose3d(16, 1, 1)))

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(frames)
        return self.mean(hidden), self.log_variance(hidden)

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents)[..., : self.grid[0], : self.grid[1], : self.grid[2]]

    def forward(self, frames: Tensor) -> Tensor:
        """Return the mean loss per frame, for `frames` of shape (batch, 1, *grid) in [0, 1]."""
        mean, log_variance = (tensor.float() for tensor in self.encode(frames))
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = (self.decode(latents).float() - frames).square().sum()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + kl) / len(frames)
