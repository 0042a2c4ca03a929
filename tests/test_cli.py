"""The command-line interface: stages, exit statuses and error messages."""

import sys

import pandas as pd
import pytest
import torch

import gpuvae as gv
from gpuvae import cli
from gpuvae.diagnostics import Checks
from tests.support import MINIMAL_SETTINGS, build_set_options, run_python, write_cohort


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the CLI in-process and returns (exit status, output)."""

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuvae", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return call_main


def test_help_does_not_import_numerical_libraries():
    code = "import sys, gpuvae.cli as c; c.app(standalone_mode=False); print(*sys.modules)"
    process = run_python("-c", code, "run", "--help")
    assert "--target" in process.stdout
    assert not {"torch", "cupy", "cuml", "cudf", "nvidia", "numpy", "pandas"} & set(
        process.stdout.split()
    )


def test_stage_commands_run_in_sequence(run_cli, scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "people.txt").write_text("\n".join(f"sub-{n:03d}" for n in range(1, 29)))
    status, output = run_cli("check", scans, "--target", "sex")
    assert status == 0
    assert "2 classes: F (20), M (20); positive: M; 0 missing" in output
    for arguments in [
        ("prepare", scans, "--out", "store"),
        (
            "train",
            "store",
            "--out",
            "model",
            "--people",
            "people.txt",
            *build_set_options(MINIMAL_SETTINGS),
        ),
        (
            "train",
            "store",
            "--out",
            "tuned",
            "--people",
            "people.txt",
            "--from",
            "model",
            *build_set_options(MINIMAL_SETTINGS),
        ),
        ("prepare", scans, "--out", "alike", "--like", "tuned"),
        ("encode", "alike", "--model", "tuned", "--out", "latents"),
        ("probe", "latents", "--out", "scores", "--target", "age", "--target", "sex"),
    ]:
        status, output = run_cli(*arguments)
        assert status == 0, output
    assert "vae (primary)" in output
    assert set(pd.read_csv("scores/scores.tsv", sep="\t")["n"]) == {12}


def test_saved_recipe_reproduces_the_scores(run_cli, finished_run, scans, tmp_path):
    status, output = run_cli(
        "run",
        scans,
        "--out",
        tmp_path,
        "--recipe",
        finished_run.path / "recipe.toml",
        "--device",
        "cpu",
    )
    assert status == 0
    assert f"Report: {tmp_path / 'report.html'}" in output
    assert (tmp_path / "scores.tsv").read_text() == (finished_run.path / "scores.tsv").read_text()
    assert run_cli("predict", tmp_path, scans)[1].count("\tdiagnosis\t") == 40
    assert "sex_mean.nii.gz" in run_cli("contrast", tmp_path, "--target", "sex")[1]


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--target", "agee"], "Did you mean 'age'"),
        ([], "--target"),
        (["--target", "age", "--set", "train.steps=1"], "train.max_steps"),
        (["--target", "age", "--recipe", "thesys"], "neither a file nor"),
        (["--target", "age", "--group", "family"], "not a column"),
        (["--target", "age", "--participants", "absent.tsv"], "absent.tsv"),
        (["--target", "age", "--atlas", "absent.nii"], "absent.nii"),
        (["--target", "age", "--from", "absent"], "does not exist"),
        (["--target", "age", "--device", "tpu"], "auto, cpu or cuda"),
        pytest.param(
            ["--target", "age", "--device", "cuda"],
            "sees no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_invalid_arguments_exit_with_status_2_before_writing_output(
    run_cli, scans, tmp_path, extra_arguments, message
):
    status, output = run_cli("run", scans, "--out", tmp_path / "run", *extra_arguments)
    assert status == 2
    assert message in output
    assert not (tmp_path / "run").exists()


def test_missing_directory_and_unreadable_scan_show_no_traceback(run_cli, tmp_path):
    process = run_python(
        "-m", "gpuvae", "run", tmp_path / "absent", "--out", tmp_path / "run", "--target", "age"
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    write_cohort(tmp_path)[1].write_text("not a scan")
    status, output = run_cli("prepare", tmp_path, "--out", tmp_path / "store")
    assert status == 2
    assert "sub-02_bold.nii.gz" in output
    assert run_cli("prepare", tmp_path, "--out", tmp_path / "store", "--skip-bad")[0] == 0
    assert len(gv.Store(tmp_path / "store").scans) == 2


def test_doctor_passes_and_suggests_a_fix_for_a_failed_check(run_cli, monkeypatch):
    status, output = run_cli("doctor")
    assert status == 0
    assert torch.__version__.split("+")[0] in output
    assert "ok: Training converges" in output
    monkeypatch.setattr(Checks, "check_training", lambda self: 1 / 0)
    status, output = run_cli("doctor")
    assert status == 2
    assert "Fix: Try --set train.precision" in output
