"""Transfer a VAE's weights to another grid."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from torch import Tensor

from gpuvae.networks.base import VAE, SpatialAxis
from gpuvae.networks.gaussian_vae import GaussianVAE


def _find_nearest_pairs(positions: Tensor, candidates: Tensor) -> np.ndarray:
    """Return index pairs (2, n_pairs) of each position and its nearest candidate, with all ties."""
    tree = KDTree(candidates)
    matches = tree.query_ball_point(positions, tree.query(positions)[0] + 1e-3)
    return np.array(
        [np.repeat(np.arange(len(positions)), [*map(len, matches)]), np.concatenate(matches)]
    )


def _resample_weight(weight: Tensor, old: SpatialAxis, new: SpatialAxis) -> Tensor:
    """Resample `weight` from the `old` axis to the `new`, by nearest neighbours in both ways."""
    pairs = np.c_[
        _find_nearest_pairs(new.positions_mm, old.positions_mm),
        _find_nearest_pairs(old.positions_mm, new.positions_mm)[::-1],
    ]
    new_indices, old_indices = np.unique(pairs, axis=1)
    # Input weights are divided, so that sums keep their magnitude. Output weights are averaged.
    groups = old_indices if new.is_input else new_indices
    resampling = csr_array(
        (1 / np.bincount(groups)[groups], (new_indices, old_indices)), dtype=np.float32
    )
    by_position = weight.movedim(old.axis, 0).cpu()
    resampled = torch.from_numpy(
        resampling @ by_position.reshape(len(old.positions_mm), -1).numpy()
    )
    return resampled.view(-1, *by_position.shape[1:]).movedim(0, new.axis)


def transfer_weights(source: VAE, target: VAE) -> None:
    """Copy weights from `source` into `target`, which may differ only in its grid and mask."""
    state = source.state_dict()
    if isinstance(source, GaussianVAE) and isinstance(target, GaussianVAE):
        old = source.architecture.get_spatial_axes()
        new = target.architecture.get_spatial_axes()
        for name in new:
            if (key := f"architecture.{name}") in state:
                state[key] = _resample_weight(state[key], old[name], new[name])
        for name in target.architecture.geometry_buffers:
            state[f"architecture.{name}"] = target.architecture.get_buffer(name)
    target.load_state_dict(state)
