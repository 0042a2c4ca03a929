"""Fast simulation of BOLD scans of an ellipsoid, with known effects."""

import json
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from gpuvae import io

TR = 2.0
_FIELD_OF_VIEW_MM = np.array([150.0, 180.0, 140.0])
_BRAIN_RADII_MM = np.array([62.0, 76.0, 58.0])
SEX_EFFECT_AT_MM = (-32.0, 25.0, 8.0)  # left hemisphere only
_NETWORK_CENTRES_MM = [(x, y, z) for x in (-28, 28) for y in (-34, 30) for z in (-18, 22)]


def _simulate_scan(
    participant: pd.Series, coordinates_mm: np.ndarray, frames: int, rng: np.random.Generator
) -> np.ndarray:
    """Return one participant's voxel values (x, y, z, frames) at `coordinates_mm` (x, y, z, 3)."""

    def compute_gaussian(centre: tuple[float, ...], width: float) -> np.ndarray:
        return np.asarray(np.exp(-np.square((coordinates_mm - centre) / width).sum(axis=-1) / 2))

    radius = np.linalg.norm(coordinates_mm / _BRAIN_RADII_MM, axis=-1)
    texture = gaussian_filter(rng.normal(size=radius.shape), 1.2)
    anatomy = 0.8 + 0.2 * np.cos(4 * radius) + 0.04 * texture / texture.std()
    anatomy -= 0.6 * compute_gaussian((0, 0, 0), 8 + 0.16 * participant["age"] + rng.normal(0, 0.8))
    anatomy += (0.14 * (participant["sex"] == "M") + rng.normal(0, 0.04)) * compute_gaussian(
        SEX_EFFECT_AT_MM, 14
    )
    series = rng.normal(size=(len(_NETWORK_CENTRES_MM), frames))
    coupling = np.clip(
        0.6 * (participant["diagnosis"] == "patient") + rng.normal(0, 0.15), -0.9, 0.9
    )
    series[7] = coupling * series[0] + np.sqrt(1 - coupling**2) * series[7]
    signal = (
        np.stack([compute_gaussian(centre, 17) for centre in _NETWORK_CENTRES_MM], axis=-1) @ series
    )
    fluctuation = 0.02 * signal + 0.006 * rng.normal(size=signal.shape)
    return np.asarray(
        rng.uniform(800, 4000) * (anatomy * (radius < 1))[..., None] * (1 + fluctuation)
    )


def write_simulation(
    out: io.PathLike,
    fingerprint: str,
    table: pd.DataFrame,
    path_template: str,
    create_image_builder: Callable[[], Callable[[pd.Series], nib.Nifti1Image]],
) -> Path:
    """Write a simulated BIDS cohort to `out` unless it is up to date, and return its path.

    Args:
        out: The output directory.
        fingerprint: Identifies the simulation's parameters.
        table: The participants table.
        path_template: A scan's path in its participant's directory, with `{}` for the id.
        create_image_builder: Returns a function from a row of `table` to its image. It is called
            only if the cohort is written.
    """
    with io.lock_directory(out, io.SIMULATION_ARTIFACT_TYPE) as directory:
        if not directory.is_up_to_date(fingerprint):
            directory.mark_unfinished(fingerprint, "sub-*")
            build_image = create_image_builder()
            for _, participant in table.iterrows():
                image = build_image(participant)
                image.header.set_xyzt_units("mm", "sec")
                participant_id = participant["participant_id"]
                with io.write_atomically(
                    directory.path / participant_id / path_template.format(participant_id)
                ) as temporary_path:
                    nib.save(image, temporary_path)
            io.write_table(directory.path / "participants.tsv", table)
            description = {"Name": "Simulated by gpuvae", "BIDSVersion": "1.9.0"}
            io.write_text(directory.path / "dataset_description.json", json.dumps(description))
            directory.mark_finished(io.Manifest())
        return directory.path


def simulate(
    out: io.PathLike, people: int = 80, frames: int = 60, voxel_mm: float = 8.0, seed: int = 0
) -> Path:
    """Write a simulated BIDS cohort to `out`, and return its directory.

    `age` widens a dark central region, `sex` M brightens a region on the left, and `diagnosis`
    patient correlates two networks. `site` has no effect.

    Args:
        out: The output directory.
        people: The number of participants.
        frames: The number of frames in each scan. 1 gives 3D scans.
        voxel_mm: The isotropic voxel size.
        seed: Seeds the table and the scans.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "participant_id": [f"sub-{index + 1:03d}" for index in range(people)],
            "age": rng.uniform(20, 80, people).round(1),
            **{
                column: rng.permutation(np.resize(values, people))
                for column, values in {
                    "sex": ["F", "M"],
                    "diagnosis": ["control", "patient"],
                    "site": ["A", "B"],
                }.items()
            },
        }
    )
    shape = np.ceil(_FIELD_OF_VIEW_MM / voxel_mm).astype(int)
    affine = nib.affines.from_matvec(np.eye(3) * voxel_mm, -(shape - 1) * voxel_mm / 2)
    coordinates_mm = nib.affines.apply_affine(
        affine, np.moveaxis(np.indices(shape.tolist()), 0, -1)
    )

    def build_image(participant: pd.Series) -> nib.Nifti1Image:
        image = nib.Nifti1Image(
            _simulate_scan(participant, coordinates_mm, frames, rng).round().astype(np.int16),
            affine,
        )
        image.header["pixdim"][4] = TR
        return image

    fingerprint = io.compute_fingerprint(people, frames, voxel_mm, seed)
    return write_simulation(
        out, fingerprint, table, "func/{}_task-rest_bold.nii.gz", lambda: build_image
    )
