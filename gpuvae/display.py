"""Object summaries and progress bars for terminals and notebooks."""

import logging
import sys
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from tqdm.auto import tqdm


class SummaryMixin:
    """Provides text and HTML representations from `build_summary()`."""

    def build_summary(self) -> dict[str, object]:
        """Return the labels and values that the object's representation shows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        summary = self.build_summary()
        width = max(map(len, summary))
        lines = [f"  {name:<{width}}  {value}" for name, value in summary.items()]
        return "\n".join([type(self).__name__, *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(str(value))}</td></tr>'
            for name, value in self.build_summary().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


def create_progress_bar(stage: str, total: int, initial: int = 0, unit: str = "frames") -> Any:
    """Return a tqdm bar labelled `stage`. It appears after one second, unless INFO logs are off."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=stage,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=1,
        mininterval=0.2 if is_interactive else 10,  # a log file keeps every refresh
        leave=False,
        disable=logging.getLogger("gpuvae").level > logging.INFO,
    )


def iterate_with_progress[T](items: Sequence[T], stage: str, unit: str) -> Iterator[T]:
    """Yield `items`, advancing a progress bar labelled `stage` after each one."""
    with create_progress_bar(stage, len(items), unit=unit) as bar:
        for item in items:
            yield item
            bar.update()
