"""Time PCNtoolkit's Bayesian linear regression on a sample of a planted cohort's voxels.

It needs an environment with `pip install pcntoolkit`, and not gpuvae. Run it with `python -P`.
It fits the healthy participants once and computes all z-scores, without saving or evaluating.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from pcntoolkit import BLR, NormativeModel, NormData


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--voxels", type=int, default=300)
    options = parser.parse_args()
    table = pd.read_csv(options.scans / "participants.tsv", sep="\t")
    paths = (
        next(options.scans.glob(f"{participant_id}_*.nii*"))
        for participant_id in table["participant_id"]
    )
    rows = np.stack([nib.load(path).get_fdata().ravel() for path in paths])
    rows = rows[:, rows.mean(axis=0) > 0.1 * np.percentile(rows.mean(axis=0), 98)]
    sampled_voxels = rows[:, np.random.default_rng(0).permutation(rows.shape[1])[: options.voxels]]
    sampled_voxels /= rows.mean(axis=1, keepdims=True)
    covariates = np.c_[table["age"], table["sex"] == table["sex"].max()]
    is_healthy = (table["group"] == "healthy").to_numpy()
    with (
        tempfile.TemporaryDirectory() as output_directory,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        disabled_outputs = dict.fromkeys(
            ("savemodel", "evaluate_model", "saveresults", "saveplots"), False
        )
        model = NormativeModel(BLR(), save_dir=output_directory, **disabled_outputs)
        start_time = time.perf_counter()
        model.fit(
            NormData.from_ndarrays("healthy", covariates[is_healthy], sampled_voxels[is_healthy])
        )
        model.compute_zscores(NormData.from_ndarrays("all", covariates, sampled_voxels))
        seconds_per_voxel = (time.perf_counter() - start_time) / options.voxels
    voxel_count = rows.shape[1]
    print(f"{1000 * seconds_per_voxel:.1f} ms per voxel")
    print(f"{seconds_per_voxel * voxel_count:,.0f} s for all {voxel_count:,} voxels")


if __name__ == "__main__":
    main()
