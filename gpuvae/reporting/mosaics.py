"""Lay a space out as pixels: slices of a volume, or views of the cortical surface.

A mosaic holds each pixel's column in a row, so drawing a map is one lookup.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel as nib
import numpy as np
from nibabel import orientations
from scipy import ndimage

from gpuvae.reporting.anatomy import Anatomy
from gpuvae.store.grid import Grid
from gpuvae.store.space import SurfaceSpace
from gpuvae.store.space.meshes import Mesh, get_fsaverage_vertex_count, load_fsaverage_sulcal_depth

MOSAIC_WIDTH = 1040  # pixels
_MAX_TILE_HEIGHT = 320
_TILE_GAP = 10
_LABEL_HEIGHT = 18
_AXIAL_COUNT = 4
_FLAT_GREY = 0.8
# Each view's hemisphere and name, and the side of the x axis that the camera is on.
_SURFACE_VIEWS = (
    ("left", "lateral", -1),
    ("left", "medial", 1),
    ("right", "medial", -1),
    ("right", "lateral", 1),
)


@dataclass(frozen=True, eq=False)
class Mosaic:
    """An image of a space, with its first row at the top. The arrays are (height, width)."""

    columns: np.ndarray  # each pixel's column in a row, or -1
    background: np.ndarray  # grey levels, and 0 outside the brain
    shading: np.ndarray  # the brightness from lighting, at most 1
    labels: tuple[tuple[float, float, str], ...] = ()  # the centre's x and y, and the text

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.columns, self.background, self.shading


def _paste_tiles(
    tiles: Sequence[Mosaic], origins: Sequence[tuple[int, int]], height: int
) -> Mosaic:
    """Return a mosaic of `height` rows, with each tile's top left corner at its (x, y) origin."""
    shape = (height, MOSAIC_WIDTH)
    arrays = np.full(shape, -1), np.zeros(shape, np.float32), np.ones(shape, np.float32)
    labels = []
    for tile, (left, top) in zip(tiles, origins, strict=True):
        for target, source in zip(arrays, tile.arrays, strict=True):
            target[top : top + source.shape[0], left : left + source.shape[1]] = source
        labels += [(left + x, top + y, text) for x, y, text in tile.labels]
    return Mosaic(*arrays, tuple(labels))


