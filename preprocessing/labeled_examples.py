"""A classifier's examples: reading a text and a label from each record, splitting them by class, and caching them."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import xxhash

from ..runtime.atomic_io import get_cache_directory, write_text
from ..runtime.errors import UsageError
from .chat_schemas import is_conversation
from .column_selection import (
    PREVIEW_ROWS,
    NumberedRows,
    RecordFields,
    drop_fields,
    find_key,
    find_only_text_field,
    get_nested_value,
    has_path,
    normalize_name,
)
from .config import PREPARATION_VERSION
from .file_discovery import SAVED_DATASET
from .hub_dataset import stream_hub_rows
from .json_parquet_reader import ALL_COLUMNS, read_dataset_rows
from .source_reader import PROSE_FORMATS, SourceReader
from .sources import Source
from .splits import hash_text

LABEL_NAMES = ("label", "labels", "class", "category", "topic", "sentiment", "intent", "target")
MAX_LABELS = 1000
# The examples are held in memory.
MAX_EXAMPLES = 5_000_000
SPLITS = ("train", "validation", "test")


class Example(NamedTuple):
    text: str
    label: str


def iterate_tables(source: Source) -> Generator[tuple[object, NumberedRows, str]]:
    """Yield each of the source's tables with its name for errors, and what its rows' numbers count."""
    if source.is_hub:
        yield source.name, stream_hub_rows(replace(source, column=ALL_COLUMNS)), "row"
    elif source.rows is not None:
        yield source.name, read_dataset_rows(source.rows, ALL_COLUMNS), "row"
    else:
        with ExitStack() as exit_stack:
            reader = SourceReader(replace(source, label=None), False, PREPARATION_VERSION, exit_stack)
            reader.assumes_header = True
            for file, kind in reader.listing.files:
                if kind in PROSE_FORMATS:
                    raise UsageError(
                        f"{file} is plain text. A classifier needs a table or records with text and labels."
                    )
                column = ALL_COLUMNS if kind in ("parquet", SAVED_DATASET) else source.column
                rows, _, number_name = reader.read_rows(file, kind, None if kind == "json" else column)
                yield file, rows, number_name


def list_label_fields(records: list[RecordFields]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if normalize_name(name) in LABEL_NAMES]


def choose_fields(records: list[RecordFields], source: Source, origin: object) -> tuple[str, str]:
    """Return the names of the text field and of the label field."""
    names = list(dict.fromkeys(name for record in records for name in record))
    candidates = [str(source.label)] if source.label else list_label_fields(records)
    if len(candidates) != 1 or not any(has_path(record, candidates[0]) for record in records):
        problem = f"has no column {source.label!r}" if source.label else "has no obvious label column"
        raise UsageError(f"{origin} {problem}. Its columns are {names}; choose one with `data` 'SOURCE,label=NAME'.")
    label_field = candidates[0]
    others: list[RecordFields] = [
        {name: value for name, value in record.items() if name != find_key(record, label_field)} for record in records
    ]
    if source.column or any(find_key(record, "text") for record in others):
        return source.column or "text", label_field
    return find_only_text_field(others, origin), label_field


def format_label(value: object) -> str | None:
    """Return the label as text, so that 1, 1.0 and " 1" are one class; or None if `value` is no label."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        return None
    return unicodedata.normalize("NFC", json.dumps(value) if isinstance(value, bool) else str(value)).strip() or None


def read_table_examples(source: Source, origin: object, rows: NumberedRows, number_name: str) -> Iterator[Example]:
    rows = (numbered for numbered in drop_fields(rows, source.ignored_fields) if numbered[1])
    preview = list(islice(rows, PREVIEW_ROWS))
    if not preview:
        return
    text_field, label_field = choose_fields([row for _, row in preview if isinstance(row, Mapping)], source, origin)
    # A `datasets` ClassLabel stores numbers, and their names apart.
    class_names = getattr((getattr(source.rows, "features", None) or {}).get(label_field), "names", None)
    for number, row in chain(preview, rows):
        try:
            text = get_nested_value(row, text_field)
            value = get_nested_value(row, label_field)
        except KeyError as error:
            raise UsageError(f"{origin}, {number_name} {number}: there is no field {error}") from error
        if class_names and isinstance(value, int):
            value = class_names[value] if value >= 0 else None
        if (label := format_label(value)) is None:
            raise UsageError(f"{origin}, {number_name} {number}: {label_field!r} must be one label, not {value!r:.60}")
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"{origin}, {number_name} {number}: {text_field!r} must be text, not {text!r:.60}")
        yield Example(text.strip().encode(errors="replace").decode(), label)


