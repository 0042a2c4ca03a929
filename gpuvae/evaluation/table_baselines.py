"""The baselines that read no scans: chance, and the confounds alone."""

from types import ModuleType

import numpy as np

from gpuvae import label_encoding
from gpuvae.cohort.splits import Fold
from gpuvae.cohort.variables import Variable
from gpuvae.config.components import CHANCE, CONFOUNDS, LINEAR_PROBE
from gpuvae.evaluation.confounds import build_confound_matrix
from gpuvae.evaluation.out_of_fold import FoldPredictions, PredictionKey
from gpuvae.evaluation.study import Study

PENALTIES = np.logspace(-2, 5, 15)
_RELATIVE_PRECISION = 1e-9


def predict_chance(
    study: Study, fold: Fold, target: Variable, xp: ModuleType = np
) -> FoldPredictions:
    """Predict the fold's test samples from the training mean, as an array of the module `xp`."""
    train, test = study.split_sample_ids(target, fold)
    encoded = label_encoding.encode_labels(target.get_values(train), len(target.classes))
    mean = xp.asarray(encoded[:, None]).mean(axis=0)
    zeros = xp.zeros((len(test), *mean.shape))
    predicted = label_encoding.decode_predictions(zeros, mean, len(target.classes))
    key = PredictionKey(target.name, CHANCE, "none", "mean")
    return FoldPredictions(key, fold.index, test, predicted, xp.zeros((0, 0)))


class PrimalRidge:
    """Ridge regression with an intercept on a few `columns` (n_train, d), for any penalty.

    scikit-learn's `RidgeCV` takes far longer to import than this takes to run. Responses are
    (n_train, k), with zero mean.
    """

    def __init__(self, columns: np.ndarray) -> None:
        self._mean = columns.mean(axis=0)
        self._basis, self._singular_values, self._directions = np.linalg.svd(
            columns - self._mean, full_matrices=False
        )

    def compute_loo_residuals(self, responses: np.ndarray, penalty: float) -> np.ndarray:
        """Return the leave-one-out residuals (n_train, k)."""
        basis = self._basis
        shrinkage = self._singular_values**2 / (self._singular_values**2 + penalty)
        residuals = responses - basis @ (shrinkage[:, None] * (basis.T @ responses))
        leverage = np.square(basis) @ shrinkage + 1 / len(basis)
        return np.asarray(residuals / np.maximum(1 - leverage, 1e-12)[:, None])

    def select_penalty(self, responses: np.ndarray) -> float:
        """Return the one of `PENALTIES` with the lowest leave-one-out error."""
        errors = [np.square(self.compute_loo_residuals(responses, p)).sum() for p in PENALTIES]
        return float(PENALTIES[np.argmin(errors)])

    def predict(self, responses: np.ndarray, penalty: float, columns: np.ndarray) -> np.ndarray:
        """Return the predictions (n, k) for `columns` (n, d)."""
        gains = self._singular_values / (self._singular_values**2 + penalty)
        weights = (self._directions.T * gains) @ (self._basis.T @ responses)
        # Equal rows must tie in an AUC, but BLAS rounds a row according to its position.
        step = _RELATIVE_PRECISION * (np.abs(responses).max() or 1)
        return np.asarray(np.round((columns - self._mean) @ weights / step) * step)


def predict_with_ridge(
    train_columns: np.ndarray, responses: np.ndarray, test_columns: np.ndarray
) -> np.ndarray:
    """Fit `PrimalRidge` at its best penalty, and return the predictions (n_test, k).

    Args:
        train_columns: (n_train, d).
        responses: (n_train, k), with zero mean.
        test_columns: (n_test, d).
    """
    ridge = PrimalRidge(train_columns)
    return ridge.predict(responses, ridge.select_penalty(responses), test_columns)


def predict_from_confounds(
    study: Study, fold: Fold, target: Variable, xp: ModuleType = np
) -> FoldPredictions:
    """Predict the fold's test samples by ridge regression on the target's confounds alone.

    There are few columns, so the primal form is fast for any number of samples. The predictions
    are an array of the module `xp`.
    """
    confounds = study.get_confounds(target)
    train, test = study.split_sample_ids(target, fold)
    columns = build_confound_matrix(confounds, train + test, np.arange(len(train)))
    encoded = label_encoding.encode_labels(target.get_values(train), len(target.classes))
    mean = encoded.mean(axis=0)
    train_columns, test_columns = np.split(columns, [len(train)])
    responses = (encoded - mean).reshape(len(train), -1)
    centred = predict_with_ridge(train_columns, responses, test_columns)[:, None]
    predicted = label_encoding.decode_predictions(centred, mean, len(target.classes))
    key = PredictionKey(
        target.name, CONFOUNDS, "+".join(confound.name for confound in confounds), LINEAR_PROBE
    )
    return FoldPredictions(key, fold.index, test, xp.asarray(predicted))
