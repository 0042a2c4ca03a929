"""Run a script with an earlier release's source, taken from git's history."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support import ROOT, run_python


def run_release(commit, script, directory):
    """Run `script` in `directory` with the package at `commit`, and return `directory`."""
    archive = subprocess.run(["git", "archive", commit, "gpuvae"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history for release {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    environment = os.environ | {"PYTHONPATH": str(directory)}
    result = run_python("-c", script, cwd=directory, env=environment)
    assert result.returncode == 0, result.stderr
    return directory
