"""The conventional alternative to gpuvae: nilearn features, ridge regression and five folds.

Features are all voxels at 3 mm for 3D scans, and an atlas's tangent connectivity for 4D scans. It
uses every core, and only computes the scores, which it prints as JSON.
"""

import argparse
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from nilearn import image
from nilearn.connectome import ConnectivityMeasure
from nilearn.maskers import NiftiLabelsMasker
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, roc_auc_score
from sklearn.model_selection import KFold

Folds = list[tuple[np.ndarray, np.ndarray]]


def _load_voxels(path: Path) -> np.ndarray:
    """Return a 3D scan as a flat array, smoothed and resampled to 3 mm if it is finer."""
    scan = nib.load(path)
    if min(scan.header.get_zooms()[:3]) < 2.9:
        smoothed = image.smooth_img(scan, 3)
        scan = image.resample_img(smoothed, target_affine=3 * np.eye(3), interpolation="linear")
    return scan.get_fdata(dtype=np.float32).ravel()


def compute_voxel_features(paths: list[Path], folds: Folds) -> list[np.ndarray]:
    """Return the (n_scans, n_voxels) matrix of foreground voxels, once for each fold."""
    rows = np.stack(Parallel(-1)(map(delayed(_load_voxels), paths)))
    mean = rows.mean(axis=0)
    return [rows[:, mean > 0.1 * np.percentile(mean[mean > 0], 98)]] * len(folds)


def compute_connectivity_features(paths: list[Path], folds: Folds, atlas: str) -> list[np.ndarray]:
    """Return each fold's (n_scans, n_features) tangent connectivity, fitted on its training set."""
    labels = image.resample_to_img(atlas, image.index_img(paths[0], 0), interpolation="nearest")
    masker = NiftiLabelsMasker(labels, detrend=True, standardize="zscore_sample").fit()
    series = Parallel(-1)(map(delayed(masker.transform), paths))

    def compute_tangent(train: np.ndarray) -> np.ndarray:
        measure = ConnectivityMeasure(kind="tangent", vectorize=True)
        return measure.fit([series[index] for index in train]).transform(series)

    return Parallel(-1)(delayed(compute_tangent)(train) for train, _ in folds)


def cross_validate(column: pd.Series, fold_features: list[np.ndarray], folds: Folds) -> float:
    """Return ridge regression's mean score over `folds`: AUC for a binary `column`, else MAE."""
    is_binary = column.nunique() == 2
    labels = (column == column.max() if is_binary else column.str.rstrip("+")).to_numpy(float)
    metric = roc_auc_score if is_binary else mean_absolute_error
    fold_scores = []
    for (train, test), features in zip(folds, fold_features, strict=True):
        ridge = RidgeCV(features[train].var(axis=0).sum() * np.logspace(-3, 2, 16))
        fold_scores.append(
            metric(labels[test], ridge.fit(features[train], labels[train]).predict(features[test]))
        )
    return float(np.mean(fold_scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--atlas")
    options = parser.parse_args()
    table = pd.read_csv(options.data / "participants.tsv", sep="\t", dtype=str)
    path_by_id = {path.name.split("_")[0]: path for path in options.data.rglob("sub-*.nii*")}
    paths = [path_by_id[participant_id] for participant_id in table["participant_id"]]
    folds = list(KFold(5, shuffle=True, random_state=0).split(paths))
    fold_features = (
        compute_connectivity_features(paths, folds, options.atlas)
        if options.atlas
        else compute_voxel_features(paths, folds)
    )
    print(
        json.dumps(
            {name: cross_validate(table[name], fold_features, folds) for name in options.targets}
        )
    )


if __name__ == "__main__":
    main()
