"""An exponential moving average (EMA) of the weights, which generalizes better in multi-epoch runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class EMACallback(TrainerCallback):
    def __init__(self, model: nn.Module, decay: float, stored: dict[str, Tensor] | None) -> None:
        self.decay = decay
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and decay}
        self.means = {
            name: (stored or self.weights)[name].detach().to(weight.device, copy=True)
            for name, weight in self.weights.items()
        }

    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # Early in a run the EMA spans a tenth of the steps so far, so that it never lags far.
        fraction = max(1 - self.decay, 10 / (state.global_step + 9))
        if self.means:
            torch._foreach_lerp_([*self.means.values()], [*self.weights.values()], fraction)

    def swap(self) -> None:
        for name, weight in self.weights.items():
            previous_weight = weight.detach().clone()
            weight.detach().copy_(self.means[name])
            self.means[name] = previous_weight

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
