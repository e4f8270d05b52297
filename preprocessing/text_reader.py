"""Cutting plain text into documents."""

import html
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise

from .format_detection import WIKI_START_TAG
from .text_file import DataFile

# With this many files, each is a document.
MIN_FILES_AS_DOCUMENTS = 20
PREVIEW_LINES = 2000
SEPARATOR = "<|endoftext|>"


def split_text(text: str, limit: int) -> Iterator[str]:
    """Cut text into pieces of at most `limit` characters, after a line end or else a space where there is one."""
    start = 0
    while len(text) - start > limit:
        window = (start + limit // 2, start + limit)
        end = text.rfind("\n", *window) + 1 or text.rfind(" ", *window) + 1 or start + limit
        yield text[start:end]
        start = end
    yield text[start:]


def is_separator(line: str) -> bool:
    return SEPARATOR in line and line.strip() == SEPARATOR


def is_wiki_tag(line: str) -> bool:
    return line.startswith("<") and (line.strip() == "</doc>" or bool(WIKI_START_TAG.fullmatch(line)))


def has_separators(file: DataFile) -> bool:
    return any(map(is_separator, islice(file.lines(), PREVIEW_LINES)))


def is_wrapped(file: DataFile) -> bool:
    """Return whether the file is hard-wrapped prose: most lines are near the maximum length, and few end a sentence."""
    lines = [line.rstrip() for line in islice(file.lines(), PREVIEW_LINES) if line.strip()]
    if len(lines) < 20:
        return False
    width = sorted(map(len, lines))[-1 - len(lines) // 50]
    full_lines = [line for line in lines if 0.75 * width <= len(line) <= width]
    mid_sentence_count = sum(line[-1].isalnum() or unicodedata.category(line[-1])[0] == "M" for line in full_lines)
    has_sentences = (
        sum(any(mark in line[:-1] for mark in (". ", "। ", "。", "? ", "۔ ")) for line in full_lines)
        > len(full_lines) / 10
    )
    return (
        width >= 30
        and len(full_lines) > 0.7 * len(lines)
        and mid_sentence_count > len(full_lines) / 2
        and has_sentences
    )


def detect_unit(file: DataFile) -> str:
    blank = [line.isspace() for line in islice(file.lines(), PREVIEW_LINES)]
    if all(blank):
        return "line"
    breaks = sum(first and not second for first, second in pairwise(blank[blank.index(False) :]))
    # A stray empty row in a list does not make it prose.
    return "paragraph" if breaks >= max(2, blank.count(False) / 50) else "line"


def group_lines(lines: Iterable[str], unit: str, max_length: int | None) -> Iterator[str]:
    """Group `lines` into documents by `unit`: "item", "line", "paragraph", "section" (all lines, trimmed) or "file"."""
    if unit in ("line", "item"):
        yield from map(str.strip if unit == "item" else str.rstrip, lines)
        return

    def join_lines(buffered: list[str]) -> str:
        return "".join(buffered) if unit == "file" else "".join(buffered).strip("\n")

    buffered: list[str] = []
    size = 0
    for line in lines:
        ends_paragraph = unit == "paragraph" and line.isspace()
        if ends_paragraph or (max_length and size + len(line) > max_length):
            yield join_lines(buffered)
            buffered = []
            size = 0
        if not ends_paragraph:
            buffered.append(line.rstrip() + "\n" if unit == "paragraph" else line)
            size += len(line)
    yield join_lines(buffered)


def read_plain_texts(file: DataFile, kind: str, unit: str, max_length: int | None) -> Iterator[str]:
    """Yield the documents between separator lines or WikiExtractor tags, which are not text."""
    unescape = html.unescape if kind == "wiki" else str  # WikiExtractor escapes &, < and >.
    for is_delimiter, lines in groupby(file.lines(), is_wiki_tag if kind == "wiki" else is_separator):
        if not is_delimiter:
            yield from group_lines(map(unescape, lines), unit, max_length)
