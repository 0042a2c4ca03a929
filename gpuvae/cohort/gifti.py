"""Parse the start of a GIFTI file with nibabel, whose `load` decodes every data array."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel as nib
from isal import igzip
from nibabel.gifti.parse_gifti_fast import GiftiImageParser

from gpuvae.cohort.image_header import is_gzip
from gpuvae.errors import ScanFileError

_BUFFER_BYTES = 2**18
_TAIL_BYTES = 1024


class _ArrayLimitError(Exception):
    """Stops the XML parser."""


class _PartialParser(GiftiImageParser):
    """Stops at the start of the data array after the first `array_count`."""

    def __init__(self, array_count: int) -> None:
        super().__init__(buffer_size=_BUFFER_BYTES, mmap=False)
        self._remaining_count = array_count

    def StartElementHandler(self, name: str, attrs: Any) -> None:  # noqa: N802
        self._remaining_count -= name == "DataArray"
        if self._remaining_count < 0:
            raise _ArrayLimitError
        super().StartElementHandler(name, attrs)

    def EndElementHandler(self, name: str) -> None:  # noqa: N802
        if name != "GIFTI":  # nibabel would warn of a wrong count, which callers check
            super().EndElementHandler(name)


def load_gifti_arrays(path: Path, array_count: int) -> tuple[nib.GiftiImage, int]:
    """Return the image with at most `array_count` data arrays, and the count that it declares.

    Raises:
        ScanError: The file is not valid GIFTI up to the end of those arrays.
    """
    parser: Any = _PartialParser(array_count)
    opener: Any = igzip.open if is_gzip(path) else open
    try:
        with opener(str(path), "rb") as file, suppress(_ArrayLimitError):
            parser.parse(fptr=file)
        return parser.img, parser.expected_numDA
    except Exception as error:  # nibabel lets through whatever its parsers and gzip raise
        raise ScanFileError(path, f"not a readable GIFTI file ({error}). Copy it again.") from error


def require_closing_tag(path: Path) -> None:
    """Raise ScanError if the GIFTI file at `path` is uncompressed and truncated."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        if not is_gzip(path) and b"</GIFTI>" not in file.read():
            raise ScanFileError(path, "truncated, as it lacks GIFTI's closing tag. Copy it again.")
