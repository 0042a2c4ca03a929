"""Find id columns, normalise participant ids, and match each scan's path to one id."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gpuvae.cohort.paths import CandidateFile, Span, remove_session_and_run
from gpuvae.cohort.table_reader import find_column, normalize_column_name, read_text_rows
from gpuvae.errors import CohortError, format_truncated_list, suggest_closest_match

_ID_HEADER = re.compile(
    r"^(e?id|(participant|subject|subj|sub|person|patient|scan|scandir|file|src_subject|anonymized"
    r"|record)(_?(id|key|code|no|number))?)$"
)
_SUBJECT_PREFIX = re.compile(r"sub(ject|j)?[-_ ]?(?=\d)|sub[-_]")
_BIDS_LABEL = re.compile(r"sub-[^_./\s]+")
_STUDY_PREFIX = re.compile(r"sub-[A-Za-z]+(?=\d+[A-Za-z]+\d)")
_WORD = re.compile(r"[^\W_]+")
_MAX_ID_WORDS = 5
_LETTERS_THEN_DIGITS = re.compile(r"([^\W\d_]+)(\d+)")
# File name prefixes of SPM and CAT12. The digit of a normalised map is its tissue class.
TISSUE_PREFIX = re.compile(r"(?:s\d*)*(?:m0?)?[wr]{1,2}[cp][0-6]")
_STEP_PREFIX = re.compile(r"(?:s\d*|m0?|[wrauf]|[cp][0-6]){1,6}")
# Numbers that index files or denote a modality. Sessions and runs are parsed separately.
_COUNTER = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:echo|res|vol|volume|frame|cope|varcope|[tzf]stat|pe|pb|pve|seg|mni"
    r"|dr_stage\d_subject|dr_stage)[-_]?\d+|(?:beta|con|ess|spm[tf])_\d{4}|t[12])(?![A-Za-z0-9])",
    re.IGNORECASE,
)
_AMBIGUOUS_ID_HINT = (
    "Show where the id is, as in --pattern 'smwc1{id}.nii', or list the scans in a table with a "
    "`path` column."
)


@functools.lru_cache(maxsize=1024)  # consecutive lookups normalise the same label
def _normalize_words(label: str) -> str:
    """Return the lowercase words of an id joined by `_`, without `sub-` or leading zeros."""
    label = re.sub(r"^(\d+)\.0+$", r"\1", label.strip().lower().lstrip("'"))
    prefix = _SUBJECT_PREFIX.match(label)
    words = re.findall(r"\d+|[^\W\d_]+", label[prefix.end() if prefix else 0 :])
    return "_".join(word.lstrip("0") or "0" for word in words)


def normalize_id(label: str) -> str:
    """Return a comparison key for an id, ignoring `sub-`, case, punctuation and leading zeros.

    `NDAR_INV7` equals `NDARINV7`. Separators between numbers are kept, because `12_3` and `1_23`
    are different ids.
    """
    return re.sub(r"(?<=\D)_(?=\D)", "", _normalize_words(label))


def _remove_prefix(label: str) -> str:
    return label.removeprefix("sub-")


def _to_bids_label(label: str) -> str:
    """Return the `sub-` label that a BIDS converter makes by deleting an id's punctuation."""
    return "sub-" + re.sub(r"[\W_]", "", _remove_prefix(label)).lower()


# The key functions for a table's id and for a label to look up, from the strictest.
_KEY_FUNCTIONS: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
    (str, str),
    (_remove_prefix, _remove_prefix),
    (_normalize_words, _normalize_words),
    (normalize_id, normalize_id),
    (_to_bids_label, str.lower),
]


class IdIndex:
    """Looks up ids by label: exactly if possible, else by a normalised key that is unique."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._indexes: list[dict[str, set[str]]] = [defaultdict(set) for _ in _KEY_FUNCTIONS]
        for name in ids:
            for (get_key, _), index in zip(_KEY_FUNCTIONS, self._indexes, strict=True):
                index[get_key(name)].add(name)

    def get(self, label: str) -> str | None:
        """Return the id that `label` matches, or None if it matches none or several."""
        for (_, get_key), index in zip(_KEY_FUNCTIONS, self._indexes, strict=True):
            if matches := index.get(get_key(label)):
                return next(iter(matches)) if len(matches) == 1 else None
        return None


def match_ids(labels: Iterable[str], ids: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to the one of `ids` that it matches, omitting unmatched labels."""
    index = IdIndex(ids)
    return {label: name for label in labels if (name := index.get(label))}


