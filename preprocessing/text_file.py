"""Lines of a possibly compressed text file, checked so that nothing is ever garbled."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import fsspec
from fsspec.utils import infer_compression

from ..runtime.errors import UsageError, truncate_message
from .format_detection import COMPRESSIONS

MAX_LINE_CHARS = 2**24
BOM_ENCODINGS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class TextDecodeError(UsageError):
    """Bytes that are invalid in the file's encoding."""


def is_text(text: str) -> bool:
    """Return False for a NUL or a lone surrogate, which is what undecodable bytes are read as."""
    try:
        return "\0" not in text and (text.isascii() or bool(text.encode()))
    except UnicodeEncodeError:
        return False


@dataclass(frozen=True)
class DataFile:
    path: Path
    # As the user would find it, also inside an archive.
    name: str
    encoding: str = "utf-8"

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        name = self.path.name.lower()
        compression = infer_compression(name) if name.endswith(COMPRESSIONS) else None
        try:
            with fsspec.filesystem("file").open(str(self.path), "rb", compression=compression) as file:
                yield cast(BinaryIO, file)
        except UsageError:
            raise
        except Exception as error:  # Each decompressor has its own class of error.
            raise UsageError(f"{self} cannot be read: {truncate_message(error)}") from error

    def read_header(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def codec(self) -> str:
        """Return the encoding that a BOM names, or else the given one."""
        encoding = codecs.lookup(self.encoding).name
        if encoding.startswith("utf-32"):  # Its little-endian BOM starts as UTF-16's does.
            return encoding
        header_bytes = self.read_header(3)
        return next((name for bom, name in BOM_ENCODINGS.items() if header_bytes.startswith(bom)), encoding)

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Yield the decoded lines. `newline` is as in `open`: "" keeps their original endings."""
        codec = self.codec()
        hint = "If it is text, save it as UTF-8 or name its encoding, as in `data` 'FILE,encoding=cp1252'."
        with self.open() as file:
            text = io.TextIOWrapper(file, codec, "surrogateescape", newline)
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
                    if not is_text(line):
                        cause = "it has a NUL character, so it" if "\0" in line else "this"
                        raise TextDecodeError(f"{self}, line {number}: {cause} is not {codec} text. {hint}")
                    if len(line) > MAX_LINE_CHARS:
                        raise UsageError(
                            f"{self}, line {number}: a line may hold {MAX_LINE_CHARS:,} characters at most"
                        )
                    yield line.removeprefix("\ufeff") if number == 1 else line
            except UnicodeError as error:
                raise TextDecodeError(f"{self} is not {codec} text. {hint}") from error
