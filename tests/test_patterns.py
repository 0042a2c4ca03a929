"""Prediction patterns, their peaks, and the summary and methods text of the report."""

import base64
import io
import re
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.linalg import block_diag

import gpuvae as gv
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.confounds import build_confound_basis
from gpuvae.evaluation.out_of_fold import FoldPredictions, PredictionKey
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.voxelwise import PredictionContrast
from gpuvae.reporting import summaries
from tests.support import SPOT_MM, assert_valid_in_browser, find_peak, make_las_cohort

PARTICIPANT_COUNT = 64
SETTINGS = {
    "model.views": "mean",
    "train.max_steps": 2,
    "split.folds": 3,
    "probe.permutations": 199,
    "baselines.models": ["chance", "pca", "confounds"],
}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Patients are darker on the left. Site B is brighter on the right, and has most smokers."""
    rng = np.random.default_rng(0)
    is_patient = rng.permutation(PARTICIPANT_COUNT) % 2 == 1
    is_site_b = np.arange(PARTICIPANT_COUNT) % 2 == 1
    columns = {
        "diagnosis": np.where(is_patient, "patient", "control"),
        "site": np.where(is_site_b, "B", "A"),
        "smoker": np.where(is_site_b ^ (rng.random(PARTICIPANT_COUNT) < 0.1), "yes", "no"),
        "country": np.where(is_site_b, "UK", "NL"),
        "luck": rng.normal(size=PARTICIPANT_COUNT).round(2),
        "coin": rng.permutation(np.resize(["heads", "tails"], PARTICIPANT_COUNT)),
        "twin": np.where(rng.permutation(PARTICIPANT_COUNT) < 8, "yes", "no"),
    }
    directory = tmp_path_factory.mktemp("las")
    return make_las_cohort(directory, -0.15 * is_patient, right_effects=0.3 * is_site_b, **columns)


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("patterns")
    sides = np.ones((2, 1, 1), np.int16) + np.arange(2, dtype=np.int16)[:, None, None]
    halves = np.kron(sides, np.ones((10, 20, 20), np.int16))
    nib.save(
        nib.Nifti1Image(halves, nib.affines.from_matvec(np.eye(3) * 4, [-38] * 3)),
        directory / "a.nii",
    )
    (directory / "a.tsv").write_text("index\tname\n1\tleft half\n2\tright half\n")
    targets = ["diagnosis", "smoker", "country", "luck", "twin"]
    settings = SETTINGS | {"baselines.atlas": directory / "a.nii"}
    return gv.run(cohort, directory / "run", targets, settings=settings, device="cpu")


def detect_coloured_images(page):
    """Return whether each image embedded in the HTML `page` has a non-grey pixel."""
    encoded_images = re.findall(r'<img src="data:image/png;base64,([^"]+)', page)
    pixels = (
        np.array(Image.open(io.BytesIO(base64.b64decode(encoded))), int)
        for encoded in encoded_images
    )
    return [bool(np.ptp(image[..., :3], axis=2).max() > 8) for image in pixels]


def test_pattern_and_peak_match_effect_location_and_sign(run):
    peak_mm, value = find_peak(run.path / "maps/diagnosis_pattern_mean.nii.gz")
    assert np.linalg.norm(peak_mm - SPOT_MM) < 8
    assert value < 0
    peaks = run.table("peaks")
    for name in ("diagnosis_pattern_mean", "diagnosis_mean"):
        top_peak = peaks[peaks["map"] == name].iloc[0]
        assert np.linalg.norm(top_peak[["x", "y", "z"]].to_numpy(float) - SPOT_MM) < 10
        assert (top_peak["sign"], top_peak["region"]) == ("negative", "left half")
    significant = nib.load(run.path / "maps/diagnosis_pattern_mean_significant.nii.gz").get_fdata()
    sizes = peaks.query("map == 'diagnosis_pattern_mean'")["size_mm3"]
    assert sizes.sum() == np.count_nonzero(significant) * 4**3
    assert set(peaks["target"]) == {"diagnosis"}


def test_pattern_equals_voxelwise_slope_over_original_and_mirrored_images(run):
    rows = run.table("predictions").query("target == 'diagnosis' and probe == 'ridge'")
    rows = rows[rows["model"] == "vae"].sort_values("participant_id")
    mirrored_scores = np.zeros(PARTICIPANT_COUNT)
    for fold, (_, fold_predictor) in zip(run.folds, run.predictor.folds, strict=True):
        latents = run.latents(fold.index)
        swapped = replace(latents, arrays=latents.mirrored, mirrored=latents.arrays)
        test_indices = latents.roster.get_scan_indices(fold.test)
        mirrored_scores[test_indices] = fold_predictor.targets["diagnosis"].fitted_probe(
            fold_predictor.features(swapped)
        )[test_indices, 0]
    scores = pd.DataFrame(np.c_[rows["predicted"].astype(float), mirrored_scores])
    scores -= scores.groupby(rows["fold"].to_numpy()).transform("mean")
    images = run.store.means / np.abs(run.store.means).mean(axis=1, keepdims=True)
    mask = run.store.space.mask
    volumes = np.zeros((PARTICIPANT_COUNT, *mask.shape))
    volumes[:, mask] = images
    confounds = build_confound_basis(
        run.study.get_confounds(run.get_target("diagnosis")), run.scan_metadata.people
    )
    design = np.c_[np.r_[scores[0], scores[1]], block_diag(confounds, confounds)]
    slopes = np.linalg.lstsq(design, np.r_[images, volumes[:, ::-1][:, mask]])[0][0]
    actual, agreement = (
        nib.load(run.path / f"maps/diagnosis_pattern_mean{suffix}.nii.gz").get_fdata()
        for suffix in ("", "_agreement")
    )
    np.testing.assert_allclose(actual[mask], slopes * 2 * scores[0].std(ddof=0), atol=1e-4)
    assert agreement.flat[np.abs(actual).argmax()] == 1
    assert np.median(agreement[run.store.space.mask]) < 1


def test_a_prediction_from_symmetric_features_gives_a_symmetric_pattern():
    rng, ids = np.random.default_rng(0), [f"p{index:02d}" for index in range(60)]
    # The prediction adds both sides, but the right voxel varies three times as much.
    maps = rng.normal(size=(60, 2)) * [1, 3]
    predicted = maps.sum(axis=1)
    table = pd.DataFrame({"participant_id": ids}, dtype="string")
    design = StudyDesign(
        table,
        build_scan_table({"person": participant_id} for participant_id in ids),
        gv.load_recipe(),
    )
    target = Variable("y", tuple(ids), predicted, (), 0)
    key = PredictionKey("y", "vae", "mean", "ridge")
    fold_predictions = FoldPredictions(
        key, 0, ids, predicted[:, None, None], antisymmetric=np.zeros((60, 1))
    )
    (predictions,) = PredictionContrast.build_all(
        Study.from_design(design, [target]), target, [fold_predictions], 19
    )
    left, right = predictions.estimate_pattern(torch.from_numpy(maps)).slopes.values
    assert right > 4 * left
    pattern = predictions.estimate_pattern(torch.from_numpy(maps), mirror_columns=np.array([1, 0]))
    assert pattern.is_symmetric
    np.testing.assert_allclose(pattern.slopes.values, (left + right) / 2)


def test_report_lists_an_unused_column_that_predicts_a_target(run):
    summary = run.report.read_text().partition("<nav")[0].split('<section class="finding')
    smoker, luck = (
        next(section for section in summary if f">{name}</a>" in section)
        for name in ("smoker", "luck")
    )
    assert "Unused columns that alone predict it: country (R" in smoker
    assert "Unused" not in luck


def test_along_plot_shows_lower_intensity_at_the_effect_location(run):
    control_axes, colorbar_axes, patient_axes, _ = gv.plot.along(run, "diagnosis").axes
    control, patient = (
        np.asarray(axes.images[0].get_array(), int)[..., 0] for axes in (control_axes, patient_axes)
    )
    assert (control - patient).max() > 4 * (patient - control).max()
    assert 700 < np.mean(colorbar_axes.get_ylim()) < 1300  # the input intensity units


@pytest.mark.parametrize(
    ("target", "verdict", "phrase"),
    [
        ("diagnosis", "predicted", "The scans predict it, adjusted for site"),
        ("smoker", "confounded", "Its score is explained by a confound, chiefly site"),
        ("country", "inseparable", "It cannot be separated from site"),
        ("luck", "no evidence", "There is no evidence that the scans predict it"),
        ("twin", "too few", "There are too few participants to tell"),
    ],
)
def test_report_summary_matches_the_verdict(run, target, verdict, phrase):
    assert run.table("verdicts").set_index("target").loc[target, "verdict"] == verdict
    assert f">{target}</a>: {phrase}" in run.report.read_text().partition("<nav")[0]


@pytest.mark.parametrize(
    ("vae_error", "verdict", "is_predicted", "phrase"),
    [
        (
            3,
            "better",
            True,
            "The VAE beat the best baseline, PCA (mean absolute error 3.00 against 4.00).",
        ),
        (3, "better", False, "does not make it a finding"),
        (3.9, "unclear", True, "did not clearly beat the best baseline, PCA"),
        (4.1, "unclear", True, "did not beat"),
        (5, "worse", True, "did worse than"),
    ],
)
def test_summary_compares_the_vae_with_the_best_baseline(vae_error, verdict, is_predicted, phrase):
    scores = pd.DataFrame(
        {"model": ["vae", "chance", "pca"], "value": [vae_error, 9, 4], "metric": "mae"}
    )
    comparisons = pd.DataFrame({"baseline": ["chance", "pca"], "verdict": ["better", verdict]})
    scores["primary"] = scores["model"] == "vae"
    assert phrase in summaries._describe_baseline_comparison(scores, comparisons, is_predicted)


@pytest.mark.draws
def test_null_labels_give_no_peaks_or_colour_overlays(cohort, run, tmp_path):
    null_run = gv.run(cohort, tmp_path, ["luck", "coin"], settings=SETTINGS, device="cpu")
    assert null_run.table("peaks").empty
    page = null_run.report.read_text()
    assert "No voxel is significant" in page
    assert set(detect_coloured_images(page)) == {False}
    assert True in detect_coloured_images(run.report.read_text())


def test_prediction_report_warns_about_targets_without_a_predicted_verdict(run, cohort, tmp_path):
    gv.predict(run.predictor, cohort, tmp_path, device="cpu")
    page = (tmp_path / "report.html").read_text()
    assert page.count("The run that fitted it gave the verdict") == 4
    assert "&#39;confounded&#39;, so these predictions may show a confound" in page


@pytest.mark.draws
def test_methods_text_reflects_the_run_settings(cohort, tmp_path):
    """Use 50 targets, to check that the number of embedded images is bounded."""
    noise = np.random.default_rng(0).normal(size=(PARTICIPANT_COUNT, 49)).round(2)
    table = cohort.participants.join(pd.DataFrame(noise).add_prefix("score "))
    targets = [*table.columns[-49:], "diagnosis"]
    selected_cohort = gv.read_cohort(cohort.root, table, where="twin == 'no'", exclude=["sub-001"])
    settings = SETTINGS | {"split.folds": 2, "prepare.smooth_mm": 5, "maps.permutations": 0}
    run = gv.run(selected_cohort, tmp_path, targets, settings=settings, device="cpu")
    page = run.report.read_text()
    methods = re.search('id="methods-paragraph">(.*?)</p>', page)[1]
    participant_count = len(selected_cohort.table)
    for phrase in (
        f"{participant_count} participants, with one scan each",
        "smoothed at 5 mm",
        f"inclusion criteria not met, n = {PARTICIPANT_COUNT - participant_count - 1}",
        "excluded individually, n = 1",
        "split into 2 folds",
        "The confounds considered were site and image smoothness.",
        "1,000 Freedman-Lane permutations",
        "corrected for 50 outcomes",
        f"gpuvae {gv.__version__}",
    ):
        assert phrase in methods
    assert "Haufe" not in page
    assert "<li>Holm S (1979)" in page
    assert page.count('<section class="finding') == 50
    assert page.count("<img") < 30
    assert (tmp_path / "figures/diagnosis_scores.png").exists()
    assert_valid_in_browser(run.report)
