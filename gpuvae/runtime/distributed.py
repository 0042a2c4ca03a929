"""Collective operations between `torchrun` processes. They also work in a single process."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as distributed

from gpuvae import io
from gpuvae.errors import GpuvaeError
from gpuvae.io.manifest import LockedDirectory
from gpuvae.runtime import watchdog

# A rank may wait for hours while another trains. A rank that dies closes its connections,
# which ends the others at once, and a rank whose GPU hangs is ended by its watchdog.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
_is_isolated = ContextVar("is_isolated", default=False)


def _log_only_local_warnings() -> None:
    """Log this rank's errors, and its warnings from work that rank 0 does not repeat."""
    logging.getLogger("gpuvae").setLevel(logging.WARNING)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(logging.Formatter(f"Rank {get_rank()}: %(message)s"))
        handler.addFilter(lambda record: record.levelno > logging.WARNING or _is_isolated.get())


@contextmanager
def join_process_group() -> Iterator[None]:
    """Initialise the process group and the GPU watchdog, if `torchrun` started this process."""
    if "LOCAL_RANK" in os.environ:
        watchdog.start_gpu_watchdog(int(os.environ["LOCAL_RANK"]))
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or distributed.is_initialized():
        yield
        return
    # With both backends, Gloo carries objects and NCCL carries GPU gradients.
    backends = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backends, timeout=_COLLECTIVE_TIMEOUT)
    if get_rank():
        _log_only_local_warnings()
    yield
    # Not after an error: under NCCL this waits for every rank, so the error might never print.
    distributed.destroy_process_group()


@contextmanager
def run_as_single_process() -> Iterator[None]:
    """Make this process act as rank 0 of a world of size 1, inside this context."""
    token = _is_isolated.set(True)
    try:
        yield
    finally:
        _is_isolated.reset(token)


def get_world_size() -> int:
    """Return the number of processes: 1 without `torchrun` or inside `run_as_single_process`."""
    return (
        distributed.get_world_size()
        if distributed.is_initialized() and not _is_isolated.get()
        else 1
    )


def get_rank() -> int:
    """Return this process's rank: 0 without `torchrun` or inside `run_as_single_process`."""
    return distributed.get_rank() if get_world_size() > 1 else 0


def get_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's round-robin subset of `items`."""
    return items[get_rank() :: get_world_size()]


def run_on_all_ranks[T](work: Callable[[], T]) -> list[T]:
    """Call `work` independently on every rank, and return all results in rank order.

    A `GpuvaeError` on one rank is raised on every rank.
    """
    if get_world_size() == 1:
        return [work()]
    local_result: T | GpuvaeError
    try:
        with run_as_single_process():
            local_result = work()
    except GpuvaeError as error:
        local_result = error
    results: list[Any] = [None] * get_world_size()
    distributed.all_gather_object(results, local_result)
    for result in results:
        if isinstance(result, GpuvaeError):
            raise result
    return results


def run_on_rank_zero[T](work: Callable[[], T]) -> T:
    """Call `work` on rank 0 only, and return its result on every rank."""
    is_rank_zero = get_rank() == 0
    return cast(T, run_on_all_ranks(lambda: work() if is_rank_zero else None)[0])


def all_reduce_sum(tensors: list[torch.Tensor]) -> None:
    """Replace each tensor in place by its sum over all ranks, in one collective operation."""
    if get_world_size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


class SharedLockedDirectory:
    """A `LockedDirectory` that rank 0 holds for all ranks. Every rank must call its methods."""

    def __init__(self, directory: io.PathLike, artifact_type: str) -> None:
        self.path = Path(directory).expanduser()
        self._artifact_type = artifact_type
        self._stack = ExitStack()

    def __enter__(self) -> "SharedLockedDirectory":
        def acquire_lock() -> None:
            self._locked_directory = self._stack.enter_context(
                io.lock_directory(self.path, self._artifact_type)
            )

        run_on_rank_zero(acquire_lock)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call_on_rank_zero[T](self, work: Callable[[LockedDirectory], T]) -> T:
        """Call `work` with the locked directory on rank 0, and return its result on every rank."""
        return run_on_rank_zero(lambda: work(self._locked_directory))

    def is_up_to_date(self, input_fingerprint: str) -> bool:
        """Return whether the directory holds a finished result for `input_fingerprint`."""
        return run_on_rank_zero(lambda: self._locked_directory.is_up_to_date(input_fingerprint))

    def mark_unfinished(self, input_fingerprint: str, *output_patterns: str) -> None:
        """Mark the directory unfinished. If its inputs changed, delete the `output_patterns`."""
        run_on_rank_zero(
            lambda: self._locked_directory.mark_unfinished(input_fingerprint, *output_patterns)
        )

    def mark_finished(self, manifest: io.Manifest) -> None:
        """Mark the directory finished, and save its `manifest`."""
        run_on_rank_zero(lambda: self._locked_directory.mark_finished(manifest))
