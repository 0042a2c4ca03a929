"""Training on smoothed maps, whose shifted copies have a far higher loss than they do."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import gpuvae as gv
from tests.support import make_brain, make_cohort


@pytest.fixture(scope="module")
def smooth_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("smooth")
    rng = np.random.default_rng(0)
    shape = (24, 28, 22)
    anatomy = (make_brain(shape) > 0) * rng.uniform(size=shape)
    scans = [gaussian_filter(anatomy * rng.uniform(0.5, 1.5, shape), 1.5) for _ in range(40)]
    cohort = make_cohort(directory, np.float32(scans))
    return gv.prepare(cohort, directory / "store", settings={"prepare.values": "measured"})


def train_mean_view(store, settings):
    return gv.train(store, settings={"model.views": "mean", **settings}, device="cpu").history


@pytest.mark.parametrize("seed", range(3))
def test_mean_view_loss_ends_by_falling(smooth_store, seed):
    history = train_mean_view(smooth_store, {"seed": seed})
    assert history["loss"].iloc[-1] < history["loss"].iloc[-2]


def test_reported_loss_changes_only_with_the_weights(smooth_store):
    history = train_mean_view(smooth_store, {"train.learning_rate": 1e-12})
    np.testing.assert_allclose(history["loss"], history["loss"].iloc[0], rtol=1e-4)
