"""The views, architectures, probes and baselines that a recipe can name, and what each requires.

Their implementations are registered in their own packages, so a recipe is validated without torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuvae.config.recipe import MAX_MODALITIES, Recipe
from gpuvae.errors import RecipeError, get_registry_entry

VOLUME_ARCHITECTURE_NAMES = ("patch", "resnet")
ARCHITECTURE_NAMES = ("linear", *VOLUME_ARCHITECTURE_NAMES)

DEFORMATION = "deformation"  # the name of a view

CHANCE = "chance"
CONFOUNDS = "confounds"
BASELINE_NAMES = (CHANCE, "pca", "untrained", "voxels", CONFOUNDS)  # for `baselines.models`

LINEAR_PROBE = "ridge"  # the fallback when another probe is not applicable
# For each probe, whether it requires a view with time steps.
PROBE_NEEDS_TIME = {
    LINEAR_PROBE: False,
    "svm": False,
    "msvm": False,
    "knn": False,
    "mknn": False,
    "lstm": True,
}


@dataclass(frozen=True)
class ViewTraits:
    """The scans that a view applies to, and whether it is used by default."""

    has_time: bool  # one volume per frame, instead of one per scan
    is_default: Callable[[Recipe, bool], bool] = lambda recipe, is_series: True
    needs_series: bool = False
    needs_mean_image: bool = False
    needs_volume: bool = False  # it has no form for surfaces or parcels
    modality_index: int = 0  # position among repeated --pattern options


def _is_texture_default(recipe: Recipe, is_series: bool) -> bool:
    """Return whether the texture view is a default: for 3D scans with default model settings.

    It ignores `model.architecture` and `model.latent_dim`, so changing either excludes it.
    """
    model = recipe.model
    return not is_series and model.architecture in ("auto", "patch") and model.latent_dim == "auto"


VIEW_TRAITS = {
    "mean": ViewTraits(has_time=False, needs_mean_image=True),
    "fluctuation": ViewTraits(has_time=True, needs_series=True),
    "raw": ViewTraits(has_time=True, is_default=lambda recipe, is_series: False),
    "texture": ViewTraits(
        has_time=False, is_default=_is_texture_default, needs_mean_image=True, needs_volume=True
    ),
    # Only the voxels show whether it is a default: see `add_default_deformation_view`.
    DEFORMATION: ViewTraits(
        has_time=False,
        is_default=lambda recipe, is_series: False,
        needs_mean_image=True,
        needs_volume=True,
    ),
}
# The views of additional 3D modalities, each with its base view's name and its modality index.
MODALITY_VIEWS = {
    f"{name}{modality_index + 1}": (name, modality_index)
    for modality_index in range(1, MAX_MODALITIES)
    for name in ("mean", "texture")
}
VIEW_TRAITS |= {
    name: replace(VIEW_TRAITS[base_name], modality_index=modality_index, needs_mean_image=False)
    for name, (base_name, modality_index) in MODALITY_VIEWS.items()
}


def has_temporal_view(recipe: Recipe, is_series: bool) -> bool:
    """Return whether the scans are 4D and one of the recipe's resolved views has time steps."""
    return is_series and any(VIEW_TRAITS[view].has_time for view in recipe.model.views)


def resolve_architecture_name(setting: str, has_time: bool) -> str:
    """Return the architecture name for a `model.architecture` setting.

    `auto` resolves to `linear` for a view with time steps, and otherwise to `patch`.
    """
    default = "linear" if has_time else "patch"
    return get_registry_entry(
        {"auto": default} | {name: name for name in ARCHITECTURE_NAMES},
        setting,
        "model.architecture",
    )


def check_probes(recipe: Recipe, is_series: bool) -> None:
    """Raise RecipeError if a probe in `probe.probes` is unknown or lacks its time series.

    `is_series` is whether the scans are 4D.
    """
    for name in recipe.probe.probes:
        needs_time = get_registry_entry(PROBE_NEEDS_TIME, name, "probe.probes")
        if needs_time and not has_temporal_view(recipe, is_series):
            raise RecipeError(
                f"The {name} probe needs 4D scans and the fluctuation or raw view. Remove it from "
                "probe.probes, as in --set probe.probes=msvm,mknn."
            )


def check_baselines(recipe: Recipe) -> None:
    """Raise RecipeError if `baselines.models` contains an unknown baseline name."""
    for name in recipe.baselines.models:
        get_registry_entry(dict.fromkeys(BASELINE_NAMES), name, "baselines.models")
