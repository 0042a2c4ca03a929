"""HPC cluster behaviour: NCCL, NFS, Lustre, SLURM, uncached store reads and recompilation."""

import errno
import fcntl
import os
import re
import subprocess
import threading

import numpy as np
import pytest
import torch

import gpuvae as gv
from gpuvae import io
from gpuvae.errors import DeviceError, OutputError
from gpuvae.indexing import split_into_batches
from gpuvae.io import locking
from gpuvae.loaders.batches import load_batches
from gpuvae.loaders.dataset import VolumeDataset
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import select_backend
from gpuvae.store import writer
from gpuvae.training import step
from gpuvae.views import build_view_dataset
from tests.support import ROOT, needs_dali, run_python, write_cohort

KILLED_LOCK_HOLDER_SCRIPT = """
import errno, fcntl, os, signal, sys
from gpuvae import io
from gpuvae.io import locking

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = flock
locking.LEASE_SECONDS = 0.4
with io.lock_directory(sys.argv[1], "store"):
    os.kill(os.getpid(), signal.SIGKILL)
"""
WATCHDOG_SCRIPT = """
import os, sys, time
from unittest import mock
from gpuvae.runtime import distributed, watchdog

os.environ["LOCAL_RANK"] = "3"
watchdog.TIMEOUT_SECONDS, watchdog.POLL_SECONDS = 1.0, 0.01
with mock.patch("torch.cuda") as cuda, distributed.join_process_group():
    cuda.default_stream().record_event().query = lambda: sys.argv[1] == "False"
    time.sleep(2)
    os._exit(0)
"""


def test_an_error_does_not_wait_for_the_other_ranks(monkeypatch):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed.distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(
        distributed.distributed, "destroy_process_group", lambda: calls.append("wait")
    )
    with pytest.raises(ZeroDivisionError), distributed.join_process_group():
        calls.append(1 / 0)
    assert not calls
    with distributed.join_process_group():
        pass
    assert calls == ["wait"]


@needs_dali
def test_dali_never_reads_the_store_on_the_training_thread(store, monkeypatch):
    reader_threads = set()
    read_volumes = VolumeDataset.read_volumes
    monkeypatch.setattr(
        VolumeDataset,
        "read_volumes",
        lambda *arguments: (
            reader_threads.add(threading.current_thread()) or read_volumes(*arguments)
        ),
    )
    volumes = build_view_dataset(store, "fluctuation")
    assert (
        len(
            list(
                load_batches(
                    volumes,
                    split_into_batches(volumes.all_indices, 200),
                    select_backend("cpu"),
                    "dali",
                )
            )
        )
        == 8
    )
    assert reader_threads
    assert threading.current_thread() not in reader_threads


def test_shared_store_files_are_opened_with_o_dsync(tmp_path, monkeypatch):
    write_cohort(tmp_path / "scans", frame_count=6)
    cohort = gv.read_cohort(tmp_path / "scans")
    expected = gv.prepare(cohort, tmp_path / "alone")
    file_flags = []
    open_matrix_file = writer.StoreWriter._open_matrix_file

    def open_as_shared(store_writer, name):
        store_writer._is_shared = True
        file = open_matrix_file(store_writer, name)
        file_flags.append(fcntl.fcntl(file, fcntl.F_GETFL))
        return file

    monkeypatch.setattr(writer.StoreWriter, "_open_matrix_file", open_as_shared)
    np.testing.assert_array_equal(gv.prepare(cohort, tmp_path / "shared").frames, expected.frames)
    assert [bool(flag & os.O_DSYNC) for flag in file_flags] == [True] * 9


def test_lease_without_flock_blocks_while_live_and_expires_after_kill(tmp_path, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    assert run_python("-c", KILLED_LOCK_HOLDER_SCRIPT, tmp_path).returncode < 0
    assert list(tmp_path.glob("*.lease*"))
    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.4)
    with (
        io.lock_directory(tmp_path, "store"),
        pytest.raises(OutputError, match="in use by another"),
        io.lock_directory(tmp_path, "store"),
    ):
        pass


def get_srun_arguments(directory, job_id):
    for name, line in {"srun": 'echo "$@"', "scontrol": "echo head"}.items():
        (directory / name).write_text(f"#!/bin/sh\n{line}\n")
        (directory / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "n", "NNODES": "2", "JOB_ID": str(job_id), "CPUS_PER_TASK": "32"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    environment["PATH"] = f"{directory}:{os.environ['PATH']}"
    command = ["bash", ROOT / "pipelines/slurm.sbatch", "scans"]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


def test_srun_receives_cpu_count_and_run_arguments(tmp_path):
    arguments = get_srun_arguments(tmp_path, 7)
    assert arguments.startswith("--cpus-per-task 32 torchrun --nnodes 2")
    assert arguments.endswith("-m gpuvae run scans\n")


def test_slurm_jobs_get_distinct_unprivileged_ports(tmp_path):
    job_ids = (7, 8, 9_999, 67_043_328)
    ports = {int(re.search(r"head:(\d+)", get_srun_arguments(tmp_path, i))[1]) for i in job_ids}
    assert len(ports) == len(job_ids)
    assert all(1024 <= port < 32768 for port in ports)


def test_local_rank_beyond_gpu_count_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(DeviceError, match="LOCAL_RANK is 2, but the number of visible GPUs is 2"):
        select_backend.__wrapped__("cuda")


@pytest.mark.parametrize("is_hung", [True, False])
def test_watchdog_terminates_only_a_process_whose_gpu_hangs(is_hung):
    process = run_python("-c", WATCHDOG_SCRIPT, is_hung, timeout=120)
    assert process.returncode == is_hung
    assert ("GPU 3 has not finished" in process.stderr) == is_hung


def test_loss_is_compiled_for_every_input_shape(monkeypatch):
    graphs = []
    monkeypatch.setattr(step, "_compute_loss", lambda rows: rows.sum())
    compiled = step._compile_loss(lambda graph, _: graphs.append(graph) or graph.forward)
    for size in range(2, 14):
        assert compiled(torch.ones(size)) == size
    assert len(graphs) == 12
