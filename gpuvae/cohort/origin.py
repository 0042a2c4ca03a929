"""Record the source of a cohort's tables, so that later stages can detect edits to them."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from gpuvae.cohort.table_reader import TABLE_SUFFIXES
from gpuvae.io import PathLike, compute_fingerprint


@dataclass(frozen=True)
class TableSource:
    """The paths and checksum of a cohort's tables. The fields are saved in manifests."""

    data: str  # path of the scans' directory or listing
    participants: str  # path of the table, or '' for the default one in `data`
    digest: str

    @classmethod
    def from_paths(cls, data: Path, participants: PathLike | None) -> "TableSource":
        """Checksum the listing, participants table and sessions files of the cohort `data`."""
        table_path = Path(participants).expanduser().absolute() if participants else None
        listing = [data] if data.suffix.lower() in TABLE_SUFFIXES else []
        tables = (
            [table_path]
            if table_path
            else [data / f"participants{suffix}" for suffix in TABLE_SUFFIXES]
        )
        paths = [*listing, *tables, *sorted(data.glob("sub-*/sub-*_sessions.tsv"))]
        checksums = [zlib.crc32(path.read_bytes()) for path in paths if path.is_file()]
        return cls(
            str(data), str(table_path or ""), compute_fingerprint(checksums) if checksums else ""
        )

    @property
    def has_changed(self) -> bool:
        """Whether the tables were edited. False if they are absent, as on another machine."""
        is_absent = self.participants and not Path(self.participants).exists()
        current_digest = TableSource.from_paths(Path(self.data), self.participants).digest
        return bool(current_digest) and current_digest != self.digest and not is_absent
