"""Fit probes on latents, and score them on participants whom the model was not trained on."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import pandas as pd

from gpuvae import io
from gpuvae.cohort.cohort import build_cohort
from gpuvae.cohort.splits import Fold, make_folds
from gpuvae.config.components import check_baselines, check_probes
from gpuvae.config.recipe import Recipe, RecipeLike, Settings
from gpuvae.config.resolution import resolve_probe_recipe
from gpuvae.errors import CohortError, GpuvaeError, OutputError
from gpuvae.evaluation.cross_validation import evaluate_baselines, evaluate_vae
from gpuvae.evaluation.fold_results import FoldResult
from gpuvae.evaluation.scoring import build_result_tables, write_result_tables
from gpuvae.evaluation.study import Study
from gpuvae.latents.baselines import iterate_baseline_latents
from gpuvae.latents.latents import Latents
from gpuvae.store.metadata import ScanMetadata
from gpuvae.store.store import Store

log = logging.getLogger(__name__)


def _make_probe_folds(study: Study, latents: Latents, transductive: bool) -> list[Fold]:
    """Return cross-validation folds, or one fold that tests on participants new to the model."""
    if transductive or not latents.seen:
        return make_folds(study.table, study.group_ids, study.recipe)
    seen_groups = set(study.get_groups(latents.seen).tolist())
    train_and_test = [
        tuple(
            participant_id
            for participant_id in latents.roster.people
            if (study.group_ids[participant_id] in seen_groups) == is_train
        )
        for is_train in (True, False)
    ]
    if not train_and_test[1]:
        raise CohortError(
            "The model was trained on all of these participants or their relatives, so there is no "
            "test set. Train on a subset (train --people), use `gpuvae run`, or request "
            "transductive scores with --transductive."
        )
    return [Fold(0, *train_and_test)]


def _open_source_store(latents: Latents) -> Store | None:
    """Open the store that `latents` came from, or warn and return None if it is gone or changed."""
    try:
        store = Store(latents.store[0])
    except OutputError:
        store = None
    if store and store.fingerprint == latents.store[1]:
        return store
    log.warning(
        "The store %s is missing or changed, so baselines that read voxels are skipped.",
        latents.store[0],
    )
    return None


def _refresh_participants_table(scan_metadata: ScanMetadata, recipe: Recipe) -> ScanMetadata:
    """Return `scan_metadata` with the participants table reread, if its file has changed.

    Raises `CohortError` if the new table assigns the scans differently.
    """
    origin = scan_metadata.origin
    if origin is None or not origin.has_changed:
        return scan_metadata
    changed = "The participants table has changed since the scans were prepared"
    try:
        cohort = build_cohort(origin.data, origin.participants or None, recipe.cohort)
    except GpuvaeError as error:
        raise CohortError(f"{changed}, and cannot be joined to them again. {error}") from error
    scan_keys = {(scan.path, scan.person, scan.visit) for scan in cohort.scans}
    if any((scan.path, scan.person, scan.visit) not in scan_keys for scan in scan_metadata.scans):
        raise CohortError(
            f"{changed}, and it now selects different scans or ids. Repeat prepare and encode."
        )
    log.info("%s, so it is read again.", changed)
    return replace(
        scan_metadata, table=cohort.table[cohort.table["participant_id"].isin(scan_metadata.people)]
    )


def _evaluate_fold(study: Study, fold: Fold, latents: Latents, store: Store | None) -> FoldResult:
    """Evaluate `latents` and the baselines. Those that read voxels need the `store`."""
    backend = latents.backend
    latent_dims = {view: latents[view].shape[1] for view in latents}
    baseline_latents = (
        iterate_baseline_latents(latent_dims, store, fold, study.recipe, backend, {})
        if store
        else ()
    )
    return evaluate_vae(study, fold, latents).merge(
        evaluate_baselines(study, fold, backend, baseline_latents)
    )


def probe(
    latents: Latents,
    targets: str | Sequence[str],
    out: io.PathLike | None = None,
    recipe: RecipeLike | None = None,
    settings: Settings = (),
    *,
    transductive: bool = False,
) -> pd.DataFrame:
    """Fit probes on the model's training participants, and score them on the other participants.

    If the model was trained on none of them, all are cross-validated. Returns scores.tsv's rows.

    Args:
        latents: From `encode` or `load_latents`.
        targets: Columns of the participants table.
        out: A directory for scores.tsv, predictions.tsv and the other tables.
        recipe: By default, the model's.
        settings: Changes to the recipe, such as `{"probe.probes": ["svm", "knn"]}`.
        transductive: Cross-validate over all participants, including those the model trained on.
            The scores' model is then marked `_transductive`.
    """
    recipe = resolve_probe_recipe(latents.recipe, recipe, settings, targets)
    check_probes(recipe, latents.roster.is_series)
    check_baselines(recipe)
    store = _open_source_store(latents)
    if store:  # its table may have gained a column since
        latents = replace(latents, roster=store.roster)
    latents = replace(
        latents, roster=_refresh_participants_table(latents.roster, (store or latents).recipe)
    )
    if transductive and latents.seen:
        latents = replace(latents, model=f"{latents.model}_transductive")
    study = Study.from_design(latents.roster.build_design(recipe))
    study = study.with_folds(_make_probe_folds(study, latents, transductive))
    with io.lock_directory(out, "scores") if out else nullcontext() as locked_directory:
        results = [_evaluate_fold(study, fold, latents, store) for fold in study.folds]
        tables = build_result_tables(study, results)
        if locked_directory:
            locked_directory.mark_unfinished(
                io.compute_fingerprint(study.fingerprint, latents.fingerprint)
            )
            write_result_tables(locked_directory.path, tables)
            io.write_text(locked_directory.path / "recipe.toml", recipe.to_toml())
            locked_directory.mark_finished(io.Manifest())
    return tables["scores"]
