"""Find the participants who must share a fold: relatives, and one brain under several ids."""

import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from gpuvae.cohort import numeric_parsing
from gpuvae.cohort.categories import normalize_labels
from gpuvae.cohort.roles import split_header
from gpuvae.cohort.samples import CONFLICT

_ID_SUFFIX = r"( ?(id|key|code|no|nr|num|number|label|name))?"
_PARTICIPANT_HEADER = re.compile(
    rf"(src |orig |original )?(subject|subj|sub|participant|person|patient|individual){_ID_SUFFIX}"
    r"|rid|ptid|eid|guid|mrn"
)
_FAMILY_HEADER = re.compile(
    rf"fid|(rel )?(fam|family|household|pedigree|twin|twin ?pair|pair|sibship|litter){_ID_SUFFIX}"
)
_ID_HEADER = re.compile(r".*\b(id|uid|guid|identifier)\b.*|(mother|father|mat|pat|case)id")
_DATE_OR_TIME = re.compile(r".*(\d{1,4}[-/. ](\d{1,2}|[a-z]{3})[-/. ]\d{1,4}|\d:\d\d).*")
_NOT_AN_ID_HEADER = re.compile(r"\b(date|time|year|zip|postcode|icd)\b")
_NO_GROUP = re.compile(r"0|-\d+|none|no|singleton|unrelated")
_MAX_MEAN_GROUP_SIZE = 10
_MIN_UNNAMED_GROUP_COUNT = 8
_MAX_GROUP_FRACTION = 0.25  # of the participants; a larger set with one value is a category
_MIN_EXCESS_REPEATS = 5


