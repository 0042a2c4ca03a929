"""Save and load checksummed safetensors files."""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from gpuvae.io.atomic_write import (
    build_corruption_error,
    require_disk_space,
    translate_write_errors,
    write_atomically,
)
from gpuvae.io.hashing import compute_array_checksum

_ZERO_BLOCK = bytes(2**20)


def _build_header(arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    """Return the safetensors header for `arrays`, prefixed with its length in bytes."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, array in arrays.items():
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [start, start := start + array.nbytes]
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], **metadata: Any) -> None:
    """Save `arrays` and JSON-serialisable `metadata` atomically as one safetensors file.

    The library's writers are not used: one copies the arrays twice in memory, and the other makes
    a file that only its owner can read and raises no catchable error when the disk is full.
    """
    by_itemsize = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # for alignment
    arrays = {name: np.asarray(array, order="C") for name, array in by_itemsize}
    header_metadata = {"checksum": compute_array_checksum(arrays), "facts": json.dumps(metadata)}
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        file.writelines(
            [_build_header(arrays, header_metadata), *(array.data for array in arrays.values())]
        )


def load_arrays(
    path: Path, memory_map: bool = False
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and metadata that `save_arrays` wrote to `path`.

    With `memory_map`, arrays are read on access, and changes to them do not reach the file.

    Raises:
        OutputError: If the file is missing, unreadable or fails its checksum.
    """
    try:
        with safetensors.safe_open(path, "torch" if memory_map else "numpy") as file:
            names = file.keys()
            header_metadata = file.metadata()
            arrays = {name: np.asarray(file.get_tensor(name)) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise build_corruption_error(path, error) from error
    if not header_metadata or header_metadata.get("checksum") != compute_array_checksum(arrays):
        raise build_corruption_error(path, "its checksum differs")
    return arrays, json.loads(header_metadata["facts"])


def create_scratch_array(directory: Path, shape: tuple[int, ...], description: str) -> np.ndarray:
    """Return float32 zeros, memory-mapped to an anonymous temporary file in `directory`.

    The file is deleted with the array. `description` names the array in a disk space error.
    """
    byte_count = 4 * math.prod(shape)
    require_disk_space(directory, 2 * byte_count, description)  # the array and its saved copy
    with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
        # With a sparse file, a full disk would kill the process on a write to the memory map.
        for start in range(0, byte_count, len(_ZERO_BLOCK)):
            file.write(_ZERO_BLOCK[: byte_count - start])
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=shape)


def flatten_groups[T](groups: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """Merge `groups` of arrays into one dict with keys of the form `group/name`."""
    return {
        f"{group_name}/{name}": array
        for group_name, group in groups.items()
        for name, array in group.items()
    }


def extract_group[T](group_name: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Return the group `group_name` of a `flatten_groups` dict, without the key prefix."""
    prefix = f"{group_name}/"
    return {
        key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)
    }
