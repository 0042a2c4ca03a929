"""Create temporary directories that are deleted even if the process is killed."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Its standard input ends when the parent exits, however that happens.
_CLEANUP_SCRIPT = """
import shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.buffer.read(1)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory in TMPDIR. A child process deletes it if this one is killed."""
    directory = Path(tempfile.mkdtemp(prefix="gpuvae-"))
    command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as cleanup:
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            cleanup.kill()
