"""What a manifest records about a finished output's inputs and files, for the overwrite rule."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

FITTED_NORM = "a fitted norm"  # a value of `OutputRecord.products`
FULL_RESULTS = "a full run's baselines, tests, maps and report"
STORE_FILES = tuple(
    f"**/{name}"
    for name in (
        "registered/*",
        *("gpuvae.json", ".gpuvae.lock", "space.safetensors", "journal-*.jsonl"),
        *("means.npy", "deviations.npy", "frames.npy", "margins.npy"),
        "log-jacobians.safetensors",
    )
)


class OutputRecord(BaseModel):
    """What a finished output was made from, and what replacing it could lose.

    Attributes:
        scan_digests: For each participant, the first-frame digests of their scans.
        products: As in `OutputRequest`.
        table_checksums: The CRC-32 of each table, by file name.
    """

    scan_digests: dict[str, list[str]]
    products: list[str] = []
    table_checksums: dict[str, int] = {}


def match_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    """Return the relative paths in `directory` that match the glob `patterns`."""
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return [path.relative_to(directory).as_posix() for path in paths]
