"""Where documents come from: files, directories, archives, globs, URLs, Hub datasets and memory."""

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from ..runtime.errors import UsageError
from .format_detection import FORMAT_NAMES, detect_by_extension, is_archive

if TYPE_CHECKING:
    from datasets import Dataset

UNITS = ("auto", "line", "paragraph", "file")
OPTIONS = ("column", "label", "ignore", "unit", "encoding", "format", "weight", "config", "split", "revision")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """One `--data` argument. As text: `LOCATION[,key=value]...`."""

    location: str
    # The field that holds the text: a name, a dotted path, or a number from 1 for a table with no header.
    column: str | None = None
    # How a text file is cut into documents.
    unit: str = "auto"
    # For files with no BOM.
    encoding: str = "utf-8"
    # This source's fraction of the documents in a mixture.
    weight: float | None = None
    config: str | None = None
    split: str = "train"
    revision: str | None = None
    # What the files are, where their extensions do not say.
    format: str | None = None
    # Texts or records in memory; see `Texts`.
    rows: Iterable[object] | None = field(default=None, repr=False)
    # Fields of records and messages to drop, joined by "+".
    ignore: str | None = None
    # For classification, the field that holds the label, named as `column` is.
    label: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "location", os.fspath(self.location))
        if self.column is not None:
            object.__setattr__(self, "column", str(self.column))
        if self.unit not in UNITS:
            raise UsageError(f"unit must be one of {', '.join(UNITS)}, not {self.unit!r}")
        if self.format not in (None, *FORMAT_NAMES):
            raise UsageError(f"format must be one of {', '.join(FORMAT_NAMES)}, not {self.format!r}")
        if self.weight is not None and not 0 < self.weight < math.inf:
            raise UsageError(f"weight must be above 0, not {self.weight}")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise UsageError(f"There is no text encoding called {self.encoding!r}") from error

    @property
    def ignored_fields(self) -> list[str]:
        return [name.strip().casefold() for name in self.ignore.split("+")] if self.ignore else []

    @property
    def is_web(self) -> bool:
        return self.rows is None and self.location.startswith(("http://", "https://"))

    @property
    def is_hub(self) -> bool:
        if self.rows is not None or not HUB_ID.fullmatch(self.location):
            return False
        # A mistyped path into a directory that exists must not be sent to the Hub.
        path = Path(self.location)
        return not path.parent.exists() and detect_by_extension(path.name) is None and not is_archive(path.name)

    @property
    def name(self) -> str:
        """What may be published about the source: never a local path."""
        if self.is_hub or self.rows is not None:
            return self.location
        if self.is_web:
            return re.split(r"[?#]", self.location)[0].rstrip("/").rpartition("/")[2].rpartition("@")[2]
        return Path(os.path.abspath(self.location)).name.encode(errors="replace").decode()

    @property
    def kind(self) -> str:
        if self.rows is not None:
            return "texts in memory"
        if self.is_hub:
            return "a Hub dataset"
        if self.is_web:
            return "a download"
        if os.path.isfile(self.location):
            return "an archive" if is_archive(self.name) else "a file"
        return "a directory" if os.path.isdir(self.location) else "files"

    def options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name) != getattr(Source, name)}


def is_from_datasets(value: object, class_name: str) -> bool:
    library = sys.modules.get("datasets")
    return library is not None and isinstance(value, getattr(library, class_name))


def Texts(
    rows: Iterable[object],
    *,
    column: str | None = None,
    label: str | None = None,
    ignore: str | None = None,
    weight: float | None = None,
    name: str = "texts",
) -> Source:
    """Wrap in-memory data as a source. A bare string is always a location, never a text.

    Args:
        rows: Strings, records or a `datasets.Dataset`.
        column: The field that holds the text.
        label: For classification, the field that holds the label.
        ignore: Fields to drop, joined by "+".
        weight: The source's fraction of the documents in a mixture.
        name: The name in the run's record and card.

    Returns:
        The source.

    Raises:
        UsageError: If `rows` is one string, a whole table or a stream.
    """
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):
        raise UsageError("Texts takes a list of strings or records, one column of a table, or one split of a dataset")
    if is_from_datasets(rows, "IterableDataset"):
        raise UsageError("A stream may be endless. Give the Hub dataset's name, or Texts(list(stream.take(N))).")
    # The data is read more than once, which a generator would not allow.
    rows = rows if is_from_datasets(rows, "Dataset") else list(rows)
    return Source(name, column, weight=weight, rows=rows, ignore=ignore, label=label)


OneSource = Union[str, os.PathLike[str], Source, "Dataset"]
DataArgument = OneSource | Iterable[OneSource]


def parse_source(text: str) -> Source:
    options: dict[str, Any] = {}
    while not os.path.exists(text) and (match := re.fullmatch(r"(.+),(\w+)=([^,]*)", text)):
        text, key, value = match.groups()
        if key not in OPTIONS:
            raise UsageError(f"A data source has no option {key!r}; it has {', '.join(OPTIONS)}")
        try:
            options[key] = float(value) if key == "weight" else value
        except ValueError as error:
            raise UsageError(f"weight must be a number, not {value!r}") from error
    return Source(os.path.expanduser(text), **options)


def to_source(entry: Any) -> Source:
    if isinstance(entry, Source):
        return entry
    if isinstance(entry, str | os.PathLike):
        return parse_source(os.fspath(entry))
    if is_from_datasets(entry, "Dataset"):
        return Texts(entry, name="dataset")
    raise UsageError(f"A {type(entry).__name__} is not a data source. For text in memory, pass slmzoo.Texts([...]).")


def to_sources(data: Any) -> list[Source]:
    if isinstance(data, Mapping):
        raise UsageError("Give one split of the dataset, such as dataset['train']")
    if is_from_datasets(data, "IterableDataset"):
        return [Texts(data)]
    is_one = isinstance(data, str) or is_from_datasets(data, "Dataset") or not isinstance(data, Iterable)
    sources = [to_source(entry) for entry in ([data] if is_one else data)]
    if not sources:
        raise UsageError("No data was given; name a file, directory or Hub dataset with `data`")
    if len({source.weight is None for source in sources}) > 1:
        raise UsageError("Give a weight to every data source or to none")
    return sources
