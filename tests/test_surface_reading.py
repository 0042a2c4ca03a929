"""Surface files' values, masks and timing, from the file to the store."""

import nibabel as nib
import numpy as np
import pytest
from nibabel import cifti2, gifti
from nilearn import datasets, signal, surface

import gpuvae as gv
from gpuvae.errors import CohortError, RecipeError, ScanError
from gpuvae.store import scan_reader, writer
from tests.support import IDENTITY_SETTINGS, SHARED, needs_shared, prepare_store
from tests.surface_support import (
    FILE_NAMES,
    TR,
    VERTEX_COUNT,
    build_dense_axis,
    get_medial_wall,
    make_series,
    make_spot,
    make_surface_cohort,
    make_thickness,
    save_cifti,
    save_surface_scan,
)

SERIES_FORMATS = ("dtseries", "ptseries", "func.gii", "mgz")


def load_with_nibabel(paths):
    """Return (n_rows, n_columns) of a CIFTI file or of two hemisphere files."""
    if len(paths) == 1:
        return nib.load(paths[0]).get_fdata()
    if paths[0].suffix == ".gii":
        return np.hstack([[array.data for array in nib.load(path).darrays] for path in paths])
    return np.vstack([nib.load(path).get_fdata().reshape(VERTEX_COUNT, -1) for path in paths]).T


def read_all_rows(store, index=0):
    return np.vstack([modality.rows(index) for modality in (store, *store.others)])


def prepare_scans(directory, file_format, scans, settings=(), **options):
    cohort = make_surface_cohort(directory, file_format, scans)
    return gv.prepare(cohort, directory / "store", settings=settings, **options)


@needs_shared
@pytest.mark.parametrize(
    "path", sorted((SHARED / "data/cifti").glob("*")), ids=lambda path: path.name[-24:]
)
def test_real_cifti_values_equal_nibabel(path, tmp_path):
    if "dlabel" in path.name:
        with pytest.raises(ScanError, match=r"dlabel\.nii.*atlas of labels.*--atlas"):
            gv.read_cohort(path)
        return
    image = nib.load(path)
    store = prepare_store(path, tmp_path, IDENTITY_SETTINGS)
    assert store.space.mask.all()
    assert store.space.grid.template == "fsLR"
    assert store.space.grid.axis == image.header.get_axis(1)
    np.testing.assert_allclose(read_all_rows(store), image.get_fdata(), rtol=1e-6, atol=1e-6)


@needs_shared
def test_real_thickness_equals_nibabel(tmp_path):
    cohort = gv.read_cohort(
        SHARED / "data/thickness", pattern="{id}_{hemi}2fsaverage5_20.mgh", where="age > 30"
    )
    store = gv.prepare(cohort, tmp_path)
    assert (store.recipe.prepare.values, store.space.grid.template) == ("measured", "fsaverage")
    for index, scan in enumerate(store.scans):
        names = [f"{scan.person}_{label}2fsaverage5_20.mgh" for label in ("lh", "rh")]
        images = [nib.MGHImage.from_bytes(scan.path.with_name(n).read_bytes()) for n in names]
        expected = np.concatenate([image.get_fdata().ravel() for image in images])
        np.testing.assert_array_equal(store.space.mask, expected != 0)
        np.testing.assert_array_equal(store.rows(index)[0], expected[store.space.mask])


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # nibabel leaves MGH files open
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("file_format", FILE_NAMES)
def test_each_format_equals_nibabel(tmp_path, file_format):
    is_series = file_format in SERIES_FORMATS
    values = make_series(11) if is_series else make_thickness()
    paths = save_surface_scan(tmp_path / FILE_NAMES[file_format].replace("{id}", "sub-1"), values)
    cohort = gv.read_cohort(tmp_path)
    store = gv.prepare(cohort, tmp_path / "store", settings=IDENTITY_SETTINGS)
    expected = load_with_nibabel(paths)
    np.testing.assert_array_equal(store.space.mask, expected[0] != 0)
    np.testing.assert_allclose(store.rows(0), expected[:, store.space.mask], rtol=1e-4)
    assert store.scans[0].tr == (TR if is_series else None)
    assert store.recipe.prepare.values == ("scanner" if is_series else "measured")
    assert store.scans[0].first_frame_digest == scan_reader.hash_first_frame(cohort.scans[0].header)


