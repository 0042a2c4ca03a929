"""Reading of image formats, orientations and grids, checked against nibabel and nilearn."""

import gzip
import json
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.processing import resample_from_to
from nilearn.image import smooth_img
from scipy.spatial.transform import Rotation

import gpuvae as gv
from gpuvae.errors import CohortError, ScanError
from tests.support import (
    IDENTITY_SETTINGS,
    SHARED,
    assert_equal_in_world_space,
    make_affine,
    make_brain,
    needs_shared,
    prepare_store,
    save_scan,
    write_cohort,
)

REJECTED_FILES = {
    "ATestReferenceImageForReadingAndWriting.nii.gz": r"Writing\.nii\.gz.*5D.*\(23, 17, 11, 7, 3\)",
    "row_major.dconn.nii": r"row_major\.dconn\.nii.*CIFTI",
}
OBLIQUE = nib.affines.from_matvec(Rotation.from_euler("xz", [12, -8], degrees=True).as_matrix())


def assert_round_trip(path, output_directory):
    """Prepare `path`, assert that the stored image equals it, and return the store."""
    store = prepare_store(path, output_directory, IDENTITY_SETTINGS)
    assert store.space.n_voxels > 0.05 * store.space.mask.size
    assert_equal_in_world_space(store.image(0), nib.load(path), store.space.mask)
    return store


@needs_shared
@pytest.mark.parametrize(
    "path", sorted((SHARED / "data/formats").glob("*")), ids=lambda path: path.name
)
def test_real_files_round_trip_or_are_rejected(path, tmp_path):
    if path.name in REJECTED_FILES:
        with pytest.raises(ScanError, match=REJECTED_FILES[path.name]):
            gv.read_cohort(path)
    else:
        assert_round_trip(path, tmp_path)


@given(
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
    st.booleans(),
    st.sampled_from([2.0, 4.0]),
)
def test_stored_data_is_invariant_to_orientation(axes, flips, is_oblique, voxel_mm):
    image = nib.Nifti1Image(
        make_brain(frames=4), (OBLIQUE if is_oblique else np.eye(4)) @ make_affine(voxel_mm)
    )
    with tempfile.TemporaryDirectory() as directory:
        nib.save(image.as_reoriented(np.c_[axes, flips]), f"{directory}/sub-01_bold.nii")
        nib.save(image, f"{directory}/sub-02_bold.nii")
        store = prepare_store(directory, f"{directory}/store")
        np.testing.assert_allclose(store.rows(0), store.rows(1), rtol=1e-4)
        assert nib.aff2axcodes(store.image(0).affine) == ("R", "A", "S")


@given(
    st.sampled_from(["u1", "i1", "i2", "u2", "i4", "u4", "f4", "f8"]),
    st.sampled_from("<>"),
    st.sampled_from([1, 0.01, -3.5, 250]),
    st.sampled_from([0, 40, -7.25]),
    st.sampled_from(
        [(nib.Nifti1Image, ".nii.gz"), (nib.Nifti2Image, ".nii"), (nib.Nifti1Pair, ".hdr")]
    ),
)
def test_any_dtype_and_scaling_matches_nibabel(dtype, byte_order, slope, intercept, image_format):
    image_class, suffix = image_format
    image = image_class(
        (make_brain(frames=3) / 12).astype(dtype),
        make_affine(),
        image_class.header_class(endianness=byte_order),
        dtype=dtype,
    )
    image.header.set_slope_inter(slope, intercept)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"an extension"))
    with tempfile.TemporaryDirectory() as directory:
        nib.save(image, f"{directory}/scan{suffix}")
        assert nib.load(f"{directory}/scan{suffix}").dataobj.slope == pytest.approx(slope)
        assert_round_trip(Path(directory, f"scan{suffix}"), f"{directory}/store")


def test_singleton_axes_are_dropped(tmp_path):
    assert (
        assert_round_trip(save_scan(tmp_path / "a.nii", make_brain()[..., None]), tmp_path / "a")
        .image(0)
        .ndim
        == 3
    )
    path_5d = save_scan(tmp_path / "b.nii", make_brain(frames=6)[:, :, :, None])
    assert assert_round_trip(path_5d, tmp_path / "b").scans[0].frames == 6


def test_gifti_error_names_the_file(tmp_path):
    nib.save(nib.GiftiImage(), tmp_path / "left.func.gii")
    for path in (tmp_path, tmp_path / "left.func.gii"):
        with pytest.raises(CohortError, match=r"GIFTI.*left\.func\.gii|left\.func\.gii.*GIFTI"):
            gv.read_cohort(path)


