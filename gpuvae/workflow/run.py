"""Run every pipeline stage under cross-validation, into one output directory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.config.recipe import Recipe, RecipeLike, Settings, load_recipe
from gpuvae.config.resolution import inherit_model_settings, resolve_run_recipe, resolve_views
from gpuvae.errors import OutputError, RecipeError, raise_if_problems
from gpuvae.evaluation.study import Study
from gpuvae.io.manifest import LockedDirectory
from gpuvae.io.output_record import FULL_RESULTS
from gpuvae.latents.atlas import get_voxel_labels
from gpuvae.loaders.batches import require_loader
from gpuvae.results import CONTRASTS_DIRECTORY, ContrastManifest, FoldPaths, Run, RunManifest
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import select_backend
from gpuvae.store.contract import InputContract
from gpuvae.store.deformations import attach_deformations
from gpuvae.store.plan import StorePlan
from gpuvae.store.prepare import prepare_from_plan
from gpuvae.store.scan_cache import ScanCache
from gpuvae.store.space import SurfaceSpace
from gpuvae.store.store import Store, StoreManifest
from gpuvae.training.model import Model, load_model
from gpuvae.views.deformation import add_default_deformation_view
from gpuvae.workflow.check import check
from gpuvae.workflow.fold_runner import FoldRunner
from gpuvae.workflow.overwrite import OutputRequest, begin_output, publish_output
from gpuvae.workflow.run_outputs import write_run_outputs
from gpuvae.workflow.stage_timer import StageTimer

log = logging.getLogger(__name__)

_SCORES_ONLY_SETTINGS = {"probe.permutations": 0, "baselines.models": (), "baselines.atlas": ""}


def _load_source_model(recipe: Recipe, out: io.PathLike, device: str) -> Model | None:
    """Load the model in `train.start_from`, if any. Raise `RecipeError` if it is inside `out`."""
    if not recipe.train.start_from:
        return None
    if Path(recipe.train.start_from).resolve().is_relative_to(Path(out).resolve()):
        raise RecipeError(
            "The run would overwrite the model that it starts from. Choose another --out."
        )
    return load_model(recipe.train.start_from, device)


def _build_study(store: Store, recipe: Recipe, source: Model | None) -> Study:
    """Build the `Study` and its folds, resolving the intensity type and views from `store`."""
    recipe = add_default_deformation_view(recipe, store)
    is_surface = isinstance(store.space, SurfaceSpace)
    recipe = resolve_run_recipe(
        recipe, store.recipe, store.is_series, source.recipe if source else None, is_surface
    )
    if recipe.baselines.atlas:
        get_voxel_labels(Path(recipe.baselines.atlas), store.space)
    study = Study.from_design(store.roster.build_design(recipe))
    training_ids = source.trainees.find_training_participants(store) if source else []
    if training_ids:
        log.warning(
            "The model in train.start_from was trained on %d of these participants. They are "
            "never tested.",
            len(training_ids),
        )
    return study.assign_folds(training_ids)


def _list_outdated_contrasts(directory: Path, results_fingerprint: str | None) -> Iterator[str]:
    """Yield the files of contrasts that were made from other results."""
    for path in directory.glob(f"{CONTRASTS_DIRECTORY}/*/{io.MANIFEST_FILE}"):
        with suppress(OutputError):
            contrast = io.read_manifest_if_finished(path.parent, ContrastManifest)
            if contrast and contrast.results_fingerprint != results_fingerprint:
                names = [*contrast.files, io.LOCK_FILE, io.MANIFEST_FILE]
                yield from (f"{CONTRASTS_DIRECTORY}/{path.parent.name}/{name}" for name in names)


def _require_unchanged_store(directory: Path, plan: StorePlan, recipe: Recipe) -> None:
    """Refuse to prepare a shared store differently, which would invalidate the runs that use it."""
    if io.read_artifact_type(directory) != "store" or not io.read_manifest_if_finished(
        directory, StoreManifest
    ):
        return
    store = Store(directory)
    stored = store.recipe
    given = recipe.prepare.inferred_settings
    resolved = {
        key: value
        for key, value in stored.prepare.inferred_settings.items()
        if given[key] == "auto" or key == "prepare.other_values"
    }
    requested = load_recipe(recipe, resolved)
    excluded = {exclusion.name for exclusion in store.exclusions}
    paths = {scan.path for scan in plan.scans if str(scan.path) not in excluded}
    has_same_scans = paths == {scan.path for scan in store.scans}
    if not has_same_scans or (requested.prepare, requested.clean) != (stored.prepare, stored.clean):
        raise OutputError(
            f"The shared store {directory} has other scans or settings, and earlier runs may use "
            "it. Choose another `store`, or replace it with overwrite=True."
        )


def _publish_run(
    locked_directory: LockedDirectory, request: OutputRequest, store: Store, manifest: RunManifest
) -> None:
    """Publish the staged run, and delete the contrasts that were made from other results."""
    outdated = list(_list_outdated_contrasts(locked_directory.path, manifest.results_fingerprint))
    publish_output(locked_directory, request, store.scans, manifest, outdated)


def run(
    cohort: Cohort,
    out: io.PathLike,
    targets: str | Sequence[str] = (),
    recipe: RecipeLike = "default",
    settings: Settings = (),
    *,
    device: str = "auto",
    store: io.PathLike | None = None,
    overwrite: bool = False,
    scores_only: bool = False,
    scan_cache: ScanCache | None = None,
) -> Run:
    """Prepare, then train, encode and probe each fold, and write the scores, maps and report.

    Repeating a call resumes it, and redoes only the stages whose inputs or code have changed.
    A finished run stays intact until its replacement is complete.

    Args:
        cohort: From `read_cohort`.
        out: A new or empty directory, or an earlier run.
        targets: Columns of the participants table. By default, the recipe's `probe.targets`.
        recipe: `default`, `thesis`, a TOML file or a `Recipe`.
        settings: Changes to the recipe, such as `{"model.latent_dim": 64}`.
        device: `auto`, `cpu` or `cuda`.
        store: A directory for the store, to share one between runs. By default `out/store`.
        overwrite: Replace a finished run of other data or with edited tables, or a `store` of
            other scans or settings.
        scores_only: Compute the VAE's scores and predictor, with no baselines, permutation
            tests, maps or report. Repeating the call without it adds those, and trains nothing.
        scan_cache: The participant level's output, which `gpuvae-bids` passes.
    """
    backend = select_backend(device)
    timer = StageTimer()
    check_result = check(cohort, targets, recipe, settings)
    raise_if_problems(check_result.plan.check_for_corrupt_scans() + check_result.problems)
    recipe = load_recipe(check_result.recipe, _SCORES_ONLY_SETTINGS if scores_only else ())
    if not recipe.probe.targets:
        raise RecipeError("There is nothing to predict. Name a column with --target.")
    require_loader(recipe.train.feed)
    source = _load_source_model(recipe, out, device)
    if source:
        inherit_model_settings(resolve_views(recipe, check_result.plan.is_series), source.recipe)
    with distributed.SharedLockedDirectory(out, "run") as locked_directory:
        request = OutputRequest(
            check_result.plan.scans, () if scores_only else [FULL_RESULTS], overwrite
        )
        staging_directory = locked_directory.call_on_rank_zero(
            lambda locked: begin_output(locked, request, ("store", *FoldPaths.SUBDIRECTORIES))
        )
        if store is None or Path(store).resolve() == (locked_directory.path / "store").resolve():
            store = staging_directory / "store"
        elif not overwrite:
            shared_store = Path(store).expanduser()
            distributed.run_on_rank_zero(
                lambda: _require_unchanged_store(shared_store, check_result.plan, recipe)
            )
        with timer.time_stage("prepare"):
            plan = replace(check_result.plan, scan_cache=scan_cache)
            prepared = prepare_from_plan(cohort, plan, store, recipe, device=device)
        study = _build_study(prepared, recipe, source)
        with timer.time_stage("prepare"):
            prepared = attach_deformations(prepared, study.recipe.model.views, backend)
            contract = InputContract.fit(prepared, prepared.roster.people, study.recipe)
        runner = FoldRunner(staging_directory, prepared, study, source, backend, timer, contract)
        runner.run_folds(log_scores=not scores_only)
        locked_directory.call_on_rank_zero(
            lambda locked: _publish_run(
                locked, request, prepared, write_run_outputs(runner, scores_only)
            )
        )
    return Run(out, device)
