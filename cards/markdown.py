"""Markdown output that escapes user text."""

import re
from collections.abc import Iterable, Sequence

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_markdown(value: object) -> str:
    """Escape `value` for a sentence or a table cell."""
    text = " ".join(CONTROL.sub("\ufffd", str(value)).split())
    # Entities, unlike backslashes, also hold inside tables and against the Hub's math and link detection.
    return re.sub(
        r"[\\`*\[\]<>&|~$#{}@!]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", text
    )


def format_code_block(text: str) -> str:
    """Wrap `text` in a code fence that is longer than any inside it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    displayed = CONTROL.sub("\ufffd", text.replace("\r\n", "\n")).strip("\n")
    return f"{fence}text\n{displayed}\n{fence}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def format_line(cells: Iterable[object]) -> str:
        return "| " + " | ".join("" if cell is None else escape_markdown(cell) for cell in cells) + " |"

    return "\n".join([format_line(header), "|" + " --- |" * len(header), *map(format_line, rows)])


def format_key_value_table(title: str, entries: dict[str, object]) -> str:
    """Format the values that are not None as a two-column table. Return "" if there are none."""
    rows = [(name, value) for name, value in entries.items() if value not in (None, "")]
    return format_table((title, ""), rows) if rows else ""


def format_metric(value: object, layout: str) -> str | None:
    return None if value is None else layout.format(value)
