"""Generate the methods paragraph of a prediction report."""

from collections.abc import Sequence

import pandas as pd

from gpuvae import io
from gpuvae.evaluation.cohort_predictions import TargetPredictions
from gpuvae.evaluation.external_validation import ExternalScores
from gpuvae.predictor.predictor import Predictor
from gpuvae.probes import PROBES
from gpuvae.reporting.methods_text import describe_software
from gpuvae.reporting.preparation_methods import describe_preparation
from gpuvae.reporting.prose import format_count, join_sentences, join_with_and
from gpuvae.reporting.target_methods import (
    describe_confounds,
    describe_metrics,
    name_confounds,
    name_targets,
)
from gpuvae.store.contract import ValidatedInputs


def _describe_training_overlap(predictions: TargetPredictions, model_count: int) -> str:
    """Describe which fold models predicted the participants, given any that they were fitted on."""
    averaging = "Predictions were averaged over the models." if model_count > 1 else ""
    if predictions.is_seen is None:
        return join_sentences(averaging, "Overlap with the training sample was not checked.")
    if not predictions.is_seen.any():
        return join_sentences(averaging, "No overlap with the training sample was detected.")
    unit = "visits" if predictions.target.by_visit else "participants"
    return (
        f"For {predictions.is_seen.sum():,} of the {len(predictions.is_seen):,} {unit}, the "
        "participant or a relative was in the training sample. Each prediction was therefore "
        "averaged only over the models that had been trained on neither."
    )


def _describe_external_scores(scores: Sequence[ExternalScores]) -> str:
    """Describe the scoring of a predictor on a new cohort, and its baselines."""
    is_cross_validated = len(set(scores[0].primary.strata)) > 1
    refitting = " and the refitting of the models" if is_cross_validated else ""
    combined = {
        entry.target.name: entry.study.get_confounds(entry.target)
        for result in scores
        if (entry := result.combined)
    }
    added_value = (
        "The added value of the scans was the paired difference in performance between ridge "
        "regression on the confounds alone and the same regression with the image-based prediction "
        "as a further input, both cross-validated within this sample."
    )
    return join_sentences(
        describe_metrics([result.primary.target for result in scores]),
        f"The 95% confidence intervals (CIs) account for the sampling of participants{refitting}.",
        *([describe_confounds(combined), added_value] if combined else []),
    )


def _describe_gap_comparison(comparisons: pd.DataFrame) -> str:
    """Describe the test in `comparisons`, the rows of gap_comparison.tsv."""
    groups = [f"'{name}'" for name in comparisons["group"].unique()]
    subject = f"{'groups' if len(groups) > 1 else 'group'} {join_with_and(groups)}"
    confounds = name_confounds(comparisons["allowing_for"].iloc[0].split(", "))
    reference = comparisons["reference"].iloc[0]
    correction = f"P-values were corrected for {len(comparisons)} comparisons (Holm, 1979)."
    return join_sentences(
        "The brain age gap was the predicted minus the observed age, corrected for its linear "
        "dependence on age as estimated from held-out predictions in the training sample.",
        f"Gaps in the {subject} were compared with those in the group '{reference}' by two-sided "
        f"t tests in a linear model that adjusted for {confounds}, with jackknife standard errors "
        "that were robust to unequal variances and to the clustering of relatives.",
        correction if len(comparisons) > 1 else "",
    )


def describe_prediction_methods(
    predictor: Predictor,
    inputs: ValidatedInputs,
    predictions: TargetPredictions,
    scores: Sequence[ExternalScores],
    gap_comparison: pd.DataFrame | None,
) -> str:
    """Return the methods paragraph of a prediction report.

    Args:
        predictor: The predictor that was applied to `inputs`.
        inputs: The new scans.
        predictions: Those of any one target, which show the overlap with the training sample.
        scores: The scored targets.
        gap_comparison: The rows of gap_comparison.tsv, if groups were compared.
    """
    model_count = len(predictor.folds)
    models = (
        f"{model_count} previously trained models, one from each cross-validation fold, without "
        "refitting. Each"
        if model_count > 1
        else "a previously trained model, without refitting. It"
    )
    rejected_count = sum(map(bool, inputs.rejection_reasons))
    rejected = format_count(rejected_count, "was", "were")
    return join_sentences(
        describe_preparation(inputs.store, inputs.recipe),
        f"Of the scans, {rejected} too unlike the training data to be used."
        if rejected_count
        else "",
        f"Predictions of {name_targets([result.primary.target for result in scores])} were made "
        f"by {models} extracted features by variational autoencoding (Kingma and Welling, 2013), "
        f"and then applied {PROBES[predictor.folds[0][1].probe].description}.",
        _describe_training_overlap(predictions, model_count),
        _describe_external_scores(scores),
        "" if gap_comparison is None else _describe_gap_comparison(gap_comparison),
        describe_software(io.get_package_versions()),
    )
