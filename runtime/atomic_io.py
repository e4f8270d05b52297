"""Writes that a kill or a full disk cannot leave half done."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UsageError, truncate_message

STAGING_PREFIX = ".slmzoo-staging-"


def is_write_failure(error: Exception) -> bool:
    """Return whether `error` is an I/O failure, which torch, safetensors and tokenizers each wrap in
    their own class.
    """
    error_substrings = (
        "os error",
        "I/O error",
        "enforce fail at inline_container",
        "PytorchStreamWriter",
        "iostream error",
        "unexpected pos",
    )
    return isinstance(error, OSError) or any(substring in str(error) for substring in error_substrings)


@contextmanager
def translate_write_errors(directory: Path, hint: str = "what was there is unharmed") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or not is_write_failure(error):
            raise
        raise UsageError(
            f"Could not write to {directory} ({truncate_message(error, 200)}). If the disk is full, make "
            "room and run the same "
            f"command; {hint}."
        ) from error


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files replace those in `directory` only once all are complete and synced."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=STAGING_PREFIX, dir=directory, ignore_cleanup_errors=True
        ) as temp_directory:
            # safetensors ignores the umask and writes private files. This file has the default mode.
            reference_file = Path(temp_directory, "mode")
            staging = Path(temp_directory, "files")
            reference_file.touch()
            staging.mkdir()
            yield staging
            files = sorted(path for path in staging.rglob("*") if path.is_file())
            for path in files:
                shutil.copymode(reference_file, path)
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            for path in files:
                target = directory / path.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(path, target)


def write_text(path: Path, text: str) -> None:
    with stage_directory(path.parent) as staging:
        (staging / path.name).write_text(text, encoding="utf-8", newline="\n")


def remove_stale_staging(directory: Path) -> None:
    """Delete what `stage_directory` left in `directory` when its process was killed."""
    for stale_directory in directory.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(stale_directory)


def require_empty(directory: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir() or any(not path.name.startswith(STAGING_PREFIX) for path in directory.iterdir()):
        raise UsageError(f"{directory} exists and is not an empty directory; choose another `out`")
    remove_stale_staging(directory)


def get_cache_directory() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SLMZOO_CACHE") or cache_home / "slmzoo")
