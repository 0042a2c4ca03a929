"""MONAI's VAE and data loader, as peers of training and loading."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

# torch 2.16 has no `jit.interface`. MONAI 1.6 applies it on import, to a network not used here.
vars(torch.jit).setdefault("interface", lambda cls: cls)

from monai.data import DataLoader, Dataset  # noqa: E402
from monai.networks.nets import VarAutoEncoder  # noqa: E402
from monai.transforms import LoadImage  # noqa: E402


class MonaiVAE(nn.Module):
    """MONAI's VarAutoEncoder, with a `forward` that returns the mean loss per frame."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.net = VarAutoEncoder(
            3, (1, *shape), 1, 256, (16, 32, 64, 128, 256), (2,) * 5, use_sigmoid=False
        )

    def forward(self, frames: Tensor) -> Tensor:
        decoded, mean, log_variance, _ = (tensor.float() for tensor in self.net(frames))
        x, y, z = frames.shape[2:]
        error = (decoded[..., :x, :y, :z] - frames).square().sum()
        return (
            (error + (mean.square() + log_variance.exp() - 1 - log_variance).sum())
            / 2
            / len(frames)
        )


def build_monai_loader(paths: list[Path]) -> DataLoader:
    """Return a loader of the scans at `paths`, with one worker per core."""
    scans = Dataset(paths, LoadImage(ensure_channel_first=True))
    worker_count = len(os.sched_getaffinity(0))
    return DataLoader(scans, num_workers=worker_count, multiprocessing_context="fork")
