"""The NVIDIA DALI loader, which prefetches batches from a store of any size."""

import warnings
from collections.abc import Iterator

import torch

from gpuvae.loaders.dataset import VolumeDataset, load_pages
from gpuvae.loaders.samplers import BatchSampler

with warnings.catch_warnings():
    # DALI calls Python 3.15 experimental. `gpuvae doctor` compares its batches with the store's.
    warnings.filterwarnings("ignore", "Python 3.15 support is experimental")
    from nvidia.dali import Pipeline, fn

_PREFETCH_DEPTH = 3
_THREAD_COUNT = 4


def stream_with_dali(
    dataset: VolumeDataset, sampler: BatchSampler, device: torch.device
) -> Iterator[list[torch.Tensor]]:
    """Yield the batches that `sampler` selects, moved to `device` by a DALI pipeline."""
    if not len(sampler):
        return
    on_gpu = device.type == "cuda"

    # DALI calls its source on the training thread, so other threads must do the reading.
    source = dataset.prefetch_batches(sampler, load_pages, _THREAD_COUNT)
    pipeline = Pipeline(
        batch_size=len(sampler[0]),
        num_threads=_THREAD_COUNT,
        device_id=device.index if on_gpu else None,
        prefetch_queue_depth=_PREFETCH_DEPTH,
        exec_dynamic=True,  # the older executor overwrites batches that are still held
    )
    with pipeline:
        outputs = fn.external_source(source, len(dataset.columns), batch=True)
        pipeline.set_outputs(*(output.gpu() if on_gpu else output for output in outputs))
    for _ in range(len(sampler)):
        # Given torch's stream, DALI reuses a batch's memory only after torch's work on it.
        stream = torch.cuda.current_stream(device) if on_gpu else None
        yield [torch.from_dlpack(output.as_tensor()) for output in pipeline.run(stream)]
