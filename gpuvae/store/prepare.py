"""Build a store from a cohort: resample, mask and clean each scan in one streaming pass."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from gpuvae import io
from gpuvae.cohort.cohort import Cohort, Scan, log_skipped_scans
from gpuvae.cohort.design import list_duplicate_sets
from gpuvae.cohort.exclusions import Exclusion, ExclusionReason
from gpuvae.config.recipe import IntensityType, Recipe, RecipeLike, Settings, load_recipe
from gpuvae.config.validation import require_same_cohort_settings
from gpuvae.errors import FileProblem, OutputError, format_truncated_list
from gpuvae.store.cleaning import clean_rows
from gpuvae.store.frame_selection import select_frames
from gpuvae.store.intensity_types import INTENSITY_TYPE_DESCRIPTIONS, is_flat
from gpuvae.store.metadata import ScanMetadata, StoredScan
from gpuvae.store.modalities import (
    build_modality_recipes,
    exclude_incomplete_scans,
    remove_unused_modality_stores,
    require_same_modality_count,
)
from gpuvae.store.parallel import map_scans
from gpuvae.store.plan import StorePlan, compute_inputs_fingerprint, make_plan
from gpuvae.store.plan_registration import ScanAligner, register_planned_scans
from gpuvae.store.quality_control import QualityControlResult, run_quality_control
from gpuvae.store.scan_reader import ScanReader
from gpuvae.store.space import Space, SurfaceSpace, VolumeSpace, restore_space
from gpuvae.store.store import (
    DEFORMATION_DIRECTORY,
    MARGINS,
    MATRIX_DTYPES,
    SPACE_FILE,
    Store,
    StoreManifest,
    add_scan_measurements,
    compute_crc32,
    get_modality_directory,
)
from gpuvae.store.surface_inspection import impute_missing_columns
from gpuvae.store.writer import JOURNAL_PATTERN, JournalEntry, StoreWriter, create_matrices

log = logging.getLogger(__name__)


class ExcessiveMotion(BaseModel):
    """A scan is not stored, because its mean framewise displacement exceeds `clean.max_mean_fd`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mean_fd: float


type ScanOutcome = JournalEntry | ExcessiveMotion | FileProblem

# For each planned scan. The manifest saves them, so that reusing a store reads no scan.
_OUTCOMES = TypeAdapter(list[ScanOutcome])
_STORED_SCAN = TypeAdapter(StoredScan)


class _SavedQuality(BaseModel):
    """The quality control results that the space's file saves. Lists are in the plan's order."""

    rejected: list[FileProblem | None]
    coverage: list[float | None]
    outside_mask_fraction: list[float | None]
    intensity_type: Annotated[IntensityType, Field(alias="values")]

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


def _get_margin(plan: StorePlan, space: Space, intensity_type: IntensityType) -> np.ndarray | None:
    """Return the voxels around the mask if the store keeps them: for 3D scans in scanner units."""
    is_kept = intensity_type == "scanner" and all(scan.header.frames == 1 for scan in plan.scans)
    return space.margin if is_kept and isinstance(space, VolumeSpace) else None


def _allocate_store(directory: Path, plan: StorePlan, quality: QualityControlResult) -> None:
    """Create the empty matrices, and save the space with the quality control results."""
    space = replace(quality.space, deformation_template=None)  # a model's stays with the model
    if plan.meshes and isinstance(space, SurfaceSpace):
        space = replace(space, custom_meshes=plan.meshes)
    margin = _get_margin(plan, space, quality.intensity_type)
    margin_count = None if margin is None else int(margin.sum())
    scan_count, frame_count = len(plan.scans), sum(plan.frame_capacities.values())
    byte_count = plan.compute_store_bytes(space.n_voxels) + 4 * scan_count * (margin_count or 0)
    io.require_disk_space(directory, byte_count, "the store")
    create_matrices(directory, scan_count, frame_count, space.n_voxels, margin_count)
    saved = _SavedQuality(
        rejected=[quality.rejected.get(scan) for scan in plan.scans],
        coverage=[quality.coverage.get(scan) for scan in plan.scans],
        outside_mask_fraction=[quality.outside_mask_fraction.get(scan) for scan in plan.scans],
        intensity_type=quality.intensity_type,
    )
    io.save_arrays(directory / SPACE_FILE, space.to_arrays(), **saved.model_dump(mode="json"))


