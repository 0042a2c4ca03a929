"""Record a training table column's unit, classes and range, and read new columns against them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from gpuvae.cohort import numeric_parsing
from gpuvae.cohort.categories import get_class_indices
from gpuvae.cohort.table_reader import find_column, normalize_column_name
from gpuvae.cohort.variables import read_column
from gpuvae.config.recipe import ProbeSettings
from gpuvae.errors import CohortError, format_truncated_list

_YEARS_PER_UNIT = {"years": 1.0, "months": 1 / 12, "weeks": 7 / 365.25, "days": 1 / 365.25}
_RANGE_MARGIN = 0.1  # of the training range, on each side
_OTHER_UNIT_FACTOR = 4  # values this many times outside the range suggest another unit


@dataclass(frozen=True, eq=False)
class ColumnValues:
    """A column of a new table, in the training table's units or classes.

    Attributes:
        values: (n_rows,) float: the amount or the class index. NaN if the cell is missing or its
            class is unknown. An amount outside the training range is kept.
        rejection_reasons: For each row, why its class or amount is outside the contract, or "".
            A missing cell has none.
    """

    values: np.ndarray
    rejection_reasons: list[str]


def _read_unit(table: pd.DataFrame, column: str) -> str:
    """Return the unit of `read_column`'s amounts, from the cells or else the column's name."""
    units = {numeric_parsing.parse_quantity(cell)[1] for cell in table[column].dropna()} - {""}
    if units:
        return units.pop() if len(units) == 1 else "years"
    name_units = (
        numeric_parsing.parse_quantity(f"1 {word}")[1]
        for word in normalize_column_name(column).split("_")[1:]
    )
    return next((unit for unit in name_units if unit in _YEARS_PER_UNIT), "")


class ColumnContract(BaseModel):
    """One column as it was in training.

    Attributes:
        name: The column's name.
        classes: Its labels, or empty for an amount.
        unit: An amount's unit, or "" if the table stated none.
        value_range: An amount's minimum and maximum, or None if they were not recorded.
        is_open: Whether new data is expected to bring new classes, as it does new sites.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    classes: tuple[str, ...] = ()
    unit: str = ""
    value_range: tuple[float, float] | None = None
    is_open: bool = False

    @classmethod
    def fit(
        cls, table: pd.DataFrame, name: str, classes: Sequence[str], values: np.ndarray
    ) -> "ColumnContract":
        """Record the column `name` of a text `table`, which was read as `classes` or `values`."""
        if classes:
            return cls(name=name, classes=tuple(classes))
        unit = _read_unit(table, find_column(table, name) or name)
        return cls(name=name, unit=unit, value_range=(values.min(), values.max()))

    def read(self, table: pd.DataFrame, settings: ProbeSettings | None = None) -> ColumnValues:
        """Read this column from a text `table` whose `participant_id` is unique to each row.

        An absent column is missing in every row.

        Raises:
            CohortError: If the column's unit or numeric class codes differ from the training
                table's and no conversion is certain.
        """
        column = find_column(table, self.name)
        if column is None or not table[column].count():
            return ColumnValues(np.full(len(table), np.nan), [""] * len(table))
        is_class = bool(self.classes)
        parsed = read_column(table, column, settings, as_classes=is_class, as_measure=not is_class)
        if is_class:
            values = self._map_classes(parsed.classes)[parsed.values.astype(int)]
            is_rejected = np.isnan(values)
            reason = f"no training participant has this {self.name}"
        else:
            values = self._convert_amounts(parsed.values, _read_unit(table, column))
            is_rejected = ~self._is_in_range(values)
            reason = f"{self.name} is outside the training range, {self._describe_range()}"
        rows = pd.DataFrame({"value": values, "reason": np.where(is_rejected, reason, "")})
        rows = rows.set_axis(list(parsed.sample_ids)).reindex(table["participant_id"])
        return ColumnValues(rows["value"].to_numpy(float), rows["reason"].fillna("").tolist())

    def _map_classes(self, labels: Sequence[str]) -> np.ndarray:
        """Return the training class index of each of `labels`, or NaN for an unknown label."""
        indices = get_class_indices(labels, self.classes)
        are_codes = not np.isnan(
            [numeric_parsing.parse_number(c) for c in (*labels, *self.classes)]
        ).any()
        shared_indices = set(indices) - {None}
        # With 1/2 against 0/1, the shared code 1 may stand for either class.
        if (
            are_codes
            and not self.is_open
            and None in indices
            and len(shared_indices) < len(self.classes)
        ):
            raise CohortError(
                f"The column '{self.name}' has the codes {format_truncated_list(labels)}, and the "
                f"training table had {format_truncated_list(self.classes)}. Recode it as the "
                "training table was."
            )
        return np.array(indices, dtype=float)

    def _describe_range(self) -> str:
        low, high = self.value_range or (-np.inf, np.inf)
        return f"{low:g} to {high:g} {self.unit}".rstrip()

    def _is_in_range(self, values: np.ndarray) -> np.ndarray:
        low, high = self.value_range or (-np.inf, np.inf)
        margin = _RANGE_MARGIN * (high - low)
        return np.asarray((low - margin <= values) & (values <= high + margin))

    def _find_factor(self, values: np.ndarray, unit: str) -> float | None:
        """Return the factor from `unit` to the training unit, or None if it is uncertain."""
        if unit in ("", self.unit):
            return 1
        if unit not in _YEARS_PER_UNIT:
            return None if self.unit else 1
        if self.unit:
            is_time = self.unit in _YEARS_PER_UNIT
            return _YEARS_PER_UNIT[unit] / _YEARS_PER_UNIT[self.unit] if is_time else None
        # The training table stated no unit, so it was this one or years.
        factors = {1.0, _YEARS_PER_UNIT[unit]}
        if len(factors) > 1:
            factors = {f for f in factors if self._is_in_range(np.median(values) * f)}
        return factors.pop() if len(factors) == 1 else None

    def _suggests_other_unit(self, values: np.ndarray) -> bool:
        """Return whether the median of `values` is so far out of range that the unit may differ."""
        if self.value_range is None:
            return False
        low, high = self.value_range
        median = float(np.median(values))
        return median > _OTHER_UNIT_FACTOR * high > 0 or 0 < median < low / _OTHER_UNIT_FACTOR

    def _convert_amounts(self, values: np.ndarray, unit: str) -> np.ndarray:
        """Convert `values` from `unit` to the training unit. Raise `CohortError` if ambiguous."""
        factor = self._find_factor(values, unit)
        if factor is None or (not unit and self._suggests_other_unit(values)):
            training = self._describe_range() if self.value_range else "an unrecorded range"
            raise CohortError(
                f"The column '{self.name}' has values from {values.min():g} to {values.max():g}"
                f"{unit and ' '}{unit}, and the training table had {training}, so their units may "
                "differ. Write it as plain numbers in the training table's unit."
            )
        return values * factor
