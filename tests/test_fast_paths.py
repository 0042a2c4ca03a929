"""The shortcuts that `check` and `prepare` take give the results of the plain computations."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.interpolate import BSpline
from scipy.linalg import orth
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import RidgeCV

from gpuvae.cohort.groups import assign_groups
from gpuvae.cohort.image_header import read_header
from gpuvae.evaluation.confounds import build_spline_basis
from gpuvae.evaluation.table_baselines import predict_with_ridge
from gpuvae.runtime.linalg import compute_orthonormal_basis
from gpuvae.store.grid import Grid
from gpuvae.store.resampling import Resampler
from gpuvae.store.space import VolumeSpace
from tests.support import make_brain, save_scan


@pytest.mark.parametrize("shape", [(40, 5, 1), (60, 12, 3), (8, 20, 1), (30, 1, 2)])
def test_confound_ridge_matches_scikit_learn(shape):
    row_count, column_count, response_count = shape
    rng = np.random.default_rng(0)
    train, test = rng.normal(3, 2, (2, row_count, column_count))
    responses = rng.normal(size=(row_count, response_count)) + 0.3 * train[:, :1]
    responses -= responses.mean(axis=0)
    expected = RidgeCV(np.logspace(-2, 5, 15)).fit(train, responses).predict(test)
    actual = predict_with_ridge(train, responses, test)
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), atol=1e-8)


def test_confound_ridge_without_columns_predicts_the_mean():
    actual = predict_with_ridge(np.zeros((2, 0)), np.array([[-1.0], [1.0]]), np.zeros((3, 0)))
    np.testing.assert_array_equal(actual, np.zeros((3, 1)))


@pytest.mark.parametrize("knot_count", [2, 3, 4])
def test_spline_basis_matches_scipy(knot_count):
    positions = np.arange(60) / 60
    knots = np.r_[0, 0, np.linspace(0, 1, knot_count), 1, 1]
    expected = BSpline.design_matrix(positions, knots, 2).toarray()
    np.testing.assert_allclose(build_spline_basis(positions, knot_count), expected, atol=1e-12)


def test_orthonormal_basis_of_collinear_columns_matches_scipy():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(30, 4)) @ rng.normal(size=(4, 7))
    actual, expected = compute_orthonormal_basis(matrix), orth(matrix)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-12)


def test_group_numbers_match_scipy_connected_components():
    ids = np.array([f"sub-{index:03d}" for index in range(200)])
    triples = np.random.default_rng(0).integers(200, size=(60, 3))
    edges = np.r_[triples[:, :2], triples[:, 1:]].T
    graph = coo_array((np.ones(120), tuple(edges)), shape=(200, 200))
    expected = dict(zip(ids, connected_components(graph, directed=False)[1], strict=True))
    assert assign_groups(ids[::-1], [*ids[triples].tolist(), []]) == expected


@pytest.mark.parametrize("fill_size", [0, 1, 6, 40])
@pytest.mark.parametrize("angle", [0, 0.2])
def test_resampling_a_cropped_frame_matches_blurring_all_of_it(fill_size, angle):
    rng = np.random.default_rng(fill_size)
    volumes = np.zeros((2, 41, 37, 33), np.float32)
    for volume, corner in zip(volumes, [(10, 15, 8), (14, 9, 16)], strict=True):
        region = volume[*(slice(start, start + fill_size) for start in corner)]
        region[:] = rng.normal(size=region.shape)
    affine = nib.affines.from_matvec(2 * nib.eulerangles.euler2mat(angle), [7.3, 5.1, 6.4])
    space = VolumeSpace(Grid((13, 12, 11), affine), rng.random((13, 12, 11)) < 0.7)
    points = nib.affines.apply_affine(affine, np.argwhere(space.mask)).T
    expected = [
        ndimage.map_coordinates(ndimage.gaussian_filter(volume, 0.5), points, order=1)
        for volume in volumes
    ]
    resampler = Resampler(Grid((41, 37, 33), np.eye(4)), space)
    actual = resampler(np.ascontiguousarray(volumes.transpose(0, 3, 2, 1)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("image_type", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("has_extension", [False, True])
def test_compressed_header_matches_nibabel(tmp_path, image_type, has_extension):
    image = image_type(make_brain(frames=12), np.diag([-3.0, 3, 4, 1]), dtype=np.int16)
    if has_extension:
        image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 5000))
    nib.save(image, path := tmp_path / "sub-1_bold.nii.gz")
    actual, expected = read_header(path), nib.load(path)
    proxy = expected.dataobj
    assert (actual.data_file, (*actual.shape, actual.frames)) == (path, expected.shape)
    assert (actual.offset, actual.dtype) == (proxy.offset, proxy.dtype)
    assert (actual.slope, actual.intercept) == (proxy.slope, proxy.inter)
    np.testing.assert_array_equal(actual.affine, expected.affine)


def test_check_imports_no_slow_library(tmp_path):
    script = """
import sys
import gpuvae as gv
result = gv.check(gv.read_cohort(sys.argv[1]), ["age", "sex"])
assert "sex by confounds alone" in result.details
print(*sys.modules)
"""
    for index in range(40):
        save_scan(tmp_path / f"sub-{index}_T1w.nii", make_brain(seed=index))
    rows = "".join(f"sub-{index}\t{20 + index}\t{'FM'[index % 2]}\n" for index in range(40))
    (tmp_path / "participants.tsv").write_text(f"participant_id\tage\tsex\n{rows}")
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    slow_modules = {"torch", "sklearn", "scipy.stats", "scipy.sparse", "scipy.linalg"}
    assert not slow_modules.intersection(modules)
