"""Write the small simulated inputs that the manual's examples name."""

import nibabel as nib
import numpy as np
import pandas as pd

import gpuvae as gv
from gpuvae.store.space.meshes import load_fsaverage_mesh
from tests.support import make_brain, save_scan
from tests.surface_support import VERTEX_COUNT, make_series, make_thickness, save_surface_scan

PARTICIPANT_COUNT = 12
FRAME_COUNT = 48


def write_participants(directory, participant_ids, **columns):
    """Write `directory/participants.tsv` with random ages, a diagnosis and `columns`."""
    table = pd.DataFrame(
        {
            "participant_id": participant_ids,
            "age": np.random.default_rng(0).uniform(20, 80, len(participant_ids)).round(1),
            "diagnosis": np.resize(["control", "patient"], len(participant_ids)),
            **columns,
        }
    )
    directory.mkdir(exist_ok=True)
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)


def build_bids_ids():
    return [f"sub-{number:02d}" for number in range(1, PARTICIPANT_COUNT + 1)]


def build_fmriprep_confounds(rng):
    """Return random values for the columns of nilearn's `simple` strategy."""
    signals = [f"{motion}_{axis}" for motion in ("trans", "rot") for axis in "xyz"]
    columns = [
        signal + expansion
        for signal in (*signals, "csf", "white_matter")
        for expansion in ("", "_derivative1", "_power2", "_derivative1_power2")
    ]
    return pd.DataFrame(rng.normal(size=(FRAME_COUNT, len(columns))), columns=columns).assign(
        cosine00=np.cos(np.linspace(0, np.pi, FRAME_COUNT)),
        framewise_displacement=rng.uniform(0.05, 0.3, FRAME_COUNT),
    )


def write_fmriprep(directory):
    """Write BOLD scans in two spaces, with confounds. As in fMRIPrep, the table is outside."""
    for seed, participant_id in enumerate(build_bids_ids()):
        stem = f"{participant_id}/func/{participant_id}_task-rest"
        for space in ("MNI152NLin2009cAsym", "MNI152NLin6Asym"):
            path = directory / f"{stem}_space-{space}_desc-preproc_bold.nii.gz"
            save_scan(path, make_brain(frames=FRAME_COUNT, seed=seed))
        build_fmriprep_confounds(np.random.default_rng(seed)).to_csv(
            directory / f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False
        )
    write_participants(directory.parent, build_bids_ids())


def write_cat12(directory):
    """Write a grey matter map and a white matter map for each participant."""
    participant_ids = [f"P{number:02d}" for number in range(PARTICIPANT_COUNT)]
    for index, participant_id in enumerate(participant_ids):
        for tissue in (1, 2):
            density = make_brain(seed=2 * index + tissue) / 1500
            save_scan(directory / f"mri/mwp{tissue}{participant_id}.nii", density)
    write_participants(directory, participant_ids)


def write_lesions(directory):
    """Write a binary mask of one spherical lesion for each participant."""
    rng = np.random.default_rng(0)
    voxels = np.moveaxis(np.indices((16, 18, 14)), 0, -1)
    for participant_id in build_bids_ids():
        distances = np.linalg.norm(voxels - rng.uniform(4, 11, 3), axis=-1)
        mask = (distances < rng.uniform(2, 3.5)).astype(np.uint8)
        save_scan(directory / f"{participant_id}_lesion.nii.gz", mask)
    write_participants(directory, build_bids_ids(), nihss=rng.permutation(PARTICIPANT_COUNT))


def write_hcp(directory):
    """Write two dense series for each participant, and both hemispheres' meshes outside."""
    participant_ids = [100206 + 101 * index for index in range(PARTICIPANT_COUNT)]
    for participant_id in participant_ids:
        for index, name in enumerate(("rfMRI_REST1_LR", "rfMRI_REST2_RL")):
            results = directory / f"{participant_id}/MNINonLinear/Results"
            path = results / name / f"{name}_Atlas_MSMAll_hp2000_clean.dtseries.nii"
            save_surface_scan(path, make_series(20, participant_id + index))
    write_participants(directory, participant_ids)
    for label, hemisphere in (("L", "left"), ("R", "right")):
        mesh = load_fsaverage_mesh(hemisphere, VERTEX_COUNT)
        arrays = [
            nib.gifti.GiftiDataArray(mesh.coordinates.astype(np.float32), "pointset"),
            nib.gifti.GiftiDataArray(mesh.faces.astype(np.int32), "triangle"),
        ]
        name = f"S1200.{label}.midthickness_MSMAll.32k_fs_LR.surf.gii"
        nib.save(nib.GiftiImage(darrays=arrays), directory.parent / name)


def write_freesurfer(directory):
    """Write a subjects directory with resampled thickness, and a coarse `fsaverage` subject."""
    for seed, participant_id in enumerate(build_bids_ids()):
        path = directory / participant_id / "surf/{h}.thickness.fwhm10.fsaverage.mgh"
        save_surface_scan(path, make_thickness(seed))
    write_participants(directory, build_bids_ids())
    mesh_directory = directory / "fsaverage/surf"
    mesh_directory.mkdir(parents=True)
    for label, hemisphere in (("lh", "left"), ("rh", "right")):
        mesh = load_fsaverage_mesh(hemisphere, VERTEX_COUNT)
        path = mesh_directory / f"{label}.pial"
        nib.freesurfer.write_geometry(path, mesh.coordinates, mesh.faces, create_stamp="simulated")


def write_training_ids(path):
    path.write_text("\n".join(f"sub-{number:03d}" for number in range(1, 29)))


# By the path that examples use. Each function writes its input to the path that it is given.
INPUT_WRITERS = {
    "scans": lambda path: gv.simulate(path, people=40, frames=24, voxel_mm=14),
    "new-scans": lambda path: gv.simulate(path, people=40, frames=24, voxel_mm=14, seed=1),
    "heads": lambda path: gv.simulate_brains(path, people=8, heads=True),
    "fmriprep": write_fmriprep,
    "hcp": write_hcp,
    "subjects": write_freesurfer,
    "cat12": write_cat12,
    "lesions": write_lesions,
    "training.txt": write_training_ids,
    "runs/age": lambda path: gv.run(gv.read_cohort("scans"), path, ["age"]),
}
