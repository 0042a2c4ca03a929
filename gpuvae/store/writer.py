"""Write scans into a store's matrices, and journal each completed write."""

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel, ConfigDict

from gpuvae import io
from gpuvae.store.cleaning import CleanedScan
from gpuvae.store.store import MARGINS, MATRIX_DTYPES, compute_stored_checksum, open_matrix

JOURNAL_PATTERN = "journal-*.jsonl"
_BUFFER_BYTES = 2**16
_SHARED_BUFFER_BYTES = 2**23  # larger, because each O_DSYNC write waits for the server


class JournalEntry(BaseModel):
    """A scan that is written to the matrices. The fields are those of `StoredScan`."""

    model_config = ConfigDict(frozen=True)

    row: int
    start: int
    frames: int
    tr: float | None
    mean_fd: float | None
    low: float
    high: float
    non_finite_voxels: int
    constant_voxels: int
    content: str
    checksum: int
    coverage: float | None
    was_regressed: bool
    is_flat: bool
    outside_mask_fraction: float | None


def create_matrices(
    directory: Path, scan_count: int, frame_count: int, n_voxels: int, margin_count: int | None
) -> None:
    """Create the store's zero-filled .npy files, with `margins` unless `margin_count` is None."""
    shapes = {n: (frame_count if n == "frames" else scan_count, n_voxels) for n in MATRIX_DTYPES}
    shapes |= {} if margin_count is None else {MARGINS: (scan_count, margin_count)}
    for name, shape in shapes.items():
        with io.write_atomically(directory / f"{name}.npy") as partial_path:
            dtype = MATRIX_DTYPES.get(name, np.float32)
            np.lib.format.open_memmap(partial_path, "w+", dtype, shape)


class StoreWriter:
    """A thread-safe writer of scans. Each rank appends to a separate journal.

    Set `is_shared` if several processes write to the same matrices, and `has_margins` if the store
    has that matrix.
    """

    def __init__(
        self, directory: Path, rank: int, is_shared: bool = False, has_margins: bool = False
    ) -> None:
        self._is_shared = is_shared
        self._directory = directory
        self._lock = threading.Lock()
        self._journal_path = directory / JOURNAL_PATTERN.replace("*", str(rank))
        names = (*MATRIX_DTYPES, MARGINS) if has_margins else MATRIX_DTYPES
        self._matrices = {name: open_matrix(directory, name) for name in names}

    def read_verified_entries(self) -> dict[int, JournalEntry]:
        """Return the journal entries, by row, whose checksums match the stored data.

        A power failure can lose data that was already journalled.
        """
        entries = {}
        for journal in self._directory.glob(JOURNAL_PATTERN):
            for line in journal.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # a line that a killed process truncated
                    entry = JournalEntry.model_validate(json.loads(line))
                    matrices = self._matrices.values()
                    checksum = compute_stored_checksum(
                        matrices, entry.row, entry.start, entry.frames
                    )
                    if checksum == entry.checksum:
                        entries[entry.row] = entry
        return entries

    def _open_matrix_file(self, name: str) -> BinaryIO:
        path = self._directory / f"{name}.npy"
        if not self._is_shared:
            return path.open("rb+", _BUFFER_BYTES)
        # Without O_DSYNC, an NFS client writes whole pages, and so zeroes another node's rows.
        return os.fdopen(os.open(path, os.O_RDWR | os.O_DSYNC), "rb+", _SHARED_BUFFER_BYTES)

    def write_scan(self, scan: CleanedScan, entry: JournalEntry, *margins: np.ndarray) -> None:
        """Write `scan` and any margin at the rows that `entry` gives, then journal `entry`."""
        parts = (scan.mean, scan.deviation, scan.frames, *margins)
        # Through a memory map, a full disk would kill the process instead of raising.
        with io.translate_write_errors(self._directory):
            for (name, matrix), part in zip(self._matrices.items(), parts, strict=True):
                first_row = entry.start if name == "frames" else entry.row
                with self._open_matrix_file(name) as file:
                    file.seek(matrix.offset + first_row * matrix.strides[0])
                    file.writelines(values.data for values in np.atleast_2d(part))
            with self._lock, self._journal_path.open("a") as journal:
                journal.write(f"\n{json.dumps(entry.model_dump())}")

    def flush(self) -> None:
        """Sync the matrix files to disk."""
        with io.translate_write_errors(self._directory):
            for name in self._matrices:
                with (self._directory / f"{name}.npy").open("rb+") as file:
                    os.fsync(file.fileno())
