"""Convert values on a surface grid to and from CIFTI-2, GIFTI and MGH images."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel import cifti2, gifti
from nibabel.freesurfer.mghformat import MGHHeader

from gpuvae.cohort.surface_grid import HEMISPHERES, SurfaceGrid
from gpuvae.store.space.base import Image

# By (is_parcellated, is_series). Workbench selects its reader by the intent.
_CIFTI_INTENTS = {
    (False, False): "ConnDenseScalar",
    (False, True): "ConnDenseSeries",
    (True, False): "ConnParcelScalr",
    (True, True): "ConnParcelSries",
}


def get_file_suffixes(grid: SurfaceGrid) -> tuple[str, ...]:
    """Return what follows a map's stem in each of its file names."""
    if grid.extension == ".nii":
        return (".pscalar.nii" if grid.is_parcellated else ".dscalar.nii",)
    return f"_hemi-L{grid.extension}", f"_hemi-R{grid.extension}"


def _build_cifti(grid: SurfaceGrid, values: np.ndarray, tr: float | None) -> nib.Cifti2Image:
    if tr is None:
        first_axis: Any = cifti2.ScalarAxis([f"#{index + 1}" for index in range(len(values))])
    else:
        first_axis = cifti2.SeriesAxis(0, tr, len(values))
    image = nib.Cifti2Image(values, (first_axis, grid.axis))
    intent = _CIFTI_INTENTS[grid.is_parcellated, tr is not None]
    image.nifti_header.set_intent(intent, name=intent)
    return image


def _build_gifti(grid: SurfaceGrid, hemisphere: str, values: np.ndarray) -> nib.GiftiImage:
    intent = "NIFTI_INTENT_SHAPE" if grid.extension == ".shape.gii" else "NIFTI_INTENT_NONE"
    return nib.GiftiImage(
        meta=gifti.GiftiMetaData(AnatomicalStructurePrimary=f"Cortex{hemisphere.title()}"),
        darrays=[gifti.GiftiDataArray(np.ascontiguousarray(row), intent) for row in values],
    )


def _build_mgh(grid: SurfaceGrid, values: np.ndarray, tr: float | None) -> nib.MGHImage:
    header = MGHHeader(grid.mgh_header or None)
    # Older FreeSurfer tools fold the vertices into three axes.
    shape = header.get_data_shape()[:3] if grid.mgh_header else (values.shape[1], 1, 1)
    data = values.T.reshape((*shape, len(values)), order="F")
    image = nib.MGHImage(data if len(values) > 1 else data[..., 0], header.get_affine(), header)
    image.set_data_dtype(np.float32)
    image.header["tr"] = 1000 * (tr or 0)
    return image


def build_image(grid: SurfaceGrid, values: np.ndarray, tr: float | None = None) -> Image:
    """Return float32 `values` (n_maps, n_columns) in the format of `grid`."""
    if grid.extension == ".nii":
        return _build_cifti(grid, values, tr)
    halves = zip(HEMISPHERES, np.split(values, 2, axis=1), strict=True)
    if grid.extension.endswith(".gii"):
        return {hemisphere: _build_gifti(grid, hemisphere, half) for hemisphere, half in halves}
    return {hemisphere: _build_mgh(grid, half, tr) for hemisphere, half in halves}


def get_image_values(image: Any) -> np.ndarray:
    """Return the values (n_maps, n_columns) of a result of `build_image`, or of one hemisphere."""
    if isinstance(image, dict):
        return np.hstack([get_image_values(image[hemisphere]) for hemisphere in HEMISPHERES])
    if isinstance(image, nib.GiftiImage):
        return np.stack([array.data for array in image.darrays])
    values = np.asarray(image.dataobj, np.float32)
    if isinstance(image, nib.MGHImage):
        return values.reshape((np.prod(values.shape[:3]), -1), order="F").T
    return values


@functools.lru_cache(maxsize=8)  # the XML takes far longer to build than the values to write
def _serialize_cifti_header(grid: SurfaceGrid, map_count: int) -> bytes:
    values = np.zeros((map_count, *grid.shape), np.float32)
    return _build_cifti(grid, values, None).to_bytes()[: -values.nbytes]


def serialize_maps(grid: SurfaceGrid, values: np.ndarray) -> list[bytes]:
    """Return the content of each file of float32 `values` (n_maps, n_columns)."""
    if grid.extension == ".nii":
        return [_serialize_cifti_header(grid, len(values)) + values.tobytes("F")]
    images = build_image(grid, values)
    assert isinstance(images, dict)
    contents = [image.to_bytes() for image in images.values()]
    if grid.extension == ".mgz":
        return [igzip.compress(content, mtime=0) for content in contents]
    return contents


def load_maps(grid: SurfaceGrid, paths: Sequence[Path]) -> np.ndarray:
    """Return the values (n_maps, n_columns) of the files that `serialize_maps` made."""
    if grid.extension == ".nii":
        return get_image_values(nib.load(paths[0]))
    image_type: Any = nib.GiftiImage if grid.extension.endswith(".gii") else nib.MGHImage
    contents = [path.read_bytes() for path in paths]  # `nib.load` leaves an MGH file open
    if grid.extension == ".mgz":
        contents = list(map(igzip.decompress, contents))
    return np.hstack([get_image_values(image_type.from_bytes(content)) for content in contents])
