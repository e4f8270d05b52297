"""`--dry-run`: what a run would train, and what it would cost. Nothing is written."""

import math
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedModel

from ..evaluation.flops import estimate_training_flops_per_token
from ..evaluation.kneser_ney import MAX_COUNTED_TOKENS
from ..preprocessing.text_size import TextSize, measure_text
from ..preprocessing.tokenization import encode_texts
from ..records.schema import TrainingBudget
from ..runtime.device import describe_device, get_device
from ..runtime.distributed import get_training_speed
from ..runtime.errors import UsageError
from ..runtime.state_isolation import preserve_rng_state
from .auto_size import MIN_SCANNED_CHARS, estimate_chars_per_token
from .recipes import Recipe
from .rounds import count_run_steps
from .run_config import RunConfig
from .setup import VALIDATION_CHARS, get_sequence_length
from .step_cost import estimate_step_cost, measure_step_cost

SAMPLE_CHARS = 1_000_000
# Text is counted up to this many times what the run reads. Beyond it, the plan gives no size.
SCANNED_MULTIPLE = 10
SHAPE_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "max_position_embeddings")
# Reading the text and counting the 5-gram, for each token up to the most that it counts.
BYTES_PER_COUNTED_TOKEN = 130
# The cost of a validation token relative to a training token.
VALIDATION_COST = 0.4


@dataclass(frozen=True)
class RunPlan:
    name: str
    shape: dict[str, int]
    parameters: int
    # The tokens of the training text. None if the run reads only a small part of it.
    data_tokens: int | None
    # The tokens that the run trains on, with repeats.
    tokens: int
    epochs: float
    steps: int
    batch_size: int
    sequence_length: int
    # Training time, as `minutes` budgets it: without preparing the data or the final scoring.
    minutes: float
    flops: float
    peak_memory_bytes: int
    disk_bytes: int
    hardware: str
    # The part of the budget that the text is too small to use.
    unused_budget_fraction: float = 0.0
    # The teachers that are distilled into the model. Their steps are counted above.
    teachers: int = 0


@dataclass(frozen=True)
class TokenCounts:
    data_tokens: float
    tokens_per_char: float
    # The batches' rows in one epoch, and the mean number of targets in one.
    rows: float
    tokens_per_row: float
    # The length of the longest row of a typical batch.
    padded_length: int


def check_plan_arguments(dry_run: bool, tflops: float | None) -> None:
    if tflops is not None and not dry_run:
        raise UsageError("`tflops` describes the machine of a plan, so it goes with `dry_run`")
    if tflops is not None and not 1e-6 <= tflops <= 1e9:
        raise UsageError(f"`tflops` must be from 0.000001 to 1,000,000,000, not {tflops:g}")


def count_tokens(config: RunConfig, text: TextSize, length: int, vocabulary: int) -> TokenCounts:
    """Estimate the token counts of `text`, by tokenizing its sample if it has one."""
    recipe = config.recipe
    tokens_per_char = 1.0 if config.tokenizer.is_list else 1 / estimate_chars_per_token(vocabulary)
    mean_chars = text.chars / text.documents if math.isfinite(text.chars) else length / tokens_per_char
    lengths = np.array([mean_chars * tokens_per_char + 1])
    if text.sample:
        tokenizer = config.tokenizer.make(text.sample, text.sample)
        lengths = np.array([len(ids) + 1 for ids in encode_texts(tokenizer, text.sample)])
        tokens_per_char = (lengths - 1).sum() / sum(map(len, text.sample))
    all_tokens = text.chars * tokens_per_char + text.documents
    data_tokens = min(all_tokens, recipe.max_tokens or math.inf)
    if recipe.packing:
        return TokenCounts(data_tokens, tokens_per_char, max(1, data_tokens / length), length, length)
    row_lengths = np.minimum(lengths, length)
    padded_length = int(np.quantile(row_lengths, 1 - 1 / recipe.batch_size))
    rows = min(text.documents, data_tokens / lengths.mean(), recipe.max_documents or math.inf)
    return TokenCounts(data_tokens, tokens_per_char, rows, float(row_lengths.mean()), padded_length)


def count_budgeted_steps(budget: TrainingBudget, recipe: Recipe, steps_per_epoch: float, step_seconds: float) -> float:
    if budget.minutes:
        return 60 * budget.minutes / step_seconds
    by_epochs = (recipe.default_epochs or math.inf) * steps_per_epoch
    return budget.steps or min(recipe.default_steps or math.inf, by_epochs)


def get_text_size(config: RunConfig, max_chars: float) -> TextSize:
    if config.known_text_size:
        return config.known_text_size.limit_to(config.recipe)
    if not config.sources:
        raise UsageError("A record holds no local path, so name this run's data again with `data`")
    return measure_text(config.sources, config.recipe, max_chars, config.tokenizer.is_list, SAMPLE_CHARS)


