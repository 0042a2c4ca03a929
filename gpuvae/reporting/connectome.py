"""Plot spatial networks, and their significant connections."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from gpuvae import io
from gpuvae.errors import CohortError
from gpuvae.latents.network_names import threshold_maps
from gpuvae.reporting.brain_renderer import BrainRenderer, MapPanel
from gpuvae.reporting.style import FIGURE_WIDTH, ReportFigure, truncate_label, use_report_style
from gpuvae.results import Run

MAX_EDGE_COUNT = 20  # on the glass brain; the matrix shows all
_MAX_DRAWN_NETWORKS = 6
_GLASS_BRAIN_BOUNDS_MM = ([-75, -110, -65], [75, 78, 85])
_COLORMAP = "RdBu_r"


def _build_matrix(connections: pd.DataFrame, numbers: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix of the effects of `connections`, for the sorted `numbers`."""
    first, second = numbers.searchsorted(connections[["network_a", "network_b"]].to_numpy().T)
    matrix = np.zeros((len(numbers), len(numbers)))
    matrix[first, second] = matrix[second, first] = connections["value"]
    return matrix


def _list_networks(connections: pd.DataFrame) -> np.ndarray:
    """Return the numbers of the networks that `connections` join, in order of appearance."""
    return pd.unique(connections[["network_a", "network_b"]].to_numpy(int).ravel())


def _draw_matrix(axes: Axes, connections: pd.DataFrame, names: pd.Series, limit: float) -> None:
    """Draw `connections` as a matrix of their networks, whose `names` are indexed by number."""
    numbers = np.sort(_list_networks(connections))
    matrix = np.ma.masked_equal(_build_matrix(connections, numbers), 0)
    image = axes.imshow(matrix, _COLORMAP, vmin=-limit, vmax=limit, interpolation="none")
    labels = [f"{truncate_label(names[number], 26)}  {number}" for number in numbers]
    font_size = min(7, 170 / len(numbers))
    axes.set_xticks(range(len(numbers)), list(map(str, numbers)), fontsize=0.8 * font_size)
    axes.set_yticks(range(len(numbers)), labels, fontsize=font_size)
    axes.tick_params(length=0)
    axes.add_patch(Rectangle((-0.5, -0.5), *matrix.shape, facecolor="#eeeeee", zorder=-1))
    axes.set_frame_on(False)
    colorbar = axes.figure.colorbar(image, axes.inset_axes((1.04, 0, 0.04, 1)))
    colorbar.set_label("difference in Fisher's z", fontsize=7)
    colorbar.ax.tick_params(labelsize=7)


def _draw_glass_brain(
    figure: Figure, connections: pd.DataFrame, peaks_mm: pd.DataFrame, limit: float
) -> None:
    """Draw `connections` between their networks' peaks, in the right half of `figure`."""
    from nilearn.plotting import plot_connectome  # slow to import

    numbers = np.sort(_list_networks(connections))
    coordinates = peaks_mm.loc[numbers].to_numpy()
    display = plot_connectome(
        _build_matrix(connections, numbers),
        coordinates,
        node_color="#dddddd",
        node_size=110,
        edge_cmap=_COLORMAP,
        edge_vmin=-limit,
        edge_vmax=limit,
        display_mode="xz",
        figure=figure,
        axes=(0.54, 0.04, 0.46, 0.84),
        colorbar=False,
    )
    for direction, plane in (("x", [1, 2]), ("z", [0, 1])):
        for number, position in zip(numbers, coordinates[:, plane], strict=True):
            display.axes[direction].ax.text(
                *position, str(number), ha="center", va="center", fontsize=6.5, zorder=2000
            )


