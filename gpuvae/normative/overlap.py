"""Overlap maps: the proportion of a group with an extreme deviation at each voxel, and their test.

A group is compared with the reference participants, whose maps are held out. Chance alone is not
the comparison, since a group's maps all share the sampling error of the norm.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.permutation_tests import (
    ALPHA,
    PermutationScheme,
    get_permutation_count,
    is_testable,
)
from gpuvae.normative.covariates import MIN_CLASS_SIZE
from gpuvae.normative.samples import REFERENCE_GROUP, Groups, Samples
from gpuvae.normative.scores import Z_THRESHOLD
from gpuvae.residuals import residualize

DIRECTIONS = ("above", "below")
_VOXEL_CHUNK_SIZE = 1024
# Added to each voxel's variance, so that one or two extreme values do not set the null maximum.
_PRIOR_VARIANCE = 0.025 * 0.975


@dataclass(frozen=True, eq=False)
class Overlap:
    """One group's overlap maps of one measure. Arrays are (2, n_voxels), ordered as `DIRECTIONS`.

    Attributes:
        proportions: Of the group's maps that are beyond `Z_THRESHOLD`.
        p_values: For a higher proportion than the reference group's, corrected over voxels,
            directions, measures and groups. None if the group was not tested.
    """

    proportions: np.ndarray
    p_values: np.ndarray | None = None

    @property
    def significant_proportions(self) -> np.ndarray:
        """`proportions`, with zero where the excess is not significant or not tested."""
        return self.proportions * (self.p_values is not None and self.p_values <= ALPHA)

    def list_maps(self) -> list[tuple[str, np.ndarray]]:
        """Return each map to write, with the end of its file's stem."""
        arrays = {"": self.proportions}
        if self.p_values is not None:
            arrays["_significant"] = self.significant_proportions
            # A map is zero outside the mask, which as a p-value would be significant.
            arrays["_log_p"] = np.log10(1 / self.p_values)
        return [
            (direction + suffix, array[index])
            for suffix, array in arrays.items()
            for index, direction in enumerate(DIRECTIONS)
        ]


@dataclass(frozen=True, eq=False)
class OverlapResults:
    """The overlap maps of every group.

    Attributes:
        maps: By group, and then by measure.
        permutation_count: For each tested group.
        untested_reasons: For each group that was not tested, a clause that gives the reason.
    """

    maps: dict[str, dict[str, Overlap]]
    permutation_count: int
    untested_reasons: dict[str, str]

    @property
    def tested_groups(self) -> list[str]:
        return [name for name in self.maps if name not in (REFERENCE_GROUP, *self.untested_reasons)]


def has_enough_participants(samples: Samples, is_member: np.ndarray) -> bool:
    """Return whether a group is large enough that its overlap map hides its members' maps."""
    return len(set(samples.group_ids[is_member])) >= MIN_CLASS_SIZE


def _find_extremes(z: np.ndarray) -> np.ndarray:
    """Return (2, *z.shape) bool: where `z` is above `Z_THRESHOLD`, and below its negative."""
    return np.stack([z > Z_THRESHOLD, z < -Z_THRESHOLD])


def _build_scheme(
    samples: Samples, is_member: np.ndarray, seed: int
) -> tuple[np.ndarray, PermutationScheme]:
    """Return the rows that compare a group with the reference group, and their permutations.

    Only a participant's first visit counts, so that both groups' rows have the same variance.
    """
    is_shared_site = np.isin(samples.site_indices, samples.site_indices[is_member])
    rows = np.flatnonzero(
        samples.select_first_visits(is_member) | (samples.is_ranked & is_shared_site)
    )
    ids = tuple(map(str, rows))
    site_names = tuple(map(str, range(samples.site_count)))
    confounds = [Variable("site", ids, samples.site_indices[rows].astype(float), site_names, 0)]
    # The error of the norm's slopes is shared by participants with similar covariates.
    confounds += [
        Variable("covariate", ids, column, (), 0)
        for column in samples.design[rows, samples.site_count :].T
    ]
    labels = is_member[rows].astype(float)
    groups = pd.factorize(samples.group_ids[rows])[0]
    return rows, PermutationScheme(ids, labels, 2, confounds, groups, np.zeros_like(groups), seed)


