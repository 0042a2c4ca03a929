"""Parse BIDS entities, sessions and runs from scan paths, and match paths to `--pattern`."""

import fnmatch
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gpuvae.cohort.hemispheres import HEMISPHERE_FIELD, HemispherePair
from gpuvae.errors import RecipeError

EXTENSION = re.compile(r"\.(nii|hdr|img|mgh|mgz|gii|tsv|json)(\.gz|\.bz2)?$", re.IGNORECASE)
# The part of a CIFTI or GIFTI extension that says what the file holds, as in `.dtseries.nii`.
_SURFACE_TYPE = re.compile(
    r"\.([dp](?:tseries|scalar|label)|[dp]{1,2}conn(?:series|scalar)?)(?=\.nii(?:\.gz)?$)"
    r"|\.(func|shape|time|surf|label)(?=\.gii(?:\.gz)?$)",
    re.IGNORECASE,
)
_ENTITY = re.compile(r"(?:^|_)([a-z]+)-([^_.]+)")
# The entities that identify an acquisition. All others describe its processing.
ACQUISITION_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")
# The entities that identify a voxel grid.
SPATIAL_ENTITIES = ("space", "cohort", "res")
MGH_SUFFIXES = (".mgh", ".mgz")

Span = tuple[int, int]  # start and stop in a string

_START = r"(?<![A-Za-z0-9])"
_END = r"(?![A-Za-z0-9])"
_SESSION = re.compile(
    rf"{_START}(?:ses-(?P<label>[A-Za-z0-9+]+)|(?i:ses|session|visit)[-_ ]?(?P<number>\d+){_END})"
    r"|(?<![^/])S(?P<dparsf>\d+)(?=_(?:FunImg|Results))"
)
_RUN = re.compile(
    rf"{_START}(?i:run)[-_ ]?\d+{_END}"
    r"|(?<=\.)r\d\d(?=\.)"  # AFNI
    rf"|(?<=rfMRI_)REST\d?_(?:7T_)?(?:LR|RL|AP|PA){_END}"  # HCP
)
_FIELD = re.compile(r"(sub\\?-)?\\\{(id|session|run|hemi)\\\}")


def is_mgh(path: Path) -> bool:
    """Return whether `path` has an extension of FreeSurfer's MGH format."""
    return path.suffix.lower() in MGH_SUFFIXES


def get_surface_type(path: Path) -> str:
    """Return the type in a CIFTI or GIFTI extension, such as `dtseries` or `func`, or ''."""
    match = _SURFACE_TYPE.search(path.name)
    return match[0][1:].lower() if match else ""


def is_gifti(path: Path) -> bool:
    return path.name.lower().endswith((".gii", ".gii.gz"))


def is_cifti(path: Path) -> bool:
    return bool(get_surface_type(path)) and not is_gifti(path)


def get_stem(path: Path) -> str:
    """Return the file name without its image, sidecar and compression extensions."""
    return EXTENSION.sub("", _SURFACE_TYPE.sub("", path.name))


def parse_entities(path: Path) -> dict[str, str]:
    """Return the file name's BIDS entities from `sub-` on, and `suffix`. Empty without `sub-`."""
    _, marker, rest = get_stem(path).partition("sub-")
    if not marker:
        return {}
    name = marker + rest
    last = name.rpartition("_")[2]
    return dict(_ENTITY.findall(name)) | {"suffix": "" if "-" in last else last}


def is_same_label(first: str, second: str) -> bool:
    """Return whether two BIDS labels are equal apart from leading zeros."""
    return first.lstrip("0") == second.lstrip("0")


def find_session_spans(text: str) -> list[Span]:
    """Return the (start, stop) span of each session name in the path `text`."""
    return [match.span() for match in _SESSION.finditer(text)]


def find_run_spans(text: str) -> list[Span]:
    """Return the (start, stop) span of each run name in the path `text`."""
    return [match.span() for match in _RUN.finditer(text)]


