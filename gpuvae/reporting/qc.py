"""Write qc.tsv and qc.html: each scan's quality measurements and a thumbnail, worst first."""

import base64
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import binary_erosion

from gpuvae import io
from gpuvae.reporting.mosaics import build_surface_mosaic
from gpuvae.reporting.templates import render_template
from gpuvae.store.measurements import SMOOTHNESS
from gpuvae.store.smoothness import find_interior_columns
from gpuvae.store.space import SurfaceSpace, VolumeSpace
from gpuvae.store.store import Store

QC_PAGE = "qc.html"
_MAX_THUMBNAILS = 300
_MAX_TEMPLATE_SCANS = 200
_FLAGGED_Z = 4
_SURFACE_STRIDE = 3
_GREY_LEVELS = 63
_PALETTE = [*np.linspace(0, 255, _GREY_LEVELS).round().astype(int).repeat(3).tolist(), 230, 159, 0]
_VOLUME_NOTE = (
    "The orange outline is the same for every scan. The participant's left is on the left."
)
_SURFACE_NOTE = "Left lateral, left medial, right medial and right lateral views."
_MISSING_MESH_NOTE = "None are drawn, because the scans' mesh is unknown. Set prepare.mesh."
# For each measurement: the sign of its bad direction (0 for both), and its smallest assumed SD as
# a fraction of its median.
_CRITERIA = {
    "alignment": (-1, 0.02),
    "smoothness": (0, 0.02),
    "coverage": (-1, 0.01),
    "error": (1, 0.1),
}


def _encode_levels(levels: np.ndarray) -> str:
    """Return an image of indices into `_PALETTE` as a base64 PNG."""
    image = Image.fromarray(levels.astype(np.uint8))
    image.putpalette(_PALETTE)
    buffer = BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()


