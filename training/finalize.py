"""The last stages of a run: evaluating the model, and saving it."""

import copy
import statistics
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ..evaluation.flops import measure_flops_per_token
from ..evaluation.kneser_ney import KneserNeyModel
from ..evaluation.sample_generation import draw_samples, measure_repetition
from ..inference.loading import ModelAndTokenizer
from ..inference.novelty import ITEMS_FILE
from ..inference.training_data import compute_item_keys
from ..preprocessing.contamination import CONTAMINATION_THRESHOLD, SHORT_TEXT_CHARS, ShingleSketch
from ..preprocessing.token_cache import TokenizedCorpus
from ..records.run_directory import ADAPTER_DIRECTORY
from ..records.schema import EvalMetrics, GeneratedSamples, RepetitionReport
from ..runtime.atomic_io import stage_directory
from ..runtime.logging_utils import log_info
from .calibration import calibrate_model
from .run_config import BaseModelInfo
from .setup import TrainingInputs

# Enough tokens to estimate a router's mean depth.
FLOP_COUNT_TOKENS = 1024


@dataclass(frozen=True)
class EvalResult:
    scores: dict[str, EvalMetrics]
    forward_flops_per_token: float
    samples: GeneratedSamples | None = None
    repetition: RepetitionReport | None = None


def mark_source_contamination(score: EvalMetrics, source_fraction: float) -> None:
    """Mark `score` by its source's contamination, since short documents have too few shingles to be recognized."""
    if source_fraction > max(CONTAMINATION_THRESHOLD, score.seen_share or 0):
        score.seen = True
        score.seen_share = source_fraction


def score_held_out(
    inputs: TrainingInputs,
    sketch: ShingleSketch | None,
    base: ModelAndTokenizer | None = None,
    ngram: KneserNeyModel | None = None,
) -> dict[str, EvalMetrics]:
    """Score the validation and test splits, with `base` if it is given, and otherwise with the run's model."""
    scores = {}
    for split in ("validation", "test"):
        if held_out := inputs.held_out(split):
            lengths = [len(item if isinstance(item, str) else item.text) for item in held_out]
            log_info(f"Scoring the {'base ' if base else ''}model on {sum(lengths):,} characters of {split} text")
            scores[split] = inputs.score(held_out, base, sketch, ngram)
            base_sketch = inputs.config.base and inputs.config.base.sketch
            if base_sketch and statistics.median(lengths) < SHORT_TEXT_CHARS:
                mark_source_contamination(scores[split], inputs.corpus.sketch().get_overlap_fraction(base_sketch))
    return scores


def score_base_model(inputs: TrainingInputs, base: BaseModelInfo) -> dict[str, EvalMetrics]:
    """Score the model that a run fine-tunes, before its first step."""
    model_and_tokenizer = base.load_original() if base.load_original else (inputs.model, inputs.tokenizer)
    return score_held_out(inputs, base.sketch, model_and_tokenizer)


def calibrate_run(inputs: TrainingInputs) -> None:
    has_copy_head = getattr(inputs.model.config, "has_copy_head", False)
    has_final_norm = hasattr(inputs.model.base_model, "norm")
    if inputs.config.recipe.calibrate and has_copy_head and has_final_norm and not inputs.config.base:
        calibrate_model(inputs.model, inputs.tokenizer, cast(list[str], inputs.held_out("validation")))


def get_training_sketch(inputs: TrainingInputs) -> ShingleSketch:
    sketch = inputs.corpus.sketch()
    return sketch.union(inputs.config.base.sketch) if inputs.config.base else sketch


def evaluate_run(
    inputs: TrainingInputs, sketch: ShingleSketch, corpora: list[TokenizedCorpus] | None, draws_samples: bool
) -> EvalResult:
    """Score the trained model and sample from it.

    Args:
        sketch: The text of this run and its ancestors.
        corpora: Their corpora, which samples must not quote. None if any is unknown.
    """
    model = inputs.model
    corpus = inputs.corpus
    sample_count = inputs.config.recipe.samples
    scores = {}
    if corpus.survey.test.documents:
        log_info("Counting a 5-gram to compare with")
        scores = score_held_out(
            inputs, sketch, ngram=KneserNeyModel(corpus.tokens, len(inputs.tokenizer), corpus.separator)
        )
    rows = {
        name: value[: max(1, FLOP_COUNT_TOKENS // inputs.batches.length)] for name, value in inputs.batches[0].items()
    }
    result = EvalResult(scores, measure_flops_per_token(model, rows))
    if not sample_count or corpus.is_chat:  # A reply needs a question, which would quote the data.
        return result
    log_info("Drawing samples")
    if corpora is None:
        log_info("The card has no samples, because they cannot be checked against the base model's training text.")
    elif draws_samples:
        result = replace(result, samples=draw_samples(model, inputs.tokenizer, corpora, sample_count))
    if inputs.config.tokenizer.is_list:
        return result
    return replace(result, repetition=measure_repetition(model, inputs.tokenizer, corpus.texts("test"), sample_count))


def write_model(inputs: TrainingInputs, sketch: ShingleSketch | None, corpora: list[TokenizedCorpus]) -> None:
    model: Any = inputs.model
    with stage_directory(inputs.config.directory) as staging:
        if hasattr(model, "merge_and_unload"):
            # The base model lacks the embedding rows of added tokens.
            has_added_tokens = bool(model.active_peft_config.trainable_token_indices)
            model.save_pretrained(staging / ADAPTER_DIRECTORY, save_embedding_layers=has_added_tokens)
            (staging / ADAPTER_DIRECTORY / "README.md").unlink(missing_ok=True)
            model = copy.deepcopy(model).merge_and_unload()
        model.config.use_cache = True
        model.save_pretrained(staging)
        inputs.tokenizer.save_pretrained(staging)
        if sketch is not None:
            sketch.save(staging)
        if inputs.config.tokenizer.is_list:
            np.save(staging / ITEMS_FILE, compute_item_keys(corpora))
