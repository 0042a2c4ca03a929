"""Fused AdamW without `torch.optim.Optimizer`, which takes seconds to import `torch._dynamo`."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class AdamW:
    """`torch.optim.AdamW(fused=True)`, whose steps can be captured in a CUDA graph.

    With the default `betas` and `weight_decay`, it equals `torch.optim.Adam`.

    Attributes:
        learning_rate: A scalar tensor on the parameters' device. Change it with `fill_`.
        states: Each parameter's `step`, `exp_avg` and `exp_avg_sq`.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float = 0,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        self._parameters = list(parameters)
        self._betas = betas
        self._weight_decay = weight_decay
        device = self._parameters[0].device
        self.learning_rate = torch.tensor(float(learning_rate), device=device)
        self.states = [
            {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for parameter in self._parameters
        ]

    def zero_grad(self) -> None:
        """Delete the parameters' gradients."""
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient."""
        gradients = {i: p.grad for i, p in enumerate(self._parameters) if p.grad is not None}
        adamw(
            [self._parameters[index] for index in gradients],
            list(gradients.values()),
            exp_avgs=[self.states[index]["exp_avg"] for index in gradients],
            exp_avg_sqs=[self.states[index]["exp_avg_sq"] for index in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self.states[index]["step"] for index in gradients],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=self.learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
