"""Parse columns of the participants table into categorical or continuous variables."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gpuvae.cohort import numeric_parsing
from gpuvae.cohort.categories import (
    find_control_class,
    get_class_indices,
    merge_spellings,
    normalize_labels,
)
from gpuvae.cohort.roles import can_be_site, find_site_column, infer_role
from gpuvae.cohort.samples import (
    CONFLICT,
    build_visit_sample_table,
    get_participant_id,
    has_visit_indices,
    merge_visits,
)
from gpuvae.cohort.table_reader import find_column, normalize_column_name
from gpuvae.config.recipe import ProbeSettings, Recipe
from gpuvae.errors import CohortError, format_truncated_list, suggest_closest_match

MAX_CLASS_CODES = 6  # an integer column with at most this many values is categorical
MAX_CLASSES = 50
SORTS_LAST = "last"  # in probe.positive: the class that sorts last, unless one has this name

_NUMBERED_LEVEL = re.compile(r"(-?\d+)\s*[-=:.,)]\s*[^\W\d].*")  # as in 2 = moderate


@dataclass(frozen=True, eq=False)
class Variable:
    """A parsed column or scan measurement, for the samples that have a value."""

    name: str
    sample_ids: tuple[str, ...]  # participant ids, or with `by_visit` from `build_sample_ids`
    values: np.ndarray  # (n_samples,), float64: the value, or the index of the class
    classes: tuple[str, ...]  # empty for regression; of two, the positive one is last
    missing_count: int
    by_visit: bool = False

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {sample_id: index for index, sample_id in enumerate(self.sample_ids)}

    def get_indices(self, sample_ids: list[str]) -> list[int]:
        """Return the index in `values` of each of `sample_ids`. KeyError if one has no value."""
        return [self._index_by_id[sample_id] for sample_id in sample_ids]

    def get_values(self, sample_ids: list[str]) -> np.ndarray:
        """Return the value or class index of each of `sample_ids`, with shape (n_samples,)."""
        return self.values[self.get_indices(sample_ids)]

    def decode_values(self, values: np.ndarray) -> list[str | float]:
        """Convert class indices to class labels, or continuous `values` to floats."""
        return [self.classes[int(v)] if self.classes else float(v) for v in values]

    def format_summary(self) -> str:
        """Return one line with the class counts or the range, and the missing count."""
        if self.classes:
            counts = np.bincount(self.values.astype(int), minlength=len(self.classes))
            class_counts = format_truncated_list(
                f"{name} ({n})" for name, n in zip(self.classes, counts, strict=True)
            )
            positive = f"; positive: {self.classes[1]}" if len(self.classes) == 2 else ""
            description = f"{len(self.classes)} classes: {class_counts}{positive}"
            if len(self.classes) > 2:
                description += (
                    "; taken as unordered, unless probe.measures or probe.order names a scale"
                )
        else:
            description = f"regression, from {self.values.min():g} to {self.values.max():g}"
        visits = f"; one for each of {len(self.sample_ids):,} visits" if self.by_visit else ""
        return f"{description}{visits}; {self.missing_count} missing"


def _move_class_first(target: Variable, class_index: int) -> Variable:
    """Return `target` recoded so that the class at `class_index` comes first."""
    order = [class_index, *(code for code in range(len(target.classes)) if code != class_index)]
    values = np.argsort(order)[target.values.astype(int)] * 1.0
    return replace(target, values=values, classes=tuple(target.classes[code] for code in order))


def move_control_class_first(target: Variable) -> Variable:
    """Return `target` with its control class first, if exactly one label denotes controls."""
    index = find_control_class(target.classes)
    return target if index is None else _move_class_first(target, index)


def _move_positive_class_last(target: Variable, positive: Sequence[str]) -> Variable:
    """Reorder a binary `target` so that its positive class is last. Others are unchanged.

    The positive class is the first that `positive` names. Otherwise it is the non-control class, or
    the current last one if `positive` contains `SORTS_LAST`.
    """
    if len(target.classes) != 2:
        return target
    for class_index in get_class_indices(positive, target.classes):
        if class_index is not None:
            return _move_class_first(target, 1 - class_index)
    return target if SORTS_LAST in positive else move_control_class_first(target)


def require_column(table: pd.DataFrame, name: str, role: str) -> str:
    """Return the header of `table` that matches `name`, ignoring case and punctuation.

    Raises:
        CohortError: No column matches. `role`, such as 'target', names its use in the message.
    """
    if column := find_column(table, name):
        return column
    if len(table.columns) == 1:
        raise CohortError(
            f"The {role} '{name}' needs a participants table. Give one with --participants."
        )
    columns = table.columns[1:]
    raise CohortError(
        f"The {role} '{name}' is not a column of the participants table."
        f"{suggest_closest_match(name, columns)} Columns: {format_truncated_list(columns, 20)}."
    )


def _is_measure(name: str, cells: Sequence[str]) -> bool:
    """Return whether the cells are continuous values, and not class labels or class codes."""
    quantities = {cell: numeric_parsing.parse_quantity(cell) for cell in set(cells)}
    numeric_cells = [cell for cell in cells if not np.isnan(quantities[cell][0])]
    if 2 * len(numeric_cells) < len(cells):
        return False
    # Such as 1, 2 and 3, or the time points 0m and 6m.
    are_codes = all(
        numeric_parsing.parse_number(cell).is_integer() or quantities[cell][1] not in ("", "years")
        for cell in set(numeric_cells)
    )
    max_codes = 2 if numeric_parsing.is_age_header(name) else MAX_CLASS_CODES
    return not are_codes or len({quantities[cell] for cell in numeric_cells}) > max_codes


def _parse_numeric_cells(name: str, cells: list[str], table: pd.DataFrame) -> np.ndarray:
    """Parse the `cells` of column `name` as numbers in one unit, or raise CohortError."""
    cells = [level[1] if (level := _NUMBERED_LEVEL.fullmatch(cell)) else cell for cell in cells]
    if non_numeric := sorted(
        cell for cell in set(cells) if np.isnan(numeric_parsing.parse_quantity(cell)[0])
    ):
        raise CohortError(
            f"The column '{name}' is read as numbers, but also holds "
            f"{format_truncated_list(map(repr, non_numeric))}. Correct those cells, or write n/a "
            "in them. For an ordinal scale, list its labels in ascending order in probe.order."
        )
    if cell := numeric_parsing.find_ambiguous_number(cells, table):
        raise CohortError(
            f"In the column '{name}', the separator in '{cell}' may be for decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return numeric_parsing.convert_to_common_unit(name, cells)


def _contains_column(name: str, names: Iterable[str]) -> bool:
    return normalize_column_name(name) in map(normalize_column_name, names)


def read_column(
    table: pd.DataFrame,
    name: str,
    settings: ProbeSettings | None = None,
    *,
    as_classes: bool = False,
    as_measure: bool = False,
    allowed_values: Collection[float] | None = None,
) -> Variable:
    """Parse the column `name` of a text table whose first column is `participant_id`.

    The rows of one id are its visits. Their numbers are averaged, and different classes form a
    combined class.

    Args:
        settings: Its `order`, `measures` and `verbatim` affect the parsing.
        as_classes, as_measure: Force the type, which is otherwise inferred from the cells.
        allowed_values: Numbers that are known to be real values, and not codes for missing.

    Raises:
        CohortError: A cell is conflicting or unparsable, or looks like a code for missing.
    """
    settings = settings or ProbeSettings()
    present = table[table[name].notna()]
    sample_indices, ids = pd.factorize(present["participant_id"])
    sample_ids = tuple(ids)
    missing_count = table["participant_id"].nunique() - len(sample_ids)
    cells = present[name].tolist()
    if CONFLICT in cells:
        conflicting = present.loc[present[name] == CONFLICT, "participant_id"].map(
            get_participant_id
        )
        raise CohortError(
            f"The column '{name}' has conflicting values for "
            f"{format_truncated_list(conflicting.unique())}, and their scans' paths name none of "
            "the table's sessions. Select the scans' rows with --where."
        )
    as_classes |= not as_measure and can_be_site(name, infer_role(name, table[name])[0])
    ranks = {key: str(rank) for rank, key in enumerate(normalize_labels(settings.order))}
    if ranks and not as_classes and set(normalize_labels(cells)) <= ranks.keys():
        cells = [ranks[key] for key in normalize_labels(cells)]
        as_measure = True
    as_measure |= _contains_column(name, settings.measures)
    checks_codes = not as_classes and not _contains_column(name, settings.verbatim)
    if cells and not as_classes and (as_measure or _is_measure(name, cells)):
        numbers = _parse_numeric_cells(name, cells, table)
        if checks_codes:
            numeric_parsing.require_no_missing_codes(
                name, numbers, numeric_parsing.parse_quantity(cells[0])[1], allowed_values
            )
        # Average over visits, as a participant's scans are averaged.
        return Variable(
            name,
            sample_ids,
            np.bincount(sample_indices, numbers) / np.bincount(sample_indices),
            (),
            missing_count,
        )
    number_by_cell = {cell: numeric_parsing.parse_quantity(cell)[0] for cell in set(cells)}
    codes = np.array([number_by_cell[cell] for cell in cells])
    are_numeric = not np.isnan(codes).any()
    if cells and are_numeric and checks_codes:
        numeric_parsing.require_no_missing_codes(name, codes, allowed_values=allowed_values)
    labels: list[dict[str, None]] = [{} for _ in sample_ids]
    for index, label in zip(sample_indices, merge_spellings(cells), strict=True):
        labels[index][label] = None
    combinations = [tuple(participant_labels) for participant_labels in labels]

    def get_sort_key(combination: tuple[str, ...]) -> tuple[float, tuple[str, ...]]:
        return numeric_parsing.parse_quantity(combination[0])[0] if are_numeric else 0, combination

    ordered = sorted(set(combinations), key=get_sort_key)
    code_by_combination = {combination: float(code) for code, combination in enumerate(ordered)}
    values = np.array([code_by_combination[combination] for combination in combinations])
    return Variable(name, sample_ids, values, tuple(map(" and ".join, ordered)), missing_count)


def read_sites(table: pd.DataFrame, recipe: Recipe) -> Variable | None:
    """Return each participant's site, from `split.site` or else the inferred column, or None."""
    site_setting = recipe.split.site
    column = (
        require_column(table, site_setting, "site") if site_setting else find_site_column(table)
    )
    return read_column(table, column, as_classes=True) if column else None