def _compute_rank_scores(z: np.ndarray, site_indices: np.ndarray) -> np.ndarray:
    """Return (2, *z.shape): Savage scores of `z` and of its negative, within each site.

    They are the expected order statistics of an exponential distribution, so the tail dominates.
    """
    scores = np.empty((2, *z.shape), np.float32)
    for site_index in np.unique(site_indices):
        rows = np.flatnonzero(site_indices == site_index)
        ascending = np.cumsum(1 / np.arange(len(rows), 0, -1))[:, None]
        ordered_rows = rows[z[rows].argsort(axis=0)]
        np.put_along_axis(scores[0], ordered_rows, ascending, axis=0)
        np.put_along_axis(scores[1], ordered_rows, ascending[::-1], axis=0)
    return scores


def _test_excess(
    z_maps: Sequence[np.ndarray], rows: np.ndarray, scheme: PermutationScheme, count: int
) -> list[np.ndarray]:
    """Return one-sided p-values (2, n_voxels) for each of `z_maps`, by the maximum statistic.

    Each is the larger of two: that of the proportion of extremes, and that of their rank scores.
    The proportion alone gives a false finding in 16% to 53% of null studies, because the threshold
    was estimated from the reference group, so it depends on the labels. Ranks do not.

    Args:
        z_maps: (n, n_voxels) for each measure.
        rows, scheme: From `_build_scheme`.
        count: The number of permutations.
    """
    labels = residualize(scheme.draw_labellings(count)[..., 0], scheme.basis).T
    weights = (labels / np.linalg.norm(labels, axis=1, keepdims=True).clip(1e-12)).astype("f4")
    basis, site_indices = scheme.basis.astype("f4"), scheme.confounds[0].values
    maxima = np.full((2, 1 + count), -np.inf, "f4")
    observed = []  # (2 tests, 2 directions, n_voxels) for each measure
    for z in z_maps:
        chunks = []
        for start in range(0, z.shape[1], _VOXEL_CHUNK_SIZE):
            chunk = z[rows, start : start + _VOXEL_CHUNK_SIZE]
            scores = np.stack([_find_extremes(chunk), _compute_rank_scores(chunk, site_indices)])
            residuals = scores - basis @ (basis.T @ scores)
            residuals /= np.sqrt(np.square(residuals).mean(axis=2, keepdims=True) + _PRIOR_VARIANCE)
            statistics = weights @ residuals
            maxima = np.maximum(maxima, statistics.max(axis=(1, 3)))
            chunks.append(statistics[:, :, 0].copy())
        observed.append(np.concatenate(chunks, axis=2))
    maxima.sort(axis=1)
    # Ties are frequent with counts, and must not be broken by rounding.
    lower_counts = (np.minimum(*map(np.searchsorted, maxima, tests - 1e-4)) for tests in observed)
    return [(1 + count - counts) / (1 + count) for counts in lower_counts]


def compute_overlaps(
    z_maps: Mapping[str, np.ndarray],
    samples: Samples,
    groups: Groups,
    permutation_count: int,
    seed: int,
) -> OverlapResults:
    """Compute each group's overlap maps, and test them against the reference group's.

    Args:
        z_maps: Each measure's focal z maps (n, n_voxels), with a row for each of `samples`.
        samples: Their sites, covariates and families, which the permutations respect.
        groups: Masks of `samples`.
        permutation_count: It is raised if the correction for several groups needs more. 0 skips
            the tests.
        seed: Of the permutations.
    """
    schemes, reasons = {}, {}
    for name, is_member in groups.items():
        if name == REFERENCE_GROUP:
            continue
        if not samples.is_reference.any():
            reasons[name] = "there are no reference participants' maps to compare it with"
        elif not has_enough_participants(samples, is_member):
            reasons[name] = f"it has fewer than {MIN_CLASS_SIZE} unrelated participants"
        elif not permutation_count:
            reasons[name] = "maps.permutations is 0"
        elif is_testable((comparison := _build_scheme(samples, is_member, seed))[1]):
            schemes[name] = comparison
        else:
            reasons[name] = "its sites and covariates separate it from the reference group"
    count = get_permutation_count(permutation_count, len(schemes))
    maps = {}
    for name, is_member in groups.items():
        p_values: Sequence[np.ndarray | None] = [None] * len(z_maps)
        if name in schemes:
            uncorrected = _test_excess(list(z_maps.values()), *schemes[name], count)
            p_values = [np.minimum(p * len(schemes), 1) for p in uncorrected]
        maps[name] = {
            measure: Overlap(_find_extremes(z[is_member]).mean(axis=1), p)
            for (measure, z), p in zip(z_maps.items(), p_values, strict=True)
        }
    return OverlapResults(maps, count, reasons)
