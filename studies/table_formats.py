"""A study's tables as CSV and LaTeX, in which the user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's end, LaTeX would read these as its options.
    "[": "{[}",
    "*": "{*}",
    **{character: "\\" + character for character in "&%$#_{}"},
}
# A spreadsheet runs a cell that starts so as a formula.
FORMULA_START = re.compile(r"\s*[=+\-@]")


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and FORMULA_START.match(cell) else cell for cell in row)
    return buffer.getvalue()


def escape_latex(value: object) -> str:
    return " ".join(str(value).split()).translate(str.maketrans(LATEX_ESCAPES))


def format_latex_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a `tabular` that needs the booktabs package."""

    def format_row(cells: Sequence[object]) -> str:
        return " & ".join("" if cell is None else escape_latex(cell) for cell in cells) + r" \\"

    columns = "l" + "r" * (len(header) - 1)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", format_row(header), r"\midrule"]
    return "\n".join([*lines, *map(format_row, rows), r"\bottomrule", r"\end{tabular}", ""])
