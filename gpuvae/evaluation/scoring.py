"""Build the result tables of a run from its folds. Only here are results copied to the host."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.config.components import CONFOUNDS
from gpuvae.errors import format_truncated_list
from gpuvae.evaluation.added_value import COMBINED_SUFFIX, build_added_value_rows
from gpuvae.evaluation.cross_validation import ADJUSTED_SUFFIX
from gpuvae.evaluation.demographics import build_demographics
from gpuvae.evaluation.fold_results import FoldResult
from gpuvae.evaluation.out_of_fold import FoldPredictions, OutOfFoldPredictions, PredictionKey
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.verdicts import build_verdict_table
from gpuvae.latents.baselines import BASELINES

log = logging.getLogger(__name__)

TABLE_NAMES = (
    "verdicts",
    "scores",
    "predictions",
    "comparisons",
    "added_value",
    "demographics",
    "permutations",
    "sites",
    "age_gap",
    "reconstruction",
    "scan_errors",
    "identification",
)


def _summarize_reconstruction(errors: pd.DataFrame) -> pd.DataFrame:
    """Aggregate the per-scan errors into the explained variance of each model and view."""
    grouped = errors.groupby(["model", "view"], sort=False)
    explained = 1 - grouped["error"].sum() / grouped["variance"].sum()
    return pd.DataFrame(
        {"size": grouped["size"].min(), "explained_variance": explained}
    ).reset_index()


def _summarize_identification(records: pd.DataFrame) -> pd.DataFrame:
    """Aggregate the per-fold match counts into the accuracy and chance level of each view."""
    folds = records.groupby(["model", "view", "between"], sort=False)
    n = folds["n"].sum()
    return pd.DataFrame(
        {"accuracy": folds["hits"].sum() / n, "chance": folds.size() / n, "n": n}
    ).reset_index()


def _warn_about_constant_folds(predictions: OutOfFoldPredictions) -> None:
    """Log a warning that lists the folds whose test labels are constant."""
    distinct_counts = (
        pd.Series(predictions.target.get_values(predictions.sample_ids))
        .groupby(predictions.fold_indices)
        .nunique()
    )
    if constant := distinct_counts.index[distinct_counts < 2].tolist():
        log.warning(
            "Folds %s have one value of '%s', so they are excluded from its AUC or r.",
            format_truncated_list(constant),
            predictions.key.target,
        )


def _build_permutation_rows(
    study: Study, by_probe: dict[str, OutOfFoldPredictions]
) -> Iterator[dict[str, Any]]:
    """Yield rows of permutations.tsv: unadjusted scores, with confound-adjusted p-values."""
    for probe in dict.fromkeys(study.recipe.probe.probes) if study.permutation_count else ():
        unadjusted = by_probe[probe]
        test = {"p_value": by_probe.get(probe + ADJUSTED_SUFFIX, unadjusted).compute_p_value()}
        for metric in unadjusted.metrics:
            score = {"metric": metric.name, "value": unadjusted.estimate_metric(metric).value}
            yield (
                unadjusted.key._asdict() | score | test | {"permutations": study.permutation_count}
            )


def _pool_predictions(
    study: Study, target: Variable, predictions_by_key: dict[PredictionKey, list[FoldPredictions]]
) -> list[OutOfFoldPredictions]:
    """Pool the folds' predictions for each of the target's keys.

    The combined model is omitted unless the recipe has the baseline that it is compared with.
    """
    has_baseline = CONFOUNDS in study.recipe.baselines.models
    return [
        OutOfFoldPredictions(study, target, folds)
        for key, folds in predictions_by_key.items()
        if key.target == target.name and (has_baseline or not key.probe.endswith(COMBINED_SUFFIX))
    ]


def build_primary_scores(study: Study, vae_results: list[FoldResult]) -> pd.DataFrame:
    """Build the primary rows of scores.tsv from each fold's results of the VAE."""
    predictions_by_key = defaultdict(list)
    for fold_predictions in (entry for result in vae_results for entry in result.outcomes):
        if fold_predictions.row.probe == study.recipe.probe.probes[0]:
            predictions_by_key[fold_predictions.row].append(fold_predictions)
    return pd.DataFrame(
        row
        for target in study.targets
        for predictions in _pool_predictions(study, target, predictions_by_key)
        for row in predictions.build_score_rows(is_primary=True)
    )


def build_result_tables(study: Study, results: list[FoldResult]) -> dict[str, pd.DataFrame]:
    """Build the non-empty tables of `TABLE_NAMES` from the folds' `results`, keyed by name."""
    predictions_by_key = defaultdict(list)
    records: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for result in results:
        records["scan_errors"] += result.reconstruction
        records["identification"] += result.identification
        for fold_predictions in result.outcomes:
            predictions_by_key[fold_predictions.row].append(fold_predictions)
    primaries = []
    p_values = []
    confound_baselines = []
    for target in study.targets:
        pooled = _pool_predictions(study, target, predictions_by_key)
        by_probe = {
            predictions.key.probe: predictions
            for predictions in pooled
            if predictions.key.model not in BASELINES
        }
        primary = by_probe[study.recipe.probe.probes[0]]
        _warn_about_constant_folds(primary)
        for predictions in pooled:
            records["scores"] += predictions.build_score_rows(predictions is primary)
            records["predictions"] += predictions.build_prediction_rows()
            records["sites"] += predictions.build_site_rows()
            if predictions.key.model in BASELINES:
                records["comparisons"] += primary.build_comparison_rows(predictions)
        tests = list(_build_permutation_rows(study, by_probe))
        records["permutations"] += tests
        records["age_gap"] += primary.build_age_gap_rows()
        primaries.append(primary)
        p_values.append(tests[0]["p_value"] if tests else np.nan)
        confounds_only = next((entry for entry in pooled if entry.key.model == CONFOUNDS), None)
        confound_baselines.append(confounds_only)
        if confounds_only and (combined := by_probe.get(primary.key.probe + COMBINED_SUFFIX)):
            records["added_value"] += build_added_value_rows(combined, confounds_only)
    tables = {name: pd.DataFrame(rows) for name, rows in records.items() if rows}
    tables["verdicts"] = build_verdict_table(primaries, p_values, confound_baselines)
    tables["demographics"] = build_demographics(study)
    if "scan_errors" in tables:
        tables["reconstruction"] = _summarize_reconstruction(tables["scan_errors"])
    if "identification" in tables:
        tables["identification"] = _summarize_identification(tables["identification"])
    return tables


def write_result_tables(directory: Path, tables: dict[str, pd.DataFrame]) -> None:
    """Write `tables` to `directory` as TSV files, and delete the files of absent result tables."""
    for name in TABLE_NAMES:
        if name in tables:
            io.write_table(directory / f"{name}.tsv", tables[name])
        else:
            (directory / f"{name}.tsv").unlink(missing_ok=True)
