"""Resolve `--participant-label` against a cohort."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuvae.cohort.cohort import Cohort, Scan
from gpuvae.cohort.exclusions import ExclusionReason
from gpuvae.cohort.id_matching import match_ids
from gpuvae.cohort.paths import parse_entities
from gpuvae.errors import CohortError, FileProblem, format_truncated_list

log = logging.getLogger(__name__)


def _get_subject(path: Path, default: str = "") -> str:
    """Return the `sub-` entity in the name of `path`, or else `default`."""
    label = parse_entities(path).get("sub")
    return f"sub-{label}" if label else default


@dataclass(frozen=True)
class ParticipantSelection:
    """The usable scans of the selected participants, and the ids of all other participants."""

    scans: list[Scan]
    other_ids: set[str]

    def includes_problem(self, problem: FileProblem | str) -> bool:
        """Return False if `problem` is in a file of another participant."""
        return isinstance(problem, str) or _get_subject(problem.path) not in self.other_ids


def select_participants(cohort: Cohort, labels: Sequence[str]) -> ParticipantSelection:
    """Select the participants with `labels`, with or without `sub-`, or all if there is none.

    A participant whom the cohort excludes is only logged, so that a job array can list everyone.

    Raises:
        CohortError: If a label is neither in the participants table nor in a scan's name.
    """
    if not labels:
        return ParticipantSelection(list(cohort.scans), set())
    subjects = {scan: _get_subject(scan.path, scan.person) for scan in cohort.scans}
    usable_or_unreadable = {*subjects.values(), *(_get_subject(p.path) for p in cohort.problems)}
    exclusions = {
        name if reason is ExclusionReason.NO_SCAN else _get_subject(Path(name)): message
        for name, message, reason in cohort.exclusions
    }
    known = sorted({*usable_or_unreadable, *exclusions} - {""})
    matches = match_ids(labels, known)
    if unknown := [label for label in labels if label not in matches]:
        raise CohortError(
            f"--participant-label {format_truncated_list(map(repr, unknown))} matches no "
            f"participant of {cohort.root}. There are: {format_truncated_list(known, 5)}."
        )
    selected = set(matches.values())
    for subject in sorted(selected - usable_or_unreadable):
        log.warning("%s is excluded: %s.", subject, exclusions[subject].rstrip("."))
    scans = [scan for scan, subject in subjects.items() if subject in selected]
    return ParticipantSelection(scans, usable_or_unreadable - selected - {""})
