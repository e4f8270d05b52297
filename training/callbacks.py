"""The callbacks of a run. They share only its `TrainingState` and Trainer's state and control."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..configuration.base import TransformerConfig
from ..records.schema import LogEntry, TrainingBudget
from ..runtime.distributed import all_reduce_max
from ..runtime.formatting import format_duration
from ..runtime.logging_utils import create_progress_bar, log_info
from .checkpoints import StateDict, copy_trainable_state
from .chunked_attention import CHUNKED_ATTENTION
from .external_models import supports_chunked_attention
from .recipes import EvalConfig, Recipe
from .state import DIVERGENCE_LOSS_THRESHOLD, DivergenceError, IntervalTrigger, TrainingState

CURVE_POINTS = 100
# Saving a large model may take this fraction of the time at most.
MAX_SAVING_FRACTION = 0.05
# Under a time budget, validations of over SLOW_VALIDATION_SECONDS take at most this fraction, plus the last one.
MAX_VALIDATION_FRACTION = 0.1
SLOW_VALIDATION_SECONDS = 3


class BudgetCallback(TrainerCallback):
    """Counts steps and time, copies them to Trainer's state, and stops the run when the budget is spent."""

    def __init__(self, progress: TrainingState, budget: TrainingBudget, epochs_per_step: float) -> None:
        self.progress = progress
        self.budget = budget
        self.epochs_per_step = epochs_per_step

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        state.global_step = self.progress.steps
        state.epoch = self.progress.steps * self.epochs_per_step
        self.start_time = time.perf_counter() - self.progress.seconds

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        # Updated here, since the scheduler reads the progress before the step ends.
        self.progress.steps += 1
        self.progress.seconds = all_reduce_max(time.perf_counter() - self.start_time)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        steps = self.progress.steps
        fraction = self.progress.get_budget_fraction(self.budget)
        state.epoch = steps * self.epochs_per_step
        if (self.budget.minutes or self.budget.most_steps) and fraction:
            round_length = math.ceil(self.progress.round_steps / fraction - 1e-9)
            state.max_steps = max(steps, self.progress.current_round.start_step + round_length)
        control.should_training_stop = fraction >= 1


class SignalCallback(TrainerCallback):
    """Ctrl-C or SIGTERM, to any process, ends the run after the step."""

    number = 0

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        def request_stop(number: int, _: FrameType | None) -> None:
            self.number = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if signal_number := int(all_reduce_max(self.number)):
            self.number = signal_number
            control.should_training_stop = True


class ValidationCallback(TrainerCallback):
    """Requests validations, keeps the best weights, and stops early when `patience` is exceeded."""

    def __init__(
        self, model: nn.Module, progress: TrainingState, trigger: IntervalTrigger, settings: EvalConfig
    ) -> None:
        self.model = model
        self.progress = progress
        self.trigger = trigger
        self.settings = settings
        self.best_weights: StateDict | None = None
        # By the run's clock: when the validation before this step began, and the earliest time for the next.
        self.validation_start_time: float | None = None
        self.next_validation_time = 0.0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        now = self.progress.seconds
        budget = self.trigger.budget
        if (
            self.validation_start_time is not None
            and budget.minutes
            and now - self.validation_start_time > SLOW_VALIDATION_SECONDS
        ):
            self.next_validation_time = (
                self.validation_start_time + (now - self.validation_start_time) / MAX_VALIDATION_FRACTION
            )
        is_due = now >= self.next_validation_time or self.progress.get_budget_fraction(budget) >= 1
        control.should_evaluate = self.trigger.consume_trigger() and is_due
        self.validation_start_time = now if control.should_evaluate else None
        control.should_log |= control.should_evaluate

    def on_evaluate(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **_: object,
    ) -> None:
        progress = self.progress
        loss = metrics["eval_loss"]
        if not loss < DIVERGENCE_LOSS_THRESHOLD:
            raise DivergenceError(f"the validation loss became {loss:.3g} at step {progress.steps}")
        progress.validation_curve.append(LogEntry(progress.steps, loss, progress.seconds))
        progress.validations_since_best += 1
        if loss < progress.best_loss:
            progress.best_loss = loss
            progress.best_step = progress.steps
            progress.validations_since_best = 0
            if self.settings.keep_best:
                self.best_weights = copy_trainable_state(self.model)
        control.should_training_stop |= progress.should_stop_early(self.settings.patience)


