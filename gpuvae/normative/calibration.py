"""Convert uncalibrated maps to z scores, using their distribution in the reference group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuvae.normative.geometry import Geometry

_Z_LEVELS = torch.linspace(-3.5, 3.5, 29)
_TAIL_KNOT_COUNT = 4  # outermost knot intervals, whose slope is extrapolated
_MAX_SORTED_VALUES = 2**21
_VARIANCE_SIGMA = 1.5  # in the geometry's unit


def compute_quantile_knots(values: Tensor) -> Tensor:
    """Return strictly increasing quantiles of `values`, at the probabilities of `_Z_LEVELS`."""
    flat = values.flatten()
    ordered = flat[:: 1 + len(flat) // _MAX_SORTED_VALUES].sort().values
    probabilities = torch.special.ndtr(_Z_LEVELS.to(values.device))
    knots = ordered[(probabilities * (len(ordered) - 1)).round().long()]
    return knots + _Z_LEVELS.to(values.device) * 1e-5 * (knots.abs().max() + 1e-20)


def transform_to_normal(values: Tensor, knots: Tensor) -> Tensor:
    """Map `values` to z scores, piecewise linearly between `compute_quantile_knots`' `knots`."""
    levels = _Z_LEVELS.to(values.device)
    clamped = values.clamp(knots[0], knots[-1])
    upper_indices = torch.searchsorted(knots, clamped).clamp(min=1)
    fraction = (clamped - knots[upper_indices - 1]) / (
        knots[upper_indices] - knots[upper_indices - 1]
    )
    excess = values - clamped
    tail_width = torch.where(
        excess > 0, knots[-1] - knots[-1 - _TAIL_KNOT_COUNT], knots[_TAIL_KNOT_COUNT] - knots[0]
    )
    return levels[upper_indices - 1] + (fraction + _TAIL_KNOT_COUNT * excess / tail_width) * (
        levels[1] - levels[0]
    )


def estimate_voxel_std(maps: Tensor, geometry: Geometry) -> Tensor:
    """Return the smoothed root mean square (n_voxels,) of held-out `maps` (n, n_voxels)."""
    variance = geometry.smooth_rows(maps.square().mean(dim=0, keepdim=True), _VARIANCE_SIGMA)[0]
    return variance.clamp(min=1e-3 * variance.mean() + 1e-20).sqrt()


@dataclass(frozen=True, eq=False)
class Calibration:
    """Converts uncalibrated maps (n, n_voxels) to z maps.

    Attributes:
        spread: (n_voxels,), from `estimate_voxel_std`. Saved under this name.
        knots: From `compute_quantile_knots`, of held-out maps divided by `spread`.
    """

    spread: Tensor
    knots: Tensor

    def __call__(self, maps: Tensor) -> Tensor:
        return torch.cat(
            [transform_to_normal(chunk / self.spread, self.knots) for chunk in maps.split(16)]
        )
