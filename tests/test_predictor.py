"""The saved predictor, applied to new, training and out-of-distribution scans."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from sklearn.metrics import brier_score_loss, mean_absolute_error, roc_auc_score

import gpuvae as gv
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.errors import CohortError, ScanError
from gpuvae.evaluation.age_gap import compare_age_gaps
from gpuvae.io import load_arrays
from tests.support import MINIMAL_SETTINGS, make_affine, make_brain, make_cohort, save_scan

SETTINGS = MINIMAL_SETTINGS | {
    "model.latent_dim": "auto",
    "baselines.models": "chance",
    "split.folds": 3,
}
BRAIN_MASK = make_brain() > 0
FRONT, LEFT = np.arange(12)[:, None] < 4, np.arange(10)[:, None, None] < 3


def make_clinical_cohort(directory, participant_count, first_id, age_offset=0, **columns):
    """Return a cohort in which age lowers frontal intensity and risk raises left intensity."""
    rng = np.random.default_rng(first_id)
    ages, risk = rng.uniform(20, 80, participant_count).round(1), rng.normal(size=participant_count)
    apparent_ages = ages + age_offset + rng.normal(0, 4, participant_count)
    scans = [
        make_brain(seed=first_id + index)
        - BRAIN_MASK * (3 * apparent_ages[index] * FRONT - 30 * risk[index] * LEFT)
        for index in range(participant_count)
    ]
    diagnoses = np.where(rng.random(participant_count) < expit(2 * risk - 1), "case", "control")
    return make_cohort(directory, scans, first_id, age=ages, dx=diagnoses, **columns)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    cohort = make_clinical_cohort(directory, 120, 0, secret=["hunter2"] * 120)
    return gv.run(cohort, directory / "run", ["age", "dx"], settings=SETTINGS, device="cpu")


@pytest.fixture(scope="module")
def predictor_directory(run, tmp_path_factory):
    """Return a copy of the predictor, outside its run directory."""
    return shutil.copytree(run.path / "predictor", tmp_path_factory.mktemp("copy") / "predictor")


def read_output_table(directory, name):
    return pd.read_csv(directory / f"{name}.tsv", sep="\t")


def test_saved_predictor_contains_no_participant_level_data(run, predictor_directory):
    saved_bytes = b"".join(path.read_bytes() for path in predictor_directory.iterdir())
    identity_hashes = [
        identity_hash
        for hashes in run.scan_metadata.compute_identity_hashes().values()
        for identity_hash in hashes
    ]
    for text in [
        *run.scan_metadata.people,
        *identity_hashes,
        run.scan_metadata.root,
        "hunter2",
        run.model().fingerprint,
    ]:
        assert text.encode() not in saved_bytes
    sizes = {
        size
        for path in predictor_directory.glob("*.safetensors")
        for array in load_arrays(path)[0].values()
        for size in array.shape
    }
    assert not sizes & {120, 80, 40}
    assert json.loads((predictor_directory / "gpuvae.json").read_text())["kind"] == "predictor"


def test_standalone_predictor_scores_new_participants_with_calibrated_probabilities(
    predictor_directory, tmp_path
):
    cohort = make_clinical_cohort(tmp_path, 200, 1000)
    table = gv.predict(gv.load_predictor(predictor_directory), cohort, tmp_path / "out")
    ages, classes = (table[table["target"] == name] for name in ("age", "dx"))
    scores = (
        read_output_table(tmp_path / "out", "scores")
        .query("primary")
        .set_index(["target", "metric"])
    )
    error = mean_absolute_error(cohort.participants["age"], ages["predicted"])
    assert scores.loc[("age", "mae"), "value"] == pytest.approx(error)
    assert scores.loc[("age", "mae"), "ci_low"] < error < scores.loc[("age", "mae"), "ci_high"] < 6
    is_case, probability = (
        (cohort.participants["dx"] == "case").to_numpy(bool),
        classes["probability"],
    )
    assert brier_score_loss(is_case, probability) < 0.8 * is_case.var()
    for half in (probability < probability.median(), probability >= probability.median()):
        assert probability[half].mean() == pytest.approx(is_case[half].mean(), abs=0.12)
    page = (tmp_path / "out/report.html").read_text()
    assert "cannot tell whether it was fitted on" in page
    assert "sub-1" not in page


def test_age_gaps_are_compared_between_groups(predictor_directory, tmp_path):
    is_patient = np.arange(60) % 2
    group = np.where(is_patient, "MS", "healthy")
    cohort = make_clinical_cohort(
        tmp_path, 60, 2000, age_offset=8 * is_patient, group=group, sex=list("FFMM") * 15
    )
    gv.predict(predictor_directory, cohort, tmp_path / "out", compare="group")
    (row,) = read_output_table(tmp_path / "out", "gap_comparison").to_dict("records")
    assert (row["group"], row["reference"], row["allowing_for"]) == (
        "MS",
        "healthy",
        "age, sex, smoothness",
    )
    assert row["ci_low"] < 8 < row["ci_high"] + 1
    assert row["p_value"] < 0.001
    gv.predict(
        predictor_directory,
        gv.read_cohort(tmp_path / "scans", cohort.table[["participant_id"]]),
        tmp_path / "out",
    )
    assert [path.name for path in (tmp_path / "out").glob("*.*t*")] == ["predictions.tsv"]


def test_age_gap_comparison_matches_least_squares_and_rejects_groups_collinear_with_site():
    rng = np.random.default_rng(0)
    ids, site, group = [f"p{n:02d}" for n in range(28)], np.arange(28) % 2, np.arange(28) % 3 == 0
    table = pd.DataFrame(
        {"participant_id": ids, "site": site, "g": group * 1, "h": site}, dtype="string"
    )
    ages = rng.uniform(20, 80, 28)
    gaps = pd.DataFrame({"participant_id": ids, "target": "age", "observed": ages})
    gaps["corrected_gap"] = rng.normal(size=28) + 5 * site
    columns = np.c_[group, site, ages, np.log(ages)]
    expected = LinearRegression().fit(columns, gaps["corrected_gap"]).coef_[0]
    design = StudyDesign(
        table, build_scan_table({"person": name} for name in ids), gv.load_recipe()
    )
    assert compare_age_gaps(gaps, design, "g")["difference"][0] == pytest.approx(expected)
    with pytest.raises(CohortError, match="cannot be separated from age, site"):
        compare_age_gaps(gaps, design, "h")


@pytest.mark.parametrize("probe", ["ridge", "svm", "lstm"])
def test_training_participants_get_their_out_of_fold_predictions(
    cohort, tmp_path, probe, monkeypatch
):
    settings = MINIMAL_SETTINGS | {
        "probe.probes": probe,
        "baselines.models": "",
        "train.precision": "float32",
    }
    run = gv.run(cohort, tmp_path, ["age", "sex"], settings=settings, device="cpu")
    out_of_fold = run.table("predictions").query("probe == @probe")
    merged = out_of_fold.merge(
        gv.predict(run.path / "predictor", cohort), on=["participant_id", "target"]
    )
    assert len(merged) == merged["seen_in_training"].sum() == 80
    np.testing.assert_allclose(
        merged["predicted_y"], merged["predicted_x"].astype(float), rtol=1e-3, atol=1e-3
    )


def test_knn_predictor_falls_back_to_ridge(tmp_path, caplog):
    cohort = make_clinical_cohort(tmp_path, 20, 0)
    gv.run(cohort, tmp_path / "run", "age", settings=SETTINGS | {"probe.probes": "mknn"})
    assert "mknn probe requires the training participants" in caplog.text
    assert "ridge regression" in repr(gv.load_predictor(tmp_path / "run/predictor"))


INCOMPATIBLE_SCANS = {
    "inverted contrast": (BRAIN_MASK * (2200 - make_brain()), "unlike the training scans"),
    "a z map": (
        BRAIN_MASK * np.random.default_rng(0).normal(size=BRAIN_MASK.shape),
        "unlike the training",
    ),
    "a series": (make_brain(frames=5), "fitted on 3D scans"),
    "missing slices": (make_brain()[:, :, 2:], "lacks"),
}


@pytest.mark.parametrize("case", INCOMPATIBLE_SCANS)
def test_incompatible_scans_are_rejected(predictor_directory, tmp_path, case):
    scan, message = INCOMPATIBLE_SCANS[case]
    with pytest.raises(CohortError, match=message):
        gv.predict(predictor_directory, make_cohort(tmp_path, [scan]))


def smooth_within_mask(scan, sigma):
    """Smooth `scan` inside the brain mask, preserving the brain's edge."""
    weights = gaussian_filter(BRAIN_MASK * 1.0, sigma)
    return BRAIN_MASK * gaussian_filter(scan, sigma) / np.maximum(weights, 1e-9)


