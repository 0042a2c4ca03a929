"""Assign each target a verdict, given its confounds and the number of targets tested."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpuvae.cohort.samples import get_participant_id
from gpuvae.evaluation.out_of_fold import OutOfFoldPredictions
from gpuvae.evaluation.permutation_tests import ALPHA, apply_holm_correction

PREDICTED = "predicted"
INCONSISTENT = "inconsistent"
CONFOUNDED = "confounded"
INSEPARABLE = "inseparable"
NO_EVIDENCE = "no evidence"
TOO_FEW = "too few"
UNTESTED = "untested"
MIN_UNEXPLAINED_FRACTION = 0.1  # of a target's variance; below it, a null result is uninformative
# About one standard error. The whole margin of the conservative CI would lose many true effects.
_MIN_MARGIN_FRACTION = 0.5
_MIN_PARTICIPANTS = 40  # with fewer, even an AUC of 0.8 or an r of 0.5 is often missed


def _is_above_chance(predictions: OutOfFoldPredictions, margin_fraction: float = 1) -> bool:
    """Return whether the AUC or r exceeds chance by `margin_fraction` of its 95% CI's margin."""
    name, chance = ("auc", 0.5) if predictions.target.classes else ("r", 0)
    row = next(row for row in predictions.build_score_rows() if row["metric"] == name)
    return bool(row["value"] - margin_fraction * (row["value"] - row["ci_low"]) > chance)


def _is_underpowered(predictions: OutOfFoldPredictions) -> bool:
    """Return whether the effective number of participants is below `_MIN_PARTICIPANTS`.

    For classes, that is the size of a balanced cohort whose AUC would be equally precise.
    """
    labels = pd.Series(
        predictions.target.get_values(predictions.sample_ids),
        list(map(get_participant_id, predictions.sample_ids)),
    )
    n = labels.index.nunique()
    if not predictions.target.classes:
        return n < _MIN_PARTICIPANTS
    minority_count = min(
        class_labels.index.nunique() for _, class_labels in labels.groupby(labels.to_numpy())
    )
    # A participant's visits may be in both classes.
    majority_count = max(n - minority_count, minority_count)
    return (
        4 * minority_count * majority_count / (minority_count + majority_count) < _MIN_PARTICIPANTS
    )


def _find_strongest_confound(predictions: OutOfFoldPredictions) -> str | None:
    """Return the name of the confound that alone explains the most target variance, if any."""
    scheme = predictions.study.get_permutation_scheme(predictions.target)
    unexplained = {
        confound.name: replace(scheme, confounds=[confound]).unexplained_fraction
        for confound in scheme.confounds
    }
    return min(unexplained, key=unexplained.__getitem__, default=None)


def _determine_verdict(
    predictions: OutOfFoldPredictions,
    corrected_p: float,
    confound_baseline: OutOfFoldPredictions | None,
) -> str:
    """Return one target's verdict. `corrected_p` is NaN if no permutation test was run."""
    if corrected_p <= ALPHA:
        # The test is of the adjusted probe. The predictor and the patterns are the unadjusted one.
        return PREDICTED if _is_above_chance(predictions, _MIN_MARGIN_FRACTION) else INCONSISTENT
    if (
        predictions.study.get_permutation_scheme(predictions.target).unexplained_fraction
        < MIN_UNEXPLAINED_FRACTION
    ):
        return INSEPARABLE
    if np.isnan(corrected_p):
        return UNTESTED
    if confound_baseline and _is_above_chance(confound_baseline) and _is_above_chance(predictions):
        return CONFOUNDED
    return TOO_FEW if _is_underpowered(predictions) else NO_EVIDENCE


def build_verdict_table(
    primary: list[OutOfFoldPredictions],
    p_values: list[float],
    confound_baselines: list[OutOfFoldPredictions | None],
) -> pd.DataFrame:
    """Build verdicts.tsv, with p-values Holm-corrected over the targets.

    Args:
        primary: Each target's predictions by the primary probe.
        p_values: Each target's uncorrected p-value, or NaN.
        confound_baselines: Each target's predictions from the confounds alone, or None.
    """
    corrected = apply_holm_correction(np.array(p_values))
    return pd.DataFrame(
        {
            "target": predictions.target.name,
            "verdict": _determine_verdict(predictions, corrected[index], confound_baselines[index]),
            "p_value": p_values[index],
            "p_corrected": corrected[index],
            "confounds": ", ".join(
                c.name for c in predictions.study.get_confounds(predictions.target)
            )
            or None,
            "strongest_confound": _find_strongest_confound(predictions),
        }
        for index, predictions in enumerate(primary)
    )
