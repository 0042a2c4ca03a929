"""Write a run's tables, predictor, maps and report from its finished folds."""

import logging
import shutil
from pathlib import Path

import pandas as pd

from gpuvae import io
from gpuvae.cohort.table_reader import normalize_column_name
from gpuvae.evaluation.fold_results import FoldResult
from gpuvae.evaluation.scoring import build_result_tables, write_result_tables
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.verdicts import PREDICTED
from gpuvae.latents.latents import Latents
from gpuvae.predictor.predictor import PREDICTOR_DIRECTORY, Predictor
from gpuvae.results import FoldPaths, Run, RunManifest
from gpuvae.store.store import Store
from gpuvae.training.model import Model
from gpuvae.workflow.connectome import write_connectome
from gpuvae.workflow.fold_runner import FoldRunner
from gpuvae.workflow.maps import PatternInputs, write_maps

log = logging.getLogger(__name__)


class _StagedRun(Run):
    """A run with all its results but no report, whose models and latents are still in memory."""

    def __init__(self, runner: FoldRunner, manifest: RunManifest) -> None:
        self.path = runner.directory
        self.device = runner.backend.device.type
        self.manifest = manifest
        self.store = runner.store
        self.study = runner.study
        self._runner = runner

    def model(self, fold: int = 0) -> Model:
        return self._runner.get_model(self.folds[fold])

    def latents(self, fold: int = 0) -> Latents:
        return self._runner.get_latents(self.folds[fold])


def _remove_stale_outputs(directory: Path, study: Study) -> None:
    """Delete the folds that `study` does not have, and results in an earlier format."""
    current = {f"fold-{fold.index}" for fold in study.folds}
    for subdirectory in FoldPaths.SUBDIRECTORIES:
        for path in (directory / subdirectory).glob("fold-*"):
            if path.name not in current:
                shutil.rmtree(path)
    for path in directory.glob("outcomes/fold-*/outcomes.safetensors"):  # of formats 1 and 2
        path.unlink()


def _save_predictor(
    runner: FoldRunner, results: list[FoldResult], verdicts: dict[str, str]
) -> None:
    """Combine the folds' models and fitted probes into a `Predictor`, and save it."""
    study = runner.study
    folds = [
        (runner.get_model(fold), result.head)
        for fold, result in zip(study.folds, results, strict=True)
        if result.head
    ]
    if any(fold_predictor.probe != study.recipe.probe.probes[0] for _, fold_predictor in folds):
        log.warning(
            "The %s probe requires the training participants' features, so the predictor "
            "uses the linear probe instead.",
            study.recipe.probe.probes[0],
        )
    predictor = Predictor.from_folds(
        folds, study.targets, study.recipe, runner.store, runner.backend, verdicts
    )
    predictor.save(runner.directory / PREDICTOR_DIRECTORY)


def _write_scan_tables(store: Store, directory: Path) -> None:
    """Write left_out.tsv and scans.tsv."""
    store.write_exclusions(directory)
    columns = ["person", "path", "session", "frames", "tr", "coverage", "mean_fd"]
    scans = pd.DataFrame(map(vars, store.scans))
    scans = scans[[*columns, "non_finite_voxels", "constant_voxels"]].astype({"path": str})
    measurements = pd.DataFrame([scan.measurements for scan in store.scans])
    scans = scans.join(measurements.rename(columns=normalize_column_name))
    io.write_table(directory / "scans.tsv", scans.rename(columns={"person": "participant_id"}))


def _build_manifest(runner: FoldRunner, scores_only: bool) -> RunManifest:
    """Return the run's manifest, without its maps and its stage times."""
    store, study = runner.store, runner.study
    results_fingerprint = io.compute_fingerprint(
        [io.compute_code_version(stage) for stage in ("latents", "scores")],
        runner.get_model(study.folds[0]).fingerprint,
        study.table.to_csv(),
        study.recipe.model_dump(
            include={"split": True, "probe": {"positive", "confounds", "not_confounds"}}
        ),
    )
    return RunManifest(
        recipe=study.recipe,
        folds=list(study.folds),
        store=io.get_relative_path(store.path, runner.directory),
        store_fingerprint=store.fingerprint,
        scan_metadata=store.roster.to_saved(),
        scores_only=scores_only,
        simulated=store.is_simulated,
        exclusions=store.exclusions,
        inputs_fingerprint=io.compute_fingerprint(store.fingerprint, study.table.to_csv()),
        device=runner.backend.describe(),
        versions=io.get_package_versions(),
        seconds={},
        results_fingerprint=results_fingerprint,
        maps=[],
    )


def write_run_outputs(runner: FoldRunner, scores_only: bool) -> RunManifest:
    """Write the tables and predictor of a run whose folds are finished, and return its manifest.

    Unless `scores_only`, also write its maps, quality control and report.
    """
    study, directory, timer = runner.study, runner.directory, runner.timer
    _remove_stale_outputs(directory, study)
    with timer.time_stage("probe"):
        results = runner.get_results()
        tables = build_result_tables(study, results)
        write_result_tables(directory, tables)
        verdicts = dict(tables["verdicts"][["target", "verdict"]].to_numpy().tolist())
        _save_predictor(runner, results, verdicts)
    _write_scan_tables(runner.store, directory)
    io.write_text(directory / "recipe.toml", study.recipe.to_toml())
    manifest = _build_manifest(runner, scores_only)
    if not scores_only:
        pattern_inputs = PatternInputs(
            [entry for fold_result in results for entry in fold_result.outcomes],
            [name for name, verdict in verdicts.items() if verdict == PREDICTED],
        )
        with timer.time_stage("maps"):
            model, latents = runner.get_model(study.folds[0]), runner.get_latents(study.folds[0])
            write_connectome(
                study,
                model,
                latents,
                study.targets,
                pattern_inputs.predicted_targets,
                directory,
                subdirectory="maps",
            )
            maps, patterns = write_maps(
                study,
                runner.store,
                model,
                latents,
                list(study.targets),
                directory,
                subdirectory="maps",
                pattern_inputs=pattern_inputs,
            )
        changes = {"maps": maps, "patterns": patterns, "seconds": dict(timer.seconds)}
        manifest = manifest.model_copy(update=changes)
        with timer.time_stage("report"):
            from gpuvae.reporting.qc import write_run_qc
            from gpuvae.reporting.run_report import write_report  # slow to import

            write_run_qc(directory, runner.store, tables["scan_errors"])
            write_report(_StagedRun(runner, manifest))
    return manifest.model_copy(update={"seconds": dict(timer.seconds)})
