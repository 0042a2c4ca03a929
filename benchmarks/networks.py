"""Measure the spatial networks and their connection tests, beside nilearn.

- `recovery`: the match of the maps to simulated networks, and the time from files to maps, beside
  CanICA, which is given the true number of networks. The first cohort's times include imports.
- `planted`: whether one changed connection is a whole run's top finding.
- `null`: the proportion of studies without an effect that have any significant connection.
- `parcels`: ABIDE's regional series as ptseries, beside nilearn's tangent connectivity.
- `grayordinates`: a simulated dtseries cohort, with planted and with null labels.
"""

import argparse
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from nilearn.connectome import ConnectivityMeasure
from nilearn.decomposition import CanICA

import gpuvae as gv
from benchmarks import nilearn_peer
from benchmarks.calibration import build_study
from benchmarks.designs import HOLDOUT_COUNT, NULL_DESIGNS, SimulatedData
from benchmarks.network_cohorts import (
    PLANTED_CONNECTION,
    NetworkCohort,
    build_network_covariance,
    match_maps,
    save_cifti_series,
    simulate_time_series,
)
from gpuvae.errors import CohortError
from gpuvae.evaluation.connections import compare_connections, compute_connectivity
from gpuvae.evaluation.voxelwise import Contrast
from gpuvae.latents.spatial_networks import find_spatial_networks
from gpuvae.runtime.backend import select_backend

type Row = tuple[str, str]

COHORTS = {
    "white noise": NetworkCohort(),
    "smooth noise": NetworkCohort(noise_sigma_mm=4),
    "variable positions": NetworkCohort(amplitude=2, jitter_mm=4),
    "correlated networks": NetworkCohort(correlation=0.5, effect=0.3),
    "unequal amplitudes": NetworkCohort(amplitude=2, weakest=0.15),
    "weak networks": NetworkCohort(amplitude=0.4),
    "4 mm voxels": NetworkCohort(voxel_mm=4),
    "20 networks": NetworkCohort(network_count=20),
}
_NULL_NETWORK_COUNT = 10
_NULL_CORRELATION_STD = 0.07
_GRAYORDINATE_BLOCK_SIZE = 3000


def _find_maps_with_gpuvae(data: Path, latent_dim: int | str) -> nib.Nifti1Image:
    settings = {"model.views": "fluctuation", "model.latent_dim": latent_dim}
    with tempfile.TemporaryDirectory() as directory:
        store = gv.prepare(gv.read_cohort(data), directory, device="cpu")
        model = gv.train(store, settings=settings, device="cpu")
    return model.space.to_image(find_spatial_networks(model, select_backend("cpu")).maps)


def _find_maps_with_canica(paths: list[Path], count: int, job_count: int) -> nib.Nifti1Image:
    return CanICA(n_components=count, random_state=0, n_jobs=job_count).fit(paths).components_img_


def _match_true_maps(image: nib.Nifti1Image, cohort: NetworkCohort) -> tuple[np.ndarray, ...]:
    """Return `match_maps` of a 4D `image` and the true networks of `cohort`."""
    _, coordinates_mm, centres_mm = cohort.build_geometry()
    voxels = nib.affines.apply_affine(np.linalg.inv(image.affine), coordinates_mm)
    maps = image.get_fdata()[tuple(voxels.round().astype(int).T)].T
    return match_maps(maps, cohort.build_maps(coordinates_mm, centres_mm))


def measure_recovery(name: str, directory: Path) -> Iterator[Row]:
    """Yield each method's mean correlation with the true maps, and its time from the files."""
    cohort = COHORTS[name]
    paths = cohort.write(directory / "data")
    methods = {
        "gpuvae": partial(_find_maps_with_gpuvae, directory / "data", "auto"),
        "gpuvae, 32 latents": partial(_find_maps_with_gpuvae, directory / "data", 32),
        "CanICA, one job": partial(_find_maps_with_canica, paths, cohort.network_count, 1),
        "CanICA, all cores": partial(_find_maps_with_canica, paths, cohort.network_count, -1),
    }
    for method, find_maps in methods.items():
        start_time = time.perf_counter()
        image = find_maps()
        times = f"{time.perf_counter() - start_time:.1f} s"
        correlation = _match_true_maps(image, cohort)[1].mean()
        yield f"{name}: {method}", f"r = {correlation:.3f}, {image.shape[3]} maps, {times}"


