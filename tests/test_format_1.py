"""Directories written by the first release (format 1) load and work with every command."""

import shutil

import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from tests.releases import run_release
from tests.support import read_directory_contents

RELEASE_COMMIT = "5b9a63d"
WRITE_OUTPUTS_SCRIPT = """
import gpuvae as gv
assert gv.__version__ == "0.1.0"
scans = gv.simulate("scans", people=16, frames=12, voxel_mm=14)
table = gv.read_cohort(scans).participants.replace({"patient": "autism"})
settings = {"train.max_steps": 5, "train.precision": "float32", "model.latent_dim": 6}
settings |= {"split.folds": 2, "probe.permutations": 19, "maps.permutations": 19}
cohort = gv.read_cohort(scans, table)
run = gv.run(cohort, "run", ["age", "diagnosis"], settings=settings, device="cpu")
gv.contrast(run, "sex", device="cpu")
new = gv.simulate("new", people=4, frames=12, voxel_mm=14, seed=1)
gv.predict(run, gv.read_cohort(new), "predicted", device="cpu")
"""


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return run_release(RELEASE_COMMIT, WRITE_OUTPUTS_SCRIPT, tmp_path_factory.mktemp("format1"))


def test_format_1_store_model_and_latents_reproduce_saved_results(release_directory):
    before = read_directory_contents(release_directory / "run")
    store, saved = (
        gv.Store(release_directory / "run/store"),
        gv.load_latents(release_directory / "run/latents/fold-0", "cpu"),
    )
    encoded = gv.encode(store, release_directory / "run/models/fold-0", device="cpu")
    assert encoded.seen == saved.seen
    for view in ("mean", "fluctuation"):
        np.testing.assert_allclose(encoded[view], saved[view], atol=1e-5)
    np.testing.assert_allclose(encoded.mirrored["mean"], saved.mirrored["mean"], atol=1e-5)
    saved_predictions = (
        gv.Run(release_directory / "run")
        .table("predictions")
        .query("target == 'age' and fold == 0")
    )
    saved_predictions = saved_predictions.query("model == 'vae' and probe == 'ridge'").astype(
        {"observed": float, "predicted": float}
    )
    error = (saved_predictions["predicted"] - saved_predictions["observed"]).abs().mean()
    scores = gv.probe(saved, "age", settings={"probe.segment_frames": 0})
    assert scores["value"][0] == pytest.approx(error, rel=1e-4)
    assert read_directory_contents(release_directory / "run") == before


def test_format_1_run_reproduces_saved_predictions(release_directory):
    expected = pd.read_csv(release_directory / "predicted/predictions.tsv", sep="\t")
    actual = gv.predict(
        release_directory / "run", gv.read_cohort(release_directory / "new"), device="cpu"
    )
    np.testing.assert_allclose(actual["predicted"], expected["predicted"], rtol=1e-3, atol=1e-4)
    assert (
        actual["predicted_class"].dropna().tolist() == expected["predicted_class"].dropna().tolist()
    )


@pytest.mark.draws
def test_format_1_run_can_be_reported_and_rerun(release_directory, tmp_path):
    run = gv.Run(shutil.copytree(release_directory / "run", tmp_path / "run"), "cpu")
    page = gv.report(run).read_text()
    assert "test was not adjusted for confounds" in page
    assert "positive: control" in page
    assert gv.contrast(run, "site")[0].exists()
    cohort = gv.read_cohort(release_directory / "scans")
    gv.run(cohort, run.path, "age", settings={"train.max_steps": 5, "split.folds": 2})
    assert not [*run.path.rglob("diagnosis*"), *run.path.rglob("sex*")]
