"""A denoising network that estimates each voxel's deviation from its spatial context.

It is trained on reference images with random perturbations added. A model that only reconstructs
would reproduce a lesion, and one without spatial context would mistake cortical folding for one.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from gpuvae.networks.layers import SeededLinear
from gpuvae.networks.optimizer import AdamW
from gpuvae.normative.geometry import Geometry
from gpuvae.normative.regression import VoxelwiseRegression
from gpuvae.runtime.backend import Backend

_CONTEXT_SIGMAS = (1, 2, 4, 8)  # in the geometry's unit
_HIDDEN_SIZE = 96
_BATCH_SIZE = 1024  # voxels
_LEARNING_RATE = 8e-3
_IMAGES_PER_BATCH = 8
_VOXELS_PER_IMAGE = 2048
_EPOCH_COUNT = 4  # mean number of times that the optimiser draws each example
# Perturbations are diverse: blobs of either sign, with any of these sigmas, that cover
# 2% to 20% of the brain. The geometry sets their amplitudes and the sharpness of their edges.
_BLOB_SIGMAS = (1.5, 2, 3, 4, 6)
_BLOB_THRESHOLD_RANGE = (1.3, 2.3)
# White noise on some images of each batch keeps the denoiser precise on a noisier scanner.
_NOISY_IMAGE_COUNT = 2
_MAX_NOISE = 0.35  # fraction of the root mean square standard deviation


class SpatialContext:
    """Extracts each voxel's features from its neighbourhood, at several scales and mirrored."""

    def __init__(self, geometry: Geometry, regression: VoxelwiseRegression) -> None:
        self.geometry = geometry
        self.regression = regression
        mean = regression.mean[None]
        std = regression.spread[None]
        smoothed = [geometry.smooth_rows(*pair) for pair in ((std, 1.5), (mean, 1), (mean, 3))]
        positions = geometry.compute_position_features()
        self._static_features = torch.cat([std, mean, *smoothed, positions])

    def __call__(self, images: Tensor, residuals: Tensor, columns: Tensor) -> Tensor:
        """Return the features (n_features, n_images * n_columns) of the voxels `columns`.

        `images` and their regression `residuals` are (n_images, n_voxels).
        """
        std = self.regression.spread
        # Inverse-variance weights: a voxel that varies less between participants counts more.
        weighted = residuals * (self.regression.rms_std / std / std)
        features = self.geometry.extract_features(
            images, residuals / std, weighted, columns, _CONTEXT_SIGMAS
        )
        static_features = self._static_features[:, None, columns].expand(-1, len(images), -1)
        return torch.cat([torch.stack(features), static_features]).flatten(1)


class Denoiser(nn.Module):
    """A multilayer perceptron on `SpatialContext` features, which it first standardises."""

    centre: Tensor
    scale: Tensor

    def __init__(self, feature_count: int, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.layers = nn.Sequential(
            SeededLinear(feature_count, _HIDDEN_SIZE, generator),
            nn.ReLU(inplace=True),
            SeededLinear(_HIDDEN_SIZE, _HIDDEN_SIZE, generator),
            nn.ReLU(inplace=True),
            SeededLinear(_HIDDEN_SIZE, 1, generator),
        )
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def forward(self, features: Tensor) -> Tensor:
        """Estimate each voxel's perturbation (n,) from its `features` (n, n_features)."""
        perturbations: Tensor = self.layers((features - self.centre) / self.scale)
        return perturbations[:, 0].float()


def _generate_perturbation(
    context: SpatialContext, rng: np.random.Generator, generator: torch.Generator
) -> Tensor:
    """Return random smooth blobs (n_voxels,), in standard deviations."""
    field = context.geometry.draw_smooth_noise(float(rng.choice(_BLOB_SIGMAS)), generator)
    blobs = field.sign() * (8 * (field.abs() - rng.uniform(*_BLOB_THRESHOLD_RANGE))).sigmoid()
    return blobs * math.exp(rng.uniform(*np.log(context.geometry.amplitude_range)))


def _generate_examples(
    context: SpatialContext,
    images: Tensor,
    plain_z: Tensor,
    batch_count: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Return the features (n, n_features) of perturbed images, and the targets (n,) to predict."""
    rng = np.random.default_rng(generator.initial_seed())
    std, rms_std = context.regression.spread, context.regression.rms_std
    features = []
    targets = []
    for batch_index in range(batch_count):
        rows = torch.tensor(rng.integers(len(images), size=_IMAGES_PER_BATCH), device=images.device)
        columns = torch.tensor(rng.integers(images.shape[1], size=_VOXELS_PER_IMAGE)).to(rows)
        batch = images[rows]
        perturbations = torch.stack([_generate_perturbation(context, rng, generator) for _ in rows])
        perturbations = context.geometry.smooth_perturbations(perturbations, plain_z[rows], rng)
        # Batches cycle through scales: uniform, the voxel's standard deviation, and its value.
        scales = (rms_std, std, batch * (rms_std / batch.square().mean().sqrt()))
        added = perturbations * scales[batch_index % len(scales)]
        for row in added[:_NOISY_IMAGE_COUNT]:
            noise = torch.empty_like(row).normal_(generator=generator)
            row += noise * rms_std * rng.uniform(0, _MAX_NOISE)
        features.append(context(batch + added, plain_z[rows] * std + added, columns).T)
        targets.append(perturbations[:, columns].flatten().asinh())
    return torch.cat(features), torch.cat(targets)


def train_denoiser(
    context: SpatialContext,
    images: Tensor,
    plain_z: Tensor,
    steps: int,
    seed: int,
    backend: Backend,
) -> Denoiser:
    """Train a denoiser on perturbed `images` and their `plain_z` maps, both (n, n_voxels)."""
    generator = torch.Generator(backend.device).manual_seed(seed)
    batch_count = math.ceil(
        steps * _BATCH_SIZE / (_EPOCH_COUNT * _IMAGES_PER_BATCH * _VOXELS_PER_IMAGE)
    )
    features, targets = _generate_examples(context, images, plain_z, max(batch_count, 3), generator)
    denoiser = Denoiser(features.shape[1], seed).to(backend.device)
    denoiser.centre.copy_(features.mean(dim=0))
    denoiser.scale.copy_(features.std(dim=0).clamp(min=1e-20))
    optimiser = AdamW(denoiser.parameters())
    indices = torch.empty(_BATCH_SIZE, dtype=torch.long, device=backend.device)
    for step in range(steps):
        progress = (step + 0.5) / steps
        optimiser.learning_rate.fill_(
            _LEARNING_RATE * min(10 * progress, (1 + math.cos(math.pi * progress)) / 2)
        )
        indices.random_(len(targets), generator=generator)
        with backend.autocast():
            loss = (denoiser(features.index_select(0, indices)) - targets[indices]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    optimiser.zero_grad()
    return denoiser.requires_grad_(False)
