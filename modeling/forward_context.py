"""What one forward call knows about its tokens: padding, positions, document starts, mask and cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.masking_utils import and_masks, create_causal_mask

from ..configuration.base import TransformerConfig
from .linear import needs_fixed_shapes


def compute_rotary_tables(config: TransformerConfig, positions: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return cosines and signed sines [batch, length, 1, head_dim].

    They are computed on each call, because `from_pretrained` would leave buffers uninitialized.
    """
    if not config.rope_theta:
        return None
    exponents = torch.arange(0, config.head_size, 2, device=positions.device, dtype=torch.float32) / config.head_size
    angles = positions[:, :, None, None] * config.rope_theta**-exponents
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def find_last_true_index(flags: Tensor) -> Tensor:
    """Return, at each index of the last axis, the latest index so far that is True, or -1.

    This avoids `cummax`, which ONNX lacks.
    """
    indices = torch.arange(flags.shape[-1], device=flags.device).expand_as(flags)
    ranks = flags.cumsum(-1)
    by_rank = F.pad(ranks, (0, 1)).scatter(-1, ranks * flags, indices)
    return torch.where(ranks > 0, by_rank.gather(-1, ranks), -1)


def has_restarts(positions: Tensor, real: Tensor) -> bool:
    """Return whether a document begins after a row's first real token."""
    return bool(((positions == 0) & real & (real.cumsum(1) > 1)).any())


class Step:
    """The forward context, which `transform` receives."""

    def __init__(
        self,
        config: Any,
        embeddings: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        slot: int = 0,
    ) -> None:
        self.config = config
        self.cache = cache
        self.shape = batch, length = embeddings.shape[:2]
        # Adding zero copies a static cache's counter, which moves as soon as a layer writes.
        self.past: Any = 0 if cache is None else cache.get_seq_length(slot) + 0
        self.index = torch.arange(length, device=embeddings.device) + self.past
        self.real = self._real_tokens(attention_mask)
        # A step with a prepared mask and a count on the device may be captured, and must read no tensor's value.
        prepared = attention_mask is not None and attention_mask.ndim == 4
        self.in_graph = torch.compiler.is_compiling() or (prepared and isinstance(self.past, Tensor))
        # Whether a model must do the same work whatever the tokens are.
        self.has_fixed_shapes = needs_fixed_shapes(embeddings)
        if position_ids is not None:
            self.positions = position_ids
        elif attention_mask is not None and attention_mask.ndim == 2:
            self.positions = (attention_mask.long().cumsum(1)[:, self.index] - 1).clamp(min=0)
        else:
            self.positions = self.index[None]

        # Whether each row is one unpadded run of tokens from its start, as in packed training.
        self.is_plain = cache is None and attention_mask is None and position_ids is None
        # Whether any of this call's tokens, or any position of the cache, may be padding.
        self.may_have_padding = attention_mask is not None or (cache is not None and cache.is_compileable)
        # In rows with several documents, the index at which each token's document begins [batch, length].
        self.document_starts: Tensor | None = None
        # Gives the tokens' ids [batch, length].
        self.token_ids: Callable[[], Tensor]
        self.depth: int | None = None
        self.wants_gates = False
        self.hidden_states: list[Tensor] | None = None
        self.attentions: list[Tensor] | None = None
        # A routed model fills these, each [batch, length].
        self.depths: Tensor | None = None
        self.router_losses: Tensor | None = None
        # Its router's probabilities [batch, length, choices], if they are requested.
        self.gates: Tensor | None = None

        if config.has_attention:
            self.rotary = compute_rotary_tables(config, self.positions)
            self.mask: Any = None
            rules = []
            if position_ids is not None and length > 1 and self._has_multiple_documents():
                column = self.latest_start()
                self.document_starts = torch.where(column < 0, 0, column + self.past)
                rules.append(self._same_document(self.document_starts))
            window = getattr(config, "attention_window", None)
            if window and (not isinstance(self.past, int) or self.past + length > window):
                rules.append(lambda row, head, query, key: key > query - window)
            # One new token may attend to all of a growing cache, and a fused kernel is causal by itself.
            sees_all = length == 1 and cache is not None and not cache.is_compileable
            is_fused = cache is None and config._attn_implementation not in (None, "eager", "flex_attention")
            if rules or attention_mask is not None or not (sees_all or is_fused):
                rule = and_masks(*rules) if rules else None
                self.mask = create_causal_mask(
                    config, embeddings, attention_mask, cache, and_mask_function=rule, layer_idx=slot
                )
                if prepared and rules and window:
                    self.mask = self._within(window, self.mask)

    def _within(self, window: int, mask: Tensor) -> Tensor:
        """Apply the sliding window to a prepared mask, which Transformers passes on unchanged."""
        outside_window = torch.arange(mask.shape[-1], device=mask.device) <= self.index[:, None] - window
        return mask.masked_fill(outside_window, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)

    def _real_tokens(self, mask: Tensor | None) -> Tensor:
        if mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.index.device)
        if mask.ndim == 2:
            return mask[:, self.index].bool()
        # In a prepared mask, padding is what may not attend to itself.
        diagonal = mask[:, 0, self.index - self.past, self.index].expand(self.shape)
        return diagonal if diagonal.dtype == torch.bool else diagonal == 0

    @property
    def starts(self) -> Tensor:
        """True where a document begins: at a real token whose position is zero."""
        return (self.positions == 0) & self.real

    def latest_start(self) -> Tensor:
        """For each token, the column of this call where its document began; -1 if it began earlier."""
        return find_last_true_index(self.starts)

    def _has_multiple_documents(self) -> bool:
        if getattr(self.config, "one_document_a_row", False):  # Set by the ONNX exporter.
            return False
        return self.has_fixed_shapes or has_restarts(self.positions, self.real)

    def _same_document(self, starts: Tensor) -> Callable[..., Tensor]:
        # Transformers honors position resets only without a mask and a cache; this holds with both.
        past = self.past
        return lambda row, head, query, key: key >= starts[row, query - past]

    def sum_within_documents(self, values: Tensor, carried: Tensor | None = None) -> Tensor:
        """Return cumulative sums [batch, length, size] that skip padding and restart with each document."""
        values = values * self.real[..., None]
        totals = values.cumsum(1)
        start = self.latest_start()[..., None]
        before_start = (totals - values).gather(1, start.clamp(min=0).expand_as(totals))
        return totals + torch.where(start >= 0, -before_start, 0.0 if carried is None else carried)

    def mean_router_loss(self) -> Tensor:
        assert self.router_losses is not None
        return (self.router_losses * self.real).sum() / self.real.sum().clamp(min=1)

    def run(self, block: nn.Module, hidden_states: Tensor, slot: int) -> Tensor:
        """Apply a Transformer block, with its keys and values in cache layer `slot`."""
        hidden_states, weights = block(hidden_states, self.mask, self.rotary, self.cache, slot)
        self.collect(hidden_states, weights)
        return hidden_states

    def collect(self, hidden_states: Tensor, weights: Tensor | None) -> None:
        """Record a block's hidden states and attention weights, if the caller asked for them."""
        if self.hidden_states is not None:
            self.hidden_states.append(hidden_states)
        if self.attentions is not None and weights is not None:
            self.attentions.append(weights)