def find_id_columns(table: pd.DataFrame, id_column: str) -> list[str]:
    """Return `[id_column]` if given, else `participant_id`, else all columns named like ids.

    Raises:
        CohortError: `table` has no column `id_column`.
    """
    column = find_column(table, id_column or "participant_id")
    if id_column and not column:
        raise CohortError(
            "The table has no column "
            f"'{id_column}'.{suggest_closest_match(id_column, table.columns)} "
            f"Columns: {format_truncated_list(table.columns, 20)}."
        )
    return (
        [column]
        if column
        else [str(c) for c in table if _ID_HEADER.search(normalize_column_name(c))]
    )


def read_ids(path: Path) -> list[str]:
    """Read participant ids from a file: a plain list, or a table with an id column."""
    rows = read_text_rows(path)
    header = (
        [bool(_ID_HEADER.search(normalize_column_name(cell))) for cell in rows[0]] if rows else []
    )
    if any(header):
        return [cell for row in rows[1:] for cell in row[header.index(True) :][:1] if cell]
    return [cell for row in rows for cell in row if cell]


@dataclass(frozen=True, eq=False)
class MatchedFile:
    """A file, its participant id (None if unmatched), and the id's spans in its relative stem."""

    file: CandidateFile
    participant_id: str | None  # as the table spells it
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class _IdCandidate:
    """A substring of a path that could be an id."""

    span: Span
    word: str  # the complete words that contain the span
    position_from_end: int = 0  # in words
    is_alternative: bool = False  # can make a longer match ambiguous, but never matches alone


def _find_common_prefix(texts: set[str]) -> str:
    """Return the longest string that all `texts` start with."""
    prefix = min(texts)
    while not max(texts).startswith(prefix):
        prefix = prefix[:-1]
    return prefix


def _count_ambiguous_digits(files: Sequence[CandidateFile]) -> dict[str, int]:
    """Map each letter prefix of numbers to how many leading digits may belong to the prefix.

    In `c1042`, the `1` may be SPM's tissue class and not a part of the id.
    """
    numbers = defaultdict(set)
    for file in files:
        for word in _WORD.findall(file.relative_stem):
            if match := _LETTERS_THEN_DIGITS.fullmatch(word):
                numbers[match[1]].add(match[2])
    digit_counts = {}
    for letters, suffixes in numbers.items():
        common_digits = _find_common_prefix(suffixes) if len(suffixes) > 1 else ""
        may_be_tissue = letters in ("c", "p") and all(re.match(r"[1-3]\d", n) for n in suffixes)
        digit_counts[letters] = max(
            len(common_digits) if common_digits.strip("0") else 0, int(may_be_tissue)
        )
    return digit_counts


def _find_id_offsets(word: str, digit_counts: dict[str, int]) -> Iterator[tuple[int, bool]]:
    """Yield (offset, is_alternative) for each position in `word` at which an id may begin."""
    yield 0, False
    tissue = TISSUE_PREFIX.match(word)
    min_offset = tissue.end() if tissue else 1
    match = _LETTERS_THEN_DIGITS.fullmatch(word, min_offset if tissue else 0)
    for offset in range(min_offset, len(word)):
        within_number = word[offset - 1 : offset + 1].isdigit()
        if (tissue and offset == min_offset) or (
            _STEP_PREFIX.fullmatch(word, 0, offset) and not within_number
        ):
            yield offset, False
    if match:
        yield match.start(2), False
        yield from ((match.start(2) + 1 + n, True) for n in range(digit_counts.get(match[1], 0)))


def _find_study_prefix(files: Sequence[CandidateFile]) -> str:
    """Return the text before a compound id in every label, as `sub-ADNI` in `sub-ADNI002S0295`.

    Returns '' if the labels have no such text in common. A plain number after letters does not
    count, because it could equal an unrelated id by chance.
    """
    labels = (label for file in files for label in _BIDS_LABEL.findall(file.relative_stem))
    prefixes = {match[0] if (match := _STUDY_PREFIX.match(label)) else "" for label in labels}
    return prefixes.pop() if len(prefixes) == 1 else ""


