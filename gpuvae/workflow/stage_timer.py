"""Measure the wall time of a run's stages."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StageTimer:
    """Accumulates the `seconds` spent in each named stage, from any number of threads.

    A thread is in its innermost stage. Concurrent threads divide the wall time equally.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._stages_by_thread: dict[int, list[str]] = defaultdict(list)
        self._last_update = time.perf_counter()
        self._lock = threading.Lock()

    def _update_seconds(self) -> None:
        """Divide the time since the last update among the threads' current stages."""
        now = time.perf_counter()
        active = [stages[-1] for stages in self._stages_by_thread.values() if stages]
        for name in active:
            self.seconds[name] += (now - self._last_update) / len(active)
        self._last_update = now

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Count the block's duration towards the stage `name`."""
        with self._lock:
            self._update_seconds()
            stages = self._stages_by_thread[threading.get_ident()]
            stages.append(name)
        try:
            yield
        finally:
            with self._lock:
                self._update_seconds()
                stages.pop()
