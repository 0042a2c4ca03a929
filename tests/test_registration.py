"""T1 scans are aligned, bias-corrected and masked, and failed registrations are refused."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import gpuvae as gv
from gpuvae.errors import OutputError, RecipeError, ScanError
from gpuvae.registration.realignment import ScanLocator
from gpuvae.registration.volumes import Volume, resample_volume
from gpuvae.store.contract import InputContract, validate_inputs
from gpuvae.store.registered_scans import get_registrar
from tests.support import run_python, save_scan
from tests.test_distributed import LOOPBACK_ENVIRONMENT, TORCHRUN

COARSE = {"prepare.register_mm": 4}
BRAIN_POINTS_MM = np.random.default_rng(0).uniform([-50, -80, -30], [50, 50, 60], (200, 3))


@pytest.fixture(scope="module")
def brains(tmp_path_factory):
    return gv.simulate_brains(tmp_path_factory.mktemp("brains"), people=16)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """Return a directory with the raw heads of four participants."""
    return gv.simulate_brains(tmp_path_factory.mktemp("heads"), people=4, heads=True)


@pytest.fixture(scope="module")
def derivative(heads, tmp_path_factory):
    return gv.register(gv.read_cohort(heads), tmp_path_factory.mktemp("out"), settings=COARSE)


@pytest.fixture(scope="module")
def head(heads):
    """Return a head's voxels, and the affine that puts them in template space."""
    image = nib.load(next(heads.glob("sub-001/anat/*")))
    return image.get_fdata(), nib.affines.from_matvec(4 * np.eye(3), [-118, -154, -92])


def register_arrays(*scans):
    volumes = [Volume(torch.tensor(np.float32(values)), affine) for values, affine in scans]
    return get_registrar(4.0, torch.device("cpu")).register_scans(volumes)


def measure_error_mm(actual, expected):
    moved = [nib.affines.apply_affine(matrix, BRAIN_POINTS_MM) for matrix in (actual, expected)]
    return np.linalg.norm(moved[0] - moved[1], axis=1).mean()


def make_pose(degrees, scales=(0.9, 0.95, 0.85)):
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation * scales, [30, -20, 15])


def forbid_registration(monkeypatch):
    monkeypatch.setattr("gpuvae.store.registered_scans.get_registrar", None)


def test_resampling_keeps_the_amplitude_of_fine_detail():
    wave = np.cos(np.arange(40.0) * 1.2)[:, None, None] * np.ones((40, 8, 8))
    volume = Volume(torch.tensor(wave, dtype=torch.float32), np.diag([3.0, 3, 3, 1]))
    shifted = nib.affines.from_matvec(3 * np.eye(3), [1.5, 0, 0])
    actual = resample_volume(volume, shifted, wave.shape)[5:-5, 4, 4]
    # Linear interpolation would lose 17% of the amplitude.
    np.testing.assert_allclose(actual, np.cos((np.arange(5, 35) + 0.5) * 1.2), atol=0.03)


def test_known_transforms_are_recovered_in_a_batch_of_different_grids(head):
    values, affine = head
    pose = make_pose([25, -15, 18])
    swapped = (values.transpose(2, 0, 1)[::-1], pose @ affine[:, [2, 0, 1, 3]])
    flip = nib.affines.from_matvec(np.diag([-1, 1, 1]), [len(swapped[0]) - 1, 0, 0])
    upright, moved = register_arrays(head, (swapped[0].copy(), swapped[1] @ flip))
    assert measure_error_mm(upright.transform, np.eye(4)) < 1.5
    assert measure_error_mm(moved.transform, pose) < 1.5
    assert moved.quality.volume_ratio == pytest.approx(np.linalg.det(pose), rel=0.05)
    assert measure_error_mm(register_arrays(head)[0].transform, upright.transform) < 0.01


def test_a_head_that_is_upside_down_is_found_by_the_exhaustive_search(head):
    pose = make_pose([170, 10, 80])
    (result,) = register_arrays((head[0], pose @ head[1]))
    assert measure_error_mm(result.transform, pose) < 1.5


def test_every_tensor_is_created_on_the_device_of_the_scans(head, brains):
    device = torch.device("cpu")
    scan = Volume(torch.tensor(np.float32(head[0])), head[1])
    brain = nib.load(next(brains.glob("sub-002/anat/*")))
    with torch.device("meta"):  # a tensor without an explicit device cannot mix with the scan's
        locator = ScanLocator(brain.get_fdata(dtype=np.float32), brain.affine, device)
        located = locator.locate_scan(scan)  # extracts the brain, with a new Registrar
    to_scan = located.volume.affine @ located.to_voxels @ np.linalg.inv(brain.affine)
    assert located.volume.values.shape != scan.values.shape
    assert measure_error_mm(to_scan, np.eye(4)) < 1.5


def test_shading_and_scalp_are_removed(head):
    values, affine = head
    shading = np.exp(np.linspace(-0.5, 0.5, values.shape[1]))[:, None]
    plain, shaded = register_arrays(head, (values * shading, affine))
    is_brain = plain.mask.values > 0.99
    assert (plain.image.values - shaded.image.values)[is_brain].abs().mean() < 0.02
    # The template's brain has 1,886 ml, and the scalp would add over 1,000.
    assert float(plain.mask.values.sum()) * 4**3 / 1000 == pytest.approx(2000, abs=200)