def _find_id_candidates(
    file: CandidateFile, digit_counts: dict[str, int], study_prefix: str = ""
) -> list[_IdCandidate]:
    """Return every substring of the file's relative stem that could be a participant id."""
    text = file.relative_stem
    if "id" in file.field_spans:
        label = text[slice(*file.field_spans["id"][0])]
        occurrences = re.finditer(rf"(?<![^\W_]){re.escape(label)}(?![^\W_])", text)
        spans = {match.span() for match in occurrences}.difference(file.session_and_run_spans) | {
            *file.field_spans["id"]
        }
        return [_IdCandidate(span, label) for span in spans]
    word_spans = [match.span() for match in _WORD.finditer(text)]
    offsets = {0, len(study_prefix)}
    label_starts = [
        match.start() + offset for match in _BIDS_LABEL.finditer(text) for offset in offsets
    ]
    counter_spans = file.session_and_run_spans + [match.span() for match in _COUNTER.finditer(text)]
    candidates = []
    for index, (start, stop) in enumerate(word_spans):
        if label_starts:
            starts = [(label - start, False) for label in label_starts if start <= label < stop]
        else:
            starts = list(_find_id_offsets(text[start:stop], digit_counts))
        for offset, is_alternative in starts:
            for _, end in word_spans[index : index + _MAX_ID_WORDS]:
                if "/" in text[start:end]:
                    break
                if label_starts and text.startswith("+", end):  # BIDS labels may contain a plus
                    continue
                is_counter = any(
                    first <= start + offset and end <= last for first, last in counter_spans
                )
                if start + offset < end and not (
                    is_counter and text[start + offset : end].isdigit()
                ):
                    candidates.append(
                        _IdCandidate(
                            (start + offset, end),
                            text[start:end],
                            len(word_spans) - index,
                            is_alternative,
                        )
                    )
    return candidates


def _match_candidates(
    file: CandidateFile, candidates: list[_IdCandidate], index: IdIndex
) -> dict[_IdCandidate, str]:
    """Map the `candidates` that match an id to that id, except those inside a longer match."""
    matches = {
        candidate: name
        for candidate in candidates
        if (name := index.get(file.relative_stem[slice(*candidate.span)]))
    }

    if all(candidate.is_alternative for candidate in matches):
        return {}

    def is_nested(candidate: _IdCandidate) -> bool:
        start, stop = candidate.span
        return any(
            other.span != candidate.span and other.span[0] <= start and stop <= other.span[1]
            for other in matches
        )

    return {
        candidate: name
        for candidate, name in matches.items()
        if candidate.is_alternative or not is_nested(candidate)
    }


def _match_files_to_ids(
    files: Sequence[CandidateFile], candidates: list[list[_IdCandidate]], ids: pd.Series
) -> list[MatchedFile]:
    """Match each file to one of `ids`, or to None, given each file's id `candidates`.

    Raises:
        CohortError: A path matches several ids.
    """
    index = IdIndex(ids.dropna())
    matches_by_file = [
        _match_candidates(file, items, index) for file, items in zip(files, candidates, strict=True)
    ]
    word_sets = [
        {(candidate.word, candidate.position_from_end) for candidate in items}
        for items in matches_by_file
        if items
    ]
    # A word that occurs in every path, such as the 1 of rest_1, cannot identify a participant.
    constant_words = set.intersection(*word_sets) if word_sets else set()
    if all(items == constant_words for items in word_sets):
        constant_words = set()
    matched_files = []
    for file, matches in zip(files, matches_by_file, strict=True):
        informative = {
            candidate: name
            for candidate, name in matches.items()
            if (candidate.word, candidate.position_from_end) not in constant_words
        }
        matched_ids = sorted(set(informative.values()))
        if len(matched_ids) > 1:
            raise CohortError(
                f"{file.path}: its path matches the table's ids in more than one way, as "
                f"{format_truncated_list(map(repr, matched_ids))}. {_AMBIGUOUS_ID_HINT}"
            )
        spans = {candidate.span for candidate in informative}
        matched_files.append(
            MatchedFile(file, matched_ids[0] if matched_ids else None, tuple(sorted(spans)))
        )
    return matched_files


def _count_matched(matches: list[MatchedFile]) -> int:
    return sum(match.participant_id is not None for match in matches)


