"""The base class of feature extractors, and their input and output types."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np

from gpuvae.config.recipe import ProbeSettings
from gpuvae.runtime.arrays import Array, get_array_module

# The features that a probe requests: the view's best summary, its mean over time, every time step,
# or (`series`) every time step of only the views that have time.
type FeaturePurpose = Literal["summary", "time_mean", "steps", "series"]
type FeatureBlocks = dict[str, Array]  # by name, each (n, ...)
# For each view, the combinations of feature blocks that the linear probe selects among.
type BlockCombinations = dict[str, list[tuple[str, ...]]]


@dataclass(frozen=True, eq=False)
class ViewLatents:
    """One view's latents, and the row spans of the selected scans."""

    rows: Array  # (n_volumes, latent_dim)
    spans: np.ndarray  # (n_scans, 2): each scan's first row and number of rows
    mirrored: Array | None = None  # the same rows, of the left-right mirror images


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """A fitted mapping from a view's latents to features.

    `state` holds all fitted parameters, and no individual participant's values.
    """

    name: ClassVar[str]  # identifies the class in saved predictors
    label: ClassVar[str] = ""  # suffix of the view's name in tables
    methods_sentence: ClassVar[str] = ""  # for the report's methods section
    block_combinations: ClassVar[tuple[tuple[str, ...], ...]] = (("",),)  # simplest first
    # The blocks that change sign in the mirror image. If there are any, the others do not change.
    antisymmetric_blocks: ClassVar[tuple[str, ...]] = ()

    state: dict[str, Array]

    @classmethod
    def fit(cls, training: ViewLatents, settings: ProbeSettings) -> Self:
        """Return an extractor fitted on the `training` scans' latents."""
        return cls({})

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        """Return feature blocks with one row per scan. The main block's name is empty."""
        raise NotImplementedError

    @property
    def min_frames(self) -> int:
        """The minimum scan length, below which the features depend on the frame count."""
        return 1


def average_rows_by_group(values: Array, group_indices: np.ndarray) -> Array:
    """Return the mean of the rows of `values` in each group: (n_groups, ...).

    `group_indices` (n_rows,) must be sorted and contain every integer from 0 to n_groups - 1.
    """
    xp = get_array_module(values)
    counts = np.bincount(group_indices)
    if len(counts) == len(values):
        return values
    sums = xp.zeros((len(counts), *values.shape[1:]), dtype=values.dtype)
    xp.add.at(sums, xp.asarray(group_indices), values)
    return sums / xp.asarray(counts, dtype=values.dtype).reshape(-1, *[1] * (values.ndim - 1))
