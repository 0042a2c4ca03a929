"""Match each visit, identified by the session in its scans' paths, to its table rows."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gpuvae.cohort.id_matching import normalize_id
from gpuvae.cohort.roles import is_session_header, split_header
from gpuvae.cohort.samples import CONFLICT
from gpuvae.cohort.table_reader import clean_cell, normalize_column_name, read_text_rows
from gpuvae.errors import CohortError, format_truncated_list

_PREFIX = re.compile(r"^(session|ses|visit|wave|timepoint|tp|v(?=_\d))_?(?=.)")
_REDCAP_ARM = re.compile(r"(?<=.)_?arm_\d+$")
_MONTH_ZERO = re.compile(r"bl|baseline")
_TIME_HEADER = re.compile(r"\b(wave|time ?point|tp|time|event|instance|follow ?up|visit|session)\b")

type Row = dict[str, str | None]


def normalize_session(label: str | None) -> str:
    """Return the key that spellings of one session share.

    `ses-01`, `1` and `Session 1` have one key. So do `baselineYear1Arm1` and `baseline_year_1`,
    and `bl` and `M00`.
    """
    key = _PREFIX.sub("", _REDCAP_ARM.sub("", normalize_id(label or "")))
    return "m_0" if _MONTH_ZERO.fullmatch(key) else key


def find_session_column(table: pd.DataFrame, id_column: str, labels: Collection[str]) -> str | None:
    """Return the column of `table` that holds the most of the paths' session `labels`, or None.

    A column that is not named as sessions qualifies only if ids repeat and it holds every label.
    Numbers may match by chance, so for numeric labels it must also be named as a time.
    """
    keys = set(map(normalize_session, labels))
    has_repeats = table[id_column].dropna().duplicated().any()
    are_words = not any(key.isdigit() for key in keys)
    match_counts = {}
    for name in map(str, table.columns.drop(id_column)):
        is_named = is_session_header(name)
        may_match = has_repeats and (are_words or _TIME_HEADER.search(split_header(name)))
        if is_named or (may_match and table[name].nunique() <= 10 * len(keys) + 100):
            count = len(keys.intersection(map(normalize_session, table[name].dropna().unique())))
            if count and (is_named or count == len(keys)):
                match_counts[name] = count, is_named
    return max(match_counts, key=match_counts.__getitem__, default=None)


@dataclass(frozen=True)
class Visit:
    """A participant's scans of one session, or all of their scans if the paths name no session."""

    participant_id: str
    session: str


def to_records(table: pd.DataFrame) -> list[Row]:
    """Convert a text table to one dict per row, with None for NA."""
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return [dict(zip(table.columns, row, strict=True)) for row in cells]


def _rows_by_session(
    visits: Collection[Visit], table: pd.DataFrame, id_column: str
) -> dict[Visit, list[Row]]:
    """Return each visit's rows: its session's, or all its participant's if no session matches."""
    participant_rows = defaultdict(list)
    for row in to_records(table):
        participant_rows[row[id_column]].append(row)
    rows = {visit: participant_rows[visit.participant_id] for visit in visits}
    column = find_session_column(table, id_column, {visit.session for visit in visits} - {""})
    if column is None:
        return rows

    def match_rows(visit: Visit) -> list[Row]:
        label = visit.session.removeprefix("ses-")
        key = normalize_session(visit.session)
        return (
            [row for row in rows[visit] if (row[column] or "").removeprefix("ses-") == label]
            or [row for row in rows[visit] if normalize_session(row[column]) == key]
            or [row for row in rows[visit] if not row[column]]
        )

    return rows | {visit: match_rows(visit) for visit in visits if visit.session}


def require_matched_sessions(
    rows: Mapping[Visit, list[Row]], selected_rows: Mapping[Visit, list[Row]]
) -> None:
    """Refuse a selection among a participant's rows that cannot select among their sessions.

    Args:
        rows, selected_rows: Each visit's rows, before and after `--where`.

    Raises:
        CohortError: The selected rows would label the scans of several sessions.
    """
    sessions = defaultdict(list)
    for visit, selected in selected_rows.items():
        if 0 < len(selected) < len(rows[visit]):
            sessions[visit.participant_id, repr(rows[visit])].append(visit.session)
    for (participant_id, _), labels in sessions.items():
        if len(labels) > 1:
            raise CohortError(
                f"--where selects among the rows of '{participant_id}', but no column of the table "
                f"holds the sessions of their scans: {format_truncated_list(sorted(labels))}. "
                "Select the same visit's scans with --session, or add a column session_id with "
                "those labels."
            )


