"""Read an atlas, its region names, and its labels in a space."""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.processing import resample_from_to

from gpuvae.cohort.image_header import read_header
from gpuvae.cohort.paths import get_stem
from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.cohort.table_reader import find_column, read_text_table
from gpuvae.errors import RecipeError, format_truncated_list
from gpuvae.latents.surface_atlas import SURFACE_ATLAS_SUFFIXES, read_surface_labels
from gpuvae.store.grid import Grid
from gpuvae.store.space import Space

MAX_REGIONS = 1024
_BACKGROUND = re.compile(r"back|^bg$|none|unkn|label|unass|undef|outside|medial.?wall", re.I)


def read_atlas(path: Path) -> nib.Nifti1Image:
    """Load a 3D label image, with NaN replaced by 0.

    Raises:
        RecipeError: The image is 4D, has non-integer labels or has more than `MAX_REGIONS` regions.
    """
    header = read_header(path)
    if header.frames > 1:
        raise RecipeError(f"{path}: expected a 3D atlas of labels, got {header.frames} frames.")
    labels = np.nan_to_num(np.asarray(nib.load(path).dataobj, dtype=np.float32))  # type: ignore[attr-defined]
    if (
        not np.allclose(labels, labels.round(), atol=1e-2)
        or len(np.unique(labels.round())) > MAX_REGIONS + 1
    ):
        raise RecipeError(f"{path}: expected whole-number labels of at most {MAX_REGIONS} regions.")
    return nib.Nifti1Image(labels.round().reshape(header.shape), header.affine)


def _require_matching_indices(table_path: Path, names: dict[int, str], labels: set[int]) -> None:
    """Raise RecipeError if the keys of `names` count the table's rows instead of the `labels`."""
    indices = {index for index, name in names.items() if index or not _BACKGROUND.search(name)}
    if not labels <= indices and (0 in indices or len(indices) == len(labels)):
        raise RecipeError(
            f"{table_path}: its indices run from {min(indices)} to {max(indices)}, but the atlas "
            f"image has labels from {min(labels)} to {max(labels)}, so regions would be misnamed. "
            "Give each region the value that it has in the image, where 0 is the background."
        )


def read_region_names(path: Path) -> dict[int, str]:
    """Return each label's name, from a table with the stem of the atlas at `path`, if one exists.

    Raises:
        RecipeError: The table lacks the columns `index` and `name`, or its indices are not the
            image's labels, as when they count from 0.
    """
    table_paths = (path.with_name(get_stem(path) + suffix) for suffix in (".tsv", ".csv"))
    table_path = next(filter(Path.is_file, table_paths), None)
    if table_path is None:
        return {}
    table = read_text_table(table_path)
    columns = [find_column(table, "index", "id", "value"), find_column(table, "name", "label")]
    rows = table[[name for name in columns if name]].dropna().to_numpy().tolist()
    if None in columns or not all(index.isdecimal() for index, _ in rows):
        raise RecipeError(
            f"{table_path}: expected the regions' numbers in a column `index`, and their names in "
            f"a column `name`. Found: {format_truncated_list(table.columns)}."
        )
    names = {int(index): name for index, name in rows}
    labels = set(map(int, np.unique(read_atlas(path).dataobj))) - {0}
    _require_matching_indices(table_path, names, labels)
    return names


def read_grid_labels(path: Path, grid: Grid | SurfaceGrid) -> tuple[np.ndarray, dict[int, str]]:
    """Return the atlas's label at each element of `grid`, and the labels' names. 0 is background.

    Voxels take the label of their nearest neighbour.

    Raises:
        RecipeError: The atlas at `path` is invalid, or of the other form than `grid`.
    """
    is_surface_atlas = path.name.endswith(SURFACE_ATLAS_SUFFIXES)
    if isinstance(grid, SurfaceGrid) and is_surface_atlas:
        return read_surface_labels(path, grid)
    if isinstance(grid, Grid) and not is_surface_atlas:
        resampled = resample_from_to(read_atlas(path), (grid.shape, grid.affine), order=0)
        return np.asarray(resampled.dataobj).astype(int), read_region_names(path)
    expected = "NIfTI" if is_surface_atlas else ".dlabel.nii, .annot or .label.gii"
    raise RecipeError(f"{path}: the scans have {grid.describe()}, so expected a {expected} atlas.")


def get_voxel_labels(path: Path, space: Space) -> np.ndarray:
    """Return the atlas label of each column of a row (n_voxels,). 0 is the background.

    Raises:
        RecipeError: Fewer than two regions of the atlas at `path` overlap the mask.
    """
    labels = read_grid_labels(path, space.grid)[0][space.mask]
    if len(set(labels) - {0}) < 2:
        raise RecipeError(f"{path}: fewer than two of its regions lie in the scans' mask.")
    return labels


def get_region_names(path: Path, space: Space) -> np.ndarray:
    """Return the region's name, or else its label, at each column (n_voxels,). None is background.

    The atlas at `path` is read on every call.
    """
    labels, names = read_grid_labels(path, space.grid)
    unique_labels, indices = np.unique(labels[space.mask], return_inverse=True)
    unique_names = [names.get(label, str(label)) if label else None for label in unique_labels]
    return np.array(unique_names, dtype=object)[indices]
