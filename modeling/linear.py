"""The linear layer, with faster kernels for the fp32 products that torch's default CPU library is slow at."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below these sizes, dividing a product among threads, or setting up oneDNN, costs more than it saves.
MIN_SPLIT_WEIGHTS = 2**18
ONEDNN_PRODUCTS = 2**21
# Devices on which reading a tensor's value needs no synchronization.
HOST_DEVICES = {"cpu"}


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type that matrix products on this tensor run in."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def needs_fixed_shapes(tensor: Tensor) -> bool:
    """Return whether to avoid reading tensor values, which in training on an accelerator would synchronize."""
    return torch.compiler.is_compiling() or (torch.is_grad_enabled() and tensor.device.type not in HOST_DEVICES)


def is_plain_cpu_inference(weight: Tensor) -> bool:
    if weight.dtype != torch.float32 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(weight) is nn.Parameter and weight.is_cpu and not torch.is_autocast_enabled("cpu")


def compute_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@cache
def has_onednn() -> bool:
    """Return whether oneDNN's linear operator exists and is correct.

    It is twice as fast as MKL on AMD's Zen 5. The operator is private, and checkpoints outlive torch releases.
    """
    weight = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    arguments = (weight[None] + 1, weight, weight[:, 1].contiguous())
    try:
        works = torch.equal(compute_onednn_linear(*arguments), F.linear(*arguments))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return works and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def compute_threaded_matmul(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply one token by `weight` as a batch of row blocks. As a single product, MKL would use one thread."""
    # The column must be a transposed row: with other strides, MKL picks a far slower kernel.
    blocks = torch.get_num_threads()
    column = input.reshape(1, -1).T
    divisible_rows = len(weight) - len(weight) % blocks
    output = torch.bmm(weight[:divisible_rows].unflatten(0, (blocks, -1)), column.expand(blocks, -1, -1)).flatten()
    if divisible_rows < len(weight):
        output = torch.cat([output, (weight[divisible_rows:] @ column)[:, 0]])
    return (output if bias is None else output + bias).view(*input.shape[:-1], -1)


class Linear(nn.Linear):
    """A linear layer with an optional standard deviation for its initial weights."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, init_std: float | None = None) -> None:
        super().__init__(inputs, outputs, bias)
        self.init_std = init_std

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        product = F.linear
        if is_plain_cpu_inference(weight):
            if input.numel() == self.in_features:
                product = compute_threaded_matmul if weight.numel() >= MIN_SPLIT_WEIGHTS else product
            elif input.numel() * self.out_features >= ONEDNN_PRODUCTS and has_onednn():
                product = compute_onednn_linear
        return product(input, weight, self.bias)
