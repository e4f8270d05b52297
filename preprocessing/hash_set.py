"""Sets of 64-bit hashes, with vectorized membership tests."""

import numpy as np

MAX_HASH = 2**64 - 1


def sort_unique(values: np.ndarray) -> np.ndarray:
    """Return the sorted unique values. Sorting is several times as fast as `np.unique`'s hashing."""
    ordered = np.sort(values)
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])] if len(ordered) else ordered


def isin_sorted(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values


class FrozenHashSet:
    """An immutable set of hashes. A bitmap rejects most queries before the binary search."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.ordered = sort_unique(hashes)
        bits = min(25, (16 * len(self.ordered) + 1).bit_length())
        self.shift = np.uint64(64 - bits)
        self.flags = np.zeros(2**bits, bool)
        self.flags[self.ordered >> self.shift] = True

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        matches = self.flags.take((hashes >> self.shift).view(np.int64))
        matches[matches] = isin_sorted(hashes[matches], self.ordered)
        return matches


class SampledHashSet:
    """Holds every hash added up to `limit`, which halves whenever there are more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.limit = MAX_HASH
        # Sorted, each less than half as long as the one before, so that adding stays cheap.
        self.runs: list[np.ndarray] = []

    def tracks(self, hashes: np.ndarray) -> np.ndarray:
        return hashes <= np.uint64(self.limit)

    def add(self, hashes: np.ndarray) -> np.ndarray:
        """Add hashes in order, and return a mask of those that were already present."""
        indices = np.flatnonzero(self.tracks(hashes))
        repeated = np.zeros(len(hashes), bool)
        if not len(indices):
            return repeated
        indices = indices[np.argsort(hashes[indices])]
        ordered = hashes[indices]
        group_starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        values = ordered[group_starts]
        first_indices = np.minimum.reduceat(indices, group_starts)
        is_new = np.ones(len(values), bool)
        for run in self.runs:
            is_new &= ~isin_sorted(values, run)
        repeated[indices] = True
        repeated[first_indices[is_new]] = False
        self.store(values[is_new])
        return repeated

    def store(self, run: np.ndarray) -> None:
        while self.runs and len(self.runs[-1]) <= 2 * len(run):
            run = np.concatenate([self.runs.pop(), run])
            run.sort()
        self.runs.append(run)
        while sum(map(len, self.runs)) > self.capacity:
            self.limit //= 2
            self.runs = [stored_run[self.tracks(stored_run)] for stored_run in self.runs]

    def hashes(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *self.runs])
