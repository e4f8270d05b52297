"""How a model is trained. Every field can be changed with `--set NAME=VALUE`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ..preprocessing.config import DataConfig
from ..runtime.errors import UsageError

# The fast recipes' `sampled_softmax`.
SAMPLED_SOFTMAX_FRACTION = 0.85


@dataclass(frozen=True)
class OptimizerConfig:
    # "muon" leaves embeddings, heads, norms and biases to AdamW. "count" is for the bigram.
    optimizer: Literal["muon", "adamw", "sgd", "count"] = "muon"
    # The peak learning rate.
    learning_rate: float = 8e-3
    # Under Muon, AdamW's learning rate as a multiple of learning_rate.
    adamw_rate_ratio: float = 3.0
    # Under Muon, the rate for lookup tables, as a multiple of learning_rate. Each row then keeps one scale instead of
    # AdamW's moments, and only rows that were read are updated. None leaves the tables to AdamW.
    table_rate_ratio: float | None = None
    # Under AdamW or SGD, the rate for the embeddings and the head, as a multiple of learning_rate.
    embedding_rate_ratio: float = 1.0
    # Muon's momentum coefficient, in [0, 1).
    momentum: float = 0.85
    # AdamW's first beta.
    beta1: float = 0.75
    # AdamW's second beta.
    beta2: float = 0.98
    # Decoupled weight decay, on tensors of rank 2 or more.
    weight_decay: float = 0.1
    # The decay of an EMA of the weights, which is what is validated and saved. 0: no EMA.
    weight_average: float = 0.0
    # The gradient clipping threshold. 0 turns clipping off.
    max_grad_norm: float = 1.0


@dataclass(frozen=True)
class TokenizerConfig:
    # A trained byte-level tokenizer starts each text with a space, so that a list of words gets the ids of their
    # sentence. GGUF cannot express this.
    prefix_space: bool = False


@dataclass(frozen=True)
class InitConfig:
    # Start each block's output weights at zero, so that the block begins as the identity.
    zero_init: bool = True
    # Initialize the embeddings from token co-occurrence counts in the training text.
    warm_start: bool = True
    # With warm_start, also initialize two heads of a standard Transformer as an induction circuit.
    copying_start: bool = False


@dataclass(frozen=True)
class SchedulerConfig:
    # The learning rate schedule after the warm-up.
    schedule: Literal["trapezoid", "linear", "cosine", "constant", "step", "cyclical", "range"] = "trapezoid"
    # The warm-up as a fraction of the run, so that any budget gets the whole schedule.
    warmup: float = 0.02
    # The final learning rate as a fraction of the peak; for "range", the initial one.
    final_rate: float = 0.0
    # Without --max-steps or --minutes, a run ends after this many steps or default_epochs, whichever comes first.
    default_steps: int | None = 2000
    # See default_steps.
    default_epochs: float | None = 4
    # Whatever the budget, the schedule is fitted into this many epochs at most.
    max_epochs: float | None = None
    # Budget that max_epochs leaves trains up to this many teachers, and distills them into the model. 0: it is unused.
    max_teachers: int = 0


@dataclass(frozen=True)
class BatchConfig:
    # Sequences in one optimizer step, over all processes.
    batch_size: int = 16
    # Tokens in a sequence. None: the model's context.
    sequence_length: int | None = None
    # False gives each document a row of its own, cut at sequence_length.
    packing: bool = True
    # Keep packed documents from seeing each other.
    isolate_documents: bool = False
    # For `finetune`: "chat" learns conversations' replies through a chat template, and "text" all of them as it stands.
    conversations: Literal["text", "chat"] = "text"
    # Without packing, shorter documents are left out.
    min_document_tokens: int = 0


@dataclass(frozen=True)
class ComputeConfig:
    # "repeats" applies the config's dropout from the second epoch on.
    dropout: Literal["repeats", "always", "never"] = "repeats"
    # On a CPU, the first fraction of the run estimates the softmax from a sample of a vocabulary of 2,048 or more.
    sampled_softmax: float = 0.0
    # For a looped or routed model: each step fixes the depth at a number drawn uniformly from 1 to this.
    max_sampled_depth: int | None = None
    # A 16-bit type is used only where the hardware is faster with one.
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    # "auto" compiles the blocks of a run that is long enough to repay it.
    compile: Literal["auto", "always", "never"] = "auto"


@dataclass(frozen=True)
class EvalConfig:
    # The number of validations, evenly spread over the run.
    validations: int = 10
    # End with the weights that had the lowest validation loss.
    keep_best: bool = True
    # After training a model with a copy head from scratch, fit its temperature and gate on validation text.
    calibrate: bool = True
    # Stop after this many validations without a new best.
    patience: int | None = None
    # The test score reads about this many characters; fewer by default for a large model on a CPU.
    score_chars: int = 1_000_000
    # The number of continuations for the card's repetition metrics. 0 skips them and the samples.
    samples: int = 8


@dataclass(frozen=True)
class RuntimeConfig:
    """Settings that change no result, so they may differ when a run resumes."""

    # Sequences in one forward pass. None: as many as fit in memory.
    micro_batch: int | None = None
    # Recompute each block in the backward pass, for less memory.
    gradient_checkpointing: bool = False
    # The seconds between checkpoints.
    checkpoint_seconds: float = 60
    # Trainer's loggers, such as tensorboard, trackio or wandb, with commas between.
    report_to: str = "none"


GROUPS = {
    "Optimizer": OptimizerConfig,
    "First weights": InitConfig,
    "Schedule": SchedulerConfig,
    "Batches": BatchConfig,
    "Each step": ComputeConfig,
    "Data": DataConfig,
    "Tokenizer": TokenizerConfig,
    "Scoring": EvalConfig,
    "This machine": RuntimeConfig,
}


@dataclass(frozen=True, kw_only=True)
class Recipe(
    RuntimeConfig,
    EvalConfig,
    TokenizerConfig,
    DataConfig,
    ComputeConfig,
    BatchConfig,
    SchedulerConfig,
    InitConfig,
    OptimizerConfig,
):
    """All of the groups, under their fields' own names."""

    def stored(self) -> dict[str, object]:
        """Return the fields that a run's record stores."""
        return {name: value for name, value in vars(self).items() if name not in vars(RuntimeConfig())}

    def restore_recorded(self, stored: Mapping[str, object]) -> "Recipe":
        """Return the recipe that `stored` describes.

        A field that it lacks takes this class's default, not a preset's.
        """
        return replace(self, **{**Recipe().stored(), **stored}) if stored else self

    def __post_init__(self) -> None:
        may_be_zero = ("weight_decay", "max_grad_norm", "min_document_tokens", "validations", "samples")
        upper_bounds = {
            "weight_average": 1,
            "momentum": 1,
            "beta1": 1,
            "beta2": 1,
            "warmup": 1,
            "sampled_softmax": 1,
            "final_rate": 1,
            "held_out": 0.34,
            "samples": 1000,
            "max_teachers": 100,
        }
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, int | float):
                continue
            zero_allowed = name in (*may_be_zero, *upper_bounds, "checkpoint_seconds")
            if not 0 <= value < upper_bounds.get(name, math.inf) or (value == 0 and not zero_allowed):
                bound_text = f" and below {upper_bounds[name]}" if name in upper_bounds else ""
                raise UsageError(f"{name} must be {'at least' if zero_allowed else 'above'} 0{bound_text}, not {value}")
        if self.schedule == "range" and not self.final_rate:
            raise UsageError("The range schedule starts at final_rate x learning_rate, so final_rate must be above 0")

    def compute_learning_rate(self, done: float, stride: float) -> float:
        """Return the learning rate of a step that starts at the fraction `done` of the run and spans `stride`."""
        if done < self.warmup - 1e-12:
            return self.learning_rate * min(1.0, (done + stride) / self.warmup)
        x = min(1.0, max(0.0, done - self.warmup) / (1 - self.warmup))
        if self.schedule == "range":
            return self.learning_rate * self.final_rate ** (1 - x)
        multiplier = {
            "trapezoid": min(1.0, (1 - x) / 0.7),
            "linear": 1 - x,
            "cosine": (1 + math.cos(math.pi * x)) / 2,
            "constant": 1.0,
            "step": float(x < 0.5),
            "cyclical": 1 - abs(2 * (4 * x % 1) - 1),
        }[self.schedule]
        return self.learning_rate * (self.final_rate + (1 - self.final_rate) * multiplier)


# Where every recipe for a list starts. A list keeps its repeats, which tell how common each item is.
LIST_RECIPE = Recipe(
    warm_start=False,
    adamw_rate_ratio=1.0,
    momentum=0.9,
    beta1=0.9,
    batch_size=256,
    packing=False,
    dropout="always",
    precision="fp32",
    drop_copies=False,
    held_out=0.1,
    default_steps=2000,
    default_epochs=200,
    samples=20,
)
