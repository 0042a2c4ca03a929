"""Normative deviation maps: localisation, calibration and the input checks of a saved norm."""

import re
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy.ndimage import gaussian_filter
from scipy.stats import kstest, norm

import gpuvae as gv
from gpuvae.errors import CohortError, OutputError, RecipeError, ScanError
from gpuvae.normative.calibration import compute_quantile_knots, transform_to_normal
from tests.support import (
    SPOT_MM,
    assert_valid_in_browser,
    find_peak,
    make_las_cohort,
    read_directory_contents,
)

FITTED_NORM_SETTINGS = {"deviations.steps": 1000, "split.folds": 4}
MINIMAL_NORM_SETTINGS = {"deviations.steps": 3, "split.folds": 2}
REFERENCE = "group == 'healthy'"
GROUPS = ["healthy", "unseen"] * 60 + ["bright"] * 4 + ["dark"] * 4


@pytest.fixture(scope="module")
def deviation_run(tmp_path_factory):
    """Return (cohort, output directory, saved table, returned table) of a fitted norm.

    Age and site affect the same spot as the groups do, so the norm must adjust for them.
    """
    directory = tmp_path_factory.mktemp("deviations")
    rng = np.random.default_rng(1)
    age = rng.uniform(20, 80, len(GROUPS)).round()
    site = np.resize(["A", "A", "B", "B"], len(GROUPS))
    group_effects = [{"bright": 0.25, "dark": -0.25}.get(group, 0) for group in GROUPS]
    effects = group_effects + 0.004 * (age - 50) + 0.1 * (site == "B")
    cohort = make_las_cohort(directory / "scans", effects, group=GROUPS, age=age, site=site)
    table = gv.deviations(
        cohort, directory / "out", REFERENCE, settings=FITTED_NORM_SETTINGS, device="cpu"
    )
    return cohort, directory / "out", pd.read_csv(directory / "out/deviations.tsv", sep="\t"), table


def load_z_scores(output_directory, rows, saved_norm=None, column="map"):
    """Return the masked z-scores of the maps in `rows[column]`, shape (rows, voxels)."""
    mask = gv.load_norm(saved_norm or output_directory).space.mask
    return np.array([nib.load(output_directory / path).get_fdata()[mask] for path in rows[column]])


def transform_scans(cohort, transform):
    """Replace each scan by `transform(values, scan_index)`, and return the reloaded cohort."""
    for index, scan in enumerate(cohort.scans):
        image = nib.load(scan.path, mmap=False)
        values = transform(image.get_fdata(), index).astype(np.float32)
        nib.save(nib.Nifti1Image(values, image.affine), scan.path)
    return gv.read_cohort(cohort.root)


def test_left_lesion_in_las_scans_is_localised_with_its_sign(deviation_run):
    _, output_directory, table, returned_table = deviation_run
    assert list(table)[:4] == ["participant_id", "reference", "score", "p_value"]
    np.testing.assert_allclose(returned_table["score"], table["score"])
    for row, sign in zip(table[-8:].itertuples(), [1] * 4 + [-1] * 4, strict=True):
        peak_mm, value = find_peak(output_directory / "maps" / f"{row.participant_id}_z.nii.gz")
        assert np.linalg.norm(peak_mm - SPOT_MM) < 10
        assert sign * value > 3
        assert row.p_value <= 0.05


def test_healthy_participants_are_calibrated_inside_and_outside_the_reference(deviation_run):
    _, output_directory, table, _ = deviation_run
    assert table["reference"].tolist() == [group == "healthy" for group in GROUPS]
    for rows in (table[:120:2], table[1:120:2]):
        assert 0.04 < (np.abs(load_z_scores(output_directory, rows)) > 1.96).mean() < 0.065
        assert (
            0.04
            < (np.abs(load_z_scores(output_directory, rows, column="plain_map")) > 1.96).mean()
            < 0.065
        )
        assert kstest(rows["p_value"], "uniform").pvalue > 0.01


