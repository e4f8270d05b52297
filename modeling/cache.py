"""Cache handling. All state is kept per position in ordinary cache layers, so that beam search can reorder it and
assisted decoding can roll it back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

# Transformers renamed this argument and output field within the supported range.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class LazyCacheLayer(DynamicLayer):
    """A cache layer that may still be empty when the cache is rolled back, which older Transformers does not expect."""

    def crop(self, *args: Any, **kwargs: Any) -> None:
        if self.get_seq_length():
            super().crop(*args, **kwargs)


class PreallocatedCacheLayer(DynamicLayer):
    """A cache layer with capacity for `limit` positions. DynamicLayer copies all of its states at each step."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.length = 0

    def get_seq_length(self) -> int:
        return self.length

    def reserve(self, keys: Tensor, values: Tensor) -> None:
        """Allocate buffers for states shaped like `keys` and `values`, with `limit` positions."""
        self.buffers = [like.new_empty(*like.shape[:2], self.limit, like.shape[3]) for like in (keys, values)]

    def grow(self, count: int) -> tuple[Tensor, Tensor]:
        """Advance by `count` positions that have been written into the buffers."""
        self.length += count
        self.keys = self.buffers[0].narrow(2, 0, self.length)
        self.values = self.buffers[1].narrow(2, 0, self.length)
        return self.keys, self.values

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        if not self.length:
            self.reserve(key_states, value_states)
        keys, values = self.buffers
        start = self.length
        end = self.length + key_states.shape[2]
        keys[:, :, start:end] = key_states
        values[:, :, start:end] = value_states
        return self.grow(end - start)


def preallocate_cache(slots: int, limit: int) -> DynamicCache:
    cache = DynamicCache()
    cache.layers.extend(PreallocatedCacheLayer(limit) for _ in range(slots))
    return cache


def resolve_cache(cache: Cache | None, create: bool, slots: int) -> Cache | None:
    """Return the caller's cache, or a new one, with exactly `slots` layers."""
    if cache is None and create:
        cache = DynamicCache()
    while cache is not None and len(cache.layers) < slots:
        first = cache.layers[0] if cache.layers else None
        cache.layers.append(StaticLayer(first.max_cache_len) if isinstance(first, StaticLayer) else LazyCacheLayer())
    if cache is not None:
        del cache.layers[slots:]
    return cache


def copy_prefix_to_layers(cache: Cache, source_slot: int, slots: range) -> None:
    """Give each of `slots` the keys and values of `source_slot`."""
    source: Any = cache.layers[source_slot]
    for slot in slots:
        cache.update(source.keys, source.values, slot)


def remember(cache: Cache, slot: int, states: Tensor) -> Tensor:
    """Append per-position state to the cache.

    Args:
        cache: `step.cache`.
        slot: The cache layer.
        states: [batch, new positions, size].

    Returns:
        All of the layer's states [batch, positions, size].
    """
    keys = states[:, None]
    return cache.update(keys, keys[..., :1], slot)[0][:, 0]


def recall(cache: Cache | None, slot: int, past: int | Tensor) -> Tensor | None:
    """Read the last state that `remember` stored.

    Args:
        cache: `step.cache`.
        slot: The cache layer.
        past: The number of cached positions, `step.past`.

    Returns:
        The state [batch, 1, size] at position `past - 1`; None or zeros if there is none.
    """
    stored = None if cache is None else getattr(cache.layers[slot], "keys", None)
    if stored is None or stored.numel() == 0:
        return None
    length = torch.zeros(1, dtype=torch.long, device=stored.device) + past
    if torch.compiler.is_compiling():  # The graph may be given a cache with no position to read.
        return F.pad(stored[:, 0], (0, 0, 1, 0)).index_select(1, length)
    return stored[:, 0].index_select(1, (length - 1).clamp(min=0)) * (length > 0)
