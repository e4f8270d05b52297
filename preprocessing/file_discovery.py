"""The files of a source: which are read, as what, and which are skipped and why."""

import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ..runtime.errors import UsageError
from ..runtime.formatting import format_name_list
from ..runtime.temporary import create_private_directory
from . import format_detection
from .archives import is_office_zip, unpack_archive
from .downloads import download_file
from .sources import Source
from .text_file import DataFile, TextDecodeError

MAX_ARCHIVE_DEPTH = 3
SAVED_DATASET = "a saved dataset"
HIDDEN = "hidden"
MODEL = "a model directory"
ABOUT = "about the data"
UNKNOWN = "unknown ending"
NOT_TEXT = "not text in this encoding"
LINK = "a link in an archive"
SKIP_HINTS = {UNKNOWN: "Add format=text to read such files.", NOT_TEXT: "If they are text, add encoding=NAME."}


def is_saved_dataset(directory: Path) -> bool:
    return (directory / "dataset_dict.json").exists() or all(
        (directory / name).exists() for name in ("state.json", "dataset_info.json")
    )


def is_model_directory(directory: Path) -> bool:
    """Return whether `directory` holds a model, or only the lock of a run that has just started."""
    is_saved = (directory / "config.json").exists() and (
        (directory / "run.json").exists() or any(directory.glob("*.safetensors"))
    )
    return (
        is_saved
        or (directory / ".slmzoo.lock").exists()
        or all((directory / name).exists() for name in (".lock", "run.json"))
    )


@dataclass(frozen=True)
class FileEntry:
    """A file, or a directory that is not entered."""

    file: DataFile
    # Whether the user gave this very path, in which case it is never skipped.
    named: bool = False
    skip_reason: str | None = None


def walk_directory(directory: Path, name: str, encoding: str, visited: set[Path]) -> Iterator[FileEntry]:
    """Yield entries in sorted order, following links and visiting nothing twice."""
    if is_saved_dataset(directory):
        yield FileEntry(DataFile(directory, name))
        return
    for path in sorted(directory.iterdir()):
        file = DataFile(path, os.path.join(name, path.name), encoding)
        if path.name.startswith(".") or path.name == "__MACOSX":
            yield FileEntry(file, skip_reason=HIDDEN)
        elif not path.exists():
            raise UsageError(f"{file} is a broken symbolic link. Fix or remove it.")
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            if not path.is_dir():
                yield FileEntry(file, skip_reason=None if path.is_file() else "not a regular file")
            elif is_model_directory(path):
                yield FileEntry(file, skip_reason=MODEL)
            else:
                yield from walk_directory(path, file.name, encoding, visited)


def find_entries(source: Source) -> list[FileEntry]:
    """Return the entries at the source's location, with archives still packed."""
    if source.is_web:
        return [FileEntry(DataFile(download_file(source), source.name, source.encoding), named=True)]
    is_literal_path = os.path.exists(source.location)
    matches = [source.location] if is_literal_path else glob.glob(source.location, recursive=True)
    if not matches:
        hint = (
            "for text in memory, pass slmzoo.Texts([...])" if " " in source.location else "a Hub dataset is owner/name"
        )
        raise UsageError(f"{source.location[:200]}: no such file or directory ({hint})")
    entries: list[FileEntry] = []
    visited: set[Path] = set()
    for path in sorted(map(Path, matches)):
        file = DataFile(path, str(path), source.encoding)
        if path.resolve() in visited:
            continue
        visited.add(path.resolve())
        if path.is_dir():
            skipped = [FileEntry(file, skip_reason=MODEL)]
            entries += (
                skipped if is_model_directory(path) else walk_directory(path, str(path), source.encoding, visited)
            )
        elif path.is_file():
            # A pattern that spells out an extension means those files; `*` alone is as good as a directory.
            entries.append(FileEntry(file, named=is_literal_path or not source.location.endswith("*")))
        else:
            raise UsageError(f"{path} is not a regular file. Data is read more than once, so save it to a file.")
    return entries


