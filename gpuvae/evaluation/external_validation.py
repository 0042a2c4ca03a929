"""Score a predictor on a new cohort, overall and by site, with chance and confound baselines."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.samples import get_participant_id
from gpuvae.cohort.splits import Fold, assign_groups_to_folds
from gpuvae.cohort.table_reader import find_column
from gpuvae.config.components import CONFOUNDS
from gpuvae.errors import CohortError, format_truncated_list
from gpuvae.evaluation.added_value import build_added_value_rows, predict_from_scans_and_confounds
from gpuvae.evaluation.cohort_predictions import TargetPredictions
from gpuvae.evaluation.out_of_fold import FoldPredictions, OutOfFoldPredictions, PredictionKey
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.table_baselines import predict_chance, predict_from_confounds
from gpuvae.metrics import list_metrics
from gpuvae.predictor.predictor import Predictor

log = logging.getLogger(__name__)

MIN_SCORED_PARTICIPANTS = 5
_BASELINE_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class ExternalScores:
    """One target's scored predictions, and its baselines on the same samples.

    `combined` predicts from the predictor's output and the confounds, if there are any.
    """

    primary: OutOfFoldPredictions
    baselines: list[OutOfFoldPredictions]
    combined: OutOfFoldPredictions | None = None

    def build_added_value_rows(self) -> pd.DataFrame:
        """Return this target's rows of added_value.tsv, which are none without confounds."""
        if self.combined is None:
            return pd.DataFrame()
        baseline = next(entry for entry in self.baselines if entry.key.model == CONFOUNDS)
        return pd.DataFrame(build_added_value_rows(self.combined, baseline))

    def build_score_rows(self) -> pd.DataFrame:
        """Return this target's rows of scores.tsv."""
        rows = [*self.primary.build_score_rows(is_primary=True)]
        return pd.DataFrame(
            rows + [row for baseline in self.baselines for row in baseline.build_score_rows()]
        )


