"""Read and validate a scan's header without reading its voxels."""

import io
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.freesurfer.mghformat import MGHHeader

from gpuvae.cohort.fourth_axis import require_time_axis
from gpuvae.cohort.paths import is_cifti, is_mgh
from gpuvae.errors import ScanFileError

MAX_VOXELS = 512**3
MAX_FRAMES = 100_000
GZIP_ERRORS: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error)
_MAX_GZIP_RATIO = 1032  # DEFLATE's maximum compression ratio
_MAX_COMPRESSION_RATIOS = {".gz": _MAX_GZIP_RATIO, ".mgz": _MAX_GZIP_RATIO, ".bz2": math.inf}
_NIFTI1_WITHOUT_EXTENSIONS = b"n+1\0\0\0\0\0"  # the magic string and the extension flags
_SECONDS_PER_UNIT = {"msec": 1e-3, "usec": 1e-6}
_MM_PER_UNIT = {"meter": 1e3, "micron": 1e-3}
_FIELD_OF_VIEW_MM = (1, 2000)


@dataclass(frozen=True, eq=False)
class DataLayout:
    """How a file stores its values: consecutive frames of `shape`, each in Fortran order."""

    shape: tuple[int, int, int]
    frames: int
    data_file: Path
    offset: int  # bytes before the first voxel in data_file
    dtype: np.dtype[Any]
    slope: float
    intercept: float


@dataclass(frozen=True, eq=False)
class Header(DataLayout):
    """A volume scan's on-disk layout, geometry and timing."""

    affine: np.ndarray  # (4, 4), voxel indices to millimetres
    tr: float | None  # seconds
    warning: str  # a problem with the orientation, or ''

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.data_file,)


def is_gzip(path: Path) -> bool:
    """Return whether the extension of `path` denotes gzip compression."""
    return path.suffix.lower() in (".gz", ".mgz")


def normalize_tr(value: float | None) -> float | None:
    """Return a repetition time in seconds, or None unless `value` is positive and finite.

    No TR reaches 100 seconds, so a `value` of 100 or more is taken to be in milliseconds.
    """
    if value is None or not math.isfinite(value) or value <= 0:
        return None
    return round(value / 1000 if value >= 100 else value, 6)


def _require_matching_extension(path: Path) -> None:
    """Raise ScanError if the file's gzip compression disagrees with its extension."""
    try:
        with path.open("rb") as file:
            start = file.read(348)
    except OSError:
        return
    is_named_gz = path.suffix.lower() == ".gz"
    if is_named_gz and (start[344:] == b"n+1\0" or start[4:8] == b"n+2\0"):
        raise ScanFileError(path, "named .gz, but not compressed. Rename it without the .gz.")
    if not is_gzip(path) and start.startswith(b"\x1f\x8b"):
        suffix = ".mgz" if is_mgh(path) else ".gz"
        raise ScanFileError(path, f"compressed, but not named so. Rename it to end in {suffix}.")


def _load_mgh_header(path: Path) -> Any:
    """Return the image without access to its voxels. `nib.load` would leave the file open."""
    opener: Any = igzip.open if is_gzip(path) else open
    with opener(path, "rb") as file:
        return nib.MGHImage.from_file_map({"image": nib.FileHolder(str(path), file)})


def _load_nifti_header(path: Path) -> Any:
    """Return the image, possibly without access to its voxels.

    For a .nii.gz file, `nib.load` inflates 128 kB twice, which takes most of its time.
    """
    if path.name.endswith(".nii.gz"):
        with path.open("rb") as file, suppress(*GZIP_ERRORS):
            start = isal_zlib.decompressobj(wbits=31).decompress(file.read(4096), 352)
            if start[344:] == _NIFTI1_WITHOUT_EXTENSIONS:
                holder = nib.FileHolder(str(path), io.BytesIO(start))
                return nib.Nifti1Image.from_file_map({"image": holder})
    return nib.load(path)