def test_smoothed_scan_is_withheld_unless_the_sharpness_check_is_disabled(
    predictor_directory, tmp_path
):
    valid_scan = make_brain(seed=7) - BRAIN_MASK * 150 * FRONT
    cohort = make_cohort(tmp_path, [valid_scan, smooth_within_mask(valid_scan, 0.7)])
    table = gv.predict(predictor_directory, cohort)
    assert table["predicted"].isna().tolist() == [False, True] * 2
    assert table["note"][1].startswith("smoother than the training scans")
    unchecked = gv.predict(predictor_directory, cohort, settings={"prepare.check_sharpness": False})
    assert unchecked["predicted"].notna().all()


def test_unsmoothed_scan_is_rejected_when_training_scans_were_smoothed(tmp_path):
    gradients = [np.linspace(1 - slope, 1 + slope, 9) for slope in np.linspace(-0.1, 0.1, 12)]
    scans = [
        smooth_within_mask(make_brain(seed=seed) * gradient, 1)
        for seed, gradient in enumerate(gradients)
    ]
    cohort = make_cohort(tmp_path / "smooth", scans, age=np.arange(20, 32))
    run = gv.run(cohort, tmp_path / "run", "age", settings=SETTINGS, device="cpu")
    with pytest.raises(ScanError, match="sharper than the training scans"):
        gv.predict(run.predictor, make_cohort(tmp_path / "sharp", [make_brain(seed=99)]))


