"""Read a CIFTI-2 file's axes, parsing the column axis once for all files that share it."""

import functools
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nib
from nibabel import cifti2
from nibabel.cifti2.cifti2_axes import from_index_mapping
from nibabel.cifti2.parse_cifti2 import Cifti2Parser

from gpuvae.cohort.image_header import DataLayout, require_complete_file, require_real_dtype
from gpuvae.cohort.surface_grid import SurfaceGrid, SurfaceTemplate
from gpuvae.cohort.surface_names import infer_template
from gpuvae.errors import ScanFileError

_EXTENSION_CODE = 32
_COLUMN_AXES = (cifti2.BrainModelAxis, cifti2.ParcelsAxis)


@functools.lru_cache(maxsize=16)  # nibabel takes 0.3 s to parse 91,282 grayordinates
def _parse_axis(xml: bytes) -> Any:
    """Return the axis of one `MatrixIndicesMap` element."""
    parser = Cifti2Parser()
    parser.parse(string=b'<CIFTI Version="2"><Matrix>%s</Matrix></CIFTI>' % xml)
    assert parser.header is not None
    return from_index_mapping(parser.header.matrix[0])


@functools.lru_cache(maxsize=8)
def _get_grid(xml: bytes, template: SurfaceTemplate) -> SurfaceGrid:
    return SurfaceGrid(_parse_axis(xml), ".nii", template)


def _split_axes(header: nib.Nifti2Header) -> list[bytes]:
    """Return the `MatrixIndicesMap` element of each of the matrix's dimensions."""
    extensions = {extension.get_code(): extension for extension in header.extensions}
    if _EXTENSION_CODE not in extensions:
        raise ValueError("it has no CIFTI extension")
    root = ElementTree.fromstring(extensions[_EXTENSION_CODE].content.rstrip(b"\0"))
    if not root.attrib["Version"].startswith("2"):
        raise ValueError("it is CIFTI-1, which `wb_command -file-convert` converts")
    axes = {
        int(dimension): ElementTree.tostring(element).strip()
        for element in root.iter("MatrixIndicesMap")
        for dimension in element.attrib["AppliesToMatrixDimension"].split(",")
    }
    return [axes[dimension] for dimension in range(len(axes))]


def _require_scan_axes(path: Path, axes: list[cifti2.Axis]) -> None:
    """Raise ScanError unless `axes` are time points or maps, by grayordinates or parcels."""
    if isinstance(axes[0], cifti2.LabelAxis):
        raise ScanFileError(
            path, "expected a scan, found a CIFTI atlas of labels (dlabel). Give it as --atlas."
        )
    if len(axes) != 2 or isinstance(axes[0], _COLUMN_AXES) or not isinstance(axes[1], _COLUMN_AXES):
        raise ScanFileError(
            path,
            "expected a scan, found a CIFTI connectivity matrix (dconn or pconn). Use the dtseries "
            "or ptseries file that it was computed from.",
        )
    if isinstance(axes[0], cifti2.SeriesAxis) and axes[0].unit != "SECOND":
        raise ScanFileError(
            path, f"expected a time series, found a series in the unit {axes[0].unit.lower()}."
        )


def read_cifti_header(
    path: Path,
) -> tuple[cifti2.SeriesAxis | cifti2.ScalarAxis, SurfaceGrid, DataLayout]:
    """Return the file's row axis, the grid of its columns, and its layout.

    On disk each column's values are contiguous, so the layout's frames are the columns.

    Raises:
        ScanError: The file is unreadable or truncated, or holds labels or connectivity.
    """
    try:
        with nib.openers.ImageOpener(str(path)) as file:
            header = nib.Nifti2Header.from_fileobj(file, check=False)
        elements = _split_axes(header)
        axes = list(map(_parse_axis, elements))
        dtype = header.get_data_dtype()
        slope, intercept = header.get_slope_inter()
    except Exception as error:  # nibabel lets through whatever its parsers raise
        raise ScanFileError(
            path, f"not a readable CIFTI-2 file ({error}). If it is damaged, copy it again."
        ) from error
    _require_scan_axes(path, axes)
    row_count, column_count = map(len, axes)
    if header.get_data_shape()[4:] != (row_count, column_count) or not row_count * column_count:
        raise ScanFileError(
            path,
            f"its CIFTI axes have {row_count:,} rows and {column_count:,} columns, but its matrix "
            f"has shape {header.get_data_shape()[4:]}. Write it again.",
        )
    require_real_dtype(path, dtype)
    layout = DataLayout(
        shape=(row_count, 1, 1),
        frames=column_count,
        data_file=path,
        offset=int(header.get_data_offset()),
        dtype=dtype,
        slope=slope or 1.0,
        intercept=intercept or 0.0,
    )
    require_complete_file(layout)
    template = infer_template(path, max(axes[1].nvertices.values(), default=0))
    return axes[0], _get_grid(elements[1], template), layout
