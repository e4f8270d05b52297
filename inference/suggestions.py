"""Whole-word suggestions, by a beam search over the tokens that spell a word and then end it."""

import codecs
import math
import threading
from bisect import bisect_left
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from ..preprocessing.tokenization import encode_texts, get_start_token_id, require_alphabet
from ..preprocessing.words import BROKEN_CLUSTER, WORD, WORD_CHARACTERS, split_final_word
from ..runtime.errors import UsageError
from .capabilities import get_capabilities
from .detokenizer import get_token_bytes
from .loading import ModelAndTokenizer
from .onnx.threads import limit_torch_threads
from .prefix_cache import PrefixCache
from .prompts import PromptEncoder

MAX_SUGGESTIONS = 20
MIN_BEAM_SIZE = 6
MAX_WORD_TOKENS = 24
# A longer word gets no suggestions.
MAX_WORD_CHARS = 64
MAX_CONTEXT_TOKENS = 768
MAX_CONTEXT_CHARS = 8192
# The search may replace this many final tokens of the typed word. The earlier ones join the context.
REPLACEABLE_TOKENS = 4
# In ranking the beam, the cost in nats of each typed character that a hypothesis has yet to spell.
NATS_PER_CHARACTER = 1.5


class Hypothesis(NamedTuple):
    token_ids: tuple[int, ...]
    logprob: float
    # The bytes that it has spelled, and those that it must start with: the typed word, perhaps after a space.
    content: bytes
    required: bytes


def decode_complete_characters(content: bytes) -> tuple[str, bool]:
    """Return the characters of `content`, and whether bytes of a further one follow."""
    text, byte_count = codecs.utf_8_decode(content, "replace", False)
    return text, byte_count < len(content)


