"""The reading rules of runs stored in format 1, which must resume on the same tokens."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, islice

from . import format_detection
from .chat_messages import Document
from .column_selection import PREVIEW_ROWS, NumberedRows
from .file_discovery import FileListing
from .source_reader import PROSE_FORMATS, SourceReader
from .text_file import DataFile
from .text_reader import MIN_FILES_AS_DOCUMENTS, detect_unit, group_lines


class Format1SourceReader(SourceReader):
    assumes_header = True
    filters_whole_documents = False
    trims_items = False

    @cached_property
    def listing(self) -> FileListing:
        """The files by their extension alone, including a README."""
        listing = FileListing()
        for entry in self.entries:
            extension = format_detection.get_extension(entry.file.path.name)
            kind = None if extension == ".jl" else format_detection.FORMATS.get(extension)
            is_selected = kind or entry.named or "*" in self.source.location
            if not entry.skip_reason and entry.file.path.is_file() and is_selected:
                listing.files.append((entry.file, kind or "text"))
        return listing

    def choose_unit(self, file: DataFile, kind: str) -> str:
        if self.source.unit != "auto" or self.is_list:
            return super().choose_unit(file, kind)
        return "file" if len(self.listing.files) >= MIN_FILES_AS_DOCUMENTS or kind == "markdown" else detect_unit(file)

    def read_file_documents(self, file: DataFile, kind: str, max_length: int | None) -> Iterator[Document]:
        """Read a file's documents, treating separator lines as text."""
        if kind in PROSE_FORMATS:
            return group_lines(file.lines(), self.choose_unit(file, kind), max_length)
        return super().read_file_documents(file, kind, max_length)

    def read_rows(self, file: DataFile, kind: str, column: str | None) -> tuple[NumberedRows, str | None, str]:
        """Read the rows. Without a column, the text is the only field that has words in the first rows."""
        rows, column, number_name = super().read_rows(file, kind, column)
        if column is not None:
            return rows, column, number_name
        rows = iter(rows)
        preview = list(islice(rows, PREVIEW_ROWS))
        cells = [cell for _, row in preview if isinstance(row, Mapping) for cell in row.items()]
        names = {name for name, value in cells if isinstance(value, str) and value.strip(" 0123456789.,+-")}
        return chain(preview, rows), names.pop() if len(names) == 1 else None, number_name
