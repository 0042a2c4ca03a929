"""Read a participants table from delimited text or .xlsx, keeping every cell as text."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from gpuvae.errors import CohortError

MAX_TABLE_BYTES = 200_000_000
TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".xlsx")
_MISSING = re.compile(
    r"|n/?a|n\.a\.?|nan|null|<na>|#n/a|#(null|value|div/0|num|ref|spill|calc)!|#name\?|missing|unknown|disenrolled"
    r"|[-.?\u2013\u2014]+|-9{3,}([.,]0+)?",
    re.IGNORECASE,
)
_SNIFFED_LINES = 50
# For each separator of thousands, the numbers in which it cannot be a decimal mark.
_GROUPED_NUMBERS = {
    ",": re.compile(r"-?[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})"),
    ".": re.compile(r"-?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})"),
}
_NUMERIC_CELL = re.compile(r"-?[\d.,]+")


def normalize_column_name(column: object) -> str:
    """Return a column's name in lowercase, with spaces and punctuation replaced by `_`."""
    return re.sub(r"[\W_]+", "_", str(column).strip().lower()).strip("_")


def find_column(table: pd.DataFrame, *names: str) -> str | None:
    """Return the header for the first of `names` in `table`, ignoring case and punctuation.

    Returns None if the table has none of them.

    Raises:
        CohortError: Several headers match a name, and none matches exactly.
    """
    for name in names:
        matches = [
            column
            for column in table
            if normalize_column_name(column) == normalize_column_name(name)
        ]
        if name in matches or len(matches) == 1:
            return name if name in matches else str(matches[0])
        if matches:
            raise CohortError(f"The columns {matches} could each be '{name}'. Rename all but one.")
    return None


def _read_delimited_rows(path: Path) -> list[list[str]]:
    """Parse a delimited text file into rows, detecting its encoding and delimiter."""
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text:
        raise CohortError(f"{path} is not a text table. Save it as 'CSV UTF-8' or as .xlsx.")
    # The end of a table is free of titles, which would mislead the sniffer.
    sample = [line for line in text.splitlines() if line.strip()][-_SNIFFED_LINES:]
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", ","]  # a comma may be a decimal mark
    try:
        separator = sniffer.sniff("\n".join(sample[len(sample) // 2 :]), "\t;,|").delimiter
    except csv.Error:  # one column, or ragged rows
        separator = "," if path.suffix.lower() == ".csv" else "\t"
    return list(
        csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    )


def _read_raw_rows(path: Path) -> list[list[str]]:
    """Read the untrimmed rows of a text or .xlsx table, or raise CohortError."""
    try:
        size = path.stat().st_size
        if path.suffix.lower() == ".xlsx":
            with zipfile.ZipFile(path) as workbook:
                size = sum(part.file_size for part in workbook.infolist())
        if size > MAX_TABLE_BYTES:
            raise CohortError(
                f"{path} holds {size:,} bytes, past the limit of {MAX_TABLE_BYTES:,}. "
                "Keep only the columns that you need."
            )
        if path.suffix.lower() != ".xlsx":
            return _read_delimited_rows(path)
        sheet = pd.read_excel(path, header=None, dtype=str, keep_default_na=False)
        return [list(row) for row in sheet.fillna("").to_numpy()]  # error cells are NaN
    except (OSError, csv.Error, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise CohortError(f"{path}: cannot read this table ({error}).") from error


def clean_cell(cell: object) -> str | None:
    """Return `cell` as trimmed text, or None if it denotes a missing value, such as `n/a`."""
    is_integer = isinstance(cell, float) and cell.is_integer()
    text = "" if cell is None else f"{cell:.0f}" if is_integer else str(cell).strip()
    return None if _MISSING.fullmatch(text) else unicodedata.normalize("NFC", text)


def replace_missing_codes(
    row: Mapping[str, str | None], codes: Sequence[str], id_column: str
) -> dict[str, str | None]:
    """Return `row` with cells equal to one of `codes` set to None, except in `id_column`."""

    def normalize_cell(cell: str) -> str:
        return re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold())

    keys = set(map(normalize_cell, codes))
    return {
        n: None if c and n != id_column and normalize_cell(c) in keys else c for n, c in row.items()
    }


def _resolve_thousands(cells: pd.Series) -> pd.Series:
    """Rewrite `1,398` as `1398` if another of the `cells`, such as `1,450.25`, shows it is that."""
    distinct = set(cells.dropna())
    for separator, pattern in _GROUPED_NUMBERS.items():
        if any(map(pattern.fullmatch, distinct)):
            ambiguous = rf"^(-?[1-9]\d{{0,2}})[{separator}](\d{{3}})$"
            return cells.str.replace(ambiguous, r"\1\2", regex=True)
    return cells


def to_text_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with trimmed text cells, NA for missing values, and no empty rows."""
    cleaned = table.astype(object).map(clean_cell).astype("string").rename(columns=str)
    cleaned = cleaned.apply(_resolve_thousands)
    return cleaned.dropna(how="all").reset_index(drop=True)


def read_text_rows(path: Path) -> list[list[str]]:
    """Read a table file as rows of trimmed cells, skipping empty rows and `# ` comments."""
    rows = [[cell.strip() for cell in row] for row in _read_raw_rows(path)]
    return [row for row in rows if any(row) and not row[0].startswith("# ")]


def _is_spanning_header(rows: list[list[str]]) -> bool:
    """Return whether `rows[0]` only labels groups of the columns that `rows[1]` names."""
    if len(rows) < 3:
        return False
    upper, lower, record = rows[:3]
    unlabelled_count = sum(
        not label and bool(name) for label, name in zip(upper, lower, strict=False)
    )
    has_numbers = [any(map(_NUMERIC_CELL.fullmatch, row)) for row in (lower, record)]
    return unlabelled_count > 1 and has_numbers == [False, True]


def read_text_table(path: Path) -> pd.DataFrame:
    """Return the table at `path` as text, without the titles above its header.

    Raises:
        CohortError: The file is unreadable or has no rows, a row is longer than the header, or
            two columns have the same name.
    """
    rows = read_text_rows(path)
    cell_counts = [sum(map(bool, row)) for row in rows]
    # A title fills one cell, or far fewer than the rows below it.
    min_cell_count = max(min(2, max(cell_counts, default=0)), max(cell_counts, default=0) // 2)
    header_index = next(
        (index for index, count in enumerate(cell_counts) if count >= min_cell_count), len(rows)
    )
    header_index += _is_spanning_header(rows[header_index:])
    if len(rows) < header_index + 2:
        raise CohortError(
            f"{path}: expected a header and a row for each participant, found no rows."
        )
    header = rows[header_index]
    body = rows[header_index + 1 :]
    for row in body:
        if any(row[len(header) :]):
            raise CohortError(
                f"{path}: the row that starts with '{row[0]}' has {len(row)} cells, and the header "
                f"has {len(header)}. Put quotes around cells that hold the separator."
            )
    names = [name or f"column {index + 1}" for index, name in enumerate(header)]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise CohortError(f"{path}: more than one column is called {repeated}. Rename them.")
    padded = [(row + [""] * len(names))[: len(names)] for row in body if row != header]
    table = to_text_table(pd.DataFrame(padded, columns=names))
    return table[[new for new, old in zip(names, header, strict=True) if old or table[new].count()]]
