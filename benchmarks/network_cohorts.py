"""Simulated BOLD cohorts with known spatial networks and one changed connection."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from scipy.signal import lfilter

PLANTED_CONNECTION = (1, 4)  # indices of the networks whose correlation is higher in patients
_RADII_MM = np.array([66.0, 80.0, 60.0])
_BLOB_SIGMA_MM = 11
_AUTOCORRELATION = 0.5


def simulate_time_series(
    covariance: np.ndarray, frame_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return autocorrelated series (frame_count, n_networks) with the given `covariance`."""
    white = rng.multivariate_normal(np.zeros(len(covariance)), covariance, frame_count)
    return lfilter([np.sqrt(1 - _AUTOCORRELATION**2)], [1, -_AUTOCORRELATION], white, axis=0)


def build_network_covariance(network_count: int, correlation: float, effect: float) -> np.ndarray:
    """Return a matrix of equal `correlation`s, with `effect` added to the planted connection."""
    covariance = correlation + (1 - correlation) * np.eye(network_count)
    covariance[PLANTED_CONNECTION] = covariance[PLANTED_CONNECTION[::-1]] = correlation + effect
    return covariance


def match_maps(maps: np.ndarray, true_maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each true map's match among `maps`, and their absolute correlation.

    Matches are one to one. A true map without one has the index -1 and the correlation 0.
    """
    correlations = np.abs(np.corrcoef(true_maps, maps)[: len(true_maps), len(true_maps) :])
    rows, columns = linear_sum_assignment(np.nan_to_num(correlations), maximize=True)
    indices, matched = np.full(len(true_maps), -1), np.zeros(len(true_maps))
    indices[rows], matched[rows] = columns, correlations[rows, columns]
    return indices, matched


def save_cifti_series(path: Path, values: np.ndarray, axis: nib.cifti2.Axis, tr: float) -> None:
    """Write `values` (n_frames, len(axis)) as a dtseries or ptseries file."""
    time_axis = nib.cifti2.SeriesAxis(0, tr, len(values))
    nib.save(nib.Cifti2Image(values.astype(np.float32), (time_axis, axis)), path)


@dataclass(frozen=True)
class NetworkCohort:
    """An ellipsoid with networks of two Gaussian blobs each. Every second participant is a patient.

    Attributes:
        amplitude: Of the strongest network's peak, in standard deviations of the noise.
        weakest: The amplitude of the weakest network, relative to the strongest.
        correlation: Between all networks' time series.
        effect: The change in the correlation of `PLANTED_CONNECTION` in patients.
        noise_sigma_mm: Smooths the noise.
        jitter_mm: The standard deviation of each blob's position between participants.
    """

    network_count: int = 10
    participant_count: int = 40
    frame_count: int = 150
    voxel_mm: float = 6
    amplitude: float = 1
    weakest: float = 0.5
    correlation: float = 0.1
    effect: float = 0.4
    noise_sigma_mm: float = 0
    jitter_mm: float = 0
    seed: int = 0

    @property
    def affine(self) -> np.ndarray:
        return nib.affines.from_matvec(self.voxel_mm * np.eye(3), -_RADII_MM - self.voxel_mm)

    def build_geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mask, its coordinates (n_voxels, 3), and blob centres (n_networks, 2, 3)."""
        shape = (2 * _RADII_MM // self.voxel_mm + 3).astype(int).tolist()
        grid_mm = nib.affines.apply_affine(self.affine, np.moveaxis(np.indices(shape), 0, -1))
        mask = np.linalg.norm(grid_mm / _RADII_MM, axis=-1) < 1
        rng = np.random.default_rng(self.seed)
        candidates = 0.85 * rng.choice(grid_mm[mask], 10 * self.network_count, replace=False)
        centres = [candidates[0]]
        while len(centres) < 2 * self.network_count:  # farthest-point sampling
            distances = np.linalg.norm(candidates[:, None] - centres, axis=-1).min(axis=1)
            centres.append(candidates[distances.argmax()])
        return mask, grid_mm[mask], rng.permutation(centres).reshape(-1, 2, 3)

    @staticmethod
    def build_maps(coordinates_mm: np.ndarray, centres_mm: np.ndarray) -> np.ndarray:
        """Return the maps (n_networks, n_voxels) of blobs at `centres_mm` (n_networks, 2, 3)."""
        squares = np.square(coordinates_mm - centres_mm[:, :, None]).sum(axis=-1)
        return np.exp(-squares / (2 * _BLOB_SIGMA_MM**2)).sum(axis=1, dtype=np.float32)

    def iterate_scans(self) -> Iterator[np.ndarray]:
        """Yield each participant's fluctuations (frame_count, n_voxels)."""
        mask, coordinates_mm, centres_mm = self.build_geometry()
        amplitudes = self.amplitude * np.geomspace(1, self.weakest, self.network_count)
        for index in range(self.participant_count):
            rng = np.random.default_rng([self.seed, index])
            covariance = build_network_covariance(
                self.network_count, self.correlation, index % 2 * self.effect
            )
            series = simulate_time_series(covariance, self.frame_count, rng) * amplitudes
            jitter_mm = rng.normal(0, self.jitter_mm, centres_mm.shape)
            noise = rng.standard_normal((self.frame_count, *mask.shape), np.float32)
            noise = gaussian_filter(noise, self.noise_sigma_mm / self.voxel_mm, axes=(1, 2, 3))
            maps = self.build_maps(coordinates_mm, centres_mm + jitter_mm)
            yield series.astype(np.float32) @ maps + noise[:, mask] / noise[:, mask].std()

    def write(self, directory: Path) -> list[Path]:
        """Write the scans and participants.tsv to the new `directory`, and return the scans."""
        directory.mkdir()
        mask = self.build_geometry()[0]
        ids = [f"sub-{index:03d}" for index in range(self.participant_count)]
        paths = [directory / f"{participant_id}_bold.nii.gz" for participant_id in ids]
        rng = np.random.default_rng(self.seed)
        for path, fluctuations in zip(paths, self.iterate_scans(), strict=True):
            volume = np.zeros((*mask.shape, self.frame_count), np.int16)
            volume[mask] = rng.normal(4000, 200, (mask.sum(), 1)) + 40 * fluctuations.T
            nib.save(nib.Nifti1Image(volume, self.affine), path)
        diagnosis = np.resize(["control", "patient"], len(ids))
        table = pd.DataFrame({"participant_id": ids, "diagnosis": diagnosis})
        table.to_csv(directory / "participants.tsv", sep="\t", index=False)
        return paths
