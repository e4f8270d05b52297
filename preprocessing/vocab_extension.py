"""New tokens for a pretrained tokenizer, by continuing its BPE training (Purason et al., 2025)."""

import heapq
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..runtime.errors import UsageError
from .batching import take_characters
from .text_reader import split_text

SAMPLE_CHARS = 8_000_000
# A script with a smaller fraction of the letters gets no new tokens.
MIN_SCRIPT_FRACTION = 0.1
MAX_TOKEN_LENGTH = 64
MAX_WORD_LENGTH = 256
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# What `ByteLevel` splits by, which cuts a word at each vowel sign.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# A tokenizer.json, or a part of one.
Pipeline = dict[str, Any]
Pair = tuple[str, str]


def list_pipeline_steps(component: Pipeline | None, key: str) -> list[Pipeline]:
    return [] if component is None else component.get(key, [component])


def is_byte_level(pipeline: Pipeline) -> bool:
    return any(step["type"] == "ByteLevel" for step in list_pipeline_steps(pipeline["pre_tokenizer"], "pretokenizers"))


def require_extendable(tokenizer: PreTrainedTokenizerFast) -> None:
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    model = pipeline["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or has_affixes or not (is_byte_level(pipeline) or model.get("byte_fallback")):
        kind = "BPE with word markers or without bytes" if model["type"] == "BPE" else model["type"]
        raise UsageError(f"`extend_vocab` takes byte-level or SentencePiece-style BPE, and this tokenizer is {kind}")


def find_native_letters(sample: list[str]) -> list[str]:
    """Return the letters and marks of the text's main scripts. Latin counts only if it is the most common."""
    by_script: dict[str, Counter[str]] = defaultdict(Counter)
    for letter, count in Counter("".join(sample)).items():
        if unicodedata.category(letter)[0] in "LM":
            by_script[unicodedata.name(letter, "UNKNOWN").split()[0]][letter] = count
    ranked = sorted(by_script, key=lambda script: -by_script[script].total())
    min_count = MIN_SCRIPT_FRACTION * sum(letters.total() for letters in by_script.values())
    main_scripts = ranked[:1] + [
        script for script in ranked[1:] if script != "LATIN" and by_script[script].total() >= min_count
    ]
    return sorted(letter for script in main_scripts for letter in by_script[script])


def keep_words_whole(pipeline: Pipeline, letters: list[str]) -> None:
    """Prepend an alternative to the split pattern that keeps words of these letters whole."""
    base_letters = "".join(letter for letter in letters if unicodedata.category(letter)[0] == "L")
    if not base_letters or len(base_letters) == len(letters):
        return
    word_pattern = rf" ?[{base_letters}][\p{{L}}\p{{M}}\x{{200C}}\x{{200D}}]*|"
    steps = []
    for step in list_pipeline_steps(pipeline["pre_tokenizer"], "pretokenizers"):
        pattern = step.get("pattern", {}).get("Regex", "")
        if step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]:
            split = {
                "type": "Split",
                "pattern": {"Regex": word_pattern + GPT2_PATTERN},
                "behavior": "Isolated",
                "invert": False,
            }
            steps += [split, step | {"use_regex": False}]
        elif r"\p{L}+" in pattern and r"\p{M}" not in pattern:
            steps.append(step | {"pattern": {"Regex": word_pattern + pattern}})
        else:
            steps.append(step)
    if steps != list_pipeline_steps(pipeline["pre_tokenizer"], "pretokenizers"):
        pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def compile_script_pattern(letters: list[str], as_bytes: bool) -> re.Pattern[str]:
    """Return a pattern that matches only text in the scripts of `letters`.

    All but the last byte of a multi-byte character identify its Unicode block, which lets merges build the character.
    """
    if as_bytes:
        symbols = bytes_to_unicode()
        encoded = [letter.encode() for letter in letters]
        letters = ["".join(symbols[byte] for byte in code[: max(2, len(code) - 1)]) for code in encoded]
    return re.compile("|".join(map(re.escape, sorted(set(letters)))))


def count_words(backend: Tokenizer, sample: list[str]) -> Counter[str]:
    """Count words as the BPE model receives them. A SentencePiece model receives whole texts, which are split at
    spaces.
    """
    words: Counter[str] = Counter()
    for text in (piece for document in sample for piece in split_text(document, 10_000)):
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        pieces = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
        words.update(word[:MAX_WORD_LENGTH] for piece in pieces for word in re.findall("[ \u2581]*[^ \u2581]+", piece))
    return words


