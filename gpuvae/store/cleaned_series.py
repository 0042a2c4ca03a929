"""Clean one series before the cohort's mask is known, and save it as a cache entry.

Cleaning treats each voxel separately. So an entry holds the scan's own brain and a margin, on the
cohort's grid, and a store takes the columns of its mask.
"""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import scipy  # imports each subpackage on first use
from pydantic import BaseModel

from gpuvae import io
from gpuvae.cohort.cohort import Scan
from gpuvae.config.recipe import Recipe
from gpuvae.errors import OutputError, format_truncated_list
from gpuvae.store import masking
from gpuvae.store.cleaning import CleanedScan, clean_rows
from gpuvae.store.frame_selection import FrameSelection
from gpuvae.store.grid import Grid
from gpuvae.store.resampling import ResamplerCache
from gpuvae.store.scan_reader import ScanReader
from gpuvae.store.source_files import SourceFiles
from gpuvae.store.space import Space, VolumeSpace

NOT_PROCESSED = "not processed at the participant level"
_MARGIN_MM = 15  # around a scan's brain, to contain the cohort's mask
# A setting that is not listed invalidates an entry when it changes. The grid is compared apart.
_IRRELEVANT_SETTINGS = {
    "prepare": {
        *("registration", "register_mm", "voxel_mm", "values", "other_values"),
        *("mask", "mesh", "check_space", "check_sharpness"),
    },
    "clean": {"max_mean_fd"},
}


def _list_source_files(scan: Scan) -> list[Path]:
    descriptions = [path.with_suffix(".json") for path in scan.confounds.paths]  # for CompCor
    sidecars = filter(Path.is_file, (*scan.confounds.paths, *descriptions))
    return [scan.path, *scan.header.files, *sidecars]


def _get_relevant_settings(recipe: Recipe) -> dict[str, Any]:
    return {
        f"{name}.{key}": value
        for name, irrelevant in _IRRELEVANT_SETTINGS.items()
        for key, value in getattr(recipe, name).model_dump(mode="json", exclude=irrelevant).items()
    }


class SeriesInputs(BaseModel):
    """Everything that the values of an entry depend on. `grid` is a digest."""

    files: SourceFiles
    tr: float | None
    settings: dict[str, Any]
    grid: str
    code_version: str

    @classmethod
    def from_scan(cls, scan: Scan, space: Space, recipe: Recipe) -> "SeriesInputs":
        """Describe the inputs of `scan` on the grid of `space`."""
        return cls(
            files=SourceFiles.from_paths(_list_source_files(scan)),
            tr=scan.tr,
            settings=_get_relevant_settings(recipe),
            grid=io.compute_fingerprint(space.grid.key),
            code_version=io.compute_code_version("store"),
        )

    def describe_difference(self, scan: Scan, space: Space, recipe: Recipe) -> str:
        """Return how these inputs differ from `from_scan`'s, or "" if they are equivalent."""
        if self.code_version != io.compute_code_version("store"):
            return "processed by another version of gpuvae"
        if self.settings != (settings := _get_relevant_settings(recipe)):
            return "processed with " + format_truncated_list(
                f"{key}={self.settings.get(key)} instead of {value}"
                for key, value in settings.items()
                if value != self.settings.get(key)
            )
        if self.grid != io.compute_fingerprint(space.grid.key):
            return "processed on another grid than the cohort's"
        if self.tr != scan.tr or not self.files.matches(_list_source_files(scan)):
            return "the scan, its TR or its confounds changed after the participant level"
        return ""


