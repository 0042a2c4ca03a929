"""The baselines' latents across folds."""

import numpy as np

from gpuvae.config.recipe import load_recipe
from gpuvae.latents import encode
from gpuvae.latents.baselines import UntrainedLatentCache, iterate_baseline_latents
from gpuvae.runtime.backend import select_backend


def test_folds_share_only_the_untrained_latents_that_fit_nothing(finished_run, monkeypatch):
    recipe = load_recipe(finished_run.recipe, {"baselines.models": ["untrained"]})
    latent_dims = dict.fromkeys(recipe.model.views, 0)

    def encode_folds(cache):
        arguments = recipe, select_backend("cpu"), {}, None, cache
        return [
            next(iterate_baseline_latents(latent_dims, finished_run.store, fold, *arguments))
            for fold in finished_run.folds
        ]

    expected = encode_folds(None)
    stages = []
    encode_volumes = encode.encode_volumes

    def record_stage(loader, encoder, stage, directory):
        stages.append(stage)
        return encode_volumes(loader, encoder, stage, directory)

    monkeypatch.setattr(encode, "encode_volumes", record_stage)
    actual = encode_folds(UntrainedLatentCache())
    assert stages.count("encode fluctuation (untrained)") == 1
    assert stages.count("encode mean (untrained)") == len(finished_run.folds) > 1
    for shared, separate, fold in zip(actual, expected, finished_run.folds, strict=True):
        assert list(shared) == list(latent_dims)
        assert shared.seen == fold.train
        for view in latent_dims:
            np.testing.assert_array_equal(shared[view], separate[view])
