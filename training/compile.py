"""Compiling the training step where it saves time."""

import math
from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..configuration.base import TransformerConfig
from ..modeling.layers import Block
from ..records.schema import TrainingBudget
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from .memory import is_out_of_memory
from .recipes import Recipe
from .state import TrainingState

# Compiling takes up to a minute with an empty cache. It saves about a tenth of each step on a CPU. On CUDA it spares
# the host hundreds of launches a step.
COMPILE_MIN_MINUTES = {"cpu": 10, "cuda": 3}
# The compute of those minutes. A step budget is judged by this and not by the clock, so that runs repeat exactly.
COMPILE_MIN_FLOPS = {"cpu": 2e14, "cuda": 1e16}
# However small a step is, launching it takes as long as this much compute.
MIN_STEP_FLOPS = {"cpu": 0, "cuda": 1e12}
# Devices on which forward and loss compile as one region. Elsewhere each block is a region, and all share one graph.
WHOLE_STEP_DEVICES = {"cuda"}


def count_matmul_weights(model: PreTrainedModel) -> int:
    """Count the weights of matrix products. A lookup table costs no FLOPs."""
    return sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))


def should_compile(model: PreTrainedModel, recipe: Recipe, budget: TrainingBudget, tokens_per_step: int) -> bool:
    if recipe.compile != "auto":
        return recipe.compile == "always"
    device = model.device.type
    # Each new shape would compile again.
    routes_tokens = device == "cpu" and getattr(model.config, "routing", None) == "token"
    has_varying_shapes = not recipe.packing or routes_tokens or recipe.max_sampled_depth
    if has_varying_shapes or hasattr(model, "peft_config") or device not in COMPILE_MIN_FLOPS:
        return False
    step_flops = max(6 * count_matmul_weights(model) * tokens_per_step, MIN_STEP_FLOPS[device])
    has_enough_flops = step_flops * (budget.most_steps or budget.steps or math.inf) >= COMPILE_MIN_FLOPS[device]
    return has_enough_flops and (budget.minutes or math.inf) >= COMPILE_MIN_MINUTES[device]


def supports_flex_attention(model: PreTrainedModel) -> bool:
    """Return whether a compiled step can use flex attention, which skips the empty blocks of a document mask."""
    config = model.config
    if not isinstance(config, TransformerConfig) or model.device.type != "cuda":
        return False
    return not config.attention_dropout and config.head_size in (16, 32, 64, 128)


class StepCompiler:
    """Replaces `forward` methods with compiled ones, which torch caches on disk.

    Args:
        requested: Whether to compile at all.
        isolates_documents: Whether packed documents are masked from each other.
        is_required: Whether a compiler failure is an error.
    """

    def __init__(self, model: PreTrainedModel, requested: bool, isolates_documents: bool, is_required: bool) -> None:
        self.model = model
        self.compiles_whole_model = model.device.type in WHOLE_STEP_DEVICES
        self.is_required = is_required
        blocks: list[nn.Module] = [module for module in model.modules() if isinstance(module, Block)]
        self.regions: list[nn.Module] = []
        if requested and blocks:
            self.regions = [model] if self.compiles_whole_model else blocks
        self.uses_flex = isolates_documents and supports_flex_attention(model)
        self.compiled: list[Callable[..., object]] = []
        # While they are swapped in: each region's own forward, if it had one, and the attention to go back to.
        self.replaced: list[Callable[..., object] | None] = []
        self.original_attention: str | None = None
        # A graph's gradients live in memory that its next replay writes, so they cannot be accumulated.
        self.may_record_graphs = False

    def switch(self, active: bool) -> None:
        if self.replaced and not active:
            self.restore_original()
        elif active and self.regions and not self.replaced:
            self.install_compiled()

    def install_compiled(self) -> None:
        mode = "reduce-overhead" if self.compiles_whole_model and self.may_record_graphs else None
        self.compiled = self.compiled or [
            torch.compile(region.forward, dynamic=False, mode=mode) for region in self.regions
        ]
        self.replaced = [vars(region).get("forward") for region in self.regions]
        for region, forward in zip(self.regions, self.compiled, strict=True):
            vars(region)["forward"] = forward
        if self.uses_flex:
            self.original_attention = self.model.config._attn_implementation
            self.model.set_attn_implementation("flex_attention")

    def restore_original(self) -> None:
        for region, original_forward in zip(self.regions, self.replaced, strict=True):
            del vars(region)["forward"]
            if original_forward is not None:
                vars(region)["forward"] = original_forward
        if self.original_attention:
            self.model.set_attn_implementation(self.original_attention)
        self.replaced = []

    def disable_after_error(self, error: Exception) -> bool:
        """Turn compilation off if `error` is a compiler or memory error of a compiled step, and return whether it is.

        Raises:
            UsageError: If the compiler failed and compilation is required.
        """
        from torch._dynamo.exc import TorchDynamoException

        is_compiler_error = isinstance(error, TorchDynamoException)
        if not self.replaced or not (is_compiler_error or is_out_of_memory(error)):
            return False
        cause = "out of memory" if is_out_of_memory(error) else str(error).strip().partition("\n")[0]
        if self.is_required and is_compiler_error:
            raise UsageError(f"compile=always, but compilation failed: {cause}") from error
        if self.is_required:
            return False
        log_info(f"Continuing without compiling: {cause or type(error).__name__}")
        self.restore_original()
        self.regions = []
        self.compiled = []
        return True


class CompileCallback(TrainerCallback):
    """Turns compilation on after the warm-up. Validation, whose shapes differ, turns it off until the next step."""

    def __init__(
        self, compiler: StepCompiler, model: nn.Module, recipe: Recipe, progress: TrainingState, budget: TrainingBudget
    ) -> None:
        self.compiler = compiler
        self.recipe = recipe
        self.progress = progress
        self.budget = budget
        self.dropouts = [module for module in model.modules() if isinstance(module, nn.Dropout)]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        is_single_micro_batch = (self.progress.micro_batch or 0) >= self.recipe.batch_size
        self.compiler.may_record_graphs = is_single_micro_batch and args.world_size == 1

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # Under a time budget, compiling at the start would use up the warm-up. On a CPU, compiled dropout is slower.
        is_past_warmup = self.progress.get_budget_fraction(self.budget) >= self.recipe.warmup
        has_cpu_dropout = args.device.type == "cpu" and any(module.p for module in self.dropouts)
        self.compiler.switch(self.recipe.compile == "always" or (is_past_warmup and not has_cpu_dropout))
        if self.compiler.replaced and self.compiler.compiles_whole_model and self.compiler.may_record_graphs:
            torch.compiler.cudagraph_mark_step_begin()
