"""One graph in ONNX Runtime, reading and extending a Transformers cache."""

from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from ...modeling.cache import PreallocatedCacheLayer
from ...runtime.errors import UsageError, truncate_message
from .constants import IN_PLACE, LOGITS_TO_KEEP, TOKEN_INPUTS, get_past_names, get_present_names

ERRORS_ONLY = 3


def store_states(layer: DynamicLayer, keys: Tensor, values: Tensor) -> None:
    """Replace the layer's keys and values, without a copy."""
    if isinstance(layer, PreallocatedCacheLayer):
        layer.length = keys.shape[2]
    elif not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys = keys
    layer.values = values


class IOBindingState(NamedTuple):
    ends: onnxruntime.IOBinding
    # How many tokens' logits are requested. An input with a default can be bound only by its address.
    kept: np.ndarray


def open_runtime(path: Path, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = ERRORS_ONLY
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no class.
        raise UsageError(f"Cannot load {path}: {truncate_message(error)}") from error


class OnnxSession:
    def __init__(self, path: Path, threads: int | None = None) -> None:
        self.runtime = open_runtime(path, threads)
        shapes = {entry.name: entry.shape for entry in self.runtime.get_inputs()}
        slots = sorted({int(name.split(".")[1]) for name in shapes if name not in TOKEN_INPUTS})
        # For each slot, the heads and the size of its keys and of its values.
        self.shapes = {slot: [(shapes[name][1], shapes[name][3]) for name in get_past_names(slot)] for slot in slots}
        self.in_place = [*map(int, self.runtime.get_modelmeta().custom_metadata_map.get(IN_PLACE, "").split())]
        self.results = [entry.name for entry in self.runtime.get_outputs() if entry.name in ("logits", "depths")]
        # A preallocated cache's buffers never move, so it is bound once.
        self.bindings: WeakKeyDictionary[Cache, IOBindingState] = WeakKeyDictionary()

    def get_past_states(self, layer: DynamicLayer, slot: int, rows: int) -> list[Tensor]:
        if layer.get_seq_length() and layer.keys is not None and layer.values is not None:
            return [layer.keys, layer.values]
        return [torch.empty(rows, heads, 0, size) for heads, size in self.shapes[slot]]

    def bind_buffers(self, buffers: dict[int, PreallocatedCacheLayer], rows: int) -> IOBindingState:
        io_binding = self.runtime.io_binding()
        logits_to_keep = np.zeros((), np.int64)
        io_binding.bind_input(LOGITS_TO_KEEP, "cpu", 0, np.int64, (), logits_to_keep.ctypes.data)
        for slot, layer in buffers.items():
            if not layer.length:
                layer.reserve(*self.get_past_states(layer, slot, rows))
            for past, present, buffer in zip(get_past_names(slot), get_present_names(slot), layer.buffers, strict=True):
                for bind, name in ((io_binding.bind_input, past), (io_binding.bind_output, present)):
                    bind(name, "cpu", 0, np.float32, tuple(buffer.shape), buffer.data_ptr())
        return IOBindingState(io_binding, logits_to_keep)

    def run(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor, logits_to_keep: int, cache: Cache
    ) -> dict[str, np.ndarray]:
        """Return the logits, and a routed model's depths.

        This runs for each token, where NumPy costs less than torch.
        """
        rows, length = ids.shape
        layers = cache.layers
        buffers = {slot: layer for slot in self.in_place if isinstance(layer := layers[slot], PreallocatedCacheLayer)}
        dynamic_layers = {
            slot: layer
            for slot in self.shapes
            if slot not in buffers and isinstance(layer := layers[slot], DynamicLayer)
        }
        if len(buffers) + len(dynamic_layers) < len(self.shapes):
            raise UsageError("A model in ONNX Runtime takes only the usual, dynamic cache")
        mask_shape = (rows, cache.get_seq_length() + length)
        if mask is not None and mask.shape != mask_shape:
            raise ValueError("attention_mask must cover the cached tokens and the new ones")
        if any(layer.length + length > layer.limit for layer in buffers.values()):
            raise ValueError("The cache has no room for these tokens")
        binding = self.bindings.get(cache) or self.bind_buffers(buffers, rows)
        if buffers:
            self.bindings[cache] = binding

        tokens = (ids.numpy(), np.ones(mask_shape, np.int64) if mask is None else mask.numpy(), positions.numpy())
        feeds = {name: np.ascontiguousarray(array, np.int64) for name, array in zip(TOKEN_INPUTS, tokens, strict=True)}
        for slot, layer in dynamic_layers.items():
            for name, states in zip(get_past_names(slot), self.get_past_states(layer, slot, rows), strict=True):
                feeds[name] = np.ascontiguousarray(states.numpy())
        binding.kept[...] = logits_to_keep
        for name, array in feeds.items():
            binding.ends.bind_cpu_input(name, array)
        names = [*self.results, *(name for slot in dynamic_layers for name in get_present_names(slot))]
        for name in names:
            binding.ends.bind_output(name)
        self.runtime.run_with_iobinding(binding.ends)

        output_values = binding.ends.get_outputs_as_ortvaluevector()
        outputs = {name: output_values[index].numpy() for index, name in enumerate(names, 2 * len(buffers))}
        for layer in buffers.values():
            layer.grow(length)
        for slot, layer in dynamic_layers.items():
            store_states(layer, *(torch.from_numpy(outputs.pop(name)) for name in get_present_names(slot)))
        return outputs
