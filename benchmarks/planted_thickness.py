"""Measure `gpuvae deviations` on real cortical thickness, with planted focal thinning.

The cohort has an `ID_{lh,rh}*.mgh` pair on fsaverage5 for each participant. For each seed, a norm
is fitted to a random 60% of them. The others measure its calibration. The saved norm then maps them
again with a geodesic disc of thinning at a random vertex.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.sparse import diags_array
from scipy.sparse.csgraph import dijkstra
from scipy.stats import kstest
from sklearn.metrics import average_precision_score

import gpuvae as gv
from benchmarks.planted import compute_auc

REFERENCE_FRACTION = 0.6
# The radius in mm, the thinning in mm, and the FWHM in mm of the smoothing that follows.
LESIONS = {"small": (15, 1.0, 20), "large": (25, 0.7, 20), "unsmoothed": (15, 0.5, 0)}


def make_lesions(space, count, lesion, rng) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` random discs and their changes in mm, both (count, n_voxels)."""
    radius_mm, thinning_mm, fwhm_mm = lesion
    lengths = space.adjacency.astype(float)
    starts, ends = (space.coordinates_mm[columns] for columns in lengths.nonzero())
    lengths.data = np.linalg.norm(starts - ends, axis=1)
    centres = rng.integers(space.n_voxels, size=count)
    discs = dijkstra(lengths, indices=centres, limit=radius_mm) <= radius_mm
    # Like FreeSurfer, average each vertex with its neighbours repeatedly.
    neighbourhoods = space.adjacency + diags_array(np.ones(space.n_voxels))
    step_variance = 3 / 7 * np.square(lengths.data).mean()
    changes = -thinning_mm * discs.T
    for _ in range(round(fwhm_mm**2 / (8 * np.log(2)) / step_variance)):
        changes = neighbourhoods @ changes / neighbourhoods.sum(axis=1)[:, None]
    return discs, changes.T


def write_changed_cohort(cohort, space, participant_ids, changes, directory: Path):
    """Write the maps of `participant_ids` plus `changes` to `directory`, and return the cohort."""
    directory.mkdir()
    for participant_id, change in zip(participant_ids, changes, strict=True):
        paths = sorted(cohort.root.glob(f"{participant_id}_*.mgh"))
        for path, half in zip(paths, np.split(space.unmask(change), 2), strict=True):
            image = nib.load(path)
            values = (image.get_fdata() + half.reshape(image.shape)).clip(min=0).astype("f4")
            nib.save(nib.MGHImage(values, image.affine, image.header), directory / path.name)
    table = cohort.participants
    return gv.read_cohort(directory, table[table["participant_id"].isin(participant_ids)])


def load_absolute_z(space, directory: Path, participant_ids) -> np.ndarray:
    return np.abs([space.load_image(directory / f"{name}_z") for name in participant_ids])


def measure_split(cohort, directory: Path, seed: int) -> dict[str, float]:
    """Return the calibration and the localisation of one random split of `cohort`."""
    rng = np.random.default_rng(seed)
    all_ids = rng.permutation(cohort.participants["participant_id"].tolist()).tolist()
    query = f"participant_id in {all_ids[: round(REFERENCE_FRACTION * len(all_ids))]}"
    table = gv.deviations(cohort, directory / "fitted", query, settings={"seed": seed})
    held_out = table.query("not reference").dropna(subset="score")
    ids = held_out["participant_id"].tolist()
    space = gv.load_norm(directory / "fitted", "cpu").space
    subdirectories = {"focal": "maps", "plain": "plain_maps"}
    results = {
        "withheld": 1 - len(ids) / (~table["reference"]).sum(),
        "held-out with p <= 0.05": (held_out["p_value"] <= 0.05).mean(),
        "held-out p-values' test of uniformity": kstest(held_out["p_value"], "uniform").pvalue,
        "significant overlap peaks": len(pd.read_csv(directory / "fitted/peaks.tsv", sep="\t")),
    }
    for name, subdirectory in subdirectories.items():
        z = load_absolute_z(space, directory / "fitted" / subdirectory, ids)
        results[f"held-out |z| > 1.96, {name}"] = (z > 1.96).mean()
    for label, lesion in LESIONS.items():
        discs, changes = make_lesions(space, len(ids), lesion, rng)
        planted = write_changed_cohort(cohort, space, ids, changes, directory / f"{label}-scans")
        scores = gv.deviations(planted, directory / label, norm=directory / "fitted")
        is_mapped = np.isin(ids, scores.dropna(subset="score")["participant_id"])
        results[f"{label}: withheld"] = 1 - is_mapped.mean()
        results[f"{label}: p <= 0.05"] = (scores["p_value"].dropna() <= 0.05).mean()
        results[f"{label}: AUC of the score"] = compute_auc(held_out["score"], scores["score"])
        for name, subdirectory in subdirectories.items():
            z = load_absolute_z(space, directory / label / subdirectory, np.array(ids)[is_mapped])
            pairs = list(zip(discs[is_mapped], z, strict=True))
            results[f"{label}: precision, {name}"] = np.mean(
                [average_precision_score(disc, row) for disc, row in pairs]
            )
            results[f"{label}: peak in the disc, {name}"] = np.mean(
                [disc[row.argmax()] for disc, row in pairs]
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.planted_thickness", description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    cohort, columns = gv.read_cohort(options.cohort), {}
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as directory:
            columns[seed] = measure_split(cohort, Path(directory), seed)
    table = pd.DataFrame(columns)
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string())


if __name__ == "__main__":
    main()
