"""The parts of a Transformer block, written once for every architecture."""

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..configuration.base import TransformerConfig
from .linear import Linear, get_compute_dtype

# Cosines and signed sines, each [batch, length, 1, head].
PositionEmbeddings = tuple[Tensor, Tensor]


def apply_dropout(input: Tensor, fraction: float) -> Tensor:
    if not fraction:
        return input
    if input.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(input, fraction)
    # torch's CPU generator makes one draw at a time, so each 64-bit draw decides four elements here.
    words = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: input.numel()].view(input.shape)
    dropped = min(round(fraction * 2**16), 2**16 - 1)
    keep = torch.ge(draws, dropped - 2**15, out=draws).to(input.dtype)
    return (input * keep).mul_(2**16 / (2**16 - dropped))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p) if self.training else input


def make_norm(config: TransformerConfig) -> nn.Module:
    """Build a normalization layer.

    Args:
        config: Its `rms_norm` chooses RMSNorm or LayerNorm.

    Returns:
        The layer, over `hidden_size` channels.
    """
    return (nn.RMSNorm if config.rms_norm else nn.LayerNorm)(config.hidden_size, eps=config.norm_eps)


def make_residual_projection(config: TransformerConfig, inputs: int) -> Linear:
    scale = (2 * config.num_hidden_layers) ** -0.5 if config.scaled_residual_init else 1.0
    return Linear(inputs, config.hidden_size, config.linear_bias, config.initializer_range * scale)


def apply_rotary_pos_emb(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the half-split rotary embedding. `sin` carries the sign of the swapped halves."""
    return torch.addcmul(states * cos.to(states.dtype), states.roll(states.shape[-1] // 2, -1), sin.to(states.dtype))


def eager_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **_: object,
) -> tuple[Tensor, Tensor]:
    batch, heads, length, size = query.shape  # Keys and values: [batch, key heads, keys, size]
    # Query heads that share a key head become extra rows, which spares copying keys and values.
    grouped = (batch, key.shape[1], -1)
    scores = ((query * scaling).reshape(*grouped, size) @ key.contiguous().mT).view(batch, heads, length, -1)
    if mask is not None:
        # Half the range, so that a row of padding stays finite after the sum.
        scores = scores + mask.to(scores.dtype).clamp(min=torch.finfo(scores.dtype).min / 2)
    weights = apply_dropout(scores.softmax(-1), dropout).to(value.dtype)
    attn_output = weights.view(*grouped, key.shape[2]) @ value
    return attn_output.view(batch, heads, length, size).transpose(1, 2), weights


class Attention(nn.Module):
    is_causal = True
    # An exporter may put a fused operator here.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = staticmethod(apply_rotary_pos_emb)

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.head_dim = config.head_size
        self.num_key_value_groups = config.num_attention_heads // config.key_value_heads
        width = config.hidden_size
        shared_width = config.key_value_heads * config.head_size
        self.q_proj = Linear(width, width, config.linear_bias)
        self.k_proj = Linear(width, shared_width, config.linear_bias)
        self.v_proj = Linear(width, shared_width, config.linear_bias)
        self.o_proj = make_residual_projection(config, width)
        normed = getattr(config, "qk_norm", False)
        self.q_norm, self.k_norm = (nn.LayerNorm(self.head_dim, bias=False) if normed else None for _ in range(2))
        self.dropout = Dropout(config.attention_dropout)
        self.output_dropout = Dropout(config.attention_output_dropout)

    def heads(self, states: Tensor, norm: nn.Module | None, rotary: PositionEmbeddings | None) -> Tensor:
        """Reshape a projection's output to [batch, length, heads, head_dim]."""
        states = states.view(*states.shape[:2], -1, self.head_dim)
        if norm is not None:
            states = norm(states).to(states.dtype)
        return states if rotary is None else self.rotate(states, *rotary)

    def project_keys_and_values(
        self,
        hidden_states: Tensor,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
        added: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return keys and values [batch, key heads, past + length, head_dim].

        `added` is added to the projected values.
        """
        key = self.heads(self.k_proj(hidden_states), self.k_norm, rotary).transpose(1, 2)
        value = self.v_proj(hidden_states)
        value = self.heads(value if added is None else value + added.to(value.dtype), None, None).transpose(1, 2)
        return (key, value) if cache is None else cache.update(key, value, slot)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the output, shaped like `query`, and eager attention's weights [batch, heads, length, keys]."""
        function = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation or "eager", eager_attention_forward
        )
        options = {"scaling": self.head_dim**-0.5, "dropout": self.dropout.p if self.training else 0.0}
        return function(self, query.transpose(1, 2), key, value, mask, **options)

    def output(self, attn_output: Tensor) -> Tensor:
        projected = self.o_proj(attn_output.flatten(2))  # [batch, length, width]
        return self.output_dropout(projected) if self.training else projected

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
    ) -> tuple[Tensor, Tensor | None]:
        query = self.heads(self.q_proj(hidden_states), self.q_norm, rotary)
        attn_output, weights = self.attend(
            query, *self.project_keys_and_values(hidden_states, rotary, cache, slot), mask
        )
        return self.output(attn_output), weights


class MLP(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        shape = (config.hidden_size, config.intermediate_size, config.linear_bias)
        self.gate_proj = Linear(*shape) if config.gated_mlp else None
        self.up_proj = Linear(*shape)
        self.down_proj = make_residual_projection(config, config.intermediate_size)
        self.act_fn = ACT2FN[config.hidden_act]
        self.dropout = Dropout(config.activation_dropout)
        self.output_dropout = Dropout(config.mlp_dropout)

    def forward(self, hidden_states: Tensor) -> Tensor:
        inner = self.up_proj(hidden_states)
        inner = self.act_fn(inner) if self.gate_proj is None else self.act_fn(self.gate_proj(hidden_states)) * inner
        # Skip the dropout modules in eval mode: their call overhead matters when decoding one token.
        return self.output_dropout(self.down_proj(self.dropout(inner))) if self.training else self.down_proj(inner)


class Block(GradientCheckpointingLayer):
    attention_class: ClassVar[type[Attention]] = Attention

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.input_layernorm = make_norm(config)
        self.self_attn = self.attention_class(config)
        self.post_attention_layernorm = make_norm(config)
        self.mlp = MLP(config)

    def attention_input(self, hidden_states: Tensor) -> Tensor:
        # Autocast would make and keep one copy of the input for each projection.
        return self.input_layernorm(hidden_states).to(get_compute_dtype(hidden_states))

    def feed_forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states + self.mlp(
            self.post_attention_layernorm(hidden_states).to(get_compute_dtype(hidden_states))
        )

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the new hidden states [batch, length, hidden_size], and the attention weights if there are any."""
        update, weights = self.self_attn(self.attention_input(hidden_states), mask, rotary, cache, slot)
        return self.feed_forward(hidden_states + update), weights


def make_blocks(config: TransformerConfig) -> nn.ModuleList:
    """Build a stack of Transformer blocks.

    Args:
        config: The model's config.

    Returns:
        `num_hidden_layers` blocks.
    """
    return nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