@pytest.mark.parametrize("file_format", ["dtseries", "func.gii"])
def test_cleaning_equals_nilearn(tmp_path, file_format):
    values = make_series(60) + np.arange(60, dtype=np.float32)[:, None] * ~get_medial_wall()
    store = prepare_scans(tmp_path, file_format, [values], {"prepare.max_frames": 50})
    expected = signal.clean(values[:50, ~get_medial_wall()], detrend=True, standardize=None)
    np.testing.assert_allclose(store.frames[:50], expected / expected.std(axis=0), atol=5e-3)


def test_scaled_big_endian_cifti_equals_nibabel(tmp_path):
    axes = cifti2.SeriesAxis(0, 2000, 9), build_dense_axis()
    values = make_series(9)[None, None, None, None, :, ~get_medial_wall()]
    image = nib.Nifti2Image(values, None, nib.Nifti2Header(endianness=">"), dtype=np.int16)
    xml = cifti2.Cifti2Header.from_axes(axes).to_xml()
    image.header.extensions.append(nib.nifti1.Nifti1Extension(32, xml))
    image.header.set_intent("ConnDenseSeries")
    (path := tmp_path / "scan.dtseries.nii").write_bytes(image.to_bytes())
    assert (nib.load(path).dataobj.dtype, nib.load(path).dataobj.slope != 1) == (">i2", True)
    store = prepare_store(path, tmp_path / "store", IDENTITY_SETTINGS)
    np.testing.assert_allclose(store.rows(0), nib.load(path).get_fdata(), rtol=1e-4)
    assert store.scans[0].tr == 2


@pytest.mark.parametrize(
    ("intent", "encoding", "is_one_array"),
    [("normal", "B64GZ", False), ("none", "B64BIN", False), ("time series", "B64GZ", True)],
)
def test_gifti_series_layouts(tmp_path, intent, encoding, is_one_array):
    values = make_series(11)
    for label, half in zip("LR", np.split(values, 2, axis=1), strict=True):
        arrays = [half.T] if is_one_array else half
        darrays = [gifti.GiftiDataArray(a.copy(), intent, encoding=encoding) for a in arrays]
        nib.save(nib.GiftiImage(darrays=darrays), tmp_path / f"s1.{label}.func.gii")
    store = prepare_store(tmp_path, tmp_path / "store", IDENTITY_SETTINGS)
    np.testing.assert_allclose(store.rows(0), values[:, ~get_medial_wall()], rtol=1e-4)


def test_folded_mgh_vertices_are_in_fortran_order(tmp_path):
    values = make_thickness(vertex_count=10_242)
    for label, half in zip(("lh", "rh"), np.split(values, 2), strict=True):
        folded = half.reshape((1707, 1, 6), order="F")
        nib.save(nib.MGHImage(folded, np.eye(4)), tmp_path / f"{label}.s1.mgh")
    store = prepare_store(tmp_path, tmp_path / "store")
    np.testing.assert_array_equal(store.space.unmask(store.rows(0)[0]), values)
    assert store.image(0)["left"].shape == (1707, 1, 6)


@pytest.mark.parametrize("fill_value", [0, np.nan, -3.5])
@pytest.mark.parametrize("kind", ["thickness", "curvature", "bold", "demeaned", "z-scored"])
def test_medial_wall_is_masked_whatever_the_values(tmp_path, kind, fill_value):
    wall = get_medial_wall()
    if kind in ("thickness", "curvature"):
        offset = 2.5 * (kind == "curvature")
        scans, intensity_type = [make_thickness(n)[None] - offset for n in range(3)], "measured"
    else:
        scans, intensity_type = [make_series(12, n) for n in range(3)], "scanner"
    if kind in ("demeaned", "z-scored"):
        scans, intensity_type = [scan - scan.mean(axis=0) for scan in scans], "demeaned"
    if kind == "z-scored":
        scans = [scan / (scan.std(axis=0) + wall) for scan in scans]
    filled = [np.where(wall, fill_value, scan) for scan in scans]
    store = prepare_scans(tmp_path, "mgh", filled, IDENTITY_SETTINGS)
    np.testing.assert_array_equal(store.space.mask, ~wall)
    assert store.recipe.prepare.values == intensity_type
    np.testing.assert_allclose(store.rows(2), scans[2][:, ~wall], rtol=1e-3, atol=1e-4)