def require_link_target(path: Path) -> None:
    """Raise ScanError if `path` is a broken symbolic link."""
    if path.is_symlink() and not path.exists():
        raise ScanFileError(
            path, "a broken symbolic link. In a DataLad dataset, fetch it with `datalad get`."
        )


def load_image(path: Path) -> Any:
    """Open `path` as a nibabel image without reading its values, or raise ScanError."""
    require_link_target(path)
    try:
        return _load_mgh_header(path) if is_mgh(path) else _load_nifti_header(path)
    except Exception as error:  # nibabel lets through whatever its parsers and gzip raise
        _require_matching_extension(path)
        name = "MGH" if is_mgh(path) else "NIfTI"
        raise ScanFileError(
            path, f"not a readable {name} file ({error}). Copy it again."
        ) from error


def _require_volume(path: Path, image: Any) -> None:
    """Raise ScanError if the nibabel `image` holds surface data."""
    if isinstance(image, nib.MGHImage) and image.shape[1:3] == (1, 1):
        raise ScanFileError(
            path,
            f"expected a volume, found FreeSurfer surface data with {image.shape[0]:,} vertices.",
        )
    if not isinstance(image, nib.AnalyzeImage | nib.MGHImage):
        format_name = type(image).__name__.removesuffix("Image").removesuffix("2").upper()
        hint = " If it is a scan, end its name in .dtseries.nii, .dscalar.nii or .ptseries.nii."
        raise ScanFileError(
            path,
            f"expected a NIfTI volume, found a {format_name} file."
            f"{'' if is_cifti(path) or format_name != 'CIFTI' else hint}",
        )


def _get_orientation_warning(header: Any) -> str:
    """Describe a missing or inconsistent qform and sform, or return '' if they are valid."""
    if isinstance(header, MGHHeader):
        return ""
    if not isinstance(header, nib.Nifti1Header) or not header["qform_code"] + header["sform_code"]:
        return "neither a qform nor an sform, so left and right are nibabel's guess"
    has_both_forms = header["qform_code"] and header["sform_code"]
    if has_both_forms and not np.allclose(header.get_qform(), header.get_sform(), atol=0.05):
        return "a qform and an sform that disagree; the sform is used"
    return ""


def verify_gzip_integrity(path: Path, expected_bytes: int = 0) -> None:
    """Decompress the whole gzip file at `path` to verify its checksum.

    Raises:
        ScanError: The file is corrupt, or decompresses to fewer than `expected_bytes`.
    """
    try:
        with igzip.open(path) as file:
            size = sum(map(len, iter(lambda: file.read(2**22), b"")))
        if size < expected_bytes:
            raise EOFError(f"its header declares {expected_bytes:,} bytes, and it holds {size:,}")
    except GZIP_ERRORS as error:
        raise build_corrupt_file_error(path, error) from error


def build_corrupt_file_error(path: Path, cause: Exception) -> ScanFileError:
    """Return the ScanError for a truncated or corrupt file at `path`."""
    return ScanFileError(path, f"truncated or corrupt ({cause}). Copy it again.")


def _has_valid_gzip_trailer(path: Path, expected_bytes: int) -> bool:
    """Return whether the gzip trailer's size is `expected_bytes`, or 0 as in block gzip files."""
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(), "little") in (0, expected_bytes % 2**32)


def _read_units(header: Any) -> tuple[str, str]:
    """Return the header's units of space and time, by their NIfTI names."""
    if isinstance(header, MGHHeader):
        return "mm", "msec"
    code = header["xyzt_units"] if isinstance(header, nib.Nifti1Header) else 0
    labels = nib.nifti1.unit_codes.label
    return str(labels.get(code & 0o07)), str(labels.get(code & 0o70))


