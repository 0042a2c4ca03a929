"""Benchmark training throughput. gpuvae loads from a store; peers get frames on the device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import gpuvae as gv
from benchmarks.harness import (
    BenchmarkContext,
    BenchmarkResult,
    Measurement,
    PeakMemory,
    time_repeatedly,
)
from benchmarks.monai_peer import MonaiVAE
from benchmarks.plain_resnet import ThesisVAE


def _measure_peer_rate(
    context: BenchmarkContext, model: nn.Module, batch_size: int, tuned: bool
) -> float:
    """Return `model`'s training frames per second. `tuned` enables autocast and fused AdamW."""
    backend = context.backend
    frames = torch.rand(batch_size, 1, *context.shape, device=backend.device)
    optimiser = torch.optim.AdamW(model.to(backend.device).parameters(), 1e-5, fused=tuned or None)

    def run_steps() -> None:
        for _ in range(step_count):
            optimiser.zero_grad()
            with backend.autocast("auto" if tuned else "float32"):
                loss = model(frames)
            loss.backward()
            optimiser.step()

    step_count = 3 if backend.on_gpu else 1  # several, so that the GPU's queue stays full
    return (
        step_count
        * batch_size
        / time_repeatedly(run_steps, warm_up_count=1 + backend.on_gpu, min_seconds=1)[0]
    )


def _measure_monai_rate(context: BenchmarkContext, batch_size: int) -> float:
    """Return MONAI's best frames per second, over memory layouts and, on a GPU, compilation."""
    torch.backends.cudnn.benchmark = True
    rates = {}
    for layout in (torch.contiguous_format, torch.channels_last_3d):
        model = MonaiVAE(context.shape).to(memory_format=layout)
        if layout == torch.channels_last_3d:  # MONAI's `view` needs a contiguous tensor
            model.net.intermediate.register_forward_hook(lambda _, __, out: out.contiguous())
        rates[model] = _measure_peer_rate(context, model, batch_size, tuned=True)
    best = max(rates, key=rates.__getitem__)
    if context.backend.on_gpu:
        best.compile(mode="reduce-overhead")
        return max(rates[best], _measure_peer_rate(context, best, batch_size, tuned=True))
    return rates[best]


def _measure_training(
    context: BenchmarkContext, stage: str, settings: dict[str, Any]
) -> BenchmarkResult:
    """Time training in Python and as a command. The former's median rate excludes compilation."""
    store, batch_size = context.prepare_store(), settings["train.batch_size"]
    settings = settings | {"train.compile": True}  # as in a long training run
    with PeakMemory() as memory:
        history = gv.train(store, settings=settings, device=context.device).history
    command_measurement = context.measure_command(
        "train", store.path, "--out", context.create_scratch_directory(), settings=settings
    )
    frame_count, size = settings["train.max_steps"] * batch_size, f"batch {batch_size}"
    measurement = Measurement(frame_count / history["frames_per_second"].median(), memory.gigabytes)
    note = f"{history['data_wait'].median():.1%} waiting for data"
    size += f", {len(store.scans)} scans"
    return BenchmarkResult(
        stage, size, measurement, command_measurement, frame_count, "frames", note=note
    )


def _add_peer_rate(result: BenchmarkResult, peer: str, rate: float) -> BenchmarkResult:
    """Return `result` with the time that `peer` takes at `rate` frames per second."""
    return replace(result, peer=peer, peer_seconds=result.item_count / rate)


def benchmark_train(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time training of the fluctuation and mean views against MONAI."""
    on_gpu = context.backend.on_gpu
    batch_size, step_count = (512, 4000) if on_gpu else (32, 40 + 20 * context.scale)
    settings = {"train.batch_size": batch_size, "train.max_steps": step_count}
    results = [
        _measure_training(context, f"train {view}", settings | {"model.views": view})
        for view in ("fluctuation", "mean")
    ]
    peer_rate = _measure_monai_rate(context, batch_size)
    yield from (_add_peer_rate(result, "MONAI", peer_rate) for result in results)
    if on_gpu:
        small_batch_settings = {
            "train.batch_size": 64,
            "train.max_steps": 8000,
            "model.views": "fluctuation",
        }
        yield _measure_training(context, "train fluctuation", small_batch_settings)


def benchmark_resnet(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time training of the ResNet against the fastest configuration of `ThesisVAE`."""
    batch_size, step_count = (132, 100) if context.backend.on_gpu else (8, 10 + context.scale)
    settings = {"train.batch_size": batch_size, "train.max_steps": step_count, "train.held_back": 0}
    settings |= {
        "model.architecture": "resnet",
        "model.latent_dim": 256,
        "model.views": "raw",
        "train.learning_rate": 5e-4,
    }
    result = _measure_training(context, "train resnet", settings)
    rates = [
        _measure_peer_rate(
            context, ThesisVAE(256, context.shape).to(memory_format=layout), batch_size, tuned
        )
        for layout in (torch.contiguous_format, torch.channels_last_3d)
        for tuned in (False, True)
    ]
    yield _add_peer_rate(result, "the fastest plain PyTorch", max(rates))
