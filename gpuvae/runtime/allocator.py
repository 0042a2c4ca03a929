"""Tune glibc's allocator so that a CPU loop reuses its freed memory."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpuvae.runtime.resources import get_core_count

# From glibc's malloc.h.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8
_CORES_PER_ARENA = 4
# A thread's arena unmaps its empty 64 MB heaps at any trim threshold, unless the pad covers them.
_RETAINING_OPTIONS = {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26, _MMAP_MAX: 0}
# glibc cannot re-enable its dynamic thresholds. These values are near their upper limits.
_DEFAULT_OPTIONS = {
    _TRIM_THRESHOLD: 2**27,
    _TOP_PAD: 2**17,
    _MMAP_THRESHOLD: 2**25,
    _MMAP_MAX: 65536,
}
_is_retaining = ContextVar("is_retaining", default=False)


def _set_malloc_options(options: dict[int, int]) -> None:
    """Call `mallopt` for each of `options`. Does nothing without glibc."""
    if platform.libc_ver()[0] == "glibc":
        for option in options.items():
            ctypes.CDLL(None).mallopt(*option)


def limit_arena_count() -> None:
    """Make threads reuse each other's freed memory. Call it before the process starts any."""
    _set_malloc_options({_ARENA_MAX: math.ceil(get_core_count() / _CORES_PER_ARENA)})


@contextmanager
def retain_freed_memory(enabled: bool = True) -> Iterator[None]:
    """Stop glibc from returning freed memory to the operating system, inside this context.

    torch has no caching allocator on a CPU, and the page faults for every step's tensors would take
    about as long as computing them. Does nothing if `enabled` is False, or without glibc.
    """
    if not enabled or _is_retaining.get():
        yield
        return
    _set_malloc_options(_RETAINING_OPTIONS)
    token = _is_retaining.set(True)
    try:
        yield
    finally:
        _is_retaining.reset(token)
        _set_malloc_options(_DEFAULT_OPTIONS)
