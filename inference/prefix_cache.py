"""A cached context, from which several continuations are decoded together and then discarded."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from .batch import DecodeBatch, ModelRunner, merge_batches

# The cache has room for the context to grow by this many tokens.
SPARE_TOKENS = 128
# New context is decoded one token at a time, so more than this is faster to prefill with all of the old.
MAX_APPENDED_TOKENS = 8
Continuation = tuple[int, ...]


class PrefixCache:
    """Holds one context in `row_count` rows, each followed by its own continuation."""

    def __init__(self, model: PreTrainedModel, row_count: int, max_continuation: int) -> None:
        self.runner = ModelRunner(model)
        self.row_count = row_count
        self.max_continuation = max_continuation
        self.token_ids: list[int] = []
        self.max_context = 0
        # None for a model whose state cannot be rolled back. It reads the whole context each time.
        self.batch: DecodeBatch | None = None
        self.continuations: list[Continuation] = []
        # Each layer's attributes at the end of the context. A layer only appends to its tensors or replaces them, so
        # restoring these rolls it back.
        self.saved_attributes: list[dict[str, Any]] = []

    @property
    def layers(self) -> list[Any]:
        return self.batch.cache.layers if self.batch and self.batch.cache is not None else []

    def roll_back(self) -> None:
        assert self.batch is not None
        for layer, attributes in zip(self.layers, self.saved_attributes, strict=True):
            vars(layer).update(attributes)
        self.batch.lengths = [len(self.token_ids)] * self.row_count
        self.continuations = [()] * self.row_count

    def decode_rows(self, rows: list[Continuation]) -> Tensor:
        """Append `rows` to the cache's rows, and return the last logits [row_count, vocab_size]."""
        assert self.batch is not None
        outputs = [self.runner.decode(self.batch, list(column)) for column in zip(*rows, strict=True)]
        return outputs[-1].logits[:, -1]

    def set_context(self, token_ids: list[int]) -> Tensor:
        """Return the log-probabilities [vocab_size] of the token after `token_ids`."""
        new_ids = tuple(token_ids[len(self.token_ids) :])
        is_extension = token_ids[: len(self.token_ids)] == self.token_ids and 0 < len(new_ids) <= MAX_APPENDED_TOKENS
        if self.batch and is_extension and len(token_ids) <= self.max_context:
            self.roll_back()
            logits = self.decode_rows([new_ids] * self.row_count)
        else:
            batch, prediction = self.runner.prefill([token_ids])
            logits = prediction.logits[:, -1]
            self.max_context = len(token_ids) + SPARE_TOKENS
            rows = [0] * self.row_count
            self.batch = (
                merge_batches([(batch, rows)], SPARE_TOKENS + self.max_continuation) if batch.can_merge else None
            )
        self.token_ids = token_ids
        self.saved_attributes = [dict(vars(layer)) for layer in self.layers]
        self.continuations = [()] * self.row_count
        return logits[0].log_softmax(-1)

    def predict(self, continuations: list[Continuation]) -> Tensor:
        """Return the log-probabilities [continuations, vocab_size] after each of `continuations`, of one length."""
        if self.batch is None:
            prompts = [[*self.token_ids, *continuation] for continuation in continuations]
            return self.runner.prefill(prompts)[1].logits[:, -1].log_softmax(-1)
        rows = continuations + continuations[:1] * (self.row_count - len(continuations))
        cached = self.continuations
        if all(row[:-1] in cached for row in rows):
            # As in a beam search, each row continues an earlier one. Only the positions after the context differ.
            parents = [cached.index(row[:-1]) for row in rows]
            start = len(self.token_ids)
            for layer in self.layers:
                for states in (layer.keys, layer.values) if layer.get_seq_length() > start else ():
                    states[:, :, start:] = states[:, :, start:][parents]
            new_tokens = [row[-1:] for row in rows]
        else:
            self.roll_back()
            new_tokens = rows
        self.continuations = []  # After a failure, the next call must roll back.
        logits = self.decode_rows(new_tokens)
        self.continuations = rows
        return logits[: len(continuations)].log_softmax(-1)
