"""Validate, create and lock the BIDS App's output directory, which concurrent jobs share."""

import json
import logging
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

import gpuvae
from gpuvae import io
from gpuvae.errors import CohortError, OutputError, format_truncated_list
from gpuvae.io.atomic_write import PARTIAL_PREFIX
from gpuvae.io.locking import acquire_lock
from gpuvae.io.manifest import LockedDirectory
from gpuvae.store.scan_cache import SERIES_SUFFIX

log = logging.getLogger(__name__)

GROUP_DIRECTORY = "group"
_ARTIFACT_TYPE = "gpuvae-bids"
_DESCRIPTION_FILE = "dataset_description.json"
_LOCK_POLL_SECONDS = 0.5


def format_dataset_description(name: str) -> str:
    """Return the dataset_description.json of a derivative that is called `name`."""
    description = {
        "Name": name,
        "BIDSVersion": "1.9.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "gpuvae", "Version": gpuvae.__version__}],
    }
    return json.dumps(description, indent=1)


def validate_directories(bids_directory: Path, output_directory: Path) -> None:
    """Check that writing to `output_directory` cannot change the input or another derivative.

    Other files, such as a scheduler's logs, are allowed there.

    Raises:
        CohortError: If `bids_directory` is not a directory.
        OutputError: If the directories overlap, except under `derivatives`, or if
            `output_directory` holds another dataset.
    """
    if not bids_directory.is_dir():
        raise CohortError(f"BIDS_DIR must be a directory, and {bids_directory} is not one.")
    source, output = bids_directory.resolve(), output_directory.resolve()
    is_inside = output.is_relative_to(source) and source / "derivatives" not in output.parents
    if is_inside or source.is_relative_to(output):
        raise OutputError(
            f"OUTPUT_DIR {output_directory} overlaps BIDS_DIR {bids_directory}. Choose a "
            f"directory outside it, or {bids_directory / 'derivatives/gpuvae'}."
        )
    # Another job writes its manifest before these files, so they are listed before it is read.
    names = sorted(p.name for glob in (_DESCRIPTION_FILE, "sub-*") for p in output.glob(glob))
    artifact_type = io.read_artifact_type(output)
    if artifact_type != _ARTIFACT_TYPE and (names or artifact_type):
        content = f"a gpuvae {artifact_type}" if artifact_type else format_truncated_list(names, 3)
        raise OutputError(
            f"OUTPUT_DIR {output_directory} holds {content}, which gpuvae-bids did not write. "
            "Choose a new or empty directory."
        )


def write_dataset_files(output_directory: Path) -> None:
    """Write the manifest, the description and .bidsignore, unless they are up to date.

    Each job renames its own copies into place, so that jobs that start together need no lock.
    """
    description = format_dataset_description("gpuvae").encode()
    description_path = output_directory / _DESCRIPTION_FILE
    with io.translate_write_errors(output_directory):
        if description_path.is_file() and description_path.read_bytes() == description:
            return
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=output_directory) as name:
            directory = Path(name)
            LockedDirectory(directory, _ARTIFACT_TYPE).mark_finished(io.Manifest())
            ignored = (io.MANIFEST_FILE, f"{GROUP_DIRECTORY}/", f"*{SERIES_SUFFIX}")
            io.write_text(directory / ".bidsignore", "".join(f"{glob}\n" for glob in ignored))
            io.write_text(directory / _DESCRIPTION_FILE, description.decode())
            for file_name in (io.MANIFEST_FILE, ".bidsignore", _DESCRIPTION_FILE):
                (directory / file_name).replace(output_directory / file_name)


def _wait_for_lock(directory: Path) -> filelock.BaseFileLock:
    """Create `directory`, and acquire its lock once no other job holds it."""
    is_first_attempt = True
    with io.translate_write_errors(directory):
        directory.mkdir(exist_ok=True)
        while True:
            try:
                return acquire_lock(directory / io.LOCK_FILE)
            except filelock.Timeout:
                if is_first_attempt:
                    log.info("Waiting for another job, which is processing %s.", directory.name)
                is_first_attempt = False
                time.sleep(_LOCK_POLL_SECONDS)


@contextmanager
def lock_participant_directories(directories: Iterable[Path]) -> Iterator[None]:
    """Hold the locks of `directories`. They are acquired in sorted order, to avoid deadlock."""
    with ExitStack() as stack:
        for directory in sorted(set(directories)):
            stack.callback(_wait_for_lock(directory).release)
        yield
