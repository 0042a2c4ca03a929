"""Build a run in a staging subdirectory, so that the previous run stays valid until replaced."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from pydantic import ConfigDict, Field

from gpuvae.io.atomic_write import PARTIAL_PREFIX, translate_write_errors
from gpuvae.io.manifest import MANIFEST_FILE, LockedDirectory, Manifest, is_lock_or_partial_file
from gpuvae.io.output_record import OutputRecord

STAGING_DIRECTORY = ".unfinished"


class OutputManifest(Manifest):
    """The entries that publishing adds to the manifest of every staged output.

    Attributes:
        files: The relative paths of the files that gpuvae wrote.
        record: None if it is not known which scans the output was made from.
        obsolete: Only in the staging directory: the files that publishing deletes.
    """

    model_config = ConfigDict(extra="allow")  # publishing keeps a subclass's entries

    files: list[str] = Field(default=[])
    record: OutputRecord | None = None
    obsolete: list[str] = Field(default=[], exclude_if=lambda names: not names)


def get_published_files(output: LockedDirectory) -> list[str]:
    """Return the files that the manifest of `output` lists, or none if it is unfinished."""
    manifest = output.read_manifest(OutputManifest)
    return manifest.files if manifest else []


def get_published_path(path: Path) -> Path:
    """Return the absolute path that `path` will have once its staged run is published."""
    return Path(*(part for part in path.resolve().parts if part != STAGING_DIRECTORY))


def get_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, as both will be once their runs are published."""
    return os.path.relpath(get_published_path(path), get_published_path(start))


def remove_files(directory: Path, names: Iterable[str]) -> None:
    """Delete the relative paths `names` in `directory`, and any subdirectories left empty.

    Absolute paths and paths with `..` are ignored.
    """
    for name in (name for name in names if ".." not in Path(name).parts and name[0] != "/"):
        path = directory / name
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (directory / parent).rmdir()


def _link_or_copy(source: Path, target: Path) -> None:
    """Hard-link or copy `source` to `target`. Links are safe: files are only ever replaced."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, target)


def list_files(directory: Path) -> list[str]:
    """Return the relative paths of all files but the manifest, locks and partial writes."""
    paths = (p for p in directory.rglob("*") if p.is_file() and p != directory / MANIFEST_FILE)
    return sorted(
        p.relative_to(directory).as_posix() for p in paths if not is_lock_or_partial_file(p.name)
    )


def finish_publishing(run: LockedDirectory) -> None:
    """Move the staged files into `run`, if they are finished. Safe to repeat after a crash."""
    staging_directory = run.path / STAGING_DIRECTORY
    if not (staging_directory / MANIFEST_FILE).exists():
        return
    manifest = LockedDirectory(staging_directory, run.artifact_type).read_manifest(OutputManifest)
    if manifest is None:
        return
    run.mark_unfinished("")
    with translate_write_errors(run.path):
        remove_files(run.path, manifest.obsolete)
        for name in list_files(staging_directory):
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).replace(run.path / name)
        run.mark_finished(manifest.model_copy(update={"obsolete": []}))
        shutil.rmtree(staging_directory)


def create_staging_directory(run: LockedDirectory, reusable_subdirectories: Iterable[str]) -> Path:
    """Return the staging directory of `run`, creating it if it does not exist.

    A new one starts with links to the previous run's files in `reusable_subdirectories`.
    """
    staging_directory = run.path / STAGING_DIRECTORY
    if not staging_directory.exists():
        prefixes = tuple(f"{name}/" for name in reusable_subdirectories)
        with translate_write_errors(run.path):
            partial_directory = run.path / (PARTIAL_PREFIX + STAGING_DIRECTORY)
            shutil.rmtree(partial_directory, ignore_errors=True)
            partial_directory.mkdir()
            for name in get_published_files(run):
                if name.startswith(prefixes) and (run.path / name).is_file():
                    _link_or_copy(run.path / name, partial_directory / name)
            partial_directory.rename(staging_directory)
    return staging_directory


def clear_staging_directory(staging_directory: Path, keep: Iterable[str]) -> None:
    """Delete the files of an interrupted attempt, except those in the subdirectories `keep`."""
    prefixes = tuple(f"{name}/" for name in keep)
    remove_files(
        staging_directory,
        [name for name in list_files(staging_directory) if not name.startswith(prefixes)],
    )


def publish_staged_files(
    run: LockedDirectory, manifest: OutputManifest, outdated_files: Iterable[str] = ()
) -> None:
    """Replace the files of `run` with the staged ones, and mark it finished with `manifest`.

    The previous run's other files and `outdated_files` are deleted. Users' files are kept.
    """
    staging_directory = run.path / STAGING_DIRECTORY
    names = list_files(staging_directory)
    obsolete_files = {*get_published_files(run), *outdated_files}.difference(names)
    LockedDirectory(staging_directory, run.artifact_type).mark_finished(
        manifest.model_copy(update={"files": names, "obsolete": sorted(obsolete_files)})
    )
    finish_publishing(run)
