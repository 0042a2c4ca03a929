"""Build sample ids and tables. A sample has one label: a participant, or one of their visits."""

import numpy as np
import pandas as pd

from gpuvae.cohort import numeric_parsing
from gpuvae.cohort.categories import normalize_labels

# The cell of a visit that matches several rows with different values. No table can contain NUL.
CONFLICT = "\0conflicting rows"
_SEPARATOR = "\x1f"


def get_participant_id(sample_id: str) -> str:
    """Return the id of the participant that `sample_id` belongs to."""
    return sample_id.partition(_SEPARATOR)[0]


def build_sample_ids(scans: pd.DataFrame, by_visit: bool) -> list[str]:
    """Return each scan's sample id: its participant id, plus its visit index if `by_visit`.

    Args:
        scans: The scan table, with the columns `person` (the participant id) and `visit`.
    """
    if not by_visit:
        return scans["person"].tolist()
    return [f"{p}{_SEPARATOR}{v}" for p, v in zip(scans["person"], scans["visit"], strict=True)]


def has_visit_indices(scans: pd.DataFrame) -> bool:
    """Return whether every row of the scan table has a visit index."""
    return bool(scans["visit"].notna().all())


def build_visit_sample_table(table: pd.DataFrame, scans: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the visits in `scans`, with their sample ids as `participant_id`.

    Args:
        table: Text. A participant's rows are their visits 0, 1, ... in order.
        scans: Has the columns `person` and `visit`.
    """
    visits = scans.drop_duplicates(["person", "visit"])
    ids = table["participant_id"]
    if not has_visit_indices(scans):
        rows = merge_visits(table).set_index("participant_id").loc[visits["person"]]
    else:
        rows = table.set_index([ids.to_numpy(), ids.groupby(ids).cumcount().to_numpy()])
        rows = rows.loc[pd.MultiIndex.from_frame(visits[["person", "visit"]])]
    rows = rows.reset_index(drop=True).assign(
        participant_id=build_sample_ids(visits, by_visit=True)
    )
    return rows[table.columns]


def _merge_cells(cells: list[str]) -> str | None:
    """Return the cells' common value, else their mean if they are numeric, else None."""
    if len(set(normalize_labels(cells))) == 1:
        return cells[0]
    mean = np.mean([numeric_parsing.parse_number(cell) for cell in cells])
    return None if np.isnan(mean) else f"{mean:.15g}"


def merge_visits(table: pd.DataFrame) -> pd.DataFrame:
    """Return a text table with one row for each participant.

    A cell that differs between visits becomes their mean if it is numeric, and otherwise NA.
    """
    if table["participant_id"].is_unique:
        return table
    participants = table.groupby("participant_id", sort=False)
    merged = participants.first()
    for name, counts in participants.nunique().items():
        varying = table[table["participant_id"].isin(counts.index[counts > 1])].dropna(
            subset=[name]
        )
        cells = varying.groupby("participant_id")[str(name)].agg(list)
        merged.loc[cells.index, name] = [_merge_cells(values) for values in cells]
    return merged.reset_index()


def build_id_columns(sample_ids: list[str], scans: pd.DataFrame) -> list[dict[str, str]]:
    """Return the `participant_id` of each sample, and its `session` if the sample is a visit."""
    sessions = dict(zip(build_sample_ids(scans, by_visit=True), scans["session"], strict=True))
    return [
        {"participant_id": get_participant_id(sample_id)}
        | ({"session": sessions[sample_id]} if sample_id in sessions else {})
        for sample_id in sample_ids
    ]
