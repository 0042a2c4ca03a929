"""Test whether groups differ in their corrected age gap, adjusted for the design's confounds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from gpuvae.cohort.design import CONFOUND_ROLES, StudyDesign
from gpuvae.cohort.roles import Role
from gpuvae.cohort.variables import Variable, move_control_class_first, read_column, require_column
from gpuvae.errors import CohortError, format_truncated_list
from gpuvae.evaluation.confounds import build_confound_basis
from gpuvae.evaluation.permutation_tests import apply_holm_correction
from gpuvae.residuals import residualize
from gpuvae.runtime.linalg import compute_orthonormal_basis

_MIN_GROUP_SIZE = 3


def read_groups(table: pd.DataFrame, name: str) -> Variable:
    """Read the column `name` as classes, with any control class first.

    Raises:
        CohortError: The column is missing, has fewer than 2 classes, or a class is too small.
    """
    groups = read_column(table, require_column(table, name, "column to compare"), as_classes=True)
    sizes = np.bincount(groups.values.astype(int))
    if len(sizes) < 2 or sizes.min() < _MIN_GROUP_SIZE:
        raise CohortError(
            f"--compare needs two or more groups of at least {_MIN_GROUP_SIZE} participants, and "
            f"'{name}' has {groups.format_summary()}. Exclude small groups with --where."
        )
    return move_control_class_first(groups)


def _compute_jackknife_residuals(
    residuals: np.ndarray, model_basis: np.ndarray, cluster: np.ndarray
) -> np.ndarray:
    """Return each row's residual from a fit without its cluster."""
    jackknifed = np.empty_like(residuals)
    for rows in pd.Series(cluster).groupby(cluster).indices.values():
        annihilator = np.eye(len(rows)) - model_basis[rows] @ model_basis[rows].T
        eigenvalues, vectors = np.linalg.eigh(annihilator)
        jackknifed[rows] = vectors @ (vectors.T @ residuals[rows] / np.maximum(eigenvalues, 1e-6))
    return jackknifed


def _test_differences(
    gaps: pd.DataFrame, groups: Variable, confounds: Sequence[Variable], cluster: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Yield each group's adjusted difference in age gap from the first group, with its t test.

    It uses least squares with cluster-robust CR3 standard errors (HC3 without relatives).
    """
    ids = list(gaps.index)
    confounds = [Variable("age", tuple(ids), gaps["observed"].to_numpy(), (), 0), *confounds]
    nuisance = build_confound_basis(confounds, ids)
    codes = groups.get_values(ids)
    indicators = (codes[:, None] == np.arange(1, len(groups.classes))) * 1.0
    indicators = residualize(indicators, nuisance)
    model_basis = np.c_[nuisance, compute_orthonormal_basis(indicators, 1e-8)]
    residual_dof = len(ids) - model_basis.shape[1]
    confound_names = ", ".join(confound.name for confound in confounds)
    if residual_dof < 2 or np.linalg.svd(indicators, compute_uv=False).min() < 0.5:
        raise CohortError(
            f"The groups of '{groups.name}' cannot be separated from {confound_names}, so their "
            "gaps cannot be compared. The groups must overlap in those confounds."
        )
    cluster_counts = pd.Series(cluster).groupby(codes).nunique()
    if invalid_groups := [
        groups.classes[int(code)] for code in cluster_counts.index[cluster_counts < 2]
    ]:
        raise CohortError(
            f"--compare needs at least 2 unrelated participants in each group of '{groups.name}', "
            f"and all of {format_truncated_list(invalid_groups)} are related."
        )
    values = gaps["corrected_gap"].to_numpy()
    residuals = residualize(values, model_basis)
    residuals = _compute_jackknife_residuals(residuals, model_basis, cluster)
    for code, weights in enumerate(np.linalg.pinv(indicators), start=1):
        estimate = weights @ values
        standard_error = np.linalg.norm(np.bincount(cluster, weights * residuals))
        # A small group has few degrees of freedom, however large the other is.
        variances = np.bincount(cluster, np.square(weights))
        effective_count = variances.sum() ** 2 / np.square(variances).sum()
        distribution = student(max(min(residual_dof, effective_count - 1), 1))
        yield {
            "group": groups.classes[code],
            "reference": groups.classes[0],
            "n": int((codes == code).sum()),
            "n_reference": int((codes == 0).sum()),
            "difference": estimate,
            "ci_low": estimate - distribution.ppf(0.975) * standard_error,
            "ci_high": estimate + distribution.ppf(0.975) * standard_error,
            "p_value": 2 * distribution.sf(abs(estimate) / standard_error),
            "allowing_for": confound_names,
        }


def get_gap_confounds(design: StudyDesign, column: str) -> tuple[Variable, ...]:
    """Return the confounds of the groups in `column`, without age, which is always adjusted for."""
    return design.get_confounds(column, roles=[r for r in CONFOUND_ROLES if r is not Role.AGE])


def compare_age_gaps(gaps: pd.DataFrame, design: StudyDesign, column: str) -> pd.DataFrame:
    """Compare each group's corrected age gap with the first group's.

    Args:
        gaps: Rows of age_gap.tsv. A participant's rows are averaged.
        design: Provides the confounds of `column`, and the relatives, who form one cluster.
        column: The column of groups.

    Returns:
        The rows of gap_comparison.tsv.

    Raises:
        CohortError: A group is too small, or the confounds determine the groups.
    """
    groups = read_groups(design.table, column)
    confounds = get_gap_confounds(design, column)
    records = []
    for target, rows in gaps[gaps["participant_id"].isin(groups.sample_ids)].groupby("target"):
        means = rows.groupby("participant_id")[["observed", "corrected_gap"]].mean()
        cluster = np.array([design.group_ids[name] for name in means.index])
        tests = _test_differences(means, groups, confounds, cluster)
        records += [{"target": target} | record for record in tests]
    result = pd.DataFrame(records)
    result.insert(
        len(result.columns) - 1, "p_corrected", apply_holm_correction(result["p_value"].to_numpy())
    )
    return result
