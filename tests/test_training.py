"""Training: initialisation, schedule, determinism, early stopping and fine-tuning."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA

import gpuvae as gv
from gpuvae.errors import CohortError, RecipeError, TrainingError
from gpuvae.networks.linear import estimate_signal_variances
from gpuvae.pca import fit_subspace_pca
from gpuvae.training import model as models
from gpuvae.training import step, trainer
from gpuvae.training.schedule import build_schedule
from gpuvae.views import build_view_dataset
from gpuvae.views.mean import MeanView
from tests.support import FAST_SETTINGS, MINIMAL_SETTINGS


def test_training_and_validation_losses_decrease(store):
    settings = FAST_SETTINGS | {
        "model.architecture": "patch",
        "model.views": "fluctuation",
        "train.max_steps": 150,
    }
    model = gv.train(store, settings=settings, device="cpu")
    history = model.history.query("view == 'fluctuation'")
    for column in ("loss", "held_back_loss"):
        assert history[column].iloc[-1] < 0.9 * history[column].iloc[0]
    assert not model.warnings
    terms = model.history["reconstruction"] + 0.1 * model.history["kl"]
    np.testing.assert_allclose(terms, model.history["loss"], rtol=1e-4)


def test_local_codes_are_initialised_to_patch_principal_components(store):
    settings = {"model.views": "mean", "train.max_steps": 1, "train.learning_rate": 1e-12}
    network = gv.train(store, settings=settings | {"train.held_back": 0}, device="cpu").networks[
        "mean"
    ]
    with torch.no_grad():
        rows = network.view([torch.tensor(store.means)])
        patches = network.vae.architecture.to_layout(rows).flatten(0, 1)
        codes = network.vae.encode(rows).view(len(patches), -1)
    expected = torch.linalg.svdvals(patches)[: codes.shape[1]].square().sum()
    assert float(codes.square().sum()) == pytest.approx(float(expected), rel=1e-3)


def test_mean_view_statistics_match_float64_despite_a_large_offset(store):
    rng = np.random.default_rng(0)
    images = (1e4 + rng.normal(size=(50, store.space.n_voxels))).astype(np.float32)
    view = MeanView(store.space, "sparse")
    view.fit([rows] for rows in torch.from_numpy(images).split(7))
    variance = images.var(axis=0, dtype=np.float64)
    np.testing.assert_allclose(view.centre, images.mean(axis=0, dtype=np.float64), rtol=1e-7)
    np.testing.assert_allclose(view.scale**2, 0.8 * variance + 0.2 * variance.mean(), rtol=1e-5)


def test_single_pass_pca_captures_the_variance_of_exact_pca():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(50_000, 120)) / np.arange(1, 121) ** 0.25
    rows[30_000:32_000, -1] += 4  # a component that only a few scans have
    rows, read_counts = torch.from_numpy(rows).float(), []

    def load_rows(volume_indices, batch_size):
        read_counts.append(len(volume_indices))
        return iter(rows[volume_indices].split(batch_size))

    actual = fit_subspace_pca(load_rows, np.arange(len(rows)), 10, rows.shape[1])
    expected = PCA(10).fit(rows.double())
    assert sum(read_counts[1:]) == len(rows)
    for variances in (actual.encode(rows).var(dim=0), actual.variances):
        np.testing.assert_allclose(variances, expected.explained_variance_, rtol=0.02)
    np.testing.assert_allclose(actual.centre, expected.mean_, atol=1e-5)
    assert actual.total_variance == pytest.approx(float(rows.var(dim=0).sum()), rel=1e-4)


def test_linear_vae_matches_pca_reconstruction_and_shrinks_noise_components(store):
    settings = {"model.views": "fluctuation", "train.precision": "float32"}
    model = gv.train(store, settings=settings, device="cpu")
    assert model.history["held_back_loss"].isna().all()  # there is no validation set
    vae = model.networks["fluctuation"].vae
    rows = torch.tensor(store.frames).float()
    with torch.no_grad():
        latents = vae.encode(rows)
        error = float((vae.decode(latents) - rows).square().mean())
    pca = PCA(128, svd_solver="full").fit(rows)
    pca_error = np.square(pca.inverse_transform(pca.transform(rows)) - rows.numpy()).mean()
    assert error == pytest.approx(pca_error, rel=0.02)
    # The simulation has eight networks. PCA's other components are noise.
    np.testing.assert_allclose(latents.var(dim=0)[:8], pca.explained_variance_[:8], rtol=0.1)
    assert latents.var(dim=0)[8:].sum() < 0.2 * pca.explained_variance_[8:].sum()


def test_signal_variances_match_held_out_variance_in_a_spiked_model():
    rng = np.random.default_rng(0)
    spikes = np.r_[9.0, 3.0, np.zeros(998)]
    pca = PCA(4, svd_solver="full").fit(rng.normal(size=(1000, 1000)) * np.sqrt(1 + spikes))
    actual = estimate_signal_variances(torch.tensor(pca.explained_variance_), 1, 1)
    np.testing.assert_allclose(actual, pca.components_**2 @ spikes, rtol=0.15, atol=0.15)


def test_default_step_count_scales_with_cohort_size(store):
    dataset, participant_ids = build_view_dataset(store, "fluctuation"), store.roster.people
    small, large = (
        build_schedule(dataset, selected_ids, gv.Recipe())
        for selected_ids in (participant_ids[:5], participant_ids)
    )
    assert (small.step_count, large.step_count) == (600 + 5, 600 + 48)
    assert not set(dataset.scan_indices[large.train_indices]) & set(
        dataset.scan_indices[large.validation_indices]
    )


def test_saved_model_encodes_identically(store, tmp_path):
    trained = gv.train(
        store, tmp_path, settings=MINIMAL_SETTINGS | {"model.prior": "time"}, device="cpu"
    )
    history = pd.read_csv(tmp_path / "history.tsv", sep="\t")
    assert history.groupby("view")["step"].max().to_dict() == {"mean": 6, "fluctuation": 6}
    for view in trained.networks:
        np.testing.assert_array_equal(
            *(gv.encode(store, model, device="cpu")[view] for model in (trained, tmp_path))
        )


def test_training_is_deterministic_and_preserves_the_global_rng_state(store):
    state = torch.get_rng_state()
    first, repeated, other_seed = (
        gv.train(store, settings=MINIMAL_SETTINGS | {"seed": seed}, device="cpu")
        for seed in (1, 1, 2)
    )
    assert first.fingerprint == repeated.fingerprint != other_seed.fingerprint
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("view", "architecture"),
    [("texture", "auto"), ("raw", "patch"), ("raw", "linear"), ("raw", "resnet")],
)
def test_networks_built_in_threads_have_identical_weights(store, view, architecture):
    recipe = gv.load_recipe(settings={"model.architecture": architecture, "model.prior": "time"})
    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: models.ViewVAE(view, store.space, recipe), range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_gradient_accumulation_matches_the_full_batch(store, monkeypatch):
    settings = MINIMAL_SETTINGS | {"train.precision": "float32"}
    full_batch_model = gv.train(store, settings=settings, device="cpu")
    monkeypatch.setattr(models.ViewVAE, "get_frames_per_pass", lambda *_, **__: 5)
    np.testing.assert_allclose(
        gv.train(store, settings=settings, device="cpu").history["loss"],
        full_batch_model.history["loss"],
        rtol=1e-4,
    )


def test_training_resumes_exactly_from_a_checkpoint(store, tmp_path, monkeypatch):
    settings = {"model.views": "texture", "train.max_steps": 12}
    expected = gv.train(store, settings=settings, device="cpu").networks["texture"].state_dict()
    save_checkpoint = trainer.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "save_checkpoint", save_and_interrupt)
    for _ in range(3):  # after steps 5, 10 and 12
        with pytest.raises(KeyboardInterrupt):
            gv.train(store, tmp_path, settings=settings, device="cpu")
    actual = gv.train(store, tmp_path, settings=settings, device="cpu").networks["texture"]
    torch.testing.assert_close(actual.state_dict(), expected, rtol=0, atol=0)


def test_a_non_finite_loss_stops_training(store):
    with pytest.raises(TrainingError, match="not finite"):
        gv.train(store, settings=FAST_SETTINGS | {"train.learning_rate": 1e20})


def test_convergence_failure_gives_a_warning(store, caplog):
    settings = {"model.architecture": "patch", "model.views": "fluctuation"}
    model = gv.train(store, settings=MINIMAL_SETTINGS | settings | {"train.learning_rate": 1e-12})
    assert "did not converge" in model.warnings[0]
    assert "did not converge" in caplog.text


def test_early_stopping_keeps_the_best_weights(store, monkeypatch):
    losses, weight_snapshots = iter([5.0, 3, 4, 6, 3.5, 1]), []

    def mock_validation_loss(trainer):
        weight_snapshots.append(trainer._network.vae.architecture.read.first.weight.clone())
        return next(losses)

    monkeypatch.setattr(trainer.Trainer, "compute_validation_loss", mock_validation_loss)
    settings = {
        "model.views": "mean",
        "train.epochs": 100,
        "train.patience": 3,
        "train.batch_size": 19,
    }
    model = gv.train(store, settings=settings, device="cpu")
    assert model.history["step"].tolist() == [2, 4, 6, 8, 10]
    assert torch.equal(
        model.networks["mean"].vae.architecture.read.first.weight, weight_snapshots[1]
    )


@pytest.mark.parametrize("voxel_mm", [12, 10])
def test_fine_tuning_beats_training_from_scratch(model, tmp_path, voxel_mm):
    scans = gv.simulate(tmp_path / "scans", people=10, frames=20, voxel_mm=voxel_mm, seed=7)
    new_store = gv.prepare(gv.read_cohort(scans), tmp_path / "store")
    settings = FAST_SETTINGS | {"train.held_back": 0.3}
    fine_tuned, from_scratch = (
        gv.train(new_store, settings=settings, start_from=initial_model, device="cpu")
        for initial_model in (model, None)
    )
    final_losses = [
        trained.history.groupby("view")["held_back_loss"].last()
        for trained in (fine_tuned, from_scratch)
    ]
    assert final_losses[0]["fluctuation"] < final_losses[1]["fluctuation"]
    assert fine_tuned.trainees.identity_hashes > model.trainees.identity_hashes


def test_fine_tuning_rejects_a_shape_mismatch_and_overwriting_its_source(store, model, tmp_path):
    with pytest.raises(RecipeError, match=r"model\.latent_dim is 4"):
        gv.train(store, settings=MINIMAL_SETTINGS, start_from=model)
    with pytest.raises(RecipeError, match="overwrite"):
        gv.train(store, tmp_path, start_from=tmp_path)


def test_participant_ids_are_normalised_and_unknown_ids_rejected(store):
    assert gv.train(store, people=[2, "001"], settings=MINIMAL_SETTINGS).people == (
        "sub-001",
        "sub-002",
    )
    with pytest.raises(CohortError, match="sub-999"):
        gv.train(store, people=["sub-999"])


@pytest.mark.parametrize(
    ("view", "architecture"),
    [
        ("mean", "patch"),
        ("texture", "patch"),
        ("fluctuation", "patch"),
        ("fluctuation", "linear"),
        ("raw", "resnet"),
    ],
)
def test_loss_compiles_without_graph_breaks_or_recompilation_across_folds(
    store, view, architecture
):
    settings = {"model.architecture": architecture, "model.prior": "time"}
    batch = [
        torch.tensor(column)
        for column in build_view_dataset(store, view).read_volumes(np.arange(2))
    ]
    variant = torch.tensor([0, 5]) if view == "mean" else None
    compiled = torch.compile(step._compute_loss, backend="eager", fullgraph=True, dynamic=False)
    for seed, stance in enumerate(("default", "fail_on_recompile")):
        network = models.ViewVAE(
            view, store.space, gv.load_recipe(settings=settings | {"seed": seed})
        )
        arguments = (network, batch, torch.randn(2, network.vae.noise_dim), variant)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*arguments), step._compute_loss(*arguments))
