"""Initial weights with which a standard Transformer already copies from its context.

A head in the first block writes each token's predecessor beside it. A head in the second attends to positions whose
predecessor is the current token, and copies their token: an induction head (Olsson et al., 2022). Gradient descent
takes CPU minutes to find this pair, and then updates it like any other weights.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration.base import TransformerConfig
from ..modeling.layers import Attention
from .cooccurrence_init import EMBEDDING_INIT_STD

# The channels that identify a token, and the smallest hidden size and head size that can hold them.
MATCHED_CHANNELS = 16
MIN_HIDDEN_SIZE = 64
MIN_HEAD_DIM = 32
# Angular frequencies for a position table, in radians per token. They are all in phase only at one distance.
FREQUENCIES = (1.7, 0.9, 0.37, 0.13, 0.031)
# The amplitude of the position signal: sinusoids in a position table, or a constant that RoPE rotates.
SINUSOID_AMPLITUDE = 0.45
ROPE_SIGNAL_AMPLITUDE = 0.9
# Attention scores: for each frequency that is in phase, and for a token that matches.
FREQUENCY_SCORE = 4.0
MATCH_SCORE = 10.0
# How much of the copied token's embedding is added, and how much is left of the two heads' random weights.
COPY_GAIN = 0.5
RANDOM_WEIGHT_SCALE = 0.3


@dataclass(frozen=True)
class ChannelLayout:
    """The residual stream's last channels, which GDR's grades leave alone: [token … matched | previous | position]."""

    token: slice
    matched: slice
    previous: slice
    position: slice


def assign_channels(width: int, positional: int) -> ChannelLayout:
    end = width - positional - MATCHED_CHANNELS
    return ChannelLayout(
        slice(0, end),
        slice(end - MATCHED_CHANNELS, end),
        slice(end, end + MATCHED_CHANNELS),
        slice(end + MATCHED_CHANNELS, width),
    )


def attend_back_by_rotation(
    head: Attention, embeddings: Tensor, channels: ChannelLayout, config: TransformerConfig, theta: float
) -> float:
    """Set a previous-token head under RoPE: constant queries, and keys rotated by one position.

    Return the residual stream's RMS.
    """
    signs = torch.tensor([1.0, -1.0])
    size = config.head_size
    frequency_count = len(FREQUENCIES)
    embeddings[:, channels.position] = ROPE_SIGNAL_AMPLITUDE * signs
    rms = float(embeddings.square().mean().sqrt())
    projection = signs * math.sqrt(FREQUENCY_SCORE * math.sqrt(size)) * rms / ROPE_SIGNAL_AMPLITUDE / 2
    angles = theta ** -(torch.arange(frequency_count)[:, None] * 2 / size)
    head.q_proj.weight[:frequency_count, channels.position] = projection
    head.k_proj.weight[:frequency_count, channels.position] = projection * angles.cos()
    head.k_proj.weight[size // 2 : size // 2 + frequency_count, channels.position] = projection * angles.sin()
    return rms


def attend_back_by_table(
    head: Attention, embeddings: Tensor, channels: ChannelLayout, config: TransformerConfig, table: Tensor
) -> float:
    """Set a previous-token head under a position table, with queries shifted by one position.

    Return the stream's RMS.
    """
    frequencies = torch.tensor(FREQUENCIES)
    angles = torch.arange(len(table))[:, None] * frequencies
    table[:, channels.position] = SINUSOID_AMPLITUDE * torch.cat([angles.cos(), angles.sin()], 1)
    rms = math.sqrt(embeddings.square().mean() + table.square().mean())
    gain = math.sqrt(FREQUENCY_SCORE * math.sqrt(config.head_size)) * rms / SINUSOID_AMPLITUDE
    cos = frequencies.cos().diag()
    sin = frequencies.sin().diag()
    rows = 2 * len(frequencies)
    head.k_proj.weight[:rows, channels.position] = gain * torch.eye(rows)
    inverse_rotation = torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
    head.q_proj.weight[:rows, channels.position] = gain * inverse_rotation
    return rms


def route_channels(head: Attention, source: slice, target: slice, gain: float) -> None:
    """Make the first head add the `source` channels of what it attends to into the `target` channels."""
    count = source.stop - source.start
    head.v_proj.weight[:count, source] = head.o_proj.weight[target, :count] = math.sqrt(gain) * torch.eye(count)


@torch.no_grad()
def initialize_induction_heads(model: PreTrainedModel) -> None:
    """Set the two heads, after the embeddings are initialized.

    A model that is too small, or has QK normalization or an untied LM head, is skipped.
    """
    config = model.config
    heads = [module for module in model.modules() if isinstance(module, Attention)][:2]
    if not isinstance(config, TransformerConfig) or len(heads) < 2 or heads[0].q_norm is not None:
        return
    table: nn.Embedding | None = getattr(model.base_model, "embed_positions", None)
    size = config.head_size
    has_capacity = config.hidden_size >= MIN_HIDDEN_SIZE and config.head_size >= MIN_HEAD_DIM
    if not (has_capacity and config.tie_word_embeddings and (config.rope_theta or table is not None)):
        return
    first, second = heads
    embeddings = model.get_parameter("model.embed_tokens.weight")
    channels = assign_channels(config.hidden_size, 2 if config.rope_theta else 2 * len(FREQUENCIES))
    embeddings[:, channels.token.stop :] = 0
    for part in (channels.token, channels.matched):
        embeddings[:, part] = EMBEDDING_INIT_STD * F.layer_norm(embeddings[:, part], (part.stop - part.start,))
    for projection in (linear for head in heads for linear in (head.q_proj, head.k_proj, head.v_proj)):
        projection.weight[:size] *= RANDOM_WEIGHT_SCALE

    if table is not None and not config.rope_theta:
        rms = attend_back_by_table(first, embeddings, channels, config, table.weight)
        rows = torch.arange(MATCHED_CHANNELS)
    else:
        rms = attend_back_by_rotation(first, embeddings, channels, config, config.rope_theta or 0)
        # The pairs that RoPE rotates least, so that a match hardly depends on its distance.
        rows = torch.arange(size).view(2, -1)[:, -MATCHED_CHANNELS // 2 :].flatten()
    route_channels(first, channels.matched, channels.previous, rms)
    match = (
        math.sqrt(MATCH_SCORE * math.sqrt(size) / MATCHED_CHANNELS)
        * rms
        / EMBEDDING_INIT_STD
        * torch.eye(MATCHED_CHANNELS)
    )
    second.q_proj.weight[rows, channels.matched] = second.k_proj.weight[rows, channels.previous] = match
    copied = slice(max(0, channels.token.stop - size), channels.token.stop)
    route_channels(second, copied, copied, COPY_GAIN * rms)
