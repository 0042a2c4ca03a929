"""Match the scan files of a directory or listing to participant ids and sessions."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import pandas as pd

from gpuvae.cohort import id_matching, modalities
from gpuvae.cohort.discovery import FILE_FILTER_SETTINGS, build_candidate, find_scans
from gpuvae.cohort.id_matching import MatchedFile
from gpuvae.cohort.paths import CandidateFile, is_mgh
from gpuvae.cohort.roles import Role, find_role_column
from gpuvae.cohort.surface_header import read_scan_header
from gpuvae.cohort.table_reader import TABLE_SUFFIXES, find_column, read_text_table
from gpuvae.cohort.visits import Visit, to_records
from gpuvae.config.recipe import CohortSettings
from gpuvae.errors import CohortError, ScanError, format_truncated_list

ROW_SEPARATOR = "\x1f"  # separates a listed scan's session from its row number
_EXAMPLE_COUNT = 3


@dataclass(frozen=True, eq=False)
class ScanIndex:
    """Scan files with their participant ids and sessions, and the table that they match."""

    matches: list[MatchedFile]
    sessions: dict[MatchedFile, str]
    table: pd.DataFrame  # text, with any number of rows per participant
    id_column: str
    is_listed: bool = False  # the user listed the files, so their paths imply no modality
    has_row_per_file: bool = False  # the table has a row for each file, in their order

    def get_visit(self, match: MatchedFile) -> Visit:
        """Return the participant and session of the file `match`."""
        return Visit(str(match.participant_id), self.sessions[match])

    def require_single_modality(self, matches: list[MatchedFile], has_pattern: bool) -> None:
        """Raise CohortError if the paths of `matches` indicate more than one modality.

        Args:
            has_pattern: Whether `--pattern` selected the files, which relaxes the check.
        """
        if self.is_listed:
            return
        if all(match.spans for match in matches):
            cells_by_id: dict[str, list[str]] = {}
            for row in to_records(self.table):
                cells_by_id.setdefault(str(row[self.id_column]), []).extend(
                    filter(None, row.values())
                )
            modalities.require_single_modality(matches, cells_by_id, has_pattern)
        elif not has_pattern:
            modalities.require_single_modality_without_ids(matches)

    def describe_id_matching(self, matches: list[MatchedFile]) -> str:
        """Return the id pattern of `matches`, with a few example files and their ids."""
        example_stems = dict.fromkeys(
            matches[(len(matches) - 1) * n // (_EXAMPLE_COUNT - 1)].file.relative_stem
            for n in range(_EXAMPLE_COUNT)
        )
        id_by_stem = {match.file.relative_stem: match.participant_id for match in matches}
        template = modalities.build_path_template(matches[0]) if matches[0].spans else "by path"
        examples = ", ".join(
            f"{stem.rpartition('/')[2]} is {id_by_stem[stem]}" for stem in example_stems
        )
        return f"{'as listed' if self.is_listed else template}, so {examples}"


def _raise_unmatched_error(files: list[CandidateFile], table: pd.DataFrame, column: str) -> None:
    """Raise the CohortError that explains why no file matches an id in `table[column]`."""
    for file in files[:_EXAMPLE_COUNT]:
        with suppress(ScanError):
            frames = read_scan_header(file.path, file.hemispheres).frames
            if frames > 1 and (frames == len(table) or len(files) == 1 < len(table)):
                raise CohortError(
                    f"{file.path} names no id of the table, and holds {frames} volumes. If they "
                    "are participants, split this 4D file into one file per participant, named by "
                    "id, as `fslsplit` and nilearn's `iter_img` do."
                )
    stems = format_truncated_list((file.relative_stem for file in files), 3)
    ids = format_truncated_list(table[column].dropna(), 3)
    raise CohortError(
        f"No scan matches an id in the table. Scans: {stems}. Ids in column '{column}': {ids}. "
        "Name the right column with --id-column, show where the id is with --pattern "
        "'NAME_{id}.nii', or list the scans in a table with a `path` column."
    )


def _match_files(
    files: list[CandidateFile], table: pd.DataFrame | None, id_column: str
) -> tuple[list[MatchedFile], pd.DataFrame, str]:
    """Return each file's match, the table and its id column. Without `table`, infer the ids."""
    if table is not None:
        matches, column = id_matching.match_files_to_table(files, table, id_column)
        if not any(match.participant_id for match in matches):
            _raise_unmatched_error(files, table, column)
        return matches, table, column
    matches = list(map(id_matching.infer_id_from_path, files))
    if any(match.spans for match in matches):  # exclude files without an id, such as templates
        matches = [match if match.spans else MatchedFile(match.file, None) for match in matches]
    participant_ids = sorted({match.participant_id for match in matches if match.participant_id})
    return (
        matches,
        pd.DataFrame({"participant_id": participant_ids}, dtype="string"),
        "participant_id",
    )


