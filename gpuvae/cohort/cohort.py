"""Build a `Cohort`: scans joined to a participants table that has one row per visit."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.discovery import FILE_FILTER_SETTINGS
from gpuvae.cohort.exclusions import Exclusion, ExclusionReason
from gpuvae.cohort.id_matching import MatchedFile
from gpuvae.cohort.image_header import Header
from gpuvae.cohort.listing import ScanSource, resolve_source
from gpuvae.cohort.modality_cohorts import join_modalities, split_maps
from gpuvae.cohort.origin import TableSource
from gpuvae.cohort.query import evaluate_query, resolve_excluded_ids
from gpuvae.cohort.scan_index import ROW_SEPARATOR, ScanIndex, build_scan_index
from gpuvae.cohort.sidecars import ConfoundsFiles, SidecarIndex
from gpuvae.cohort.surface_header import ScanHeader, SurfaceHeader, read_scan_header
from gpuvae.cohort.table_reader import (
    TABLE_SUFFIXES,
    read_text_table,
    replace_missing_codes,
    to_text_table,
)
from gpuvae.cohort.variables import build_participant_table, parse_numeric_columns
from gpuvae.cohort.visits import (
    Row,
    Visit,
    build_visit_table,
    match_rows_to_visits,
    require_matched_sessions,
    to_records,
)
from gpuvae.config.recipe import MAX_MODALITIES, CohortSettings, Recipe, load_recipe
from gpuvae.display import SummaryMixin
from gpuvae.errors import (
    CohortError,
    FileProblem,
    ScanError,
    ScanFileError,
    format_truncated_list,
    group_messages_by_cause,
    raise_if_problems,
)
from gpuvae.io import PathLike

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scan:
    """One image or time series, in a volume or on a surface, with its participant and visit."""

    path: Path  # of the left hemisphere, if each has a file
    person: str  # participant id
    header: ScanHeader = field(repr=False)
    tr: float | None  # seconds
    visit: int = 0  # index of the session among the participant's sessions
    session: str = ""
    confounds: ConfoundsFiles = field(default=ConfoundsFiles(), repr=False)

    @property
    def is_surface(self) -> bool:
        return isinstance(self.header, SurfaceHeader)

    @property
    def volume_header(self) -> Header:
        """The header, for code that only volumes reach."""
        assert isinstance(self.header, Header)
        return self.header

    @property
    def surface_header(self) -> SurfaceHeader:
        """The header, for code that only surfaces reach."""
        assert isinstance(self.header, SurfaceHeader)
        return self.header


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(SummaryMixin):
    """The participants of a study, with their scans and participants table."""

    root: Path
    scans: tuple[Scan, ...]
    # Text, starting with participant_id. A participant's rows are their visits 0, 1, ... in order.
    table: pd.DataFrame
    settings: CohortSettings
    exclusions: tuple[Exclusion, ...] = ()
    problems: tuple[FileProblem, ...] = ()  # of unreadable scans, unless settings.skip_bad
    id_matching_summary: str = ""  # how paths were matched to participant ids
    origin: TableSource | None = None
    extra_modalities: tuple["Cohort", ...] = ()  # one for each pattern after the first

    @cached_property
    def participants(self) -> pd.DataFrame:
        """One row per scanned participant, with numeric columns parsed and missing values as NA.

        A value that differs between visits is their mean if it is numeric, and otherwise NA.
        """
        return build_participant_table(self.table)

    @cached_property
    def visits(self) -> pd.DataFrame:
        """The table of `participants`, but with one row per visit."""
        return parse_numeric_columns(self.table)

    def build_design(self, recipe: Recipe) -> StudyDesign:
        """Return the study design from headers and tables only, without voxel measurements."""
        return StudyDesign(self.table, build_scan_table(map(vars, self.scans)), recipe)

    def build_summary(self) -> dict[str, object]:
        frame_counts = sorted({scan.header.frames for scan in self.scans})
        shapes = Counter(
            scan.surface_header.grid.describe()
            if scan.is_surface
            else " x ".join(map(str, scan.header.shape))
            for scan in self.scans
        )
        return {
            "participants": self.table["participant_id"].nunique(),
            "scans": len(self.scans),
            "id pattern": self.id_matching_summary,
            "grids": format_truncated_list(
                f"{shape} ({n} scans)" for shape, n in shapes.most_common()
            ),
            "frames per scan": " to ".join(
                map(str, dict.fromkeys(frame_counts[:1] + frame_counts[-1:]))
            ),
            "columns": format_truncated_list(self.table.columns[1:], 12),
        } | {
            f"image {n}": modality.id_matching_summary
            for n, modality in enumerate(self.extra_modalities, start=2)
        }


def _read_participants(source: PathLike | pd.DataFrame | None, data: Path) -> pd.DataFrame | None:
    """Read `source` as a text table, or else `participants.*` in `data`. None if absent."""
    if isinstance(source, pd.DataFrame):
        return to_text_table(source.reset_index() if source.index.name else source)
    if source is not None:
        return read_text_table(Path(source).expanduser())
    default_paths = (data / f"participants{suffix}" for suffix in TABLE_SUFFIXES)
    return next(
        (read_text_table(path) for path in default_paths if path.is_symlink() or path.exists()),
        None,
    )


def _report_unmatched(index: ScanIndex) -> list[Exclusion]:
    """Log and return the exclusions of files without a table row and of ids without a scan."""
    unmatched_paths = [match.file.path for match in index.matches if match.participant_id is None]
    scanned_ids = {match.participant_id for match in index.matches}
    unscanned_ids = sorted(set(index.table[index.id_column].dropna()) - scanned_ids)
    if unmatched_paths:
        log.warning(
            "Excluded files that match no participant id: %s.",
            format_truncated_list(p.name for p in unmatched_paths),
        )
    if unscanned_ids:
        log.warning("Excluded participants with no scan: %s.", format_truncated_list(unscanned_ids))
    return [
        *(Exclusion.from_reason(path, ExclusionReason.NO_TABLE_ROW) for path in unmatched_paths),
        *(Exclusion.from_reason(name, ExclusionReason.NO_SCAN) for name in unscanned_ids),
    ]


def _collect_visit_rows(
    index: ScanIndex, prefer_table: bool, missing_codes: Sequence[str]
) -> dict[Visit, list[Row]]:
    """Return the table rows of each visit, with `missing_codes` replaced by None."""
    if index.has_row_per_file:
        pairs = zip(index.matches, to_records(index.table), strict=True)
        rows = {index.get_visit(match): [row] for match, row in pairs}
    else:
        paths = {
            index.get_visit(match): match.file.path
            for match in index.matches
            if match.participant_id
        }
        rows = match_rows_to_visits(paths, index.table, index.id_column, prefer_table)
    if not missing_codes:
        return rows
    return {
        visit: [replace_missing_codes(row, missing_codes, index.id_column) for row in visit_rows]
        for visit, visit_rows in rows.items()
    }


def _select_visits(
    index: ScanIndex, rows: dict[Visit, list[Row]], settings: CohortSettings
) -> tuple[dict[Visit, list[Row]], list[Exclusion]]:
    """Apply `settings.exclude` and `settings.where`. Return the remaining rows and exclusions."""
    reasons = {
        visit: ExclusionReason.NO_SESSION_ROW
        for visit, visit_rows in rows.items()
        if not visit_rows
    }
    if reasons:
        visits = format_truncated_list(
            f"{visit.participant_id} {visit.session}" for visit in reasons
        )
        log.warning("Excluded visits with no row for their session: %s.", visits)
    if settings.exclude:
        excluded_ids = resolve_excluded_ids(settings.exclude, index.table[index.id_column].dropna())
        reasons |= {
            visit: ExclusionReason.EXCLUDED_ID
            for visit in rows
            if visit.participant_id in excluded_ids
        }
    rows = {visit: visit_rows for visit, visit_rows in rows.items() if visit not in reasons}
    if settings.where and rows:
        table = pd.DataFrame(
            [row for visit_rows in rows.values() for row in visit_rows], dtype="string"
        )
        is_selected = iter(evaluate_query(table, settings.where, index.id_column))
        selected_rows = {visit: [row for row in rows[visit] if next(is_selected)] for visit in rows}
        require_matched_sessions(rows, selected_rows)
        rows = selected_rows
        reasons |= {
            visit: ExclusionReason.NOT_SELECTED
            for visit, visit_rows in rows.items()
            if not visit_rows
        }
    exclusions = [
        Exclusion.from_reason(match.file.path, reasons[index.get_visit(match)])
        for match in index.matches
        if index.get_visit(match) in reasons
    ]
    return {visit: visit_rows for visit, visit_rows in rows.items() if visit_rows}, exclusions


def _find_concatenations(
    index: ScanIndex, headers: dict[MatchedFile, ScanHeader]
) -> list[MatchedFile]:
    """Return the files that concatenate the runs in their directory, as XCP-D writes them."""
    matches_by_directory = defaultdict(list)
    for match in headers:
        matches_by_directory[index.get_visit(match), match.file.path.parent].append(match)
    concatenations = []
    for matches in matches_by_directory.values():
        run_lengths = [headers[match].frames for match in matches if match.file.run_spans]
        if len(run_lengths) > 1 or (
            run_lengths and "_run-" in "".join(match.file.relative_stem for match in matches)
        ):
            without_run = (match for match in matches if not match.file.run_spans)
            concatenations += [
                match for match in without_run if 1 < headers[match].frames == sum(run_lengths)
            ]
    return concatenations


def _read_headers(
    matches: list[MatchedFile], sidecars: SidecarIndex
) -> tuple[dict[MatchedFile, ScanHeader], dict[MatchedFile, float | None], dict[Path, FileProblem]]:
    """Return each readable file's header and TR, and each unreadable file's problem."""
    headers = {}
    trs = {}
    unreadable = {}
    for match in matches:
        path = match.file.path
        try:
            header = read_scan_header(path, match.file.hemispheres)
            tr = sidecars.read_tr(path, header)
        except ScanFileError as error:
            unreadable[path] = error.problem
            continue
        headers[match] = header
        trs[match] = tr
    warnings = {match: h.warning for match, h in headers.items() if isinstance(h, Header)}
    for warning in set(warnings.values()) - {""}:
        names = format_truncated_list(m.file.path.name for m in warnings if warnings[m] == warning)
        log.warning("These scans have %s: %s.", warning, names)
    return headers, trs, unreadable


def _build_modality_cohort(
    data: ScanSource, participants: PathLike | pd.DataFrame | None, settings: CohortSettings
) -> Cohort:
    """Build the cohort of the scans that the first of `settings.pattern`, if any, selects."""
    data, listing = resolve_source(data)
    if not data.exists():
        raise CohortError(f"{data} does not exist. Give a directory of scans, or a table of paths.")
    root = data if data.is_dir() else data.parent
    has_table = listing is None or participants is not None  # a listing is its own table
    index = build_scan_index(
        data, _read_participants(participants, data) if has_table else None, settings, listing
    )
    rows = _collect_visit_rows(
        index, prefer_table=participants is not None, missing_codes=settings.missing
    )
    rows, exclusions = _select_visits(index, rows, settings)
    matches = [
        match for match in index.matches if match.participant_id and index.get_visit(match) in rows
    ]
    if not matches:
        raise CohortError(f"No scan of {data} is left in the study after exclusions.")
    matches.sort(key=lambda match: (match.participant_id, match.file.path))
    index.require_single_modality(matches, has_pattern=bool(settings.pattern))
    exclusions += _report_unmatched(index)

    sidecars = SidecarIndex(root, [match.file.path for match in matches])
    headers, trs, unreadable = _read_headers(matches, sidecars)
    problems = list(unreadable.values())
    if not headers:
        raise_if_problems(problems, ScanError)
    if settings.skip_bad:
        log_skipped_scans(problems)
        exclusions += map(Exclusion.from_problem, unreadable, problems)
        problems = []
    for match in [] if index.is_listed else _find_concatenations(index, headers):
        exclusions.append(Exclusion.from_reason(match.file.path, ExclusionReason.CONCATENATION))
        del headers[match]

    scanned_visits = {index.get_visit(match) for match in headers}
    table, visit_indices = build_visit_table(
        {visit: rows[visit] for visit in scanned_visits}, index.id_column
    )
    scans = tuple(
        Scan(
            path=match.file.path,
            person=str(match.participant_id),
            header=header,
            tr=trs[match],
            visit=visit_indices[index.get_visit(match)],
            session=index.get_visit(match).session.partition(ROW_SEPARATOR)[0],
            confounds=sidecars.find_confounds_files(match.file.path)
            if header.frames > 1
            else ConfoundsFiles(),
        )
        for match, header in headers.items()
    )
    return Cohort(
        root=root,
        scans=scans,
        table=table,
        settings=settings,
        exclusions=tuple(exclusions),
        problems=tuple(problems),
        id_matching_summary=index.describe_id_matching(matches),
        origin=None
        if listing is not None or isinstance(participants, pd.DataFrame)
        else TableSource.from_paths(data, participants),
    )


def build_cohort(
    data: ScanSource, participants: PathLike | pd.DataFrame | None, settings: CohortSettings
) -> Cohort:
    """Build a cohort as `read_cohort` does, but list unreadable scans in its `problems`.

    The caller can then report them together with other problems.
    """
    if len(settings.pattern) > MAX_MODALITIES:
        raise CohortError(
            f"--pattern is given {len(settings.pattern)} times, past the limit of {MAX_MODALITIES} "
            "modalities."
        )
    primary = _build_modality_cohort(data, participants, settings)
    cleared_filters = {name: "" for name in FILE_FILTER_SETTINGS if name != "session"}
    extra_cohorts = [
        _build_modality_cohort(
            data, participants, settings.model_copy(update=cleared_filters | {"pattern": (glob,)})
        )
        for glob in settings.pattern[1:]
    ]
    return split_maps(join_modalities(primary, extra_cohorts) if extra_cohorts else primary)


def log_skipped_scans(problems: Iterable[FileProblem]) -> None:
    """Log a warning for each cause among the `problems` of the scans that `skip_bad` excluded."""
    for message in group_messages_by_cause(problems):
        log.warning("Skipped %s", message)


def add_skip_bad_hint(problems: Iterable[FileProblem | str]) -> list[str]:
    """Group `problems` by cause, and append a hint about `--skip-bad` to the last message."""
    causes = group_messages_by_cause(problems)
    return [
        *causes[:-1],
        *(f"{c}\n--skip-bad excludes such scans and continues." for c in causes[-1:]),
    ]


def read_cohort(
    data: ScanSource, participants: PathLike | pd.DataFrame | None = None, **selection: object
) -> Cohort:
    """Find the scans and join them to the participants table. Reads only headers and tables.

    Args:
        data: A BIDS or fMRIPrep directory, a plain directory of scans, a table with a `path`
            column (a file or a DataFrame), or a list of paths.
        participants: A DataFrame or a table's path. Defaults to `participants.tsv` in `data`.
        selection: Settings of the recipe's `cohort` section. `pattern`, `task`, `space`,
            `resolution`, `session`, `suffix`, `desc` and `echo` select files. `where` (an
            expression) and `exclude` (a file of ids, or a list) select participants. The rest are
            `id_column`, `missing` and `skip_bad`.

    Raises:
        CohortError: The scans and the table cannot be matched, or a scan is unreadable.
    """
    settings = load_recipe(settings={f"cohort.{key}": v for key, v in selection.items()}).cohort
    cohort = build_cohort(data, participants, settings)
    raise_if_problems(add_skip_bad_hint(cohort.problems), ScanError)
    return cohort
