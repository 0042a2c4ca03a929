"""Start and end a command-line process: memory settings, logging, torchrun and the exit status."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable

from gpuvae.errors import GpuvaeError
from gpuvae.runtime.allocator import limit_arena_count


def is_rank_zero() -> bool:
    """Return whether this is the first or only process, without importing torch."""
    return os.environ.get("RANK", "0") == "0"


def _skip_final_collection() -> None:
    """Save half a second at exit, unless Triton is loaded: it reports live objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _run_in_process_group(application: Callable[[], object]) -> None:
    from gpuvae.runtime import distributed

    with distributed.join_process_group():
        try:
            application()
        except SystemExit as exit_request:  # typer raises SystemExit on success too
            if exit_request.code:
                raise


def run_application(application: Callable[[], object]) -> None:
    """Call `application`, in a process group under torchrun. Exit with 2 on a GpuvaeError."""
    limit_arena_count()
    gc.set_threshold(50_000)  # the default traverses the libraries' objects for a second per run
    atexit.register(_skip_final_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gpuvae").setLevel("INFO" if is_rank_zero() else "ERROR")
    try:
        if "WORLD_SIZE" in os.environ:
            _run_in_process_group(application)
        else:
            application()
    except GpuvaeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
