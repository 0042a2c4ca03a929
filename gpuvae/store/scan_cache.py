"""A directory with the preparation that depends on one scan alone, which separate jobs can write.

A T1 scan's entry is its registered image, and a series' entry is its cleaned frames. A store
prepares any scan whose entry is missing or invalid, so the cache changes only how long that takes.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpuvae import io
from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.paths import get_stem
from gpuvae.config.recipe import Recipe
from gpuvae.errors import ScanFileError, format_truncated_list
from gpuvae.runtime.resources import get_core_count
from gpuvae.store import cleaned_series, registered_scans
from gpuvae.store.cleaned_series import NOT_PROCESSED, SeriesInputs
from gpuvae.store.cleaning import CleanedScan
from gpuvae.store.frame_selection import FrameSelection, select_frames
from gpuvae.store.space import Space

log = logging.getLogger(__name__)

SERIES_SUFFIX = ".safetensors"
_REPLACED_NAME_PARTS = re.compile(r"_(space|res|desc)-[^_]+|_T1w$")

# Returns a scan's cleaned values and the digest of its source frames, or None without an entry.
type SeriesLoader = Callable[[Scan], tuple[CleanedScan, str] | None]


def _log_reuse(reasons: Mapping[Scan, str]) -> None:
    """Log how many entries are reused. `reasons` says why each scan's is not, or is ""."""
    scans_by_reason = defaultdict(list)
    for scan, reason in reasons.items():
        scans_by_reason[reason].append(scan)
    if reused := scans_by_reason.pop("", None):
        log.info("Reusing the participant level's output for %d scans.", len(reused))
    for reason, scans in scans_by_reason.items():
        participant_ids = format_truncated_list(dict.fromkeys(scan.person for scan in scans))
        log.warning("Processing %d scans now (%s): %s.", len(scans), reason, participant_ids)


def select_usable_frames(scan: Scan, recipe: Recipe) -> FrameSelection | None:
    """Return `select_frames` of `scan`, or None if its motion exceeds `clean.max_mean_fd`."""
    selection = select_frames(scan, recipe.prepare, recipe.clean)
    return None if recipe.clean.is_motion_excessive(selection.mean_fd) else selection


def _is_excluded(scan: Scan, recipe: Recipe) -> bool:
    """Return whether the confounds of `scan` exclude it, so that no level cleans its frames."""
    try:
        return select_usable_frames(scan, recipe) is None
    except ScanFileError:
        return True


@dataclass(frozen=True)
class ScanCache:
    """The entries in `directory` of the scans under `dataset_root`, whose layout it mirrors."""

    directory: Path
    dataset_root: Path

    def get_participant_directory(self, scan: Scan) -> Path:
        """Return the directory with every entry of the participant of `scan`."""
        return self.directory / f"sub-{io.make_safe_filename(scan.person.removeprefix('sub-'))}"

    def _get_entry_directory(self, scan: Scan) -> Path:
        parts = scan.path.parent.relative_to(self.dataset_root).parts
        subdirectories = parts[1:] if parts and parts[0].startswith("sub-") else parts
        return self.get_participant_directory(scan).joinpath(*subdirectories)

    def get_series_path(self, scan: Scan) -> Path:
        return self._get_entry_directory(scan) / (get_stem(scan.path) + SERIES_SUFFIX)

    def get_registered_path(self, scan: Scan) -> Path:
        stem = _REPLACED_NAME_PARTS.sub("", get_stem(scan.path))
        return self._get_entry_directory(scan) / (stem + registered_scans.IMAGE_SUFFIX)

    def copy_registrations(self, output_paths: Mapping[Scan, Path], voxel_mm: float) -> None:
        """Copy up-to-date entries to the `output_paths` that `register_files` would write.

        Args:
            voxel_mm: The size of the registered voxels.
        """
        reasons = {}
        for scan, output_path in output_paths.items():
            if registered_scans.find_saved_registration(scan, output_path, voxel_mm):
                continue
            path = self.get_registered_path(scan)
            if entry := registered_scans.find_saved_registration(scan, path, voxel_mm):
                registered_scans.copy_registration(entry, output_path)
                reasons[scan] = ""
            elif path.exists():
                reasons[scan] = (
                    "the scan, prepare.register_mm or gpuvae changed after the participant level"
                )
            else:
                reasons[scan] = NOT_PROCESSED
        _log_reuse(reasons)

    def build_series_loader(
        self, scans: Sequence[Scan], space: Space, recipe: Recipe
    ) -> SeriesLoader:
        """Log which series of `scans` have valid entries, and return a loader of those entries.

        Every rank must call this.

        Args:
            space: The store's grid and mask.
        """
        from gpuvae.runtime import distributed  # it imports torch

        series = [scan for scan in scans if scan.header.frames > 1]

        def inspect_entry(scan: Scan) -> SeriesInputs | str:
            return cleaned_series.inspect_entry(self.get_series_path(scan), scan, space, recipe)

        def inspect_entries() -> list[SeriesInputs | str]:
            with ThreadPoolExecutor(get_core_count()) as pool:  # a copied dataset is hashed
                results = list(pool.map(inspect_entry, series))
            reasons = zip(series, (r if isinstance(r, str) else "" for r in results), strict=True)
            _log_reuse({s: r for s, r in reasons if not (r and _is_excluded(s, recipe))})
            return results

        inspected = dict(zip(series, distributed.run_on_rank_zero(inspect_entries), strict=True))

        def load_series(scan: Scan) -> tuple[CleanedScan, str] | None:
            if not isinstance(inputs := inspected.get(scan), SeriesInputs):
                return None
            path = self.get_series_path(scan)
            if not (entry := cleaned_series.load_entry(path, inputs, space)):
                log.warning("%s is damaged or has changed, so its scan is processed now.", path)
            return entry

        return load_series
