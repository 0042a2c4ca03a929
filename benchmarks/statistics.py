"""Benchmark the PCA baseline, tangent features and the linear probe.

On the command line each is part of `gpuvae probe`, which is timed whole, with the others off.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nilearn.connectome import ConnectivityMeasure
from sklearn.decomposition import IncrementalPCA
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import PredefinedSplit, permutation_test_score

import gpuvae as gv
from benchmarks.harness import (
    MINIMAL_TRAINING_SETTINGS,
    SMALL_GRID,
    BenchmarkContext,
    BenchmarkResult,
    Measurement,
    measure_call,
    time_call,
)
from gpuvae import label_encoding
from gpuvae.evaluation.permutation_tests import draw_permutations
from gpuvae.latents.encoder import ViewLoader
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.metrics import METRICS, compute_metric
from gpuvae.pca import fit_subspace_pca
from gpuvae.probes.ridge.fit import fit_ridge
from gpuvae.probes.ridge.marginal_likelihood import PENALTIES
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.arrays import to_host
from gpuvae.views import build_view_dataset

_PERMUTATION_COUNT = 1000
_PEER_PERMUTATION_COUNT = 3  # the peer's cost per permutation is constant, so a few suffice
_MINIMAL_PROBE_SETTINGS = {"probe.permutations": 0, "baselines.models": "chance"}


def _encode_and_time_probe(
    context: BenchmarkContext, store: gv.Store, settings: dict[str, Any], *flags: str
) -> tuple[gv.Latents, Measurement]:
    """Encode with a model trained on 80% of participants, and time `gpuvae probe` on the result."""
    participant_ids, latents_directory = store.roster.people, context.create_scratch_directory()
    train_settings = MINIMAL_TRAINING_SETTINGS | {"model.views": "fluctuation"}
    model = gv.train(
        store,
        None,
        participant_ids[len(participant_ids) // 5 :],
        settings=train_settings,
        device=context.device,
    )
    latents = gv.encode(store, model, latents_directory, device=context.device)
    arguments = (
        latents_directory,
        "--out",
        context.create_scratch_directory(),
        "--target",
        "age",
        *flags,
    )
    return latents, context.measure_command(
        "probe", *arguments, settings=_MINIMAL_PROBE_SETTINGS | settings
    )


def benchmark_pca(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time subspace PCA against scikit-learn's IncrementalPCA, and compare explained variance."""
    # At the full size, the peer would take many minutes.
    store = context.prepare_store(15, 80, tuple(2 * length // 3 for length in context.shape))
    backend = context.backend
    latents, command_measurement = _encode_and_time_probe(
        context, store, {"baselines.models": "pca"}
    )
    loader = ViewLoader(build_view_dataset(store, "fluctuation"), backend, "auto", store.space)
    train_indices = loader.dataset.get_participant_volumes(latents.seen)
    component_count = latents["fluctuation"].shape[1]
    fitted_pcas = []

    def iterate_batches(volume_indices: np.ndarray, batch_size: int) -> Iterator[torch.Tensor]:
        return (batch[0].float() for batch in loader.load_batches(volume_indices, batch_size))

    def fit_pca() -> None:
        with retain_freed_memory(not backend.on_gpu), backend.autocast():
            fitted_pcas[:] = [
                fit_subspace_pca(
                    iterate_batches, train_indices, component_count, store.space.n_voxels
                )
            ]

    measurement = measure_call(fit_pca, repeat=True)
    rows = store.frames[train_indices].astype(np.float32)
    peer = IncrementalPCA(component_count, batch_size=512)
    peer_seconds = time_call(lambda: peer.fit(rows))
    variance = float(fitted_pcas[0].encode(backend.to_tensor(rows)).square().sum())
    note = f"{variance / np.square(peer.transform(rows)).sum():.1%} of the peer's variance"
    shape = "{:,} x {:,}".format(*rows.shape)
    yield BenchmarkResult(
        "PCA",
        shape,
        measurement,
        command_measurement,
        len(rows),
        "frames",
        "IncrementalPCA",
        peer_seconds,
        note,
    )


def _compute_tangent_features(latents: gv.Latents) -> Any:
    features = FeatureSet.fit(latents, "summary", latents.roster.people, latents.recipe.probe)
    return features(latents)["fluctuation"]


def benchmark_tangent(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time tangent features against nilearn's ConnectivityMeasure."""
    store = context.prepare_store(50, context.frames // 2, SMALL_GRID)
    latents, command_measurement = _encode_and_time_probe(context, store, {})
    scan_count = len(store.scans)
    measurement = measure_call(lambda: _compute_tangent_features(latents), repeat=True)
    series = np.split(to_host(latents["fluctuation"]), scan_count)
    peer = ConnectivityMeasure(kind="tangent", vectorize=True)
    peer_seconds = time_call(lambda: peer.fit_transform(series))
    yield BenchmarkResult(
        "tangent",
        f"{scan_count} scans",
        measurement,
        command_measurement,
        scan_count,
        "scans",
        "ConnectivityMeasure",
        peer_seconds,
    )


def benchmark_probe(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time a five-fold permutation test. Both sides retune the penalty for every permutation."""
    store, xp = context.prepare_store(200, 33, SMALL_GRID), context.backend.xp
    latents, command_measurement = _encode_and_time_probe(
        context, store, {"probe.permutations": _PERMUTATION_COUNT}, "--transductive"
    )
    features, ages = _compute_tangent_features(latents), store.participants["age"].to_numpy(float)
    participant_count, fit_count = len(ages), 1 + _PERMUTATION_COUNT
    fold_indices = np.arange(participant_count) * 5 // participant_count

    def run_permutation_test() -> None:
        permutations = draw_permutations(
            np.zeros(participant_count), np.arange(participant_count), _PERMUTATION_COUNT, 0
        )
        observed = xp.asarray(ages[permutations])
        predicted = []
        for train_indices, test_indices in PredefinedSplit(fold_indices).split():
            labels = label_encoding.encode_labels(observed.T[xp.asarray(train_indices)], 0)
            fits = fit_ridge({"fluctuation": features}, train_indices, test_indices, [labels])
            predicted.append(fits[0].centred_predictions)
        compute_metric(
            METRICS["r2"], observed, xp.concatenate(predicted).swapaxes(0, 1), fold_indices
        )

    measurement, rows = measure_call(run_permutation_test, repeat=True), to_host(features)
    peer, folds = RidgeCV(PENALTIES * rows.var(axis=0).sum()), PredefinedSplit(fold_indices)
    peer_seconds_per_fit = time_call(
        lambda: permutation_test_score(
            peer, rows, ages, cv=folds, n_permutations=_PEER_PERMUTATION_COUNT
        )
    ) / (1 + _PEER_PERMUTATION_COUNT)
    size, peer_name = f"{participant_count:,} participants", "permutation_test_score"
    yield BenchmarkResult(
        "probe",
        size,
        measurement,
        command_measurement,
        fit_count,
        "permutations",
        peer_name,
        fit_count * peer_seconds_per_fit,
    )