def test_affines_within_tolerance_are_not_resampled(tmp_path, caplog):
    caplog.set_level("INFO")
    write_cohort(tmp_path, participant_count=2)
    save_scan(tmp_path / "sub-03_bold.nii.gz", make_brain(seed=1), make_affine(shift=(1e-5, 0, 0)))
    store = prepare_store(tmp_path, tmp_path / "store")
    np.testing.assert_array_equal(store.rows(2), store.rows(0))
    assert "resampled" not in caplog.text


@pytest.mark.parametrize(
    "affine",
    [make_affine(shift=(3, 0, -1)), make_affine(4.4, (-2, -2, -2)), OBLIQUE @ make_affine()],
    ids=["shifted", "coarser", "tilted"],
)
def test_resampling_matches_nibabel(tmp_path, caplog, affine):
    caplog.set_level("INFO")
    reference_image = nib.load(write_cohort(tmp_path, participant_count=2)[0])
    moved_image = nib.load(save_scan(tmp_path / "sub-03_bold.nii.gz", make_brain(), affine))
    store = prepare_store(tmp_path, tmp_path / "store")
    expected = resample_from_to(moved_image, reference_image, order=1, cval=np.nan).get_fdata()[
        store.space.mask
    ]
    is_covered = ~np.isnan(expected)
    np.testing.assert_allclose(store.rows(2)[0, is_covered], expected[is_covered], atol=0.5)
    assert "1 scans are resampled" in caplog.text


def test_fine_grid_is_downsampled_to_3_mm_without_aliasing(tmp_path):
    stripes = 1000 + 500 * (np.indices((30, 36, 30))[0] % 2 * 2 - 1.0)
    store = prepare_store(
        save_scan(tmp_path / "fine.nii", stripes, make_affine(1)),
        tmp_path / "store",
        {"prepare.voxel_mm": 3},
    )
    np.testing.assert_allclose(store.space.grid.voxel_mm, 3)
    np.testing.assert_allclose(store.image(0).get_fdata()[1:-1], 1000, atol=40)


def test_smoothing_matches_nilearn(tmp_path):
    path = save_scan(tmp_path / "scan.nii", make_brain(frames=3))
    store = prepare_store(path, tmp_path / "store", IDENTITY_SETTINGS | {"prepare.smooth_mm": 6})
    assert_equal_in_world_space(store.image(0), smooth_img(path, 6), store.space.mask)


@pytest.mark.parametrize("shift", [25, 300])
def test_misregistered_scan_error_names_only_that_scan(tmp_path, shift):
    write_cohort(tmp_path, participant_count=4)
    save_scan(tmp_path / "sub-05_bold.nii.gz", make_brain(), make_affine(shift=(0, shift, 0)))
    with pytest.raises(ScanError, match=r"sub-05_bold.*one space") as error:
        prepare_store(tmp_path, tmp_path / "store")
    assert "sub-01" not in str(error.value)


def test_native_space_scans_are_rejected(tmp_path):
    for n in range(6):
        rotation = nib.affines.from_matvec(
            Rotation.from_euler("x", 3 * n, degrees=True).as_matrix()
        )
        save_scan(tmp_path / f"sub-{n}_T1w.nii", make_brain(), rotation @ make_affine())
    with pytest.raises(CohortError, match="not in one space"):
        prepare_store(tmp_path, tmp_path / "store")


@pytest.mark.parametrize(
    ("qform", "sform", "warning"), [(1, 0, ""), (0, 1, ""), (1, 2, "disagree"), (0, 0, "neither")]
)
def test_qform_and_sform_precedence_matches_nibabel(tmp_path, caplog, qform, sform, warning):
    caplog.set_level("WARNING", "gpuvae")
    image = nib.Nifti1Image(make_brain(), None)
    image.header.set_qform(make_affine(), qform)
    image.header.set_sform(make_affine(shift=(8, 0, 0)), sform)
    nib.save(image, tmp_path / "scan.nii")
    assert_round_trip(tmp_path / "scan.nii", tmp_path / "store")
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("voxel_mm", [4.0, 2.0])
def test_nan_outside_the_brain_is_background(tmp_path, voxel_mm):
    data = make_brain((16, 18, 14), frames=5)
    store = prepare_store(
        save_scan(tmp_path / "a.nii", np.where(data, data, np.nan), make_affine(voxel_mm)),
        tmp_path / "a",
    )
    assert 0.25 < store.space.mask.mean() < 0.5
    assert store.rows(0).min() > 600


