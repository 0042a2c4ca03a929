"""A predictor's predictions for a new cohort, with a row for each participant or visit."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.samples import build_id_columns
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.out_of_fold import build_gap_columns, format_predictions
from gpuvae.evaluation.verdicts import PREDICTED
from gpuvae.predictor.head import compute_probabilities
from gpuvae.predictor.predictor import Predictor
from gpuvae.store.contract import ValidatedInputs

_IN_ALL_FOLDS_REASON = "every fold was fitted on this participant or a relative"


@dataclass(frozen=True, eq=False)
class TargetPredictions:
    """One target's predictions for each sample. A withheld one is NaN.

    Attributes:
        target: The samples that have both an observed value and a prediction.
        sample_ids: Every sample, as in `StudyDesign.get_sample_ids`.
        observed: (n_samples,) in the training units or classes, or NaN.
        predicted: (n_samples, k), the mean over the folds that were trained on neither the
            participant nor a relative.
        probabilities: (n_samples, n_classes), for classes.
        age_bias: (n_samples, 2), the slope and intercept of the gap against age, for an age.
        rejection_reasons: Why each sample has no prediction, or "".
        is_seen: Whether any fold was trained on each sample's participant or a relative, if known.
        ensemble_indices: (n_samples,), equal for samples that the same folds predicted.
    """

    target: Variable
    sample_ids: list[str]
    observed: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None
    age_bias: np.ndarray | None
    rejection_reasons: np.ndarray
    is_seen: np.ndarray | None
    ensemble_indices: np.ndarray

    @property
    def is_predicted(self) -> np.ndarray:
        return np.asarray(self.rejection_reasons == "")

    @property
    def is_scored(self) -> np.ndarray:
        return self.is_predicted & ~np.isnan(self.observed)

    @property
    def class_indices(self) -> np.ndarray:
        """Each sample's predicted class. It is meaningless where there is no prediction."""
        is_binary = self.predicted.shape[1] == 1
        return (self.predicted[:, 0] > 0) * 1 if is_binary else self.predicted.argmax(axis=1)

    def build_prediction_rows(self, design: StudyDesign) -> pd.DataFrame:
        """Return this target's rows of predictions.tsv."""
        classes = self.target.classes
        results = pd.DataFrame({"predicted": format_predictions(self.target, self.predicted)})
        results["predicted_class"] = (
            self.target.decode_values(self.class_indices) if classes else None
        )
        results["probability"] = np.nan
        if self.probabilities is not None:
            class_index = 1 if len(classes) == 2 else self.class_indices
            results["probability"] = self.probabilities[np.arange(len(results)), class_index]
        results = results[self.is_predicted]
        return pd.DataFrame(build_id_columns(self.sample_ids, design.scans)).assign(
            target=self.target.name,
            predicted=results["predicted"],
            predicted_class=results["predicted_class"],
            seen_in_training=self.is_seen,
            probability=results["probability"],
            note=pd.Series([reason or None for reason in self.rejection_reasons]),
        )

    def build_age_gap_rows(self, design: StudyDesign) -> pd.DataFrame:
        """Return this target's rows of age_gap.tsv, which are none unless it is an age."""
        if self.age_bias is None:
            return pd.DataFrame()
        columns = zip(
            build_id_columns(list(self.target.sample_ids), design.scans),
            self.target.values,
            self.predicted[self.is_scored, 0],
            self.age_bias[self.is_scored],
            strict=True,
        )
        keys = {"target": self.target.name, "fold": None}
        return pd.DataFrame(
            ids | keys | build_gap_columns(age, predicted, bias @ [age, 1])
            for ids, age, predicted, bias in columns
        )


def describe_verdict(predictor: Predictor, target_name: str) -> str:
    """Return why the predictions of a target should not be trusted, or an empty string."""
    verdict = predictor.targets[target_name].verdict
    if verdict in ("", PREDICTED):
        return ""
    return (
        f"The run that fitted it gave the verdict '{verdict}', so these predictions may show a "
        "confound, or nothing."
    )


