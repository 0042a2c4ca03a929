"""Rotate the fluctuation view's latents into sparse spatial networks.

The networks are a function of the decoder alone, so they are the same for every cohort that a
model encodes. The latents, and so the features and scores, are unchanged.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.linalg import qr

from gpuvae.latents.encoder import Encoder
from gpuvae.networks.gaussian_vae import GaussianVAE
from gpuvae.runtime.arrays import Array, get_array_module
from gpuvae.runtime.backend import Backend
from gpuvae.training.model import Model

FLUCTUATION = "fluctuation"
DEFAULT_NETWORK_COUNT = 25  # if the variances fall smoothly, as is usual for real scans
_NOISE_INDEX = 50  # of the component whose variance bounds that of noise
_MIN_GAP_RATIO = 1.25
_MIN_GAP_SLOPE = 4  # of log variance on log index, where real scans have about 1
_MIN_NOISE_RATIO = 1.2  # of a network's variance to that bound
_MIN_STEP_RATIO = 1.05  # between consecutive variances; those of noise are closer
_MIN_RELATIVE_VARIANCE = 1e-5  # of the largest variance
_MAX_CORRELATION = 0.75  # between time series, above which two maps are parts of one network
_MAX_VARIMAX_ITERATIONS = 200
_VARIMAX_TOLERANCE = 1e-7
_PROMAX_POWER = 3
_NOISE_THRESHOLD = 1.5  # in standard deviations of a map's background
_MAX_THRESHOLD_FRACTION = 0.25  # of a map's peak; a dense map has no background
_STD_PER_MAD = 1.4826  # of a normal distribution


@dataclass(frozen=True, eq=False)
class SpatialNetworks:
    """Networks in descending order of variance. Each has a positive peak.

    `latents @ unmixing @ maps` is the part of the decoded frames that the networks span, except
    that the maps' noise is shrunk to zero.
    """

    maps: np.ndarray  # (n_networks, n_voxels): z scores per standard deviation of the time series
    unmixing: np.ndarray  # (latent_dim, n_networks)

    def compute_time_series(self, latents: Array) -> Array:
        """Return the networks' time series (n_frames, n_networks) for rows of `latents`."""
        return latents @ get_array_module(latents).asarray(self.unmixing, dtype=latents.dtype)


def _list_candidate_counts(variances: np.ndarray) -> list[int]:
    """Return plausible numbers of networks for descending `variances`, the largest first.

    Each gap in the variances gives a candidate, as does the last step before a plateau of noise.
    """
    counts = np.arange(1, len(variances))
    log_ratios = -np.diff(np.log(variances))
    is_gap = (log_ratios > np.log(_MIN_GAP_RATIO)) & (counts * log_ratios > _MIN_GAP_SLOPE)
    candidates = set(counts[is_gap & (counts > 1) & (counts <= _NOISE_INDEX)].tolist())
    if len(variances) > _NOISE_INDEX:
        signal_count = int((variances > _MIN_NOISE_RATIO * variances[_NOISE_INDEX]).sum())
        if signal_count < DEFAULT_NETWORK_COUNT:
            is_step = log_ratios[:signal_count] > np.log(_MIN_STEP_RATIO)
            candidates.add(int(counts[:signal_count][is_step].max(initial=2)))
    return sorted(candidates, reverse=True) or [min(DEFAULT_NETWORK_COUNT, len(variances))]


