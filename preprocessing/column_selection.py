"""Selecting the text of records with named fields, in any file format."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain, islice

from ..runtime.errors import UsageError
from .chat_messages import (
    METADATA_FIELD,
    Conversation,
    Document,
    RecordError,
    as_message_list,
    get_text,
    is_empty,
    parse_embedded_json,
)
from .chat_schemas import MESSAGE_LIST_FIELDS, is_conversation, parse_conversation
from .text_file import is_text

PREVIEW_ROWS = 50
ID_LIKE_FIELD = re.compile(r"(.*[ _.-])?(id|uuid|key|hash|url|path|date|time|timestamp|source|role)|.*_at")
# Numeric columns that describe a text. Any other may be part of it, as the result of a problem is.
NUMERIC_METADATA_FIELD = re.compile(
    r"(.*[ _.-])?(n|no|nr|num|number|row|line|page|chapter|verse|year|month|day|label|class|score|rating|stars|rank"
    r"|votes|likes|views|sentiment|freq|frequency|size|len|words|chars|tokens|weight|perplexity|prob|probability)|#"
)
# Numbers, dates and times.
NUMERIC_PATTERN = re.compile(r"[\s.,:/+%-]*\d[\d\s.,:/+%TZ-]*")
# Pairs of a line or row number and a row.
NumberedRows = Iterable[tuple[int, object]]
RecordFields = Mapping[str, object]
# Receives a description of each choice, for the dataset report.
ChoiceCallback = Callable[[str], None]


def normalize_name(name: str) -> str:
    return name.strip().casefold()


def is_numeric(value: object) -> bool:
    return bool(NUMERIC_PATTERN.fullmatch(value)) if isinstance(value, str) else isinstance(value, int | float)


def contains_words(value: object) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(contains_words, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and bool(value.strip()) and not is_numeric(value)


def is_metadata_field(name: str, value: object) -> bool:
    """Return whether `name` marks metadata. A `source` with words may instead be the text of a translation."""
    values = value if isinstance(value, list) else [value]
    looks_like_text = any(
        isinstance(entry, str) and (len(entry.split()) > 3 or not entry.isascii()) for entry in values
    )
    if normalize_name(name) == "source" and looks_like_text:
        return False
    return not name.strip() or bool(ID_LIKE_FIELD.fullmatch(normalize_name(name)))


def may_be_content(name: str, value: object) -> bool:
    """Return whether a field's value has words, or numbers that its name does not explain as metadata."""
    if is_metadata_field(name, value):
        return False
    values = value if isinstance(value, list) else [value]
    is_numeric_metadata = NUMERIC_METADATA_FIELD.fullmatch(normalize_name(name)) or METADATA_FIELD.fullmatch(
        normalize_name(name)
    )
    has_numbers = any(is_numeric(entry) and not isinstance(entry, bool) for entry in values)
    return contains_words(value) or (has_numbers and not is_numeric_metadata)


