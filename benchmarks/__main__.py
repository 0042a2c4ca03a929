"""Run the benchmarks, each in a fresh process, and print a Markdown table as they finish."""

import argparse
import importlib
import logging
import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.harness import BenchmarkContext, BenchmarkResult
from gpuvae.runtime.backend import select_backend

# The module of each stage, which defines `benchmark_<stage>`.
STAGES = {
    "train": "training",
    "resnet": "training",
    "prepare": "loading",
    "fmriprep": "loading",
    "feed": "loading",
    "encode": "loading",
    "pca": "statistics",
    "tangent": "statistics",
    "probe": "statistics",
    "study": "study",
    "growth": "study",
    "kernels": "large",
    "many": "large",
}
HEADER = [
    "Stage",
    "Size",
    "In",
    "Python",
    "Command line",
    "Peer",
    "Peer's rate",
    "Ratio",
    "Peak GB",
    "Note",
]


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_result(result: BenchmarkResult) -> None:
    """Print `result` as a table row: rates if it has an `item_count`, and otherwise seconds."""

    def format_rate(seconds: float) -> str:
        value = result.item_count / seconds if result.item_count and seconds else seconds
        return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}" if value else ""

    python, command = result.python, result.command
    ratio = result.peer_seconds / python.seconds
    _print_row(
        result.stage,
        result.size,
        f"{result.unit}/s" if result.unit else "s",
        format_rate(python.seconds),
        format_rate(command.seconds),
        result.peer,
        format_rate(result.peer_seconds),
        f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x" if ratio else "",
        ", ".join(
            f"{measurement.peak_gb:.2f}" for measurement in (python, command) if measurement.peak_gb
        ),
        result.note,
    )


def run_stage(stage: str, context: BenchmarkContext) -> None:
    """Run the benchmark of `stage` and print its results."""
    logging.getLogger("gpuvae").setLevel(logging.ERROR)
    module = importlib.import_module(f"benchmarks.{STAGES[stage]}")
    for result in getattr(module, f"benchmark_{stage}")(context):
        _print_result(result)
    context.remove_scratch_directories()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument(
        "--scales", nargs="+", type=int, default=[1, 10], help="multipliers of the number of scans"
    )
    parser.add_argument(
        "--shape", nargs=3, type=int, default=[53, 63, 52], help="grid shape in voxels"
    )
    parser.add_argument("--frames", type=int, default=490, help="frames per scan")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--python-only", action="store_true", help="do not time the command line")
    options = parser.parse_args()
    print(select_backend(options.device).describe(), end="\n\n")
    _print_row(*HEADER)
    _print_row(*["---"] * len(HEADER))
    # With `python -m`, a new process cannot find this module under the name __main__.
    target, has_failed = importlib.import_module("benchmarks.__main__").run_stage, False
    with tempfile.TemporaryDirectory() as directory:
        for stage in options.stages:
            for scale in options.scales:
                context = BenchmarkContext(
                    Path(directory),
                    options.device,
                    tuple(options.shape),
                    options.frames,
                    scale,
                    not options.python_only,
                )
                process = multiprocessing.get_context("spawn").Process(
                    target=target, args=(stage, context)
                )
                process.start()
                process.join()
                has_failed |= bool(process.exitcode)
    return int(has_failed)


if __name__ == "__main__":
    raise SystemExit(main())
