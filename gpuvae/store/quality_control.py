"""Compute the mask, infer the intensity type and reject scans, from each scan's first frames.

Brain regions that a scan does not cover are treated as missing, never as measured zeros.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from isal import isal_zlib

from gpuvae.cohort.cohort import Scan
from gpuvae.config.recipe import IntensityType, Recipe
from gpuvae.errors import FileProblem, ScanError, ScanFileError, format_truncated_list
from gpuvae.store import intensity_types, masking
from gpuvae.store.grid import Grid
from gpuvae.store.intensity_types import IntensitySummary
from gpuvae.store.parallel import map_scans
from gpuvae.store.plan import StorePlan
from gpuvae.store.space import Space, SurfaceSpace, build_space
from gpuvae.store.surface_inspection import SurfaceInspector, log_unmasked_wall
from gpuvae.store.volume_inspection import VolumeInspector

log = logging.getLogger(__name__)

MAX_MISSING_FRACTION = 0.25  # of the cohort's brain
MAX_MISSING_MODEL_MASK_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class QualityControlResult:
    """The space and intensity type of a store, and the findings for each scan."""

    space: Space
    intensity_type: IntensityType
    rejected: dict[Scan, FileProblem]
    coverage: dict[Scan, float]  # the fraction of the brain that each scan covers
    # For sparse maps, the proportion of each scan's foreground that lies outside the mask.
    outside_mask_fraction: dict[Scan, float] = field(default_factory=dict)


class Inspector(Protocol):
    """The steps of quality control that depend on the geometry of one grid."""

    misregistration_hint: str
    missing_description: str  # of the elements that `build_missing_detector` finds
    min_covered_fraction: float  # of the mask, that every scan must cover

    def count_inspected_frames(self, scan: Scan) -> int:
        """Return the number of frames of `scan` that `compute_foreground` uses."""

    def compute_foreground(self, scan: Scan) -> tuple[np.ndarray, IntensitySummary]:
        """Return the foreground and where there is data, (2, n_grid_elements), and a summary."""

    def infer_intensity_type(
        self, summaries: Mapping[Scan, IntensitySummary], median_dice: float
    ) -> IntensityType:
        """Return "scanner", "measured" or "sparse", as `intensity_types.infer_intensity_type`."""

    def describe_misregistration(self, foreground: np.ndarray, brain: Space) -> str:
        """Return why the flat `foreground` is misaligned with `brain`, or "" if it is aligned."""

    def build_missing_detector(self, brain: Space) -> Callable[[Scan, np.ndarray], np.ndarray]:
        """Return a function from a scan and its flat data mask to the part of `brain` it lacks."""

    def read_mask(self, path: Path) -> np.ndarray:
        """Return the mask file `path` as flat booleans on the grid."""


class _Foregrounds:
    """Every scan's foreground and nonzero masks on the full grid, compressed to fit in memory."""

    def __init__(self, plan: StorePlan, inspector: Inspector) -> None:
        self._inspector = inspector
        self.unmasked_space = masking.build_unmasked_space(plan.grid)

        def inspect_scan(scan: Scan) -> tuple[bytes, IntensitySummary]:
            masks, summary = inspector.compute_foreground(scan)
            return isal_zlib.compress(np.packbits(masks).data), summary

        row_bytes = 4 * self.unmasked_space.n_voxels
        results = map_scans(
            plan.scans, inspect_scan, "mask", inspector.count_inspected_frames, row_bytes
        )
        self.rejected = {
            scan: result for scan, result in results.items() if isinstance(result, FileProblem)
        }
        self._results = {
            scan: result for scan, result in results.items() if not isinstance(result, FileProblem)
        }
        self.summaries = {scan: summary for scan, (_, summary) in self._results.items()}

    def _iter_masks(self) -> Iterator[tuple[Scan, np.ndarray]]:
        """Yield each scan that is not rejected, with its foreground and nonzero masks (2, n)."""
        for scan, (packed, _) in self._results.items():
            if scan not in self.rejected:
                bits = np.frombuffer(isal_zlib.decompress(packed), np.uint8)
                masks = np.unpackbits(bits, count=2 * self.unmasked_space.n_voxels).view(bool)
                yield scan, masks.reshape(2, -1)

    def __iter__(self) -> Iterator[tuple[Scan, np.ndarray]]:
        return ((scan, masks[0]) for scan, masks in self._iter_masks())

    def compute_coverage(
        self, brain: Space, max_missing_fraction: float
    ) -> tuple[Space, dict[Scan, float]]:
        """Return `brain` without the voxels that any scan misses, and each scan's coverage.

        Scans that miss more than `max_missing_fraction` of `brain` are rejected instead.
        """
        detect_missing = self._inspector.build_missing_detector(brain)
        covered_mask = brain.mask.copy()
        coverage = {}
        for scan, (_, has_data) in self._iter_masks():
            is_series = scan.header.frames > 1
            is_missing = detect_missing(scan, has_data)
            missing_fraction = np.count_nonzero(is_missing) / brain.n_voxels
            if missing_fraction > max_missing_fraction:
                self.rejected[scan] = FileProblem(
                    scan.path,
                    f"lacks {missing_fraction:.0%} of the brain, "
                    f"{self._inspector.missing_description}. "
                    "Exclude it, or use a prepare.mask that every scan covers.",
                )
                continue
            covered_mask &= ~is_missing
            # A masked series' blank edge voxels stay in the mask, but coverage can be adjusted for.
            blank_fraction = np.count_nonzero(brain.mask.ravel() & ~has_data) / brain.n_voxels
            coverage[scan] = float(
                1 - max(missing_fraction, blank_fraction) if is_series else 1 - missing_fraction
            )
        return build_space(brain.grid, covered_mask), coverage

    def build_consensus_space(self, min_fraction: float) -> Space:
        """Return the voxels in the foreground of `min_fraction` of the scans (at least one)."""
        scan_counts = np.zeros(self.unmasked_space.n_voxels, dtype=np.int32)
        for _, foreground in self:
            scan_counts += foreground
        min_count = min_fraction * len(self._results.keys() - self.rejected.keys())
        mask = scan_counts >= min(max(min_count, 1), int(scan_counts.max()))
        return build_space(self.unmasked_space.grid, mask)


