"""Normative models of surface data: the graph's smoothing, and the command on each layout."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import diags_array, eye_array
from scipy.sparse.linalg import expm_multiply

import gpuvae as gv
from gpuvae.cohort.surface_grid import SurfaceGrid, build_cortex_axis
from gpuvae.normative.surface_graph import UNIT_MM, SurfaceGraph
from gpuvae.store.space import SurfaceSpace
from tests.support import assert_valid_in_browser
from tests.surface_support import (
    EFFECT_MM,
    get_coordinates,
    make_series,
    make_surface_cohort,
    make_thickness,
)

REFERENCE = "group == 'healthy'"
SETTINGS = {"deviations.steps": 100, "split.folds": 3}
GROUPS = ["healthy"] * 30 + ["unseen"] * 20 + ["thin"] * 10


def build_graph(vertex_count, template):
    grid = SurfaceGrid(build_cortex_axis(vertex_count), template=template)
    space = SurfaceSpace(grid, np.ones(2 * vertex_count, bool))
    return space, SurfaceGraph(space, torch.device("cpu"))


def make_thickness_cohort(directory, file_format, groups, first=0, offset=0, **columns):
    scans = [
        make_thickness(first + index, -1.2 * (group == "thin"))
        for index, group in enumerate(groups)
    ]
    scans = [(scan + offset) * (scan > 0) for scan in scans]
    return make_surface_cohort(directory, file_format, scans, first, group=groups, **columns)


def load_maps(directory, table, space):
    names = table["participant_id"]
    return np.array([space.load_image(directory / "maps" / f"{name}_z") for name in names])


def assert_minima_are_at_the_effect(z_maps, space):
    positions = get_coordinates()[space.mask][z_maps.argmin(axis=1)]
    assert (np.linalg.norm(positions - EFFECT_MM, axis=1) < 25).all()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Return the output directory, the table and the space of a norm of MGH files."""
    directory = tmp_path_factory.mktemp("surface-norm")
    cohort = make_thickness_cohort(directory, "mgh", GROUPS, site=["A", "B"] * 30)
    table = gv.deviations(cohort, directory / "out", REFERENCE, settings=SETTINGS)
    return directory / "out", table, gv.load_norm(directory / "out").space


@pytest.mark.parametrize("sigma", [0.7, 10])
def test_smoothing_matches_the_matrix_exponential(sigma):
    space, graph = build_graph(2562, "fsaverage")
    rows = np.random.default_rng(0).normal(size=(2, space.n_voxels))
    starts, ends = (space.coordinates_mm[columns] for columns in space.adjacency.nonzero())
    time = 2 * (sigma * UNIT_MM / np.linalg.norm(starts - ends, axis=1).mean()) ** 2
    walk = diags_array(1 / space.adjacency.sum(axis=1)) @ space.adjacency
    expected = expm_multiply(time * (walk - eye_array(space.n_voxels)), rows.T).T
    np.testing.assert_allclose(graph.smooth_rows(torch.tensor(rows), sigma), expected, atol=1e-3)


def test_vertices_without_a_mesh_are_smoothed_only_towards_their_mean():
    rows = torch.randn(1, 200, generator=torch.Generator().manual_seed(0)) + 3
    smoothed = build_graph(100, "")[1].smooth_rows(rows, 4)
    np.testing.assert_allclose(smoothed - rows.mean(), (rows - rows.mean()) / np.e, atol=1e-5)


def test_thinning_is_localised_and_healthy_participants_are_calibrated(fitted):
    directory, table, space = fitted
    z_maps = load_maps(directory, table, space)
    assert_minima_are_at_the_effect(z_maps[50:], space)
    assert (table["p_value"][50:] <= 0.05).all()
    assert 0.035 < (np.abs(z_maps[30:50]) > 1.96).mean() < 0.07
    left = nib.MGHImage.from_bytes((directory / table["map"][0]).read_bytes()).get_fdata().ravel()
    np.testing.assert_array_equal(left, space.unmask(z_maps[0])[:642])


def test_only_the_thinned_group_has_significant_overlap(fitted):
    directory, table, space = fitted
    peaks = pd.read_csv(directory / "peaks.tsv", sep="\t")
    assert set(peaks["group"]) == {"thin"}
    peak = peaks.loc[peaks["cluster_size"].idxmax()]
    assert (peak["direction"], peak["structure"]) == ("below", "cortex_left")
    assert np.linalg.norm(peak[list("xyz")].to_numpy(float) - EFFECT_MM) < 30
    proportions, significant, log_p = (
        space.load_image(directory / f"overlap/thin_mean_below{suffix}")
        for suffix in ("", "_significant", "_log_p")
    )
    expected = (load_maps(directory, table[50:], space) < -1.96).mean(axis=0)
    np.testing.assert_allclose(proportions, expected, atol=1e-6)
    np.testing.assert_array_equal(significant, proportions * (log_p >= -np.log10(0.05)))


