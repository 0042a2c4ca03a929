"""Terminate a process whose GPU hangs, so that its job releases the nodes and can be resumed."""

import faulthandler
import logging
import threading
import time

import torch

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 1800.0
POLL_SECONDS = 5.0


def _wait_for_queued_work(gpu_index: int) -> None:
    """Return when the work now queued on the GPU is done, or exit after `TIMEOUT_SECONDS`."""
    # faulthandler's timer needs neither the GIL nor the driver, which a hung call may hold.
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        event = torch.cuda.default_stream(gpu_index).record_event()
        warning_time = time.monotonic() + TIMEOUT_SECONDS / 2
        while not event.query():
            time.sleep(POLL_SECONDS / 10)
            if time.monotonic() > warning_time:
                warning_time = float("inf")
                log.error(
                    "GPU %d has not finished its queued work for %g s. This process exits at %g s. "
                    "Repeat the command to resume.",
                    gpu_index,
                    TIMEOUT_SECONDS / 2,
                    TIMEOUT_SECONDS,
                )
    finally:
        faulthandler.cancel_dump_traceback_later()


def start_gpu_watchdog(gpu_index: int) -> None:
    """Monitor a GPU from a daemon thread, from the time that this process initialises CUDA."""

    def monitor_gpu() -> None:
        while True:
            time.sleep(POLL_SECONDS)
            if torch.cuda.is_initialized():
                torch.cuda.set_device(gpu_index)  # the current device is per thread
                _wait_for_queued_work(gpu_index)

    threading.Thread(target=monitor_gpu, name="gpu-watchdog", daemon=True).start()
