"""Compute deviation maps against a reference group or a saved normative model."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.query import evaluate_query
from gpuvae.cohort.relatives import Kinship
from gpuvae.cohort.variables import read_column
from gpuvae.config.recipe import Recipe, RecipeLike, Settings, load_recipe, normalize_settings
from gpuvae.config.resolution import resolve_deviation_recipe
from gpuvae.errors import RecipeError
from gpuvae.io.output_record import FITTED_NORM
from gpuvae.normative.dataset import SampleDataset
from gpuvae.normative.group_statistics import build_peak_table, build_site_table
from gpuvae.normative.mapping import adapt_norm, apply_norm, fit_norm
from gpuvae.normative.norm import NORM_DIRECTORY, Norm, load_norm
from gpuvae.normative.overlap import compute_overlaps
from gpuvae.normative.reference import (
    require_known_equipment,
    select_local_controls,
    select_reference,
)
from gpuvae.normative.results import Deviations
from gpuvae.normative.samples import REFERENCE_GROUP, Groups
from gpuvae.reporting.deviation_report import write_deviation_reports
from gpuvae.runtime.backend import Backend, select_backend
from gpuvae.store.contract import Check, validate_inputs
from gpuvae.store.metadata import ScanMetadata
from gpuvae.store.prepare import prepare
from gpuvae.store.space import Space, SurfaceSpace
from gpuvae.store.store import Store, StoreManifest
from gpuvae.store.surface_plan import choose_surface_grid
from gpuvae.training.leakage_detection import ParticipantsManifest, TrainingParticipants
from gpuvae.workflow.overwrite import OutputRequest, open_output

_ADAPTED_NORM = "an adapted norm"
_MAX_GROUPS = 8
# These settings describe the new table and its tests, so they are allowed with a saved norm.
_IGNORED_COLUMNS_KEY = "deviations.not_covariates"
_ANALYSIS_KEYS = (_IGNORED_COLUMNS_KEY, "maps.permutations")
_SEEN_REASON = (
    "this participant is in the norm's reference group, and has a map where it was fitted"
)
_RELATIVE_REASON = (
    "this participant is related to the norm's reference group, and would look too typical. Map "
    "them where it is fitted, or set split.group=none if the family ids only coincide"
)


class DeviationsManifest(io.OutputManifest):
    """The manifest of the output of `deviations`."""

    artifact_type = "deviations"

    recipe: Recipe


class ReferenceManifest(DeviationsManifest, ParticipantsManifest):
    """The manifest of an output that fitted or adapted a norm, with its reference group."""


@dataclass(frozen=True, eq=False)
class _SavedNorm:
    """A loaded norm, with the records of its output directory if those are available.

    Attributes:
        training_participants: Recognises the reference group's scans.
        design: The study design of the cohort that it was fitted in, including its families.
    """

    norm: Norm
    training_participants: TrainingParticipants | None = None
    design: StudyDesign | None = None

    def find_reference_overlap(self, store: Store, dataset: SampleDataset) -> np.ndarray:
        """Return each sample's rejection reason for being in or related to the reference group."""
        seen_ids = (
            self.training_participants.find_training_participants(store)
            if self.training_participants
            else []
        )
        relative_ids = []
        if self.training_participants and self.design:
            kinship = Kinship(self.design, dataset.design)
            relative_ids = kinship.find_relatives(self.training_participants.ids, seen_ids)
        masks = [np.isin(dataset.participant_ids, ids) for ids in (seen_ids, relative_ids)]
        return np.select(masks, [_SEEN_REASON, _RELATIVE_REASON], "")


def _select_reference_samples(dataset: SampleDataset, query: str) -> np.ndarray:
    """Return a mask of the samples that satisfy the `--reference` query."""
    rows = dataset.table.assign(participant_id=pd.array(dataset.participant_ids, "string"))
    return evaluate_query(rows, query, "participant_id", "--reference")


