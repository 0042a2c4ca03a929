"""Print cohorts' default scores over several seeds, beside nilearn's."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import gpuvae as gv
from benchmarks.harness import time_module
from gpuvae.metrics import PRIMARY_METRIC_NAMES


def _iterate_scores(run: gv.Run) -> Iterator[tuple[str, str, float]]:
    """Yield (measure, model, value) for the primary metrics and reconstructions of `run`."""
    for row in run.table("scores").itertuples():
        if row.metric in PRIMARY_METRIC_NAMES:
            model = row.model + ", adjusted for confounds" * row.probe.endswith("deconfounded")
            model += ", with confounds" * row.probe.endswith("with_confounds")
            yield row.target, model, row.value
    for row in run.table("reconstruction").itertuples():
        yield f"{row.view} reconstructed", row.model, row.explained_variance


def _benchmark_cohort(
    data: Path, targets: list[str], atlas: str, seeds: list[int]
) -> Iterator[tuple]:
    """Run gpuvae for each seed and nilearn once. Yield (cohort, measure, model, value, seed)."""
    flags = [argument for name in targets for argument in ("--target", name)]
    for seed in seeds:
        with tempfile.TemporaryDirectory() as output_directory:
            time_module(
                "gpuvae", "run", data, "--out", output_directory, *flags, f"--set=seed={seed}"
            )
            run = gv.Run(output_directory, "cpu")
            is_series = run.scan_metadata.is_series
            print(data.name, seed, run.manifest.seconds, run.table("verdicts"), file=sys.stderr)
            yield from ((data.name, *score, seed) for score in _iterate_scores(run))
    atlas_arguments = ["--atlas", atlas] if is_series else []
    _, output = time_module("benchmarks.nilearn_peer", data, *targets, *atlas_arguments)
    for name, value in json.loads(output).items():
        yield data.name, name, "nilearn", value, seeds[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scores", description=__doc__)
    parser.add_argument(
        "--cohort", nargs="+", action="append", required=True, help="a directory, then its targets"
    )
    parser.add_argument("--atlas", help="for nilearn's connectivity, which 4D scans need")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    rows = [
        row
        for data, *targets in options.cohort
        for row in _benchmark_cohort(Path(data), targets, options.atlas, options.seeds)
    ]
    table = pd.DataFrame(rows, columns=["cohort", "measure", "model", "value", "seed"])
    by_seed = table.pivot_table("value", ["cohort", "measure", "model"], "seed", sort=False)
    means = table.pivot_table("value", ["cohort", "measure"], "model", sort=False)
    print(by_seed.round(4).to_string(na_rep=""), means.round(4).to_string(na_rep=""), sep="\n\n")


if __name__ == "__main__":
    main()
