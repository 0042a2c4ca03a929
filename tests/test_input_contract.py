"""Every entry point validates new data against the model's input contract."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import gpuvae as gv
from gpuvae.errors import CohortError, RecipeError, ScanError
from gpuvae.store.contract import Check, ColumnContract, InputContract, validate_inputs
from gpuvae.store.contract.alignment import build_affine_estimator
from tests.support import MINIMAL_SETTINGS, make_brain, make_cohort, make_las_cohort

SHAPE = (20, 24, 18)
BRAIN_MASK = np.pad(make_brain((16, 20, 14)) > 0, 2)
ANATOMY = 1000 + 1500 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 1.5)


def make_scan(seed):
    rng = np.random.default_rng(seed + 1)
    individual = 200 * ndimage.gaussian_filter(rng.normal(size=SHAPE), 1.5)
    return BRAIN_MASK * (ANATOMY + individual + rng.normal(0, 5, SHAPE))


def scale_scan(scan, factor):
    center = (np.array(SHAPE) - 1) / 2
    return ndimage.affine_transform(scan, np.eye(3) / factor, center - center / factor, order=0)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Return the directory of a model whose 24 training scans were smoothed."""
    directory = tmp_path_factory.mktemp("contract")
    cohort = make_cohort(directory, list(map(make_scan, range(24))))
    store = gv.prepare(cohort, directory / "store", settings={"prepare.smooth_mm": 3})
    gv.train(store, directory / "model", settings=MINIMAL_SETTINGS | {"model.views": "mean"})
    return directory / "model"


def find_rejections(contract, directory, scans, settings=()):
    cohort = make_cohort(directory, scans, 100)
    return validate_inputs(contract, cohort, directory / "store", settings).rejection_reasons


def test_affine_estimator_recovers_a_translation_despite_a_gain_field():
    template = ANATOMY[BRAIN_MASK]
    estimator = build_affine_estimator(template, BRAIN_MASK, np.nan)
    shifted = ndimage.shift(ANATOMY, (0.3, 0, -0.4)) * np.linspace(0.9, 1.1, SHAPE[2])
    parameters = estimator @ (shifted[BRAIN_MASK] - template)
    np.testing.assert_allclose(abs(parameters[:3]), [0.3, 0, 0.4], atol=0.07)
    assert abs(parameters[3:]).max() < 0.07


MISALIGNMENTS = {
    "shifted": lambda scan: np.roll(scan, 1, axis=1),
    "rotated": lambda scan: ndimage.rotate(scan, 10, (0, 1), reshape=False, order=0),
    "scaled": lambda scan: scale_scan(scan, 0.88),
}


@pytest.mark.parametrize("name", MISALIGNMENTS)
def test_a_misaligned_scan_is_rejected_and_aligned_ones_pass(model_directory, tmp_path, name):
    lesioned = make_scan(51)
    lesioned[5:9, 6:10, 6:10] *= 0.7
    gain_scaled = 3 * make_scan(52) * np.linspace(0.95, 1.05, SHAPE[2])
    scans = [make_scan(50), lesioned, gain_scaled, MISALIGNMENTS[name](make_scan(53))]
    reasons = find_rejections(gv.load_model(model_directory).contract, tmp_path, scans)
    assert reasons[:3] == [""] * 3
    assert reasons[3]


def test_a_small_shift_of_a_whole_cohort_is_rejected_unless_the_check_is_disabled(
    model_directory, tmp_path
):
    contract = gv.load_model(model_directory).contract
    scans = [
        BRAIN_MASK * (ndimage.shift(ANATOMY, (0, 0, 0.7)) - ANATOMY) + make_scan(n)
        for n in range(60, 66)
    ]
    assert all("shifted" in reason for reason in find_rejections(contract, tmp_path, scans))
    assert not any(find_rejections(contract, tmp_path, scans, {"prepare.check_space": False}))


def test_a_bright_focal_lesion_is_not_read_as_a_misalignment(tmp_path):
    cohort = make_las_cohort(tmp_path / "scans", [0] * 40 + [0.4, 0.4, 2, 2])
    store = gv.prepare(cohort, tmp_path / "store")
    contract = InputContract.fit(store, store.roster.people[:40], store.recipe)
    assert not any(validate_inputs(contract, store, checks={Check.ALIGNMENT}).rejection_reasons)


def make_lesion(x, y):
    lesion = np.zeros(SHAPE)
    lesion[x : x + 4, y : y + 4, 6:10] = 1
    return lesion


def test_a_lesion_mostly_outside_the_training_mask_is_rejected(tmp_path):
    lesions = [make_lesion(x, y) for x in (2, 3, 4) for y in range(4, 12)]
    store = gv.prepare(make_cohort(tmp_path / "training", lesions), tmp_path / "training/store")
    contract = InputContract.fit(store, store.roster.people, store.recipe)
    new_scans = [make_lesion(3, 6), np.zeros(SHAPE), make_lesion(7, 6), make_lesion(13, 6)]
    expected = ["", "", "75% of its foreground", "100% of its foreground"]
    reasons = find_rejections(contract, tmp_path, new_scans)
    assert [reason.partition(" lies")[0] for reason in reasons] == expected
    # A store with its own mask keeps the voxels that the model's lacks.
    independent_store = gv.prepare(gv.read_cohort(tmp_path / "scans"), tmp_path / "own")
    assert validate_inputs(contract, independent_store).rejection_reasons == reasons


