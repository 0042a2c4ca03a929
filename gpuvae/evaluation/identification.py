"""Participant identification: how often a scan's features match that participant's other scan."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from gpuvae.latents.feature_set import FeatureSet
from gpuvae.latents.latents import Latents
from gpuvae.runtime.arrays import Array, get_array_module
from gpuvae.views import VIEWS

_MIN_FRAMES = 4


def _count_correct_matches(first: Array, second: Array) -> float:
    """Count the rows whose most correlated row in the other matrix has the same index.

    Both matrices are (n, n_features). The count is averaged over both directions.
    """
    xp = get_array_module(first)
    centred = [rows - first.mean(axis=0) for rows in (first, second)]
    first_normalized, second_normalized = (
        rows / (xp.linalg.norm(rows, axis=1, keepdims=True) + 1e-20) for rows in centred
    )
    similarity = first_normalized @ second_normalized.T
    diagonal = xp.arange(len(similarity))
    return sum(float((similarity.argmax(axis=axis) == diagonal).sum()) for axis in (0, 1)) / 2


def compute_identification(
    latents: Latents, features: FeatureSet, participant_ids: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return a record of correct matches among `participant_ids` for each applicable view.

    Repeat scans are matched if two or more participants have them, otherwise halves of one scan.
    """
    scans = defaultdict(list)
    for index in latents.roster.get_scan_indices(participant_ids):
        scans[latents.roster.scans[index].person].append(index)
    pairs = np.array([indices[:2] for indices in scans.values() if len(indices) > 1])
    records = []
    for view, extractor in features.extractors.items():
        first_scans = latents.get_view_latents(
            view, np.array([indices[0] for indices in scans.values()])
        )
        start, length = first_scans.spans.T
        if len(pairs) > 1:
            between = "repeat scans"
            paired_latents = [latents.get_view_latents(view, member) for member in pairs.T]
        elif VIEWS[view].has_time and len(start) > 1 and length.min() >= _MIN_FRAMES:
            between = "halves of a scan"
            half = length // 2
            paired_latents = [
                replace(first_scans, spans=np.c_[first, half]) for first in (start, start + half)
            ]
        else:
            continue
        first, second = (extractor(member)[""] for member in paired_latents)
        if first.ndim == 2:
            keys = {"model": latents.model, "view": view, "between": between}
            records.append(keys | {"n": len(first), "hits": _count_correct_matches(first, second)})
    return records
