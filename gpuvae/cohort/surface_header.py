"""Read and validate the header of a surface scan: a CIFTI-2 file, or a GIFTI or MGH pair."""

import functools
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nibabel import cifti2
from nibabel.nifti1 import intent_codes

from gpuvae.cohort.cifti import read_cifti_header
from gpuvae.cohort.gifti import load_gifti_arrays, require_closing_tag
from gpuvae.cohort.hemispheres import HemispherePair, find_pair
from gpuvae.cohort.image_header import (
    MAX_FRAMES,
    DataLayout,
    Header,
    build_layout,
    load_image,
    normalize_tr,
    read_header,
    require_complete_file,
    require_link_target,
)
from gpuvae.cohort.paths import get_surface_type, is_cifti, is_gifti, is_mgh
from gpuvae.cohort.surface_grid import (
    HEMISPHERES,
    SurfaceExtension,
    SurfaceGrid,
    SurfaceTemplate,
    build_cortex_axis,
)
from gpuvae.cohort.surface_names import (
    CURVATURE_FORMAT_HINT,
    MORPHOMETRY_NAME,
    RESAMPLING_HINT,
    has_curvature_format_name,
    infer_template,
    is_vertex_mgh,
    require_template_space,
)
from gpuvae.errors import ScanFileError

_MAX_VERTICES = 2**21  # per hemisphere
_SERIES_INTENTS = ("none", "time series", "normal")  # Workbench writes the last for any data
_REJECTED_INTENTS = {
    "pointset": "a GIFTI mesh (surf.gii). Give it as prepare.mesh",
    "triangle": "a GIFTI mesh (surf.gii). Give it as prepare.mesh",
    "label": "a GIFTI atlas of labels (label.gii). Give it as --atlas",
    "node index": "a GIFTI file of selected vertices. Pad it to the whole mesh",
    "vector": "a GIFTI file of vectors. Use a map derived from it",
}


@dataclass(frozen=True, eq=False)
class SurfaceHeader:
    """A surface scan's columns, timing and files.

    Attributes:
        frames: The number of time points, or 1 for a file of maps.
        tr: Seconds between frames.
        files: The CIFTI file, or the left and the right hemisphere's.
        layouts: Of each file, or empty for GIFTI, which is XML.
        map_count: The number of unrelated maps in the files. Each is a separate modality.
        map_index: The map that this scan is.
        mgh_header: As in `SurfaceGrid`. It varies by participant, so `grid` does not have it.
    """

    grid: SurfaceGrid
    frames: int
    tr: float | None
    files: tuple[Path, ...]
    layouts: tuple[DataLayout, ...] = ()
    map_count: int = 1
    map_index: int = 0
    mgh_header: bytes = b""

    @property
    def shape(self) -> tuple[int]:
        return self.grid.shape


type ScanHeader = Header | SurfaceHeader


@dataclass(frozen=True)
class _HemisphereHeader:
    """The header of one hemisphere's file. Its rows are time points or maps."""

    vertex_count: int
    row_count: int
    is_series: bool
    tr: float | None
    extension: SurfaceExtension
    layout: DataLayout | None = None
    mgh_header: bytes = b""


@functools.lru_cache(maxsize=16)
def _get_cortex_grid(
    vertex_count: int, extension: SurfaceExtension, template: SurfaceTemplate
) -> SurfaceGrid:
    return SurfaceGrid(build_cortex_axis(vertex_count), extension, template)


def _read_cifti_scan(path: Path) -> SurfaceHeader:
    require_link_target(path)
    rows, grid, layout = read_cifti_header(path)
    header = SurfaceHeader(grid, 1, None, (path,), (layout,))
    if not isinstance(rows, cifti2.SeriesAxis):
        return replace(header, map_count=len(rows))
    return replace(header, frames=len(rows), tr=normalize_tr(rows.step))


def _read_mgh_hemisphere(path: Path) -> _HemisphereHeader:
    image = load_image(path)
    layout = build_layout(path, image)
    require_complete_file(layout)
    if layout.frames > 1 and re.search(rf"(?<![a-z]){MORPHOMETRY_NAME}(?![a-z])", path.name):
        raise ScanFileError(
            path,
            f"expected one participant's map, found a stack of {layout.frames} as `mris_preproc` "
            "writes it. Split it with `mri_convert --split`, and name each file by its id.",
        )
    return _HemisphereHeader(
        vertex_count=math.prod(layout.shape),
        row_count=layout.frames,
        is_series=True,
        tr=normalize_tr(float(image.header["tr"]) / 1000),
        extension=".mgz" if path.suffix.lower() == ".mgz" else ".mgh",
        layout=layout,
        mgh_header=image.header.binaryblock,
    )


