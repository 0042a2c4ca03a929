"""The thesis's LSTM probe on latent time series."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpuvae.config.recipe import Recipe
from gpuvae.feature_extractors.base import FeatureBlocks
from gpuvae.io import extract_group, flatten_groups
from gpuvae.networks.layers import SeededLinear
from gpuvae.networks.optimizer import AdamW
from gpuvae.probes.base import Labels, Probe, ProbeInputs, ProbeResult
from gpuvae.probes.tuning import BlockScaler, ScanProblem, fit_on_scans
from gpuvae.runtime.arrays import Array
from gpuvae.runtime.backend import Backend

_DROPOUT = 0.5
_BATCH_SIZE = 16
_LEARNING_RATE = 1e-3
_EARLY_STOPPING_EPOCHS = 8  # without a lower validation loss
_INNER_FOLD_COUNT = 5


class LSTMNetwork(nn.Module):
    """An LSTM whose hidden states (2 * latent_dim each) are concatenated for a linear head."""

    def __init__(
        self, step_count: int, latent_dim: int, output_count: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        hidden_dim = 2 * latent_dim
        # Folds train in threads, so the initial weights must not come from the global generator.
        self.lstm = nn.LSTM(latent_dim, hidden_dim, batch_first=True, device="meta")
        for parameter in self.lstm.to_empty(device="cpu").parameters():
            nn.init.uniform_(parameter, -(hidden_dim**-0.5), hidden_dim**-0.5, generator)
        self.head = SeededLinear(step_count * hidden_dim, output_count, generator)
        self.register_buffer("centre_and_scale", torch.tensor([0.0, 1.0]))  # of the target

    def forward(self, series: Tensor, dropout_generator: torch.Generator | None = None) -> Tensor:
        """Return outputs (n, output_count). Dropout applies only with a `dropout_generator`."""
        # The scales give each input unit variance, and keep long series from saturating the head.
        hidden = self.lstm(series * math.sqrt(series[0].numel()))[0].flatten(1)
        if dropout_generator is not None:
            mask = torch.empty_like(hidden).bernoulli_(1 - _DROPOUT, generator=dropout_generator)
            hidden = hidden * mask / (1 - _DROPOUT)
        outputs: Tensor = self.head(hidden / math.sqrt(series.shape[1]))
        return outputs


@torch.no_grad()
def _predict_in_batches(network: LSTMNetwork, series: Array, backend: Backend) -> Array:
    """Return the network's predictions (n, k) for `series` (n, n_steps, latent_dim)."""
    outputs = torch.cat([network(batch) for batch in backend.to_tensor(series).split(256)])
    outputs = outputs.log_softmax(dim=1) if outputs.shape[1] > 1 else outputs
    centre, scale = network.get_buffer("centre_and_scale")
    return backend.to_array(outputs * scale + centre).astype(float)


@dataclass(frozen=True, eq=False)
class FittedLSTMProbe:
    """A trained LSTM with the scaler of its input features."""

    network: LSTMNetwork
    scaler: BlockScaler
    backend: Backend

    def __call__(self, blocks: FeatureBlocks) -> Array:
        return _predict_in_batches(self.network, self.scaler(blocks), self.backend)

    def to_arrays(self) -> dict[str, Array]:
        state = {
            name: self.backend.to_array(tensor)
            for name, tensor in self.network.state_dict().items()
        }
        return flatten_groups({"network": state}) | self.scaler.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], backend: Backend) -> "FittedLSTMProbe":
        state = {
            name: backend.to_tensor(array)
            for name, array in extract_group("network", arrays).items()
        }
        output_count, width = state["head.weight"].shape
        latent_dim = state["lstm.weight_ih_l0"].shape[1]
        network = LSTMNetwork(
            width // (2 * latent_dim), latent_dim, output_count, torch.Generator()
        )
        network.load_state_dict(state)
        return cls(network.to(backend.device).eval(), BlockScaler.from_arrays(arrays), backend)


