"""Read a CIFTI-2 dlabel file, or a pair of .annot or .label.gii files, onto a surface grid."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd

from gpuvae.cohort.surface_grid import FSAVERAGE_VERTEX_COUNTS, SurfaceGrid
from gpuvae.errors import RecipeError
from gpuvae.store.space.meshes import find_hemisphere_files, get_fsaverage_vertex_count

SURFACE_ATLAS_SUFFIXES = (".dlabel.nii", ".annot", ".label.gii")
_BACKGROUND = re.compile(r"\?+$|.*(unknown|medial.?wall|background)", re.I)


@dataclass(frozen=True, eq=False)
class _SurfaceAtlas:
    """Each vertex's and voxel's label, with the labels' names."""

    vertex_labels: dict[str, np.ndarray]
    names: dict[int, str]
    voxel_labels: nib.Nifti1Image | None = None


def _read_dlabel(path: Path) -> _SurfaceAtlas:
    """Read the file's first map, as Workbench does when it parcellates."""
    image: Any = nib.load(path)
    grid = SurfaceGrid(image.header.get_axis(1))
    labels = np.append(np.asarray(image.dataobj[0]).round().astype(np.int32), np.int32(0))
    voxel_labels = labels[grid.voxel_columns]
    return _SurfaceAtlas(
        {hemisphere: labels[columns] for hemisphere, columns in grid.vertex_columns.items()},
        {key: name for key, (name, _) in image.header.get_axis(0).label[0].items() if key},
        nib.Nifti1Image(voxel_labels, grid.axis.affine) if voxel_labels.size else None,
    )


def _read_hemisphere_labels(path: Path) -> tuple[np.ndarray, dict[int, str]]:
    if path.suffix == ".annot":
        labels, _, names = nib.freesurfer.read_annot(path)
        return labels, dict(enumerate(name.decode() for name in names))
    image: Any = nib.load(path)
    return image.darrays[0].data, image.labeltable.get_labels_as_dict()


def _read_hemisphere_pair(paths: dict[str, Path]) -> _SurfaceAtlas:
    """Read both files. They reuse labels and names, so each hemisphere gets its own."""
    vertex_labels = {}
    names: dict[int, str] = {}
    for index, (hemisphere, path) in enumerate(paths.items()):
        labels, hemisphere_names = _read_hemisphere_labels(path)
        vertex_labels[hemisphere] = 2 * labels.astype(int) + index + 1
        names |= {
            2 * key + index + 1: f"{hemisphere} {name}"
            for key, name in hemisphere_names.items()
            if not _BACKGROUND.match(name)
        }
    return _SurfaceAtlas(vertex_labels, names)


def _read_atlas(path: Path) -> _SurfaceAtlas:
    paths = None if path.name.endswith(".dlabel.nii") else find_hemisphere_files(path)
    try:
        return _read_hemisphere_pair(paths) if paths else _read_dlabel(path)
    except Exception as error:  # nibabel lets through whatever its parsers raise
        raise RecipeError(f"{path}: not a readable surface atlas ({error}).") from error


def _require_same_mesh(path: Path, atlas: _SurfaceAtlas, grid: SurfaceGrid) -> None:
    """Raise RecipeError unless the atlas is on the mesh of `grid`, or on a finer fsaverage."""
    is_fs_lr = bool(re.search("fs_?LR", path.name))
    fsaverage_count = 0 if is_fs_lr else get_fsaverage_vertex_count(grid)
    for hemisphere in grid.vertex_columns.keys() & atlas.vertex_labels:
        count = len(atlas.vertex_labels[hemisphere])
        is_fsaverage_size = count in FSAVERAGE_VERTEX_COUNTS
        # The finest meshes of fs_LR and fsaverage have the same number of vertices.
        is_other_template = (grid.template == "fsaverage" and is_fs_lr) or (
            grid.template == "fsLR" and path.suffix == ".annot" and is_fsaverage_size
        )
        is_finer = is_fsaverage_size and 0 < fsaverage_count < count
        if is_other_template or not (is_finer or count == len(grid.vertex_columns[hemisphere])):
            raise RecipeError(
                f"{path}: the atlas is on another mesh ({count:,} vertices per hemisphere) than "
                f"the scans ({grid.describe()}). Use the atlas's version for the scans' template."
            )


def read_surface_labels(path: Path, grid: SurfaceGrid) -> tuple[np.ndarray, dict[int, str]]:
    """Return the label of each column of `grid`, where 0 is the background, and their names.

    A parcel gets the most common label of its vertices and voxels.

    Raises:
        RecipeError: The atlas at `path` is unreadable, or is on another mesh than `grid`.
    """
    from nibabel.processing import resample_from_to  # slow to import

    atlas = _read_atlas(path)
    _require_same_mesh(path, atlas, grid)
    pairs = [np.zeros((2, 0), int)]
    for hemisphere in grid.vertex_columns.keys() & atlas.vertex_labels:
        columns = grid.vertex_columns[hemisphere]
        pairs.append(np.stack([columns, atlas.vertex_labels[hemisphere][: len(columns)]]))
    if atlas.voxel_labels and grid.voxel_columns.size:
        target = (grid.voxel_columns.shape, grid.axis.affine)
        volume = np.asarray(resample_from_to(atlas.voxel_labels, target, order=0).dataobj)
        pairs.append(np.stack([grid.voxel_columns, volume])[:, grid.voxel_columns >= 0])
    counts = pd.DataFrame(np.hstack(pairs).T, columns=["column", "label"]).value_counts()
    most_common = counts.reset_index().drop_duplicates("column").set_index("column")["label"]
    labels = most_common.reindex(range(grid.shape[0]), fill_value=0).to_numpy()
    names = {key: name for key, name in atlas.names.items() if not _BACKGROUND.match(name)}
    return labels * np.isin(labels, list(names)), names
