"""Measuring how much text a run could train on, before any of it is tokenized."""

import math
from dataclasses import dataclass, field
from itertools import islice

from .config import DataConfig
from .dataset_builder import MAX_DOCUMENT_CHARS
from .reader import DatasetReader
from .sources import Source
from .splits import hash_text

# Beyond this many characters, duplicates are assumed to be as common as before, which bounds the memory.
MAX_HASHED_CHARS = 2e8


@dataclass(frozen=True)
class TextSize:
    """The distinct training text. Infinity stands for more than the run can use."""

    chars: float
    documents: float
    # The first documents, for estimating the tokenizer's fertility.
    sample: list[str] = field(default_factory=list)

    def limit_to(self, settings: DataConfig) -> "TextSize":
        """Return the part that is left for training, after the held-out splits and `max_documents`."""
        fraction = 1 - 2 * settings.held_out
        if settings.max_documents and math.isfinite(self.documents):
            fraction = min(fraction, settings.max_documents / self.documents)
        return TextSize(self.chars * fraction, self.documents * fraction, self.sample)


def measure_text(
    sources: list[Source], settings: DataConfig, max_chars: float, is_list: bool = False, sample_chars: int = 0
) -> TextSize:
    """Read `sources` until `max_chars` distinct characters are left for training."""
    seen_keys: set[int] = set()
    sample = []
    read_chars = 0
    distinct_chars = 0.0
    document_count = 0.0
    training_fraction = 1 - 2 * settings.held_out
    max_documents = settings.max_documents and math.ceil(settings.max_documents / training_fraction)
    with DatasetReader(sources, is_list) as reader:
        for text in islice(reader.documents(MAX_DOCUMENT_CHARS, settings.min_chars, settings.max_chars), max_documents):
            weight = 1.0
            if read_chars > MAX_HASHED_CHARS:
                weight = distinct_chars / read_chars
            elif settings.drop_copies:
                key = hash_text(text)
                weight = float(key not in seen_keys)
                seen_keys.add(key)
            if read_chars < sample_chars and weight:
                sample.append(text)
            read_chars += len(text)
            distinct_chars += weight * len(text)
            document_count += weight
            if distinct_chars * training_fraction > max_chars:
                return TextSize(math.inf, math.inf, sample)
    return TextSize(distinct_chars, document_count, sample).limit_to(settings)
