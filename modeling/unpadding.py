"""Shared by the character models that look back a fixed distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import remember
from .forward_context import Step, find_last_true_index


class UnpaddedTokens:
    """The real tokens of a batch and of its cached past as one flat list, so that padding reaches no layer."""

    def __init__(self, embeddings: Tensor, step: Step) -> None:
        real = step.real
        starts = step.starts
        self.new = step.index
        if step.cache is not None:
            stored = remember(step.cache, 0, torch.cat([embeddings, real[..., None], starts[..., None]], -1))
            embeddings = stored[..., :-2]
            real = stored[..., -2].bool()
            starts = stored[..., -1].bool()
        self.real = real
        self.states = embeddings[real]
        if torch.compiler.is_exporting():  # It cannot count the tokens, and BatchNorm asks whether there are any.
            torch._check(self.states.shape[0] > 0)
        first = (starts | (real.cumsum(1) == 1))[real]
        # How many tokens of the same item come before each one.
        self.offsets = torch.arange(first.shape[0], device=first.device) - find_last_true_index(first)

    def get_previous(self, states: Tensor, distance: int) -> Tensor:
        """Return each token's state from `distance` tokens back, with zeros before its item."""
        return F.pad(states, (0, 0, distance, 0))[: states.shape[0]] * (self.offsets >= distance)[:, None]

    def to_batch(self, states: Tensor) -> Tensor:
        batch = states.new_zeros(*self.real.shape, states.shape[-1])
        return batch.index_put((self.real,), states)[:, self.new]