def _require_consistent_matches(
    matches_by_column: dict[str, list[MatchedFile]], best_column: str, table: pd.DataFrame
) -> None:
    """Raise CohortError if two id columns match one file to different rows of `table`."""
    for column, matches in matches_by_column.items():
        id_pairs = set(zip(table[best_column], table[column], strict=True))
        for best_match, match in zip(matches_by_column[best_column], matches, strict=True):
            if (
                best_match.participant_id
                and match.participant_id
                and (best_match.participant_id, match.participant_id) not in id_pairs
            ):
                raise CohortError(
                    f"The file names match the ids in two ways (columns '{best_column}' and "
                    f"'{column}'). "
                    "Select a column with --id-column, or list the scans in a table with a `path` "
                    "column."
                )


def _match_other_columns(
    files: Sequence[CandidateFile],
    candidates: list[list[_IdCandidate]],
    table: pd.DataFrame,
    columns: list[str],
) -> dict[str, list[MatchedFile]]:
    """Return the matches of each of `columns` that could hold the ids although not named so.

    Such a column may match by chance, so it must match most files. It may repeat its values, as in
    a table of visits, only if it is the first column or corresponds one to one with that.

    Raises:
        CohortError: No column qualifies, and one matches some path in several ways.
    """
    matches_by_column = {}
    errors = []
    for column in columns:
        pairs = table[[table.columns[0], column]].dropna().drop_duplicates()
        is_alias = all(values.is_unique for _, values in pairs.items())
        if is_alias or table[column].dropna().is_unique:
            try:
                matches = _match_files_to_ids(files, candidates, table[column])
            except CohortError as error:
                errors.append(error)
                continue
            if 2 * _count_matched(matches) > len(files):
                matches_by_column[column] = matches
    if errors and not matches_by_column:
        raise errors[0]
    return matches_by_column


def match_files_to_table(
    files: Sequence[CandidateFile], table: pd.DataFrame, id_column: str
) -> tuple[list[MatchedFile], str]:
    """Match each file's path to a participant id in `table`.

    Args:
        id_column: The column of ids, or '' to use the column that matches best.

    Returns:
        A match for each file, whose `participant_id` is None if no id matches, and the id column.

    Raises:
        CohortError: A path matches several participants.
    """
    digit_counts = _count_ambiguous_digits(files)
    study_prefix = _find_study_prefix(files)
    candidates = [_find_id_candidates(file, digit_counts, study_prefix) for file in files]
    columns = find_id_columns(table, id_column)
    matches_by_column = {
        column: _match_files_to_ids(files, candidates, table[column]) for column in columns
    }
    is_column_fixed = id_column or find_column(table, "participant_id")
    if not is_column_fixed and not any(map(_count_matched, matches_by_column.values())):
        other_columns = list(map(str, table.columns.difference(columns, sort=False)))
        matches_by_column |= _match_other_columns(files, candidates, table, other_columns)
    if not matches_by_column:
        return [MatchedFile(file, None) for file in files], str(table.columns[0])

    def score_column(column: str) -> tuple[int, int]:
        """Rank by matched files, then by matched characters, since the columns must agree."""
        character_count = sum(
            stop - start for match in matches_by_column[column] for start, stop in match.spans
        )
        return _count_matched(matches_by_column[column]), character_count

    best_column = max(matches_by_column, key=score_column)
    _require_consistent_matches(matches_by_column, best_column, table)
    return matches_by_column[best_column], best_column


def infer_id_from_path(file: CandidateFile) -> MatchedFile:
    """Infer a file's participant id without a table.

    The id is the pattern's `{id}`, else the `sub-` label, else the path without session and run.

    Raises:
        CohortError: The path has several different `sub-` labels.
    """
    if "id" in file.field_spans:
        spans = tuple(sorted(candidate.span for candidate in _find_id_candidates(file, {})))
        return MatchedFile(file, file.relative_stem[slice(*spans[0])], spans)
    labels = list(_BIDS_LABEL.finditer(file.relative_stem))
    if not labels:
        return MatchedFile(file, remove_session_and_run(file.relative_stem) or file.relative_stem)
    if len({label[0] for label in labels}) > 1:
        raise CohortError(
            f"{file.path}: its path names more than one participant. {_AMBIGUOUS_ID_HINT}"
        )
    return MatchedFile(file, labels[0][0], tuple(label.span() for label in labels))
