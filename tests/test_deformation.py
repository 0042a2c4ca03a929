"""Non-linear registration, the cohort's template and the deformation view."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter, map_coordinates

import gpuvae as gv
from gpuvae.errors import CohortError, RecipeError
from gpuvae.registration.nonlinear import compute_log_jacobian, register_nonlinear, warp_volumes
from gpuvae.registration.template import build_template
from gpuvae.runtime.backend import select_backend
from gpuvae.store import deformations
from gpuvae.store.deformations import attach_deformations
from gpuvae.views import VIEWS
from gpuvae.views.deformation import add_default_deformation_view
from tests.support import FAST_SETTINGS, get_primary_row, make_cohort

SHAPE = (23, 27, 22)  # unequal, to expose swapped axes
CENTRE = tuple(size // 2 for size in SHAPE)
OFFSETS = np.indices(SHAPE) - np.reshape(CENTRE, (3, 1, 1, 1))
AGES = np.random.default_rng(0).permutation(np.linspace(20, 80, 24))
SETTINGS = FAST_SETTINGS | {"train.max_steps": 4, "probe.permutations": 39, "maps.permutations": 39}
BACKEND = select_backend("cpu")


def simulate_brain(ventricle_radius, seed=0, folding=0.0, ventricle_x=0):
    """Return an ellipsoid with a dark ventricle, and individual folds of amplitude `folding`."""
    rng = np.random.default_rng(seed)
    radius = np.linalg.norm(OFFSETS / np.reshape((9.5, 11.5, 9), (3, 1, 1, 1)), axis=0)
    distance = np.linalg.norm(OFFSETS - np.reshape((ventricle_x, 0, 0), (3, 1, 1, 1)), axis=0)
    folds = gaussian_filter(rng.normal(size=SHAPE), 0.8)
    tissue = (1 + folding * folds / folds.std()) * (
        0.6 + 0.4 * np.tanh(distance - ventricle_radius)
    )
    return (500 * tissue * np.clip(6 * (1 - radius), 0, 1) ** 2).astype(np.float32)


def simulate_scans(ages, first_seed=0, folding=0.2):
    return [simulate_brain(1.5 + age / 30, first_seed + n, folding) for n, age in enumerate(ages)]


def to_volumes(*arrays):
    return torch.from_numpy(np.stack(arrays))


def register_store(store, template=None):
    return attach_deformations(store, ["deformation"], BACKEND, template)


@pytest.fixture(scope="module")
def t1_cohort(tmp_path_factory):
    return make_cohort(tmp_path_factory.mktemp("t1"), simulate_scans(AGES), age=AGES)


@pytest.fixture(scope="module")
def t1_run(t1_cohort, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpuvae.reporting.run_report.write_report", lambda run: None)
        output_directory = tmp_path_factory.mktemp("run")
        return gv.run(t1_cohort, output_directory, "age", settings=SETTINGS, device="cpu")


@pytest.fixture
def t1_store(t1_cohort, tmp_path):
    return gv.prepare(t1_cohort, tmp_path / "store")


def test_warp_volumes_matches_scipy():
    rng = np.random.default_rng(0)
    volume, displacement = rng.random((5, 6, 7)), rng.normal(size=(3, 5, 6, 7))
    expected = map_coordinates(volume, np.indices(volume.shape) + displacement, None, 1, "nearest")
    actual = warp_volumes(to_volumes(volume[None]).float(), to_volumes(displacement).float())
    np.testing.assert_allclose(actual[0, 0], expected, atol=1e-5)


def test_log_jacobian_of_a_linear_map_is_its_log_determinant():
    matrix = np.eye(3) + np.random.default_rng(0).normal(0, 0.2, (3, 3))
    displacement = np.tensordot(matrix - np.eye(3), OFFSETS, 1)
    actual = compute_log_jacobian(to_volumes(displacement))
    np.testing.assert_allclose(actual, np.log(np.linalg.det(matrix)), atol=1e-9)


def test_registration_recovers_a_shift_despite_scale_and_shading():
    template = simulate_brain(3, folding=0.2)
    shifted = np.roll(template, (1, -1), (0, 2))
    shaded = shifted * 7 * (1 + 0.015 * OFFSETS[1]).astype(np.float32)
    displacements = register_nonlinear(to_volumes(shifted, shaded), torch.from_numpy(template))
    expected, actual = displacements[:, :, template > 300].numpy()
    # The smoothing of the field shrinks a displacement a little.
    np.testing.assert_allclose(np.median(actual, axis=1), (1, 0, -1), atol=0.25)
    assert np.abs(actual - expected).mean() < 0.03


def test_log_jacobian_is_positive_in_an_enlarged_ventricle_whatever_the_batch():
    volumes = to_volumes(*map(simulate_brain, (2, 3, 4)), np.zeros(SHAPE, np.float32))
    log_jacobians = compute_log_jacobian(register_nonlinear(volumes, volumes[1]))
    is_ventricle = np.linalg.norm(OFFSETS, axis=0) < 3
    smaller, equal, larger, _ = log_jacobians[:, is_ventricle].exp().mean(dim=1)
    np.testing.assert_allclose([smaller, larger], [(2 / 3) ** 3, (4 / 3) ** 3], rtol=0.35)
    assert equal == pytest.approx(1, abs=1e-3)
    assert log_jacobians.isfinite().all()
    alone = compute_log_jacobian(register_nonlinear(volumes[2:3], volumes[1]))
    torch.testing.assert_close(alone[0], log_jacobians[2], atol=1e-3, rtol=0)


def test_brighter_white_matter_is_not_read_as_more_of_it():
    region = np.exp(-np.square(OFFSETS - np.reshape((0, 6, 0), (3, 1, 1, 1))).sum(axis=0) / 12)
    volumes = to_volumes(*(simulate_brain(3) * (1 + gain * region) for gain in (0.3, 0.45))).float()
    log_jacobian = compute_log_jacobian(register_nonlinear(volumes[1:], volumes[0]))[0]
    assert log_jacobian[region > 0.5].abs().max() < 0.1


def test_template_is_symmetric_and_omits_voxels_of_a_single_participant():
    volumes = to_volumes(*(simulate_brain(3, seed, 0.1, ventricle_x=2) for seed in range(6)))
    volumes[0, 1:3, 1:3, 1:3] = 5000
    template = build_template(volumes)
    torch.testing.assert_close(template, template.flip(0))
    assert not template[:4, :4, :4].any()
    assert template[CENTRE] < template[CENTRE[0], 5, CENTRE[2]] / 2


def test_every_tensor_is_created_on_the_device_of_the_inputs():
    volumes = to_volumes(*map(simulate_brain, (2, 3)))

    def register_volumes():
        return compute_log_jacobian(register_nonlinear(volumes, build_template(volumes)))

    expected = register_volumes()
    with torch.device("meta"):
        actual = register_volumes()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_mirrored_rows_equal_the_rows_of_the_mirrored_scan(tmp_path):
    scans = [simulate_brain(3, seed, 0.1, ventricle_x=2) for seed in range(5)]
    # Padding on one side moves the midline off the grid's centre.
    scans = [np.pad(s, ((5, 0), (0, 0), (0, 0))) for s in scans + [s[::-1] for s in scans]]
    store = register_store(gv.prepare(make_cohort(tmp_path, scans), tmp_path / "store"))
    view = VIEWS["deformation"].build_view(store.space, store.recipe, 0)
    rows = torch.from_numpy(store.log_jacobians)
    assert (rows[:5] - rows[5:]).std() > 0.05
    torch.testing.assert_close(view.forward_mirrored([rows[:5]]), rows[5:], atol=2e-3, rtol=0)


def test_store_keeps_the_voxels_around_its_mask(t1_store):
    expected = simulate_scans(AGES)[3][t1_store.space.margin]
    assert expected.any()
    np.testing.assert_array_equal(t1_store.margins[3], expected)


@pytest.mark.parametrize(
    ("transform_scan", "folding", "settings"),
    [
        (lambda scan: scan, 0.01, {}),  # normalised non-linearly
        (lambda scan: np.where(scan > 0, 900 - scan, 0), 0.2, {}),  # T2-like
        (lambda scan: scan / 700, 0.2, {"prepare.values": "measured"}),
        (lambda scan: scan, 0.2, {"model.latent_dim": 8}),
        (lambda scan: scan, 0.2, {"model.views": "mean,texture"}),
    ],
)
def test_view_is_not_a_default_for_other_scans_or_settings(
    transform_scan, folding, settings, tmp_path
):
    scans = list(map(transform_scan, simulate_scans(AGES, folding=folding)))
    store = gv.prepare(make_cohort(tmp_path, scans), tmp_path / "store", settings=settings)
    assert add_default_deformation_view(store.recipe, store) == store.recipe


def test_training_without_the_view_registers_nothing(t1_store):
    model = gv.train(t1_store, settings=SETTINGS | {"model.views": "mean"}, device="cpu")
    assert model.space.deformation_template is None
    assert not list(t1_store.path.glob("deformation*"))


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        (simulate_scans(AGES[:9]), "at least 10 participants"),
        ([np.roll(simulate_brain(3) > 490, n, 1) for n in range(10)], "sparse maps"),
        ([scan[:, :, 10:13] for scan in simulate_scans(AGES[:10])], "at least 4 voxels"),
    ],
)
def test_view_is_refused_where_no_template_can_be_built(scans, message, tmp_path):
    settings = {"prepare.register": "none"}
    store = gv.prepare(make_cohort(tmp_path, scans), tmp_path / "store", settings=settings)
    with pytest.raises(RecipeError, match=message):
        gv.train(store, settings={"model.views": "deformation"}, device="cpu")


def test_interrupted_registration_resumes_with_the_same_result(t1_run, t1_store, monkeypatch):
    call_count = 0

    def register_and_interrupt_once(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 21:
            raise KeyboardInterrupt
        return register_nonlinear(*arguments)

    monkeypatch.setattr(deformations, "_CHUNK_SIZE", 4)
    monkeypatch.setattr(deformations, "register_nonlinear", register_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        register_store(t1_store)
    call_count = 0
    monkeypatch.setattr(deformations, "build_template", None)
    actual = register_store(t1_store).log_jacobians
    expected = register_store(t1_run.store).log_jacobians
    register_store(t1_store)
    assert call_count == 4
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_run_uses_the_view_by_default_and_maps_the_growing_ventricle(t1_run):
    assert t1_run.recipe.model.views == ("mean", "texture", "deformation")
    assert get_primary_row(t1_run.table("scores"), "age", "mae")["value"] < 8
    for name in ("age_deformation_unthresholded", "age_pattern_deformation"):
        values = nib.load(t1_run.path / "maps" / f"{name}.nii.gz").get_fdata()
        is_ventricle = np.linalg.norm(OFFSETS, axis=0) < 4
        assert values[is_ventricle].mean() > values[~is_ventricle & (values != 0)].std()


def test_report_describes_and_draws_the_view(t1_run):
    from gpuvae.reporting import brain_plots, methods_text

    text = methods_text.describe_methods(t1_run)
    assert "mean of 24 participants'" in text
    assert "test participants' images but no labels" in text
    titles = [
        axes.get_title("left") + axes.get_title()
        for axes in brain_plots.reconstructions(t1_run).axes
    ]
    assert "deformation view: reconstruction" in titles


def test_decoded_images_are_log_jacobians(t1_run):
    model, latents = t1_run.model(), t1_run.latents()
    expected = register_store(t1_run.store).log_jacobians[3]
    for source in (latents, latents["deformation"][3]):
        actual = gv.decode(model, source, "deformation", scan=3).get_fdata()[model.space.mask]
        assert np.square(actual - expected).mean() < expected.var() / 2


def test_new_scans_are_registered_to_the_saved_template(t1_run, tmp_path):
    predictor = gv.load_predictor(shutil.copytree(t1_run.path / "predictor", tmp_path / "copy"))
    model = t1_run.model()
    np.testing.assert_array_equal(
        predictor.space.deformation_template, model.space.deformation_template
    )
    oldest = np.argsort(AGES)[-2:]
    scans = simulate_scans(AGES)
    cohort = make_cohort(tmp_path, [scans[index] for index in oldest])
    latents = gv.encode(gv.prepare(cohort, tmp_path / "store", like=model), model, device="cpu")
    expected = t1_run.latents()["deformation"][oldest]
    np.testing.assert_allclose(latents["deformation"], expected, atol=0.05)
    new_cohort = make_cohort(tmp_path / "new", simulate_scans([30, 70], 100), 100, age=[30, 70])
    predictions = gv.predict(predictor, new_cohort, device="cpu")
    np.testing.assert_allclose(predictions["predicted"].astype(float), [30, 70], atol=12)


def test_store_that_lacks_part_of_the_template_is_refused(t1_store):
    with pytest.raises(CohortError, match="--like MODEL"):
        register_store(t1_store, np.ones(SHAPE, np.float32))


def test_transformer_registers_to_the_template_of_its_fit(t1_cohort):
    paths = [scan.path for scan in t1_cohort.scans[:10]]
    settings = SETTINGS | {"model.views": "deformation"}
    transformer = gv.VAETransformer(settings=settings, device="cpu")
    expected = transformer.fit_transform(paths)
    np.testing.assert_allclose(transformer.transform(paths[:2]), expected[:2], atol=2e-3)
