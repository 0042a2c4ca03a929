"""Train one view's VAE."""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuvae.display import create_progress_bar
from gpuvae.errors import TrainingError
from gpuvae.indexing import sample_evenly, split_into_batches
from gpuvae.loaders.batches import Batch, load_batches
from gpuvae.loaders.dataset import VolumeDataset
from gpuvae.networks.gaussian_vae import GaussianVAE
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import Backend
from gpuvae.training.checkpoint import TrainingProgress, load_checkpoint, save_checkpoint
from gpuvae.training.model import ViewVAE
from gpuvae.training.schedule import Schedule
from gpuvae.training.step import TrainingStep
from gpuvae.views import VIEWS

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 10.0
_MIN_EXPLAINED_VARIANCE = 0.01
_MONITORED_VOLUME_COUNT = 32


class _DataWaitTimer:
    """Measure the time that the device waits for batches.

    A GPU runs asynchronously, so its waits are sampled with CUDA events.
    """

    _GPU_SAMPLING_INTERVAL = 16

    def __init__(self, backend: Backend) -> None:
        self._on_gpu = backend.on_gpu
        self._seconds = 0.0
        self._call_count = 0
        self._events: list[list[torch.Event]] = []

    def fetch_batch(self, loader: Iterator[Batch]) -> Batch:
        """Return the next batch of `loader`, and record the wait."""
        self._call_count += 1
        if not self._on_gpu:
            start_time = time.perf_counter()
            batch = next(loader)
            self._seconds += time.perf_counter() - start_time
            return batch
        if self._call_count % self._GPU_SAMPLING_INTERVAL:
            return next(loader)
        self._events.append([torch.Event("cuda", enable_timing=True) for _ in range(2)])
        self._events[-1][0].record()
        batch = next(loader)
        self._events[-1][1].record()
        return batch

    def pop_wait_seconds(self) -> float:
        """Return the seconds waited since the last call, and reset. The device must be idle."""
        sampled = sum(start.elapsed_time(end) for start, end in self._events) / 1000
        seconds = self._seconds + sampled * self._GPU_SAMPLING_INTERVAL
        self._seconds = 0.0
        self._events = []
        return seconds