def test_non_finite_voxels_are_replaced_and_invalid_voxels_counted(tmp_path):
    write_cohort(tmp_path, participant_count=2, frame_count=8)
    data = make_brain(frames=8)
    data[5, 5, 4, 2], data[5, 6, 4, 3], data[4, 5, 4], data[4, 6, 4] = np.nan, np.inf, np.nan, 900
    save_scan(tmp_path / "sub-03_bold.nii.gz", data)
    store = prepare_store(tmp_path, tmp_path / "store")
    assert np.isfinite(store.frames).all()
    assert (store.scans[2].non_finite_voxels, store.scans[2].constant_voxels) == (3, 2)
    assert np.ptp(store.image(2).get_fdata()[5, 5, 4]) < 150


@pytest.mark.parametrize("frame_count", [0, 12])
@pytest.mark.parametrize("mean", [0, -50])
def test_mask_is_recovered_from_zero_mean_or_negative_data(tmp_path, frame_count, mean):
    is_brain = make_brain(frames=frame_count) > 0
    path = save_scan(
        tmp_path / "z.nii", is_brain * np.random.default_rng(0).normal(mean, 1, is_brain.shape)
    )
    np.testing.assert_array_equal(
        prepare_store(path, tmp_path / "store").space.mask, make_brain() > 0
    )


def test_fmriprep_and_user_supplied_masks_are_used(tmp_path):
    half_mask = (make_brain() > 1000).astype(np.uint8)
    for path in write_cohort(tmp_path / "scans", frame_count=3):
        save_scan(path.with_name(path.name.replace("bold", "desc-brain_mask")), half_mask)
    np.testing.assert_array_equal(
        prepare_store(tmp_path / "scans", tmp_path / "a").space.mask, half_mask
    )
    settings = {"prepare.mask": save_scan(tmp_path / "mask.nii", half_mask[::-1].copy())}
    np.testing.assert_array_equal(
        prepare_store(tmp_path / "scans", tmp_path / "b", settings).space.mask, half_mask[::-1]
    )


def test_latents_are_invariant_to_global_intensity_scale(tmp_path):
    write_cohort(tmp_path, participant_count=3, frame_count=8)
    save_scan(tmp_path / "sub-04_bold.nii.gz", 100 * make_brain(frames=8, seed=1))
    store = prepare_store(tmp_path, tmp_path / "store")
    settings = {
        "train.max_steps": 3,
        "model.views": "mean,fluctuation,raw",
        "train.precision": "float32",
    }
    latents = gv.encode(store, gv.train(store, settings=settings, device="cpu"), device="cpu")
    for view in latents:
        by_scan = latents[view].reshape(4, -1)
        np.testing.assert_allclose(by_scan[3], by_scan[0], atol=0.01 * by_scan.std())


@pytest.mark.parametrize(
    ("header_tr", "unit", "sidecar_tr", "expected_tr"),
    [
        (2000, "msec", None, 2),
        (2000, "sec", None, 2),
        (0, "sec", None, None),
        (0, "sec", 0.8, 0.8),
        (2, "sec", 3, 3),
    ],
)
def test_tr_is_read_from_header_or_sidecar(tmp_path, header_tr, unit, sidecar_tr, expected_tr):
    image = nib.Nifti1Image(make_brain(frames=20), make_affine())
    image.header.set_xyzt_units("mm", unit)
    image.header["pixdim"][4] = header_tr
    nib.save(image, tmp_path / "scan.nii")
    (tmp_path / "scan.json").write_text(json.dumps({"RepetitionTime": sidecar_tr}))
    assert prepare_store(tmp_path, tmp_path / "store").scans[0].tr == expected_tr
    problems = gv.check(gv.read_cohort(tmp_path), settings={"prepare.window_seconds": 6}).problems
    assert any("needs the TR" in problem for problem in problems) == (expected_tr is None)


