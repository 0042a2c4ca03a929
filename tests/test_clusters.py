"""The cluster table of a map, against nilearn's and SciPy's."""

import numpy as np
import pandas as pd
import pytest
from nilearn.reporting import get_clusters_table
from scipy.ndimage import gaussian_filter, label, maximum_filter
from scipy.spatial.distance import cdist, pdist

from gpuvae.cohort.surface_grid import SurfaceGrid, build_cortex_axis
from gpuvae.evaluation.clusters import MIN_PEAK_DISTANCE_MM, find_clusters, list_peak_columns
from gpuvae.store.grid import Grid
from gpuvae.store.space import SurfaceSpace, VolumeSpace
from gpuvae.store.space.meshes import load_fsaverage_mesh
from tests.support import make_affine, make_brain


@pytest.fixture(scope="module")
def space():
    mask = make_brain((20, 24, 18)) > 0
    return VolumeSpace(Grid(mask.shape, make_affine()), mask)


@pytest.fixture(scope="module")
def statistic(space):
    field = gaussian_filter(np.random.default_rng(0).normal(size=space.mask.shape), 1)[space.mask]
    return (field * (np.abs(field) > field.std())).astype(np.float32)


def get_nilearn_table(space, statistic):
    threshold = np.abs(statistic[statistic != 0]).min() / 2
    return get_clusters_table(
        space.to_image(statistic), threshold, two_sided=True, min_distance=MIN_PEAK_DISTANCE_MM
    )


def test_clusters_match_nilearn(space, statistic):
    table = get_nilearn_table(space, statistic)
    table = table[table["Cluster Size (mm3)"] != ""]  # the other rows are subpeaks
    table = table.sort_values("Peak Stat", key=np.abs, ascending=False)
    expected = table[["X", "Y", "Z", "Cluster Size (mm3)", "Peak Stat"]].to_numpy(float)
    peaks = pd.DataFrame(find_clusters(space, statistic, statistic, ""))
    assert set(peaks) == set(list_peak_columns(space))
    actual = peaks.query("peak == 1")[["x", "y", "z", "size_mm3", "statistic"]].to_numpy(float)
    assert len(actual) > 10
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert peaks["cluster_size"].sum() == np.count_nonzero(statistic)
    assert find_clusters(space, 0 * statistic, statistic, "") == []


def test_sub_peaks_match_nilearn(space, statistic):
    table = get_nilearn_table(space, statistic)
    expected = table.loc[table["Cluster Size (mm3)"] == "", ["X", "Y", "Z"]].to_numpy(float)
    peaks = pd.DataFrame(find_clusters(space, statistic, statistic, ""))
    actual = peaks.query("2 <= peak <= 4")[["x", "y", "z"]].to_numpy()  # nilearn lists three
    assert len(expected) > 5
    assert sorted(map(tuple, actual)) == sorted(map(tuple, expected))


def test_every_peak_is_a_local_maximum_with_its_own_p_value(space, statistic):
    statistic = np.abs(statistic)
    p_values = np.random.default_rng(1).uniform(size=space.n_voxels)
    peaks = pd.DataFrame(find_clusters(space, statistic, 2 * statistic, "", p_values))
    columns = cdist(peaks[["x", "y", "z"]], space.coordinates_mm).argmin(axis=1)
    np.testing.assert_array_equal(peaks["p_corrected"], p_values[columns])
    np.testing.assert_array_equal(peaks["value"], 2 * statistic[columns])
    labels = label(space.unmask(statistic))[0][space.mask]
    assert peaks["peak"].max() > 4
    for _, rows in peaks.assign(column=columns).groupby("cluster"):
        (cluster_label,) = set(labels[rows["column"]])
        maxima = maximum_filter(space.unmask(statistic * (labels == cluster_label)), 3)[space.mask]
        np.testing.assert_array_equal(maxima[rows["column"]], rows["statistic"])
        assert (pdist(rows[["x", "y", "z"]]) > MIN_PEAK_DISTANCE_MM).all()
        assert rows["statistic"].is_monotonic_decreasing


@pytest.mark.parametrize("template", ["fsaverage", ""])
def test_surface_peaks_name_their_vertices(template):
    space = SurfaceSpace(
        SurfaceGrid(build_cortex_axis(2562), ".mgh", template), np.arange(5124) > 2
    )
    mesh = load_fsaverage_mesh("right", 2562)
    vertices = cdist([(55, -20, 45), (50, -45, 45)], mesh.coordinates).argmin(axis=1)
    distances = cdist(mesh.coordinates[vertices], mesh.coordinates)
    right = (np.array([[-9], [-8]]) + distances / 4).min(axis=0).clip(max=0)
    statistic = np.r_[np.zeros(2562), right][space.mask]
    peaks = pd.DataFrame(find_clusters(space, statistic, statistic, ""))
    assert set(peaks) == set(list_peak_columns(space))
    first = peaks.iloc[0]
    assert first[["structure", "vertex", "sign"]].tolist() == [
        "cortex_right",
        vertices[0],
        "negative",
    ]
    assert peaks["cluster_size"].sum() == np.count_nonzero(right)
    assert peaks["size_mm3"].isna().all()
    if template:
        assert peaks.loc[1, ["cluster", "peak", "vertex"]].tolist() == [1, 2, vertices[1]]
        expected_mm2 = mesh.vertex_areas_mm2[right != 0].sum()
        assert peaks["size_mm2"].sum() == pytest.approx(expected_mm2, abs=len(peaks))
    else:
        assert len(peaks) == 1
        assert first[["x", "size_mm2"]].isna().all()
