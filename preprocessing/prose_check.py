"""Rejection of text files that are not evidently prose, so that no structure is learned by accident."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import islice

from ..runtime.errors import UsageError
from .csv_reader import CsvReader, get_common_width, get_regular_fraction, looks_like_table
from .text_file import DataFile
from .text_reader import is_separator

SAMPLE_LINE_COUNT = 200
SAMPLE_LINE_LENGTH = 500
COLUMN_HINT = "Choose its text with column=NAME, or by number as in column=1; format=text reads whole lines."
EXTRACT_HINT = "Extract its text first, or add format=text to train on it as it is."


@dataclass(frozen=True)
class StructureRule:
    """A file has this structure if at least `min_fraction` of its lines, and `min_count` of them, match `pattern`."""

    description: str
    pattern: str
    min_fraction: float
    min_count: int = 2
    hint: str = EXTRACT_HINT
    # Items of a list, such as identifiers or molecules, may contain any syntax.
    applies_to_lists: bool = True


STRUCTURE_RULES = [
    StructureRule("subtitles", r"\d:\d\d\S{0,8} *--?> *\d+:\d|^Dialogue: *\w+,\d|^\{\d+\}\{\d*\}", 0.05, min_count=1),
    StructureRule(
        "timestamped lines", r"^\W{0,2}(\d{1,2}:\d\d|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\W{0,2}T?\d\d?:\d\d)", 0.25
    ),
    StructureRule("a table", r"\S *\t\s*\S", 0.5, hint=COLUMN_HINT),
    StructureRule("a table", r"^\s*\|.*\|\s*$|\|\|\||\S {3,}\S|\+\+\+\$", 0.8),
    StructureRule("markup", r"</(?!s>)[A-Za-z][\w:-]*>|<[A-Za-z][\w:-]* +[\w:-]+=|<(br|p)\s*/?>", 0.15),
    StructureRule("LaTeX", r"\\[A-Za-z]{2,}[{\[]", 0.1, applies_to_lists=False),
    StructureRule("wiki markup", r"\[\[[^\[\]]+\]\]|\{\{[^{}]+\}\}", 0.15),
    StructureRule("a message catalog", r'^msg(id|str)\S* "', 0.2),
    StructureRule("tagged tokens", r"^[A-Z]*[^\sA-Z]\S*( \S+){0,8} (O|[BIES]-\S+|[A-Z]{2,5}\$?)$", 0.7),
    StructureRule("tagged tokens", r"(?:\S[/_|\\][A-Z][\w$-]{0,8} \S*?){2}\S[/_|\\][A-Z]|^\s*\([A-Z]+ \(", 0.5),
    StructureRule("numbered or labelled lines", r"^(__label__\S+|[^\s\d]{0,20}\d\S{0,30}) +\S", 0.9, min_count=3),
    StructureRule("lines that end in a count or label", r"^\S+ +-?[\d.]+$|\S[,;|]-?\d+$", 0.9, min_count=3),
    StructureRule("keys and values", r"^\s*(- )?([a-z][\w.-]* *= *\S|\"?[a-z][\w.-]*\"?:( |$))", 0.7, min_count=3),
    StructureRule(
        "source code",
        r"[{}]$|[)\]];$|^\s*[\w.]+ [-+*]?= \S|^\s*(def|class) \w+[(:]|^\s+return\b|^(import|#include) \S+$",
        0.4,
        min_count=3,
        applies_to_lists=False,
    ),
]


def has_regular_columns(file: DataFile, lines: list[str]) -> bool:
    """Return whether a separator divides the lines evenly. One that a space follows is punctuation, except `|`."""
    for separator in ",;|":
        # Devanagari text often has a trailing `|` for a danda.
        pattern = re.compile(r"\| *\S" if separator == "|" else rf"{separator}\S")
        if sum(bool(pattern.search(line)) for line in lines) < max(2, len(lines) / 3):
            continue
        rows = CsvReader(file, separator).preview() or [[]]
        separated_count = sum(bool(pattern.search(separator.join(cells))) for cells in rows)
        if separated_count < max(2, 0.9 * len(rows)):
            continue
        has_label_column = all(re.fullmatch(r"[\w.:/-]{1,40}", cells[0], re.ASCII) for cells in rows)
        if has_label_column or (get_common_width(rows) > 1 and get_regular_fraction(rows) >= 0.9):
            return True
    return False


def is_mostly_symbols(lines: list[str]) -> bool:
    # A repeated character, as in a rule under a heading, counts once.
    characters = re.sub(r"(\W)\1+", r"\1", "".join("".join(lines).split()))[:2000]
    letter_count = sum(unicodedata.category(character)[0] in "LM" for character in characters)
    return len(characters) >= 100 and letter_count < 0.4 * len(characters)


def require_prose(file: DataFile, is_list: bool) -> None:
    """Check the first lines of `file` for columns, markup and annotations.

    Args:
        file: A text or Markdown file.
        is_list: Whether the file is read as one item per line.

    Raises:
        UsageError: If the file is structured. The message names the option that reads it.
    """
    content_lines = (line for line in file.lines() if line.strip() and not is_separator(line))
    lines = [line[:SAMPLE_LINE_LENGTH].rstrip() for line in islice(content_lines, SAMPLE_LINE_COUNT)]
    if has_regular_columns(file, lines) or looks_like_table(file):
        raise UsageError(f"{file} looks like a table. {COLUMN_HINT}")
    for rule in STRUCTURE_RULES:
        if is_list and not rule.applies_to_lists:
            continue
        match_count = sum(map(bool, map(re.compile(rule.pattern).search, lines)))
        if match_count >= max(rule.min_count, rule.min_fraction * len(lines)):
            raise UsageError(f"{file} looks like {rule.description}, not prose. {rule.hint}")
    if not is_list and is_mostly_symbols(lines):
        raise UsageError(f"{file} holds mostly digits and symbols, not prose. {EXTRACT_HINT}")
