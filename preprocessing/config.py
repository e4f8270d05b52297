"""The part of a recipe that decides what text a run trains on."""

from dataclasses import dataclass
from typing import Literal

# The version of the reading and splitting rules. A stored run keeps its own, so that it gets the same tokens.
PREPARATION_VERSION = 3


@dataclass(frozen=True)
class DataConfig:
    # The fraction of the distinct text for validation, and again for test.
    held_out: float = 0.05
    # "random" lets duplicates fall on both sides of a split, as in published results on the names dataset.
    split: Literal["content", "random"] = "content"
    # Drop exact and near duplicates from the training text.
    drop_copies: bool = True
    # Shorter documents are left out.
    min_chars: int = 1
    # Longer documents are left out.
    max_chars: int | None = None
    # Reading stops at this many training tokens.
    max_tokens: int | None = None
    # Reading stops at this many training documents.
    max_documents: int | None = None
