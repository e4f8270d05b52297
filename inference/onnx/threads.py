"""Sharing the cores with ONNX Runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


@cache
def get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit the calling thread to one OpenMP thread.

    torch's workers spin after each parallel operation, on the cores that ONNX Runtime needs next, which can make
    decoding three times slower.
    """
    torch.get_num_threads()  # A thread's first call sets OpenMP's count, and would undo ours.
    with get_openmp_controller().limit(limits=1):
        yield
