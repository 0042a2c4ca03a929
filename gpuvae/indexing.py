"""Subsample, batch and mirror index arrays."""

from collections.abc import Sequence

import numpy as np


def split_into_batches(indices: np.ndarray, batch_size: int) -> Sequence[np.ndarray]:
    """Split `indices` into consecutive batches of `batch_size`. The last may be shorter."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def sample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` elements of `values`, at evenly spaced positions."""
    return values[np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(int)]


def find_twice_midline(mask: np.ndarray) -> int:
    """Return twice the index of the centroid of `mask` along its first axis, rounded."""
    return round(2 * float(mask.nonzero()[0].mean()))


def mirror_voxel_coordinates(mask: np.ndarray, about_grid_centre: bool = False) -> np.ndarray:
    """Return the coordinates (n_voxels, 3) of each voxel of `mask`, mirrored along the first axis.

    The midline is the mask's centroid, or the grid's centre. Results may lie outside the grid.
    """
    voxels = np.argwhere(mask)
    twice_midline = len(mask) - 1 if about_grid_centre else find_twice_midline(mask)
    voxels[:, 0] = twice_midline - voxels[:, 0]
    return voxels
