"""Attach the cohorts of extra modalities to the first modality's."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuvae.cohort.exclusions import Exclusion, ExclusionReason
from gpuvae.cohort.modalities import pair_scans
from gpuvae.cohort.surface_header import SurfaceHeader
from gpuvae.config.recipe import MAX_MODALITIES
from gpuvae.errors import CohortError, format_truncated_list

if TYPE_CHECKING:  # it imports this module
    from gpuvae.cohort.cohort import Cohort, Scan

log = logging.getLogger(__name__)


def _subset_cohort(cohort: "Cohort", scans: Sequence["Scan"]) -> "Cohort":
    """Return `cohort` restricted to `scans` and the table rows of their participants."""
    table = cohort.table[cohort.table["participant_id"].isin({scan.person for scan in scans})]
    return replace(cohort, scans=tuple(scans), table=table.reset_index(drop=True))


def join_modalities(primary: "Cohort", extra_cohorts: list["Cohort"]) -> "Cohort":
    """Attach `extra_cohorts` to `primary`, keeping only the visits that have every modality."""
    path_counts = Counter(
        scan.path for modality in (primary, *extra_cohorts) for scan in modality.scans
    )
    if duplicates := [path.name for path, count in path_counts.items() if count > 1]:
        raise CohortError(
            f"More than one --pattern matches {format_truncated_list(duplicates, 3)}. Narrow them."
        )
    if series_names := [
        s.path.name for extra in extra_cohorts for s in extra.scans if s.header.frames > 1
    ]:
        raise CohortError(
            f"Only the first --pattern may select 4D scans, such as {series_names[0]}."
        )
    pairings = [pair_scans(primary.scans, extra.scans) for extra in extra_cohorts]
    complete_indices = [
        index
        for index in range(len(primary.scans))
        if all(pairing[index] is not None for pairing in pairings)
    ]
    if not complete_indices:
        raise CohortError("No participant has an image of every --pattern in the same session.")
    extra_modalities = []
    for extra, paired_indices in zip(extra_cohorts, pairings, strict=True):
        used_indices = {paired_indices[index] for index in complete_indices}
        scans = [scan for index, scan in enumerate(extra.scans) if index in used_indices]
        extra_modalities.append(replace(_subset_cohort(extra, scans), exclusions=(), problems=()))
    cohort = _subset_cohort(primary, [primary.scans[index] for index in complete_indices])
    incomplete_scans = sorted(
        set(primary.scans).difference(cohort.scans), key=lambda scan: scan.path
    )
    if incomplete_scans:
        log.warning(
            "Excluded scans with a missing modality: %s.",
            format_truncated_list(s.path.name for s in incomplete_scans),
        )
    return replace(
        cohort,
        exclusions=primary.exclusions
        + tuple(
            Exclusion.from_reason(scan.path, ExclusionReason.MISSING_MODALITY)
            for scan in incomplete_scans
        ),
        problems=tuple(
            problem for modality in (primary, *extra_cohorts) for problem in modality.problems
        ),
        extra_modalities=tuple(extra_modalities),
    )


def _count_maps(headers: Sequence[SurfaceHeader], max_count: int) -> int:
    """Return how many maps each of the files of `headers` holds, or 1 if there is no file.

    Raises:
        CohortError: The counts differ, or exceed `max_count`.
    """
    examples = {header.map_count: header.files[0] for header in headers}
    if len(examples) > 1:
        counts = format_truncated_list(f"{n} in {path.name}" for n, path in examples.items())
        raise CohortError(
            f"The files hold different numbers of maps: {counts}. Give each the same maps, in the "
            "same order."
        )
    for count, path in examples.items():
        if count > max_count:
            raise CohortError(
                f"{path}: holds {count} maps. Each is a modality, and at most {max_count} fit. "
                "Select some with `wb_command -cifti-merge` or `-metric-merge`. If they are time "
                "points, save them as a dtseries or func.gii file."
            )
    return max(examples, default=1)


def split_maps(cohort: "Cohort") -> "Cohort":
    """Return `cohort` with a modality for each map of its files, as a dscalar may hold several."""
    modalities = []
    spare_count = MAX_MODALITIES - 1 - len(cohort.extra_modalities)
    for modality in (cohort, *cohort.extra_modalities):
        modalities.append(modality)
        headers = [scan.surface_header for scan in modality.scans if scan.is_surface]
        for index in range(1, _count_maps(headers, 1 + spare_count)):
            spare_count -= 1
            scans = tuple(
                replace(scan, header=replace(scan.surface_header, map_index=index))
                for scan in modality.scans
            )
            modalities.append(
                replace(modality, scans=scans, exclusions=(), problems=(), extra_modalities=())
            )
    return replace(cohort, extra_modalities=tuple(modalities[1:]))
