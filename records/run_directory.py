"""A run's directory: its lock, and the archives of earlier results."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..runtime.atomic_io import STAGING_PREFIX, remove_stale_staging, stage_directory
from ..runtime.errors import UsageError
from .run_record import RECORD_FILE, RunRecord, read_record

LOCK_FILE = ".slmzoo.lock"
CHECKPOINT_FILE = "checkpoint.pt"
ADAPTER_DIRECTORY = "adapter"


def list_contents(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.name != LOCK_FILE and not path.name.startswith(STAGING_PREFIX)]


@contextmanager
def lock_directory(directory: Path, marker: str = RECORD_FILE) -> Iterator[None]:
    """Lock `directory` against other runs. It must be new, empty, or already hold the file `marker`."""
    created = not directory.exists()
    if not created and (not directory.is_dir() or (list_contents(directory) and not (directory / marker).exists())):
        raise UsageError(f"{directory} is not empty and holds no {marker} to resume from; choose another `out`")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise UsageError(f"Another run is using {directory}") from error
    try:
        with lock:
            remove_stale_staging(directory)
            yield
    finally:
        if not list_contents(directory):
            with suppress(OSError):
                (directory / LOCK_FILE).unlink(missing_ok=True)
                if created:
                    directory.rmdir()


def read_existing_run(directory: Path) -> RunRecord | None:
    """Return the directory's record, or None if its run has stored no weights yet."""
    if not (directory / RECORD_FILE).is_file():
        return None
    record = read_record(directory)
    if record.settings is None:
        raise UsageError(f"{directory} holds a model that this command did not make; choose another `out`")
    has_weights = (directory / CHECKPOINT_FILE).exists() or any(directory.glob("*.safetensors"))
    return record if has_weights or record.status != "running" else None


def archive_run(directory: Path, name: str) -> None:
    """Copy a finished model and its results to a subdirectory, since extending the run replaces them."""
    record_bytes = (directory / RECORD_FILE).read_bytes()

    def is_free(path: Path) -> bool:
        return not path.exists() or (
            (path / RECORD_FILE).is_file() and (path / RECORD_FILE).read_bytes() == record_bytes
        )

    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    files = [path for path in list_contents(directory) if path.is_file() and path.name != CHECKPOINT_FILE]
    with stage_directory(next(filter(is_free, (directory / name for name in names)))) as staging:
        for path in files:
            shutil.copyfile(path, staging / path.name)
        if (directory / ADAPTER_DIRECTORY).is_dir():
            shutil.copytree(directory / ADAPTER_DIRECTORY, staging / ADAPTER_DIRECTORY)
