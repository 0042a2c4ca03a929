"""Benchmark scan preparation, batch loading and encoding."""

import contextlib
import os
import shutil
import warnings
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import gpuvae as gv
from benchmarks.cohorts import write_fmriprep_cohort
from benchmarks.harness import (
    MINIMAL_TRAINING_SETTINGS,
    BenchmarkContext,
    BenchmarkResult,
    Measurement,
    PeakMemory,
    measure_call,
    time_call,
    time_repeatedly,
)
from gpuvae.cohort.image_header import verify_gzip_integrity
from gpuvae.indexing import split_into_batches
from gpuvae.loaders.batches import load_batches
from gpuvae.loaders.samplers import ShuffledBatchSampler
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.backend import is_installed
from gpuvae.views import build_view_dataset

_BATCH_SIZE = 32


def _set_cpu_affinity(cores: set[int]) -> None:
    """Restrict every thread of this process to `cores`."""
    for thread_id in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # the thread has exited
            os.sched_setaffinity(int(thread_id), cores)


def benchmark_prepare(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time `prepare` on all cores and on one, against NiftiMasker.

    Both detrend and z-score, and gpuvae also writes the store.
    """
    from nilearn.maskers import NiftiMasker

    cohort, space = gv.read_cohort(context.get_cohort_directory()), context.prepare_store().space
    scan_count, cores, rows = len(cohort.scans), os.sched_getaffinity(0), []

    for allowed_cores in (cores, {min(cores)}):
        _set_cpu_affinity(allowed_cores)
        measurement = measure_call(
            lambda: gv.prepare(cohort, context.create_scratch_directory()),
            repeat=context.scale == 1,
        )
        command_measurement = context.measure_command(
            "prepare", context.get_cohort_directory(), "--out", context.create_scratch_directory()
        )
        context.remove_scratch_directories()
        rows.append(
            (
                f"{scan_count} scans, {len(allowed_cores)} core{'s' * (len(allowed_cores) > 1)}",
                measurement,
                command_measurement,
            )
        )
    mask = space.to_image(np.ones(space.n_voxels))
    masker = NiftiMasker(mask, detrend=True, standardize="zscore_sample", reports=False).fit()
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        (peer_seconds_per_scan,) = time_repeatedly(lambda: masker.transform(cohort.scans[0].path))
    for row in rows:
        yield BenchmarkResult(
            "prepare",
            *row,
            scan_count * context.frames,
            "frames",
            "NiftiMasker, 1 core",
            scan_count * peer_seconds_per_scan,
        )


def benchmark_fmriprep(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time `prepare` on fMRIPrep-like files, against NiftiMasker and decompression alone."""
    from nilearn.maskers import NiftiMasker

    scan_count = 2 * min(context.scale, 4)
    frame_count = min(context.frames, 200)
    cohort_directory = context.create_scratch_directory() / "scans"
    write_fmriprep_cohort(cohort_directory, scan_count, frame_count)
    cohort = gv.read_cohort(cohort_directory)
    paths = [scan.path for scan in cohort.scans]

    def prepare_store() -> None:
        shutil.rmtree(gv.prepare(cohort, context.create_scratch_directory()).path)

    multicore = measure_call(prepare_store, repeat=True)
    command_measurement = context.measure_command(
        "prepare", cohort_directory, "--out", context.create_scratch_directory()
    )
    core_count = len(os.sched_getaffinity(0))
    _set_cpu_affinity({min(os.sched_getaffinity(0))})
    mask = next(cohort_directory.glob("*_mask.nii.gz"))
    masker = NiftiMasker(mask, detrend=True, standardize="zscore_sample", reports=False).fit()
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        single_core_seconds, decompression_seconds, peer_seconds_per_scan = time_repeatedly(
            prepare_store,
            lambda: list(map(verify_gzip_integrity, paths)),
            lambda: masker.transform(paths[0]),
        )
    shared_fields = (
        scan_count * frame_count,
        "frames",
        "NiftiMasker, 1 core",
        scan_count * peer_seconds_per_scan,
    )
    stage = "prepare, float32 at 2 mm"
    note = f"{single_core_seconds / decompression_seconds:.2f}x decompression time"
    yield BenchmarkResult(
        stage,
        f"{scan_count} scans, 1 core",
        Measurement(single_core_seconds),
        Measurement(),
        *shared_fields,
        note,
    )
    note = f"{single_core_seconds / multicore.seconds:.2f}x single-core rate"
    yield BenchmarkResult(
        stage,
        f"{scan_count} scans, {core_count} cores",
        multicore,
        command_measurement,
        *shared_fields,
        note,
    )


def benchmark_feed(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time the DALI loader against MONAI's, which reads the same scans with one worker per core."""
    if not is_installed("nvidia.dali"):
        return
    from benchmarks.monai_peer import build_monai_loader

    store, device = context.prepare_store(), context.backend.device
    dataset, step_count = build_view_dataset(store, "fluctuation"), 1000
    sampler = ShuffledBatchSampler(dataset.all_indices, _BATCH_SIZE, range(step_count), seed=0)
    measurement = measure_call(
        lambda: deque(load_batches(dataset, sampler, context.backend, "dali"), 0), repeat=True
    )
    loader = build_monai_loader([scan.path for scan in store.scans])
    peer_seconds_per_frame = time_call(
        lambda: deque((scan.to(device) for scan in loader), 0)
    ) / len(dataset.scan_indices)
    frame_count, size = step_count * _BATCH_SIZE, f"{len(store.scans)} scans"
    yield BenchmarkResult(
        "DALI feed",
        size,
        measurement,
        Measurement(),
        frame_count,
        "frames",
        "MONAI DataLoader",
        frame_count * peer_seconds_per_frame,
    )


def benchmark_encode(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time `encode` against the encoder's forward passes on rows already on the device."""
    store = context.prepare_store()
    backend = context.backend
    model_directory = context.create_scratch_directory()
    settings = MINIMAL_TRAINING_SETTINGS | {"model.views": "fluctuation"}
    model = gv.train(store, model_directory, settings=settings, device=context.device)
    network, frame_count = model.networks["fluctuation"], len(store.frames)
    rows = torch.randn(
        network.get_frames_per_pass(backend), store.space.n_voxels, device=backend.device
    )

    def run_encoder_only() -> None:
        with torch.no_grad(), backend.autocast(), retain_freed_memory(not backend.on_gpu):
            for batch in split_into_batches(np.arange(frame_count), len(rows)):
                network.vae.encode(rows[: len(batch)])

    with PeakMemory() as memory:
        seconds, peer_seconds = time_repeatedly(
            lambda: gv.encode(store, model, device=context.device),
            run_encoder_only,
            min_seconds=3 if backend.on_gpu else 20,  # similar times, and noisy CPU timing
        )
    command_measurement = context.measure_command(
        "encode",
        store.path,
        "--model",
        model_directory,
        "--out",
        context.create_scratch_directory(),
    )
    size, measurement = f"{len(store.scans)} scans", Measurement(seconds, memory.gigabytes)
    yield BenchmarkResult(
        "encode",
        size,
        measurement,
        command_measurement,
        frame_count,
        "frames",
        "the bare encoder",
        peer_seconds,
    )
