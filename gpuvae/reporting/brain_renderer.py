"""Draw rows of values on any space, in neurological orientation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpuvae.errors import CohortError
from gpuvae.indexing import sample_evenly
from gpuvae.reporting.anatomy import Anatomy, find_mni_evidence, has_mni_bounding_box, load_template
from gpuvae.reporting.mosaics import (
    MOSAIC_WIDTH,
    Mosaic,
    VolumeSlicer,
    build_surface_mosaic,
    stack_mosaics,
)
from gpuvae.reporting.style import FIGURE_WIDTH, PNG_DPI, ReportFigure, use_report_style
from gpuvae.store.grid import Grid
from gpuvae.store.space import Space, SurfaceSpace, VolumeSpace
from gpuvae.store.space.meshes import get_fsaverage_vertex_count
from gpuvae.store.store import Store

_BACKGROUND_SCAN_COUNT = 100
_MIN_GREY_LEVEL = 0.1  # interpolation fades the anatomy's edge to 0
_COLORMAPS = {
    # RdBu without its white centre, which would hide a small but significant value.
    "signed": ListedColormap(colormaps["RdBu_r"](np.r_[0:0.33:128j, 0.67:1:128j])),
    "positive": ListedColormap(colormaps["YlOrRd"](np.r_[0.15:1:256j])),
    # Without white, so that the brain's outline shows on the page.
    "grey": ListedColormap(colormaps["gray"](np.r_[0:0.95:256j])),
}
# The layout, in pixels of the PNG.
_MARGIN = 6
_TITLE_HEIGHT = 30
_COLORBAR_GAP = 10
_COLORBAR_WIDTH = 12
_MAX_COLORBAR_HEIGHT = 190
_MISSING_MESH = (
    "The maps are not drawn, because the scans' mesh is unknown. To draw them, set prepare.mesh to "
    "either hemisphere's surface, such as a midthickness .surf.gii file, and fit the model again."
)

_renderers_by_store: WeakKeyDictionary[Store, "BrainRenderer"] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class MapPanel:
    """One map to draw.

    Attributes:
        values: (n_voxels,).
        unit: The colour bar's label.
        style: `signed` draws nonzero values in red and blue over the background, and `positive` in
            yellow to red. `grey` draws every value, with no background.
        limits: The values at the ends of the colour bar. By default, they omit the extreme 1%.
        peak_column: The element that slices pass through. By default, the largest absolute value.
    """

    values: np.ndarray
    title: str = ""
    unit: str = ""
    style: Literal["signed", "positive", "grey"] = "signed"
    limits: tuple[float, float] | None = None
    peak_column: int | None = None

    @cached_property
    def peak_map(self) -> np.ndarray:
        """(n_voxels,): zero where `values` is, and largest at the element to cut through."""
        heights = np.abs(np.nan_to_num(self.values)).astype(float)
        if self.peak_column is not None:
            heights[self.peak_column] = np.inf
        return heights

    @cached_property
    def is_shown(self) -> np.ndarray:
        """(n_voxels,): which elements are painted."""
        return np.isfinite(self.values) & ((self.values != 0) | (self.style == "grey"))

    @cached_property
    def colour_scale(self) -> ScalarMappable:
        shown = self.values[self.is_shown].astype(float)
        if self.limits is not None:
            low, high = self.limits
        elif self.style == "grey" and shown.size:
            low, high = np.percentile(shown, [0.5, 99.5])
        else:
            high = np.percentile(np.abs(shown), 99) if shown.size else 1
            low = -high if self.style == "signed" else 0
        norm = Normalize(low, high if high > low else low + (abs(low) or 1))
        return ScalarMappable(norm, _COLORMAPS[self.style])


def compute_background_image(store: Store) -> np.ndarray:
    """Return the mean image (n_voxels,) of a sample of the store's scans, to plot maps on."""
    scans = sample_evenly(np.arange(len(store.scans)), _BACKGROUND_SCAN_COUNT)
    return np.asarray(store.read_mean_images(scans).mean(axis=0))


def _paint_mosaic(mosaic: Mosaic, panel: MapPanel) -> np.ndarray:
    """Return the RGB image (height, width, 3) of `panel` on `mosaic`, as uint8."""
    is_painted = np.pad(panel.is_shown, (0, 1))[mosaic.columns]
    levels = np.where(mosaic.background > _MIN_GREY_LEVEL, mosaic.background, 1)
    shading = mosaic.shading
    if panel.style == "grey":  # anatomy and strong shading would be mistaken for values
        levels, shading = np.ones_like(levels), shading**0.3
    pixels = np.repeat((255 * levels * shading).astype(np.uint8)[..., None], 3, axis=2)
    colours = panel.colour_scale.to_rgba(panel.values[mosaic.columns[is_painted]], bytes=True)
    pixels[is_painted] = colours[:, :3] * shading[is_painted, None]
    return pixels


