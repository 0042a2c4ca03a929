"""Distributed runs with two processes under torchrun, compared with a single process."""

import os

import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from tests.support import MINIMAL_SETTINGS, build_set_options, run_python
from tests.test_durability import KILL_SCRIPT

SETTINGS = MINIMAL_SETTINGS | {"train.precision": "float32", "train.batch_size": 15}
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
LOOPBACK_ENVIRONMENT = os.environ | {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
}

WARNING_SCRIPT = """
import logging
from gpuvae import cli
from gpuvae.runtime import distributed

log = logging.getLogger("gpuvae.test")

def log_warnings(**_):
    log.warning("about the cohort")
    rank = distributed.get_rank()
    distributed.run_on_all_ranks(lambda: log.warning("about fold %d", rank))

cli.app = log_warnings
cli.main()
"""


def test_each_warning_is_shown_once_from_any_rank(tmp_path):
    (tmp_path / "warn.py").write_text(WARNING_SCRIPT)
    process = run_python(*TORCHRUN, tmp_path / "warn.py", env=LOOPBACK_ENVIRONMENT, timeout=120)
    lines = sorted(line for line in process.stderr.splitlines() if "about" in line)
    assert lines == ["Rank 1: about fold 1", "about fold 0", "about the cohort"]


@pytest.mark.parametrize("fold_count", [1, 3], ids=["data parallel", "fold parallel"])
def test_two_processes_match_one_process_after_a_rank_is_killed(
    scans, cohort, tmp_path, fold_count
):
    settings = SETTINGS | {"split.folds": fold_count}
    command = [
        "run",
        scans,
        "--out",
        tmp_path / "two",
        "--target",
        "age",
        *build_set_options(settings),
    ]
    (tmp_path / "kill.py").write_text(
        KILL_SCRIPT.replace(
            "len(calls) >= count", "len(calls) >= count and os.environ['RANK'] == '1'"
        )
    )
    killed_process = run_python(
        *TORCHRUN,
        tmp_path / "kill.py",
        "gpuvae.training.step:TrainingStep",
        "__call__",
        9,
        *command,
        env=LOOPBACK_ENVIRONMENT,
        timeout=120,
    )
    assert "SIGKILL" in killed_process.stderr
    resumed_process = run_python(
        *TORCHRUN, "-m", "gpuvae", *command, env=LOOPBACK_ENVIRONMENT, timeout=120
    )
    assert resumed_process.returncode == 0, resumed_process.stderr
    assert resumed_process.stdout.count("Report:") == 1
    single_run, distributed_run = (
        gv.run(cohort, tmp_path / "one", "age", settings=settings, device="cpu"),
        gv.Run(tmp_path / "two", "cpu"),
    )
    assert len(list(distributed_run.store.path.glob("journal-*"))) == 2
    np.testing.assert_array_equal(distributed_run.store.frames, single_run.store.frames)
    np.testing.assert_allclose(
        distributed_run.read_history()["loss"], single_run.read_history()["loss"], rtol=1e-4
    )
    pd.testing.assert_frame_equal(distributed_run.scores, single_run.scores, atol=0.01)
