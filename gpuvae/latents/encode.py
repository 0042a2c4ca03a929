"""Encode a store, and keep the latents on the device."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from pathlib import Path

from gpuvae import io
from gpuvae.config.recipe import Recipe, Settings
from gpuvae.config.resolution import resolve_encoding_recipe
from gpuvae.config.validation import require_finished_stages_unchanged
from gpuvae.errors import ScanError, group_messages_by_cause
from gpuvae.latents.encoder import (
    Encoder,
    ViewLoader,
    compute_reconstruction_errors,
    encode_volumes,
)
from gpuvae.latents.latents import LATENTS_FILE, Latents, LatentsManifest, load_latent_arrays
from gpuvae.runtime import distributed
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.backend import Backend, explain_out_of_memory, select_backend
from gpuvae.store.contract import Check, describe_rejections, validate_inputs
from gpuvae.store.deformations import attach_deformations
from gpuvae.store.space import Space
from gpuvae.store.store import Store
from gpuvae.training.model import Model, load_model
from gpuvae.views import VIEWS, build_view_dataset


def encode_views(
    store: Store,
    views: Collection[str],
    build_encoder: Callable[[str, ViewLoader], Encoder],
    *,
    model_name: str,
    model_fingerprint: str,
    space: Space,
    training_ids: Iterable[str],
    recipe: Recipe,
    backend: Backend,
    test_ids: tuple[str, ...],
    out: io.PathLike | None = None,
    scratch_directory: Path | None = None,
) -> Latents:
    """Encode the `views` of every volume of `store` with a model's or a baseline's encoders.

    Args:
        build_encoder: Returns a view's encoder. It is not called if `out` is up to date.
        model_name: The value of the `model` column in scores.tsv.
        model_fingerprint: Identifies the encoders.
        space: The grid, mask and any deformation template that the encoders take.
        training_ids: The participants that the encoders were fitted on.
        out: A directory to save the latents in, or to load them from if they are up to date.
        test_ids: The participants whose reconstruction errors are computed.
        scratch_directory: Without `out`, where a CPU memory-maps large latents from.
    """
    fingerprint = io.compute_fingerprint(
        io.compute_code_version("latents"), store.fingerprint, model_fingerprint, test_ids
    )
    hint = "Lower model.latent_dim, or use --set train.feed=dali to keep the store off the GPU."
    with (
        distributed.SharedLockedDirectory(out, "latents") if out else nullcontext() as directory,
        explain_out_of_memory(hint),
        retain_freed_memory(not backend.on_gpu),
    ):
        if is_saved := directory is not None and directory.is_up_to_date(fingerprint):
            assert directory is not None
            arrays, mirrored, errors, local_views = load_latent_arrays(directory.path, backend)
        else:
            store.require_valid_checksums()
            store = attach_deformations(store, views, backend, space.deformation_template)
            arrays = {}
            mirrored = {}
            errors = {}
            local_views = []
            for view in views:
                dataset = build_view_dataset(store, view)
                view_space = space.get_modality(VIEWS[view].modality_index)
                loader = ViewLoader(dataset, backend, recipe.train.feed, view_space)
                encoder = build_encoder(view, loader)
                if encoder.is_local:
                    local_views.append(view)
                stage = f"encode {view} ({model_name})"
                encoded = encode_volumes(
                    loader, encoder, stage, directory.path if directory else scratch_directory
                )
                for destination, rows in zip((arrays, mirrored), encoded, strict=False):
                    destination[view] = backend.to_array(rows)
                if test_ids and encoder.decode:
                    errors[view] = compute_reconstruction_errors(loader, encoder, test_ids)
        latents = Latents(
            arrays=arrays,
            mirrored=mirrored,
            roster=store.roster,
            model=model_name,
            seen=tuple(training_ids),
            recipe=recipe,
            backend=backend,
            store=(str(store.path.resolve()), store.fingerprint),
            fingerprint=fingerprint,
            reconstruction=errors,
            model_fingerprint=model_fingerprint,
            local_views=tuple(local_views),
        )
        if directory and not is_saved:
            directory.mark_unfinished(fingerprint, LATENTS_FILE)
            distributed.run_on_rank_zero(lambda: latents.save_arrays(directory.path))
        if directory:
            manifest = LatentsManifest(
                roster=store.roster.to_saved(),
                model=latents.model,
                seen=latents.seen,
                recipe=recipe,
                fingerprint=fingerprint,
                model_fingerprint=model_fingerprint,
                store_fingerprint=store.fingerprint,
                store=io.get_relative_path(store.path, directory.path),
            )
            directory.mark_finished(manifest)
    return latents


def encode_with_model(
    store: Store,
    model: Model,
    recipe: Recipe,
    backend: Backend,
    out: io.PathLike | None = None,
    test_ids: tuple[str, ...] = (),
    scratch_directory: Path | None = None,
) -> Latents:
    """Encode `store` with the trained VAEs of `model`. The arguments are as in `encode_views`."""
    precision = model.recipe.train.precision
    return encode_views(
        store,
        model.networks,
        lambda view, _: Encoder.from_view_vae(model.networks[view], backend, precision),
        model_name=model.name,
        model_fingerprint=model.fingerprint,
        space=model.space,
        training_ids=model.trainees.find_training_participants(store),
        recipe=recipe,
        backend=backend,
        out=out,
        test_ids=test_ids,
        scratch_directory=scratch_directory,
    )


def encode_validated_store(
    store: Store,
    model: Model,
    backend: Backend,
    out: io.PathLike | None = None,
    settings: Settings = (),
) -> Latents:
    """Encode every scan of a `store` that `validate_inputs` has tested, as `encode` does."""
    recipe = resolve_encoding_recipe(model.recipe, store.recipe, store.is_series, settings)
    return encode_with_model(store, model, recipe, backend, out)


def encode(
    store: Store,
    model: Model | io.PathLike,
    out: io.PathLike | None = None,
    settings: Settings = (),
    *,
    device: str = "auto",
) -> Latents:
    """Encode every volume of `store` to its posterior mean, for each of the model's views.

    Args:
        store: The model's training store, or the result of `prepare(..., like=model)`.
        model: The result of `train`, or its directory.
        out: A directory to save the latents in. On a CPU, they then use no private memory.
        settings: Changes to the model's recipe, such as `{"train.feed": "dali"}`.
        device: `auto`, `cpu` or `cuda`.

    Raises:
        CohortError: If the store or one of its scans fails the model's input contract.
    """
    backend = select_backend(device)
    model = model if isinstance(model, Model) else load_model(model, device)
    require_finished_stages_unchanged(
        settings, model.recipe, ("seed", "cohort", "prepare", "clean", "model", "train"), "encode"
    )
    # As in a run, every scan of the store that the model was trained in is encoded.
    is_training_store = store.fingerprint == model.store_fingerprint
    # A frame's latents do not depend on its scan's length.
    checks = set() if is_training_store else set(Check) - {Check.SCAN_LENGTH}
    inputs = validate_inputs(model.contract, store, checks=checks)
    if problems := describe_rejections(store, inputs.rejection_reasons):
        hint = "`prepare` excludes such scans if it is given --like MODEL, or like=model."
        raise ScanError("\n".join([*group_messages_by_cause(problems), hint]))
    return encode_validated_store(store, model, backend, out, settings)
