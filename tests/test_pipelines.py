"""Each script in pipelines/, and the notebook, at a small size."""

import runpy
import sys
from functools import partial

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA

import gpuvae as gv
from gpuvae.workflow import demo
from tests.support import ROOT, build_set_options, needs_dali

TINY_SETTINGS = {
    "train.max_steps": 2,
    "train.batch_size": 4,
    "train.compile": False,
    "model.latent_dim": 4,
    "maps.permutations": 0,
    "prepare.voxel_mm": 20,
}
ONE_EPOCH = {"probe.lstm_epochs": 1}


@pytest.fixture
def run_script(monkeypatch):
    def run_pipeline(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "pipelines" / name), run_name="__main__")

    return run_pipeline


def read_tsv(path):
    return pd.read_csv(path, sep="\t")


@needs_dali
def test_end_to_end_script_beats_chance_with_the_dali_loader(run_script, scans, tmp_path):
    settings = {"train.max_steps": 100, "train.compile": False}
    script_globals = run_script(
        "end_to_end.py", scans, tmp_path, "age", "--components", 3, *build_set_options(settings)
    )
    scores = (
        read_tsv(tmp_path / "scores/scores.tsv")
        .query("metric == 'mae'")
        .set_index("probe")["value"]
    )
    assert max(scores["svm"], scores["knn"]) < scores["mean"]
    assert script_globals["model"].recipe.train.feed == "dali"


def test_reduce_matches_pca_fitted_on_training_participants(latents):
    expected = (
        PCA(3, svd_solver="full").fit(latents["mean"][:28].astype(float)).transform(latents["mean"])
    )
    np.testing.assert_allclose(np.abs(gv.reduce(latents, 3)["mean"]), np.abs(expected), atol=0.01)


def test_age_sex_sweep_scores_every_model_from_one_store(run_script, scans, tmp_path):
    run_script(
        "thesis_age_sex.py",
        scans,
        tmp_path,
        "--latent-dims",
        2,
        4,
        *build_set_options(TINY_SETTINGS | ONE_EPOCH),
    )
    rows = read_tsv(tmp_path / "sweep.tsv").query("metric == 'auc'")
    rows = rows[~rows["probe"].str.endswith("_with_confounds")]
    assert (
        rows.groupby(["latent_dim", "model"])
        .size()
        .unstack()[["vae", "ivae", "pca", "chance"]]
        .to_numpy()
        .tolist()
        == [[5, 5, 1, 1]] * 2
    )
    (store_directory,) = tmp_path.glob("store-*")
    assert [path.parent for path in tmp_path.rglob("frames.npy")] == [store_directory]
    assert (tmp_path / "age_sweep.pdf").exists()


def test_diagnosis_script_scores_models_with_and_without_pretraining(run_script, scans, tmp_path):
    pretraining_scans = gv.simulate(tmp_path / "large", people=6, frames=20, voxel_mm=24, seed=3)
    run_script(
        "thesis_diagnosis.py",
        pretraining_scans,
        scans,
        tmp_path,
        *build_set_options(TINY_SETTINGS | ONE_EPOCH | {"split.folds": 2}),
    )
    rows = read_tsv(tmp_path / "diagnosis.tsv").query("metric == 'auc' and probe == 'lstm'")
    assert rows[["model", "n"]].to_numpy().tolist() == [
        ["vae", 40],
        ["ivae", 40],
        ["pretrained", 40],
    ]


def test_group_differences_script_writes_maps_and_figures(run_script, scans, tmp_path, capsys):
    run_script("thesis_group_differences.py", scans, tmp_path, *build_set_options(TINY_SETTINGS))
    assert capsys.readouterr().out.strip() == str(tmp_path / "contrasts/sex/sex_raw.nii.gz")
    assert (tmp_path / "contrasts/sex/sex_raw.pdf").exists()
    assert (tmp_path / "figure_12.pdf").exists()


def test_notebook_runs_and_ends_with_a_brain_map(tmp_path):
    notebook = nbformat.read(ROOT / "pipelines/dgx.ipynb", as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert "image/png" in notebook.cells[-1].outputs[-1].data
    assert "<caption>Run</caption>" in notebook.cells[-2].outputs[-1].data["text/html"]


def test_demo_scores_its_simulated_cohort_with_the_default_recipe(tmp_path, monkeypatch):
    """Use a small, coarse cohort. The tutorial's test checks the verdicts at full size."""
    monkeypatch.setattr(demo, "simulate_brains", partial(demo.simulate_brains, people=24))
    monkeypatch.setattr(demo, "_VOXEL_MM", 12)
    run = gv.demo(tmp_path, device="cpu")
    scores = read_tsv(tmp_path / "scores.tsv").query("primary")
    assert set(scores["target"]) == {"age", "diagnosis", "handedness"}
    assert scores["value"].notna().all()
    predictions = read_tsv(tmp_path / "predictions.tsv").query("target == 'age'")
    observed = predictions.groupby("participant_id")["observed"].first().astype(float)
    expected = read_tsv(tmp_path / "simulated/participants.tsv").set_index("participant_id")["age"]
    pd.testing.assert_series_equal(observed, expected, check_names=False)
    default_recipe = gv.load_recipe(settings={"train.compile": False})
    assert (run.recipe.train, run.recipe.split) == (default_recipe.train, default_recipe.split)
