"""A quick, seeded sample of `python -m benchmarks.calibration`, and oracles for its parts."""

import numpy as np
import pytest
import torch
from nilearn.mass_univariate import permuted_ols
from scipy.stats import binom, kstest
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_limits

from benchmarks.calibration import (
    build_holdout_evaluators,
    build_study,
    measure_rates,
    score_predictions,
)
from benchmarks.designs import EFFECT_DESIGNS, NULL_DESIGNS
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.cross_validation import NamedFeatures
from gpuvae.evaluation.permutation_tests import (
    PermutationScheme,
    apply_holm_correction,
    draw_permutations,
    draw_signs,
)
from gpuvae.evaluation.voxelwise import Contrast, compute_corrected_p_values, compute_difference_map
from gpuvae.metrics import METRICS

DATASET_COUNT = 40


@pytest.fixture(autouse=True)
def _limit_to_one_thread():
    with threadpool_limits(1):  # the matrices are too small to benefit from multithreading
        yield


@pytest.mark.parametrize(
    "name",
    [
        "A rare class, 5 of 100",
        "A small cohort, 10 of 20",
        "A log-normal measure",
        "Folds stratified by the target",
        "Motion, logarithmic",
        "Relatives",
        "Before and after",
        "Noisier patients",
        "SVM, two equal classes",
    ],
)
def test_null_designs_control_false_positive_rate_and_ci_coverage(name):
    actual = measure_rates(name, NULL_DESIGNS[name], DATASET_COUNT)
    max_error_rate = binom.ppf(0.998, DATASET_COUNT, 0.05) / DATASET_COUNT
    assert max(actual["Scores"][""], actual["Maps"][""]) <= max_error_rate
    for column in ("Intervals", "Paired", "Adjusted"):
        assert np.mean(list(actual[column].values()) or [1]) >= 1 - max_error_rate, column


@pytest.mark.parametrize(
    "name",
    ["Older patients", "Lesion volume", "Repeats that only the scans show", "Sites and scanners"],
)
def test_inferred_confounds_and_groups_control_false_positive_rate(name):
    actual = measure_rates(name, NULL_DESIGNS[name], 20, findings_only=True)
    assert max(actual["Scores"][""], actual["Maps"][""]) <= binom.ppf(0.998, 20, 0.05) / 20


def test_true_effect_is_detected_after_confound_adjustment():
    name = "Two classes, beside sites and motion"
    assert measure_rates(name, EFFECT_DESIGNS[name], DATASET_COUNT)["Scores"][""] > 0.5


def test_site_adjustment_gives_uniform_p_values_and_chance_auc():
    rng, p_values, aucs = np.random.default_rng(0), [], {False: [], True: []}
    for seed in range(100):
        data = NULL_DESIGNS["Unbalanced sites"](rng)
        study = build_study(data, seed)
        features = NamedFeatures("vae", "made_up", {"all": data.features}, {})
        for adjust, auc_values in aucs.items():
            fold_predictions = [
                evaluator.fit("ridge", features, adjust=adjust, permute=True)[0][0]
                for evaluator in build_holdout_evaluators(study)
            ]
            pooled, _ = score_predictions(study, data, fold_predictions)
            auc_values.append(pooled.estimate_metric(METRICS["auc"]).value)
        p_values.append(pooled.compute_p_value())
    assert kstest(p_values - rng.uniform(0, 0.01, 100), "uniform").pvalue > 0.01
    assert np.mean(aucs[False]) > 0.55
    assert np.mean(aucs[True]) == pytest.approx(0.5, abs=0.03)


def test_permutations_preserve_strata_and_groups():
    site, family = np.repeat([0, 1], 6), np.array([0, 0, 1, 1, 2, 3, 4, 4, 5, 5, 6, 7])
    permuted = draw_permutations(site, family, 50, seed=0)
    assert permuted[0].tolist() == list(range(12))
    assert (np.sort(permuted) == np.arange(12)).all()
    assert (site[permuted] == site).all()
    assert (family[permuted[:, 0]] == family[permuted[:, 1]]).all()
    assert set(permuted[:, 0]) == {0, 1, 2, 3}


def test_signs_are_flipped_only_for_groups_with_few_exchangeable_groups():
    family = np.r_[np.repeat(np.arange(6), 2), 6, 6, 6, 7]
    signs = draw_signs(np.zeros(16, int), family, 50, seed=0)
    assert (signs[0] == 1).all()
    assert (signs[:, family != 6] == 1).all()
    assert set(signs[:, family == 6].sum(axis=1)) == {-3, 3}


def test_holm_matches_a_worked_example():
    np.testing.assert_allclose(
        apply_holm_correction(np.array([0.01, 0.04, 0.03, 0.005])), [0.03, 0.06, 0.06, 0.02]
    )


def test_difference_maps_match_least_squares_and_nilearn_permuted_ols():
    rng, participant_ids = np.random.default_rng(0), tuple(map(str, range(150)))
    site = rng.integers(3, size=150)
    values = rng.normal(size=150) + site
    maps = (
        rng.normal(size=(150, 40)) + np.outer(values, np.linspace(0, 0.5, 40)) - 3 * site[:, None]
    )
    sites = Variable("site", participant_ids, site * 1.0, tuple("abc"), 0)
    scheme = PermutationScheme(
        participant_ids, values, 0, [sites], np.arange(150), 0 * site, seed=0
    )
    actual = compute_difference_map(torch.from_numpy(maps), Contrast.build_all(scheme, 1999)[0])
    site_dummies = np.eye(3)[site][:, 1:]
    slopes = LinearRegression().fit(np.c_[values, site_dummies], maps).coef_[:, 0]
    np.testing.assert_allclose(actual.values, 2 * values.std() * slopes, atol=1e-8)
    oracle = permuted_ols(
        values[:, None], maps, site_dummies, n_perm=1999, random_state=0, verbose=0
    )
    expected = 10 ** -oracle["logp_max_t"][0] <= 0.05
    assert 10 < expected.sum() < 30
    assert ((compute_corrected_p_values([actual])[0] <= 0.05) == expected).mean() >= 0.9
