"""Measure the accuracy and speed of `gpuvae deviations` on changes planted in real scans.

Each cohort is a directory with `scans/`, whose table has a `group` of healthy or planted, and with
`truth/ID_mask.nii.gz` for each planted participant.

focal: a fifth of the healthy participants are held out of the reference group.
transfer: half are held out. The saved norm then maps them with a planted diffuse loss, and is
adapted to a simulated new scanner with 20 of them as its controls.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.processing import resample_from_to
from scipy.ndimage import gaussian_filter
from scipy.stats import kstest
from sklearn.metrics import average_precision_score, roc_auc_score

import gpuvae as gv

CONTROL_COUNT = 20
GAIN_STD = 0.1  # of the log gain field, within the brain
GAIN_WIDTH = 10  # voxels
CONTRAST_EXPONENT = 1.3
NOISE_STD = 0.05  # of the brain's mean intensity
GREY_MATTER_LOSS = 0.12
GREY_MATTER_LEVEL = 0.68, 0.14  # centre and width, relative to the brain's 90th percentile


def run_deviations(scans: Path, output_directory: Path, *options: object) -> None:
    command = ["-m", "gpuvae", "deviations", scans, "--out", output_directory, *options]
    subprocess.run([sys.executable, *map(str, command)], check=True)


def list_healthy_ids(cohort: Path) -> list[str]:
    table = pd.read_csv(cohort / "scans/participants.tsv", sep="\t")
    return table.query("group == 'healthy'")["participant_id"].tolist()


def read_results(cohort: Path, output_directory: Path, mask: np.ndarray) -> pd.DataFrame:
    """Return deviations.tsv, with statistics of each map and the precision of each lesion."""
    table = pd.read_csv(output_directory / "deviations.tsv", sep="\t")
    table["planted"] = ~table["participant_id"].isin(list_healthy_ids(cohort))
    table["flagged"] = (table["p_value"] <= 0.05).where(table["p_value"].notna()).astype(float)
    for row in table.dropna(subset="map").itertuples():
        image = nib.load(output_directory / row.map)
        z = np.abs(image.get_fdata()[mask])
        plain_z = nib.load(output_directory / row.plain_map).get_fdata()[mask]
        table.loc[row.Index, ["top_z", "extreme_fraction"]] = (
            np.sort(z)[-100:].mean(),
            (z > 1.96).mean(),
        )
        table.loc[row.Index, "plain_extreme_fraction"] = (np.abs(plain_z) > 1.96).mean()
        table.loc[row.Index, "plain_low_fraction"] = (plain_z < -1.96).mean()
        if row.planted:
            truth = nib.load(cohort / "truth" / f"{row.participant_id}_mask.nii.gz")
            is_lesion = resample_from_to(truth, image, order=0).get_fdata()[mask] > 0
            table.loc[row.Index, "precision"] = average_precision_score(is_lesion, z)
    return table


def compute_auc(negatives: pd.Series, positives: pd.Series) -> float:
    """Return the ROC AUC that separates `positives` from `negatives`, ignoring missing values."""
    negatives, positives = negatives.dropna(), positives.dropna()
    labels = np.repeat([False, True], [len(negatives), len(positives)])
    return roc_auc_score(labels, np.r_[negatives, positives])


def measure_focal(cohort: Path, work_directory: Path) -> dict[str, float]:
    """Fit a normative model, and return its time, lesion detection and calibration metrics."""
    query = f"group == 'healthy' and participant_id not in {list_healthy_ids(cohort)[4::5]}"
    start_time = time.perf_counter()
    run_deviations(cohort / "scans", work_directory, "--reference", query)
    seconds = time.perf_counter() - start_time
    table = read_results(cohort, work_directory, gv.load_norm(work_directory, "cpu").space.mask)
    planted, healthy = table.query("planted"), table.query("not planted")
    held_out = healthy.query("not reference")
    return {
        "seconds": seconds,
        "precision": planted["precision"].mean(),
        "AUC against the held-out": compute_auc(held_out["top_z"], planted["top_z"]),
        "AUC against all healthy": compute_auc(healthy["top_z"], planted["top_z"]),
        "AUC of the score against all healthy": compute_auc(healthy["score"], planted["score"]),
        "|z| > 1.96, reference": table.query("reference")["extreme_fraction"].mean(),
        "|z| > 1.96, held-out": held_out["extreme_fraction"].mean(),
        "held-out p-values' test of uniformity": kstest(held_out["p_value"].dropna(), "uniform")[1],
        "held-out with p <= 0.05": held_out["flagged"].mean(),
        "planted with p <= 0.05": planted["flagged"].mean(),
        "withheld, outside the reference": table.query("not reference")["score"].isna().mean(),
    }


def write_transformed_scans(
    cohort: Path, participant_ids: pd.Series, transform: Callable, output_directory: Path
) -> Path:
    """Write a cohort of `participant_ids`, with `transform` applied to each volume."""
    output_directory.mkdir()
    for participant_id in participant_ids:
        path = next((cohort / "scans").glob(f"{participant_id}_*.nii*"))
        image = nib.load(path)
        values = transform(image.get_fdata()).astype(np.float32)
        nib.save(nib.Nifti1Image(values, image.affine), output_directory / path.name)
    table = pd.read_csv(cohort / "scans/participants.tsv", sep="\t")
    table = table[table["participant_id"].isin(participant_ids)]
    table.to_csv(output_directory / "participants.tsv", sep="\t", index=False)
    return output_directory


def build_scanner(mask: np.ndarray, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that applies a new scanner's gain field, contrast and noise to a volume."""
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=mask.shape), GAIN_WIDTH)
    gain = np.exp(GAIN_STD * (field - field[mask].mean()) / field[mask].std())

    def simulate_scan(values: np.ndarray) -> np.ndarray:
        changed = gain * np.abs(values) ** CONTRAST_EXPONENT
        noise = rng.normal(0, NOISE_STD * changed[mask].mean(), mask.shape)
        return np.abs(changed + noise) * (values != 0)

    return simulate_scan


