"""Hashes of short passages, the same whatever the whitespace, punctuation, accents, Unicode form or letter case."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xxhash import xxh3_64_intdigest

# Letters in a shingle: about ten words of English or Hindi.
SHINGLE_LENGTH = 48
# One position in this many starts a shingle. Its letters decide, so every duplicate of a passage has the same shingles.
SHINGLE_SPACING = 8
# Stored sketches hold these hashes, so none of the constants here may change.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
DIVIDER = 255
PLANES = 0x20000


def encode_letter(character: str) -> bytes:
    """Return one byte from 1 to 254 for each letter that the character folds to."""
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return bytes(ord(part) % 254 + 1 for part in folded if is_letter(part))


def is_letter(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] not in "PZ" and category not in ("Cc", "Cf") and not unicodedata.combining(character)


@cache
def build_letter_table() -> np.ndarray:
    """Build a table from each code point to up to four letters, packed into one zero-padded word."""
    table = (np.arange(0x110000) % 254 + 1).astype("<u4")
    table[:PLANES] = [int.from_bytes(encode_letter(chr(point))[:4], "little") for point in range(PLANES)]
    table[0xE0000:0xE1000] = 0  # Tags and variation selectors.
    table[0] = DIVIDER
    return table


def pack_letters(texts: Sequence[str]) -> np.ndarray:
    joined = "\0".join(text.replace("\0", " ") for text in texts)
    return build_letter_table().take(np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4"))


def extract_letters(texts: Sequence[str]) -> bytes:
    """Return the texts' letters, with DIVIDER between texts."""
    packed = pack_letters(texts)
    first_letters = packed.astype(np.uint8)
    # The few characters with several letters are spliced in, which spares widening all the others.
    pieces = []
    offset = 0
    multi_letter_indices = np.flatnonzero(packed > 255)
    if len(multi_letter_indices) > len(packed) // 200:
        return packed.tobytes().translate(None, b"\0")
    for index in multi_letter_indices.tolist():
        pieces += (first_letters[offset:index].tobytes(), packed[index].tobytes())
        offset = index + 1
    return b"".join([*pieces, first_letters[offset:].tobytes()]).translate(None, b"\0")


def get_character_offsets(text: str, letter_indices: np.ndarray) -> np.ndarray:
    """Return, for each of the text's letters, the offset of the character that it came from."""
    counts = (pack_letters([text]).view(np.uint8).reshape(-1, 4) != 0).sum(1)
    return np.searchsorted(counts.cumsum(), letter_indices, "right")


def hash_texts(texts: Sequence[str], letters: list[bytes]) -> np.ndarray:
    def key(text: str, folded: bytes) -> int:
        # A few letters, at a byte each, do not tell texts apart.
        if len(folded) < 16:
            folded = "".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()
        return xxh3_64_intdigest(folded)

    return np.fromiter(map(key, texts, letters), np.uint64, len(texts))


@dataclass
class ShingleBatch:
    """The shingles of a batch of texts. A text that is too short to have any has its key as its only shingle."""

    # For each text: a hash of all of it, and how many letters it has.
    keys: np.ndarray
    lengths: np.ndarray
    # For each shingle: its hash, its text, and its first letter there. Those of a text are together and in order.
    hashes: np.ndarray
    owners: np.ndarray
    starts: np.ndarray
    # Shingles that run on into the next text, as where short lines are documents, and their first text.
    spanning: np.ndarray
    spanning_owners: np.ndarray

    def count(self, selected: np.ndarray) -> np.ndarray:
        """Count, for each text, its shingles that are marked in `selected`."""
        return np.bincount(self.owners[selected], minlength=len(self.keys))


def hash_windows(letters: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the hash of each shingle."""
    count = len(letters) - SHINGLE_LENGTH + 1
    if count <= 0:
        return np.zeros(0, np.int64), np.zeros(0, np.uint64)
    quads = np.ndarray(count, "<u4", letters, strides=(1,))
    starts = np.flatnonzero(quads * np.uint32(0x9E3779B1) < 2**32 // SHINGLE_SPACING)
    windows = (
        np.ndarray(count, f"V{SHINGLE_LENGTH}", letters, strides=(1,))[starts]
        .view("<u8")
        .reshape(-1, SHINGLE_LENGTH // 8)
    )
    hashes = np.zeros(len(starts), np.uint64)
    for word in windows.T:
        hashes ^= word
        hashes *= HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return starts, hashes


def compute_shingles(texts: Sequence[str]) -> ShingleBatch:
    letters = extract_letters(texts)
    letters_by_text = letters.split(bytes([DIVIDER])) if texts else []
    keys = hash_texts(texts, letters_by_text)
    lengths = np.fromiter(map(len, letters_by_text), np.int64, len(letters_by_text))
    text_offsets = np.cumsum(lengths) - lengths
    starts, hashes = hash_windows(b"".join(letters_by_text))
    owners = np.repeat(
        np.arange(len(letters_by_text)), np.diff(np.searchsorted(starts, text_offsets), append=len(starts))
    )
    starts = starts - text_offsets[owners]
    is_within_text = starts + SHINGLE_LENGTH <= lengths[owners]
    spanning = hashes[~is_within_text], owners[~is_within_text]
    hashes = hashes[is_within_text]
    owners = owners[is_within_text]
    starts = starts[is_within_text]
    short_indices = np.flatnonzero(np.bincount(owners, minlength=len(letters_by_text)) == 0)
    indices = np.searchsorted(owners, short_indices)
    return ShingleBatch(
        keys,
        lengths,
        np.insert(hashes, indices, keys[short_indices]),
        np.insert(owners, indices, short_indices),
        np.insert(starts, indices, 0),
        *spanning,
    )
