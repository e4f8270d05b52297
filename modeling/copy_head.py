"""A continuous cache (Grave et al., 2017) that is trained with the model.

Each earlier position votes for the token that followed it, weighted by how similar its final hidden state is to the
current one. The votes are mixed with the softmax over the vocabulary.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configuration.base import ZooConfig
from .cache import remember
from .forward_context import Step, find_last_true_index
from .linear import Linear
from .loss import TINY

# The largest factor on the cosine similarity. An untrained head uses half of it.
MAX_SHARPNESS = 24.0


class CopyVotes(NamedTuple):
    # Unnormalized weights [batch, queries, keys], on a scale on which the vocabulary's softmax has weight 1.
    weights: Tensor
    # The token that each key votes for [batch, keys].
    token_ids: Tensor

    def select(self, queries: slice | Tensor) -> "CopyVotes":
        return CopyVotes(self.weights[:, queries], self.token_ids)

    def mix(self, logits: Tensor) -> Tensor:
        """Return the mixture's log-probabilities [batch, queries, vocab_size]."""
        probs = logits.softmax(-1, dtype=torch.float32)
        token_ids = self.token_ids[:, None].expand_as(self.weights)
        mixed = probs.scatter_add(-1, token_ids, self.weights)
        log_total = self.weights.sum(-1, keepdim=True).log1p()
        return (mixed.clamp(min=TINY).log() - log_total).to(logits.dtype)

    def sum_for_targets(self, targets: Tensor) -> Tensor:
        """Return the weight of the votes for each of `targets`, both [batch, queries]."""
        return torch.where(self.token_ids[:, None] == targets[..., None], self.weights, 0).sum(-1)


def find_successors(is_real: Tensor) -> Tensor:
    """Return the index of the next real token after each real one [batch, keys], or the key count if there is none."""
    key_count = is_real.shape[1]
    predecessors = F.pad(find_last_true_index(is_real), (1, 0), value=-1)[:, :-1]
    indices = torch.arange(key_count, device=is_real.device).expand_as(is_real)
    # Padding, and a token without a predecessor, write to an extra first column.
    successors = F.pad(torch.full_like(predecessors, key_count), (1, 0))
    return successors.scatter(1, (predecessors + 1) * is_real, indices)[:, 1:]


class CopyHead(nn.Module):
    def __init__(self, config: ZooConfig) -> None:
        super().__init__()
        self.slot = config.cache_slots
        self.state_proj = Linear(config.hidden_size, config.hidden_size, bias=False, init_std=0.0)
        # For each query: the sharpness of the similarity, and the log weight of a vote from an identical state.
        self.gate = Linear(config.hidden_size, 2, bias=True, init_std=0.0)

    def forward(self, hidden_states: Tensor, step: Step, selected: slice | Tensor) -> CopyVotes:
        """Return the votes at the `selected` positions of `hidden_states` [batch, length, hidden_size]."""
        keys = F.normalize((hidden_states + self.state_proj(hidden_states)).float(), dim=-1)
        gate = self.gate(hidden_states[:, selected]).float()
        sharpness = MAX_SHARPNESS * gate[..., :1].sigmoid()
        queries = keys[:, selected] * sharpness
        token_ids = step.token_ids()
        is_real = step.real
        if step.cache is not None:
            states = torch.cat([keys, token_ids[..., None].float(), is_real[..., None].float()], -1)
            history = remember(step.cache, self.slot, states)
            keys = history[..., :-2]
            token_ids = history[..., -2].long()
            is_real = history[..., -1]

        scores = queries @ keys.mT + (gate[..., 1:] - sharpness)  # [batch, queries, keys]
        query_indices = step.index[selected, None]
        key_indices = torch.arange(keys.shape[1], device=keys.device)
        if step.may_have_padding:
            successors = find_successors(is_real.bool())
            is_visible = successors[:, None] <= query_indices
            next_ids = token_ids.gather(1, successors.clamp(max=keys.shape[1] - 1))
        else:
            is_visible = key_indices < query_indices
            next_ids = token_ids.roll(-1, 1)
        if step.document_starts is not None:
            is_visible = is_visible & (key_indices >= step.document_starts[:, selected, None])
        return CopyVotes(scores.exp() * is_visible, next_ids)
