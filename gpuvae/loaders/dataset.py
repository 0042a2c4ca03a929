"""A view's volumes as rows of a store's matrices."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gpuvae.loaders.samplers import BatchSampler
from gpuvae.store.metadata import ScanMetadata
from gpuvae.store.store import Store

# Maps volume indices and a batch size to batches of rows (batch, n_voxels).
RowStream = Callable[[np.ndarray, int], Iterator[Tensor]]

_INDEX_DTYPE = np.int32  # index arrays are the only memory that grows with the frame count


@dataclass(frozen=True, eq=False)
class Column:
    """One tensor of every batch. Its value for volume i is `matrix[rows[i]]`."""

    name: str
    matrix: np.ndarray
    rows: np.ndarray


def load_pages(array: np.ndarray) -> np.ndarray:
    """Read every page of `array`, which may be memory-mapped, from disk. Return `array`."""
    array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()
    return array


def to_contiguous_slice(rows: np.ndarray) -> slice | None:
    """Return the slice equal to the indices `rows`, or None if they are not consecutive.

    Indexing with the slice avoids a copy.
    """
    first = int(rows[0])
    last = int(rows[-1])
    is_consecutive = last - first + 1 == len(rows) and (np.diff(rows) == 1).all()
    return slice(first, last + 1) if is_consecutive else None


@dataclass(frozen=True, eq=False)
class VolumeDataset:
    """All of a view's volumes in a store, ordered by scan and then by frame."""

    store: Store
    scan_indices: np.ndarray  # (n_volumes,), indices into store.scans
    frame_indices: np.ndarray  # (n_volumes,)
    columns: tuple[Column, ...]

    @property
    def all_indices(self) -> np.ndarray:
        return np.arange(len(self.scan_indices), dtype=_INDEX_DTYPE)

    def get_participant_volumes(self, participant_ids: Iterable[str]) -> np.ndarray:
        """Return the sorted indices of all volumes of the given participants."""
        is_selected = np.isin(
            np.arange(len(self.store.scans)), self.store.roster.get_scan_indices(participant_ids)
        )
        return self.all_indices[is_selected[self.scan_indices]]

    def read_volumes(self, volume_indices: np.ndarray) -> list[np.ndarray]:
        """Return each column's rows for the given volumes. They may alias the store: read only."""
        selections = ((column.matrix, column.rows[volume_indices]) for column in self.columns)
        return [matrix[to_contiguous_slice(rows) or rows] for matrix, rows in selections]

    def prefetch_batches[T](
        self, sampler: BatchSampler, load: Callable[[np.ndarray], T], prefetch_count: int
    ) -> Iterator[list[T]]:
        """Yield each batch's columns, while threads read `prefetch_count` batches ahead.

        The threads apply `load` to each column, so that the caller does not wait for the disk.
        """

        def read_batch(batch_index: int) -> list[T]:
            return [load(rows) for rows in self.read_volumes(sampler[batch_index])]

        with ThreadPoolExecutor(prefetch_count) as pool:
            queue = [
                pool.submit(read_batch, batch_index)
                for batch_index in range(min(prefetch_count, len(sampler)))
            ]
            for batch_index in range(prefetch_count, len(sampler) + prefetch_count):
                if batch_index < len(sampler):
                    queue.append(pool.submit(read_batch, batch_index))
                yield queue.pop(0).result()


def get_scan_spans(metadata: ScanMetadata, has_time: bool) -> np.ndarray:
    """Return (n_scans, 2): each scan's first volume index and volume count.

    A scan has one volume per frame if `has_time`, and otherwise one volume.
    """
    lengths = np.array([scan.frames if has_time else 1 for scan in metadata.scans])
    return np.stack([lengths.cumsum() - lengths, lengths], axis=1)


def get_scan_and_frame_indices(
    metadata: ScanMetadata, has_time: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each volume's scan index and its frame index in that scan, each (n_volumes,)."""
    starts, lengths = get_scan_spans(metadata, has_time).astype(_INDEX_DTYPE).T
    scan_indices = np.repeat(np.arange(len(lengths), dtype=_INDEX_DTYPE), lengths)
    return scan_indices, np.arange(len(scan_indices), dtype=_INDEX_DTYPE) - starts[scan_indices]


def build_volume_dataset(store: Store, columns: Sequence[str], has_time: bool) -> VolumeDataset:
    """Return a dataset of the named store `columns`, followed by a column of time steps.

    A scan has one volume per frame if `has_time`, and otherwise one volume.
    """
    scan_indices, frame_indices = get_scan_and_frame_indices(store.roster, has_time)
    offsets = np.array([(scan.row, scan.start) for scan in store.scans], _INDEX_DTYPE)
    rows, starts = offsets[scan_indices].T
    ranges = np.array([(scan.low, scan.high) for scan in store.scans], dtype=np.float32)
    steps = np.arange(max(scan.frames for scan in store.scans), dtype=np.float32)[:, None]
    sources = {
        "means": (np.asarray(store.means), rows),
        "deviations": (np.asarray(store.deviations), rows),
        "frames": (np.asarray(store.frames), starts + frame_indices),
        "ranges": (ranges, scan_indices),
        "steps": (steps, frame_indices),
    }
    if store.log_jacobians is not None:
        sources["log_jacobians"] = (store.log_jacobians, scan_indices)
    return VolumeDataset(
        store,
        scan_indices,
        frame_indices,
        tuple(Column(name, *sources[name]) for name in (*columns, "steps")),
    )