class CheckpointCallback(TrainerCallback):
    """Saves between steps, when the last one's logs and validation are done, and at the end."""

    def __init__(self, save: Callable[[], None], progress: TrainingState, seconds: float) -> None:
        self.save = save
        self.progress = progress
        self.seconds = seconds
        self.next_save_time = progress.seconds + seconds

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.progress.seconds > self.next_save_time:
            start_time = time.perf_counter()
            self.save()
            min_interval = all_reduce_max(time.perf_counter() - start_time) / MAX_SAVING_FRACTION
            self.next_save_time = self.progress.seconds + (max(self.seconds, min_interval) if self.seconds else 0)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.save()


class ProgressCallback(TrainerCallback):
    """Asks for logs, keeps them as the curve, and shows a bar and a line for each validation."""

    def __init__(self, progress: TrainingState, budget: TrainingBudget) -> None:
        self.progress = progress
        self.budget = budget
        self.trigger = IntervalTrigger(CURVE_POINTS, progress, budget)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"
        self.bar = create_progress_bar("Training", 1 + 1e-6, self.progress.get_budget_fraction(self.budget), bar_format)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_log |= self.trigger.consume_trigger()
        self.bar.update(min(1, self.progress.get_budget_fraction(self.budget)) - self.bar.n)

    def on_log(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        progress = self.progress
        if "loss" in logs:
            log_keys = ("learning_rate", "lm_loss", "router_loss", "mean_depth")
            progress.curve.append(LogEntry(progress.steps, logs["loss"], progress.seconds, *map(logs.get, log_keys)))
            self.bar.set_postfix_str(f"step {progress.steps}, {self.format_latest_losses()}", refresh=False)
        elif "eval_loss" in logs:
            round_duration = progress.round_seconds / progress.get_budget_fraction(self.budget)
            remaining_time = format_duration(max(0.0, round_duration - progress.round_seconds))
            log_info(
                f"step {progress.steps:>6}  {self.format_latest_losses()}  validation "
                f"{logs['eval_loss']:.3f}  {remaining_time} left"
            )

    def format_latest_losses(self) -> str:
        if not self.progress.curve:
            return ""
        point = self.progress.curve[-1]
        router_summary = (
            ""
            if point.router_loss is None
            else f"  router loss {point.router_loss:.3f}  mean depth {point.mean_depth:.2f}"
        )
        return f"{'LM loss' if router_summary else 'loss'} {point.text_loss:.3f}{router_summary}"

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.bar.close()


class DropoutCallback(TrainerCallback):
    """Switches dropout as the recipe says, and with it the attention that is fastest on a CPU."""

    def __init__(self, model: PreTrainedModel, recipe: Recipe, dtype: torch.dtype) -> None:
        self.model = model
        self.recipe = recipe
        self.dtype = dtype
        self.probabilities = {module: module.p for module in model.modules() if isinstance(module, nn.Dropout)}
        self.original_attention = model.config._attn_implementation or "eager"
        supports_chunking = isinstance(model.config, TransformerConfig) or supports_chunked_attention(model)
        self.may_chunk_attention = supports_chunking and model.device.type == "cpu"
        self.is_active: bool | None = None

    def switch(self, active: bool) -> None:
        if active == self.is_active:
            return
        self.is_active = active
        for module, probability in self.probabilities.items():
            module.p = probability if active else 0.0
        if self.may_chunk_attention:
            has_dropout = active and getattr(self.model.config, "attention_dropout", 0) > 0
            self.model.set_attn_implementation(
                CHUNKED_ATTENTION if self.dtype == torch.bfloat16 or has_dropout else self.original_attention
            )

    @contextmanager
    def manage_dropout(self) -> Iterator[None]:
        """Enable dropout first, which takes the most memory, and restore the model afterwards."""
        self.switch(True)
        try:
            yield
        finally:
            self.switch(True)
            if self.may_chunk_attention:
                self.model.set_attn_implementation(self.original_attention)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        is_past_first_epoch = (state.epoch or 0) >= 1 - 1e-9
        self.switch(self.recipe.dropout == "always" or (self.recipe.dropout == "repeats" and is_past_first_epoch))
