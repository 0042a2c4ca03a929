"""Simulate T1 scans with a true effect, a confounded target and a null target, and run the demo.

The anatomy is nilearn's MNI152 template, with a small random warp for each participant.
"""

import logging
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.ndimage import distance_transform_edt, gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation

from gpuvae import io
from gpuvae.cohort.cohort import read_cohort
from gpuvae.results import Run, RunManifest
from gpuvae.simulation import write_simulation
from gpuvae.workflow.run import run

log = logging.getLogger(__name__)

TARGETS = ("age", "diagnosis", "handedness")
_VOXEL_MM = 4
_HEAD_MARGIN = 5  # voxels
_VENTRICLES_MM = np.array([0, -12, 16])
_LESIONS_MM = [(x, y, 26) for x in (-27, 27) for y in (-42, -12, 16)]


def _simulate_participants(
    participant_count: int, first_id: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return a random participants table in which diagnosis is confounded with site."""
    site = rng.permutation(np.resize(["A", "B"], participant_count))
    is_patient = rng.random(participant_count) < np.where(site == "B", 0.85, 0.15)
    return pd.DataFrame(
        {
            "participant_id": [
                f"sub-{first_id + number:03d}" for number in range(participant_count)
            ],
            "age": rng.uniform(20, 80, participant_count).round(1),
            "diagnosis": np.where(is_patient, "patient", "control"),
            "handedness": rng.permutation(np.resize(["left", "right"], participant_count)),
            "site": site,
        }
    )


def _build_head_simulator(
    brain_mask: np.ndarray, affine: np.ndarray, rng: np.random.Generator
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Return a function that maps a brain's voxels to a shaded head's, with a random affine."""
    distance_mm = distance_transform_edt(~np.pad(brain_mask, _HEAD_MARGIN), _VOXEL_MM)
    scalp = np.interp(distance_mm, [0, 4, 8, 12, 16, 20], [0, 0.1, 0.15, 0.9, 0.6, 0])
    positions = np.moveaxis(np.indices(scalp.shape), 0, -1) / scalp.shape - 0.5
    padded_affine = affine @ nib.affines.from_matvec(np.eye(3), [-_HEAD_MARGIN] * 3)

    def simulate_head(brain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        head = (np.pad(brain, _HEAD_MARGIN) + scalp) * (1 + positions @ rng.normal(0, 0.15, 3))
        rotation = Rotation.from_euler("xyz", rng.normal(0, [10, 4, 4]), degrees=True).as_matrix()
        pose = nib.affines.from_matvec(rotation * rng.normal(0.9, 0.03), rng.normal(0, 10, 3))
        return head, pose @ padded_affine

    return simulate_head


def _build_scan_simulator(
    rng: np.random.Generator, heads: bool
) -> Callable[[pd.Series], nib.Nifti1Image]:
    """Return a function that simulates a T1 scan from a row of the participants table."""
    from nilearn import datasets  # slow to import

    loaders = (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    templates = [load(resolution=1) for load in loaders]
    tissues = [gaussian_filter(template.get_fdata(dtype=np.float32), 1) for template in templates]
    affine = templates[0].affine @ np.diag([_VOXEL_MM] * 3 + [1])
    voxels = np.moveaxis(np.indices([n // _VOXEL_MM for n in tissues[0].shape]), 0, -1)
    coordinates_mm = nib.affines.apply_affine(affine, voxels)
    ventricle_offsets = coordinates_mm - _VENTRICLES_MM
    ventricle_weights = np.exp(
        -np.square(ventricle_offsets / [22, 45, 22]).sum(axis=-1, keepdims=True)
    )
    brain = map_coordinates(np.add(*tissues), np.moveaxis(voxels, -1, 0) * _VOXEL_MM, order=0)
    head_mask = gaussian_filter(brain, 1.3) > 0.3

    # A generator of its own, so that the brains are the same with and without their heads.
    simulate_head = _build_head_simulator(head_mask, affine, rng.spawn(1)[0]) if heads else None

    def generate_smooth_noise(sigma: float) -> np.ndarray:
        noise = gaussian_filter(
            rng.standard_normal(head_mask.shape, np.float32), sigma, truncate=2.5
        )
        return np.asarray(noise / noise.std())

    def simulate_scan(participant: pd.Series) -> nib.Nifti1Image:
        ageing = (participant["age"] + rng.normal(0, 5) - 20) / 60
        warp = np.stack([generate_smooth_noise(2) for _ in range(3)], axis=-1)
        source = voxels * _VOXEL_MM + warp - 0.55 * ageing * ventricle_weights * ventricle_offsets
        grey, white = (
            map_coordinates(tissue, np.moveaxis(source, -1, 0), order=1) for tissue in tissues
        )
        contrast = 0.42 + 0.05 * (participant["site"] == "B") - 0.05 * ageing + rng.normal(0, 0.01)
        values = 0.2 + contrast * grey + 0.8 * white
        if participant.get("lesion") == "yes":
            distance = np.linalg.norm(coordinates_mm - rng.choice(_LESIONS_MM), axis=-1)
            values *= 1 - 0.3 * (distance < rng.uniform(8, 13))
        values = head_mask * (
            values * (1 + 0.02 * generate_smooth_noise(5)) + 0.02 * generate_smooth_noise(0)
        )
        values, scan_affine = simulate_head(values) if simulate_head else (values, affine)
        values = (rng.uniform(600, 1200) * values).round().astype(np.int16)
        return nib.Nifti1Image(values, scan_affine)

    return simulate_scan


def simulate_brains(
    out: io.PathLike, people: int = 80, seed: int = 0, lesions: int = 0, heads: bool = False
) -> Path:
    """Write simulated T1 scans at 4 mm as a BIDS cohort, and return its directory.

    `age` widens the ventricles and darkens the cortex. `diagnosis` and `handedness` have no effect,
    but most patients are scanned at `site` B, where grey matter is brighter. Of the `people`
    participants, the first `lesions` have a dark white matter lesion, marked in a `lesion` column.
    With `heads`, the scans are raw: each has a scalp, a bias field, and its own position and size.
    """
    rng = np.random.default_rng(seed)
    table = _simulate_participants(people, 1 + 1000 * seed, rng)
    if lesions:
        table["lesion"] = np.where(np.arange(people) < lesions, "yes", "no")
    fingerprint = io.compute_fingerprint("brains", people, seed, lesions, heads)
    return write_simulation(
        out, fingerprint, table, "anat/{}_T1w.nii.gz", lambda: _build_scan_simulator(rng, heads)
    )


def demo(out: io.PathLike = "runs/demo", *, device: str = "auto") -> Run:
    """Simulate a cohort in `out/simulated`, and run the default recipe on it in `out`."""
    log.info(
        "This cohort is simulated: age has an effect, diagnosis is confounded with site, and "
        "handedness has no effect."
    )
    with io.lock_directory(out, "run") as locked_directory:
        cohort = read_cohort(simulate_brains(locked_directory.path / "simulated"))
        previous = locked_directory.read_manifest(RunManifest)
    is_demo = bool(previous and previous.simulated)
    # On a GPU, so few steps take less time than compiling them would.
    settings = {"train.compile": False}
    return run(cohort, out, TARGETS, settings=settings, device=device, overwrite=is_demo)
