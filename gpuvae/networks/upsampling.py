"""Trilinear 2x upsampling, fused with the convolution that follows it.

Both are linear, so the convolution mixes its channels first, on the coarse grid. Each kernel tap
then only upsamples and shifts its result, which along one axis is a matrix product. Feature maps
(`cells`) are (batch * x, channels, y * z), a layout that needs no transposes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpuvae.networks.layers import multiply_batched

_TAPS = 3


def _build_upsampling_matrices(coarse: int, fine: int) -> Tensor:
    """Return (taps, fine, coarse) matrices that upsample one axis and shift it by -1, 0 and 1."""
    upsampled = F.interpolate(torch.eye(coarse)[None], scale_factor=2, mode="linear")[0].T
    padded = F.pad(upsampled, (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + fine] for tap in range(_TAPS)])


class TrilinearUpsampler(nn.Module):
    """Upsample a grid of shape `coarse` by 2, and crop the result to the shape `fine`."""

    x: Tensor
    y: Tensor
    z: Tensor

    def __init__(self, coarse: tuple[int, ...], fine: tuple[int, ...]) -> None:
        super().__init__()
        self.coarse = coarse
        self.fine = fine
        for name, coarse_length, fine_length in zip("xyz", coarse, fine, strict=True):
            self.register_buffer(
                name, _build_upsampling_matrices(coarse_length, fine_length), persistent=False
            )

    def forward(self, cells: Tensor) -> Tensor:
        (x, y, z) = self.coarse
        (_, fine_y, fine_z) = self.fine
        width = cells.shape[1]
        lines = multiply_batched(self.x[1], cells.reshape(-1, x, width * y * z))
        lines = lines.view(-1, z) @ self.z[1].T
        lines = multiply_batched(self.y[1], lines.view(-1, y, fine_z))
        return lines.view(-1, width, fine_y * fine_z)

    def convolve(self, cells: Tensor, weight: Tensor) -> Tensor:
        """Upsample `cells`, and apply a zero-padded 3 x 3 x 3 convolution with `weight`."""
        (x, y, z) = self.coarse
        (_, fine_y, fine_z) = self.fine
        width = len(weight)
        # The taps along z shift the input, and those along x and y the output.
        shifted = cells.reshape(len(cells), 1, -1, z) @ self.z.mT
        mixing = weight.permute(2, 0, 3, 4, 1).reshape(_TAPS * width * _TAPS, -1)
        lines = multiply_batched(mixing, shifted.view(len(cells), -1, y * fine_z))
        along_x = self.x.permute(1, 2, 0).flatten(1)
        along_y = self.y.transpose(0, 1).flatten(1)
        lines = multiply_batched(along_x, lines.view(-1, x * _TAPS, width * _TAPS * y * fine_z))
        lines = multiply_batched(along_y, lines.view(-1, _TAPS * y, fine_z))
        return lines.view(-1, width, fine_y * fine_z)
