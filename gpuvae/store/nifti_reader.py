"""Read a scan's frames in order, decompressing each byte once."""

import hashlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import igzip, isal_zlib
from nibabel.openers import Opener

from gpuvae.cohort.image_header import (
    GZIP_ERRORS,
    DataLayout,
    Header,
    build_corrupt_file_error,
    is_gzip,
)

if TYPE_CHECKING:  # it imports scipy, which `check` does not need
    from gpuvae.store.resampling import Resampler

FIRST_FRAME_DIGEST_LENGTH = 16
_CHUNK_BYTES = 2**21  # small enough to be masked while it is still in the cache


def _iter_unscaled_chunks(
    header: DataLayout, frame_count: int, chunk_size: int = 0
) -> Iterator[np.ndarray]:
    """Yield the first `frame_count` frames as raw arrays (chunk_size, z, y, x).

    A `chunk_size` of 0 selects as many frames as fit in `_CHUNK_BYTES`.
    """
    path = header.data_file
    frame_bytes = math.prod(header.shape) * header.dtype.itemsize
    chunk_size = chunk_size or max(1, _CHUNK_BYTES // frame_bytes)
    opener: Any = igzip.open if is_gzip(path) else Opener
    try:
        with opener(str(path), "rb") as file:
            file.read(header.offset)
            for start in range(0, frame_count, chunk_size):
                expected_bytes = min(chunk_size, frame_count - start) * frame_bytes
                data = file.read(expected_bytes)
                if len(data) < expected_bytes:
                    raise EOFError(f"it ends within frame {start + len(data) // frame_bytes + 1}")
                yield np.frombuffer(data, header.dtype).reshape(-1, *header.shape[::-1])
            while frame_count == header.frames and file.read(_CHUNK_BYTES):
                pass  # gzip compares its checksum only at the very end
    except GZIP_ERRORS as error:
        raise build_corrupt_file_error(path, error) from error


def _apply_header_scaling(chunk: np.ndarray, header: DataLayout) -> np.ndarray:
    if header.slope == 1 and header.intercept == 0:
        return chunk
    return chunk * np.float32(header.slope) + np.float32(header.intercept)


def iter_frame_chunks(
    header: DataLayout, frame_count: int, chunk_size: int = 0
) -> Iterator[np.ndarray]:
    """Yield the first `frame_count` frames as arrays (chunk_size, z, y, x), in the file's units."""
    return (
        _apply_header_scaling(chunk, header)
        for chunk in _iter_unscaled_chunks(header, frame_count, chunk_size)
    )


def hash_frame(frame: np.ndarray) -> str:
    """Return the digest of a contiguous `frame`."""
    return hashlib.sha256(frame.data).hexdigest()[:FIRST_FRAME_DIGEST_LENGTH]


def hash_first_frame(header: Header) -> str:
    """Return the first frame's digest, which is the prefix of `read_masked_frames`' digest."""
    return hash_frame(next(iter_frame_chunks(header, 1, 1))[0])


def read_volume(header: Header) -> tuple[np.ndarray, str]:
    """Return the first frame as float32 (z, y, x), and its digest as in `read_masked_frames`."""
    (chunk,) = _iter_unscaled_chunks(header, 1, 1)
    frame = _apply_header_scaling(chunk, header)[0]
    return frame.astype(np.float32), f"{hash_frame(frame)}{isal_zlib.crc32(chunk.data):08x}"


def read_masked_frames(
    header: Header, resampler: "Resampler", frame_count: int
) -> tuple[np.ndarray, str]:
    """Read the first `frame_count` frames, and resample and mask them with `resampler`.

    Returns:
        Rows (frame_count, n_voxels) in the file's units, and a digest of the source frames. Rows
        are float32, or 16-bit integers if the values need no scaling or interpolation.
    """
    rows = np.empty((0, 0), np.float32)
    row_count = 0
    checksum = 0
    digest = ""
    for chunk in _iter_unscaled_chunks(header, frame_count):
        checksum = isal_zlib.crc32(chunk.data, checksum)
        chunk = _apply_header_scaling(chunk, header)
        masked = resampler(chunk)
        if not row_count:
            dtype = masked.dtype.name if masked.itemsize == 2 else "float32"
            rows = np.empty((frame_count, masked.shape[1]), dtype)
            digest = hash_frame(chunk[0])
        rows[row_count : row_count + len(masked)] = masked
        row_count += len(masked)
    return rows, f"{digest}{checksum:08x}"
