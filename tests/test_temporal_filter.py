"""Band-pass filtering, checked against scipy."""

import numpy as np
import pytest
from scipy import signal
from scipy.interpolate import CubicSpline

from gpuvae.config.recipe import CleanSettings
from gpuvae.store.temporal_filter import build_band_pass, estimate_degrees_of_freedom

BAND_PASS_SETTINGS = CleanSettings(high_pass=0.01, low_pass=0.08, detrend=False)


def filter_with_scipy(series, tr, cutoffs=(0.01, 0.08), band_type="band", **options):
    sections = signal.butter(5, cutoffs, band_type, output="sos", fs=1 / tr)
    return signal.sosfiltfilt(sections, series, axis=0, **options)


def make_noise(frame_count):
    return np.random.default_rng(0).standard_normal((frame_count, 3), np.float32)


@pytest.mark.parametrize(
    ("tr", "settings", "band_type"),
    [
        (2.0, {"low_pass": 0.1}, "low"),
        (0.72, {"high_pass": 0.0005}, "high"),
        (0.1, {"high_pass": 0.008, "low_pass": 0.08}, "band"),
        (2.0, {"high_pass": 0.01, "low_pass": 0.2499}, "band"),
    ],
)
def test_single_precision_filter_matches_scipy_at_extreme_cutoffs(tr, settings, band_type):
    series = make_noise(3001)
    cutoffs = np.squeeze(list(settings.values()))
    expected = filter_with_scipy(signal.detrend(series.astype(float), 0), tr, cutoffs, band_type)
    actual = build_band_pass(np.arange(3001), None, CleanSettings(**settings), tr)(series)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.std())


@pytest.mark.parametrize(
    "censored_indices",
    [[20, 179], [1, 2, 197, 198], [*range(95, 105)], [*range(1, 199, 2)]],
    ids=["mirrored", "near the ends", "consecutive", "alternate"],
)
def test_censored_frames_are_interpolated_with_a_cubic_spline(censored_indices):
    kept_indices = np.setdiff1d(np.arange(200), censored_indices)
    series = make_noise(len(kept_indices))
    expected = filter_with_scipy(CubicSpline(kept_indices, series)(np.arange(200)), 2.0)[
        kept_indices
    ]
    np.testing.assert_allclose(
        build_band_pass(kept_indices, None, BAND_PASS_SETTINGS, 2.0)(series), expected, atol=1e-4
    )


def test_long_gaps_are_interpolated_linearly():
    kept_indices = np.r_[0:80, 120:200]
    series = make_noise(len(kept_indices))
    interpolated = np.column_stack(
        [np.interp(np.arange(200), kept_indices, voxel) for voxel in series.T]
    )
    expected = filter_with_scipy(interpolated, 2.0)[kept_indices]
    np.testing.assert_allclose(
        build_band_pass(kept_indices, None, BAND_PASS_SETTINGS, 2.0)(series), expected, atol=1e-4
    )


@pytest.mark.parametrize("frame_count", [12, 33, 34])
def test_padding_is_shortened_for_short_series(frame_count):
    series = make_noise(frame_count)
    expected = filter_with_scipy(series.astype(float), 2.0, padlen=frame_count - 1)
    actual = build_band_pass(np.arange(frame_count), None, BAND_PASS_SETTINGS, 2.0)(series)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("rank", [3, 8, 40])
def test_estimated_degrees_of_freedom_equal_the_rank_of_a_projection(rank):
    basis = np.linalg.qr(np.random.default_rng(1).normal(size=(100, rank)))[0]
    actual = estimate_degrees_of_freedom((basis @ basis.T).__matmul__, 100)
    assert actual == pytest.approx(rank, rel=0.05)
