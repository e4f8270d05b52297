"""Building the held-out splits and the stream of training text, with a report of what happened to each document."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from ..runtime.errors import UsageError
from ..runtime.formatting import format_bytes, format_count, format_name_list
from ..runtime.logging_utils import track_progress
from .batching import batch_by_characters
from .config import DataConfig
from .contamination import ShingleSketch
from .deduplication import DuplicateDetector
from .file_discovery import HIDDEN, MODEL, SKIP_HINTS
from .reader import DatasetReader
from .shingles import compute_shingles
from .source_reader import SourceReport
from .splits import (
    HELD_OUT_BYTES,
    SAMPLE_BYTES,
    DatasetSplits,
    DocumentSample,
    count_utf8_bytes,
    draw_sample,
    get_document_key,
    split_by_count,
    split_by_size,
    split_long_text,
)
from .text_reader import split_text

MAX_DOCUMENT_CHARS = 2**18
MIN_CORPUS_CHARS = 2000
# With this many documents, a split by count can hold out whole ones.
MIN_SPLIT_DOCUMENTS = 20


@dataclass
class SplitSize:
    documents: int = 0
    bytes: int = 0

    def add(self, text: str) -> None:
        self.documents = self.documents + 1
        self.bytes = self.bytes + count_utf8_bytes(text)

    def __str__(self) -> str:
        return f"{format_count(self.documents, 'document')}, {format_bytes(self.bytes)}"


@dataclass
class DatasetReport:
    """What a run reads. It quotes the text, so it is no part of a run's record."""

    sources: list[SourceReport] = field(default_factory=list)
    read: SplitSize = field(default_factory=SplitSize)
    training: SplitSize = field(default_factory=SplitSize)
    validation: SplitSize = field(default_factory=SplitSize)
    test: SplitSize = field(default_factory=SplitSize)
    exact_copies: SplitSize = field(default_factory=SplitSize)
    near_copies: SplitSize = field(default_factory=SplitSize)
    copies_dropped: bool = False
    # Left out of training because the held-out text has it too.
    overlap_bytes: int = 0
    # Each script's fraction of the letters in a sample.
    scripts: dict[str, float] = field(default_factory=dict)
    # The commonest lines, with the number of sampled documents that hold each.
    repeated_lines: dict[str, int] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)

    def line(self) -> str:
        duplicates = self.exact_copies.documents + self.near_copies.documents
        parts = [f"Read {self.read} {describe_source_reports(self.sources)}"]
        if duplicates:
            parts.append(f"{format_count(duplicates, 'copy', 'copies')} {'dropped' if self.copies_dropped else 'kept'}")
        sizes = (format_bytes(size.bytes) for size in (self.training, self.validation, self.test))
        return "; ".join([*parts, "{} to train on, {} for validation, {} for test".format(*sizes)])


def describe_source_reports(source_reports: list[SourceReport]) -> str:
    file_count = sum(len(source_report.files) for source_report in source_reports)
    choices = dict.fromkeys(choice for source_report in source_reports for choice in source_report.choices)
    source_names = [source_report.source for source_report in source_reports]
    text = f"from {format_count(file_count, 'file') if file_count else format_name_list(source_names)}"
    if choices:
        text += f" ({', '.join(choices)})"
    for source_report in source_reports:
        for reason, names in source_report.passed_over.items():
            if reason not in (HIDDEN, MODEL):
                hint = f". {SKIP_HINTS[reason].rstrip('.')}" if reason in SKIP_HINTS else ""
                text += f"; skipped {format_name_list(names)} ({reason}{hint})"
    return text


def compute_script_fractions(texts: list[str]) -> dict[str, float]:
    characters = Counter("".join(text[:500] for text in texts[:2000]))
    scripts: Counter[str] = Counter()
    for character, count in characters.items():
        if unicodedata.category(character)[0] in "LM":
            name = unicodedata.name(character, "UNKNOWN").split()[0]
            scripts["Han" if name == "CJK" else name.title()] += count
    return {name: count / scripts.total() for name, count in scripts.most_common() if count >= scripts.total() / 200}