@use_report_style()
def plot_mosaics(rows: Sequence[tuple[MapPanel, Mosaic]]) -> Figure:
    """Return a figure with each panel painted on its mosaic, beside a colour bar."""
    # The layout is fixed, because a layout engine would take longer than the drawing.
    top = sum(len(mosaic.columns) + _TITLE_HEIGHT + _MARGIN for _, mosaic in rows) or _MARGIN
    figure = ReportFigure(figsize=(FIGURE_WIDTH, top / PNG_DPI))
    scale = np.tile([FIGURE_WIDTH * PNG_DPI, top], 2)
    for panel, mosaic in rows:
        height = len(mosaic.columns)
        bottom = top - _TITLE_HEIGHT - height
        axes = figure.add_axes(tuple((_MARGIN, bottom, MOSAIC_WIDTH, height) / scale))
        axes.imshow(_paint_mosaic(mosaic, panel), interpolation="none", aspect="auto")
        axes.set_axis_off()
        axes.set_title(panel.title, y=1)  # with `y`, its position is not searched for
        for x, y, text in mosaic.labels:
            axes.text(x, y, text, fontsize=7, ha="center", va="center")
        bar_height = min(0.85 * height, _MAX_COLORBAR_HEIGHT)
        bar_origin = _MARGIN + MOSAIC_WIDTH + _COLORBAR_GAP, bottom + (height - bar_height) / 2
        bar_axes = figure.add_axes(tuple((*bar_origin, _COLORBAR_WIDTH, bar_height) / scale))
        figure.colorbar(panel.colour_scale, bar_axes, ticks=MaxNLocator(4), format="{x:.5g}")
        bar_axes.set_ylabel(panel.unit, fontsize=7)
        bar_axes.tick_params(labelsize=7)
        top = bottom - _MARGIN
    return figure


class BrainRenderer:
    """Draws maps as slices in three planes, or as views of the cortex above subcortical slices.

    Args:
        space: That of the maps.
        background: (n_voxels,): an image to draw a volume's maps over. Surfaces ignore it.
        mni_evidence: Why the volume is in MNI space. If given, the background is ICBM152.
    """

    def __init__(
        self, space: Space, background: np.ndarray | None = None, mni_evidence: str = ""
    ) -> None:
        self.space = space
        self._background = background
        self._mni_evidence = mni_evidence

    @classmethod
    def from_store(cls, store: Store) -> "BrainRenderer":
        """Return the store's renderer: over ICBM152 in MNI space, and else over its mean image."""
        if store not in _renderers_by_store:
            renderer = cls(store.space)
            if isinstance(store.space, VolumeSpace):
                mean_image = compute_background_image(store)
                file_names = [scan.path.name for scan in store.scans]
                intensity_type = store.recipe.prepare.values
                evidence = find_mni_evidence(
                    store.space, mean_image, file_names, intensity_type == "scanner"
                )
                background = None if intensity_type == "demeaned" else mean_image
                renderer = cls(store.space, background, evidence)
            _renderers_by_store[store] = renderer
        return _renderers_by_store[store]

    @property
    def can_draw(self) -> bool:
        """False for cortical data whose mesh is unknown."""
        space = self.space
        if isinstance(space, SurfaceSpace):
            return bool(space.display_meshes) or (
                not space.grid.vertex_columns and self.slicer is not None
            )
        return True

    @property
    def description(self) -> str:
        """A sentence on what the maps are drawn over, or on why they cannot be drawn."""
        if not self.can_draw:
            return _MISSING_MESH
        if isinstance(self.space, SurfaceSpace):
            if get_fsaverage_vertex_count(self.space.grid):
                return "Maps are drawn on the inflated fsaverage surface, with sulci darker."
            if self.space.display_meshes:
                return "Maps are drawn on the mesh that prepare.mesh gives."
        if self._mni_evidence:
            return (
                f"The background is the ICBM152 2009a template, because {self._mni_evidence}. "
                "Other MNI templates differ from it by a few millimetres."
            )
        if self._background is not None and isinstance(self.space, VolumeSpace):
            return (
                "The background is the scans' mean image, because they were not recognised as "
                "being in MNI space."
            )
        return "Maps are drawn as slices of the mask."

    @cached_property
    def slicer(self) -> VolumeSlicer | None:
        """Slices the space's voxels. None if it has none."""
        space = self.space
        anatomy = None
        if isinstance(space, SurfaceSpace):
            if not (space.voxel_columns >= 0).any():
                return None
            x, y, z = space.voxel_columns.shape
            grid = Grid((x, y, z), space.grid.axis.affine)
            anatomy = load_template() if has_mni_bounding_box(grid) else None
            return VolumeSlicer(space.voxel_columns, grid.affine, anatomy)
        assert isinstance(space, VolumeSpace)
        if self._mni_evidence:
            anatomy = load_template()
        elif self._background is not None:
            anatomy = Anatomy.from_row(space, self._background)
        return VolumeSlicer(space.column_indices, space.grid.affine, anatomy)

    @cached_property
    def _surface_mosaics(self) -> list[Mosaic]:
        space = self.space
        if isinstance(space, SurfaceSpace) and space.display_meshes:
            return [build_surface_mosaic(space)]
        return []

    def build_mosaic(self, peak_map: np.ndarray | None = None) -> Mosaic:
        """Lay the space out, with slices through the largest absolute value of `peak_map`.

        Raises:
            CohortError: If not `can_draw`.
        """
        if not self.can_draw:
            raise CohortError(_MISSING_MESH)
        if peak_map is not None:
            peak_map = np.nan_to_num(peak_map)
        slices = [self.slicer.build_mosaic(peak_map)] if self.slicer else []
        return stack_mosaics([*self._surface_mosaics, *slices])

    def plot(self, panels: Sequence[MapPanel], peak_map: np.ndarray | None = None) -> Figure:
        """Return a figure with a row for each of `panels`.

        Args:
            peak_map: (n_voxels,). Every row is cut through its largest absolute value. By default
                each row is cut through its own, or all through the centre if all are grey.

        Raises:
            CohortError: If not `can_draw`.
        """
        if peak_map is not None or all(panel.style == "grey" for panel in panels):
            mosaic = self.build_mosaic(peak_map)
            return plot_mosaics([(panel, mosaic) for panel in panels])
        return plot_mosaics([(panel, self.build_mosaic(panel.peak_map)) for panel in panels])