def _average_folds(arrays: list[np.ndarray]) -> np.ndarray | None:
    """Average the folds' arrays elementwise, ignoring NaN. Return None if there are none."""
    return np.ma.masked_invalid(arrays).mean(axis=0).filled(np.nan) if arrays else None


def predict_targets(
    predictor: Predictor, inputs: ValidatedInputs, design: StudyDesign, seen: np.ndarray | None
) -> list[TargetPredictions]:
    """Predict every target for each sample, averaged over its accepted scans and usable folds.

    Args:
        predictor: The predictor whose contract `inputs` were validated against.
        inputs: The new scans.
        design: The design of `inputs.store`.
        seen: (n_folds, n_scans): whether a fold trained on a scan's participant or a relative.
    """
    by_visit = design.has_repeat_visits
    sample_indices, sample_ids = pd.factorize(np.array(design.get_sample_ids(by_visit)))
    rows = design.get_rows(by_visit)
    scan_reasons = pd.Series(inputs.rejection_reasons)
    is_usable = np.tile(scan_reasons == "", (len(predictor.folds), 1))
    is_seen = None
    ensemble_indices = np.zeros(len(sample_ids), int)
    if seen is not None:
        is_usable = is_usable & ~seen
        is_seen = np.bincount(sample_indices, seen.any(axis=0)) > 0
        seen_by_sample = pd.DataFrame(seen.T).groupby(sample_indices).any().to_numpy()
        ensemble_indices = np.unique(seen_by_sample, axis=0, return_inverse=True)[1].reshape(-1)
    sample_reasons = (
        scan_reasons.groupby(sample_indices).max().replace("", _IN_ALL_FOLDS_REASON).to_numpy()
    )
    by_fold = [predictor.predict_scans(inputs.store, fold) for fold in range(len(predictor.folds))]
    results = []
    for column in predictor.contract.columns:
        fold_values = defaultdict(list)
        for (_, head), by_scan, mask in zip(predictor.folds, by_fold, is_usable, strict=True):
            if fitted := head.targets.get(column.name):
                values = np.where(mask[:, None], by_scan[column.name].astype(float), np.nan)
                values = pd.DataFrame(values).groupby(sample_indices).mean().to_numpy()
                fold_values["predicted"].append(values)
                if fitted.calibration is not None:
                    fold_values["probabilities"].append(
                        compute_probabilities(values, fitted.calibration)
                    )
                if fitted.age_bias:
                    fold_values["age_bias"].append(0 * values + fitted.age_bias)
        predicted = _average_folds(fold_values["predicted"])
        assert predicted is not None
        if fold_values["age_bias"] and column.value_range is None and np.isfinite(predicted).any():
            # The contract has no range, but the predictions show the training ages' unit.
            bounds = np.nanmin(predicted), np.nanmax(predicted)
            column.model_copy(update={"value_range": bounds}).read(rows, design.recipe.probe)
        observed = column.read(rows, design.recipe.probe)
        # Outside its training range, a regression is pulled towards that range. A participant of
        # another class is still predicted, as for screening, but is not scored.
        column_reasons = "" if column.classes else observed.rejection_reasons
        reasons = np.where(np.isnan(predicted).any(axis=1), sample_reasons, column_reasons)
        predicted[reasons != ""] = np.nan
        is_scored = (reasons == "") & ~np.isnan(observed.values)
        target = Variable(
            column.name,
            tuple(sample_ids[is_scored].tolist()),
            observed.values[is_scored],
            column.classes,
            int(np.isnan(observed.values).sum()),
            by_visit,
        )
        results.append(
            TargetPredictions(
                target=target,
                sample_ids=sample_ids.tolist(),
                observed=observed.values,
                predicted=predicted,
                probabilities=_average_folds(fold_values["probabilities"]),
                age_bias=_average_folds(fold_values["age_bias"]),
                rejection_reasons=reasons,
                is_seen=is_seen,
                ensemble_indices=ensemble_indices,
            )
        )
    return results
