"""Time whole commands on a GPU, cold and warm, against the same host's CPU and nilearn.

A cold command starts with empty kernel caches, and a warm one with those that the cold one filled.
Each starts a new process and writes a new output directory. Exits with 1 if a GPU result differs
from the CPU's.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import gpuvae as gv
from benchmarks.harness import time_module
from gpuvae.metrics import PRIMARY_METRIC_NAMES

CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
)
# Devices draw different random numbers, so scores may differ by this fraction of the CPU's 95% CI.
SCORE_TOLERANCE = 0.25
MIN_CORRELATION = 0.98
THESIS_SETTINGS = ("--recipe=thesis", "--set=train.max_steps=200", "--set=model.latent_dim=64")

type Comparison = Callable[[Path, Path], tuple[bool, str]]


def read_tsv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t")


def compare_runs(gpu_output: Path, cpu_output: Path) -> tuple[bool, str]:
    """Return whether two runs' primary scores agree, and a summary of scores and stage times."""
    runs = [gv.Run(output, "cpu") for output in (gpu_output, cpu_output)]
    gpu, cpu = (
        run.scores[run.scores["primary"] & run.scores["metric"].isin(PRIMARY_METRIC_NAMES)]
        for run in runs
    )
    differences = np.abs(gpu["value"].to_numpy() - cpu["value"].to_numpy())
    is_equal = (differences <= SCORE_TOLERANCE * (cpu["ci_high"] - cpu["ci_low"]) + 0.01).all()
    scores = zip(gpu["target"], gpu["value"], cpu["value"], strict=True)
    details = [f"{target} {actual:.3f} (CPU {expected:.3f})" for target, actual, expected in scores]
    stages = (f"{stage} {seconds:.1f}" for stage, seconds in runs[0].manifest.seconds.items())
    return bool(is_equal), f"{', '.join(details)}. Warm stages: {', '.join(stages)}"


def build_column_comparison(file_name: str, column: str) -> Comparison:
    """Build a comparison of the numbers in one column of two commands' tables."""

    def compare(gpu_output: Path, cpu_output: Path) -> tuple[bool, str]:
        gpu, cpu = (
            pd.to_numeric(read_tsv(output / file_name)[column], errors="coerce")
            for output in (gpu_output, cpu_output)
        )
        correlation = gpu.corr(cpu)
        return correlation >= MIN_CORRELATION, f"{column}: r = {correlation:.4f} with the CPU's"

    return compare


def compare_features(gpu_output: Path, cpu_output: Path) -> tuple[bool, str]:
    """Compare inner products between participants, which the components' signs do not affect."""
    tables = (read_tsv(output / "features.tsv") for output in (gpu_output, cpu_output))
    gpu, cpu = (table.iloc[:, 1:].to_numpy() for table in tables)
    correlation = np.corrcoef((gpu @ gpu.T).ravel(), (cpu @ cpu.T).ravel())[0, 1]
    return correlation >= MIN_CORRELATION, f"inner products: r = {correlation:.4f} with the CPU's"


@dataclass
class CommandTimer:
    """Time commands on `device` and on the CPU, and count those whose results differ."""

    directory: Path
    device: str
    mismatch_count: int = 0

    def measure_command(
        self,
        name: str,
        arguments: list[object],
        compare: Comparison,
        peer_seconds: float | None = None,
        output_name: str = "",
    ) -> Path:
        """Print one table row for a gpuvae command, and return its warm output directory."""
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        caches = {variable: str(directory / variable) for variable in CACHE_VARIABLES}
        cells = [name]
        for mode, device in (("cold", self.device), ("warm", self.device), ("cpu", "cpu")):
            options = ["--out", directory / mode / output_name, "--device", device]
            seconds, _ = time_module("gpuvae", *arguments, *options, environment=caches)
            cells.append(f"{seconds:.1f}")
        is_equal, details = compare(directory / "warm", directory / "cpu")
        self.mismatch_count += not is_equal
        cells += [
            f"{peer_seconds:.1f}" if peer_seconds else "",
            details + " MISMATCH" * (not is_equal),
        ]
        print("|", " | ".join(cells), "|", flush=True)
        return directory / "warm"

    def measure_run(self, data: Path, targets: list[str], atlas: str | None) -> Path:
        """Time `gpuvae run` and nilearn on `data`, and return the warm run's directory."""
        is_series = gv.read_cohort(data).scans[0].header.frames > 1
        atlas_arguments = ["--atlas", atlas] if is_series else []
        peer_seconds, _ = time_module("benchmarks.nilearn_peer", data, *targets, *atlas_arguments)
        arguments = ["run", data, *(f"--target={target}" for target in targets)]
        return self.measure_command(f"run: {data.name}", arguments, compare_runs, peer_seconds)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument(
        "--cohort",
        nargs="+",
        action="append",
        default=[],
        help="a directory, then its targets. predict, features and deviations use the first "
        "cohort, which needs an age column; by default they use the demo's",
    )
    parser.add_argument("--atlas", help="for nilearn's connectivity, which 4D scans need")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    print("| Command | GPU, cold (s) | GPU, warm | CPU | nilearn | Results |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        timer = CommandTimer(Path(directory), options.device)
        demo = timer.measure_command("demo", ["demo"], compare_runs)
        runs = [
            (timer.measure_run(Path(data), targets, options.atlas), Path(data))
            for data, *targets in options.cohort
        ]
        run, data = runs[0] if runs else (demo, demo / "simulated")
        series = gv.simulate(Path(directory) / "series", people=100, frames=20, voxel_mm=8)
        arguments = ["run", series, "--target=age", *THESIS_SETTINGS]
        timer.measure_command("run: thesis recipe", arguments, compare_runs)
        timer.measure_command(
            "predict",
            ["predict", run, data],
            build_column_comparison("predictions.tsv", "predicted"),
        )
        arguments = ["features", run, data, "--components=20"]
        timer.measure_command("features", arguments, compare_features, output_name="features.tsv")
        arguments = ["deviations", data, "--reference=age > 30"]
        timer.measure_command(
            "deviations", arguments, build_column_comparison("deviations.tsv", "score")
        )
    return int(timer.mismatch_count > 0)


if __name__ == "__main__":
    raise SystemExit(main())