def test_outlier_scan_is_flagged_and_scanner_differences_are_accepted(
    predictor_directory, tmp_path
):
    valid_scan = make_brain(seed=7) - BRAIN_MASK * 150 * FRONT
    bias_field_scan = 0.3 * valid_scan * np.linspace(0.95, 1.05, 9)
    table = gv.predict(
        predictor_directory,
        make_cohort(tmp_path, [valid_scan, bias_field_scan, INCOMPATIBLE_SCANS["a z map"][0]]),
    )
    assert table["predicted"].isna().tolist() == [False, False, True] * 2
    assert table["note"].notna().tolist() == [False, False, True] * 2
    with pytest.raises(ScanError, match="one space"):
        gv.predict(
            predictor_directory,
            gv.read_cohort(
                save_scan(tmp_path / "far.nii", valid_scan, make_affine(shift=(0, 24, 0)))
            ),
        )


def make_aged_scan(age, seed):
    return make_brain(seed=seed) - BRAIN_MASK * 3 * age * FRONT


@pytest.mark.draws
def test_outputs_include_baseline_scores_and_rates_per_site(predictor_directory, tmp_path):
    cohort = make_clinical_cohort(tmp_path, 60, 3000)
    table = cohort.participants
    # The site determines the diagnosis, except for every tenth participant.
    table["site"] = np.where((table["dx"] == "case") ^ (table.index % 10 == 0), "A", "B")
    output_directory = tmp_path / "out"
    predicted = gv.predict(
        predictor_directory, gv.read_cohort(cohort.root, table), output_directory
    )
    scores = (
        read_output_table(output_directory, "scores")
        .set_index(["target", "metric", "model"])["value"]
        .sort_index()
    )
    assert scores["dx", "auc", "chance"] == 0.5
    site_auc = roc_auc_score(table["dx"] == "case", table["site"] == "A")
    assert scores["dx", "auc", "confounds"] == pytest.approx(site_auc, abs=0.1)
    ages = table["age"].to_numpy(float)
    assert scores["age", "mae", "chance"] == pytest.approx(abs(ages - ages.mean()).mean(), rel=0.1)
    rows = table.merge(predicted.query("target == 'dx'"))
    expected = (rows[["predicted_class", "dx"]] == "case").groupby(rows["site"]).mean()
    sites = read_output_table(output_directory, "sites").query("target == 'dx'")
    np.testing.assert_allclose(sites[["predicted_rate", "observed_rate"]], expected.astype(float))
    page = (output_directory / "report.html").read_text()
    assert "The confounds alone (site" in page
    assert page.count("The scans do not") == 1
    assert "Predicted rate" in page


