"""The time and the memory of one optimizer step, for a plan."""

import statistics
import time
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..inference.capabilities import get_capabilities, has_separable_head
from ..runtime.device import choose_dtype
from .callbacks import DropoutCallback
from .external_models import compute_summed_loss
from .memory import (
    CPU_BYTES_PER_PASS,
    CPU_TOKENS_PER_PASS,
    estimate_loss_bytes,
    get_used_bytes,
    measure_activation_bytes,
)
from .optimizers import MuonAdamW, make_optimizer, use_sparse_gradients
from .recipes import Recipe

# A timed pass has at most this much compute, unless one row needs more.
MAX_TIMED_FLOPS = 1e11
TIMING_SECONDS = 4.0
# The first steps allocate the optimizer's state and grow the heap.
WARMUP_STEPS = 3
# Trainer's own work in a step.
TRAINER_SECONDS = 1.5e-3
# The modules that a run imports after it has started.
RUN_IMPORT_BYTES = 150e6
# For an accelerator: the tokens of one pass, and the bytes that it keeps for each token, layer and channel.
ACCELERATOR_TOKENS_PER_PASS = 32768
ACTIVATION_BYTES = 40


class StepCost(NamedTuple):
    seconds: float
    peak_memory_bytes: float


def count_state_bytes(model: PreTrainedModel, recipe: Recipe) -> int:
    """Count the weights, their gradients, the optimizer's moments, and the copies for the EMA and the best step."""
    copy_count = 3 + recipe.keep_best + bool(recipe.weight_average)
    return 4 * (model.num_parameters() + copy_count * model.num_parameters(only_trainable=True))


def estimate_step_cost(model: PreTrainedModel, recipe: Recipe, length: int, seconds: float) -> StepCost:
    """Return the cost on an accelerator, from the model's shape."""
    config = model.config.get_text_config()
    tokens = min(recipe.batch_size * length, max(length, ACCELERATOR_TOKENS_PER_PASS))
    layer_count = config.num_hidden_layers + (getattr(config, "max_depth", None) or 0) * getattr(
        config, "slots_per_pass", 1
    )
    activation_bytes = ACTIVATION_BYTES * tokens * layer_count * config.hidden_size
    loss_bytes = estimate_loss_bytes(tokens, config.vocab_size, torch.bfloat16, torch.device("cuda"))
    return StepCost(seconds, count_state_bytes(model, recipe) + activation_bytes + loss_bytes)


@cache
def get_baseline_bytes() -> int:
    """Return the process's memory at the first call, before any step has been timed."""
    return get_used_bytes(torch.device("cpu"))


def measure_step_cost(
    model: PreTrainedModel, recipe: Recipe, length: int, flops_per_token: float, repeats_text: bool
) -> StepCost:
    """Time steps of `model`, whose weights this changes, on random tokens on the CPU."""
    baseline_bytes = get_baseline_bytes() - 4 * model.num_parameters()
    capabilities = get_capabilities(model)
    dtype = choose_dtype(recipe.precision, model.device)
    vocabulary = model.config.get_text_config().vocab_size
    head = model.get_output_embeddings() if has_separable_head(model) else None
    optimizer = make_optimizer(model, recipe, dtype)
    DropoutCallback(model, recipe, dtype).switch(
        recipe.dropout == "always" or (recipe.dropout == "repeats" and repeats_text)
    )
    model.train()
    options: dict[str, object] = {}
    if capabilities.is_routed and capabilities.is_zoo_model:
        # A batch takes the passes of its deepest row, but each token of a token router takes its own.
        by_token = getattr(model.config, "routing", None) == "token"
        options["depth"] = round(model.config.expected_depth + 0.5) if by_token else capabilities.max_depth
    if recipe.max_sampled_depth:
        options["depth"] = (1 + recipe.max_sampled_depth) // 2

    def compute_loss(rows: int) -> Tensor:
        # Token frequencies follow Zipf's law, which decides how many rows of a table a step touches.
        input_ids = (vocabulary ** torch.rand(rows, length)).long() - 1
        batch = {"input_ids": input_ids, "shift_labels": input_ids.roll(-1, 1)}
        if capabilities.is_classifier:
            batch["shift_labels"] = torch.zeros(rows, dtype=torch.long)
        if not recipe.packing:
            batch["attention_mask"] = torch.ones_like(input_ids, dtype=torch.bool)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            if capabilities.is_zoo_model:
                return model(**batch, return_logits=False, **options).loss
            return compute_summed_loss(model, head, batch) / input_ids.numel()

    pass_rows = min(recipe.batch_size, max(1, CPU_TOKENS_PER_PASS // length))
    rows = min(pass_rows, max(1, int(MAX_TIMED_FLOPS / (length * flops_per_token))))
    row_bytes = measure_activation_bytes(lambda: compute_loss(rows)) / rows
    pass_rows = min(pass_rows, max(1, int(CPU_BYTES_PER_PASS / row_bytes)))

    def time_step() -> float:
        start_time = time.perf_counter()
        compute_loss(rows).backward()
        backward_end_time = time.perf_counter()
        if isinstance(optimizer, MuonAdamW):
            optimizer.take_sparse_gradients()
        optimizer.step()
        model.zero_grad()
        return (backward_end_time - start_time) * recipe.batch_size / rows + time.perf_counter() - backward_end_time

    seconds = TRAINER_SECONDS
    with use_sparse_gradients(model, recipe):
        for _ in range(WARMUP_STEPS):
            time_step()
        for is_sampled, fraction in ((True, recipe.sampled_softmax), (False, 1 - recipe.sampled_softmax)):
            options["sampled_softmax"] = is_sampled
            deadline = time.perf_counter() + fraction * TIMING_SECONDS
            timings = []
            while fraction and (not timings or time.perf_counter() < deadline):
                timings.append(time_step())
            seconds += fraction * statistics.median(timings or [0])
    pass_bytes = pass_rows * row_bytes + estimate_loss_bytes(pass_rows * length, vocabulary, dtype, model.device)
    return StepCost(seconds, baseline_bytes + RUN_IMPORT_BYTES + count_state_bytes(model, recipe) + pass_bytes)