def _read_affine_mm(path: Path, image: Any, unit: str) -> np.ndarray:
    """Return the (4, 4) affine in mm. Raise ScanError if it is singular or implausibly scaled."""
    affine = np.array(image.affine, dtype=float)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ScanFileError(path, "its affine is singular or not finite. Repair it.")
    extent = (nib.affines.voxel_sizes(affine) * image.shape[:3]).max()
    # Some tools write millimetres whatever unit they state.
    for factor in (_MM_PER_UNIT.get(unit, 1), 1):
        if _FIELD_OF_VIEW_MM[0] <= factor * extent <= _FIELD_OF_VIEW_MM[1]:
            affine[:3] *= factor
            return affine
    raise ScanFileError(
        path,
        f"its field of view is {extent:g} across, in the unit '{unit}', which fits no "
        "brain. Correct the header's unit or voxel size.",
    )


def require_real_dtype(path: Path, dtype: np.dtype[Any]) -> None:
    """Raise ScanError unless the file at `path` holds integers or floats."""
    if dtype.kind not in "iuf":
        raise ScanFileError(path, f"expected real numbers, found voxels of type {dtype}.")


def build_layout(path: Path, image: Any) -> DataLayout:
    """Return the layout of the nibabel `image` at `path`.

    Raises:
        ScanError: The image is not 3D or 4D, is not real-valued, or is too large.
    """
    proxy = image.dataobj
    shape = tuple(int(size) for size in image.shape)
    if len(shape) < 3 or min(shape) < 1 or sum(size > 1 for size in shape[3:]) > 1:
        raise ScanFileError(
            path,
            f"expected a 3D or 4D scan, found a {len(shape)}D file of shape {shape}. "
            "Split it into scans.",
        )
    require_real_dtype(path, proxy.dtype)
    frames = math.prod(shape[3:])
    if math.prod(shape[:3]) > MAX_VOXELS or frames > MAX_FRAMES:
        raise ScanFileError(
            path,
            f"its header declares shape {shape}, past the limits of {MAX_VOXELS:,} voxels "
            f"per frame and {MAX_FRAMES:,} frames. If the header is damaged, copy the file again.",
        )
    return DataLayout(
        shape=(shape[0], shape[1], shape[2]),
        frames=frames,
        data_file=Path(image.file_map["image"].filename),
        offset=int(proxy.offset),
        dtype=proxy.dtype,
        slope=float(proxy.slope),
        intercept=float(proxy.inter),
    )


def require_complete_file(layout: DataLayout) -> None:
    """Raise ScanError if the data file of `layout` is missing or too short for its values."""
    data_file = layout.data_file
    size = data_file.stat().st_size if data_file.is_file() else 0
    ratio = _MAX_COMPRESSION_RATIOS.get(data_file.suffix.lower(), 1)
    expected_bytes = layout.offset + math.prod(layout.shape) * layout.frames * layout.dtype.itemsize
    if not size or expected_bytes > size * ratio:
        raise ScanFileError(
            data_file,
            f"missing or truncated. Its header declares {expected_bytes:,} bytes, and "
            f"the file has {size:,}. Copy it again.",
        )
    if data_file.suffix.lower() == ".gz" and not _has_valid_gzip_trailer(data_file, expected_bytes):
        verify_gzip_integrity(data_file, expected_bytes)


def read_header(path: Path) -> Header:
    """Read and validate the header of the 3D or 4D volume at `path`.

    Raises:
        ScanError: The file is unreadable, truncated or too large, has an invalid affine, or is not
            a real-valued volume or time series.
    """
    image = load_image(path)
    _require_volume(path, image)
    layout = build_layout(path, image)
    require_complete_file(layout)
    if layout.frames > 1:
        require_time_axis(path, image)
    space_unit, time_unit = _read_units(image.header)
    affine = _read_affine_mm(path, image, space_unit)
    tr = (
        float(image.header.get_zooms()[3]) * _SECONDS_PER_UNIT.get(time_unit, 1)
        if layout.frames > 1
        else None
    )
    warning = _get_orientation_warning(image.header)
    return Header(**vars(layout), affine=affine, tr=normalize_tr(tr), warning=warning)
