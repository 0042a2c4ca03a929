"""Typed manifests, and the source hashes that mark a saved stage as stale."""

import json
import shutil

import pytest

from gpuvae import io
from gpuvae.errors import OutputError
from gpuvae.io import hashing
from gpuvae.results import ContrastManifest


def test_manifest_round_trips_under_its_saved_keys(tmp_path):
    expected = ContrastManifest(maps=[], files=["peaks.tsv"], results_fingerprint="abc")
    with io.lock_directory(tmp_path, "contrast") as directory:
        directory.mark_finished(expected)
    saved = json.loads((tmp_path / io.MANIFEST_FILE).read_text())["facts"]
    assert saved == {"maps": [], "files": ["peaks.tsv"], "results": "abc"}
    assert io.read_manifest(tmp_path, ContrastManifest) == expected


def test_manifest_without_a_required_key_is_reported_as_damaged(tmp_path):
    with io.lock_directory(tmp_path, "contrast") as directory:
        directory.mark_finished(io.Manifest())
    with pytest.raises(OutputError, match="damaged"):
        io.read_manifest(tmp_path, ContrastManifest)


def test_store_hash_follows_cohort_code_but_not_docstrings(tmp_path, monkeypatch):
    shutil.copytree(hashing._PACKAGE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(hashing, "_PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(hashing, "_hash_source", hashing._hash_source.__wrapped__)  # uncached

    def hash_with_module(docstring, value):
        source = f'"""{docstring}"""\ndef f():\n    """{docstring}"""\n    return {value}\n'
        (tmp_path / "cohort/added.py").write_text(source)
        return io.compute_code_version("store")

    original = hash_with_module("First.", 1)
    assert hash_with_module("Second.", 1) == original
    assert hash_with_module("First.", 2) != original