def _estimate_bytes_per_value(plan: StorePlan, recipe: Recipe) -> int:
    """Return 2 if `ScanReader` keeps every scan as 16-bit values, else 4."""
    headers = [scan.volume_header for scan in plan.scans if not scan.is_surface]
    encodings = {(header.dtype.itemsize, header.slope, header.intercept) for header in headers}
    is_on_grid = all(grid.matches(plan.grid) for grid in set(plan.get_scan_grids()))
    return 2 if encodings == {(2, 1, 0)} and is_on_grid and not recipe.prepare.smooth_mm else 4


def _write_missing_scans(directory: Path, plan: StorePlan, recipe: Recipe) -> list[ScanOutcome]:
    """Write the scans with no valid journal entry, and return every planned scan's outcome."""
    from gpuvae.runtime import distributed  # it imports torch

    arrays, metadata = io.load_arrays(directory / SPACE_FILE)
    space = restore_space(arrays)
    quality = _SavedQuality.model_validate(metadata)
    margin_mask = _get_margin(plan, space, quality.intensity_type)
    has_margins = margin_mask is not None
    read_space = space if margin_mask is None else replace(space, mask=space.mask | margin_mask)
    imputes_missing = (
        isinstance(space, SurfaceSpace)
        and quality.intensity_type != "sparse"
        and recipe.prepare.mask != "none"
    )
    is_masked = space.mask[read_space.mask]
    mask_columns, margin_columns = np.flatnonzero(is_masked), np.flatnonzero(~is_masked)
    reader = ScanReader(read_space, recipe.prepare.smooth_mm)
    writer = StoreWriter(
        directory, distributed.get_rank(), distributed.get_world_size() > 1, has_margins
    )
    rows = {scan: row for row, scan in enumerate(plan.scans)}
    starts = np.cumsum([0, *plan.frame_capacities.values()])
    outcomes: dict[int, ScanOutcome] = {
        row: problem for row, problem in enumerate(quality.rejected) if problem
    }
    outcomes |= distributed.run_on_rank_zero(writer.read_verified_entries)
    pending_scans = [scan for scan, row in rows.items() if row not in outcomes]
    cache = plan.scan_cache
    load_cached_series = cache.build_series_loader(pending_scans, space, recipe) if cache else None

    def process_scan(scan: Scan) -> ScanOutcome:
        selection = select_frames(scan, recipe.prepare, recipe.clean)
        if selection.mean_fd and recipe.clean.is_motion_excessive(selection.mean_fd):
            return ExcessiveMotion(mean_fd=selection.mean_fd)
        margins = []
        if cached := load_cached_series and load_cached_series(scan):
            cleaned, content = cached
        else:
            values, content, selection = reader.read_selected_frames(scan, selection, recipe)
            if has_margins:
                margin = values[0].take(margin_columns).astype(np.float32)
                margins.append(np.nan_to_num(margin, posinf=0, neginf=0))
                values = values.take(mask_columns, axis=1)
            cleaned = clean_rows(values, selection, recipe.clean, scan.tr)
        if imputes_missing:
            impute_missing_columns(cleaned.mean, cleaned.deviation)
        row = rows[scan]
        entry = JournalEntry(
            row=row,
            start=int(starts[row]),
            frames=len(cleaned.frames),
            tr=scan.tr and scan.tr * selection.window,
            mean_fd=selection.mean_fd,
            low=cleaned.low,
            high=cleaned.high,
            non_finite_voxels=cleaned.non_finite_voxels,
            constant_voxels=cleaned.constant_voxels,
            content=content,
            checksum=compute_crc32(cleaned.mean, cleaned.deviation, cleaned.frames, *margins),
            coverage=quality.coverage[row],
            was_regressed=selection.confounds is not None,
            is_flat=is_flat(cleaned.mean, cleaned.deviation),
            outside_mask_fraction=quality.outside_mask_fraction[row],
        )
        writer.write_scan(cleaned, entry, *margins)
        return entry

    row_bytes = _estimate_bytes_per_value(plan, recipe) * space.n_voxels
    results = map_scans(
        pending_scans,
        process_scan,
        "prepare",
        lambda scan: scan.header.frames,
        row_bytes,
        recipe.prepare.max_frames,
    )
    outcomes |= {rows[scan]: outcome for scan, outcome in results.items()}
    distributed.run_on_all_ranks(writer.flush)
    return [outcomes[row] for row in rows.values()]


