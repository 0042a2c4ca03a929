"""Linear layers whose initial weights come from a generator, and the products that apply them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIN_BFLOAT16_AXIS_LENGTH = 5


class SeededLinear(nn.Linear):
    """`nn.Linear`, with its initial weights drawn from `generator`, so threads share no state."""

    def __init__(self, width_in: int, width_out: int, generator: torch.Generator | None) -> None:
        super().__init__(width_in, width_out)
        for parameter in (self.weight, self.bias):
            nn.init.uniform_(parameter, -(width_in**-0.5), width_in**-0.5, generator)

    def reset_parameters(self) -> None:
        """Skip `nn.Linear`'s initialisation, which uses the global generator."""


class WeightNormLayer(nn.Module):
    """A weight-normalised linear layer over the last axis: its weight is direction times gain.

    torch's `weight_norm` creates a class per layer, which every fold would recompile.
    """

    def __init__(
        self,
        width_in: int,
        width_out: int,
        kernel: tuple[int, ...] = (),
        gain: float = 1,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.direction = nn.Parameter(
            nn.init.kaiming_normal_(torch.empty(width_out, width_in, *kernel), generator=generator)
        )
        self.gain = nn.Parameter(gain * self.direction.detach().flatten(1).norm(dim=1))
        self.bias = nn.Parameter(torch.zeros(width_out))

    @property
    def weight(self) -> Tensor:
        flat = self.direction.flatten(1)
        scale = self.gain * flat.square().sum(dim=1).rsqrt()
        return (flat * scale[:, None]).view_as(self.direction)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def multiply_batched(matrix: Tensor, batch: Tensor, addend: Tensor | None = None) -> Tensor:
    """Return `matrix @ batch + addend` (n, rows, k) for a `batch` of shape (n, columns, k).

    The `@` operator would copy `batch` to transpose it.
    """
    if 2 * batch.shape[2] < min(matrix.shape):  # n gradients of `matrix` would cost more
        product = F.linear(batch.mT.contiguous(), matrix).mT.contiguous()
        return product if addend is None else product + addend.to(product.dtype)
    repeated = matrix.to(batch.dtype).expand(len(batch), -1, -1)  # autocast would cast n copies
    return repeated.bmm(batch) if addend is None else addend.baddbmm(repeated, batch)


def convolve_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
) -> Tensor:
    """Apply a 3D convolution to `x` (batch, x, y, z, channels), keeping the channels last."""
    channels_first = x.permute(0, 4, 1, 2, 3)
    # On a CPU, torch 2.13's bfloat16 weight gradients are incorrect where an axis has length 2.
    # Grids this small are cheap, so all of them use float32.
    if x.is_cpu and min(x.shape[1:4]) < _MIN_BFLOAT16_AXIS_LENGTH:
        with torch.autocast("cpu", enabled=False):
            result = F.conv3d(channels_first.to(weight.dtype), weight, bias, stride, padding)
    else:
        result = F.conv3d(channels_first, weight, bias, stride, padding)
    return result.permute(0, 2, 3, 4, 1)
