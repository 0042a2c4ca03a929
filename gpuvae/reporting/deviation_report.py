"""The pages of `deviations`: report.html, which shows only groups, and individuals.html."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import norm

from gpuvae.evaluation.p_values import describe_p_value
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.indexing import sample_evenly
from gpuvae.normative.covariates import MIN_CLASS_SIZE
from gpuvae.normative.group_statistics import compute_excess_p_value, compute_extreme_fractions
from gpuvae.normative.overlap import OverlapResults
from gpuvae.normative.results import Deviations
from gpuvae.normative.samples import REFERENCE_GROUP, Groups
from gpuvae.reporting import html
from gpuvae.reporting.deviation_methods import describe_deviation_methods
from gpuvae.reporting.individual_section import build_individual_section
from gpuvae.reporting.overlap_section import build_overlap_section, describe_overlap_verdict
from gpuvae.reporting.style import LINE_STYLES, create_panels, truncate_label, use_report_style

_MAPS_PER_HISTOGRAM = 40
_CALIBRATED_RANGE = (0.035, 0.07)  # of the reference group's voxels beyond `Z_THRESHOLD`
_MAX_SITE_ROWS = 100


def _describe_significant_count(p_values: np.ndarray) -> str:
    return (
        f"{(p_values <= ALPHA).sum():,} of {len(p_values):,} are unusual at p ≤ {ALPHA}, where "
        f"chance would give about {ALPHA * len(p_values):.2g}."
    )


def summarize_deviations(table: pd.DataFrame) -> str:
    """Return a sentence that counts the significant non-reference rows of deviations.tsv."""
    p_values = table.loc[~table["reference"], "p_value"].dropna().to_numpy()
    if not len(p_values):
        return "Every participant with a map is in the reference group."
    return f"Outside the reference group, {_describe_significant_count(p_values)}"


def _describe_reference(results: Deviations) -> dict[str, Any]:
    """Return the template's summary of the reference group."""
    counts = results.norm.covariates.sites.counts
    verb = "adapted to" if results.norm.is_adapted else "fitted to"
    sites = f" at {len(counts)} sites" if len(counts) > 1 else ""
    headline = f"The norm was {verb} {results.samples.is_ranked.sum():,} participants{sites}."
    return {"name": REFERENCE_GROUP, "is_significant": False, "headline": headline, "details": []}


def _describe_groups(
    results: Deviations, groups: Groups, overlaps: OverlapResults
) -> list[dict[str, Any]]:
    """Return each group's summary, with a Bonferroni-corrected test for excess deviations."""
    tested = {name: mask for name, mask in groups.items() if name != REFERENCE_GROUP}
    samples, site_counts = results.samples, results.norm.covariates.sites.counts
    findings = []
    for name, mask in tested.items():
        is_first = samples.select_first_visits(mask)
        p_values = results.p_values[is_first]
        p = compute_excess_p_value(p_values, samples.site_indices[is_first], site_counts)
        p = min(round(p * len(tested), 12), 1)  # 1 of 1 gives exactly `ALPHA`
        verdict = "more than chance" if p <= ALPHA else "not clearly more than chance"
        corrected = "corrected " if len(tested) > 1 else ""
        visits = "" if (is_first == mask).all() else "At their first visit, "
        has_clusters = any(o.significant_proportions.any() for o in overlaps.maps[name].values())
        findings.append(
            {
                "name": name,
                "is_significant": p <= ALPHA or has_clusters,
                "headline": visits + _describe_significant_count(p_values),
                "details": [
                    f"That is {verdict} ({corrected}{describe_p_value(p)}).",
                    describe_overlap_verdict(overlaps, name, results.norm.space.element_names),
                ],
            }
        )
    return findings + ([_describe_reference(results)] if REFERENCE_GROUP in groups else [])


def _format_site_table(site_table: pd.DataFrame) -> dict[str, object]:
    """Format the rows of sites.tsv, with each proportion and its CI in one cell."""

    def format_estimates(name: str, digits: int) -> list[str]:
        bounds = 100 * site_table[[name, f"{name}_ci_low", f"{name}_ci_high"]].to_numpy()
        return [
            f"{value:.{digits}f}"
            + ("" if np.isnan(low) else f" ({low:.{digits}f} to {high:.{digits}f})")
            for value, low, high in bounds
        ]

    columns = {
        "site": site_table["site"],
        "group": site_table["group"],
        "maps": site_table["n"],
        "unusual": site_table["n_unusual"],
        "% unusual (95% CI)": format_estimates("unusual", 0),
        "% beyond 1.96 (95% CI)": format_estimates("extreme", 1),
        "reference size": site_table["n_reference"],
    }
    return html.format_table(pd.DataFrame(columns), _MAX_SITE_ROWS)


