"""Decoding steps captured as CUDA graphs, which avoid kernel launch overhead.

In every call, a graph's first replay must reproduce the logits of the eager step.
"""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, StaticLayer

logger = logging.getLogger(__name__)

# Fewer tokens would not amortize the cost of capturing a graph.
MIN_GRAPH_TOKENS = 16
# A cache's length is rounded up to this, so that calls of about one length share a graph.
LENGTH_MULTIPLE = 256
# A replay runs the eager step's own kernels, so only the order of some sums may differ.
TOLERANCE = 1e-3
# CUDA captures one graph at a time.
CAPTURE_LOCK = threading.Lock()


def should_use_graph(model: Any, new_tokens: int) -> bool:
    config = model.config
    devices = {weight.device for weight in model.parameters()}
    # A router decides on the host what runs next, which a captured graph cannot.
    fixed = config.has_attention and not config.is_routed and hasattr(StaticLayer(1), "cumulative_length")
    on_one_gpu = len(devices) == 1 and model.device.type == "cuda" and model.device.index == torch.cuda.current_device()
    return on_one_gpu and fixed and config._attn_implementation == "sdpa" and new_tokens >= MIN_GRAPH_TOKENS


def has_forward_hooks(model: Any) -> bool:
    """Return whether any module has a forward hook, which a graph replay would not call."""
    tables = ("_forward_hooks", "_forward_pre_hooks")
    return any(getattr(module, table, None) for module in model.modules() for table in tables)


def capture_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture the kernels of `function` without running them, and return a function that replays them."""
    graph = torch.cuda.CUDAGraph()
    with CAPTURE_LOCK, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class CudaGraphRunner:
    """A one-token step with its static input buffers and cache. It holds no reference to its model."""

    def __init__(self, model: Any, rows: int, length: int, signature: Hashable) -> None:
        self.signature = signature
        self.cache = DynamicCache()
        self.cache.layers.extend(StaticLayer(length) for _ in range(model.config.count_cache_layers()))
        self.tokens, self.positions = (torch.zeros(rows, 1, dtype=torch.long, device=model.device) for _ in range(2))
        self.real = torch.zeros(rows, length, dtype=torch.bool, device=model.device)
        self.replay: Callable[[], Tensor] | None = None
        self.is_checked = False

    def rewind(self, length: int) -> None:
        layers: list[Any] = self.cache.layers
        for layer in layers:
            if isinstance(layer.cumulative_length, Tensor):
                layer.cumulative_length.fill_(length)

    def start(self, real: Tensor) -> None:
        """Reset for a new prompt. `real` [batch, length] is False at padding."""
        self.cache.reset()
        self.rewind(0)
        self.real.fill_(False)
        self.real[:, : real.shape[1]] = real
        self.is_checked = False

    def run(self, forward: Callable[..., Tensor], tokens: Tensor, positions: Tensor, past: int) -> Tensor | None:
        """Return the next logits, or None if the graph failed, in which case the cache may be corrupt."""
        self.tokens.copy_(tokens)
        self.positions.copy_(positions)
        self.real[:, past].fill_(True)
        if self.replay is not None and self.is_checked:
            return self.replay()

        def step() -> Tensor:
            return forward(self.tokens, self.real[:, None, None], self.positions)

        # An eager step also precedes the capture, so that libraries initialize outside it.
        expected = step()
        try:
            if self.replay is None:
                # It is checked at the next step, where a token or a position that it has frozen would show.
                self.replay = capture_graph(step)
                return expected
            self.rewind(past)
            error = (self.replay() - expected).abs().max()
        except RuntimeError as failure:  # An adapter may do what a graph cannot hold.
            logger.warning("Decoding without a CUDA graph, which failed: %s", failure)
            return None
        has_advanced = all(self.cache.get_seq_length(slot) == past + 1 for slot in range(len(self.cache.layers)))
        self.is_checked = has_advanced and bool(error <= TOLERANCE * expected.abs().max())
        if not self.is_checked:
            logger.warning("Decoding without a CUDA graph, whose replay differs from the eager step")
        return expected if self.is_checked else None


# Each model's latest runner. A call removes it while using it, so no two threads ever share one.
IDLE_RUNNERS: WeakKeyDictionary[object, CudaGraphRunner] = WeakKeyDictionary()
IDLE_LOCK = threading.Lock()


def acquire_graph_runner(model: Any, rows: int, limit: int, depth: int | None) -> CudaGraphRunner:
    length = limit + -limit % LENGTH_MULTIPLE
    device = model.device.type
    # A graph holds the addresses of the weights.
    weights = tuple((weight.data_ptr(), weight.dtype) for weight in (*model.parameters(), *model.buffers()))
    signature = (rows, length, depth, weights, torch.is_autocast_enabled(device))
    with IDLE_LOCK:
        runner = IDLE_RUNNERS.pop(model, None)
    return (
        runner
        if runner is not None and runner.signature == signature
        else CudaGraphRunner(model, rows, length, signature)
    )


def release_graph_runner(model: Any, runner: CudaGraphRunner) -> None:
    # Autocast's copies of the weights are freed when it ends.
    if not torch.is_autocast_enabled(model.device.type):
        with IDLE_LOCK:
            IDLE_RUNNERS[model] = runner