def test_a_short_series_is_rejected(model, scans, tmp_path):
    cohort = gv.read_cohort(scans, where="age > 70")
    store = gv.prepare(cohort, tmp_path, settings={"prepare.max_frames": 25}, like=model.space)
    with pytest.raises(ScanError, match="has 25 frames, and the features need 30"):
        gv.features(model, store)


def test_prepare_like_a_model_reuses_its_settings_and_excludes_rejected_scans(
    model_directory, tmp_path
):
    model = gv.load_model(model_directory)
    inverted = BRAIN_MASK * (2000 - make_scan(72))
    cohort = make_cohort(tmp_path, [make_scan(70), inverted, make_scan(71)], 100)
    store = gv.prepare(cohort, tmp_path / "like", like=model)
    assert store.recipe.prepare.smooth_mm == 3
    assert store.roster.people == ["sub-100", "sub-102"]
    assert "sub-101" in store.exclusions[0][0]
    expected = gv.features(model, cohort)
    assert expected["participant_id"].tolist() == store.roster.people
    np.testing.assert_allclose(gv.encode(store, model)["mean"], expected.iloc[:, 1:], atol=1e-4)
    with pytest.raises(RecipeError, match="smooth_mm"):
        gv.prepare(cohort, tmp_path / "other", settings={"prepare.smooth_mm": 0}, like=model)
    unchecked = gv.prepare(cohort, tmp_path / "unchecked", model.recipe, like=model.space)
    with pytest.raises(ScanError, match="sub-101"):
        gv.encode(unchecked, model)


@pytest.mark.parametrize("command", [gv.encode, lambda store, model: gv.features(model, store)])
def test_a_store_with_another_preparation_is_refused(
    model_directory, model, scans, tmp_path, command
):
    smoothed = gv.load_model(model_directory)
    store = gv.prepare(make_cohort(tmp_path, [make_scan(80)]), tmp_path / "a", like=smoothed.space)
    with pytest.raises(CohortError, match=r"prepare.smooth_mm=0.0 \(the model's: 3.0\)"):
        command(store, smoothed)
    cohort = gv.read_cohort(scans, where="age > 75")
    store = gv.prepare(cohort, tmp_path / "b", settings={"clean.detrend": False}, like=model.space)
    with pytest.raises(CohortError, match=r"clean\.detrend=False"):
        command(store, model)


def test_a_saved_contract_names_no_participant_or_path(model_directory):
    contract = gv.load_model(model_directory).contract
    saved = json.dumps([contract.to_saved().model_dump(), contract.recipe.model_dump()])
    assert "sub-" not in saved
    assert str(model_directory.parent) not in saved


def make_table(name, cells):
    ids = [f"p{index}" for index in range(len(cells))]
    return pd.DataFrame({"participant_id": ids, name: cells}, dtype="string")


def fit_numeric_column(name, unit, values):
    table = make_table(name, [f"{value} {unit}".strip() for value in values])
    return ColumnContract.fit(table, name, (), np.array(values, float))


@pytest.mark.parametrize(
    ("name", "unit", "values", "cells", "expected"),
    [
        ("age", "years", [20, 80], ["360 months", "720 months"], [30, 60]),
        ("age", "", [20, 80], ["360 mo", "60 years"], [30, 60]),
        ("age", "months", [6, 30], ["1 y", "2 y"], [12, 24]),
        ("age", "", [6, 30], ["12 months", "24 months"], [12, 24]),
        ("age_months", "", [100, 200], ["10 years", "15 years"], [120, 180]),
        ("weight", "kg", [50, 90], ["60", "70"], [60, 70]),
    ],
)
def test_numeric_values_are_converted_when_the_unit_is_unambiguous(
    name, unit, values, cells, expected
):
    column = fit_numeric_column(name, unit, values).read(make_table(name, cells))
    np.testing.assert_allclose(column.values, expected)
    assert column.rejection_reasons == ["", ""]


@pytest.mark.parametrize(
    ("name", "unit", "values", "cells"),
    [
        ("age", "", [20, 80], ["360", "480", "720"]),
        ("age", "", [240, 900], ["30", "40", "50"]),
        ("age", "", [1, 60], ["24 months", "36 months"]),
        ("height", "cm", [150, 190], ["1600 mm", "1700 mm"]),
    ],
)
def test_numeric_values_with_an_ambiguous_unit_are_rejected(name, unit, values, cells):
    with pytest.raises(CohortError, match="units may differ"):
        fit_numeric_column(name, unit, values).read(make_table(name, cells))


def test_out_of_range_value_is_rejected_and_missing_value_is_accepted():
    column = fit_numeric_column("age", "", [20, 50]).read(make_table("age", ["52", "70", None]))
    np.testing.assert_array_equal(column.values, [52, 70, np.nan])
    assert list(map(bool, column.rejection_reasons)) == [False, True, False]


def test_shifted_class_codes_are_refused_but_new_classes_and_sites_are_not():
    sex = ColumnContract(name="sex", classes=("0", "1"))
    with pytest.raises(CohortError, match="'sex' has the codes 1, 2"):
        sex.read(make_table("sex", ["1", "2"]))
    column = sex.read(make_table("sex", ["1.0", "0", "2"]))
    np.testing.assert_array_equal(column.values, [1, 0, np.nan])
    assert list(map(bool, column.rejection_reasons)) == [False, False, True]
    site = ColumnContract(name="site", classes=("1", "2"), is_open=True)
    np.testing.assert_array_equal(site.read(make_table("site", ["2", "3"])).values, [1, np.nan])
