"""Detect scans of one brain that appear under several participant ids."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import scipy  # imports each subpackage on first use

_MIN_PARTICIPANTS = 6
_MAX_Z = 2.0
_CHUNK_SIZE = 1024
_MAX_FACTORS = 5
_MIN_FACTOR_RATIO = 2.5  # of its variance to that of the first component that is never removed
_MAX_FACTOR_SAMPLES = 400
_MIN_FACTOR_PARTICIPANTS = 5
_REFERENCE_RANK = 10
_MAX_REFERENCE_RATIO = 0.7
_MIN_STANDARD_DEVIATIONS = 5.5  # of the correlations between unrelated participants
_MAX_GAP_RATIO = 0.33
_NEGLIGIBLE_DISTANCE = 0.05
_MAX_SPARSE_DISTANCE = 0.2
_MAX_REPEATS = 200


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / _MAX_FACTOR_SAMPLES)]


def _estimate_chance_distance(rows: np.ndarray) -> float:
    """Return the correlation distance that unrelated rows hardly ever fall below."""
    sample = _subsample_rows(rows)
    fisher_z = np.arctanh((sample @ sample.T)[np.triu_indices(len(sample), 1)].clip(-0.999, 0.999))
    std = np.median(np.abs(fisher_z - np.median(fisher_z))) / NormalDist().inv_cdf(0.75)
    return 1 - math.tanh(np.median(fisher_z) + _MIN_STANDARD_DEVIATIONS * std)


def _standardize_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return unit rows of clipped z-scores, so that no small region dominates a correlation."""
    residuals = signatures - signatures.mean(axis=0)
    std = residuals.std(axis=0)
    # A column in which most participants are equal would make those participants correlate.
    is_informative = np.subtract(*np.percentile(signatures, [75, 25], axis=0)) > 1e-3 * std
    return _normalize_rows(
        (residuals[:, is_informative] / std[is_informative]).clip(-_MAX_Z, _MAX_Z)
    )


def _remove_shared_factors(rows: np.ndarray) -> np.ndarray:
    """Project out the leading components on which many participants load, such as age or site."""
    sample = _subsample_rows(rows)
    factor_count = min(_MAX_FACTORS, len(rows) // 6)
    eigenvalues, vectors = np.linalg.eigh(sample @ sample.T)
    loadings = vectors[:, -factor_count:]
    is_dominant = eigenvalues[-factor_count:] > _MIN_FACTOR_RATIO * eigenvalues[-factor_count - 1]
    effective_counts = 1 / (loadings**4).sum(axis=0)
    is_shared = is_dominant & (effective_counts >= max(len(sample) / 6, _MIN_FACTOR_PARTICIPANTS))
    factors = _normalize_rows(loadings[:, is_shared].T @ sample)
    return _normalize_rows(rows - rows @ factors.T @ factors)


def _link_mutual_neighbours(
    rows: np.ndarray, neighbour_count: int, get_limits: Callable[[np.ndarray], np.ndarray]
) -> "scipy.sparse.coo_array":
    """Link the rows whose correlation distance is within both of their limits.

    Args:
        get_limits: Maps the sorted distances (n, neighbour_count) to each row's limit (n,).
    """
    pairs = []
    for start in range(0, len(rows), _CHUNK_SIZE):
        distances = np.maximum(1 - rows[start : start + _CHUNK_SIZE] @ rows.T, 1e-5)
        nearest = np.partition(distances, neighbour_count, axis=1)[:, : neighbour_count + 1]
        limits = get_limits(np.sort(nearest)[:, 1:])
        pairs.append(np.argwhere(distances <= limits[:, None]) + np.array([start, 0]))
    edges = np.concatenate(pairs).T
    graph = scipy.sparse.coo_array(
        (np.ones(edges.shape[1]), tuple(edges)), shape=(len(rows), len(rows))
    )
    return graph.multiply(graph.T)


def _link_isolated_clusters(rows: np.ndarray, max_distance: float) -> "scipy.sparse.coo_array":
    """Link the rows within `max_distance` whose distance is far below the next neighbour's."""

    def find_last_gap(distances: np.ndarray) -> np.ndarray:
        inner = distances[:, :-1]
        precedes_gap = (inner < _MAX_GAP_RATIO * distances[:, 1:]) & (inner <= max_distance)
        return np.asarray((inner * precedes_gap).max(axis=1))

    return _link_mutual_neighbours(rows, min(len(rows) // 3 + 1, _MAX_REPEATS), find_last_gap)


def find_sparse_duplicate_sets(signatures: np.ndarray) -> np.ndarray:
    """Label participants so that those with near-identical sparse maps share a label.

    Args:
        signatures: (n_participants, n_features) random projections of maps such as lesion masks.
    """
    if len(signatures) < _MIN_PARTICIPANTS:
        return np.arange(len(signatures))
    clusters = _link_isolated_clusters(_normalize_rows(signatures), _MAX_SPARSE_DISTANCE)
    return np.asarray(scipy.sparse.csgraph.connected_components(clusters, directed=False)[1])


def find_duplicate_sets(signatures: np.ndarray) -> np.ndarray:
    """Label the participants so that those with near-identical images share a label.

    Two rules link participants. Once shared factors are removed, a noisy rescan is clearly closer
    than the tenth neighbour. A brain with more repeats, up to a third of the cohort, forms a
    cluster that is three times tighter than its distance from any other participant.

    Args:
        signatures: (n_participants, n_features) local intensity gradients.

    Returns:
        (n_participants,) integer labels.
    """
    count = len(signatures)
    if count < _MIN_PARTICIPANTS or not (rows := _standardize_signatures(signatures)).size:
        return np.arange(count)
    residuals = _remove_shared_factors(rows)
    residual_chance, chance = map(_estimate_chance_distance, (residuals, rows))
    rescans = _link_mutual_neighbours(
        residuals,
        min(_REFERENCE_RANK, count // 2),
        lambda distances: np.minimum(_MAX_REFERENCE_RATIO * distances[:, -1], residual_chance),
    )
    clusters = _link_isolated_clusters(rows, max(chance, _NEGLIGIBLE_DISTANCE))
    return np.asarray(
        scipy.sparse.csgraph.connected_components(rescans + clusters, directed=False)[1]
    )
