"""Zip and tar archives, unpacked so that they can be read as directories."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ..runtime.errors import UsageError, truncate_message
from .text_file import DataFile

# A member's name, its size, and its content; None for a link or a device.
Member = tuple[str, int, IO[bytes] | None]


def is_office_zip(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def iterate_members(file: DataFile) -> Iterator[Member]:
    if file.read_header(2) == b"PK" and zipfile.is_zipfile(file.path):
        with zipfile.ZipFile(file.path) as archive:
            for entry in archive.infolist():
                is_link = entry.external_attr >> 28 == 0o12
                if not entry.is_dir():
                    with archive.open(entry) as content:
                        yield entry.filename, entry.file_size, None if is_link else content
        return
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
        for member in tar:
            if not member.isdir():
                yield member.name, member.size, tar.extractfile(member) if member.isfile() else None
        # tarfile treats truncation between members as the end. A complete archive ends in blocks of zeros.
        if not tar.fileobj.read(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the archive is truncated")


def unpack_archive(file: DataFile, target: Path) -> list[str]:
    """Extract `file` below `target`, whatever the members' names, and return the names of the skipped links."""
    links = []
    try:
        for index, (name, size, content) in enumerate(iterate_members(file)):
            if content is None:
                links.append(name)
                continue
            if size > shutil.disk_usage(target).free / 2:
                raise UsageError(f"There is no room to unpack {file} in {target.parent}; set TMPDIR to a larger disk")
            parts = [part.replace(":", "_") for part in PurePosixPath(name.replace("\\", "/")).parts]
            path = target.joinpath(*(part for part in parts if part.strip("./")))
            if path.exists():  # An archive may hold one name twice.
                path = target / f"member-{index}" / path.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as output_file:
                shutil.copyfileobj(content, output_file, 2**20)
    except UsageError:
        raise
    except Exception as error:  # Each decompressor has its own class of error.
        raise UsageError(f"{file} cannot be read as an archive: {truncate_message(error)}") from error
    return links