def merge_pair(word: list[str], pair: Pair) -> list[str]:
    result: list[str] = []
    for token in word:
        if token == pair[1] and result and result[-1] == pair[0]:
            result[-1] += token
        else:
            result.append(token)
    return result


def learn_merges(words: list[list[str]], counts: list[int], is_allowed: Callable[[Pair], bool]) -> Iterator[Pair]:
    """Merge the most frequent allowed pair repeatedly, while one occurs at least twice."""
    totals: Counter[Pair] = Counter()
    word_indices_by_pair: dict[Pair, set[int]] = defaultdict(set)
    for index, word in enumerate(words):
        for pair in pairwise(word):
            totals[pair] += counts[index]
            word_indices_by_pair[pair].add(index)
    queue = sorted((-total, pair) for pair, total in totals.items())
    while queue and queue[0][0] <= -2:
        negated_total, best = heapq.heappop(queue)
        if totals[best] != -negated_total or not is_allowed(best):
            continue
        yield best
        changes: Counter[Pair] = Counter()
        for index in word_indices_by_pair.pop(best):
            for pair in pairwise(words[index]):
                changes[pair] -= counts[index]
            words[index] = merge_pair(words[index], best)
            for pair in pairwise(words[index]):
                changes[pair] += counts[index]
                word_indices_by_pair[pair].add(index)
        for pair, change in changes.items():
            if change:
                totals[pair] += change
                heapq.heappush(queue, (-totals[pair], pair))


def extend_tokenizer(tokenizer: PreTrainedTokenizerFast, sample: list[str], count: int) -> PreTrainedTokenizerFast:
    """Return `tokenizer` with up to `count` more tokens.

    All old merges come first, and no new merge produces an old token, so every new token is reachable.
    """
    sample = take_characters(sample, SAMPLE_CHARS)
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    if not (letters := find_native_letters(sample)):
        raise UsageError("`extend_vocab` found no letters in the text to make tokens of")
    model = pipeline["model"]
    as_bytes = is_byte_level(pipeline)
    keep_words_whole(pipeline, letters)
    # An added token that the model lacks would be numbered after the new ones.
    vocabulary = model["vocab"] = model["vocab"] | tokenizer.get_vocab()
    first_new_id = max(vocabulary.values()) + 1
    new_tokens = []

    def add(token: str) -> None:
        vocabulary[token] = first_new_id + len(new_tokens)
        new_tokens.append(token)

    if not as_bytes:
        frequencies = Counter("".join(sample))
        missing = set(letters) - vocabulary.keys()
        for letter in [letter for letter, _ in frequencies.most_common() if letter in missing][:count]:
            add(letter)
    backend = Tokenizer.from_str(json.dumps(pipeline))
    script_pattern = compile_script_pattern(letters, as_bytes)
    words = {word: frequency for word, frequency in count_words(backend, sample).items() if script_pattern.search(word)}

    def is_allowed(pair: Pair) -> bool:
        token = "".join(pair)
        is_new = token not in vocabulary and len(token) <= MAX_TOKEN_LENGTH
        return is_new and bool(script_pattern.search(token)) and (as_bytes or not any(map(BYTE_TOKEN.fullmatch, pair)))

    pieces = [[token.value for token in backend.model.tokenize(word)] for word in words]
    for pair in learn_merges(pieces, [*words.values()], is_allowed):
        if len(new_tokens) >= count:
            break
        add("".join(pair))
        model["merges"].append(pair)
    return clone_tokenizer_config(tokenizer, Tokenizer.from_str(json.dumps(pipeline)))


def clone_tokenizer_config(tokenizer: PreTrainedTokenizerFast, backend: Tokenizer) -> PreTrainedTokenizerFast:
    """Wrap `backend` in the generic class, because a model's own would rebuild the old split pattern on loading."""
    setting_names = (
        "chat_template",
        "model_max_length",
        "padding_side",
        "model_input_names",
        "clean_up_tokenization_spaces",
    )
    settings = {name: getattr(tokenizer, name) for name in setting_names}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **settings)
