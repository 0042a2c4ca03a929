"""Print the table of whole-command speed: times relative to nilearn, disk use and large inputs.

Run it on idle cores. On a GPU machine, `benchmarks/gpu.sh commands` gives the GPU's times.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gpuvae as gv
from benchmarks.harness import BenchmarkContext, time_call, time_module
from benchmarks.large import benchmark_many
from benchmarks.loading import benchmark_fmriprep

type Row = tuple[str, str]

PARTS = ("cohorts", "probe", "tests", "prepare")  # `prepare` is last: it pins the process to a core
_MIN_TOTAL_SECONDS = 20  # a command is repeated up to three times, until it has run this long


def time_command(module: str, *arguments: object, directory: Path | None = None) -> float:
    """Return a command's median seconds. With `directory`, each repeat gets a new `--out` in it."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < _MIN_TOTAL_SECONDS:
        output = ["--out", directory / str(len(times))] if directory else []
        times.append(time_module(module, *arguments, *output)[0])
    return statistics.median(times)


def measure_cohort(data: Path, words: list[str], atlas: str | None) -> Iterator[Row]:
    """Time `run`, `run --scores-only` and `check` on a cohort, beside nilearn.

    Args:
        words: The targets, and any settings as KEY=VALUE.
    """
    targets = [word for word in words if "=" not in word]
    is_series = gv.read_cohort(data).scans[0].header.frames > 1
    atlas_arguments = ["--atlas", atlas] if is_series else []
    peer_seconds = time_command("benchmarks.nilearn_peer", data, *targets, *atlas_arguments)
    arguments = [data, *(f"--{'target' if word in targets else 'set'}={word}" for word in words)]
    yield f"{data.name}: nilearn", f"{peer_seconds:.1f} s"
    for options in (["--scores-only"], []):
        with tempfile.TemporaryDirectory() as name:
            seconds = time_command(
                "gpuvae", "run", *arguments, *options, "--device=cpu", directory=Path(name)
            )
            run = gv.Run(Path(name) / "0", "cpu")
            stages = ", ".join(f"{key} {value:.1f}" for key, value in run.manifest.seconds.items())
            ratio = f"{seconds:.1f} s, {seconds / peer_seconds:.2f}x nilearn ({stages})"
            yield " ".join([f"{data.name}: run", *options]), ratio
            files = (
                run.path / file for file in run.manifest.files if not file.startswith("store/")
            )
            byte_count = sum(path.stat().st_size for path in files)
    yield f"{data.name}: run on disk, without its store", f"{byte_count / 1e9:.3f} GB"
    yield f"{data.name}: check", f"{time_command('gpuvae', 'check', *arguments):.1f} s"


def measure_part(part: str, options: argparse.Namespace, directory: Path) -> Iterator[Row]:
    """Yield the table's rows for one of `PARTS`."""
    context = BenchmarkContext(directory, "cpu", (53, 63, 52), 490, 10, time_commands=False)
    if part == "cohorts":
        for data, *words in options.cohort:
            yield from measure_cohort(Path(data), words, options.atlas)
    elif part == "probe":
        for result in benchmark_many(context):
            yield f"{result.size}: {result.stage}", f"{result.python.seconds:.1f} s {result.note}"
    elif part == "tests":
        command = ["make", "--directory", Path(__file__).parents[1], "test"]
        seconds = time_call(lambda: subprocess.run(command, check=True, capture_output=True))
        yield "make test", f"{seconds:.0f} s"
    else:
        for result in benchmark_fmriprep(context):
            yield f"{result.stage}, {result.size}", result.note


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--cohort",
        nargs="+",
        action="append",
        default=[],
        help="DIRECTORY TARGET... [KEY=VALUE]...",
    )
    parser.add_argument("--atlas", help="for nilearn's connectivity, which 4D scans need")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    print("| Measure | Result |\n|---|---|")
    for part in (part for part in PARTS if part in options.parts):
        with tempfile.TemporaryDirectory() as directory:
            for measure, result in measure_part(part, options, Path(directory)):
                print(f"| {measure} | {result} |", flush=True)


if __name__ == "__main__":
    main()
