"""The inputs, results and interfaces that all probes have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuvae.config.recipe import Recipe
from gpuvae.feature_extractors.base import BlockCombinations, FeatureBlocks, FeaturePurpose
from gpuvae.io import extract_group, flatten_groups
from gpuvae.runtime.arrays import Array
from gpuvae.runtime.backend import Backend


@dataclass(frozen=True, eq=False)
class ProbeInputs:
    """Per-scan features, and the split of their samples into training and test sets.

    A sample has one label: it is a participant, or one of their visits.
    """

    blocks: FeatureBlocks  # a row for each scan
    block_combinations: BlockCombinations
    sample_indices: np.ndarray  # (n_scans,): each scan's sample, ascending from 0
    train: np.ndarray  # sample indices
    test: np.ndarray
    groups: np.ndarray  # (n_train,): inner folds never split a group
    smoother_indices: np.ndarray | None = None  # indices into `test` that get a smoother row


@dataclass(frozen=True, eq=False)
class Labels:
    """One target's labels for the training samples, and its confounds in an adjusted fit."""

    values: np.ndarray  # (n_train,): the value, or the index of the class
    n_classes: int  # 0 for regression
    encoded: Array  # (n_train, n_labellings, k): the observed labels, then permuted ones
    nuisance: Array | None = None  # (n_samples, d): to regress out of features and labels


class FittedProbe(Protocol):
    """A fitted probe that can be saved, and contains no participant-level data."""

    def __call__(self, blocks: FeatureBlocks) -> Array:
        """Return a prediction (n_scans, k) for each scan, as `label_encoding` describes."""

    def to_arrays(self) -> dict[str, Array]: ...


@dataclass(frozen=True, eq=False)
class ProbeResult:
    """The result of fitting a probe to one target."""

    predicted: Array  # (n_test, n_labellings, k); one labelling unless the probe refits
    # Returns indices into `train`, and those samples' predictions (n, k) by fits that exclude them.
    predict_held_out: Callable[[], tuple[np.ndarray, Array]]
    # None if prediction requires the training participants' features.
    build_fitted_probe: Callable[[], FittedProbe] | None = None
    smoother: Array | None = None  # (n_tracked, n_train): d prediction / d training label


@dataclass(frozen=True)
class Probe:
    """A registry entry: the features that a probe needs, and how it is fitted and loaded."""

    description: str  # for the methods text
    feature_purpose: FeaturePurpose
    fit: Callable[[ProbeInputs, Sequence[Labels], Recipe, Backend], list[ProbeResult]]
    load_fitted_probe: Callable[[Mapping[str, Array], Backend], FittedProbe] | None = None
    supports_refit: bool = False  # it fits every labelling, and regresses out `Labels.nuisance`


@dataclass(frozen=True, eq=False)
class FittedLinearProbe:
    """A linear model with one weight vector for each feature block and output."""

    weights: FeatureBlocks  # each (width, k)
    intercept: Array  # (k,)

    def __call__(self, blocks: FeatureBlocks) -> Array:
        flat = {name: blocks[name].reshape(len(blocks[name]), -1) for name in self.weights}
        return self.intercept + sum(flat[name] @ weights for name, weights in self.weights.items())

    def to_arrays(self) -> dict[str, Array]:
        return flatten_groups({"weights": self.weights}) | {"intercept": self.intercept}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], backend: Backend) -> "FittedLinearProbe":
        return cls(extract_group("weights", arrays), arrays["intercept"])
