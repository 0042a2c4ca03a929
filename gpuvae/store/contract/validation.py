"""Validate new data against an input contract."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.config.recipe import Recipe, Settings, flatten_settings, load_recipe, normalize_settings
from gpuvae.errors import (
    CohortError,
    FileProblem,
    RecipeError,
    ScanError,
    group_messages_by_cause,
    raise_if_problems,
)
from gpuvae.store.contract.contract import InputContract, make_shareable_recipe
from gpuvae.store.contract.scan_checks import Check, check_images
from gpuvae.store.prepare import prepare
from gpuvae.store.quality_control import MAX_MISSING_MODEL_MASK_FRACTION
from gpuvae.store.store import Store

log = logging.getLogger(__name__)

# Settings that select or check new data, and do not change its stored values.
_OVERRIDABLE_SETTINGS = (
    *("cohort.", "prepare.check_space", "prepare.check_sharpness", "probe.verbatim"),
    "prepare.register",
    *("probe.confounds", "probe.not_confounds", "split.group", "split.site"),
)
# Their effects are compared directly, or they only exclude scans.
_UNCOMPARED_SETTINGS = (
    *("prepare.voxel_mm", "prepare.mask", "prepare.max_frames", "prepare.other_values"),
    "clean.max_mean_fd",
)
_PREPARE_HINT = "Prepare it as the model's was: gpuvae prepare DATA --out STORE --like MODEL."


@dataclass(frozen=True, eq=False)
class ValidatedInputs:
    """New scans, prepared as the training scans were.

    Attributes:
        store: All the scans, including the rejected ones.
        recipe: The contract's, with the new data's selection and settings.
        rejection_reasons: For each of the store's scans, why it must get no result, or "".
    """

    store: Store
    recipe: Recipe
    rejection_reasons: list[str]


def _resolve_recipe(contract: InputContract, data: Cohort | Store, settings: Settings) -> Recipe:
    """Return the contract's recipe with the cohort selection of `data` and `settings` applied.

    Raises:
        RecipeError: If `settings` changes a setting that is not overridable.
    """
    expected = dict(flatten_settings(contract.recipe.model_dump()))
    selection = data.settings if isinstance(data, Cohort) else data.recipe.cohort
    inherited: dict[str, object] = {"cohort": selection.model_dump()}
    if isinstance(data, Store):  # a check that `prepare` was told to skip stays skipped
        for name in ("check_space", "check_sharpness"):
            if not getattr(data.recipe.prepare, name):
                inherited[f"prepare.{name}"] = False
    recipe = load_recipe(load_recipe(contract.recipe, inherited), settings)
    actual = dict(flatten_settings(recipe.model_dump()))
    changed = [key for key in normalize_settings(settings) if actual[key] != expected[key]]
    if fixed_keys := [key for key in changed if not key.startswith(_OVERRIDABLE_SETTINGS)]:
        raise RecipeError(f"New scans follow the saved recipe, so {fixed_keys} cannot be set.")
    return recipe


def _require_dimensions(contract: InputContract, frame_counts: Sequence[int]) -> None:
    """Raise `CohortError` if all scans are 3D and the contract's are 4D, or the reverse."""
    if contract.is_series is None:
        return
    if all((count > 1) != contract.is_series for count in frame_counts):
        expected, actual = ("4D", "3D") if contract.is_series else ("3D", "4D")
        raise CohortError(
            f"The model was fitted on {expected} scans, and these are {actual}. Select {expected} "
            "files with --pattern."
        )


def _require_same_space(contract: InputContract, store: Store) -> None:
    """Raise `CohortError` unless `store` has the contract's modalities, grids and mask voxels."""
    if len(store.others) != len(contract.space.extra_modalities):
        raise CohortError(
            f"The model takes {1 + len(contract.space.extra_modalities)} modalities, and "
            f"{store.path} has {1 + len(store.others)}. Prepare it with --pattern once for each "
            "modality, in the model's order."
        )
    for index, modality in enumerate((store, *store.others)):
        expected, actual = contract.space.get_modality(index), modality.space
        if not actual.grid.matches(expected.grid):
            raise CohortError(
                f"The store's grid ({actual.grid.describe()}) is not the model's "
                f"({expected.grid.describe()}), or has another affine or mesh. {_PREPARE_HINT}"
            )
        missing_fraction = 1 - actual.mask[expected.mask].mean()
        # A sparse store's mask includes every nonzero voxel.
        if (
            missing_fraction > MAX_MISSING_MODEL_MASK_FRACTION
            and modality.recipe.prepare.values != "sparse"
        ):
            raise CohortError(
                f"The store's mask lacks {missing_fraction:.0%} of the model's. {_PREPARE_HINT}"
            )


