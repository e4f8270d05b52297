"""What training reads: the model, batches and budget that a run's config and corpus give. Nothing is written."""

import math
from dataclasses import dataclass, replace
from typing import cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..evaluation.chat_loss import score_replies
from ..evaluation.flops import estimate_training_flops_per_token
from ..evaluation.kneser_ney import KneserNeyModel
from ..evaluation.perplexity import score_documents
from ..inference.capabilities import get_capabilities
from ..inference.loading import ModelAndTokenizer, check_depth, move_to_device
from ..preprocessing.batching import take_characters
from ..preprocessing.chat_rendering import RenderedChat
from ..preprocessing.contamination import ShingleSketch
from ..preprocessing.text_reader import split_text
from ..preprocessing.token_cache import TokenizedCorpus
from ..records.schema import EvalMetrics, TrainingBudget
from ..runtime.device import choose_dtype, get_device
from ..runtime.distributed import get_process_state, get_training_speed, run_on_main_process
from ..runtime.errors import UsageError
from ..runtime.formatting import format_duration
from ..runtime.logging_utils import log_info
from .chat_dataset import PackedChatDataset
from .dataset import StepBatchDataset
from .memory import check_available_memory
from .recipes import Recipe
from .rounds import count_run_steps
from .run_config import RunConfig

VALIDATION_CHARS = 80_000
# For a token's id, its target and the arrays that they are gathered with.
BYTES_PER_BATCH_TOKEN = 64
# Documents, or conversations.
EvalDocuments = list[str] | list[RenderedChat]


@dataclass(frozen=True)
class TrainingInputs:
    config: RunConfig
    corpus: TokenizedCorpus
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerFast
    parameter_count: int
    batches: StepBatchDataset
    # The config's budget or the recipe's default, with the limit that `max_epochs` sets.
    budget: TrainingBudget
    # The compute dtype of matrix products.
    dtype: torch.dtype

    def held_out(self, split: str) -> EvalDocuments:
        """Return the part of "validation" or "test" that is scored."""
        max_chars = self.config.recipe.score_chars
        chars = min(max_chars, VALIDATION_CHARS) if split == "validation" else max_chars
        if self.corpus.is_chat:
            chats = self.corpus.chats(split)
            return chats[: len(take_characters((chat.text for chat in chats), chars))]
        return take_characters(
            (chunk for text in self.corpus.texts(split) for chunk in split_text(text, max(chars, 2000))), chars
        )

    def score(
        self,
        held_out: EvalDocuments,
        model_and_tokenizer: ModelAndTokenizer | None = None,
        sketch: ShingleSketch | None = None,
        ngram: KneserNeyModel | None = None,
    ) -> EvalMetrics:
        """Score `held_out` with the run's model, or with `model_and_tokenizer` if it is given."""
        model, tokenizer = model_and_tokenizer or (self.model, self.tokenizer)
        if self.corpus.is_chat:
            return score_replies(model, tokenizer, cast(list[RenderedChat], held_out), sketch, ngram)
        return score_documents(model, tokenizer, cast(list[str], held_out), sketch=sketch, ngram=ngram)

    def compute_validation_metrics(self, held_out: EvalDocuments) -> dict[str, float]:
        """Return what is logged at each validation."""
        score = self.score(held_out)
        metrics = {"eval_loss": score.nats_per_token, "eval_bits_per_byte": score.bits_per_byte}
        return metrics if score.mean_depth is None else metrics | {"eval_mean_depth": score.mean_depth}


def get_default_budget(recipe: Recipe, batches: StepBatchDataset) -> TrainingBudget:
    by_epochs = recipe.default_epochs and math.ceil(recipe.default_epochs / batches.count_epochs(1))
    if not (limits := [limit for limit in (recipe.default_steps, by_epochs) if limit]):
        raise UsageError("Give `max_steps` or `minutes`")
    return TrainingBudget(steps=int(min(limits)))


def get_sequence_length(model: PreTrainedModel, recipe: Recipe) -> int:
    """Return the recipe's sequence length or else the model's attention window, within the model's context."""
    capabilities = get_capabilities(model)
    length = recipe.sequence_length or capabilities.attention_window or capabilities.max_length
    return min(length, capabilities.max_length)


def describe_size(run_config: RunConfig) -> str:
    config = run_config.settings.config
    recipe = run_config.recipe
    displayed = ("hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings", "mlp_dropout")
    selected = {name: config.get(name) for name in displayed}
    selected |= {name: getattr(recipe, name) for name in ("batch_size", "learning_rate", "weight_decay", "max_epochs")}
    return "Sized for this text and budget: " + ", ".join(f"{name}={value}" for name, value in selected.items())


def resolve_budget(config: RunConfig, batches: StepBatchDataset) -> TrainingBudget:
    budget = config.budget or get_default_budget(config.recipe, batches)
    epochs = config.recipe.max_epochs
    step_limit = math.ceil(epochs / batches.count_epochs(1)) if epochs else None
    return replace(budget, most_steps=step_limit if step_limit and step_limit < (budget.steps or math.inf) else None)


def report_unused_budget(inputs: TrainingInputs) -> None:
    """Say before training if `max_epochs` is expected to end the run early."""
    budget = inputs.budget
    batches = inputs.batches
    if not budget.most_steps:
        return
    steps, _ = count_run_steps(inputs.config.recipe.max_teachers, budget.most_steps, budget.steps or math.inf)
    if steps == budget.steps:
        return
    usable = f"{steps:,} of the {budget.steps or 0:,} steps"
    if budget.minutes:
        step_flops = batches.size * batches.length * estimate_training_flops_per_token(inputs.model, batches.length)
        seconds = steps * step_flops / get_training_speed()
        if seconds > 60 * budget.minutes:
            return
        usable = f"about {format_duration(seconds)} of the budget"
    log_info(f"This text can use {usable}: the run ends after {batches.count_epochs(round(steps)):.3g} epochs.")


def prepare_training(config: RunConfig, corpus: TokenizedCorpus) -> TrainingInputs:
    recipe = config.recipe
    process_state = get_process_state()
    device = (process_state and process_state.device) or get_device()
    if config.settings.size == "auto":
        log_info(describe_size(config))
    model, tokenizer, parameter_count = config.model.build(corpus)
    capabilities = get_capabilities(model)
    if corpus.is_chat:
        batches = PackedChatDataset(corpus, recipe, capabilities.max_length, config.seed)
    else:
        batches = StepBatchDataset(
            corpus, recipe, get_sequence_length(model, recipe), capabilities.isolates_documents, config.seed
        )
    check_available_memory(
        BYTES_PER_BATCH_TOKEN * batches.size * batches.length, f"batch_size={batches.size:,}", torch.device("cpu")
    )
    if recipe.warm_start and not hasattr(getattr(model.base_model, "norm", None), "weight"):
        raise UsageError("warm_start sets the scale of the model's last norm, which must be called `norm`")
    if recipe.max_sampled_depth and not capabilities.max_depth:
        raise UsageError("max_sampled_depth needs a looped or routed model")
    check_depth(model, recipe.max_sampled_depth)
    if recipe.optimizer == "count" and not hasattr(model, "fit_counts"):
        raise UsageError("Only the bigram can be fitted by counting")
    dtype = choose_dtype(recipe.precision, device)
    budget = resolve_budget(config, batches)
    inputs = TrainingInputs(
        config, corpus, move_to_device(model, device), tokenizer, parameter_count, batches, budget, dtype
    )
    run_on_main_process(lambda: report_unused_budget(inputs))
    return inputs