class Trainer:
    """The training loop of one view's VAE, with validation, early stopping and checkpoints."""

    def __init__(
        self,
        view: str,
        network: ViewVAE,
        dataset: VolumeDataset,
        schedule: Schedule,
        backend: Backend,
    ) -> None:
        self._view = view
        self._network = network
        self._dataset = dataset
        self._schedule = schedule
        self._settings = schedule.settings
        self._backend = backend
        self._step = TrainingStep(
            network,
            self._settings,
            backend,
            schedule.batch_size,
            schedule.seed,
            schedule.step_count,
        )

    def _load_batches(self, indices: np.ndarray) -> Iterator[Batch]:
        sampler = split_into_batches(indices, self._network.get_frames_per_pass(self._backend))
        return load_batches(self._dataset, sampler, self._backend, self._settings.feed)

    def _load_rows(self, indices: np.ndarray, batch_size: int) -> Iterator[torch.Tensor]:
        loader = load_batches(
            self._dataset,
            split_into_batches(indices, batch_size),
            self._backend,
            self._settings.feed,
        )
        return map(self._network.view, loader)

    @torch.no_grad()
    def _compute_mean_losses(self, indices: np.ndarray) -> list[float]:
        """Return the mean loss, reconstruction and KL terms of the volumes, without augmentation.

        They are NaN if `indices` is empty.
        """
        device = self._backend.device
        generator = torch.Generator(device).manual_seed(0)  # fixed noise makes losses comparable
        total = torch.zeros(3, device=device)
        for batch in self._load_batches(indices):
            noise = torch.empty(len(batch[0]), self._network.vae.noise_dim, device=device)
            with self._backend.autocast(self._settings.precision):
                total += self._network(batch, noise.normal_(generator=generator))
        return (total / len(indices)).tolist()

    def compute_validation_loss(self) -> float:
        """Return the mean loss per validation volume, or NaN if there are none."""
        return self._compute_mean_losses(self._schedule.validation_indices)[0]

    @torch.no_grad()
    def describe_convergence_failure(self) -> str:
        """Return a warning if reconstructions explain under 1% of the training frames' variance.

        Otherwise, or if the VAE has no decoder, return an empty string.
        """
        vae = self._network.vae
        pairs = []
        if vae.decoder is None:
            return ""
        for batch in self._load_batches(
            sample_evenly(self._schedule.train_indices, _MONITORED_VOLUME_COUNT)
        ):
            rows = self._network.view(batch)
            with self._backend.autocast(self._settings.precision):
                pairs.append(torch.stack([rows, vae.decoder(vae.encode(rows))]))
        rows, decoded = torch.cat(pairs, dim=1)
        if len(rows) < 2:
            return ""
        explained = float(1 - (decoded - rows).var(dim=0).mean() / rows.var(dim=0).mean())
        if explained >= _MIN_EXPLAINED_VARIANCE:
            return ""
        return (
            f"The {self._view} VAE did not converge: it reconstructs none of the differences "
            "between its training frames. Train for longer, lower train.learning_rate or try "
            "another seed."
        )

    def _record_progress(
        self, progress: TrainingProgress, step: int, start_time: float, wait_timer: _DataWaitTimer
    ) -> None:
        """Append a history row for `step`, and keep the best weights for early stopping.

        Raises:
            TrainingError: The training or validation loss is not finite.
        """
        distributed.all_reduce_sum([self._step.loss_sum])
        step_count = step - progress.step
        progress.step = step
        loss, reconstruction, kl = (self._step.loss_sum / step_count).tolist()
        seconds = time.perf_counter() - start_time
        self._step.loss_sum.zero_()
        if not VIEWS[self._view].has_time:
            # These steps' losses vary more with their random scans and augmentations than with the
            # weights: a shifted smooth map has a far higher loss than the map itself.
            sample = sample_evenly(self._schedule.train_indices, _MONITORED_VOLUME_COUNT)
            loss, reconstruction, kl = distributed.run_on_rank_zero(
                lambda: self._compute_mean_losses(sample)
            )
        validation_loss = distributed.run_on_rank_zero(self.compute_validation_loss)
        if not math.isfinite(
            loss + (validation_loss if len(self._schedule.validation_indices) else 0)
        ):
            raise TrainingError(
                f"Training of the {self._view} VAE stopped at step {step}: its loss is not finite. "
                "Lower train.learning_rate, or set train.precision=float32."
            )
        progress.history.append(
            {
                "view": self._view,
                "step": step,
                "loss": loss,
                "reconstruction": reconstruction,
                "kl": kl,
                "held_back_loss": validation_loss,
                "frames_per_second": step_count * self._schedule.batch_size / seconds,
                "data_wait": wait_timer.pop_wait_seconds() / seconds,
            }
        )
        if self._settings.patience and validation_loss < progress.best_loss:
            progress.best_step = step
            progress.best_loss = validation_loss
            progress.best_weights = {k: v.clone() for k, v in self._network.state_dict().items()}

    def _should_stop_early(self, progress: TrainingProgress) -> bool:
        """Return whether the validation loss has not improved for `train.patience` epochs."""
        max_steps_without_improvement = self._settings.patience * self._schedule.steps_per_epoch
        return (
            bool(progress.best_weights)
            and progress.step - progress.best_step >= max_steps_without_improvement
        )

    def _resume_or_initialize(
        self, checkpoint: Path | None, from_scratch: bool
    ) -> TrainingProgress:
        """Restore `checkpoint` if it exists. Otherwise fit the view and initialise the VAE."""
        if checkpoint and distributed.run_on_rank_zero(checkpoint.exists):
            progress = load_checkpoint(checkpoint, self._network, self._step.optimiser)
            log.info("The %s VAE resumes from step %d.", self._view, progress.step)
            return progress
        self._network.view.fit(self._load_batches(self._schedule.train_indices))
        vae = self._network.vae
        if from_scratch:
            with self._backend.autocast(self._settings.precision):
                vae.initialize_weights(self._load_rows, self._schedule.train_indices)
        if isinstance(vae, GaussianVAE) and vae.prior is not None:
            vae.prior.longest.fill_(
                self._dataset.frame_indices[self._schedule.train_indices].max() + 1
            )
        return TrainingProgress()

    def train_network(
        self, checkpoint: Path | None, from_scratch: bool = True
    ) -> list[dict[str, Any]]:
        """Train the network in place, and return the rows of its training history.

        Args:
            checkpoint: The file to resume from and to save progress in, or None.
            from_scratch: Whether to initialise the VAE's weights. False for fine-tuning.
        """
        schedule = self._schedule
        progress = self._resume_or_initialize(checkpoint, from_scratch)
        batch_size = schedule.batch_size
        step_count = schedule.step_count
        report_interval = schedule.report_interval
        loader = load_batches(
            self._dataset, schedule.build_sampler(progress.step), self._backend, self._settings.feed
        )
        wait_timer = _DataWaitTimer(self._backend)
        start_time = save_time = time.perf_counter()
        with create_progress_bar(
            f"train {self._view}", step_count * batch_size, progress.step * batch_size
        ) as bar:
            for step_index in range(progress.step, step_count):
                self._step(
                    wait_timer.fetch_batch(loader),
                    step_index,
                    schedule.get_learning_rate(step_index),
                )
                bar.update(batch_size)
                if (step_index + 1) % report_interval and step_index + 1 < step_count:
                    continue
                self._record_progress(progress, step_index + 1, start_time, wait_timer)
                bar.set_postfix(loss=progress.history[-1]["loss"], refresh=False)
                if self._should_stop_early(progress):
                    break
                if (
                    checkpoint
                    and not distributed.get_rank()
                    and time.perf_counter() > save_time + CHECKPOINT_SECONDS
                ):
                    save_checkpoint(checkpoint, self._network, self._step.optimiser, progress)
                    save_time = time.perf_counter()
                start_time = time.perf_counter()
        if progress.best_weights:
            self._network.load_state_dict(progress.best_weights)
        frames_per_second, wait_fraction = np.median(
            [(row["frames_per_second"], row["data_wait"]) for row in progress.history], 0
        )
        last = progress.history[-1]
        log.info(
            "Trained %s: %d steps, reconstruction %.1f, KL %.1f, loss %.1f%s, "
            "%.0f frames/s, %.0f%% data wait.",
            self._view,
            progress.step,
            last["reconstruction"],
            last["kl"],
            last["loss"],
            f", validation {last['held_back_loss']:.1f}"
            if len(schedule.validation_indices)
            else "",
            frames_per_second,
            100 * wait_fraction,
        )
        return progress.history
