"""Probes and metrics against scikit-learn and closed forms, and `gv.probe`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.stats import multivariate_normal, pearsonr
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import gpuvae as gv
from gpuvae.errors import CohortError
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.matrix_logarithm import compute_log1p
from gpuvae.feature_extractors.mirrored import MirrorExtractor
from gpuvae.metrics import METRICS, compute_metric
from gpuvae.probes.knn import predict_knn
from gpuvae.probes.lstm import train_lstm
from gpuvae.probes.ridge import fit as ridge_fit
from gpuvae.probes.ridge import lanczos
from gpuvae.probes.ridge.fit import fit_ridge
from gpuvae.probes.ridge.kernels import NuisanceRegressor, ResidualKernels, compute_kernel
from gpuvae.probes.ridge.marginal_likelihood import PENALTIES
from gpuvae.probes.svm import predict_svm
from gpuvae.probes.tuning import ScanProblem, select_hyperparameter
from gpuvae.runtime.backend import select_backend
from tests.support import MINIMAL_SETTINGS, get_primary_row

TRAIN, TEST = np.arange(40), np.arange(40, 60)


def make_regression(feature_count=25, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(2, 1, (60, feature_count))
    return features, 7 + features[:, :5].sum(axis=1) + rng.normal(size=60)


def fit_single_target(blocks, labels, confounds=None):
    return fit_ridge(blocks, TRAIN, TEST, [labels[TRAIN, None, None]], [confounds])[0]


@pytest.mark.parametrize("feature_count", [8, 100])
def test_ridge_matches_scikit_learn(feature_count):
    features, labels = make_regression(feature_count)
    fit = fit_single_target({"mean": features}, labels)
    ridge = Ridge(fit.penalty * features[TRAIN].var(axis=0).sum())
    expected = ridge.fit(features[TRAIN], labels[TRAIN]).predict(features[TEST])
    np.testing.assert_allclose(
        fit.centred_predictions[:, 0, 0] + labels[TRAIN].mean(), expected, atol=1e-6
    )
    np.testing.assert_allclose(
        fit.smoother @ labels[TRAIN], fit.centred_predictions[:, 0, 0], atol=1e-6
    )
    loo_residuals = labels[TRAIN] - cross_val_predict(
        ridge, features[TRAIN], labels[TRAIN], cv=LeaveOneOut()
    )
    np.testing.assert_allclose(fit.loo_residuals[:, 0], loo_residuals, atol=1e-6)


def test_selected_penalty_maximises_marginal_likelihood():
    features, labels = make_regression()
    contrasts = null_space(np.ones((1, 40))).T
    y, x = (
        contrasts @ labels[TRAIN],
        contrasts @ features[TRAIN] / features[TRAIN].var(axis=0).sum() ** 0.5,
    )

    def compute_log_likelihood(penalty):
        covariance = x @ x.T + penalty * np.eye(39)
        return multivariate_normal(
            cov=covariance * (y @ np.linalg.solve(covariance, y)) / 39
        ).logpdf(y)

    assert fit_single_target({"mean": features}, labels).penalty == max(
        PENALTIES, key=compute_log_likelihood
    )


def test_uninformative_view_gets_no_weight_and_constant_view_has_little_effect():
    features, labels = make_regression(8)
    assert fit_single_target(
        {"mean": make_regression(30, seed=1)[0], "raw": features}, labels
    ).mixture == {"raw": 1}
    without_constant, with_constant = (
        fit_single_target(blocks, labels).centred_predictions
        for blocks in ({"raw": features}, {"mean": features * 0 + 0.1, "raw": features})
    )
    np.testing.assert_allclose(with_constant, without_constant, atol=0.3)


def test_batched_permutation_fit_matches_separate_fit():
    features, labels = make_regression()
    shuffled = np.random.default_rng(0).permutation(labels)
    (batched_fit,) = fit_ridge(
        {"mean": features}, TRAIN, TEST, [np.c_[labels, shuffled][TRAIN, :, None]]
    )
    np.testing.assert_allclose(
        batched_fit.centred_predictions[:, 1:],
        fit_single_target({"mean": features}, shuffled).centred_predictions,
        atol=1e-9,
    )


def test_permutations_match_scikit_learn_at_every_penalty():
    rng, (features, labels) = np.random.default_rng(0), make_regression()
    blocks = {
        "mean": features.astype(np.float32),
        "raw": make_regression(9, 1)[0].astype(np.float32),
    }
    strengths = np.r_[1, np.linspace(0, 1, 15)]
    labellings = strengths * labels[:, None] + rng.normal(size=(60, 16)) * (1.1 - strengths)
    (batched_fit,) = fit_ridge(blocks, TRAIN, TEST, [labellings[TRAIN, :, None]])
    penalties = set()
    for index, permuted_labels in enumerate(labellings.T):
        separate_fit = fit_single_target(blocks, permuted_labels)
        scaled = np.hstack(
            [
                blocks[name] * (weight / blocks[name][TRAIN].var(0).sum()) ** 0.5
                for name, weight in separate_fit.mixture.items()
            ]
        )
        expected = (
            Ridge(separate_fit.penalty)
            .fit(scaled[TRAIN], permuted_labels[TRAIN])
            .predict(scaled[TEST])
        )
        actual = batched_fit.centred_predictions[:, index, 0] + permuted_labels[TRAIN].mean()
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        penalties.add(separate_fit.penalty)
    assert min(penalties) < 0.5 < 2 < max(penalties)


def test_lanczos_quadrature_matches_closed_form_marginal_likelihood():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 400)) / np.arange(1, 401) ** 0.5
    kernel = (features @ features.T / 6).astype(np.float32)
    columns = rng.normal(size=(600, 3)) * [1, 5, 0]
    start_vectors = np.r_[rng.choice([-1.0, 1.0], (16, 600)), columns.T]
    recurrence = lanczos._LanczosRecurrence({"only": 1.0}, start_vectors)
    kernels = SimpleNamespace(scales={"only": 1}, multiply=lambda _, vectors: vectors @ kernel)
    for _ in range(150):
        lanczos._advance_recurrences([recurrence], kernels)
    log_determinants, quadratic_forms = recurrence.estimate_cost_terms(16)
    systems = kernel + PENALTIES[5:, None, None] * np.eye(600)
    np.testing.assert_allclose(log_determinants[5:], np.linalg.slogdet(systems)[1], atol=25)
    expected = (columns * np.linalg.solve(systems, columns)).sum(axis=1)
    np.testing.assert_allclose(quadratic_forms[5:], expected, rtol=1e-3)


def test_large_sample_solver_matches_eigen_solver(monkeypatch):
    rng = np.random.default_rng(0)
    blocks = {name: rng.normal(size=(800, 300)) / np.arange(1, 301) ** 0.5 for name in "ab"}
    signal_a, signal_b = (block[:700] @ rng.normal(size=300) for block in blocks.values())
    signals = (signal_a + signal_b, signal_a + signal_b / 2, signal_b / 3, 9 * signal_a)
    labels = [(signal + rng.normal(size=700))[:, None, None] for signal in signals]
    blocks = {name: block.astype(np.float32) for name, block in blocks.items()}
    arguments = (blocks, np.arange(700), np.arange(700, 800), labels)
    eigen_fits = fit_ridge(*arguments)
    monkeypatch.setattr(ridge_fit, "_MAX_EIGEN_SAMPLES", 0)
    monkeypatch.setattr(ridge_fit, "tune_and_predict", None)
    for expected, actual in zip(eigen_fits, fit_ridge(*arguments), strict=True):
        assert (actual.mixture, actual.penalty) == (expected.mixture, expected.penalty)
        np.testing.assert_allclose(
            actual.centred_predictions,
            expected.centred_predictions,
            atol=0.01 * expected.centred_predictions.std(),
        )
    assert len({str(fit.mixture) for fit in eigen_fits}) == 4


def test_confounds_are_regressed_out_with_training_set_coefficients():
    (features, labels), confounds = make_regression(), make_regression(2, seed=3)[0]
    fit = fit_single_target({"mean": features}, labels, confounds)
    residuals = features - LinearRegression().fit(confounds[TRAIN], features[TRAIN]).predict(
        confounds
    )
    ridge = Ridge(fit.penalty * residuals[TRAIN].var(axis=0).sum()).fit(
        residuals[TRAIN], labels[TRAIN]
    )
    np.testing.assert_allclose(
        fit.centred_predictions[:, 0, 0], residuals[TEST] @ ridge.coef_, atol=1e-6
    )


@pytest.mark.parametrize("confound_strength", [0, 3, 1000])
def test_residual_kernel_matches_kernel_of_residual_features(confound_strength):
    features, confounds = make_regression(200)[0], make_regression(3, seed=3)[0]
    features += 50 + confound_strength * confounds @ make_regression(200, seed=4)[0][:3]
    blocks, rows = {"mean": features.astype(np.float32)}, np.arange(60)
    centred = compute_kernel(blocks["mean"], rows, NuisanceRegressor(np.zeros((60, 0)), 40))
    kernels = ResidualKernels(blocks, rows, {"mean": centred}, NuisanceRegressor(confounds, 40))
    residuals = features - LinearRegression().fit(confounds[TRAIN], features[TRAIN]).predict(
        confounds
    )
    expected = residuals @ residuals[TRAIN].T / residuals[TRAIN].var(axis=0).sum()
    np.testing.assert_allclose(kernels.mix({"mean": 1}, float), expected, atol=1e-3)


@pytest.mark.parametrize("max_eigen_samples", [1600, 0])
def test_shared_kernels_match_scikit_learn_for_each_confound_set(monkeypatch, max_eigen_samples):
    monkeypatch.setattr(ridge_fit, "_MAX_EIGEN_SAMPLES", max_eigen_samples)
    monkeypatch.setattr(ridge_fit, "_MAX_LOO_SAMPLES", 7)
    features, labels = make_regression()
    first, second = (make_regression(2, seed)[0] for seed in (3, 4))
    confound_sets, smoother_indices = [first, None, second, first], np.array([2, 11])
    fits = fit_ridge(
        {"mean": features.astype(np.float32)},
        TRAIN,
        TEST,
        [labels[TRAIN, None, None]] * 4,
        confound_sets,
        smoother_indices=smoother_indices,
    )
    for fit, confounds in zip(fits, confound_sets, strict=True):
        design = np.zeros((60, 1)) if confounds is None else confounds
        residuals = features - LinearRegression().fit(design[TRAIN], features[TRAIN]).predict(
            design
        )
        ridge = Ridge(fit.penalty * residuals[TRAIN].var(axis=0).sum())
        expected = residuals[TEST] @ ridge.fit(residuals[TRAIN], labels[TRAIN]).coef_
        np.testing.assert_allclose(fit.centred_predictions[:, 0, 0], expected, atol=1e-3)
        np.testing.assert_allclose(
            fit.smoother @ labels[TRAIN], expected[smoother_indices], atol=2e-3
        )
        weights = residuals[TRAIN].T @ fit.dual_coefficients[:, 0] * fit.block_factors["mean"]
        np.testing.assert_allclose(weights, ridge.coef_, atol=1e-3)
        if confounds is None:
            held_out = cross_val_predict(ridge, features[TRAIN], labels[TRAIN], cv=LeaveOneOut())
            np.testing.assert_allclose(
                fit.loo_residuals[:, 0], (labels[TRAIN] - held_out)[fit.loo_indices], atol=1e-3
            )


def test_large_sample_solver_finds_signal_below_dominant_factors(monkeypatch):
    rng = np.random.default_rng(0)
    weak = rng.normal(size=(700, 100))
    blocks = {
        "signal": np.c_[10 * rng.normal(size=(700, 30)), weak].astype(np.float32),
        "noise": rng.normal(size=(700, 200)).astype(np.float32),
    }
    labels = weak[:600].sum(axis=1) / 10 + rng.normal(0, 0.5, 600)
    arguments = (blocks, np.arange(600), np.arange(600, 700), [labels[:, None, None]])
    (expected,) = fit_ridge(*arguments)
    monkeypatch.setattr(ridge_fit, "_MAX_EIGEN_SAMPLES", 0)
    (actual,) = fit_ridge(*arguments)
    assert expected.penalty < 0.1
    assert (actual.mixture, actual.penalty) == (expected.mixture, expected.penalty)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-8)])
@pytest.mark.parametrize("rank", [1, 30])
def test_matrix_logarithm_matches_eigendecomposition(dtype, tolerance, rank):
    factors = np.random.default_rng(0).normal(size=(6, 20, rank)) / (20 * rank) ** 0.5
    traces = np.array([0, 0.01, 1, 20, 200, 1000])
    matrices = factors @ factors.swapaxes(1, 2) * traces[:, None, None]
    values, vectors = np.linalg.eigh(matrices)
    expected = vectors * np.log1p(values)[:, None] @ vectors.swapaxes(1, 2)
    actual = compute_log1p(matrices.astype(dtype))
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    np.testing.assert_array_equal(compute_log1p(matrices[3:4].astype(dtype)), actual[3:4])
    quotients = compute_log1p(matrices.astype(dtype), divide=True)
    np.testing.assert_allclose(quotients @ matrices, expected, atol=10 * tolerance)


def test_mirrored_features_match_their_definition():
    original, mirrored = np.random.default_rng(0).normal(3, 1, (2, 12, 1500)).astype(np.float32)
    original[:, 0] = mirrored[:, 0] = 2
    spans = np.c_[np.arange(12), np.ones(12, int)]
    extractor = MirrorExtractor.fit(ViewLatents(original, spans[2:9], mirrored), None)
    blocks = extractor(ViewLatents(original, spans, mirrored))
    symmetric = original + mirrored
    centre, std = symmetric[2:9].mean(axis=0), symmetric[2:9].std(axis=0) + 1e-20
    expected = std * np.tanh((symmetric - centre) / std)
    np.testing.assert_allclose(blocks["clipped"], expected, atol=1e-5)
    np.testing.assert_array_equal(blocks[""], symmetric)
    np.testing.assert_array_equal(blocks["asymmetry"], original - mirrored)


def test_lstm_is_reproducible_without_the_global_generator():
    features, labels = make_regression(12)
    series = features.reshape(60, 4, 3).astype(np.float32)
    problem = ScanProblem(series[TRAIN], series[TEST], labels[TRAIN], np.ones(40), TRAIN, 0)

    def predict_with_seeds(global_seed, seed):
        state = torch.manual_seed(global_seed).get_state()
        predicted = train_lstm(problem, None, select_backend("cpu"), 2, seed).predicted
        assert torch.equal(torch.get_rng_state(), state)
        return predicted.tolist()

    assert predict_with_seeds(1, 0) == predict_with_seeds(2, 0) != predict_with_seeds(1, 1)


def compute_metric_value(metric, observed, predicted):
    return METRICS[metric].compute(observed[None], predicted.reshape(1, len(observed), -1)).value[0]


@given(st.integers(0, 10_000))
def test_metrics_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    observed, predicted, scores = (
        rng.normal(size=30),
        rng.normal(size=30).round(1),
        rng.dirichlet([1] * 3, 30),
    )
    binary_labels, multiclass_labels = rng.permutation(30) % 5 < 2, rng.permutation(30) % 3
    for actual, expected in [
        (
            compute_metric_value("mae", observed, predicted),
            sklearn_metrics.mean_absolute_error(observed, predicted),
        ),
        (
            compute_metric_value("r2", observed, predicted),
            sklearn_metrics.r2_score(observed, predicted),
        ),
        (compute_metric_value("r", observed, predicted), pearsonr(observed, predicted)[0]),
        (
            compute_metric_value("auc", binary_labels, predicted),
            sklearn_metrics.roc_auc_score(binary_labels, predicted),
        ),
        (
            compute_metric_value("auc", multiclass_labels, scores),
            sklearn_metrics.roc_auc_score(multiclass_labels, scores, multi_class="ovr"),
        ),
        (
            compute_metric_value("sensitivity", binary_labels, predicted),
            sklearn_metrics.recall_score(binary_labels, predicted > 0),
        ),
        (
            compute_metric_value("specificity", binary_labels, predicted),
            sklearn_metrics.recall_score(~binary_labels, predicted <= 0),
        ),
        (
            compute_metric_value("balanced_accuracy", binary_labels, predicted),
            sklearn_metrics.balanced_accuracy_score(binary_labels, predicted > 0),
        ),
        (
            compute_metric_value("balanced_accuracy", multiclass_labels, scores),
            sklearn_metrics.balanced_accuracy_score(multiclass_labels, scores.argmax(1)),
        ),
    ]:
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("metric", METRICS)
def test_influences_match_the_jackknife(metric):
    rng = np.random.default_rng(0)
    observed = (
        rng.normal(size=200) if metric in ("mae", "r2", "r") else (rng.random(200) < 0.4) * 1.0
    )
    predicted = observed + rng.normal(-0.4, 1, 200)
    actual = METRICS[metric].compute(observed[None], predicted[None, :, None])
    jackknife_values = [
        compute_metric_value(metric, np.delete(observed, i), np.delete(predicted, i))
        for i in range(200)
    ]
    np.testing.assert_allclose(
        actual.influence,
        actual.value[0] - jackknife_values,
        atol=0.08 * np.abs(actual.influence).max(),
    )


def test_auc_is_averaged_within_folds_and_skips_single_class_folds():
    observed, fold_indices = np.array([[0.0, 1, 0, 1, 1, 1]]), np.array([0, 0, 1, 1, 2, 2])
    assert (
        compute_metric(
            METRICS["auc"], observed, np.array([[[10.0], [11], [1], [2], [0], [0]]]), fold_indices
        ).value[0]
        == 1
    )


def test_svm_and_knn_match_scikit_learn():
    features, values = make_regression(6)
    labels, backend = (values > np.quantile(values, 0.7)) * 1.0, select_backend("cpu")
    problem = ScanProblem(features[TRAIN], features[TEST], labels[TRAIN], np.ones(40), TRAIN, 2)
    svm = SVC(kernel="rbf", class_weight="balanced").fit(problem.train, problem.labels)
    train_scores = svm.decision_function(problem.train)
    midpoint = (
        train_scores[problem.labels == 0].mean() + train_scores[problem.labels == 1].mean()
    ) / 2
    expected = svm.decision_function(problem.test) - midpoint
    np.testing.assert_allclose(predict_svm(problem, 1, backend, "rbf")[:, 0], expected, atol=0.01)
    probabilities = (
        KNeighborsClassifier(5).fit(problem.train, problem.labels).predict_proba(problem.test)[:, 1]
    )
    np.testing.assert_allclose(
        predict_knn(problem, 5, backend)[:, 0], probabilities - problem.labels.mean(), atol=1e-6
    )


def test_tuning_splits_are_grouped_by_participant():
    participant_indices = np.repeat(np.arange(12), 3)
    problem = ScanProblem(
        participant_indices[:, None] * 1.0,
        np.full((1, 1), 99.0),
        participant_indices % 2.0,
        np.ones(36),
        participant_indices,
        2,
    )

    def fit_inner_fold(inner_problem, _):
        assert not set(inner_problem.train[:, 0]) & set(inner_problem.test[:, 0])
        return inner_problem.test

    assert (
        select_hyperparameter(problem, fit_inner_fold, (1, 2), seed=0)[1].tolist()
        == problem.train.tolist()
    )


def test_probe_scores_only_held_out_participants(latents, tmp_path):
    scores = gv.probe(latents, "age", tmp_path)
    assert set(scores["n"]) == {12}
    assert set(scores["model"]) == {"vae", "pca", "untrained", "voxels", "confounds", "chance"}
    assert not set(pd.read_csv(tmp_path / "predictions.tsv", sep="\t")["participant_id"]) & set(
        latents.seen
    )


def test_probe_requires_held_out_participants_unless_transductive(store):
    latents = gv.encode(store, gv.train(store, settings=MINIMAL_SETTINGS))
    with pytest.raises(CohortError, match="--transductive"):
        gv.probe(latents, "age")
    row = get_primary_row(gv.probe(latents, "age", transductive=True), "age", "mae")
    assert (row["model"], row["n"]) == ("vae_transductive", 40)


def test_probe_cross_validates_a_new_cohort_that_reuses_training_ids(model, tmp_path):
    scans = gv.simulate(tmp_path / "scans", people=12, frames=8, voxel_mm=12, seed=5)
    latents = gv.encode(gv.prepare(gv.read_cohort(scans), tmp_path / "store"), model)
    assert get_primary_row(gv.probe(latents, "age"), "age", "mae")["n"] == 12


def test_every_probe_supports_multiclass_targets(latents):
    ages = latents.roster.table["age"].astype(float)
    table = latents.roster.table.assign(
        stage=pd.qcut(ages, 3, ["young", "middle", "old"]).astype("string")
    )
    staged_latents = replace(
        latents, roster=replace(latents.roster, table=table), store=("gone", "")
    )
    scores = gv.probe(
        staged_latents,
        "stage",
        settings={"probe.probes": "ridge,msvm,mknn,lstm", "probe.lstm_epochs": 1},
    )
    auc = scores.query("metric == 'auc'").set_index(["model", "probe"])["value"]
    assert auc["vae"].notna().all()
    assert min(auc["vae", "ridge"], auc["vae", "msvm"]) > 0.65
    assert auc["chance", "mean"] == 0.5
