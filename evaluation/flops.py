"""Counting a model's compute as it runs, so that loops and routing count as they happen."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..modeling.layers import Attention, Block
from ..runtime.state_isolation import clone_sharing_weights


def measure_flops_per_token(model: PreTrainedModel, batch: dict[str, Tensor], depth: int | None = None) -> float:
    """Count the FLOPs of matrix products, at two per multiply-add.

    The zoo's causal attention counts half of the length x length score matrix.
    """
    total = 0
    eval_model = clone_sharing_weights(model)
    length = batch["input_ids"].shape[1]

    def add_module_flops(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal total
        hidden_states = inputs[0]
        if isinstance(module, Attention):
            total += 2 * hidden_states.numel() * length
        else:
            weight_count = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim == 2)
            total += 2 * weight_count * hidden_states[..., 0].numel()

    for module in eval_model.modules():
        if isinstance(module, nn.Linear | nn.RNNBase | Conv1D | Attention):
            module.register_forward_pre_hook(add_module_flops)
    inputs = {name: value.to(eval_model.device) for name, value in batch.items() if name != "shift_labels"}
    with torch.no_grad():
        eval_model(**inputs, use_cache=False, **({} if depth is None else {"depth": depth}))
    return total / batch["input_ids"].numel()


def estimate_flops_per_token(model: PreTrainedModel, length: int) -> float:
    """Estimate the FLOPs of an untrained model, assuming that a router chooses its target depths."""
    batch = {"input_ids": torch.zeros(1, length, dtype=torch.long)}
    if (depth := getattr(model.config, "expected_depth", None)) is None or model.config.max_depth == 1:
        return measure_flops_per_token(model, batch)
    depth_one_flops, depth_two_flops = (measure_flops_per_token(model, batch, fixed_depth) for fixed_depth in (1, 2))
    return depth_one_flops + (depth - 1) * (depth_two_flops - depth_one_flops)


def estimate_training_flops_per_token(model: PreTrainedModel, length: int) -> float:
    """Estimate the forward and backward FLOPs from the model's shape, without running it."""
    config = model.config.get_text_config()
    # A lookup table costs nothing, and a frozen weight needs no gradient of its own.
    matrices = (module for module in model.modules() if isinstance(module, nn.Linear | nn.RNNBase | Conv1D))
    weight_flops: dict[nn.Module, int] = {
        module: sum((6 if weight.requires_grad else 4) * weight.numel() for weight in module.parameters(recurse=False))
        for module in matrices
    }
    layer_count = config.num_hidden_layers if getattr(config, "has_attention", True) else 0
    total = sum(weight_flops.values())
    if passes := getattr(config, "expected_depth", None) or getattr(config, "max_depth", None):
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        extra_layers = passes * getattr(config, "reasoning_layers", 1) - getattr(config, "reasoning_layers", 1)
        if blocks:
            total += extra_layers * sum(weight_flops.get(module, 0) for module in blocks[-1].modules())
            layer_count = len(blocks) + extra_layers
    return max(1.0, total + 6 * layer_count * config.hidden_size * length)