def test_centile_is_the_percentage_of_reference_scores_below(deviation_run):
    table = deviation_run[2]
    reference_scores = table.loc[table["reference"], "score"].to_numpy()
    non_reference = table[~table["reference"]]
    lower_counts = (reference_scores < non_reference[["score"]].to_numpy()).sum(axis=1)
    np.testing.assert_allclose(non_reference["centile"], 100 * lower_counts / 61, atol=1e-4)


def test_report_counts_each_group_and_contains_no_participant_id(deviation_run):
    page = (deviation_run[1] / "report.html").read_text()
    assert page.count("4 of 4 are unusual") == page.count("That is more than chance") == 2
    assert page.count("not clearly more than chance") == 1
    assert "regressed on age (linear and quadratic terms) and site" in page
    assert "sub-0" not in page
    assert_valid_in_browser(deviation_run[1] / "report.html")


def test_individual_scans_are_drawn_only_in_the_private_page(deviation_run):
    output_directory, table = deviation_run[1:3]
    assert (output_directory / "report.html").read_text().count("<img") == 2  # both of groups
    page = (output_directory / "individuals.html").read_text()
    assert page.count("<img") == 6
    assert table.loc[table["score"].idxmax(), "participant_id"] in page
    assert "Protect it" in page


def test_groups_smaller_than_five_are_neither_drawn_nor_tested(deviation_run):
    page = (deviation_run[1] / "report.html").read_text()
    drawn_groups = re.findall(r"<option>(\w+):", page)
    assert drawn_groups == ["reference", "unseen"]
    assert page.count("not tested, because it has fewer than 5") == 2
    assert "No voxel has a significant excess" in page
    assert not list(deviation_run[1].glob("overlap/dark_*_significant*"))


def test_copied_norm_gives_the_same_maps_and_contains_no_id_or_path(deviation_run, tmp_path):
    cohort, output_directory, table, _ = deviation_run
    norm_copy = shutil.copytree(output_directory / "norm", tmp_path / "norm")
    assert not any(
        b"sub-0" in data or bytes(cohort.root) in data
        for data in read_directory_contents(norm_copy).values()
    )
    new_cohort = gv.read_cohort(cohort.root, where="group in ['bright', 'dark']")
    actual = gv.deviations(new_cohort, tmp_path / "new", norm=norm_copy, device="cpu")
    np.testing.assert_allclose(
        load_z_scores(output_directory, table[-8:]),
        load_z_scores(tmp_path / "new", actual, norm_copy),
        atol=1e-3,
    )
    np.testing.assert_allclose(actual["p_value"], table["p_value"][-8:])
    np.testing.assert_allclose(actual["diffuse_score"], table["diffuse_score"][-8:], rtol=1e-3)
    assert "cannot tell whether" in (tmp_path / "new/report.html").read_text()


def test_saved_norm_withholds_scores_for_unsupported_inputs(deviation_run, tmp_path):
    cohort, output_directory, _, _ = deviation_run
    table = cohort.participants.iloc[[0, 51, 53, 55, 57]].copy()
    table["site"] = ["A", "C", "a", "A", "A"]
    table["age"] = [50, 50, 50, None, 99.5]
    actual = gv.deviations(
        gv.read_cohort(cohort.root, table), tmp_path / "new", norm=output_directory
    )
    assert actual["p_value"].isna().tolist() == [True, True, False, True, True]
    expected_notes = [
        "reference group, and has a map",
        "have this site",
        "n/a",
        "is missing",
        "outside",
    ]
    assert all(
        phrase in note
        for phrase, note in zip(expected_notes, actual["note"].fillna("n/a"), strict=True)
    )
    assert len(list((tmp_path / "new/maps").iterdir())) == 1
    with pytest.raises(CohortError, match="needs that column"):
        gv.deviations(
            gv.read_cohort(cohort.root, table.drop(columns="age")),
            tmp_path / "a",
            norm=output_directory,
        )
    other_cohort = make_las_cohort(tmp_path / "other", [0, 0], age=[40, 50], site=["A", "A"])
    for scan in other_cohort.scans:
        image = nib.load(scan.path)
        values = image.get_fdata()
        nib.save(nib.Nifti1Image((values > 0) * (2000 - values), image.affine), scan.path)
    with pytest.raises(ScanError, match="unlike the training scans"):
        gv.deviations(
            gv.read_cohort(other_cohort.root), tmp_path / "b", norm=output_directory / "norm"
        )


