"""A complete run: its outputs, the effects that it recovers, and incremental recomputation."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

import gpuvae as gv
from gpuvae.simulation import SEX_EFFECT_AT_MM
from tests.support import FAST_SETTINGS, MINIMAL_SETTINGS, find_peak, get_primary_row

TARGETS = ["age", "sex", "diagnosis"]


def read_run_table(run, name):
    return pd.read_csv(run.path / f"{name}.tsv", sep="\t", dtype={"primary": str})


def test_output_tables_have_the_expected_columns(finished_run):
    scores, predictions = (
        read_run_table(finished_run, "scores"),
        read_run_table(finished_run, "predictions"),
    )
    assert " ".join(scores) == "target model features probe metric value ci_low ci_high n primary"
    assert (
        " ".join(predictions)
        == "participant_id target model features probe fold observed predicted"
    )
    assert set(scores.query("primary == 'true'")[["model", "probe"]].itertuples(index=False)) == {
        ("vae", "ridge")
    }
    assert (scores["ci_low"] <= scores["value"]).all()
    assert (scores["value"] <= scores["ci_high"]).all()
    assert (predictions.groupby("participant_id")["fold"].nunique() == 1).all()
    assert gv.load_recipe(finished_run.path / "recipe.toml") == finished_run.recipe
    assert finished_run.recipe.model.views == ("mean", "fluctuation")


def test_scores_match_metrics_recomputed_from_predictions(finished_run):
    scores = read_run_table(finished_run, "scores").set_index(
        ["target", "model", "probe", "metric"]
    )["value"]
    for (target, model, probe), rows in read_run_table(finished_run, "predictions").groupby(
        ["target", "model", "probe"]
    ):
        if target == "age":
            expected = mean_absolute_error(rows["observed"].astype(float), rows["predicted"])
        else:
            expected = np.mean(
                [
                    roc_auc_score(fold_rows["observed"], fold_rows["predicted"])
                    for _, fold_rows in rows.groupby("fold")
                ]
            )
        assert scores[target, model, probe, "mae" if target == "age" else "auc"] == pytest.approx(
            expected
        )


def test_simulated_effects_are_recovered(finished_run):
    assert get_primary_row(finished_run.scores, "age", "r")["value"] > 0.7
    assert get_primary_row(finished_run.scores, "diagnosis", "auc")["value"] > 0.8
    assert (
        read_run_table(finished_run, "permutations").query("target == 'age'")["p_value"].max()
        == 0.01
    )
    verdicts = (
        read_run_table(finished_run, "comparisons")
        .query("target == 'age' and metric == 'mae'")
        .set_index("baseline")
    )
    assert verdicts.loc[["chance", "confounds"], "verdict"].tolist() == ["better", "better"]
    assert set(read_run_table(finished_run, "sites")["site"]) == {"A", "B"}


def test_age_gap_correction_reduces_the_slope_on_age(finished_run):
    gaps = read_run_table(finished_run, "age_gap")
    np.testing.assert_allclose(gaps["gap"], gaps["predicted"] - gaps["observed"])
    raw_slope, corrected_slope = (
        np.polyfit(gaps["observed"], gaps[name], 1)[0] for name in ("gap", "corrected_gap")
    )
    assert abs(corrected_slope) < -raw_slope / 2


def test_maps_peak_at_the_simulated_effect_locations(finished_run, tmp_path):
    # Widening the phantom's dark centre also makes it smoother, so smoothness mediates age.
    gv.contrast(finished_run, "age", tmp_path, {"probe.not_confounds": "smoothness"}, device="cpu")
    maps_directory = finished_run.path / "maps"
    for directory, name, expected_mm, sign in [
        (tmp_path, "age_mean_significant", [(0, 0, 0)], -1),
        (maps_directory, "sex_mean", [SEX_EFFECT_AT_MM], 1),
        (maps_directory, "diagnosis_connectivity_significant", [(-28, -34, -18), (28, 30, 22)], 1),
    ]:
        peak_mm, value = find_peak(directory / f"{name}.nii.gz")
        assert np.linalg.norm(peak_mm - expected_mm, axis=1).min() < 26, name
        assert np.sign(value) == sign


def test_contrast_accepts_any_column_and_thresholds_at_the_percentile(finished_run, tmp_path):
    paths = gv.contrast(finished_run, "site", tmp_path, device="cpu")
    mask = finished_run.store.space.mask
    assert [path.name for path in paths] == [
        f"site_{measure}.nii.gz" for measure in ("mean", "variance", "connectivity")
    ]
    assert (nib.load(paths[0]).get_fdata()[mask] != 0).mean() == pytest.approx(0.2, abs=0.01)
    assert (
        nib.load(tmp_path / "site_mean_significant.nii.gz").get_fdata()[mask] != 0
    ).mean() < 0.02
    assert (tmp_path / "site_mean.png").stat().st_size > 5000


def test_predict_generalises_to_new_scans_on_a_different_grid(finished_run, tmp_path):
    scans = gv.simulate(tmp_path / "scans", people=16, frames=50, voxel_mm=6, seed=9)
    participants = gv.read_cohort(scans).participants
    (scans / "participants.tsv").unlink()
    table = gv.predict(finished_run, gv.read_cohort(scans), tmp_path / "out", device="cpu")
    assert np.corrcoef(table.query("target == 'age'")["predicted"], participants["age"])[0, 1] > 0.6
    assert (
        roc_auc_score(participants["diagnosis"], table.query("target == 'diagnosis'")["predicted"])
        > 0.75
    )
    assert not table["seen_in_training"].any()
    assert len(pd.read_csv(tmp_path / "out/predictions.tsv", sep="\t")) == 48


def test_predict_with_one_split_reproduces_the_run_predictions(cohort, store, tmp_path):
    labels = (np.indices(store.space.mask.shape) // 5 * [[[[9]]], [[[3]]], [[[1]]]]).sum(axis=0)
    nib.save(
        nib.Nifti1Image(labels.astype(np.int16), store.space.grid.affine), tmp_path / "atlas.nii"
    )
    settings = MINIMAL_SETTINGS | {
        "split.folds": 1,
        "baselines.atlas": tmp_path / "atlas.nii",
        "probe.confounds": "sex",
    }
    run = gv.run(cohort, tmp_path / "run", "age", settings=settings)
    expected = run.table("predictions").query("model == 'vae' and probe == 'ridge'")
    actual = gv.predict(run, cohort).query("not seen_in_training")
    assert actual["participant_id"].tolist() == expected["participant_id"].tolist()
    np.testing.assert_allclose(actual["predicted"], expected["predicted"], rtol=1e-3)
    features = run.table("scores").groupby("model")["features"].first()
    assert features["atlas"] == "fluctuation_tangent"
    assert features["confounds"] == "site+sex+smoothness+frame smoothness"


def test_change_recomputes_only_dependent_stages(scans, tmp_path, monkeypatch):
    scan_directory, output_directory = shutil.copytree(scans, tmp_path / "scans"), tmp_path / "run"
    stage_outputs = {
        "prepare": "store/frames.npy",
        "train": "models/fold-0/mean.safetensors",
        "probe": "outcomes/fold-0/vae.safetensors",
        "baselines": "outcomes/fold-0/baselines.safetensors",
    }
    mtimes, settings = {}, dict(MINIMAL_SETTINGS)

    def get_recomputed_stages(targets, **changes):
        settings.update(changes)
        gv.run(
            gv.read_cohort(scan_directory),
            output_directory,
            targets,
            settings=settings,
            device="cpu",
        )
        before = dict(mtimes)
        mtimes.update(
            {
                stage: (output_directory / path).stat().st_mtime_ns
                for stage, path in stage_outputs.items()
            }
        )
        return {stage for stage in mtimes if mtimes[stage] != before.get(stage)}

    assert get_recomputed_stages(["age"]) == set(stage_outputs)
    single_target_scores = gv.Run(output_directory).table("scores")
    assert get_recomputed_stages(["age"]) == set()
    assert get_recomputed_stages(["sex", "age"]) == {"probe", "baselines"}
    pd.testing.assert_frame_equal(
        gv.Run(output_directory).table("scores").query("target == 'age'").reset_index(drop=True),
        single_target_scores,
    )
    table = (scan_directory / "participants.tsv").read_text()
    (scan_directory / "participants.tsv").write_text(table.replace("\tF\t", "\tM\t", 1))
    assert get_recomputed_stages(["sex", "age"]) == {"probe", "baselines"}
    assert get_recomputed_stages(["sex", "age"], **{"train.max_steps": 5}) == {"train", "probe"}
    assert get_recomputed_stages(["sex", "age"], **{"baselines.models": "pca"}) == {"baselines"}
    get_recomputed_stages(["age"])
    first_path, second_path = sorted(scan_directory.rglob("*.nii.gz"))[:2]
    first_path.touch()
    assert get_recomputed_stages(["age"]) == {"prepare"}
    image = nib.load(first_path)
    nib.save(
        nib.Nifti1Image(image.get_fdata() + nib.load(second_path).get_fdata(), image.affine),
        first_path,
    )
    assert get_recomputed_stages(["age"]) == set(stage_outputs)
    get_recomputed_stages(["age"], **{"split.folds": 1})
    assert [path.name for path in (output_directory / "models").iterdir()] == ["fold-0"]


def test_moved_run_loads_and_contains_no_pickle(finished_run, cohort, tmp_path):
    moved_run = gv.Run(shutil.copytree(finished_run.path, tmp_path / "moved"), "cpu")
    assert moved_run.latents().store[0] == str(tmp_path / "moved/store")
    np.testing.assert_array_equal(
        gv.encode(moved_run.store, moved_run.model(1), device="cpu")["mean"],
        finished_run.latents(1)["mean"],
    )
    suffixes = {path.suffix for path in moved_run.path.rglob("*") if path.is_file()}
    assert suffixes <= {
        ".json",
        ".jsonl",
        ".npy",
        ".safetensors",
        ".tsv",
        ".toml",
        ".html",
        ".png",
        ".pdf",
        ".gz",
        ".lock",
    }
    repeated_run = gv.run(cohort, moved_run.path, TARGETS, settings=FAST_SETTINGS, device="cpu")
    assert (repeated_run.path / "scores.tsv").read_text() == (
        finished_run.path / "scores.tsv"
    ).read_text()


def test_results_display_as_short_summaries(cohort, store, model, latents, finished_run):
    for result in (cohort, store, model, latents, finished_run, gv.check(cohort, "age")):
        assert 3 < len(repr(result).splitlines()) < 16
        assert result._repr_html_().startswith("<table>")
