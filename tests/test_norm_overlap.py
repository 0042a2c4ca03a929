"""The test of overlap maps, and the intervals of the table by site."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest, hypergeom

from benchmarks.overlap_calibration import DESIGNS, IS_PLANTED, compute_p_map
from gpuvae.normative.group_statistics import estimate_proportion
from gpuvae.normative.overlap import compute_overlaps
from tests.test_norm_statistics import build_samples


def compare_with_reference(z, samples, permutation_count=199):
    groups = {"ill": ~samples.is_reference, "reference": samples.is_reference}
    return compute_overlaps({"mean": z}, samples, groups, permutation_count, seed=0)


def get_p_values(z, samples, permutation_count=199):
    return compare_with_reference(z, samples, permutation_count).maps["ill"]["mean"].p_values


@pytest.mark.parametrize("name", ["20 controls, 100 others", "six unbalanced sites", "families"])
def test_null_studies_seldom_have_a_finding(name):
    finding_count = sum(compute_p_map(DESIGNS[name], seed).min() <= 0.05 for seed in range(20))
    assert finding_count <= 2


def test_planted_overlap_is_found_only_in_its_voxels_and_direction():
    is_significant = compute_p_map(DESIGNS["planted in 50%"], seed=0) <= 0.05
    assert is_significant[1, IS_PLANTED].mean() > 0.5
    assert is_significant.sum() == is_significant[1, IS_PLANTED].sum()


def test_one_voxel_matches_fishers_exact_test():
    z = np.random.default_rng(0).uniform(-1, 1, (40, 1))
    z[[0, 30, 31, 32, 33]] += 4
    z[30:] += 0.9  # so that the rank test gives the smaller p-value
    p_values = get_p_values(z, build_samples(0, np.arange(40) < 30), 20_000)
    assert p_values[0, 0] == pytest.approx(hypergeom.sf(3, 40, 5, 10), rel=0.3)
    assert p_values[1, 0] > 0.5


def test_excess_that_a_site_explains_is_not_significant():
    sites = np.r_[np.zeros(36, int), np.ones(8, int), np.zeros(4, int), np.ones(32, int)]
    z = np.random.default_rng(0).normal(size=(80, 5)) + 3 * sites[:, None]
    samples = build_samples(sites, np.arange(80) < 44)
    assert get_p_values(z, samples).min() > 0.05
    assert get_p_values(z, build_samples(0, samples.is_reference)).min() <= 0.05


@pytest.mark.parametrize("field", ["group_ids", "participant_ids"])
def test_relatives_and_visits_are_not_independent_evidence(field):
    z = np.random.default_rng(0).normal(size=(20, 3))
    z[10:14, 0] = 5
    z, ids = z.repeat(5, axis=0), np.arange(20).repeat(5)
    samples = build_samples(0, ids < 10)
    assert get_p_values(z, samples)[0, 0] <= 0.05
    assert get_p_values(z, replace(samples, **{"group_ids": ids, field: ids}))[0, 0] > 0.05


@pytest.mark.parametrize(
    ("reference_count", "permutation_count", "expected"),
    [(0, 99, "no reference"), (26, 99, "fewer than 5"), (20, 0, "maps.permutations is 0")],
)
def test_untestable_group_has_a_reason_and_no_p_values(
    reference_count, permutation_count, expected
):
    samples = build_samples(0, np.arange(30) < reference_count)
    groups = {"ill": ~samples.is_reference}
    actual = compute_overlaps(
        {"mean": np.full((30, 4), 3.0)}, samples, groups, permutation_count, 0
    )
    assert expected in actual.untested_reasons["ill"]
    assert [name for name, _ in actual.maps["ill"]["mean"].list_maps()] == ["above", "below"]


def test_p_values_are_corrected_for_the_number_of_groups():
    z = np.random.default_rng(0).normal(size=(60, 4)) + 5 * (np.arange(60) >= 30)[:, None]
    samples = build_samples(0, np.arange(60) < 30)
    groups = {str(index): np.arange(60) // 10 == index for index in (3, 4, 5)}
    actual = compute_overlaps({"mean": z}, samples, groups, 20, 0)
    assert actual.permutation_count == 60
    assert actual.maps["3"]["mean"].p_values.min() == pytest.approx(3 / 61)


@pytest.mark.parametrize("count", [0, 3, 40])
def test_proportion_interval_matches_wilson_and_ignores_repeats(count):
    values, ids = np.arange(200) < count, np.arange(200)
    expected = binomtest(count, 200).proportion_ci(method="wilson")
    for repeats in (1, 3):
        actual = estimate_proportion(values.repeat(repeats), ids.repeat(repeats))
        np.testing.assert_allclose(actual, [count / 200, *expected], atol=1e-3)


def test_fraction_interval_covers_the_mean_of_skewed_fractions():
    draws = np.random.default_rng(0).beta(2, 38, (300, 12))
    bounds = np.array([estimate_proportion(row, np.arange(12))[1:] for row in draws])
    assert 0.92 < ((bounds[:, 0] < 0.05) & (bounds[:, 1] > 0.05)).mean() < 0.995
    assert np.isnan(estimate_proportion(draws[0], np.zeros(12))[1:]).all()
