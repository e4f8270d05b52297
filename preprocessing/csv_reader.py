"""CSV and TSV files, whatever their separator and with or without a title above the header."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from ..runtime.errors import UsageError
from .chat_schemas import is_conversation
from .column_selection import PREVIEW_ROWS, NumberedRows, contains_words, is_numeric, normalize_name
from .text_file import MAX_LINE_CHARS, DataFile

MAX_TITLE_ROWS = 10


def count_filled_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def get_common_line_ending(lines: list[str]) -> str | None:
    """Return the line ending that all of `lines` use, or None if they differ."""
    line_endings = {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}
    return line_endings.pop() if len(line_endings) == 1 else None


@dataclass(frozen=True)
class CsvReader:
    file: DataFile
    separator: str
    quoted: bool = True
    # Whether a space follows each separator.
    is_padded: bool = False

    def rows(self, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Yield each non-empty row with the number of its first line."""
        csv.field_size_limit(MAX_LINE_CHARS)
        row_lines: list[str] = []

        def read_lines() -> Iterator[str]:
            for line in self.file.lines(newline=""):
                row_lines.append(line)
                yield line

        reader = csv.reader(
            read_lines(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=strict,
        )
        start = 1
        try:
            for cells in reader:
                if len(row_lines) > 1 and (line_ending := get_common_line_ending(row_lines)):
                    # The line breaks in the cells are the file's own, so they change when an editor converts it.
                    cells = [cell.replace(line_ending, "\n") for cell in cells]
                    # In a TSV file that does not quote, an opening quotation mark would consume the following rows.
                    is_regular = all(line.count("\t") == len(cells) - 1 > 0 for line in row_lines)
                    if strict and self.separator == "\t" and is_regular:
                        raise csv.Error("a quotation mark opens a field that runs on into later rows")
                if count_filled_cells(cells):
                    yield start, cells
                start = reader.line_num + 1
                row_lines.clear()
        except csv.Error as error:
            if strict:
                raise CsvQuotingError(
                    f"{self.file}, line {start}: {error}. "
                    "Put quotation marks around a field that holds one, and double it."
                ) from error

    def preview(self) -> list[list[str]]:
        return [cells for _, cells in islice(self.rows(strict=False), PREVIEW_ROWS)]


class CsvQuotingError(UsageError):
    """Quotation marks that break CSV's rules."""


def get_common_width(rows: list[list[str]]) -> int:
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def find_row_with_name(rows: list[list[str]], name: str) -> int | None:
    return next(
        (
            index
            for index, cells in enumerate(rows[:MAX_TITLE_ROWS])
            if normalize_name(name) in map(normalize_name, cells)
        ),
        None,
    )


def has_numeric_column_header(rows: list[list[str]]) -> bool:
    """Return whether the first row has a non-numeric cell above a numeric column, as only a header has."""
    columns = zip(*rows, strict=False)
    return len(rows) > 1 and any(not is_numeric(top) and all(map(is_numeric, rest)) for top, *rest in columns)


def get_regular_fraction(rows: list[list[str]]) -> float:
    """Return the fraction of `rows` that have the most common cell count."""
    width = get_common_width(rows)
    return sum(len(cells) == width for cells in rows) / len(rows)


def has_padded_separators(table: CsvReader) -> bool:
    """Return whether spaces after the separators are layout. Otherwise they belong to the cells."""
    rows = table.preview() or [[]]
    # A cell that contains the separator is quoted, and a quotation mark often follows the separator directly.
    later_cells = [cell for cells in rows for cell in cells[1:] if cell and table.separator not in cell]
    if later_cells and all(cell.startswith(" ") for cell in later_cells):
        # Indented code in a table without a header is not padding.
        return any(not cell.startswith("  ") for cell in later_cells)
    return get_regular_fraction(replace(table, is_padded=True).preview() or [[]]) > get_regular_fraction(rows)


def detect_dialect(file: DataFile, kind: str, column: str) -> CsvReader:
    """Choose the separator that isolates the name `column`, or else the one that gives the most regular rows."""

    def rank_dialect(table: CsvReader) -> tuple[bool, bool, float]:
        rows = table.preview() or [[]]
        if (header := find_row_with_name(rows, column)) is not None and not column.isdecimal():
            return True, len(rows[header]) > 1, -header
        return False, get_common_width(rows) > 1, get_regular_fraction(rows)

    table = max((CsvReader(file, separator) for separator in (",;\t|" if kind == "csv" else "\t,;|")), key=rank_dialect)
    table = replace(table, is_padded=has_padded_separators(table))
    if table.separator == "\t":
        # The TSV standard has no quoting, and spreadsheets add it. A file that breaks its rules does not use it.
        try:
            for _ in table.rows():
                pass
        except CsvQuotingError:
            return replace(table, quoted=False)
    return table


def looks_like_table(file: DataFile) -> bool:
    """Return whether a text file has regular numeric and text columns, or a header that names `text`."""
    for separator in "\t,;|":
        rows = CsvReader(file, separator, quoted=separator != "\t").preview()
        if len(rows) >= 3 and len(set(map(len, rows[1:]))) == 1 and len(rows[1]) > 1:
            has_numeric_column = any(all(map(is_numeric, cells)) for cells in zip(*rows[1:], strict=True))
            if (has_numeric_column and contains_words(rows[1:])) or find_row_with_name(rows[:1], "text") == 0:
                return True
    return False


def find_header_index(rows: list[list[str]], column: str | None, file: DataFile, has_header: bool) -> int | None:
    """Return the index of the header row, or None for a table without one."""
    width = get_common_width(rows)

    def is_full(cells: list[str]) -> bool:
        # pandas leaves the name of its index empty.
        return len(cells) == width and (count_filled_cells(cells) >= min(width, 2) or bool(cells[-1].strip()))

    first_full_index = next((index for index, cells in enumerate(rows) if is_full(cells)), 0)
    if column is not None and column.isdecimal():
        return first_full_index if has_numeric_column_header(rows[first_full_index:]) else None
    named_index = find_row_with_name(rows, column or "text")
    if named_index is not None:
        # A full row above the one with the name is a title with a separator in it, or else the real header.
        if (
            named_index <= first_full_index
            or has_numeric_column_header(rows[named_index:])
            or (width == 1 and named_index == 1)
        ):
            return named_index
        if width > 1 and not has_numeric_column_header(rows[first_full_index:]):
            raise UsageError(
                f"{file}: the header could be {rows[first_full_index]} or {rows[named_index]}. "
                "Remove any title, and choose the column with `data` 'SOURCE,column=NAME'."
            )
    if column is None and (
        has_header
        or has_numeric_column_header(rows[first_full_index:])
        or is_conversation(dict(zip(rows[first_full_index], rows[-1], strict=False)))
    ):
        return first_full_index
    problem = f"has no column {column!r}" if column else "has no obvious text column"
    raise UsageError(
        f"{file} {problem}. Its first row is {[cell[:40] for cell in rows[first_full_index]]}. "
        "If that is a header, choose from it with `data` 'SOURCE,column=NAME'; "
        "if it is not, give the column's number, as in column=1."
    )


def read_table_rows(file: DataFile, kind: str, column: str | None, has_header: bool = False) -> NumberedRows:
    """Yield records keyed by the header's names, or by "1", "2" and so on if `column` is a number."""
    table = detect_dialect(file, kind, column or "text")
    if not (preview := table.preview()):
        return
    header_index = find_header_index(preview, column, file, has_header)
    header_cells = None if header_index is None else preview[header_index]
    names = [str(number + 1) for number in range(len(header_cells) if header_cells else get_common_width(preview))]
    if header_cells and not (column or "").isdecimal():
        names = [name.strip() for name in header_cells]
        if any(count > 1 and name for name, count in Counter(names).items() if column is None or name == column):
            raise UsageError(
                f"{file} has two columns of one name, in {names}; choose one by its number, as in column=1"
            )
    for number, cells in islice(table.rows(), 0 if header_index is None else header_index + 1, None):
        if cells == header_cells and len(cells) > 1:  # Files that were joined repeat their header.
            continue
        if len(cells) != len(names):
            raise UsageError(
                f"{file}, line {number}: {len(cells)} fields where there should be {len(names)}. "
                f"Text that holds {table.separator!r} or a line break needs quotation marks around it."
            )
        yield number, dict(zip(names, cells, strict=True))
