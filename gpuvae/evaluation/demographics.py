"""Describe every covariate by each target's classes, with standardised mean differences."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.groups import is_id_header
from gpuvae.cohort.roles import Role, split_header
from gpuvae.cohort.table_reader import find_column
from gpuvae.cohort.variables import Variable
from gpuvae.errors import CohortError
from gpuvae.evaluation.study import Study

ALL_GROUPS = "all"
IMBALANCE_THRESHOLD = 0.25  # on the absolute standardised mean difference, to 2 decimals
MAX_OTHER_COLUMNS = 100  # columns without a role; a biobank's table has thousands
TEXT_COLUMNS = ("target", "group", "covariate", "level")
_COLUMNS = (*TEXT_COLUMNS, "n", "count", "percent", "mean", "sd", "smd", "imbalanced", "adjusted")
_OTHER_LEVELS = "(other)"
_MIN_LEVEL_SIZE = 5  # a rarer label may be free text that identifies a participant
_MAX_LEVELS = 20
_MIN_VALUES_FOR_MEAN = 3
_MIN_ID_COUNT = 10
_MIN_LONG_ID = 10**7  # above any brain volume in cubic millimetres
_NUMBER_HEADER = re.compile(r"\b(number|num|no|nr|code|zip|postcode|phone)$")
_DATE_HEADER = re.compile(r"\b(date|dob|birthday|birthdate|datetime)\b")
_MAX_SERIAL_NUMBER_STEP = 1.5  # the mean step between sorted values


def _is_numeric_id(variable: Variable) -> bool:
    """Return whether the values are mostly distinct integers that label, and do not measure.

    Those are nearly consecutive, or very long, or have a header such as `hospital_number`.
    """
    values = variable.values
    distinct_count = len(set(values))
    if (values % 1).any() or distinct_count < max(len(values) / 2, _MIN_ID_COUNT):
        return False
    is_serial = distinct_count == len(values) >= np.ptp(values) / _MAX_SERIAL_NUMBER_STEP
    has_id_header = _NUMBER_HEADER.search(split_header(variable.name))
    return bool(is_serial or has_id_header or np.median(values) >= _MIN_LONG_ID)


def _merge_rare_levels(variable: Variable) -> Variable | None:
    """Return `variable` with its rare classes merged, or None if they hold most of the samples."""
    codes = variable.values.astype(int)
    counts = np.bincount(codes, minlength=len(variable.classes))
    largest = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
    kept = np.sort(largest[counts[largest] >= _MIN_LEVEL_SIZE])
    if len(kept) == len(counts):
        return variable
    if 2 * counts[kept].sum() < len(codes):
        return None
    new_codes = np.full(len(counts), float(len(kept)))
    new_codes[kept] = np.arange(len(kept))
    classes = (*(variable.classes[code] for code in kept), _OTHER_LEVELS)
    return replace(variable, values=new_codes[codes], classes=classes)


def _read_table_covariates(design: StudyDesign, by_visit: bool) -> Iterator[Variable]:
    """Yield the table's columns, without ids, free text and those that cannot be parsed."""
    roles = {
        name: role
        for name, role in design.roles.items()
        if role not in (Role.ID, Role.GROUP, Role.SESSION)
        and not (
            role is Role.NONE and (is_id_header(name) or _DATE_HEADER.search(split_header(name)))
        )
    }
    other_names = [name for name, role in roles.items() if role is Role.NONE]
    for name in [name for name in roles if name not in other_names] + other_names[
        :MAX_OTHER_COLUMNS
    ]:
        try:
            variable: Variable | None = design.read_variable(name, by_visit)
        except CohortError:  # stray text, codes for missing or conflicting rows
            continue
        if variable and roles[name] is Role.NONE:
            if variable.classes:
                variable = _merge_rare_levels(variable)
            elif _is_numeric_id(variable):
                continue
        if variable and len(set(variable.values)) > 1:
            yield variable


def split_into_groups(target: Variable) -> dict[str, np.ndarray]:
    """Return a mask (n_samples,) for each class, or for each side of a numeric target's median."""
    if target.classes:
        return {name: target.values == code for code, name in enumerate(target.classes)}
    cut = float(np.median(target.values))
    if cut == target.values.max():
        return {f"< {cut:g}": target.values < cut, f"≥ {cut:g}": target.values >= cut}
    return {f"≤ {cut:g}": target.values <= cut, f"> {cut:g}": target.values > cut}


