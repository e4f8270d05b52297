"""Sources to one stream of documents."""

import heapq
from collections.abc import Iterator
from contextlib import ExitStack
from types import TracebackType

from .chat_messages import Document, get_text
from .config import PREPARATION_VERSION
from .format_1_reader import Format1SourceReader
from .source_reader import SourceReader, SourceReport
from .sources import Source


class DatasetReader:
    """Reads `sources` any number of times until it is closed.

    `is_list` reads text files as one item per line. `version` selects the reading rules, as stored with a run.
    """

    def __init__(self, sources: list[Source], is_list: bool = False, version: int = PREPARATION_VERSION) -> None:
        self.exit_stack = ExitStack()
        reader_class = Format1SourceReader if version == 1 else SourceReader
        self.readers = [reader_class(source, is_list, version, self.exit_stack) for source in sources]

    def __enter__(self) -> "DatasetReader":
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.exit_stack.close()

    @property
    def source_reports(self) -> list[SourceReport]:
        return [reader.reading for reader in self.readers]

    @property
    def is_streamed(self) -> bool:
        return any(reader.source.is_hub for reader in self.readers)

    def identity(self) -> list[object]:
        return [reader.identity() for reader in self.readers]

    def documents(
        self, max_length: int | None = None, min_chars: int = 1, max_chars: int | None = None
    ) -> Iterator[str]:
        """Yield the documents as plain text, cut into passages of at most `max_length` characters."""
        return map(get_text, self.read_documents(max_length, min_chars, max_chars))

    def read_documents(
        self, max_length: int | None = None, min_chars: int = 1, max_chars: int | None = None
    ) -> Iterator[Document]:
        """Interleave the sources. A weighted mixture ends when its first source does, so that the weights hold."""
        streams = [reader.documents(max_length, min_chars, max_chars) for reader in self.readers]
        if len(streams) == 1:
            yield from streams[0]
            return
        strides = [1 / (reader.source.weight or 1) for reader in self.readers]
        source_heap = sorted((stride / 2, index) for index, stride in enumerate(strides))
        while source_heap:
            priority, index = heapq.heappop(source_heap)
            if (document := next(streams[index], None)) is not None:
                yield document
                heapq.heappush(source_heap, (priority + strides[index], index))
            elif self.readers[index].source.weight is not None:
                self.readers[index].record_choice("the mixture ends where this source does")
                return
