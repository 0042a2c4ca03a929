"""Find where surface scans have data, and compare that with the cohort's medial wall."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import nibabel as nib
import numpy as np

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.cohort.surface_header import SurfaceHeader, read_scan_header
from gpuvae.config.recipe import IntensityType
from gpuvae.errors import ScanFileError
from gpuvae.store.intensity_types import IntensitySummary
from gpuvae.store.space import Space, SurfaceSpace
from gpuvae.store.space.meshes import find_hemisphere_files
from gpuvae.store.surface_reader import read_surface_frames

log = logging.getLogger(__name__)

_INSPECTED_FRAME_COUNT = 8  # enough that integer values are hardly ever constant by chance
_WALL_FRACTION_RANGE = (0.02, 0.2)  # of the columns; the medial wall is about 0.09
_MIN_WALL_OVERLAP = 0.5
_MIN_DISTINCT_FRACTION = 0.5  # of a map's values, for a repeated one to be a fill value
_MIN_DENSE_DICE = 0.9


def _read_first_nonblank_frames(header: SurfaceHeader) -> np.ndarray:
    """Return the first frames (n, n_columns) that are not censored, with NaN and inf as 0."""
    for frame_count in (min(header.frames, _INSPECTED_FRAME_COUNT), header.frames):
        rows = read_surface_frames(header, frame_count)[0]
        rows = np.nan_to_num(rows, copy=False, posinf=0, neginf=0)
        is_nonblank = rows.any(axis=1)
        if 2 * is_nonblank.sum() > min(header.frames, _INSPECTED_FRAME_COUNT):
            break
    return rows[np.flatnonzero(is_nonblank)[:_INSPECTED_FRAME_COUNT]]


def _find_measured_columns(values: np.ndarray) -> np.ndarray:
    """Return which `values` of a map are neither 0 nor its medial wall's fill value.

    Standardising a map turns the wall's zeros into another constant.
    """
    is_nonzero = values != 0
    low, high = _WALL_FRACTION_RANGE
    if 1 - is_nonzero.mean() >= low:
        return is_nonzero
    distinct, counts = np.unique(values, return_counts=True)
    is_continuous = len(distinct) > _MIN_DISTINCT_FRACTION * len(values)
    has_fill = is_continuous and max(low * len(values), 8) <= counts.max() <= high * len(values)
    return values != distinct[counts.argmax()] if has_fill else is_nonzero


def _read_label_files(path: Path, grid: SurfaceGrid) -> dict[str, np.ndarray]:
    """Return which vertices a pair of FreeSurfer .label files lists, for each hemisphere."""
    masks = {}
    for hemisphere, label_path in find_hemisphere_files(path).items():
        mask = masks[hemisphere] = np.zeros(len(grid.vertex_columns.get(hemisphere, ())), bool)
        try:
            mask[nib.freesurfer.read_label(label_path)] = True
        except (ValueError, IndexError) as error:
            raise ScanFileError(
                label_path, f"not a label file for the scans' {grid.describe()} ({error})."
            ) from error
    return masks


class SurfaceInspector:
    """The surface form of `quality_control.Inspector`."""

    misregistration_hint = (
        "Check that it is on the others' mesh and that its hemispheres are not swapped, or set "
        "prepare.check_space=false."
    )
    missing_description = "where it is zero, NaN or constant"
    min_covered_fraction = 0.5

    def __init__(self, grid: SurfaceGrid) -> None:
        self._grid = grid

    def count_inspected_frames(self, scan: Scan) -> int:
        return min(scan.header.frames, _INSPECTED_FRAME_COUNT)

    def compute_foreground(self, scan: Scan) -> tuple[np.ndarray, IntensitySummary]:
        """A surface has no background, so its foreground is wherever it has data."""
        rows = _read_first_nonblank_frames(scan.surface_header)
        if len(rows) == 1:
            has_data = _find_measured_columns(rows[0])
        else:
            has_data = (rows != rows[:1]).any(axis=0)
        values = rows[:, has_data]
        summary = IntensitySummary(
            foreground_fraction=float(has_data.mean()),
            robust_max=float(np.percentile(np.abs(values), 98)) if values.size else 0,
            is_signed=bool(values.size and values.min() < 0 < values.max()),
            is_binary=bool(values.size and values.min() == values.max()),
        )
        return np.stack([has_data, has_data]), summary

    def infer_intensity_type(
        self, summaries: Mapping[Scan, IntensitySummary], median_dice: float
    ) -> IntensityType:
        """A map on a surface is a measure, such as thickness, and never in scanner units."""
        nonblank = [summary for summary in summaries.values() if summary.foreground_fraction]
        if not nonblank or any(scan.header.frames > 1 for scan in summaries):
            return "scanner"
        is_sparse = median_dice < _MIN_DENSE_DICE or all(s.is_binary for s in nonblank)
        return "sparse" if is_sparse else "measured"

    def describe_misregistration(self, foreground: np.ndarray, brain: Space) -> str:
        """fs_LR 164k and fsaverage have equal sizes, but their medial walls are other vertices."""
        is_blank, is_wall = ~foreground, ~brain.mask
        fractions = sorted([is_blank.mean(), is_wall.mean()])
        low, high = _WALL_FRACTION_RANGE
        if self._grid.is_parcellated or fractions[0] < low or fractions[1] > high:
            return ""
        overlap = (is_blank & is_wall).mean() / fractions[0]
        if overlap >= _MIN_WALL_OVERLAP:
            return ""
        return f"its medial wall, where it has no data, overlaps the others' by {overlap:.0%}"

    def build_missing_detector(self, brain: Space) -> Callable[[Scan, np.ndarray], np.ndarray]:
        """Parcels' series are exempt: a few poor scans would remove most parcels from the mask."""

        def detect_missing(scan: Scan, has_data: np.ndarray) -> np.ndarray:
            is_exempt = self._grid.is_parcellated and scan.header.frames > 1
            return np.zeros_like(has_data) if is_exempt else brain.mask & ~has_data

        return detect_missing

    def read_mask(self, path: Path) -> np.ndarray:
        """Read a map in any surface format, or FreeSurfer's .label files, on the scans' mesh."""
        grid = self._grid
        if path.suffix == ".label":
            vertex_masks = _read_label_files(path, grid)
        else:
            header = read_scan_header(path)
            if not isinstance(header, SurfaceHeader):
                raise ScanFileError(path, "this mask is a volume, and the scans are on a surface.")
            values = np.nan_to_num(read_surface_frames(header, 1)[0][0])
            is_masked = values > values.max() / 2
            if header.grid.matches(grid):
                return is_masked
            items = header.grid.vertex_columns.items()
            vertex_masks = {name: np.append(is_masked, False)[columns] for name, columns in items}
            is_other_template = len({header.grid.template, grid.template} - {""}) > 1
            if is_other_template or header.grid.axis.nvertices != grid.axis.nvertices:
                raise ScanFileError(
                    path,
                    f"this mask has {header.grid.describe()}, and the scans {grid.describe()}.",
                )
        mask = np.zeros(grid.shape[0] + 1, bool)  # the last entry takes vertices without a column
        for hemisphere, columns in grid.vertex_columns.items():
            mask[columns[vertex_masks[hemisphere]]] = True
        return mask[:-1]


def log_unmasked_wall(space: SurfaceSpace) -> None:
    """Warn if the mask of `space` has nearly every vertex of its mesh."""
    columns = np.concatenate([[-1], *space.vertex_columns.values()])
    if not space.grid.is_parcellated and (columns < 0).mean() < _WALL_FRACTION_RANGE[0]:
        log.warning(
            "The scans have data at nearly every vertex, so the medial wall is not masked. To mask "
            "it, set prepare.mask to the template's lh.cortex.label or atlasroi.shape.gii file."
        )


def impute_missing_columns(mean: np.ndarray, deviation: np.ndarray) -> None:
    """Replace in `mean` (n_columns,) the zeros of columns without data by the scan's median.

    Only a mask from other scans has such columns. A thickness of 0 there would be a gross outlier.
    """
    is_missing = (mean == 0) & (deviation == 0)
    if is_missing.any() and not is_missing.all():
        mean[is_missing] = np.median(mean[~is_missing])
