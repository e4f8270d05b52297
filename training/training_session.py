"""The training stage of a run: Trainer and its callbacks, until the budget is spent or something stops it."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from transformers import PreTrainedModel

from ..inference.loading import move_to_device
from ..records.schema import LogEntry, TrainingStats
from ..runtime.device import describe_device
from ..runtime.distributed import all_reduce_max, run_on_main_process
from ..runtime.errors import SignalInterrupt, UsageError
from ..runtime.formatting import format_count
from ..runtime.logging_utils import log_info
from .bigram_counts import fit_by_counting
from .callbacks import (
    BudgetCallback,
    CheckpointCallback,
    DropoutCallback,
    ProgressCallback,
    SignalCallback,
    ValidationCallback,
)
from .checkpoints import Checkpoint, copy_trainable_state, read_checkpoint
from .compile import CompileCallback, StepCompiler, should_compile
from .cooccurrence_init import initialize_embeddings
from .distillation import TeacherEnsemble
from .ema import EMACallback
from .induction_init import initialize_induction_heads
from .lr_scheduler import BudgetLRScheduler
from .memory import prepare_memory
from .optimizers import make_optimizer, use_sparse_gradients
from .rounds import TrainingRound, plan_next_round
from .run_trainer import RunTrainer, build_training_arguments, isolate_wandb_run
from .setup import TrainingInputs
from .state import DivergenceError, IntervalTrigger, TrainingState

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class TrainResult:
    status: Literal["stopped", "diverged", "finished"]
    stats: TrainingStats
    curve: list[LogEntry] = field(default_factory=list)
    validation_curve: list[LogEntry] = field(default_factory=list)
    # The exception that interrupted the run. It is raised once the run is saved.
    interruption: BaseException | None = None


def enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    # Transformers renamed this method within the supported range.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise UsageError(f"gradient_checkpointing: {error}") from error


def initialize_from_corpus(inputs: TrainingInputs) -> None:
    device = inputs.model.device
    initialize_embeddings(move_to_device(inputs.model, torch.device("cpu")), inputs.corpus.tokens, inputs.config.seed)
    if inputs.config.recipe.copying_start:
        initialize_induction_heads(inputs.model)
    move_to_device(inputs.model, device)


class TrainingSession:
    """One round's Trainer with its callbacks, from fresh weights or from a checkpoint."""

    def __init__(self, inputs: TrainingInputs, checkpoint: Checkpoint | None) -> None:
        config = inputs.config
        model = inputs.model
        budget = inputs.budget
        batches = inputs.batches
        self.inputs = inputs
        self.progress = progress = checkpoint.progress if checkpoint else TrainingState()
        self.recipe = recipe = progress.current_round.adapt_recipe(config.recipe)
        self.optimizer = make_optimizer(model, recipe, inputs.dtype)
        self.teacher_weights = checkpoint.teachers if checkpoint else []
        if checkpoint:
            model.load_state_dict(checkpoint.weights, strict=False)
        if checkpoint and checkpoint.optimizer:
            self.optimizer.load_state_dict(checkpoint.optimizer)
        if recipe.gradient_checkpointing:
            enable_gradient_checkpointing(model)

        texts = inputs.held_out("validation")
        self.validation = ValidationCallback(
            model, progress, IntervalTrigger(recipe.validations if texts else 0, progress, budget), recipe
        )
        self.signals = SignalCallback()
        self.dropout = DropoutCallback(model, recipe, inputs.dtype)
        self.average = EMACallback(model, recipe.weight_average, checkpoint.average if checkpoint else None)
        compiles = should_compile(model, recipe, budget, batches.size * batches.length)
        compiler = StepCompiler(model, compiles, batches.packed and batches.isolate, recipe.compile == "always")
        self.trainer = RunTrainer(
            model,
            build_training_arguments(config.directory, recipe, budget, config.seed, inputs.dtype, bool(texts)),
            batches,
            texts,
            inputs.compute_validation_metrics,
            BudgetLRScheduler(self.optimizer, recipe, progress, budget),
            inputs.dtype,
            compiler,
            self.average,
            TeacherEnsemble(model, self.teacher_weights, inputs.corpus) if progress.current_round.is_student else None,
            callbacks=[
                BudgetCallback(progress, budget, batches.count_epochs(1)),
                self.signals,
                self.average,
                self.validation,
                CheckpointCallback(self.save, progress, recipe.checkpoint_seconds),
                ProgressCallback(progress, budget),
                self.dropout,
                CompileCallback(compiler, model, recipe, progress, budget),
                *config.callbacks,
            ],
        )
        if checkpoint:
            self.validation.best_weights = checkpoint.best_weights
            if self.trainer.accelerator.scaler and checkpoint.scaler:
                self.trainer.accelerator.scaler.load_state_dict(checkpoint.scaler)

    @property
    def is_round_done(self) -> bool:
        is_budget_spent = self.progress.get_budget_fraction(self.inputs.budget) >= 1
        return is_budget_spent or self.progress.should_stop_early(self.recipe.patience)

    @property
    def has_reached_step_limit(self) -> bool:
        return self.progress.round_steps >= self.progress.get_step_limit(self.inputs.budget)

    def plan_next_round(self) -> TrainingRound | None:
        progress = self.progress
        budget = self.inputs.budget
        if not budget.most_steps or not self.has_reached_step_limit:
            return None
        remaining_steps = progress.count_remaining_steps(budget)
        return plan_next_round(
            progress.current_round, self.recipe.max_teachers, budget.most_steps, progress.steps, remaining_steps
        )

    def start_round(self, next_round: TrainingRound) -> "TrainingSession":
        """Return the session of `next_round`, which has this round's final weights as a further teacher."""
        self.average.swap()
        weights = copy_trainable_state(self.inputs.model)
        teachers = [*self.teacher_weights, weights]
        progress = replace(
            self.progress,
            current_round=replace(next_round, start_seconds=self.progress.seconds),
            validations_since_best=0,
            # The student holds whole logits, so its micro-batch is fitted again.
            micro_batch=None if next_round.is_student else self.progress.micro_batch,
        )
        if next_round.is_student:
            log_info(f"Distilling {format_count(len(teachers), 'teacher')} and a 5-gram into the model")
        else:
            log_info(f"Training teacher {len(teachers) + 1}, since more epochs would not improve one model")
        checkpoint = Checkpoint(weights, self.validation.best_weights, None, None, progress, teachers=teachers)
        return TrainingSession(self.inputs, checkpoint)

    def save(self) -> None:
        self.trainer.read_losses()
        weights = copy_trainable_state(self.inputs.model)
        scaler = self.trainer.accelerator.scaler
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise DivergenceError(f"the weights stopped being finite by step {self.progress.steps}")
        best = self.validation.best_weights
        optimizer = self.optimizer.state_dict()
        scaler_state = scaler.state_dict() if scaler else None
        checkpoint = Checkpoint(
            weights, best, optimizer, scaler_state, self.progress, self.average.means, self.teacher_weights
        )
        run_on_main_process(lambda: checkpoint.save(self.inputs.config.directory))

    def train(self) -> None:
        trainer = self.trainer
        progress = self.progress
        recipe = self.recipe
        # Loss scaling and NCCL need dense gradients.
        is_single_cpu_process = trainer.args.device.type == "cpu" and trainer.args.world_size == 1
        gradient_layout = use_sparse_gradients(self.inputs.model, recipe) if is_single_cpu_process else nullcontext()
        try:
            with gradient_layout, self.dropout.manage_dropout(), self.signals.handle_signals():
                progress.micro_batch = recipe.micro_batch or progress.micro_batch or trainer.choose_micro_batch()
                trainer.train()
        finally:
            trainer.compiler.switch(False)
            trainer.accelerator.unwrap_model(self.inputs.model, keep_fp32_wrapper=False)

    def load_final_weights(self, has_diverged: bool) -> int | None:
        """Load the best weights into the model, or else the last finite ones, and return their step."""
        weights = self.validation.best_weights
        step = self.progress.best_step
        if weights is None and has_diverged:
            saved = run_on_main_process(lambda: read_checkpoint(self.inputs.config.directory))
            weights, step = (saved.weights, saved.progress.steps) if saved else (None, None)
        elif weights is None:
            self.average.swap()
            return self.progress.steps
        self.inputs.model.load_state_dict(weights or {}, strict=False)
        return step

    def get_stats(self) -> TrainingStats:
        progress = self.progress
        batches = self.inputs.batches
        arguments = self.trainer.args
        return TrainingStats(
            steps=progress.steps,
            tokens=progress.tokens,
            epochs=batches.count_epochs(progress.steps),
            seconds=progress.seconds,
            tokens_per_second=progress.tokens / progress.seconds if progress.seconds else None,
            sequence_length=batches.length,
            micro_batch=progress.micro_batch,
            conversations_cut=getattr(batches, "cut", 0) or None,
            precision=DTYPE_NAMES[self.inputs.dtype],
            peak_memory_bytes=progress.peak_memory_bytes,
            hardware=describe_device(arguments.device),
            processes=arguments.world_size,
        )


