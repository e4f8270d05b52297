"""The bigram: a character's embedding is the row of logits for the next one."""

import torch
from torch import Tensor, nn

from ..configuration.bigram import BigramConfig
from .base import ZooModel
from .cache import remember
from .causal_lm import ZooForCausalLM
from .forward_context import Step


class BigramModel(ZooModel):
    config_class = BigramConfig

    def __init__(self, config: BigramConfig) -> None:
        super().__init__(config)
        self.post_init()

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        if step.cache is not None:
            remember(step.cache, 0, hidden_states[..., :1])  # Generation reads its progress from the cache's length.
        return hidden_states


class IdentityHead(nn.Identity):
    """An identity head that also exposes a matrix, for trainers that multiply by a head's weight
    instead of calling it.
    """

    bias = None

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.tables = [table]  # In a list, so that it is not saved a second time.

    @property
    def weight(self) -> Tensor:
        table = self.tables[0].weight
        return torch.eye(len(table), dtype=table.dtype, device=table.device)


class BigramForCausalLM(ZooForCausalLM):
    config_class = BigramConfig
    model_class = BigramModel

    def make_head(self) -> nn.Module:
        return IdentityHead(self.model.embed_tokens)

    def resize_token_embeddings(self, *args: object, **kwargs: object) -> nn.Embedding:
        raise ValueError("A bigram table is as wide as its alphabet and cannot be resized; train a new one")

    @torch.no_grad()
    def fit_counts(self, counts: Tensor) -> None:
        """Set the table from pair counts [previous, next], with add-one smoothing."""
        smoothed = counts.double() + 1
        self.model.embed_tokens.weight.copy_((smoothed / smoothed.sum(1, keepdim=True)).log())