def _build_groups(results: Deviations, query: str) -> Groups:
    """Return masks of the mapped samples: the reference group, and the classes in `query`."""
    table = results.dataset.table
    labels = np.full(len(table), "others" if query else "new", object)
    for name in table.columns[1:]:
        if re.search(rf"(?<![\w'\"]){re.escape(name)}(?![\w'\"])", query, re.IGNORECASE):
            column = read_column(table, name, as_classes=True)
            if len(column.classes) <= _MAX_GROUPS:
                classes = pd.Series(column.decode_values(column.values), column.sample_ids)
                classes = classes.replace(REFERENCE_GROUP, "others")
                labels = classes.reindex(table["participant_id"], fill_value="others").to_numpy()
                break
    labels = np.where(results.is_reference, REFERENCE_GROUP, labels)[results.mapped_indices]
    return {label: labels == label for label in sorted(set(labels.tolist()))}


def _open_norm(source: Norm | io.PathLike, out: Path, device: str) -> _SavedNorm:
    """Load the norm `source`. Raise `RecipeError` if it is inside `out` or on another device."""
    if isinstance(source, Norm):
        if source.device != select_backend(device).device:
            raise RecipeError(
                f"This norm was loaded on {source.device}. Pass the same `device` here."
            )
        return _SavedNorm(source)
    path = Path(source).expanduser().resolve()
    if path.is_relative_to(out.resolve()):
        raise RecipeError(
            "The new maps would replace the norm that they use. Choose another --out."
        )
    norm = load_norm(path, device)
    parent = path.parent if path.name == NORM_DIRECTORY else path
    manifest = (
        io.read_manifest_if_finished(parent, ReferenceManifest)
        if io.read_artifact_type(parent) == DeviationsManifest.artifact_type
        else None
    )
    if not manifest:
        return _SavedNorm(norm)
    design = None
    if store_manifest := io.read_manifest_if_finished(parent / "store", StoreManifest):
        scan_metadata = ScanMetadata.from_saved(store_manifest.scan_metadata)
        design = scan_metadata.build_design(manifest.recipe)
    return _SavedNorm(norm, TrainingParticipants.load(parent, manifest), design)


def _check_table(dataset: SampleDataset, query: str, norm: Norm | None) -> None:
    """Validate the participants table against `query` and `norm`, before any scan is read."""
    if norm is None:
        select_reference(dataset, _select_reference_samples(dataset, query))
    elif query:
        select_local_controls(dataset, _select_reference_samples(dataset, query), norm.covariates)
    else:
        design = norm.covariates.encode(dataset)
        if norm.has_site_models:
            require_known_equipment(dataset, norm.covariates, design)


def _adopt_file_format(space: Space, cohort: Cohort) -> Space:
    """Return a norm's `space`, changed to write maps in the format of the scans of `cohort`."""
    if not (isinstance(space, SurfaceSpace) and all(scan.is_surface for scan in cohort.scans)):
        return space
    grid = choose_surface_grid(cohort.scans)
    if not grid.matches(space.grid):  # `prepare` reports it
        return space
    grid = replace(grid, template=space.grid.template)
    extras = space.extra_modalities
    if len(extras) == len(cohort.extra_modalities):
        extras = tuple(map(_adopt_file_format, extras, cohort.extra_modalities))
    return replace(space, grid=grid, extra_modalities=extras)


def _map_with_saved_norm(
    saved: _SavedNorm,
    cohort: Cohort,
    *,
    store_directory: Path,
    query: str,
    settings: dict[str, object],
    backend: Backend,
) -> Deviations:
    """Prepare `cohort` for a saved norm and apply it, or adapt it if `query` selects controls."""
    norm = saved.norm
    table_settings = {_IGNORED_COLUMNS_KEY: ()} | {
        key: value for key, value in settings.items() if key in _ANALYSIS_KEYS
    }
    scan_settings = {key: value for key, value in settings.items() if key not in _ANALYSIS_KEYS}
    # A new site need only match the image type. Its scans are checked against its local controls.
    checks = [Check.IMAGE_TYPE] if query else list(Check)
    contract = replace(norm.contract, space=_adopt_file_format(norm.space, cohort))
    inputs = validate_inputs(
        contract, cohort, store_directory, scan_settings, checks, backend.device.type
    )
    store = inputs.store
    dataset = SampleDataset(store.roster.build_design(load_recipe(inputs.recipe, table_settings)))
    reasons = saved.find_reference_overlap(store, dataset)
    is_seen = reasons == _SEEN_REASON
    reasons = np.where(reasons != "", reasons, dataset.merge_reasons(inputs.rejection_reasons))
    if query:
        is_selected = _select_reference_samples(dataset, query)
        return adapt_norm(norm, store, dataset, reasons, is_selected=is_selected, backend=backend)
    return replace(apply_norm(norm, store, dataset, reasons, backend), is_reference=is_seen)


