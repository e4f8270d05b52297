"""Keeping a call from changing what its caller shares with it: a model, or the random state."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn


def clone_sharing_weights[Model: nn.Module](model: Model) -> Model:
    """Return an eval-mode copy of `model` that shares its tensors but not its modules, so that hooks are private."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    tensors = [*model.parameters(), *model.buffers(), *(value for value in attributes if isinstance(value, Tensor))]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors}).eval()


def get_eval_model[Model: nn.Module](model: Model) -> Model:
    return clone_sharing_weights(model) if any(module.training for module in model.modules()) else model


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    # Without `devices`, fork_rng would initialize every GPU.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