def test_all_corrupt_files_are_reported_together_and_can_be_skipped(tmp_path):
    paths = write_cohort(tmp_path / "scans", participant_count=7, frame_count=30)
    valid_bytes = paths[0].read_bytes()
    paths[0].write_bytes(valid_bytes[: len(valid_bytes) // 2])
    paths[1].write_bytes(valid_bytes[:-6] + b"\0" + valid_bytes[-5:])  # only its checksum is wrong
    paths[2].write_bytes(b"")
    header = nib.load(paths[3]).header
    header.set_data_shape((30000, 30000, 3000))
    paths[3].write_bytes(gzip.compress(header.binaryblock + bytes(400)))
    from gpuvae.cohort.cohort import build_cohort

    with pytest.raises(ScanError) as error:
        gv.prepare(build_cohort(tmp_path / "scans", None, gv.Recipe().cohort), tmp_path / "store")
    assert [path.name in str(error.value) for path in paths] == [True] * 4 + [False] * 3
    assert "--skip-bad" in str(error.value)
    store = prepare_store(tmp_path / "scans", tmp_path / "store", IDENTITY_SETTINGS, skip_bad=True)
    assert [scan.path for scan in store.scans] == paths[4:]
    assert len(store.exclusions) == 4
    assert_equal_in_world_space(store.image(0), nib.load(paths[4]), store.space.mask)


def test_errors_with_the_same_cause_are_grouped_with_a_count(tmp_path):
    for path in write_cohort(tmp_path, participant_count=60)[10:]:
        path.write_bytes(gzip.decompress(path.read_bytes()))
    with pytest.raises(ScanError, match=r"Rename it without the \.gz\. In all, 50 files") as error:
        gv.read_cohort(tmp_path)
    assert str(error.value).count("Rename") == 1


def test_nearest_applicable_sidecar_takes_precedence(tmp_path):
    sidecars = {
        "bold.json": 3.0,
        "task-film_bold.json": 2.5,
        "task-film_acq-other_bold.json": 9.0,
        "sub-b/sub-b_task-film_bold.json": 1.5,
        "sub-c/ses-1/sub-c_ses-1_bold.json": 0.8,
    }
    for participant_id in "abc":
        name = f"sub-{participant_id}/ses-1/func/sub-{participant_id}_ses-1_task-film_bold.nii"
        save_scan(tmp_path / name, make_brain(frames=4), tr=1)
    for name, tr in sidecars.items():
        (tmp_path / name).write_text(json.dumps({"RepetitionTime": tr}))
    assert [scan.tr for scan in gv.read_cohort(tmp_path).scans] == [2.5, 1.5, 0.8]


def test_non_temporal_4d_files_are_rejected(tmp_path):
    image = nib.Nifti1Image(make_brain(frames=5), make_affine())
    nib.save(image, tmp_path / "everyone.nii")
    with pytest.raises(CohortError, match="split this 4D file"):
        gv.read_cohort(tmp_path, pd.DataFrame({"participant_id": list("abcde")}))
    image.header.set_intent("t test", (20,))
    nib.save(image, tmp_path / "everyone.nii")
    with pytest.raises(ScanError, match="bucket of statistics"):
        gv.read_cohort(tmp_path)
    bucket = nib.Nifti1Image(make_brain(frames=2), make_affine())
    labels = b'<AFNI_atr atr_name="BRICK_LABS" >"faces#0_Coef~faces#0_Tstat"</AFNI_atr>'
    bucket.header.extensions.append(nib.nifti1.Nifti1Extension("afni", labels))
    nib.save(bucket, tmp_path / "everyone.nii")
    with pytest.raises(ScanError, match="bucket of statistics"):
        gv.read_cohort(tmp_path)


@pytest.mark.parametrize(
    ("size", "unit", "voxel_mm"),
    [(0.2, "mm", 0.2), (200, "micron", 0.2), (0.005, "meter", 5), (5, "meter", 5)],
)
def test_voxel_size_is_preserved_for_small_brains_and_other_units(tmp_path, size, unit, voxel_mm):
    image = nib.Nifti1Image(make_brain(), np.diag([size, size, size, 1]))
    image.header.set_xyzt_units(unit)
    nib.save(image, tmp_path / "scan.nii")
    space = prepare_store(tmp_path, tmp_path / "store").space
    np.testing.assert_allclose(space.grid.voxel_mm, voxel_mm, rtol=1e-5)
    np.testing.assert_array_equal(space.mask, make_brain() > 0)


@pytest.mark.parametrize(
    "setting", ["clean.low_pass=0.1", "prepare.max_frames=5", "split.test_fraction=0.4"]
)
def test_ineffective_setting_is_rejected(tmp_path, setting):
    write_cohort(tmp_path)
    with pytest.raises(gv.GpuvaeError, match=f"{setting.partition('=')[0]} would have no effect"):
        gv.check(gv.read_cohort(tmp_path), settings=[setting])


@pytest.mark.parametrize(
    ("suffix", "dtype", "frame_count"), [(".mgz", "u1", 0), (".mgz", "i2", 5), (".mgh", "f4", 5)]
)
def test_mgh_volumes_match_nibabel(tmp_path, suffix, dtype, frame_count):
    left_inferior_anterior = make_affine()[:, [0, 2, 1, 3]] * [-1, -1, 1, 1]
    image = nib.MGHImage((make_brain(frames=frame_count) / 6).astype(dtype), left_inferior_anterior)
    image.header["tr"] = 80
    nib.save(image, tmp_path / f"scan{suffix}")
    store = prepare_store(tmp_path, tmp_path / "store", IDENTITY_SETTINGS)
    assert_equal_in_world_space(store.image(0), image, store.space.mask)
    np.testing.assert_array_equal(store.space.n_voxels, np.count_nonzero(make_brain()))
    assert store.scans[0].tr == (0.08 if frame_count else None)


def test_truncated_mgz_and_surface_mgh_errors_name_the_files(tmp_path):
    nib.save(nib.MGHImage(make_brain(), make_affine()), tmp_path / "a.mgz")
    (tmp_path / "a.mgz").write_bytes((tmp_path / "a.mgz").read_bytes()[:600])
    nib.save(nib.MGHImage(np.ones((642, 1, 1), "f4"), np.eye(4)), tmp_path / "b.mgh")
    with pytest.raises(ScanError, match=r"(?s)a\.mgz.*Copy it again.*b\.mgh.*642 vertices"):
        gv.read_cohort(tmp_path)


@pytest.mark.parametrize(
    ("name", "extra_axes", "intent", "message"),
    [
        ("scan", (1, 3), 0, "displacement field"),
        ("scan", (3,), 1006, "displacement field"),
        ("scan", (3,), 2006, "displacement field"),
        ("anat2std_warp", (3,), 0, "displacement field"),
        ("sub-01_desc-preproc_dwi", (7,), 0, "diffusion data"),
        ("data", (9,), 0, "diffusion data"),
    ],
)
def test_vector_fields_and_diffusion_data_are_rejected(tmp_path, name, extra_axes, intent, message):
    data = make_brain(frames=extra_axes[-1]).reshape(*make_brain().shape, *extra_axes)
    image = nib.Nifti1Image(data, make_affine())
    image.header["intent_code"] = intent
    nib.save(image, tmp_path / f"{name}.nii")
    (tmp_path / "bvals").write_text("0" + " 1000" * 8)
    with pytest.raises(ScanError, match=rf"{name}\.nii.*{message}.*\(10, 12, 9, "):
        gv.read_cohort(tmp_path)


@pytest.mark.parametrize("suffix", ["label-GM_probseg", "stat-alff_desc-smooth_boldmap"])
def test_derived_maps_use_the_brain_mask_of_their_space(tmp_path, suffix):
    expected = make_brain() > 1000
    save_scan(tmp_path / f"sub-01_space-MNI_res-2_{suffix}.nii", make_brain() / 1500)
    save_scan(tmp_path / "sub-01_space-MNI_res-2_desc-brain_mask.nii.gz", expected.astype("u1"))
    save_scan(tmp_path / "sub-01_desc-brain_mask.nii.gz", (~expected).astype("u1"))
    store = prepare_store(tmp_path, tmp_path / "store", pattern=f"*{suffix}*")
    np.testing.assert_array_equal(store.space.mask, expected)


@pytest.mark.parametrize(
    ("onsets", "tr"), [(3.5 * np.arange(20), 3.5), (np.cumsum([1, 1, 1, 9] * 5), None)]
)
def test_volume_timing_overrides_the_header_tr(tmp_path, onsets, tr):
    save_scan(tmp_path / "sub-01/sub-01_task-a_bold.nii", make_brain(frames=20), tr=1)
    (tmp_path / "task-a_bold.json").write_text(json.dumps({"VolumeTiming": onsets.tolist()}))
    cohort = gv.read_cohort(tmp_path)
    assert cohort.scans[0].tr == tr
    problems = gv.check(cohort, settings={"clean.high_pass": 0.01}).problems
    assert any("VolumeTiming" in problem for problem in problems) == (tr is None)
