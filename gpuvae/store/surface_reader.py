"""Read a surface scan's frames as rows, from CIFTI-2, GIFTI or MGH files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from isal import isal_zlib

from gpuvae.cohort.gifti import load_gifti_arrays
from gpuvae.cohort.image_header import DataLayout
from gpuvae.cohort.surface_header import SurfaceHeader
from gpuvae.errors import ScanFileError
from gpuvae.store.nifti_reader import hash_frame, iter_frame_chunks

# (first frame, first column, values (n_frames, n_columns)) of a part of a scan.
type _Block = tuple[int, int, np.ndarray]


def _iter_cifti_blocks(layout: DataLayout, rows: range) -> Iterator[_Block]:
    column = 0
    for chunk in iter_frame_chunks(layout, layout.frames):
        yield 0, column, chunk.reshape(len(chunk), -1)[:, rows.start : rows.stop].T
        column += len(chunk)


def _iter_mgh_blocks(layout: DataLayout, rows: range, column: int) -> Iterator[_Block]:
    frame = 0
    for chunk in iter_frame_chunks(layout, len(rows)):
        yield frame, column, chunk.reshape(len(chunk), -1)
        frame += len(chunk)


def _iter_gifti_blocks(path: Path, rows: range, column: int, width: int) -> Iterator[_Block]:
    row = 0
    for array in load_gifti_arrays(path, rows.stop)[0].darrays:
        if array.data is None or len(array.data) != width:
            raise ScanFileError(path, "its data arrays differ in their number of vertices.")
        values = array.data.reshape(width, -1).T
        selected = values[max(rows.start - row, 0) : max(rows.stop - row, 0)]
        if len(selected):
            yield max(row - rows.start, 0), column, selected
        row += len(values)
    if row < rows.stop:
        raise ScanFileError(path, f"holds only {row} of its declared data arrays. Copy it again.")


def _iter_blocks(header: SurfaceHeader, frame_count: int) -> Iterator[_Block]:
    """Yield the scan's first `frame_count` frames, in blocks in the order of its files."""
    rows = range(header.map_index, header.map_index + frame_count)
    if len(header.files) == 1:
        yield from _iter_cifti_blocks(header.layouts[0], rows)
        return
    width = header.shape[0] // 2
    for index, path in enumerate(header.files):
        if header.layouts:
            yield from _iter_mgh_blocks(header.layouts[index], rows, index * width)
        else:
            yield from _iter_gifti_blocks(path, rows, index * width, width)


def read_surface_frames(
    header: SurfaceHeader, frame_count: int, mask: np.ndarray | None = None
) -> tuple[np.ndarray, str]:
    """Read the first `frame_count` frames at the columns of `mask`, which defaults to all.

    Returns:
        Float32 rows (frame_count, n_masked_columns) in the file's units, and a digest of the
        unmasked frames, which starts with the first frame's.
    """
    mask = np.ones(header.shape, bool) if mask is None else mask
    offsets = np.concatenate([[0], mask.cumsum()])
    rows = np.empty((frame_count, offsets[-1]), np.float32)
    first_frame = np.empty(header.shape, np.float32)
    checksum = 0
    for frame, start, values in _iter_blocks(header, frame_count):
        stop = start + values.shape[1]
        checksum = isal_zlib.crc32(values.ravel("K").data, checksum)
        if frame == 0:
            first_frame[start:stop] = values[0]
        if offsets[stop] - offsets[start] < stop - start:
            values = values[:, mask[start:stop]]
        rows[frame : frame + len(values), offsets[start] : offsets[stop]] = values
    return rows, f"{hash_frame(first_frame)}{checksum:08x}"
