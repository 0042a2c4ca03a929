"""Recognise the files that a result was made from, also in a copy of their dataset."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from gpuvae import io
from gpuvae.errors import ScanFileError


def _hash_states(paths: Sequence[Path]) -> str:
    return io.compute_fingerprint([(path.name, io.get_file_state(path)) for path in paths])


def _hash_contents(paths: Sequence[Path]) -> str:
    digests = {}
    for path in dict.fromkeys(paths):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return io.compute_fingerprint(digests)


class SourceFiles(BaseModel):
    """Digests of some files' names with their sizes and times, and with their contents."""

    states: str
    contents: str

    @classmethod
    def from_paths(cls, paths: Sequence[Path]) -> "SourceFiles":
        """Hash `paths`, or raise `ScanFileError` if one cannot be read."""
        try:
            return cls(states=_hash_states(paths), contents=_hash_contents(paths))
        except OSError as error:
            path = Path(error.filename or paths[0])
            raise ScanFileError(path, f"cannot be read ({error.strerror}).") from error

    def matches(self, paths: Sequence[Path]) -> bool:
        """Return whether `paths` are unchanged. They are read only if their states differ."""
        try:
            return _hash_states(paths) == self.states or _hash_contents(paths) == self.contents
        except OSError:
            return False
