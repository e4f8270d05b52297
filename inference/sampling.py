"""Sampling parameters, and choosing the next token of each request with its own random generator."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel

from ..modeling.generation import compute_argmax
from ..preprocessing.text_mode import get_text_mode
from ..runtime.errors import UsageError

# A lower temperature is greedy, because dividing by it could overflow.
MIN_TEMPERATURE = 1e-5
MAX_TEMPERATURE = 1000
SEED_COUNT = 2**63


@dataclass(frozen=True)
class SamplingParams:
    # None generates to the end of the context.
    max_new_tokens: int | None = 128
    # 0 is greedy. None is the default of the model's TextMode.
    temperature: float | None = None
    # 0 keeps all tokens. None is the default of the model's TextMode.
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    # How many of the likeliest tokens to report at each position. None reports no log-probabilities.
    top_logprobs: int | None = None
    # Whether the output starts with the prompt's tokens.
    echo: bool = False
    # Whether the model may replace a text prompt's last token with a longer one that starts with it.
    token_healing: bool = True

    def __post_init__(self) -> None:
        checks = [
            ("max_new_tokens", "at least 0", (self.max_new_tokens or 0) >= 0),
            ("temperature", f"from 0 to {MAX_TEMPERATURE}", 0 <= (self.temperature or 0) <= MAX_TEMPERATURE),
            ("top_k", "at least 0", (self.top_k or 0) >= 0),
            ("top_p", "from 0 to 1", 0 <= self.top_p <= 1),
            ("repetition_penalty", "above 0", self.repetition_penalty > 0),
            ("seed", "from 0 to 2^63", 0 <= (self.seed or 0) <= SEED_COUNT),
        ]
        for name, accepted_range, is_valid in checks:
            if not is_valid:
                raise UsageError(f"{name} must be {accepted_range}, got {getattr(self, name)}")

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.top_logprobs is not None

    def offset_seed(self, index: int) -> "SamplingParams":
        """Return the parameters of sample number `index`, so that each sample has its own seed."""
        return self if self.seed is None else replace(self, seed=(self.seed + index) % SEED_COUNT)


class Distribution(NamedTuple):
    """The parameters that requests must share to be sampled in one tensor operation."""

    temperature: float
    top_k: int
    top_p: float


GREEDY = Distribution(0.0, 0, 1.0)


def build_constraint_processors(config: GenerationConfig) -> list[LogitsProcessor]:
    """Return the processors for what a model's `generation_config` forbids. Its search settings are not used."""
    processors: list[LogitsProcessor] = []
    if config.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        processors.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, config.eos_token_id))
    if config.sequence_bias:
        processors.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
    return processors


class Sampler:
    """The penalties, constraints and random generator of one request."""

    def __init__(self, model: PreTrainedModel, params: SamplingParams) -> None:
        self.params = params
        text_mode = get_text_mode(model.config)
        temperature = text_mode.temperature if params.temperature is None else params.temperature
        top_k = text_mode.top_k if params.top_k is None else params.top_k
        self.distribution = GREEDY
        self.generator = None
        if temperature >= MIN_TEMPERATURE and params.top_p > 0:
            self.distribution = Distribution(temperature, top_k, params.top_p)
            seed = secrets.randbelow(SEED_COUNT) if params.seed is None else params.seed
            self.generator = torch.Generator().manual_seed(seed)
        self.processors = build_constraint_processors(model.generation_config)
        if params.repetition_penalty != 1:
            # The start token is often the EOS token too, and stopping must not be penalized.
            penalty = float(params.repetition_penalty)
            self.processors.append(transformers.RepetitionPenaltyLogitsProcessor(penalty, prompt_ignore_length=1))
        self.biases = {**params.logit_bias, **dict.fromkeys(model.generation_config.suppress_tokens or (), -torch.inf)}

    def adjust_logits(self, logits: Tensor, token_ids: list[int], output_ids: list[int]) -> Tensor:
        """Apply penalties and constraints to `logits` [vocab_size], which is returned itself if there are none.

        Args:
            token_ids: The sequence so far.
            output_ids: Its generated part.
        """
        biases = dict(self.biases)
        if self.params.presence_penalty or self.params.frequency_penalty:
            for token_id, count in Counter(output_ids).items():
                penalty = self.params.presence_penalty + count * self.params.frequency_penalty
                biases[token_id] = biases.get(token_id, 0) - penalty
        if biases:
            logits = logits.clone()
            logits[[*biases]] += logits.new_tensor([*biases.values()])
        if self.processors:
            input_ids = torch.tensor([token_ids], device=logits.device)
            for processor in self.processors:
                logits = processor(input_ids, logits[None])[0]  # pyright: ignore[reportArgumentType]
        return logits


def sample_from_distribution(scores: Tensor, distribution: Distribution, samplers: Sequence[Sampler]) -> Tensor:
    """Return one token id [rows, 1] for each row of `scores` [rows, vocab_size]."""
    if distribution == GREEDY:
        return compute_argmax(scores)
    candidate_ids = None
    if distribution.top_k:
        scores, candidate_ids = scores.topk(min(distribution.top_k, scores.shape[-1]))
    scores = scores / distribution.temperature
    if distribution.top_p < 1:
        scores = transformers.TopPLogitsWarper(distribution.top_p)(None, scores)  # pyright: ignore[reportArgumentType]
    # The argmax of probabilities over exponential noise is a sample. Each row's noise is independent of the batch.
    noise = torch.empty(scores.shape)
    for row_noise, sampler in zip(noise, samplers, strict=True):
        row_noise.exponential_(generator=sampler.generator)
    indices = compute_argmax(scores.softmax(-1) / noise.clamp_(min=1e-30).to(scores.device))
    return indices if candidate_ids is None else candidate_ids.gather(1, indices)


def sample_tokens(row_scores: Sequence[Tensor], samplers: Sequence[Sampler]) -> list[int]:
    """Return the next token id of each request, given its adjusted logits [vocab_size]."""
    rows_by_distribution: dict[Distribution, list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        rows_by_distribution[sampler.distribution].append(row)
    token_ids = [0] * len(samplers)
    for distribution, rows in rows_by_distribution.items():
        scores = torch.stack([row_scores[row] for row in rows])
        selected = sample_from_distribution(scores, distribution, [samplers[row] for row in rows])
        for row, (token_id,) in zip(rows, selected.tolist(), strict=True):
            token_ids[row] = token_id
    return token_ids
