"""Training, encoding, decoding and prediction on surfaces."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import scipy.stats
import torch
from nibabel import cifti2
from scipy.sparse.csgraph import connected_components

import gpuvae as gv
from benchmarks.thickness import compute_errors
from gpuvae.cohort.surface_grid import SurfaceGrid, build_cortex_axis
from gpuvae.errors import RecipeError
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.basic import MagnitudeExtractor
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.networks.mesh_patches import MODE_COUNT, build_mesh_patches
from gpuvae.networks.surface import MeshArchitecture
from gpuvae.store.space import SurfaceSpace
from gpuvae.store.space.meshes import load_fsaverage_mesh
from gpuvae.training.leakage_detection import ScanSketches
from tests.support import FAST_SETTINGS, SHARED, get_primary_row, needs_shared
from tests.surface_support import (
    EFFECT_MM,
    VERTEX_COUNT,
    get_medial_wall,
    make_surface_cohort,
    make_thickness,
    simulate_surface_cohort,
)

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # nibabel leaves MGH files open

RUN_SETTINGS = {"split.folds": 2, "probe.permutations": 0, "maps.permutations": 0}


def prepare_simulated(directory, file_format, **options):
    cohort = simulate_surface_cohort(directory, file_format, **options)
    return gv.prepare(cohort, directory / "store")


@pytest.fixture(scope="module")
def mesh_store(tmp_path_factory):
    return prepare_simulated(tmp_path_factory.mktemp("mesh"), "mgh")


@pytest.fixture(scope="module")
def mesh_model_directory(mesh_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    gv.train(mesh_store, directory, mesh_store.roster.people[:16], device="cpu")
    return directory


@pytest.fixture(scope="module")
def mesh_model(mesh_model_directory):
    return gv.load_model(mesh_model_directory, "cpu")


def test_patches_partition_vertices_and_voxels_into_connected_parts():
    voxels = cifti2.BrainModelAxis.from_mask(np.ones((6, 5, 4), bool), "thalamus_left", np.eye(4))
    grid = SurfaceGrid(build_cortex_axis(10_242) + voxels, ".nii", "fsaverage")
    space = SurfaceSpace(grid, np.r_[~get_medial_wall(10_242), np.ones(len(voxels), bool)])
    columns, modes = build_mesh_patches(space)
    assert sorted(columns[columns >= 0]) == list(range(space.n_voxels))
    assert (columns >= 0).mean() > 0.98
    connected_fractions = []
    for patch, basis in zip(columns, modes, strict=True):
        members = patch[patch >= 0]
        assert space.locate_columns(members)["structure"].nunique() == 1
        labels = connected_components(space.adjacency[members][:, members])[1]
        connected_fractions.append(np.bincount(labels).max() / len(members))
        np.testing.assert_allclose(basis.T @ basis, np.eye(MODE_COUNT), atol=1e-4)
    assert np.mean(connected_fractions) > 0.97


def test_patches_smaller_than_their_basis_are_encoded():
    grid = SurfaceGrid(build_cortex_axis(642), ".mgh", "fsaverage")
    architecture = MeshArchitecture(SurfaceSpace(grid, np.arange(1284) < 5))
    architecture.initialize_weights(lambda *_: iter([torch.zeros(3, 5)]), np.arange(3), 1)
    mean, _ = architecture.encode(architecture.to_layout(torch.ones(2, 5)))
    assert (mean * architecture.units).isfinite().all()


def test_magnitudes_are_absolute_z_scores_of_the_training_scans():
    rows = np.random.default_rng(0).normal(3, 2, (40, 5)).astype(np.float32)
    rows[:, 0] = 1
    spans = np.c_[np.arange(40), np.ones(40, int)]
    blocks = MagnitudeExtractor.fit(ViewLatents(rows, spans[:30]), None)(ViewLatents(rows, spans))
    latents, magnitudes = np.split(blocks[""], 2, axis=1)
    np.testing.assert_array_equal(latents, rows)
    ratios = magnitudes[:, 1:] / np.abs(scipy.stats.zmap(rows[:, 1:], rows[:30, 1:]))
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.05)
    assert not magnitudes[:, 0].any()
    assert magnitudes[:30].var(axis=0).sum() / blocks[""][:30].var(axis=0).sum() == pytest.approx(
        0.25
    )


def test_only_local_latents_get_magnitudes(mesh_store, mesh_model, tmp_path):
    gv.encode(mesh_store, mesh_model, tmp_path, device="cpu")
    saved = gv.load_latents(tmp_path, "cpu")
    for latents, expected in ((saved, "magnitude"), (gv.reduce(saved, 4), "plain")):
        features = FeatureSet.fit(latents, "summary", latents.seen, latents.recipe.probe)
        assert FeatureSet.load(features.extractor_names, features.to_arrays()).extractor_names == {
            "mean": expected
        }


def test_fsaverage_has_local_latents_and_is_not_mirrored(mesh_store, mesh_model):
    latents = gv.encode(mesh_store, mesh_model, device="cpu")
    assert list(latents) == ["mean"]
    assert not latents.mirrored
    centres = mesh_model.networks["mean"].get_latent_coordinates_mm()
    age = mesh_store.participants["age"].to_numpy(float)
    covariances = ((age - age.mean()) @ latents["mean"]).reshape(len(centres), -1)
    peak = centres[np.linalg.norm(covariances, axis=1).argmax()]
    assert np.linalg.norm(peak - EFFECT_MM) < 30


def test_decoded_hemispheres_reconstruct_a_held_out_scan(mesh_store, mesh_model):
    latents = gv.encode(mesh_store, mesh_model, device="cpu")
    images = gv.decode(mesh_model, latents, scan=-1, device="cpu")
    assert {name: type(image) for name, image in images.items()} == dict.fromkeys(
        ("left", "right"), nib.MGHImage
    )
    expected = mesh_store.rows(-1)[0]
    error = mesh_store.space.from_image(images) - expected
    assert error.var() < 0.3 * (expected - mesh_store.means.mean(axis=0)).var()


def test_saved_model_keeps_its_own_patches(
    mesh_store, mesh_model, mesh_model_directory, monkeypatch
):
    expected = gv.encode(mesh_store, mesh_model, device="cpu")["mean"]
    columns, modes = build_mesh_patches(mesh_store.space)
    reordered = build_mesh_patches(mesh_store.space)._make((columns[::-1].copy(), -modes))
    monkeypatch.setattr("gpuvae.networks.surface.build_mesh_patches", lambda space: reordered)
    actual = gv.encode(mesh_store, mesh_model_directory, device="cpu")["mean"]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("file_format", "frame_count", "target", "mirrored_views"),
    [
        ("shape.gii", 0, "age", []),
        ("dscalar", 0, "age", ["mean"]),
        ("pscalar", 0, "age", []),
        ("dtseries", 40, "diagnosis", ["mean"]),
        ("ptseries", 40, "diagnosis", []),
    ],
)
def test_predictor_finds_the_effect_in_new_participants(
    tmp_path, file_format, frame_count, target, mirrored_views
):
    cohort, new_cohort = (
        simulate_surface_cohort(tmp_path / str(seed), file_format, 32, frame_count, seed)
        for seed in (0, 1)
    )
    run = gv.run(cohort, tmp_path / "run", target, settings=RUN_SETTINGS, device="cpu")
    assert run.recipe.model.views == (("mean", "fluctuation") if frame_count else ("mean",))
    assert [v for v, n in run.model().networks.items() if n.view.is_mirrored] == mirrored_views
    assert {"pca", "untrained", "voxels"} < set(run.table("scores")["model"])
    assert get_primary_row(run.table("scores"), target, "auc" if frame_count else "r").value > 0.7
    predictor = gv.load_predictor(tmp_path / "run", "cpu")
    store = gv.prepare(new_cohort, tmp_path / "store", like=run.model())
    predicted = predictor.predict_scans(store, 0)[target][:, -1]
    observed = store.participants[target]
    assert np.corrcoef(predicted, observed == "patient" if frame_count else observed)[0, 1] > 0.6


@pytest.mark.parametrize(
    "setting",
    [
        "model.views=texture",
        "model.views=mean,deformation",
        "model.architecture=resnet",
        "model.architecture=patch",
    ],
)
def test_volume_components_are_refused(mesh_store, setting):
    with pytest.raises(RecipeError, match="needs volumes, and these scans are on a surface"):
        gv.train(mesh_store, settings=[setting], device="cpu")


def test_fs_lr_with_a_mesh_has_local_latents_of_both_mirror_images(tmp_path):
    for hemisphere in ("left", "right"):
        mesh = load_fsaverage_mesh(hemisphere, VERTEX_COUNT)
        nib.freesurfer.write_geometry(tmp_path / f"{hemisphere}.mid", mesh.coordinates, mesh.faces)
    cohort = simulate_surface_cohort(tmp_path, "dscalar", 8)
    store = gv.prepare(cohort, tmp_path / "store", settings={"prepare.mesh": tmp_path / "left.mid"})
    gv.train(store, tmp_path / "model", device="cpu")
    (tmp_path / "left.mid").unlink()  # the model holds its own copy
    latents = gv.encode(store, tmp_path / "model", device="cpu")
    assert latents.local_views == tuple(latents.mirrored) == ("mean",)


def test_latent_dim_selects_whole_brain_latents(mesh_store):
    model = gv.train(mesh_store, settings={"model.latent_dim": 5}, device="cpu")
    assert gv.encode(mesh_store, model, device="cpu")["mean"].shape == (24, 5)
    assert model.networks["mean"].get_latent_coordinates_mm() is None


@pytest.fixture(scope="module")
def copied_store(mesh_store, tmp_path_factory):
    """Return rescaled copies of scans 0 and 20 and two new scans, with new ids and another mask."""
    directory = tmp_path_factory.mktemp("copies")
    copies = [1.01 * mesh_store.space.unmask(mesh_store.rows(index)[0]) for index in (0, 20)]
    scans = np.array([*copies, make_thickness(100), make_thickness(101)])
    scans[:, 100:200] = 0
    return gv.prepare(make_surface_cohort(directory, "mgz", scans, first=500), directory / "store")


def test_copied_training_scan_is_recognised(mesh_model, copied_store):
    assert copied_store.space.n_voxels < mesh_model.space.n_voxels
    assert mesh_model.trainees.find_training_participants(copied_store) == ["sub-500"]


def test_sketches_of_volumes_and_surfaces_are_not_compared(mesh_store, store):
    for source, target in ((mesh_store, store), (store, mesh_store)):
        assert not ScanSketches.from_store(source, source.roster.people).compute_overlaps(target)


def test_fine_tuning_transfers_weights_to_another_mask(mesh_model, copied_store):
    settings = {"train.max_steps": 1, "train.learning_rate": 1e-9}
    tuned = gv.train(copied_store, settings=settings, start_from=mesh_model, device="cpu")
    expected, actual = (model.networks["mean"].vae.architecture for model in (mesh_model, tuned))
    torch.testing.assert_close(actual.encoder.state_dict(), expected.encoder.state_dict())
    assert len(actual.slots) == copied_store.space.n_voxels


def test_fine_tuning_refuses_another_space_or_architecture(mesh_store, mesh_model, model, store):
    for source, target in ((model, mesh_store), (mesh_model, store)):
        with pytest.raises(RecipeError, match="only within one surface"):
            gv.train(target, start_from=source, device="cpu")
    linear = gv.train(mesh_store, settings={"model.architecture": "linear"}, device="cpu")
    with pytest.raises(RecipeError, match=r"Set prepare\.mesh"):
        gv.train(mesh_store, start_from=replace(linear, recipe=mesh_model.recipe), device="cpu")


@pytest.mark.parametrize(
    ("file_format", "frame_count"), [("mgh", 0), ("shape.gii", 0), ("pscalar", 0), ("dtseries", 40)]
)
def test_transformer_takes_surface_paths_and_images(tmp_path, file_format, frame_count):
    scans = simulate_surface_cohort(tmp_path, file_format, 12, frame_count).scans
    transformer = gv.VAETransformer(device="cpu")
    expected = transformer.fit_transform([scan.path for scan in scans])
    files = scans[3].header.files
    images = list(map(nib.load, files))
    image = dict(zip(("left", "right"), images, strict=True)) if len(files) > 1 else images[0]
    for scan in ([image], image, files[-1]):
        np.testing.assert_allclose(transformer.transform(scan), expected[[3]], atol=0.01)
    if len(files) > 1:
        with pytest.raises(gv.GpuvaeError, match="without a dict"):
            transformer.transform(images[0])


@needs_shared
def test_age_from_real_thickness_is_no_worse_than_ridge_on_all_vertices():
    errors = compute_errors(gv.read_cohort(SHARED / "data/thickness"), "age", [0]).mean()
    assert errors.idxmin() == "gpuvae"


def test_whole_brain_latents_do_not_spread_a_difference_to_the_other_hemisphere(tmp_path):
    cohort = simulate_surface_cohort(tmp_path, "dscalar", participant_count=60)
    run = gv.run(cohort, tmp_path / "run", "age", settings=FAST_SETTINGS, device="cpu")
    assert set(run.table("peaks").query("map == 'age_mean'")["structure"]) == {"cortex_left"}
