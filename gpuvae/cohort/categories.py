"""Normalise class labels, and recognise the label of a control class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpuvae.cohort import numeric_parsing

_SEX_SYNONYMS = {"m": "male", "man": "male", "f": "female", "woman": "female"}
_YES_NO_SYNONYMS = {"y": "yes", "n": "no"}
_CONTROL_LABEL = re.compile(
    r".*(control|healthy|typical).*|hc|hcs|hv|td|tdc|tc|nt|cn|nc|cu|con|cont|ctrl?|ctl|normal"
    r"|no|none|false|neg(ative)?|absent|unaffected|placebo|sham|baseline|pre|before|rest"
    r"|(non?|not|without)[-_ ].*|non(carrier|responder|smoker)s?"
)
_NON_CONTROL_LABEL = re.compile(r"\b(un|a|schizo)(controlled|healthy|typical)")


def normalize_labels(cells: Sequence[str]) -> list[str]:
    """Return a canonical key for each label: `M`, `m` and `Male` share one, as do `2` and `2.0`."""
    distinct = list(set(cells))
    keys = [" ".join(unicodedata.normalize("NFKC", cell).casefold().split()) for cell in distinct]
    keys = [
        key if np.isnan(n := numeric_parsing.parse_number(key)) else f"{n:.15g}" for key in keys
    ]
    for synonyms in (_SEX_SYNONYMS, _YES_NO_SYNONYMS):
        if set(keys) & set(synonyms.values()):
            keys = [synonyms.get(key, key) for key in keys]
    key_by_cell = dict(zip(distinct, keys, strict=True))
    return [key_by_cell[cell] for cell in cells]


def merge_spellings(cells: list[str]) -> list[str]:
    """Replace each label with the most common spelling of its class."""
    keys = normalize_labels(cells)
    spelling: dict[str, str] = {}
    for (key, cell), _ in Counter(sorted(zip(keys, cells, strict=True))).most_common():
        spelling.setdefault(key, cell)
    return [spelling[key] for key in keys]


def get_class_indices(labels: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return each label's index in `classes`, ignoring spelling, or None if it is absent."""
    keys = normalize_labels([*classes, *labels])
    index_by_key = {key: index for index, key in enumerate(keys[: len(classes)])}
    return [index_by_key.get(key) for key in keys[len(classes) :]]


def find_control_class(classes: Sequence[str]) -> int | None:
    """Return the index of the only one of `classes` that denotes controls, or else None."""
    keys = enumerate(normalize_labels(classes))
    controls = [
        i for i, key in keys if _CONTROL_LABEL.fullmatch(key) and not _NON_CONTROL_LABEL.search(key)
    ]
    return controls[0] if len(controls) == 1 else None