def test_censored_first_frames_are_dropped(tmp_path):
    values = make_series(30)
    values[:9] = np.nan
    store = prepare_scans(tmp_path, "dtseries", [values], IDENTITY_SETTINGS)
    np.testing.assert_allclose(store.rows(0), values[9:, ~get_medial_wall()], rtol=1e-4)


def test_missing_vertices_are_never_a_measured_zero(tmp_path):
    scans = [make_thickness(n) for n in range(4)]
    missing = np.flatnonzero(~get_medial_wall())[[5, 700]]
    scans[1][missing] = 0, np.nan
    store = prepare_scans(tmp_path / "training", "mgh", scans)
    assert store.space.n_voxels == (~get_medial_wall()).sum() - 2
    assert not store.space.mask[missing].any()

    space = prepare_scans(tmp_path / "complete", "mgh", scans[2:]).space
    imputed = space.unmask(
        prepare_scans(tmp_path / "new", "mgh", scans[1:2], like=space).rows(0)[0]
    )
    np.testing.assert_allclose(imputed[missing], np.median(scans[1][scans[1] > 0]))

    scans[1][VERTEX_COUNT:] = 0
    with pytest.raises(ScanError, match=r"sub-001.*lacks \d\d% of the brain, where it is zero"):
        prepare_scans(tmp_path / "half", "mgh", scans)


def test_missing_parcels_of_a_series_stay_in_the_mask_and_lower_its_coverage(tmp_path):
    cohort = make_surface_cohort(tmp_path, "ptseries", [make_series(20, n) for n in range(3)])
    image = nib.load(cohort.scans[0].path)
    values = image.get_fdata(dtype=np.float32).copy()
    values[:, :3] = np.nan
    save_cifti(cohort.scans[0].path, values, image.header.get_axis(1))
    store = prepare_store(cohort.root, tmp_path / "store")
    assert store.space.mask.all()
    assert [scan.coverage for scan in store.scans] == [21 / 24, 1, 1]
    assert not store.frames[:20, :3].any()


def test_sparse_maps_keep_their_zeros(tmp_path):
    centres = [(-50, -20, 40), (45, 25, 0), (-45, -60, 0)]
    masks = [make_spot(centre) > 0.5 for centre in centres]
    store = prepare_scans(tmp_path, "shape.gii", [255 * masks[0], *masks[1:]])
    assert store.recipe.prepare.values == "sparse"
    np.testing.assert_array_equal(store.space.mask, np.any(masks, axis=0))
    np.testing.assert_array_equal(store.rows(0)[0], masks[0][store.space.mask])
    assert store.scans[1].measurements == {"lesion volume": masks[1].sum()}


def test_scattered_zeros_that_would_erode_the_mask_are_refused(tmp_path):
    rng = np.random.default_rng(0)
    scans = [make_thickness(n) * (rng.random(2 * VERTEX_COUNT) > 0.08) for n in range(12)]
    with pytest.raises(ScanError, match=r"Only \d+% of the mask.*prepare.values=sparse"):
        prepare_scans(tmp_path, "mgh", scans)


@pytest.mark.parametrize("file_format", ["dscalar", "shape.gii"])
def test_each_map_of_a_file_is_a_modality(tmp_path, file_format):
    scans = [np.stack([make_thickness(n), make_thickness(n + 10) / 2]) for n in range(3)]
    store = prepare_scans(tmp_path / "two", file_format, scans)
    assert not store.is_series
    np.testing.assert_array_equal(read_all_rows(store, 2), scans[2][:, ~get_medial_wall()])
    with pytest.raises(CohortError, match=r"different numbers of maps: 2 in .* 1 in"):
        make_surface_cohort(tmp_path / "mixed", file_format, [scans[0], scans[1][0]])
    with pytest.raises(CohortError, match=r"holds 6 maps.*at most 4"):
        make_surface_cohort(tmp_path / "many", file_format, [np.vstack(scans)])


