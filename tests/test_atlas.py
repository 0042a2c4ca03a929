"""An atlas's table of region names must be indexed by the labels of its image."""

import nibabel as nib
import numpy as np
import pytest

from gpuvae.cohort.surface_grid import SurfaceGrid, build_cortex_axis
from gpuvae.errors import RecipeError
from gpuvae.latents.atlas import get_region_names, get_voxel_labels, read_region_names
from gpuvae.store.grid import Grid
from gpuvae.store.space import SurfaceSpace, VolumeSpace
from tests.support import SHARED, needs_shared, save_scan


def write_atlas(directory, labels, names):
    rows = "".join(f"{index}\t{name}\n" for index, name in names.items())
    (directory / "atlas.tsv").write_text(f"index\tname\n{rows}")
    return save_scan(directory / "atlas.nii", np.resize(np.int16([0, *labels]), (4, 4, 4)))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([1, 2, 3], {0: "Insula", 1: "Cuneus", 2: "Putamen"}),
        ([1, 3], {0: "Insula", 1: "Cuneus", 2: "Putamen"}),
        ([2, 4, 6], {1: "Insula", 2: "Cuneus", 3: "Putamen"}),
    ],
)
def test_region_table_indexed_by_row_is_rejected(tmp_path, labels, names):
    with pytest.raises(RecipeError, match=r"atlas\.tsv: its indices run from"):
        read_region_names(write_atlas(tmp_path, labels, names))


@pytest.mark.parametrize(
    "names",
    [
        {0: "???", 1: "Insula", 2: "Cuneus", 3: "Putamen"},
        {0: "Hintergrund", 1: "Insula", 2: "Cuneus", 3: "Putamen"},
        {0: "Background", 1: "Insula", 2: "Cuneus"},
        {1: "Insula", 2: "Cuneus", 3: "Putamen", 4: "Amygdala"},
    ],
)
def test_region_table_may_list_background_and_absent_labels(tmp_path, names):
    assert read_region_names(write_atlas(tmp_path, [1, 2, 3], names))[1] == "Insula"


def write_annotations(directory, labels, names):
    colours = np.c_[np.arange(1, len(names) + 1), np.zeros((len(names), 3), int)]
    for hemisphere in ("lh", "rh"):
        nib.freesurfer.write_annot(directory / f"{hemisphere}.aparc.annot", labels, colours, names)
    return directory / "lh.aparc.annot"


def build_surface_space(axis, template=""):
    return SurfaceSpace(SurfaceGrid(axis, template=template), np.ones(len(axis), bool))


def test_annotations_of_a_finer_fsaverage_name_the_regions_of_each_hemisphere(tmp_path):
    path = write_annotations(tmp_path, np.arange(2562) % 3, ["unknown", "insula", "cuneus"])
    space = build_surface_space(build_cortex_axis(642), "fsaverage")
    names = get_region_names(path, space)
    assert names[:3].tolist() == [None, "left insula", "left cuneus"]
    assert names[642:645].tolist() == [None, "right insula", "right cuneus"]
    assert len(set(get_voxel_labels(path, space))) == 5


@pytest.mark.parametrize(("vertex_count", "template"), [(642, ""), (2562, "fsLR")])
def test_annotations_of_another_mesh_are_refused(tmp_path, vertex_count, template):
    path = write_annotations(tmp_path, np.arange(2562) % 2, ["insula", "cuneus"])
    with pytest.raises(RecipeError, match="another mesh"):
        get_voxel_labels(path, build_surface_space(build_cortex_axis(vertex_count), template))


def test_atlas_of_the_other_form_is_refused(tmp_path):
    with pytest.raises(RecipeError, match=r"expected a \.dlabel\.nii"):
        get_voxel_labels(tmp_path / "atlas.nii.gz", build_surface_space(build_cortex_axis(4)))
    space = VolumeSpace(Grid((2, 2, 2), np.eye(4)), np.ones((2, 2, 2), bool))
    with pytest.raises(RecipeError, match="expected a NIfTI"):
        get_voxel_labels(tmp_path / "lh.aparc.annot", space)


@needs_shared
def test_dlabel_regions_reproduce_the_parcellation_of_workbench():
    directory = SHARED / "data/cifti"
    dense, parcels = (nib.load(next(directory.glob(f"*.{kind}tseries.nii"))) for kind in "dp")
    path = next(directory.glob("*.dlabel.nii"))
    names = get_region_names(path, build_surface_space(dense.header.get_axis(1)))
    parcel_axis = parcels.header.get_axis(1)
    parcel_names = get_region_names(path, build_surface_space(parcel_axis))
    is_named = parcel_axis.name != "MEDIAL.WALL"
    assert parcel_names[is_named].tolist() == parcel_axis.name[is_named].tolist()
    actual = [dense.get_fdata()[:, names == name].mean(axis=1) for name in parcel_names[is_named]]
    np.testing.assert_allclose(np.transpose(actual), parcels.get_fdata()[:, is_named], rtol=1e-4)