def _find_changing_ids(table: pd.DataFrame, column: str) -> list[str]:
    """Return the participants whose cell in `column` differs between visits, or is partly NA."""
    keys = pd.Series(normalize_labels(table[column].fillna("").tolist()))
    counts = keys.groupby(table["participant_id"].to_numpy()).nunique()
    return counts.index[counts > 1].tolist()


def _select_sample_table(
    table: pd.DataFrame, column: str, scans: pd.DataFrame | None
) -> pd.DataFrame:
    """Return `table` itself, or one row per visit sample if `column` changes between visits."""
    if scans is not None and has_visit_indices(scans) and _find_changing_ids(table, column):
        return build_visit_sample_table(table, scans)
    return table


def read_target(
    table: pd.DataFrame,
    name: str,
    folds: int,
    settings: ProbeSettings | None = None,
    scans: pd.DataFrame | None = None,
) -> Variable:
    """Parse the column `name` as a prediction target, and validate it for cross-validation.

    Args:
        table: Text, with one row per participant and visit.
        folds: The number of folds, which sets the minimum participant counts.
        settings: Controls the parsing and the positive class.
        scans: The scan table. With it, a target that changes between visits has one sample per
            visit.

    Raises:
        CohortError: The column is absent, unparsable or constant, or has too many classes or too
            few participants.
    """
    column = require_column(table, name, "target")
    rows = _select_sample_table(table, column, scans)
    target = replace(read_column(rows, column, settings), name=name, by_visit=rows is not table)
    target = _move_positive_class_last(target, settings.positive if settings else ())
    labelled = list(
        zip(
            map(get_participant_id, target.sample_ids),
            target.decode_values(target.values),
            strict=True,
        )
    )
    if target.classes and (changing_ids := _find_changing_ids(rows.dropna(subset=column), column)):
        raise CohortError(
            f"The class in '{name}' changes between the scans of "
            f"{format_truncated_list(changing_ids)}, but this store does not record their visits. "
            "Prepare it again."
        )
    min_count = max(folds, 2)
    if len(set(target.values)) < 2:
        actual = (
            f"only the value {target.decode_values(target.values[:1])[0]}"
            if target.sample_ids
            else "none"
        )
        raise CohortError(f"The target '{name}' needs two or more values, and has {actual}.")
    if len(target.classes) > MAX_CLASSES:
        raise CohortError(
            f"The target '{name}' has {len(target.classes)} classes, past the limit of "
            f"{MAX_CLASSES}: {format_truncated_list(target.classes, 4)}. Is it the right column?"
        )
    counts = Counter(label for _, label in set(labelled))
    if small_classes := [
        f"'{label}' has {counts[label]}" for label in target.classes if counts[label] < min_count
    ]:
        raise CohortError(
            f"Each class of the target '{name}' needs at least {min_count} participants, one for "
            f"each fold: {format_truncated_list(small_classes)}. Merge classes, write n/a for "
            "those participants, or lower split.folds. If it is a scale, name it in "
            "probe.measures."
        )
    participant_count = len({participant_id for participant_id, _ in labelled})
    if participant_count < 2 * min_count:
        raise CohortError(
            f"The target '{name}' has a value for {participant_count} participants, and needs at "
            f"least {2 * min_count}. Add participants, or lower split.folds."
        )
    return target