def _find_nearest_orthogonal(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _fit_sparse_rotation(axes: np.ndarray) -> np.ndarray:
    """Return the matrix (k, k) whose product with orthonormal `axes` (k, n_voxels) is sparse.

    Varimax starts from the k voxels that a pivoted QR decomposition selects, so it needs no random
    restarts. Promax then relaxes orthogonality, because networks overlap.
    """
    pivots = qr(axes, mode="r", pivoting=True)[1][: len(axes)]
    rotation = _find_nearest_orthogonal(axes[:, pivots].T)
    for _ in range(_MAX_VARIMAX_ITERATIONS):
        maps = rotation @ axes
        squares = np.square(maps)
        gradient = (maps * (squares - squares.mean(axis=1, keepdims=True))) @ axes.T
        previous, rotation = rotation, _find_nearest_orthogonal(gradient)
        if np.square(rotation - previous).sum(axis=1).max() < _VARIMAX_TOLERANCE:
            break
    maps = rotation @ axes
    return maps**_PROMAX_POWER @ axes.T


def _shrink_maps(maps: np.ndarray) -> np.ndarray:
    """Shrink the noise of `maps` (k, n_voxels) to zero, by the non-negative garrote."""
    deviations = np.abs(maps - np.median(maps, axis=1, keepdims=True))
    thresholds = np.minimum(
        _NOISE_THRESHOLD * _STD_PER_MAD * np.median(deviations, axis=1, keepdims=True),
        _MAX_THRESHOLD_FRACTION * maps.max(axis=1, keepdims=True),
    )
    return maps * (1 - np.square(thresholds) / (np.square(maps) + 1e-30)).clip(0)


def _rotate_axes(axes: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return sparse maps (k, n_voxels), and the unmixing (k, k) of the scores along `axes`."""
    rotation = _fit_sparse_rotation(axes)
    unmixing = np.linalg.inv(rotation)
    maps = rotation @ axes
    peaks = maps[np.arange(len(maps)), np.abs(maps).argmax(axis=1)]
    scales = np.sign(peaks) * np.sqrt(variances @ np.square(unmixing))
    maps = _shrink_maps(maps * scales[:, None])
    order = np.argsort(-np.square(maps).sum(axis=1), kind="stable")
    return maps[order], (unmixing / scales)[:, order]


def rotate_decoder(
    jacobian: np.ndarray, latent_stds: np.ndarray, network_count: int | Literal["auto"] = "auto"
) -> SpatialNetworks:
    """Rotate the leading principal axes of a linear decoder into networks.

    Args:
        jacobian: (latent_dim, n_voxels): the decoded frame per unit of each latent.
        latent_stds: (latent_dim,): the standard deviations of the uncorrelated latents.
        network_count: With `auto`, the largest candidate count that splits no network. It is
            limited to the rank of `jacobian`.
    """
    loadings = latent_stds[:, None].astype(float) * jacobian
    variances, vectors = np.linalg.eigh(loadings @ loadings.T)
    if variances[-1] <= 0:  # the scans are constant over time
        return SpatialNetworks(np.zeros_like(jacobian[:1]), np.zeros((len(jacobian), 1)))
    is_nonzero = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    variances, vectors = variances[is_nonzero][::-1], vectors[:, is_nonzero][:, ::-1]
    for count in _list_candidate_counts(variances) if network_count == "auto" else [network_count]:
        axes = (vectors[:, :count] / np.sqrt(variances[:count])).T @ loadings
        maps, unmixing = _rotate_axes(axes, variances[:count])
        correlations = unmixing.T * variances[:count] @ unmixing
        if np.abs(np.triu(correlations, 1)).max() <= _MAX_CORRELATION:
            break
    return SpatialNetworks(maps.astype(np.float32), jacobian @ axes.T @ unmixing)


@torch.no_grad()
def find_spatial_networks(
    model: Model, backend: Backend, network_count: int | Literal["auto"] = "auto"
) -> SpatialNetworks:
    """Return the networks of the fluctuation view of `model`, as in `rotate_decoder`.

    A non-linear decoder is linearised over one standard deviation of the standard normal prior.
    """
    network = model.networks[FLUCTUATION]
    assert isinstance(network.vae, GaussianVAE)
    decode = Encoder.from_view_vae(network, backend, "float32").decode_images
    stds = network.vae.architecture.units.expand(network.latent_dim)
    jacobian = (decode(stds.diag()) - decode(-stds.diag())) / (2 * stds[:, None])
    return rotate_decoder(jacobian.cpu().numpy(), stds.cpu().numpy(), network_count)
