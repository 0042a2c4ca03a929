import numpy as np
import pandas as pd
import pytest
import torch

import gpuvae as gv
from gpuvae.diagnostics import FIXES, Checks, CheckSkipped, record_host_copies
from gpuvae.errors import DeviceError, TrainingError
from gpuvae.loaders import batches
from gpuvae.loaders.samplers import ShuffledBatchSampler
from gpuvae.runtime.arrays import to_host, to_pandas
from gpuvae.runtime.backend import is_installed, select_backend
from gpuvae.training import step, trainer
from gpuvae.training.model import ViewVAE
from gpuvae.views import build_view_dataset
from tests.support import FAST_SETTINGS, get_primary_row, run_python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is available")
needs_cupy = pytest.mark.skipif(not is_installed("cupy"), reason="CuPy is not installed")

RMM_POOL_SCRIPT = """
import cupy, rmm
from rmm.allocators.cupy import rmm_cupy_allocator
from gpuvae.runtime import backend

selected = backend.select_backend("cuda")
cupy.cuda.set_allocator(rmm_cupy_allocator)  # as importing cuML does
backend._enable_rmm_pool()
pool = rmm.mr.get_current_device_resource()
assert selected.to_tensor(cupy.ones(2**26, "float32")).sum() == 2**26
assert pool.pool_size() >= 2**28  # the freed array's memory is kept
"""
BUSY_GPU_SCRIPT = """
import sys, time, torch
from gpuvae.runtime import watchdog

torch.cuda._sleep(1)
watchdog.TIMEOUT_SECONDS, watchdog.POLL_SECONDS = 2.0, 0.05
watchdog.start_gpu_watchdog(torch.cuda.current_device())
torch.cuda._sleep(int(sys.argv[1]))
torch.cuda.synchronize()
time.sleep(2.5)
"""


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return Checks(select_backend("cuda"), tmp_path_factory.mktemp("doctor"))


@pytest.mark.parametrize("name", FIXES)
def test_doctor_checks_pass(checks, name):
    try:
        getattr(checks, name)()
    except CheckSkipped as reason:
        pytest.skip(str(reason))


@needs_cupy
def test_record_host_copies_records_torch_and_cupy_copies():
    tensor = torch.ones(2, 3, device="cuda")
    with record_host_copies() as shapes:
        tensor.cpu()
        to_host(select_backend("cuda").to_array(tensor[0]))
    assert shapes == [(2, 3), (3,)]


def test_installed_libraries_pass_their_self_tests():
    assert not select_backend("cuda").library_failures


@pytest.mark.skipif(not is_installed("rmm"), reason="RMM is not installed")
def test_cupy_allocates_from_rmm_pool():
    process = run_python("-c", RMM_POOL_SCRIPT)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("cycle_count", "exit_status"), [(10**6, 0), (10**10, 1)])
def test_watchdog_exits_only_if_a_kernel_exceeds_timeout(cycle_count, exit_status):
    process = run_python("-c", BUSY_GPU_SCRIPT, cycle_count)
    assert process.returncode == exit_status, process.stderr
    assert ("has not finished" in process.stderr) == bool(exit_status)


def test_pinned_and_resident_loaders_match_cpu(store):
    dataset = build_view_dataset(store, "raw")
    sampler = ShuffledBatchSampler(np.arange(len(dataset.scan_indices)), 70, range(30), seed=1)
    expected = list(batches.load_batches(dataset, sampler, select_backend("cpu")))
    for loader_type in ("resident", "pinned"):
        actual = list(batches.load_batches(dataset, sampler, select_backend("cuda"), loader_type))
        assert actual[0][0].is_cuda
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_texture_latents_match_the_cpu(tmp_path):
    scans = gv.simulate(tmp_path / "scans", people=12, frames=1, voxel_mm=4)
    store = gv.prepare(gv.read_cohort(scans), tmp_path / "store")
    model = gv.train(store, settings={"model.views": "texture"}, device="cuda")
    actual, expected = (gv.encode(store, model, device=name)["texture"] for name in ("cuda", "cpu"))
    np.testing.assert_allclose(to_host(actual), expected, atol=2e-3)


def test_store_larger_than_gpu_memory_streams_with_same_loss(store, monkeypatch):
    resident = gv.train(store, settings=FAST_SETTINGS, device="cuda")
    monkeypatch.setattr(batches, "_fits_in_gpu_memory", lambda *_: False)
    assert batches.select_loader(build_view_dataset(store, "raw"), select_backend("cuda")) in (
        "dali",
        "pinned",
    )
    streamed = gv.train(store, settings=FAST_SETTINGS, device="cuda")
    np.testing.assert_allclose(streamed.history["loss"], resident.history["loss"], rtol=1e-4)


def test_compiled_cuda_graph_matches_eager_steps_and_compiles_once(store, monkeypatch):
    settings = FAST_SETTINGS | {
        "model.views": "fluctuation",
        "model.prior": "time",
        "train.compile": True,
    }
    compiled = gv.train(store, people=store.roster.people[:30], settings=settings, device="cuda")
    with torch.compiler.set_stance("fail_on_recompile"):
        gv.train(store, people=store.roster.people[9:], settings=settings, device="cuda")
    monkeypatch.setattr(
        step.TrainingStep, "_replay_cuda_graph", step.TrainingStep._run_optimizer_step
    )
    eager_settings = settings | {"train.compile": False, "train.precision": "float32"}
    eager = gv.train(store, people=store.roster.people[:30], settings=eager_settings, device="cuda")
    np.testing.assert_allclose(compiled.history["loss"], eager.history["loss"], rtol=0.01)
    assert compiled.history["loss"].iloc[-1] < 0.9 * compiled.history["loss"].iloc[0]


