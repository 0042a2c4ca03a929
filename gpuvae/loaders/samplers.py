"""Samplers: the volume indices of each batch."""

import functools
from typing import Protocol

import numpy as np


class BatchSampler(Protocol):
    """Batches of volume indices. A batch depends only on its index, so resuming is exact."""

    def __len__(self) -> int: ...
    def __getitem__(self, batch_index: int, /) -> np.ndarray: ...


class ShuffledBatchSampler:
    """Fixed-size batches of volume indices, taken from consecutive shuffled epochs.

    There is one batch for each training step in `steps`. Volumes with the same `group_indices`
    entry, such as one participant's, stay adjacent. Each process takes its `shard` of every batch.
    """

    def __init__(
        self,
        volume_indices: np.ndarray,
        batch_size: int,
        steps: range,
        seed: int,
        group_indices: np.ndarray | None = None,
        shard: slice = slice(None),
    ) -> None:
        @functools.lru_cache(maxsize=2)
        def shuffle_epoch(epoch: int) -> np.ndarray:
            shuffled = np.random.default_rng([seed, epoch]).permutation(len(volume_indices))
            return volume_indices[
                shuffled
                if group_indices is None
                else shuffled[group_indices].argsort(kind="stable")
            ]

        self._shuffle_epoch = shuffle_epoch
        self._n_volumes = len(volume_indices)
        self._batch_size = batch_size
        self._steps = steps
        self._shard = shard

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, batch_index: int) -> np.ndarray:
        start = self._steps[batch_index] * self._batch_size
        size = self._n_volumes
        stop = start + self._batch_size
        parts = [
            self._shuffle_epoch(epoch)[max(start - epoch * size, 0) : stop - epoch * size]
            for epoch in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(parts)[self._shard]