def run_training(inputs: TrainingInputs, checkpoint: Checkpoint | None) -> TrainResult:
    """Train `inputs.model` in place, and load the final weights (best, EMA or last) into it."""
    recipe = inputs.config.recipe
    if recipe.optimizer == "count":
        return TrainResult("finished", fit_by_counting(inputs.model, inputs.corpus))
    if checkpoint:
        log_info(f"Resuming at step {checkpoint.progress.steps}")
    elif recipe.warm_start:
        initialize_from_corpus(inputs)
    prepare_memory(inputs.model.device)
    session = TrainingSession(inputs, checkpoint)
    cause = None
    try:
        with isolate_wandb_run(recipe.report_to):
            if not session.is_round_done:
                session.train()
            while (next_round := session.plan_next_round()) and not all_reduce_max(session.signals.number):
                session = session.start_round(next_round)
                session.train()
    except DivergenceError as error:
        cause = error

    progress = session.progress
    kept_step = session.load_final_weights(has_diverged=cause is not None)
    is_distilled = progress.current_round.is_student and (kept_step or 0) > progress.current_round.start_step
    stats = replace(
        session.get_stats(), kept_step=kept_step, teachers=progress.current_round.index if is_distilled else None
    )
    result = TrainResult("finished", stats, progress.curve, progress.validation_curve)
    if cause is not None:
        outcome = "No step was kept" if kept_step is None else f"The directory keeps the weights of step {kept_step}"
        failure = (
            f"Training diverged: {cause}, at learning rate {session.trainer.schedule.rate:.2g}. {outcome}. "
            "Try a lower learning_rate in another output directory."
        )
        return replace(
            result, status="diverged", stats=replace(stats, failure=failure), interruption=DivergenceError(failure)
        )
    if session.signals.number and (not session.is_round_done or session.plan_next_round()):
        message = f"Stopped and saved at step {progress.steps}. Run the same command to resume."
        return replace(result, status="stopped", interruption=SignalInterrupt(message, session.signals.number))
    if session.has_reached_step_limit:
        log_info(f"Finished early, after {stats.epochs:.3g} epochs: this text cannot use a larger budget.")
    return replace(result, stats=replace(stats, stopped_early=progress.get_budget_fraction(inputs.budget) < 1))
