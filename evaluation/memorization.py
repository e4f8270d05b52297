"""Detecting memorized training text in generated samples."""

from collections import defaultdict

import numpy as np
from transformers import PreTrainedTokenizerFast

from ..preprocessing.token_cache import TokenizedCorpus
from ..preprocessing.tokenization import encode_texts

# About six words.
MIN_MEMORIZED_CHARS = 32
PREFIX_TOKEN_COUNT = 3
BITMAP_BITS = 22


def hash_prefixes(tokens: np.ndarray) -> np.ndarray:
    """Return, for each position, a short hash of the tokens that start there."""
    hashes = np.zeros(max(0, len(tokens) - PREFIX_TOKEN_COUNT + 1), np.uint32)
    for offset in range(PREFIX_TOKEN_COUNT):
        hashes = (hashes + tokens[offset : offset + len(hashes)].astype(np.uint32)) * np.uint32(0x9E3779B1)
    return hashes >> (32 - BITMAP_BITS)


def list_long_spans(tokenizer: PreTrainedTokenizerFast, text: str) -> list[list[int]]:
    """Return, for each token, the shortest span from it that would count as memorized text."""
    (ids,) = encode_texts(tokenizer, [text])
    spans = []
    for start in range(len(ids)):
        ends = range(start + PREFIX_TOKEN_COUNT, len(ids) + 1)
        end = next((end for end in ends if len(tokenizer.decode(ids[start:end])) >= MIN_MEMORIZED_CHARS), None)
        if end is not None:
            spans.append(ids[start:end])
    return spans


def detect_memorized_text(texts: list[str], tokenizer: PreTrainedTokenizerFast, corpus: TokenizedCorpus) -> list[bool]:
    spans_by_hash: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
    for index, text in enumerate(texts):
        for span in list_long_spans(tokenizer, text):
            spans_by_hash[int(hash_prefixes(np.array(span))[0])].append((index, span))
    bitmap = np.zeros(2**BITMAP_BITS, bool)
    is_memorized = [False] * len(texts)
    bitmap[list(spans_by_hash)] = True
    max_length = max((len(span) for entries in spans_by_hash.values() for _, span in entries), default=0)
    for _, tokens in corpus.chunks(overlap=max_length) if spans_by_hash else ():
        hashes = hash_prefixes(tokens)
        candidates = np.flatnonzero(bitmap[hashes])
        for prefix_hash, entries in spans_by_hash.items():
            starts = candidates[hashes[candidates] == prefix_hash]
            for index, span in entries:
                indices = starts[starts + len(span) <= len(tokens)]
                for offset, token in enumerate(span):
                    indices = indices[tokens[indices + offset] == token]
                is_memorized[index] = is_memorized[index] or len(indices) > 0
    return is_memorized
