"""The Trainer of `train` and `finetune`.

Each dataset item is one optimizer step, which it divides into micro-batches.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, TrainerCallback, TrainingArguments
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.trainer_callback import PrinterCallback

from ..inference.capabilities import get_capabilities, has_separable_head
from ..modeling.loss import IGNORE_INDEX
from ..preprocessing.splits import hash_text
from ..records.schema import TrainingBudget
from ..runtime.device import get_device, seed_device
from ..runtime.distributed import all_reduce_max
from ..runtime.errors import UsageError
from ..runtime.formatting import format_count
from ..runtime.logging_utils import log_info
from .compile import StepCompiler
from .dataset import Batch, PrefetchingLoader, StepBatchDataset
from .distillation import TeacherEnsemble
from .ema import EMACallback
from .external_models import compute_summed_loss
from .lr_scheduler import BudgetLRScheduler
from .memory import estimate_loss_bytes, fit_micro_batch, get_used_bytes, is_out_of_memory
from .optimizers import MuonAdamW
from .recipes import Recipe
from .setup import EvalDocuments
from .state import DIVERGENCE_LOSS_THRESHOLD, DivergenceError, TrainingState
from .trainer import ZooTrainer

# Trainer needs a number of steps. A time budget gives it this bound, and `state.max_steps` then follows the clock.
MAX_STEPS_PER_MINUTE = 600_000


class SingleDeviceTrainingArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """At most 1. Several GPUs need a launcher, since Trainer would otherwise fall back to DataParallel."""
        return min(super().n_gpu, 1)


def check_loggers(report_to: str) -> None:
    """Import the loggers now, so that a missing library is reported before the data is prepared."""
    try:
        for logger in get_reporting_integration_callbacks([] if report_to == "none" else report_to.split(",")):
            logger()
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"report_to={report_to}: {error}") from error


@contextmanager
def isolate_wandb_run(report_to: str) -> Iterator[None]:
    """Finish the W&B run that Trainer starts, into which the next training run would otherwise be merged."""
    wandb = sys.modules.get("wandb") if "wandb" in report_to.split(",") else None
    is_users_run = wandb is not None and wandb.run is not None
    try:
        yield
    finally:
        if wandb is not None and not is_users_run:
            wandb.finish()


def build_training_arguments(
    directory: Path, recipe: Recipe, budget: TrainingBudget, seed: int, dtype: torch.dtype, validates: bool
) -> TrainingArguments:
    """Build the arguments. The callbacks decide when to log, validate and save, since that may follow the clock."""
    steps = budget.steps or math.ceil((budget.minutes or 0) * MAX_STEPS_PER_MINUTE)
    arguments = SingleDeviceTrainingArguments(
        str(directory),
        max_steps=steps,
        learning_rate=recipe.learning_rate,
        max_grad_norm=recipe.max_grad_norm,
        fp16=dtype == torch.float16,
        use_cpu=get_device().type == "cpu",
        seed=seed,
        logging_strategy="no",
        save_strategy="no",
        eval_strategy="steps" if validates else "no",
        eval_steps=steps,
        metric_for_best_model="loss",
        disable_tqdm=True,
        logging_nan_inf_filter=False,
        ddp_find_unused_parameters=False,
        report_to=recipe.report_to.split(","),
        run_name=directory.resolve().name,
    )
    # The recipe decides, and not a launcher's configuration.
    arguments.mixed_precision = "fp16" if arguments.fp16 else "no"
    if arguments.world_size > recipe.batch_size:
        raise UsageError(f"batch_size ({recipe.batch_size}) must be at least the number of processes")
    return arguments


class RunTrainer(ZooTrainer):
    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        batches: StepBatchDataset,
        validation: EvalDocuments,
        score_validation: Callable[[EvalDocuments], dict[str, float]],
        schedule: BudgetLRScheduler,
        dtype: torch.dtype,
        compiler: StepCompiler,
        average: EMACallback,
        teachers: TeacherEnsemble | None,
        callbacks: Sequence[TrainerCallback],
    ) -> None:
        super().__init__(
            model,
            args,
            train_dataset=batches,
            eval_dataset=validation,
            optimizers=(schedule.optimizer, schedule),
            callbacks=[*callbacks],
        )
        self.remove_callback(PrinterCallback)
        self.unwrapped_model = model
        self.batches = batches
        self.schedule = schedule
        self.dtype = dtype
        self.compiler = compiler
        self.validation = validation
        self.score_validation = score_validation
        self.average = average
        self.teachers = teachers
        self.progress: TrainingState = schedule.progress
        self.is_zoo_model = get_capabilities(model).is_zoo_model
        has_chunked_loss = not self.is_zoo_model and has_separable_head(model)
        self.external_head = model.get_output_embeddings() if has_chunked_loss else None
        # Each step's loss stays on the device until something needs it. Once read, it waits for the next log, since
        # Trainer's own mean would count the steps before a resume.
        self.unread_losses: list[Tensor] = []
        self.losses: list[float] = []
        # The first value takes the most memory, which the micro-batch must fit.
        self.max_sampled_depth = schedule.recipe.max_sampled_depth
        self.forward_options: dict[str, Any] = {"depth": self.max_sampled_depth} if self.max_sampled_depth else {}

    def get_train_dataloader(self) -> DataLoader[Batch]:
        device = self.args.device
        steps = range(self.progress.steps, self.args.max_steps)
        loader = DataLoader if device.type == "cpu" else PrefetchingLoader
        return loader(self.batches, batch_size=None, sampler=steps, pin_memory=device.type == "cuda")

    def floating_point_ops(self, inputs: object) -> int:
        return 0  # Trainer's estimate walks the whole model at each step, and miscounts loops.

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.args.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()

    def compute_micro_batch_loss(self, model: nn.Module, batch: Batch, count: Tensor) -> Tensor:
        """Return the micro-batch's part of the mean loss over the step's `count` targets."""
        with self.autocast():
            if self.teachers:
                summed_loss = self.teachers.compute_summed_loss(model, batch, self.progress.steps)
            elif self.is_zoo_model:
                return self.compute_loss(model, batch | self.forward_options, num_items_in_batch=count)
            else:
                summed_loss = compute_summed_loss(model, self.external_head, batch)
        return summed_loss / count * self.args.world_size

    def choose_micro_batch(self) -> int:
        rows = math.ceil(self.batches.size / self.args.world_size)
        if any(isinstance(module, nn.BatchNorm1d) for module in self.unwrapped_model.modules()):
            return rows  # Its statistics belong to the whole batch.
        batch = {name: value.to(self.args.device) for name, value in self.batches[0].items()}
        self.unwrapped_model.train()

        def forward(count: int) -> Tensor:
            return self.compute_micro_batch_loss(
                self.unwrapped_model, {name: value[:count] for name, value in batch.items()}, torch.tensor(1)
            )

        weight_bytes = sum(weight.nbytes for weight in self.unwrapped_model.parameters() if weight.requires_grad)
        length = batch["input_ids"].shape[1]
        vocab_size = self.unwrapped_model.config.get_text_config().vocab_size

        def estimate_transient_bytes(count: int) -> int:
            return estimate_loss_bytes(count * length, vocab_size, self.dtype, self.args.device)

        micro_batch_size = fit_micro_batch(
            forward, estimate_transient_bytes, weight_bytes, rows, length, self.args.device
        )
        self.router_metrics.reset()
        return micro_batch_size

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: object = None) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Accumulate one optimizer step's gradients, from this process's rows of the batch."""
        args = self.args
        target_count = int(np.count_nonzero(inputs["shift_labels"].numpy() != IGNORE_INDEX))
        count = torch.full((), target_count, device=args.device)
        rows = slice(args.process_index, None, args.world_size)
        local_batch = {name: value.to(args.device, non_blocking=True)[rows] for name, value in inputs.items()}
        if not (model.training and self.unwrapped_model.training):
            model.train()
        budget_fraction = self.progress.get_budget_fraction(self.schedule.budget)
        self.forward_options["sampled_softmax"] = (
            budget_fraction < self.schedule.recipe.sampled_softmax and args.use_cpu
        )
        if self.max_sampled_depth:
            draw = hash_text(f"{self.batches.seed} {self.progress.steps} depth")
            self.forward_options["depth"] = 1 + draw % self.max_sampled_depth
        loss = None
        while loss is None:
            try:
                loss = self.accumulate(model, local_batch, count)
            except Exception as error:
                self.recover_from_error(error)
                model.zero_grad()
        if isinstance(self.schedule.optimizer, MuonAdamW):
            self.schedule.optimizer.take_sparse_gradients()
        self.unread_losses.append(loss)
        self.progress.tokens += target_count
        return loss

    def read_losses(self) -> None:
        """Read the pending losses, and raise DivergenceError if one is too large or NaN.

        This precedes each log, validation and save.
        """
        if not self.unread_losses:
            return
        means = torch.as_tensor(self.accelerator.reduce(torch.stack(self.unread_losses), "mean")).tolist()
        self.unread_losses.clear()
        for step, mean in enumerate(means, self.progress.steps - len(means) + 1):
            if not mean < DIVERGENCE_LOSS_THRESHOLD:
                raise DivergenceError(f"the loss became {mean:.3g} at step {step}")
        self.losses += means

    def accumulate(self, model: nn.Module, batch: Batch, count: Tensor) -> Tensor:
        # Seeding each step is what lets a resumed run draw the same dropout.
        seed_device(
            self.args.device, hash_text(f"{self.batches.seed} {self.progress.steps} {self.args.process_index}") >> 1
        )
        micro_batch_count = math.ceil(len(batch["input_ids"]) / (self.progress.micro_batch or 1))
        total = torch.zeros((), device=self.args.device)
        for index in range(micro_batch_count):
            with self.accelerator.no_sync(model) if index + 1 < micro_batch_count else nullcontext():
                loss = self.compute_micro_batch_loss(
                    model, {name: value[index::micro_batch_count] for name, value in batch.items()}, count
                )
                if len(self.unread_losses) < 2:  # Querying memory at every step would slow short steps.
                    self.progress.peak_memory_bytes = max(
                        self.progress.peak_memory_bytes, get_used_bytes(self.args.device)
                    )
                self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def recover_from_error(self, error: Exception) -> None:
        """Prepare to retry a failed step, without compilation or with a smaller micro-batch, or raise `error`."""
        if self.compiler.disable_after_error(error):
            return
        if not is_out_of_memory(error):
            raise error
        # Other processes would be left waiting for this one's gradients.
        if self.progress.micro_batch == 1 or self.args.world_size > 1:
            raise UsageError(
                "Out of memory. Try a smaller `set` micro_batch or sequence_length, or gradient_checkpointing=true."
            ) from error
        self.progress.micro_batch = max(1, (self.progress.micro_batch or 1) // 2)
        log_info(f"Out of memory; going on with {format_count(self.progress.micro_batch, 'sequence')} a pass")

    def evaluate(self, *_: object, **__: object) -> dict[str, float]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the validation metrics, of which `eval_loss` is in nats per target."""
        if not self.validation:
            raise UsageError("This run has no validation text to evaluate on")
        self.read_losses()
        self.compiler.switch(False)
        self.unwrapped_model.eval()
        # Callbacks that keep the best weights must see those that were scored.
        with self.average.in_place():
            with self.autocast():
                metrics = self.score_validation(self.validation)
            metrics["eval_loss"] = all_reduce_max(metrics["eval_loss"])
            self.log(metrics)
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self.read_losses()
            logs |= {"loss": sum(self.losses) / len(self.losses), "learning_rate": self.schedule.last_rate}
            self.losses.clear()
        super().log(logs, start_time)
