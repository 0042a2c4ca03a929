"""Resolve each command's recipe from the user's settings and the recipes of its inputs.

These are pure functions of recipes, in pipeline order. Only the store's `auto` settings that depend
on voxel values, such as `prepare.values`, are resolved elsewhere: by `prepare`.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuvae.config.components import VIEW_TRAITS, VOLUME_ARCHITECTURE_NAMES, has_temporal_view
from gpuvae.config.recipe import (
    DEFAULTS,
    CohortSettings,
    IntensityType,
    Recipe,
    RecipeLike,
    Settings,
    flatten_settings,
    load_recipe,
    normalize_settings,
)
from gpuvae.config.validation import require_finished_stages_unchanged, require_same_cohort_settings
from gpuvae.errors import RecipeError, format_truncated_list, get_registry_entry

log = logging.getLogger(__name__)

# The recipe sections that are fixed once a store, or a model, exists.
_STORE_SECTIONS = ("cohort", "prepare", "clean")
_MODEL_SECTIONS = (*_STORE_SECTIONS, "model", "train")


def _get_settings(recipe: Recipe, sections: Sequence[str]) -> dict[str, Any]:
    """Return the settings in the `sections` of `recipe`, by dotted key."""
    return dict(flatten_settings(recipe.model_dump(include=set(sections))))


def _set_names(recipe: Recipe, key: str, names: str | Sequence[str]) -> Recipe:
    """Return `recipe` with the list setting `key` set to `names`, unless there are none."""
    names = [names] if isinstance(names, str) else list(names)
    return load_recipe(recipe, {key: names}) if names else recipe


def resolve_cohort_recipe(
    recipe: Recipe,
    cohort_settings: CohortSettings,
    targets: str | Sequence[str],
    other_values: Sequence[IntensityType],
) -> Recipe:
    """Return the recipe of `check` and `run`, with absolute paths and the other arguments set.

    Args:
        cohort_settings: Those that the cohort was read with.
        other_values: The intensity type of each extra modality.
    """
    require_same_cohort_settings(recipe, cohort_settings)
    paths = {"baselines.atlas": recipe.baselines.atlas, "train.start_from": recipe.train.start_from}
    paths["prepare.mesh"] = recipe.prepare.mesh
    if recipe.prepare.mask not in ("auto", "none"):
        paths["prepare.mask"] = recipe.prepare.mask
    changes: dict[str, object] = {k: Path(v).expanduser().absolute() for k, v in paths.items() if v}
    changes |= {
        "cohort": cohort_settings.model_dump(),
        "cohort.skip_bad": cohort_settings.skip_bad or recipe.cohort.skip_bad,
        "prepare.other_values": other_values,
    }
    return _set_names(load_recipe(recipe, changes), "probe.targets", targets)


def get_requested_store_settings(
    recipe: RecipeLike, settings: Settings, cohort_settings: CohortSettings
) -> dict[str, Any]:
    """Return the store's settings that the user gave explicitly or changed from their defaults."""
    requested = load_recipe(recipe, settings)
    require_same_cohort_settings(requested, cohort_settings)
    explicit = normalize_settings(settings)
    return {
        key: value
        for key, value in _get_settings(requested, _STORE_SECTIONS).items()
        if key in explicit or value != DEFAULTS[key]
    }


def _get_view_rejection_reason(name: str, recipe: Recipe, is_series: bool, is_surface: bool) -> str:
    """Return the reason why the named view cannot be used, or an empty string if it can."""
    traits = get_registry_entry(VIEW_TRAITS, name, "model.views")
    if traits.modality_index > len(recipe.prepare.other_values):
        modality_count = traits.modality_index + 1
        return f"The {name} view needs {modality_count} modalities. Repeat --pattern for each."
    if traits.needs_volume and is_surface:
        return (
            f"The {name} view needs volumes, and these scans are on a surface. Leave it out of "
            "model.views."
        )
    if traits.needs_series and not is_series:
        return (
            f"The {name} view needs 4D scans, with two or more frames in the store. Leave it out "
            "of model.views, or use a shorter window."
        )
    if traits.needs_mean_image and recipe.prepare.values == "demeaned":
        return (
            f"These series are demeaned, so they have no {name} view. Leave it out of "
            "model.views, or if they do have a mean image, set prepare.values=scanner."
        )
    return ""


def resolve_views(recipe: Recipe, is_series: bool, is_surface: bool = False) -> Recipe:
    """Return `recipe` with `model.views` set explicitly, for 4D scans if `is_series` or else 3D.

    Args:
        is_surface: Whether the scans are on a surface or its parcels.

    Raises:
        RecipeError: A view, the architecture or `model.prior=time` does not apply to these scans.
    """
    if is_surface and recipe.model.architecture in VOLUME_ARCHITECTURE_NAMES:
        raise RecipeError(
            f"model.architecture={recipe.model.architecture} needs volumes, and these scans are on "
            "a surface. Set model.architecture to auto or linear."
        )
    defaults = [
        name
        for name, traits in VIEW_TRAITS.items()
        if traits.is_default(recipe, is_series and not traits.modality_index)
    ]
    supported = [
        name
        for name in defaults
        if not _get_view_rejection_reason(name, recipe, is_series, is_surface)
    ]
    views = tuple(dict.fromkeys(recipe.model.views or supported or defaults))
    for name in views:
        if reason := _get_view_rejection_reason(name, recipe, is_series, is_surface):
            raise RecipeError(reason)
    recipe = load_recipe(recipe, {"model.views": views})
    if recipe.model.prior == "time" and not has_temporal_view(recipe, is_series):
        raise RecipeError("model.prior=time needs 4D scans and the fluctuation or raw view.")
    return recipe