@use_report_style()
def plot_connections(network_table: pd.DataFrame, connections: pd.DataFrame) -> Figure:
    """Plot one contrast's `connections` as a matrix, and on a glass brain if their peaks fit one.

    Args:
        network_table: networks.tsv.
        connections: Rows of connections.tsv, the strongest first.
    """
    by_number = network_table.set_index("network")
    strongest = connections.head(MAX_EDGE_COUNT)
    peaks_mm = by_number.loc[_list_networks(strongest), ["x", "y", "z"]]
    low, high = _GLASS_BRAIN_BOUNDS_MM
    has_coordinates = ((peaks_mm >= low) & (peaks_mm <= high)).all(axis=None)
    limit = connections["value"].abs().max()
    figure = ReportFigure(figsize=(FIGURE_WIDTH, 3.2))
    target, meaning = connections[["target", "meaning"]].iloc[0]
    figure.suptitle(f"{truncate_label(target)}: {truncate_label(meaning, 80)}", fontsize=10)
    axes = figure.add_axes((0.17 if has_coordinates else 0.38, 0.08, 0.27, 0.8))
    _draw_matrix(axes, connections, by_number["name"], limit)
    if has_coordinates:
        _draw_glass_brain(figure, strongest, peaks_mm, limit)
    return figure


@dataclass(frozen=True, eq=False)
class SavedConnectome:
    """The tables that `write_connectome` wrote, and the stem of its maps."""

    networks: pd.DataFrame
    connections: pd.DataFrame
    map_stem: Path

    @classmethod
    def read(cls, directory: Path, subdirectory: str = "") -> Self | None:
        """Read the tables in `directory`, or return None if it has none."""
        if not (directory / "networks.tsv").exists():
            return None
        return cls(
            io.read_tsv(directory / "networks.tsv", ["name"]),
            io.read_tsv(directory / "connections.tsv", ["target", "meaning", "name_a", "name_b"]),
            directory / subdirectory / "networks",
        )

    def list_findings(self) -> list[pd.DataFrame]:
        """Return the significant connections of each contrast that has any, the strongest first."""
        significant = self.connections[self.connections["significant"].astype(bool)]
        return [rows for _, rows in significant.groupby(["target", "meaning"], sort=False)]

    def select_involved_networks(self) -> list[int]:
        """Return a few networks' numbers: those of each finding's first connection, and so on."""
        by_rank = pd.concat(rows.reset_index() for rows in self.list_findings())
        return sorted(_list_networks(by_rank.sort_index(kind="stable"))[:_MAX_DRAWN_NETWORKS])


def plot_network_maps(run: Run, saved: SavedConnectome, numbers: Iterable[int]) -> Figure:
    """Plot the maps of the networks with the given `numbers`, which count from 1."""
    renderer = BrainRenderer.from_store(run.store)
    maps = threshold_maps(np.atleast_2d(renderer.space.load_image(saved.map_stem)))
    names = saved.networks.set_index("network")["name"]
    panels = [
        MapPanel(
            maps[number - 1], f"Network {number}: {truncate_label(names[number], 70)}", "loading"
        )
        for number in numbers
    ]
    return renderer.plot(panels)


def _read_run_connectome(run: Run) -> SavedConnectome:
    if saved := SavedConnectome.read(run.path, "maps"):
        return saved
    raise CohortError(
        f"{run.path} has no networks.tsv. Networks require 4D scans, the fluctuation view, and a "
        "run without --scores-only. Repeat an earlier release's run to add them."
    )


def networks(run: Run, numbers: Iterable[int] = ()) -> Figure:
    """Plot the spatial networks with the given `numbers` in networks.tsv, by default all."""
    saved = _read_run_connectome(run)
    available = saved.networks["network"].tolist()
    selected = list(numbers) or available
    if not set(selected) <= set(available):
        raise CohortError(f"numbers must be from 1 to {len(available)}; got {selected}.")
    return plot_network_maps(run, saved, selected)


def connectome(run: Run, target: str, label: str = "") -> Figure:
    """Plot a target's significant connections.

    With more than two classes, `label` selects a class. By default, it is the first with any.
    """
    saved = _read_run_connectome(run)
    name = run.get_target(target).name
    for rows in saved.list_findings():
        first = rows.iloc[0]
        if first["target"] == name and (
            not label or first["meaning"].startswith(f"{label} minus ")
        ):
            figure: Figure = plot_connections(saved.networks, rows)
            return figure
    raise CohortError(f"No connection is significant for '{label or name}'. See connections.tsv.")
