"""Process scans in parallel across threads and ranks, within the job's cores and memory."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from gpuvae.cohort.cohort import Scan
from gpuvae.display import create_progress_bar
from gpuvae.errors import DeviceError, FileProblem, ScanFileError
from gpuvae.runtime import resources

_MEMORY_FRACTION = 0.75  # of the available memory; the rest is for the store's unwritten pages
_FRAME_COPIES = 6  # that resampling holds at once
_BUFFER_BYTES = 2**24


def choose_thread_count(
    scans: Sequence[Scan], count_frames: Callable[[Scan], int], row_bytes: int, max_frames: int = 0
) -> int:
    """Return this rank's core count, capped so that the largest scans fit in memory together.

    The arguments are those of `map_scans`.

    Raises:
        DeviceError: If one scan alone needs more memory than is available.
    """

    def estimate_bytes(scan: Scan, frame_count: int) -> int:
        buffer_bytes = 4 * _FRAME_COPIES * math.prod(scan.header.shape) + _BUFFER_BYTES
        return frame_count * row_bytes + buffer_bytes

    available_bytes = resources.get_available_memory_bytes()
    for scan in scans:
        frame_count = min(count_frames(scan), max_frames or scan.header.frames)
        if (required_bytes := estimate_bytes(scan, frame_count)) > available_bytes:
            frames = f"{frame_count:,} frames of " if frame_count > 1 else ""
            settings = ["lower prepare.max_frames"] if frame_count > 1 else []
            settings += ["raise prepare.voxel_mm"] if len(scan.header.shape) == 3 else []
            raise DeviceError(
                f"Reading {frames}{scan.path} needs {required_bytes / 1e9:.2f} GB of memory, and "
                f"{available_bytes / 1e9:.2f} GB are available to this process. Request more "
                "memory (Slurm's --mem), "
                f"{', or '.join(['start fewer processes per node', *settings])}."
            )
    sizes = (estimate_bytes(scan, count_frames(scan)) for scan in scans)
    totals = itertools.accumulate(heapq.nlargest(resources.get_core_count(), sizes))
    return max(1, sum(total <= _MEMORY_FRACTION * available_bytes for total in totals))


def map_scans[T](
    scans: Sequence[Scan],
    process_scan: Callable[[Scan], T],
    stage: str,
    count_frames: Callable[[Scan], int],
    row_bytes: int,
    max_frames: int = 0,
) -> dict[Scan, T | FileProblem]:
    """Apply `process_scan` to `scans` in parallel, and return each scan's result or its problem.

    Every rank must call this, and every rank receives all results.

    Args:
        stage: The progress bar's label.
        count_frames: Returns the maximum number of frames of a scan that `process_scan` reads.
        row_bytes: The memory that one frame needs once it is read.
        max_frames: `prepare.max_frames`. A scan is refused only if this many frames do not fit,
            although later frames are read to replace censored ones.

    Raises:
        DeviceError: If a scan does not fit in memory. No scan is processed then.
    """
    from gpuvae.runtime import distributed, threads  # they import torch

    local_indices = distributed.get_shard(range(len(scans)))
    local_scans = distributed.get_shard(scans)
    # Every rank measures its memory before any rank allocates, and an error reaches all at once.
    thread_count = distributed.run_on_all_ranks(
        lambda: choose_thread_count(local_scans, count_frames, row_bytes, max_frames)
    )[distributed.get_rank()]

    def try_process_scan(index: int) -> T | FileProblem:
        try:
            return process_scan(scans[index])
        except ScanFileError as error:
            return error.problem  # the error's traceback would hold the scan's voxels

    def process_local_shard() -> dict[int, T | FileProblem]:
        results = {}
        frame_count = sum(map(count_frames, local_scans))
        unit = "frames" if any(scan.header.frames > 1 for scan in scans) else "scans"
        with (
            threads.open_thread_pool(thread_count) as pool,
            create_progress_bar(stage, frame_count, unit=unit) as progress_bar,
        ):
            for index, result in zip(
                local_indices, pool.map(try_process_scan, local_indices), strict=True
            ):
                results[index] = result
                progress_bar.update(count_frames(scans[index]))
        return results

    merged = {
        index: result
        for rank_results in distributed.run_on_all_ranks(process_local_shard)
        for index, result in rank_results.items()
    }
    return {scan: merged[index] for index, scan in enumerate(scans)}
