"""Temporary directories for the user's text, which do not outlive the process even if it is killed."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The read returns when the parent's end of the pipe closes, which the kernel does however the parent exits.
WATCHDOG_SOURCE = "import sys; sys.stdin.read(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def create_private_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new directory with mode 0700 in `parent`, or in the system's temporary directory."""
    with tempfile.TemporaryDirectory(prefix="slmzoo-", dir=parent, ignore_cleanup_errors=True) as directory:
        command = [sys.executable, "-I", "-S", "-c", WATCHDOG_SOURCE, directory]
        # In its own session, the watchdog survives a signal to the process group.
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            try:
                yield Path(directory)
            finally:
                watchdog.kill()
