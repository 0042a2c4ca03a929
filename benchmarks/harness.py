"""Shared benchmark inputs, timers, memory measurement and result types."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import gpuvae as gv
from benchmarks.cohorts import write_cohort
from gpuvae.runtime.backend import Backend, select_backend

SMALL_GRID = (14, 16, 13)  # for stages whose cost depends on participants, not voxels
MINIMAL_TRAINING_SETTINGS = {"train.max_steps": 2, "train.compile": False}


@dataclass(frozen=True)
class Measurement:
    """Elapsed time and peak private host memory."""

    seconds: float = 0
    peak_gb: float = 0


@dataclass(frozen=True)
class BenchmarkResult:
    """The time to process `item_count` of `unit`: in Python, as a command, and by the peer."""

    stage: str
    size: str
    python: Measurement
    command: Measurement = Measurement()
    item_count: float = 0
    unit: str = ""
    peer: str = ""
    peer_seconds: float = 0
    note: str = ""


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes, including its queued GPU work."""
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def time_module(
    module: str, *arguments: object, environment: dict[str, str] | None = None
) -> tuple[float, str]:
    """Run `python -m module` with extra `environment` variables. Returns its seconds and stdout."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    variables = os.environ | (environment or {})
    start_time = time.perf_counter()
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=variables)
    return time.perf_counter() - start_time, process.stdout


def time_repeatedly(
    *functions: Callable[[], object], warm_up_count: int = 1, min_seconds: float = 3.0
) -> list[float]:
    """Return each function's median seconds, over at least 3 rounds and `min_seconds` in total.

    Calls are interleaved, so that background load affects all functions equally.
    """
    for function in functions * warm_up_count:
        time_call(function)
    rounds: list[list[float]] = []
    while len(rounds) < 3 or np.sum(rounds) < min_seconds:
        rounds.append([time_call(function) for function in functions])
    return np.median(rounds, axis=0).tolist()


class PeakMemory:
    """Record a process's peak private host memory in `gigabytes`, excluding mapped files."""

    def __init__(self, pid: int | None = None) -> None:
        self._process = psutil.Process(pid)

    def __enter__(self) -> "PeakMemory":
        self.gigabytes, self._done = 0.0, threading.Event()
        threading.Thread(target=self._poll_memory, daemon=True).start()
        return self

    def _poll_memory(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not self._done.is_set():
                memory = self._process.memory_info()
                private_gb = (memory.rss - getattr(memory, "shared", 0)) / 1e9
                self.gigabytes = max(self.gigabytes, private_gb)
                self._done.wait(0.05)

    def __exit__(self, *_: object) -> None:
        self._done.set()


def measure_call(function: Callable[[], object], repeat: bool = False) -> Measurement:
    """Measure the time and peak memory of `function`. With `repeat`, the time is a median."""
    with PeakMemory() as memory:
        elapsed = time_repeatedly(function)[0] if repeat else time_call(function)
    return Measurement(elapsed, memory.gigabytes)


@dataclass(frozen=True)
class BenchmarkContext:
    """The options of one benchmark, and the directory that holds its inputs and outputs."""

    directory: Path
    device: str
    shape: tuple[int, ...]
    frames: int  # per scan
    scale: int  # multiplies each stage's number of scans
    time_commands: bool

    @property
    def backend(self) -> Backend:
        return select_backend(self.device)

    def create_scratch_directory(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="scratch-", dir=self.directory))

    def remove_scratch_directories(self) -> None:
        """Remove the scratch directories, and keep the cohorts and stores for other stages."""
        for directory in self.directory.glob("scratch-*"):
            shutil.rmtree(directory)

    def get_cohort_directory(
        self, participant_count: int = 2, frames: int = 0, shape: tuple[int, ...] = ()
    ) -> Path:
        """Return the directory of a simulated cohort, writing it on first use.

        It has `participant_count * scale` scans. `frames` and `shape` default to the context's.
        """
        size = participant_count * self.scale, frames or self.frames, shape or self.shape
        directory = self.directory / "-".join(map(str, (*size[:2], *size[2])))
        if not directory.exists():
            write_cohort(directory, *size)
        return directory

    def prepare_store(self, *size: Any) -> gv.Store:
        """Return the store of the cohort that `get_cohort_directory(*size)` gives."""
        cohort_directory = self.get_cohort_directory(*size)
        return gv.prepare(gv.read_cohort(cohort_directory), f"{cohort_directory}-store")

    def measure_command(
        self, subcommand: str, *arguments: object, settings: dict | None = None
    ) -> Measurement:
        """Measure a `gpuvae` command, including start-up. Returns zeros unless `time_commands`."""
        if not self.time_commands:
            return Measurement()
        argv = [sys.executable, "-m", "gpuvae", subcommand, *map(str, arguments)]
        argv += [] if subcommand in ("check", "prepare") else ["--device", self.device]
        for key, value in (settings or {}).items():
            argv += ["--set", f"{key}={str(value).lower() if isinstance(value, bool) else value}"]
        start_time = time.perf_counter()
        process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        with PeakMemory(process.pid) as memory:
            stderr = process.communicate()[1]
        if process.returncode:
            raise RuntimeError(f"gpuvae {subcommand} failed: {stderr.decode()}")
        return Measurement(time.perf_counter() - start_time, memory.gigabytes)
