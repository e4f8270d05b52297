"""`--size auto`: a model and a recipe from the amount of text, the budget and the device.

docs/training.md states the rule.
"""

import math
from dataclasses import dataclass

from ..records.schema import TrainingBudget

SEQUENCE_LENGTH = 256
# Typical of a vocabulary of a few thousand tokens in English, Hindi and Nepali.
CHARS_PER_TOKEN = 3.3
MIN_HIDDEN_SIZE = 64
# A model is as wide as it can be while it gets this many training tokens for each weight of its matrix products.
TOKENS_PER_WEIGHT = 7
# Repeated text is worth less: the value of each further epoch falls by a factor of e in this many (Muennighoff et al.,
# 2023).
REPEAT_DECAY_EPOCHS = 15.4
MAX_HIDDEN_SIZE = 1024
DEFAULT_STEPS = 2000
# The learning rate up to this hidden size. Muon's update grows with the square root of a matrix's size.
BASE_LEARNING_RATE = 5e-3
BASE_HIDDEN_SIZE = 128
UNREGULARIZED_EPOCHS = 8
# The most epochs fall with the cube root of the text's size, from the first to the second.
MAX_EPOCHS = 60
MAX_EPOCHS_TOKENS = 4e6
LARGE_TEXT_MAX_EPOCHS = 16
MAX_TEACHERS = 8
# Text is always counted up to this length, which decides the vocabulary of a short run.
MIN_SCANNED_CHARS = 2e7
UNLIMITED_TOKENS = 1e13


@dataclass(frozen=True)
class ModelDimensions:
    """What each preset turns into its own config fields."""

    width: int
    layers: int
    heads: int
    vocabulary: int
    dropout: float
    # How many tokens the text has, and how many times the run will read them.
    tokens: float
    epochs: float

    @property
    def overfitting_pressure(self) -> float:
        """How readily the run could memorize its text: the epochs times the parameters per token."""
        parameter_count = self.width * (12 * self.layers * self.width + 3 * self.vocabulary)
        return self.epochs * parameter_count / self.tokens if self.epochs > UNREGULARIZED_EPOCHS else 0.0

    @property
    def row_length(self) -> int:
        """The sequence length. For a wider model, attention is a smaller part of the cost."""
        return 2 * SEQUENCE_LENGTH if self.width >= 128 else SEQUENCE_LENGTH


def round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return min(maximum, max(minimum, 2 ** round(math.log2(max(value, 1)))))


def choose_layer_count(width: int) -> int:
    return max(2, round(width / 48))


def choose_head_count(width: int) -> int:
    """Return the head count whose head dimension is even and nearest to 56 on a log scale."""
    candidates = [heads for heads in range(1, width + 1) if width % (2 * heads) == 0] or [1]
    return min(candidates, key=lambda heads: abs(math.log(width / heads / 56)))


def choose_vocab_size(width: int, tokens: float) -> int:
    """Return a vocabulary size at which every token is seen often, and the head costs about as much as the blocks.

    Narrow models get twice that, since they train on a CPU, where the softmax is sampled.
    """
    affordable = max(32 * width, min(64 * width, 8192))
    return round_to_power_of_two(min(affordable, 4 * math.sqrt(tokens)), 512, 32768)


def estimate_chars_per_token(vocabulary: int) -> float:
    return min(4.5, max(1.0, CHARS_PER_TOKEN + 0.4 * math.log2(vocabulary / 4096)))


def estimate_matmul_weights(width: int, tokens: float) -> float:
    """Estimate the weights that each token is multiplied by."""
    return width * (12 * width * choose_layer_count(width) + min(32 * width, choose_vocab_size(width, tokens)))


def estimate_token_flops(width: int, tokens: float) -> float:
    """Estimate the forward and backward FLOPs per token."""
    return 6 * (estimate_matmul_weights(width, tokens) + width * choose_layer_count(width) * SEQUENCE_LENGTH)


def get_max_epochs(tokens: float) -> int:
    """Return the epochs beyond which regularization no longer prevents overfitting."""
    return round(min(MAX_EPOCHS, max(LARGE_TEXT_MAX_EPOCHS, MAX_EPOCHS * (MAX_EPOCHS_TOKENS / tokens) ** (1 / 3))))


