"""Writers of small simulated surface scans and cohorts, in each format that gpuvae reads."""

import functools

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import cifti2, gifti

import gpuvae as gv
from gpuvae.store.space.meshes import load_fsaverage_mesh

VERTEX_COUNT = 642  # per hemisphere, of fsaverage3
TR = 0.8
PARCEL_COUNT = 24
HEMISPHERES = ("left", "right")
# `{id}` is the participant, and `{h}` the hemisphere's label.
FILE_NAMES = {
    "mgh": "{id}/surf/{h}.measure.fsaverage3.mgh",
    "mgz": "{id}/surf/{h}.measure.fsaverage3.mgz",
    "shape.gii": "{id}/anat/{id}_hemi-{h}_space-fsaverage3_thickness.shape.gii",
    "func.gii": "{id}/func/{id}_task-rest_hemi-{h}_space-fsaverage3_bold.func.gii",
    "dscalar": "{id}/anat/{id}_space-fsLR_thickness.dscalar.nii",
    "pscalar": "{id}/anat/{id}_space-fsLR_thickness.pscalar.nii",
    "dtseries": "{id}/func/{id}_task-rest_space-fsLR_bold.dtseries.nii",
    "ptseries": "{id}/func/{id}_task-rest_space-fsLR_bold.ptseries.nii",
}
_CIFTI_INTENTS = {"dtseries": 3002, "ptseries": 3004, "dscalar": 3006, "pscalar": 3008}


@functools.cache
def get_coordinates(vertex_count=VERTEX_COUNT):
    """Return (2 * vertex_count, 3): fsaverage's midthickness in mm, left hemisphere first."""
    return np.vstack([load_fsaverage_mesh(name, vertex_count).coordinates for name in HEMISPHERES])


def make_spot(centre_mm, width_mm=15, vertex_count=VERTEX_COUNT):
    """Return a Gaussian (2 * vertex_count,) with its peak of about 1 at `centre_mm`."""
    distances = np.linalg.norm(get_coordinates(vertex_count) - centre_mm, axis=1)
    return np.exp(-np.square(distances / width_mm) / 2)


def get_medial_wall(vertex_count=VERTEX_COUNT):
    """Return (2 * vertex_count,) booleans: the 8% of vertices that are nearest the centre."""
    distances = np.linalg.norm((get_coordinates(vertex_count) - [0, -12, 5]) * [2, 1, 1], axis=1)
    return distances < np.percentile(distances, 8)


EFFECT_MM = (-50, -20, 40)  # in the left hemisphere
NETWORK_CENTRES_MM = [(x, y, z) for x in (-45, 45) for y in (-60, 25) for z in (0, 40)]


def make_thickness(seed=0, effect=0.0, vertex_count=VERTEX_COUNT):
    """Return a smooth map (2 * vertex_count,) around 2.5, with zeros in the medial wall.

    `effect` is added at `EFFECT_MM`.
    """
    coordinates = get_coordinates(vertex_count)
    rng = np.random.default_rng(seed)
    anatomy = 2.5 + 0.3 * np.sin(coordinates / [17, 23, 13]).sum(axis=1)
    waves = np.cos(coordinates @ rng.normal(0, 1 / 12, (3, 24)) + rng.uniform(0, 7, 24))
    individual = 0.025 * waves.sum(axis=1) + rng.normal(0, 0.02, len(coordinates))
    values = anatomy + individual + effect * make_spot(EFFECT_MM, vertex_count=vertex_count)
    return (values * ~get_medial_wall(vertex_count)).astype(np.float32)


def make_series(frame_count=40, seed=0, coupling=0.0, vertex_count=VERTEX_COUNT):
    """Return BOLD (frame_count, 2 * vertex_count) around 1000, with zeros in the medial wall.

    It mixes a network at each of `NETWORK_CENTRES_MM`. `coupling` correlates the first and last.
    """
    rng = np.random.default_rng(seed)
    sources = rng.normal(size=(frame_count, len(NETWORK_CENTRES_MM)))
    sources[:, -1] = coupling * sources[:, 0] + np.sqrt(1 - coupling**2) * sources[:, -1]
    networks = np.stack([make_spot(centre, 20, vertex_count) for centre in NETWORK_CENTRES_MM])
    fluctuation = 0.02 * sources @ networks + rng.normal(0, 0.005, (frame_count, 2 * vertex_count))
    return (400 * make_thickness(seed, 0, vertex_count) * (1 + fluctuation)).astype(np.float32)


@functools.cache
def build_dense_axis(vertex_count=VERTEX_COUNT):
    """Return the `BrainModelAxis` of the vertices outside the medial wall."""
    left, right = (
        cifti2.BrainModelAxis.from_mask(~is_wall, f"cortex_{name}")
        for name, is_wall in zip(
            HEMISPHERES, get_medial_wall(vertex_count).reshape(2, -1), strict=True
        )
    )
    return left + right


