"""Runs that stop at the scores, and folds that run side by side."""

import threading
import time
from concurrent.futures import CancelledError

import pandas as pd
import pytest
import torch

import gpuvae as gv
from gpuvae.errors import OutputError
from gpuvae.runtime.threads import raise_if_cancelled, run_tasks
from gpuvae.workflow import fold_runner
from gpuvae.workflow.stage_timer import StageTimer
from tests.support import MINIMAL_SETTINGS


@pytest.fixture
def two_cores():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def test_full_run_adds_to_scores_only_run_without_training(cohort, tmp_path, caplog):
    def run(**options):
        return gv.run(cohort, tmp_path, "age", settings=MINIMAL_SETTINGS, device="cpu", **options)

    caplog.set_level("INFO", "gpuvae")
    scores = run(scores_only=True).scores
    assert set(scores["model"]) == {"vae"}
    assert gv.Run(tmp_path).table("verdicts")["verdict"].tolist() == ["untested"]
    assert not {"maps", "report.html", "permutations.tsv"} & {p.name for p in tmp_path.iterdir()}
    with pytest.raises(OutputError, match="without --scores-only"):
        gv.report(tmp_path)
    caplog.clear()
    full_scores = run().scores
    assert "Trained" not in caplog.text
    assert f"{scores['value'].iloc[0]:.3f}" in caplog.text
    vae_scores = full_scores.query("model == 'vae' and probe != 'ridge_with_confounds'")
    pd.testing.assert_frame_equal(vae_scores, scores)
    assert "pca" in set(full_scores["model"])
    assert not list(tmp_path.rglob("latents.safetensors"))
    with pytest.raises(OutputError, match="baselines, tests, maps and report"):
        run(scores_only=True)


def test_concurrent_folds_give_the_scores_of_sequential_folds(
    cohort, tmp_path, monkeypatch, two_cores
):
    thread_ids = set()
    evaluate_vae = fold_runner.evaluate_vae
    monkeypatch.setattr(
        fold_runner,
        "evaluate_vae",
        lambda *arguments: thread_ids.add(threading.get_ident()) or evaluate_vae(*arguments),
    )

    def run(available_bytes):
        monkeypatch.setattr(fold_runner, "get_available_memory_bytes", lambda: available_bytes)
        thread_ids.clear()
        settings = MINIMAL_SETTINGS | {"train.precision": "float32"}
        directory = tmp_path / str(available_bytes)
        return gv.run(cohort, directory, "age", settings=settings, device="cpu").scores

    expected = run(1)
    assert thread_ids == {threading.get_ident()}
    pd.testing.assert_frame_equal(run(2**40), expected, atol=1e-3)
    assert len(thread_ids) == 2


def test_failing_task_cancels_the_others(two_cores):
    started, outcomes = threading.Event(), []

    def loop_until_cancelled():
        started.set()
        with pytest.raises(CancelledError):  # noqa: PT012
            for _ in range(1000):
                time.sleep(0.01)
                raise_if_cancelled()
        outcomes.append("cancelled")

    with pytest.raises(ZeroDivisionError):
        run_tasks([loop_until_cancelled, lambda: started.wait() / 0], 2)
    assert outcomes == ["cancelled"]


def test_concurrent_stages_divide_the_wall_time(monkeypatch):
    clock = iter([0, 0, 2, 6, 7])
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    timer = StageTimer()

    def encode():
        with timer.time_stage("encode"):
            pass

    with timer.time_stage("train"):
        thread = threading.Thread(target=encode)
        thread.start()
        thread.join()
    monkeypatch.undo()
    assert timer.seconds == {"train": 5, "encode": 2}
