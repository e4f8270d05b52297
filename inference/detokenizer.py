"""Incremental decoding of token ids to text."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..preprocessing.tokenization import has_prefix_space

BYTE_DECODER = {letter: byte for byte, letter in bytes_to_unicode().items()}
# Enough for an unfinished character, and for a token before a template's special ones.
CONTEXT_TOKENS = 8


class IncrementalDetokenizer:
    """Yields text as soon as its characters are complete. `before` holds the preceding token ids.

    tokenizers' DecodeStream takes U+FFFD for an incomplete character, and then repeats or withholds text.
    """

    def __init__(self, backend: Tokenizer, before: Sequence[int], shows_special: bool = False) -> None:
        self.backend = backend
        self.shows_special = shows_special
        self.previous = list[int]()
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")
        for token in before[-CONTEXT_TOKENS:]:
            self.add(token)

    def add(self, token: int, skipped_byte_count: int = 0) -> str:
        """Return the new text. `skipped_byte_count` leading bytes of a healed token have been shown already."""
        if skipped_byte_count:
            self.previous = [token]
            return self.characters.decode(get_token_bytes(self.backend, token)[skipped_byte_count:])
        if not self.backend.decode([token, token], skip_special_tokens=not self.shows_special):
            return ""
        content = (
            get_partial_bytes(self.backend, token) or decode_in_context(self.backend, self.previous, token).encode()
        )
        if not self.previous and not self.backend.decode([token]).startswith(" "):
            content = content.removeprefix(b" ")  # The tokenizer's own prefix space.
        is_special = self.shows_special and not self.backend.decode([token, token])
        self.previous = [] if is_special and has_prefix_space(self.backend) else [token]
        return self.characters.decode(content)


def get_partial_bytes(backend: Tokenizer, token: int) -> bytes | None:
    """Return the bytes of a token that may hold part of a character, or None for any other token."""
    piece = backend.id_to_token(token) or ""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    if BYTE_DECODER.keys() >= set(piece) and "\ufffd" in backend.decode([token]):
        return bytes(BYTE_DECODER[letter] for letter in piece)
    return None


def decode_in_context(backend: Tokenizer, before: list[int], token: int) -> str:
    """Decode `token` after `before`, because decoders add spaces between tokens or drop a leading one."""
    prefix_text, full_text = (backend.decode(ids, skip_special_tokens=False) for ids in (before, [*before, token]))
    return full_text[len(prefix_text) :]


def get_token_bytes(backend: Tokenizer, token: int) -> bytes:
    """Return the bytes that `token` stands for inside a text."""
    return get_partial_bytes(backend, token) or decode_in_context(backend, [token], token).encode()
