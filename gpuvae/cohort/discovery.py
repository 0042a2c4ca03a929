"""Find the scan files under a directory."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpuvae import io
from gpuvae.cohort.hemispheres import HemispherePair, build_pair, find_pair
from gpuvae.cohort.paths import (
    EXTENSION,
    MGH_SUFFIXES,
    CandidateFile,
    PathPattern,
    get_stem,
    is_cifti,
    is_gifti,
    is_mgh,
    is_same_label,
    parse_entities,
)
from gpuvae.cohort.surface_names import (
    CURVATURE_FORMAT_HINT,
    has_curvature_format_name,
    is_auxiliary_surface,
    is_vertex_mgh,
)
from gpuvae.config.recipe import CohortSettings
from gpuvae.errors import CohortError, format_truncated_list, raise_if_problems

log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (
    *(".nii", ".nii.gz", ".nii.bz2", ".hdr", ".hdr.gz", ".gii", ".gii.gz"),
    *MGH_SUFFIXES,
)
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
_AUXILIARY_DIRECTORIES = {"sourcedata", "derivatives", "code", "stimuli", "work", "freesurfer"}
_AUXILIARY_SUFFIXES = {
    "mask",
    "brainmask",
    "boldref",
    "sbref",
    "dseg",
    "probseg",
    "xfm",
    "fieldmap",
}
_NATIVE_SPACES = {"", "T1w", "T2w", "anat", "func", "orig", "individual", "boldref", "fsnative"}
# The BIDS entities that must be equal across scans, and the setting that selects each one.
_SETTING_BY_ENTITY = {
    "suffix": "suffix",
    "task": "task",
    "space": "space",
    "res": "resolution",
    "desc": "desc",
    "echo": "echo",
}
FILE_FILTER_SETTINGS = (*_SETTING_BY_ENTITY.values(), "session", "pattern")


def _walk_images(root: Path, requested_directories: set[str]) -> Iterator[Path]:
    """Yield the volume and surface files under `root`, skipping hidden files and our outputs.

    Auxiliary BIDS directories, such as `derivatives`, are skipped unless in
    `requested_directories`.
    """
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        # Registered copies inside a dataset must not replace its scans.
        source_types = [io.SIMULATION_ARTIFACT_TYPE]
        if Path(directory) == root or Path(directory).name in requested_directories:
            source_types.append(io.REGISTRATION_ARTIFACT_TYPE)
        is_output = (
            io.MANIFEST_FILE in names and io.read_artifact_type(Path(directory)) not in source_types
        )
        if real_path in visited or is_output:  # links may form a loop
            subdirectories.clear()
            continue
        visited.add(real_path)
        is_bids_level = any(name.startswith("sub-") for name in subdirectories + names)
        skipped = (
            _SYSTEM_DIRECTORIES | (_AUXILIARY_DIRECTORIES - requested_directories)
            if is_bids_level
            else _SYSTEM_DIRECTORIES
        )
        subdirectories[:] = sorted(
            d for d in subdirectories if not d.startswith(".") and d not in skipped
        )
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(_IMAGE_SUFFIXES):
                yield Path(directory, name)


def _match_path(path: Path, root: Path, pattern: PathPattern | None) -> CandidateFile | None:
    relative_path = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
    stem = EXTENSION.sub("", relative_path)
    return (
        pattern.match(path, stem, relative_path[len(stem) :])
        if pattern
        else CandidateFile(path, stem, {})
    )


def _find_candidate_pair(
    file: CandidateFile, root: Path, pattern: PathPattern | None
) -> HemispherePair | None:
    """Return the hemisphere files that `{hemi}` shows, or else those that the name does."""
    if spans := file.field_spans.get("hemi"):
        offset = file.path.as_posix().rindex(file.relative_stem)
        pair = build_pair(file.path, [(start + offset, stop + offset) for start, stop in spans])
        # The spans are only a guess if the pattern omits the session or run.
        if all(_match_path(path, root, pattern) for path in pair):
            return pair
    return find_pair(file.path)


def build_candidate(
    path: Path, root: Path, pattern: PathPattern | None = None
) -> CandidateFile | None:
    """Return `path` as a `CandidateFile` relative to `root`, or None if `pattern` rejects it.

    Either hemisphere's file gives the candidate of the pair, under the left one's path. So
    does a `path` with `{hemi}`.
    """
    file = _match_path(path, root, pattern)
    if file is None or not (is_gifti(path) or is_mgh(path)):
        return file
    pair = _find_candidate_pair(file, root, pattern)
    if pair is None or (is_mgh(path) and not is_vertex_mgh(path, default=True)):
        return file  # a volume may name a hemisphere too, as lh.ribbon.mgz does
    return replace(_match_path(pair.left, root, pattern) or file, path=pair.left, hemispheres=pair)


def _is_surface(file: CandidateFile) -> bool:
    return bool(file.hemispheres) or is_cifti(file.path) or is_gifti(file.path)


def _is_scan(path: Path) -> bool:
    """Return False if the file's name denotes an auxiliary image, such as a mask or a mesh."""
    last_word = get_stem(path).lower().replace("-", "_").split("_")[-1]
    return last_word not in _AUXILIARY_SUFFIXES and not is_auxiliary_surface(path)


def _parse_filter_entities(path: Path) -> dict[str, str]:
    """Return the file name's BIDS entities, with a surface's density as its resolution."""
    entities = parse_entities(path)
    return {"res": entities["den"]} | entities if "den" in entities else entities


