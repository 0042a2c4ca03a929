"""Resolve scans that the caller lists in memory: a DataFrame with a `path` column, or paths."""

import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

import pandas as pd

from gpuvae.cohort.table_reader import find_column, to_text_table
from gpuvae.errors import CohortError
from gpuvae.io import PathLike

type ScanSource = PathLike | pd.DataFrame | Iterable[PathLike]


def _resolve_path(cell: object) -> str | None:
    """Return `cell` as an absolute path, or None if it is empty or NA."""
    if isinstance(cell, str | os.PathLike):
        return str(Path(cell).expanduser().absolute()) if str(cell) else None
    if pd.api.types.is_scalar(cell) and pd.isna([cell])[0]:
        return None
    raise CohortError(f"data must list the scans' paths; got a {type(cell).__name__} among them.")


def resolve_source(data: ScanSource) -> tuple[Path, pd.DataFrame | None]:
    """Return the absolute path of `data`, or for a listing, its scans' root and a text table.

    A listing's relative paths start at the working directory. Its root is their common directory,
    above any `sub-*`, so that a BIDS dataset's sidecars apply.

    Raises:
        CohortError: If a listing has no `path` column, no path, or an item that is not a path.
    """
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser().absolute(), None
    if not isinstance(data, Iterable):
        raise CohortError(
            f"data must be a path, a list of paths or a DataFrame; got a {type(data).__name__}."
        )
    rows = data if isinstance(data, pd.DataFrame) else pd.DataFrame({"path": list(data)})
    rows = rows.reset_index(drop=not any(rows.index.names)).rename(columns=str)
    column = find_column(rows, "path")
    if column is None:
        raise CohortError(
            "The DataFrame has no `path` column. Add one, or pass the directory of scans as `data` "
            "and this table as `participants`."
        )
    paths = [_resolve_path(cell) for cell in rows[column]]
    if not any(paths):
        raise CohortError("data lists no scan.")
    common = Path(os.path.commonpath([Path(path).parent for path in paths if path]))
    root = Path(*takewhile(lambda part: not part.startswith("sub-"), common.parts))
    return root, to_text_table(rows.assign(**{column: pd.Series(paths)}))
