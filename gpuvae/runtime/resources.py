"""Report the cores and memory that this process may use, under cgroup, Slurm and torchrun."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROC_ROOT = Path("/proc")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _MemoryInterface(NamedTuple):
    """The file names of a cgroup version's memory controller."""

    limit_files: tuple[str, ...]
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat; this usage is reclaimable


_MEMORY_INTERFACES = (
    _MemoryInterface(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    _MemoryInterface(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
)


def _read_words(path: Path) -> list[str]:
    """Return the whitespace-separated words in `path`, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the non-negative integers in the files. "max" and -1, for no limit, are omitted."""
    words = [word for name in file_names for word in _read_words(directory / name)]
    return [int(word) for word in words if word.isdigit()]


def _read_proc_bytes(file_name: str, key: str) -> int:
    """Return the size that follows `key` in a file of /proc, or 0 if there is none."""
    words = _read_words(_PROC_ROOT / file_name)
    return 1024 * int(words[words.index(key) + 1]) if key in words else 0


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups for `controller`, in v1 and v2, and all their ancestors.

    An ancestor's limit applies too. A container mounts its own cgroup at the root.
    """
    for line in _read_words(_PROC_ROOT / "self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            cgroup = Path(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_integer_variable(name: str) -> int:
    """Return the environment variable `name`, or 0 unless it is a non-negative integer."""
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0


def _get_local_rank_count() -> int:
    return _read_integer_variable("LOCAL_WORLD_SIZE") or 1


def get_core_count() -> int:
    """Return this rank's share of the cores that affinity, cgroup quotas and Slurm allow."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none
    limits: list[float] = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    limits.append(_read_integer_variable("SLURM_CPUS_PER_TASK") or math.inf)
    limits.append(_read_integer_variable("SLURM_CPUS_ON_NODE") or math.inf)
    for directory in _iter_cgroup_directories("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(quota / period)
    return math.ceil(min(limits) / _get_local_rank_count())


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the memory that remains under each cgroup limit, counting page cache as free."""
    for directory in _iter_cgroup_directories("memory"):
        for interface in _MEMORY_INTERFACES:
            if limits := _read_integers(directory, *interface.limit_files):
                words = _read_words(directory / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=True))
                page_cache = sum(int(statistics.get(key, 0)) for key in interface.page_cache_keys)
                usage = sum(_read_integers(directory, interface.usage_file))
                yield min(limits) - usage + page_cache


def _get_slurm_memory_bytes() -> int:
    """Return the job's memory on this node, or 0 if Slurm sets no limit."""
    read = _read_integer_variable
    return 2**20 * (
        read("SLURM_MEM_PER_NODE")
        or read("SLURM_MEM_PER_CPU") * read("SLURM_CPUS_ON_NODE")
        or read("SLURM_MEM_PER_GPU") * read("SLURM_GPUS_ON_NODE")
    )


def get_available_memory_bytes() -> int:
    """Return this rank's share of the host memory that can still be allocated without swapping.

    It is the minimum over the machine, every enclosing cgroup and the Slurm job's request.
    """
    rank_count = _get_local_rank_count()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    unused = _read_proc_bytes("meminfo", "MemAvailable:") or total // 2  # macOS has no /proc
    available = min([unused, *_iter_cgroup_available_bytes()]) // rank_count
    if job_bytes := _get_slurm_memory_bytes():  # which a cluster may enforce without cgroups
        used = _read_proc_bytes("self/status", "RssAnon:")
        available = min(available, job_bytes // rank_count - used)
    return max(0, available)
