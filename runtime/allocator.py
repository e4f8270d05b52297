"""Tuning of the C allocator. It lasts for the life of the process, so only the command line does it."""

import ctypes
import platform

TRIM_THRESHOLD = -1
MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Tune glibc's allocator to keep freed memory for the rest of the process.

    By default it returns large blocks to the kernel at once, so every step page-faults its activations in again.
    """
    if platform.libc_ver()[0] == "glibc":
        for option in (TRIM_THRESHOLD, MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)
