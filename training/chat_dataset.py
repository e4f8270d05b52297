"""Batches of whole conversations, packed several to a row with no attention between them."""

from bisect import bisect_left, insort
from functools import lru_cache

import numpy as np
import torch

from ..modeling.loss import IGNORE_INDEX
from ..preprocessing.token_cache import TokenizedCorpus
from ..runtime.errors import UsageError
from ..runtime.formatting import format_count
from ..runtime.logging_utils import log_info
from .dataset import Batch, StepBatchDataset
from .recipes import BatchConfig

# Attention is quadratic in the row length, so that is the longest conversation's, rounded up to a multiple of this.
LENGTH_MULTIPLE = 128


def pack_best_fit(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Pack by Best Fit Decreasing, and return the item indices of each row."""
    rows: list[list[int]] = []
    # The rows with each remaining capacity, and those capacities in order.
    by_capacity: dict[int, list[int]] = {}
    capacities: list[int] = []
    for item in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[item])
        if (index := bisect_left(capacities, length)) == len(capacities):
            row = len(rows)
            remaining = capacity
            rows.append([])
        else:
            row = by_capacity[capacities[index]].pop()
            remaining = capacities[index]
            if not by_capacity[remaining]:
                del by_capacity[capacities.pop(index)]
        rows[row].append(item)
        if remaining - length not in by_capacity:
            insort(capacities, remaining - length)
        by_capacity.setdefault(remaining - length, []).append(row)
    return rows


class PackedChatDataset(StepBatchDataset):
    def __init__(self, corpus: TokenizedCorpus, recipe: BatchConfig, context: int, seed: int) -> None:
        assert corpus.is_target is not None
        self.corpus = corpus
        self.is_target = corpus.is_target
        self.seed = seed
        self.size = recipe.batch_size
        self.packed = self.isolate = recipe.packing
        targets = np.flatnonzero(self.is_target)
        starts = corpus.bounds[:-1]
        target_offsets = np.searchsorted(targets, corpus.bounds)
        has_reply = target_offsets[:-1] < target_offsets[1:]
        self.starts = starts[has_reply]
        # Tokens after the last reply are not in the loss.
        required_lengths = targets[target_offsets[1:][has_reply] - 1] - self.starts
        max_length = int(required_lengths.max(initial=1))
        self.length = min(recipe.sequence_length or context, context, max_length + -max_length % LENGTH_MULTIPLE)
        fits = targets[target_offsets[:-1][has_reply]] - self.starts <= self.length
        # Conversations that lose some of their replies' text, or all of it.
        self.cut = int((required_lengths > self.length).sum())
        self.report(int((~has_reply).sum()), int((~fits).sum()), int(fits.sum()))
        self.starts = self.starts[fits]
        self.lengths = np.minimum(required_lengths, self.length)[fits]
        order = np.random.default_rng(seed).permutation(len(self.starts))
        rows = (
            pack_best_fit(self.lengths[order], self.length) if self.packed else [[index] for index in range(len(order))]
        )
        self.members = [order[row] for row in rows]
        self.rows = len(rows)
        self.order = lru_cache(maxsize=2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(self.rows))

    def report(self, unanswered: int, too_long: int, retained: int) -> None:
        if unanswered:
            log_info(f"Left out {format_count(unanswered, 'conversation')} with no reply from the assistant")
        if self.cut:
            log_info(
                f"Cut the replies of {format_count(self.cut, 'conversation')} at {self.length:,} tokens; "
                f"{too_long:,} had none left. Up to the model's context, `set` sequence_length gives more room."
            )
        if not retained:
            raise UsageError(f"No conversation has a reply from the assistant within its first {self.length:,} tokens")

    def __getitem__(self, index: int) -> Batch:
        indices = range(index * self.size, (index + 1) * self.size)
        rows = [self.members[self.order(position // self.rows)[position % self.rows]] for position in indices]
        width = self.length if self.packed else int(self.lengths[np.concatenate(rows)].max())
        ids, labels, positions = (np.full((self.size, width), fill, np.int64) for fill in (0, IGNORE_INDEX, 0))
        for row, members in enumerate(rows):
            column = 0
            for start, length in zip(self.starts[members], self.lengths[members], strict=True):
                position = (row, slice(column, column + length))
                target_slice = slice(start + 1, start + length + 1)
                ids[position] = self.corpus.tokens[start : start + length]
                positions[position] = np.arange(length)
                labels[position] = np.where(
                    self.is_target[target_slice], self.corpus.tokens[target_slice].astype(np.int64), IGNORE_INDEX
                )
                column += length
            positions[row, column:] = np.arange(width - column)  # The padding is a document of its own.
        # Padding on the right needs no mask, since nothing that is learned comes after it.
        batch = {"input_ids": ids, "shift_labels": labels} | ({"position_ids": positions} if self.packed else {})
        return {name: torch.from_numpy(array) for name, array in batch.items()}
