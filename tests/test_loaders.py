"""Batch samplers, the resident and DALI loaders, and view transforms."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import minmax_scale

import gpuvae as gv
from gpuvae.indexing import split_into_batches
from gpuvae.loaders.batches import load_batches
from gpuvae.loaders.samplers import ShuffledBatchSampler
from gpuvae.runtime.backend import select_backend
from gpuvae.views import build_view_dataset
from gpuvae.views.mean import MeanView
from gpuvae.views.raw import RawView
from tests.support import MINIMAL_SETTINGS, needs_dali

CPU = select_backend("cpu")


def stack_batches(sampler):
    return np.array([sampler[batch] for batch in range(len(sampler))])


def test_each_epoch_has_every_volume_once_in_a_new_order():
    volumes = np.arange(100, 130)
    first, second = stack_batches(ShuffledBatchSampler(volumes, 4, range(15), seed=0)).reshape(
        2, 30
    )
    assert sorted(first) == sorted(second) == volumes.tolist()
    assert first.tolist() != second.tolist()


def test_resuming_and_shards_give_the_same_batches():
    all_batches = stack_batches(ShuffledBatchSampler(np.arange(5), 8, range(9), seed=1))
    np.testing.assert_array_equal(
        stack_batches(ShuffledBatchSampler(np.arange(5), 8, range(4, 9), seed=1)), all_batches[4:]
    )
    np.testing.assert_array_equal(
        stack_batches(ShuffledBatchSampler(np.arange(5), 8, range(9), 1, shard=slice(1, None, 2))),
        all_batches[:, 1::2],
    )


@pytest.mark.parametrize("indices", [[4, 5, 6], [4, 6, 5, 7], [4, 4, 6], [6, 5, 4], [0], [39, 40]])
def test_resident_loader_returns_the_requested_rows(store, indices):
    volumes = build_view_dataset(store, "raw")
    frames, means, *_ = next(load_batches(volumes, [np.array(indices)], CPU))
    np.testing.assert_array_equal(frames, store.frames[indices])
    np.testing.assert_array_equal(means, store.means[np.array(indices) // 40])


def test_grouped_batches_contain_all_volumes_of_each_participant():
    participant_indices = np.repeat(np.arange(12), 33)
    for batch in stack_batches(
        ShuffledBatchSampler(np.arange(12 * 33), 4 * 33, range(6), 0, participant_indices)
    ):
        assert np.unique(participant_indices[batch], return_counts=True)[1].tolist() == [33] * 4


@needs_dali
@pytest.mark.parametrize("view", ["mean", "fluctuation", "raw"])
def test_dali_batches_equal_resident_batches(store, view):
    volumes = build_view_dataset(store, view)
    all_indices = np.arange(len(volumes.scan_indices))
    resumed_shard = ShuffledBatchSampler(
        all_indices, 16, range(3, 20), seed=2, shard=slice(1, None, 2)
    )
    for sampler in (resumed_shard, split_into_batches(all_indices, 37)):
        actual, expected = (
            list(load_batches(volumes, sampler, CPU, loader)) for loader in ("dali", "resident")
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@needs_dali
def test_dali_scores_equal_resident_scores(store):
    def compute_scores(loader):
        settings = MINIMAL_SETTINGS | {"train.feed": loader}
        model = gv.train(store, people=store.roster.people[:28], settings=settings, device="cpu")
        return gv.probe(gv.encode(store, model, device="cpu"), "age")

    pd.testing.assert_frame_equal(
        compute_scores("dali"), compute_scores("resident"), check_exact=True
    )


def test_the_raw_view_is_rescaled_and_thresholded(cohort, tmp_path):
    store = gv.prepare(cohort, tmp_path, "thesis")
    volumes = build_view_dataset(store, "raw")
    rows = RawView(0.6)(
        next(load_batches(volumes, [np.flatnonzero(volumes.scan_indices == 3)], CPU))
    )
    expected = minmax_scale(store.rows(3).ravel()).reshape(rows.shape)
    assert ((expected > 0) & (expected < 0.6)).any()
    np.testing.assert_allclose(rows, expected * (expected >= 0.6), atol=1e-3)


def test_augmentations_flip_and_shift_the_image(store):
    view, space = MeanView(store.space, "scanner"), store.space
    volume = np.random.default_rng(0).uniform(1, 2, space.mask.shape).astype(np.float32)
    volume /= volume[space.mask].mean()
    rows = [torch.from_numpy(volume[space.mask][None])]
    np.testing.assert_allclose(view.forward_mirrored(rows)[0], volume[::-1][space.mask], rtol=1e-5)
    has_source = np.roll(space.mask, -1, axis=2)[space.mask]
    shifted = view(rows, torch.tensor([2]))[0]
    np.testing.assert_allclose(
        shifted[has_source], np.roll(volume, -1, axis=2)[space.mask][has_source], rtol=1e-5
    )
