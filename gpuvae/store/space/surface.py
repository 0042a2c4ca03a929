"""The surface form of a space: masked vertices and subcortical voxels, or parcels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import nibabel as nib
import numpy as np
import pandas as pd

from gpuvae.cohort.surface_grid import FSAVERAGE5_VERTICES, HEMISPHERES, SurfaceGrid
from gpuvae.io import extract_group, flatten_groups
from gpuvae.store.space import surface_files
from gpuvae.store.space.base import Image, Space
from gpuvae.store.space.meshes import Mesh, get_fsaverage_vertex_count, load_fsaverage_mesh

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class SurfaceSpace(Space):
    """A surface grid and its mask. Its maps are in the format of the scans."""

    grid: SurfaceGrid
    custom_meshes: dict[str, Mesh] = field(default_factory=dict)  # from `prepare.mesh`

    @cached_property
    def meshes(self) -> dict[str, Mesh]:
        """Each hemisphere's mesh, with all the grid's vertices. Empty if it is unknown."""
        vertex_count = get_fsaverage_vertex_count(self.grid)
        if self.custom_meshes or not 0 < vertex_count <= FSAVERAGE5_VERTICES:
            return self.custom_meshes
        return {name: load_fsaverage_mesh(name, vertex_count) for name in self.grid.vertex_columns}

    @cached_property
    def display_meshes(self) -> dict[str, Mesh]:
        """The meshes to draw on. A finer fsaverage is drawn at its first 10,242 vertices."""
        vertex_count = min(get_fsaverage_vertex_count(self.grid), FSAVERAGE5_VERTICES)
        if not vertex_count:
            return self.custom_meshes
        return {
            hemisphere: load_fsaverage_mesh(hemisphere, vertex_count, is_inflated=True)
            for hemisphere in self.grid.vertex_columns
        }

    def _to_row_columns(self, grid_columns: np.ndarray) -> np.ndarray:
        return np.append(self.column_indices, -1)[grid_columns]

    @cached_property
    def vertex_columns(self) -> dict[str, np.ndarray]:
        """For each hemisphere, each vertex's column in a row, or -1 outside the mask."""
        items = self.grid.vertex_columns.items()
        return {hemisphere: self._to_row_columns(columns) for hemisphere, columns in items}

    @cached_property
    def voxel_columns(self) -> np.ndarray:
        """A volume of each subcortical voxel's column in a row or -1. It may be empty."""
        return self._to_row_columns(self.grid.voxel_columns)

    @property
    def element_names(self) -> tuple[str, str]:
        return self.grid.element_names

    @cached_property
    def _voxel_coordinates_mm(self) -> np.ndarray:
        """The position of each voxel of `voxel_columns[voxel_columns >= 0]`."""
        voxels = np.argwhere(self.voxel_columns >= 0)
        return nib.affines.apply_affine(self.grid.axis.affine, voxels) if len(voxels) else voxels

    @cached_property
    def coordinates_mm(self) -> np.ndarray:
        columns = [self.voxel_columns[self.voxel_columns >= 0]]
        positions = [self._voxel_coordinates_mm]
        for hemisphere, vertex_columns in self.vertex_columns.items():
            mesh = self.meshes.get(hemisphere)
            columns.append(vertex_columns)
            positions.append(
                mesh.coordinates if mesh else np.full((len(vertex_columns), 3), np.nan)
            )
        table = pd.DataFrame(np.concatenate(positions, dtype=float))
        centroids = table.groupby(np.concatenate(columns)).mean(skipna=False)
        return centroids.reindex(range(self.n_voxels)).to_numpy()

    @cached_property
    def areas_mm2(self) -> np.ndarray:
        """(n_voxels,): each element's cortical area. It is 0 for voxels, and without a mesh."""
        areas = np.zeros(self.n_voxels + 1)  # the last entry takes the masked vertices
        for hemisphere, mesh in self.meshes.items():
            np.add.at(areas, self.vertex_columns[hemisphere], mesh.vertex_areas_mm2)
        return areas[:-1]

    def locate_columns(self, columns: np.ndarray) -> pd.DataFrame:
        """Return `x`, `y` and `z`, with either `parcel`, or `structure` and `vertex`."""
        table = pd.DataFrame(self.coordinates_mm[columns].round(1), columns=list("xyz"))
        axis: Any = self.grid.axis
        indices = np.flatnonzero(self.mask)[columns]
        if self.grid.is_parcellated:
            return table.assign(parcel=axis.name[indices])
        structures = pd.Series(axis.name[indices], dtype=str).str.removeprefix("CIFTI_STRUCTURE_")
        vertices = pd.Series(axis.vertex[indices], dtype="Int64")
        return table.assign(structure=structures.str.lower(), vertex=vertices.mask(vertices < 0))

    @cached_property
    def adjacency(self) -> "csr_array":
        """(n_voxels, n_voxels) bool: which elements share a mesh's edge or a voxel's face."""
        from scipy.sparse import csr_array  # slow to import, and `check` does not need it

        pairs = [self.vertex_columns[name][mesh.edges] for name, mesh in self.meshes.items()]
        for axis in range(3):
            volume = np.moveaxis(self.voxel_columns, axis, 0)
            pairs.append(np.stack([volume[:-1].ravel(), volume[1:].ravel()]))
        edges = np.concatenate(pairs, axis=1)
        edges = edges[:, (edges >= 0).all(axis=0) & (edges[0] != edges[1])]
        edges = np.concatenate([edges, edges[::-1]], axis=1)
        return csr_array((np.ones(edges.shape[1], bool), tuple(edges)), (self.n_voxels,) * 2)

    def label_clusters(self, is_member: np.ndarray) -> np.ndarray:
        """Number the components of `is_member` from 1.

        Each parcel is its own component. Without a mesh, a hemisphere's vertices form one.
        """
        from scipy.sparse.csgraph import connected_components

        members = np.flatnonzero(is_member)
        components = np.arange(self.n_voxels)
        if not self.grid.is_parcellated:
            components[members] = connected_components(self.adjacency[members][:, members])[1]
            for index, columns in enumerate(() if self.meshes else self.vertex_columns.values()):
                components[columns[columns >= 0]] = -1 - index
        labels = np.zeros(self.n_voxels, int)
        labels[members] = 1 + np.unique(components[members], return_inverse=True)[1]
        return labels

    @cached_property
    def mirror_columns(self) -> np.ndarray | None:
        """(n_voxels,): each element's left-right counterpart, or itself if it has none.

        It is None unless the hemispheres correspond vertex by vertex, as only fs_LR's do.
        """
        vertex_counts = [len(self.vertex_columns.get(name, ())) for name in HEMISPHERES]
        if self.grid.template != "fsLR" or self.grid.is_parcellated or len(set(vertex_counts)) > 1:
            return None
        left, right = (self.vertex_columns[hemisphere] for hemisphere in HEMISPHERES)
        sources, targets = [left, right], [right, left]
        if len(self._voxel_coordinates_mm):
            to_voxels = np.linalg.inv(self.grid.axis.affine)
            voxels = nib.affines.apply_affine(to_voxels, self._voxel_coordinates_mm * [-1, 1, 1])
            shape = self.voxel_columns.shape
            sources.append(self.voxel_columns[self.voxel_columns >= 0])
            indices = np.ravel_multi_index(voxels.round().astype(int).T, shape, "clip")
            targets.append(self.voxel_columns.take(indices))
        source, target = np.concatenate(sources), np.concatenate(targets)
        is_paired = (source >= 0) & (target >= 0)
        columns = np.arange(self.n_voxels)
        columns[source[is_paired]] = target[is_paired]
        return columns

    @property
    def file_suffixes(self) -> tuple[str, ...]:
        return surface_files.get_file_suffixes(self.grid)

    def _unmask_maps(self, rows: np.ndarray) -> np.ndarray:
        return self.unmask(np.atleast_2d(rows)).T

    def _mask_maps(self, values: np.ndarray) -> np.ndarray:
        return values[:, self.mask] if len(values) > 1 else values[0, self.mask]

    def to_image(self, rows: np.ndarray, tr: float | None = None) -> Image:
        return surface_files.build_image(self.grid, self._unmask_maps(rows), tr)

    def from_image(self, image: Any) -> np.ndarray:
        return self._mask_maps(surface_files.get_image_values(image))

    def _serialize_rows(self, rows: np.ndarray) -> list[bytes]:
        return surface_files.serialize_maps(self.grid, self._unmask_maps(rows))

    def load_image(self, stem: Path) -> np.ndarray:
        return self._mask_maps(surface_files.load_maps(self.grid, self.get_image_paths(stem)))

    def _get_geometry_arrays(self) -> dict[str, np.ndarray]:
        groups = {
            f"space.{hemisphere}": {"coordinates": mesh.coordinates, "faces": mesh.faces}
            for hemisphere, mesh in self.custom_meshes.items()
        }
        return flatten_groups(groups | {"space.grid": self.grid.to_arrays()})

    @classmethod
    def from_geometry_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        groups = {name: extract_group(f"space.{name}", arrays) for name in HEMISPHERES}
        return cls(
            SurfaceGrid.from_arrays(extract_group("space.grid", arrays)),
            arrays["space.mask"],
            custom_meshes={name: Mesh(**group) for name, group in groups.items() if group},
        )
