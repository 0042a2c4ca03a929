"""Smoothness, lesion volume and near-identical scans, as measured from a store's voxels."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import gpuvae as gv
from gpuvae.store.duplicates import find_duplicate_sets
from tests.support import MINIMAL_SETTINGS, get_primary_row, make_brain, make_cohort


def prepare_design(directory, scans):
    store = gv.prepare(make_cohort(directory, scans), directory / "store")
    return store.roster.build_design(store.recipe)


@pytest.mark.parametrize("sigma", [0.5, (0, 0, 0.7)])
def test_smoothness_separates_blurred_scans_and_ignores_scale(tmp_path, sigma):
    scans = [make_brain((16, 18, 14), seed=seed) * (1 + seed) for seed in range(8)]
    scans[4:] = [gaussian_filter(scan, sigma) for scan in scans[4:]]
    smoothness = prepare_design(tmp_path, scans).scans["smoothness"]
    assert smoothness[4:].min() - smoothness[:4].max() > np.ptp(smoothness[:4])


def test_frame_smoothness_detects_blurred_fluctuations_with_identical_mean_images(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, (6, 10, 12, 9, 12))
    noise[3:] = gaussian_filter(noise[3:], (0, 0.7, 0.7, 0.7, 0))
    scans = [make_brain()[..., None] * (1 + series) for series in noise]
    smoothness = prepare_design(tmp_path, scans).scans["frame smoothness"]
    assert smoothness[3:].min() > 1.2 * smoothness[:3].max()


def test_sparse_maps_report_lesion_volume_and_group_near_duplicates(tmp_path):
    masks = np.zeros((9, 16, 16, 16))
    for index, mask in enumerate(masks[:8]):
        x, y, z = 8 * np.array(np.unravel_index(index, (2, 2, 2)))
        mask[x : x + 5, y : y + 5, z : z + 1 + index % 5] = 1
    masks[8] = masks[4]
    masks[8, 8, 0, 0] = 0
    design = prepare_design(tmp_path, list(masks))
    np.testing.assert_allclose(design.scans["lesion volume"], masks.sum(axis=(1, 2, 3)) * 0.4**3)
    assert [confound.name for confound in design.get_confounds()] == ["lesion volume"]
    assert design.duplicate_sets == [["sub-004", "sub-008"]]


def test_rescaled_noisy_rescans_are_grouped_without_a_group_column(tmp_path):
    rng = np.random.default_rng(0)
    scans = [make_brain((14, 16, 12), seed=seed) for seed in [*range(14), 0, 0, 5]]
    scans = [rng.uniform(1, 3) * scan * rng.normal(1, 0.01, scan.shape) for scan in scans]
    design = prepare_design(tmp_path, scans)
    assert design.duplicate_sets == [["sub-000", "sub-014", "sub-015"], ["sub-005", "sub-016"]]
    assert len(set(design.group_ids.values())) == 14


def test_participants_who_share_only_age_and_sex_are_not_duplicates(store):
    assert store.roster.build_design(store.recipe).duplicate_sets == []


def test_duplicates_are_detected_despite_a_strong_site_effect():
    rng = np.random.default_rng(0)
    subjects = np.r_[0:57, 0, 1, 2]
    site_effects = rng.normal(0, 1.5, (2, 1000))[subjects % 2]
    signatures = (
        rng.normal(size=(57, 1000))[subjects] + site_effects + rng.normal(0, 0.5, (60, 1000))
    )
    np.testing.assert_array_equal(find_duplicate_sets(signatures), subjects)


def test_repeated_scans_of_one_participant_form_one_duplicate_set():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(4), 15)
    signatures = rng.normal(size=(4, 1000))[subjects] + rng.normal(0, 0.2, (60, 1000))
    np.testing.assert_array_equal(find_duplicate_sets(signatures), subjects)


def test_blur_is_not_reported_as_predicted_unless_smoothness_confound_is_excluded(tmp_path):
    is_blurred = np.arange(40) % 2
    is_inside = make_brain() > 0
    scans = [
        is_inside * gaussian_filter(make_brain(seed=n), 0.6 * is_blurred[n]) for n in range(40)
    ]
    cohort = make_cohort(tmp_path, scans, dx=is_blurred)
    verdicts = []
    for excluded in ([], ["smoothness"]):
        settings = MINIMAL_SETTINGS | {
            "probe.not_confounds": excluded,
            "baselines.models": "confounds",
        }
        run = gv.run(cohort, tmp_path / "run", "dx", settings=settings, device="cpu")
        assert get_primary_row(run.scores, "dx", "auc")["value"] > 0.9
        verdicts.append(run.table("verdicts")["verdict"][0])
    assert verdicts[0] in ("inseparable", "confounded")
    assert verdicts[1] == "predicted"
