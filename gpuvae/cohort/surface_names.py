"""Infer from a surface file's name and size what it holds, and which mesh it is on."""

import re
import struct
from pathlib import Path
from typing import Any

from isal import igzip

from gpuvae.cohort.image_header import GZIP_ERRORS, is_gzip
from gpuvae.cohort.paths import get_surface_type, is_mgh
from gpuvae.cohort.surface_grid import FSAVERAGE_VERTEX_COUNTS, SurfaceTemplate
from gpuvae.errors import ScanFileError

RESAMPLING_HINT = (
    "Resample it to a template first: `recon-all -qcache` or `mri_surf2surf` for fsaverage, "
    "`wb_command -metric-resample` for fs_LR, or fMRIPrep's --output-spaces."
)
CURVATURE_FORMAT_HINT = (
    "FreeSurfer's files without an extension, such as lh.thickness, are in native space. "
    "`recon-all -qcache` resamples them, to lh.thickness.fwhm10.fsaverage.mgh and the like."
)
MORPHOMETRY_NAME = "(?:thickness|area|volume|curv|sulc|pial_lgi)"  # a regex
_AUXILIARY_TYPES = ("surf", "label", "dlabel", "plabel")
_NATIVE_NAME = re.compile(r"(?<![a-z])(fs)?native(?![a-z])")
_FS_LR_NAME = re.compile(r"fs(average)?[-_]?LR|conte69", re.IGNORECASE)
_OTHER_TEMPLATE_NAME = re.compile(r"fsaverage_?sym|fsaverage.*xhemi|onavg|civet|dhcp", re.I)
_FSAVERAGE_NAME = re.compile(r"fsaverage|fsavg|(?<![a-z])fsa?[3-7](?!\d)", re.IGNORECASE)
_FREESURFER_NAME = re.compile(r"(?<![A-Za-z])[lr]h(?![A-Za-z])")
_FS_LR_VERTEX_COUNTS = (32_492, 59_292)  # 164k has as many as fsaverage
_MIN_FOLDED_WIDTH = 1000


def is_vertex_shape(shape: tuple[int, ...]) -> bool:
    """Return whether an MGH image's `shape` is of vertices, which older tools fold into 3 axes."""
    return shape[1] == 1 and (shape[2] == 1 or shape[0] > _MIN_FOLDED_WIDTH)


def is_vertex_mgh(path: Path, default: bool = False) -> bool:
    """Return whether `path` is an MGH file of vertices, or `default` if that is unreadable."""
    if not is_mgh(path):
        return False
    opener: Any = igzip.open if is_gzip(path) else open
    try:
        with opener(path, "rb") as file:
            return is_vertex_shape(struct.unpack(">4i", file.read(16))[1:])
    except (*GZIP_ERRORS, struct.error):
        return default


def is_auxiliary_surface(path: Path) -> bool:
    """Return whether the extension of `path` denotes a mesh, an atlas or a connectivity matrix."""
    surface_type = get_surface_type(path)
    return surface_type in _AUXILIARY_TYPES or "conn" in surface_type


def has_curvature_format_name(path: str) -> bool:
    """Return whether a path or pattern ends in a name such as `lh.thickness`."""
    return bool(re.search(rf"(?:^|/)(?:[lr?*]h|\{{hemi\}})\.{MORPHOMETRY_NAME}$", path))


def require_template_space(path: Path) -> None:
    """Raise ScanError if the file's name marks it as on its participant's own mesh."""
    has_template_name = _FS_LR_NAME.search(path.name) or _FSAVERAGE_NAME.search(path.name)
    if _NATIVE_NAME.search(path.name) and not (has_template_name or is_auxiliary_surface(path)):
        raise ScanFileError(
            path,
            "in native space, whose vertices do not correspond between participants. "
            f"{RESAMPLING_HINT}",
        )


def infer_template(path: Path, vertex_count: int) -> SurfaceTemplate:
    """Return the family of the mesh that has `vertex_count` vertices per hemisphere, or "".

    Several templates are icosahedra of equal size. For those, the name of the file or of its
    directory decides, and otherwise FreeSurfer's format or hemisphere label means fsaverage.
    """
    is_icosahedron = vertex_count in FSAVERAGE_VERTEX_COUNTS
    for name in (path.name, path.parent.name):
        if _OTHER_TEMPLATE_NAME.search(name):
            return ""
        if _FS_LR_NAME.search(name):
            return "fsLR"
        if is_icosahedron and _FSAVERAGE_NAME.search(name):
            return "fsaverage"
    if vertex_count in _FS_LR_VERTEX_COUNTS:
        return "fsLR"
    is_freesurfer = is_mgh(path) or _FREESURFER_NAME.search(path.name)
    return "fsaverage" if is_icosahedron and is_freesurfer else ""
