"""Divide a surface into patches of equal size, each with a basis of smooth spatial modes."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from gpuvae.config.recipe import MAX_MODALITIES
from gpuvae.store.space import SurfaceSpace
from gpuvae.store.space.meshes import Mesh

CORTEX_PATCH_COUNT = 150  # each is then about 30 mm wide
MODE_COUNT = 24
_MIN_PATCH_SIZE = 32
_LANDMARK_COUNT = 24
_MAX_KERNEL_CENTRES = 128  # bounds the cost of the SVD on fine meshes


class MeshPatches(NamedTuple):
    """The patches of a surface space, padded to one size."""

    columns: np.ndarray  # (n_patches, patch_size): row columns, or -1 for padding
    modes: np.ndarray  # (n_patches, patch_size, MODE_COUNT): orthonormal, the smoothest first


def _embed_mesh(mesh: Mesh) -> np.ndarray:
    """Return each vertex's geodesic distances to evenly spaced landmarks (n_vertices, n_landmarks).

    Unlike its 3D coordinates, these keep the two banks of a sulcus apart.
    """
    edges = np.unique(np.sort(mesh.edges, axis=0), axis=1)
    lengths = np.linalg.norm(np.subtract(*mesh.coordinates[edges]), axis=1)
    graph = csr_array((lengths, tuple(edges)), (len(mesh.coordinates),) * 2)
    distances = [dijkstra(graph, directed=False, indices=edges[0, 0])]
    while len(distances) < _LANDMARK_COUNT:
        nearest = np.nan_to_num(np.min(distances, axis=0), posinf=0)
        distances.append(dijkstra(graph, directed=False, indices=nearest.argmax()))
    return np.nan_to_num(np.transpose(distances), posinf=0)  # of vertices that are not connected


def _bisect_points(points: np.ndarray, indices: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Split `indices` into `count` equal parts, by cutting `points` across their longest axis."""
    if count == 1:
        yield indices
        return
    centred = points[indices] - points[indices].mean(axis=0)
    axis = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    axis *= np.sign(axis[np.abs(axis).argmax()])  # LAPACK builds differ in this sign
    ordered = indices[np.argsort(centred @ axis, kind="stable")]
    cut = len(indices) * (count // 2) // count
    yield from _bisect_points(points, ordered[:cut], count // 2)
    yield from _bisect_points(points, ordered[cut:], count - count // 2)


def _compute_modes(points: np.ndarray) -> np.ndarray:
    """Return the leading principal components of a smooth random field at `points`.

    The field's covariance falls exponentially with distance. Components fitted to the scans
    would have more variance in those than in new scans, which biases nonlinear features.
    """
    centres = points[np.random.default_rng(0).permutation(len(points))[:_MAX_KERNEL_CENTRES]]
    distances = cdist(points, centres)
    kernel = np.exp(-distances / (distances.max() or 1))
    modes = np.linalg.svd(kernel, full_matrices=False).U[:, :MODE_COUNT]
    return np.asarray(modes * np.where(np.sum(modes**3, axis=0) < 0, -1, 1))


@functools.lru_cache(maxsize=MAX_MODALITIES)  # reused by every fold and baseline
def build_mesh_patches(space: SurfaceSpace) -> MeshPatches:
    """Divide each hemisphere of `space`, which must have meshes, and its voxels into patches."""
    structures = []
    for hemisphere, mesh in space.meshes.items():
        columns = space.vertex_columns[hemisphere]
        structures.append((columns[columns >= 0], _embed_mesh(mesh)[columns >= 0]))
    voxel_columns = space.voxel_columns[space.voxel_columns >= 0]
    structures.append((voxel_columns, space.coordinates_mm[voxel_columns]))
    vertex_count = space.n_voxels - len(voxel_columns)
    size = max(math.ceil((vertex_count or space.n_voxels) / CORTEX_PATCH_COUNT), _MIN_PATCH_SIZE)
    parts = [
        (columns[indices], _compute_modes(points[indices]))
        for columns, points in structures
        if len(columns)
        for indices in _bisect_points(points, np.arange(len(columns)), -(-len(columns) // size))
    ]
    patches = MeshPatches(
        np.full((len(parts), size), -1), np.zeros((len(parts), size, MODE_COUNT), np.float32)
    )
    for index, (columns, modes) in enumerate(parts):
        patches.columns[index, : len(columns)] = columns
        patches.modes[index, : len(columns), : modes.shape[1]] = modes
    return patches