def _load_custom_mask(path: Path, plan: StorePlan, inspector: Inspector) -> Space:
    """Return the space of the mask file `path`, resampled to the plan's grid."""
    mask = inspector.read_mask(path)
    if not mask.any():
        raise ScanFileError(path, "this mask is empty within the scans' field of view.")
    return build_space(plan.grid, mask)


def run_quality_control(
    plan: StorePlan, recipe: Recipe, reference_space: Space | None
) -> QualityControlResult:
    """Compute the store's mask and intensity type, and find the scans to reject.

    Args:
        reference_space: A model's or store's space to use instead of computing a mask.

    Raises:
        ScanError: If the mask is empty, or none of its voxels is covered by every scan.
    """
    settings = recipe.prepare
    inspector: Inspector = (
        VolumeInspector(plan.grid, plan.scans)
        if isinstance(plan.grid, Grid)
        else SurfaceInspector(plan.grid)
    )
    foregrounds = _Foregrounds(plan, inspector)
    intensity_type = settings.values
    if intensity_type == "auto":
        majority_space = foregrounds.build_consensus_space(0.5)
        dice_scores = [
            masking.compute_dice(foreground, majority_space)
            for _, foreground in foregrounds
            if foreground.any()
        ]
        intensity_type = inspector.infer_intensity_type(
            foregrounds.summaries, float(np.median(dice_scores or [0]))
        )
    if intensity_type != "sparse":  # a blank sparse map is a participant with no lesion
        blank_scans = (
            scan
            for scan, summary in foregrounds.summaries.items()
            if not summary.foreground_fraction
        )
        cause = "blank within the cohort's grid. Replace it."
        foregrounds.rejected |= {scan: FileProblem(scan.path, cause) for scan in blank_scans}
    # A model's space decides, so that new masks are scaled as its training masks were.
    is_binary = (
        reference_space.is_binary
        if reference_space
        else intensity_type == "sparse" and intensity_types.are_binary(foregrounds.summaries)
    )
    if intensity_type in intensity_types.UNNORMALIZED_INTENSITY_TYPES:
        foregrounds.rejected |= intensity_types.find_scale_outliers(
            foregrounds.summaries, is_binary
        )
    if settings.check_space and intensity_type != "sparse":
        brain = (
            reference_space
            if reference_space and settings.mask == "auto"
            else foregrounds.build_consensus_space(0.5)
        )
        reasons = {
            scan: inspector.describe_misregistration(foreground, brain)
            for scan, foreground in foregrounds
        }
        foregrounds.rejected |= {
            scan: FileProblem(scan.path, f"{reason}. {inspector.misregistration_hint}")
            for scan, reason in reasons.items()
            if reason
        }
    if reference_space:
        space = reference_space
    elif settings.mask == "auto":
        space = foregrounds.build_consensus_space(0 if intensity_type == "sparse" else 0.5)
    elif settings.mask == "none":
        space = foregrounds.unmasked_space
    else:
        space = _load_custom_mask(Path(settings.mask), plan, inspector)
    if intensity_type == "sparse":  # a map may be cropped to its lesion
        is_outside = ~space.mask.ravel()
        fractions = {
            scan: float(is_outside[mask].mean()) for scan, mask in foregrounds if mask.any()
        }
        return QualityControlResult(
            replace(space, is_binary=is_binary), intensity_type, foregrounds.rejected, {}, fractions
        )
    if settings.mask == "none":
        return QualityControlResult(
            space,
            intensity_type,
            foregrounds.rejected,
            foregrounds.compute_coverage(foregrounds.build_consensus_space(0.5), 1)[1],
        )
    covered_space, coverage = foregrounds.compute_coverage(
        space, MAX_MISSING_MODEL_MASK_FRACTION if reference_space else MAX_MISSING_FRACTION
    )
    if not covered_space.n_voxels and not inspector.min_covered_fraction:
        raise ScanError("No voxel of the mask is covered by every scan. Exclude some scans.")
    if (
        not reference_space
        and covered_space.n_voxels < inspector.min_covered_fraction * space.n_voxels
    ):
        raise ScanError(
            f"Only {covered_space.n_voxels / space.n_voxels:.0%} of the mask has data in every "
            "scan. Exclude some scans, or if zero is a measured value, set prepare.values=sparse."
        )
    if not reference_space and isinstance(covered_space, SurfaceSpace):
        log_unmasked_wall(covered_space)
    if names := [s.path.name for s in coverage if coverage[s] < 1 - MAX_MISSING_FRACTION]:
        log.warning(
            "These scans have no data in over %.0f%% of the mask. Consider --exclude: %s.",
            100 * MAX_MISSING_FRACTION,
            format_truncated_list(names),
        )
    if not reference_space and covered_space.n_voxels < space.n_voxels:
        omitted_fraction = 1 - covered_space.n_voxels / space.n_voxels
        log.warning(
            "Some scans do not cover %.1f%% of the brain, so the mask omits it.",
            100 * omitted_fraction,
        )
    return QualityControlResult(
        reference_space or covered_space, intensity_type, foregrounds.rejected, coverage
    )
