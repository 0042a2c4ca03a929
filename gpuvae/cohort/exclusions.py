"""Record which scans and participants are excluded from a study, and why."""

from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from gpuvae.errors import FileProblem


class ExclusionReason(StrEnum):
    """The category of an exclusion. Manifests save the values."""

    NO_TABLE_ROW = auto()
    NO_SESSION_ROW = auto()
    NO_SCAN = auto()
    EXCLUDED_ID = auto()
    NOT_SELECTED = auto()
    CONCATENATION = auto()
    COPY = auto()
    MISSING_MODALITY = auto()
    MOTION = auto()
    UNUSABLE = auto()


# For reports, which are shared, so they identify no scan or participant.
REASON_LABELS = {
    ExclusionReason.NO_TABLE_ROW: "no row in the participants table",
    ExclusionReason.NO_SESSION_ROW: "no row for this session",
    ExclusionReason.NO_SCAN: "no scan",
    ExclusionReason.EXCLUDED_ID: "excluded by id",
    ExclusionReason.NOT_SELECTED: "outside the selection",
    ExclusionReason.CONCATENATION: "a concatenation of runs that are used",
    ExclusionReason.COPY: "a copy of another of this participant's scans",
    ExclusionReason.MISSING_MODALITY: "missing modality",
    ExclusionReason.MOTION: "too much head motion",
    ExclusionReason.UNUSABLE: "a scan that cannot be used",
}


class Exclusion(NamedTuple):
    """An excluded scan or participant. Manifests save it as an array, under `left_out`."""

    name: str  # the scan's path, or the participant id
    message: str  # for left_out.tsv; it may contain paths and measurements
    reason: ExclusionReason

    @classmethod
    def from_reason(cls, name: Path | str, reason: ExclusionReason) -> "Exclusion":
        """Return the exclusion of the scan or participant `name`, with the label of `reason`."""
        return cls(str(name), REASON_LABELS[reason], reason)

    @classmethod
    def from_problem(cls, scan_path: Path, problem: FileProblem) -> "Exclusion":
        """Return the exclusion of a scan that has a `problem`, in its own file or a sidecar."""
        return cls(str(scan_path), str(problem), ExclusionReason.UNUSABLE)
