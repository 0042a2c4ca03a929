"""Peak memory use does not grow with the cohort size."""

import os
import platform
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import gpuvae as gv
from gpuvae import io
from gpuvae.errors import DeviceError
from gpuvae.runtime import resources
from gpuvae.store import parallel, prepare
from gpuvae.store.parallel import choose_thread_count
from tests.support import MINIMAL_SETTINGS, make_brain, prepare_store, run_python, save_scan

needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux reports private memory"
)

ENCODE_SCRIPT = """
import sys
import gpuvae as gv
from benchmarks.harness import PeakMemory

store, model = gv.Store(sys.argv[1]), gv.load_model(sys.argv[2], "cpu")
with PeakMemory() as memory:
    latents = gv.encode(store, model, *sys.argv[3:], device="cpu")
print(memory.gigabytes, latents["fluctuation"].nbytes / 1e9)
"""
ALLOCATOR_SCRIPT = """
import resource, psutil
from gpuvae.runtime.allocator import retain_freed_memory

with retain_freed_memory():
    for _ in range(20):
        b"x" * 2**26
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
block = b"x" * 2**28
rss_before = psutil.Process().memory_info().rss
del block
print(faults, rss_before - psutil.Process().memory_info().rss)
"""


@needs_linux
def test_saved_latents_use_no_private_memory(store, tmp_path):
    settings = MINIMAL_SETTINGS | {"model.latent_dim": 8192, "model.views": "fluctuation"}
    gv.train(store, tmp_path / "model", settings=settings | {"train.max_steps": 1}, device="cpu")
    scans = gv.simulate(tmp_path / "scans", people=6, frames=1000, voxel_mm=12)
    long_store = gv.prepare(gv.read_cohort(scans), tmp_path / "store", like=store.space)
    (in_memory_gb, latents_gb), (saved_gb, _), (reopened_gb, _) = (
        map(
            float,
            run_python(
                "-c", ENCODE_SCRIPT, long_store.path, tmp_path / "model", *output_arguments
            ).stdout.split(),
        )
        for output_arguments in ([], [tmp_path / "latents"], [tmp_path / "latents"])
    )
    assert max(saved_gb, reopened_gb) < in_memory_gb - 0.7 * latents_gb


def set_resources(monkeypatch, core_count, available_bytes):
    monkeypatch.setattr(resources, "get_core_count", lambda: core_count)
    monkeypatch.setattr(resources, "get_available_memory_bytes", lambda: available_bytes)


def test_thread_count_is_limited_by_cores_and_memory(monkeypatch):
    def get_thread_count(frame_counts, available_bytes):
        set_resources(monkeypatch, 128, available_bytes)
        scans = [
            SimpleNamespace(header=SimpleNamespace(shape=(91, 109, 91), frames=frame_count))
            for frame_count in frame_counts
        ]
        return choose_thread_count(scans, lambda scan: scan.header.frames, 4 * 70_000)

    assert get_thread_count([1200] * 500, 1000e9) == 128
    assert 4e9 < get_thread_count([1200] * 500, 8e9) * 1200 * 70_000 * 4 < 6e9
    assert get_thread_count([10_000] * 500, 3e9) == 1
    assert get_thread_count([100] * 500 + [10_000], 16e9) == 128


def test_scan_that_exceeds_memory_is_refused_until_max_frames_is_lowered(tmp_path, monkeypatch):
    for seed in range(2):
        save_scan(tmp_path / f"scans/sub-{seed}_bold.nii", make_brain(frames=600, seed=seed))
    monkeypatch.setattr(parallel, "_BUFFER_BYTES", 0)
    set_resources(monkeypatch, 2, make_brain(frames=40).size * 4)
    with pytest.raises(DeviceError, match=r"600 frames of .*sub-0_bold.nii needs .*max_frames"):
        prepare_store(tmp_path / "scans", tmp_path / "store", {"cohort.skip_bad": True})
    assert not list((tmp_path / "store").glob("journal*"))
    store = prepare_store(tmp_path / "scans", tmp_path / "store", {"prepare.max_frames": 20})
    assert [scan.frames for scan in store.scans] == [20, 20]


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("int16", {}), ("float32", {}), ("uint8", {}), ("int16", {"prepare.smooth_mm": 6})],
)
def test_prepare_loads_as_many_scans_concurrently_as_fit_the_memory_budget(
    tmp_path, monkeypatch, dtype, settings
):
    for seed in range(4):
        scan = (make_brain(frames=600, seed=seed) / 8).astype(dtype)
        save_scan(tmp_path / f"scans/sub-{seed}_bold.nii", scan)
    clean_rows, loaded_bytes, total_bytes = prepare.clean_rows, {}, []

    def record_and_clean_rows(rows, *arguments):
        loaded_bytes[id(rows)] = rows.nbytes
        time.sleep(0.5)  # lets every other worker thread load its scan
        total_bytes.append(sum(loaded_bytes.copy().values()))
        del loaded_bytes[id(rows)]
        return clean_rows(rows, *arguments)

    def measure_peak_bytes(budget_bytes):
        total_bytes.clear()
        set_resources(monkeypatch, 16, 1e9)
        monkeypatch.setattr(parallel, "_MEMORY_FRACTION", budget_bytes / 1e9)
        prepare_store(tmp_path / "scans", tmp_path / f"store-{budget_bytes}", settings)
        return max(total_bytes)

    monkeypatch.setattr(prepare, "clean_rows", record_and_clean_rows)
    monkeypatch.setattr(parallel, "_BUFFER_BYTES", 0)  # it would exceed these small scans
    scan_bytes = measure_peak_bytes(budget_bytes=1)
    assert measure_peak_bytes(budget_bytes=2.5 * scan_bytes) == 2 * scan_bytes


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
def test_allocator_retains_freed_memory_only_inside_the_context():
    page_fault_count, released_bytes = map(int, run_python("-c", ALLOCATOR_SCRIPT).stdout.split())
    assert page_fault_count < 5 * 2**26 / os.sysconf("SC_PAGESIZE")
    assert released_bytes > 2**27


def test_saved_arrays_are_readable_by_safetensors(tmp_path):
    arrays = {
        "mask": np.arange(3) > 0,
        "half": np.ones((3, 1), np.float16),
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "empty": np.zeros((0, 4), np.float32),
        "count": np.array(7),
    }
    io.save_arrays(tmp_path / "a", arrays, note="é")
    for actual in (
        safetensors.numpy.load_file(tmp_path / "a"),
        io.load_arrays(tmp_path / "a", memory_map=True)[0],
    ):
        for name, expected in arrays.items():
            np.testing.assert_array_equal(actual[name], expected, strict=True)
    assert io.load_arrays(tmp_path / "a")[1] == {"note": "é"}
