"""The device, its fastest dtype, and its speed."""

import math
import os
import platform
import time

import torch

from .errors import UsageError
from .formatting import format_count

# The fraction of a large matrix product's speed that training a small model gets on an accelerator.
TRAINING_EFFICIENCY = 0.2


def get_device() -> torch.device:
    """Return the accelerator if there is one, unless SLMZOO_DEVICE is "cpu"."""
    requested = os.environ.get("SLMZOO_DEVICE") or "auto"
    if requested not in ("auto", "cpu"):
        raise UsageError(f"SLMZOO_DEVICE must be auto or cpu, not {requested!r}")
    accelerator = torch.accelerator.current_accelerator(check_available=True) if requested == "auto" else None
    return accelerator or torch.device("cpu")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed only `device`. torch.manual_seed visits every device type, which is too slow for each step."""
    generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
    generator.manual_seed(seed)


def get_cpu_features() -> dict[str, object]:
    return dict(torch.cpu.get_capabilities())


def choose_dtype(requested: str, device: torch.device) -> torch.dtype:
    """Return the requested 16-bit dtype if the device is fast in it, else the one that it is fast in, else fp32."""
    if requested == "fp32":
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native and requested != "fp16" else torch.float16
    if device.type == "cpu" and (get_cpu_features().get("avx512_bf16") or get_cpu_features().get("amx_bf16")):
        return torch.bfloat16
    return torch.bfloat16 if requested == "bf16" and device.type != "cpu" else torch.float32


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = get_cpu_features().get("cpu_name") or platform.machine()
    return (
        f"{name} CPU, {format_count(torch.get_num_threads(), 'thread')}"
        if device.type == "cpu"
        else f"{name} ({device.type})"
    )


def measure_matmul_flops(device: torch.device, size: int = 4096) -> float:
    """Measure the FLOP/s of a large matrix product, as the best of several."""
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(choose_dtype("auto", device))
    timings = []
    for _ in range(8):
        synchronize(device)
        start_time = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        timings.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(timings)


def estimate_training_flops(device: torch.device) -> float:
    """Estimate the FLOP/s of training a small model.

    So that a machine always makes the same choices, a CPU, which is often shared, is not measured, and an accelerator's
    speed is rounded to a power of two.
    """
    if device.type != "cpu":
        return 2.0 ** round(math.log2(TRAINING_EFFICIENCY * measure_matmul_flops(device)))
    per_thread = 2e11 if choose_dtype("auto", device) == torch.bfloat16 else 6e10
    return per_thread * torch.get_num_threads() ** 0.8
