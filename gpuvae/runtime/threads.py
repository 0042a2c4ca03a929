"""Run independent tasks in a thread pool, with one core per task."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

import torch
from threadpoolctl import ThreadpoolController

_get_threadpool_controller = functools.cache(ThreadpoolController)  # library discovery is slow
_cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


@contextmanager
def open_thread_pool(thread_count: int, cores_per_thread: int = 1) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool, and limit torch and BLAS to `cores_per_thread` while it is open.

    Decompression, NumPy and torch release the GIL, so threads suffice.
    """
    torch_thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count)
    torch.set_num_threads(cores_per_thread)
    try:
        with _get_threadpool_controller().limit(limits=cores_per_thread, user_api="blas"):
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_thread_count)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], enabled: bool = True
) -> Iterator[R]:
    """Yield `function(item)` for each item in order, computed in a thread pool if `enabled`.

    Small decompositions and NumPy's elementwise operations would otherwise use only one core.
    """
    is_nested = _cancellation.get() is not None  # `run_tasks` already divides the cores
    thread_count = min(torch.get_num_threads(), len(items)) if enabled and not is_nested else 1
    if thread_count < 2:
        yield from map(function, items)
        return
    with open_thread_pool(thread_count) as pool:
        yield from pool.map(function, items)


def raise_if_cancelled() -> None:
    """Raise `CancelledError` in a task of `run_tasks` if another failed or the user interrupted."""
    if (cancellation := _cancellation.get()) and cancellation.is_set():
        raise CancelledError


def run_tasks(tasks: Sequence[Callable[[], None]], max_concurrent: int) -> None:
    """Run long `tasks` side by side, dividing the cores among them. Raise the first error.

    Tasks inherit the caller's context variables, and should call `raise_if_cancelled` regularly.
    """
    core_count = torch.get_num_threads()
    # With one more thread than cores, fewer cores idle while the last tasks finish.
    thread_count = min(len(tasks), max_concurrent, core_count + 1)
    if thread_count < 2 or core_count < 2:
        for task in tasks:
            task()
        return
    cancellation = threading.Event()

    def run_task(task: Callable[[], None]) -> None:
        _cancellation.set(cancellation)
        task()

    with open_thread_pool(thread_count, max(1, core_count // thread_count)) as pool:
        try:
            futures = [pool.submit(copy_context().run, run_task, task) for task in tasks]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            cancellation.set()
