"""One sequence being generated: its tokens so far, its output, and when it ends."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from .detokenizer import IncrementalDetokenizer, get_token_bytes
from .loading import ModelAndTokenizer
from .prompts import Prompt
from .sampling import Sampler, SamplingParams
from .token_healing import score_healing_candidates

type FinishReason = Literal["stop", "length"]


@dataclass
class OutputToken:
    # None if the sequence ends without a token.
    id: int | None
    # Empty inside a character, and inside what may become a stop string.
    text: str = ""
    # The model's log-probability, before any sampling parameter is applied.
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)
    # The recursion depth at which a routed model predicted the token.
    depth: int | None = None
    finish_reason: FinishReason | None = None
    is_eos: bool = False
    # For a healed token, the number of its leading bytes that the prompt already holds.
    prompt_byte_count: int = 0


class StopStringMatcher:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stop_strings = stop_strings
        self.pending_text = ""
        self.has_matched = False

    def release_text(self, new_text: str, is_final: bool) -> str:
        """Append `new_text`, and return the text that can no longer be part of a stop string."""
        if not self.stop_strings:
            return new_text
        text = self.pending_text + new_text
        if match_starts := [text.index(stop) for stop in self.stop_strings if stop in text]:
            self.has_matched = True
            return text[: min(match_starts)]
        end = len(text) if is_final else 0
        while end < len(text) and not any(stop.startswith(text[end:]) for stop in self.stop_strings):
            end += 1
        self.pending_text = text[end:]
        return text[:end]


class RequestState:
    """The engine appends to `outputs`, and the caller, possibly on another thread, pops from it."""

    def __init__(self, pair: ModelAndTokenizer, prompt: Prompt, params: SamplingParams) -> None:
        model, tokenizer = pair
        self.backend = tokenizer.backend_tokenizer
        self.prompt = prompt
        self.params = params
        self.sampler = Sampler(model, params)
        self.detokenizer = IncrementalDetokenizer(self.backend, prompt.token_ids[1:])
        self.stop_matcher = StopStringMatcher(params.stop)
        # What the model reads.
        self.token_ids = prompt.token_ids[:-1] if prompt.healing_candidates else list(prompt.token_ids)
        self.has_started = False
        # From `score_healing_candidates`, until the prompt is healed.
        self.healing: tuple[Tensor, Tensor] | None = None
        # Whether healing replaced tokens that the cache holds.
        self.needs_prefill = False
        # The tokens that count towards `max_new_tokens`, with a final EOS token.
        self.output_ids: list[int] = []
        self.outputs: deque[OutputToken] = deque()
        self.error: Exception | None = None
        self.is_finished = False
        # Called on the engine's thread after each output and after a failure.
        self.on_update: Callable[[RequestState], None] | None = None

    @property
    def remaining_token_count(self) -> int:
        return self.prompt.max_new_tokens - len(self.output_ids)

    @property
    def prefill_position_count(self) -> int:
        """The number of final positions whose logits `start` needs."""
        return len(self.token_ids) if self.params.scores_prompt else max(self.prompt.healing_candidates, default=1)

    def get_content_ids(self) -> list[int]:
        """Return the generated ids without a final EOS token."""
        return [token_id for token_id in self.output_ids if token_id not in self.prompt.eos_token_ids]

    def build_output(self, token_id: int, logits: Tensor | None) -> OutputToken:
        if self.params.top_logprobs is None or logits is None:
            return OutputToken(token_id)
        logprobs = logits.log_softmax(-1)
        values, indices = logprobs.topk(min(self.params.top_logprobs, len(logprobs)))
        top_logprobs = [pair for pair in zip(indices.tolist(), values.tolist(), strict=True) if pair[1] > -torch.inf]
        return OutputToken(token_id, logprob=logprobs[token_id].item(), top_logprobs=top_logprobs)

    def start(self, prompt_logits: Tensor) -> None:
        """Echo and heal the prompt, given the logits [positions, vocab_size] of its last positions."""
        self.needs_prefill = False
        if self.has_started:
            return
        self.has_started = True
        if self.prompt.healing_candidates:
            self.healing = score_healing_candidates(
                self.prompt.token_ids, self.prompt.healing_candidates, prompt_logits
            )
        if self.params.echo:
            detokenizer = IncrementalDetokenizer(self.backend, [], shows_special=True)
            for index, token_id in enumerate(self.prompt.token_ids):
                is_scored = index > 0 and self.params.scores_prompt
                output = self.build_output(token_id, prompt_logits[index - 1] if is_scored else None)
                is_start_token = index == 0 and not self.backend.decode([token_id, token_id])
                output.text = "" if is_start_token else detokenizer.add(token_id)
                self.outputs.append(output)
        if not self.remaining_token_count:
            self.emit(OutputToken(None, finish_reason="length"))

    def compute_scores(self, logits: Tensor) -> Tensor:
        """Return the scores [vocab_size] that the next token is sampled from, without changing `logits`."""
        if self.healing:
            logits = self.healing[0]
        scores = self.sampler.adjust_logits(logits, self.token_ids, self.output_ids)
        if self.healing:
            # No constraint applies to the prompt's own token.
            scores[self.prompt.token_ids[-1]] = logits[self.prompt.token_ids[-1]].clone()
        elif self.prompt.suppresses_first_eos and not self.output_ids:
            scores = scores.clone()
            scores[[token_id for token_id in self.prompt.eos_token_ids if token_id < len(scores)]] = -torch.inf
        return scores

    def append_token(self, token_id: int, logits: Tensor, depth: int | None) -> None:
        """Record `token_id`, which was sampled from `logits` [vocab_size]."""
        prompt_byte_count = 0
        replaced_counts = None
        if self.healing:
            logits, replaced_counts = self.healing
            self.healing = None
            replaced_count = max(1, int(replaced_counts[token_id]))
            replaced_ids = self.prompt.token_ids[-replaced_count:]
            prompt_byte_count = sum(len(get_token_bytes(self.backend, replaced_id)) for replaced_id in replaced_ids)
            self.token_ids = self.prompt.token_ids[:-replaced_count]
            self.needs_prefill = replaced_count > 1
        self.token_ids.append(token_id)
        # A healed token that adds no text is still part of the prompt.
        if prompt_byte_count and prompt_byte_count == len(get_token_bytes(self.backend, token_id)):
            return
        self.output_ids.append(token_id)
        output = self.build_output(token_id, logits)
        output.depth = depth
        output.prompt_byte_count = prompt_byte_count
        if replaced_counts is not None:
            # The alternatives are shown without the same prefix, so they must replace the same tokens.
            own_count = replaced_counts[token_id]
            output.top_logprobs = [pair for pair in output.top_logprobs if replaced_counts[pair[0]] == own_count]
        output.is_eos = token_id in self.prompt.eos_token_ids
        text = "" if output.is_eos else self.detokenizer.add(token_id, prompt_byte_count)
        output.text = self.stop_matcher.release_text(text, is_final=output.is_eos or not self.remaining_token_count)
        if output.is_eos or self.stop_matcher.has_matched:
            output.finish_reason = "stop"
        elif not self.remaining_token_count:
            output.finish_reason = "length"
        self.emit(output)

    def emit(self, output: OutputToken) -> None:
        self.outputs.append(output)
        if output.finish_reason:
            self.is_finished = True
        if self.on_update:
            self.on_update(self)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.is_finished = True
        if self.on_update:
            self.on_update(self)