def darken_grey_matter(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `values` with grey-matter intensities reduced by up to GREY_MATTER_LOSS."""
    centre, width = GREY_MATTER_LEVEL
    levels = values / np.percentile(values[mask], 90)
    return values * (1 - GREY_MATTER_LOSS * np.exp(-np.square((levels - centre) / width)))


def measure_transfer(cohort: Path, work_directory: Path, seed: int) -> dict[str, float]:
    """Return a saved normative model's metrics on diffuse loss and on a simulated new scanner."""
    healthy_ids = np.random.default_rng(seed).permutation(list_healthy_ids(cohort)).tolist()
    fitted, diffuse, adapted = (work_directory / name for name in ("fitted", "diffuse", "adapted"))
    run_deviations(cohort / "scans", fitted, "--reference", f"participant_id in {healthy_ids[::2]}")
    space = gv.load_norm(fitted, "cpu").space
    # The scans' own voxel order may differ from the norm's.
    scan = nib.load(next((cohort / "scans").glob("*.nii*")))
    brain = resample_from_to(space.to_image(np.ones(space.n_voxels)), scan, order=0).get_fdata() > 0
    original = read_results(cohort, fitted, space.mask).query("not reference")
    held_out = original.query("not planted")

    scans = write_transformed_scans(
        cohort,
        held_out["participant_id"],
        lambda values: darken_grey_matter(values, brain),
        work_directory / "diffuse-scans",
    )
    run_deviations(scans, diffuse, "--norm", fitted / "norm")
    with_loss = read_results(cohort, diffuse, space.mask)

    scanner = build_scanner(brain, seed)
    scans = write_transformed_scans(
        cohort, original["participant_id"], scanner, work_directory / "new"
    )
    query = f"participant_id in {healthy_ids[1::2][:CONTROL_COUNT]}"
    run_deviations(scans, adapted, "--norm", fitted / "norm", "--reference", query)
    new_site = read_results(cohort, adapted, space.mask).query("not reference")
    columns = {
        "score": "the score",
        "focal_score": "the focal score",
        "plain_extreme_fraction": "plain |z| > 1.96",
        "plain_low_fraction": "plain z < -1.96",
    }
    return {
        **{
            f"diffuse: AUC of {label}": compute_auc(held_out[name], with_loss[name])
            for name, label in columns.items()
        },
        "diffuse: withheld": with_loss["score"].isna().mean(),
        **{
            f"{site}: {name}": value
            for site, table in {"original site": original, "new site": new_site}.items()
            for name, value in {
                "precision": table["precision"].mean(),
                "healthy with p <= 0.05": table.query("not planted")["flagged"].mean(),
                "planted with p <= 0.05": table.query("planted")["flagged"].mean(),
                "withheld": table["score"].isna().mean(),
            }.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.planted", description=__doc__)
    parser.add_argument("cohorts", nargs="+", type=Path)
    parser.add_argument("--only", choices=["focal", "transfer"])
    options = parser.parse_args()
    columns = {cohort.name: {} for cohort in options.cohorts}
    for seed, cohort in enumerate(options.cohorts):
        with tempfile.TemporaryDirectory() as directory:
            if options.only != "transfer":
                columns[cohort.name] |= measure_focal(cohort, Path(directory, "focal"))
            if options.only != "focal":
                columns[cohort.name] |= measure_transfer(cohort, Path(directory), seed)
    table = pd.DataFrame(columns)
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string())


if __name__ == "__main__":
    main()