def detect_format(file: DataFile, requested_format: str | None, explicit: bool) -> str:
    """Return a format, a rejected kind, "zip", or a reason to skip the file."""
    by_extension = format_detection.detect_by_extension(file.path.name)
    if (
        requested_format == "text"
        and not explicit
        and by_extension in format_detection.FORMAT_NAMES
        and by_extension != "text"
    ):
        requested_format = None  # It was meant for the directory's files of no known kind.
    if file.path.is_dir():
        return SAVED_DATASET
    if format_detection.is_archive(file.path.name):
        return "zip"
    if not (explicit or requested_format or by_extension) and format_detection.get_extension(file.path.name):
        return UNKNOWN
    if by_extension in format_detection.ERROR_HINTS and not (
        requested_format and by_extension in (format_detection.HTML, format_detection.XML)
    ):
        return by_extension
    if by_signature := format_detection.detect_by_signature(file.read_header(8)):
        return format_detection.OFFICE if by_signature == "zip" and is_office_zip(file.path) else by_signature
    if by_extension not in (None, "text") or requested_format == "parquet":
        return requested_format or str(by_extension)
    try:
        first_lines = list(islice((line for line in file.lines() if line.strip()), 3))
    except TextDecodeError:
        # In a directory, a NUL tells a binary file from text in another encoding, which must not be left out.
        if explicit or by_extension or b"\0" not in file.read_header(4096):
            raise
        return NOT_TEXT
    return requested_format or format_detection.detect_by_content(first_lines)


@dataclass
class FileListing:
    # Each file that is read, with its format.
    files: list[tuple[DataFile, str]] = field(default_factory=list)
    # The names of skipped files, by reason.
    passed_over: dict[str, list[str]] = field(default_factory=dict)

    def skip_file(self, name: str, reason: str) -> None:
        self.passed_over.setdefault(reason, []).append(name)

    def add(
        self, entries: list[FileEntry], requested_format: str | None, exit_stack: ExitStack, depth: int = 0
    ) -> None:
        documentation_files = []
        initial_file_count = len(self.files)
        for entry in entries:
            file = entry.file
            kind = entry.skip_reason or detect_format(file, requested_format, entry.named)
            if kind == "zip":
                self.add_archive(file, requested_format, exit_stack, depth)
            elif kind in format_detection.ERROR_HINTS and entry.named:
                raise UsageError(f"{file} is {kind}, not plain text. {format_detection.ERROR_HINTS[kind]}")
            elif kind not in (*format_detection.FORMAT_NAMES, "wiki", SAVED_DATASET):
                self.skip_file(file.name, kind)
            elif format_detection.DOCUMENTATION_FILE.fullmatch(file.path.name) and not (
                entry.named and len(entries) == 1
            ):
                documentation_files.append((file, kind))
            else:
                self.files.append((file, kind))
        # If there is no other file, a README is the data.
        has_only_documentation = len(self.files) == initial_file_count and self.passed_over.keys() <= {HIDDEN, MODEL}
        for file, kind in documentation_files:
            if has_only_documentation:
                self.files.append((file, kind))
            else:
                self.skip_file(file.name, ABOUT)

    def add_archive(self, file: DataFile, requested_format: str | None, exit_stack: ExitStack, depth: int) -> None:
        if depth == MAX_ARCHIVE_DEPTH:
            raise UsageError(f"{file}: archives may be nested {MAX_ARCHIVE_DEPTH} deep at most. Unpack the outer one.")
        directory = exit_stack.enter_context(create_private_directory())
        for link in unpack_archive(file, directory):
            self.skip_file(os.path.join(file.name, link), LINK)
        self.add(
            list(walk_directory(directory, file.name, file.encoding, set())), requested_format, exit_stack, depth + 1
        )


def list_files(source: Source, entries: list[FileEntry], exit_stack: ExitStack) -> FileListing:
    """List the files to read. Archives stay unpacked until `exit_stack` closes."""
    listing = FileListing()
    listing.add(entries, source.format, exit_stack)
    if not listing.files:
        hints = SKIP_HINTS | format_detection.ERROR_HINTS
        reasons = [
            f"Skipped ({reason}): {format_name_list(names)}. {hints.get(reason, '')}".strip()
            for reason, names in listing.passed_over.items()
        ]
        raise UsageError(" ".join([f"{source.location} holds no file that can be read.", *reasons]))
    return listing