def _select_default_values(entity: str, values: set[str]) -> set[str]:
    """Return the `values` of a BIDS `entity` that are preferred when the user selects none."""
    if entity == "suffix":
        return values & {"bold"} or values & {"T1w"} or values
    if entity == "space":
        return values - _NATIVE_SPACES or values
    if entity == "desc":
        return values & {"preproc"} or values
    if entity == "echo":
        return values & {""} or values  # fMRIPrep's combination of the echoes
    return values


def _format_choices(values: set[str]) -> str:
    return format_truncated_list(sorted(value or "none" for value in values))


def _match_label(label: str, values: set[str], setting: str) -> str:
    """Return the value equal to `label`, else the only one that differs in leading zeros."""
    matches = values & {label} or {value for value in values if is_same_label(value, label)}
    if len(matches) != 1:
        raise CohortError(f"No scan has {setting} '{label}'. Found: {_format_choices(values)}.")
    return matches.pop()


def _filter_by_entities(
    candidates: list[CandidateFile], settings: CohortSettings
) -> list[CandidateFile]:
    """Return the candidates with the entity values that `settings` selects."""
    for entity, setting in (_SETTING_BY_ENTITY | {"ses": "session"}).items():
        if label := getattr(settings, setting).removeprefix(f"{entity}-"):
            values = [
                (file.session if entity == "ses" else _parse_filter_entities(file.path).get(entity))
                or "none"
                for file in candidates
            ]
            selected = _match_label(label, set(values), setting)
            pairs = zip(candidates, values, strict=True)
            candidates = [file for file, value in pairs if value == selected]
    return candidates


def _filter_by_default_entities(candidates: list[CandidateFile]) -> list[CandidateFile]:
    """Filter BIDS-named files to the default value of each entity. Other files are all kept.

    Raises:
        CohortError: Several values of an entity, such as `task`, remain.
    """
    bids_files = {
        file.path: _parse_filter_entities(file.path)
        for file in candidates
        if file.path.name.startswith("sub-")
    }
    non_bids_paths = {file.path for file in candidates} - bids_files.keys()

    def get_values(entity: str) -> set[str]:
        return {entities.get(entity, "") for entities in bids_files.values()}

    bids_files = {
        path: entities for path, entities in bids_files.items() if entities.get("part") != "phase"
    }
    for entity in _SETTING_BY_ENTITY:
        defaults = _select_default_values(entity, get_values(entity))
        bids_files = {
            path: entities
            for path, entities in bids_files.items()
            if entities.get(entity, "") in defaults
        }
    raise_if_problems(
        [
            f"The scans differ in {setting}: {_format_choices(get_values(entity))}. "
            f"Select one with --{setting}, or with --pattern."
            for entity, setting in _SETTING_BY_ENTITY.items()
            if entity != "suffix" and len(get_values(entity)) > 1
        ]
    )
    return [file for file in candidates if file.path in bids_files or file.path in non_bids_paths]


def _drop_duplicate_formats(candidates: list[CandidateFile]) -> list[CandidateFile]:
    """Keep one of the files that differ only in extension, such as x.nii and x.nii.gz."""
    copies = defaultdict(list)
    for file in candidates:
        copies[file.relative_stem].append(file)
    for duplicates in copies.values():
        duplicates.sort(key=lambda file: is_mgh(file.path))
    if duplicated_paths := [files[0].path for files in copies.values() if len(files) > 1]:
        log.warning(
            "Scans saved twice, such as with and without .gz, count once: %s.",
            format_truncated_list(duplicated_paths),
        )
    return [files[0] for files in copies.values()]


def _select_scans(candidates: list[CandidateFile], is_explicit: bool) -> list[CandidateFile]:
    """Return the volume scans among `candidates`, or else the surface scans.

    Without either, return the masks if the user's selection `is_explicit`. Otherwise return any
    meshes, atlases and connectivity matrices, whose headers give the most specific error.
    """
    volumes = [file for file in candidates if not _is_surface(file)]
    surfaces = [file for file in candidates if _is_surface(file)]
    return (
        [file for file in volumes if _is_scan(file.path)]
        or [file for file in surfaces if _is_scan(file.path)]
        or (volumes or surfaces if is_explicit else [] if volumes else surfaces)
    )


def find_scans(root: Path, settings: CohortSettings) -> list[CandidateFile]:
    """Return the scan files under `root` that the file filters of `settings` select.

    Raises:
        CohortError: No file qualifies, or the files differ in a BIDS entity such as `task`.
    """
    pattern = (
        PathPattern(settings.pattern[0].removeprefix(f"{root}/")) if settings.pattern else None
    )
    images = list(_walk_images(root, set(pattern.glob.split("/")) if pattern else set()))
    files = filter(None, (build_candidate(path, root, pattern) for path in images))
    candidates = list({file.path: file for file in files}.values())
    if pattern and images and not candidates:
        examples = format_truncated_list((path.relative_to(root) for path in images), 3)
        hint = f" {CURVATURE_FORMAT_HINT}" if has_curvature_format_name(pattern.glob) else ""
        raise CohortError(
            f"No file matches the pattern '{pattern.glob}'. There are: {examples}.{hint}"
        )
    candidates = _filter_by_entities(candidates, settings) if candidates else []
    scans = _select_scans(candidates, is_explicit=bool(pattern or settings.suffix))
    if not scans:
        detail = (
            f" It has only masks or other auxiliary files: {format_truncated_list(images, 3)}. "
            "--pattern selects masks or tissue maps as the scans."
        )
        raise CohortError(
            f"{root} has no scans (.nii, .nii.gz, .hdr with .img, .mgz, .mgh or .gii)."
            f"{detail if images else ''}"
        )
    return _drop_duplicate_formats(_filter_by_default_entities(scans))