def _read_memberships(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the distinct pairs of `participant_id` and normalised cell, as `key`."""
    cells = table[column].dropna().loc[lambda cells: cells != CONFLICT]
    codes, distinct = pd.factorize(cells)
    keys = np.array(normalize_labels(distinct.tolist()), dtype=object)[codes]
    ids = table["participant_id"][table[column].isin(distinct)]
    return pd.DataFrame({"participant_id": ids, "key": keys}).drop_duplicates()


def _list_members(memberships: pd.DataFrame) -> list[list[str]]:
    """Return the participant ids of each distinct `key` in `memberships`."""
    ids = memberships["participant_id"].to_numpy()
    return [ids[rows].tolist() for rows in memberships.groupby("key").indices.values()]


def _are_numeric_ids(values: np.ndarray, sizes: np.ndarray) -> bool:
    """Return whether integers repeat in a way that a measured quantity would not."""
    if (values % 1).any():
        return False
    if sizes.min() == sizes.max():
        return True
    # A quantity takes two adjacent values about as often as it takes one value twice.
    order = np.argsort(values)
    steps = np.diff(values[order].clip(-(2**62), 2**62).astype(np.int64))
    adjacent_pairs = (sizes[order][1:] * sizes[order][:-1])[steps == np.gcd.reduce(steps)].sum()
    equal_pairs = (sizes * (sizes - 1) // 2).sum()
    is_long = (
        values.min() >= 1000 and len(str(int(values.max()))) <= len(str(int(values.min()))) + 1
    )
    return bool(is_long and equal_pairs >= _MIN_EXCESS_REPEATS * max(adjacent_pairs, 1))


def _has_id_values(sizes: pd.Series) -> bool:
    """Return whether the distinct cells, which index the participant counts `sizes`, are ids."""
    keys = sizes.index.tolist()
    if len(keys) < _MIN_UNNAMED_GROUP_COUNT or any(map(_DATE_OR_TIME.fullmatch, keys)):
        return False
    values = np.array([numeric_parsing.parse_number(key) for key in keys])
    if np.isfinite(values).all():
        return _are_numeric_ids(values, sizes.to_numpy())
    if 2 * sum(np.isfinite(numeric_parsing.parse_quantity(key)[0]) for key in keys) > len(keys):
        return False
    are_codes = all(re.fullmatch(r"\S*\d\S*", key) for key in keys)
    # Categories written in words have a few common values and many rare ones.
    return are_codes or bool(sizes.max() <= 2 * sizes.median())


def is_id_header(name: str) -> bool:
    """Return whether the header `name` says that its column holds identifiers."""
    words = split_header(name)
    return any(p.fullmatch(words) for p in (_PARTICIPANT_HEADER, _FAMILY_HEADER, _ID_HEADER))


def list_column_groups(table: pd.DataFrame, column: str) -> list[list[str]]:
    """Return the ids of the participants who share each value of `column`."""
    return _list_members(_read_memberships(table, column))


def _infer_column_groups(table: pd.DataFrame, column: str) -> list[list[str]]:
    """Return the ids that share each repeated value of `column`, if it is id-like, else `[]`.

    Args:
        table: Text, with `participant_id`. The rows of one participant are not repeats.
        column: A header of `table`.
    """
    words = split_header(column)
    if table[column].str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any() and not is_id_header(column):
        return []  # a quick exit for the measures that fill a wide table
    memberships = _read_memberships(table, column)
    sizes = memberships["key"].value_counts()
    if len(sizes) <= 2 or sizes.max() < 2 or _NOT_AN_ID_HEADER.search(words):
        return []
    if not _PARTICIPANT_HEADER.fullmatch(words):
        # A column called family may hold a family history, and one called group_id a diagnosis.
        if sizes.mean() >= _MAX_MEAN_GROUP_SIZE:
            return []
        if not _FAMILY_HEADER.fullmatch(words):
            if sizes.max() > max(2, _MAX_GROUP_FRACTION * sizes.sum()):
                sizes = sizes[[not _NO_GROUP.fullmatch(key) for key in sizes.index]]
            if sizes.max() > max(2, _MAX_GROUP_FRACTION * table["participant_id"].nunique()):
                return []
            if not is_id_header(column) and not _has_id_values(sizes):
                return []
    # Pedigrees write 0 for an unknown relative. As a real id, it is no more common than the others.
    is_placeholder = sizes.index.str.fullmatch(_NO_GROUP.pattern)
    max_size = max(sizes[~is_placeholder], default=0)
    repeated = sizes.index[(sizes > 1) & (sizes <= 2 * max_size)]
    return _list_members(memberships[memberships["key"].isin(repeated)])


def infer_groups(table: pd.DataFrame, columns: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each id-like one of `columns`, return the participant ids that share each of its values.

    Two columns that cross, as a design's factors do, would chain most participants into one group.
    So a column that is not named as participants or families is dropped if it does that.
    """

    def is_group_header(name: str) -> bool:
        return any(p.fullmatch(split_header(name)) for p in (_PARTICIPANT_HEADER, _FAMILY_HEADER))

    groups: dict[str, list[list[str]]] = {}
    for name in sorted(
        columns, key=lambda name: (not is_group_header(name), not is_id_header(name))
    ):
        if not (sets := _infer_column_groups(table, name)):
            continue
        if groups and not is_group_header(name):
            linked_sets = itertools.chain(sets, *groups.values())
            sizes = np.bincount(list(assign_groups(table["participant_id"], linked_sets).values()))
            if sizes.max() > _MAX_GROUP_FRACTION * sizes.sum():
                continue
        groups[name] = sets
    return groups


def assign_groups(
    participant_ids: Iterable[str], linked_sets: Iterable[Sequence[str]]
) -> dict[str, int]:
    """Number the participants so that those linked by any chain of `linked_sets` share a number."""
    index = {name: position for position, name in enumerate(sorted(set(participant_ids)))}
    parents = list(range(len(index)))  # a disjoint-set forest, rooted at each set's lowest index

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for members in linked_sets:
        roots = sorted({find_root(index[name]) for name in members})
        for root in roots:
            parents[root] = roots[0]
    labels = pd.factorize(np.array(list(map(find_root, index.values()))))[0]
    return dict(zip(index, labels.tolist(), strict=True))