def find_key(row: RecordFields, name: str) -> str | None:
    """Return the key that equals `name`, or the only one that differs from it in letter case."""
    if name in row:
        return name
    matches = [key for key in row if normalize_name(key) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def get_nested_value(row: object, path: str) -> object:
    """Follow a dotted path. Raise KeyError where there is none."""
    if row is None:
        return None
    if isinstance(row, Mapping) and (key := find_key(row, path)) is not None:
        return row[key]
    first, dot, rest = path.partition(".")
    if not dot:
        raise KeyError(path)
    return get_nested_value(get_nested_value(row, first), rest)


def iterate_leaves(row: RecordFields, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from iterate_leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def make_column_error(origin: object, problem: str, names: Iterable[str]) -> UsageError:
    return UsageError(f"{origin} {problem}. Its columns are {[*names]}; choose one with `data` 'SOURCE,column=NAME'.")


def find_only_text_field(preview: list[RecordFields], origin: object) -> str:
    """Return the only field that can be the text. A field that is empty so far is a candidate too."""
    values: dict[str, list[object]] = {}
    for name, value in chain.from_iterable(map(iterate_leaves, preview)):
        values.setdefault(name, []).append(value)
    candidates = [
        name
        for name, field_values in values.items()
        if may_be_content(name, field_values)
        or not (is_metadata_field(name, field_values) or any(map(is_numeric, field_values)))
    ]
    if len(candidates) != 1 or not any(
        isinstance(value, str) and not is_numeric(value) for value in values[candidates[0]]
    ):
        raise make_column_error(origin, "has no obvious text column", values)
    return candidates[0]


def has_text_field(record: RecordFields, ignored_fields: Collection[str]) -> bool:
    """Return whether `text` is the record's whole content, so that a conversation beside it only repeats it."""
    key = find_key(record, "text")
    if key is None or not is_conversation(record):
        return key is not None
    try:
        conversation = parse_conversation(record, [*ignored_fields, "text"])
    except RecordError:
        return False
    text = record[key]
    if not isinstance(text, str) or any(conversation.describe_exclusions()):
        return False
    return all(message.content.strip() in text for message in conversation.messages)


def choose_reader(
    preview: list[RecordFields],
    column: str | None,
    ignored_fields: Collection[str],
    origin: object,
    record_choice: ChoiceCallback,
) -> Callable[[RecordFields], object]:
    """Return a function from a record to its text, which raises KeyError for a record without the field."""
    conversations = [row for row in preview if is_conversation(row)]
    if column is None and not all(has_text_field(row, ignored_fields) for row in conversations):
        record_choice("conversations")
        return lambda row: read_conversation(row, ignored_fields)
    if column is not None or any(find_key(row, "text") for row in preview):
        path = column or "text"
        if not any(has_path(row, path) for row in preview):
            names = dict.fromkeys(name for row in preview for name, _ in iterate_leaves(row))
            raise make_column_error(origin, f"has no single column {path!r}", names)
        record_choice(f"the field {path!r}")
        return lambda row: read_field(row, path, ignored_fields, is_explicit=column is not None)

    path = find_only_text_field(preview, origin)
    record_choice(f"the field {path!r}")

    def read_unambiguous(row: RecordFields) -> object:
        for name, value in iterate_leaves(row):
            if name != path and may_be_content(name, value):
                raise make_column_error(origin, f"has text in both {path!r} and {name!r}", dict(iterate_leaves(row)))
        return get_nested_value(row, path)

    return read_unambiguous


def has_path(row: RecordFields, path: str) -> bool:
    try:
        get_nested_value(row, path)
    except KeyError:
        return False
    return True


def read_field(record: RecordFields, path: str, ignored_fields: Collection[str], is_explicit: bool) -> object:
    if not is_explicit and is_conversation(record) and not has_text_field(record, ignored_fields):
        return parse_conversation(record, ignored_fields)
    return get_nested_value(record, path)


def read_conversation(record: RecordFields, ignored_fields: Collection[str]) -> Conversation | None:
    if is_conversation(record):
        is_rendering = has_text_field(record, ignored_fields)
        return parse_conversation(record, [*ignored_fields, "text"] if is_rendering else ignored_fields)
    if any(is_empty(parse_embedded_json(record[name])) for name in MESSAGE_LIST_FIELDS if name in record):
        return None
    raise RecordError(f"other records hold a conversation, but this has only {', '.join(map(str, record))}")


def to_document(value: object, path: str, ignored_fields: Collection[str]) -> Document:
    """Validate the value of the field at `path`, which holds text or a list of messages."""
    if messages := as_message_list(value):
        value = parse_conversation({"messages": messages}, ignored_fields)
    if not isinstance(value, str | Conversation):
        hint = (
            f"; name one of its fields, as in column={path}.{next(iter(value), '')}" if isinstance(value, dict) else ""
        )
        raise RecordError(f"expected text, found {type(value).__name__}{hint}")
    if not is_text(get_text(value).replace("\0", "")):
        raise RecordError("the text holds half of a surrogate pair")
    return value


def drop_fields(rows: NumberedRows, ignored_fields: Collection[str]) -> NumberedRows:
    for number, row in rows:
        if isinstance(row, Mapping):
            row = {name: value for name, value in row.items() if normalize_name(name) not in ignored_fields}
        yield number, row


def extract_documents(
    rows: NumberedRows,
    column: str | None,
    ignored_fields: Collection[str],
    origin: object,
    number_name: str,
    record_choice: ChoiceCallback,
) -> Iterator[Document]:
    """Yield the document of each row. `number_name` is what the rows' numbers count, such as "line"."""
    rows = iter(drop_fields(rows, ignored_fields) if ignored_fields else rows)
    preview = list(islice(rows, PREVIEW_ROWS))
    records = [row for _, row in preview if isinstance(row, Mapping) and row]
    if column is not None and not records and any(row for _, row in preview):
        raise UsageError(f"{origin} has no named fields, so column={column} does not apply; leave it out")
    read = (
        choose_reader(records, column, ignored_fields, origin, record_choice)
        if records
        else lambda row: get_nested_value(row, "text")
    )
    for number, row in chain(preview, rows):
        try:
            value = (read(row) if row else None) if isinstance(row, Mapping) else row
            if value is None:
                continue
            document = to_document(value, column or "text", ignored_fields)
        except RecordError as error:
            raise UsageError(f"{origin}, {number_name} {number}: {error}") from error
        except KeyError as error:
            raise UsageError(f"{origin}, {number_name} {number}: there is no field {error}") from error
        if isinstance(document, Conversation):
            for description in document.describe_exclusions():
                record_choice(description)
        yield document