def test_ages_are_converted_to_the_training_unit_and_withheld_outside_its_range(
    predictor_directory, tmp_path
):
    ages = np.array([30, 45, 60, 75, 95])
    scans = [make_aged_scan(age, seed) for seed, age in enumerate(ages, 500)]
    cohort = make_cohort(tmp_path, scans, 500, age=[f"{12 * age} months" for age in ages])
    table = gv.predict(predictor_directory, cohort, tmp_path / "out").set_index("target")
    assert table.loc["age", "predicted"].isna().tolist() == [False] * 4 + [True]
    assert table.loc["age", "note"].iloc[4].startswith("age is outside the training range")
    assert table.loc["dx", "predicted"].notna().all()
    gaps = read_output_table(tmp_path / "out", "age_gap")
    np.testing.assert_allclose(gaps["observed"], ages[:4])
    assert gaps["corrected_gap"].abs().max() < 6


def test_each_visit_has_a_separate_prediction(predictor_directory, tmp_path):
    for seed, (name, age) in enumerate({"ses-1_run-1": 30, "ses-1_run-2": 30, "ses-2": 70}.items()):
        save_scan(
            tmp_path / f"sub-900_{name}_T1w.nii", make_aged_scan(age, seed + 900).astype("f4")
        )
    table = gv.predict(predictor_directory, gv.read_cohort(tmp_path)).query("target == 'age'")
    assert table["session"].nunique() == len(table) == 2
    np.testing.assert_allclose(table["predicted"], [30, 70], atol=6)


def test_relative_is_predicted_only_by_the_fold_that_held_out_the_family(tmp_path):
    families = [f"F{n}" for n in range(16)]
    training_cohort = make_clinical_cohort(tmp_path / "training", 16, 0, family_id=families)
    run = gv.run(training_cohort, tmp_path / "run", "age", settings=SETTINGS | {"split.folds": 2})
    scans = [make_aged_scan(50, seed) for seed in (700, 701)]
    cohort = make_cohort(tmp_path / "new", scans, 700, **{"Family ID": ["f3", "F99"]})
    table = gv.predict(run, cohort)
    assert table["seen_in_training"].tolist() == [True, False]
    store = gv.prepare(cohort, tmp_path / "store", like=run.predictor)
    fold_predictions = np.array(
        [run.predictor.predict_scans(store, fold)["age"][:, 0] for fold in (0, 1)]
    )
    (held_out_fold,) = [fold.index for fold in run.folds if "sub-003" in fold.test]
    np.testing.assert_allclose(
        table["predicted"], [fold_predictions[held_out_fold, 0], fold_predictions[:, 1].mean()]
    )
    assert not gv.predict(run, cohort, settings={"split.group": "none"})["seen_in_training"].any()
