"""The combined model of scans and confounds, scores within sites, and the verdict's score gate."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.added_value import measure_rates
from benchmarks.calibration import build_study
from benchmarks.designs import SimulatedData
from gpuvae.evaluation.added_value import predict_from_scans_and_confounds
from gpuvae.evaluation.cross_validation import FoldEvaluator, NamedFeatures
from gpuvae.evaluation.out_of_fold import FoldPredictions, OutOfFoldPredictions, PredictionKey
from gpuvae.evaluation.table_baselines import predict_from_confounds
from gpuvae.evaluation.verdicts import build_verdict_table
from gpuvae.metrics import METRICS, compute_metric
from gpuvae.reporting.summaries import describe_test_verdict
from gpuvae.runtime.backend import select_backend

KEY = PredictionKey("y", "vae", "simulated", "ridge")


@pytest.fixture(autouse=True)
def _limit_to_one_thread():
    with threadpool_limits(1):  # the matrices are too small to benefit from multithreading
        yield


def build_site_study(labels, sites, class_count=0, seed=0):
    """Return a study of `labels`, whose only confound is `sites`."""
    data = SimulatedData(labels * 1.0, np.zeros((len(labels), 1)), class_count, {"site": sites})
    return build_study(data, seed, holdout_count=0)


def combine_in_first_fold(study, scores):
    """Return the training rows, the test rows and their combined predictions from `scores`."""
    (target,), fold = study.targets, study.folds[0]
    train, test = map(target.get_indices, study.split_sample_ids(target, fold))
    held_out = np.arange(len(train)), scores[train]
    result = predict_from_scans_and_confounds(study, fold, target, KEY, held_out, scores[test])
    return train, test, result.predicted[:, 0]


def test_combined_model_matches_least_squares_in_a_large_sample():
    rng = np.random.default_rng(0)
    sites = rng.integers(3, size=2000)
    scores = rng.normal(sites)[:, None]
    labels = rng.normal(0.6 * scores[:, 0] - 2 * sites)
    train, test, actual = combine_in_first_fold(build_site_study(labels, sites), scores)
    columns = np.c_[scores, np.eye(3)[sites]]
    expected = LinearRegression().fit(columns[train], labels[train]).predict(columns[test])
    np.testing.assert_allclose(actual[:, 0], expected, atol=0.02)


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("slope", [0, -1])
def test_constant_or_anticorrelated_scores_give_the_confounds_only_model(class_count, slope):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count or 50, size=90)
    study = build_site_study(labels, rng.integers(3, size=90), class_count)
    scores = slope * (np.eye(3)[labels] if class_count == 3 else labels[:, None] * 1.0)
    expected = predict_from_confounds(study, study.folds[0], study.targets[0]).predicted[:, 0]
    np.testing.assert_array_equal(combine_in_first_fold(study, scores)[2], expected)


@pytest.mark.parametrize(("probe", "class_count"), [("ridge", 0), ("ridge", 3), ("msvm", 2)])
def test_combined_predictions_do_not_depend_on_test_labels(probe, class_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count or 50, size=90)
    features = rng.normal(size=(90, 8)) + np.outer(labels / labels.std(), rng.normal(size=8))
    named_features = NamedFeatures("vae", "simulated", {"all": features.astype(np.float32)}, {})
    study = build_site_study(labels, rng.integers(3, size=90), class_count)
    (target,), fold = study.targets, study.folds[0]

    def predict_combined(values):
        changed = replace(study, targets=(replace(target, values=values),))
        evaluator = FoldEvaluator(changed, fold, select_backend("cpu"))
        return evaluator.fit(probe, named_features, combine=True)[0][-1]

    values = target.values.copy()
    test = target.get_indices(list(fold.test))
    values[test] = rng.permutation(values[test])
    expected = predict_combined(target.values)
    assert expected.row.probe == f"{probe}_with_confounds"
    assert len(np.unique(expected.predicted)) >= len(test)  # the scans got a weight
    np.testing.assert_array_equal(predict_combined(values).predicted, expected.predicted)


@pytest.mark.parametrize("name", ["Unbalanced sites", "features measure age precisely"])
def test_scans_that_carry_only_confounds_rarely_add_value(name):
    rates = measure_rates(f"No effect: {name}", 20)
    assert rates["Added value"] <= binom.ppf(0.998, 20, 0.05) / 20


def test_scans_that_carry_more_than_the_confounds_add_value():
    assert measure_rates("Effect: beyond age", 10)["Added value"] >= 0.8


def test_confounds_only_auc_is_one_half_within_every_site():
    rng = np.random.default_rng(0)
    sites = np.arange(200) % 4
    study = build_site_study(rng.random(200) < 0.2 + 0.2 * sites, sites, 2)
    (target,) = study.targets
    folds = [predict_from_confounds(study, fold, target) for fold in study.folds]
    rows = list(OutOfFoldPredictions(study, target, folds).build_site_rows())
    assert [row["value"] for row in rows] == pytest.approx([0.5] * 4)
    assert all(row["ci_low"] < 0.5 < row["ci_high"] for row in rows)


def test_weighted_auc_is_van_elterens_mean_of_scikit_learns_aucs():
    rng = np.random.default_rng(0)
    strata = np.repeat([0, 1, 2], [50, 8, 3])
    labels = np.r_[np.arange(58) % 3 == 0, 1, 1, 1]  # the last stratum has one class
    scores = rng.normal(labels)
    actual = compute_metric(
        METRICS["auc"], labels[None] * 1.0, scores[None, :, None], strata, weighted=True
    )
    masks = [strata == 0, strata == 1]
    aucs = [roc_auc_score(labels[mask], scores[mask]) for mask in masks]
    weights = [labels[mask].sum() * (1 - labels[mask]).sum() / (mask.sum() + 1) for mask in masks]
    assert actual.value[0] == pytest.approx(np.average(aucs, weights=weights))


def test_predictor_auc_ignores_offsets_between_fold_models():
    labels = np.r_[np.arange(40) < 30, np.arange(40) < 10]
    study = build_site_study(labels, np.zeros(80, int), 2)
    (target,) = study.targets
    ensembles = np.repeat([0, 1], 40)
    fold = FoldPredictions(KEY, 0, list(target.sample_ids), ensembles[:, None, None] * 1.0)
    predictions = OutOfFoldPredictions(study, target, [fold], ensembles)
    assert roc_auc_score(labels, ensembles) == 0.25
    assert next(predictions.build_score_rows())["value"] == 0.5
    assert predictions.score_subset(np.arange(20, 60))["value"] == 0.5


@pytest.mark.parametrize(("effect", "expected"), [(-0.2, "inconsistent"), (1.5, "predicted")])
def test_significant_test_is_a_finding_only_with_a_score_above_chance(effect, expected):
    rng = np.random.default_rng(0)
    study = build_site_study(np.arange(200) % 2, rng.integers(3, size=200), 2)
    (target,) = study.targets
    folds = [
        FoldPredictions(
            KEY,
            fold.index,
            list(fold.test),
            rng.normal(effect * target.get_values(list(fold.test)))[:, None, None],
        )
        for fold in study.folds
    ]
    table = build_verdict_table([OutOfFoldPredictions(study, target, folds)], [0.01], [None])
    assert table["verdict"].item() == expected
    sentence = describe_test_verdict(table.iloc[0].to_dict(), permutation_count=99)
    assert "p ≤ 0.01" in sentence
    assert ("nothing is claimed" in sentence) == (expected == "inconsistent")
