"""Simulated BOLD cohorts in .nii.gz, with different data in every scan."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip
from scipy.ndimage import gaussian_filter

_NETWORK_COUNT = 200
_FIELD_OF_VIEW_MM = 159


def write_cohort(
    directory: Path, participant_count: int, frame_count: int, shape: tuple[int, ...]
) -> None:
    """Write int16 scans and participants.tsv to the new `directory`.

    Each scan is an ellipsoid of smooth networks with decreasing amplitudes, plus white noise. Age
    and sex affect both the mean image and the amplitudes.
    """
    rng = np.random.default_rng(0)
    brain_mask = np.linalg.norm((np.indices(shape).T + 0.5) / shape * 2 - 1, axis=-1) < 0.94
    fields = (
        gaussian_filter(rng.standard_normal(brain_mask.shape), 2) for _ in range(_NETWORK_COUNT)
    )
    networks = np.stack([field[brain_mask] for field in fields], dtype=np.float32)
    networks /= np.arange(1, _NETWORK_COUNT + 1)[:, None] ** 0.5
    networks /= np.linalg.norm(networks, axis=0).mean()
    # A constant mean image would be detected as demeaned data.
    anatomy = 8000 + 500 * np.cos(np.arange(brain_mask.sum()) / 9)
    traits = rng.normal(size=(participant_count, 2))
    effects = rng.normal(0, 0.05, (2, _NETWORK_COUNT))
    affine = np.diag([max(3, _FIELD_OF_VIEW_MM / shape[0])] * 3 + [1])
    ids = [f"sub-{index:05d}" for index in range(participant_count)]

    def write_scan(index: int) -> None:
        scan_rng = np.random.default_rng([1, index])
        log_amplitudes = traits[index] @ effects + scan_rng.normal(0, 0.3, _NETWORK_COUNT)
        series = (
            scan_rng.normal(size=(frame_count, _NETWORK_COUNT)) * np.exp(log_amplitudes)
            + 5 * log_amplitudes
        )
        values = series.astype(np.float32) @ networks
        values += scan_rng.standard_normal(values.shape, np.float32)
        volume = np.zeros((frame_count, *brain_mask.shape), dtype=np.int16)
        volume[:, brain_mask] = anatomy + 80 * values
        image = nib.Nifti1Image(volume.T, affine)
        (directory / f"{ids[index]}_bold.nii.gz").write_bytes(igzip.compress(image.to_bytes()))

    directory.mkdir()
    with ThreadPoolExecutor(min(joblib.cpu_count(), 16)) as pool:
        list(pool.map(write_scan, range(participant_count)))
    sex = np.where(traits[:, 1] > np.median(traits[:, 1]), "F", "M")
    table = pd.DataFrame({"participant_id": ids, "age": 55 + 8 * traits[:, 0], "sex": sex})
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)


def write_fmriprep_cohort(directory: Path, participant_count: int, frame_count: int) -> None:
    """Write scans and masks like fMRIPrep's: float32, 2 mm, background noise, gzip level 1."""
    shape = (97, 115, 97)
    coordinates = (np.indices(shape).T + 0.5) / shape * 2 - 1
    brain_mask = np.linalg.norm(coordinates / [0.72, 0.78, 0.72], axis=-1) < 1
    affine = nib.affines.from_matvec(2 * np.eye(3), [-96.5, -132.5, -78.5])

    def write_scan(index: int) -> None:
        rng = np.random.default_rng(index)
        mean = np.where(
            brain_mask, 8000 + 4000 * gaussian_filter(rng.normal(size=brain_mask.shape), 1), 100
        )
        series = 80 * rng.standard_normal((frame_count, *brain_mask.shape), np.float32)
        series += mean.astype(np.float32)
        stem = directory / f"sub-{index:03d}_task-rest_space-MNI152NLin2009cAsym_res-2"
        nib.save(nib.Nifti1Image(series.T, affine), f"{stem}_desc-preproc_bold.nii.gz")
        nib.save(
            nib.Nifti1Image(brain_mask.T.astype(np.uint8), affine), f"{stem}_desc-brain_mask.nii.gz"
        )

    directory.mkdir()
    with ThreadPoolExecutor(min(joblib.cpu_count(), 8)) as pool:
        list(pool.map(write_scan, range(participant_count)))
