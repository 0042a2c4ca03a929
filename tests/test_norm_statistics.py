"""A norm's estimators against independent oracles, and the samples that it accepts."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from sklearn.linear_model import Ridge

from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.config.recipe import load_recipe
from gpuvae.errors import CohortError
from gpuvae.normative.bounding_box import BoundingBox
from gpuvae.normative.dataset import SampleDataset
from gpuvae.normative.group_statistics import compute_excess_p_value
from gpuvae.normative.reference import select_local_controls, select_reference
from gpuvae.normative.regression import fit_weighted_ridge
from gpuvae.normative.samples import Samples
from gpuvae.normative.scores import ScoreModel, compute_p_values
from gpuvae.normative.site_effects import (
    IntensityCorrection,
    compute_length_scales,
    equalize_site_variance,
    fit_length_exponent,
)

BOX = BoundingBox(np.ones((8, 8, 8), bool), torch.device("cpu"))


def build_samples(site_indices, is_reference, frame_counts=1, participant_ids=None, group_ids=None):
    site_indices, is_reference, frames = np.broadcast_arrays(
        site_indices, is_reference, frame_counts
    )
    ids = np.arange(len(site_indices)) if participant_ids is None else participant_ids
    design = np.eye(site_indices.max() + 1)[site_indices]
    group_ids = ids if group_ids is None else group_ids
    return Samples(design, site_indices, frames, ids, group_ids, is_reference)


def build_dataset(frame_counts=1, **columns):
    table = pd.DataFrame(columns)
    table.insert(0, "participant_id", [f"sub-{index:03d}" for index in table.index])
    scans = pd.DataFrame({"person": table["participant_id"], "visit": 0, "frames": frame_counts})
    scan_table = build_scan_table(scans.to_dict("records"))
    return SampleDataset(StudyDesign(table.astype("string"), scan_table, load_recipe()))


def get_rejection_reasons(reference_count, **columns):
    dataset = build_dataset(**columns)
    is_selected = np.arange(len(dataset.table)) < reference_count
    return select_reference(dataset, is_selected).design.rejection_reasons


def test_held_out_residuals_match_ridge_refitted_without_the_family():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(30, 2))
    images = rng.normal(size=(30, 5)) + covariates[:, :1]
    participant_ids = np.r_[0, np.arange(29)]  # participant 0 has two visits
    is_reference = np.arange(30) != 3  # a relative of participant 0
    family_ids = np.where(participant_ids <= 2, 0, participant_ids)
    samples = build_samples(0, is_reference, 1, participant_ids, family_ids)
    design, penalties = np.c_[np.ones(30), covariates], np.array([0.0, 4, 4])
    slopes, _, residuals = fit_weighted_ridge(torch.tensor(images), design, penalties, samples)
    weights = np.r_[0.5, 0.5, 1, 0, np.ones(26)]
    np.testing.assert_allclose(slopes[1:].T, Ridge(4).fit(covariates, images, weights).coef_)
    errors = images[:4] - Ridge(4).fit(covariates[4:], images[4:]).predict(covariates[:4])
    covariance = np.linalg.inv(design[4:].T @ design[4:] + np.diag(penalties))
    leverages = np.diag(design[:4] @ covariance @ design[:4].T)
    np.testing.assert_allclose(residuals[:4], errors / np.sqrt(1 + leverages[:, None]))


def test_noisier_site_gets_unit_variance():
    sites = np.arange(80) % 2
    z_scores = torch.tensor(
        np.random.default_rng(0).normal(size=(80, 512)) * (1 + sites[:, None])
    ).float()
    scales = equalize_site_variance(z_scores, build_samples(sites, np.arange(80) < 40), BOX)
    np.testing.assert_allclose(scales.mean(dim=1), [1, 2], rtol=0.03)
    np.testing.assert_allclose(z_scores.view(2, 20, 2, -1).std(dim=(1, 3)), 1, rtol=0.03)


def test_site_variance_excludes_the_sample_that_it_scales():
    z = torch.ones(10, 512)
    z[0] = 5
    equalize_site_variance(z, build_samples(0, np.ones(10, bool)), BOX)
    np.testing.assert_allclose(z[0], 5, rtol=1e-4)


def test_intensity_correction_inverts_gain_and_contrast():
    target = torch.tensor(np.random.default_rng(0).uniform(0.4, 1.6, (1, 512))).float()
    images = (3 * target**1.4).expand(10, -1)
    samples = build_samples(0, np.ones(10, bool))
    correction = IntensityCorrection.fit(images, target, torch.tensor(0.05), samples, BOX)
    np.testing.assert_allclose(
        correction.apply(images, samples.site_indices)[:1], target, atol=0.02
    )
    assert IntensityCorrection.fit(images, target - 1, torch.tensor(0.05), samples, BOX) is None


@pytest.mark.parametrize("exponent", [0, -0.5])
def test_scan_length_scales_match_reference_group_noise(exponent):
    frame_counts = np.resize([50, 100, 200], 30)
    noise = np.random.default_rng(0).normal(size=(30, 512)) * frame_counts[:, None] ** float(
        exponent
    )
    actual = fit_length_exponent(torch.tensor(noise), build_samples(0, True, frame_counts))
    scales = compute_length_scales(np.array([40, 100, 400]), np.tile([50, 200], (3, 1)), actual)
    np.testing.assert_allclose(scales[:, 0], [1.25**0.5, 2**exponent, 4**exponent], rtol=0.03)


@pytest.mark.parametrize("site_size", [4, 10])
def test_false_positive_rate_holds_at_a_small_site_with_shifted_statistics(site_size):
    rng = np.random.default_rng(0)
    sites = np.r_[np.zeros(60 - site_size, int), np.ones(200 + site_size, int)]
    samples = build_samples(sites, np.arange(260) < 60)
    rates = []
    for _ in range(30):
        statistics = rng.normal(size=(260, 4)) + 3 * sites[:, None]
        scores = ScoreModel.fit(statistics, samples)[1].max(axis=1)
        rates.append((compute_p_values(scores, np.empty(0), samples)[60:] <= 0.05).mean())
    assert 0.02 < np.mean(rates) < 0.07


def test_one_outlier_in_the_reference_group_does_not_lower_other_scores():
    statistics = np.random.default_rng(0).normal(size=(31, 4))
    statistics[-1, 0] = 6
    samples = build_samples(0, np.arange(31) < 30)
    expected = ScoreModel.fit(statistics, samples)[1][-1]
    statistics[0] = 100
    np.testing.assert_allclose(ScoreModel.fit(statistics, samples)[1][-1], expected, atol=0.5)


def test_excess_test_accounts_for_sampling_error_of_few_local_controls():
    p_values, sites = np.r_[np.zeros(15), np.ones(85)], np.zeros(100, int)
    large_sample_p_value = compute_excess_p_value(p_values, sites, np.array([10**6, 10]))
    assert large_sample_p_value == pytest.approx(binom.sf(14, 100, 0.05), rel=1e-2)
    assert compute_excess_p_value(p_values, sites + 1, np.array([10**6, 10])) > 0.05


def test_site_with_few_reference_participants_is_withheld():
    reasons = get_rejection_reasons(
        27, site=["A"] * 20 + ["B"] * 4 + ["C"] * 3 + ["A", "B", "C", "D", None]
    )
    assert (reasons != "").tolist() == [False] * 24 + [True] * 3 + [False] * 2 + [True] * 3
    assert "fewer than 4" in reasons[-3]
    assert reasons[-1] == "site is missing"


def test_every_equipment_column_defines_the_site():
    scanners = ["Trio"] * 10 + ["Prisma"] * 10 + ["Trio", "Prisma", "Skyra"]
    reasons = get_rejection_reasons(20, site=["A"] * 10 + ["B"] * 10 + ["A"] * 3, scanner=scanners)
    assert (reasons != "").tolist() == [False] * 21 + [True] * 2
    assert "site and scanner" in reasons[-1]


def test_missing_scanner_is_a_separate_level_within_its_site():
    scanners = ["Trio"] * 10 + [None] * 11 + ["Skyra"]
    reasons = get_rejection_reasons(20, site=["A"] * 10 + ["B"] * 12, scanner=scanners)
    assert (reasons != "").tolist() == [False] * 21 + [True]


def test_scans_with_atypical_length_for_their_site_are_withheld():
    frame_counts = [60] * 10 + [200] * 10 + [50, 30, 200, 60]
    reasons = get_rejection_reasons(
        20, frame_counts=frame_counts, site=["A"] * 10 + ["B"] * 10 + ["A", "A", "A", "B"]
    )
    assert (reasons[20:] != "").tolist() == [False, True, True, True]
    assert "30 frames" in reasons[21]


def test_reference_excludes_missing_ages_and_high_leverage_rows():
    dataset = build_dataset(age=[*np.linspace(20, 40, 25), None, 90])
    reference = select_reference(dataset, np.ones(27, bool))
    assert reference.is_member.tolist() == [True] * 25 + [False] * 2
    assert reference.design.rejection_reasons[-2] == "age is missing"
    assert "outside the reference group's range, 20 to 40" in reference.design.rejection_reasons[-1]


def test_too_small_reference_group_error_lists_exclusions():
    with pytest.raises(CohortError, match=r"gives 18 .* Excluded \(4\): age is missing"):
        get_rejection_reasons(22, age=[*range(20, 38), *[None] * 4])


def test_adaptation_requires_ten_controls_per_site():
    covariates = select_reference(build_dataset(site=["A"] * 20), np.ones(20, bool)).covariates
    dataset = build_dataset(site=["B"] * 10 + ["C"] * 9)
    local_controls = select_local_controls(dataset, np.ones(19, bool), covariates)
    assert local_controls.is_member.tolist() == [True] * 10 + [False] * 9
