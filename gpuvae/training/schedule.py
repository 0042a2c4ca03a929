"""The training schedule of one view: data split, batches, step count and learning rate."""

import math
from dataclasses import dataclass

import numpy as np

from gpuvae.config.recipe import Recipe, TrainSettings
from gpuvae.indexing import sample_evenly
from gpuvae.loaders.dataset import VolumeDataset
from gpuvae.loaders.samplers import ShuffledBatchSampler
from gpuvae.networks.base import VAE
from gpuvae.runtime import distributed

BASE_STEPS = 600  # the default step count is this plus one epoch
_VALIDATION_FRACTION = 0.03
_WARM_UP_FRACTION = 0.1
_REPORT_COUNT = 20
_MIN_REPORT_INTERVAL = 5
_MAX_REPORT_INTERVAL = 500


@dataclass(frozen=True, eq=False)
class Schedule:
    """One view's training and validation volumes, batch size and step count."""

    settings: TrainSettings
    seed: int
    train_indices: np.ndarray  # indices of volumes
    validation_indices: np.ndarray
    participant_indices: np.ndarray | None  # per training volume, with train.batch_people
    batch_size: int
    default_step_count: int | None = None  # of a VAE that starts near its optimum

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train_indices) / self.batch_size)

    @property
    def step_count(self) -> int:
        limits = (self.settings.max_steps, self.settings.epochs * self.steps_per_epoch)
        return min(
            filter(None, limits),
            default=self.default_step_count or BASE_STEPS + self.steps_per_epoch,
        )

    @property
    def report_interval(self) -> int:
        """The number of steps between rows of the training history."""
        max_interval = min(
            _MAX_REPORT_INTERVAL,
            self.steps_per_epoch if self.settings.patience else self.step_count,
        )
        return min(
            max(math.ceil(self.step_count / _REPORT_COUNT), _MIN_REPORT_INTERVAL), max_interval
        )

    def build_sampler(self, start_step: int) -> ShuffledBatchSampler:
        """Return the sampler of this process's training batches, from `start_step` onwards."""
        shard = slice(distributed.get_rank(), None, distributed.get_world_size())
        steps = range(start_step, self.step_count)
        return ShuffledBatchSampler(
            self.train_indices, self.batch_size, steps, self.seed, self.participant_indices, shard
        )

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`: constant, or linear warm-up and cosine decay."""
        if self.settings.schedule == "constant":
            return self.settings.learning_rate
        warm_up_steps = math.ceil(_WARM_UP_FRACTION * self.step_count)
        decay_progress = max(step + 1 - warm_up_steps, 0) / (self.step_count + 1 - warm_up_steps)
        fraction = min((step + 1) / warm_up_steps, (1 + math.cos(math.pi * decay_progress)) / 2)
        return self.settings.learning_rate * fraction


def _get_validation_fraction(settings: TrainSettings, new_vae: VAE | None) -> float:
    """Resolve `train.held_back` to the fraction of participants used for validation."""
    if settings.held_back != "auto":
        return settings.held_back
    return (
        0
        if new_vae and new_vae.starts_at_optimum and not settings.patience
        else _VALIDATION_FRACTION
    )


def build_schedule(
    dataset: VolumeDataset, participant_ids: list[str], recipe: Recipe, new_vae: VAE | None = None
) -> Schedule:
    """Split the participants into training and validation sets, and return the `Schedule`.

    `new_vae` is the VAE if it is trained from scratch, and None if it is fine-tuned.
    """
    settings = recipe.train
    shuffled = np.random.default_rng(recipe.seed).permutation(participant_ids).tolist()
    fraction = _get_validation_fraction(settings, new_vae)
    n_validation = min(math.ceil(fraction * len(participant_ids)), len(participant_ids) - 1)
    train = dataset.get_participant_volumes(shuffled[n_validation:])
    validation = dataset.get_participant_volumes(shuffled[:n_validation])
    batch_size = settings.batch_size
    participant_indices = None
    if settings.batch_people:
        ids_by_scan = np.array([scan.person for scan in dataset.store.scans])
        ids_by_volume = ids_by_scan[dataset.scan_indices[train]]
        unique_ids, participant_indices = np.unique(ids_by_volume, return_inverse=True)
        batch_size = round(settings.batch_people * len(train) / len(unique_ids))
    batch_size = max(batch_size, distributed.get_world_size())
    # Early stopping needs a less noisy validation loss than a plotted curve does.
    validation = sample_evenly(validation, max(len(train) // 20, 64) if settings.patience else 64)
    default_step_count = new_vae.default_step_count if new_vae else None
    return Schedule(
        settings,
        recipe.seed,
        train,
        validation,
        participant_indices,
        batch_size,
        default_step_count,
    )
