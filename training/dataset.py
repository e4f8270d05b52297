"""Training batches. Each depends only on the seed and its step, so a run resumes without replaying data."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..modeling.loss import IGNORE_INDEX
from ..preprocessing.token_cache import TokenizedCorpus
from ..runtime.errors import UsageError
from .recipes import BatchConfig

Batch = dict[str, Tensor]


class StepBatchDataset(Dataset[Batch]):
    """Indexed by step. A batch has `input_ids` and `shift_labels`, each [rows, length], for all processes."""

    def __init__(self, corpus: TokenizedCorpus, recipe: BatchConfig, context: int, isolate: bool, seed: int) -> None:
        self.corpus = corpus
        self.seed = seed
        self.size = recipe.batch_size
        self.length = min(recipe.sequence_length or context, context)
        self.packed = recipe.packing
        self.isolate = isolate or recipe.isolate_documents
        self.order = lru_cache(maxsize=2)(self._order)
        if self.packed:
            self.rows = len(corpus.tokens) // self.length
            if not self.rows:
                raise UsageError(
                    f"The training text has {len(corpus.tokens)} tokens, under one block of {self.length}. "
                    "Give more text, or a smaller `set` sequence_length."
                )
        else:
            # The minimum shrinks with a context that is smaller than the recipe's.
            min_length = recipe.min_document_tokens * self.length // (recipe.sequence_length or self.length)
            self.documents = np.flatnonzero(np.diff(corpus.bounds) > min_length)
            self.rows = len(self.documents)
            if not self.rows:
                raise UsageError(f"No training document has {min_length} tokens; try `set` min_document_tokens=0")

    def count_epochs(self, steps: int) -> float:
        return steps * self.size / self.rows

    def _order(self, epoch: int) -> np.ndarray:
        """Return the blocks' start offsets, or the documents, in the order of one epoch."""
        generator = np.random.default_rng([self.seed, epoch])
        order = generator.permutation(self.rows)
        if not self.packed:
            return self.documents[order]
        # Later epochs cut the blocks elsewhere, so that text which repeats does so in a new context.
        return order * self.length + (generator.integers(self.length) if epoch else 0)

    def select_rows(self, step: int) -> np.ndarray:
        positions = range(step * self.size, (step + 1) * self.size)
        return np.array([self.order(position // self.rows)[position % self.rows] for position in positions])

    def __getitem__(self, index: int) -> Batch:
        selected = self.select_rows(index)
        if self.packed:
            starts = selected
            lengths = np.full(len(selected), self.length)
        else:
            starts = self.corpus.bounds[selected]
            lengths = np.minimum(self.corpus.bounds[selected + 1] - starts, self.length)
        columns = np.arange(lengths.max() + 1)
        # The stream is a ring: its first separator closes its last document.
        tokens = self.corpus.tokens[(starts[:, None] + columns) % len(self.corpus.tokens)].astype(np.int64)
        batch = {"input_ids": tokens[:, :-1], "shift_labels": tokens[:, 1:]}
        columns = columns[:-1]
        if not self.packed:
            attention_mask = columns < lengths[:, None]
            batch.update(
                attention_mask=attention_mask, shift_labels=np.where(attention_mask, tokens[:, 1:], IGNORE_INDEX)
            )
        elif self.isolate:
            document_starts = np.maximum.accumulate((tokens[:, :-1] == self.corpus.separator) * columns, axis=1)
            batch["position_ids"] = columns - document_starts
        return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in batch.items()}


class PrefetchingLoader(DataLoader[Batch]):
    """Gathers and pins the next batch on a thread while the host queues this one's work. A worker process would be
    killed by the Ctrl-C that should only end the run after its step."""

    def __iter__(self) -> Iterator[Batch]:  # pyright: ignore[reportIncompatibleMethodOverride]
        batches = super().__iter__()
        # A new thread would otherwise pin through the first GPU, whichever this process has.
        setup = partial(torch.cuda.set_device, torch.cuda.current_device()) if self.pin_memory else None
        with ThreadPoolExecutor(1, initializer=setup) as executor:
            pending = executor.submit(next, batches, None)
            while (batch := pending.result()) is not None:
                pending = executor.submit(next, batches, None)
                yield batch