def select_window[Sliceable: (str, list[int])](items: Sliceable, limit: int) -> Sliceable:
    """Return at most the last `limit` of `items`. The start moves in strides, between which a cache stays valid."""
    stride = max(1, limit // 2)
    return items[max(0, math.ceil((len(items) - limit) / stride)) * stride :]


class TokenTable:
    """A vocabulary's bytes, indexed by prefix."""

    def __init__(self, encoder: PromptEncoder) -> None:
        tokenizer = encoder.tokenizer
        special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        token_ids = (
            token_id for token_id in range(min(len(tokenizer), encoder.vocab_size)) if token_id not in special_ids
        )
        self.contents = {token_id: get_token_bytes(tokenizer.backend_tokenizer, token_id) for token_id in token_ids}
        entries = sorted((content, token_id) for token_id, content in self.contents.items() if content)
        self.sorted_contents = [content for content, _ in entries]
        self.sorted_ids = np.array([token_id for _, token_id in entries])
        # A token that starts with part of a character may continue a word.
        first_characters = [content.decode(errors="replace")[0] for content in self.sorted_contents]
        continues_word = np.array(
            [text == "\ufffd" or bool(WORD_CHARACTERS.fullmatch(text)) for text in first_characters]
        )
        self.continuation_ids = self.sorted_ids[continues_word]
        end_ids = [token_id for token_id in encoder.eos_token_ids if token_id < encoder.vocab_size]
        self.boundary_ids = np.array([*self.sorted_ids[~continues_word], *end_ids], int)

    def find_consistent_ids(self, required: bytes) -> np.ndarray:
        """Return the tokens that start with `required`, and those that it starts with."""
        contents = self.sorted_contents
        ranges = [(required[:length], required[:length] + b"\0") for length in range(1, len(required))]
        ranges.append((required, required + b"\xff"))
        return np.concatenate(
            [self.sorted_ids[bisect_left(contents, low) : bisect_left(contents, high)] for low, high in ranges]
        )


class WordSuggester:
    """Suggests words for one model. The result depends only on the text; the cache makes the next keystroke fast."""

    def __init__(self, model_and_tokenizer: ModelAndTokenizer) -> None:
        self.model, self.tokenizer = model_and_tokenizer
        self.encoder = PromptEncoder(model_and_tokenizer)
        self.table = TokenTable(self.encoder)
        self.limit_threads = limit_torch_threads if get_capabilities(self.model).onnx_precision else nullcontext
        self.max_word_tokens = min(MAX_WORD_TOKENS, self.encoder.max_length // 2)
        self.cache = PrefixCache(self.model, MIN_BEAM_SIZE, self.max_word_tokens)
        # The next token's log-probabilities after each continuation of the cached context.
        self.predictions: dict[tuple[int, ...], np.ndarray] = {}
        self.lock = threading.Lock()

    def suggest(self, text: str, count: int = 3) -> list[str]:
        """Return the likeliest words that complete the word at the end of `text`, or else follow it."""
        return list(self.score_words(text, count))

    def score_words(self, text: str, count: int) -> dict[str, float]:
        """Return the suggestions with their log-probabilities, each including the word's end, best first."""
        if not isinstance(count, int) or not 1 <= count <= MAX_SUGGESTIONS:
            raise UsageError(f"n must be from 1 to {MAX_SUGGESTIONS}, not {count!r}")
        if self.encoder.is_list:
            require_alphabet(self.tokenizer, text)
        context, typed = split_final_word(select_window(text, MAX_CONTEXT_CHARS).encode(errors="replace").decode())
        if len(typed) > MAX_WORD_CHARS:
            return {}
        with self.lock, torch.inference_mode(), self.limit_threads():
            beam_size = max(MIN_BEAM_SIZE, 2 * count)
            if self.cache.row_count != beam_size:
                self.cache = PrefixCache(self.model, beam_size, self.max_word_tokens)
            return self.search(self.start_search(context, typed), typed, count)

    def start_search(self, context: str, typed: str) -> list[Hypothesis]:
        """Cache the context, and return the first hypotheses."""
        # Tokens carry the space before their word. Some tokenizers also put one before a text.
        if context.endswith(" "):
            spaces = [b" "]
        elif not context or not (typed or context[-1].isspace()):
            spaces = [b"", b" "]
        else:
            spaces = [b""]
        context_ids, all_ids = encode_texts(self.tokenizer, [context.removesuffix(" "), context + typed])
        fixed_ids = (
            all_ids[len(context_ids) : -REPLACEABLE_TOKENS] if all_ids[: len(context_ids)] == context_ids else []
        )
        content = b"".join(self.table.contents.get(token_id, b"") for token_id in fixed_ids)

        limit = min(MAX_CONTEXT_TOKENS, self.encoder.max_length - self.max_word_tokens - 1)
        token_ids = [get_start_token_id(self.tokenizer), *select_window(context_ids + fixed_ids, limit)]
        if token_ids != self.cache.token_ids:
            self.predictions = {(): self.cache.set_context(token_ids).cpu().numpy()}
        requirements = (space + typed.encode() for space in spaces)
        return [Hypothesis((), 0.0, content, required) for required in requirements if required.startswith(content)]

    def predict_missing(self, beam: list[Hypothesis]) -> None:
        missing = list(dict.fromkeys(entry.token_ids for entry in beam if entry.token_ids not in self.predictions))
        if missing:
            logprobs = self.cache.predict(missing).cpu().numpy()
            self.predictions.update(zip(missing, logprobs, strict=True))

    def extend(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """Return the hypothesis's likeliest extensions by one token that do not end its word at once."""
        logprobs = self.predictions[hypothesis.token_ids]
        remaining = hypothesis.required[len(hypothesis.content) :]
        token_ids = self.table.find_consistent_ids(remaining) if remaining else self.table.continuation_ids
        kept_count = 3 * self.cache.row_count
        if len(token_ids) > kept_count:
            token_ids = token_ids[np.argpartition(logprobs[token_ids], -kept_count)[-kept_count:]]
        return [
            Hypothesis(
                (*hypothesis.token_ids, token_id),
                hypothesis.logprob + logprob,
                hypothesis.content + self.table.contents[token_id],
                hypothesis.required,
            )
            for token_id, logprob in zip(token_ids.tolist(), logprobs[token_ids].tolist(), strict=True)
        ]

    def search(self, beam: list[Hypothesis], typed: str, count: int) -> dict[str, float]:
        scores: dict[str, float] = {}

        def add_word(word: str, logprob: float) -> None:
            """Add one spelling's probability, since several sequences of tokens may spell a word."""
            if WORD.fullmatch(word) and word.startswith(typed) and not BROKEN_CLUSTER.search(word, len(typed)):
                scores[word] = float(np.logaddexp(scores.get(word, -math.inf), logprob))

        def estimate_final_logprob(hypothesis: Hypothesis) -> float:
            missing_fraction = max(0, 1 - len(hypothesis.content) / max(1, len(hypothesis.required)))
            return hypothesis.logprob - NATS_PER_CHARACTER * len(typed) * missing_fraction

        for _ in range(self.max_word_tokens + 1):
            self.predict_missing(beam)
            candidates = []
            for hypothesis in beam:
                word, is_partial = decode_complete_characters(hypothesis.content.removeprefix(b" "))
                if word and not is_partial and len(hypothesis.content) >= len(hypothesis.required):
                    end_probability = np.exp(self.predictions[hypothesis.token_ids][self.table.boundary_ids]).sum()
                    add_word(word, hypothesis.logprob + math.log(max(float(end_probability), 1e-30)))
                for extension in self.extend(hypothesis):
                    text = decode_complete_characters(extension.content.removeprefix(b" "))[0]
                    match = WORD.match(text)
                    if not text or (match and match[0] == text):
                        candidates.append(extension)
                    elif match and text[match.end()] != "\ufffd":  # The token ends the word itself.
                        add_word(match[0], extension.logprob)
            best_scores = sorted(scores.values(), reverse=True)[:count]
            threshold = best_scores[-1] if len(best_scores) == count else -math.inf
            candidates = [hypothesis for hypothesis in candidates if hypothesis.logprob > threshold]
            beam = sorted(candidates, key=estimate_final_logprob, reverse=True)[: self.cache.row_count]
            if not beam:
                break
        return dict(sorted(scores.items(), key=lambda entry: -entry[1])[:count])