def test_fitting_logs_scans_without_maps_and_rejects_an_id_covariate(tmp_path, caplog):
    columns = {"group": ["healthy"] * 20 + ["ill"] * 3, "site": ["A"] * 22 + ["B"]}
    cohort = make_las_cohort(tmp_path / "scans", [0] * 20 + [2, 0, 0], **columns)
    image = nib.load(cohort.scans[21].path)
    values = image.get_fdata()
    smoothed = gaussian_filter(values, 0.8) / gaussian_filter(1.0 * (values > 0), 0.8).clip(1e-9)
    nib.save(nib.Nifti1Image((values > 0) * smoothed, image.affine), cohort.scans[21].path)
    cohort = gv.read_cohort(cohort.root)
    actual = gv.deviations(
        cohort, tmp_path / "out", REFERENCE, settings=MINIMAL_NORM_SETTINGS, device="cpu"
    )
    assert actual["p_value"].isna().tolist() == [False] * 21 + [True] * 2
    assert "smoother than" in actual["note"][21]
    assert caplog.text.count("No map for") == 2
    with pytest.raises(CohortError, match="'participant_id' has no class with at least"):
        gv.deviations(
            cohort, tmp_path / "ids", REFERENCE, "participant_id", settings=MINIMAL_NORM_SETTINGS
        )


def test_invalid_arguments_raise_and_leave_the_output_unchanged(deviation_run, tmp_path):
    cohort, output_directory, _, _ = deviation_run
    before = read_directory_contents(output_directory)
    for error, message, options in [
        (RecipeError, "Give either", {}),
        (CohortError, "at least 20", {"reference": "group == 'dark'"}),
        (CohortError, "--reference .* no participant's 'group'", {"reference": "group == 'well'"}),
        (CohortError, "not a column", {"reference": REFERENCE, "covariates": "height"}),
        (RecipeError, "replace the norm", {"norm": output_directory / "norm"}),
        (OutputError, "holds a fitted norm", {"norm": gv.load_norm(output_directory)}),
        (
            OutputError,
            "holds a fitted norm",
            {"norm": gv.load_norm(output_directory), "reference": REFERENCE},
        ),
        (
            CohortError,
            "at least 10",
            {"norm": gv.load_norm(output_directory), "reference": "group == 'dark'"},
        ),
    ]:
        with pytest.raises(error, match=message):
            gv.deviations(cohort, output_directory, **options)
    other_cohort = make_las_cohort(tmp_path, np.ones(20) / 9, group=["healthy"] * 20)
    with pytest.raises(OutputError, match="other data"):
        gv.deviations(other_cohort, output_directory, REFERENCE)
    assert read_directory_contents(output_directory) == before


def test_non_reference_scan_does_not_affect_other_scores(tmp_path):
    def compute_scores(name, last_effect):
        cohort = make_las_cohort(
            tmp_path / name, [0] * 22 + [last_effect], group=["healthy"] * 21 + ["x"] * 2
        )
        return gv.deviations(
            cohort, tmp_path / f"{name}-out", REFERENCE, settings=MINIMAL_NORM_SETTINGS
        )["score"]

    np.testing.assert_array_equal(
        compute_scores("a", 0) == compute_scores("b", 0.5), [True] * 22 + [False]
    )


