"""Statistics of groups: a test for excess unusual maps, the table by site, and overlap peaks."""

import itertools
import math

import numpy as np
import pandas as pd
from scipy.stats import betabinom

from gpuvae.evaluation.clusters import find_clusters
from gpuvae.evaluation.intervals import Estimate, compute_interval
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.normative.overlap import DIRECTIONS, OverlapResults
from gpuvae.normative.results import Deviations
from gpuvae.normative.samples import REFERENCE_GROUP, Groups
from gpuvae.normative.scores import Z_THRESHOLD

_PEAK_COLUMNS = (
    *("group", "measure", "direction", "cluster", "peak", "x", "y", "z", "cluster_size"),
    *("proportion", "reference_proportion", "p_corrected"),
)
_SURFACE_PEAK_COLUMNS = ("structure", "vertex", "parcel")


def compute_excess_p_value(
    p_values: np.ndarray, site_indices: np.ndarray, site_counts: np.ndarray
) -> float:
    """Test whether more of a group's `p_values` are at most `ALPHA` than chance would give.

    A site's samples share the error of its few reference participants, so the count is
    beta-binomial. Its effective reference size is theirs, weighted by the group's sites.

    Args:
        p_values, site_indices: (n,), of the group.
        site_counts: (n_sites,): the reference participants at each site.
    """
    proportions = np.bincount(site_indices, minlength=len(site_counts)) / len(site_indices)
    rank_count = 1 + 1 / (proportions**2 / site_counts).sum()
    count = (p_values <= ALPHA).sum()
    return float(betabinom.sf(count - 1, len(p_values), *rank_count * np.array([ALPHA, 1 - ALPHA])))


def compute_extreme_fractions(z: np.ndarray) -> np.ndarray:
    """Return (n,): the fraction of each row of `z` whose absolute value exceeds `Z_THRESHOLD`."""
    return np.asarray(((z > Z_THRESHOLD) | (z < -Z_THRESHOLD)).mean(axis=1))


def estimate_proportion(values: np.ndarray, group_ids: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of `values` (n,), and its 95% CI, which is NaN for one group of relatives.

    Booleans get a Wilson interval, and fractions a t interval on the log scale. Both count the
    samples that share one of `group_ids` as a cluster.
    """
    mean, group_count = float(values.mean()), len(set(group_ids))
    if group_count < 2:
        return mean, math.nan, math.nan
    estimate = Estimate(mean, (values - mean) / len(values), None, effective_trials=group_count)
    low, high = compute_interval(
        estimate, group_ids, 1, "rate" if values.dtype == bool else "error"
    )
    return mean, low, min(high, 1)


def build_site_table(results: Deviations, groups: Groups) -> pd.DataFrame:
    """Return the rows of sites.tsv: one for each site and group that has a map.

    `unusual` is the proportion of maps with p <= `ALPHA`. `extreme` is the mean proportion of a
    focal map beyond `Z_THRESHOLD`, over all measures. The CIs take the norm as fixed.
    """
    samples, sites = results.samples, results.norm.covariates.sites
    fractions = [compute_extreme_fractions(maps.focal_z) for maps in results.maps.values()]
    statistics = {"unusual": results.p_values <= ALPHA, "extreme": np.mean(fractions, axis=0)}
    rows = []
    for site_index, site in enumerate(sites.names):
        for group, is_member in groups.items():
            is_included = is_member & (samples.site_indices == site_index)
            if not is_included.any():
                continue
            row = {
                "site": site,
                "group": group,
                "n": int(is_included.sum()),
                "n_reference": int(sites.counts[site_index]),
                "n_unusual": int(statistics["unusual"][is_included].sum()),
            }
            for name, values in statistics.items():
                estimate = estimate_proportion(values[is_included], samples.group_ids[is_included])
                row |= zip((name, f"{name}_ci_low", f"{name}_ci_high"), estimate, strict=True)
            rows.append(row)
    return pd.DataFrame(rows).round(6)


def build_peak_table(results: Deviations, overlaps: OverlapResults) -> pd.DataFrame:
    """Return the rows of peaks.tsv: the peaks of each significant cluster of `overlaps`."""
    rows = []
    for group, measure in itertools.product(overlaps.tested_groups, results.maps):
        overlap, reference = (overlaps.maps[name][measure] for name in (group, REFERENCE_GROUP))
        assert overlap.p_values is not None
        for index, direction in enumerate(DIRECTIONS):
            peaks = find_clusters(
                results.get_space(measure),
                overlap.significant_proportions[index],
                reference.proportions[index],
                "",
                overlap.p_values[index],
            )
            rows += [
                {"group": group, "measure": measure, "direction": direction} | p for p in peaks
            ]
    table = pd.DataFrame(rows).rename(
        columns={"statistic": "proportion", "value": "reference_proportion"}
    )
    columns = [*_PEAK_COLUMNS, *table.columns.intersection(list(_SURFACE_PEAK_COLUMNS))]
    return table.reindex(columns=columns).astype({"cluster_size": "Int64"}).round(6)
