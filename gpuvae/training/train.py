"""Train a model on a store: one VAE for each view."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.config.recipe import Recipe, RecipeLike, Settings, load_recipe
from gpuvae.config.resolution import (
    inherit_model_settings,
    load_training_recipe,
    resolve_model_recipe,
)
from gpuvae.errors import CohortError, RecipeError
from gpuvae.indexing import sample_evenly
from gpuvae.networks.weight_transfer import transfer_weights
from gpuvae.runtime import distributed
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.backend import Backend, explain_out_of_memory, select_backend
from gpuvae.store.contract import InputContract
from gpuvae.store.deformations import attach_deformations
from gpuvae.store.space import SurfaceSpace
from gpuvae.store.store import SPACE_FILE, Store
from gpuvae.training.feature_reference import fit_feature_state
from gpuvae.training.leakage_detection import TrainingParticipants
from gpuvae.training.model import (
    FEATURE_STATE,
    Model,
    ModelManifest,
    ViewVAE,
    load_model,
    load_tensors,
    save_tensors,
    to_arrays,
)
from gpuvae.training.schedule import build_schedule
from gpuvae.training.trainer import Trainer
from gpuvae.views import VIEWS, build_view_dataset
from gpuvae.views.deformation import add_default_deformation_view

log = logging.getLogger(__name__)

_MAX_SCANS_FOR_GLOBAL_SCALE = 64


def _require_transferable_weights(source: ViewVAE, target: ViewVAE) -> None:
    """Raise RecipeError unless the weights of `source` can initialise `target`."""
    source_grid, target_grid = source.space.grid, target.space.grid
    has_surface = any(isinstance(network.space, SurfaceSpace) for network in (source, target))
    if has_surface and not (
        isinstance(source.space, SurfaceSpace) and source_grid.matches(target_grid)
    ):
        raise RecipeError(
            f"The model to start from has {source_grid.describe()}, and these scans have "
            f"{target_grid.describe()}. Weights transfer between any two voxel grids, but only "
            "within one surface. Resample the scans, or leave out train.start_from."
        )
    if source.architecture_name != target.architecture_name:
        raise RecipeError(
            f"The model to start from has the {source.architecture_name} architecture, and these "
            f"scans would get the {target.architecture_name} one. Set prepare.mesh as it was set "
            "for that model."
        )


def _train_view(
    view: str,
    store: Store,
    participant_ids: list[str],
    recipe: Recipe,
    source: Model | None,
    backend: Backend,
    directory: Path | None,
) -> tuple[ViewVAE, dict[str, Any]]:
    """Train one view's VAE, or load its finished weights from `directory`.

    Returns:
        The network, and its training `history` and convergence `failure` message.
    """
    network = ViewVAE(view, store.space, recipe).to(backend.device)
    weights_path, checkpoint_path = (
        directory and directory / f"{view}{suffix}.safetensors" for suffix in ("", "-checkpoint")
    )
    if weights_path and distributed.run_on_rank_zero(weights_path.exists):
        state, metadata = load_tensors(weights_path)
        network.load_state_dict(state)
        return network, metadata
    from_scratch = True
    if source and view in source.networks:
        _require_transferable_weights(source.networks[view], network)
        transfer_weights(source.networks[view].vae, network.vae)
        from_scratch = False
    elif source:
        log.warning("The model to start from has no %s view, so it is trained from scratch.", view)
    dataset = build_view_dataset(store, view)
    trainer = Trainer(
        view,
        network,
        dataset,
        build_schedule(dataset, participant_ids, recipe, network.vae if from_scratch else None),
        backend,
    )
    with retain_freed_memory(not backend.on_gpu):
        metadata = {
            "history": trainer.train_network(checkpoint_path, from_scratch),
            "failure": trainer.describe_convergence_failure(),
        }
    if metadata["failure"]:
        log.warning(metadata["failure"])
    network.zero_grad()
    if weights_path and checkpoint_path and not distributed.get_rank():
        save_tensors(weights_path, network.state_dict().items(), **metadata)
        checkpoint_path.unlink(missing_ok=True)
    return network, metadata


def _save_model_files(model: Model, directory: Path) -> None:
    """Write all of a model's files except its weights and its manifest."""
    feature_state = io.flatten_groups({FEATURE_STATE: to_arrays(model.feature_state.items())})
    io.save_arrays(directory / SPACE_FILE, model.contract.to_arrays() | feature_state)
    model.trainees.save(directory)
    io.write_table(directory / "history.tsv", model.history)
    io.write_text(directory / "recipe.toml", model.recipe.to_toml())


