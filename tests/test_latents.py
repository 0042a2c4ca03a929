"""Latent encoding, feature extraction and the PCA and atlas baselines."""

import nibabel as nib
import numpy as np
import pytest
import torch
from nilearn.connectome import ConnectivityMeasure
from nilearn.maskers import NiftiLabelsMasker
from sklearn.covariance import EmpiricalCovariance
from sklearn.decomposition import PCA

import gpuvae as gv
from gpuvae.errors import CohortError
from gpuvae.evaluation.permutation_tests import PermutationScheme
from gpuvae.evaluation.voxelwise import Contrast
from gpuvae.feature_extractors import tangent
from gpuvae.feature_extractors.basic import interpolate_time_steps
from gpuvae.latents.baselines import compute_regional_time_series
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.pca import fit_incremental_pca, fit_subspace_pca
from gpuvae.runtime.backend import select_backend
from gpuvae.views.fluctuation import compute_voxel_variances
from tests.support import MINIMAL_SETTINGS, make_brain, prepare_store, save_scan


def test_latent_table_identifies_participant_scan_and_frame(store, model, latents):
    table = latents.table("fluctuation")
    row = table[(table["person"] == "sub-003") & (table["frame"] == 7)]
    frame = torch.from_numpy(store.frames[store.scans[2].start + 7][None].astype(np.float32))
    expected = model.networks["fluctuation"].vae.cpu().encode(frame).detach().numpy()
    assert row["scan"].tolist() == [2]
    np.testing.assert_allclose(row.filter(like="z"), expected, atol=0.02 * np.abs(expected).max())
    assert list(latents.rows("mean")["person"]) == store.roster.people


def test_saved_latents_round_trip(store, model, latents, tmp_path):
    gv.encode(store, model, tmp_path, device="cpu")
    loaded = gv.load_latents(tmp_path, "cpu")
    assert (list(loaded), loaded.seen) == (list(latents), model.people)
    for view in latents:
        np.testing.assert_array_equal(loaded[view], latents[view])


def test_modifying_loaded_latents_does_not_change_the_file(store, model, latents, tmp_path):
    gv.encode(store, model, tmp_path, device="cpu")["mean"][:] = 0
    gv.load_latents(tmp_path, "cpu")["mean"][:] = 0
    np.testing.assert_array_equal(gv.load_latents(tmp_path, "cpu")["mean"], latents["mean"])
    assert not list(tmp_path.glob("tmp*"))


def test_encoding_accepts_a_different_mask_and_rejects_a_different_grid(
    cohort, model, latents, tmp_path
):
    unmasked = gv.encode(
        gv.prepare(cohort, tmp_path / "a", settings={"prepare.mask": "none"}), model, device="cpu"
    )
    for view in latents:
        np.testing.assert_allclose(unmasked[view], latents[view], atol=0.02 * latents[view].std())
    with pytest.raises(CohortError, match="--like MODEL"):
        gv.encode(gv.prepare(cohort, tmp_path / "b", settings={"prepare.voxel_mm": 16}), model)


# The comparison uses nilearn's own reference matrix, whether or not that has converged.
@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
def test_tangent_features_match_nilearn_on_scans_of_any_length():
    rng, lengths = np.random.default_rng(0), np.array([76, 100, 240, 100])
    series = [rng.normal(3, 1, (n, 5)) @ rng.normal(size=(5, 5)) for n in lengths]
    oracle = ConnectivityMeasure(
        EmpiricalCovariance(), kind="tangent", vectorize=True, standardize=False
    )
    expected = oracle.fit_transform(series)
    rows, spans = np.vstack(series), np.c_[lengths.cumsum() - lengths, lengths]
    np.testing.assert_allclose(
        tangent.compute_tangent_features(rows, spans, oracle.whitening_, shrinkage=0),
        expected,
        atol=1e-8,
    )
    whitening = tangent._compute_whitening_matrix(
        tangent._compute_mean_covariance(rows, spans[:3]), floor=0
    )
    mean = np.mean([np.cov(scan_series.T, bias=True) for scan_series in series[:3]], axis=0)
    np.testing.assert_allclose(whitening @ mean @ whitening, np.eye(5), atol=1e-8)


def test_scans_of_unequal_length_are_all_kept_and_never_padded(tmp_path):
    for participant_index, frames in enumerate((76, 100, 240)):
        save_scan(
            tmp_path / f"sub-{participant_index}_bold.nii",
            make_brain(frames=frames, seed=participant_index),
        )
    store = prepare_store(tmp_path, tmp_path / "store")
    latents = gv.encode(
        store,
        gv.train(store, settings=MINIMAL_SETTINGS | {"model.views": "raw"}, device="cpu"),
        device="cpu",
    )
    scan_latents = np.split(latents["raw"], [76, 176])
    means, series = (
        FeatureSet.fit(latents, extractor_name, store.roster.people, latents.recipe.probe)(latents)[
            "raw"
        ]
        for extractor_name in ("time_mean", "series")
    )
    np.testing.assert_allclose(means, [rows.mean(axis=0) for rows in scan_latents], rtol=1e-5)
    np.testing.assert_allclose(series[1], scan_latents[1], rtol=1e-5)
    np.testing.assert_allclose(series[:, -1], [rows[-1] for rows in scan_latents], rtol=1e-5)


