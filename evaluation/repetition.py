"""How much generated text repeats itself, as the Hindi and Nepali GPTs' authors measure it."""

from collections.abc import Hashable, Sequence
from statistics import fmean

Tokens = Sequence[Hashable]


def list_ngrams(tokens: Tokens, n: int) -> list[tuple[Hashable, ...]]:
    return [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]


def compute_repetition_metrics(samples: Sequence[Tokens]) -> dict[str, float]:
    """Compute repetition-4, averaged over samples, and distinct-n, pooled.

    A metric with nothing to count is omitted.
    """
    metrics = {}
    if fourgrams := [grams for sample in samples if (grams := list_ngrams(sample, 4))]:
        metrics["repetition_4"] = fmean(1 - len(set(grams)) / len(grams) for grams in fourgrams)
    for n in (1, 2):
        if pooled := [gram for sample in samples for gram in list_ngrams(sample, n)]:
            metrics[f"distinct_{n}"] = len(set(pooled)) / len(pooled)
    return metrics