def _read_sessions_file(participant_directory: Path) -> dict[str, Row]:
    """Read a participant's BIDS sub-*_sessions.tsv as rows by normalised session. {} if absent."""
    path = participant_directory / f"{participant_directory.name}_sessions.tsv"
    if not os.path.lexists(path):
        return {}
    header, *lines = read_text_rows(path) or [[]]
    if "session_id" not in header:
        raise CohortError(
            f"{path}: expected a column session_id, found {format_truncated_list(header)}. Add it."
        )
    rows = [dict(zip(header, map(clean_cell, line), strict=False)) for line in lines]
    return {normalize_session(row.get("session_id")): dict.fromkeys(header) | row for row in rows}


def match_rows_to_visits(
    scans: Mapping[Visit, Path], table: pd.DataFrame, id_column: str, prefer_table: bool
) -> dict[Visit, list[Row]]:
    """Return each visit's rows of `table`, merged with its row of BIDS's sub-*_sessions.tsv.

    Args:
        scans: The path of one scan of each visit.
        prefer_table: Whether `table` overrides the sessions file in columns that both have.
    """
    rows = _rows_by_session(scans, table, id_column)
    headers = {normalize_column_name(name): str(name) for name in table}
    sessions_by_directory: dict[Path, dict[str, Row]] = {}
    for visit, path in scans.items():
        directory = next((f for f in path.parents if f.name.startswith("sub-")), None)
        if directory is None or not visit.session:
            continue
        if directory not in sessions_by_directory:
            sessions_by_directory[directory] = _read_sessions_file(directory)
        sessions = sessions_by_directory[directory]
        # What changes between sessions is unknown for one that the file does not list.
        empty_row: Row = dict.fromkeys(next(iter(sessions.values()), {}))
        session_row = sessions.get(normalize_session(visit.session), empty_row)
        session_row = {
            headers.get(normalize_column_name(name), name): cell
            for name, cell in session_row.items()
        }
        session_row.pop(id_column, None)
        rows[visit] = [
            session_row | row if prefer_table else row | session_row for row in rows[visit]
        ]
    return rows


def _deduplicate_cells(cells: Iterable[str | None]) -> list[str]:
    """Return the non-empty `cells` without case-insensitive duplicates."""
    return list({cell.casefold(): cell for cell in cells if cell}.values())


def _merge_rows(participant_id: str, rows: list[Row]) -> Row:
    """Merge one visit's rows into one row.

    Rows of several events may differ in unused columns, whose cells become `CONFLICT`.

    Raises:
        CohortError: The rows differ, and have no session or event column.
    """
    if len(rows) == 1:
        return rows[0]
    has_events = any(map(is_session_header, rows[0]))
    merged: Row = {}
    for name in rows[0]:
        cells = _deduplicate_cells(row[name] for row in rows)
        if len(cells) > 1 and not has_events:
            raise CohortError(
                f"Participant '{participant_id}' has conflicting values in column '{name}': "
                f"{format_truncated_list(cells)}. Keep one row, add a session column, or select "
                "rows with --where."
            )
        merged[name] = CONFLICT if len(cells) > 1 else next(iter(cells), None)
    return merged


def build_visit_table(
    rows: Mapping[Visit, list[Row]], id_column: str
) -> tuple[pd.DataFrame, dict[Visit, int]]:
    """Return a text table with a row for each visit, and each visit's index for its participant."""
    visits = sorted(rows, key=lambda visit: (visit.participant_id, visit.session))
    table = pd.DataFrame([_merge_rows(visit.participant_id, rows[visit]) for visit in visits])
    table = table.drop(columns=[id_column, "participant_id"], errors="ignore")
    table.insert(0, "participant_id", [visit.participant_id for visit in visits])
    indices = table.groupby("participant_id").cumcount().tolist()
    return table.astype("string"), dict(zip(visits, indices, strict=True))
