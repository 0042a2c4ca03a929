"""Combine the scans' predictions with the confounds, and compare that with the confounds alone.

The combined model is the confounds-only ridge regression with one more input, the prediction from
the scans. Its weight is unpenalised and non-negative, and is fitted on held-out predictions of the
training samples (stacking). With a weight of 0, it is the confounds-only model.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuvae import label_encoding
from gpuvae.cohort.splits import Fold
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.confounds import build_confound_matrix
from gpuvae.evaluation.out_of_fold import FoldPredictions, OutOfFoldPredictions, PredictionKey
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.table_baselines import PENALTIES, PrimalRidge
from gpuvae.runtime.arrays import Array, get_array_module, to_host

COMBINED_SUFFIX = "_with_confounds"  # appended to a probe's name
_MIN_HELD_OUT_SAMPLES = 3
# Of the scans' prediction variance. Below it, the confounds determine that prediction.
_MIN_RESIDUAL_FRACTION = 1e-6


def _fit_scan_weight(
    ridge: PrimalRidge, responses: np.ndarray, scores: np.ndarray
) -> tuple[float, float]:
    """Return the (weight of `scores`, penalty) with the lowest leave-one-out error.

    `responses` and `scores` are (n, k), with zero mean. Ridge residuals are linear in the
    responses, so each penalty's best weight has a closed form.
    """
    candidates = []
    for penalty in PENALTIES:
        label_residuals = ridge.compute_loo_residuals(responses, penalty)
        score_residuals = ridge.compute_loo_residuals(scores, penalty)
        sum_of_squares = np.square(score_residuals).sum()
        weight = 0.0
        if sum_of_squares > _MIN_RESIDUAL_FRACTION * np.square(scores).sum():
            weight = max(float((label_residuals * score_residuals).sum() / sum_of_squares), 0)
        error = np.square(label_residuals - weight * score_residuals).sum()
        candidates.append((error, weight, float(penalty)))
    return min(candidates)[1:]


def predict_from_scans_and_confounds(
    study: Study,
    fold: Fold,
    target: Variable,
    key: PredictionKey,
    held_out: tuple[np.ndarray, Array],
    test_predicted: Array,
) -> FoldPredictions:
    """Predict the fold's test samples from a probe's predictions and the target's confounds.

    Args:
        study: Provides the confounds.
        fold: Only its training samples' labels are used.
        target: The target that the probe predicts.
        key: The probe's key. The result's probe name ends with `COMBINED_SUFFIX`.
        held_out: Indices (m,) into the training samples, and their predictions (m, k) by fits that
            exclude them.
        test_predicted: (n_test, k): the probe's predictions. The result is on the same device.
    """
    xp = get_array_module(test_predicted)
    class_count = len(target.classes)
    train, test = study.split_sample_ids(target, fold)
    columns = build_confound_matrix(
        study.get_confounds(target), train + test, np.arange(len(train))
    )
    train_columns, test_columns = np.split(columns, [len(train)])
    encoded = label_encoding.encode_labels(target.get_values(train), class_count)
    mean = encoded.mean(axis=0)
    responses = encoded - mean
    ridge = PrimalRidge(train_columns)
    weight, penalty = 0.0, ridge.select_penalty(responses)
    centred = xp.zeros(test_predicted.shape)
    indices, scores = held_out[0], to_host(held_out[1])
    if len(indices) >= _MIN_HELD_OUT_SAMPLES:
        # `decode_predictions` divides multiclass scores by the class proportions.
        gain = mean if class_count > 2 else np.ones(1)
        score_mean = scores.mean(axis=0, dtype=float)
        scores = (scores - score_mean) * gain
        held_out_ridge = PrimalRidge(train_columns[indices])
        weight, joint_penalty = _fit_scan_weight(
            held_out_ridge, responses[indices] - responses[indices].mean(axis=0), scores
        )
    if weight:
        penalty = joint_penalty
        expected = score_mean * gain + held_out_ridge.predict(scores, penalty, test_columns)
        centred = weight * (test_predicted * xp.asarray(gain) - xp.asarray(expected))
    centred = centred + xp.asarray(ridge.predict(responses, penalty, test_columns))
    predicted = label_encoding.decode_predictions(centred[:, None], xp.asarray(mean), class_count)
    return FoldPredictions(
        key._replace(probe=key.probe + COMBINED_SUFFIX), fold.index, test, predicted
    )


def build_added_value_rows(
    combined: OutOfFoldPredictions, confounds_only: OutOfFoldPredictions
) -> Iterator[dict[str, Any]]:
    """Yield a row of added_value.tsv for each metric: `combined` minus `confounds_only`."""
    names = ", ".join(confound.name for confound in combined.study.get_confounds(combined.target))
    comparisons = combined.build_comparison_rows(confounds_only)
    for metric, comparison in zip(combined.metrics, comparisons, strict=True):
        yield {
            "target": combined.key.target,
            "metric": metric.name,
            "confounds_alone": confounds_only.estimate_metric(metric).value,
            "with_scans": combined.estimate_metric(metric).value,
            "difference": comparison["value"],
            **{name: comparison[name] for name in ("ci_low", "ci_high", "verdict")},
            "confounds": names,
        }
