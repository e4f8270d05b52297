"""The config and the model of a run that fine-tunes a sequence classifier."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import logging

from ..cards.metadata import validate_metadata
from ..inference.capabilities import get_context_length
from ..inference.loading import (
    ModelName,
    check_vocab_size,
    get_display_name,
    get_hub_id,
    load_model,
    load_tokenizer,
    translate_load_errors,
)
from ..inference.onnx.constants import is_export
from ..inference.training_data import read_data_fingerprints
from ..preprocessing.labeled_examples import Example, list_labels, read_examples, split_by_class
from ..preprocessing.sources import DataArgument, to_sources
from ..preprocessing.text_size import TextSize
from ..preprocessing.tokenizer_training import TokenizerSpec
from ..records.schema import ModelMetadata, RunSettings
from ..records.weights_digest import hash_parameters
from ..runtime.errors import UsageError
from ..runtime.state_isolation import preserve_rng_state
from .finetune import FINETUNE_DEFAULTS, MAX_TEXT_LENGTH, FinetuneOptions, apply_lora
from .overrides import apply_overrides, check_length
from .recipes import Recipe
from .run_config import BaseModelInfo, BuiltModel, RunConfig

CLASSIFIER_RECIPE = replace(
    Recipe(**FINETUNE_DEFAULTS),
    learning_rate=5e-5,
    packing=False,
    dropout="always",
    held_out=0.1,
    default_steps=20_000,
    default_epochs=4,
    max_epochs=20,
    samples=0,
)
# For a zoo model: the learning rate times the hidden size, and the embeddings' rate over their standard deviation.
ZOO_LEARNING_RATE_WIDTH = 0.1
ZOO_EMBEDDING_RATE = 0.05
ZOO_EPOCHS = 5
LORA_LEARNING_RATE = 5e-4
# These recipe fields select or arrange the text of a language model.
UNUSED_FIELDS = (
    *("packing", "isolate_documents", "conversations", "min_document_tokens", "warm_start", "copying_start"),
    *("split", "drop_copies", "min_chars", "max_chars", "max_tokens", "max_sampled_depth", "sampled_softmax"),
    "max_teachers",
)
PLAN_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class ClassifierSpec:
    name: ModelName
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerFast
    lora_rank: int | None

    def build(self, corpus: object = None) -> BuiltModel:
        parameter_count = self.model.num_parameters()
        model = apply_lora(self.model, self.lora_rank, get_hub_id(self.name), []) if self.lora_rank else self.model
        return BuiltModel(model, self.tokenizer, parameter_count)

    def build_placeholder(self, has_weights: bool) -> PreTrainedModel:
        return self.build().model


def load_with_new_head(
    name: ModelName, labels: list[str], seed: int, has_adapter: bool, trust_remote_code: bool
) -> PreTrainedModel:
    """Load the base model in fp32, with a head for `labels`."""
    if os.path.isdir(name) and (is_export(name) or not os.path.exists(os.path.join(name, "config.json"))):
        load_model(name)  # Raises with the reason.
    verbosity = logging.get_verbosity()
    with translate_load_errors(os.fspath(name), "a model with a classification head"), preserve_rng_state():
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = "single_label_classification"
        if hasattr(config, "classifier_pooling"):
            config.classifier_pooling = "mean"
            config.classifier_token_scores = not has_adapter  # An adapter's files could not hold the table.
        torch.manual_seed(seed)
        logging.set_verbosity_error()  # It would report the new head as missing from the checkpoint.
        try:
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
                trust_remote_code=trust_remote_code,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        finally:
            logging.set_verbosity(verbosity)
    model, report = loaded
    prefix = f"{model.base_model_prefix}."
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(prefix) and "pooler" not in key):
        raise UsageError(f"{name} lacks weights that its model needs: {', '.join(missing[:5])}")
    # The table is fitted after training. Each row for a pair of tokens would be seen too seldom to repay its steps.
    for table in (getattr(model, "token_scores", None), getattr(model.base_model, "embed_pairs", None)):
        if table is not None:
            table.requires_grad_(False)
    if getattr(model, "token_scores", None) is not None:
        model.token_scores.weight.zero_()
    return model


def get_default_recipe(model: PreTrainedModel, has_adapter: bool) -> Recipe:
    if has_adapter:
        return replace(CLASSIFIER_RECIPE, learning_rate=LORA_LEARNING_RATE)
    if not hasattr(model, "model_class"):
        return CLASSIFIER_RECIPE
    learning_rate = float(f"{ZOO_LEARNING_RATE_WIDTH / model.config.hidden_size:.1g}")
    embedding_rate = ZOO_EMBEDDING_RATE * model.get_input_embeddings().weight.std().item()  # pyright: ignore[reportCallIssue]
    return replace(
        CLASSIFIER_RECIPE,
        learning_rate=learning_rate,
        embedding_rate_ratio=float(f"{max(1, embedding_rate / learning_rate):.1g}"),
        default_epochs=ZOO_EPOCHS,
        keep_best=False,
    )


def resolve_classifier_config(
    model: ModelName, data: DataArgument, options: FinetuneOptions
) -> tuple[RunConfig, dict[str, list[Example]]]:
    """Decide everything about the run, and return it with its examples by split, whose labels size the head."""
    metadata_overrides = validate_metadata(options.license, options.language)
    overrides = options.set or {}
    recorded, budget = options.read_previous_run(model)
    rank = options.resolve_lora_rank(recorded)
    if options.extend_vocab:
        raise UsageError("`extend_vocab` is for language models. Extend the model first, and classify with the result.")
    if unused := [name for name in UNUSED_FIELDS if name in overrides]:
        raise UsageError(f"The setting {unused[0]} does not apply to a classifier")
    data_recipe, _ = apply_overrides(CLASSIFIER_RECIPE.restore_recorded(recorded.recipe), None, overrides)
    sources = to_sources(data)
    examples = read_examples(sources, data_recipe.max_documents)
    labels = list_labels(examples)
    splits = split_by_class(examples, data_recipe.held_out)

    seed = recorded.seed if options.seed is None else options.seed
    base_model = load_with_new_head(model, labels, seed, bool(rank), options.trust_remote_code)
    tokenizer = load_tokenizer(model, options.trust_remote_code)
    check_vocab_size(base_model, tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    base_model.config.pad_token_id = tokenizer.pad_token_id

    context = min(get_context_length(base_model.config), tokenizer.model_max_length)
    recipe = replace(get_default_recipe(base_model, bool(rank)), sequence_length=min(MAX_TEXT_LENGTH, context))
    recipe, _ = apply_overrides(recipe.restore_recorded(recorded.recipe), None, overrides)
    check_length(recipe, overrides, context)
    tokenizer.model_max_length = recipe.sequence_length or context

    settings = RunSettings(seed, base_weights=hash_parameters(base_model.base_model), lora_rank=rank, task="classify")
    texts = [example.text for example in examples]
    config = RunConfig(
        options.directory,
        ModelMetadata(origin=get_display_name(model), base_model=get_hub_id(model)),
        settings,
        recipe,
        budget,
        sources,
        TokenizerSpec("given", pretrained=tokenizer),
        ClassifierSpec(model, base_model, tokenizer, rank),
        metadata_overrides,
        options.callbacks,
        base=BaseModelInfo(sketch=None, data_fingerprints=read_data_fingerprints(Path(model)), load_original=None),
        known_text_size=TextSize(sum(map(len, texts)), len(texts), texts[:PLAN_SAMPLE_SIZE]),
    )
    return config, splits
