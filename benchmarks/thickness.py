"""Compare the default model with ridge regression on all vertices of FreeSurfer maps.

Both use the same folds. The ridge penalty is tuned by scikit-learn's leave-one-out error.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuvae as gv
from gpuvae.store.space.surface_files import load_maps

_PENALTIES = np.logspace(-2, 6, 33)


def _iterate_errors(cohort: gv.Cohort, target: str, seed: int) -> Iterator[pd.Series]:
    """Yield each model's held-out absolute errors by participant, named after the model."""
    with tempfile.TemporaryDirectory() as directory:
        run = gv.run(cohort, directory, target, settings={"seed": seed}, scores_only=True)
        rows = run.table("predictions").query("probe == 'ridge'").set_index("participant_id")
    observed = rows["observed"].astype(float)
    yield (rows["predicted"].astype(float) - observed).abs().rename("gpuvae")
    headers = {scan.person: scan.header for scan in cohort.scans}
    vertices = np.vstack([load_maps(headers[i].grid, headers[i].files) for i in rows.index])
    for name, model in {
        "ridge": RidgeCV(_PENALTIES),
        "ridge, standardised": make_pipeline(StandardScaler(), RidgeCV(_PENALTIES)),
    }.items():
        predicted = cross_val_predict(
            model, vertices.astype(float), observed, cv=PredefinedSplit(rows["fold"])
        )
        yield (predicted - observed).abs().rename(name)


def compute_errors(cohort: gv.Cohort, target: str, seeds: list[int]) -> pd.DataFrame:
    """Return absolute errors with a row for each seed and participant, and a column per model."""
    tables = {seed: pd.concat(_iterate_errors(cohort, target, seed), axis=1) for seed in seeds}
    return pd.concat(tables, names=["seed", "participant_id"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.thickness", description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with one MGH pair per participant")
    parser.add_argument("--pattern", default=(), help="as in `gpuvae run`")
    parser.add_argument("--target", default="age")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    cohort = gv.read_cohort(options.data, pattern=options.pattern)
    errors = compute_errors(cohort, options.target, options.seeds)
    by_seed = errors.groupby("seed").mean()
    print(pd.concat([by_seed, errors.mean().to_frame("mean").T]).round(3).to_string())
    best = errors.mean().drop("gpuvae").idxmin()
    differences = (errors["gpuvae"] - errors[best]).groupby("participant_id").mean()
    print(
        f"MAE of gpuvae minus {best}: {differences.mean():.2f}, with a standard error of "
        f"{differences.sem():.2f} over participants."
    )


if __name__ == "__main__":
    main()