def test_time_series_get_an_amplitude_map_per_visit(scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "scans")
    path = next(data.rglob("sub-040*.nii.gz"))
    image = nib.load(path)
    values = image.get_fdata()
    mean = values.mean(axis=3, keepdims=True)
    values[3:6, 6:9, 5:8] += 2 * (values - mean)[3:6, 6:9, 5:8]
    nib.save(
        nib.Nifti1Image(values, image.affine), path.with_name("sub-040_ses-2_task-rest_bold.nii")
    )
    path.rename(path.with_name("sub-040_ses-1_task-rest_bold.nii.gz"))
    reference = "participant_id != 'sub-040'"
    settings = {"deviations.steps": 60}  # with two folds, 20 participants make too noisy a norm
    table = gv.deviations(gv.read_cohort(data), tmp_path / "out", reference, settings=settings)
    assert table["session"].tolist()[-2:] == ["1", "2"]
    assert table["p_value"].iloc[-1] <= 0.05
    assert table["score_amplitude"].iloc[-1] > table["score_mean"].iloc[-1]
    z = nib.load(tmp_path / "out/maps/sub-040_ses-2_amplitude_z.nii.gz").get_fdata()
    assert z[3:6, 6:9, 5:8].mean() > 3
    assert (tmp_path / "out/maps/sub-001_z.nii.gz").exists()


def test_adapted_norm_is_calibrated_on_a_new_scanner_and_detects_lesions(deviation_run, tmp_path):
    rng = np.random.default_rng(2)
    groups = ["healthy"] * 20 + ["unseen"] * 40 + ["ill"] * 4
    ages = rng.uniform(25, 75, len(groups)).round()
    effects = 0.004 * (ages - 50) + 0.3 * np.equal(groups, "ill")
    cohort = make_las_cohort(tmp_path / "scans", effects, group=groups, age=ages, site="C")
    gain = np.linspace(0.85, 1.15, 14)[:, None]
    cohort = transform_scans(cohort, lambda v, _: gain * v**1.2 * rng.normal(1, 0.03, v.shape))
    saved_norm = shutil.copytree(deviation_run[1] / "norm", tmp_path / "norm")
    table = gv.deviations(cohort, tmp_path / "out", REFERENCE, norm=saved_norm, device="cpu")
    assert table["p_value"].notna().all()
    assert (table["p_value"][20:60] <= 0.05).mean() <= 0.1
    assert 0.035 < (np.abs(load_z_scores(tmp_path / "out", table[20:60])) > 1.96).mean() < 0.065
    assert (table["p_value"][60:] <= 0.05).all()
    position = find_peak(tmp_path / "out" / table["map"].iloc[-1])[0]
    assert np.linalg.norm(position - SPOT_MM) < 10
    original, adapted = (gv.load_norm(path, "cpu") for path in (saved_norm, tmp_path / "out"))
    weights = (n.measures["mean"].folds[0][0].denoiser.state_dict() for n in (original, adapted))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    patients = gv.read_cohort(cohort.root, where="group == 'ill'")
    actual = gv.deviations(patients, tmp_path / "again", norm=tmp_path / "out", device="cpu")
    np.testing.assert_allclose(actual["score"], table["score"][60:], rtol=1e-3)


def test_diffuse_signal_loss_is_detected_and_shown_in_the_plain_map(deviation_run, tmp_path):
    cohort = make_las_cohort(tmp_path / "scans", [0] * 6, age=50, site="A")
    is_anterior = (np.arange(14) >= 7)[:, None]
    cohort = transform_scans(cohort, lambda values, _: values * (1 - 0.04 * is_anterior))
    saved_norm = gv.load_norm(deviation_run[1], "cpu")
    table = gv.deviations(cohort, tmp_path / "out", norm=saved_norm, device="cpu")
    assert (table["p_value"] <= 0.05).all()
    assert (table["diffuse_score"] > table["focal_score"]).all()
    plain_z_scores = load_z_scores(tmp_path / "out", table, deviation_run[1], "plain_map")
    assert plain_z_scores[:, np.argwhere(saved_norm.space.mask)[:, 1] >= 7].mean() < -0.4