def estimate_disk_bytes(model: PreTrainedModel, recipe: Recipe, data_tokens: float, teacher_count: int) -> int:
    """Estimate the token cache and the run's directory, whose checkpoint holds several copies of the weights."""
    trainable_bytes = 4 * model.num_parameters(only_trainable=True)
    copy_count = 1 + recipe.keep_best + bool(recipe.weight_average) + (2 if recipe.optimizer == "adamw" else 1)
    copy_count += teacher_count
    token_bytes = 2 if model.config.get_text_config().vocab_size < 2**16 else 4
    return round(4 * model.num_parameters() + copy_count * trainable_bytes + token_bytes * data_tokens)


def plan_run(config: RunConfig, tflops: float | None = None) -> RunPlan:
    """Estimate a run. On a CPU, a few steps are timed, unless `tflops` gives another machine's sustained rate."""
    recipe = config.recipe
    device = get_device()
    is_timed = tflops is None and device.type == "cpu"
    with preserve_rng_state():
        model = config.model.build_placeholder(has_weights=is_timed)
    model_config = model.config.get_text_config()
    length = get_sequence_length(model, recipe)
    flops_per_token = estimate_training_flops_per_token(model, length)
    flops_per_second = get_training_speed(tflops)

    rough_step_seconds = recipe.batch_size * length * flops_per_token / flops_per_second
    rough_steps = count_budgeted_steps(config.budget, recipe, math.inf, rough_step_seconds)
    rough_chars = rough_steps * recipe.batch_size * length * estimate_chars_per_token(model_config.vocab_size)
    text = get_text_size(config, max(MIN_SCANNED_CHARS, SCANNED_MULTIPLE * rough_chars))
    counts = count_tokens(config, text, length, model_config.vocab_size)
    steps_per_epoch = counts.rows / recipe.batch_size
    step_flops = recipe.batch_size * counts.padded_length * flops_per_token

    cost = estimate_step_cost(model, recipe, counts.padded_length, step_flops / flops_per_second)
    if is_timed and recipe.optimizer != "count":
        repeats = count_budgeted_steps(config.budget, recipe, steps_per_epoch, cost.seconds) > 2 * steps_per_epoch
        with preserve_rng_state():
            cost = measure_step_cost(model, recipe, counts.padded_length, flops_per_token, repeats)
    budgeted_steps = count_budgeted_steps(config.budget, recipe, steps_per_epoch, cost.seconds)
    steps = budgeted_steps
    teacher_count = 0
    if recipe.max_epochs and math.isfinite(steps_per_epoch):
        first_round_steps = math.ceil(recipe.max_epochs * steps_per_epoch)
        steps, teacher_count = count_run_steps(recipe.max_teachers, first_round_steps, budgeted_steps)
    if not math.isfinite(steps):
        raise UsageError("Give `max_steps` or `minutes`")
    steps = max(1, math.ceil(steps))
    tokens = round(steps * recipe.batch_size * counts.tokens_per_row)

    validation_chars = min(VALIDATION_CHARS, recipe.score_chars)
    validation_tokens = min(validation_chars * counts.tokens_per_char, recipe.held_out * counts.data_tokens)
    validation_steps = VALIDATION_COST * validation_tokens / (recipe.batch_size * counts.padded_length)
    minutes = (steps + min(recipe.validations, steps) * validation_steps) * cost.seconds / 60
    stored_tokens = counts.data_tokens if math.isfinite(counts.data_tokens) else SCANNED_MULTIPLE * tokens
    preparation_bytes = 0 if tflops else BYTES_PER_COUNTED_TOKEN * min(counts.data_tokens, MAX_COUNTED_TOKENS)
    return RunPlan(
        name=config.settings.preset or str(config.about.origin),
        shape={name: getattr(model_config, name) for name in SHAPE_FIELDS if hasattr(model_config, name)},
        parameters=model.num_parameters(),
        data_tokens=round(counts.data_tokens) if math.isfinite(counts.data_tokens) else None,
        tokens=tokens,
        epochs=steps / steps_per_epoch,
        steps=steps,
        batch_size=recipe.batch_size,
        sequence_length=length,
        minutes=0.0 if recipe.optimizer == "count" else min(minutes, config.budget.minutes or math.inf),
        flops=steps * step_flops,
        peak_memory_bytes=round(cost.peak_memory_bytes + preparation_bytes),
        disk_bytes=estimate_disk_bytes(model, recipe, stored_tokens, teacher_count),
        hardware=f"a machine that sustains {tflops:g} TFLOP/s" if tflops else describe_device(device),
        unused_budget_fraction=max(0.0, 1 - steps / budgeted_steps),
        teachers=teacher_count,
    )