@pytest.mark.parametrize("name", ["{h}.cortex.label", "{h}.roi.mgh", "roi.{h}.shape.gii"])
def test_a_mask_file_selects_vertices(tmp_path, caplog, name):
    expected = (make_spot((0, 30, 0), 40) > 0.3) & ~get_medial_wall()
    if name.endswith(".label"):
        for label, half in zip(("lh", "rh"), np.split(expected, 2), strict=True):
            rows = [f"{vertex} 0 0 0 0" for vertex in np.flatnonzero(half)]
            path = tmp_path / name.replace("{h}", label)
            path.write_text("\n".join(["#!ascii label", str(len(rows)), *rows]))
    else:
        path = save_surface_scan(tmp_path / name, expected)[0]
    scans = [make_thickness() + np.linspace(1, 2, 2 * VERTEX_COUNT)]
    for mask in (path, tmp_path / name.replace("{h}", "{hemi}")):
        store = prepare_scans(tmp_path, "mgh", scans, {"prepare.mask": str(mask)})
        np.testing.assert_array_equal(store.space.mask, expected)
    assert "medial wall" not in caplog.text
    assert prepare_scans(tmp_path, "mgh", scans).space.mask.all()
    assert "medial wall is not masked" in caplog.text


def test_prepare_mesh_reaches_the_space(tmp_path):
    path = datasets.fetch_surf_fsaverage("fsaverage5")["pial_left"]
    scans = [make_thickness(vertex_count=10_242)]
    assert not prepare_scans(tmp_path, "dscalar", scans).space.meshes
    prepare_scans(tmp_path, "dscalar", scans, {"prepare.mesh": str(path)})
    actual = gv.Store(tmp_path / "store").space.meshes["left"].coordinates
    np.testing.assert_array_equal(actual, surface.load_surf_mesh(path).coordinates)


@pytest.mark.parametrize(
    "setting", ["prepare.smooth_mm=4", "prepare.voxel_mm=4", "prepare.register=affine"]
)
def test_volume_settings_are_refused(tmp_path, setting):
    cohort = make_surface_cohort(tmp_path, "mgh", [make_thickness()])
    with pytest.raises(RecipeError, match=setting.partition("=")[0]):
        gv.check(cohort, settings=[setting])


def test_prepare_resumes_and_notices_a_changed_right_hemisphere(tmp_path, monkeypatch):
    cohort = make_surface_cohort(tmp_path, "func.gii", [make_series(12, n) for n in range(3)])
    written_rows = []
    write_scan = writer.StoreWriter.write_scan

    def fail_once_on_last_scan(self, scan, entry):
        written_rows.append(entry.row)
        if written_rows.count(2) == 1 and entry.row == 2:
            raise RuntimeError("interrupted")
        write_scan(self, scan, entry)

    monkeypatch.setattr(writer.StoreWriter, "write_scan", fail_once_on_last_scan)
    with pytest.raises(RuntimeError, match="interrupted"):
        gv.prepare(cohort, tmp_path / "store")
    fingerprint = gv.prepare(cohort, tmp_path / "store").fingerprint
    assert sorted(written_rows) == [0, 1, 2, 2]
    right_files = [scan.header.files[1] for scan in cohort.scans]
    right_files[0].write_bytes(right_files[1].read_bytes())
    assert prepare_store(cohort.root, tmp_path / "store").fingerprint != fingerprint


@pytest.mark.parametrize("file_format", ["mgh", "dscalar"])
def test_copies_under_other_ids_are_found(tmp_path, file_format):
    scans = [make_thickness(n) for n in range(14)]
    noise = np.random.default_rng(0).normal(1, 0.003, 2 * VERTEX_COUNT)
    store = prepare_scans(tmp_path, file_format, [*scans, scans[0], scans[1] * noise])
    assert store.roster.find_exact_duplicates() == [["sub-000", "sub-014"]]
    duplicate_sets = store.roster.build_design(store.recipe).duplicate_sets
    assert sorted(duplicate_sets) == [["sub-000", "sub-014"], ["sub-001", "sub-015"]]