def _join_tiles(tiles: Sequence[Mosaic], captions: Sequence[str]) -> Mosaic:
    """Place `tiles` side by side, each above its caption."""
    sizes = np.array([tile.columns.shape for tile in tiles])
    heights, widths = sizes[:, 0], sizes[:, 1]
    height = int(heights.max())
    gap = (MOSAIC_WIDTH - widths.sum()) // len(tiles)
    lefts = np.cumsum(widths + gap) - widths - (gap + 1) // 2
    origins = [(int(x), int(y)) for x, y in zip(lefts, (height - heights) // 2, strict=True)]
    mosaic = _paste_tiles(tiles, origins, height + _LABEL_HEIGHT)
    caption_y = height + 0.6 * _LABEL_HEIGHT
    labels = [(x, caption_y, text) for x, text in zip(lefts + widths / 2, captions, strict=True)]
    return Mosaic(*mosaic.arrays, tuple(labels))


def stack_mosaics(mosaics: Sequence[Mosaic]) -> Mosaic:
    """Place `mosaics` one below another."""
    tops = np.cumsum([0, *(len(mosaic.columns) + _TILE_GAP for mosaic in mosaics)]).tolist()
    return _paste_tiles(mosaics, [(0, top) for top in tops[:-1]], tops[-1] - _TILE_GAP)


def _fit_pixel_size(widths_mm: Sequence[float], height_mm: float) -> float:
    """Return the size in mm of the smallest pixel at which tiles of these sizes fit in a mosaic."""
    available_width = MOSAIC_WIDTH - _TILE_GAP * len(widths_mm)
    return max(sum(widths_mm) / available_width, height_mm / _MAX_TILE_HEIGHT)


class VolumeSlicer:
    """Samples a volume of columns and its anatomy, along the volume's axes in RAS order.

    Args:
        columns: Each voxel's column in a row, or -1.
        affine: Maps the voxels of `columns` to millimetres.
        anatomy: The background, or None for a flat one within the mask.

    Attributes:
        columns, grid: The volume, reoriented.
        bounds: (2, 3): the first and last voxel that the mask or the anatomy reaches. The anatomy
            may reach beyond the grid.
    """

    def __init__(self, columns: np.ndarray, affine: np.ndarray, anatomy: Anatomy | None) -> None:
        self.columns = orientations.apply_orientation(columns, orientations.io_orientation(affine))
        x, y, z = columns.shape
        self.grid = Grid((x, y, z), affine).to_canonical()
        self._anatomy = anatomy
        (box,) = ndimage.find_objects((self.columns >= 0).view(np.uint8))
        corners = np.array([(axis.start, axis.stop - 1) for axis in box]).T
        if anatomy:
            to_voxels = np.linalg.inv(self.grid.affine)
            corners = np.r_[corners, nib.affines.apply_affine(to_voxels, anatomy.corners_mm)]
        self.bounds = np.rint([corners.min(axis=0), corners.max(axis=0)]).astype(int)

    @property
    def extents_mm(self) -> np.ndarray:
        return (np.ptp(self.bounds, axis=0) + 1) * self.grid.voxel_mm

    @cached_property
    def _voxels(self) -> np.ndarray:
        return np.argwhere(self.columns >= 0)

    def get_pixel_positions(self, pixel_mm: float) -> list[np.ndarray]:
        """Return, for each axis, the centres of pixels that span `bounds`, in voxel units."""
        counts = np.maximum(np.rint(self.extents_mm / pixel_mm), 1).astype(int)
        return [
            np.linspace(low - 0.5, high + 0.5, 2 * count + 1)[1::2]
            for low, high, count in zip(*self.bounds, counts, strict=True)
        ]

    def sample(self, positions: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest column and the background on the lattice of three axes' positions."""
        indices = [np.rint(axis).astype(int) + 1 for axis in positions]
        padded = np.pad(self.columns, 1, constant_values=-1)
        indices = [axis.clip(0, size - 1) for axis, size in zip(indices, padded.shape, strict=True)]
        columns = padded[np.ix_(*indices)]
        if self._anatomy is None:
            return columns, np.float32(_FLAT_GREY) * (columns >= 0)
        return columns, self._anatomy.sample(positions, self.grid.affine)

    def find_peak_voxel(self, row: np.ndarray | None) -> np.ndarray:
        """Return the voxel of the largest absolute value of `row`, or else one near the centre."""
        values = np.zeros(1) if row is None else np.abs(row[self.columns[self.columns >= 0]])
        if values.any():
            return self._voxels[values.argmax()]
        # Off the midline, where a sagittal slice shows only the fissure.
        offset = [0.1 * np.ptp(self._voxels[:, 0]), 0, 0]
        return np.rint(self._voxels.mean(axis=0) - offset).astype(int)

    def _select_axial_indices(self, row: np.ndarray | None, peak_index: int) -> np.ndarray:
        """Return slices that span the nonzero values of `row`, one of them at `peak_index`."""
        z_indices = self._voxels[:, 2]
        if row is not None:
            nonzero = z_indices[row[self.columns[self.columns >= 0]] != 0]
            z_indices = nonzero if len(np.unique(nonzero)) >= _AXIAL_COUNT else z_indices
        candidates = np.unique(z_indices)
        positions = (np.arange(_AXIAL_COUNT) + 1) / (_AXIAL_COUNT + 1) * len(candidates)
        selected = np.unique(candidates[positions.astype(int)])
        selected[np.abs(selected - peak_index).argmin()] = peak_index
        return selected

    def build_mosaic(self, peak_map: np.ndarray | None) -> Mosaic:
        """Return a sagittal, a coronal and several axial slices, through the peak of `peak_map`."""
        peak = self.find_peak_voxel(peak_map)
        axial_cuts = [(2, index) for index in self._select_axial_indices(peak_map, peak[2])]
        cuts = [(0, peak[0]), (1, peak[1]), *axial_cuts]
        width, depth, height = self.extents_mm
        pixel_mm = _fit_pixel_size([depth] + [width] * (1 + _AXIAL_COUNT), max(depth, height))
        positions = self.get_pixel_positions(pixel_mm)
        tiles, captions = [], []
        for axis, index in cuts:
            plane = [*positions[:axis], np.array([index]), *positions[axis + 1 :]]
            columns, background = (array.squeeze(axis).T[::-1] for array in self.sample(plane))
            tiles.append(Mosaic(columns, background, np.ones(columns.shape)))
            voxel = np.where(np.arange(3) == axis, index, peak)
            position_mm = nib.affines.apply_affine(self.grid.affine, voxel)[axis]
            position = f"{'xyz'[axis]} = {round(position_mm, 1) + 0.0:g} mm"
            captions.append(f"L    {position}    R" if axis else f"P    {position}    A")
        return _join_tiles(tiles, captions)


def _rasterize_faces(
    points: np.ndarray, faces: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the face that is nearest to the camera at each pixel of an image of `shape`.

    Args:
        points: (n_vertices, 3): the pixel column and row, and the position towards the camera.

    Returns:
        The covered pixels' flat indices (n,), their faces' vertices (n, 3), and their barycentric
        weights (n, 3).
    """
    corners = points[faces]
    starts = np.ceil(corners[..., :2].min(axis=1)).astype(int)
    sizes = np.floor(corners[..., :2].max(axis=1)).astype(int) - starts + 1
    counts = sizes.prod(axis=1)
    face_indices = np.repeat(np.arange(len(faces)), counts)  # one for each pixel in a face's box
    offsets = np.arange(len(face_indices)) - (np.cumsum(counts) - counts)[face_indices]
    row_offsets, column_offsets = np.divmod(offsets, sizes[face_indices, 0])
    x, y = starts[face_indices, 0] + column_offsets, starts[face_indices, 1] + row_offsets
    dx, dy = corners[face_indices, :, 0] - x[:, None], corners[face_indices, :, 1] - y[:, None]
    areas = dx[:, [1, 2, 0]] * dy[:, [2, 0, 1]] - dx[:, [2, 0, 1]] * dy[:, [1, 2, 0]]
    with np.errstate(divide="ignore", invalid="ignore"):  # a face that is seen edge on
        weights = areas / areas.sum(axis=1, keepdims=True)
    is_inside = (weights >= -1e-9).all(axis=1)
    weights, vertices = weights[is_inside], faces[face_indices[is_inside]]
    pixels = (y * shape[1] + x)[is_inside]
    order = np.argsort(-(weights * points[vertices, 2]).sum(axis=1))
    nearest = order[np.unique(pixels[order], return_index=True)[1]]
    return pixels[nearest], vertices[nearest], weights[nearest]


def _compute_vertex_lighting(mesh: Mesh) -> np.ndarray:
    """Return the brightness (n_vertices,) under a light on the x axis."""
    a, b, c = mesh.coordinates[mesh.faces.T]
    normals = np.array(
        [
            np.bincount(mesh.faces.ravel(), component.repeat(3), len(mesh.coordinates))
            for component in np.cross(b - a, c - a).T
        ]
    )
    return 0.55 + 0.45 * np.abs(normals[0]) / np.linalg.norm(normals, axis=0).clip(1e-30)


def _render_surface_view(
    mesh: Mesh, columns: np.ndarray, background: np.ndarray, side: int, pixel_mm: float
) -> Mosaic:
    """Return an orthographic view of `mesh` from the `side` (-1 or 1) of the x axis.

    `columns` and `background` have a value for each vertex. A pixel takes its nearest vertex's
    column, so colours are never blended.
    """
    points = mesh.coordinates[:, [1, 2, 0]].astype(float) * [side, -1, side] / pixel_mm
    points -= points.min(axis=0)
    width, height = points[:, :2].max(axis=0).astype(int) + 1
    pixels, vertices, weights = _rasterize_faces(points, mesh.faces, (height, width))
    shape = (height, width)
    tile = Mosaic(np.full(shape, -1), np.zeros(shape), np.ones(shape))
    tile.columns.flat[pixels] = columns[vertices[np.arange(len(pixels)), weights.argmax(axis=1)]]
    tile.background.flat[pixels] = (background[vertices] * weights).sum(axis=1)
    tile.shading.flat[pixels] = (_compute_vertex_lighting(mesh)[vertices] * weights).sum(axis=1)
    return tile


def build_surface_mosaic(space: SurfaceSpace) -> Mosaic:
    """Return lateral and medial views of each hemisphere of `space.display_meshes`.

    Rasterising once serves every map. `nilearn.plotting.plot_surf` sorts and draws every face
    again for each view, map and file format.
    """
    meshes = space.display_meshes
    views = [view for view in _SURFACE_VIEWS if view[0] in meshes]
    extents = np.array([np.ptp(meshes[name].coordinates, axis=0) for name, _, _ in views])
    pixel_mm = _fit_pixel_size(extents[:, 1].tolist(), extents[:, 2].max())
    tiles = []
    for hemisphere, _, side in views:
        mesh = meshes[hemisphere]
        vertex_count = len(mesh.coordinates)
        background = np.full(vertex_count, _FLAT_GREY)
        if get_fsaverage_vertex_count(space.grid):
            background -= 0.13 * np.tanh(4 * load_fsaverage_sulcal_depth(hemisphere)[:vertex_count])
        columns = space.vertex_columns[hemisphere]
        tiles.append(_render_surface_view(mesh, columns, background, side, pixel_mm))
    return _join_tiles(tiles, [f"{hemisphere} {name}" for hemisphere, name, _ in views])