def _compute_smd(values: np.ndarray, reference: np.ndarray, is_indicator: bool) -> float:
    """Return the difference in means over the root of the two groups' mean variance."""
    if min(len(values), len(reference)) < 2:
        return math.nan
    ddof = 0 if is_indicator else 1  # an indicator's variance is p (1 - p)
    std = math.sqrt((values.var(ddof=ddof) + reference.var(ddof=ddof)) / 2)
    difference = float(values.mean() - reference.mean())
    if std <= 1e-12 * np.abs(values).max():
        return 0 if math.isclose(values[0], reference[0]) else math.copysign(math.inf, difference)
    return difference / std


def _summarize_values(values: np.ndarray, is_indicator: bool) -> dict[str, float]:
    """Return the count and percentage of an indicator, or else the mean and standard deviation."""
    if is_indicator:
        return {"count": values.sum(), "percent": 100 * values.mean() if len(values) else math.nan}
    if len(values) < _MIN_VALUES_FOR_MEAN:
        return {}
    return {"mean": values.mean(), "sd": values.std(ddof=1)}


def _build_covariate_rows(
    target: Variable, groups: dict[str, np.ndarray], covariate: Variable
) -> Iterator[dict[str, Any]]:
    """Yield a row for each level of `covariate`, for all samples and then for each of `groups`."""
    values = pd.Series(covariate.values, covariate.sample_ids).reindex(target.sample_ids).to_numpy()
    is_known = ~np.isnan(values)
    is_indicator = bool(covariate.classes)
    masks = [(ALL_GROUPS, is_known), *((name, mask & is_known) for name, mask in groups.items())]
    levels = {name: (values == code) * 1.0 for code, name in enumerate(covariate.classes)}
    for level, column in levels.items() or [(None, values)]:
        if not (column.any() if is_indicator else is_known.any()):
            continue
        reference = column[masks[1][1]]
        for index, (group, mask) in enumerate(masks):
            is_compared = index > 1 and covariate is not target
            smd = _compute_smd(column[mask], reference, is_indicator) if is_compared else math.nan
            yield {
                "group": group,
                "covariate": covariate.name,
                "level": level,
                "n": mask.sum(),
                **_summarize_values(column[mask], is_indicator),
                "smd": smd,
                "imbalanced": round(abs(smd), 2) >= IMBALANCE_THRESHOLD,
            }


def build_target_demographics(
    design: StudyDesign, target: Variable, confounds: Sequence[Variable]
) -> pd.DataFrame:
    """Return one target's rows of demographics.tsv.

    Each covariate, or each level of a categorical one, has a row for all samples and one for each
    group. The first covariate is `participants` (or `visits`), whose `count` is the group's size.
    `smd` compares a group with the first group, and `adjusted` marks the `confounds`.
    """
    groups = split_into_groups(target)
    total = len(target.values)
    sizes = [(ALL_GROUPS, total), *((name, mask.sum()) for name, mask in groups.items())]
    unit = "visits" if target.by_visit else "participants"
    rows: list[dict[str, Any]] = [
        {
            "group": group,
            "covariate": unit,
            "n": total,
            "count": size,
            "percent": 100 * size / total,
        }
        for group, size in sizes
    ]
    covariates = {v.name: v for v in _read_table_covariates(design, target.by_visit)}
    covariates |= {v.name: v for v in confounds if not find_column(design.table, v.name)}
    covariates.pop(find_column(design.table, target.name) or "", None)
    adjusted_names = {confound.name for confound in confounds}
    ordered = sorted(covariates.values(), key=lambda v: not find_column(design.table, v.name))
    for covariate in ordered if target.classes else [target, *ordered]:
        is_adjusted = {"adjusted": covariate.name in adjusted_names}
        rows += [row | is_adjusted for row in _build_covariate_rows(target, groups, covariate)]
    defaults = {"target": target.name, "imbalanced": False, "adjusted": False}
    table = pd.DataFrame([defaults | row for row in rows]).reindex(columns=list(_COLUMNS))
    return table.astype({"count": "Int64"})


def build_demographics(study: Study) -> pd.DataFrame:
    """Return demographics.tsv, for every target of `study`."""
    parts = [
        build_target_demographics(study.design, target, study.get_confounds(target))
        for target in study.targets
    ]
    return pd.concat(parts, ignore_index=True)
