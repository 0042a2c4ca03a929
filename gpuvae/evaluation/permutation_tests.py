"""Permutation tests of whether predictions are associated with labels, adjusted for confounds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpuvae import label_encoding
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.confounds import build_confound_basis
from gpuvae.residuals import residualize

ALPHA = 0.05
_MIN_TESTABLE_FRACTION = 0.01  # of a target's variance, unexplained by the confounds
_MIN_MEAN_STRATUM_SIZE = 4  # for a further categorical confound to subdivide the strata
_BAND_SIZE = 12  # samples with similar expected labels, among which residuals are exchanged
_MIN_EXCHANGEABLE_GROUPS = 5


def _find_exchangeable_groups(
    stratum_indices: np.ndarray, group_indices: np.ndarray
) -> dict[tuple[int, ...], np.ndarray]:
    """Map each combination of strata to the rows (n_groups, group_size) of the groups with it."""
    members = defaultdict(list)
    for row in np.argsort(stratum_indices, kind="stable"):
        members[group_indices[row]].append(row)
    exchangeable = defaultdict(list)
    for rows in members.values():
        exchangeable[tuple(stratum_indices[rows])].append(rows)
    return {strata: np.array(groups) for strata, groups in exchangeable.items()}


def draw_signs(
    stratum_indices: np.ndarray, group_indices: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return (1 + count, n) multipliers of the residuals: 1, or a random sign for a whole group.

    A group of a rare size, or one that spans strata, has few groups to exchange with. It would keep
    its labels in most permutations, which reduces power, so its sign is also flipped at random.
    """
    rng = np.random.default_rng([seed, 1])
    signs = np.ones((1 + count, len(group_indices)), np.int8)
    for groups in _find_exchangeable_groups(stratum_indices, group_indices).values():
        if groups.shape[1] > 1 and len(groups) < _MIN_EXCHANGEABLE_GROUPS:
            signs[1:, groups] = rng.choice([-1, 1], (count, len(groups), 1))
    return signs


