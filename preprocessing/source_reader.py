"""The documents of one source."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

import xxhash

from ..runtime.errors import UsageError
from ..runtime.formatting import format_name_list
from .chat_messages import Document, get_text
from .column_selection import NumberedRows, extract_documents
from .csv_reader import read_table_rows
from .downloads import hash_file
from .file_discovery import HIDDEN, MODEL, SAVED_DATASET, FileListing, find_entries, list_files
from .hub_dataset import stream_hub_rows
from .json_parquet_reader import (
    is_json_lines,
    read_dataset_rows,
    read_json_lines_rows,
    read_json_rows,
    read_parquet_rows,
    read_saved_dataset_rows,
)
from .prose_check import require_prose
from .sources import Source
from .text_file import DataFile
from .text_reader import MIN_FILES_AS_DOCUMENTS, detect_unit, has_separators, is_wrapped, read_plain_texts, split_text

PROSE_FORMATS = ("text", "markdown", "wiki")
UNIT_NAMES = {"item": "an item a line", "section": "documents between separator lines"}


@dataclass
class SourceReport:
    """What was read of one source, and how."""

    source: str
    files: list[str] = field(default_factory=list)
    # The names of skipped files, by reason.
    passed_over: dict[str, list[str]] = field(default_factory=dict)
    # The fields and units that the text was taken from.
    choices: list[str] = field(default_factory=list)


class SourceReader:
    # Whether a table's first row is a header even if nothing shows it.
    assumes_header = False
    filters_whole_documents = True
    trims_items = True

    def __init__(self, source: Source, is_list: bool, version: int, exit_stack: ExitStack) -> None:
        self.source = source
        self.is_list = is_list
        self.version = version
        self.exit_stack = exit_stack
        self.reading = SourceReport(source.name)
        if source.label is not None:
            raise UsageError(f"label={source.label} is for a classifier: `slmzoo finetune` with `task` classify")
        has_files = source.rows is None and not source.is_hub
        self.entries = find_entries(source) if has_files else []
        if not has_files:
            self.reject_options("unit", "encoding", "format")
        elif source.config or source.revision:
            self.reject_options("config", "revision")

    def reject_options(self, *names: str) -> None:
        for name, value in self.source.options().items():
            if name in names:
                raise UsageError(f"{name}={value} applies to nothing in {self.source.name}; leave it out")

    def identity(self) -> list[object]:
        """Return a value that changes whenever the documents could."""
        source = self.source
        if source.is_hub:
            return [source.location, source.options()]
        if source.rows is not None:
            digest = xxhash.xxh3_128()
            for document in self.texts(None):
                text = document if isinstance(document, str) else repr(document)
                digest.update(f"{len(text)} {text}".encode())
            return [source.options(), digest.hexdigest()]
        contents = []
        for entry in self.entries:
            path = entry.file.path
            if entry.skip_reason not in (HIDDEN, MODEL):
                files = sorted(path.rglob("*.arrow")) if path.is_dir() else [path] if path.is_file() else []
                contents.append([entry.file.name, entry.named, *map(hash_file, files)])
        return [source.options(), contents]

    @cached_property
    def listing(self) -> FileListing:
        source = self.source
        listing = list_files(source, self.entries, self.exit_stack)
        kinds = {kind for _, kind in listing.files}
        if source.column is not None and kinds == {"text"} and source.format is None:
            listing.files = [(file, "tsv") for file, _ in listing.files]
            kinds = {"tsv"}
        if source.column is not None and (
            prose := [file.name for file, kind in listing.files if kind in PROSE_FORMATS]
        ):
            raise UsageError(
                f"column={source.column} does not apply to {format_name_list(prose)}. Leave it out, or "
                "name the records alone, "
                "as in `data` 'DIR/*.jsonl,column=NAME'."
            )
        if kinds.isdisjoint(PROSE_FORMATS):
            self.reject_options("unit")
        if kinds <= {*PROSE_FORMATS}:
            self.reject_options("ignore")
        if kinds <= {"parquet", SAVED_DATASET}:
            self.reject_options("encoding")
        if SAVED_DATASET not in kinds:
            self.reject_options("split")
        # Runs stored with earlier rules resume on the files that those rules accepted.
        if source.format is None and self.version >= 3:
            for file, kind in listing.files:
                if kind in ("text", "markdown"):
                    require_prose(file, self.is_list)
        self.reading.files = [file.name for file, _ in listing.files]
        self.reading.passed_over = listing.passed_over
        return listing

    def record_choice(self, choice: str) -> None:
        if choice not in self.reading.choices:
            self.reading.choices.append(choice)

    def choose_unit(self, file: DataFile, kind: str) -> str:
        if self.source.unit != "auto":
            return self.source.unit
        if self.is_list:
            return "item"
        if kind == "wiki" or has_separators(file):
            return "section"
        if len(self.listing.files) >= MIN_FILES_AS_DOCUMENTS or kind == "markdown":
            return "file"
        unit = detect_unit(file)
        return "file" if unit == "line" and is_wrapped(file) else unit

    def read_file_documents(self, file: DataFile, kind: str, max_length: int | None) -> Iterator[Document]:
        if kind in PROSE_FORMATS:
            unit = self.choose_unit(file, kind)
            self.record_choice(UNIT_NAMES.get(unit, f"a document a {unit}"))
            return read_plain_texts(file, kind, unit, max_length)
        rows, column, number_name = self.read_rows(file, kind, self.source.column)
        return extract_documents(rows, column, self.source.ignored_fields, file, number_name, self.record_choice)

    def read_rows(self, file: DataFile, kind: str, column: str | None) -> tuple[NumberedRows, str | None, str]:
        """Return the records, the column that is still to be read from them, and what their numbers count."""
        if kind == "jsonl" or (kind == "json" and is_json_lines(file)):
            rows = read_json_lines_rows(file)
            number_name = "line"
        elif kind == "json":
            rows, column = read_json_rows(file, column)
            number_name = "item"
        elif kind == "parquet":
            rows = read_parquet_rows(file, column)
            number_name = "row"
        elif kind == SAVED_DATASET:
            rows, other_splits = read_saved_dataset_rows(file, self.source.split, column)
            number_name = "row"
            if other_splits:
                self.reading.passed_over["another split"] = other_splits
        else:
            rows = read_table_rows(file, kind, column, has_header=self.assumes_header)
            number_name = "line"
        return rows, column, number_name

    def texts(self, max_length: int | None) -> Iterator[Document]:
        source = self.source
        try:
            if source.rows is not None or source.is_hub:
                rows = stream_hub_rows(source) if source.is_hub else read_dataset_rows(source.rows, source.column)
                yield from extract_documents(
                    rows, source.column, source.ignored_fields, source.name, "row", self.record_choice
                )
            else:
                for file, kind in self.listing.files:
                    yield from self.read_file_documents(file, kind, max_length)
        except RecursionError as error:
            raise UsageError(f"{source.name} has a record that is nested too deeply to read") from error

    def documents(self, max_length: int | None, min_chars: int, max_chars: int | None) -> Iterator[Document]:
        has_text = has_retained_text = False
        # A length filter must see a whole document, so none is cut before it.
        is_filtered = self.filters_whole_documents and (min_chars > 1 or max_chars is not None)
        trims = self.is_list and self.trims_items
        for document in self.texts(None if is_filtered else max_length):
            text = get_text(document)
            if not text or text.isspace():
                continue
            has_text = True
            if trims:
                document = text = text.strip()
            if len(text) >= min_chars and (max_chars is None or len(text) <= max_chars):
                has_retained_text = True
                yield from split_text(text, max_length) if max_length and len(text) > max_length else (document,)
        if not has_retained_text:
            filters = " that passes the length filters" if has_text else ""
            raise UsageError(f"{self.source.location} holds no text{filters}")