def _build_scan_metadata(
    cohort: Cohort, plan: StorePlan, outcomes: list[ScanOutcome]
) -> ScanMetadata:
    """Return the metadata of the stored scans, and record the other `outcomes` in `plan`.

    Raises:
        CohortError: If a scan failed without `skip_bad`, or no scan remains.
    """
    stored: dict[tuple[str, str], StoredScan] = {}
    for scan, record, outcome in zip(plan.scans, plan.build_scan_records(), outcomes, strict=True):
        if isinstance(outcome, FileProblem):
            plan.reject_scan(scan, outcome)
        elif isinstance(outcome, ExcessiveMotion):
            plan.exclude_for_motion(scan, outcome.mean_fd)
        else:
            fields = {"path": scan.path} | record | dict(outcome)
            if origin := plan.origins.get(scan):
                fields["content"] = origin.digest or outcome.content
                fields["measurements"] = origin.measurements
            stored_scan = _STORED_SCAN.validate_python(fields)
            # Two visits may both have a blank map, with no lesion.
            key = scan.person, str(scan.path) if stored_scan.is_blank else stored_scan.content
            if stored.setdefault(key, stored_scan) is not stored_scan:
                plan.exclusions.append(Exclusion.from_reason(scan.path, ExclusionReason.COPY))
    log_skipped_scans(plan.skipped)
    plan.raise_problems()
    table = cohort.table[
        cohort.table["participant_id"].isin({participant_id for participant_id, _ in stored})
    ]
    return ScanMetadata(str(cohort.root.resolve()), tuple(stored.values()), table, cohort.origin)


def _resolve_intensity_type(recipe: Recipe, directory: Path, scan_metadata: ScanMetadata) -> Recipe:
    """Return `recipe` with `prepare.values` set to the store's intensity type."""
    quality = _SavedQuality.model_validate(io.load_arrays(directory / SPACE_FILE)[1])
    intensity_type = quality.intensity_type
    if recipe.prepare.values == "auto":
        intensity_type = (
            "demeaned" if any(scan.is_flat for scan in scan_metadata.scans) else intensity_type
        )
        log.info(
            "Detected intensity type: %s (prepare.values=%s).",
            INTENSITY_TYPE_DESCRIPTIONS[intensity_type],
            intensity_type,
        )
    return load_recipe(recipe, {"prepare.values": intensity_type})


def _has_valid_checksums(directory: Path) -> bool:
    try:
        return Store(directory).has_valid_checksums
    except OutputError:  # an extra modality's store is unfinished
        return False


def _log_resampled_scans(plan: StorePlan) -> None:
    pairs = zip(plan.scans, plan.get_scan_grids(), strict=True)
    if names := [
        scan.path.name
        for scan, grid in pairs
        if not (grid.matches(plan.grid) or scan in plan.origins)
    ]:
        log.info(
            "%d scans are resampled to %s: %s.",
            len(names),
            plan.grid.describe(),
            format_truncated_list(names, 3),
        )


def _log_duplicates(scan_metadata: ScanMetadata) -> None:
    """Warn of participant ids that have identical or near-identical scans."""
    exact_duplicates = scan_metadata.find_exact_duplicates()
    for ids in exact_duplicates:
        log.warning(
            "One scan is copied under the ids %s. They share a fold.", format_truncated_list(ids)
        )
    if near_duplicates := [
        ids for ids in list_duplicate_sets(scan_metadata.scan_table) if ids not in exact_duplicates
    ]:
        log.warning(
            "%d sets of ids have near-identical scans, and each set shares a fold: %s.",
            len(near_duplicates),
            format_truncated_list(
                (f"({format_truncated_list(ids, 4)})" for ids in near_duplicates), 3
            ),
        )


def prepare(
    cohort: Cohort,
    out: io.PathLike,
    recipe: RecipeLike = "default",
    settings: Settings = (),
    *,
    like: Space | None = None,
    device: str = "auto",
    align_scans: ScanAligner | None = None,
) -> Store:
    """Write the cohort's scans to a store, or finish or reuse the one that is in `out`.

    Args:
        cohort: From `read_cohort`.
        out: A new or empty directory, or an earlier store.
        recipe: `default`, `thesis`, a TOML file or a `Recipe`.
        settings: Changes to the recipe, such as `{"prepare.voxel_mm": 4}`.
        like: A model's or store's `.space`, to use its grid and mask.
        device: Where scans are registered: `auto`, `cpu` or `cuda`.
        align_scans: Replaces the registration to the template.
    """
    recipe = load_recipe(recipe, settings)
    require_same_cohort_settings(recipe, cohort.settings)
    plan = make_plan(cohort, recipe, like.grid if like else None)
    return prepare_from_plan(
        cohort, plan, out, recipe, like, device=device, align_scans=align_scans
    )


