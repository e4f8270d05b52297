"""Choosing the held-out text and the tokenizer's sample, in one pass and bounded memory."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest

from ..runtime.errors import UsageError
from .batching import batch_by_characters
from .deduplication import count_repeated_lines, drop_duplicates, find_shared_shingles, remove_passages
from .hash_set import FrozenHashSet
from .shingles import SHINGLE_LENGTH, ShingleBatch, compute_shingles
from .text_reader import split_text

SAMPLE_BYTES = 2**25
HELD_OUT_BYTES = 12 * 2**20
# Python's memory overhead for one string in the sample, in bytes.
ENTRY_OVERHEAD = 160
MIN_PASSAGE_CHARS = 60
# A passage in this many distinct documents is boilerplate. A single line must be in this fraction of them too.
BOILERPLATE_MIN_DOCUMENTS = 5
BOILERPLATE_MIN_FRACTION = 0.02
# Before deduplication, a passage in fewer documents than this may be a duplicate rather than boilerplate.
BOILERPLATE_MIN_RAW_DOCUMENTS = 20
# Between two passages of held-out text, this many letters are the same text with changes.
EDITED_LETTERS = 300


def hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.strip().encode())


def get_document_key(index: int, text: str, by_content: bool) -> int:
    """Return a key that duplicates share, so that they fall in one split, unless the split is by position."""
    return hash_text(text) if by_content else hash_text(str(index))


def count_utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def make_empty_hashes() -> FrozenHashSet:
    return FrozenHashSet(np.zeros(0, np.uint64))


@dataclass
class DocumentSample:
    """The documents with the lowest keys, which is a uniform sample of the distinct ones."""

    texts: dict[int, str]
    # The fraction of all distinct documents that it holds.
    share: float
    size: int


def draw_sample(documents: Iterable[str], by_content: bool, scan_bytes: int | None) -> DocumentSample:
    max_heap: list[tuple[int, int]] = []
    retained: dict[int, str] = {}
    scanned_bytes = retained_bytes = 0
    key_limit = 2**64
    for index, text in enumerate(documents):
        key = get_document_key(index, text, by_content)
        size = count_utf8_bytes(text)
        if key < key_limit and key not in retained:
            retained[key] = text
            heapq.heappush(max_heap, (-key, size))
            retained_bytes += size + ENTRY_OVERHEAD
            while retained_bytes > SAMPLE_BYTES + 2 * HELD_OUT_BYTES:
                negated_key, evicted_size = heapq.heappop(max_heap)
                key_limit = -negated_key
                retained_bytes = retained_bytes - evicted_size - ENTRY_OVERHEAD
                del retained[key_limit]
        if scan_bytes and (scanned_bytes := scanned_bytes + size) >= scan_bytes:
            break
    return DocumentSample(dict(sorted(retained.items())), key_limit / 2**64, retained_bytes)


@dataclass
class DatasetSplits:
    validation: list[str]
    test: list[str]
    # A uniform sample of the distinct training documents.
    sample: list[str]
    held_out_keys: set[int]
    # Documents of more bytes than this had passages held out, and not all of them.
    max_length: int | None = None
    held_out_shingles: FrozenHashSet = field(default_factory=make_empty_hashes)
    boilerplate: FrozenHashSet = field(default_factory=make_empty_hashes)
    repeated_lines: Counter[str] = field(default_factory=Counter)

    def remove_held_out_passages(self, texts: list[str], shingles: ShingleBatch) -> list[str]:
        """Remove from `texts` what they share with the held-out text. A duplicate of held-out text becomes empty."""
        parts = remove_passages(texts, shingles, self.held_out_shingles, EDITED_LETTERS)
        # A short line may be held-out text only together with its neighbors.
        first_lines = shingles.spanning_owners[self.held_out_shingles.contains(shingles.spanning)]
        for index in np.concatenate([first_lines, first_lines + 1]).tolist():
            if shingles.lengths[index] < 2 * SHINGLE_LENGTH:
                parts[index] = ""
        return [
            part if part is text or len(part.strip()) > max(SHINGLE_LENGTH, len(text) / 4) else ""
            for part, text in zip(parts, texts, strict=True)
        ]


def split_by_count(sample: DocumentSample, held_out: float) -> DatasetSplits:
    """Split by document count, for short items of similar size. Only exact duplicates stay in one split."""
    keys = list(sample.texts)
    texts = list(sample.texts.values())
    target_count = held_out * len(keys) / sample.share
    count = max(1, round(min(target_count, len(keys) * HELD_OUT_BYTES / sample.size, len(keys) / 3))) if held_out else 0
    if len(keys) <= 2 * count:
        raise UsageError(f"Only {len(keys)} distinct documents: too few to train on and to hold some out")
    return DatasetSplits(texts[: 2 * count : 2], texts[1 : 2 * count : 2], texts[2 * count :], set(keys[: 2 * count]))


def split_long_text(text: str, max_length: int | None) -> Iterable[str]:
    """Split a document of over `max_length` bytes into much shorter passages, so that a split gets several of them."""
    if max_length and len(text) > max_length / 4 and (size := count_utf8_bytes(text)) > max_length:
        return split_text(text, max(MIN_PASSAGE_CHARS, int(0.4 * max_length * len(text) / size)))
    return (text,)


def index_shingles(texts: list[str]) -> FrozenHashSet:
    return FrozenHashSet(
        np.concatenate(
            [np.zeros(0, np.uint64), *(compute_shingles(batch).hashes for batch in batch_by_characters(texts))]
        )
    )


def remove_shared_passages(texts: list[str], excluded: FrozenHashSet) -> Iterator[str]:
    for batch in batch_by_characters(texts, 2**18):
        yield from remove_passages(batch, compute_shingles(batch), excluded, 0)


def remove_boilerplate(texts: list[str], lines: Counter[str], common: FrozenHashSet) -> Iterator[str]:
    for text in remove_shared_passages(texts, common):
        yield "\n".join(line for line in text.split("\n") if line.strip() not in lines)


def split_by_size(sample: DocumentSample, held_out: float) -> DatasetSplits:
    """Give each held-out split its fraction of the distinct bytes, in text without duplicates or boilerplate."""
    documents = list(sample.texts.values())
    boilerplate = find_shared_shingles(
        documents, max(BOILERPLATE_MIN_RAW_DOCUMENTS, round(BOILERPLATE_MIN_FRACTION * len(documents)))
    )
    texts = drop_duplicates(documents, boilerplate)
    max_length = None
    while True:
        sizes = list(map(count_utf8_bytes, texts))
        target_bytes = min(held_out * sum(sizes) / sample.share, HELD_OUT_BYTES, sum(sizes) / 3)
        # Splitting can reveal duplicates, and so shrink the fraction again.
        if not held_out or max(sizes) <= target_bytes / 2 or (max_length and max_length <= target_bytes / 2 + 1):
            break
        max_length = max(1, int(target_bytes / 2))
        pieces = (piece for text in documents for piece in split_long_text(text, max_length) if not piece.isspace())
        texts = drop_duplicates(sorted(pieces, key=hash_text), boilerplate)

    lines = count_repeated_lines(texts, max(BOILERPLATE_MIN_DOCUMENTS, round(BOILERPLATE_MIN_FRACTION * len(texts))))
    splits = DatasetSplits([], [], [], set(), max_length, boilerplate=boilerplate, repeated_lines=lines)
    if held_out:
        test_size = 0
        validation_size = 0
        for text, size, retained in zip(
            texts,
            sizes,
            remove_boilerplate(texts, lines, find_shared_shingles(texts, BOILERPLATE_MIN_DOCUMENTS)),
            strict=True,
        ):
            smaller_size = min(test_size, validation_size)
            if smaller_size and smaller_size + size / 2 > target_bytes:
                break
            if not retained.strip() or len(splits.held_out_keys) + 1 == len(texts):
                continue
            splits.held_out_keys.add(hash_text(text))
            if test_size <= validation_size:
                splits.test.append(retained)
                test_size += size
            else:
                splits.validation.append(retained)
                validation_size += size
    # The weights are chosen on validation text, so it must not hold the test text either.
    splits.validation = [
        text for text in remove_shared_passages(splits.validation, index_shingles(splits.test)) if text.strip()
    ]
    splits.held_out_shingles = index_shingles(splits.validation + splits.test)
    for batch in batch_by_characters(text for text in texts if hash_text(text) not in splits.held_out_keys):
        splits.sample += filter(None, splits.remove_held_out_passages(batch, compute_shingles(batch)))
    return splits