def parse_session(text: str) -> str:
    """Return the label of the last session in the path `text`, or '' if it has none."""
    labels = [match[match.lastgroup or 0] for match in _SESSION.finditer(text)]
    return labels[-1] if labels else ""


def rewrite_path(text: str, dropped_spans: list[Span], id_spans: list[Span]) -> str:
    """Replace `id_spans` of the path `text` by `{id}`; delete `dropped_spans` with separators."""
    characters = list(text)
    for start, stop in dropped_spans:
        characters[start:stop] = ["\0"] * (stop - start)
    for start, stop in id_spans:
        field = "sub-{id}" if text.startswith("sub-", start) else "{id}"
        characters[start:stop] = [field] + [""] * (stop - start - 1)
    marked = re.sub(r"\0+(?:[-_. ]\0+)*", "\0", "".join(characters))
    return re.sub(r"(?<![^/])\0[-_./ ]|[-_. ]?\0", "", marked)


def remove_session_and_run(text: str) -> str:
    """Return the path `text` without its session and run names."""
    return rewrite_path(text, find_session_spans(text) + find_run_spans(text), [])


@dataclass(frozen=True)
class CandidateFile:
    """A file that may be a scan."""

    path: Path
    relative_stem: str  # path relative to the cohort's root, without the extension
    field_spans: dict[str, list[Span]]  # each occurrence of a pattern's {id}, {session} and so on
    hemispheres: HemispherePair | None = None  # of GIFTI and MGH surface data; `path` is the left

    @property
    def session(self) -> str:
        """The label of the pattern's `{session}`, else of the path's last session, else ''."""
        if "session" in self.field_spans:
            return self.relative_stem[slice(*self.field_spans["session"][0])]
        return parse_session(self.relative_stem)

    @property
    def run_spans(self) -> list[Span]:
        return find_run_spans(self.relative_stem) + self.field_spans.get("run", [])

    @property
    def session_and_run_spans(self) -> list[Span]:
        """The spans of `relative_stem` that name a session or a run."""
        return (
            find_session_spans(self.relative_stem)
            + self.field_spans.get("session", [])
            + self.run_spans
        )


class PathPattern:
    """A glob for the end of a path, which may mark `{id}`, `{session}`, `{run}` and `{hemi}`."""

    def __init__(self, glob: str) -> None:
        self.glob = glob.replace("\\", "/").removeprefix("./").replace("**/", "*")
        if re.search(r"\*\{\w+\}|\{\w+\}[*{]", self.glob.replace("{hemi}", "hemi")):
            raise RecipeError(
                f"In the pattern '{glob}', nothing shows where a field in braces starts or ends. "
                "Put literal characters between the field and the adjacent * or field."
            )
        self._field_by_group: dict[str, str] = {}

        def build_group(match: re.Match[str]) -> str:
            field = match[2]
            if field in self._field_by_group:  # a repeated field must match the same text
                group, expression = f"{field}{len(self._field_by_group)}", f"(?P={field})"
            elif field == "hemi":
                group, expression = field, HEMISPHERE_FIELD
            else:
                group, expression = field, "sub-[^_./]+" if match[1] else "[^/]+?"
            self._field_by_group[group] = field
            return f"(?P<{group}>{expression})"

        expression = _FIELD.sub(build_group, fnmatch.translate(self.glob))
        self._regex = re.compile("(?:.*/)?" + expression)

    def match(self, path: Path, text: str, extension: str) -> CandidateFile | None:
        """Return the file with the spans of its fields in `text`, or None if it does not match.

        A pattern that omits the path's session and run matches all sessions and runs.
        """
        fields = defaultdict(list)
        if match := self._regex.match(text + extension):
            for group, field in self._field_by_group.items():
                fields[field].append((match.start(group), min(match.end(group), len(text))))
        elif match := self._regex.match(remove_session_and_run(text) + extension):
            start = len(text)
            for group, field in reversed(self._field_by_group.items()):
                if (start := text.rfind(match[group], 0, start)) < 0:
                    return None
                fields[field].insert(0, (start, start + len(match[group])))
        return CandidateFile(path, text, dict(fields)) if match else None
