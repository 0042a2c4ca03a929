"""Basic feature extractors: latents, their magnitudes, their time average and their time steps."""

from typing import Self

import numpy as np

from gpuvae.config.recipe import ProbeSettings
from gpuvae.feature_extractors.base import FeatureBlocks, FeatureExtractor, ViewLatents
from gpuvae.runtime.arrays import Array, get_array_module

_MIN_RELATIVE_STD = 0.1  # of the mean; keeps nearly constant latents from being amplified
# Relative to the latents. The marginal likelihood selects this poorly in cohorts of about 100.
_MAGNITUDE_VARIANCE_RATIO = 1 / 3


class IdentityExtractor(FeatureExtractor):
    """Use the latents unchanged, for a view with one volume per scan."""

    name = "plain"

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        return {"": latents.rows[get_array_module(latents.rows).asarray(latents.spans[:, 0])]}


class MagnitudeExtractor(FeatureExtractor):
    """Append the absolute z scores of local latents to them, with one volume per scan.

    Magnitudes let a linear probe fit a different slope on each side of a latent's mean. They do not
    suit whole-brain components, which are larger in their training scans than in new ones.
    """

    name = "magnitude"
    methods_sentence = (
        "The absolute z scores of the local latent variables were added as features, with a "
        "quarter of the total variance."
    )

    @classmethod
    def fit(cls, training: ViewLatents, settings: ProbeSettings) -> Self:
        rows = IdentityExtractor({})(training)[""]
        centre, std = rows.mean(axis=0), rows.std(axis=0)
        divisor = std + _MIN_RELATIVE_STD * std.mean() + 1e-12
        magnitude_variance = (abs(rows - centre) / divisor).var(axis=0).sum() + 1e-12
        gain = (_MAGNITUDE_VARIANCE_RATIO * (std**2).sum() / magnitude_variance) ** 0.5
        return cls({"centre": centre, "factors": gain / divisor})

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        rows = IdentityExtractor({})(latents)[""]
        magnitudes = abs(rows - self.state["centre"]) * self.state["factors"]
        return {"": get_array_module(rows).concatenate([rows, magnitudes], axis=1)}


def average_over_time(rows: Array, spans: np.ndarray) -> Array:
    """Return the mean of `rows` in each (start, length) span: (n_spans, latent_dim)."""
    means = [rows[start : start + length].mean(axis=0) for start, length in spans.tolist()]
    return get_array_module(rows).stack(means)


class TimeMeanExtractor(FeatureExtractor):
    """Average each scan's latents over time."""

    name = label = "time_mean"
    methods_sentence = "Latent variables were averaged over time."

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        return {"": average_over_time(latents.rows, latents.spans)}


def interpolate_time_steps(rows: Array, spans: np.ndarray, step_count: int) -> Array:
    """Resample each (start, length) span of `rows` linearly: (n_spans, step_count, latent_dim)."""
    xp = get_array_module(rows)
    positions = spans[:, :1] + (spans[:, 1:] - 1) * np.linspace(0, 1, step_count)
    below = np.floor(positions + 1e-9).astype(int)
    above = np.ceil(positions - 1e-9).astype(int)
    fractions = xp.asarray((positions - below)[..., None], dtype=rows.dtype)
    return rows[xp.asarray(below)] * (1 - fractions) + rows[xp.asarray(above)] * fractions


class TimeStepsExtractor(FeatureExtractor):
    """Keep every time step, resampling each scan to the training scans' median length."""

    name = label = "steps"
    methods_sentence = (
        "Latent time series were interpolated to the median length of the training scans."
    )

    @classmethod
    def fit(cls, training: ViewLatents, settings: ProbeSettings) -> Self:
        return cls({"steps": np.array(int(np.median(training.spans[:, 1])))})

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        return {"": interpolate_time_steps(latents.rows, latents.spans, int(self.state["steps"]))}
