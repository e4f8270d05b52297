"""Confidence intervals: for arms over seeds, and for scores over documents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

CONFIDENCE = 0.95
RESAMPLES = 1000
# Fewer documents give no interval, and more are pooled into this many blocks.
MIN_DOCUMENTS = 5
MAX_BLOCKS = 2000
TOO_CLOSE = "too close to call"


@dataclass(frozen=True)
class PairedDifference:
    """A loss minus another loss, so below zero is better."""

    seeds: int
    mean: float | None
    low: float | None
    high: float | None
    wins: int
    # "better", "worse", "no detectable difference" or "no verdict".
    verdict: str


def compute_paired_difference(
    arm: Sequence[float | None], other: Sequence[float | None], comparisons: int = 1
) -> PairedDifference:
    """Compute a paired t interval, with a Bonferroni correction for `comparisons`.

    A loss of None is a diverged run. Omitting it would bias its arm, so there is then no verdict.
    """
    from scipy import stats

    differences = [
        loss - other_loss
        for loss, other_loss in zip(arm, other, strict=True)
        if loss is not None and other_loss is not None
    ]
    mean = fmean(differences) if differences else None
    wins = sum(difference < 0 for difference in differences)
    if mean is None or len(differences) < max(2, len(arm)):
        return PairedDifference(len(differences), mean, None, None, wins, "no verdict")
    quantile = float(stats.t.ppf(1 - (1 - CONFIDENCE) / comparisons / 2, len(differences) - 1))
    margin = quantile * stdev(differences) / math.sqrt(len(differences))
    verdict = "better" if mean + margin < 0 else "worse" if mean - margin > 0 else "no detectable difference"
    return PairedDifference(len(differences), mean, mean - margin, mean + margin, wins, verdict)


def compute_bootstrap_interval(bits: np.ndarray, sizes: np.ndarray) -> list[float] | None:
    """Compute a bootstrap interval for sum(bits) / sum(sizes), resampling documents."""
    if len(bits) < MIN_DOCUMENTS:
        return None
    edges = np.linspace(0, len(bits), min(len(bits), MAX_BLOCKS), endpoint=False).astype(int)
    bits = np.add.reduceat(bits, edges)
    sizes = np.add.reduceat(sizes, edges)
    resample_indices = np.random.default_rng(0).integers(len(bits), size=(RESAMPLES, len(bits)))
    tail = (1 - CONFIDENCE) / 2
    return np.quantile(bits[resample_indices].sum(1) / sizes[resample_indices].sum(1), [tail, 1 - tail]).tolist()


def compare_paired_scores(bits: np.ndarray, other_bits: np.ndarray, sizes: np.ndarray) -> str:
    """Return a verdict from per-document losses. With too few documents for an interval, compare the totals."""
    low, high = compute_bootstrap_interval(bits - other_bits, sizes) or [(bits - other_bits).sum()] * 2
    return "better" if high < 0 else "worse" if low > 0 else TOO_CLOSE
