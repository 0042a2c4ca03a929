"""The metadata of a store's scans and participants."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field

from gpuvae import io
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.id_matching import match_ids
from gpuvae.cohort.origin import TableSource
from gpuvae.config.recipe import Recipe
from gpuvae.errors import CohortError, format_truncated_list
from gpuvae.store.nifti_reader import FIRST_FRAME_DIGEST_LENGTH


@dataclass(frozen=True)
class StoredScan:
    """One scan's location in the store's matrices, and its statistics. Field names are saved."""

    path: Path
    person: str  # the participant id
    row: int  # in `means` and `deviations`
    start: int  # its first row in `frames`
    frames: int  # the stored frame count
    tr: float | None  # seconds between stored frames
    mean_fd: float | None
    low: float  # the minimum cleaned value
    high: float  # the maximum
    non_finite_voxels: int
    constant_voxels: int
    content: str  # a digest of the voxels in the file
    checksum: int  # CRC-32 of the stored rows
    visit: int | None = None  # the index of its session among the participant's, if known
    session: str = ""
    grid: str = ""  # a digest of the source file's grid
    coverage: float | None = None  # the fraction of the cohort's brain that it covers
    was_regressed: bool = False  # whether fMRIPrep's confounds were regressed out
    is_flat: bool = False  # a series whose mean image has no contrast
    # By name, such as "smoothness" or "lesion volume". None until `measure_scans` has run.
    measurements: dict[str, float] | None = field(default=None, hash=False)
    duplicate_set: int | None = None  # shared by participants whose scans are near-identical
    outside_mask_fraction: float | None = None  # of a sparse map's foreground

    @property
    def first_frame_digest(self) -> str:
        return self.content[:FIRST_FRAME_DIGEST_LENGTH]

    @property
    def is_blank(self) -> bool:
        """Whether all values are equal. Blank maps are identical without being duplicates."""
        return self.low == self.high


class _SavedTable(BaseModel):
    """A text table, with None for its missing cells."""

    columns: list[str]
    data: list[list[str | None]]


class SavedScanMetadata(BaseModel):
    """The form of `ScanMetadata` that a manifest saves, under the key `roster`."""

    model_config = ConfigDict(serialize_by_alias=True)

    root: str
    scans: tuple[StoredScan, ...]
    table: _SavedTable = Field(alias="visits")
    origin: TableSource | None


@dataclass(frozen=True, eq=False)
class ScanMetadata:
    """A store's scans and participants table. Latents include it, so probing needs no store."""

    root: str
    scans: tuple[StoredScan, ...]
    table: pd.DataFrame  # text, as Cohort.table
    origin: TableSource | None = None

    @cached_property
    def people(self) -> list[str]:
        """The sorted participant ids."""
        return sorted({scan.person for scan in self.scans})

    @property
    def is_series(self) -> bool:
        return all(scan.frames > 1 for scan in self.scans)

    @property
    def is_measured(self) -> bool:
        """Whether every scan has `measurements`. Opening a store adds any that are missing."""
        return all(scan.measurements is not None for scan in self.scans)

    @property
    def was_regressed(self) -> bool:
        """Whether confounds were regressed out of any scan."""
        return any(scan.was_regressed for scan in self.scans)

    @cached_property
    def scan_table(self) -> pd.DataFrame:
        """The result of `build_scan_table`. Blank maps, not being duplicates, have no `content`."""
        table = build_scan_table(map(vars, self.scans))
        is_blank = np.array([scan.is_blank for scan in self.scans])
        return table.assign(content=table["content"].mask(is_blank))

    def build_design(self, recipe: Recipe) -> StudyDesign:
        """Return the study design, with the measurements of the voxels."""
        return StudyDesign(self.table, self.scan_table, recipe)

    def get_scan_indices(self, participant_ids: Iterable[str]) -> np.ndarray:
        """Return the indices in `scans` of the scans of `participant_ids`."""
        requested_ids = set(participant_ids)
        return np.flatnonzero([scan.person in requested_ids for scan in self.scans])

    def resolve_participant_ids(self, labels: Iterable[object]) -> list[str]:
        """Return the sorted ids that match `labels`, or raise `CohortError` if one has no match."""
        names = [str(label) for label in labels]
        matches = match_ids(names, self.people)
        if unknown_ids := [name for name in names if name not in matches]:
            raise CohortError(
                f"The store has no scan for the participants {format_truncated_list(unknown_ids)}."
            )
        return sorted(set(matches.values()))

    def find_exact_duplicates(self) -> list[list[str]]:
        """Return each group of participant ids that have a scan with identical voxel data."""
        ids_by_content = defaultdict(set)
        for scan in (scan for scan in self.scans if not scan.is_blank):
            ids_by_content[scan.content].add(scan.person)
        return [
            sorted(participant_ids)
            for participant_ids in ids_by_content.values()
            if len(participant_ids) > 1
        ]

    def compute_identity_hashes(self) -> dict[str, set[str]]:
        """Return each participant's hashes, which distinguish equal ids in different datasets.

        They are a hash of the id with the dataset root, and the digest of each non-blank scan.
        """
        hashes = {
            participant_id: {io.compute_fingerprint(participant_id, self.root)}
            for participant_id in self.people
        }
        for scan in (scan for scan in self.scans if not scan.is_blank):
            hashes[scan.person].add(scan.content)
        return hashes

    def to_saved(self) -> SavedScanMetadata:
        """Return the form that a manifest saves."""
        cells = self.table.astype(object).where(self.table.notna(), None)
        table = _SavedTable(columns=list(cells.columns), data=cells.to_numpy().tolist())
        return SavedScanMetadata(root=self.root, scans=self.scans, visits=table, origin=self.origin)

    @classmethod
    def from_saved(cls, saved: SavedScanMetadata) -> "ScanMetadata":
        """Restore the result of `to_saved`."""
        table = pd.DataFrame(saved.table.data, columns=saved.table.columns)
        return cls(saved.root, saved.scans, table.astype("string"), saved.origin)
