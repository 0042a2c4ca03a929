"""Feature export, and decoding of latents to images."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA

import gpuvae as gv
from gpuvae.errors import CohortError, OutputError, RecipeError
from gpuvae.feature_extractors.tangent import TangentExtractor
from gpuvae.io import read_tsv
from tests.support import SPOT_MM, make_brain, make_las_cohort, save_scan


def test_run_features_come_from_the_first_fold_and_match_on_new_scans(
    finished_run, cohort, tmp_path
):
    table = gv.features(finished_run.path, out=tmp_path / "features.tsv", device="cpu")
    written = pd.read_csv(tmp_path / "features.tsv", sep="\t")
    sidecar = json.loads((tmp_path / "features.json").read_text())
    assert list(written) == list(table) == list(sidecar)[1:]
    assert written["participant_id"].tolist() == finished_run.scan_metadata.people
    np.testing.assert_allclose(
        written.filter(like="mean_"), finished_run.latents()["mean"], rtol=1e-5
    )
    assert written.filter(like="fluctuation_").shape[1] == 128 * 129 // 2
    assert sidecar["participant_id"]["SeenInTraining"] == list(finished_run.folds[0].train)
    subset = gv.read_cohort(cohort.root, where="age > 70")
    actual = gv.features(finished_run, subset, tmp_path / "few.tsv", device="cpu")
    expected = table.set_index("participant_id").loc[actual["participant_id"]]
    np.testing.assert_allclose(actual.iloc[:, 1:], expected, atol=0.02)


def test_components_match_pca_fitted_on_training_participants(finished_run):
    table = gv.features(finished_run, components=3, device="cpu").set_index("participant_id")
    mean_latents = pd.DataFrame(finished_run.latents()["mean"], table.index)
    oracle = PCA(3, svd_solver="full").fit(mean_latents.loc[list(finished_run.folds[0].train)])
    assert table.shape == (40, 6)
    np.testing.assert_allclose(
        table.iloc[:, :3].abs(), np.abs(oracle.transform(mean_latents)), atol=0.01
    )


def test_local_feature_coordinates_in_the_sidecar_locate_the_effect(tmp_path):
    effects = np.tile([0, 0.6], 10)
    cohort = make_las_cohort(tmp_path / "scans", effects)
    store = gv.prepare(cohort, tmp_path / "store")
    gv.train(store, tmp_path / "model", settings={"train.max_steps": 2}, device="cpu")
    table = gv.features(tmp_path / "model", cohort, tmp_path / "f.tsv", device="cpu")
    sidecar = json.loads((tmp_path / "f.json").read_text())
    for view in ("mean_", "texture_"):
        changes = table.filter(like=view).groupby(effects).mean().diff().iloc[1].abs()
        # Within half the diagonal of a patch, or of the step between regions.
        centre = sidecar[changes.idxmax()]["CentreMillimetres"]
        assert np.linalg.norm(np.subtract(centre, SPOT_MM)) < {"mean_": 21, "texture_": 14}[view]
    with pytest.raises(CohortError, match="holds no scans"):
        gv.features(tmp_path / "model")


def test_features_do_not_overwrite_an_unrelated_file(finished_run, tmp_path):
    (tmp_path / "participants.tsv").write_text("mine")
    with pytest.raises(OutputError, match="not an earlier table"):
        gv.features(finished_run, out=tmp_path / "participants.tsv")
    assert (tmp_path / "participants.tsv").read_text() == "mine"


def test_decoding_reconstructs_a_scan_in_its_original_intensity_units(store, model, latents):
    original = nib.load(store.scans[33].path)
    values = original.get_fdata()[store.space.mask]
    mean = gv.decode(model, latents, scan=33)
    np.testing.assert_allclose(mean.affine, original.affine)
    error = mean.get_fdata()[store.space.mask] - values.mean(axis=1)
    assert error.std() < 0.04 * values.mean()
    frames = gv.decode(model, latents, "fluctuation", scan=33).get_fdata()[store.space.mask]
    assert np.square(frames - values).mean() < 0.5 * values.var(axis=1).mean()
    median_intensity = np.median([np.abs(store.means[row]).mean() for row in range(28)])
    from_rows = gv.decode(model, latents["mean"][:2]).get_fdata()[store.space.mask]
    np.testing.assert_allclose(from_rows.mean(axis=0), [median_intensity] * 2, rtol=0.02)


def test_decoding_rejects_mismatched_latents_and_undecodable_views(finished_run, model, latents):
    with pytest.raises(CohortError, match="another model's"):
        gv.decode(finished_run.model(0), finished_run.latents(1))
    with pytest.raises(CohortError, match="Name their view"):
        gv.decode(model, latents["fluctuation"][0])
    with pytest.raises(RecipeError, match="cannot decode 'texture'"):
        gv.decode(model, latents, "texture")


def test_a_models_features_do_not_depend_on_the_other_scans(store, model, scans):
    all_features = gv.features(model, store, device="cpu").set_index("participant_id")
    held_out = store.roster.people[-1]
    cohort = gv.read_cohort(scans, where=f"participant_id == '{held_out}'")
    single_features = gv.features(model, cohort, device="cpu").set_index("participant_id")
    np.testing.assert_allclose(single_features, all_features.loc[[held_out]], atol=0.02)
    with pytest.raises(
        CohortError, match="principal components are fitted on the model's training"
    ):
        gv.features(model, cohort, components=2)


def test_saved_tangent_reference_is_fitted_on_training_scans(model, latents):
    training = latents.get_view_latents(
        "fluctuation", latents.roster.get_scan_indices(model.people)
    )
    expected = TangentExtractor.fit(training, latents.recipe.probe).state["whitening"]
    actual = model.feature_state["fluctuation/whitening"].numpy()
    np.testing.assert_allclose(actual, expected, atol=0.02 * abs(expected).max())


def test_features_have_one_row_per_visit_and_preserve_string_ids(tmp_path):
    paths = [save_scan(tmp_path / f"{n}.nii", make_brain(seed=n)) for n in range(5)]
    ids = ["=A1", "=A1", "b\nrescan", "c\u2028d", "e"]
    rows = pd.DataFrame({"participant_id": ids, "session": list("12111"), "path": paths})
    rows.to_csv(tmp_path / "scans.csv", index=False)
    store = gv.prepare(gv.read_cohort(tmp_path / "scans.csv"), tmp_path / "store")
    model = gv.train(store, settings={"train.max_steps": 2, "model.views": "mean"})
    table = gv.features(model, store, tmp_path / "features.tsv", device="cpu")
    written = read_tsv(tmp_path / "features.tsv", ["participant_id", "session"])
    assert written["participant_id"].tolist() == [scan.person for scan in store.scans]
    assert written["session"].tolist() == table["session"].tolist() == list("12111")
    expected = gv.encode(store, model, device="cpu")["mean"]
    np.testing.assert_allclose(written.iloc[:, 2:], expected, atol=1e-4)


def test_decoding_checks_its_arguments(store, model, latents):
    settings = {"train.max_steps": 2, "seed": 1}
    other_model = gv.train(store, people=model.people, settings=settings, device="cpu")
    with pytest.raises(CohortError, match="another model's"):
        gv.decode(other_model, latents)
    with pytest.raises(CohortError, match="index from 0 to 39"):
        gv.decode(model, latents, scan=40)
    row = latents["mean"][0]
    expected = gv.decode(model, row).get_fdata()
    np.testing.assert_array_equal(gv.decode(model, row.tolist()).get_fdata(), expected)