def draw_permutations(
    stratum_indices: np.ndarray, group_indices: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return (1 + count, n) sample indices: the identity, then `count` random permutations.

    Samples move only within their stratum. A group, such as a family or one participant's visits,
    is exchanged as a whole with a group of the same size, and is shuffled internally.
    """
    rng = np.random.default_rng(seed)
    permutations = np.tile(np.arange(len(group_indices), dtype=np.int32), (1 + count, 1))
    for strata, groups in _find_exchangeable_groups(stratum_indices, group_indices).items():
        shuffled = groups[rng.permuted(np.tile(np.arange(len(groups)), (count, 1)), axis=1)]
        for stratum in set(strata) if len(strata) > 1 else ():
            in_stratum = np.equal(strata, stratum)
            shuffled[..., in_stratum] = rng.permuted(shuffled[..., in_stratum], axis=2)
        permutations[1:, groups] = shuffled
    return permutations


def _combine_codes(*codes: np.ndarray) -> np.ndarray:
    """Return an integer code (n,) for each row's combination of `codes`."""
    return np.unique(np.c_[codes], axis=0, return_inverse=True)[1].reshape(-1)


@dataclass(frozen=True, eq=False)
class PermutationScheme:
    """Freedman-Lane permutation: the labels' residuals from the confounds are permuted."""

    sample_ids: tuple[str, ...]
    values: np.ndarray  # (n_samples,): a target's values or class indices, or its predictions
    n_classes: int  # 0 for continuous values
    confounds: Sequence[Variable]
    groups: np.ndarray  # (n_samples,): relatives and repeat visits form one group
    blocks: np.ndarray  # (n_samples,): labels are permuted only within a block
    seed: int

    @cached_property
    def basis(self) -> np.ndarray:
        """An orthonormal basis (n_samples, rank) of the intercept and the confounds."""
        return build_confound_basis(self.confounds, self.sample_ids)

    @cached_property
    def encoded_labels(self) -> np.ndarray:
        """The unpermuted labels as regression columns, (n_samples, k)."""
        return np.asarray(label_encoding.encode_labels(self.values, self.n_classes))

    @cached_property
    def residual_labels(self) -> np.ndarray:
        return np.asarray(residualize(self.encoded_labels, self.basis))

    @cached_property
    def unexplained_fraction(self) -> float:
        """The fraction of the target's variance that the confounds do not explain."""
        n, rank = self.basis.shape
        if n - rank < 2 or not np.ptp(self.encoded_labels, axis=0).any():
            return 0
        residual_variance = np.square(self.residual_labels).sum() / (n - rank)
        return float(residual_variance / self.encoded_labels.var(axis=0, ddof=1).sum())

    @cached_property
    def strata(self) -> np.ndarray:
        """Each sample's stratum, within which residuals are exchangeable.

        Strata follow the blocks, categorical confounds such as site, and bands of expected label.
        """
        strata = self.blocks
        categorical = [confound for confound in self.confounds if confound.classes]
        for index, confound in enumerate(categorical):
            codes = pd.Series(confound.values, confound.sample_ids).reindex(self.sample_ids)
            refined = _combine_codes(strata, codes.fillna(-1).to_numpy())
            if not index or len(refined) >= _MIN_MEAN_STRATUM_SIZE * (refined.max() + 1):
                strata = refined
        if len(categorical) == len(self.confounds):
            return strata
        fitted = self.encoded_labels - self.residual_labels
        expected = pd.Series(fitted[:, fitted.var(axis=0).argmax()]).groupby(self.groups)
        by_stratum = expected.transform("mean").groupby(strata)
        size = by_stratum.transform("size")
        bands = (by_stratum.rank(method="min") - 1) * np.maximum(size // _BAND_SIZE, 1) // size
        return _combine_codes(strata, bands.to_numpy())

    def draw_labellings(self, count: int) -> np.ndarray:
        """Return encoded labels (n_samples, 1 + count, k): the observed, then `count` permuted."""
        if not count:
            return self.encoded_labels[:, None]
        permuted = draw_permutations(self.strata, self.groups, count, self.seed).T
        signs = draw_signs(self.strata, self.groups, count, self.seed).T[..., None]
        if not self.confounds and (signs > 0).all():
            return np.asarray(self.encoded_labels[permuted])
        residuals = self.residual_labels
        return np.asarray(
            self.encoded_labels[:, None] + (signs * residuals[permuted] - residuals[:, None])
        )


def get_permutation_count(requested: int, test_count: int) -> int:
    """Return `requested`, raised if needed so that a corrected p-value can reach `ALPHA`.

    The correction is for `test_count` tests. A request of 0 stays 0.
    """
    return (
        max(requested, math.ceil(test_count / ALPHA)) if requested and test_count > 1 else requested
    )


def is_testable(scheme: PermutationScheme) -> bool:
    """Return whether the confounds leave enough of the target's variance to test."""
    return scheme.unexplained_fraction > _MIN_TESTABLE_FRACTION


def _standardize_within_folds(predicted: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
    """Standardise `predicted` within each fold, since folds differ in offset and penalty."""
    standardized = np.empty_like(predicted)
    for fold in np.unique(fold_indices):
        values = predicted[fold_indices == fold]
        centred = values - values.mean(axis=0)
        std = np.sqrt(np.square(centred).mean(axis=(0, 2), keepdims=True))
        is_rounding = std <= 1e-9 * np.abs(values).max(axis=(0, 2), keepdims=True)
        standardized[fold_indices == fold] = centred / np.where(is_rounding, np.inf, std)
    return standardized


def compute_permutation_p_value(
    scheme: PermutationScheme,
    rows: list[int],
    predicted: np.ndarray,
    fold_indices: np.ndarray,
    count: int,
) -> float:
    """Return the one-sided p-value of the association between predictions and residual labels.

    Args:
        scheme: Permutes the target's labels.
        rows: (n,): each prediction's index among the target's samples.
        predicted: (n, n_labellings, k). One labelling means that the probe was not refitted on
            the permuted labels.
        fold_indices: (n,): the fold that made each prediction.
        count: The number of permutations.
    """
    if not is_testable(scheme):
        return 1.0
    labels = residualize(scheme.draw_labellings(count), scheme.basis)[rows]
    standardized = _standardize_within_folds(predicted, fold_indices)
    was_refitted = predicted.shape[1] > 1
    if not was_refitted:
        svd = np.linalg.svd(scheme.basis[rows], full_matrices=False)
        standardized = residualize(standardized, svd.U[:, svd.S > 1e-8]).astype(predicted.dtype)
    products = (labels * standardized).sum(axis=2)
    # Studentising keeps the test valid for groups of unequal variance.
    statistics = products.sum(axis=0) / (np.linalg.norm(products, axis=0) + 1e-300)
    observed = statistics[0]
    permuted = statistics[1:]
    if not was_refitted and len(set(fold_indices)) > 1:
        # Each sample also trains the other folds' probes, which at most doubles the variance.
        permuted = permuted.mean() + math.sqrt(2) * (permuted - permuted.mean())
    return float((1 + (permuted >= observed - 1e-6).sum()) / (1 + count))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.asarray(np.minimum(corrected, 1)[np.argsort(order)])
