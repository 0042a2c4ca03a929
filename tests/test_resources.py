"""The available cores and memory follow the affinity, cgroup, Slurm and torchrun limits."""

import os

import pytest

from gpuvae.runtime import resources

GIB = 2**30


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Simulate a machine with 128 cores and 1000 GiB, where this process uses 1 GiB."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "LOCAL_WORLD"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)), raising=False)
    monkeypatch.setattr(resources, "_PROC_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)

    def write_files(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    write_files({"meminfo": f"MemFree: 1 kB\nMemAvailable: {1000 * 2**20} kB"})
    write_files({"self/status": f"VmRSS: {5 * 2**20} kB\nRssAnon: {2**20} kB"})
    return write_files


def get_resources():
    return resources.get_core_count(), resources.get_available_memory_bytes() / GIB


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, (128, 1000), id="no cgroups"),
        pytest.param(
            {
                "self/cgroup": "0::/job/step",
                "job/cpu.max": "1550000 100000",
                "job/memory.max": 64 * GIB,
                "job/memory.high": "max",
                "job/memory.current": 60 * GIB,
                "job/memory.stat": f"anon 1\nactive_file {20 * GIB}\ninactive_file {30 * GIB}",
                "job/step/cpu.max": "max 100000",
                "job/step/memory.max": "max",
                "other_job/memory.max": GIB,
            },
            (16, 54),
            id="v2 limit on an ancestor, mostly page cache",
        ),
        pytest.param(
            {"self/cgroup": "0::/", "memory.max": 8 * GIB, "memory.high": 6 * GIB},
            (128, 6),
            id="v2 throttling limit",
        ),
        pytest.param(
            {
                "self/cgroup": "5:pids:/other\n4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
                "cpu/cpu.cfs_quota_us": 400000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 5 * GIB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {2 * GIB}",
            },
            (4, 5),
            id="v1 container",
        ),
        pytest.param(
            {
                "self/cgroup": "4:memory:/\n2:cpu:/",
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
            (128, 1000),
            id="v1 unlimited",
        ),
    ],
)
def test_resources_follow_cgroup_limits(write_cgroups, files, expected):
    write_cgroups(files)
    assert get_resources() == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": 8}, (16, 125)),
        ({"SLURM_CPUS_PER_TASK": 32, "SLURM_MEM_PER_NODE": 0}, (32, 1000)),
        ({"SLURM_CPUS_PER_TASK": 32, "SLURM_MEM_PER_NODE": 51200, "LOCAL_WORLD_SIZE": 5}, (7, 9)),
        ({"SLURM_CPUS_ON_NODE": 6, "SLURM_MEM_PER_CPU": 2048}, (6, 11)),
        ({"SLURM_GPUS_ON_NODE": 2, "SLURM_MEM_PER_GPU": 8192}, (128, 15)),
        ({"SLURM_CPUS_ON_NODE": 1, "SLURM_MEM_PER_NODE": 100, "LOCAL_WORLD_SIZE": 2}, (1, 0)),
    ],
)
def test_ranks_share_the_slurm_allocation(write_cgroups, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert get_resources() == expected
