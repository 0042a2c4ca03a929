"""Surface spaces: maps in each format, meshes, clusters and mirroring."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel import cifti2
from nilearn import datasets, surface

from gpuvae import io
from gpuvae.cohort.surface_grid import SurfaceGrid, build_cortex_axis
from gpuvae.errors import RecipeError
from gpuvae.store.space import SurfaceSpace, restore_space
from gpuvae.store.space.meshes import find_hemisphere_files, load_fsaverage_mesh, read_meshes
from tests.support import SHARED, needs_shared

CIFTI_DIRECTORY = SHARED / "data/cifti"


def build_fsaverage_space(extension=".mgh", vertex_count=642, mgh_header=b""):
    grid = SurfaceGrid(build_cortex_axis(vertex_count), extension, "fsaverage", mgh_header)
    return SurfaceSpace(grid, np.arange(2 * vertex_count) % 50 != 7)


def save_and_restore(space, directory):
    io.save_arrays(directory / "space.safetensors", space.to_arrays())
    return restore_space(io.load_arrays(directory / "space.safetensors")[0])


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "suffix", "intent"),
    [("*dtseries.nii", ".dscalar.nii", 3006), ("*ptseries.nii", ".pscalar.nii", 3008)],
)
def test_cifti_maps_read_back_equal_with_the_input_axis(tmp_path, pattern, suffix, intent):
    source = nib.load(next(CIFTI_DIRECTORY.glob(pattern)))
    axis, expected = source.header.get_axis(1), source.get_fdata(dtype=np.float32)
    space = save_and_restore(SurfaceSpace(SurfaceGrid(axis), np.ones(len(axis), bool)), tmp_path)
    assert space.grid.matches(SurfaceGrid(axis))
    assert space.save_image(expected, tmp_path / "map") == [tmp_path / f"map{suffix}"]
    saved = nib.load(tmp_path / f"map{suffix}")
    np.testing.assert_array_equal(saved.get_fdata(), expected)
    assert saved.header.get_axis(1) == axis
    assert saved.nifti_header["intent_code"] == intent


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # nibabel leaves MGH files open
@pytest.mark.parametrize("extension", [".mgh", ".mgz", ".func.gii", ".shape.gii"])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_hemisphere_maps_read_back_equal(tmp_path, extension, shape):
    space = save_and_restore(build_fsaverage_space(extension), tmp_path)
    rows = np.random.default_rng(0).normal(size=(*shape, space.n_voxels)).astype(np.float32)
    left, right = space.save_image(rows, tmp_path / "map")
    assert (left.name, right.name) == (f"map_hemi-L{extension}", f"map_hemi-R{extension}")
    load = surface.load_surf_data if ".gii" in extension else lambda p: nib.load(p).get_fdata()
    values = np.concatenate([load(path) for path in (left, right)]).squeeze()
    np.testing.assert_array_equal(values[space.mask].T, rows)
    assert not values[~space.mask].any()
    np.testing.assert_array_equal(space.load_image(tmp_path / "map"), rows)


def test_mgh_maps_keep_a_folded_header():
    source = nib.MGHImage(np.zeros((107, 1, 6), np.int16), np.diag([2.0, 1, 1, 1]))
    space = build_fsaverage_space(mgh_header=source.header.binaryblock)
    row = np.arange(space.n_voxels) + 0.5
    left = nib.MGHImage.from_bytes(space.to_image(row)["left"].to_bytes())
    assert left.shape == source.shape
    np.testing.assert_allclose(left.affine, source.affine)
    np.testing.assert_array_equal(left.get_fdata().ravel("F")[:7], row[:7])


def test_coarse_fsaverage_is_a_closed_mesh_of_the_same_shape():
    fine, coarse = (load_fsaverage_mesh("left", count) for count in (10_242, 2562))
    assert len(coarse.faces) == 2 * 2562 - 4  # Euler's formula
    assert 0.85 < coarse.vertex_areas_mm2.sum() / fine.vertex_areas_mm2.sum() < 1
    volumes = [np.linalg.det(mesh.coordinates[mesh.faces]).sum() for mesh in (fine, coarse)]
    assert volumes[1] == pytest.approx(volumes[0], rel=0.05)  # signed, so the winding agrees


def test_clusters_follow_the_mesh_and_do_not_cross_hemispheres():
    space = build_fsaverage_space(vertex_count=10_242)
    y = space.coordinates_mm[:, 1]
    labels = space.label_clusters((y < -95) | (y > 62))
    assert labels.max() == 4
    for label in range(1, 5):
        assert len(set(y[labels == label] > 0)) == 1
        assert space.locate_columns(np.flatnonzero(labels == label))["structure"].nunique() == 1


def test_only_fs_lr_is_mirrored():
    left = cifti2.BrainModelAxis.from_surface(np.array([0, 1, 3]), 4, "cortex_left")
    right = cifti2.BrainModelAxis.from_surface(np.array([1, 2, 3]), 4, "cortex_right")
    affine = nib.affines.from_matvec(np.diag([-2, 2, 2]), [4, 0, 0])
    mask = np.isin(np.arange(5), [0, 1, 4]).reshape(5, 1, 1)
    axis = left + right + cifti2.BrainModelAxis.from_mask(mask, "thalamus_left", affine)
    space = SurfaceSpace(SurfaceGrid(axis, template="fsLR"), np.ones(9, bool))
    assert space.mirror_columns.tolist() == [0, 3, 5, 1, 4, 2, 8, 7, 6]
    assert space.label_clusters(np.ones(9, bool)).tolist() == [2, 2, 2, 1, 1, 1, 3, 3, 4]
    assert build_fsaverage_space().mirror_columns is None


def test_grids_of_equal_size_on_different_templates_do_not_match():
    axis = build_cortex_axis(642)
    fsaverage, fs_lr, unknown = (SurfaceGrid(axis, ".mgh", t) for t in ("fsaverage", "fsLR", ""))
    assert not fsaverage.matches(fs_lr)
    assert fsaverage.matches(unknown)


@pytest.mark.parametrize(
    ("given", "left", "right"),
    [
        ("S1200.L.mid.32k_fs_LR.surf.gii", None, "S1200.R.mid.32k_fs_LR.surf.gii"),
        ("rh.pial", "lh.pial", None),
        ("tpl_hemi-{hemi}_mid.surf.gii", "tpl_hemi-L_mid.surf.gii", "tpl_hemi-R_mid.surf.gii"),
    ],
)
def test_hemisphere_files_are_paired(tmp_path, given, left, right):
    expected = {"left": tmp_path / (left or given), "right": tmp_path / (right or given)}
    expected["left"].touch()
    with pytest.raises(RecipeError, match="a file for each hemisphere"):
        find_hemisphere_files(tmp_path / given)
    expected["right"].touch()
    assert find_hemisphere_files(tmp_path / given) == expected


def test_custom_mesh_is_validated_and_saved(tmp_path):
    path = Path(datasets.fetch_surf_fsaverage()["pial_left"])
    with pytest.raises(RecipeError, match="has 10,242 vertices, but the scans have 1,284"):
        read_meshes(path, build_fsaverage_space().grid)
    grid = SurfaceGrid(build_cortex_axis(10_242), ".func.gii")
    space = SurfaceSpace(grid, np.ones(grid.shape, bool), custom_meshes=read_meshes(path, grid))
    expected = surface.load_surf_mesh(path).coordinates
    np.testing.assert_allclose(save_and_restore(space, tmp_path).coordinates_mm[:10_242], expected)