def _require_same_preparation(contract: InputContract, store: Store) -> None:
    """Raise `CohortError` if the store's `prepare` or `clean` settings are not the contract's."""
    expected, actual = (
        dict(flatten_settings(recipe.model_dump(include={"prepare", "clean"})))
        for recipe in (contract.recipe, make_shareable_recipe(store.recipe, store))
    )
    if not store.is_series:
        expected = {key: value for key, value in expected.items() if not key.startswith("clean.")}
    differences = [
        f"{key}={actual[key]} (the model's: {value})"
        for key, value in expected.items()
        if value not in ("auto", actual[key])
        and not key.startswith((*_OVERRIDABLE_SETTINGS, *_UNCOMPARED_SETTINGS))
    ]
    if store.recipe.prepare.other_values != contract.recipe.prepare.other_values:
        differences.append(f"prepare.other_values={list(store.recipe.prepare.other_values)}")
    if differences:
        raise CohortError(
            f"The store {store.path} was prepared with {', '.join(differences)}. {_PREPARE_HINT}"
        )


def _find_rejections(contract: InputContract, store: Store, checks: Collection[Check]) -> list[str]:
    """Return the reason of each scan's first failed check, or "" if it passes all `checks`."""
    results = [[""] * len(store.scans)]
    if Check.SCAN_LENGTH in checks:
        results[0] = [
            f"has {scan.frames} frames, and the features need {contract.min_frames}"
            if scan.frames < contract.min_frames
            else ""
            for scan in store.scans
        ]
    for index, reference in enumerate(contract.images):
        prefix = f"image {index + 1}: " if len(contract.images) > 1 else ""
        for reasons in check_images(
            reference, store.get_modality(index), contract.space.get_modality(index), checks
        ):
            results.append([reason and prefix + reason for reason in reasons])
    return [next(filter(None, reasons), "") for reasons in zip(*results, strict=True)]


def validate_inputs(
    contract: InputContract,
    data: Cohort | Store,
    store_directory: io.PathLike | None = None,
    settings: Settings = (),
    checks: Collection[Check] = tuple(Check),
    device: str = "auto",
) -> ValidatedInputs:
    """Test new data against `contract`. A cohort is first prepared as the training scans were.

    Args:
        contract: Of a model, a predictor or a norm.
        data: A cohort, or a store that is already prepared.
        store_directory: Where a cohort's store is written.
        settings: Only those that select data, name columns or skip checks may differ from the
            contract's. `prepare.check_space=false` skips the alignment and mask checks, and
            `prepare.check_sharpness=false` the smoothness check. `prepare.register=none` leaves
            misaligned T1 scans where they are.
        checks: The checks of single scans to apply. Pass the result to `report_rejections`.
        device: Where scans are registered: `auto`, `cpu` or `cuda`.

    Raises:
        RecipeError: If `settings` changes the preparation.
        CohortError: If the dimensions, modalities, grid, mask or preparation differ, or a
            column's unit or codes cannot be converted.
    """
    recipe = _resolve_recipe(contract, data, settings)
    for column in contract.columns:  # before any scan is read
        column.read(data.table if isinstance(data, Cohort) else data.roster.table, recipe.probe)
    if isinstance(data, Cohort):
        assert store_directory is not None
        _require_dimensions(contract, [scan.header.frames for scan in data.scans])
        from gpuvae.store.contract.realignment import realign_scans  # it imports torch

        is_in_template_space = recipe.prepare.registration == "affine"
        aligner = None if is_in_template_space else partial(realign_scans, contract, device)
        store = prepare(
            data, store_directory, recipe, like=contract.space, device=device, align_scans=aligner
        )
    else:
        store = data
        _require_dimensions(contract, [scan.frames for scan in store.scans])
        _require_same_space(contract, store)
        _require_same_preparation(contract, store)
    enabled = set(checks)
    if not recipe.prepare.check_space:
        enabled -= {Check.ALIGNMENT, Check.MASK_COVERAGE}
    if not recipe.prepare.check_sharpness:
        enabled -= {Check.SMOOTHNESS}
    return ValidatedInputs(store, recipe, _find_rejections(contract, store, enabled))


def describe_rejections(store: Store, rejection_reasons: Sequence[str]) -> list[FileProblem]:
    """Return a problem for each rejected scan of `store`."""
    pairs = zip(store.scans, rejection_reasons, strict=True)
    return [FileProblem(scan.path, f"{reason}.") for scan, reason in pairs if reason]


def report_rejections(store: Store, rejection_reasons: Sequence[str], result_name: str) -> None:
    """Log the scans of `store` that get no `result_name`.

    Raises:
        ScanError: If every scan is rejected.
    """
    problems = describe_rejections(store, rejection_reasons)
    if len(problems) == len(store.scans):
        raise_if_problems(problems, ScanError)
    for problem in group_messages_by_cause(problems):
        log.warning("No %s for %s", result_name, problem)
