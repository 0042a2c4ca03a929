"""Build the networks section of a run's report, for the template `networks.html.jinja`."""

from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from gpuvae import io
from gpuvae.evaluation.p_values import format_p_value
from gpuvae.evaluation.permutation_tests import get_permutation_count
from gpuvae.reporting import connectome, html
from gpuvae.reporting.brain_renderer import BrainRenderer
from gpuvae.results import Run

_MAX_CONNECTOMES = 4
_LISTED_CONNECTION_COUNT = 5


def _format_connections(run: Run, connections: pd.DataFrame) -> dict[str, object]:
    """Format the strongest of one contrast's `connections` for the `table` macro."""
    target_count = len(run.study.targets)
    permutation_count = get_permutation_count(run.recipe.maps.permutations, target_count)
    columns = {
        "network": connections["network_a"].astype(str) + ": " + connections["name_a"],
        "with network": connections["network_b"].astype(str) + ": " + connections["name_b"],
        "mean correlation": connections["mean_correlation"],
        "difference in z": connections["value"],
        "corrected p": [
            format_p_value(p_value, permutation_count, target_count)
            for p_value in connections["p_corrected"]
        ],
    }
    return html.format_table(pd.DataFrame(columns), _LISTED_CONNECTION_COUNT)


def build_network_section(run: Run, render: Callable[..., str]) -> dict[str, Any]:
    """Return the content of `networks.html.jinja`, or an empty dict to omit the section.

    `render` is as in `build_map_section`.
    """
    if not (saved := connectome.SavedConnectome.read(run.path, "maps")):
        return {}

    def plot_finding(_: Run, connections: pd.DataFrame) -> Figure:
        return connectome.plot_connections(saved.networks, connections)

    findings: list[dict[str, Any]] = []
    for rows in saved.list_findings():
        target, meaning = rows[["target", "meaning"]].iloc[0]
        number = 1 + sum(finding["target"] == target for finding in findings)
        name = f"{io.make_safe_filename(target)}_connectome_{number}"
        findings.append(
            {
                "target": target,
                "meaning": meaning,
                "count": len(rows),
                "table": _format_connections(run, rows),
                "figure": len(findings) < _MAX_CONNECTOMES and render(name, plot_finding, rows),
            }
        )
    renderer = BrainRenderer.from_store(run.store)
    figure = ""
    if findings and renderer.can_draw:
        numbers = saved.select_involved_networks()
        figure = render("networks", connectome.plot_network_maps, saved, numbers)
    return {
        "network_count": len(saved.networks),
        "is_tested": not saved.connections.empty,
        "findings": findings,
        "max_edge_count": connectome.MAX_EDGE_COUNT,
        "figure": figure,
        "background": renderer.description,
    }
