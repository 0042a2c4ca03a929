"""Prepare extra modalities. Each is a separate store in a subdirectory of the first modality's."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuvae.cohort.cohort import Cohort
from gpuvae.cohort.exclusions import Exclusion, ExclusionReason
from gpuvae.cohort.modalities import pair_scans
from gpuvae.config.recipe import DEFAULTS, MAX_MODALITIES, IntensityType, Recipe, load_recipe
from gpuvae.errors import CohortError, RecipeError
from gpuvae.store.metadata import ScanMetadata
from gpuvae.store.space import Space
from gpuvae.store.store import Store, get_modality_directory


def build_modality_recipes(cohort: Cohort, recipe: Recipe) -> list[Recipe]:
    """Return the recipe of each extra modality. They are 3D, so 4D settings are reset."""
    configured_types = recipe.prepare.other_values
    if configured_types and len(configured_types) != len(cohort.extra_modalities):
        raise RecipeError(
            f"Expected {1 + len(configured_types)} modalities, and found "
            f"{1 + len(cohort.extra_modalities)}. Give --pattern once for each modality, in the "
            "same order as before."
        )
    is_series = any(scan.header.frames > 1 for scan in cohort.scans)
    default_type: IntensityType = "auto" if is_series else recipe.prepare.values
    reset_prefixes = (
        "clean.",
        "prepare.max_frames",
        "prepare.window",
        "prepare.other_values",
        "model.",
    )
    defaults = {key: value for key, value in DEFAULTS.items() if key.startswith(reset_prefixes)}
    defaults["prepare.register"] = "none"
    intensity_types = configured_types or [default_type] * len(cohort.extra_modalities)
    return [
        load_recipe(
            recipe,
            defaults
            | {"prepare.values": intensity_type, "cohort": modality.settings.model_dump()}
            | ({} if modality.scans[0].is_surface else {"prepare.mesh": ""}),
        )
        for modality, intensity_type in zip(cohort.extra_modalities, intensity_types, strict=True)
    ]


def require_same_modality_count(cohort: Cohort, reference_space: Space) -> None:
    """Raise `CohortError` unless `cohort` has as many modalities as `reference_space`."""
    if len(cohort.extra_modalities) != len(reference_space.extra_modalities):
        raise CohortError(
            f"The model takes {1 + len(reference_space.extra_modalities)} modalities, and the "
            f"cohort has {1 + len(cohort.extra_modalities)}. Give --pattern once for each "
            "modality, in the model's order."
        )


def remove_unused_modality_stores(directory: Path, extra_modality_count: int) -> None:
    """Delete the modality stores in `directory` beyond the first `extra_modality_count`."""
    for modality_index in range(extra_modality_count + 1, MAX_MODALITIES):
        shutil.rmtree(get_modality_directory(directory, modality_index), ignore_errors=True)


def exclude_incomplete_scans(
    metadata: ScanMetadata, modality_stores: Sequence[Store]
) -> tuple[ScanMetadata, list[Exclusion]]:
    """Drop the scans that have no paired scan in one of `modality_stores`.

    Returns:
        The remaining metadata, and the exclusions of the dropped scans and of each modality.
    """
    paired_indices = [pair_scans(metadata.scans, store.scans) for store in modality_stores]
    pairs = list(zip(metadata.scans, *paired_indices, strict=True))
    scans = tuple(scan for scan, *indices in pairs if None not in indices)
    if not scans:
        raise CohortError("No participant has a usable image of every modality.")
    table = metadata.table[metadata.table["participant_id"].isin({scan.person for scan in scans})]
    incomplete = [
        Exclusion.from_reason(scan.path, ExclusionReason.MISSING_MODALITY)
        for scan, *indices in pairs
        if None in indices
    ]
    unusable = [exclusion for store in modality_stores for exclusion in store.exclusions]
    return replace(metadata, scans=scans, table=table), incomplete + unusable
