"""Spatial networks, their names, their connections and their outputs."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import gpuvae as gv
from benchmarks.designs import draw_unbalanced_sites
from benchmarks.network_cohorts import match_maps
from benchmarks.networks import has_significant_connection
from gpuvae.errors import CohortError, OutputError
from gpuvae.evaluation.connections import compare_connections, compute_connectivity
from gpuvae.evaluation.permutation_tests import PermutationScheme
from gpuvae.evaluation.voxelwise import Contrast
from gpuvae.latents.network_names import build_network_table
from gpuvae.latents.spatial_networks import rotate_decoder
from gpuvae.simulation import _NETWORK_CENTRES_MM
from gpuvae.store.grid import Grid
from gpuvae.store.space import VolumeSpace
from tests.support import FAST_SETTINGS, make_affine
from tests.surface_support import PARCEL_COUNT, simulate_surface_cohort


def make_blobs(count, shift=0.0):
    """Return `count` Gaussians (count, 1500) along a line, moved by `shift` widths."""
    return np.exp(-np.square(np.linspace(-4, 8 * count, 1500) - 8 * np.c_[:count] - shift) / 2)


def fit_decoder(loadings, latent_dim=128):
    """Return the principal axes and standard deviations of z-scored `loadings` plus noise."""
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(2000, len(loadings))) @ loadings + rng.normal(size=(2000, 1500))
    frames = stats.zscore(frames).astype(np.float32)
    torch.manual_seed(0)
    _, singular_values, axes = torch.svd_lowrank(torch.from_numpy(frames), latent_dim, niter=5)
    return axes.T.numpy(), singular_values.numpy() / len(frames) ** 0.5


@pytest.mark.parametrize("count", [3, 10])
def test_noise_latents_neither_add_networks_nor_hide_a_weak_one(count):
    true_maps = make_blobs(count) * np.c_[[0.5] + [1.5] * (count - 1)]
    networks = rotate_decoder(*fit_decoder(true_maps))
    indices, correlations = match_maps(networks.maps, true_maps)
    assert len(networks.maps) == count
    assert correlations.min() > 0.9
    assert indices[0] == count - 1
    assert (networks.maps.max(axis=1) > -networks.maps.min(axis=1)).all()


def test_networks_that_vary_in_position_are_not_split():
    derivatives = make_blobs(6, 0.3) - make_blobs(6, -0.3)
    axes, stds = fit_decoder(np.vstack([2 * make_blobs(6), derivatives]))
    assert stds[11] > 1.25 * stds[12]  # the derivatives stand out from the noise
    assert len(rotate_decoder(axes, stds).maps) == 6
    assert len(rotate_decoder(axes, stds, 12).maps) == 12


def test_networks_do_not_depend_on_the_order_sign_or_scale_of_latents():
    axes, stds = fit_decoder(make_blobs(5), 20)
    rng = np.random.default_rng(1)
    order, scales = rng.permutation(20), rng.choice([-3, -1, 0.5], 20)
    latents = rng.normal(size=(30, 20)) * stds
    expected = rotate_decoder(axes, stds)
    actual = rotate_decoder((axes / scales[:, None])[order], np.abs(stds * scales)[order])
    np.testing.assert_allclose(actual.maps, expected.maps, atol=1e-3)
    np.testing.assert_allclose(
        actual.compute_time_series((latents * scales)[:, order]),
        expected.compute_time_series(latents),
        atol=1e-3,
    )


def test_networks_are_named_by_their_peak_or_their_largest_regions(tmp_path):
    space = VolumeSpace(Grid((6, 2, 2), make_affine()), np.ones((6, 2, 2), bool))
    maps = np.repeat([[1, 0.9, 0.8, 0.1, 0, 0], [0, 0, 0, 0, 0.2, 1]], 4, axis=1)
    labels = np.repeat([1, 2, 2, 3, 3, 0], 4).reshape(6, 2, 2).astype(np.int16)
    nib.save(nib.Nifti1Image(labels, make_affine()), tmp_path / "atlas.nii.gz")
    (tmp_path / "atlas.tsv").write_text("index\tname\n1\tcuneus\n2\tinsula\n3\tputamen\n")
    assert build_network_table(maps, space, "")["name"][0] == "(-20, -24, -16)"
    table = build_network_table(maps, space, str(tmp_path / "atlas.nii.gz"))
    assert table["name"].tolist() == ["insula + cuneus", "(0, -24, -16)"]
    assert table["size"].tolist() == [12, 4]


def test_connection_effects_are_group_differences_in_fisher_z():
    rng = np.random.default_rng(0)
    labels = np.arange(30) % 2
    scans = [rng.normal(size=(40 + n % 3, 4)) for n in range(30)]
    for scan, label in zip(scans, labels, strict=True):
        scan[:, 3] -= label * scan[:, 1]
    lengths = np.array(list(map(len, scans)))
    spans = np.c_[lengths.cumsum() - lengths, lengths]
    connectivity = torch.from_numpy(compute_connectivity(np.concatenate(scans), spans))
    ids = tuple(map(str, range(30)))
    scheme = PermutationScheme(ids, labels * 1.0, 2, (), np.arange(30), 0 * labels, 0)
    (table,) = compare_connections(connectivity, 4, Contrast.build_all(scheme, 99), 2)
    z = np.arctanh([np.corrcoef(scan.T)[1, 3] for scan in scans])
    assert table.iloc[0][["network_a", "network_b", "p_corrected"]].tolist() == [2, 4, 0.02]
    assert table.iloc[0]["value"] == pytest.approx(z[1::2].mean() - z[::2].mean())
    assert table["significant"].sum() == 1


def test_sites_that_differ_in_connectivity_and_labels_give_few_findings():
    rng = np.random.default_rng(0)
    assert sum(has_significant_connection(draw_unbalanced_sites(rng), n) for n in range(15)) <= 3


def test_run_names_the_planted_connection_first(finished_run):
    networks = finished_run.table("networks").set_index("network")
    connections = finished_run.table("connections")
    assert set(connections["target"]) == set(finished_run.predicted_targets)
    first = connections.query("target == 'diagnosis'").iloc[0]
    assert first["significant"]
    assert first["value"] > 0
    pair = networks.loc[[first["network_a"], first["network_b"]]]
    assert pair["name"].tolist() == [first["name_a"], first["name_b"]]
    peaks_mm = pair[["x", "y", "z"]].to_numpy()
    distances = np.linalg.norm(peaks_mm[:, None] - _NETWORK_CENTRES_MM, axis=-1)
    assert sorted(distances.argmin(axis=1)) == [0, 7]
    assert len(networks) == nib.load(finished_run.path / "maps/networks.nii.gz").shape[3] == 8
    assert f"{first['network_a']}: {first['name_a']}" in finished_run.report.read_text()
    for stem in ("diagnosis_connectome_1", "networks"):
        assert f"figures/{stem}.png" in finished_run.manifest.files
    with pytest.raises(CohortError, match="from 1 to 8"):
        gv.plot.networks(finished_run, [9])


def test_contrast_tests_no_connection_of_a_column_without_evidence(finished_run, tmp_path):
    settings = {"maps.networks": 5, "maps.permutations": 0}  # so no map is significant
    gv.contrast(finished_run, "site", tmp_path, settings, device="cpu")
    assert len(pd.read_table(tmp_path / "networks.tsv")) == 5
    assert pd.read_table(tmp_path / "connections.tsv").empty


@pytest.mark.draws
def test_contrast_draws_the_connections_of_a_predicted_column(finished_run, tmp_path, caplog):
    gv.contrast(finished_run, "diagnosis", tmp_path, device="cpu")
    actual = pd.read_table(tmp_path / "connections.tsv").iloc[0]
    expected = finished_run.table("connections").query("target == 'diagnosis'").iloc[0]
    assert actual["value"] == pytest.approx(expected["value"], rel=1e-3)
    assert {"connectome_1.png", "networks.pdf"} <= {path.name for path in tmp_path.iterdir()}
    assert "could not be drawn" not in caplog.text
    matrix = gv.plot.connectome(finished_run, "diagnosis").axes[0].images[0].get_array()
    assert matrix.max() == pytest.approx(expected["value"])


def test_features_write_time_series_that_regress_on_the_maps(model, store, tmp_path):
    gv.features(model, store, tmp_path / "f.tsv", device="cpu")
    series = pd.read_table(tmp_path / "f_timeseries.tsv")
    maps = store.space.load_image(tmp_path / "f_networks")
    scan = store.scans[3]
    rows = series[series["scan"] == scan.path.name]
    assert rows["frame"].tolist() == list(range(scan.frames))
    assert rows["participant_id"].str.endswith(scan.person).all()
    frames = store.frames[scan.start : scan.start + scan.frames].astype(float)
    expected = np.linalg.lstsq(maps.T, frames.T)[0]
    actual = rows.filter(like="network_").to_numpy().T
    assert stats.pearsonr(actual, expected, axis=1).statistic.min() > 0.98


def test_features_never_replace_edited_or_foreign_network_files(model, store, tmp_path):
    def export(name, **options):
        gv.features(model, store, tmp_path / name, components=2, device="cpu", **options)

    export("f.tsv")
    (tmp_path / "f_networks.tsv").write_text("renamed networks")
    with pytest.raises(OutputError, match=r"f_networks\.tsv has been edited"):
        export("f.tsv")
    shutil.copy(tmp_path / "f_networks.tsv", tmp_path / "g_timeseries.tsv")
    with pytest.raises(OutputError, match=r"g_timeseries\.tsv is not an earlier"):
        export("g.tsv", overwrite=True)
    export("f.tsv", overwrite=True)
    record = json.loads((tmp_path / "f.json").read_text())["GeneratedBy"]["Record"]
    assert "f_networks.nii.gz" in record["table_checksums"]


@pytest.mark.draws
def test_run_on_fewer_parcels_than_latents_names_networks_by_parcel(tmp_path):
    cohort = simulate_surface_cohort(tmp_path / "data", "ptseries", frame_count=40)
    settings = FAST_SETTINGS | {"baselines.models": "chance,pca"}
    run = gv.run(cohort, tmp_path / "run", "diagnosis", settings=settings, device="cpu")
    image = nib.load(run.path / "maps/networks.pscalar.nii")
    networks = run.table("networks")
    assert image.shape == (len(networks), PARCEL_COUNT)
    assert len(networks) <= 8
    peak_parcels = image.header.get_axis(1).name[image.get_fdata().argmax(axis=1)]
    assert networks["name"].str.split(" + ", regex=False).str[0].tolist() == peak_parcels.tolist()
    assert run.table("connections")["significant"].any()
    assert "figures/diagnosis_connectome_1.png" in run.manifest.files