def read_targets(table: pd.DataFrame, scans: pd.DataFrame, recipe: Recipe) -> tuple[Variable, ...]:
    """Return `read_target` for each of `probe.targets`, and validate `probe.positive`."""
    settings = recipe.probe
    names = dict.fromkeys(settings.targets)
    targets = tuple(read_target(table, name, recipe.split.folds, settings, scans) for name in names)
    pairs = [target.classes for target in targets if len(target.classes) == 2]
    for label in set(settings.positive) - {SORTS_LAST}:
        if not any(get_class_indices([label], pair) == [1] for pair in pairs):
            choices = (
                format_truncated_list(" or ".join(pair) for pair in pairs) or "none has two classes"
            )
            raise CohortError(
                f"--positive takes one class of a binary target ({choices}), but '{label}' is not "
                "one, or both classes of its target are given."
            )
    return targets


def parse_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the text `table` with its columns of plain numbers as numbers, and conflicts as NA."""
    table = table.replace(CONFLICT, pd.NA)
    columns = dict(table.items())
    for name in table.columns[1:]:
        cells = table[name].dropna()
        numbers = {cell: numeric_parsing.parse_number(cell) for cell in cells.unique()}
        if not np.isnan(list(numbers.values())).any() and not numeric_parsing.find_ambiguous_number(
            numbers, table
        ):
            values = [numbers[cell] for cell in cells]
            columns[name] = pd.Series(values, cells.index, "Float64").convert_dtypes()
    return pd.DataFrame(columns)


def build_participant_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each participant of the text `table`, with numbers as numbers."""
    return parse_numeric_columns(merge_visits(table))
