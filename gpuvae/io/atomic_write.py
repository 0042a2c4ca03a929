"""Write files atomically, and report disk and file corruption errors."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuvae.errors import OutputError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `OutputError` that names `path` and the cause."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutputError(
                f"{path}: the disk is full ({error.strerror}). Free some space and repeat the "
                "command: finished work is kept."
            ) from error
        raise OutputError(f"{path}: cannot write here ({error.strerror or error}).") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` if the block succeeds."""
    partial_path = path.with_name(PARTIAL_PREFIX + path.name)
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial_path
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def require_disk_space(directory: Path, required_bytes: int, description: str) -> None:
    """Raise `OutputError`, naming `description`, if `directory` lacks `required_bytes` of space."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise OutputError(
            f"{directory}: {description} needs {required_bytes / 1e9:.2f} GB, and the disk has "
            f"{free_bytes / 1e9:.2f} GB free. Free some space, or choose another --out."
        )


def build_corruption_error(path: Path, cause: object) -> OutputError:
    """Return the error to raise for a damaged or missing file at `path`."""
    return OutputError(
        f"{path} is damaged or missing ({cause}). Restore it, or delete the directory "
        f"{path.parent} and repeat the command that made it."
    )