class ThumbnailRenderer:
    """Draws three slices of volumes on one RAS grid as a PNG, with the outline of its mask."""

    def __init__(self, space: VolumeSpace, is_sparse: bool = False) -> None:
        """If `is_sparse`, draw maximum projections, since a slice could miss the lesion."""
        self._is_sparse = is_sparse
        # Off the midline, where a sagittal slice shows only the fissure.
        centre = np.argwhere(space.mask).mean(axis=0) - [0.06 * space.grid.shape[0], 0, 0]
        self._indices = centre.round().astype(int).clip(0)
        self._inside = self._arrange_slices(space.mask)
        self._outline = ~self._inside & ~binary_erosion(~self._inside, border_value=1)

    def _arrange_slices(self, volume: np.ndarray) -> np.ndarray:
        slices = [
            (np.abs(volume).max(axis) if self._is_sparse else volume.take(index, axis)).T[::-1]
            for axis, index in enumerate(self._indices)
        ]
        height = max(map(len, slices))
        canvas = np.zeros((height + 2, sum(s.shape[1] + 2 for s in slices)), volume.dtype)
        left = 1
        for pixels in slices:
            top = (height - len(pixels)) // 2 + 1
            canvas[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
            left += pixels.shape[1] + 2
        return canvas

    def render(self, volume: np.ndarray) -> str:
        """Return the thumbnail of `volume` as a base64 PNG."""
        pixels = self._arrange_slices(volume).astype(np.float32)
        low, high = np.quantile(pixels[self._inside] if self._inside.any() else pixels, [0, 0.995])
        low, high = min(low, 0), pixels.max() if self._is_sparse else high
        levels = ((pixels - low) / max(high - low, 1e-30)).clip(0, 1) * (_GREY_LEVELS - 1)
        return _encode_levels(np.where(self._outline, _GREY_LEVELS, levels))


def _build_volume_row_renderer(space: VolumeSpace, is_sparse: bool) -> Callable[[np.ndarray], str]:
    """Return a function from a row (n_voxels,) to its thumbnail."""
    renderer = ThumbnailRenderer(space, is_sparse)
    volume = np.zeros(space.grid.shape, np.float32)
    mask_indices = np.flatnonzero(space.mask)

    def render_row(row: np.ndarray) -> str:
        volume.ravel()[mask_indices] = row
        return renderer.render(volume)

    return render_row


def _build_surface_row_renderer(space: SurfaceSpace) -> Callable[[np.ndarray], str]:
    """Return a function from a row (n_voxels,) to its thumbnail, or to "" without a mesh."""
    if not space.display_meshes:
        return lambda row: ""
    columns = build_surface_mosaic(space).columns[::_SURFACE_STRIDE, ::_SURFACE_STRIDE]
    is_inside = columns >= 0

    def render_row(row: np.ndarray) -> str:
        pixels = row[columns]
        low, high = np.quantile(pixels[is_inside] if is_inside.any() else pixels, [0.005, 0.995])
        levels = 0.15 + 0.85 * ((pixels - low) / max(high - low, 1e-30)).clip(0, 1)
        return _encode_levels(is_inside * levels * (_GREY_LEVELS - 1))

    return render_row


def rank_scans(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` sorted worst first, with the columns `worst_z` and `note`.

    `worst_z` is the largest robust z-score among a scan's measurements, in their bad directions.
    Scans that already have a `note` come first.
    """
    scores = pd.DataFrame(index=table.index)
    for name, (sign, min_fraction) in _CRITERIA.items():
        values = table[name].astype(float)
        median = values.dropna().median()
        std = max(
            1.4826 * (values - median).dropna().abs().median(), min_fraction * abs(median), 1e-9
        )
        scores[name] = ((values - median) * sign if sign else (values - median).abs()) / std
    scores = scores.fillna(0).clip(lower=0)
    worst_z = scores.max(axis=1).abs().round(2)
    notes = table.get("note", pd.Series("", table.index))
    outliers = scores.idxmax(axis=1).map("unusual {}".format).where(worst_z > _FLAGGED_Z, "")
    table = table.drop(columns="note", errors="ignore")
    table = table.assign(worst_z=worst_z, note=notes.where(notes != "", outliers))
    return table.iloc[np.lexsort((-worst_z, notes == ""))]


def write_qc(
    directory: Path,
    table: pd.DataFrame,
    render_thumbnail: Callable[[int], str],
    definitions: dict[str, str],
    thumbnail_note: str = _VOLUME_NOTE,
) -> None:
    """Write qc.tsv and qc.html in `directory`.

    Args:
        table: A row for each scan, with `participant_id`, `scan`, `alignment`, `smoothness`,
            `coverage` and `error`, and optionally a `note` on why it was refused.
        render_thumbnail: Maps a row's index to a base64 PNG, or to "" if it has no image.
        definitions: The description of each column that the page shows.
        thumbnail_note: What the thumbnails show.
    """
    table = rank_scans(table)
    io.write_table(directory / "qc.tsv", table)
    shown = table.head(_MAX_THUMBNAILS)
    definitions = {name: text for name, text in definitions.items() if table[name].notna().any()}
    scans = [
        row
        | {
            "name": Path(row["scan"]).name,
            "thumbnail": render_thumbnail(index),
            "cells": ["n/a" if pd.isna(row[name]) else f"{row[name]:.4g}" for name in definitions],
        }
        for index, row in zip(shown.index, shown.to_dict("records"), strict=True)
    ]
    page = render_template(
        "qc.html.jinja",
        name=io.get_published_path(directory).name,
        scans=scans,
        definitions=definitions,
        scan_count=len(table),
        flagged_count=int((table["note"] != "").sum()),
        thumbnail_note=thumbnail_note,
        flagged_z=_FLAGGED_Z,
    )
    io.write_text(directory / QC_PAGE, page)


def _measure_alignments(store: Store, images: np.ndarray) -> np.ndarray:
    """Return each scan's correlation with the mean of the other scans, off the mask's edge."""
    columns = np.flatnonzero(find_interior_columns(store.space))

    def read_standardized(index: int) -> np.ndarray:
        image = np.asarray(images[store.scans[index].row]).take(columns)
        image -= image.mean()
        return np.asarray(image / max(float(np.linalg.norm(image)), 1e-30))

    indices = range(len(store.scans))
    sampled = indices[:: -(-len(indices) // _MAX_TEMPLATE_SCANS)]
    total = sum(map(read_standardized, sampled), np.zeros(len(columns), np.float32))

    def correlate(index: int) -> float:
        image = read_standardized(index)
        template = total - image if index in sampled else total
        return float(image @ template) / max(float(np.linalg.norm(template)), 1e-30)

    return np.array([correlate(index) for index in indices])


def _compute_relative_errors(store: Store, scan_errors: pd.DataFrame) -> np.ndarray:
    """Return each scan's largest reconstruction error over the views, in its fold's medians."""
    if scan_errors.empty:
        return np.full(len(store.scans), np.nan)
    rows = scan_errors[scan_errors["model"] == "vae"]
    medians = rows.groupby(["view", "fold"])["error"].transform("median")
    ratios = rows["error"] / medians.where(medians > 0)
    worst = ratios.groupby([rows["participant_id"], rows["scan"]]).max().to_dict()
    return np.array([worst.get((scan.person, scan.path.name), np.nan) for scan in store.scans])


def write_run_qc(directory: Path, store: Store, scan_errors: pd.DataFrame) -> None:
    """Write a run's qc.tsv and qc.html, from its `store` and the rows of scan_errors.tsv."""
    intensity_type = store.recipe.prepare.values
    is_sparse = intensity_type == "sparse"
    images = store.deviations if intensity_type == "demeaned" else store.means
    table = pd.DataFrame(
        {
            "participant_id": [scan.person for scan in store.scans],
            "scan": [str(scan.path) for scan in store.scans],
            "alignment": np.nan if is_sparse else _measure_alignments(store, images).round(4),
            "smoothness": [(s.measurements or {}).get(SMOOTHNESS, np.nan) for s in store.scans],
            "coverage": np.array([scan.coverage for scan in store.scans], float).round(4),
            "error": _compute_relative_errors(store, scan_errors).round(3),
        }
    )
    space = store.space
    if isinstance(space, VolumeSpace):
        render_row, thumbnail_note = _build_volume_row_renderer(space, is_sparse), _VOLUME_NOTE
    else:
        assert isinstance(space, SurfaceSpace)
        render_row = _build_surface_row_renderer(space)
        thumbnail_note = _SURFACE_NOTE if space.display_meshes else _MISSING_MESH_NOTE

    def render_thumbnail(index: int) -> str:
        return render_row(np.asarray(images[store.scans[index].row]))

    definitions = {
        "alignment": "The correlation with the mean of the other scans.",
        "smoothness": "Slope over curvature. Blur raises it, and noise lowers it.",
        "coverage": "The proportion of the cohort's brain that the scan covers.",
        "error": "The VAE's held-out reconstruction error over the median, in the worst view.",
    }
    write_qc(directory, table, render_thumbnail, definitions, thumbnail_note)
