"""Synchronization between the processes of a distributed run."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import cast

import numpy as np
import torch
from accelerate import PartialState

from .device import estimate_training_flops, get_device
from .errors import UsageError

# The other ranks wait this long while rank 0 prepares data or evaluates. NCCL would time out after 10 minutes.
HOST_TIMEOUT = timedelta(days=7)


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def get_training_speed(tflops: float | None = None) -> float:
    """Return the FLOP/s of all processes together: `tflops` for another machine, or else an estimate for this one."""
    return 1e12 * tflops if tflops else estimate_training_flops(get_device()) * get_world_size()


def get_process_state() -> PartialState | None:
    """Return Accelerate's process state, or None in a single process."""
    if get_world_size() == 1:
        return None
    return PartialState(cpu=get_device().type == "cpu")


def run_on_main_process[Result](compute: Callable[[], Result]) -> Result:
    """Run `compute` on the main process, since other nodes may not see the run's directory.

    All processes wait, and all get its result or its UsageError.
    """
    if (process_state := get_process_state()) is None:
        return compute()
    outcome: list[Result | UsageError | None] = [None]
    if process_state.is_main_process:
        try:
            outcome = [compute()]
        except UsageError as error:
            outcome = [error]
    torch.distributed.broadcast_object_list(outcome, 0, get_host_group(torch.distributed.group.WORLD))
    (result,) = outcome
    if isinstance(result, UsageError):
        raise result
    return cast(Result, result)


@cache
def get_host_group(_world: object) -> "torch.distributed.ProcessGroup":
    """Return a Gloo group, whose collectives run on the host and do not synchronize an accelerator."""
    return cast("torch.distributed.ProcessGroup", torch.distributed.new_group(timeout=HOST_TIMEOUT, backend="gloo"))


def all_reduce_max(value: float) -> float:
    """Return the maximum of `value` over all processes."""
    if get_process_state() is None:
        return value
    values = np.array([value], np.float64)
    group = get_host_group(torch.distributed.group.WORLD)
    torch.distributed.all_reduce(torch.from_numpy(values), torch.distributed.ReduceOp.MAX, group)
    return float(values[0])
