"""Symmetric and antisymmetric features, from the latents of an image and its mirror image."""

from typing import Self

import torch

from gpuvae.config.recipe import ProbeSettings
from gpuvae.feature_extractors.base import FeatureBlocks, FeatureExtractor, ViewLatents
from gpuvae.runtime.arrays import get_array_module

_COLUMN_CHUNK_SIZE = 1024
_METHODS_SENTENCE = (
    "Each image was also encoded after left-right reflection, and the sum and the difference of "
    "the two encodings were candidate features."
)


def _compute_sum_and_difference(latents: ViewLatents) -> FeatureBlocks:
    """Return the sum and the difference of each scan's original and mirrored latents."""
    assert latents.mirrored is not None
    original, mirrored = latents.rows, latents.mirrored
    if len(latents.spans) < len(original):
        row_indices = get_array_module(original).asarray(latents.spans[:, 0])
        original, mirrored = original[row_indices], mirrored[row_indices]
    return {"": original + mirrored, "asymmetry": original - mirrored}


class MirrorExtractor(FeatureExtractor):
    """Compute the sum, soft-clipped sum and difference of original and mirrored latents.

    Most traits affect both hemispheres equally, and summing them halves the noise.
    """

    name = "mirrored"
    methods_sentence = _METHODS_SENTENCE
    block_combinations = (("",), ("", "asymmetry"), ("clipped",))
    antisymmetric_blocks = ("asymmetry",)

    @classmethod
    def fit(cls, training: ViewLatents, settings: ProbeSettings) -> Self:
        assert training.mirrored is not None
        xp = get_array_module(training.rows)
        row_indices = xp.asarray(training.spans[:, 0])
        centre, variance = xp.empty((2, training.rows.shape[1]), dtype=training.rows.dtype)
        for start in range(0, len(centre), _COLUMN_CHUNK_SIZE):
            columns = slice(start, start + _COLUMN_CHUNK_SIZE)
            symmetric = training.rows[row_indices, columns]
            symmetric += training.mirrored[row_indices, columns]
            centre[columns] = symmetric.mean(axis=0)
            symmetric -= centre[columns]
            variance[columns] = xp.square(symmetric, out=symmetric).mean(axis=0)
        return cls({"centre": centre, "spread": xp.sqrt(variance) + 1e-20})

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        blocks = _compute_sum_and_difference(latents)
        symmetric = blocks[""]
        clipped = symmetric - self.state["centre"]
        # This is std * tanh(clipped / std), in place. On a CPU, sigmoid is 4 times as fast.
        tensor, std = torch.from_dlpack(clipped), torch.from_dlpack(self.state["spread"])
        torch.addcmul(-std, tensor.mul_(2 / std).sigmoid_(), 2 * std, out=tensor)
        return {"": symmetric, "clipped": clipped, "asymmetry": blocks["asymmetry"]}


class UnclippedMirrorExtractor(FeatureExtractor):
    """Compute only the sum and difference, for log Jacobians, whose large values are signal."""

    name = "mirrored_unclipped"
    methods_sentence = _METHODS_SENTENCE
    # Three or more views use their nth combinations together, so this accompanies clipped ones.
    block_combinations = (("",), ("", "asymmetry"), ("",))
    antisymmetric_blocks = ("asymmetry",)

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        return _compute_sum_and_difference(latents)
