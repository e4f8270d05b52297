"""A compact sketch of a model's training text, for detecting contaminated scores."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..runtime.errors import UsageError
from .batching import batch_by_characters
from .hash_set import SampledHashSet, isin_sorted, sort_unique
from .shingles import SHINGLE_SPACING, compute_shingles
from .text_reader import split_text

SKETCH_FILE = "training_sketch.npz"
MAX_SKETCH_HASHES = 2**19
# Unrelated texts share a few common phrases; more than this fraction is not chance.
CONTAMINATION_THRESHOLD = 0.02
MAX_TEXT_CHARS = 2**18
# A text of fewer characters may have no shingle.
SHORT_TEXT_CHARS = 150


@dataclass
class ShingleSketch:
    # The training text's shingles up to `limit`, sorted.
    hashes: np.ndarray
    limit: int
    # False where the model also learned from text of which there is no sketch.
    is_complete: bool = True

    @classmethod
    def from_hashes(cls, hashes: np.ndarray, limit: int, is_complete: bool = True) -> "ShingleSketch":
        while np.count_nonzero(hashes <= np.uint64(limit)) > MAX_SKETCH_HASHES:
            limit //= 2
        return cls(sort_unique(hashes[hashes <= np.uint64(limit)]), limit, is_complete)

    @classmethod
    def from_set(cls, seen: SampledHashSet) -> "ShingleSketch":
        return cls.from_hashes(seen.hashes(), seen.limit)

    def union(self, other: "ShingleSketch | None") -> "ShingleSketch":
        """Return the sketch of a model that continues from one with the sketch `other`."""
        if other is None:
            return ShingleSketch(self.hashes, self.limit, False)
        hashes = sort_unique(np.concatenate([self.hashes, other.hashes]))
        return ShingleSketch.from_hashes(hashes, min(self.limit, other.limit), self.is_complete and other.is_complete)

    def get_overlap_fraction(self, other: "ShingleSketch") -> float:
        comparable = self.hashes[self.hashes <= np.uint64(other.limit)]
        return float(isin_sorted(comparable, other.hashes).mean()) if len(comparable) else 0.0

    def save(self, directory: Path) -> None:
        np.savez(directory / SKETCH_FILE, hashes=self.hashes, limit=np.uint64(self.limit), is_complete=self.is_complete)


def read_sketch(directory: Path) -> ShingleSketch | None:
    path = directory / SKETCH_FILE
    if not path.is_file():
        return None
    try:
        with np.load(path) as stored:
            return ShingleSketch(stored["hashes"], int(stored["limit"]), bool(stored["is_complete"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is damaged. Restore it, or delete it to continue without the contamination check."
        ) from error


class ContaminationEstimator:
    """Estimates how much of some text is in a sketch."""

    def __init__(self, sketch: ShingleSketch | None) -> None:
        self.sketch = sketch
        # Matched and checked letter counts: per text, and with the texts concatenated, as they may be in training.
        self.per_text_counts = np.zeros(2)
        self.concatenated_counts = np.zeros(2)

    def add(self, texts: Iterable[str]) -> None:
        if self.sketch is None:
            return
        for batch in batch_by_characters(
            (piece for text in texts for piece in split_text(text, MAX_TEXT_CHARS)), MAX_TEXT_CHARS
        ):
            shingles = compute_shingles(batch)
            # A short text's one hash stands for all of its letters.
            is_whole = shingles.hashes == shingles.keys[shingles.owners]
            letter_counts = np.where(is_whole, shingles.lengths[shingles.owners].clip(min=1), SHINGLE_SPACING)
            self.per_text_counts += self.count_matches(self.sketch, shingles.hashes, letter_counts)
            concatenated_hashes = np.concatenate([shingles.hashes[~is_whole], shingles.spanning])
            self.concatenated_counts += self.count_matches(
                self.sketch, concatenated_hashes, np.full(len(concatenated_hashes), SHINGLE_SPACING)
            )

    @staticmethod
    def count_matches(sketch: ShingleSketch, hashes: np.ndarray, letter_counts: np.ndarray) -> tuple[int, int]:
        return letter_counts[isin_sorted(hashes, sketch.hashes)].sum(), letter_counts[
            hashes <= np.uint64(sketch.limit)
        ].sum()

    @property
    def share(self) -> float | None:
        """The contaminated fraction, or None if it cannot be determined."""
        fractions = [
            float(matched_count / checked_count)
            for matched_count, checked_count in (self.per_text_counts, self.concatenated_counts)
            if checked_count
        ]
        if self.sketch is None or not fractions:
            return None
        return max(fractions) if self.sketch.is_complete or max(fractions) > CONTAMINATION_THRESHOLD else None