def _write_results(
    directory: Path, results: Deviations, groups: Groups, can_recognize_reference: bool
) -> None:
    """Compare `groups` with the reference group, and write all maps, tables and reports."""
    recipe = results.dataset.design.recipe
    z_maps = {measure: maps.focal_z for measure, maps in results.maps.items()}
    overlaps = compute_overlaps(
        z_maps, results.samples, groups, recipe.maps.permutations, recipe.seed
    )
    site_table, peak_table = build_site_table(results, groups), build_peak_table(results, overlaps)
    results.write(directory, overlaps)
    results.store.write_exclusions(directory)
    io.write_table(directory / "sites.tsv", site_table)
    io.write_table(directory / "peaks.tsv", peak_table)
    write_deviation_reports(
        directory,
        results,
        groups,
        overlaps=overlaps,
        site_table=site_table,
        peak_table=peak_table,
        can_recognize_reference=can_recognize_reference,
    )


def deviations(
    cohort: Cohort,
    out: io.PathLike,
    reference: str = "",
    covariates: str | list[str] | tuple[str, ...] = (),
    recipe: RecipeLike = "default",
    settings: Settings = (),
    *,
    norm: Norm | io.PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pd.DataFrame:
    """Compute each participant's z maps, deviation score, centile and p-value.

    `reference` alone fits a norm, and `norm` alone applies a saved one. Together they adapt the
    saved norm to the cohort's sites.

    Args:
        cohort: From `read_cohort`.
        out: A new or empty directory, or this function's earlier output.
        reference: A query for the reference group or the local controls, as in
            `"group == 'healthy'"`.
        covariates: Columns to adjust for, beside age, sex, site and equipment.
        recipe: `default`, a TOML file or a `Recipe`.
        settings: Changes to the recipe, such as `{"prepare.voxel_mm": 4}`.
        norm: A saved norm, or its directory.
        device: `auto`, `cpu` or `cuda`.
        overwrite: Replace results of other data, or a norm that this call would not make again.

    Returns:
        The rows of deviations.tsv. A result that would be biased is withheld, with a `note`.

    Raises:
        CohortError: If the reference group is too small, or the table does not fit the norm.
        ScanError: If no scan gets a result.
        OutputError: If `out` holds results that would be lost.
    """
    backend = select_backend(device)
    out = Path(out).expanduser()
    if not reference and norm is None:
        raise RecipeError(
            "Give either --reference, to fit a norm, or --norm, to use a saved one, or both, to "
            "adapt a saved one to a new site."
        )
    saved = None if norm is None else _open_norm(norm, out, device)
    saved_norm, training_participants = (
        (saved.norm, saved.training_participants) if saved else (None, TrainingParticipants())
    )
    recipe = resolve_deviation_recipe(
        recipe, settings, covariates, saved_norm.recipe if saved_norm else None
    )
    _check_table(SampleDataset(cohort.build_design(recipe)), reference, saved_norm)
    products = [_ADAPTED_NORM if saved else FITTED_NORM] if reference else []
    with open_output(
        out, DeviationsManifest.artifact_type, OutputRequest(cohort.scans, products, overwrite)
    ) as output:
        directory = output.directory
        if saved:
            results = _map_with_saved_norm(
                saved,
                cohort,
                store_directory=directory / "store",
                query=reference,
                settings=normalize_settings(settings),
                backend=backend,
            )
        else:
            store = prepare(cohort, directory / "store", recipe, device=device)
            dataset = SampleDataset(store.roster.build_design(recipe))
            results = fit_norm(
                store, dataset, _select_reference_samples(dataset, reference), backend
            )
        manifest = DeviationsManifest(recipe=results.dataset.design.recipe)
        if reference:
            results.norm.save(directory / NORM_DIRECTORY)
            member_ids = sorted(set(results.dataset.participant_ids[results.is_reference].tolist()))
            members = (training_participants or TrainingParticipants()).add_participants(
                results.store, member_ids
            )
            members.save(directory)
            manifest = ReferenceManifest(recipe=manifest.recipe, **members.to_manifest_fields())
        groups = _build_groups(results, reference)
        _write_results(directory, results, groups, training_participants is not None)
        output.publish(results.store.scans, manifest)
    return results.table
