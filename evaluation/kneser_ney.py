"""The baseline that a trained model must beat: an interpolated modified Kneser-Ney 5-gram on the same tokens."""

from dataclasses import dataclass

import numpy as np

ORDER = 5
# Counting takes about a second and 100 MB per million tokens.
MAX_COUNTED_TOKENS = 10_000_000
TOKENS_PER_CHUNK = 2**16


def compute_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discount of each count, by Chen and Goodman's estimates from the counts of counts."""
    n1, n2, n3, n4 = np.bincount(np.minimum(counts, 5), minlength=5)[1:5].clip(min=1)
    y = n1 / (n1 + 2 * n2)
    by_count = np.array([0, 1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3])
    # Very little text can put an estimate out of range.
    return by_count.clip([0, 0.1, 0.1, 0.1], [0, 0.999, 2, 3]).astype(np.float32)[np.minimum(counts, 3)]


@dataclass
class NgramTable:
    """The distinct n-grams of one order. An n-gram's id is its index in `keys`."""

    # Sorted: (id of the first n - 1 tokens) * vocabulary size + last token id.
    keys: np.ndarray
    counts: np.ndarray

    def find(self, contexts: np.ndarray, tokens: np.ndarray, vocabulary: int) -> np.ndarray:
        """Return the id of each n-gram, or -1."""
        query_keys = contexts * vocabulary + tokens
        indices = np.searchsorted(self.keys, query_keys).clip(max=len(self.keys) - 1)
        return np.where((contexts >= 0) & (self.keys[indices] == query_keys), indices, -1)


class KneserNeyModel:
    def __init__(self, tokens: np.ndarray, vocabulary: int, separator: int) -> None:
        """Count the n-grams of `tokens`, which holds the training documents, each after `separator`."""
        stream = np.concatenate([tokens[:MAX_COUNTED_TOKENS], [separator]], dtype=np.int64)
        self.vocabulary = vocabulary
        self.counted_share = min(1.0, MAX_COUNTED_TOKENS / len(tokens))
        self.orders: list[NgramTable] = []
        # For each position, the id of the n-gram that ends there, and whether a document start truncates it.
        ngram_ids = np.zeros(len(stream), np.int64)
        is_truncated = np.zeros(len(stream), bool)
        for order in range(1, ORDER + 1):
            contexts = ngram_ids if order == 1 else np.roll(ngram_ids, 1)
            if order > 1:
                is_truncated = np.roll(is_truncated | (stream == separator) if order > 2 else is_truncated, 1)
                is_truncated[0] = True
            indices = np.flatnonzero(~is_truncated)
            keys = contexts[indices] * vocabulary + stream[indices]
            sort_order = np.argsort(keys)
            keys = keys[sort_order]
            indices = indices[sort_order]
            is_first = np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]
            if not is_first.any():
                break
            group_starts = np.flatnonzero(is_first)
            if self.orders:
                # Lower orders use continuation counts. An n-gram that only starts documents keeps its raw count.
                lower_order = self.orders[-1]
                continuation_counts = np.bincount(ngram_ids[indices[group_starts]], minlength=len(lower_order.keys))
                lower_order.counts = np.where(continuation_counts > 0, continuation_counts, lower_order.counts).astype(
                    np.int32
                )
            self.orders.append(NgramTable(keys[group_starts], np.diff(group_starts, append=len(keys)).astype(np.int32)))
            ngram_ids = np.full(len(stream), -1)
            ngram_ids[indices] = np.cumsum(is_first) - 1
        self.tables = [self.smooth(grams) for grams in self.orders]

    def smooth(self, grams: NgramTable) -> tuple[np.ndarray, np.ndarray]:
        """Return each n-gram's discounted probability, and each context's backoff weight."""
        contexts = grams.keys // self.vocabulary
        discounts = compute_discounts(grams.counts)
        totals = np.bincount(contexts, grams.counts)
        backoff_weights = np.where(totals > 0, np.bincount(contexts, discounts) / totals.clip(min=1), 1)
        return ((grams.counts - discounts) / totals[contexts]).astype(np.float32), np.append(backoff_weights, 1).astype(
            np.float32
        )

    def compute_token_nats(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        probabilities = np.full(len(tokens), 1 / self.vocabulary)
        contexts = np.zeros(len(tokens), np.int64)
        for grams, (discounted_probabilities, backoff_weights) in zip(self.orders, self.tables, strict=True):
            ngram_ids = grams.find(contexts, tokens, self.vocabulary)
            # The last entry of `backoff_weights` is 1, for a context that was never followed by anything.
            probabilities = (
                np.where(ngram_ids >= 0, discounted_probabilities[ngram_ids], 0)
                + backoff_weights[contexts.clip(max=len(backoff_weights) - 1)] * probabilities
            )
            contexts = np.roll(ngram_ids, 1)
            contexts[starts] = -1
        return -np.log(probabilities)

    def find_contexts(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each order, return the id (or -1) and the backoff weight of the context that ends at each token.

        `rows` is [batch, length], and the results are flat.
        """
        tokens = rows.ravel()
        context_ids = np.zeros(len(tokens), np.int64)
        contexts = []
        for order, (ngrams, (_, backoff_weights)) in enumerate(zip(self.orders, self.tables, strict=True)):
            contexts.append((context_ids, backoff_weights[context_ids.clip(max=len(backoff_weights) - 1)]))
            previous_ids = np.roll(context_ids, 1)
            if order:
                previous_ids[:: rows.shape[1]] = -1
            context_ids = ngrams.find(previous_ids, tokens, self.vocabulary)
        return contexts

    def predict(self, context: list[int]) -> np.ndarray:
        """Return the probability [vocabulary] of each token after `context`, which starts with the separator."""
        probabilities = np.full(self.vocabulary, 1 / self.vocabulary, np.float32)
        contexts = self.find_contexts(np.array([context[-ORDER:]]))
        for ngrams, (discounted_probabilities, _), (context_ids, backoff_weights) in zip(
            self.orders, self.tables, contexts, strict=True
        ):
            # An unseen context has a negative id, so its range of keys is empty.
            first_key = context_ids[-1] * self.vocabulary
            start, end = np.searchsorted(ngrams.keys, [first_key, first_key + self.vocabulary])
            probabilities *= backoff_weights[-1]
            probabilities[ngrams.keys[start:end] - first_key] += discounted_probabilities[start:end]
        return probabilities

    def nats(self, sequences: list[np.ndarray], is_target: np.ndarray | None = None) -> np.ndarray:
        """Return each sequence's summed loss after its first token. `is_target` masks the concatenated tokens."""
        tokens = sequences[0] if len(sequences) == 1 else np.concatenate(sequences)
        starts = np.cumsum([0, *map(len, sequences)])[:-1]
        totals = np.zeros(len(sequences))
        for chunk_start in range(0, len(tokens), TOKENS_PER_CHUNK):
            context_start = max(0, chunk_start - ORDER)
            end = min(chunk_start + TOKENS_PER_CHUNK, len(tokens))
            local_starts = starts[(starts >= context_start) & (starts < end)] - context_start
            losses = self.compute_token_nats(tokens[context_start:end].astype(np.int64), local_starts)
            losses[local_starts] = 0
            if is_target is not None:
                losses[~is_target[context_start:end]] = 0
            sequence_indices = np.searchsorted(starts, np.arange(chunk_start, end), "right") - 1
            totals += np.bincount(sequence_indices, losses[chunk_start - context_start :], len(totals))
        return totals
