"""Sprint, designed for quality per second of training. Lookup tables add capacity for almost no FLOPs."""

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.cache_utils import Cache

from ..configuration.sprint import SprintConfig
from .base import ZooModel
from .cache import remember
from .causal_lm import ZooForCausalLM
from .classification import ZooForSequenceClassification, ZooForTokenClassification
from .forward_context import Step
from .layers import Attention, Block, Dropout, PositionEmbeddings, make_norm
from .linear import Linear, get_compute_dtype
from .token_shift import TokenShift

# Stored models' tables are laid out by this hash, so it may not change.
PAIR_FACTOR = 1_000_003
PAIR_PRIME = 2_147_483_647
PAIR_GAIN = 0.1
VALUE_GAIN = 1.5
VALUE_INIT_STD = 0.3


class CausalDepthwiseConv(nn.Module):
    """A causal convolution of each channel over the last few tokens, which starts as the identity."""

    def __init__(self, config: SprintConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.token_mixing, config.hidden_size))

    def forward(self, states: Tensor, lookback: TokenShift, cache: Cache | None, slot: int) -> Tensor:
        current_weight, *previous_weights = self.weight.to(states.dtype)
        mixed = states * (1 + current_weight)
        for previous, weight in zip(lookback.get_previous(states, cache, slot), previous_weights, strict=True):
            mixed = torch.addcmul(mixed, previous, weight)
        return mixed


class LearnedScale(nn.Module):
    def __init__(self, first: float) -> None:
        super().__init__()
        self.first = first
        self.weight = nn.Parameter(torch.full((1,), first))


class SprintAttention(Attention):
    def __init__(self, config: SprintConfig) -> None:
        super().__init__(config)
        self.head_gate = (
            Linear(config.hidden_size, config.num_attention_heads, False, 0.0) if config.head_gates else None
        )
        self.value_gain = LearnedScale(VALUE_GAIN) if config.value_embeddings else None

    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
        values: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        added = None if self.value_gain is None or values is None else values * self.value_gain.weight
        query = self.heads(self.q_proj(hidden_states), self.q_norm, rotary)
        attn_output, weights = self.attend(
            query, *self.project_keys_and_values(hidden_states, rotary, cache, slot, added), mask
        )
        if self.head_gate is not None:
            attn_output = attn_output * (2 * self.head_gate(hidden_states).sigmoid())[..., None]
        return self.output(attn_output), weights


class SprintDecoderLayer(Block):
    attention_class = SprintAttention

    def __init__(self, config: SprintConfig) -> None:
        super().__init__(config)
        self.slot_stride = config.num_hidden_layers
        self.pair_gain = LearnedScale(PAIR_GAIN) if config.pair_embeddings else None
        self.attention_mixing, self.mlp_mixing = (
            CausalDepthwiseConv(config) if config.token_mixing else None for _ in range(2)
        )

    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
        lookback: TokenShift | None,
        pairs: Tensor | None,
        values: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.pair_gain is not None and pairs is not None:
            hidden_states = torch.addcmul(hidden_states, pairs, self.pair_gain.weight)
        states = self.attention_input(hidden_states)
        if self.attention_mixing is not None:
            states = self.attention_mixing(states, lookback, cache, slot + self.slot_stride)
        update, weights = self.self_attn(states, mask, rotary, cache, slot, values)
        hidden_states = hidden_states + update
        states = self.post_attention_layernorm(hidden_states).to(get_compute_dtype(hidden_states))
        if self.mlp_mixing is not None:
            states = self.mlp_mixing(states, lookback, cache, slot + 2 * self.slot_stride)
        return hidden_states + self.mlp(states), weights


class SprintModel(ZooModel):
    config_class = SprintConfig

    def __init__(self, config: SprintConfig) -> None:
        super().__init__(config)
        value_width = config.key_value_heads * config.head_size
        self.embed_pairs = nn.Embedding(config.pair_embeddings, config.hidden_size) if config.pair_embeddings else None
        self.embed_values = nn.Embedding(config.value_embeddings, value_width) if config.value_embeddings else None
        self.dropout = Dropout(config.embedding_dropout)
        self.pair_dropout = Dropout(config.pair_dropout)
        self.layers = nn.ModuleList(SprintDecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = make_norm(config)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, LearnedScale):
            init.constant_(module.weight, module.first)
        elif isinstance(module, CausalDepthwiseConv) or (
            module is self.embed_pairs and isinstance(module, nn.Embedding)
        ):
            init.zeros_(module.weight)
        elif module is self.embed_values and isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=VALUE_INIT_STD)
        else:
            super()._init_weights(module)

    def expand_prefix_cache(self, cache: Cache) -> None:
        """Extend a prefix cache, which has no tokens for the token shift to read."""
        keys: Tensor = cache.layers[0].keys  # pyright: ignore[reportAttributeAccessIssue, reportAssignmentType]
        batch, _, length, _ = keys.shape
        last = self.config.cache_slots - 1
        for slot in range(self.config.num_hidden_layers, last):
            remember(cache, slot, keys.new_zeros(batch, length, self.config.hidden_size))
        remember(cache, last, keys.new_zeros(batch, length, 2).float())

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        config = self.config
        lookback = None
        pairs = None
        values = None
        if config.lookback:
            lookback = TokenShift(step, config.lookback, config.cache_slots - 1)
        if self.embed_pairs is not None and lookback is not None:
            keys = lookback.previous_ids * PAIR_FACTOR + step.token_ids()
            pairs = self.embed_pairs(keys % PAIR_PRIME * PAIR_FACTOR % PAIR_PRIME % config.pair_embeddings)
            if self.training and self.pair_dropout.p:
                pairs = pairs * self.pair_dropout(pairs.new_ones(*step.shape, 1))
        if self.embed_values is not None:
            # A token that was added to the vocabulary shares a row.
            values = self.embed_values(step.token_ids() % config.value_embeddings)
        hidden_states = self.dropout(hidden_states)
        for slot, block in enumerate(self.layers):
            hidden_states, weights = block(
                hidden_states, step.mask, step.rotary, step.cache, slot, lookback, pairs, values
            )
            step.collect(hidden_states, weights)
        return self.norm(hidden_states)


class SprintForCausalLM(ZooForCausalLM):
    config_class = SprintConfig
    model_class = SprintModel


class SprintForSequenceClassification(ZooForSequenceClassification):
    config_class = SprintConfig
    model_class = SprintModel


class SprintForTokenClassification(ZooForTokenClassification):
    config_class = SprintConfig
    model_class = SprintModel
