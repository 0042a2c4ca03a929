"""Tangent features of temporally smoothed segments."""

import numpy as np
import pytest
from scipy.signal import detrend, lfilter

from gpuvae.config.recipe import ProbeSettings
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.tangent import (
    TangentExtractor,
    compute_segment_tangent_features,
    compute_tangent_features,
)


def test_smoothed_segments_equal_tangent_features_of_adjacent_frame_means():
    rows, whitening = np.random.default_rng(0).normal(size=(60, 6)), np.eye(6)
    expected = []
    for segment in np.split(rows, 2):
        means = detrend(segment[1:] + segment[:-1], axis=0)
        means /= np.sqrt(np.square(means).mean())
        expected.append(compute_tangent_features(means, np.array([[0, 29]]), whitening))
    actual = compute_segment_tangent_features(
        rows, np.array([[0, 60]]), whitening, 30, total_variance=6, is_smoothed=True
    )
    np.testing.assert_allclose(actual, np.mean(expected, axis=0), atol=1e-7)


@pytest.mark.parametrize(
    ("autocorrelation", "frame_count", "expected"), [(0.5, 40, 1), (0, 40, 0), (0.9, 10, 0)]
)
def test_only_long_autocorrelated_series_are_smoothed(autocorrelation, frame_count, expected):
    noise = np.random.default_rng(0).normal(size=(10 * frame_count, 6))
    spans = np.c_[np.arange(10) * frame_count, np.full(10, frame_count)]
    latents = ViewLatents(lfilter([1], [1, -autocorrelation], noise, axis=0), spans)
    assert TangentExtractor.fit(latents, ProbeSettings()).state["smoothed"] == expected