def _split_for_baselines(study: Study) -> list[Fold]:
    """Return grouped, stratified folds, or [] if a training set would lack a class."""
    (target,) = study.targets
    groups = study.get_groups(target.sample_ids)
    ids = np.array(list(map(get_participant_id, target.sample_ids)))
    labels = target.values if target.classes else np.zeros(len(ids))
    # Each fold's AUC needs both classes, and each fold's r needs a few participants.
    group_counts = pd.Series(groups).groupby(labels).nunique()
    fold_count = min(_BASELINE_FOLD_COUNT, group_counts.min(), max(len(set(groups)) // 3, 2))
    fold_indices = assign_groups_to_folds(groups, fold_count, study.recipe.seed, labels)
    if any(set(labels[fold_indices != index]) != set(labels) for index in range(fold_count)):
        return []
    return [
        Fold(
            index,
            tuple(ids[fold_indices != index].tolist()),
            tuple(ids[fold_indices == index].tolist()),
        )
        for index in range(fold_count)
    ]


def _combine_with_confounds(primary: OutOfFoldPredictions, fold: Fold) -> FoldPredictions:
    """Fit the combined model on the fold's training samples, and predict its test samples."""
    study, target = primary.study, primary.target
    train, test = (
        primary.predicted[target.get_indices(ids)] for ids in study.split_sample_ids(target, fold)
    )
    held_out = np.arange(len(train)), train
    return predict_from_scans_and_confounds(study, fold, target, primary.key, held_out, test)


def _cross_validate_baselines(primary: OutOfFoldPredictions) -> ExternalScores:
    """Add the chance, confounds-only and combined models, cross-validated within the new cohort.

    The training cohort has different sites and confounds, so a model fitted there would not show
    whether the confounds explain a score here.
    """
    study, target = primary.study, primary.target
    folds = _split_for_baselines(study)
    if not folds:
        log.warning(
            "'%s' has too few unrelated participants in a class for baselines.", target.name
        )
        return ExternalScores(primary, [])
    try:
        confounds = study.get_confounds(target)
    except CohortError as error:
        log.warning("'%s' has no confounds-only baseline. %s", target.name, error)
        confounds = study.confounds[target.name] = ()

    def pool(fold_predictions: Iterable[FoldPredictions]) -> OutOfFoldPredictions:
        return OutOfFoldPredictions(study, target, list(fold_predictions))

    chance = pool(predict_chance(study, fold, target) for fold in folds)
    if not confounds:
        return ExternalScores(primary, [chance])
    confounds_only = pool(predict_from_confounds(study, fold, target) for fold in folds)
    combined = pool(_combine_with_confounds(primary, fold) for fold in folds)
    return ExternalScores(primary, [chance, confounds_only], combined)


def score_predictions(
    predictor: Predictor, predictions: TargetPredictions, design: StudyDesign
) -> ExternalScores | None:
    """Return the target's scores, or None if too few samples have a value and a prediction."""
    target = predictions.target
    participant_ids = tuple(sorted(set(map(get_participant_id, target.sample_ids))))
    if len(participant_ids) < MIN_SCORED_PARTICIPANTS or len(set(target.values)) < 2:
        if find_column(design.table, target.name):
            log.warning(
                "'%s' is not scored: that requires %d participants and 2 distinct values%s.",
                target.name,
                MIN_SCORED_PARTICIPANTS,
                f" ({format_truncated_list(target.classes)})" if target.classes else "",
            )
        return None
    study = Study.from_design(design, [target], [Fold(0, (), participant_ids)])
    model, head = predictor.folds[0]
    key = PredictionKey(target.name, model.name, head.features.name, head.probe)
    predicted = predictions.predicted[predictions.is_scored, None]
    primary = OutOfFoldPredictions(
        study,
        target,
        [FoldPredictions(key, 0, list(target.sample_ids), predicted)],
        predictions.ensemble_indices[predictions.is_scored],
    )
    return _cross_validate_baselines(primary)


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan


def _summarize_site(
    predictions: TargetPredictions, is_member: np.ndarray, scores: ExternalScores | None
) -> Iterator[dict[str, Any]]:
    """Yield one site's rows of sites.tsv. `is_member` (n_samples,) selects its samples."""
    classes = predictions.target.classes
    is_predicted = is_member & predictions.is_predicted
    is_scored = is_member & predictions.is_scored
    observed = predictions.observed[is_scored]
    ids = np.array(list(map(get_participant_id, predictions.sample_ids)))
    counts = {"n": len(set(ids[is_predicted]))}
    counts["n_withheld"] = len(set(ids[is_member])) - counts["n"]
    metric = list_metrics(len(classes))[0]
    score: dict[str, Any] = {"metric": metric.name} | dict.fromkeys(
        ("value", "ci_low", "ci_high"), np.nan
    )
    if scores and len(observed):
        score = scores.primary.score_subset(np.flatnonzero(is_member[predictions.is_scored]))
    elif len(observed):
        value = metric.compute(observed[None], predictions.predicted[is_scored][None]).value
        score["value"] = float(value[0])
    if not classes:
        mean = _compute_mean(predictions.predicted[is_predicted, 0])
        yield counts | score | {"predicted_mean": mean, "observed_mean": _compute_mean(observed)}
    for index in [1] if len(classes) == 2 else range(len(classes)):
        rates = {
            "class": classes[index],
            "predicted_rate": _compute_mean(predictions.class_indices[is_predicted] == index),
            "observed_rate": _compute_mean(observed == index),
        }
        yield counts | score | rates


def build_site_rows(
    predictions: TargetPredictions, design: StudyDesign, scores: ExternalScores | None
) -> pd.DataFrame:
    """Return this target's rows of sites.tsv: each site's score, and its rates or means."""
    sites = design.sites
    if sites is None:
        return pd.DataFrame()
    site_indices = pd.Series(sites.values, sites.sample_ids, float)
    site_indices = site_indices.reindex(list(map(get_participant_id, predictions.sample_ids)))
    return pd.DataFrame(
        {"target": predictions.target.name, "site": name} | row
        for index, name in enumerate(sites.classes)
        for row in _summarize_site(predictions, site_indices.eq(index).to_numpy(), scores)
    )
