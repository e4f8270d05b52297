"""The 5-gram, interpolated with n-gram caches of the document so far."""

import math
from collections import Counter

import numpy as np
from slmzoo.evaluation.kneser_ney import KneserNeyModel
from slmzoo.evaluation.perplexity import tokenize_documents
from slmzoo.preprocessing.token_cache import TokenizedCorpus

CACHE_ORDERS = 4
EM_ITERATIONS = 50


def compute_components(
    ngram: KneserNeyModel, corpus: TokenizedCorpus, texts: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's probability under the 5-gram and each cache, and how many of the caches know its context."""
    probabilities = []
    known_counts = []
    for group in tokenize_documents(corpus.load_tokenizer(), texts, False):
        for sequence in group:
            token_ids = sequence.input_ids.tolist()
            counted = np.exp(-ngram.compute_token_nats(sequence.input_ids.astype(np.int64), np.array([0])))
            context_counts: Counter[tuple[int, ...]] = Counter()
            ngram_counts: Counter[tuple[int, ...]] = Counter()
            for index in range(1, len(token_ids)):
                contexts = [tuple(token_ids[index - length : index]) for length in range(min(CACHE_ORDERS, index))]
                ngrams = [(*context, token_ids[index]) for context in contexts]
                cached = [
                    ngram_counts[entry] / context_counts[entry[:-1]] for entry in ngrams if context_counts[entry[:-1]]
                ]
                probabilities.append([counted[index], *cached, *[0] * (CACHE_ORDERS - len(cached))])
                known_counts.append(len(cached))
                context_counts.update(contexts)
                ngram_counts.update(ngrams)
    return np.array(probabilities), np.array(known_counts)


def measure_cached_ngram_bits(corpus: TokenizedCorpus, validation: list[str], test: list[str]) -> float:
    """Return the bits per byte on `test`. Each number of known caches has its own weights, fitted on `validation`."""
    ngram = KneserNeyModel(corpus.tokens, len(corpus.load_tokenizer()), corpus.separator)
    probabilities, known_counts = compute_components(ngram, corpus, validation)
    weights = np.tril(np.ones((CACHE_ORDERS + 1, CACHE_ORDERS + 1)))
    for _ in range(EM_ITERATIONS):
        posteriors = probabilities * weights[known_counts]
        weights = np.tril(np.full_like(weights, 0.1))
        np.add.at(weights, known_counts, posteriors / posteriors.sum(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
    probabilities, known_counts = compute_components(ngram, corpus, test)
    nats = -np.log((probabilities * weights[known_counts]).sum(1)).sum()
    return nats / math.log(2) / sum(len(text.encode()) for text in test)
