"""The overwrite rule for outputs, which is evaluated on the manifest while the lock is held.

Without `overwrite`, a command may replace a finished output only if it has most of the same scans,
recreates everything that was fitted there, and loses none of the user's edits. It deletes only the
files that the manifest lists.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from gpuvae import io
from gpuvae.cohort.cohort import Scan
from gpuvae.errors import OutputError, ScanError, format_truncated_list
from gpuvae.indexing import sample_evenly
from gpuvae.io import staging
from gpuvae.io.manifest import LockedDirectory
from gpuvae.io.output_record import OutputRecord
from gpuvae.store.metadata import StoredScan
from gpuvae.store.scan_reader import hash_first_frame

_MIN_RETAINED_FRACTION = 0.8  # of the finished output's participants
_COMPARED_PARTICIPANT_COUNT = 25
_HINT = "Choose another --out, or replace it with --overwrite."
_REDRAWN_PREFIX = "figures/"  # `report` draws there without changing the manifest


class DigestedScan(Protocol):
    """A scan whose voxels have been read. `person` is the participant id."""

    @property
    def person(self) -> str: ...
    @property
    def first_frame_digest(self) -> str: ...


@dataclass(frozen=True)
class OutputRequest:
    """What a command is about to write.

    Attributes:
        scans: Its input scans.
        products: Descriptions of results that only a command with the same description makes
            again, such as "a fitted norm". They appear in the error message.
        overwrite: Whether the user asked to replace any finished output.
    """

    scans: Sequence[Scan] | Sequence[StoredScan]
    products: Collection[str] = ()
    overwrite: bool = False

    def build_record(self, scans: Iterable[DigestedScan], tables: Iterable[Path]) -> OutputRecord:
        """Describe the finished output, which used `scans` and wrote `tables`."""
        digests: dict[str, list[str]] = {}
        for scan in scans:
            digests.setdefault(scan.person, []).append(scan.first_frame_digest)
        checksums = {path.name: _compute_checksum(path) for path in tables}
        return OutputRecord(
            scan_digests=digests, products=list(self.products), table_checksums=checksums
        )


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _measure_retained_fraction(record: OutputRecord, request: OutputRequest) -> float:
    """Estimate the fraction of recorded participants who have the same scan in `request`."""
    common_ids = sorted(record.scan_digests.keys() & {scan.person for scan in request.scans})
    compared_ids = set(sample_evenly(np.array(common_ids), _COMPARED_PARTICIPANT_COUNT).tolist())
    unchanged_ids = set()
    for scan in (scan for scan in request.scans if scan.person in compared_ids):
        with suppress(ScanError):  # `prepare` reports it
            digest = (
                hash_first_frame(scan.header) if isinstance(scan, Scan) else scan.first_frame_digest
            )
            if digest in record.scan_digests[scan.person]:
                unchanged_ids.add(scan.person)
    return (
        len(common_ids) / len(record.scan_digests) * len(unchanged_ids) / max(len(compared_ids), 1)
    )


def require_replaceable(
    output: Path, record: OutputRecord | None, request: OutputRequest, table_directory: Path
) -> None:
    """Apply the overwrite rule to the finished `output`, whose lock the caller holds.

    Args:
        output: The directory or file, for the error message.
        record: From its manifest, or None if that does not say what it was made from.
        request: What would replace it.
        table_directory: Where the record's tables are.

    Raises:
        OutputError: If replacing it would lose results and `request.overwrite` is false.
    """
    if request.overwrite:
        return
    if record is None:
        raise OutputError(f"{output} does not record which scans it was made from. {_HINT}")
    if (fraction := _measure_retained_fraction(record, request)) < _MIN_RETAINED_FRACTION:
        raise OutputError(
            f"{output} holds results of other data: {fraction:.0%} of its participants are here "
            f"with the same scans. {_HINT}"
        )
    if lost := [product for product in record.products if product not in request.products]:
        raise OutputError(
            f"{output} holds {format_truncated_list(lost)}, which this command would lose. {_HINT}"
        )
    for name, checksum in record.table_checksums.items():
        path = table_directory / name
        if path.is_file() and _compute_checksum(path) != checksum:
            raise OutputError(f"{path} has been edited since gpuvae wrote it. {_HINT}")


def begin_output(
    locked_directory: LockedDirectory, request: OutputRequest, reusable: Collection[str] = ()
) -> Path:
    """Apply the overwrite rule, and return the directory in which to build the new output.

    Args:
        locked_directory: The locked output directory.
        request: What the command is about to write.
        reusable: Subdirectories whose work carries over from a finished or interrupted attempt.
    """
    staging.finish_publishing(locked_directory)
    if manifest := locked_directory.read_manifest(io.OutputManifest):
        require_replaceable(locked_directory.path, manifest.record, request, locked_directory.path)
    directory = staging.create_staging_directory(locked_directory, reusable)
    staging.clear_staging_directory(directory, reusable)
    return directory


def publish_output(
    locked_directory: LockedDirectory,
    request: OutputRequest,
    scans: Iterable[DigestedScan],
    manifest: io.OutputManifest,
    outdated: Iterable[str] = (),
) -> None:
    """Replace the files that the manifest lists with those built since `begin_output`.

    Args:
        locked_directory: The locked output directory.
        request: As given to `begin_output`.
        scans: The scans that the output was made from.
        manifest: The new manifest. Its `files` and `record` are filled in here.
        outdated: Files to delete that a nested manifest lists.

    Raises:
        OutputError: If a new file would replace one that gpuvae did not write.
    """
    directory = locked_directory.path / staging.STAGING_DIRECTORY
    listed = set(staging.get_published_files(locked_directory))
    unlisted = (name for name in staging.list_files(directory) if name not in listed)
    collisions = [
        name
        for name in unlisted
        if (locked_directory.path / name).exists() and not name.startswith(_REDRAWN_PREFIX)
    ]
    if collisions and not request.overwrite:
        raise OutputError(
            f"{locked_directory.path} holds {format_truncated_list(collisions)}, which gpuvae did "
            "not write. Move those files and repeat the command, or replace them with --overwrite."
        )
    record = request.build_record(scans, directory.glob("[!.]*.tsv"))
    staging.publish_staged_files(
        locked_directory, manifest.model_copy(update={"record": record}), outdated
    )


@dataclass(frozen=True)
class StagedOutput:
    """An output under construction. Write its files in `directory`, and then call `publish`."""

    locked_directory: LockedDirectory
    request: OutputRequest
    directory: Path

    def publish(self, scans: Iterable[StoredScan], manifest: io.OutputManifest) -> None:
        """Replace the previous output with the staged files, as `publish_output` does."""
        publish_output(self.locked_directory, self.request, scans, manifest)


@contextmanager
def open_output(
    output_directory: io.PathLike, artifact_type: str, request: OutputRequest
) -> Iterator[StagedOutput]:
    """Lock `output_directory` and call `begin_output`, reusing its subdirectory `store`."""
    with io.lock_directory(output_directory, artifact_type) as locked_directory:
        yield StagedOutput(
            locked_directory, request, begin_output(locked_directory, request, ["store"])
        )
