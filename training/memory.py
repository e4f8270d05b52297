"""Fitting the micro-batch to memory, and measuring memory."""

import gc
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ..modeling.loss import get_chunk_size
from ..runtime.errors import UsageError
from ..runtime.formatting import format_bytes

# Larger micro-batches are no faster on a CPU, whose caches they overflow.
CPU_TOKENS_PER_PASS = 4096
CPU_BYTES_PER_PASS = 320 * 2**20


def prepare_memory(device: torch.device) -> None:
    """Reset the memory statistics, so that the peak is this run's."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def is_out_of_memory(error: Exception) -> bool:
    # Neither MPS nor the CPU has an exception class for it.
    return isinstance(error, torch.OutOfMemoryError) or any(
        pattern in str(error) for pattern in ("out of memory", "can't allocate memory", "not enough memory")
    )


def check_available_memory(needed: float, what: str, device: torch.device) -> None:
    """Reject an allocation that cannot fit. On a CPU, the process would be killed without an exception."""
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if needed > total:
        raise UsageError(f"{what} would take {format_bytes(needed)} of memory, and there is {format_bytes(total)}")


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container's limit, where there is one.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - get_used_bytes(device))
    return free


def get_used_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def measure_activation_bytes(forward: Callable[[], object]) -> int:
    """Measure the bytes that `forward` saves for its backward pass."""
    saved_tensors: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        saved_tensors[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        forward()
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values())


def estimate_loss_bytes(tokens: int, vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    """Estimate the bytes of one chunk of logits, which is freed before the backward pass. fp16 adds an fp32 copy."""
    per_logit = 6 if dtype == torch.float16 else dtype.itemsize
    return get_chunk_size(tokens, vocabulary, dtype, device) * vocabulary * per_logit


def fit_micro_batch(
    forward: Callable[[int], object],
    passing_bytes: Callable[[int], int],
    weights: int,
    rows: int,
    length: int,
    device: torch.device,
) -> int:
    """Return the largest micro-batch, from the activations of one and two rows and the loss's transient memory.

    A process that runs out of CPU memory is killed without an exception, so this measures instead of retrying.
    """
    if device.type == "cpu":
        rows = min(rows, max(1, CPU_TOKENS_PER_PASS // length))
    if rows == 1:
        return 1
    try:
        one_row_bytes, two_row_bytes = (
            measure_activation_bytes(lambda count=count: forward(count)) for count in (1, 2)
        )
    except RuntimeError as error:
        if is_out_of_memory(error):
            return 1
        raise
    per_row = max(two_row_bytes - one_row_bytes, 1)
    if device.type == "cpu":
        rows = min(rows, max(1, CPU_BYTES_PER_PASS // per_row))
    # Gradients, two moments and the best weights are still to come; half the rest is a margin for deeper routing.
    free_bytes = (get_free_bytes(device) - 4 * weights - one_row_bytes) / 2
    return max(
        1, bisect_right(range(1, rows + 1), free_bytes, key=lambda count: count * per_row + passing_bytes(count))
    )