@functools.cache
def get_parcel_labels(vertex_count=VERTEX_COUNT):
    """Return the parcel of each column of `build_dense_axis`: its nearest icosahedral vertex."""
    coordinates = get_coordinates(vertex_count).reshape(2, -1, 3)
    count = PARCEL_COUNT // 2
    labels = []
    for index, is_wall in enumerate(get_medial_wall(vertex_count).reshape(2, -1)):
        points = coordinates[index][~is_wall]
        distances = np.linalg.norm(points[:, None] - points[:count], axis=-1)
        labels.append(index * count + distances.argmin(axis=1))
    return np.concatenate(labels)


def save_cifti(path, values, axis, tr=TR):
    """Save `values` (n_rows, len(axis)) as the CIFTI type that `path` names, and return `path`."""
    cifti_type = path.name.split(".")[-2]
    values = np.atleast_2d(values)
    if cifti_type.endswith("tseries"):
        rows = cifti2.SeriesAxis(0, tr, len(values))
    else:
        rows = cifti2.ScalarAxis([f"map {index + 1}" for index in range(len(values))])
    image = nib.Cifti2Image(values, (rows, axis))
    image.nifti_header.set_intent(_CIFTI_INTENTS[cifti_type])
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def save_hemisphere(path, values, tr=TR):
    """Save one hemisphere's `values` (n_rows, n_vertices) as GIFTI or MGH, and return `path`."""
    values = np.atleast_2d(values).astype(np.float32)
    if ".gii" in path.suffixes:
        meta = {"TimeStep": str(1000 * tr)} if len(values) > 1 else {}
        intent = "shape" if ".shape" in path.suffixes else "time series" if meta else "none"
        image = nib.GiftiImage(darrays=[gifti.GiftiDataArray(v, intent, meta=meta) for v in values])
    else:
        data = values.T[:, None, None]
        image = nib.MGHImage(data if len(values) > 1 else data[..., 0], np.eye(4))
        image.header["tr"] = 1000 * tr
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def save_surface_scan(path, values, tr=TR):
    """Save `values` ([n_rows,] 2 * vertex_count) in the format of `path`, and return the paths.

    A GIFTI or MGH `path` has `{h}` for the hemisphere. CIFTI files omit the medial wall.
    """
    values = np.atleast_2d(values)
    if path.suffix != ".nii":
        labels = ("L", "R") if ".gii" in path.suffixes else ("lh", "rh")
        paths = (type(path)(str(path).replace("{h}", label)) for label in labels)
        halves = np.split(values, 2, axis=1)
        return [save_hemisphere(*arguments, tr) for arguments in zip(paths, halves, strict=True)]
    vertex_count = values.shape[1] // 2
    values, axis = values[:, ~get_medial_wall(vertex_count)], build_dense_axis(vertex_count)
    if path.name.split(".")[-2].startswith("p"):
        labels = get_parcel_labels(vertex_count)
        masks = [labels == label for label in range(PARCEL_COUNT)]
        values = np.stack([values[:, mask].mean(axis=1) for mask in masks], axis=1)
        parcels = [(f"parcel {index + 1}", axis[mask]) for index, mask in enumerate(masks)]
        axis = cifti2.ParcelsAxis.from_brain_models(parcels)
    return [save_cifti(path, values, axis, tr)]


def make_surface_cohort(directory, file_format, scans, first=0, **columns):
    """Write one participant per scan to `directory/scans`, and return the cohort.

    Args:
        file_format: A key of `FILE_NAMES`.
        scans: Results of `make_thickness` or `make_series`.
        first: The number of the first id.
        columns: Of the participants table.
    """
    participant_ids = [f"sub-{first + n:03d}" for n in range(len(scans))]
    for participant_id, values in zip(participant_ids, scans, strict=True):
        name = FILE_NAMES[file_format].replace("{id}", participant_id)
        save_surface_scan(directory / "scans" / name, values)
    table = pd.DataFrame({"participant_id": participant_ids, **columns})
    table.to_csv(directory / "scans/participants.tsv", sep="\t", index=False)
    return gv.read_cohort(directory / "scans")


def simulate_surface_cohort(
    directory, file_format, participant_count=24, frame_count=0, seed=0, vertex_count=VERTEX_COUNT
):
    """Write a cohort with the columns `age`, `diagnosis` and `noise`, and return it.

    In maps, `age` thins the cortex at `EFFECT_MM`, and patients have no effect. In series, which
    `frame_count` selects, patients' first and last networks are coupled, and `age` has no effect.
    """
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 80, participant_count).round(1)
    is_patient = rng.permutation(participant_count) % 2 == 1
    seeds = 1000 * seed + np.arange(participant_count)
    scans = [
        make_series(frame_count, seeds[n], 0.8 * is_patient[n], vertex_count)
        if frame_count
        else make_thickness(seeds[n], (50 - age[n]) / 40, vertex_count)
        for n in range(participant_count)
    ]
    diagnosis = np.where(is_patient, "patient", "control")
    noise = rng.normal(size=participant_count).round(3)
    return make_surface_cohort(
        directory, file_format, scans, 1000 * seed, age=age, diagnosis=diagnosis, noise=noise
    )
