"""Attention for training on a CPU, where torch's fused kernel has no fast bf16 backward pass and no dropout."""

import torch
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from ..configuration.third_party_registry import add_attention
from ..modeling.layers import eager_attention_forward

CHUNKED_ATTENTION = "slmzoo_banded"
QUERY_CHUNK_SIZE = 128


def build_causal_bias(queries: Tensor, keys: int) -> Tensor:
    """Return the causal bias for queries that are the last of `keys` positions."""
    count = queries.shape[2]
    return queries.new_full((count, keys), -torch.inf).triu(keys - count + 1)


def chunked_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: object,
) -> tuple[Tensor, None]:
    """Attend in chunks of queries. Each reads only the keys up to its end, which skips most of the masked triangle."""
    key, value, end, chunk_outputs = key.contiguous(), value.contiguous(), key.shape[2] - query.shape[2], []
    scale: float = scaling or query.shape[-1] ** -0.5
    for index, queries in enumerate(query.split(QUERY_CHUNK_SIZE, 2)):
        end += queries.shape[2]
        bias = (
            build_causal_bias(queries, end)
            if mask is None
            else mask[:, :, index * QUERY_CHUNK_SIZE : (index + 1) * QUERY_CHUNK_SIZE, :end]
        )
        chunk_outputs.append(
            eager_attention_forward(module, queries, key[:, :, :end], value[:, :, :end], bias, scale, dropout)[0]
        )
    return torch.cat(chunk_outputs, 1), None


add_attention(CHUNKED_ATTENTION, chunked_attention_forward, eager_mask)
