"""Encode confounds as the columns of a design matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpuvae.cohort.variables import Variable
from gpuvae.runtime.linalg import compute_orthonormal_basis

_MIN_DISTINCT_VALUES = 5  # for smooth terms; with fewer, the values get indicators
_SAMPLES_PER_KNOT = 30
_MAX_KNOTS = 4
# A row's leverage is the variance of its regression estimate, divided by the noise variance. It is
# at most 1 for training rows.
_MAX_CONFOUND_LEVERAGE = 1.0
_MAX_TOTAL_LEVERAGE = 4.0


def build_spline_basis(positions: np.ndarray, knot_count: int) -> np.ndarray:
    """Return the quadratic B-splines (n, knot_count + 1) at `positions` (n,) in [0, 1).

    The knots are evenly spaced from 0 to 1. This is the Cox-de Boor recursion, which takes far
    less time than importing `scipy.interpolate`.
    """
    knots = np.r_[0, 0, np.linspace(0, 1, knot_count), 1, 1]
    x = positions[:, None]
    basis = (knots[:-1] <= x) & (x < knots[1:])
    for degree in (1, 2):
        widths = knots[degree:] - knots[:-degree]
        rising = basis * (x - knots[:-degree]) / np.where(widths, widths, 1)
        basis = rising[:, :-1] + (basis - rising)[:, 1:]
    return basis


def _expand_numeric_confound(values: np.ndarray, training_values: np.ndarray) -> np.ndarray:
    """Return (n, d) columns: `values`, and nonlinear terms fitted on `training_values`."""
    levels = np.unique(training_values)
    if len(levels) < _MIN_DISTINCT_VALUES:
        return np.c_[values, values[:, None] == levels[1:-1]]
    columns = [values[:, None]]
    if levels[0] > 0:
        columns.append(np.log(np.maximum(values, levels[0] / 2))[:, None])
    if knot_count := min(len(training_values) // _SAMPLES_PER_KNOT, _MAX_KNOTS):
        # On ranks, a spline fits any monotone relation and does not extrapolate.
        ordered = np.sort(training_values)
        midranks = sum(np.searchsorted(ordered, levels, side) for side in ("left", "right")) / 2
        ranks = np.interp(values, levels, midranks / len(training_values))
        columns.append(build_spline_basis(ranks, max(knot_count, 2))[:, 1:])
    return np.hstack(columns)


def _limit_leverage(columns: np.ndarray, train: np.ndarray, max_leverage: float) -> np.ndarray:
    """Centre `columns` (n, d) on the `train` rows, and shrink rows above `max_leverage`."""
    centred = columns - columns[train].mean(axis=0)
    if len(train) == len(columns) or not centred.size:
        return np.asarray(centred)
    _, singular_values, directions = np.linalg.svd(centred[train], full_matrices=False)
    is_spanned = singular_values > 1e-6 * singular_values[0]
    coordinates = centred @ directions[is_spanned].T
    leverage = np.square(coordinates / singular_values[is_spanned]).sum(axis=1, keepdims=True)
    shrinkage = np.sqrt(max_leverage / np.maximum(leverage, max_leverage))
    return np.asarray(shrinkage * coordinates @ directions[is_spanned])


def build_confound_matrix(
    confounds: Sequence[Variable], sample_ids: Sequence[str], train: np.ndarray
) -> np.ndarray:
    """Build the design matrix (n_samples, d) of `confounds`, fitted on the row indices `train`.

    Categorical confounds become indicators, and numeric ones become linear and nonlinear terms.
    Missing values get an indicator. The leverage of non-training rows is limited, since a confound
    that is nearly constant or collinear in `train` would otherwise be extrapolated without bound.
    """
    columns: list[np.ndarray] = [np.zeros((len(sample_ids), 0))]
    for confound in confounds:
        values = (
            pd.Series(confound.values, confound.sample_ids).reindex(list(sample_ids)).to_numpy()
        )
        is_missing = np.isnan(values)
        training_values = values[train][~is_missing[train]]
        if confound.classes:
            columns.append(values[:, None] == np.arange(len(confound.classes)))
        elif len(training_values):
            terms = _expand_numeric_confound(
                np.where(is_missing, np.median(training_values), values), training_values
            )
            std = terms[train].std(axis=0)
            is_varying = std > 1e-9 * np.abs(terms[train]).max(axis=0)
            scaled = terms[:, is_varying] / std[is_varying]
            columns.append(_limit_leverage(scaled, train, _MAX_CONFOUND_LEVERAGE))
        if is_missing.any():
            columns.append(is_missing[:, None])
    return _limit_leverage(np.hstack(columns), train, _MAX_TOTAL_LEVERAGE)


def build_confound_basis(confounds: Sequence[Variable], sample_ids: Sequence[str]) -> np.ndarray:
    """Return an orthonormal basis (n_samples, rank) of the intercept and `confounds`."""
    columns = build_confound_matrix(confounds, sample_ids, np.arange(len(sample_ids)))
    return compute_orthonormal_basis(np.c_[np.ones(len(sample_ids)), columns], 1e-8)