def discount_repeats(epochs: float) -> float:
    """Return the number of epochs of fresh text that `epochs` over one text are worth."""
    return min(epochs, 1) - REPEAT_DECAY_EPOCHS * math.expm1(-max(0, epochs - 1) / REPEAT_DECAY_EPOCHS)


def choose_batch_size(trained_tokens: float) -> int:
    return round_to_power_of_two(math.sqrt(trained_tokens) / 160, 4, 512)


def choose_learning_rate(width: int) -> float:
    return round(BASE_LEARNING_RATE * min(1.0, math.sqrt(BASE_HIDDEN_SIZE / width)), 4)


def choose_dimensions(
    chars: float,
    budget: TrainingBudget,
    flops_per_second: float,
    width: int | None,
    batch_size: int | None,
    max_epochs: float | None = None,
) -> ModelDimensions:
    """Choose the model's dimensions. The last three arguments are the user's overrides, if any."""
    tokens = min(max(chars / CHARS_PER_TOKEN, 1), UNLIMITED_TOKENS)

    def estimate_trained_tokens(width: int) -> float:
        if budget.minutes:
            budget_tokens = 60 * budget.minutes * flops_per_second / estimate_token_flops(width, tokens)
        else:
            budget_tokens = (budget.steps or DEFAULT_STEPS) * (batch_size or 16) * SEQUENCE_LENGTH
        return min(budget_tokens, (max_epochs or get_max_epochs(tokens)) * tokens)

    def has_enough_tokens(width: int) -> bool:
        effective_tokens = tokens * discount_repeats(estimate_trained_tokens(width) / tokens)
        return effective_tokens >= TOKENS_PER_WEIGHT * estimate_matmul_weights(width, tokens)

    widths = [*range(MIN_HIDDEN_SIZE, 256, 32), *range(256, MAX_HIDDEN_SIZE + 1, 64)]
    width = width or max(filter(has_enough_tokens, widths), default=MIN_HIDDEN_SIZE)
    epochs = estimate_trained_tokens(width) / tokens
    dropout = round(min(0.2, max(0.0, 0.04 * math.log2(max(epochs, 1) / 2))), 2)
    return ModelDimensions(
        width,
        choose_layer_count(width),
        choose_head_count(width),
        choose_vocab_size(width, tokens),
        dropout,
        tokens,
        epochs,
    )


def choose_recipe_fields(size: ModelDimensions, budget: TrainingBudget) -> dict[str, object]:
    """Return the recipe fields that override the preset's `fast` ones."""
    trained_tokens = size.epochs * size.tokens
    log2_epochs = math.log2(max(size.epochs, 1))
    rows = choose_batch_size(trained_tokens) if budget.minutes else 16
    # Allows for a device that is faster than estimated, up to the epochs that the dropout can regularize.
    max_epochs = min(get_max_epochs(size.tokens), max(4, math.ceil(2 * size.epochs + 1)))
    return {
        "learning_rate": choose_learning_rate(size.width),
        "batch_size": max(1, rows * SEQUENCE_LENGTH // size.row_length),
        "sequence_length": size.row_length,
        "weight_decay": round(
            (0.1 + 0.15 * log2_epochs) * min(4, max(1, math.sqrt(size.overfitting_pressure / 150))), 2
        ),
        # Decoupled weight decay scales with the learning rate, so decaying to 0 overfits a multi-epoch run. The final
        # rate stays high, and the EMA weights are kept.
        "final_rate": round(min(0.9, math.log2(max(1, size.overfitting_pressure / 24)) / 3), 2),
        "dropout": "always",
        "weight_average": 0.99 if size.epochs > 3 else 0.0,
        "max_epochs": max_epochs,
        "max_teachers": MAX_TEACHERS if max_epochs == get_max_epochs(size.tokens) else 0,
        "default_steps": DEFAULT_STEPS,
        "default_epochs": None,
        "validations": min(10, max(2, round(trained_tokens / 2e6))),
    }