def choose_passage_length(documents: Iterable[str]) -> int | None:
    """Return the length to split documents to if there are too few for a split by count, or else None."""
    distinct: set[str] = set()
    chars = 0
    for text in documents:
        if text not in distinct:
            distinct.add(text)
            chars += len(text)
        if len(distinct) >= MIN_SPLIT_DOCUMENTS and chars >= MIN_CORPUS_CHARS:
            return None
    return max(chars // 100, 100)


class DatasetBuilder:
    """Reads the documents once to choose the held-out ones, and again for each use of `training`.

    A subclass is the split policy: it says how the sample is split, and what training may share with the held-out text.
    """

    def __init__(self, reader: DatasetReader, settings: DataConfig) -> None:
        self.reader = reader
        self.settings = settings
        self.splits_by_content = settings.split == "content"
        self.survey = DatasetReport(reader.source_reports, copies_dropped=settings.drop_copies)
        self.splits = self.draw_splits()
        self.duplicate_detector = DuplicateDetector(self.splits.boilerplate)

    def draw_splits(self) -> DatasetSplits:
        raise NotImplementedError

    def sample_documents(self, texts: Iterable[str], max_bytes: int | None) -> DocumentSample:
        """Sample `texts`, reading no more of them than the run is likely to train on."""
        max_documents = self.settings.max_documents
        return draw_sample(
            islice(texts, max_documents and max(2 * max_documents, MIN_SPLIT_DOCUMENTS)),
            self.splits_by_content,
            max_bytes,
        )

    def sketch(self) -> ShingleSketch:
        """Return the sketch of the training text that has been read."""
        return ShingleSketch.from_set(self.duplicate_detector.shingles)


class TextDatasetBuilder(DatasetBuilder):
    """Splits text by size, cutting long documents, and removes held-out passages from the training text."""

    def __init__(self, reader: DatasetReader, settings: DataConfig, is_list: bool, version: int) -> None:
        self.is_list = is_list
        self.splits_by_size = settings.split == "content" and not is_list and version > 1
        super().__init__(reader, settings)
        self.survey.scripts = compute_script_fractions(self.splits.sample)
        self.survey.repeated_lines = dict(self.splits.repeated_lines.most_common(5))
        self.survey.examples = [text[:300] for text in self.splits.sample[:3]]
        for size, texts in ((self.survey.validation, self.splits.validation), (self.survey.test, self.splits.test)):
            for text in texts:
                size.add(text)

    def documents(self) -> Iterator[str]:
        return self.reader.documents(MAX_DOCUMENT_CHARS, self.settings.min_chars, self.settings.max_chars)

    def pieces(self, documents: Iterable[str]) -> Iterable[str]:
        if not self.passage_length:
            return documents
        return (piece for text in documents for piece in split_text(text, self.passage_length))

    def draw_splits(self) -> DatasetSplits:
        """Choose the splits from a sample.

        Read only what the budget is likely to use, and only the start of a stream.
        """
        settings = self.settings
        limits = [SAMPLE_BYTES + 2 * HELD_OUT_BYTES] if self.reader.is_streamed else []
        limits += [max(5 * settings.max_tokens, 2**18)] if settings.max_tokens else []
        self.passage_length = None if self.is_list or self.splits_by_size else choose_passage_length(self.documents())
        sample = self.sample_documents(
            self.pieces(track_documents(self.documents(), "Reading")), min(limits, default=None)
        )
        self.distinct_chars = sum(map(len, sample.texts.values()))
        if self.splits_by_size or (not self.is_list and len(sample.texts) < 3):
            return split_by_size(sample, settings.held_out)
        return split_by_count(sample, settings.held_out)

    def require_minimum_size(self) -> None:
        settings = self.settings
        if not self.is_list and self.distinct_chars < MIN_CORPUS_CHARS and not settings.max_documents:
            raise UsageError(
                f"The data holds {self.distinct_chars:,} characters of distinct text; "
                f"training needs {MIN_CORPUS_CHARS:,}"
            )

    def training(self) -> Iterator[list[str]]:
        """Yield batches of training documents, and count them in the report."""
        remaining = self.settings.max_documents
        # A small limit should not wait for, or count, a whole batch.
        batch_chars = 2**21 if not (remaining or self.settings.max_tokens) else 2**17
        for batch in batch_by_characters(self.iterate_training_documents(), batch_chars):
            retained = self.filter_documents(batch)[:remaining]
            for text in retained:
                self.survey.training.add(text)
            yield retained
            if remaining is not None and (remaining := remaining - len(retained)) == 0:
                return

    def iterate_training_documents(self) -> Iterator[str]:
        def count_documents() -> Iterator[str]:
            for text in self.documents():
                self.survey.read.add(text)
                yield text

        seen_keys: set[int] = set()
        for index, text in enumerate(self.pieces(count_documents())):
            retained: list[str] = []
            for piece in split_long_text(text, self.splits.max_length):
                key = get_document_key(index, piece, self.splits_by_content)
                if key not in self.splits.held_out_keys:
                    retained.append(piece)
                elif key in seen_keys:
                    self.survey.exact_copies.add(piece)
                else:
                    seen_keys.add(key)
            if any(map(str.strip, retained)):
                yield "".join(retained)

    def filter_documents(self, batch: list[str]) -> list[str]:
        """Remove held-out passages from `batch`, and then duplicates."""
        shingles = compute_shingles(batch)
        parts = self.splits.remove_held_out_passages(batch, shingles)
        changed = [(text, part) for text, part in zip(batch, parts, strict=True) if part is not text]
        if changed:
            self.survey.overlap_bytes += sum(count_utf8_bytes(text) - count_utf8_bytes(part) for text, part in changed)
            batch = [part for part in parts if part]
            shingles = compute_shingles(batch)
        retained = []
        for text, is_exact, is_near in zip(batch, *map(list, self.duplicate_detector.find(shingles)), strict=True):
            if is_exact or is_near:
                (self.survey.exact_copies if is_exact else self.survey.near_copies).add(text)
            if not (self.settings.drop_copies and (is_exact or is_near)):
                retained.append(text)
        return retained


def track_documents(documents: Iterable[str], description: str) -> Iterator[str]:
    with track_progress(description, "documents") as report:
        for count, text in enumerate(documents, 1):
            if count % 256 == 0:
                report(count)
            yield text
