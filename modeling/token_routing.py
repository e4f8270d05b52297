"""Depth chosen token by token, after Mixture-of-Recursions (Bae et al., 2025).

Every recursion step attends to the keys and values of the first, so a token that has exited needs no further
computation or cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ..configuration.mor import MoRConfig
from .forward_context import Step
from .layers import Attention, Block, PositionEmbeddings
from .linear import Linear


class TokenRouter(nn.Module):
    """Predicts, from a token's hidden state, its probability of continuing to each further recursion step."""

    def __init__(self, config: MoRConfig) -> None:
        super().__init__()
        self.classifier = Linear(config.hidden_size, config.max_depth - 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        width = hidden_states.shape[-1]
        # The scale keeps one AdamW step from flipping every token's choice at once.
        return (self.classifier(F.layer_norm(hidden_states, (width,))).float() * width**-0.5).sigmoid()


class SharedKVAttention(Attention):
    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
        key: Tensor | None,
        value: Tensor | None,
        indices: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Attend, reusing the first recursion step's `key` and `value` if they are given.

        `hidden_states` may then be one flat row of the tokens that fill `indices` [batch, queries].
        """
        query = self.heads(self.q_proj(hidden_states), self.q_norm, rotary)
        if key is None or value is None:
            key, value = self.project_keys_and_values(hidden_states, rotary, cache, slot)
        if indices is not None:
            query = query.new_zeros(*indices.shape, *query.shape[2:]).index_put((indices,), query[0])
        attn_output, weights = self.attend(query, key, value, mask)
        return self.output(attn_output if indices is None else attn_output[indices][None]), weights, key, value


class SharedKVDecoderLayer(Block):
    """A block that returns its keys and values, and can reuse them in a later recursion step."""

    attention_class = SharedKVAttention

    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        rotary: PositionEmbeddings | None,
        cache: Cache | None,
        slot: int,
        key: Tensor | None = None,
        value: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        states = self.attention_input(hidden_states)
        update, weights, *key_value = self.self_attn(states, mask, rotary, cache, slot, key, value, indices)
        return self.feed_forward(hidden_states + update), weights, key_value[0], key_value[1]


def run_recursion_step(
    block: nn.Module, hidden_states: Tensor, active: Tensor, key: Tensor, value: Tensor, step: Step
) -> Tensor:
    """Return `hidden_states` after a recursion step by the `active` [batch, length] tokens.

    Other positions are undefined.
    """
    # Attention weights need a row for every token.
    if step.has_fixed_shapes or step.attentions is not None or active.all():
        hidden_states, weights, _, _ = block(hidden_states, step.mask, step.rotary, None, 0, key, value)
        step.collect(hidden_states, weights)
        return hidden_states
    # Attention alone needs rows: in each, the active tokens come last and in order.
    columns = active.byte().argsort(dim=1, stable=True)[:, -int(active.sum(1).max()) :]
    if step.mask is None:
        mask = (torch.arange(key.shape[2], device=hidden_states.device) <= step.index[columns][..., None])[:, None]
    else:
        mask = step.mask.take_along_dim(columns[:, None, :, None], 2)
    rotary = step.rotary and tuple(table.expand(*step.shape, 1, -1)[active][None] for table in step.rotary)
    states = block(hidden_states[active][None], mask, rotary, None, 0, key, value, active.gather(1, columns))[0]
    hidden_states = hidden_states.index_put((active,), states[0])
    step.collect(hidden_states, None)
    return hidden_states


def recurse_by_token(block: nn.Module, router: nn.Module, hidden_states: Tensor, step: Step, slot: int) -> Tensor:
    hidden_states, weights, key, value = block(hidden_states, step.mask, step.rotary, step.cache, slot)
    step.collect(hidden_states, weights)
    active = step.real
    depths = step.real.float()
    gates = []
    gate_count = max(step.config.max_depth, step.depth or 0) - 1
    for gate_index in range(gate_count):
        # A pass beyond the trained depth reuses the last gate.
        probability = router(hidden_states)[..., min(gate_index, step.config.max_depth - 2)]
        was_active = active
        active = active & (probability > 0.5 if step.depth is None else gate_index + 1 < step.depth)
        if step.wants_gates:
            gates.append(probability * was_active)
        # The value counts the recursion steps taken, and the gradient is that of the expected number.
        depths = depths + active + was_active * (probability - probability.detach())
        if not step.has_fixed_shapes and not active.any():
            break
        fraction = (probability * active).to(hidden_states.dtype)[..., None]
        hidden_states = hidden_states + fraction * (
            run_recursion_step(block, hidden_states, active, key, value, step) - hidden_states
        )
    if gates:  # Zero at the gates that a token never reached.
        step.gates = F.pad(torch.stack(gates, -1), (0, gate_count - len(gates)))
    step.depths = depths.detach().long()
    # A mean over the document so far, unlike one over the batch, does not depend on how batches are divided.
    depth_sums, token_counts = step.sum_within_documents(torch.stack([depths, torch.ones_like(depths)], -1)).unbind(-1)
    step.router_losses = (depth_sums / token_counts.clamp(min=1) - step.config.depth_budget) ** 2
    return hidden_states
