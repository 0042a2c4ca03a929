"""No data loss on killed processes, full disks, unrelated directories or corrupt files."""

import errno
import json
import os
import shutil
import signal
from collections import namedtuple

import pytest

import gpuvae as gv
from gpuvae import io
from gpuvae.errors import OutputError
from gpuvae.store import writer
from tests.support import MINIMAL_SETTINGS, build_set_options, read_directory_contents, run_python

# argv: OBJECT ATTRIBUTE COUNT CLI_ARGUMENTS... Sends SIGKILL after COUNT calls of the attribute.
KILL_SCRIPT = """
import os, pkgutil, signal, sys
from gpuvae import cli
from gpuvae.training import trainer
trainer.CHECKPOINT_SECONDS = 0
target, name, count = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], int(sys.argv[3])
original, calls = getattr(target, name), []
def call_then_kill(*arguments, **options):
    result = original(*arguments, **options)
    calls.append(name)
    if len(calls) >= count:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
setattr(target, name, call_then_kill)
del sys.argv[1:4]
cli.main()
"""


def test_run_killed_in_every_stage_resumes_to_the_uninterrupted_scores(scans, cohort, tmp_path):
    settings = MINIMAL_SETTINGS | {"train.max_steps": 20, "train.patience": 50}
    command = [
        "run",
        scans,
        "--out",
        tmp_path / "killed",
        "--target",
        "age",
        "--device",
        "cpu",
        *build_set_options(settings),
    ]
    logs = ""
    for kill_point in [
        ("gpuvae.store.writer:StoreWriter", "write_scan", 15),
        ("gpuvae.training.step:TrainingStep", "__call__", 30),
        ("gpuvae.latents.encoder", "encode_volumes", 2),
        ("gpuvae.probes.ridge", "fit_ridge", 7),
        ("matplotlib.figure:Figure", "savefig", 1),
    ]:
        killed = run_python("-c", KILL_SCRIPT, *kill_point, *command)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        logs += killed.stderr
        with pytest.raises(OutputError, match="unfinished"):
            gv.Run(tmp_path / "killed")
    assert "The fluctuation VAE resumes from step 5" in logs
    assert (
        len((tmp_path / "killed/.unfinished/store/journal-0.jsonl").read_text().split("\n"))
        < 1 + 40 + 3
    )
    assert run_python("-m", "gpuvae", *command).returncode == 0
    uninterrupted = gv.run(cohort, tmp_path / "whole", "age", settings=settings, device="cpu")
    for name in ("scores.tsv", "predictions.tsv"):
        assert (tmp_path / "killed" / name).read_text() == (uninterrupted.path / name).read_text()


def test_full_disk_raises_and_lost_writes_are_repeated_on_resume(
    cohort, store, tmp_path, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer.StoreWriter, "flush", lambda self: io.write_text(tmp_path / "x", ""))
        patch.setattr(
            os,
            "fsync",
            lambda fd: raise_disk_full(fd) if (tmp_path / ".partial-x").exists() else None,
        )
        with pytest.raises(OutputError, match="disk is full"):
            gv.prepare(cohort, tmp_path)
    with (tmp_path / "frames.npy").open("rb+") as file:
        file.seek(5000)
        file.write(bytes(1000))
    assert (gv.prepare(cohort, tmp_path).frames == store.frames).all()


def test_insufficient_disk_space_is_detected_before_writing(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(OutputError, match="the store needs"):
        gv.prepare(cohort, tmp_path)


def test_locked_directory_rejects_a_second_command(cohort, tmp_path):
    with (
        io.lock_directory(tmp_path, "store"),
        pytest.raises(OutputError, match="in use by another"),
    ):
        gv.prepare(cohort, tmp_path)
    assert len(gv.prepare(cohort, tmp_path).scans) == 40


def test_unrelated_directories_are_never_overwritten(cohort, store, scans, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for directory in (tmp_path, scans, store.path):
        before = read_directory_contents(directory)
        with pytest.raises(OutputError, match=r"did not make|expected a run directory"):
            gv.run(cohort, directory, "age", settings=MINIMAL_SETTINGS)
        assert read_directory_contents(directory) == before
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_invalid_input_leaves_a_finished_run_unchanged(finished_run, cohort):
    before = read_directory_contents(finished_run.path)
    with pytest.raises(gv.GpuvaeError, match="Did you mean 'age'"):
        gv.run(cohort, finished_run.path, "aeg")
    assert read_directory_contents(finished_run.path) == before


@pytest.mark.parametrize(
    ("directory", "open_directory", "name"),
    [
        ("store", gv.Store, "frames.npy"),
        ("models/fold-0", gv.load_model, "mean.safetensors"),
        ("latents", gv.load_latents, "latents.safetensors"),
        (".", gv.Run, "gpuvae.json"),
    ],
)
def test_corrupt_file_or_newer_format_raises_output_error(
    finished_run, tmp_path, directory, open_directory, name
):
    copy = tmp_path / "copy"
    if directory == "latents":
        gv.encode(finished_run.store, finished_run.model(), copy, device="cpu")
    else:
        shutil.copytree(finished_run.path / directory, copy)
    manifest, original_bytes = (
        json.loads((copy / "gpuvae.json").read_text()),
        (copy / name).read_bytes(),
    )
    flipped = original_bytes[:-3] + bytes([original_bytes[-3] ^ 1]) + original_bytes[-2:]
    for corrupted_bytes in [original_bytes[: len(original_bytes) // 2]] + [flipped] * name.endswith(
        "safetensors"
    ):
        (copy / name).write_bytes(corrupted_bytes)
        with pytest.raises(OutputError, match=f"{name} is damaged"):
            open_directory(copy)
    (copy / "gpuvae.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(OutputError, match=r"version 99.*Upgrade"):
        open_directory(copy)