def test_training_step_does_not_synchronize_with_gpu(store):
    backend, recipe = select_backend("cuda"), gv.load_recipe(settings=FAST_SETTINGS)
    network = ViewVAE("mean", store.space, recipe).cuda()
    training_step = step.TrainingStep(network, recipe.train, backend, 8, 0, 20)
    loader = batches.load_batches(
        build_view_dataset(store, "mean"),
        ShuffledBatchSampler(np.arange(40), 8, range(20), 0),
        backend,
    )
    try:
        for step_index, batch in enumerate(loader):
            training_step(batch, step_index, 1e-3)
            torch.cuda.set_sync_debug_mode("error" if step_index > 2 else "default")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.isfinite(training_step.loss_sum).all()


def test_training_resumes_from_a_checkpoint(store, tmp_path, monkeypatch):
    settings = FAST_SETTINGS | {"model.views": "fluctuation"}
    save_checkpoint = trainer.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
        patch.setattr(trainer, "save_checkpoint", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            gv.train(store, tmp_path, settings=settings, device="cuda")
    resumed, uninterrupted = (
        gv.train(store, output_directory, settings=settings, device="cuda")
        for output_directory in (tmp_path, None)
    )
    np.testing.assert_allclose(resumed.history["loss"], uninterrupted.history["loss"], rtol=1e-4)


@needs_cupy
def test_gpu_probe_scores_match_cpu(store, model, tmp_path):
    gv.encode(store, model, tmp_path, device="cpu")
    on_gpu, on_cpu = (gv.load_latents(tmp_path, device) for device in ("cuda", "cpu"))
    assert type(on_gpu["mean"]).__module__ == "cupy"
    assert len(on_gpu.table("fluctuation")) == 1600
    settings = {"probe.probes": "ridge,msvm,knn", "baselines.models": "chance,pca,voxels,confounds"}
    actual, expected = (
        gv.probe(latents, ["age", "sex"], settings=settings) for latents in (on_gpu, on_cpu)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=0.02, atol=0.02, check_dtype=False)


def test_run_recovers_simulated_effects(cohort, tmp_path):
    settings = FAST_SETTINGS | {"probe.probes": "ridge,lstm", "probe.lstm_epochs": 2}
    run = gv.run(cohort, tmp_path, ["age", "diagnosis"], settings=settings, device="cuda")
    assert get_primary_row(run.scores, "age", "r")["value"] > 0.6
    assert get_primary_row(run.scores, "diagnosis", "auc")["value"] > 0.75
    assert len(gv.predict(run, cohort, device="cuda")) == 80


def test_thesis_recipe_reduces_loss_and_scores_all_probes(store):
    settings = {
        "train.max_steps": 60,
        "train.compile": False,
        "model.latent_dim": 8,
        "model.prior": "time",
    }
    model = gv.train(store, None, store.roster.people[:28], "thesis", settings, device="cuda")
    assert model.history["loss"].iloc[-1] < model.history["loss"].iloc[0] / 2
    scores = gv.probe(gv.encode(store, model, device="cuda"), "age")
    assert {"svm", "msvm", "knn", "mknn", "lstm"} <= set(scores["probe"])


def test_divergence_raises_training_error(store):
    with pytest.raises(TrainingError, match="not finite"):
        gv.train(store, settings=FAST_SETTINGS | {"train.learning_rate": 1e20}, device="cuda")


def test_out_of_memory_error_names_batch_size(store):
    torch.cuda.empty_cache()
    max_bytes = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(max_bytes / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(DeviceError, match=r"train\.batch_size"):
            gv.train(store, settings=FAST_SETTINGS | {"train.batch_size": 65536}, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_gpu_deviations_and_features_match_cpu(finished_run, cohort, tmp_path):
    settings = {"deviations.steps": 100, "split.folds": 2}
    gpu_table = gv.deviations(
        cohort, tmp_path / "gpu", "age > 25", settings=settings, device="cuda"
    )
    norm = gv.load_norm(tmp_path / "gpu", "cpu")
    cpu_table = gv.deviations(cohort, tmp_path / "cpu", norm=norm, device="cpu")
    is_non_reference = ~gpu_table["reference"]
    np.testing.assert_allclose(
        gpu_table["score"][is_non_reference], cpu_table["score"][is_non_reference], 0.1
    )
    on_gpu, on_cpu = (
        to_pandas(gv.features(finished_run, components=2, device=device)).iloc[:, 1:].abs()
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.05 * on_cpu.max().max())


def test_registration_matches_the_cpu(tmp_path):
    cohort = gv.read_cohort(gv.simulate_brains(tmp_path / "heads", people=10, heads=True))
    expected, actual = (
        gv.prepare(cohort, tmp_path / device, device=device) for device in ("cpu", "cuda")
    )
    assert actual.recipe.prepare.registration == "affine"
    is_shared = expected.space.mask & actual.space.mask
    for index, (cpu_scan, gpu_scan) in enumerate(zip(expected.scans, actual.scans, strict=True)):
        cpu_size, gpu_size = (scan.measurements["head size"] for scan in (cpu_scan, gpu_scan))
        assert gpu_size == pytest.approx(cpu_size, rel=0.005)
        images = [store.image(index).get_fdata()[is_shared] for store in (expected, actual)]
        assert np.corrcoef(images)[0, 1] > 0.995