def train(
    store: Store,
    out: io.PathLike | None = None,
    people: Iterable[object] | None = None,
    recipe: RecipeLike | None = None,
    settings: Settings = (),
    *,
    start_from: Model | io.PathLike | None = None,
    device: str = "auto",
) -> Model:
    """Train one VAE for each view, and return the model.

    Args:
        store: The result of `prepare`.
        out: A new or empty directory, or an earlier model's. Training is checkpointed there, and
            resumes if it is interrupted.
        people: The ids of the training participants. By default, all participants.
        recipe: By default, the recipe that the store was prepared with.
        settings: Changes to the recipe, such as `{"train.max_steps": 100}`.
        start_from: A model, or its directory, to fine-tune. Its grid may differ.
        device: `auto`, `cpu` or `cuda`.
    """
    recipe = load_training_recipe(store.recipe, recipe, settings)
    return fit_model(store, out, people, recipe, start_from, device)


def fit_model(
    store: Store,
    out: io.PathLike | None,
    requested_ids: Iterable[object] | None,
    recipe: Recipe,
    start_from: Model | io.PathLike | None,
    device: str,
    contract: InputContract | None = None,
) -> Model:
    """Train a model from a loaded `recipe`. The other arguments are as in `train`.

    A caller that keeps the training participants' latents, as a run does, passes a `contract`.
    Neither an input contract nor feature extractors are then fitted here.
    """
    backend = select_backend(device)
    store.require_valid_checksums()
    recipe = add_default_deformation_view(recipe, store)
    is_surface = isinstance(store.space, SurfaceSpace)
    recipe = resolve_model_recipe(recipe, store.recipe, store.is_series, is_surface)
    source = start_from or recipe.train.start_from or None
    if source is not None and not isinstance(source, Model):
        if out and Path(out).resolve() == Path(source).resolve():
            raise RecipeError(
                "Fine-tuning would overwrite the model that it starts from. Change --out."
            )
        recipe = load_recipe(recipe, {"train.start_from": source})
        source = load_model(source, device)
    recipe = inherit_model_settings(recipe, source.recipe) if source else recipe
    participant_ids = (
        store.roster.people
        if requested_ids is None
        else store.roster.resolve_participant_ids(requested_ids)
    )
    if not participant_ids:
        raise CohortError("people is empty: it must list at least one participant to train on.")
    input_fingerprint = io.compute_fingerprint(
        io.compute_code_version("model"),
        store.fingerprint,
        participant_ids,
        recipe.seed,
        recipe.model.model_dump(),
        recipe.prepare.inferred_settings,
        source and source.fingerprint,
        recipe.train.model_dump(exclude={"feed", "compile", "start_from"}),
    )
    training_participants = (
        source.trainees if source else TrainingParticipants()
    ).add_participants(store, participant_ids)

    hint = "Lower train.batch_size or model.latent_dim, or raise prepare.voxel_mm."
    with (
        distributed.SharedLockedDirectory(out, "model") if out else nullcontext() as directory,
        explain_out_of_memory(hint),
    ):
        if directory:
            suffixes = (".safetensors", "-checkpoint.safetensors")
            directory.mark_unfinished(
                input_fingerprint,
                *(view + suffix for view in VIEWS for suffix in suffixes),
                "history.tsv",
            )
        store = attach_deformations(store, recipe.model.views, backend)
        trained = {
            str(view): _train_view(
                view,
                store,
                participant_ids,
                recipe,
                source,
                backend,
                directory.path if directory else None,
            )
            for view in recipe.model.views
        }
        history = [row for _, metadata in trained.values() for row in metadata["history"]]
        warnings = tuple(filter(None, (metadata["failure"] for _, metadata in trained.values())))
        networks = {view: network for view, (network, _) in trained.items()}
        # Weights differ between devices, so the model's fingerprint must include their values.
        checksums = [
            io.compute_array_checksum(to_arrays(network.state_dict().items()))
            for network in networks.values()
        ]
        sample = sample_evenly(
            store.roster.get_scan_indices(participant_ids), _MAX_SCANS_FOR_GLOBAL_SCALE
        )
        model = Model(
            networks,
            store.space,
            recipe,
            tuple(participant_ids),
            training_participants,
            pd.DataFrame(history),
            warnings,
            io.compute_fingerprint(input_fingerprint, checksums),
            replace(contract, space=store.space)
            if contract
            else InputContract.fit(store, participant_ids, recipe),
            store.fingerprint,
            tuple(
                float(np.median(modality.compute_global_scales(sample)))
                for modality in (store, *store.others)
            ),
            {}
            if contract
            else fit_feature_state(store, participant_ids, networks, recipe, backend),
        )
        if directory:
            distributed.run_on_rank_zero(lambda: _save_model_files(model, directory.path))
            manifest = ModelManifest(
                recipe=recipe,
                participant_ids=model.people,
                **training_participants.to_manifest_fields(),
                history=history,
                warnings=warnings,
                fingerprint=model.fingerprint,
                store_fingerprint=store.fingerprint,
                levels=model.levels,
                contract=model.contract.to_saved(),
            )
            directory.mark_finished(manifest)
    return model
