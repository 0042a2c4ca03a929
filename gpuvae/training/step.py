"""One optimiser step, with no host synchronisation. On a GPU it is compiled and replayed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gpuvae.config.recipe import TrainSettings
from gpuvae.loaders.batches import Batch
from gpuvae.networks.optimizer import AdamW
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import Backend
from gpuvae.training.model import ViewVAE

_EAGER_STEPS = 2  # compilation and lazy initialisation must precede capture
_RECOMPILE_LIMIT = 10_000
_MIN_STEPS_TO_COMPILE = 10_000  # shorter training does not recover the compilation time
_AUGMENTED_FRACTION = 0.5


def _compute_loss(network: ViewVAE, batch: Batch, noise: Tensor, variant: Tensor | None) -> Tensor:
    return network.forward(batch, noise, variant)


@functools.cache
def _compile_loss(
    backend: str = "inductor",
) -> Callable[[ViewVAE, Batch, Tensor, Tensor | None], Tensor]:
    """Return the compiled loss function. Weights are inputs, so every fold's network reuses it."""
    compiled = torch.compile(_compute_loss, backend=backend, dynamic=False)
    # Each view, size and prior in a sweep recompiles, and torch's default limit is 8.
    limits = {"recompile_limit": _RECOMPILE_LIMIT, "accumulated_recompile_limit": _RECOMPILE_LIMIT}
    return torch._dynamo.config.patch(limits)(compiled)


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class TrainingStep:
    """A callable that runs one optimiser step on a network."""

    def __init__(
        self,
        network: ViewVAE,
        settings: TrainSettings,
        backend: Backend,
        batch_size: int,
        seed: int,
        step_count: int,
    ) -> None:
        self._network = network
        self._settings = settings
        self._backend = backend
        self._batch_size = batch_size
        self._seed = seed
        device = backend.device
        self._generator = torch.Generator(device)
        self._noise = torch.empty(batch_size, network.vae.noise_dim, device=device)
        use_augmentation = settings.augment and network.view.n_variants
        self._variant = (
            torch.zeros(batch_size, dtype=torch.long, device=device) if use_augmentation else None
        )
        self.loss_sum = torch.zeros(3, device=device)  # loss, reconstruction, KL; the caller resets
        self.optimiser = AdamW(
            network.parameters(), betas=settings.betas, weight_decay=settings.weight_decay
        )
        is_long = step_count >= _MIN_STEPS_TO_COMPILE
        use_compilation = is_long if settings.compile == "auto" else settings.compile
        self._loss = _compile_loss() if backend.on_gpu and use_compilation else _compute_loss
        self._shard = slice(distributed.get_rank(), None, distributed.get_world_size())
        self._use_cuda_graph = backend.on_gpu and distributed.get_world_size() == 1
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Batch = []
        self._call_count = 0

    def _prepare_step(self, step_index: int, learning_rate: float) -> None:
        """Draw the step's noise and augmentations, and set its learning rate.

        The random seed depends on `step_index`, so a resumed run repeats the step exactly.
        """
        self._generator.manual_seed(hash((self._seed, step_index)) % 2**63)
        self._noise.normal_(generator=self._generator)
        if self._variant is not None:
            n_variants = self._network.view.n_variants
            self._variant.random_(
                round(n_variants / _AUGMENTED_FRACTION), generator=self._generator
            )
            self._variant.masked_fill_(self._variant >= n_variants, 0)
        self.optimiser.learning_rate.fill_(learning_rate * self._network.vae.learning_rate_scale)

    def _run_optimizer_step(self, batch: Batch) -> None:
        """Accumulate gradients over micro-batches, sum them across ranks and update the weights."""
        self.optimiser.zero_grad()
        frames_per_pass = self._network.get_frames_per_pass(self._backend, training=True)
        pass_count = -(-len(batch[0]) // frames_per_pass)
        micro_batch_size = -(-len(batch[0]) // pass_count)
        for start in range(0, len(batch[0]), micro_batch_size):
            micro_batch = slice(start, start + micro_batch_size)
            variant = None if self._variant is None else self._variant[self._shard][micro_batch]
            rows = [column[micro_batch] for column in batch]
            noise = self._noise[self._shard][micro_batch]
            with self._backend.autocast(self._settings.precision):
                loss = self._loss(self._network, rows, noise, variant) / self._batch_size
            loss[0].backward()
            self.loss_sum += loss.detach()
        distributed.all_reduce_sum(
            [p.grad for p in self._network.parameters() if p.grad is not None]
        )
        if self._settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._network.parameters(), self._settings.clip_norm)
        self.optimiser.step()

    def _replay_cuda_graph(self, batch: Batch) -> None:
        """Run the optimiser step as a CUDA graph, which is captured after the eager warm-up."""
        self._inputs = self._inputs or [torch.empty_like(column) for column in batch]
        for static_input, column in zip(self._inputs, batch, strict=True):
            static_input.copy_(column)
        if self._graph is None:
            main_stream = torch.cuda.current_stream()
            side_stream = _get_side_stream(self._backend.device)
            if self._call_count < _EAGER_STEPS:
                side_stream.wait_stream(main_stream)
                with torch.cuda.stream(side_stream):
                    self._run_optimizer_step(self._inputs)
                main_stream.wait_stream(side_stream)
                return
            self._graph = torch.cuda.CUDAGraph()
            # The loaders' threads continue to use CUDA during the capture.
            with torch.cuda.graph(
                self._graph, stream=side_stream, capture_error_mode="thread_local"
            ):
                self._run_optimizer_step(self._inputs)
        self._graph.replay()

    def __call__(self, batch: Batch, step_index: int, learning_rate: float) -> None:
        """Train on `batch`, which is this process's shard of the batch for `step_index`."""
        self._prepare_step(step_index, learning_rate)
        self._replay_cuda_graph(batch) if self._use_cuda_graph else self._run_optimizer_step(batch)
        self._call_count += 1
