"""Read and write TSV files, escaping text that a spreadsheet would run as a formula."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from gpuvae.io.atomic_write import build_corruption_error, write_text


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a non-numeric string that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and pd.isna(pd.to_numeric(str(cell), errors="coerce")) else cell


def format_tsv(table: pd.DataFrame) -> str:
    """Return `table` as BIDS-style TSV text, with formula-like cells escaped."""
    table = table.copy()
    for column in table.select_dtypes(bool):
        table[column] = table[column].map({True: "true", False: "false"})
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].map(_escape_formula)
    table.columns = pd.Index(map(_escape_formula, table.columns))
    return table.to_csv(sep="\t", index=False, na_rep="n/a", lineterminator="\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` atomically as BIDS-style TSV, with formula-like cells escaped."""
    write_text(path, format_tsv(table))


def read_tsv(path: Path, text_columns: Iterable[str]) -> pd.DataFrame:
    """Read a table that `write_table` wrote, with `text_columns` as unescaped strings."""
    try:
        table = pd.read_csv(
            path,
            sep="\t",
            dtype=dict.fromkeys(text_columns, str),
            na_values="n/a",
            keep_default_na=False,
        )
    except (OSError, ValueError) as error:
        raise build_corruption_error(path, error) from error
    for column in table.columns.intersection(list(text_columns)):
        table[column] = table[column].str.replace(r"^'(?=[-=+@])", "", regex=True)
    return table
