"""Detecting a file's format from its name or its first bytes."""

import json
import re
from pathlib import PurePath

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
FORMATS = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jl"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
FORMAT_NAMES = tuple(dict.fromkeys(FORMATS.values()))

HTML = "HTML"
XML = "XML"
RTF = "RTF"
OFFICE = "an Office document"
SHEET = "a spreadsheet"
PDF = "a PDF"
PACKED = "packed in a way that is not read"
REJECTED_FORMATS = {
    **dict.fromkeys((".7z", ".rar", ".arrow", ".feather"), PACKED),
    **dict.fromkeys((".html", ".htm", ".xhtml"), HTML),
    ".xml": XML,
    ".rtf": RTF,
    **dict.fromkeys((".doc", ".docx", ".odt", ".ppt", ".pptx", ".odp", ".epub", ".pages"), OFFICE),
    **dict.fromkeys((".xls", ".xlsx", ".xlsm", ".ods", ".numbers"), SHEET),
    ".pdf": PDF,
}
ERROR_HINTS = {
    PACKED: "Unpack it or give it its usual extension, and save a table as Parquet.",
    HTML: "Extract its text first (`pandoc -t plain` does), or add format=text to learn the markup.",
    XML: "Extract its text first, or add format=text to learn the markup.",
    RTF: "Save it as plain text (.txt).",
    OFFICE: "Save it as plain text (.txt).",
    SHEET: "Save the sheet as CSV.",
    PDF: "Extract its text first (`pdftotext` does).",
}
SIGNATURES = {
    b"\x1f\x8b": PACKED,
    b"%PDF-": PDF,
    b"{\\rtf": RTF,
    b"\xd0\xcf\x11\xe0": OFFICE,
    b"PAR1": "parquet",
    b"PK\x03\x04": "zip",
}
# WikiExtractor's plain output.
WIKI_START_TAG = re.compile(r'<doc id="[^"]*".*>\s*')
DOCUMENTATION_FILE = re.compile(
    r"(?i)((read_?me|licen[cs]e)([._-][a-z]{2,8})?|copying|notice|citation|changelog|makefile|(md5|sha\d+)sums?)"
    r"(\.(txt|md|markdown|rst))?|dataset_infos?\.json"
)


def get_extension(name: str) -> str:
    """Return the lower-case extension, under any compression suffix. A number, as in `wiki.00`, is no extension."""
    path = PurePath(name.lower())
    suffix = path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix
    return "" if suffix[1:].isdecimal() else suffix


def is_archive(name: str) -> bool:
    return get_extension(name) in (".zip", ".tar", ".tgz", ".tbz2", ".txz")


def detect_by_extension(name: str) -> str | None:
    return FORMATS.get(get_extension(name)) or REJECTED_FORMATS.get(get_extension(name))


def detect_by_signature(prefix: bytes) -> str | None:
    return next((kind for signature, kind in SIGNATURES.items() if prefix.startswith(signature)), None)


def is_json_record(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def detect_by_content(lines: list[str]) -> str:
    """Detect the format from the first non-blank lines."""
    first = lines[0].lstrip() if lines else ""
    if first[:20].lower().startswith(("<!doctype html", "<html")):
        return HTML
    if first.startswith("<?xml"):
        return XML
    if WIKI_START_TAG.fullmatch(first):
        return "wiki"
    if is_json_record(first):
        return "jsonl"
    return (
        "json" if re.match(r'\[\s*\{\s*"|\{\s*"[^"]*"\s*:|\[\s*"[^"]*"\s*,', "".join(lines)[:500].lstrip()) else "text"
    )
