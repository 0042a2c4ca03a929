"""Lock output directories, and read and write their manifests.

A manifest saves the artifact type (store, model, run...) as `kind`, and the metadata as `facts`.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import filelock
from pydantic import BaseModel, ConfigDict, ValidationError

from gpuvae.errors import OutputError
from gpuvae.io import locking
from gpuvae.io.atomic_write import (
    PARTIAL_PREFIX,
    build_corruption_error,
    translate_write_errors,
    write_text,
)
from gpuvae.io.hashing import compute_fingerprint
from gpuvae.io.migration import upgrade_metadata

type PathLike = str | os.PathLike[str]

FORMAT_VERSION = 3
MANIFEST_FILE = "gpuvae.json"
# The artifact types that contain source scans.
SIMULATION_ARTIFACT_TYPE = "simulation"
REGISTRATION_ARTIFACT_TYPE = "registration"
LOCK_FILE = ".gpuvae.lock"


class Manifest(BaseModel):
    """The metadata of a finished directory. Each artifact type has a subclass.

    A field is saved under its alias if it has one, or else under its name.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    artifact_type: ClassVar[str]


def _parse_metadata[M: Manifest](
    directory: Path, metadata: dict[str, Any] | None, manifest_type: type[M]
) -> M | None:
    """Validate the `metadata` of `directory` as `manifest_type`. It is None while unfinished."""
    try:
        return None if metadata is None else manifest_type.model_validate(metadata)
    except ValidationError as error:
        raise build_corruption_error(directory / MANIFEST_FILE, error) from error


def _load_manifest(directory: Path, artifact_type: str) -> dict[str, Any]:
    """Return the validated manifest of `directory`, upgraded to the current format."""
    path = directory / MANIFEST_FILE
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
        actual_type = manifest["kind"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise build_corruption_error(path, error) from error
    if version > FORMAT_VERSION:
        raise OutputError(
            f"{directory} has format version {version}, and this gpuvae reads up to version "
            f"{FORMAT_VERSION}. Upgrade gpuvae."
        )
    if actual_type != artifact_type:
        raise OutputError(
            f"{directory}: expected a {artifact_type} directory, found a {actual_type} directory."
        )
    if manifest.get("checksum") != compute_fingerprint(manifest.get("facts")):
        raise build_corruption_error(path, "its checksum differs")
    if manifest["facts"] is not None:
        manifest["facts"] = upgrade_metadata(directory, artifact_type, version, manifest["facts"])
    return manifest


def read_manifest[M: Manifest](directory: Path, manifest_type: type[M]) -> M:
    """Return the manifest of a finished `directory`, upgraded to the current format.

    Raises:
        OutputError: If it is missing, unfinished, damaged, too new or of another artifact type.
    """
    artifact_type = manifest_type.artifact_type
    if not (directory / MANIFEST_FILE).exists():
        state = f"it has no {MANIFEST_FILE}" if directory.exists() else "it does not exist"
        raise OutputError(f"{directory} is not a gpuvae {artifact_type} directory: {state}.")
    manifest = read_manifest_if_finished(directory, manifest_type)
    if manifest is None:
        raise OutputError(f"{directory} is unfinished. Repeat the command that began it.")
    return manifest


def read_manifest_if_finished[M: Manifest](directory: Path, manifest_type: type[M]) -> M | None:
    """Like `read_manifest`, but return None if `directory` has no manifest or is unfinished."""
    if not (directory / MANIFEST_FILE).exists():
        return None
    metadata = _load_manifest(directory, manifest_type.artifact_type)["facts"]
    return _parse_metadata(directory, metadata, manifest_type)


def read_artifact_type(directory: Path) -> str | None:
    """Return the artifact type of `directory`, or None if it has no readable manifest."""
    try:
        return str(json.loads((directory / MANIFEST_FILE).read_bytes())["kind"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_lock_or_partial_file(name: str) -> bool:
    """Return whether `name` is that of a lock file or an incomplete atomic write."""
    return name.startswith((LOCK_FILE.removesuffix("lock"), PARTIAL_PREFIX))


class LockedDirectory:
    """An output directory whose lock the caller holds, with access to its manifest."""

    def __init__(self, path: Path, artifact_type: str) -> None:
        self.path = path
        self.artifact_type = artifact_type
        if not (path / MANIFEST_FILE).exists():
            self._write_manifest(None, None)
        self._manifest = _load_manifest(path, artifact_type)

    def _write_manifest(
        self, inputs_fingerprint: str | None, metadata: dict[str, Any] | None
    ) -> None:
        metadata = json.loads(json.dumps(metadata, default=str))
        self._manifest = {
            "kind": self.artifact_type,
            "format_version": FORMAT_VERSION,
            "inputs": inputs_fingerprint,
            "checksum": compute_fingerprint(metadata),
            "facts": metadata,
        }
        write_text(self.path / MANIFEST_FILE, json.dumps(self._manifest, indent=1))

    def read_manifest[M: Manifest](self, manifest_type: type[M]) -> M | None:
        """Return the manifest of the finished result, or None if there is none."""
        return _parse_metadata(self.path, self._manifest["facts"], manifest_type)

    def is_up_to_date(self, inputs_fingerprint: str) -> bool:
        """Return whether the directory has a finished result for `inputs_fingerprint`."""
        return (
            self._manifest["inputs"] == inputs_fingerprint and self._manifest["facts"] is not None
        )

    def mark_unfinished(self, inputs_fingerprint: str, *output_patterns: str) -> None:
        """Record in the manifest that a result for `inputs_fingerprint` is in progress.

        If the fingerprint changed, paths that match the glob `output_patterns` are deleted.
        """
        if self._manifest["inputs"] != inputs_fingerprint:
            self._write_manifest(None, None)
            for pattern in output_patterns:
                for path in list(self.path.glob(pattern)):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._write_manifest(inputs_fingerprint, None)

    def mark_finished(self, manifest: Manifest) -> None:
        """Record that the result is finished, and save its `manifest`."""
        self._write_manifest(self._manifest["inputs"], manifest.model_dump())


@contextmanager
def lock_output(output: Path, lock_path: Path) -> Iterator[None]:
    """Hold the lock file `lock_path`, or raise `OutputError` if `output` is being written."""
    with translate_write_errors(output):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = locking.acquire_lock(lock_path)
        except filelock.Timeout as error:
            raise OutputError(
                f"{output} is in use by another gpuvae command. Wait for it to end, or choose "
                "another --out."
            ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_directory(directory: PathLike, artifact_type: str) -> Iterator[LockedDirectory]:
    """Create or reopen an output directory, and yield it under an exclusive lock.

    Raises:
        OutputError: If it is locked, has another artifact type, or has files but no manifest.
    """
    path = Path(directory).expanduser()
    with translate_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in path.iterdir()}
        if MANIFEST_FILE not in names and not all(map(is_lock_or_partial_file, names)):
            raise OutputError(
                f"{path} holds files that gpuvae did not make, so it will not write there. "
                "Choose a new or empty directory for --out."
            )
    with lock_output(path, path / LOCK_FILE):
        yield LockedDirectory(path, artifact_type)