def _describe_top_finding(run: gv.Run, target: str, map_indices: np.ndarray) -> str:
    """Say whether the first significant connection joins the planted networks' maps."""
    connections = run.table("connections")
    findings = connections[connections["significant"] & (connections["target"] == target)]
    expected = sorted(map_indices[list(PLANTED_CONNECTION)] + 1)
    is_top = findings[["network_a", "network_b"]].to_numpy().tolist()[:1] == [expected]
    return f"planted connection is first: {is_top}; {len(findings)} significant"


def measure_planted(name: str, directory: Path) -> Iterator[Row]:
    """Yield a run's top finding in a cohort with one changed connection."""
    cohort = replace(COHORTS[name], participant_count=60, voxel_mm=8)
    cohort.write(directory / "data")
    run = gv.run(gv.read_cohort(directory / "data"), directory / "run", "diagnosis", device="cpu")
    map_indices = _match_true_maps(nib.load(run.path / "maps/networks.nii.gz"), cohort)[0]
    verdict = run.table("verdicts")["verdict"].item()
    yield name, f"{verdict}; {_describe_top_finding(run, 'diagnosis', map_indices)}"


def has_significant_connection(data: SimulatedData, seed: int) -> bool:
    """Test network time series whose correlations are the features of a calibration design."""
    study = build_study(data, seed)
    rng = np.random.default_rng(seed)
    first, second = np.triu_indices(_NULL_NETWORK_COUNT, 1)
    features = data.features[:-HOLDOUT_COUNT, : len(first)]
    lengths = data.scan_columns.get("frames", np.full(len(data.labels), 120))[:-HOLDOUT_COUNT]
    lengths = lengths.astype(int)
    series = []
    for row, length in zip(features / features.std(), lengths, strict=True):
        matrix = np.eye(_NULL_NETWORK_COUNT)
        matrix[first, second] = matrix[second, first] = np.tanh(_NULL_CORRELATION_STD * row)
        matrix += max(0, 0.01 - np.linalg.eigvalsh(matrix)[0]) * np.eye(_NULL_NETWORK_COUNT)
        series.append(simulate_time_series(matrix, length, rng))
    connectivity = compute_connectivity(
        np.concatenate(series, dtype=np.float32), np.c_[lengths.cumsum() - lengths, lengths]
    )
    scheme = study.get_permutation_scheme(study.targets[0])
    contrasts = Contrast.build_all(scheme, study.recipe.maps.permutations)
    tables = compare_connections(torch.from_numpy(connectivity), _NULL_NETWORK_COUNT, contrasts, 1)
    return any(table["significant"].any() for table in tables)


def measure_null(name: str, study_count: int) -> Iterator[Row]:
    """Yield the false positive rate of a null design, with no gate on the target's verdict."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    events: list[bool] = []
    while len(events) < study_count:
        try:
            events.append(has_significant_connection(NULL_DESIGNS[name](rng), len(events)))
        except CohortError:
            continue
    yield name, f"{np.mean(events):.1%} of {study_count} studies"


def measure_parcels(source: Path, directory: Path, seeds: list[int]) -> Iterator[Row]:
    """Yield the autism AUC of ABIDE's regional series, by both methods on the same folds."""
    table = pd.read_csv(source / "participants.tsv", sep="\t", dtype=str)
    with np.load(source / "cc200_timeseries.npz") as archive:
        series = [archive[name].astype(np.float32) / 16 for name in table["participant_id"]]
    count = series[0].shape[1]
    vertices = nib.cifti2.BrainModelAxis.from_surface(np.arange(count), count, "cortex_left")
    parcels = nib.cifti2.ParcelsAxis.from_brain_models(  # no score depends on their geometry
        [(f"CC200_{index + 1}", vertices[index : index + 1]) for index in range(count)]
    )
    (directory / "data").mkdir()
    for name, tr, values in zip(table["participant_id"], table["tr"], series, strict=True):
        save_cifti_series(directory / f"data/{name}_bold.ptseries.nii", values, parcels, float(tr))
    table.drop(columns="tr").to_csv(directory / "data/participants.tsv", sep="\t", index=False)
    cohort = gv.read_cohort(directory / "data")
    for seed in seeds:
        options = {"settings": {"seed": seed}, "device": "cpu", "scores_only": True}
        run = gv.run(cohort, directory / f"run-{seed}", "diagnosis", **options)
        auc = run.scores.query("primary and metric == 'auc'")["value"].item()
        yield f"ABIDE ptseries, seed {seed}: gpuvae", f"AUC {auc:.3f}"
        ids = table["participant_id"].str.removeprefix("sub-")
        is_test = [ids.isin([name.removeprefix("sub-") for name in f.test]) for f in run.folds]
        folds = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in is_test]
        measure = ConnectivityMeasure(kind="tangent", vectorize=True)
        features = [measure.fit([series[i] for i in train]).transform(series) for train, _ in folds]
        peer_auc = nilearn_peer.cross_validate(table["diagnosis"], features, folds)
        yield f"ABIDE ptseries, seed {seed}: nilearn", f"AUC {peer_auc:.3f}"


