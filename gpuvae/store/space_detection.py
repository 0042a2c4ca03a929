"""Decide whether a cohort consists of T1 scans that are not in one space."""

import re
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

import numpy as np
import scipy  # imports each subpackage on first use

from gpuvae.cohort.cohort import Cohort, Scan
from gpuvae.cohort.paths import get_stem
from gpuvae.config.recipe import PrepareSettings
from gpuvae.errors import RecipeError, ScanFileError
from gpuvae.indexing import sample_evenly
from gpuvae.store.grid import Grid, check_for_native_space, get_canonical_grids
from gpuvae.store.intensity_types import is_named_as_measure
from gpuvae.store.nifti_reader import read_masked_frames
from gpuvae.store.space import VolumeSpace

_T1_NAME = re.compile(r"(?<![a-z])(t1w?|mp2?rage|spgr)(?![a-z0-9])", re.IGNORECASE)
_OTHER_NAME = re.compile(
    r"(?<![a-z])(t2(w|star|starw)?|flair|pdw?|bold|dwi|adc|pet|asl|swi|ct|mask|dseg)(?![a-z0-9])",
    re.IGNORECASE,
)
_MIN_EXTENT_MM = 100  # of a grid that can hold a human brain
_MAX_VOXEL_MM = 5  # the geometric mean of the three axes
_MIN_SLICES = 16
_MIN_PARTICIPANTS = 3
_SAMPLE_SIZE = 8
_SAMPLE_VOXEL_MM = 4
_DETAIL_SIGMAS_MM = (2, 8)
_MIN_FOREGROUND_FRACTION = 0.04
_MAX_NEGATIVE_FRACTION = 0.1
_MAX_CONSTANT_FRACTION = 0.5
_MIN_SIMILARITY = 0.35


class RegistrationNeed(Enum):
    """What the settings, file names and headers say about registration."""

    NONE = auto()
    UNDECIDED = auto()  # only the voxels can show it
    REQUIRED = auto()


def _get_name(scan: Scan) -> str:
    """Return the file's stem without the participant id, which may spell a modality by chance."""
    return get_stem(scan.path).replace(scan.person, "")


def can_hold_brain(grid: Grid) -> bool:
    """Return whether `grid` is large and fine enough for a human brain to be registered."""
    is_fine = grid.voxel_mm.prod() <= _MAX_VOXEL_MM**3
    return bool(is_fine and grid.extent_mm >= _MIN_EXTENT_MM and min(grid.shape) >= _MIN_SLICES)


def may_be_t1(scan: Scan) -> bool:
    """Return whether the header and file name of `scan` allow it to be a T1 scan of a brain."""
    return (
        not scan.is_surface
        and scan.header.frames == 1
        and can_hold_brain(Grid.from_header(scan.volume_header))
        and not is_named_as_measure(scan)
        and not _OTHER_NAME.search(_get_name(scan))
    )


def _has_individual_lattices(scans: Sequence[Scan]) -> bool:
    """Return whether most participants' voxel centres lie on a lattice of their own.

    Registered scans share one, however they are cropped.
    """
    grids = get_canonical_grids(list({scan.person: scan for scan in scans}.values()))
    lattices = {
        (
            *grid.affine[:3, :3].round(2).ravel(),
            *(np.linalg.inv(grid.affine)[:3, 3].round(2) % 1).round(2),
        )
        for grid in set(grids)
    }
    return len(grids) >= _MIN_PARTICIPANTS and 2 * len(lattices) > len(grids) + 1


def assess_registration_need(cohort: Cohort, settings: PrepareSettings) -> RegistrationNeed:
    """Decide from `settings`, file names and headers whether to register `cohort`.

    Raises:
        RecipeError: If `prepare.register=affine` does not apply to these scans.
    """
    scans = cohort.scans
    if any(scan.is_surface for scan in scans):
        return RegistrationNeed.NONE
    is_supported = not cohort.extra_modalities and settings.values in ("auto", "scanner")
    if settings.registration == "affine":
        if not is_supported or all(scan.header.frames > 1 for scan in scans):
            raise RecipeError(
                "Registration (prepare.register=affine) takes 3D T1 scans in scanner units, with "
                "no further modality."
            )
        return RegistrationNeed.REQUIRED
    is_enabled = settings.registration == "auto" and settings.check_space
    if not (is_enabled and is_supported and 2 * sum(map(may_be_t1, scans)) > len(scans)):
        return RegistrationNeed.NONE
    has_t1_names = all(_T1_NAME.search(_get_name(scan)) for scan in scans)
    if check_for_native_space(scans) or (has_t1_names and _has_individual_lattices(scans)):
        return RegistrationNeed.REQUIRED
    return RegistrationNeed.UNDECIDED


def sample_scans(scans: Sequence[Scan], count: int) -> list[Scan]:
    """Return one scan each of up to `count` participants, evenly spaced."""
    candidates = list({scan.person: scan for scan in scans}.values())
    return [candidates[index] for index in sample_evenly(np.arange(len(candidates)), count)]


def measure_similarity(scans: Sequence[Scan], grid: Grid) -> float | None:
    """Return the median correlation of fine detail between pairs of sampled `scans` on `grid`.

    Returns:
        None if too few scans are readable, or one is a binary, sparse or signed map.
    """
    from gpuvae.store.resampling import ResamplerCache  # slow to import

    grid = grid.downsample_to(_SAMPLE_VOXEL_MM)
    resamplers = ResamplerCache(VolumeSpace(grid, np.ones(grid.shape, bool)))
    details = []
    for scan in sample_scans(scans, _SAMPLE_SIZE):
        with suppress(ScanFileError):  # `prepare` reports it
            rows = read_masked_frames(scan.volume_header, resamplers(scan.volume_header), 1)[0]
            volume = np.nan_to_num(rows.astype(np.float32), posinf=0, neginf=0).reshape(grid.shape)
            if not volume.any():
                continue
            bright = volume[np.abs(volume) > np.abs(volume).mean()]
            is_map = len(bright) < _MIN_FOREGROUND_FRACTION * volume.size
            if is_map or (bright < 0).mean() > _MAX_NEGATIVE_FRACTION:
                return None
            if (bright == bright.max()).mean() > _MAX_CONSTANT_FRACTION:  # a binary mask
                return None
            fine, coarse = (
                scipy.ndimage.gaussian_filter(volume, sigma / grid.voxel_mm, truncate=2.5)
                for sigma in _DETAIL_SIGMAS_MM
            )
            details.append((fine - coarse).ravel())
    if len(details) < 2:
        return None
    unit = np.array(details) / np.maximum(np.linalg.norm(details, axis=1, keepdims=True), 1e-30)
    return float(np.median((unit @ unit.T)[np.triu_indices(len(unit), 1)]))


def are_unaligned(scans: Sequence[Scan], grid: Grid) -> bool:
    """Return whether the voxels of a sample of `scans` show dense images in different positions."""
    similarity = measure_similarity(scans, grid)
    return similarity is not None and similarity < _MIN_SIMILARITY