def _read_gifti_hemisphere(path: Path, hemisphere: str) -> _HemisphereHeader:
    """Read the first data array's header. `hemisphere` is "" if the name does not have one."""
    image, array_count = load_gifti_arrays(path, 1)
    require_closing_tag(path)
    if not image.darrays:
        raise ScanFileError(path, "expected a scan, found a GIFTI file with no data array.")
    array: Any = image.darrays[0]
    intent = intent_codes.label[array.intent]
    if intent in _REJECTED_INTENTS:
        raise ScanFileError(path, f"expected a scan, found {_REJECTED_INTENTS[intent]}.")
    structure = ({**array.meta, **image.meta}).get("AnatomicalStructurePrimary", "").lower()
    if hemisphere and structure.removeprefix("cortex") in set(HEMISPHERES) - {hemisphere}:
        raise ScanFileError(
            path,
            f"named as the {hemisphere} hemisphere, but its AnatomicalStructurePrimary is the "
            "other one. Rename the files, or correct that with `wb_command -set-structure`.",
        )
    tr = None
    with suppress(KeyError, ValueError):
        tr = normalize_tr(float({**image.meta, **array.meta}["TimeStep"]))
    is_shape = get_surface_type(path) == "shape"
    return _HemisphereHeader(
        vertex_count=array.dims[0],
        row_count=array_count * math.prod(array.dims[1:]),
        is_series=intent in _SERIES_INTENTS and not is_shape,
        tr=tr,
        extension=".shape.gii" if is_shape or intent == "shape" else ".func.gii",
    )


def _read_hemisphere(path: Path, hemisphere: str) -> _HemisphereHeader:
    require_link_target(path)
    return _read_mgh_hemisphere(path) if is_mgh(path) else _read_gifti_hemisphere(path, hemisphere)


def _read_hemisphere_pair(path: Path, pair: HemispherePair | None) -> SurfaceHeader:
    """Read both files of `pair`, which is None if `path` names no hemisphere."""
    if pair is None:
        header = _read_hemisphere(path, "")
        raise ScanFileError(
            path,
            f"holds {header.vertex_count:,} vertices, but its name has no hemisphere (hemi-L, lh, "
            "L or left). Name a file for each hemisphere so, or mark it with {hemi} in --pattern.",
        )
    files = dict(zip(HEMISPHERES, pair, strict=True))
    headers = {h: _read_hemisphere(file, h) for h, file in files.items() if os.path.lexists(file)}
    if not headers:
        raise ScanFileError(path, "no such file.")
    for missing in files.keys() - headers.keys():
        present = files[next(iter(headers))]
        raise ScanFileError(
            present, f"its {missing} hemisphere is missing. Add the file {files[missing]}."
        )
    left, right = headers.values()
    if left.vertex_count != right.vertex_count:
        raise ScanFileError(
            pair.left,
            f"has {left.vertex_count:,} vertices and its right hemisphere {right.vertex_count:,}, "
            f"as native-space surfaces do. {RESAMPLING_HINT}",
        )
    if left.row_count != right.row_count:
        raise ScanFileError(
            pair.left,
            f"has {left.row_count:,} frames, and its right hemisphere {right.row_count:,}. "
            "Write both files again.",
        )
    if not (0 < left.vertex_count <= _MAX_VERTICES and 0 < left.row_count <= MAX_FRAMES):
        raise ScanFileError(
            pair.left,
            f"its header declares {left.row_count:,} frames of {left.vertex_count:,} vertices, "
            f"outside the limits of 1 to {MAX_FRAMES:,} and 1 to {_MAX_VERTICES:,}.",
        )
    template = infer_template(pair.left, left.vertex_count)
    return SurfaceHeader(
        grid=_get_cortex_grid(left.vertex_count, left.extension, template),
        frames=left.row_count if left.is_series else 1,
        tr=left.tr,
        files=tuple(pair),
        layouts=tuple(header.layout for header in (left, right) if header.layout),
        map_count=1 if left.is_series else left.row_count,
        mgh_header=left.mgh_header,
    )


def read_scan_header(path: Path, pair: HemispherePair | None = None) -> ScanHeader:
    """Read and validate the header of the volume or surface scan at `path`.

    Args:
        path: For GIFTI and MGH surface data, either hemisphere's file, or one with `{hemi}`.
        pair: Both hemispheres' files, if `path` alone does not show them.

    Raises:
        ScanError: A file is unreadable or is not a scan, a hemisphere is missing, or the surface is
            in native space.
    """
    if has_curvature_format_name(path.name):
        raise ScanFileError(path, CURVATURE_FORMAT_HINT)
    is_paired = pair or is_gifti(path) or is_vertex_mgh(path, default="{hemi}" in str(path))
    if not (is_paired or is_cifti(path)):
        return read_header(path)
    require_template_space(path)
    if is_cifti(path):
        return _read_cifti_scan(path)
    return _read_hemisphere_pair(path, pair or find_pair(path))