def measure_grayordinates(template: Path, directory: Path) -> Iterator[Row]:
    """Yield the findings in a dtseries cohort, whose networks are blocks of columns."""
    axis = nib.load(template).header.get_axis(1)
    rng = np.random.default_rng(1)  # seed 0 would repeat the permutation that assigns the folds
    starts = np.linspace(0, len(axis) - _GRAYORDINATE_BLOCK_SIZE, 6)[:, None]
    offsets = np.arange(len(axis)) - starts
    true_maps = ((offsets >= 0) & (offsets < _GRAYORDINATE_BLOCK_SIZE)).astype(np.float32)
    is_patient = np.arange(40) % 2
    table = pd.DataFrame({"participant_id": [f"sub-{n:03d}" for n in range(len(is_patient))]})
    table = table.assign(diagnosis=is_patient, null=rng.permutation(is_patient))
    (directory / "data").mkdir()
    table.to_csv(directory / "data/participants.tsv", sep="\t", index=False)
    for name, effect in zip(table["participant_id"], 0.7 * is_patient, strict=True):
        series = simulate_time_series(build_network_covariance(len(true_maps), 0, effect), 50, rng)
        values = series @ true_maps + rng.standard_normal((len(series), len(axis)), np.float32)
        save_cifti_series(directory / f"data/{name}_bold.dtseries.nii", 1000 + 10 * values, axis, 2)
    targets = ["diagnosis", "null"]
    cohort = gv.read_cohort(directory / "data")
    run = gv.run(cohort, directory / "run", targets, settings={"split.folds": 2}, device="cpu")
    maps = nib.load(run.path / "maps/networks.dscalar.nii").get_fdata()
    map_indices, correlations = match_maps(maps, true_maps)
    yield f"{len(axis):,} grayordinates", f"{len(maps)} maps, r = {correlations.mean():.3f}"
    is_planted = true_maps[list(PLANTED_CONNECTION)].any(axis=0)
    for target, verdict in run.table("verdicts")[["target", "verdict"]].to_numpy():
        paths = (run.path / "maps").glob(f"{target}_*_significant.dscalar.nii")
        is_significant = np.any([nib.load(path).get_fdata()[0] for path in paths], axis=0)
        counts = f"{is_significant[is_planted].sum()} inside, {is_significant[~is_planted].sum()}"
        top_finding = _describe_top_finding(run, target, map_indices)
        yield target, f"{verdict}; {top_finding}; {counts} outside the planted networks"


def measure_part(part: str, options: argparse.Namespace) -> Iterator[Row]:
    """Yield the rows of one part of the benchmark."""
    if part == "null":
        for name in (name for name in NULL_DESIGNS if options.only in name):
            yield from measure_null(name, options.studies)
        return
    is_simulated = part in ("recovery", "planted")
    for name in [name for name in COHORTS if options.only in name] if is_simulated else [""]:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            if part == "parcels":
                yield from measure_parcels(options.data / "abide", directory, options.seeds)
            elif part == "grayordinates":
                yield from measure_grayordinates(options.data / "cifti/ones.dscalar.nii", directory)
            else:
                measure = measure_recovery if part == "recovery" else measure_planted
                yield from measure(name, directory)


def main() -> None:
    parts = ("recovery", "planted", "null", "parcels", "grayordinates")
    parser = argparse.ArgumentParser(
        "python -m benchmarks.networks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", default="", help="only cohorts and designs with this text")
    parser.add_argument("--studies", type=int, default=400, help="null studies per design")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for `parcels`")
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="holds `abide` and `cifti`"
    )
    options = parser.parse_args()
    print("| Measure | Result |\n|---|---|")
    for part in options.parts:
        for measure, result in measure_part(part, options):
            print(f"| {part}, {measure} | {result} |", flush=True)


if __name__ == "__main__":
    main()
