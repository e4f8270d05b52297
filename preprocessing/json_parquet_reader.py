"""The rows of JSON Lines, JSON, Parquet and saved datasets."""

import json
from collections.abc import Collection, Iterator
from itertools import islice

from ..runtime.errors import UsageError, truncate_message
from .chat_messages import as_message_list
from .chat_schemas import has_conversation_fields, is_conversation
from .column_selection import NumberedRows, find_key
from .text_file import MAX_LINE_CHARS, DataFile

# In place of a column's name, this loads every column.
ALL_COLUMNS = "*"
MAX_JSON_CHARS = 8 * MAX_LINE_CHARS


def parse_json(text: str, file: DataFile, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{file}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}, line {first_line}: this JSON cannot be read ({truncate_message(error)})") from error


def read_json_lines_rows(file: DataFile) -> NumberedRows:
    for number, line in enumerate(file.lines(), 1):
        if line.strip() == "[":
            raise UsageError(f"{file} holds one JSON array, not JSON Lines; read it with `data` 'FILE,format=json'")
        if line.strip():
            yield number, parse_json(line.rstrip("\n"), file, number)


def is_json_lines(file: DataFile) -> bool:
    """Return whether a .json file holds JSON Lines."""
    first_lines = list(islice((line for line in file.lines() if line.strip()), 2))
    return not first_lines or (
        len(first_lines) == 2 and all(line.lstrip()[0] == "{" and line.rstrip()[-1] == "}" for line in first_lines)
    )


def find_main_list(content: dict[str, object]) -> str | None:
    """Return the name of the list that makes up most of an object, which then only wraps it."""
    sizes = {name: len(str(value)) for name, value in content.items()}
    largest_name = max(sizes, key=sizes.__getitem__, default="")
    values = content.get(largest_name)
    others = [value for name, value in content.items() if name != largest_name]
    if (
        not isinstance(values, list)
        or any(isinstance(value, list) for value in others)
        or 2 * sizes[largest_name] <= sum(sizes.values())
    ):
        return None
    return (
        largest_name
        if all(isinstance(entry, dict) for entry in values) or not any(isinstance(value, str) for value in others)
        else None
    )


def read_json_rows(file: DataFile, column: str | None) -> tuple[NumberedRows, str | None]:
    """Return the items of a list, of an object around one list, or one record; and the column that is
    still to be read.
    """
    lines = []
    size = 0
    for line in file.lines():
        lines.append(line)
        if (size := size + len(line)) > MAX_JSON_CHARS:
            raise UsageError(f"{file}: a JSON file may hold {MAX_JSON_CHARS:,} characters; use JSON Lines")
    value = parse_json("".join(lines), file, 1)
    if isinstance(value, dict) and not is_conversation(value):
        first, _, rest = (column or "text").partition(".")
        key = find_key(value, first)
        if key is not None and isinstance(value[key], list):
            value = value[key]
            column = rest or None
        elif (main := find_main_list(value)) is not None:
            if key is not None:
                raise UsageError(f"{file} has both {key!r} and a list, {main!r}. To read the list, add column={main}.")
            value = value[main]
    is_one_conversation = as_message_list(value) and column is None
    return enumerate(value if isinstance(value, list) and not is_one_conversation else [value], 1), column


def select_column(names: Collection[str], column: str | None) -> str | None:
    """Return the only column to load, since others may hold images or embeddings, or None if all are needed."""
    if column == ALL_COLUMNS or (column is None and has_conversation_fields(names)):
        return None
    path = column or "text"
    return find_key(dict.fromkeys(names), path) or find_key(dict.fromkeys(names), path.partition(".")[0])


def read_parquet_rows(file: DataFile, column: str | None) -> NumberedRows:
    import pyarrow.parquet

    with file.open() as stream, pyarrow.parquet.ParquetFile(stream) as table:
        key = select_column(table.schema_arrow.names, column)
        batches = table.iter_batches(256, columns=[key] if key else None)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def read_dataset_rows(rows: object, column: str | None) -> Iterator[tuple[int, object]]:
    """Return the rows of a `datasets` object, or of a plain list."""
    from_datasets = hasattr(rows, "select_columns")
    if from_datasets and (key := select_column(rows.column_names or (), column)):  # pyright: ignore[reportAttributeAccessIssue]
        rows = rows.select_columns([key])  # pyright: ignore[reportAttributeAccessIssue]
    return enumerate(rows.with_format(None) if from_datasets else rows, 1)  # pyright: ignore[reportAttributeAccessIssue, reportArgumentType]


def read_saved_dataset_rows(file: DataFile, split: str, column: str | None) -> tuple[NumberedRows, list[str]]:
    """Return the rows, and the splits that are not read."""
    from datasets import DatasetDict, load_from_disk

    try:
        saved = load_from_disk(str(file.path))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UsageError(f"{file} cannot be read as a saved dataset: {truncate_message(error)}") from error
    if not isinstance(saved, DatasetDict):
        if split != "train":
            raise UsageError(f"{file} has no splits, so split={split} does not apply; leave it out")
        return read_dataset_rows(saved, column), []
    if split not in saved:
        raise UsageError(f"{file} has the splits {[*saved]}; choose one with `data` 'SOURCE,split=NAME'")
    return read_dataset_rows(saved[split], column), [str(name) for name in saved if name != split]
