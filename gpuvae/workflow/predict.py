"""Apply a predictor to new scans, and score it where their table has the targets."""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.numeric_parsing import is_age_header
from gpuvae.cohort.relatives import Kinship
from gpuvae.cohort.roles import Role
from gpuvae.cohort.table_reader import find_column
from gpuvae.cohort.variables import Variable
from gpuvae.config.recipe import Settings
from gpuvae.errors import CohortError, format_truncated_list
from gpuvae.evaluation.age_gap import compare_age_gaps, get_gap_confounds, read_groups
from gpuvae.evaluation.cohort_predictions import (
    TargetPredictions,
    describe_verdict,
    predict_targets,
)
from gpuvae.evaluation.demographics import build_target_demographics
from gpuvae.evaluation.external_validation import ExternalScores, build_site_rows, score_predictions
from gpuvae.predictor.predictor import PREDICTOR_DIRECTORY, Predictor, load_predictor
from gpuvae.results import Run
from gpuvae.store.contract import report_rejections, validate_inputs
from gpuvae.store.store import Store
from gpuvae.workflow.overwrite import OutputRequest, open_output

log = logging.getLogger(__name__)

_COMPARE_REQUIREMENTS = "--compare needs --out, a predictor of age, and ages in the table."


def _open_source(
    source: Predictor | Run | io.PathLike, device: str
) -> tuple[Predictor, Run | None]:
    """Return the predictor, and its run if that is available to name the training participants."""
    if isinstance(source, Predictor):
        return source, None
    path = Path(source.path if isinstance(source, Run) else source).expanduser()
    if io.read_artifact_type(path) == PREDICTOR_DIRECTORY:
        parent = path.resolve().parent
        is_in_run = (
            path.resolve().name == PREDICTOR_DIRECTORY and io.read_artifact_type(parent) == "run"
        )
        if not (is_in_run and (parent / "models").is_dir()):
            return load_predictor(path, device), None
        path = parent
    run = Run(path, device)
    return run.predictor, run


def _find_seen_scans(run: Run, store: Store, design: StudyDesign) -> np.ndarray:
    """Return (n_folds, n_scans): whether each fold saw each scan's participant or a relative."""
    kinship = Kinship(run.scan_metadata.build_design(run.recipe), design)
    recognized = [
        run.load_training_participants(fold.index).find_training_participants(store)
        for fold in run.folds
    ]
    seen = [
        kinship.find_relatives(fold.train, ids)
        for fold, ids in zip(run.folds, recognized, strict=True)
    ]
    if relatives := set().union(*seen).difference(*recognized):
        log.warning(
            "%s are relatives of training participants, so only folds that saw none of their "
            "family predict them. If the ids only coincide, set split.group=none.",
            format_truncated_list(sorted(relatives), 3),
        )
    return np.array([design.scans["person"].isin(ids) for ids in seen])


def _require_comparable(
    predictor: Predictor, cohort: Cohort, column: str, has_output: bool
) -> None:
    """Raise `CohortError` unless age gaps can be compared between the groups in `column`."""
    read_groups(cohort.table, column)
    ages = (
        name
        for name, target_spec in predictor.targets.items()
        if is_age_header(name) and not target_spec.classes
    )
    if not has_output or not any(find_column(cohort.table, name) for name in ages):
        raise CohortError(_COMPARE_REQUIREMENTS)


def _report_withheld(predictions: list[TargetPredictions], scan_reasons: list[str]) -> None:
    """Log the withheld predictions that no scan's rejection explains, or raise if all are."""
    counts = Counter(reason for result in predictions for reason in result.rejection_reasons)
    if not counts.pop("", 0):
        raise CohortError(f"No participant gets a prediction: {format_truncated_list(counts, 3)}.")
    for reason in counts.keys() - set(scan_reasons):
        log.warning("%d predictions are withheld: %s.", counts[reason], reason)


def _concatenate_tables(parts: Iterable[pd.DataFrame]) -> pd.DataFrame:
    return pd.DataFrame([row for part in parts for row in part.to_dict("records")])


def _build_prediction_table(
    predictions: list[TargetPredictions], design: StudyDesign
) -> pd.DataFrame:
    """Return the rows of predictions.tsv."""
    table = _concatenate_tables(result.build_prediction_rows(design) for result in predictions)
    # A column has one dtype, so it is text if any prediction is a class label.
    has_text = any(len(result.target.classes) > 2 for result in predictions)
    return table.astype({"predicted": "string" if has_text else float, "probability": float})


def _read_compared_groups(design: StudyDesign, column: str, gaps: pd.DataFrame) -> Variable:
    """Return the groups in `column`, for the participants in the age gap table `gaps`."""
    groups = read_groups(design.table, column)
    has_gap = pd.Index(groups.sample_ids).isin(gaps["participant_id"])
    sample_ids = tuple(np.array(groups.sample_ids)[has_gap].tolist())
    return replace(groups, sample_ids=sample_ids, values=groups.values[has_gap])


