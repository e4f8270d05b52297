"""Whether a sampled item was in the training list.

The directory keeps hashes of the items, which are never uploaded.
"""

from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

ITEMS_FILE = "training_items.npy"


def hash_item(ids: np.ndarray | list[int]) -> int:
    return xxh3_64_intdigest(np.asarray(ids, "<u4").tobytes())


def hash_items(tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    tokens = np.asarray(tokens)
    return np.unique(np.fromiter((hash_item(tokens[start + 1 : end]) for start, end in pairwise(bounds)), np.uint64))


def find_new_items(items: list[list[int]], keys: np.ndarray) -> list[bool]:
    return (~np.isin(np.array([hash_item(ids) for ids in items], np.uint64), keys)).tolist()
