"""Progress goes to standard error, from the main process only."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tqdm import tqdm

# A log file has no bar, so slow work writes a line this often.
LOG_SECONDS = 20


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def discard_output(stream: TextIO) -> None:
    """Redirect a stream whose reader has closed, as after `| head`, to the null device."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def log_info(message: str) -> None:
    if is_main_process():
        try:
            tqdm.write(message, file=sys.stderr)
        except BrokenPipeError:
            discard_output(sys.stderr)


def create_progress_bar(description: str, total: float | None, initial: float = 0, layout: str | None = None) -> tqdm:
    """Return a progress bar that shows only on a terminal."""
    disable = None if is_main_process() else True
    options = {"total": total, "initial": initial, "bar_format": layout, "unit": "", "unit_scale": True}
    return tqdm(desc=description, file=sys.stderr, disable=disable, leave=False, **options)


@contextmanager
def track_progress(description: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount done so far."""
    with create_progress_bar(f"{description} ({unit})", total) as bar:
        next_log_time = time.monotonic() + LOG_SECONDS

        def report(done: int) -> None:
            nonlocal next_log_time
            if not bar.disable:
                bar.update(done - bar.n)
            elif time.monotonic() > next_log_time:
                next_log_time = time.monotonic() + LOG_SECONDS
                log_info(f"{description}: {done:,} {unit}" + (f" of {total:,}" if total else ""))

        yield report
