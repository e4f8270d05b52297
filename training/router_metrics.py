"""Logging a routed model's losses and depth separately."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from ..modeling.loss import IGNORE_INDEX

ROUTER_LOGS = ("lm_loss", "router_loss", "mean_depth")


class RouterMetrics:
    """Sums over the targets since the last log: one for each of ROUTER_LOGS, then their count."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(len(ROUTER_LOGS) + 1, device=device)

    def reset(self) -> None:
        self.sums.zero_()

    def add(self, inputs: Mapping[str, Any], outputs: Any) -> None:
        """Add one forward pass, without synchronizing. `inputs` are its keyword arguments."""
        if getattr(outputs, "router_loss", None) is None:
            return
        targets: Tensor = inputs["labels"][:, 1:] if inputs.get("shift_labels") is None else inputs["shift_labels"]
        loss_mask = targets != IGNORE_INDEX
        divisor = loss_mask.sum() if inputs.get("num_items_in_batch") is None else inputs["num_items_in_batch"]
        depth_sum = (outputs.depths[:, : loss_mask.shape[1]] * loss_mask).sum()
        sums = (outputs.lm_loss * divisor, outputs.router_loss * divisor, depth_sum, loss_mask.sum())
        self.sums += torch.stack([value.sum().float() for value in sums])

    def pop_means(self) -> dict[str, float]:
        """Return the means over all processes, and reset the sums. Every process must call this."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(self.sums)
        *sums, target_count = self.sums.tolist()
        self.reset()
        if not target_count:
            return {}
        return {name: total / target_count for name, total in zip(ROUTER_LOGS, sums, strict=True)}


def find_callback_handler() -> CallbackHandler | None:
    """Return the handler that is dispatching the current event, which Trainer does not pass to a callback."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


class RouterMetricsCallback(TrainerCallback):
    """Adds a routed model's `lm_loss`, `router_loss` and `mean_depth` to stock Trainer's training logs."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.metrics = RouterMetrics(args.device)
        self.hook = kwargs["model"].register_forward_hook(self.add_forward_pass, with_kwargs=True)
        # Trainer calls its trackers before the user's callbacks, so they would see the logs without these metrics.
        if handler := find_callback_handler():
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def add_forward_pass(self, model: nn.Module, _: tuple[Any, ...], inputs: dict[str, Any], outputs: Any) -> None:
        if model.training:
            self.metrics.add(inputs, outputs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            means = self.metrics.pop_means()
            kwargs["logs"].update(means)
            state.log_history[-1].update(means)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.hook.remove()