def test_site_table_counts_the_rows_of_the_deviation_table(fitted):
    directory, table, space = fitted
    table = table.assign(
        site=["A", "B"] * 30,
        group=np.where(table["reference"], "reference", GROUPS),
        unusual=table["p_value"] <= 0.05,
        extreme=(np.abs(load_maps(directory, table, space)) > 1.96).mean(axis=1),
    )
    expected = table.groupby(["site", "group"])[["unusual", "extreme"]].mean()
    actual = pd.read_csv(directory / "sites.tsv", sep="\t", index_col=["site", "group"])
    pd.testing.assert_frame_equal(actual[list(expected)], expected, atol=1e-5)
    assert (actual["n_reference"] == 15).all()


def test_report_describes_vertices_and_names_no_participant(fitted):
    page = (fitted[0] / "report.html").read_text()
    assert "No vertex has a significant excess" in page
    assert "smallest corrected p ≤ 0.01" in page
    assert "at each vertex" in page
    assert "sub-0" not in page
    assert_valid_in_browser(fitted[0] / "report.html", fitted[0] / "individuals.html")


def test_saved_norm_gives_the_same_maps_in_the_new_scans_format(fitted, tmp_path):
    directory, table, space = fitted
    norm_copy = shutil.copytree(directory / "norm", tmp_path / "norm")
    cohort = make_thickness_cohort(tmp_path, "shape.gii", ["thin"] * 2, 58, site=["A", "B"])
    actual = gv.deviations(cohort, tmp_path / "out", norm=norm_copy)
    np.testing.assert_allclose(actual["score"], table["score"][58:], rtol=1e-3)
    left = nib.load(tmp_path / "out/maps/sub-059_z_hemi-L.shape.gii").agg_data()
    expected = space.unmask(load_maps(directory, table[59:], space)[0])[:642]
    np.testing.assert_allclose(left, expected, atol=1e-3)


def test_adapted_norm_removes_a_new_sites_offset(fitted, tmp_path):
    groups = ["healthy"] * 15 + ["unseen"] * 15 + ["thin"] * 3
    cohort = make_thickness_cohort(tmp_path, "mgh", groups, 100, offset=0.3, site="C")
    table = gv.deviations(cohort, tmp_path / "out", REFERENCE, norm=fitted[0])
    z_maps = load_maps(tmp_path / "out", table, fitted[2])
    assert 0.03 < (np.abs(z_maps[15:30]) > 1.96).mean() < 0.08
    assert_minima_are_at_the_effect(z_maps[30:], fitted[2])


@pytest.mark.parametrize("file_format", ["dscalar", "pscalar"])
def test_thinning_is_found_without_a_mesh(file_format, tmp_path):
    cohort = make_thickness_cohort(tmp_path, file_format, ["healthy"] * 24 + ["thin"])
    table = gv.deviations(cohort, tmp_path / "out", REFERENCE, settings=SETTINGS)
    assert table["map"].iloc[-1] == f"maps/sub-024_z.{file_format}.nii"
    z = nib.load(tmp_path / "out" / table["map"].iloc[-1]).get_fdata()[0]
    values = np.vstack([nib.load(scan.path).get_fdata() for scan in cohort.scans])
    assert (values[-1] - values[:-1].mean(axis=0))[z.argmin()] < -0.15
    assert table["p_value"].iloc[-1] <= 0.05
    assert "focal z</th>" in (tmp_path / "out/individuals.html").read_text()


@pytest.mark.parametrize("file_format", ["dtseries", "ptseries"])
def test_series_get_an_amplitude_map(file_format, tmp_path):
    scans = [make_series(30, seed) for seed in range(21)]
    is_left = np.arange(1284) < 642
    scans[-1] = scans[-1] + 2 * (scans[-1] - scans[-1].mean(axis=0)) * is_left
    cohort = make_surface_cohort(tmp_path, file_format, scans, group=["healthy"] * 20 + ["x"])
    table = gv.deviations(cohort, tmp_path / "out", REFERENCE, settings={"deviations.steps": 20})
    assert table["score_amplitude"].iloc[-1] > table["score_amplitude"][:-1].max()
    (path,) = (tmp_path / "out/plain_maps").glob("sub-020_amplitude_z.?scalar.nii")
    left, right = np.array_split(nib.load(path).get_fdata()[0], 2)
    assert left.mean() > right.mean() + 3
