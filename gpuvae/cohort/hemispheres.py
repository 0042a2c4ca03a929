"""Pair the files of a scan that is saved with one file for each hemisphere."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_LABEL_PAIRS = (
    *(("lh", "rh"), ("LH", "RH")),
    *(("left", "right"), ("Left", "Right"), ("LEFT", "RIGHT")),
    *(("L", "R"), ("l", "r")),
)
HEMISPHERE_FIELD = "|".join(label for pair in _LABEL_PAIRS for label in pair)  # a regex
_PAIR_BY_LABEL = {label: pair for pair in _LABEL_PAIRS for label in pair}
# In order of precedence, since a lone L may also be a task's condition.
_LABEL_PATTERNS = tuple(
    map(
        re.compile,
        (
            r"(?<=hemi-)[LR](?![A-Za-z0-9])",
            r"(?<![A-Za-z])[lr]h(?![A-Za-z])",
            r"(?<![A-Za-z0-9])(?:[LR]|[LR]H)(?![A-Za-z0-9])",
            r"(?<![A-Za-z])(?:[Ll]eft|[Rr]ight|LEFT|RIGHT)(?![A-Za-z])",
        ),
    )
)


class HemispherePair(NamedTuple):
    """The paths of both hemispheres' files, which need not exist."""

    left: Path
    right: Path


def build_pair(path: Path, spans: Sequence[tuple[int, int]]) -> HemispherePair:
    """Return the paths with each hemisphere's label at the `spans` of `path.as_posix()`."""
    texts = [path.as_posix()] * 2
    for start, stop in sorted(spans, reverse=True):
        labels = _PAIR_BY_LABEL[path.as_posix()[start:stop]]
        texts = [t[:start] + label + t[stop:] for t, label in zip(texts, labels, strict=True)]
    return HemispherePair(*map(Path, texts))


def _list_pairs(path: Path) -> list[HemispherePair]:
    """Return the pairs that `{hemi}`, or the labels in the file's or directory's name, denote."""
    text = path.as_posix()
    if "{hemi}" in text:
        return [
            HemispherePair(*(Path(text.replace("{hemi}", label)) for label in labels))
            for labels in _LABEL_PAIRS
        ]
    name_start = len(text) - len(path.name)
    directory_start = max(name_start - len(path.parent.name) - 1, 0)
    for start in (name_start, directory_start):
        for pattern in _LABEL_PATTERNS:
            if spans := [match.span() for match in pattern.finditer(text, start)]:
                all_spans = [match.span() for match in pattern.finditer(text, directory_start)]
                choices = dict.fromkeys([*zip(spans), tuple(spans), tuple(all_spans)])
                return [build_pair(path, choice) for choice in choices]
    return []


def find_pair(path: Path) -> HemispherePair | None:
    """Return the pair that the file at `path` belongs to, or None if it names no hemisphere.

    `path` may have `{hemi}` for the label. An id may spell a label by chance, as `sub-lh01` does,
    so the pair with the most existing files is preferred.
    """
    return max(_list_pairs(path), key=lambda pair: sum(map(os.path.lexists, pair)), default=None)


def remove_hemisphere_label(name: str) -> str:
    """Return a file's `name` without its hemisphere's label and one adjacent separator."""
    for pattern in _LABEL_PATTERNS:
        if match := pattern.search(name):
            before, after = name[: match.start()].removesuffix("hemi-"), name[match.end() :]
            return re.sub(r"[-_.]$", "", before) + after if before else after.lstrip("-_.")
    return name
