"""Measure an image's sharpness, which any blur lowers."""

import numpy as np
import scipy  # imports each subpackage on first use

from gpuvae.store.space import Space, SurfaceSpace
from gpuvae.store.space.meshes import Mesh

_MIN_INTERIOR_FRACTION = 0.15  # of the mask


def find_interior_voxels(mask: np.ndarray) -> np.ndarray:
    """Return (n_voxels,) booleans: which voxels of the 3D `mask` are off its edge.

    Another grid or brain mask would show at the edge. If the mask is too thin, all are True.
    """
    interior = scipy.ndimage.binary_erosion(mask, np.ones((3, 3, 3)))[mask]
    return np.asarray(interior if interior.mean() > _MIN_INTERIOR_FRACTION else mask[mask])


def find_voxel_triples(mask: np.ndarray) -> np.ndarray:
    """Return (3, n) indices into the voxels of `mask`: each run of three interior voxels."""
    indices = np.full(mask.shape, -1)
    indices[mask] = np.where(find_interior_voxels(mask), np.arange(mask.sum()), -1)
    padded = np.pad(indices, 1, constant_values=-1)
    shifted = [[np.roll(padded, step, axis) for axis in range(3)] for step in (1, 0, -1)]
    triples = np.reshape(shifted, (3, -1))
    return np.ascontiguousarray(triples[:, (triples >= 0).all(axis=0)])


def find_interior_columns(space: Space) -> np.ndarray:
    """Return (n_voxels,) booleans: a volume's interior voxels, or all of a surface's elements."""
    is_surface = isinstance(space, SurfaceSpace)
    return np.ones(space.n_voxels, bool) if is_surface else find_interior_voxels(space.mask)


def _find_mesh_triples(mesh: Mesh) -> np.ndarray:
    """Return (3, n) vertices: each one between its first neighbour and the one opposite that."""
    centres, neighbours = np.unique(np.hstack([mesh.edges, mesh.edges[::-1]]), axis=1)
    _, first_edges, groups = np.unique(centres, return_index=True, return_inverse=True)
    directions = mesh.coordinates[neighbours] - mesh.coordinates[centres]
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-30)
    cosines = (directions * directions[first_edges][groups]).sum(axis=1)
    opposite_edges = np.lexsort((cosines, centres))[first_edges]
    return np.stack([neighbours[first_edges], centres[first_edges], neighbours[opposite_edges]])


def find_column_triples(space: Space) -> np.ndarray:
    """Return (3, n) columns of `space`: runs of three adjacent elements.

    A surface without a mesh uses consecutive columns, which are mostly adjacent in fs_LR and
    among subcortical voxels. Consecutive parcels need not be adjacent.
    """
    if not isinstance(space, SurfaceSpace):
        return find_voxel_triples(space.mask)
    if space.display_meshes and not space.grid.is_parcellated:
        items = space.display_meshes.items()
        triples = np.hstack([space.vertex_columns[h][_find_mesh_triples(m)] for h, m in items])
    else:
        columns = space.column_indices
        triples = np.stack([columns[:-2], columns[1:-1], columns[2:]])
    return np.ascontiguousarray(triples[:, (triples >= 0).all(axis=0)])


def has_sharpness(space: Space) -> bool:
    """Return whether images in `space` have a sharpness, which parcels do not."""
    return not (isinstance(space, SurfaceSpace) and space.grid.is_parcellated)


def measure_sharpness(image: np.ndarray, triples: np.ndarray) -> float:
    """Return curvature over slope, which is independent of scale and contrast.

    Args:
        image: (n_voxels,) values in the mask.
        triples: From `find_voxel_triples` or `find_column_triples`.
    """
    before, centre, after = image.take(triples)
    curvature = np.abs(before + after - 2 * centre)
    slope = np.abs(after - before)
    # Each triple has the same weight, or a lesion's steep edge would outweigh the rest.
    total = np.maximum(curvature + slope, 1e-30)
    return float((curvature / total).sum()) / max(float((slope / total).sum()), 1e-30)
