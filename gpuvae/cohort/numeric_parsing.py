"""Parse table cells as numbers, with ranges, units and separators; detect missing-value codes."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean

import numpy as np
import pandas as pd

from gpuvae.cohort.table_reader import normalize_column_name
from gpuvae.errors import CohortError, format_truncated_list

_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+|(?:[.,]\d{3}){2,})"
_SPACED = r"[1-9]\d{0,2}(?:[ '\u2019\u00a0\u202f]\d{3})+(?:[.,]\d+)?"
_NUMBER = rf"(?:{_GROUPED}|{_SPACED}|\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
_PLAIN_NUMBER = re.compile(rf"[-+\u2212]?{_NUMBER}", re.IGNORECASE)
_QUANTITY = re.compile(
    rf"[<>\u2264\u2265]?=?\s*([-+]?{_NUMBER})(?:\s*(?:-|\u2013|to)\s*({_NUMBER}))?\s*\+?"
    r"\s*([a-z%/]*)\.?(?: old)?",
    re.IGNORECASE,
)
_YEARS_AND_MONTHS = re.compile(r"(\d+) ?y[a-z]*,? ?(\d+) ?m[a-z]*", re.IGNORECASE)
_UNIT_SPELLINGS = {
    "": ("", "%"),
    "years": ("y", "yo", "y/o", "yr", "yrs", "year", "years"),
    "months": ("m", "mo", "mos", "month", "months"),
    "weeks": ("w", "wk", "wks", "week", "weeks"),
    "days": ("d", "day", "days"),
    **{unit: (unit,) for unit in ("kg", "cm", "mm", "ml", "ms")},
}
_UNIT_BY_SPELLING = {
    spelling: unit for unit, spellings in _UNIT_SPELLINGS.items() for spelling in spellings
}
_YEARS_PER_UNIT = {"years": 1, "months": 1 / 12, "weeks": 7 / 365.25, "days": 1 / 365.25}
_MISSING_CODE = re.compile(r"-[1789]|9|-?(9+[789]|88|77|(\d)\2{2,})")
_MAX_SMALL_CODE = 10  # studies number their reasons for a missing value from -1 downwards
_MAX_NEGATIVE_CODES = 4  # in one column
_BIOBANK_FIELD = re.compile(r"(^|_)([fx]?\d{2,}_\d_\d+|p\d{2,}_i\d(_a\d+)?)$")  # as in 1160-2.0
_MAX_AGE_YEARS = 125
_SUB_YEAR_UNIT_WORDS = {"month", "months", "mo", "mos", "week", "weeks", "wks", "day", "days"}
_DERIVED_WORDS = {
    *("gap", "diff", "difference", "delta", "change", "slope"),
    *("z", "centred", "centered", "resid", "squared"),
}


def _parse_decimal(text: str) -> float:
    """Parse a number. A lone comma or point is decimal; of several, the first marks thousands."""
    text = re.sub(r"[ '\u2019\u00a0\u202f]", "", text)
    separators = re.findall(r"[.,]", text)
    if len(separators) > 1:
        text = text.replace(separators[0], "")
    return float(text.replace(",", "."))


def parse_quantity(cell: str) -> tuple[float, str]:
    """Return a cell's value (NaN if unparsable) and unit. `89+` is 89, and `20-25` is 22.5."""
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").lstrip("'")
    if compound := _YEARS_AND_MONTHS.fullmatch(cell):
        return int(compound[1]) + int(compound[2]) / 12, "years"
    match = _QUANTITY.fullmatch(cell)
    if not match or match[3].lower() not in _UNIT_BY_SPELLING:
        return np.nan, ""
    try:
        value = fmean(_parse_decimal(part) for part in match.group(1, 2) if part)
    except ValueError:  # commas and points in an invalid order
        return np.nan, ""
    return value if math.isfinite(value) else np.nan, _UNIT_BY_SPELLING[match[3].lower()]


def parse_number(cell: str) -> float:
    """Parse `cell` as a plain number. Return NaN for text, a range, a bound or a unit."""
    return parse_quantity(cell)[0] if _PLAIN_NUMBER.fullmatch(cell) else np.nan


def is_age_header(name: str) -> bool:
    """Return whether the column `name` contains the word `age`."""
    return "age" in normalize_column_name(name).split("_")


def convert_to_common_unit(name: str, cells: Sequence[str]) -> np.ndarray:
    """Parse the `cells` of column `name`, converting mixed time units to years.

    Raises:
        CohortError: The cells mix units that cannot be converted.
    """
    values, units = zip(*map(parse_quantity, cells), strict=True)
    distinct_units = set(units)
    if len(distinct_units) == 1 or distinct_units == {"", "years"}:
        return np.array(values)
    if not distinct_units <= _YEARS_PER_UNIT.keys():
        examples = dict(zip(units, map(repr, cells), strict=True)).values()
        raise CohortError(
            f"The column '{name}' mixes units, as in {format_truncated_list(examples)}. Write it "
            "in one unit."
        )
    return np.array(values) * [_YEARS_PER_UNIT[unit] for unit in units]


def _find_grouped_cells(separator: str, cells: Iterable[str]) -> list[str]:
    """Return the cells that contain `separator`, if it could separate thousands in all of them."""
    matching_cells = [cell for cell in cells if separator in cell]
    pattern = re.compile(rf"-?[1-9]\d{{0,2}}[{separator}]\d{{3}}")
    return matching_cells if all(map(pattern.fullmatch, matching_cells)) else []


def _has_decimal_commas(table: pd.DataFrame) -> bool:
    return any(table[name].str.fullmatch(r"-?\d+,\d{1,2}").any() for name in table)


