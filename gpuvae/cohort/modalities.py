"""Detect mixed modalities among scan paths, and pair scans across modalities.

Files whose paths differ in anything but participant, session and run are different modalities.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from gpuvae.cohort.id_matching import TISSUE_PREFIX, MatchedFile
from gpuvae.cohort.paths import is_gifti, is_mgh, rewrite_path
from gpuvae.errors import CohortError, format_truncated_list

_MAX_LISTED_PATTERNS = 12
_MIN_TIME_POINTS = 5
_DATE = re.compile(r"(?<!\d)(19|20)\d\d-?[01]\d-?[0-3]\d(?!\d)")


def build_path_template(match: MatchedFile) -> str:
    """Return the file's relative stem with `{id}` for its participant, and no session or run."""
    return rewrite_path(
        match.file.relative_stem, match.file.session_and_run_spans, list(match.spans)
    )


def _split_template(template: str) -> tuple[str, str]:
    """Split `template` into the directories above its first `{id}` component, and the rest."""
    offset = template.rfind("/", 0, max(template.find("{id}"), 0)) + 1
    return template[:offset], template[offset:]


def _build_glob(match: MatchedFile, template: str) -> str:
    """Return `template` with a glob for the file's extension, for use as `--pattern`."""
    if is_mgh(match.file.path):
        return template + ".mg?"
    if is_gifti(match.file.path):
        return template + ".gii*"
    return template + (".hdr*" if ".hdr" in match.file.path.name.lower() else ".nii*")


def _build_mixed_modalities_error(patterns: Counter[str], hint: str) -> CohortError:
    """Return an error that lists the `patterns` of mixed modalities with their file counts."""
    lines = [f"  '{pattern}' ({count:,})" for pattern, count in sorted(patterns.items())]
    overflow = (
        [f"  and {len(lines) - _MAX_LISTED_PATTERNS} more"]
        if len(lines) > _MAX_LISTED_PATTERNS
        else []
    )
    series_sizes = Counter(re.sub(r"\d+", "", pattern) for pattern in patterns)
    if max(series_sizes.values()) >= _MIN_TIME_POINTS:
        hint += (
            " If they are the time points of a series, saved as 3D files, join each series into "
            "one 4D file first, as `fslmerge -t` and nilearn's `concat_imgs` do."
        )
    heading = (
        f"The files are of {len(patterns)} modalities, which are never pooled. Select one with "
        "--pattern:"
    )
    return CohortError("\n".join([heading, *lines[:_MAX_LISTED_PATTERNS], *overflow, hint]))


def _require_one_label_per_id(matches: Sequence[MatchedFile]) -> None:
    """Raise CohortError if differently spelled labels in the paths match one participant id."""
    spellings = defaultdict(set)
    for match in matches:
        spellings[match.participant_id].add(match.file.relative_stem[slice(*match.spans[-1])])
    for participant_id, labels in spellings.items():
        if len(labels) > 1:
            raise CohortError(
                f"More than one name in the paths matches the id '{participant_id}': "
                f"{format_truncated_list(sorted(labels))}. If they are one participant, rename the "
                "files. If not, give each a row of the table."
            )


def _remove_participant_words(name: str, cells: Sequence[str]) -> str:
    """Remove from `name` any date, and the words in its participant's `cells`, such as a site."""
    table_words = {cell.casefold() for cell in cells if len(cell) > 2 or not cell.isdigit()}
    return re.sub(
        r"[^\W_]+", lambda w: "" if w[0].casefold() in table_words else w[0], _DATE.sub("", name)
    )