def _build_demographics(
    scores: list[ExternalScores], design: StudyDesign, groups: Variable | None
) -> pd.DataFrame:
    """Return demographics.tsv: by any compared `groups`, and then by each other scored target."""
    parts = []
    if groups:
        ages = map(design.read_variable, design.get_columns(Role.AGE))
        confounds = [*ages, *get_gap_confounds(design, groups.name)]
        parts.append(build_target_demographics(design, groups, confounds))
    for result in scores:
        target = result.primary.target
        if not groups or find_column(design.table, target.name) != groups.name:
            confounds = list(result.primary.study.confounds.get(target.name, ()))
            parts.append(build_target_demographics(design, target, confounds))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def _build_score_tables(
    predictions: list[TargetPredictions],
    scores: list[ExternalScores],
    design: StudyDesign,
    compare: str | None,
) -> tuple[dict[str, pd.DataFrame], Variable | None]:
    """Return the other tables by name, any of which may be empty, and the compared groups."""
    scores_by_name = {result.primary.target.name: result for result in scores}
    tables = {
        "scores": _concatenate_tables(result.build_score_rows() for result in scores),
        "added_value": _concatenate_tables(result.build_added_value_rows() for result in scores),
        "sites": _concatenate_tables(
            build_site_rows(result, design, scores_by_name.get(result.target.name))
            for result in predictions
        ),
        "age_gap": _concatenate_tables(result.build_age_gap_rows(design) for result in predictions),
    }
    groups = None
    if compare:
        if tables["age_gap"].empty:
            raise CohortError(_COMPARE_REQUIREMENTS)
        tables["gap_comparison"] = compare_age_gaps(tables["age_gap"], design, compare)
        groups = _read_compared_groups(design, compare, tables["age_gap"])
    tables["demographics"] = _build_demographics(scores, design, groups)
    return tables, groups


def predict(
    run: Predictor | Run | io.PathLike,
    cohort: Cohort,
    out: io.PathLike | None = None,
    settings: Settings = (),
    *,
    compare: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pd.DataFrame:
    """Predict a run's targets for new scans, averaging the folds not trained on the same family.

    The scans need no labels, and may lie on any grid in the run's space. Returns a table of
    `participant_id target predicted predicted_class seen_in_training probability note`. With repeat
    visits, each visit has its own rows, and `session` names it.

    Args:
        run: A finished run, a predictor, or the directory of either.
        cohort: The new scans, from `read_cohort`.
        out: A directory for predictions.tsv, sites.tsv and the new scans' store. Where the cohort's
            table has the targets, it also gets scores.tsv, added_value.tsv, demographics.tsv,
            age_gap.tsv and report.html.
        settings: Only `prepare.register`, the `prepare.check_` ones, `probe.verbatim`, and those
            that name confounds, groups and sites. The rest follow the run.
        compare: A column of groups, whose corrected age gaps are compared in gap_comparison.tsv.
        device: `auto`, `cpu` or `cuda`.
        overwrite: Replace results of other data or of another predictor, or edited tables.

    Raises:
        CohortError: If the data fails the input contract, so that nothing is predicted.
        OutputError: If `out` is in use or may not be replaced.
    """
    predictor, source_run = _open_source(run, device)
    if compare:
        _require_comparable(predictor, cohort, compare, bool(out))
    product = f"results of predictor {predictor.fingerprint[:8]}"
    request = OutputRequest(cohort.scans, [product], overwrite)
    with ExitStack() as stack:
        directory = out or stack.enter_context(io.create_temporary_directory())
        output = stack.enter_context(open_output(directory, "prediction", request))
        inputs = validate_inputs(
            predictor.contract, cohort, output.directory / "store", settings, device=device
        )
        store = inputs.store
        report_rejections(store, inputs.rejection_reasons, "prediction")
        design = store.roster.build_design(inputs.recipe)
        if source_run is None:
            log.info("A predictor alone cannot recognise its training participants or relatives.")
        seen = _find_seen_scans(source_run, store, design) if source_run else None
        predictions = predict_targets(predictor, inputs, design, seen)
        _report_withheld(predictions, inputs.rejection_reasons)
        for name in predictor.targets:
            if warning := describe_verdict(predictor, name):
                log.warning("%s: %s", name, warning)
        table = _build_prediction_table(predictions, design)
        if not out:
            return table
        scored = (score_predictions(predictor, result, design) for result in predictions)
        scores = [result for result in scored if result]
        tables, groups = _build_score_tables(predictions, scores, design, compare)
        for name, rows in (tables | {"predictions": table}).items():
            if not rows.empty:
                io.write_table(output.directory / f"{name}.tsv", rows)
        store.write_exclusions(output.directory)
        if scores:
            from gpuvae.reporting.prediction_report import write_prediction_report  # slow to import

            write_prediction_report(
                output.directory, predictor, inputs, predictions, scores, tables, groups
            )
        output.publish(store.scans, io.OutputManifest())
    return table
