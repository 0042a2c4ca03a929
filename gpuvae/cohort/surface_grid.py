"""The columns of a surface file: vertices and subcortical voxels, or parcels of them."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from nibabel import cifti2
from nibabel.cifti2.parse_cifti2 import Cifti2Parser

CORTEX_STRUCTURES = {"left": "CIFTI_STRUCTURE_CORTEX_LEFT", "right": "CIFTI_STRUCTURE_CORTEX_RIGHT"}
HEMISPHERES = tuple(CORTEX_STRUCTURES)
FSAVERAGE5_VERTICES = 10_242
# Each of these icosahedra starts with the vertices of the one before it.
FSAVERAGE_VERTEX_COUNTS = (642, 2562, FSAVERAGE5_VERTICES, 40_962, 163_842)

type SurfaceAxis = cifti2.BrainModelAxis | cifti2.ParcelsAxis
type SurfaceTemplate = Literal["fsaverage", "fsLR", ""]
type SurfaceExtension = Literal[".nii", ".func.gii", ".shape.gii", ".mgh", ".mgz"]


@functools.lru_cache(maxsize=8)  # a store, its models and its predictor hold the same XML
def _parse_axis(xml: bytes) -> SurfaceAxis:
    parser = Cifti2Parser()
    parser.parse(string=xml)
    assert parser.header is not None
    return parser.header.get_axis(0)


@functools.cache
def build_cortex_axis(vertex_count: int) -> cifti2.BrainModelAxis:
    """Return the axis of two whole hemispheres of `vertex_count` vertices each, left first."""
    left, right = (
        cifti2.BrainModelAxis.from_surface(np.arange(vertex_count), vertex_count, structure)
        for structure in CORTEX_STRUCTURES.values()
    )
    return left + right


@dataclass(frozen=True, eq=False)
class SurfaceGrid:
    """The surface counterpart of a voxel grid. Share one instance among files with equal headers.

    Attributes:
        axis: What each column is. A pair of hemisphere files has `build_cortex_axis`.
        extension: Of the files in which maps are written. `.nii` is CIFTI-2.
        template: The family of the mesh, or "" if it is unknown.
        mgh_header: The `binaryblock` of an MGH file's header, which its maps reuse.
    """

    axis: SurfaceAxis
    extension: SurfaceExtension = ".nii"
    template: SurfaceTemplate = ""
    mgh_header: bytes = b""

    @property
    def shape(self) -> tuple[int]:
        return (len(self.axis),)

    @property
    def is_parcellated(self) -> bool:
        return isinstance(self.axis, cifti2.ParcelsAxis)

    @cached_property
    def vertex_columns(self) -> dict[str, np.ndarray]:
        """For each hemisphere present, each vertex's column (n_vertices,), or -1 if it has none."""
        result = {}
        for hemisphere, structure in CORTEX_STRUCTURES.items():
            if structure not in self.axis.nvertices:
                continue
            columns = result[hemisphere] = np.full(self.axis.nvertices[structure], -1)
            if isinstance(self.axis, cifti2.ParcelsAxis):
                for column, vertices in enumerate(self.axis.vertices):
                    columns[np.asarray(vertices.get(structure, []), int)] = column
            else:
                indices = np.flatnonzero(self.axis.name == structure)
                columns[self.axis.vertex[indices]] = indices
        return result

    @cached_property
    def voxel_columns(self) -> np.ndarray:
        """A volume of each voxel's column or -1, placed by `axis.affine`. It may be empty."""
        columns = np.full(self.axis.volume_shape or (0, 0, 0), -1)
        if isinstance(self.axis, cifti2.ParcelsAxis):
            for column, voxels in enumerate(self.axis.voxels):
                columns[tuple(np.asarray(voxels, int).reshape(-1, 3).T)] = column
        else:
            indices = np.flatnonzero(self.axis.voxel[:, 0] >= 0)
            columns[tuple(self.axis.voxel[indices].T)] = indices
        return columns

    @cached_property
    def key(self) -> tuple[str]:
        """A hashable summary of what each column is. It ignores the file format."""
        digest = hashlib.sha256(repr((self.shape, list(self.vertex_columns))).encode())
        for columns in (*self.vertex_columns.values(), self.voxel_columns):
            digest.update(columns.data)
        if self.voxel_columns.size:
            digest.update((np.round(self.axis.affine, 2) + 0.0).tobytes())
        return (digest.hexdigest()[:20],)

    def matches(self, other: object) -> bool:
        """Return whether `other` has the same columns, and is not known to be on another mesh."""
        return (
            isinstance(other, SurfaceGrid)
            and self.key == other.key
            and len({self.template, other.template} - {""}) < 2
        )

    @property
    def element_names(self) -> tuple[str, str]:
        """The singular and plural noun for a column."""
        if self.is_parcellated:
            return "parcel", "parcels"
        has_voxels = self.voxel_columns.size
        return ("grayordinate", "grayordinates") if has_voxels else ("vertex", "vertices")

    def describe(self) -> str:
        """Return the number of columns and their mesh as text for messages."""
        text = f"{len(self.axis):,} {self.element_names[1]}"
        if not self.vertex_columns:
            return text
        vertex_count = max(map(len, self.vertex_columns.values()))
        mesh = {"fsaverage": "an fsaverage mesh", "fsLR": "an fs_LR mesh", "": "a mesh"}
        return f"{text} on {mesh[self.template]} of {vertex_count:,} vertices per hemisphere"

    @cached_property
    def _xml(self) -> bytes:
        return cifti2.Cifti2Header.from_axes([self.axis]).to_xml()

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields as byte arrays, for `save_arrays`."""
        fields = {
            "axis": self._xml,
            "format": json.dumps([self.extension, self.template]).encode(),
            "mgh_header": self.mgh_header,
        }
        return {name: np.frombuffer(data, np.uint8) for name, data in fields.items() if data}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "SurfaceGrid":
        """Restore a grid from the result of `to_arrays`."""
        fields = {name: array.tobytes() for name, array in arrays.items()}
        extension, template = json.loads(fields["format"])
        grid = cls(_parse_axis(fields["axis"]), extension, template, fields.get("mgh_header", b""))
        vars(grid)["_xml"] = fields["axis"]  # serialising it again is slow
        return grid
