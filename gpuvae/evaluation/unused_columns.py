"""Find the columns that a study does not use, although each alone predicts a target."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy  # imports each subpackage on first use

from gpuvae import label_encoding
from gpuvae.cohort.roles import Role
from gpuvae.cohort.table_reader import find_column
from gpuvae.cohort.variables import Variable, read_column
from gpuvae.errors import CohortError
from gpuvae.evaluation.confounds import build_confound_basis
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.evaluation.study import Study

MIN_EXPLAINED_VARIANCE = 0.15  # adjusted; for two equal classes, an AUC of about 0.72
_MAX_SAMPLES = 1000


def _list_unused_columns(study: Study, target: Variable) -> list[str]:
    """List the columns that are not the target, its equivalents, its confounds, ids or groups."""
    design = study.design
    used = {find_column(design.table, target.name), *(c.name for c in study.get_confounds(target))}
    target_role = design.get_role(target.name)
    equivalent_roles = {target_role} & {Role.AGE, Role.SEX, Role.HEAD_SIZE}
    ignored_roles = {Role.ID, Role.GROUP} | equivalent_roles
    return [n for n, role in design.roles.items() if n not in used and role not in ignored_roles]


def _read_candidates(rows: pd.DataFrame, columns: list[str]) -> Iterator[Variable]:
    """Yield each column as a variable, treating it as categorical if it cannot be parsed."""
    for name in columns:
        pair = rows[["participant_id", name]]
        try:
            yield read_column(pair, name)
        except CohortError:  # stray text, codes for missing or conflicting rows
            codes, labels = pd.factorize(pair[name].dropna())
            ids = tuple(pair.dropna()["participant_id"])
            yield Variable(name, ids, codes * 1.0, tuple(labels), len(pair) - len(ids))


def find_predictive_columns(study: Study, target: Variable) -> dict[str, float]:
    """Return the unused columns that alone predict `target`, the strongest first.

    A column counts if it explains `MIN_EXPLAINED_VARIANCE` of the target, coded as a confound
    would be, and its F test passes Bonferroni's correction over the columns.

    Returns:
        Each such column's adjusted R squared.
    """
    columns = _list_unused_columns(study, target)
    if not columns:
        return {}
    ids = np.random.default_rng(0).permutation(target.sample_ids)[:_MAX_SAMPLES].tolist()
    rows = study.design.get_rows(target.by_visit)
    labels = np.asarray(label_encoding.encode_labels(target.get_values(ids), len(target.classes)))
    labels = labels - labels.mean(axis=0)
    explained = {}
    for column in _read_candidates(rows[rows["participant_id"].isin(ids)], columns):
        if len(column.classes) > len(ids) // 2:
            continue
        column_basis = build_confound_basis([column], ids)
        model_dof, residual_dof = column_basis.shape[1] - 1, len(ids) - column_basis.shape[1]
        if min(model_dof, residual_dof) < 1:
            continue
        r_squared = np.square(column_basis.T @ labels).sum() / np.square(labels).sum()
        statistic = r_squared / model_dof / (max(1 - r_squared, 1e-12) / residual_dof)
        p_value = scipy.special.fdtrc(model_dof, residual_dof, statistic)
        adjusted = 1 - (1 - r_squared) * (len(ids) - 1) / residual_dof
        if adjusted >= MIN_EXPLAINED_VARIANCE and p_value * len(columns) <= ALPHA:
            explained[column.name] = float(adjusted)
    return dict(sorted(explained.items(), key=lambda item: -item[1]))


def describe_predictive_columns(study: Study, target: Variable) -> str:
    """Return the predictive unused columns with the option that adjusts for them, or ''."""
    explained = find_predictive_columns(study, target)
    listing = ", ".join(f"{name} (R\u00b2 {value:.2f})" for name, value in explained.items())
    return listing and (
        f"{listing}. If one is a confound, and not a consequence of the target, "
        "name it in probe.confounds"
    )
