"""Finding what a corpus repeats: whole documents, passages and lines."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from .batching import batch_by_characters
from .hash_set import FrozenHashSet, SampledHashSet
from .shingles import SHINGLE_LENGTH, ShingleBatch, compute_shingles, get_character_offsets

# Past these counts only a sample is tracked, so that memory stays bounded.
TRACKED_SHINGLES = 2**23
TRACKED_DOCUMENTS = 2**24
# A document with at most this fraction of new text is a near duplicate.
MIN_NEW_FRACTION = 0.3
# With fewer shingles, that fraction is unreliable.
MIN_SHINGLES = 6
# A shorter line, such as `else:`, is repeated by nature.
MIN_REPEATED_LINE_CHARS = 12


def find_shared_shingles(texts: list[str], min_count: int) -> FrozenHashSet:
    """Return the shingles that occur in at least `min_count` of the texts."""
    hash_batches = [np.zeros(0, np.uint64)]
    for batch in batch_by_characters(texts):
        shingles = compute_shingles(batch)
        # Mixing in the owner leaves equal values only for a shingle that its own text repeats.
        is_repeat = SampledHashSet(len(shingles.hashes)).add(shingles.hashes + shingles.owners.astype(np.uint64))
        hash_batches.append(shingles.hashes[~is_repeat])
    ordered = np.sort(np.concatenate(hash_batches))
    later = ordered[min_count - 1 :]
    return FrozenHashSet(later[later == ordered[: len(later)]])


def count_repeated_lines(texts: list[str], min_count: int) -> Counter[str]:
    """Return the lines that occur in at least `min_count` of the texts, with their counts."""
    lines = (line for text in texts if "\n" in text for line in {*map(str.strip, text.split("\n"))})
    counts = Counter(line for line in lines if len(line) >= MIN_REPEATED_LINE_CHARS)
    return Counter({line: count for line, count in counts.items() if count >= min_count})


class DuplicateDetector:
    """Reads documents in order, and detects those that add almost nothing to the earlier ones."""

    def __init__(self, boilerplate: FrozenHashSet) -> None:
        self.boilerplate = boilerplate
        self.shingles = SampledHashSet(TRACKED_SHINGLES)
        self.documents = SampledHashSet(TRACKED_DOCUMENTS)

    def find(self, shingles: ShingleBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each text, whether it is an exact duplicate and whether it is a near duplicate."""
        is_exact = self.documents.add(shingles.keys)
        is_content = self.shingles.tracks(shingles.hashes)
        is_repeat = self.shingles.add(np.concatenate([shingles.hashes, shingles.spanning]))[: len(is_content)]
        # A long navigation bar or system prompt does not make two documents alike.
        is_content[is_content] = ~self.boilerplate.contains(shingles.hashes[is_content])
        new_count = shingles.count(is_content & ~is_repeat)
        content_count = shingles.count(is_content)
        return is_exact, (content_count >= MIN_SHINGLES) & (new_count <= MIN_NEW_FRACTION * content_count) & ~is_exact


def drop_duplicates(texts: list[str], boilerplate: FrozenHashSet) -> list[str]:
    detector = DuplicateDetector(boilerplate)
    retained = []
    for batch in batch_by_characters(texts):
        is_exact, is_near = detector.find(compute_shingles(batch))
        retained += [text for text, is_duplicate in zip(batch, is_exact | is_near, strict=True) if not is_duplicate]
    return retained


def find_nearest_break(text: str, index: int) -> int:
    """Return the start of a line near `index`, or else of a word. Shingles seldom reach a passage's exact ends."""
    line_start = text.rfind("\n", max(0, index - SHINGLE_LENGTH), index) + 1
    line_end = text.find("\n", index, index + SHINGLE_LENGTH) + 1 or len(text)
    nearest = min(line_start, line_end, key=lambda edge: abs(edge - index))
    return (
        nearest
        if abs(nearest - index) <= SHINGLE_LENGTH
        else text.find(" ", index, index + SHINGLE_LENGTH) + 1 or index
    )


def find_covered_spans(text: str, starts: np.ndarray, gap: int) -> Iterator[tuple[int, int]]:
    """Yield the character spans of the shingles at `starts`, merged across up to `gap` letters."""
    breaks = np.flatnonzero(np.diff(starts) > SHINGLE_LENGTH + gap)
    first_letters = starts[np.concatenate([[0], breaks + 1])]
    last_letters = starts[np.concatenate([breaks, [-1]])] + SHINGLE_LENGTH - 1
    for start, last in get_character_offsets(text, np.stack([first_letters, last_letters], 1)).tolist():
        yield find_nearest_break(text, start), find_nearest_break(text, last + 1)


def remove_passages(texts: list[str], shingles: ShingleBatch, excluded: FrozenHashSet, gap: int) -> list[str]:
    """Remove from each text the passages that have a shingle in `excluded`. A text may become empty."""
    matches = np.flatnonzero(excluded.contains(shingles.hashes))
    result = list(texts)
    for selected in np.split(matches, np.flatnonzero(np.diff(shingles.owners[matches])) + 1) if len(matches) else ():
        owner = shingles.owners[selected[0]]
        text = texts[owner]
        pieces = []
        offset = 0
        if shingles.hashes[selected[0]] != shingles.keys[owner]:
            for start, end in find_covered_spans(text, shingles.starts[selected], gap):
                pieces.append(text[offset:start])
                offset = max(offset, end)
            pieces.append(text[offset:])
        result[owner] = "".join(pieces)
    return result
