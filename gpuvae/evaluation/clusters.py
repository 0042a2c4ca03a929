"""Find the clusters of a thresholded map, and the peaks within each."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuvae.latents.atlas import get_region_names
from gpuvae.store.space import Space, SurfaceSpace, VolumeSpace

MIN_PEAK_DISTANCE_MM = 16
MAX_PEAKS_PER_CLUSTER = 16


def list_peak_columns(space: Space) -> list[str]:
    """Return the keys of the rows of `find_clusters`, in the order of peaks.tsv."""
    columns = ["cluster", "x", "y", "z", "size_mm3", "sign", "statistic", "value", "region"]
    columns += ["peak", "p_corrected", "cluster_size"]
    if isinstance(space, SurfaceSpace):
        columns += ["size_mm2", *space.locate_columns(np.zeros(1, int)).columns.drop(list("xyz"))]
    return columns


def _find_local_maxima(space: Space, heights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the columns in clusters whose `heights` no neighbour in the same cluster exceeds.

    A voxel of a volume has 26 neighbours, as in SPM and nilearn.
    """
    columns = np.flatnonzero(labels)
    if isinstance(space, SurfaceSpace):
        first, second = space.adjacency.nonzero()
        is_exceeded = (labels[first] == labels[second]) & (heights[second] > heights[first])
        return np.setdiff1d(columns, first[is_exceeded])
    padded = np.pad(space.column_indices, 1, constant_values=-1)
    positions = np.flatnonzero(padded >= 0)
    steps = np.array([padded[0].size, padded.shape[2], 1])
    labels = np.pad(labels, (0, 1))  # for neighbours outside the mask
    for offset in itertools.product((-1, 0, 1), repeat=3):
        others = padded.take(positions[columns] + steps @ offset)
        columns = columns[
            (labels[others] != labels[columns]) | (heights[others] <= heights[columns])
        ]
    return columns


def _select_distant_peaks(candidates: np.ndarray, coordinates_mm: np.ndarray) -> list[int]:
    """Return, in order, each of `candidates` that is far enough from those selected before it.

    Unknown coordinates give only the first candidate.
    """
    selected: list[int] = []
    while len(candidates) and len(selected) < MAX_PEAKS_PER_CLUSTER:
        peak, candidates = candidates[0], candidates[1:]
        selected.append(peak)
        distances = np.linalg.norm(coordinates_mm[candidates] - coordinates_mm[peak], axis=1)
        candidates = candidates[distances > MIN_PEAK_DISTANCE_MM]
    return selected


def _measure_clusters(space: Space, labels: np.ndarray) -> pd.DataFrame:
    """Return each label's element count, and its volume or area where that is known."""
    sizes: dict[str, np.ndarray] = {"cluster_size": np.bincount(labels)}
    if isinstance(space, VolumeSpace):
        sizes["size_mm3"] = sizes["cluster_size"] * space.grid.voxel_mm.prod()
    elif isinstance(space, SurfaceSpace):
        voxel_labels = labels[space.voxel_columns[space.voxel_columns >= 0]]
        voxel_mm3 = abs(np.linalg.det(space.grid.axis.affine)) if len(voxel_labels) else 0
        sizes["size_mm3"] = np.bincount(voxel_labels, minlength=labels.max() + 1) * voxel_mm3
        sizes["size_mm2"] = np.bincount(labels, space.areas_mm2)
    table = pd.DataFrame(sizes)
    return table.where(table > 0).round().astype("Int64")


def find_clusters(
    space: Space,
    statistic: np.ndarray,
    values: np.ndarray,
    atlas: str,
    p_values: np.ndarray | None = None,
) -> list[dict[str, Any]]:
    """Return a row of peaks.tsv for each peak of each significant cluster, the strongest first.

    A cluster's `peak` 1 is its maximum, and only that row has its sizes. The others are local
    maxima, each over `MIN_PEAK_DISTANCE_MM` from the stronger ones.

    Args:
        space: That of the maps.
        statistic: (n_voxels,), signed, and zero where it is not significant.
        values: (n_voxels,): the effect sizes.
        atlas: The path of an atlas that names each peak's region, or "".
        p_values: (n_voxels,): the corrected p-values.
    """
    if not statistic.any():
        return []
    labels = space.label_clusters(statistic > 0)
    labels = np.where(statistic < 0, space.label_clusters(statistic < 0) + labels.max(), labels)
    heights = np.abs(statistic)
    maxima = _find_local_maxima(space, heights, labels)
    maxima = maxima[np.argsort(-heights[maxima], kind="stable")]
    cluster_indices = pd.factorize(labels[maxima])[0]  # in the order of their strongest peaks
    boundaries = np.cumsum(np.bincount(cluster_indices))[:-1]
    clusters = np.split(maxima[np.argsort(cluster_indices, kind="stable")], boundaries)
    cluster_numbers, peak_numbers, columns = np.array(
        [
            (cluster_number, peak_number, column)
            for cluster_number, candidates in enumerate(clusters, 1)
            for peak_number, column in enumerate(
                _select_distant_peaks(candidates, space.coordinates_mm), 1
            )
        ]
    ).T
    sizes = _measure_clusters(space, labels).reindex(
        np.where(peak_numbers == 1, labels[columns], -1)
    )
    table = space.locate_columns(columns).join(sizes.reset_index(drop=True))
    table = table.assign(
        cluster=cluster_numbers,
        peak=peak_numbers,
        sign=np.where(statistic[columns] > 0, "positive", "negative"),
        statistic=statistic[columns].astype(float),
        value=values[columns].astype(float),
        region=get_region_names(Path(atlas), space)[columns] if atlas else None,
        p_corrected=np.nan if p_values is None else p_values[columns],
    )
    return [{str(key): value for key, value in row.items()} for row in table.to_dict("records")]