def test_saved_norm_refuses_a_scanner_column_that_divides_its_site(deviation_run, tmp_path):
    cohort, output_directory, _, _ = deviation_run
    table = cohort.participants.iloc[[1, 5]].assign(scanner=["Trio", "Prisma"])
    cohort = gv.read_cohort(cohort.root, table)
    with pytest.raises(CohortError, match="'scanner' has several values"):
        gv.deviations(cohort, tmp_path, norm=output_directory)
    settings = {"deviations.not_covariates": ["scanner"]}
    assert (
        gv.deviations(cohort, tmp_path, norm=output_directory, settings=settings)["score"]
        .notna()
        .all()
    )


def test_saved_norm_refuses_other_sex_codes(tmp_path):
    cohort = make_las_cohort(tmp_path / "scans", [0] * 20, group="healthy", sex=[0, 1] * 10)
    gv.deviations(cohort, tmp_path / "out", REFERENCE, settings=MINIMAL_NORM_SETTINGS)
    recoded = gv.read_cohort(cohort.root, cohort.participants.assign(sex=[1, 2] * 10))
    with pytest.raises(CohortError, match="'sex' has the codes"):
        gv.deviations(recoded, tmp_path / "new", norm=tmp_path / "out")


def test_saved_norm_withholds_relatives_of_its_reference_group(tmp_path):
    columns = {"group": ["healthy"] * 20 + ["new"] * 2, "family_id": [*range(20), 0, 20]}
    cohort = make_las_cohort(tmp_path / "scans", [0] * 22, **columns)
    controls, new_cohort = (
        gv.read_cohort(cohort.root, where=f"group {op} 'healthy'") for op in ("==", "!=")
    )
    gv.deviations(controls, tmp_path / "out", REFERENCE, settings=MINIMAL_NORM_SETTINGS)
    table = gv.deviations(new_cohort, tmp_path / "new", norm=tmp_path / "out")
    assert table["score"].isna().tolist() == [True, False]
    assert "related to" in table["note"][0]


def test_saved_arrays_cannot_be_combined_into_one_participants_image(tmp_path):
    ages = [*np.linspace(20, 40, 29), 95]
    sites = ["C"] + ["A", "B"] * 14 + ["A"]
    cohort = make_las_cohort(tmp_path / "scans", [0] * 30, group="healthy", age=ages, site=sites)
    # White noise makes each participant's residual image orthogonal to the others'.
    rng = np.random.default_rng(0)
    cohort = transform_scans(cohort, lambda values, _: values * rng.normal(1, 0.15, values.shape))
    first_run = cohort.scans[5].path
    image = nib.load(first_run, mmap=False)
    second_run = image.get_fdata() * rng.normal(1, 0.01, image.shape)
    nib.save(nib.Nifti1Image(second_run, image.affine), first_run.with_stem("sub-005_run-2_T1w"))
    first_run.rename(first_run.with_stem("sub-005_run-1_T1w"))
    output_directory = tmp_path / "out"
    gv.deviations(
        gv.read_cohort(cohort.root), output_directory, REFERENCE, settings={"deviations.steps": 3}
    )
    store = gv.Store(output_directory / "store")
    images = store.read_mean_images(np.arange(31)).astype(float)
    arrays = (
        array
        for p in (output_directory / "norm").glob("*.safetensors")
        for array in load_file(p).values()
    )
    saved_arrays = np.vstack([array for array in arrays if array.shape[-1:] == images.shape[1:]])
    residuals = (images - images.mean(axis=0)).T
    explained = (
        saved_arrays.T @ np.linalg.lstsq(saved_arrays.T.astype(float), residuals, rcond=1e-5)[0]
    )
    assert (np.square(explained).sum(axis=0) / np.square(residuals).sum(axis=0)).max() < 0.45


def test_quantile_transform_normalises_and_extrapolates_monotonically():
    probabilities = (np.arange(100_000) + 0.5) / 100_000
    values = torch.tensor(np.sinh(norm.ppf(probabilities)) + 3).float()
    knots = compute_quantile_knots(values)
    np.testing.assert_allclose(
        transform_to_normal(values, knots)[50:-50], norm.ppf(probabilities)[50:-50], atol=0.02
    )
    assert (transform_to_normal(torch.tensor([-90.0, -40, 40, 90]), knots).diff() > 0).all()