def _compute_losses(outputs: Tensor, labels: Tensor, n_classes: int) -> Tensor:
    """Return each row's loss: cross-entropy for classes, or squared error for regression."""
    if n_classes > 2:
        return F.cross_entropy(outputs, labels.long(), reduction="none")
    loss = F.binary_cross_entropy_with_logits if n_classes else F.mse_loss
    return loss(outputs[:, 0], labels, reduction="none")


def train_lstm(
    problem: ScanProblem, scaler: BlockScaler, backend: Backend, epochs: int, seed: int
) -> ProbeResult:
    """Train an LSTM on `problem.train` (n, n_steps, latent_dim), and predict `problem.test`.

    One fifth of the training groups form the validation set for early stopping.
    """
    n_classes = problem.n_classes
    device = backend.device
    centre, scale = (0, 1) if n_classes else (problem.labels.mean(), problem.labels.std() or 1)
    scan_weights = (
        problem.compute_balanced_weights(problem.labels) if n_classes else problem.weights
    )
    series, labels, weights = (
        backend.to_tensor(array).float()
        for array in (problem.train, (problem.labels - centre) / scale, scan_weights)
    )
    is_validation = problem.assign_inner_folds(_INNER_FOLD_COUNT, seed) == 0
    validation_mask = backend.to_tensor(is_validation)
    training_rows = (~validation_mask if (~validation_mask).any() else validation_mask).nonzero()[
        :, 0
    ]
    validation_rows = validation_mask.nonzero()[:, 0]

    def compute_loss(rows: Tensor, dropout_generator: torch.Generator | None = None) -> Tensor:
        outputs = network(series[rows], dropout_generator)
        return (_compute_losses(outputs, labels[rows], n_classes) * weights[rows]).sum()

    output_count = n_classes if n_classes > 2 else 1
    network = LSTMNetwork(
        series.shape[1], series.shape[2], output_count, torch.Generator().manual_seed(seed)
    ).to(device)
    generator = torch.Generator(device).manual_seed(seed + 1)
    optimizer = AdamW(network.parameters(), _LEARNING_RATE)
    best_loss = math.inf
    best_epoch = 0
    best_weights = network.state_dict()
    for epoch in range(epochs):
        network.train()
        order = torch.randperm(len(training_rows), generator=generator, device=device)
        for rows in training_rows[order].split(_BATCH_SIZE):
            optimizer.zero_grad()
            (compute_loss(rows, generator) / _BATCH_SIZE).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            loss = float(sum(map(compute_loss, validation_rows.split(256))))
        if loss < best_loss:
            best_loss = loss
            best_epoch = epoch
            best_weights = copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= _EARLY_STOPPING_EPOCHS:
            break
    network.load_state_dict(best_weights)
    network.get_buffer("centre_and_scale").copy_(torch.tensor([centre, scale]))
    validation_series = problem.split_training_scans(is_validation).test
    return ProbeResult(
        predicted=_predict_in_batches(network, problem.test, backend)[:, None],
        predict_held_out=lambda: (
            np.flatnonzero(is_validation),
            _predict_in_batches(network, validation_series, backend),
        ),
        build_fitted_probe=lambda: FittedLSTMProbe(network, scaler, backend),
    )


def _fit_lstm_probe(
    inputs: ProbeInputs, targets: Sequence[Labels], recipe: Recipe, backend: Backend
) -> list[ProbeResult]:
    """Train one LSTM for each target."""

    def solve_problem(problem: ScanProblem, scaler: BlockScaler) -> ProbeResult:
        return train_lstm(problem, scaler, backend, recipe.probe.lstm_epochs, recipe.seed)

    return [fit_on_scans(inputs, labels, solve_problem, flatten=False) for labels in targets]


LSTM: Probe = Probe(
    "an LSTM on the latent time series", "series", _fit_lstm_probe, FittedLSTMProbe.from_arrays
)
