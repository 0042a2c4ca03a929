"""The latent map: t-SNE of one fold's latents."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpuvae.cohort.variables import Variable
from gpuvae.indexing import sample_evenly
from gpuvae.latents.latents import Latents
from gpuvae.reporting.style import (
    COLOURS,
    GREYS,
    MARKERS,
    create_panels,
    truncate_label,
    use_report_style,
)
from gpuvae.results import Run
from gpuvae.runtime.arrays import Array, to_host

_MAX_POINTS = 600
_FRAMES_PER_SCAN = 12
_MIN_POINTS = 5
_MAX_TARGETS = 4


def compute_tsne(latents: Latents, rows: Array) -> np.ndarray:
    """Return the t-SNE embedding (n, 2) of `rows`, using the backend and seed of `latents`.

    Input that is too small or constant is only centred, and cut or padded to two columns.
    """
    rows = rows - rows.mean(axis=0)
    if len(rows) < _MIN_POINTS or rows.shape[1] < 2 or not rows.any():
        return np.asarray(np.pad(to_host(rows[:, :2]), ((0, 0), (0, 2)))[:, :2])
    perplexity = min(30.0, (len(rows) - 1) / 3)
    estimator = latents.backend.build_estimator(
        "TSNE", perplexity=perplexity, max_iter=500, angle=0.8, random_state=latents.recipe.seed
    )
    return to_host(estimator.fit_transform(latents.backend.to_estimator_input(rows)))


def _scatter_by_value(
    axes: Axes, points: np.ndarray, values: np.ndarray, label: str, colormap: str
) -> None:
    """Draw `points` (n, 2), coloured by continuous `values`, with a colour bar."""
    collection = axes.scatter(
        points[:, 0],
        points[:, 1],
        c=values,
        s=9,
        cmap=colormap,
        edgecolors=GREYS[1],
        linewidths=0.2,
    )
    axes.figure.colorbar(collection, label=truncate_label(label))


def _scatter_by_class(
    axes: Axes,
    points: np.ndarray,
    codes: np.ndarray,
    names: tuple[str, ...],
    colours: tuple[str, ...],
) -> None:
    """Draw `points` (n, 2) with a colour and marker for each class code. NaN codes are omitted."""
    for code in np.unique(codes[~np.isnan(codes)]).astype(int):
        axes.scatter(
            points[codes == code, 0],
            points[codes == code, 1],
            s=9,
            linewidths=0,
            color=colours[code % len(colours)],
            marker=MARKERS[code % len(MARKERS)],
            label=truncate_label(names[code]) if names else "",
        )
    if 0 < len(names) <= len(COLOURS):
        axes.legend(markerscale=2, frameon=True)


def _scatter_by_target(
    axes: Axes, points: np.ndarray, sample_ids: np.ndarray, target: Variable, use_colour: bool
) -> None:
    """Draw `points` (n, 2), coloured by the value of `target` for each of `sample_ids`."""
    values = pd.Series(target.values, target.sample_ids).reindex(sample_ids).to_numpy()
    if target.classes:
        _scatter_by_class(axes, points, values, target.classes, COLOURS if use_colour else GREYS)
    else:
        _scatter_by_value(axes, points, values, target.name, "viridis" if use_colour else "gray")


@use_report_style()
def latent_map(run: Run, view: str | None = None, *, findings_only: bool = False) -> Figure:
    """Plot a t-SNE of the first fold's latents, coloured by time step, participant and target.

    With `findings_only`, it shows the first few targets, and only significant ones in colour.
    """
    latents = run.latents()
    targets = run.study.targets[: _MAX_TARGETS if findings_only else None]
    view = view or next(iter(latents))
    scan_indices, frame_indices = latents.get_scan_and_frame_indices(view)
    has_time = bool(frame_indices.any())
    scans = sample_evenly(
        np.unique(scan_indices), _MAX_POINTS // (_FRAMES_PER_SCAN if has_time else 1)
    )
    row_indices = np.concatenate(
        [sample_evenly(np.flatnonzero(scan_indices == s), _FRAMES_PER_SCAN) for s in scans]
    )
    points = compute_tsne(latents, latents[view][latents.backend.xp.asarray(row_indices)])
    participant_ids = np.array(
        [latents.roster.scans[index].person for index in scan_indices[row_indices]]
    )
    titles = (["time step", "participant"] if has_time else []) + [
        target.name for target in targets
    ]
    figure, all_axes = create_panels(len(titles), 2.9)
    if has_time:
        _scatter_by_value(
            all_axes[0],
            points,
            frame_indices[row_indices],
            "time step",
            "gray" if findings_only else "viridis",
        )
        _scatter_by_class(
            all_axes[1],
            points,
            np.unique(participant_ids, return_inverse=True)[1] * 1.0,
            (),
            GREYS if findings_only else COLOURS,
        )
    for axes, target in zip(all_axes[-len(targets) :], targets, strict=True):
        sample_ids = np.array(run.study.get_scan_sample_ids(target))[scan_indices[row_indices]]
        use_colour = not findings_only or target.name in run.predicted_targets
        _scatter_by_target(axes, points, sample_ids, target, use_colour)
    for axes, title in zip(all_axes, titles, strict=True):
        axes.set(
            title=f"{view} view, by {truncate_label(title, 20)}",
            xticks=[],
            yticks=[],
            xlabel="t-SNE 1",
            ylabel="t-SNE 2",
        )
    return figure
