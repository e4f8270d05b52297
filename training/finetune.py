"""The config and the model of a fine-tuning run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast, TrainerCallback
from transformers.pytorch_utils import Conv1D

from ..cards.metadata import validate_metadata
from ..inference.capabilities import get_capabilities, get_context_length, supports_packed_sequences
from ..inference.loading import (
    ModelAndTokenizer,
    ModelName,
    check_vocab_size,
    get_display_name,
    get_hub_id,
    load_model,
    load_tokenizer,
    move_to_device,
)
from ..inference.training_data import load_training_sketch, read_data_fingerprints
from ..preprocessing.batching import take_characters
from ..preprocessing.chat_dataset_builder import contains_conversations, deserialize_document, serialize_document
from ..preprocessing.chat_messages import Document, get_text
from ..preprocessing.chat_template import (
    TURN_END,
    TURN_START,
    ChatTemplateEncoder,
    ensure_chat_template,
    get_chat_encoder,
)
from ..preprocessing.hub_dataset import call_with_offline_fallback
from ..preprocessing.reader import DatasetReader
from ..preprocessing.sources import DataArgument, Source, to_sources
from ..preprocessing.token_cache import TokenizedCorpus
from ..preprocessing.tokenization import encode_texts
from ..preprocessing.tokenizer_training import TokenizerSpec
from ..preprocessing.vocab_extension import require_extendable
from ..records.run_directory import read_existing_run
from ..records.schema import ModelMetadata, RunSettings, TrainingBudget
from ..records.weights_digest import hash_parameters
from ..runtime.device import get_device
from ..runtime.distributed import get_training_speed, get_world_size, run_on_main_process
from ..runtime.errors import UsageError
from .auto_size import CHARS_PER_TOKEN, round_to_power_of_two
from .embedding_resize import report_tokenizer_fertility, resize_embeddings
from .overrides import Overrides, apply_overrides, check_length
from .recipes import LIST_RECIPE, Recipe
from .run_config import BaseModelInfo, BuiltModel, RunConfig, limit_score_chars

DEFAULT_LORA_RANK = 16
MAX_LORA_RANK = 4096
MAX_ADDED_TOKENS = 200_000
# The sample size for estimating the tokenizer's fertility.
FERTILITY_SAMPLE_CHARS = 100_000
# The maximum default sequence lengths.
MAX_TEXT_LENGTH = 512
MAX_CHAT_LENGTH = 2048
BATCH_SIZE = 8
TARGET_STEPS = 300
# New embeddings need a high learning rate, and the other weights must adapt to them.
NEW_EMBEDDING_LEARNING_RATE = 1e-3
EXTENDED_LEARNING_RATE = 2e-4
FINETUNE_DEFAULTS = {
    "optimizer": "adamw",
    "warm_start": False,
    "beta1": 0.9,
    "warmup": 0.05,
    "weight_decay": 0.01,
    "default_steps": 1000,
    "default_epochs": 3,
}


def apply_lora(model: PreTrainedModel, rank: int, base: str | None, trained_rows: list[int]) -> PreTrainedModel:
    """Wrap `model` with LoRA adapters. The `trained_rows` of the embedding and the head are trained too."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise UsageError("`lora` needs PEFT: pip install peft") from error
    # "all-linear" leaves the head alone: merging into it would change the embedding that it is tied to.
    targets = "all-linear" if get_capabilities(model).has_attention else None
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = [embedding] if getattr(head, "weight", None) is embedding.weight else [embedding, head]
    rows = {name: trained_rows for name, module in model.named_modules() if module in tables and trained_rows}
    config = LoraConfig(
        task_type="SEQ_CLS" if get_capabilities(model).is_classifier else "CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
        trainable_token_indices=rows or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    wrapped = get_peft_model(model, config)
    # On saving, PEFT would replace None with the local path.
    wrapped.active_peft_config.base_model_name_or_path = base or ""
    for module in wrapped.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            # Under autocast it would copy each input to fp32 and back.
            vars(module)["cast_input_dtype_enabled"] = False
    return wrapped  # pyright: ignore[reportReturnType]


def fit_batch_size_to_budget(
    budget: TrainingBudget, model: PreTrainedModel, length: int, tflops: float | None = None
) -> int:
    """Return a batch size at which the time budget holds enough steps, which is smaller for a large model."""
    if not budget.minutes:
        return BATCH_SIZE
    flops_per_second = get_training_speed(tflops) / get_world_size()
    rows = 60 * budget.minutes * flops_per_second / (6 * model.num_parameters() * length)
    return min(BATCH_SIZE, get_world_size() * round_to_power_of_two(rows / TARGET_STEPS, 1, BATCH_SIZE))


def get_default_recipe(
    model: PreTrainedModel, budget: TrainingBudget, lora: bool, is_chat: bool, extends: bool, tflops: float | None
) -> Recipe:
    capabilities = get_capabilities(model)
    is_list = capabilities.is_list
    length = min(MAX_CHAT_LENGTH if is_chat else MAX_TEXT_LENGTH, get_context_length(model.config))
    base = (
        LIST_RECIPE
        if is_list
        else Recipe(batch_size=fit_batch_size_to_budget(budget, model, length, tflops), sequence_length=length)
    )
    full_finetune_rate = 3e-4 if capabilities.is_zoo_model else 1e-4
    recipe = replace(base, learning_rate=1e-3 if lora or is_list else full_finetune_rate, **FINETUNE_DEFAULTS)
    if extends:
        learning_rate = max(recipe.learning_rate, EXTENDED_LEARNING_RATE)
        recipe = replace(
            recipe, learning_rate=learning_rate, embedding_rate_ratio=NEW_EMBEDDING_LEARNING_RATE / learning_rate
        )
    if is_chat:
        recipe = replace(recipe, conversations="chat", packing=supports_packed_sequences(model))
    return recipe


def read_first_documents(sources: list[Source]) -> list[Document]:
    """Return the first document of each source in `sources`."""

    def read_serialized() -> list[str]:
        with DatasetReader(sources) as reader:
            return [serialize_document(next(source.documents(None, 1, None))) for source in reader.readers]

    serialized_documents = call_with_offline_fallback("first documents", sources, read_serialized)
    return [deserialize_document(serialized) for serialized in serialized_documents]


def estimate_scoring_cost(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, first_documents: list[Document]
) -> int:
    """Return the parameter count, scaled up if the tokenizer makes many tokens of each character."""
    sample = "".join(get_text(document)[:FERTILITY_SAMPLE_CHARS] for document in first_documents)
    tokens_per_char = len(encode_texts(tokenizer, [sample])[0]) / max(1, len(sample))
    return round(model.num_parameters() * max(1, CHARS_PER_TOKEN * tokens_per_char))


def check_recipe(recipe: Recipe, model: PreTrainedModel) -> None:
    if recipe.warm_start:
        raise UsageError("warm_start would replace the model's embeddings, so it is for `train` only")
    if recipe.conversations == "chat" and get_capabilities(model).is_list:
        raise UsageError("A model of list items cannot learn to chat")
    isolates = recipe.packing and (recipe.isolate_documents or recipe.conversations == "chat")
    if isolates and not supports_packed_sequences(model):
        raise UsageError("This model cannot keep packed documents apart; `set` packing=false gives each its own row")


def add_eos_token_id(model: PreTrainedModel, token_id: int) -> None:
    generation_config = model.generation_config
    existing = (
        generation_config.eos_token_id
        if isinstance(generation_config.eos_token_id, list)
        else [generation_config.eos_token_id]
    )
    eos_token_ids = [token_id, *(token for token in existing if token not in (None, token_id))]
    generation_config.eos_token_id = eos_token_ids if len(eos_token_ids) > 1 else token_id


@dataclass(frozen=True)
class FinetunedModelSpec:
    name: ModelName
    trust_remote_code: bool
    model: PreTrainedModel
    original_tokenizer: PreTrainedTokenizerFast
    # With a chat template if the run needs one, and without the tokens of `extend_vocab`.
    tokenizer: PreTrainedTokenizerFast
    settings: RunSettings
    is_chat: bool

    def build(self, corpus: TokenizedCorpus) -> BuiltModel:
        torch.manual_seed(self.settings.seed)
        model = self.model
        tokenizer = corpus.load_tokenizer() if self.settings.extend_vocab else self.tokenizer
        trained_rows = resize_embeddings(model, self.original_tokenizer, tokenizer)
        if not get_capabilities(model).is_list:
            added_count = len(tokenizer) - len(self.tokenizer) if self.settings.extend_vocab else None
            report_tokenizer_fertility(
                take_characters(corpus.texts("validation"), FERTILITY_SAMPLE_CHARS), tokenizer, added_count
            )
        if self.is_chat and (end := ChatTemplateEncoder(tokenizer).end) is not None:
            add_eos_token_id(model, end)
        # A base model may have the template's tokens, and never have trained on them.
        if self.tokenizer is not self.original_tokenizer:
            trained_rows = sorted({*trained_rows, *(tokenizer.get_vocab()[token] for token in (TURN_START, TURN_END))})
        parameter_count = model.num_parameters()
        if self.settings.lora_rank:
            model = apply_lora(model, self.settings.lora_rank, get_hub_id(self.name), trained_rows)
        return BuiltModel(model, tokenizer, parameter_count)

    def build_placeholder(self, has_weights: bool) -> PreTrainedModel:
        if self.settings.extend_vocab:
            self.model.resize_token_embeddings(len(self.tokenizer) + self.settings.extend_vocab, mean_resizing=False)
        return apply_lora(self.model, self.settings.lora_rank, None, []) if self.settings.lora_rank else self.model

    def load_original(self) -> ModelAndTokenizer:
        model = load_model(self.name, self.trust_remote_code)
        resize_embeddings(model, self.original_tokenizer, self.tokenizer)
        return move_to_device(model, get_device()), self.tokenizer


@dataclass(frozen=True)
class FinetuneOptions:
    """The arguments of a `finetune` call. None defers to an earlier record, or else to the default."""

    out: str | os.PathLike[str] | None = None
    lora: bool | None = None
    lora_rank: int | None = None
    extend_vocab: int | None = None
    max_steps: int | None = None
    minutes: float | None = None
    seed: int | None = None
    set: Overrides | None = None
    license: str | None = None
    language: str | list[str] | None = None
    callbacks: Sequence[TrainerCallback] = ()
    trust_remote_code: bool = False
    tflops: float | None = None

    @property
    def directory(self) -> Path:
        return Path(self.out or "")

    def read_previous_run(self, model: ModelName) -> tuple[RunSettings, TrainingBudget]:
        """Return the recorded settings of the run in `out`, or empty ones, and the budget."""
        budget = TrainingBudget(self.max_steps, self.minutes)
        if self.out is not None and Path(model).resolve() == self.directory.resolve():
            raise UsageError("`out` must differ from the model's own directory")
        record = None if self.out is None else run_on_main_process(lambda: read_existing_run(self.directory))
        recorded = record.settings if record and record.settings and record.kind == "finetuned" else RunSettings()
        return recorded, budget or (record.budget if record else budget)

    def resolve_lora_rank(self, recorded: RunSettings) -> int | None:
        lora = recorded.lora_rank is not None if self.lora is None else self.lora
        if self.lora_rank is not None and not (lora and 1 <= self.lora_rank <= MAX_LORA_RANK):
            raise UsageError(f"`lora_rank` goes with `lora`, and must be above 0 and at most {MAX_LORA_RANK:,}")
        return (self.lora_rank or recorded.lora_rank or DEFAULT_LORA_RANK) if lora else None


def resolve_finetune_config(model: ModelName, data: DataArgument, options: FinetuneOptions) -> RunConfig:
    """Decide everything about a run that fine-tunes a language model."""
    metadata_overrides = validate_metadata(options.license, options.language)
    overrides = options.set or {}
    recorded, budget = options.read_previous_run(model)
    rank = options.resolve_lora_rank(recorded)
    trust_remote_code = options.trust_remote_code
    extend_vocab = options.extend_vocab
    if extend_vocab is not None and not 1 <= extend_vocab <= MAX_ADDED_TOKENS:
        raise UsageError(f"`extend_vocab` must be above 0 and at most {MAX_ADDED_TOKENS:,}")
    added_token_count = extend_vocab or recorded.extend_vocab
    sources = to_sources(data)

    # Always fp32: small updates vanish in 16-bit weights.
    base_model = load_model(model, trust_remote_code)
    tokenizer = load_tokenizer(model, trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"Fine-tuning needs a tokenizer.json, which {model} lacks")
    check_vocab_size(base_model, tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if added_token_count:
        require_extendable(tokenizer)
    conversation_mode = overrides.get("conversations") or (
        recorded.recipe and recorded.recipe.get("conversations", "text")
    )
    is_list = get_capabilities(base_model).is_list
    first_documents = [] if is_list or recorded.recipe else read_first_documents(sources)
    is_chat = (
        conversation_mode == "chat"
        if conversation_mode
        else contains_conversations(first_documents, get_chat_encoder(tokenizer))
    )
    default_recipe = get_default_recipe(
        base_model, budget, bool(rank), is_chat, bool(added_token_count), options.tflops
    )
    default_recipe = limit_score_chars(
        default_recipe, estimate_scoring_cost(base_model, tokenizer, first_documents), {}
    )
    recipe, _ = apply_overrides(default_recipe.restore_recorded(recorded.recipe), None, overrides)
    check_length(recipe, overrides, get_context_length(base_model.config))
    check_recipe(recipe, base_model)
    settings = RunSettings(
        recorded.seed if options.seed is None else options.seed,
        base_weights=hash_parameters(base_model),
        lora_rank=rank,
        extend_vocab=added_token_count,
    )
    pretrained_tokenizer = ensure_chat_template(tokenizer) if is_chat else tokenizer

    model_spec = FinetunedModelSpec(
        model, trust_remote_code, base_model, tokenizer, pretrained_tokenizer, settings, is_chat
    )
    base_info = BaseModelInfo(
        sketch=load_training_sketch(Path(model)),
        data_fingerprints=read_data_fingerprints(Path(model)),
        load_original=model_spec.load_original if added_token_count else None,
    )
    metadata = ModelMetadata(origin=get_display_name(model), base_model=get_hub_id(model))
    tokenizer_spec = TokenizerSpec(
        "characters" if is_list else "chat" if is_chat else "given",
        pretrained=pretrained_tokenizer,
        added=added_token_count or 0,
    )
    return RunConfig(
        options.directory,
        metadata,
        settings,
        recipe,
        budget,
        sources,
        tokenizer_spec,
        model_spec,
        metadata_overrides,
        options.callbacks,
        base=base_info,
    )