def find_ambiguous_number(cells: Iterable[str], table: pd.DataFrame) -> str:
    """Return a cell whose comma or point may be a decimal or thousands separator, or ''.

    Args:
        table: The cells' text table. Decimal commas in any of its columns make points ambiguous.
    """
    cells = list(cells)
    if commas := _find_grouped_cells(",", cells):
        return commas[0]
    if points := _find_grouped_cells(".", cells):
        # Three decimal places are common, so a point is ambiguous only with other evidence.
        largest = max(map(float, points))
        has_larger_integer = any(
            cell.isdigit() and int(cell) >= max(100, 5 * largest) for cell in cells
        )
        if has_larger_integer or _has_decimal_commas(table):
            return points[0]
    return ""


def _find_outlying_codes(distinct: np.ndarray) -> list[float]:
    """Return numbers such as 999 and -9 that lie far from the other sorted `distinct` values."""
    looks_like_code = np.array([bool(_MISSING_CODE.fullmatch(f"{value:g}")) for value in distinct])
    ordinary_values = distinct[~looks_like_code]
    if len(ordinary_values) < 2:
        return []
    low = ordinary_values[0]
    high = ordinary_values[-1]
    codes = []
    for value in distinct[looks_like_code]:
        is_far = value > high + (high - low) or value < low - (high - low)
        # Among few values, an ordinary number such as 77 may be an outlier by chance.
        is_far &= abs(value) > 100 or len(ordinary_values) >= 8 or high <= 10
        is_only_negative = value < 0 <= low and len(ordinary_values) > 2 and value != -high
        if is_far or (is_only_negative and value < -1):
            codes.append(float(value))
    return codes


def _is_signed_scale(negatives: np.ndarray, non_negatives: np.ndarray) -> bool:
    """Return whether a column's `negatives` continue its `non_negatives`. Both are sorted sets."""
    magnitudes = -negatives
    maximum = non_negatives[-1]
    if ((magnitudes > _MAX_SMALL_CODE) & (magnitudes <= 2 * maximum)).any():
        return True
    if negatives.tolist() == [-1] and len(non_negatives) > 6:
        return False  # a long scale would hardly end one step below zero
    steps_to_zero = np.diff([*negatives[-2:], non_negatives[0]])
    if (steps_to_zero == np.diff(non_negatives).min()).all():
        return True
    if len(negatives) == 1 and non_negatives[0] > 0:
        return False
    # Otherwise the values must be as dense below zero as above it, over a comparable range.
    mirrored_count = np.count_nonzero((non_negatives > 0) & (non_negatives <= magnitudes[0]))
    return bool(0 < mirrored_count <= len(negatives) and 1 <= maximum / magnitudes[0] <= 4)


def _find_missing_codes(name: str, values: np.ndarray) -> list[float]:
    """Return the `values` of column `name` that appear to be codes for a missing value."""
    distinct = np.unique(values)
    codes = _find_outlying_codes(distinct)
    distinct = np.setdiff1d(distinct, codes)
    negatives, non_negatives = distinct[distinct < 0], distinct[distinct >= 0]
    if not len(negatives) or len(non_negatives) < 2 or _is_derived(name):
        return codes
    is_signed = len(negatives) > _MAX_NEGATIVE_CODES or (negatives % 1).any()
    # UK Biobank reserves negative numbers for codes, even directly below a scale.
    if not is_signed and not _BIOBANK_FIELD.search(normalize_column_name(name)):
        is_signed = _is_signed_scale(negatives, non_negatives)
    return codes if is_signed else codes + negatives.tolist()


def _is_derived(name: str) -> bool:
    """Return whether column `name` denotes a difference or a transform, which may be negative."""
    return not _DERIVED_WORDS.isdisjoint(normalize_column_name(name).split("_"))


def _find_impossible_ages(name: str, values: np.ndarray, unit: str) -> list[float]:
    """Return the distinct `values` that cannot be ages, if column `name` holds ages."""
    words = set(normalize_column_name(name).split("_"))
    if not is_age_header(name) or _is_derived(name) or (values < 0).mean() > 0.25:
        return []
    in_years = (
        unit in ("", "years") and not words & _SUB_YEAR_UNIT_WORDS and np.median(values) < 100
    )
    impossible = (values < 0) | ((values > _MAX_AGE_YEARS) & in_years)
    if len(np.unique(values)) > 2 and values[values > 0].min() >= 5:
        impossible |= values == 0
    return np.unique(values[impossible]).tolist()


def require_no_missing_codes(
    name: str, values: np.ndarray, unit: str = "", allowed_values: Collection[float] | None = None
) -> None:
    """Raise CohortError if column `name` has likely missing-value codes or impossible ages.

    Args:
        unit: The unit of `values`, from `parse_quantity`.
        allowed_values: The numbers that a query compares the column with explicitly, which are
            exempt. None if the column is not read for a query.
    """
    suspects = {*_find_missing_codes(name, values), *_find_impossible_ages(name, values, unit)}
    if invalid_values := sorted(suspects - set(allowed_values or ())):
        codes = ",".join(f"{value:g}" for value in invalid_values[:8])
        if allowed_values is None:
            hint = f"use --set 'probe.verbatim={name}'"
        else:
            hint = f"compare with it explicitly, as in '... or {name} == {invalid_values[0]:g}'"
        raise CohortError(
            f"The column '{name}' holds {codes}, which looks like a code for missing or is an "
            f"impossible age. Write n/a in those cells, or use --set cohort.missing={codes}. "
            f"If it is a real value, {hint}."
        )
