"""Checkpoints of one view's training, from which it resumes exactly."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from gpuvae.networks.optimizer import AdamW
from gpuvae.training.model import ViewVAE, load_tensors, save_tensors


@dataclass
class TrainingProgress:
    """The state of the training loop. Its field names are keys in checkpoint files."""

    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    best_loss: float = math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # only with early stopping


def save_checkpoint(
    path: Path, network: ViewVAE, optimiser: AdamW, progress: TrainingProgress
) -> None:
    """Write the network weights, optimiser state and `progress` to a safetensors file."""
    groups = {"weights": network.state_dict(), "best": progress.best_weights}
    groups |= {str(index): state for index, state in enumerate(optimiser.states)}
    tensors = [(f"{group}/{k}", v) for group, state in groups.items() for k, v in state.items()]
    metadata = {name: value for name, value in vars(progress).items() if name != "best_weights"}
    save_tensors(path, tensors, **metadata)


def load_checkpoint(path: Path, network: ViewVAE, optimiser: AdamW) -> TrainingProgress:
    """Restore `network` and `optimiser` in place from `path`, and return the saved progress."""
    tensors, metadata = load_tensors(path)
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        group, _, key = name.partition("/")
        groups[group][key] = tensor
    network.load_state_dict(groups.pop("weights"))
    progress = TrainingProgress(**metadata, best_weights=groups.pop("best", {}))
    for index, state in enumerate(optimiser.states):
        for key, tensor in groups[str(index)].items():
            state[key].copy_(tensor)
    return progress
