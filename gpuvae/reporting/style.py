"""The matplotlib style of the figures, and helpers that create and save them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpuvae import io
from gpuvae.reporting.fonts import get_font_families

# Okabe and Ito's colours, which are distinguishable with any common colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
GREYS = ("#111111", "#777777", "#444444", "#aaaaaa")
LINE_STYLES = ("-", "--", "-.", ":")
MARKERS = "os^Dv"
FIGURE_WIDTH = 9.0  # inches
PNG_DPI = 130
# Colour is reserved for significant results, so the default cycle is grey.
_RC_PARAMS: dict[Any, Any] = {
    "axes.prop_cycle": mpl.cycler(color=GREYS),  # type: ignore[attr-defined]
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # journals require editable TrueType text
    "text.parse_math": False,  # dollar signs in users' labels are literal
}


class ReportFigure(Figure):
    """A figure that pyplot does not track, and that notebooks display as a PNG."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with use_report_style():  # tick labels are made while drawing
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return render_png(self)


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's style, as a context manager or a decorator."""
    with mpl.rc_context(_RC_PARAMS | {"font.family": get_font_families()}):
        yield


def create_panels(count: int, height: float, max_columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of `count` axes, in rows of `height` inches."""
    column_count = min(count, max_columns)
    row_count = math.ceil(count / column_count)
    width = (
        FIGURE_WIDTH if max_columns == 1 else FIGURE_WIDTH * max(column_count / max_columns, 0.55)
    )
    figure = ReportFigure(figsize=(width, height * row_count), layout="constrained")
    return figure, [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(count)
    ]


def truncate_label(text: object, max_length: int = 32) -> str:
    """Return `text` without leading underscores, cut to `max_length` characters with "..."."""
    label = str(text).lstrip("_")  # matplotlib leaves such labels out of legends
    return label if len(label) <= max_length else label[: max_length - 3] + "..."


def render_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=PNG_DPI)
    return buffer.getvalue()


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Save `figure` as `stem`.png and `stem`.pdf, and return the PNG's bytes."""
    png = render_png(figure)
    with io.write_atomically(stem.with_name(f"{stem.name}.png")) as temporary_path:
        temporary_path.write_bytes(png)
    figure.set_layout_engine("none")  # reusing the PNG's layout halves the time
    with io.write_atomically(stem.with_name(f"{stem.name}.pdf")) as temporary_path:
        figure.savefig(temporary_path, dpi=300)
    return png
