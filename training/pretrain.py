"""The config and the model of a run from scratch."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from ..cards.metadata import validate_metadata
from ..configuration.base import ZooConfig
from ..evaluation.flops import estimate_training_flops_per_token
from ..inference.loading import get_display_name, get_hub_id, load_tokenizer
from ..preprocessing.hub_dataset import call_with_offline_fallback
from ..preprocessing.sources import DataArgument, Source, to_sources
from ..preprocessing.splits import hash_text
from ..preprocessing.text_mode import COPYING_PROSE
from ..preprocessing.text_size import TextSize, measure_text
from ..preprocessing.token_cache import TokenizedCorpus
from ..preprocessing.tokenization import adopt_tokenizer
from ..preprocessing.tokenizer_training import TokenizerSpec
from ..records.run_record import RunRecord
from ..records.schema import ModelMetadata, RunSettings, TrainingBudget
from ..runtime.device import get_device
from ..runtime.distributed import get_training_speed, run_on_main_process
from ..runtime.errors import UsageError
from ..runtime.state_isolation import preserve_rng_state
from .auto_size import (
    CHARS_PER_TOKEN,
    MIN_SCANNED_CHARS,
    ModelDimensions,
    choose_dimensions,
    choose_learning_rate,
    choose_recipe_fields,
)
from .data_loading import get_recorded_sources
from .memory import check_available_memory
from .overrides import Overrides, apply_overrides, check_length, list_config_fields, make_config
from .preset import ConfigOverrides, Preset
from .recipes import Recipe
from .run_config import BuiltModel, RunConfig, limit_score_chars
from .setup import get_sequence_length

MAX_ITEM_LENGTH = 510
MAX_LAYER_PASSES = 1000
MAX_CONFIG_VALUE = 2**24
# Weights, gradients and two moments, in fp32.
BYTES_PER_PARAMETER = 16
# The fast recipe reads as much of a preset's default data as the budget can use, and at least this many tokens.
MIN_STREAM_TOKENS = {"auto": 1_000_000, "tiny": 1_000_000, "small": 50_000_000, "paper": 500_000_000}
# A time budget reads this much more than the estimate, for a device that is faster.
STREAM_MARGIN = 2
# Changing other config fields than these could make a preset's summary untrue.
SIZE_FIELDS = {
    *("vocab_size", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "intermediate_size", "max_position_embeddings"),
}


@dataclass(frozen=True)
class TrainOptions:
    """The options of a `train` call. None defers to an earlier record, or else to the preset."""

    data: DataArgument | None = None
    size: str | None = None
    recipe: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    max_steps: int | None = None
    minutes: float | None = None
    seed: int | None = None
    set: Overrides = field(default_factory=dict)
    license: str | None = None
    language: str | list[str] | None = None
    # Whether the config is only for a plan, and so must need neither a download nor this machine's memory.
    dry_run: bool = False
    # The sustained rate of the machine that the plan is for.
    tflops: float | None = None


def initialize_model(config: ZooConfig, seed: int, zero_init: bool) -> PreTrainedModel:
    """Build a model, seeding each module by its name, so that models which share a tensor initialize it equally."""
    with preserve_rng_state():
        model = AutoModelForCausalLM.from_config(config)
        for owner in (model, model.model):
            for name, module in owner.named_modules():
                if owner is model.model or name.startswith(("lm_head", "copy_head")):
                    for tensor in module.parameters(recurse=False):
                        vars(tensor).pop("_is_hf_initialized", None)
                    torch.manual_seed(hash_text(f"{seed} {name}") >> 1)
                    owner._init_weights(module)
                if zero_init and name.endswith(("o_proj", "down_proj")):
                    torch.nn.init.zeros_(module.weight)
    return model


def build_meta_model(config: ZooConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def count_parameters(config: ZooConfig) -> int:
    """Count the parameters without allocating them."""
    for name, value in vars(config).items():
        if isinstance(value, int) and value > MAX_CONFIG_VALUE:
            raise UsageError(f"{name} may be {MAX_CONFIG_VALUE:,} at most, not {value:,}")
    if max(config.num_hidden_layers, config.cache_slots, config.max_depth or 0) > MAX_LAYER_PASSES:
        raise UsageError(f"A model may have {MAX_LAYER_PASSES:,} layers or passes at most")
    return build_meta_model(config).num_parameters()


def get_data_dependent_fields(
    config: ZooConfig,
    tokenizer: PreTrainedTokenizerFast,
    corpus: TokenizedCorpus,
    is_list: bool,
    keeps_vocabulary: bool,
) -> ConfigOverrides:
    """Return the config's fields that follow from the tokenizer and the data."""
    special_token_ids: ConfigOverrides = {
        "bos_token_id": tokenizer.eos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not is_list:
        vocab_size = max(len(tokenizer), config.vocab_size if keeps_vocabulary else 0)
        return special_token_ids | {"vocab_size": vocab_size, "pad_token_id": tokenizer.pad_token_id}
    max_length = int(np.diff(corpus.bounds).max()) - 1
    if max_length > MAX_ITEM_LENGTH:
        raise UsageError(
            f"The names presets take one item a line, of {MAX_ITEM_LENGTH} characters at most; one has {max_length}"
        )
    context = max(config.max_position_embeddings, max_length + 2)
    return special_token_ids | {"vocab_size": len(tokenizer) - 1, "max_position_embeddings": context}


@dataclass(frozen=True)
class NewModelSpec:
    model_type: str
    shape: ConfigOverrides
    seed: int
    zero_init: bool
    is_list: bool
    keeps_vocab_size: bool

    def build(self, corpus: TokenizedCorpus) -> BuiltModel:
        tokenizer = corpus.load_tokenizer()
        config = make_config(self.model_type, self.shape)
        data_fields = get_data_dependent_fields(config, tokenizer, corpus, self.is_list, self.keeps_vocab_size)
        model = initialize_model(make_config(self.model_type, self.shape | data_fields), self.seed, self.zero_init)
        tokenizer.model_max_length = model.config.max_position_embeddings
        model.generation_config.pad_token_id = tokenizer.eos_token_id if self.is_list else tokenizer.pad_token_id
        if getattr(model.config, "copy_head", False):
            model.generation_config.temperature = COPYING_PROSE.temperature  # The pipeline's own default is 0.7.
        return BuiltModel(model, tokenizer, model.num_parameters())

    def build_placeholder(self, has_weights: bool) -> PreTrainedModel:
        config = make_config(self.model_type, self.shape)
        return AutoModelForCausalLM.from_config(config) if has_weights else build_meta_model(config)


def get_default_recipe(preset: Preset, name: str, size: str, has_own_data: bool) -> Recipe:
    recipe = preset.recipe(name, size)
    if (name, size) == ("fast", "paper") and len(preset.sizes) > 1:
        recipe = replace(
            recipe, learning_rate=choose_learning_rate(make_config(preset.model_type, preset.shape(size)).hidden_size)
        )
    if has_own_data or preset.is_list or name != "published":
        return recipe
    return replace(recipe, **preset.data_limits)


def choose_auto_size(
    preset: Preset,
    base: Recipe,
    request: TrainOptions,
    sources: list[Source],
    known_text_size: TextSize | None,
    budget: TrainingBudget,
) -> tuple[ConfigOverrides, Recipe]:
    """Choose the config fields and the recipe for the auto size, consistent with the request's overrides."""
    assert preset.scale is not None
    recipe, changes = apply_overrides(base, preset.model_type, request.set)
    width = changes.get("hidden_size")
    if isinstance(width, int) and not 0 < width <= 2**16:
        raise UsageError(f"hidden_size must be above 0 and at most 65,536, not {width:,}")

    def compute_dimensions() -> ModelDimensions:
        choose = partial(
            choose_dimensions,
            budget=budget,
            flops_per_second=get_training_speed(request.tflops),
            width=width if isinstance(width, int) else None,
            batch_size=recipe.batch_size if "batch_size" in request.set else None,
            max_epochs=recipe.max_epochs,
        )
        # Any text that is longer than the run reads gives the same choice, so counting stops there.
        unlimited = choose(math.inf)
        max_chars = max(MIN_SCANNED_CHARS, unlimited.epochs * unlimited.tokens * CHARS_PER_TOKEN)
        if known_text_size:
            chars = known_text_size.limit_to(recipe).chars
        else:
            chars = call_with_offline_fallback("size", sources, lambda: measure_text(sources, recipe, max_chars).chars)
        return choose(min(chars, (recipe.max_tokens or math.inf) * CHARS_PER_TOKEN))

    size = run_on_main_process(compute_dimensions)
    if isinstance(vocab_size := changes.get("vocab_size"), int) and vocab_size > 0:
        size = replace(size, vocabulary=vocab_size)
    recipe_fields = choose_recipe_fields(size, budget)
    if request.set.keys() & {"max_epochs", "patience"}:  # The user has said when the run ends.
        recipe_fields["max_teachers"] = 0
    return preset.shape("small") | preset.scale(size), replace(base, **recipe_fields)


def count_usable_tokens(config: ZooConfig, recipe: Recipe, budget: TrainingBudget, request: TrainOptions) -> int:
    """Return the most tokens that the budget can train on."""
    model = build_meta_model(config)
    length = get_sequence_length(model, recipe)
    if not budget.minutes:
        return (budget.steps or recipe.default_steps or 0) * recipe.batch_size * length
    flops_per_token = estimate_training_flops_per_token(model, length)
    speed = run_on_main_process(lambda: get_training_speed(request.tflops))
    return math.ceil(STREAM_MARGIN * 60 * budget.minutes * speed / flops_per_token)


def choose_sources(preset: Preset, request: TrainOptions, previous_record: RunRecord | None) -> list[Source]:
    if request.data is not None:
        return to_sources(request.data)
    if (
        previous_record
        and previous_record.data
        and [info.name for info in previous_record.data.sources] != [source.name for source in preset.data]
    ):
        return get_recorded_sources(previous_record.data)
    return to_sources(preset.data)


def locate_recorded_tokenizer(name: str, directory: Path | None) -> str | Path:
    """Locate a recorded tokenizer. A record omits a local path, but the run's directory has a copy."""
    if directory and (directory / "tokenizer.json").exists():
        return directory
    if get_hub_id(name) or os.path.isdir(name):
        return name
    raise UsageError(f"Name this run's tokenizer again with `tokenizer`: {name}")


def resolve_pretrain_config(
    preset: Preset,
    request: TrainOptions,
    out: Path,
    previous_record: RunRecord | None = None,
    previous_directory: Path | None = None,
) -> RunConfig:
    """Resolve `request`. `previous_record`, of a run to resume or repeat, supplies whatever it omits."""
    recorded = (
        previous_record.settings
        if previous_record and previous_record.settings and previous_record.kind == "trained"
        else RunSettings()
    )
    size = request.size or recorded.size or "auto"
    recipe_name = request.recipe or recorded.recipe_name or "fast"
    if size == "auto" and (preset.scale is None or recipe_name == "published"):
        size = "small"
    is_same_size = recorded.size in (None, size) and recorded.preset is not None
    is_same_model = is_same_size and recorded.preset == preset.name

    shape = preset.shape(size)
    base = get_default_recipe(preset, recipe_name, size, request.data is not None)
    is_same_recipe = is_same_model and recorded.recipe_name == recipe_name
    if is_same_recipe:
        base = base.restore_recorded(recorded.recipe)
    sources = choose_sources(preset, request, previous_record)
    budget = TrainingBudget(request.max_steps, request.minutes) or (
        previous_record.budget if previous_record else TrainingBudget()
    )
    has_default_data = sources == list(preset.data)
    known_text_size = TextSize(preset.data_chars, preset.data_documents) if has_default_data else None
    metadata_overrides = validate_metadata(request.license, request.language)
    if size == "auto" and not is_same_recipe:
        shape, base = choose_auto_size(preset, base, request, sources, known_text_size, budget)
    recipe, changes = apply_overrides(base, preset.model_type, request.set)
    shape = (recorded.config if is_same_model else shape) | changes
    config = make_config(preset.model_type, shape)
    check_length(recipe, request.set, config.max_position_embeddings)
    if recipe.conversations == "chat":
        raise UsageError("conversations=chat is for `slmzoo finetune`; `train` reads conversations as text")
    if recipe.warm_start and not config.has_attention:
        raise UsageError("warm_start is for Transformer models only")
    parameters = count_parameters(config)
    if not request.tflops:
        check_available_memory(BYTES_PER_PARAMETER * parameters, f"Training {parameters:,} parameters", get_device())
    is_stream = request.data is None and recipe_name == "fast" and not preset.is_list
    if is_stream and not is_same_recipe and "max_tokens" not in request.set:
        usable_tokens = count_usable_tokens(config, recipe, budget, request)
        recipe = replace(recipe, max_tokens=max(MIN_STREAM_TOKENS[size], usable_tokens))
    if not is_same_recipe:
        recipe = limit_score_chars(
            recipe, parameters - getattr(config, "pair_embeddings", 0) * config.hidden_size, request.set
        )

    tokenizer_name, pretrained_tokenizer = choose_tokenizer(
        preset, request, size, recorded if is_same_model else None, previous_directory
    )
    seed = recorded.seed if request.seed is None else request.seed

    # A paper-size model keeps its published shape even when the text is too small to fill the vocabulary.
    keeps_vocab_size = size == "paper" and pretrained_tokenizer is None
    model_spec = NewModelSpec(preset.model_type, shape, seed, recipe.zero_init, preset.is_list, keeps_vocab_size)
    metadata = (
        replace(previous_record.about) if previous_record and is_same_model else ModelMetadata(summary=preset.summary)
    )
    if not changes.keys() <= SIZE_FIELDS:
        metadata.summary = None
    if has_default_data and preset.language:
        metadata.language = metadata.language or [preset.language]
    settings = RunSettings(
        seed,
        config={
            config_field.name: getattr(config, config_field.name)
            for config_field in list_config_fields(preset.model_type)
        },
        preset=preset.name,
        size=size if len(preset.sizes) > 1 else None,
        recipe_name=recipe_name,
        tokenizer=tokenizer_name,
    )
    tokenizer_spec = TokenizerSpec(
        preset.tokenizer,
        config.vocab_size,
        recipe_name == "published",
        pretrained_tokenizer,
        prefix_space=recipe.prefix_space,
    )
    return RunConfig(
        out,
        metadata,
        settings,
        recipe,
        budget,
        sources,
        tokenizer_spec,
        model_spec,
        metadata_overrides,
        known_text_size=known_text_size,
    )


def choose_tokenizer(
    preset: Preset, request: TrainOptions, size: str, recorded: RunSettings | None, directory: Path | None
) -> tuple[str | None, PreTrainedTokenizerFast | None]:
    """Return the tokenizer's display name and the tokenizer, or (None, None) if one must be trained."""
    if preset.is_list and (request.tokenizer or "vocab_size" in request.set):
        raise UsageError("The names presets make their own alphabet, so they take no `tokenizer` or vocab_size")
    if request.tokenizer:
        name = get_display_name(request.tokenizer)
        location = request.tokenizer
    elif recorded:
        name = recorded.tokenizer
        location = recorded.tokenizer and locate_recorded_tokenizer(recorded.tokenizer, directory)
    else:
        name = location = preset.published_tokenizer if size == "paper" and "vocab_size" not in request.set else None
    if request.dry_run and name == preset.published_tokenizer:
        return name, None
    return name, adopt_tokenizer(load_tokenizer(location)) if location else None