def prepare_from_plan(
    cohort: Cohort,
    plan: StorePlan,
    output_directory: io.PathLike,
    recipe: Recipe,
    reference_space: Space | None = None,
    *,
    device: str = "auto",
    align_scans: ScanAligner | None = None,
) -> Store:
    """Write, resume or reuse the store that `plan` describes, including extra modalities.

    Args:
        reference_space: A model's or store's space, to use its grid and mask.
        device, align_scans: As for `prepare`.
    """
    from gpuvae.runtime import distributed  # it imports torch

    plan.problems += plan.check_for_corrupt_scans()
    plan.raise_problems()
    if reference_space:
        require_same_modality_count(cohort, reference_space)
    recipes = build_modality_recipes(cohort, recipe)
    reference_key = reference_space and (
        reference_space.grid.key,
        np.flatnonzero(reference_space.mask).tolist(),
    )
    with distributed.SharedLockedDirectory(output_directory, "store") as output:
        plan = register_planned_scans(plan, recipe.prepare, output.path, device, align_scans)
        if reference_space:
            plan = replace(plan, grid=reference_space.grid)
        if plan.registered_voxel_mm:
            resolved = {"register": "affine", "register_mm": plan.registered_voxel_mm}
            recipe = load_recipe(recipe, {"prepare": resolved})
        inputs_fingerprint = io.compute_fingerprint(
            compute_inputs_fingerprint(plan, recipe), reference_key
        )
        if output.is_up_to_date(inputs_fingerprint) and distributed.run_on_rank_zero(
            lambda: _has_valid_checksums(output.path)
        ):
            outcomes = _OUTCOMES.validate_python(
                io.read_manifest(output.path, StoreManifest).outcomes
            )
        else:
            _log_resampled_scans(plan)
            output.mark_unfinished(
                inputs_fingerprint,
                SPACE_FILE,
                *(f"{name}.npy" for name in (*MATRIX_DTYPES, MARGINS)),
                f"{DEFORMATION_DIRECTORY}*",
                JOURNAL_PATTERN,
            )
            if not distributed.run_on_rank_zero((output.path / SPACE_FILE).exists):
                quality = run_quality_control(plan, recipe, reference_space)
                distributed.run_on_rank_zero(lambda: _allocate_store(output.path, plan, quality))
            outcomes = _write_missing_scans(output.path, plan, recipe)
        scan_metadata = _build_scan_metadata(cohort, plan, outcomes)
        modality_stores = [
            prepare(
                modality,
                get_modality_directory(output.path, index),
                modality_recipe,
                like=reference_space and reference_space.get_modality(index),
            )
            for index, (modality, modality_recipe) in enumerate(
                zip(cohort.extra_modalities, recipes, strict=True), start=1
            )
        ]
        scan_metadata, incomplete = exclude_incomplete_scans(scan_metadata, modality_stores)
        recipe = _resolve_intensity_type(recipe, output.path, scan_metadata)
        intensity_types = [modality.recipe.prepare.values for modality in modality_stores]
        resolved_settings = {
            "cohort": cohort.settings.model_dump(),
            "prepare.other_values": intensity_types,
        }
        recipe = load_recipe(recipe, resolved_settings)
        scan_metadata = distributed.run_on_rank_zero(
            partial(add_scan_measurements, output.path, scan_metadata, recipe, modality_stores)
        )
        _log_duplicates(scan_metadata)
        manifest = StoreManifest(
            scan_metadata=scan_metadata.to_saved(),
            exclusions=[*cohort.exclusions, *plan.exclusions, *incomplete],
            recipe=recipe,
            outcomes=_OUTCOMES.dump_python(outcomes),
        )
        output.mark_finished(manifest=manifest)
        distributed.run_on_rank_zero(
            lambda: remove_unused_modality_stores(output.path, len(modality_stores))
        )
        store = Store(output.path)
        # Each scan was checked or written just now. Other nodes' writes are read back.
        store.has_valid_checksums = (
            distributed.get_world_size() == 1
            or distributed.run_on_rank_zero(lambda: store.has_valid_checksums)
        )
        return store
