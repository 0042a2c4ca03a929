"""Measure stored scans for the study design: smoothness, lesion volume and duplicates."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd

from gpuvae.cohort.roles import Role
from gpuvae.runtime.resources import get_core_count
from gpuvae.store.duplicates import find_duplicate_sets, find_sparse_duplicate_sets
from gpuvae.store.metadata import StoredScan
from gpuvae.store.smoothness import find_column_triples, has_sharpness, measure_sharpness
from gpuvae.store.space import Space, VolumeSpace

SMOOTHNESS = Role.SMOOTHNESS.value  # of a 3D scan or a mean image: 1 / sharpness
FRAME_SMOOTHNESS = f"frame {SMOOTHNESS}"
LESION_VOLUME = Role.LESION_VOLUME.value  # in ml, or on a surface in elements
_MEASURED_FRAME_COUNT = 4
_SIGNATURE_SIZE = 2048
_MAX_THREADS = 16  # more would mostly wait for the GIL


def _measure_smoothness(images: Sequence[np.ndarray], triples: np.ndarray) -> float:
    """Return 1 / the mean sharpness of `images`, or 0 if they have none."""
    sharpness = np.mean([measure_sharpness(np.asarray(i, np.float32), triples) for i in images])
    return round(1 / float(sharpness), 5) if sharpness > 1e-6 else 0.0


def get_measured_frame_rows(scan: StoredScan) -> np.ndarray:
    """Return the rows of the store's `frames` whose smoothness is measured for a series."""
    offsets = np.linspace(0, scan.frames - 1, _MEASURED_FRAME_COUNT + 2)[1:-1].astype(int)
    return scan.start + offsets


def _average_by_participant(
    scans: Sequence[StoredScan], signatures: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each participant's mean of the scans' `signatures`, and each scan's row in that."""
    participant_indices = pd.factorize(np.array([scan.person for scan in scans]))[0]
    rows = pd.DataFrame(np.array(list(signatures), np.float32), copy=False)
    return rows.groupby(participant_indices).mean().to_numpy(), participant_indices


def _label_duplicates(
    scans: Sequence[StoredScan], images: np.ndarray, triples: np.ndarray
) -> np.ndarray:
    """Return each scan's duplicate set, from the gradients at a sample of `triples`."""
    before, _, after = np.random.default_rng(0).permutation(triples.T)[:_SIGNATURE_SIZE].T
    rows = (np.asarray(images[scan.row]) for scan in scans)
    gradients = ((row[after] - row[before]) / max(np.abs(row).mean(), 1e-30) for row in rows)
    signatures, participant_indices = _average_by_participant(scans, gradients)
    return np.asarray(find_duplicate_sets(signatures)[participant_indices])


def _measure_sparse_maps(
    scans: Sequence[StoredScan], space: Space, means: np.ndarray
) -> list[StoredScan]:
    """Return `scans` with their `LESION_VOLUME` and their `duplicate_set`."""
    rng = np.random.default_rng(0)
    buckets = rng.integers(_SIGNATURE_SIZE, size=space.n_voxels)
    signs = rng.choice([-1.0, 1.0], space.n_voxels)
    projections = (np.bincount(buckets, signs * means[s.row], _SIGNATURE_SIZE) for s in scans)
    signatures, participant_indices = _average_by_participant(scans, projections)
    labels = find_sparse_duplicate_sets(signatures)[participant_indices].tolist()
    element_size = (
        abs(np.linalg.det(space.grid.affine[:3, :3])) / 1000
        if isinstance(space, VolumeSpace)
        else 1
    )
    volumes = [float(np.abs(means[scan.row]).sum(dtype=float) * element_size) for scan in scans]
    return [
        replace(scan, measurements={LESION_VOLUME: round(volume, 5)}, duplicate_set=label)
        for scan, volume, label in zip(scans, volumes, labels, strict=True)
    ]


def measure_scans(
    scans: Sequence[StoredScan],
    space: Space,
    intensity_type: str,
    *,
    means: np.ndarray,
    deviations: np.ndarray,
    frames: np.ndarray,
) -> list[StoredScan]:
    """Return `scans` with their `measurements` and `duplicate_set`.

    Args:
        space: The store's grid and mask.
        intensity_type: The resolved `prepare.values`. Sparse maps have a lesion volume and no
            smoothness, which would only follow the lesion's shape. Demeaned series have no mean
            image.
        means, deviations, frames: The store's matrices.
    """
    if intensity_type == "sparse":
        return _measure_sparse_maps(scans, space, means)
    triples = find_column_triples(space)
    labels = _label_duplicates(
        scans, deviations if intensity_type == "demeaned" else means, triples
    )

    def measure_scan(scan: StoredScan, label: int) -> StoredScan:
        measurements = dict(scan.measurements or {})  # registration measures the head size
        if intensity_type != "demeaned" and has_sharpness(space):
            measurements[SMOOTHNESS] = _measure_smoothness([means[scan.row]], triples)
        if scan.frames > 1 and has_sharpness(space):
            images = [frames[row] for row in get_measured_frame_rows(scan)]
            measurements[FRAME_SMOOTHNESS] = _measure_smoothness(images, triples)
        return replace(scan, measurements=measurements, duplicate_set=label)

    with ThreadPoolExecutor(min(get_core_count(), _MAX_THREADS)) as pool:
        return list(pool.map(measure_scan, scans, labels.tolist()))