def read_examples(sources: list[Source], max_count: int | None = None) -> list[Example]:
    """Read up to `max_count` examples. Raise UsageError for a record without a text or a label."""
    if any(source.weight is not None for source in sources):
        raise UsageError("A classifier reads all examples of each source, so weight does not apply")
    stream = (
        example
        for source in sources
        for table in iterate_tables(source)
        for example in read_table_examples(source, *table)
    )
    with closing(stream):
        examples = list(islice(stream, min(max_count or MAX_EXAMPLES + 1, MAX_EXAMPLES + 1)))
    if not examples:
        raise UsageError(f"{sources[0].location} holds no examples")
    if len(examples) > MAX_EXAMPLES:
        raise UsageError(f"A classifier reads at most {MAX_EXAMPLES:,} examples; limit them with `set` max_documents")
    return examples


def find_label_field(sources: list[Source]) -> str | None:
    """Return the name of a label column in the first table of a source, if there is one."""
    for source in sources:
        with suppress(UsageError, RecursionError), closing(iterate_tables(source)) as tables:
            for _, rows, _ in islice(tables, 1):
                records = [row for _, row in islice(rows, 1) if isinstance(row, Mapping)]
                # A conversation's label says whether its reply is good.
                if names := list_label_fields([record for record in records if not is_conversation(record)]):
                    return names[0]
    return None


def list_labels(examples: list[Example]) -> list[str]:
    labels = sorted(
        {example.label for example in examples}, key=lambda label: label.zfill(9) if label.isdecimal() else label
    )
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UsageError(f"A classifier needs from 2 to {MAX_LABELS:,} different labels, not {len(labels):,}")
    spellings: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        if (other := spellings.setdefault(key, label)) != label:
            raise UsageError(
                f"The labels {other!r} and {label!r} differ only in letter case, character width or a final period; "
                "spell each class one way"
            )
    return labels


def get_text_key(text: str) -> int:
    """Return a hash that ignores letter case, Unicode form, whitespace and punctuation."""
    normalized = unicodedata.normalize("NFKC", text).casefold()
    letters = "".join(character for character in normalized if unicodedata.category(character)[0] not in "PZC")
    return hash_text(letters or normalized)


def split_by_class(examples: list[Example], held_out: float) -> dict[str, list[Example]]:
    """Hold out the fraction `held_out` of each class for validation, and again for test.

    Copies of a text stay together, and each class keeps a training example. The order of `examples` plays no part.
    """
    copies: dict[int, list[Example]] = defaultdict(list)
    for example in sorted(examples):
        copies[get_text_key(example.text)].append(example)
    groups_by_label: dict[str, list[list[Example]]] = defaultdict(list)
    for key in sorted(copies):
        groups_by_label[copies[key][0].label].append(copies[key])
    splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
    for groups in groups_by_label.values():
        # A text with several labels may be all that one of them has, so it is never held out.
        splits["train"] += chain.from_iterable(group for group in groups if len({entry.label for entry in group}) > 1)
        groups = [group for group in groups if len({entry.label for entry in group}) == 1]
        count = max(1, round(held_out * len(groups))) if held_out else 0
        test_end = min(count, max(0, len(groups) - 1))
        validation_end = min(test_end + count, max(0, len(groups) - 1))
        splits["test"] += chain.from_iterable(groups[:test_end])
        splits["validation"] += chain.from_iterable(groups[test_end:validation_end])
        splits["train"] += chain.from_iterable(groups[validation_end:])
    return splits


def fingerprint_splits(splits: dict[str, list[Example]]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(splits).encode())


def cache_splits(splits: dict[str, list[Example]]) -> None:
    """Store the splits in this machine's cache, from which `eval` takes the test examples and the baseline's."""
    path = get_cache_directory() / "examples" / f"{fingerprint_splits(splits)}.json"
    with suppress(OSError, UsageError):  # The cache may be read-only.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(path, json.dumps(splits, ensure_ascii=False))


def find_cached_splits(fingerprint: str) -> dict[str, list[Example]] | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads((get_cache_directory() / "examples" / f"{fingerprint}.json").read_bytes())
        splits = {split: [Example(*entry) for entry in stored[split]] for split in SPLITS}
        return splits if fingerprint_splits(splits) == fingerprint else None
    return None
