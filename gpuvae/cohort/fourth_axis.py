"""Detect 4D files whose fourth axis is not time."""

import math
import re
from pathlib import Path
from typing import Any

import nibabel as nib

from gpuvae.cohort.paths import get_stem
from gpuvae.errors import ScanFileError

_STATISTIC_INTENTS = range(2, 25)
# Labels, matrices, vectors and colours, then FSL's deformation fields and their coefficients.
_COMPONENT_INTENTS = {*range(1002, 1012), *range(2003, 2019)}
_AFNI_EXTENSION_CODE = 4
_AFNI_STATISTICS = re.compile(rb'BRICK_STAT(SYM|AUX)|"BRICK_LABS"[^<]*(Coef|[TF]stat|Zscr)')
_FSL_STACKS = re.compile(r"all_(FA|MD)|GM_(mod_)?merg|melodic_IC|dr_stage2")
_VECTOR_FIELD_NAME = re.compile(r"warp|field|xfm|disp|deform|^i?y_|_v[123]$", re.IGNORECASE)
_DIFFUSION_NAME = re.compile(r"(?<![^_.])(dwi|dwimap|dti|dmri)(?![^_.])", re.IGNORECASE)
_FUNCTIONAL_NAME = re.compile(r"bold|fmri|func", re.IGNORECASE)


def _is_diffusion(path: Path, volume_count: int) -> bool:
    """Return whether the name of `path`, or a table of b-values beside it, denotes diffusion."""
    stem = get_stem(path)
    if _FUNCTIONAL_NAME.search(stem):
        return False
    tables = (path.with_name(name) for name in (f"{stem}.bval", f"{stem}.bvals", "bvals"))
    return bool(_DIFFUSION_NAME.search(stem)) or any(
        table.is_file() and len(table.read_bytes().split()) == volume_count for table in tables
    )


def require_time_axis(path: Path, image: Any) -> None:
    """Check that nothing marks the volumes of a nibabel `image` as other than time points.

    Raises:
        ScanError: The file at `path` holds statistics, stacked participants, the components of a
            vector field, or diffusion data.
    """
    is_nifti = isinstance(image.header, nib.Nifti1Header)
    intent = int(image.header["intent_code"]) if is_nifti else 0
    shape = tuple(map(int, image.shape))
    if intent in _STATISTIC_INTENTS or any(
        extension.get_code() == _AFNI_EXTENSION_CODE and _AFNI_STATISTICS.search(extension.content)
        for extension in (image.header.extensions if is_nifti else ())
    ):
        raise ScanFileError(
            path,
            "a bucket of statistics, and not a time series. Save the one volume that you "
            "want as a 3D file, as `3dbucket` and nilearn's `index_img` do.",
        )
    if _FSL_STACKS.match(path.name):
        raise ScanFileError(
            path,
            "FSL stacks participants or components in this 4D file, so it is not a time "
            "series. Split it into 3D files, as `fslsplit` does, and name each by its id.",
        )
    if (
        intent in _COMPONENT_INTENTS
        or shape[3:] == (1, 3)  # NIfTI's layout for a vector in each voxel
        or (shape[3:] == (3,) and _VECTOR_FIELD_NAME.search(get_stem(path)))
    ):
        raise ScanFileError(
            path,
            f"expected a time series, found a displacement field or another image of "
            f"components, with shape {shape}. Use a 3D map derived from it, such as the Jacobian "
            "determinant.",
        )
    if _is_diffusion(path, math.prod(shape[3:])):
        raise ScanFileError(
            path,
            f"expected a time series, found diffusion data with shape {shape}. Use a 3D "
            "map fitted to it, such as FA or MD.",
        )