def inherit_model_settings(recipe: Recipe, source: Recipe) -> Recipe:
    """Return `recipe` with the architecture, prior and latent_dim of a fine-tuned model's `source`.

    Raises:
        RecipeError: `recipe` sets a conflicting value, or has no view in common with `source`.
    """
    inherited = {}
    for name in ("architecture", "prior", "latent_dim"):
        key = f"model.{name}"
        actual = getattr(recipe.model, name)
        expected = getattr(source.model, name)
        if actual not in (expected, DEFAULTS[key]):
            raise RecipeError(
                f"{key} is {actual}, but the model to start from has {expected}. "
                f"Set {key}={expected}."
            )
        inherited[key] = expected
    if not set(recipe.model.views) & set(source.model.views):
        raise RecipeError(
            f"The model to start from has the views {list(source.model.views)}, and this recipe "
            f"has {list(recipe.model.views)}. Use its recipe, or set model.views."
        )
    return load_recipe(recipe, inherited)


def resolve_run_recipe(
    recipe: Recipe,
    store_recipe: Recipe,
    is_series: bool,
    source: Recipe | None,
    is_surface: bool = False,
) -> Recipe:
    """Return a run's `recipe` with its store's intensity types, and with its views resolved.

    Args:
        is_series: Whether the scans are 4D.
        source: The recipe of the model to fine-tune, if any.
    """
    recipe = load_recipe(recipe, store_recipe.prepare.inferred_settings)
    recipe = resolve_views(recipe, is_series, is_surface)
    return inherit_model_settings(recipe, source) if source else recipe


def load_training_recipe(
    store_recipe: Recipe, recipe: RecipeLike | None, settings: Settings
) -> Recipe:
    """Return `recipe`, by default the store's, with the `settings` of `train` applied."""
    require_finished_stages_unchanged(settings, store_recipe, _STORE_SECTIONS, "train")
    return load_recipe(recipe or store_recipe, settings)


def resolve_model_recipe(
    recipe: Recipe, store_recipe: Recipe, is_series: bool, is_surface: bool = False
) -> Recipe:
    """Return the recipe that a model saves: with the store's preparation, and resolved views."""
    requested, applied = (_get_settings(r, ("prepare", "clean")) for r in (recipe, store_recipe))
    if ignored_keys := [
        key for key, value in requested.items() if value not in (applied[key], DEFAULTS[key])
    ]:
        log.warning(
            "The store was prepared without %s. Prepare it again to apply them.",
            format_truncated_list(ignored_keys),
        )
    # Together with the participant ids, a cohort selection would disclose their table values.
    applied["cohort"] = CohortSettings().model_dump()
    return resolve_views(load_recipe(recipe, applied), is_series, is_surface)


def resolve_encoding_recipe(
    model_recipe: Recipe, store_recipe: Recipe, is_series: bool, settings: Settings
) -> Recipe:
    """Return the recipe that latents save: the model's, with the store's cohort selection.

    Raises:
        RecipeError: If one of the model's views does not apply to the store's scans.
    """
    resolve_views(model_recipe, is_series)
    recipe = load_recipe(model_recipe, settings)
    return load_recipe(recipe, {"cohort": store_recipe.cohort.model_dump()})


def resolve_probe_recipe(
    latents_recipe: Recipe,
    recipe: RecipeLike | None,
    settings: Settings,
    targets: str | Sequence[str],
) -> Recipe:
    """Return `recipe` with `settings` and `targets`, and with the finished stages' settings."""
    require_finished_stages_unchanged(settings, latents_recipe, _MODEL_SECTIONS, "probe")
    fixed = _get_settings(latents_recipe, _MODEL_SECTIONS)
    del fixed["train.feed"]
    recipe = load_recipe(load_recipe(recipe or latents_recipe, settings), fixed)
    return _set_names(recipe, "probe.targets", targets)


def resolve_contrast_recipe(run_recipe: Recipe, settings: Settings, target: str) -> Recipe:
    """Return a finished run's recipe with `settings` applied, and `target` as its only target."""
    require_finished_stages_unchanged(settings, run_recipe, _MODEL_SECTIONS, "contrast")
    return _set_names(load_recipe(run_recipe, settings), "probe.targets", target)


def resolve_deviation_recipe(
    recipe: RecipeLike,
    settings: Settings,
    covariates: str | Sequence[str],
    norm_recipe: Recipe | None,
) -> Recipe:
    """Return `recipe` with `covariates`, or else a saved norm's recipe, with `settings` applied."""
    if norm_recipe is None:
        return _set_names(load_recipe(recipe, settings), "deviations.covariates", covariates)
    if isinstance(covariates, str) or len(covariates) or recipe != "default":
        raise RecipeError("A saved norm has its own covariates and recipe. Omit both arguments.")
    return load_recipe(norm_recipe, settings)
