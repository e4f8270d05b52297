"""Sequences of different lengths that decode as one batch, and the model calls that advance them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from ..modeling.cache import CACHE_NAME, LazyCacheLayer, PreallocatedCacheLayer, preallocate_cache
from ..modeling.generation import select_kernels
from .capabilities import get_capabilities

# The names under which models return and take their state.
CACHE_NAMES = (CACHE_NAME, "cache_params")


class ForwardOutput(NamedTuple):
    logits: Tensor  # [batch_size, positions, vocab_size], in fp32
    # The recursion depths of a routed model [batch_size, positions].
    depths: Tensor | None


@dataclass
class DecodeBatch:
    """Rows are padded on the left, so that all end in the cache's last column."""

    cache: Cache | None
    # The number of tokens in each row.
    lengths: list[int]
    cache_name: str = CACHE_NAME
    # Without a cache, every step reads these again.
    input_ids: Tensor | None = None

    @property
    def can_merge(self) -> bool:
        """Whether rows can join and leave. A sliding window or a recurrent state is not stored by position."""
        if not isinstance(self.cache, Cache):
            return False
        return all(type(layer) in (DynamicLayer, LazyCacheLayer, PreallocatedCacheLayer) for layer in self.cache.layers)


class ModelRunner:
    def __init__(self, model: PreTrainedModel, depth: int | None = None) -> None:
        self.model: Any = model
        self.device = model.device
        self.depth = depth
        self.model_kwargs = {} if depth is None else {"depth": depth}
        # PEFT adds its virtual tokens on every call, so they cannot be cached.
        self.uses_cache = not get_capabilities(model).virtual_token_count
        # `next_logits` skips the output class, and so the depths.
        self.has_fast_path = hasattr(model, "next_logits") and not get_capabilities(model).is_routed

    def predict(self, input_ids: Tensor, position_count: int, **kwargs: object) -> tuple[ForwardOutput, Any]:
        """Return the prediction at the last `position_count` positions, and the model's whole output."""
        with select_kernels(input_ids):
            output = self.model(
                input_ids=input_ids,
                use_cache=self.uses_cache,
                logits_to_keep=position_count,
                **self.model_kwargs | kwargs,
            )
        return ForwardOutput(output.logits[:, -position_count:].float(), output.get("depths")), output

    def prefill(self, prompts: list[list[int]], position_count: int = 1) -> tuple[DecodeBatch, ForwardOutput]:
        """Run `prompts`, which have one length, and predict at their last `position_count` positions."""
        input_ids = torch.tensor(prompts, device=self.device)
        lengths = [len(prompt) for prompt in prompts]
        prediction, output = self.predict(input_ids, position_count)
        for name in CACHE_NAMES:
            if self.uses_cache and output.get(name) is not None:
                return DecodeBatch(output[name], lengths, name), prediction
        return DecodeBatch(None, lengths, input_ids=input_ids), prediction

    def decode(self, batch: DecodeBatch, token_ids: list[int]) -> ForwardOutput:
        """Append one token to each row of `batch`."""
        input_ids, position_ids = torch.tensor([token_ids, batch.lengths], device=self.device)[:, :, None]
        past_length = max(batch.lengths)
        attention_mask = None
        if min(batch.lengths) < past_length:
            attention_mask = (torch.arange(past_length + 1, device=self.device) >= past_length - position_ids).long()
        batch.lengths = [length + 1 for length in batch.lengths]
        if batch.input_ids is not None:
            batch.input_ids = torch.cat([batch.input_ids, input_ids], 1)
            return self.predict(batch.input_ids, 1)[0]
        if self.has_fast_path:
            logits = self.model.next_logits(input_ids, attention_mask, position_ids, batch.cache, self.depth)
            return ForwardOutput(logits[:, None].float(), None)
        kwargs = {"attention_mask": attention_mask, "position_ids": position_ids, batch.cache_name: batch.cache}
        return self.predict(input_ids, 1, **kwargs)[0]


def merge_batches(parts: Sequence[tuple[DecodeBatch, list[int]]], new_token_count: int) -> DecodeBatch:
    """Join the given rows of each batch, in a cache with capacity for `new_token_count` more tokens."""
    lengths = [batch.lengths[row] for batch, rows in parts for row in rows]
    # How far each part's columns move to the right. A negative shift drops padding that no row needs.
    shifts = [max(lengths) - max(batch.lengths) for batch, _ in parts]
    caches = [batch.cache for batch, _ in parts if batch.cache is not None]
    merged_cache = preallocate_cache(len(caches[0].layers), max(lengths) + new_token_count)

    def concatenate_states(layer_index: int, name: str, length: int) -> Tensor:
        states = []
        for cache, (_, rows), shift in zip(caches, parts, shifts, strict=True):
            selected = getattr(cache.layers[layer_index], name)[rows]
            states.append(F.pad(selected, (0, 0, shift, 0))[:, :, :length])
        return torch.cat(states)

    for layer_index in range(len(merged_cache.layers)):
        cached_lengths = [cache.get_seq_length(layer_index) for cache in caches]
        # A routed model's layer may lag behind. The model then recomputes whatever any row lacks.
        length = min(count + shift if count else 0 for count, shift in zip(cached_lengths, shifts, strict=True))
        if length > 0:
            keys = concatenate_states(layer_index, "keys", length)
            values = concatenate_states(layer_index, "values", length)
            merged_cache.update(keys, values, layer_index)
    return DecodeBatch(merged_cache, lengths, parts[0][0].cache_name)