@pytest.mark.parametrize("lesion_value", [0, 0.25])
def test_a_large_lesion_does_not_move_the_alignment_or_leave_the_mask(head, lesion_value):
    values, affine = head
    positions = nib.affines.apply_affine(affine, np.moveaxis(np.indices(values.shape), 0, -1))
    lesion = np.linalg.norm((positions - [-48, -15, 15]) / [30, 55, 38], axis=-1) < 1  # 260 ml
    (result,) = register_arrays((np.where(lesion, lesion_value * values, values), affine))
    assert not result.quality.describe_failure()
    assert measure_error_mm(result.transform, np.eye(4)) < 2
    centre = nib.affines.apply_affine(np.linalg.inv(result.mask.affine), [-48, -15, 15])
    assert result.mask.values[tuple(centre.astype(int))] == 1


def test_a_z_scored_brain_is_registered(brains):
    image = nib.load(next(brains.glob("sub-001/anat/*")))
    values = image.get_fdata()
    inside = values[values > 0]
    z_scores = (values > 0) * (values - inside.mean()) / inside.std()
    (result,) = register_arrays((z_scores, make_pose([10, 0, 5]) @ image.affine))
    assert measure_error_mm(result.transform, make_pose([10, 0, 5])) < 2


UNUSABLE_IMAGES = {
    "T2-like": lambda values: (values > 0) * (values.max() - values),
    "half a head": lambda values: values[: len(values) // 2],
    "no vertex": lambda values: values[:, :, :-20],
    "phantom": lambda values: 100.0 * ndimage.binary_fill_holes(values > 0),
    "noise": lambda values: np.random.default_rng(0).random(values.shape),
    "not a number": lambda values: values * np.nan,
}


@pytest.mark.parametrize("name", UNUSABLE_IMAGES)
def test_an_image_that_is_not_a_whole_t1_brain_fails(head, name):
    (result,) = register_arrays((UNUSABLE_IMAGES[name](head[0]), head[1]))
    assert result.quality.describe_failure()


def test_the_transform_file_follows_the_itk_convention(heads, derivative):
    sitk = pytest.importorskip("SimpleITK", exc_type=(ImportError, DeprecationWarning))
    directory = derivative / "sub-002/anat"
    registered = sitk.ReadImage(next(directory.glob("*.nii.gz")), sitk.sitkFloat32)
    source = sitk.ReadImage(next(heads.glob("sub-002/anat/*")), sitk.sitkFloat32)
    transform = sitk.ReadTransform(next(directory.glob("*_xfm.txt")))
    expected = sitk.GetArrayFromImage(sitk.Resample(source, registered, transform))
    actual = sitk.GetArrayFromImage(registered)
    assert np.corrcoef(expected[actual > 0], actual[actual > 0])[0, 1] > 0.8


def test_register_resumes_and_keeps_results_of_other_data(heads, derivative, brains, monkeypatch):
    forbid_registration(monkeypatch)
    gv.register(gv.read_cohort(heads), derivative, settings=COARSE)
    with pytest.raises(OutputError, match="other data"):
        gv.register(gv.read_cohort(brains), derivative, settings=COARSE)
    names = sorted(path.name for path in derivative.glob("sub-001/anat/*"))
    assert names == [
        "sub-001_from-T1w_to-MNI152NLin2009aSym_mode-image_xfm.txt",
        "sub-001_space-MNI152NLin2009aSym_desc-preproc_T1w.json",
        "sub-001_space-MNI152NLin2009aSym_desc-preproc_T1w.nii.gz",
    ]


def test_two_processes_write_the_same_images_as_one(heads, derivative, tmp_path):
    command = ["register", heads, "--out", tmp_path, "--set", "prepare.register_mm=4"]
    process = run_python(*TORCHRUN, "-m", "gpuvae", *command, env=LOOPBACK_ENVIRONMENT, timeout=170)
    assert process.returncode == 0, process.stderr
    expected, actual = (
        [path.read_bytes() for path in sorted(directory.glob("sub-*/anat/*.nii.gz"))]
        for directory in (derivative, tmp_path)
    )
    assert len(actual) == 4
    assert actual == expected


def test_raw_scans_and_their_derivative_give_one_store(heads, derivative, tmp_path, monkeypatch):
    cohort = gv.read_cohort(heads)
    assert "will be registered" in gv.check(cohort).details["registration"]
    direct = gv.prepare(cohort, tmp_path / "direct", settings=COARSE)
    forbid_registration(monkeypatch)
    indirect = gv.prepare(gv.read_cohort(derivative), tmp_path / "indirect")
    np.testing.assert_array_equal(direct.means, indirect.means)
    assert indirect.is_simulated
    assert direct.recipe.prepare == indirect.recipe.prepare
    assert [scan.path for scan in direct.scans] == [scan.path for scan in cohort.scans]
    confounds = direct.roster.build_design(direct.recipe).get_confounds("age")
    (head_size,) = (confound for confound in confounds if confound.name == "head size")
    expected = [1886.5 * np.linalg.det(scan.header.affine) / 4**3 for scan in cohort.scans]
    np.testing.assert_allclose(head_size.values, expected, rtol=0.05)


def test_a_failed_scan_is_refused_by_name_and_comes_first_in_qc(heads, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(heads, data)
    path = next(data.glob("sub-003/anat/*"))
    image = nib.load(path)
    save_scan(path, UNUSABLE_IMAGES["T2-like"](image.get_fdata()), image.affine)
    with pytest.raises(ScanError, match=r"sub-003_T1w.*registration failed") as error:
        gv.register(gv.read_cohort(data), tmp_path / "out", settings=COARSE)
    assert "sub-001" not in str(error.value)
    output = gv.register(gv.read_cohort(data, skip_bad=True), tmp_path / "out", settings=COARSE)
    assert [scan.person for scan in gv.read_cohort(output).scans] == [
        "sub-001",
        "sub-002",
        "sub-004",
    ]
    qc = pd.read_csv(output / "qc.tsv", sep="\t")
    assert qc["participant_id"][0] == "sub-003"
    assert qc["note"][0].startswith("registration failed")
    assert (output / "qc.html").read_text().count("<img") == 4


def test_the_derivative_keeps_visits_and_ids_that_are_not_bids_labels(heads, tmp_path):
    paths = sorted(heads.glob("sub-*/anat/*"))
    for name, path in zip(("P_1/ses-1", "P_1/ses-2", "P_2/ses-1"), paths, strict=False):
        (tmp_path / "data" / name).mkdir(parents=True)
        shutil.copy(path, tmp_path / "data" / name / "t1.nii.gz")
    table = pd.DataFrame(
        {"id": ["P_1", "P_1", "P_2"], "session": [1, 2, 1], "age": [50, 52, 60], "sex": [*"FFM"]}
    )
    cohort = gv.read_cohort(tmp_path / "data", table)
    visits = gv.read_cohort(gv.register(cohort, tmp_path / "out", settings=COARSE)).visits
    assert visits["participant_id"].tolist() == ["sub-P1", "sub-P1", "sub-P2"]
    assert visits[["source_id", "age", "sex"]].to_numpy().tolist() == (
        table[["id", "age", "sex"]].to_numpy().tolist()
    )


def test_unaligned_heads_on_one_grid_are_detected_from_their_voxels(head, tmp_path):
    for index, shift in enumerate([(0, 0, 0), (2, -3, 1), (-3, 2, 3)]):
        save_scan(tmp_path / f"data/p{index}.nii", np.roll(head[0], shift, (0, 1, 2)), head[1])
    store = gv.prepare(gv.read_cohort(tmp_path / "data"), tmp_path / "store", settings=COARSE)
    assert store.recipe.prepare.registration == "affine"
    assert np.corrcoef(store.means).min() > 0.99


def test_registration_of_series_is_refused(cohort, tmp_path):
    with pytest.raises(RecipeError, match="3D T1 scans"):
        gv.register(cohort, tmp_path)


@pytest.fixture(scope="module")
def brain_store(brains, tmp_path_factory):
    return gv.prepare(gv.read_cohort(brains), tmp_path_factory.mktemp("store"))


def test_a_registered_cohort_is_left_where_it_is(brains, brain_store):
    expected = nib.load(next(brains.glob("sub-001/anat/*"))).get_fdata()
    np.testing.assert_array_equal(brain_store.means[0], expected[brain_store.space.mask])
    assert brain_store.recipe.prepare.registration == "auto"


def test_new_scans_are_aligned_to_the_training_scans(brains, brain_store, tmp_path):
    contract = InputContract.fit(brain_store, brain_store.roster.people, brain_store.recipe)
    image = nib.load(next(brains.glob("sub-001/anat/*")))
    values, affine = image.get_fdata(), image.affine
    scans = [
        (values, affine),
        (np.roll(values, 2, axis=1), affine),
        (values, np.diag([0.98, 0.98, 0.98, 1]) @ affine),
        (values, make_pose([10, 5, 0]) @ affine),
        (ndimage.shift(values, (0, 1.5, 0)).clip(0), affine),
    ]
    for index, scan in enumerate(scans):
        save_scan(tmp_path / f"new/sub-{index}_T1w.nii", *scan)
    inputs = validate_inputs(contract, gv.read_cohort(tmp_path / "new"), tmp_path / "store")
    assert inputs.rejection_reasons == [""] * 5
    for row in inputs.store.means[:4]:
        np.testing.assert_allclose(row, brain_store.means[0], atol=0.01)
    assert np.corrcoef(inputs.store.means[4], brain_store.means[0])[0, 1] > 0.95
    cohort = gv.read_cohort([tmp_path / "new/sub-1_T1w.nii"])
    unaligned = validate_inputs(contract, cohort, tmp_path / "other", {"prepare.register": "none"})
    assert unaligned.rejection_reasons[0]
