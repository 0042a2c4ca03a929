"""Benchmark the linear probe on large cohorts, against himalaya's multiple-kernel ridge."""

from collections.abc import Iterator

import numpy as np

import gpuvae as gv
from benchmarks.harness import (
    SMALL_GRID,
    BenchmarkContext,
    BenchmarkResult,
    Measurement,
    measure_call,
    time_call,
)
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.probes.ridge.fit import fit_ridge
from gpuvae.runtime.arrays import to_host
from gpuvae.runtime.backend import is_installed

_TARGETS = ["age", "sex"]


def _fit_himalaya(blocks: list[np.ndarray], labels: np.ndarray, train_count: int) -> None:
    """Fit himalaya on the first `train_count` rows, and predict the rest.

    Its random search is limited to gpuvae's 13 mixtures, with 22 penalties and five inner folds.
    """
    from himalaya.kernel_ridge import MultipleKernelRidgeCV

    centred_blocks = (block - block[:train_count].mean(axis=0) for block in blocks)
    kernel_matrices = np.stack(
        [block @ block[:train_count].T / block.var(axis=0).sum() for block in centred_blocks]
    )
    search = {"n_iter": 13, "alphas": np.logspace(-3, 4, 22), "progress_bar": False}
    peer = MultipleKernelRidgeCV("precomputed", solver_params=search, random_state=0)
    peer.fit(kernel_matrices[:, :train_count], labels[:train_count]).predict(
        kernel_matrices[:, train_count:]
    )


def benchmark_many(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time `run` on one split of 1,200 x `scale` participants. `probe` includes the baselines."""
    cohort_directory = context.get_cohort_directory(1200, 33, SMALL_GRID)
    output_directory = context.create_scratch_directory()
    cohort = gv.read_cohort(cohort_directory)
    options = {"settings": {"split.folds": 1}, "device": context.device}
    measurement = measure_call(lambda: gv.run(cohort, output_directory, _TARGETS, **options))
    run = gv.Run(output_directory, context.device)
    size = f"{len(cohort.scans):,} participants"
    scores = run.table("scores").query("primary and metric in ('mae', 'auc')")["value"]
    yield BenchmarkResult("run", size, measurement, note="MAE {:.4f}, AUC {:.4f}".format(*scores))
    for stage, seconds in run.manifest.seconds.items():
        yield BenchmarkResult(f"run: {stage}", size, Measurement(seconds))


def benchmark_kernels(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time one ridge fit on 300 x `scale` participants. himalaya would take hours on more."""
    if not is_installed("himalaya"):
        return
    store = context.prepare_store(300, 33, SMALL_GRID)
    latents = gv.encode(store, gv.train(store, device=context.device), device=context.device)
    features = FeatureSet.fit(latents, "summary", store.roster.people, latents.recipe.probe)
    blocks = features(latents)
    ages = store.participants["age"].to_numpy(float)[:, None]
    train, test = np.split(np.arange(len(ages)), [len(ages) * 4 // 5])
    labels = [context.backend.xp.asarray(ages[train, None])]
    measurement = measure_call(
        lambda: fit_ridge(
            blocks, train, test, labels, block_combinations=features.block_combinations
        ),
        repeat=True,
    )
    host_blocks = [to_host(block) for block in blocks.values()]
    peer_seconds = time_call(
        lambda: _fit_himalaya(host_blocks, (ages - ages.mean()).astype("f"), len(train))
    )
    size = f"{len(ages):,} participants"
    yield BenchmarkResult(
        "tuned fit",
        size,
        measurement,
        Measurement(),
        len(ages),
        "participants",
        "himalaya",
        peer_seconds,
    )