def test_time_step_resampling_is_linear_interpolation():
    rows = np.random.default_rng(0).normal(size=(20, 1))
    expected = np.interp(np.linspace(0, 12, 9), np.arange(13), rows[7:, 0])
    np.testing.assert_allclose(
        interpolate_time_steps(rows, np.array([[7, 13]]), 9)[0, :, 0], expected
    )


def make_noisy_rows(row_count):
    """Return low-rank rows with added noise, and a function that streams them in batches."""
    rng = np.random.default_rng(0)
    rows = (
        5
        + rng.normal(size=(row_count, 60)) / np.arange(1, 61) ** 0.5 @ rng.normal(size=(60, 900))
        + rng.normal(size=(row_count, 900))
    )
    rows = torch.from_numpy(rows).float()
    return rows, lambda volumes, size: iter(rows[volumes].split(size))


@pytest.mark.parametrize("row_count", [30, 3000, 7000])
def test_the_pca_baseline_matches_scikit_learn(row_count):
    rows, stream = make_noisy_rows(row_count)
    actual, expected = (
        fit_subspace_pca(stream, np.arange(row_count), 20, rows.shape[1]),
        PCA(20, svd_solver="full").fit(rows.double()),
    )
    np.testing.assert_allclose(
        actual.encode(rows).var(dim=0), expected.explained_variance_, rtol=2e-3
    )
    np.testing.assert_allclose(actual.centre, expected.mean_, atol=1e-4)


def test_pca_baseline_captures_between_batch_variance():
    rows, stream = make_noisy_rows(2048)
    rows[:, :450] += 3 * (torch.arange(2048) // 512)[:, None]
    actual = fit_subspace_pca(stream, np.arange(2048), 1, rows.shape[1])
    expected = PCA(1).fit(rows.double())
    assert abs(actual.axes[0].numpy() @ expected.components_[0]) > 0.9999


def test_incremental_pca_is_whitened_and_independent_of_batch_size():
    rows, stream = make_noisy_rows(600)
    actual = fit_incremental_pca(stream, np.arange(600), 5, select_backend("cpu"))
    np.testing.assert_allclose(actual.encode(rows).std(dim=0), 1, atol=0.02)
    torch.testing.assert_close(actual.encode(rows[:1]), actual.encode(rows)[:1], atol=1e-4, rtol=0)


def test_regional_series_match_nilearn(store, tmp_path):
    labels = (
        np.indices(store.space.mask.shape)[0] // 4 * 10 + np.indices(store.space.mask.shape)[1] // 8
    ) * store.space.mask
    nib.save(
        nib.Nifti1Image(labels.astype(np.int16), store.space.grid.affine).as_reoriented(
            [[0, -1], [1, 1], [2, 1]]
        ),
        tmp_path / "atlas.nii",
    )
    masker = NiftiLabelsMasker(tmp_path / "atlas.nii", detrend=True, standardize="zscore_sample")
    expected = masker.fit_transform(store.scans[0].path) * (40 / 39) ** 0.5
    np.testing.assert_allclose(
        compute_regional_time_series(store, tmp_path / "atlas.nii", torch.device("cpu"))[:40],
        expected,
        atol=5e-3,
    )


def test_voxel_variances_are_those_of_the_decoded_series():
    rng = np.random.default_rng(0)
    series, patterns = rng.normal(size=(3, 6, 50)), rng.normal(size=(6, 23))
    covariances = torch.tensor(np.array([np.cov(scan_series) for scan_series in series]))
    actual = compute_voxel_variances(covariances, torch.tensor(patterns))
    np.testing.assert_allclose(actual, (patterns.T @ series).var(axis=2, ddof=1))


def test_continuous_contrast_weights_evaluate_the_regression_line_at_one_sd():
    rng = np.random.default_rng(0)
    measure, values = rng.normal(50, 9, 30), rng.normal(size=30)
    line = np.polynomial.Polynomial.fit(measure, values, 1)
    expected = line(measure.mean() + np.array([1, -1]) * measure.std())
    sample_ids = tuple(map(str, range(30)))
    (contrast,) = Contrast.build_all(
        PermutationScheme(sample_ids, measure, 0, (), np.arange(30), np.zeros(30), seed=0), 0
    )
    np.testing.assert_allclose(contrast.high_low_weights @ values, expected)


@pytest.mark.parametrize(("validation_fraction", "expected_fit_count"), [("auto", 0), (0.2, 1)])
def test_pca_baseline_reuses_vae_initialisation_only_for_the_same_participants(
    cohort, tmp_path, monkeypatch, validation_fraction, expected_fit_count
):
    calls = []

    def fit_and_record(*arguments):
        calls.append(arguments)
        return fit_subspace_pca(*arguments)

    monkeypatch.setattr("gpuvae.latents.baselines.fit_subspace_pca", fit_and_record)
    settings = MINIMAL_SETTINGS | {
        "model.views": "fluctuation",
        "train.held_back": validation_fraction,
    }
    run = gv.run(cohort, tmp_path, "age", settings=settings | {"split.folds": 1}, device="cpu")
    assert len(calls) == expected_fit_count
    standalone_scores = gv.probe(run.latents(), "age", settings={"baselines.models": "pca"})
    actual, expected = (
        scores.query("model == 'pca'")["value"].to_numpy()
        for scores in (run.scores, standalone_scores)
    )
    assert len(actual) > 0
    np.testing.assert_array_equal(actual, expected)
