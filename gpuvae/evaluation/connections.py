"""Test the connection between each pair of spatial networks, by the maps' permutations."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.evaluation.voxelwise import Contrast, compute_corrected_p_values, compute_difference_map
from gpuvae.feature_extractors.tangent import iterate_covariances
from gpuvae.runtime.arrays import Array, get_array_module

_MAX_CORRELATION = 0.9999  # keeps Fisher's z finite


def compute_connectivity(series: Array, spans: np.ndarray) -> Array:
    """Return each scan's correlations as Fisher's z: (n_scans, n_pairs), in `triu_indices` order.

    `series` is (n_frames, n_networks), and `spans` holds each scan's first frame and length.
    """
    xp = get_array_module(series)
    first, second = map(xp.asarray, np.triu_indices(series.shape[1], 1))
    correlations = xp.empty((len(spans), len(first)), series.dtype)
    for scan_indices, covariances in iterate_covariances(series, spans):
        stds = xp.sqrt(covariances.diagonal(axis1=1, axis2=2)) + 1e-12
        correlations[xp.asarray(scan_indices)] = covariances[:, first, second] / (
            stds[:, first] * stds[:, second]
        )
    return xp.arctanh(correlations.clip(-_MAX_CORRELATION, _MAX_CORRELATION))


def compare_connections(
    connectivity: Tensor, network_count: int, contrasts: Sequence[Contrast], target_count: int
) -> list[pd.DataFrame]:
    """Return a table of all connections for each of one target's `contrasts`, the strongest first.

    Args:
        connectivity: (n_samples, n_pairs), from `compute_connectivity`.
        network_count: The number of networks. The tables number them from 1.
        contrasts: They share one familywise correction, with all the connections.
        target_count: The number of targets, for a further Bonferroni correction.
    """
    first, second = np.triu_indices(network_count, 1)
    differences = [compute_difference_map(connectivity, contrast) for contrast in contrasts]
    mean_correlations = torch.tanh(connectivity.mean(dim=0)).cpu().numpy()
    tables = []
    for difference, p_values in zip(
        differences, compute_corrected_p_values(differences), strict=True
    ):
        columns = {
            "network_a": first + 1,
            "network_b": second + 1,
            "mean_correlation": mean_correlations,
            "value": difference.values,
            "statistic": difference.statistic * np.sign(difference.values),
            "p_corrected": np.minimum(p_values * target_count, 1).round(6),
            "significant": p_values * target_count <= ALPHA + 1e-9,
        }
        tables.append(pd.DataFrame(columns).iloc[np.argsort(-difference.statistic, kind="stable")])
    return tables
