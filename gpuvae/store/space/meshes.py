"""Cortical meshes: those that the user gives, and nilearn's fsaverage."""

import functools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from gpuvae.cohort.hemispheres import find_pair
from gpuvae.cohort.surface_grid import (
    FSAVERAGE5_VERTICES,
    FSAVERAGE_VERTEX_COUNTS,
    HEMISPHERES,
    SurfaceGrid,
)
from gpuvae.errors import RecipeError


@dataclass(frozen=True, eq=False)
class Mesh:
    """The triangulated surface of one hemisphere."""

    coordinates: np.ndarray  # (n_vertices, 3) in mm
    faces: np.ndarray  # (n_faces, 3) vertex indices

    @property
    def edges(self) -> np.ndarray:
        """(2, 3 * n_faces): the vertices at both ends of each face's sides."""
        return np.stack([self.faces.ravel(), np.roll(self.faces, 1, axis=1).ravel()])

    @cached_property
    def vertex_areas_mm2(self) -> np.ndarray:
        """(n_vertices,): a third of the area of each vertex's faces."""
        a, b, c = self.coordinates[self.faces.T]
        thirds = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 6
        return np.bincount(self.faces.ravel(), thirds.repeat(3), len(self.coordinates))


def find_hemisphere_files(path: Path) -> dict[str, Path]:
    """Return both hemispheres' files. `path` has `{hemi}`, or is either hemisphere's file.

    Raises:
        RecipeError: No pair of files exists.
    """
    pair = find_pair(path)
    if pair and all(map(Path.is_file, pair)):
        return dict(zip(HEMISPHERES, pair, strict=True))
    raise RecipeError(
        f"{path}: expected a file for each hemisphere, with names that differ only in L and R, "
        "lh and rh, or left and right. Give either file, or write {hemi} for that part."
    )


def _read_mesh(path: Path) -> Mesh:
    """Read a GIFTI or FreeSurfer surface, or raise RecipeError."""
    try:
        if ".gii" in path.suffixes:
            image: Any = nib.load(path)
            coordinates, faces = image.agg_data(("pointset", "triangle"))
        else:
            coordinates, faces = nib.freesurfer.read_geometry(path)
        mesh = Mesh(np.asarray(coordinates, np.float32), np.asarray(faces, np.int32))
        if mesh.faces.shape[1:] != (3,) or mesh.faces.max() >= len(mesh.coordinates):
            raise ValueError("it has no valid triangles")
    except Exception as error:  # nibabel lets through whatever its parsers raise
        raise RecipeError(
            f"{path}: prepare.mesh requires a .surf.gii file or a FreeSurfer surface such as "
            f"lh.pial, and this file is neither ({error})."
        ) from error
    return mesh


def read_meshes(path: Path, grid: SurfaceGrid) -> dict[str, Mesh]:
    """Read the meshes that `prepare.mesh` names, for each hemisphere of `grid`.

    Raises:
        RecipeError: A file is missing or unreadable, or has another number of vertices than `grid`.
    """
    paths = find_hemisphere_files(path)
    meshes = {hemisphere: _read_mesh(paths[hemisphere]) for hemisphere in grid.vertex_columns}
    for hemisphere, mesh in meshes.items():
        if len(mesh.coordinates) != len(grid.vertex_columns[hemisphere]):
            raise RecipeError(
                f"{paths[hemisphere]}: the mesh has {len(mesh.coordinates):,} vertices, but the "
                f"scans have {grid.describe()}. Set prepare.mesh to the scans' template."
            )
    return meshes


def _get_fsaverage5_path(name: str, hemisphere: str) -> Path:
    """Return the path of one of the files that nilearn ships."""
    from nilearn.datasets import fetch_surf_fsaverage  # slow to import

    return Path(fetch_surf_fsaverage("fsaverage5")[f"{name}_{hemisphere}"])


def get_fsaverage_vertex_count(grid: SurfaceGrid) -> int:
    """Return the number of vertices per hemisphere if `grid` is on an fsaverage mesh, else 0."""
    counts = set(map(len, grid.vertex_columns.values()))
    is_known = grid.template == "fsaverage" and len(counts) == 1
    return counts.pop() if is_known and counts <= set(FSAVERAGE_VERTEX_COUNTS) else 0


@functools.cache
def load_fsaverage_mesh(hemisphere: str, vertex_count: int, is_inflated: bool = False) -> Mesh:
    """Return the midthickness or inflated surface of fsaverage5, or of a coarser fsaverage."""
    names = ["infl"] if is_inflated else ["white", "pial"]
    meshes = [_read_mesh(_get_fsaverage5_path(name, hemisphere)) for name in names]
    coordinates = np.mean([mesh.coordinates[:vertex_count] for mesh in meshes], axis=0)
    if vertex_count == FSAVERAGE5_VERTICES:
        return Mesh(coordinates, meshes[0].faces)
    from scipy.spatial import ConvexHull

    sphere = _read_mesh(_get_fsaverage5_path("sphere", hemisphere)).coordinates[:vertex_count]
    faces = ConvexHull(sphere).simplices
    is_outward = np.linalg.det(sphere[faces]) > 0
    return Mesh(coordinates, np.where(is_outward[:, None], faces, faces[:, ::-1]))


@functools.cache
def load_fsaverage_sulcal_depth(hemisphere: str) -> np.ndarray:
    """Return the sulcal depth at each vertex of fsaverage5."""
    image: Any = nib.load(_get_fsaverage5_path("sulc", hemisphere))
    return image.agg_data()
