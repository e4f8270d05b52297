"""Mixture of Recursion, made causal: a position's depth depends only on its document so far."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache

from ..configuration.mor import MoRConfig
from .base import ZooModel
from .cache import copy_prefix_to_layers, recall, remember
from .causal_lm import ZooForCausalLM
from .classification import ZooForSequenceClassification, ZooForTokenClassification
from .forward_context import Step
from .layers import Block, Dropout, make_blocks, make_norm
from .linear import Linear
from .token_routing import SharedKVDecoderLayer, TokenRouter, recurse_by_token


class LengthRouter(nn.Module):
    def __init__(self, config: MoRConfig) -> None:
        super().__init__()
        self.pooler = Linear(config.hidden_size, config.hidden_size)
        self.dense = Linear(config.hidden_size, config.hidden_size // 2)
        self.dropout = Dropout(config.router_dropout)
        self.classifier = Linear(config.hidden_size // 2, len(config.recursion_depths))

    def forward(self, mean: Tensor) -> Tensor:
        return self.classifier(self.dropout(F.gelu(self.dense(self.pooler(mean).tanh()))))


class MoRModel(ZooModel):
    config_class = MoRConfig

    def __init__(self, config: MoRConfig) -> None:
        super().__init__(config)
        self.layers = make_blocks(config)
        self.router = TokenRouter(config) if config.routing == "token" else LengthRouter(config)
        self.recursion_layer = SharedKVDecoderLayer(config) if config.routing == "token" else Block(config)
        self.norm = make_norm(config)
        self.router_slot = config.num_hidden_layers + config.max_depth
        self.post_init()

    def expand_prefix_cache(self, cache: Cache) -> None:
        if self.config.routing == "token":
            return super().expand_prefix_cache(cache)
        copy_prefix_to_layers(cache, len(self.layers) - 1, range(len(self.layers), self.router_slot))
        keys: Tensor = cache.layers[0].keys  # pyright: ignore[reportAttributeAccessIssue, reportAssignmentType]
        batch, _, length, _ = keys.shape
        zero_states = keys.new_zeros(batch, length, self.config.hidden_size)
        # The prefix adds nothing to the router's totals, and every recursion step has its keys already.
        positions_and_mask = (
            torch.stack([torch.arange(length), torch.ones(length)], -1).to(keys.device).expand(batch, -1, -1)
        )
        remember(cache, self.router_slot, torch.cat([F.pad(zero_states.float(), (0, 1)), positions_and_mask], -1))
        for slot in range(self.router_slot + 1, self.config.cache_slots):
            remember(cache, slot, zero_states)

    def route(self, hidden_states: Tensor, step: Step) -> tuple[Tensor, Tensor | None]:
        """Return each position's depth, and the [position, is real] pairs of all cached tokens."""
        carried = recall(step.cache, self.router_slot, step.past)
        # The extra channel of ones counts the tokens.
        totals = step.sum_within_documents(
            F.pad(hidden_states.float(), (0, 1), value=1.0), None if carried is None else carried[..., :-2]
        )
        history = None
        if step.cache is not None:
            positions_and_mask = torch.stack([step.positions.expand(step.shape).float(), step.real.float()], -1)
            history = remember(step.cache, self.router_slot, torch.cat([totals, positions_and_mask], -1))[..., -2:]

        length = totals[..., -1].detach()  # [batch, length]
        scores = self.router((totals[..., :-1] / length.clamp(min=1)[..., None]).to(hidden_states.dtype)).float()
        if step.wants_gates:
            step.gates = scores.softmax(-1)
        min_length, max_length = self.config.length_thresholds
        length_class = (length >= min_length).long() + (length > max_length).long()
        step.router_losses = F.cross_entropy(scores.mT, length_class, reduction="none")
        short, medium, long = self.config.recursion_depths if step.depth is None else [step.depth] * 3
        choice = scores.argmax(-1)
        return torch.where(choice == 0, short, torch.where(choice == 1, medium, long)) * step.real, history

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        for slot, block in enumerate(self.layers):
            hidden_states = step.run(block, hidden_states, slot)
        if self.config.routing == "token":
            return self.norm(recurse_by_token(self.recursion_layer, self.router, hidden_states, step, len(self.layers)))
        depths, history = self.route(hidden_states, step)
        step.depths = depths

        # A recursion step runs only if some position is routed to it. With fixed shapes, all of them run.
        cache = step.cache
        length = hidden_states.shape[1]
        slots = [*range(len(self.layers), self.router_slot), *self.config.get_extra_slots(step.depth)]
        is_deeper = len(slots) > self.config.max_depth
        fixed = step.has_fixed_shapes or is_deeper or (cache is not None and cache.is_compileable)
        result = previous_outputs = hidden_states
        for depth_index, slot in enumerate(slots if fixed else slots[: max(1, int(depths.max()))]):
            if cache is None or history is None or fixed:
                hidden_states = step.run(self.recursion_layer, hidden_states, slot)
            else:
                cached_length = cache.get_seq_length(slot)
                layer_step = step
                if cached_length < step.past:
                    # Earlier tokens skipped this recursion step; run it for them too, to fill in their keys.
                    hidden_states = previous_outputs[:, cached_length:]
                    positions, real = history.long().unbind(-1)
                    layer_step = Step(self.config, hidden_states, real, positions[:, cached_length:], cache, slot)
                hidden_states = layer_step.run(self.recursion_layer, hidden_states, slot)
                if depth_index + 1 < len(slots):
                    previous_outputs = remember(cache, self.router_slot + 1 + depth_index, hidden_states)
                hidden_states = hidden_states[:, -length:]
            result = torch.where((depths == depth_index + 1)[..., None], hidden_states, result)
        return self.norm(result)


class MoRForCausalLM(ZooForCausalLM):
    config_class = MoRConfig
    model_class = MoRModel

    def to_stock(self) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
        raise ValueError("No stock class lets a router choose the depth at each position, so no export would be exact")


class MoRForSequenceClassification(ZooForSequenceClassification):
    config_class = MoRConfig
    model_class = MoRModel


class MoRForTokenClassification(ZooForTokenClassification):
    config_class = MoRConfig
    model_class = MoRModel
