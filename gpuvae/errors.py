"""User-facing errors and message helpers. The CLI exits with status 2 and no traceback on them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

_MAX_LISTED_FILES = 25
_PATH_OR_NUMBER = re.compile(r"\S*/\S*|\S*\d\S*")


@dataclass(frozen=True)
class FileProblem:
    """Why the file at `path` cannot be used. The `cause` includes the fix."""

    path: Path
    cause: str

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class GpuvaeError(Exception):
    """A problem with the inputs, the settings or the machine that the user can fix."""


class RecipeError(GpuvaeError):
    """A setting is unknown, invalid or incompatible with the data."""


class CohortError(GpuvaeError):
    """The scans and the participants table do not make a usable cohort."""


class ScanError(CohortError):
    """A scan cannot be used."""


class ScanFileError(ScanError):
    """One file, which is a scan or belongs to one, cannot be used."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)  # the arguments that unpickling passes on another rank
        self.problem = FileProblem(path, cause)

    def __str__(self) -> str:
        return str(self.problem)


class OutputError(GpuvaeError):
    """A store, model or run cannot be read or written."""


class DeviceError(GpuvaeError):
    """The requested device or library is missing, or out of memory."""


class TrainingError(GpuvaeError):
    """Training diverged."""


def suggest_closest_match(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'X'?" for the one of `choices` closest to `word`, or '' if none is."""
    by_lower_case = {name.lower(): name for name in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def get_registry_entry[T](registry: Mapping[str, T], name: str, setting: str) -> T:
    """Return `registry[name]`, or raise a RecipeError that lists the choices for `setting`."""
    if name not in registry:
        choices = " or ".join(map(repr, registry))
        raise RecipeError(f"The setting {setting} cannot be '{name}': it takes {choices}.")
    return registry[name]


def format_truncated_list(items: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` items with commas, followed by "and N more" for the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def group_messages_by_cause(problems: Iterable[FileProblem | str]) -> list[str]:
    """Return a message for each distinct problem, with files that share a cause listed in one.

    Causes that differ only in their paths and numbers count as the same.
    """
    problems_by_cause = defaultdict(list)
    for problem in problems:
        cause = (
            _PATH_OR_NUMBER.sub("", problem.cause) if isinstance(problem, FileProblem) else problem
        )
        problems_by_cause[cause].append(problem)
    messages = []
    for first, *repeats in problems_by_cause.values():
        paths = [problem.path for problem in repeats if isinstance(problem, FileProblem)]
        names = [path.name for path in paths]
        file_list = format_truncated_list(
            names if len(set(names)) == len(names) else paths, _MAX_LISTED_FILES
        )
        rest = f" In all, {len(paths) + 1:,} files have this fault. The others: {file_list}."
        messages.append(f"{first}{rest}" if paths else str(first))
    return messages


def raise_if_problems(
    problems: Iterable[FileProblem | str], error_type: type[GpuvaeError] = CohortError
) -> None:
    """Raise one `error_type` that lists all `problems` by cause, unless there are none."""
    messages = group_messages_by_cause(problems)
    if len(messages) == 1:
        raise error_type(messages[0])
    if messages:
        raise error_type("\n- ".join([f"{len(messages)} problems:", *messages]))
