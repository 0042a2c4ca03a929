"""The overlap section of the deviations report: each group's verdict, maps and peaks."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gpuvae.evaluation.p_values import describe_p_value, format_p_value
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.normative.overlap import OverlapResults, has_enough_participants
from gpuvae.normative.results import Deviations
from gpuvae.normative.samples import Groups
from gpuvae.reporting import html
from gpuvae.reporting.brain_renderer import BrainRenderer, MapPanel
from gpuvae.reporting.deviation_methods import describe_measure
from gpuvae.reporting.map_viewer import build_viewer
from gpuvae.reporting.style import truncate_label

# Unthresholded maps are drawn from this proportion, which is four times that of chance.
_MIN_SHOWN_PROPORTION = 0.1
_MIN_SHOWN_COUNT = 2  # maps, so that no participant's deviations are drawn on their own
_MAX_PEAK_ROWS = 8
_PEAK_HEADERS = {
    "measure": "measure",
    "direction": "direction",
    "cluster": "cluster",
    "parcel": "parcel",
    "structure": "structure",
    "vertex": "vertex",
    **{axis: axis for axis in "xyz"},
    "cluster_size": "size",
    "proportion": "group",
    "reference_proportion": "reference",
    "p_corrected": "p (FWE)",
}


def describe_overlap_verdict(overlaps: OverlapResults, group: str, names: tuple[str, str]) -> str:
    """Return a sentence on the test of `group`. `names` is from `Space.element_names`."""
    if reason := overlaps.untested_reasons.get(group):
        return f"Its overlap maps were not tested, because {reason}."
    p_maps = (overlap.p_values for overlap in overlaps.maps[group].values())
    p_values = np.concatenate([p_map.min(axis=0) for p_map in p_maps if p_map is not None])
    count = int((p_values <= ALPHA).sum())
    smallest = describe_p_value(
        float(p_values.min()), overlaps.permutation_count, len(overlaps.tested_groups)
    )
    subject = f"{count:,} {names[1]} have" if count > 1 else f"{count or 'No'} {names[0]} has"
    return (
        f"{subject} a significant excess of extreme deviations over the reference group "
        f"(smallest corrected {smallest})."
    )


def _build_panel(proportions: np.ndarray, title: str, limit: float) -> MapPanel:
    """Return the panel of the larger direction of `proportions` (2, n_voxels), in percent."""
    above, below = 100 * proportions
    values = np.where(above >= below, above, -below)
    return MapPanel(values, title, "% of group (negative: below)", limits=(-limit, limit))


def _build_measure_section(
    results: Deviations, groups: Groups, overlaps: OverlapResults, measure: str
) -> dict[str, Any]:
    """Return the figures and the viewer of one measure, for `groups`."""
    renderer = BrainRenderer.from_store(results.get_store(measure))
    maps = {name: overlaps.maps[name][measure] for name in groups}
    limit = 100 * max(overlap.proportions.max() for overlap in maps.values())
    suffix = f", {describe_measure(measure)}" if len(results.maps) > 1 else ""
    significant, untested = [], []
    for name, overlap in maps.items():
        label = truncate_label(name) + suffix
        if overlap.significant_proportions.any():
            title = f"{label}: corrected p ≤ {ALPHA}"
            significant.append(_build_panel(overlap.significant_proportions, title, limit))
        minimum = max(_MIN_SHOWN_PROPORTION, _MIN_SHOWN_COUNT / groups[name].sum())
        shown = overlap.proportions * (overlap.proportions >= minimum)
        untested.append(_build_panel(shown, f"{label}: exploratory, from {minimum:.0%}", limit))

    def render(panels: list[MapPanel]) -> str:
        can_draw = panels and renderer.can_draw
        return html.render_figure(partial(renderer.plot, panels)) if can_draw else ""

    return {
        "name": describe_measure(measure),
        "background": renderer.description,
        "significant": render(significant),
        "exploratory": render(untested),
        "viewer": build_viewer(renderer, significant + untested),
    }


def _format_peaks(peaks: pd.DataFrame, overlaps: OverlapResults) -> dict[str, object]:
    """Format the largest clusters of one group's rows of peaks.tsv."""
    rows = peaks.query("peak == 1").sort_values("cluster_size", ascending=False, kind="stable")
    rows = rows.filter(list(_PEAK_HEADERS)).dropna(axis=1, how="all")
    floor = overlaps.permutation_count, len(overlaps.tested_groups)
    formats = {
        **dict.fromkeys([*"xyz", "vertex", "cluster_size"], lambda value: f"{value:z.0f}"),
        **dict.fromkeys(["proportion", "reference_proportion"], lambda value: f"{value:.0%}"),
        "p_corrected": lambda value: format_p_value(value, *floor),
    }
    for name in rows.columns.intersection(list(formats)):
        rows[name] = rows[name].map(formats[name], na_action="ignore")
    return html.format_table(rows.rename(columns=_PEAK_HEADERS), _MAX_PEAK_ROWS)


def build_overlap_section(
    results: Deviations, groups: Groups, overlaps: OverlapResults, peak_table: pd.DataFrame
) -> dict[str, Any]:
    """Return the content of the overlap section. Very small groups are not drawn."""
    drawn = {
        name: is_member
        for name, is_member in groups.items()
        if has_enough_participants(results.samples, is_member)
    }
    measures = results.maps if drawn else ()
    return {
        "measures": [_build_measure_section(results, drawn, overlaps, name) for name in measures],
        "is_tested": bool(overlaps.tested_groups),
        "peaks": {
            group: _format_peaks(rows, overlaps) for group, rows in peak_table.groupby("group")
        },
    }
