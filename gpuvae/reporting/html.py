"""Render the templates, tables and embedded figures of the HTML reports."""

import base64
import logging
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from gpuvae import io
from gpuvae.cohort.exclusions import Exclusion
from gpuvae.errors import OutputError
from gpuvae.evaluation.p_values import format_p_value
from gpuvae.metrics import METRICS
from gpuvae.reporting.prose import capitalize
from gpuvae.reporting.references import list_cited_references
from gpuvae.reporting.style import FIGURE_WIDTH, ReportFigure, render_png, save_figure
from gpuvae.reporting.summaries import label_models
from gpuvae.reporting.templates import render_template
from gpuvae.store.plan import count_exclusion_reasons
from gpuvae.store.store import Store

log = logging.getLogger(__name__)

MAX_CHARTED_TARGETS = 6
SIMULATION_NOTICE = "These scans are simulated, with planted effects. They are not real data."
MAX_SITES = 60
_MAX_ROWS = 20


def _format_cell(value: object) -> str:
    if pd.isna([value])[0]:
        return "n/a"
    return f"{value:z.3f}" if isinstance(value, float) else str(value)


def format_table(rows: pd.DataFrame, max_rows: int = _MAX_ROWS) -> dict[str, object]:
    """Format the first `max_rows` of `rows` as text, for the templates' `table` macro.

    Numeric columns named `p` or `p_...` are formatted as parametric p-values. Format permutation
    p-values beforehand, with `format_p_value`.
    """
    shown = rows.head(max_rows).copy()
    for name in shown.select_dtypes("float"):
        if str(name).partition("_")[0] == "p":
            shown[name] = shown[name].map(format_p_value)
    return {
        "header": [str(name).replace("_", " ") for name in rows],
        "rows": [list(map(_format_cell, row)) for row in shown.itertuples(index=False)],
        "omitted_count": len(rows) - max_rows,
    }


def format_intervals(rows: pd.DataFrame, column: str = "value") -> list[str]:
    """Format `column` of each of `rows` as "value (ci_low to ci_high)".

    A CI that is absent or has no width is omitted. A line can break only before the CI.
    """
    return [
        _format_cell(value) + (f" ({low:z.3f}\u00a0to\u00a0{high:z.3f})" if low < high else "")
        for value, low, high in rows.reindex(columns=[column, "ci_low", "ci_high"]).to_numpy(float)
    ]


def format_scores_table(rows: pd.DataFrame, element_name: str = "voxels") -> dict[str, object]:
    """Format one target's rows of scores.tsv, with a column for each metric and its CI."""
    cells = rows.assign(
        model=label_models(rows, element_name),
        metric=[f"{capitalize(METRICS[name].label)} (95%\u00a0CI)" for name in rows["metric"]],
        text=format_intervals(rows),
    )
    table = cells.pivot_table("text", "model", "metric", "first", sort=False).reset_index()
    return format_table(table.rename(columns={"model": "Model"}))


def format_added_value_table(table: pd.DataFrame, target_name: str) -> dict[str, object]:
    """Format the rows of added_value.tsv for one target. It has no rows if the target has none."""
    if table.empty:
        return format_table(table)
    rows = table[table["target"] == target_name]
    columns = {
        "Metric": [capitalize(METRICS[name].label) for name in rows["metric"]],
        "Confounds alone": rows["confounds_alone"].to_numpy(),
        "Confounds and scans": rows["with_scans"].to_numpy(),
        "Difference (paired 95% CI)": format_intervals(rows, "difference"),
        "With the scans": rows["verdict"].replace("unclear", "no clear change").to_numpy(),
    }
    return format_table(pd.DataFrame(columns))


def list_simulation_notices(store: Store) -> list[str]:
    """Return a list with the simulated-data warning if `store` is simulated, or an empty list."""
    return [SIMULATION_NOTICE] if store.is_simulated else []


def render_figure(draw: Callable[[], Figure], stem: Path | None = None) -> str:
    """Draw a figure and return it as a base64 PNG, or a placeholder if drawing fails.

    A figure is drawn before its command publishes its results, so it must not raise.

    Args:
        draw: Builds the figure.
        stem: If given, the figure is also saved to this path as PNG and PDF.

    Raises:
        OutputError: The figure's files cannot be written, or its inputs are damaged.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|constrained_layout")  # from users' labels
            png = save_figure(draw(), stem) if stem else render_png(draw())
    except OutputError:
        raise
    except Exception as error:  # Matplotlib, nilearn and cuML can raise any type
        name = f"The figure {stem.name}" if stem else "A figure"
        log.warning("%s could not be drawn (%r). The results are unaffected.", name, error)
        placeholder = ReportFigure(figsize=(FIGURE_WIDTH, 0.6))
        # The error's message may hold a path or an id, so the page shows only its type.
        placeholder.text(0.02, 0.4, f"This figure could not be drawn ({type(error).__name__}).")
        png = render_png(placeholder)
    return base64.b64encode(png).decode()


def write_page(
    path: Path, template: str, *, exclusions: Iterable[Exclusion], methods: str, **content: object
) -> None:
    """Render the Jinja `template` with `content` and the `methods` paragraph, and write `path`.

    The page only counts the `exclusions`, since reports are shared.
    """
    counts = pd.DataFrame(
        count_exclusion_reasons(exclusions).items(), columns=["reason", "scans or participants"]
    )
    content |= {
        "exclusions": format_table(counts),
        "methods": methods,
        "references": list_cited_references(methods),
    }
    io.write_text(path, render_template(template, **content))