def require_single_modality(
    matches: Sequence[MatchedFile], cells_by_id: Mapping[str, Sequence[str]], has_pattern: bool
) -> None:
    """Raise CohortError if the paths of `matches` indicate more than one modality.

    Args:
        cells_by_id: Each participant's table cells, which their file names may repeat.
        has_pattern: Whether `--pattern` selected the files. Names may then differ between
            participants.
    """
    templates = [build_path_template(match) for match in matches]
    templates_by_id = defaultdict(set)
    for match, template in zip(matches, templates, strict=True):
        templates_by_id[str(match.participant_id)].add(template)
    for participant_id, participant_templates in templates_by_id.items():
        if len(participant_templates) > 1:
            directories = sorted(
                {_split_template(template)[0] or "./" for template in participant_templates}
            )
            hint = "If they are repeats of one scan, put {run} or {session} where they differ."
            if len(directories) > 1:
                hint += (
                    f" The id '{participant_id}' is in more than one directory: "
                    f"{format_truncated_list(directories, 3)}. If those are different "
                    "participants, list the scans in a table with a `path` column, under distinct "
                    "ids."
                )
            raise _build_mixed_modalities_error(Counter(map(_build_glob, matches, templates)), hint)
    _require_one_label_per_id(matches)
    # Directories above the participant level may denote sites or groups, not modalities.
    names = [_split_template(template)[1] for template in templates]
    if has_pattern or len(set(names)) == 1:
        return
    rows = (cells_by_id.get(str(match.participant_id), ()) for match in matches)
    if len(set(map(_remove_participant_words, names, rows))) > 1:
        hint = "No participant has two of them. If they are all one modality, use --pattern '*'."
        raise _build_mixed_modalities_error(Counter(map(_build_glob, matches, names)), hint)


def require_single_modality_without_ids(matches: Sequence[MatchedFile]) -> None:
    """Raise CohortError if files without ids in their paths indicate several modalities.

    The evidence is different tissue prefixes, or several names that recur across directories.
    """
    locations = {str(match.participant_id).rpartition("/")[::2] for match in matches}
    tissues = Counter(tissue[0] for _, name in locations if (tissue := TISSUE_PREFIX.match(name)))
    hint = "If each file is a different participant, use --pattern '*'."
    if len(tissues) > 1:
        raise _build_mixed_modalities_error(
            Counter({f"{prefix}*": n for prefix, n in tissues.items()}), hint
        )
    counts = Counter(name for _, name in locations)
    recurring = Counter(directory for directory, name in locations if counts[name] > 1)
    if max(recurring.values(), default=0) > 1:
        raise _build_mixed_modalities_error(
            Counter({f"{name}.*": n for name, n in counts.items()}), hint
        )


class _ScanLike(Protocol):
    """The fields that `Scan` and `StoredScan` share. `person` is the participant id."""

    @property
    def person(self) -> str: ...
    @property
    def session(self) -> str: ...
    @property
    def path(self) -> Path: ...


def _group_by_visit(scans: Sequence[_ScanLike]) -> dict[tuple[str, str], list[int]]:
    """Return the indices of `scans` for each (participant id, session)."""
    indices_by_visit = defaultdict(list)
    for index, scan in enumerate(scans):
        indices_by_visit[scan.person, scan.session].append(index)
    return indices_by_visit


def pair_scans(scans: Sequence[_ScanLike], extra_scans: Sequence[_ScanLike]) -> list[int | None]:
    """Return, for each of `scans`, the index of its image in `extra_scans`, or None.

    The image is the participant's from the same session, or else one without a session. Equal
    numbers of runs are paired in order, and a single image pairs with every run.

    Raises:
        CohortError: A session has several images, but not one for each run.
    """
    extra_by_visit = _group_by_visit(extra_scans)
    paired_indices: list[int | None] = [None] * len(scans)
    for (participant_id, session), indices in _group_by_visit(scans).items():
        images = extra_by_visit.get((participant_id, session)) or extra_by_visit.get(
            (participant_id, ""), []
        )
        if len(images) not in (0, 1, len(indices)):
            raise CohortError(
                f"{scans[indices[0]].path} could be paired with any of "
                f"{format_truncated_list(extra_scans[index].path.name for index in images)}. "
                "Narrow that --pattern."
            )
        for index, image in zip(indices, images * len(indices), strict=False):
            paired_indices[index] = image
    return paired_indices
