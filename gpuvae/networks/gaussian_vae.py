"""The Gaussian VAE: its priors and its negative evidence lower bound."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpuvae.loaders.dataset import RowStream
from gpuvae.networks.base import VAE, Architecture, LossTerms
from gpuvae.networks.layers import WeightNormLayer

_PRIOR_WIDTH = 512
_MIN_NOISE_VARIANCE = 1e-6


class TimePrior(nn.Module):
    """The iVAE's prior: a Gaussian whose mean and log variance depend on the time step."""

    longest: Tensor

    def __init__(self, latent_dim: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(
            WeightNormLayer(n, _PRIOR_WIDTH, generator=generator)
            for n in (1, _PRIOR_WIDTH, _PRIOR_WIDTH)
        )
        # Zero gains initialise it to the standard normal prior.
        self.mean = WeightNormLayer(_PRIOR_WIDTH, latent_dim, gain=0, generator=generator)
        self.log_variance = WeightNormLayer(_PRIOR_WIDTH, latent_dim, gain=0, generator=generator)
        self.register_buffer("longest", torch.ones(()))  # frame count of the longest training scan

    def forward(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prior mean and log variance (batch, latent_dim) at `steps` (batch, 1)."""
        # bfloat16 cannot distinguish step 300 from step 301.
        with torch.autocast(steps.device.type, enabled=False):
            x = 2 * steps / self.longest - 1
            for layer in self.hidden:
                x = F.elu(layer(x))
            return self.mean(x), self.log_variance(x)


def compute_kl_divergence(
    mean: Tensor, log_variance: Tensor, prior: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Return the KL divergence (batch,) from each row's diagonal Gaussian to the prior.

    `prior` is a (mean, log variance) pair, or None for the standard normal.
    """
    if prior is not None:
        mean = (mean - prior[0]) * (-prior[1] / 2).exp()
        log_variance = log_variance - prior[1]
    return (mean * mean + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2


class GaussianVAE(VAE):
    """A VAE that combines an `Architecture` with a Gaussian posterior, prior and likelihood."""

    def __init__(
        self,
        architecture: Architecture,
        time_prior: bool,
        learned_noise: bool,
        kl_weight: float = 1,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.learned_noise = learned_noise
        self.kl_weight = kl_weight
        self.latent_dim = architecture.latent_dim
        self.noise_dim = architecture.noise_dim
        self.values_per_frame = self.training_values_per_frame = architecture.values_per_frame
        self.default_step_count = architecture.default_step_count
        self.learning_rate_scale = architecture.learning_rate_scale
        self.starts_at_optimum = architecture.starts_at_optimum
        self.is_local = architecture.is_local
        self.prior = TimePrior(architecture.latent_dim, generator) if time_prior else None

    def initialize_weights(self, load_rows: RowStream, volume_indices: np.ndarray) -> None:
        self.architecture.initialize_weights(load_rows, volume_indices, self.kl_weight)

    @property
    def decoder(self) -> Callable[[Tensor], Tensor]:
        return self.decode

    def encode(self, rows: Tensor) -> Tensor:
        mean = self.architecture.encode(self.architecture.to_layout(rows))[0]
        return mean * self.architecture.units

    def decode(self, latents: Tensor) -> Tensor:
        """Return rows (batch, n_voxels) decoded from `latents` (batch, latent_dim)."""
        frames = self.architecture.decode(latents / self.architecture.units)
        return self.architecture.to_rows(frames).float()

    def get_latent_positions(self, voxels: Tensor) -> Tensor | None:
        architecture = self.architecture
        if not architecture.is_local:
            return None
        return (
            architecture.to_layout(voxels.T.to(architecture.layout_mask)).sum(dim=2)
            / architecture.layout_mask.sum(dim=1)
        ).T

    def compute_loss_terms(self, rows: Tensor, steps: Tensor, noise: Tensor) -> LossTerms:
        frames, layout_mask, fraction = self.architecture.sample_layout(rows, noise)
        mean, log_variance = self.architecture.encode(frames)
        decoded = self.architecture.decode(
            mean + noise[:, : mean.shape[1]] * (log_variance / 2).exp()
        )
        residuals = frames - decoded * layout_mask  # padding is zero
        error = residuals.square().flatten(1).sum(dim=1) / fraction
        if self.learned_noise:
            # The Gaussian negative log likelihood at each frame's maximum-likelihood variance.
            n_voxels = rows.shape[1]
            error = (
                n_voxels
                / 2
                * torch.log(2 * math.pi * math.e * (error / n_voxels + _MIN_NOISE_VARIANCE))
            )
        prior = None if self.prior is None else self.prior(steps)
        return LossTerms(error, compute_kl_divergence(mean, log_variance, prior) / fraction)