def _drop_auxiliary_mgh(matched_files: list[MatchedFile]) -> list[CandidateFile]:
    """Return the files without FreeSurfer's outputs, if the participants have NIfTI scans.

    An MGH file that is named as the NIfTI scans are is the same modality, and is kept.
    """

    def get_layout(match: MatchedFile) -> str | Path:
        return modalities.build_path_template(match) if match.spans else match.file.path.parent

    nifti_layouts = {
        get_layout(match)
        for match in matched_files
        if match.participant_id and not is_mgh(match.file.path)
    }
    return [
        match.file
        for match in matched_files
        if not (nifti_layouts and is_mgh(match.file.path)) or get_layout(match) in nifti_layouts
    ]


def _resolve_listed_files(
    rows: pd.DataFrame, column: str, root: Path
) -> tuple[pd.DataFrame, list[CandidateFile]]:
    """Return the distinct `rows` without their `column` of paths, and each one's file.

    The rows of a scan's two hemispheres count as one.
    """
    rows = rows.dropna(subset=column)
    paths = (root / Path(cell.replace("\\", "/")).expanduser() for cell in rows[column])
    files = [file for path in paths if (file := build_candidate(path, root))]
    if any(file.hemispheres for file in files):
        names = (find_column(rows, name) for name in ("hemi", "hemisphere"))
        rows = rows.drop(columns=list(filter(None, names)))
    is_first = ~rows.assign(**{column: [str(file.path) for file in files]}).duplicated()
    return rows[is_first].drop(columns=column).reset_index(drop=True), [*compress(files, is_first)]


def _index_listing(
    listing: Path, rows: pd.DataFrame, table: pd.DataFrame | None, id_column: str
) -> ScanIndex:
    """Index the scans of `rows`, which has a `path` column. `listing` is its file or root."""
    root = listing if listing.is_dir() else listing.parent
    column = find_column(rows, "path")
    if column is None:
        raise CohortError(
            f"{listing} has no `path` column. Add one, or give the directory of scans as DATA and "
            "this table as --participants."
        )
    rows, files = _resolve_listed_files(rows, column, root)
    id_columns = id_matching.find_id_columns(rows, id_column if table is None else "")
    if id_columns and rows[id_columns[0]].isna().any():
        raise CohortError(f"{listing}: some scans have no '{id_columns[0]}'. Fill those cells.")
    sessions = [file.session for file in files]
    if session_column := find_role_column(rows, Role.SESSION):
        sessions = list(rows[session_column].fillna(""))
    if table is None:
        labels = list(
            rows.pop(id_columns[0])
            if id_columns
            else (id_matching.infer_id_from_path(f).participant_id for f in files)
        )
        matches = list(map(MatchedFile, files, labels))
        rows = rows.assign(participant_id=pd.Series(labels)).astype("string")
        visits = rows.groupby(list(rows), dropna=False, sort=False).ngroup()
        # Rows that differ are different visits, whatever their sessions are called.
        sessions = [
            f"{name}{ROW_SEPARATOR}{n:09d}" for name, n in zip(sessions, visits, strict=True)
        ]
        return ScanIndex(
            matches,
            dict(zip(matches, sessions, strict=True)),
            rows,
            "participant_id",
            is_listed=True,
            has_row_per_file=True,
        )
    if id_columns:
        files = [
            replace(file, relative_stem=label, field_spans={"id": [(0, len(label))]})
            for file, label in zip(files, rows[id_columns[0]], strict=True)
        ]
    matches, table, column = _match_files(files, table, id_column)
    return ScanIndex(
        matches, dict(zip(matches, sessions, strict=True)), table, column, is_listed=True
    )


def build_scan_index(
    data: Path,
    table: pd.DataFrame | None,
    settings: CohortSettings,
    listing: pd.DataFrame | None = None,
) -> ScanIndex:
    """Match each scan to a participant id and a session.

    Args:
        data: A directory of scans, a table with a `path` column, or one scan.
        table: The participants table as text, or None to infer ids from the paths.
        listing: An in-memory table of paths, whose root directory is `data`.

    Raises:
        CohortError: No scan is found, or the paths match the ids ambiguously or not at all.
    """
    if listing is None and data.is_dir():
        files = find_scans(data, settings)
    elif filter_options := [
        f"--{name}" for name in FILE_FILTER_SETTINGS if getattr(settings, name)
    ]:
        raise CohortError(
            f"{format_truncated_list(filter_options)} selects files in a directory, but DATA is "
            "not a directory. Omit it, or select rows with --where."
        )
    elif listing is not None:
        return _index_listing(data, listing, table, settings.id_column)
    elif data.suffix.lower() in TABLE_SUFFIXES:
        return _index_listing(data, read_text_table(data), table, settings.id_column)
    else:
        files = [file for file in [build_candidate(data, data.parent)] if file]
    if table is None and settings.id_column:
        raise CohortError("--id-column needs a participants table. Give one with --participants.")
    if len({is_mgh(file.path) for file in files}) > 1:
        files = _drop_auxiliary_mgh(_match_files(files, table, settings.id_column)[0])
    matches, table, column = _match_files(files, table, settings.id_column)
    return ScanIndex(matches, {match: match.file.session for match in matches}, table, column)
