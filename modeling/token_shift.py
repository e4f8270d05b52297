"""Reading the few tokens just before each one, through padding, packed documents and the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from .cache import remember
from .forward_context import Step, find_last_true_index


class TokenShift:
    def __init__(self, step: Step, reach: int, slot: int) -> None:
        """Locate each token's predecessors. The token ids and the padding mask are kept in cache layer `slot`."""
        self.reach = reach
        # For each distance: the column of each token's predecessor, and whether it has one in its document. Each is
        # [batch, length, 1]. In plain rows there is no need for either.
        self.columns: list[Tensor] | None = None
        self.exists: list[Tensor] = []
        tokens = torch.stack([step.token_ids().float(), step.real.float()], -1)  # [batch, length, 2]
        if not step.is_plain:
            tokens = tokens if step.cache is None else remember(step.cache, slot, tokens)
            self.find_predecessors(tokens[..., 1].bool(), step)
        self.previous_ids = self.read(tokens[..., :1])[0][..., 0].long()

    def find_predecessors(self, real: Tensor, step: Step) -> None:
        before = F.pad(find_last_true_index(real), (1, 0), value=-1)  # [batch, past + length + 1]
        column = step.index.expand(step.shape)
        self.columns = []
        exists = step.real
        for distance in range(1, self.reach + 1):
            column = before.gather(1, column)
            exists = exists & (column >= 0) & (step.positions >= distance)
            column = column.clamp(min=0)
            self.columns.append(column[..., None])
            self.exists.append(exists[..., None])

    def read(self, states: Tensor) -> list[Tensor]:
        if self.columns is None:
            padded = F.pad(states, (0, 0, self.reach, 0))
            return [padded[:, self.reach - distance : -distance] for distance in range(1, self.reach + 1)]
        return [
            states.gather(1, column.expand(-1, -1, states.shape[-1])) * exists
            for column, exists in zip(self.columns, self.exists, strict=True)
        ]

    def get_previous(self, states: Tensor, cache: Cache | None, slot: int) -> list[Tensor]:
        """Return `states` [batch, length, size] shifted by one token, two tokens and so on.

        Positions before the start of a document are zero.
        """
        return self.read(states if cache is None else remember(cache, slot, states))