def _build_calibration_table(results: Deviations, groups: Groups) -> pd.DataFrame:
    """Tabulate each group's percentage of voxels beyond `Z_THRESHOLD`, by measure and map."""
    rows = []
    for name, mask in groups.items():
        row: dict[str, object] = {"group": name, "maps": int(mask.sum())}
        for measure, maps in results.maps.items():
            for label, z in (("focal", maps.focal_z), ("plain", maps.plain_z)):
                prefix = f"{measure}, " if len(results.maps) > 1 else ""
                row[f"{prefix}{label} z"] = f"{compute_extreme_fractions(z)[mask].mean():.1%}"
        rows.append(row)
    return pd.DataFrame(rows)


@use_report_style()
def _draw_calibration(results: Deviations, groups: Groups) -> Figure:
    """Plot each group's focal z density and cumulative distribution of p-values."""
    figure, (z_axes, p_axes) = create_panels(2, 3.2, max_columns=2)
    edges = np.linspace(-5, 5, 51)
    z_axes.fill_between(edges, norm.pdf(edges), color="#dddddd", label="standard normal")
    p_axes.axline((0, 0), slope=1, color="#bbbbbb")
    for index, (name, mask) in enumerate(groups.items()):
        rows = sample_evenly(np.flatnonzero(mask), _MAPS_PER_HISTOGRAM)
        values = np.hstack([maps.focal_z[rows] for maps in results.maps.values()])
        density = np.histogram(values, edges)[0] / values.size / (edges[1] - edges[0])
        options: dict[str, Any] = {
            "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
            "label": truncate_label(name),
        }
        z_axes.plot((edges[1:] + edges[:-1]) / 2, density, **options)
        p_axes.ecdf(results.p_values[mask], **options)
    z_axes.set(xlabel="focal z", ylabel="density", yscale="log", ylim=(1e-5, 1))
    z_axes.yaxis.set_major_formatter("{x:g}")
    p_axes.set(xlabel="p-value", ylabel="cumulative proportion", xlim=(0, 1))
    figure.legend(*z_axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def _list_notices(results: Deviations, can_recognize_reference: bool) -> list[str]:
    """Return the warnings to show at the top of the group report."""
    notices = html.list_simulation_notices(results.store)
    if not can_recognize_reference:
        notices.append(
            "This norm was loaded without its output directory, so it cannot tell whether any of "
            "these participants are in its reference group. If so, their deviations are too small."
        )
    if withheld_count := int((results.rejection_reasons != "").sum()):
        notices.append(
            f"Results withheld because they would be biased: {withheld_count:,}. The note in "
            "deviations.tsv gives each reason."
        )
    if (min_p_value := 1 / (1 + len(results.norm.reference_scores))) > ALPHA:
        notices.append(f"With so few reference scores, no p-value can be below {min_p_value:.2g}.")
    low, high = _CALIBRATED_RANGE
    is_reference = results.samples.is_reference
    if is_reference.any() and any(
        not low <= compute_extreme_fractions(maps.focal_z)[is_reference].mean() <= high
        for maps in results.maps.values()
    ):
        notices.append("The reference group's z is not well calibrated. Trust the p-values alone.")
    return notices


def write_deviation_reports(
    directory: Path,
    results: Deviations,
    groups: Groups,
    *,
    overlaps: OverlapResults,
    site_table: pd.DataFrame,
    peak_table: pd.DataFrame,
    can_recognize_reference: bool,
) -> None:
    """Write report.html and individuals.html.

    Args:
        directory: The output directory.
        results: The maps and scores to report.
        groups: Masks of `results.samples`, by name.
        overlaps: The overlap maps of `groups`.
        site_table, peak_table: The rows of sites.tsv and peaks.tsv.
        can_recognize_reference: Whether the norm's own reference participants would be recognised.
    """
    write_page = partial(
        html.write_page,
        exclusions=results.store.exclusions,
        methods=describe_deviation_methods(results, overlaps),
        element_names=results.store.space.element_names,
    )
    write_page(
        directory / "report.html",
        "deviation.html.jinja",
        name="Deviations",
        notices=_list_notices(results, can_recognize_reference),
        groups=_describe_groups(results, groups, overlaps),
        has_reference=REFERENCE_GROUP in groups,
        calibration_table=html.format_table(_build_calibration_table(results, groups)),
        calibration=html.render_figure(partial(_draw_calibration, results, groups)),
        site_table=_format_site_table(site_table),
        overlap=build_overlap_section(results, groups, overlaps, peak_table),
        min_group_size=MIN_CLASS_SIZE,
        file_suffixes=results.store.space.file_suffixes,
    )
    write_page(
        directory / "individuals.html",
        "individuals.html.jinja",
        name="Individual deviations",
        notices=[
            "This page names participants and shows their maps. Protect it as you do the scans.",
            *html.list_simulation_notices(results.store),
        ],
        **build_individual_section(results),
    )
