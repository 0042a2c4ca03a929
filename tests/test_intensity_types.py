"""Intensity types: their inference, normalisation and masks."""

from dataclasses import replace

import numpy as np
import pytest

import gpuvae as gv
from gpuvae.errors import ScanError
from tests.support import make_affine, make_brain, prepare_store, save_scan

BRAIN_MASK = make_brain() > 0
SETTINGS = {"train.max_steps": 2, "train.precision": "float32"}


def make_store(directory, name, scans, settings=()):
    for n, scan in enumerate(scans):
        save_scan(directory / name.format(n + 1), scan.astype(np.float32), make_affine(12))
    return prepare_store(directory, directory / "store", settings)


def make_z_map(seed):
    return BRAIN_MASK * np.random.default_rng(seed).normal(0.8, 1, BRAIN_MASK.shape)


@pytest.mark.parametrize(
    ("name", "scan", "settings", "intensity_type"),
    [
        ("sub-{}_T1w.nii", make_brain() / 1000, {}, "scanner"),
        ("sub-{}_image.nii", make_brain(), {}, "scanner"),
        ("sub-{}_image.nii", make_brain() / 1500, {}, "measured"),
        ("sub-{}_image.nii", 30 * make_z_map(0), {}, "measured"),
        ("smwp2sub-{}_T1w.nii", make_brain() / 6, {}, "measured"),
        ("sub-{}_cbf.nii", make_brain() / 20, {}, "measured"),
        ("sub-{}_T1w.nii", make_brain(), {"prepare.values": "measured"}, "measured"),
        ("sub-{}_cbf.nii", make_brain() / 20, {"prepare.values": "scanner"}, "scanner"),
    ],
)
def test_only_measured_maps_skip_global_normalisation(
    tmp_path, name, scan, settings, intensity_type
):
    store = make_store(
        tmp_path, name, [scan, 0.8 * scan, np.roll(scan, 1, 0) * BRAIN_MASK], settings
    )
    gv.train(store, tmp_path / "model", settings=SETTINGS)
    model = gv.load_model(tmp_path / "model", "cpu")
    assert model.recipe.prepare.values == intensity_type
    original_latents, scaled_latents, _ = gv.encode(store, model, device="cpu")["mean"]
    assert np.allclose(original_latents, scaled_latents, atol=1e-3) == (intensity_type == "scanner")


def test_measured_map_in_different_units_is_rejected(tmp_path):
    with pytest.raises(ScanError, match=r"mwp13\.nii.*other units"):
        make_store(
            tmp_path, "mwp1{}.nii", [make_brain() / 1300, make_brain() / 1400, make_brain() / 5]
        )


@pytest.mark.parametrize("is_graded", [False, True])
def test_sparse_map_mask_is_the_union_of_nonzero_voxels(tmp_path, is_graded):
    lesions = np.zeros((6, *BRAIN_MASK.shape))
    for n, (x, y) in enumerate([(1, 1), (6, 8), (2, 7), (5, 2)]):  # the last two maps are empty
        lesions[n, x : x + 2, y : y + 3, 3:5] = 1
    lesions *= np.random.default_rng(0).uniform(0.5, 1, lesions.shape) if is_graded else 1
    store = make_store(tmp_path, "sub-{}_damage.nii", lesions)
    assert (store.recipe.prepare.values, len(store.scans)) == ("sparse", 6)
    np.testing.assert_array_equal(store.space.mask, lesions.any(axis=0))
    assert store.roster.find_exact_duplicates() == []


def test_signed_map_mask_has_no_holes(tmp_path):
    np.testing.assert_array_equal(
        make_store(tmp_path, "t{}x.nii", [make_z_map(1)]).space.mask, BRAIN_MASK
    )


@pytest.mark.parametrize("background", [-1024, 1, 3000])
def test_constant_background_is_excluded_from_the_mask(tmp_path, background):
    scans = [np.where(BRAIN_MASK, make_brain(seed=n), background) for n in range(3)]
    np.testing.assert_array_equal(
        make_store(tmp_path, "sub-{}_ct.nii", scans).space.mask, BRAIN_MASK
    )


@pytest.mark.parametrize("offset", [0, 100])
def test_demeaned_series_have_no_mean_view(tmp_path, offset):
    series = [make_brain(frames=15, seed=n) for n in range(3)]
    demeaned = [scan - scan.mean(axis=3, keepdims=True) + offset * (scan > 0) for scan in series]
    store = make_store(tmp_path, "sub-{}_bold.nii", demeaned)
    assert list(gv.train(store, settings=SETTINGS).networks) == ["fluctuation"]
    with pytest.raises(gv.GpuvaeError, match="demeaned"):
        gv.train(store, settings=SETTINGS | {"model.views": "mean"})


def make_lesions():
    lesions = np.zeros((4, *BRAIN_MASK.shape))
    for index, (x, y) in enumerate([(2, 2), (5, 7), (3, 6)]):  # the last is blank
        lesions[index, x : x + 2, y : y + 3, 3:5] = 1
    return lesions


@pytest.mark.parametrize("labels", [(255, 1, 1, 1), (255,) * 4, (2, 7, 0.5, 1)])
@pytest.mark.parametrize("settings", [{}, {"prepare.voxel_mm": 18}])
def test_binary_masks_are_stored_identically_for_any_label_value(tmp_path, labels, settings):
    expected = make_store(tmp_path / "a", "sub-{}_roi.nii", make_lesions(), settings)
    labelled = make_lesions() * np.reshape(labels, (4, 1, 1, 1))
    actual = make_store(tmp_path / "b", "sub-{}_roi.nii", labelled, settings)
    np.testing.assert_array_equal(actual.means, expected.means)
    if not settings:
        np.testing.assert_array_equal(actual.means, make_lesions()[:, actual.space.mask])


@pytest.mark.parametrize(("is_binary", "expected"), [(True, 1), (False, 255)])
def test_new_masks_are_binarised_only_if_the_reference_space_is_binary(
    tmp_path, is_binary, expected
):
    store = make_store(tmp_path, "sub-{}_roi.nii", 255 * make_lesions())
    space = replace(store.space, is_binary=is_binary)
    assert (
        gv.prepare(gv.read_cohort(tmp_path), tmp_path / "new", like=space).means.max() == expected
    )


@pytest.mark.parametrize("is_graded", [False, True])
def test_a_brain_mask_does_not_make_lesion_maps_dense(tmp_path, is_graded):
    lesions = make_lesions() * (make_brain() / 1500 + 0.1 if is_graded else 1)
    for number in range(1, 5):
        save_scan(
            tmp_path / f"sub-{number}_desc-brain_mask.nii", BRAIN_MASK.astype("u1"), make_affine(12)
        )
    store = make_store(tmp_path, "sub-{}_label-L_roi.nii", lesions)
    np.testing.assert_array_equal(store.space.mask, lesions.any(axis=0))
