"""The content of individuals.html: the z maps of the most unusual participants."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpuvae.evaluation.p_values import describe_p_value
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.normative.results import Deviations
from gpuvae.reporting import html
from gpuvae.reporting.brain_renderer import BrainRenderer, MapPanel
from gpuvae.reporting.deviation_methods import describe_measure
from gpuvae.store.space import VolumeSpace

_MAX_INDIVIDUALS = 6
_DISPLAY_Z_THRESHOLD = 3
_DISPLAY_Z_LIMITS = (-6, 6)
_LISTED_ELEMENT_COUNT = 5


def _draw_individual(results: Deviations, measure: str, row: int) -> Figure:
    """Plot the z maps of `measure` for the sample at `row`. A volume is drawn over its scan."""
    maps, store = results.maps[measure], results.get_store(measure)
    scan_indices = np.flatnonzero(results.dataset.sample_indices == results.mapped_indices[row])
    renderer = BrainRenderer(store.space, store.read_mean_images(scan_indices[:1])[0])
    suffix = f" of the {describe_measure(measure)}" if len(results.maps) > 1 else ""
    panels = [
        MapPanel(
            z * (np.abs(z) > _DISPLAY_Z_THRESHOLD), title + suffix, "z", limits=_DISPLAY_Z_LIMITS
        )
        for title, z in (("Focal map", maps.focal_z[row]), ("Plain map", maps.plain_z[row]))
    ]
    return renderer.plot(panels, maps.focal_z[row])


def _list_extremes(results: Deviations, measure: str, row: int) -> dict[str, object]:
    """Tabulate the elements with the largest focal |z|, for a space that cannot be drawn."""
    focal_z, plain_z = results.maps[measure].focal_z[row], results.maps[measure].plain_z[row]
    columns = np.argsort(-np.abs(focal_z))[:_LISTED_ELEMENT_COUNT]
    table = results.get_space(measure).locate_columns(columns).dropna(axis=1, how="all")
    return html.format_table(
        table.assign(
            focal_z=[f"{z:.1f}" for z in focal_z[columns]],
            plain_z=[f"{z:.1f}" for z in plain_z[columns]],
        )
    )


def _describe_individual(results: Deviations, row: int, can_draw: bool) -> dict[str, Any]:
    """Return the title and the maps of the sample at `row`, in its highest-scoring measure."""
    measure = max(results.maps, key=lambda name: results.maps[name].scores[row].max())
    scores = results.maps[measure].scores[row]
    p_text = describe_p_value(results.p_values[row], len(results.norm.reference_scores))
    draw = partial(_draw_individual, results, measure, row)
    return {
        "title": f"{results.file_stems[row]}: score {scores.max():.2f}, {p_text}",
        "details": f"The {'diffuse' if scores.argmax() else 'focal'} score is the higher one.",
        "figure": html.render_figure(draw) if can_draw else "",
        "extremes": None if can_draw else _list_extremes(results, measure, row),
    }


def build_individual_section(results: Deviations) -> dict[str, Any]:
    """Describe the significant samples with the highest scores.

    Reference samples are omitted, unless all samples are in the reference group.
    """
    table = results.table.iloc[results.mapped_indices].reset_index(drop=True)
    table = table if table["reference"].all() else table[~table["reference"]]
    rows = table[table["p_value"] <= ALPHA].nlargest(_MAX_INDIVIDUALS, "score").index
    renderer = BrainRenderer(results.store.space)
    is_volume = isinstance(renderer.space, VolumeSpace)
    return {
        "individuals": [_describe_individual(results, row, renderer.can_draw) for row in rows],
        "background": "Maps are drawn on their own scans." if is_volume else renderer.description,
        "shown_z": _DISPLAY_Z_THRESHOLD,
    }
