"""The samples that a normative model maps, with their reference weights and groups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

REFERENCE_GROUP = "reference"

type Groups = Mapping[str, np.ndarray]  # masks of the mapped samples, by name


def compute_weights(participant_ids: np.ndarray, is_reference: np.ndarray) -> np.ndarray:
    """Return (n,) weights that sum to 1 for each reference participant, and are otherwise 0."""
    indices = pd.factorize(participant_ids)[0]
    return np.asarray(is_reference / np.bincount(indices, is_reference).clip(min=1)[indices])


@dataclass(frozen=True, eq=False)
class Samples:
    """The mapped samples. A sample is a participant or one visit, and has one row in each array.

    Every estimate that is applied to a sample excludes that sample's group. Reference participants
    and their relatives are therefore scored as new participants are.

    Attributes:
        design: (n, d): an indicator column for each site, then the covariates.
        site_indices: The index of each sample's site.
        frame_counts: The frames of all its scans. A 3D scan counts as one.
        participant_ids: Its participant.
        group_ids: Its group of relatives and duplicates.
        is_reference: Whether the estimates use it.
    """

    design: np.ndarray
    site_indices: np.ndarray
    frame_counts: np.ndarray
    participant_ids: np.ndarray
    group_ids: np.ndarray
    is_reference: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        return compute_weights(self.participant_ids, self.is_reference)

    @cached_property
    def is_ranked(self) -> np.ndarray:
        """Marks each reference participant's first sample, so that visits do not count twice."""
        return self.select_first_visits(self.is_reference)

    def select_first_visits(self, is_member: np.ndarray) -> np.ndarray:
        """Return a mask of each participant's first sample among those that `is_member` marks."""
        keys = pd.DataFrame({"id": self.participant_ids, "is_member": is_member})
        return np.asarray(is_member & ~keys.duplicated().to_numpy())

    @property
    def site_count(self) -> int:
        return int(self.site_indices.max()) + 1

    @cached_property
    def site_weights(self) -> np.ndarray:
        """(n_sites, n): each sample's weight, in its site's row."""
        return np.asarray((self.site_indices == np.arange(self.site_count)[:, None]) * self.weights)

    def iterate_reference_groups(self) -> Iterator[list[int]]:
        """Yield the row indices of each group that has a reference sample."""
        for group_id in np.unique(self.group_ids[self.is_reference]):
            yield np.flatnonzero(self.group_ids == group_id).tolist()


def to_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    """Copy a host array to the device and dtype of `like`."""
    return torch.tensor(array, dtype=like.dtype, device=like.device)
