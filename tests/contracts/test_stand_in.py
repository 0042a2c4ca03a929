"""End-to-end commands on the stand-ins for CuPy, cuML and cuDF. These tests use no GPU."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.probes.ridge import fit
from gpuvae.reporting.embedding import compute_tsne
from gpuvae.runtime import backend
from gpuvae.runtime.arrays import to_host, to_pandas
from tests.surface_support import simulate_surface_cohort

pytest.importorskip("cupy")
import stand_in

TARGETS = ["age", "diagnosis", "band"]
SETTINGS = {
    "train.max_steps": 4,
    "train.precision": "float32",
    "model.latent_dim": 8,
    "split.folds": 2,
    "probe.permutations": 19,
    "probe.probes": ["ridge", "svm", "mknn", "lstm"],
    "probe.lstm_epochs": 1,
    "maps.permutations": 19,
}
# Modules that may copy to the host: data to save or plot, and predictions for CIs and tests.
HOST_COPY_MODULES = {
    "evaluation.added_value",
    *("evaluation.fold_results", "predictor.head", "predictor.predictor"),
    *("evaluation.intervals", "evaluation.out_of_fold", "evaluation.voxelwise"),
    *("reporting.embedding", "workflow.features"),
}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    scans = gv.simulate(tmp_path_factory.mktemp("scans"), people=36, frames=16, voxel_mm=14)
    table = gv.read_cohort(scans).participants
    return gv.read_cohort(scans, table.assign(band=pd.qcut(table["age"], 3, list("abc"))))


@pytest.fixture
def install_stand_in(monkeypatch):
    def install():
        stand_in.install(monkeypatch)
        stand_in.host_copies.clear()
        stand_in.host_copy_shapes.clear()
        stand_in.fitted_estimators.clear()

    yield install
    monkeypatch.undo()
    backend.select_backend.cache_clear()


def get_copying_modules():
    """Return the gpuvae modules that copied an array to the host."""
    return {name.removeprefix("gpuvae.") for name in stand_in.host_copies}


def assert_tables_close(actual, expected):
    actual = to_pandas(actual)
    if "predicted" in actual:  # a string column, because it includes class labels
        actual, expected = (
            table.assign(predicted=pd.to_numeric(table["predicted"], errors="coerce").astype(float))
            for table in (actual, expected)
        )
    pd.testing.assert_frame_equal(actual, expected, atol=0.02, check_dtype=False)


def test_stand_in_rejects_invalid_calls_and_counts_host_copies(install_stand_in):
    install_stand_in()
    selected = backend.select_backend("cpu")
    array = selected.xp.zeros(3)
    for invalid_call in (
        lambda: array + np.ones(3),
        lambda: np.asarray(array),
        lambda: selected.xp.asarray(["a"]),
        lambda: selected.xp.linalg.svd(selected.xp.eye(2), hermitian=True),
        lambda: sorted(selected.build_table({"a": [1]})["a"]),
        lambda: selected.build_table({"a": [1, "b"]}),
        lambda: selected.build_estimator("SVC").fit(np.eye(2), np.arange(2)),
    ):
        with pytest.raises(TypeError):
            invalid_call()
    to_host(array)
    assert sum(stand_in.host_copies.values()) == 3


@pytest.mark.parametrize(
    ("name", "argument", "attribute"),
    [("SVC", "shrinking", "break_ties"), ("KNeighborsRegressor", "leaf_size", "radius")],
)
def test_estimators_reject_arguments_and_attributes_that_cuml_lacks(
    install_stand_in, name, argument, attribute
):
    assert hasattr(backend.build_estimator("sklearn", name, **{argument: 1}), attribute)
    install_stand_in()
    with pytest.raises(TypeError, match=argument):
        backend.build_estimator("cuml", name, **{argument: 1})
    with pytest.raises(AttributeError, match=f"cuML's {name} has no attribute"):
        getattr(backend.build_estimator("cuml", name), attribute)


def test_every_estimator_runs_within_cumls_api(cohort, tmp_path, install_stand_in):
    install_stand_in()
    store = gv.prepare(cohort, tmp_path)
    settings = SETTINGS | {"probe.probes": ["svm", "msvm", "knn"], "probe.permutations": 0}
    model = gv.train(store, people=store.roster.people[:24], settings=settings, device="cpu")
    latents = gv.reduce(gv.encode(store, model, device="cpu"), 3)
    assert gv.probe(latents, ["age", "diagnosis"])["value"].notna().all()
    assert np.isfinite(compute_tsne(latents, latents["mean"])).all()
    assert stand_in.fitted_estimators == set(backend.ESTIMATORS)


def test_run_predict_and_features_match_host_results(cohort, tmp_path, install_stand_in):
    labels = np.indices((11, 13, 10))[1] // 4 + 1
    affine = nib.load(cohort.scans[0].path).affine
    nib.save(nib.Nifti1Image(labels.astype(np.int16), affine), tmp_path / "atlas.nii")
    settings = SETTINGS | {"baselines.atlas": tmp_path / "atlas.nii"}

    def run_commands(output_directory):
        run = gv.run(cohort, output_directory / "run", TARGETS, settings=settings, device="cpu")
        gv.contrast(run, "sex", device="cpu")
        gv.decode(run.model(), run.latents(), "fluctuation", device="cpu")
        return (
            run.scores,
            gv.predict(run, cohort, output_directory / "new", compare="sex", device="cpu"),
            gv.features(run, cohort, output_directory / "features.tsv", components=3, device="cpu"),
            run.latents().table("mean"),
        )

    expected_tables = run_commands(tmp_path / "host")
    install_stand_in()
    for actual, expected in zip(run_commands(tmp_path / "stand-in"), expected_tables, strict=True):
        assert_tables_close(actual, expected)
    assert {"evaluation.out_of_fold"} <= get_copying_modules() <= HOST_COPY_MODULES


@pytest.mark.parametrize(
    "changes",
    [{"probe.probes": "ridge"}, {"probe.probes": "msvm,knn", "baselines.pca": "incremental"}],
    ids=["default", "thesis probes"],
)
def test_run_copies_no_latents_to_the_host(
    cohort, tmp_path, install_stand_in, monkeypatch, changes
):
    install_stand_in()
    monkeypatch.setattr("gpuvae.reporting.run_report.write_report", lambda run: None)
    settings = SETTINGS | {"probe.lstm_epochs": 30, "model.latent_dim": 11} | changes
    run = gv.run(cohort, tmp_path, TARGETS, settings=settings, device="cpu")
    assert stand_in.host_copy_shapes
    row_counts = {len(run.latents()[view]) for view in ("mean", "fluctuation")}
    assert not [
        shape for shape in stand_in.host_copy_shapes if row_counts & set(shape[:1]) and 11 in shape
    ]


def test_latents_stay_on_device_from_encode_to_probe(
    cohort, tmp_path, install_stand_in, monkeypatch
):
    install_stand_in()
    monkeypatch.setattr(fit, "_MAX_EIGEN_SAMPLES", 0)  # as for a large cohort
    store = gv.prepare(cohort, tmp_path)
    settings = SETTINGS | {"baselines.pca": "incremental", "probe.permutations": 0}
    model = gv.train(store, people=store.roster.people[:24], settings=settings, device="cpu")
    latents = gv.encode(store, model, device="cpu")
    reduced = gv.reduce(latents, 3)
    assert not stand_in.host_copies
    scores = gv.probe(reduced, TARGETS)
    assert scores["value"].notna().all()
    assert get_copying_modules() <= {
        "evaluation.added_value",
        "evaluation.intervals",
        "evaluation.out_of_fold",
        "predictor.head",
    }


def test_3d_features_and_sweep_plot_accept_device_arrays(tmp_path, install_stand_in):
    cohort_3d = gv.read_cohort(gv.simulate(tmp_path / "scans", people=16, frames=1, voxel_mm=14))
    install_stand_in()
    settings = {"train.max_steps": 2, "split.folds": 2, "probe.permutations": 19}
    run = gv.run(cohort_3d, tmp_path / "run", "age", settings=settings, device="cpu")
    assert "texture_1_1" in gv.features(run, device="cpu").to_pandas()
    table = run.scores.query("metric == 'mae'").assign(latent_dim=8)
    assert gv.plot.sweep(table, "age").axes


@pytest.mark.parametrize(("file_format", "frame_count"), [("mgh", 0), ("dtseries", 24)])
def test_surface_run_matches_host_results(tmp_path, install_stand_in, file_format, frame_count):
    cohort = simulate_surface_cohort(tmp_path, file_format, 36, frame_count)
    settings = {k: v for k, v in SETTINGS.items() if k.startswith(("train.", "split."))}
    expected = gv.run(cohort, tmp_path / "host", "age", settings=settings, device="cpu").scores
    install_stand_in()
    actual = gv.run(cohort, tmp_path / "stand-in", "age", settings=settings, device="cpu").scores
    assert_tables_close(actual, expected)
    assert get_copying_modules() <= HOST_COPY_MODULES


def test_deviations_match_host_results(cohort, tmp_path, install_stand_in):
    def fit_and_apply_norm(output_directory):
        options = {"settings": {"deviations.steps": 20, "split.folds": 2}, "device": "cpu"}
        fitted = gv.deviations(cohort, output_directory / "fit", "age > 30", **options)
        return fitted, gv.deviations(
            cohort, output_directory / "new", norm=output_directory / "fit", device="cpu"
        )

    expected_tables = fit_and_apply_norm(tmp_path / "host")
    install_stand_in()
    for actual, expected in zip(
        fit_and_apply_norm(tmp_path / "stand-in"), expected_tables, strict=True
    ):
        assert_tables_close(actual, expected)
