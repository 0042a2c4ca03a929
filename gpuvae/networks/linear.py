"""A linear VAE of whole frames, initialised at the closed-form optimum of its evidence bound."""

import numpy as np
import torch
from torch import Tensor, nn

from gpuvae.loaders.dataset import RowStream
from gpuvae.networks.base import Architecture, SpatialAxis
from gpuvae.pca import MIN_RELATIVE_VARIANCE, PrincipalComponents, fit_subspace_pca

_NOISE_ITERATIONS = 8
_MIN_SIGNAL_VARIANCE = 0.01  # relative to the noise variance
_MIN_POSTERIOR_VARIANCE = 1e-5


def estimate_signal_variances(
    variances: Tensor, noise_variance: float, voxels_per_volume: float
) -> Tensor:
    """Estimate the signal variance of each sample principal component (spiked covariance model).

    Noise alone yields `variances` up to (1 + sqrt(voxels_per_volume))^2 times `noise_variance`.
    """
    ratio = voxels_per_volume
    excess = (variances / noise_variance - 1 - ratio).clamp(min=2 * ratio**0.5)
    spike = (excess + (excess.square() - 4 * ratio).clamp(min=0).sqrt()) / 2
    return noise_variance * (spike.square() - ratio).clamp(min=0) / (spike + ratio)


class LinearArchitecture(Architecture):
    """A linear encoder and decoder of rows.

    Its weights are of order 1 on any grid, so one learning rate suits every grid.
    """

    default_step_count = 40
    learning_rate_scale = 0.1
    starts_at_optimum = True
    pca: PrincipalComponents | None = None  # the PCA used for initialisation; not saved

    def __init__(
        self,
        mask: Tensor,
        voxel_mm: Tensor,
        latent_dim: int,
        generator: torch.Generator | None = None,
    ) -> None:
        voxels = mask.nonzero()
        super().__init__(torch.arange(len(voxels)))
        self._positions_mm = (voxels - (voxels.amin(0) + voxels.amax(0)) / 2) * voxel_mm
        self.latent_dim = latent_dim
        self.values_per_frame = max(len(voxels), 2 * latent_dim)
        self.axes = nn.Parameter(torch.randn(latent_dim, len(voxels), generator=generator))
        self.centre = nn.Parameter(torch.zeros(len(voxels)))
        # The log standard deviation along each axis. The name is a saved weight key.
        self.log_spread = nn.Parameter(torch.full((latent_dim,), -np.log(len(voxels)) / 2))
        self.log_variance = nn.Parameter(torch.full((latent_dim,), -4.0))
        self.register_buffer("units", torch.ones(latent_dim))

    @torch.no_grad()
    def initialize_weights(
        self, load_rows: RowStream, volume_indices: np.ndarray, kl_weight: float
    ) -> None:
        """Initialise the weights to the probabilistic PCA solution.

        Each latent is scaled by its signal standard deviation, so noise components are small.
        """
        n_voxels = len(self.centre)
        pca = fit_subspace_pca(load_rows, volume_indices, self.latent_dim, n_voxels)
        self.pca = pca
        n_components = len(pca.axes)
        min_variance = MIN_RELATIVE_VARIANCE * pca.total_variance / n_voxels + 1e-20
        variances = torch.full_like(self.units, min_variance)
        variances[:n_components] = pca.variances.clamp(min=min_variance)
        signal = torch.zeros_like(variances)
        for _ in range(_NOISE_ITERATIONS):  # alternate noise and signal estimates
            noise = max((pca.total_variance - float(signal.sum())) / n_voxels, min_variance)
            signal = estimate_signal_variances(variances, noise, n_voxels / len(volume_indices))
        self.centre.copy_(pca.centre)
        self.axes.zero_()
        self.axes[:n_components] = pca.axes * n_voxels**0.5
        self.log_spread.copy_((variances / n_voxels).log() / 2)
        self.log_variance.copy_(
            (kl_weight * noise / variances).clamp(_MIN_POSTERIOR_VARIANCE, 1).log()
        )
        self.units.copy_((signal + _MIN_SIGNAL_VARIANCE * noise).sqrt())

    def to_layout(self, rows: Tensor) -> Tensor:
        return rows

    def to_rows(self, frames: Tensor) -> Tensor:
        return frames

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        projections = ((frames - self.centre) @ self.axes.T).float()
        mean = projections * (-self.log_spread).exp() / len(self.centre)
        return mean, self.log_variance.expand_as(mean)

    def decode(self, latents: Tensor) -> Tensor:
        return (latents * self.log_spread.exp()) @ self.axes + self.centre

    def get_spatial_axes(self) -> dict[str, SpatialAxis]:
        # Encoding averages over voxels, so these weights transfer like output weights.
        return {
            "axes": SpatialAxis(1, self._positions_mm, is_input=False),
            "centre": SpatialAxis(0, self._positions_mm, is_input=False),
        }