class SeriesCleaner:
    """Writes the entries of series on the grid of `unmasked_space`. It is thread-safe."""

    def __init__(self, unmasked_space: Space, recipe: Recipe) -> None:
        self._space = unmasked_space
        self._recipe = recipe
        self._resamplers = (
            ResamplerCache(unmasked_space) if isinstance(unmasked_space, VolumeSpace) else None
        )

    def _choose_mask(self, scan: Scan) -> np.ndarray:
        """Return a mask that should contain the one that the cohort will have."""
        grid, setting = self._space.grid, self._recipe.prepare.mask
        if setting == "none" or not (self._resamplers and isinstance(grid, Grid)):
            return self._space.mask
        if setting == "auto":
            brain = masking.compute_foreground(scan, self._resamplers)[0][0].reshape(grid.shape)
            distances_mm = scipy.ndimage.distance_transform_edt(~brain, grid.voxel_mm)
            mask = distances_mm <= max(_MARGIN_MM, 2 * grid.voxel_mm.max())
        else:
            mask = masking.read_mask(Path(setting), grid).reshape(grid.shape)
        # A store's mask omits what a scan does not cover, and such voxels force interpolation.
        mask &= Grid.from_header(scan.volume_header).compute_coverage_mask(grid).reshape(grid.shape)
        return mask if mask.any() else self._space.mask

    def has_valid_entry(self, scan: Scan, path: Path) -> bool:
        """Return whether `path` is up to date, undamaged and has the voxels that `scan` needs."""
        space = replace(self._space, mask=self._choose_mask(scan))
        inputs = inspect_entry(path, scan, space, self._recipe)
        return isinstance(inputs, SeriesInputs) and load_entry(path, inputs, space) is not None

    def write_entry(self, scan: Scan, selection: FrameSelection, path: Path) -> None:
        """Clean the frames of `scan` in `selection`, and save them atomically to `path`.

        Raises:
            ScanFileError: If the scan, its brain mask or its confounds cannot be used.
        """
        inputs = SeriesInputs.from_scan(scan, self._space, self._recipe)
        space = replace(self._space, mask=self._choose_mask(scan))
        reader = ScanReader(space, self._recipe.prepare.smooth_mm)
        rows, digest, selection = reader.read_selected_frames(scan, selection, self._recipe)
        is_never_blank = np.ones(space.n_voxels, bool)
        for frame_index in selection.kept_indices:
            is_never_blank &= np.abs(rows[frame_index]) > 0
        cleaned = clean_rows(rows, selection, self._recipe.clean, scan.tr)
        arrays = vars(cleaned) | {"mask": space.mask, "is_never_blank": is_never_blank}
        io.save_arrays(path, arrays, inputs=inputs.model_dump(), digest=digest)


def inspect_entry(path: Path, scan: Scan, space: Space, recipe: Recipe) -> SeriesInputs | str:
    """Return the inputs of the entry at `path`, or why a store in `space` cannot use it.

    None of its frames is read.
    """
    if not path.exists():
        return NOT_PROCESSED
    try:
        with safetensors.safe_open(path, "numpy") as file:
            inputs = SeriesInputs.model_validate(json.loads(file.metadata()["facts"])["inputs"])
            mask, is_never_blank = map(file.get_tensor, ("mask", "is_never_blank"))
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        return "the participant level's file is damaged"
    if difference := inputs.describe_difference(scan, space, recipe):
        return difference
    if not mask[space.mask].all():
        return "the cohort's mask differs too much from the scan's own"
    # A store binarises masks before resampling, and censors frames that are blank in its mask.
    if space.is_binary or not is_never_blank[space.mask[mask]].any():
        return "its values are binary, or may have blank frames within the cohort's mask"
    return inputs


def load_entry(path: Path, inputs: SeriesInputs, space: Space) -> tuple[CleanedScan, str] | None:
    """Return the entry at `path` in the mask of `space`, and the digest of its source frames.

    Args:
        inputs: From `inspect_entry`.

    Returns:
        None if the entry is damaged, or another job has replaced it by one that does not fit.
    """
    try:
        arrays, metadata = io.load_arrays(path, memory_map=True)
    except OutputError:
        return None
    if metadata["inputs"] != inputs.model_dump() or not arrays["mask"][space.mask].all():
        return None
    columns = np.flatnonzero(space.mask[arrays["mask"]])
    cleaned = CleanedScan(*(arrays[field.name].take(columns, -1) for field in fields(CleanedScan)))
    return cleaned, metadata["digest"]
