"""Load batches of a store's rows onto the device. Every loader yields identical batches."""

import functools
import logging
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from gpuvae.errors import DeviceError
from gpuvae.loaders.dataset import Column, VolumeDataset, load_pages, to_contiguous_slice
from gpuvae.loaders.samplers import BatchSampler
from gpuvae.runtime.backend import Backend, explain_out_of_memory, is_installed
from gpuvae.runtime.threads import raise_if_cancelled
from gpuvae.store.store import Store

log = logging.getLogger(__name__)

Batch = list[Tensor]  # one (batch, width) tensor for each of the view's columns

_HEADROOM_BYTES = 8 * 2**30  # for the model, its activations and the probes
_GPU_PREFETCH_BATCHES = 8
_UPLOAD_BYTES = 2**27
# A store is uploaded once for all folds, and is freed with its Store object.
_gpu_cache: weakref.WeakKeyDictionary[Store, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def _to_pinned_tensor(array: np.ndarray) -> Tensor:
    """Copy `array` into a tensor in pinned host memory."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    tensor.numpy()[:] = array
    return tensor


def _to_host_tensor(array: np.ndarray) -> Tensor:
    """Read `array` from disk, and return a tensor that shares its memory."""
    return torch.from_dlpack(load_pages(array))


def _upload_column(column: Column, device: torch.device) -> Tensor:
    """Copy the column's whole matrix to `device`, in chunks."""
    matrix = column.matrix
    chunk_size = max(1, _UPLOAD_BYTES // matrix.strides[0])
    with explain_out_of_memory("The store does not fit on the GPU. Use --set train.feed=auto."):
        copy = torch.empty(matrix.shape, dtype=getattr(torch, matrix.dtype.name), device=device)

    def upload_chunk(start: int) -> None:
        copy[start : start + chunk_size].copy_(
            _to_pinned_tensor(matrix[start : start + chunk_size])
        )

    with ThreadPoolExecutor(8) as pool:  # one thread cannot saturate the bus
        list(pool.map(upload_chunk, range(0, len(matrix), chunk_size)))
    return copy


def _load_from_gpu_memory(
    dataset: VolumeDataset, sampler: BatchSampler, device: torch.device
) -> Iterator[Batch]:
    """Yield batches from a cached GPU copy of the store, uploading it on first use."""
    copies = _gpu_cache.setdefault(dataset.store, {})
    for column in dataset.columns:
        if column.name not in copies:
            copies[column.name] = _upload_column(column, device)
    matrices = [copies[column.name] for column in dataset.columns]
    rows = np.stack([column.rows for column in dataset.columns], dtype=np.int64)
    for batch_index in range(len(sampler)):
        row_indices = rows.take(sampler[batch_index], axis=1)
        device_indices = torch.from_numpy(row_indices).to(device, non_blocking=True)
        yield [
            matrix[span] if span else matrix.index_select(0, device_indices[index])
            for index, (matrix, span) in enumerate(
                zip(matrices, map(to_contiguous_slice, row_indices), strict=True)
            )
        ]


def _load_from_host(
    dataset: VolumeDataset, sampler: BatchSampler, device: torch.device
) -> Iterator[Batch]:
    """Yield batches prefetched on the host, through pinned memory if `device` is a GPU."""
    to_tensor, prefetch_count = (
        (_to_pinned_tensor, _GPU_PREFETCH_BATCHES)
        if device.type == "cuda"
        else (_to_host_tensor, 2)
    )
    for batch in dataset.prefetch_batches(sampler, to_tensor, prefetch_count):
        raise_if_cancelled()
        yield [rows.to(device, non_blocking=True) for rows in batch]


def _fits_in_gpu_memory(dataset: VolumeDataset, backend: Backend) -> bool:
    """Return whether the columns not yet uploaded fit in free GPU memory, with headroom."""
    uploaded = _gpu_cache.get(dataset.store, {})
    required_bytes = sum(
        column.matrix.nbytes for column in dataset.columns if column.name not in uploaded
    )
    if not required_bytes:
        return True
    free_bytes = backend.get_free_bytes()
    return required_bytes < free_bytes - min(_HEADROOM_BYTES, free_bytes // 2)


@functools.cache
def _log_once(message: str) -> None:
    log.info(message)


def require_loader(setting: str) -> None:
    """Raise DeviceError if the `train.feed` setting is `dali` and DALI is not installed."""
    if setting == "dali" and not is_installed("nvidia.dali"):
        raise DeviceError(
            "train.feed=dali needs NVIDIA DALI, which runs on Linux: "
            "pip install nvidia-dali-cuda130. Or use --set train.feed=auto."
        )


def select_loader(dataset: VolumeDataset, backend: Backend, setting: str = "auto") -> str:
    """Resolve a `train.feed` setting to a loader type: `resident`, `dali` or `pinned`."""
    require_loader(setting)
    if setting != "auto":
        return setting
    if not backend.on_gpu or _fits_in_gpu_memory(dataset, backend):
        return "resident"
    loader = "dali" if is_installed("nvidia.dali") else "pinned"
    method = (
        "through DALI" if loader == "dali" else "from pinned host batches, as DALI is not installed"
    )
    _log_once(f"The store does not fit in GPU memory, so it streams {method}.")
    return loader


def load_batches(
    dataset: VolumeDataset, sampler: BatchSampler, backend: Backend, loader_type: str = "auto"
) -> Iterator[Batch]:
    """Return an iterator over the batches that `sampler` selects, on the backend's device.

    `loader_type` is a `train.feed` setting.
    """
    loader_type = select_loader(dataset, backend, loader_type)
    if loader_type == "dali":
        from gpuvae.loaders.dali import stream_with_dali  # DALI is optional, and slow to import

        return stream_with_dali(dataset, sampler, backend.device)
    load = (
        _load_from_gpu_memory if backend.on_gpu and loader_type == "resident" else _load_from_host
    )
    return load(dataset, sampler, backend.device)
