"""What a saved model was trained on, from its directory or, for an export, from this machine's token cache."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ..preprocessing.contamination import ShingleSketch, read_sketch
from ..preprocessing.token_cache import TokenizedCorpus, find_corpus
from ..records.run_record import RunRecord, read_record
from ..records.weights_digest import read_verified_record
from ..runtime.errors import UsageError
from .novelty import ITEMS_FILE, hash_items
from .onnx.constants import is_export


def get_data_fingerprints(record: RunRecord) -> list[str] | None:
    """Return the fingerprint of every corpus that the model and its ancestors trained on, or None if one is unknown."""
    ancestor_fingerprints = [] if record.kind == "trained" else record.ancestor_fingerprints
    if record.data is None or ancestor_fingerprints is None:
        return None
    return [*ancestor_fingerprints, record.data.fingerprint]


def read_data_fingerprints(model_directory: Path) -> list[str] | None:
    """Return `get_data_fingerprints` of the directory's record, if that describes the directory's weights."""
    with suppress(UsageError):
        return get_data_fingerprints(read_verified_record(model_directory))
    return None


def find_training_corpora(record: RunRecord) -> list[TokenizedCorpus] | None:
    """Return the corpora of `get_data_fingerprints`, or None unless the token cache holds them all."""
    fingerprints = get_data_fingerprints(record) or []
    corpora = [corpus for fingerprint in fingerprints if (corpus := find_corpus(fingerprint))]
    return corpora if corpora and len(corpora) == len(fingerprints) else None


def find_export_corpora(model_directory: Path) -> list[TokenizedCorpus] | None:
    with suppress(UsageError):
        record = read_record(model_directory)
        if record.about.exported_from or is_export(model_directory):
            return find_training_corpora(record)
    return None


def load_training_sketch(model_directory: Path) -> ShingleSketch | None:
    if sketch := read_sketch(model_directory):
        return sketch
    for corpus in find_export_corpora(model_directory) or []:
        sketch = corpus.sketch() if sketch is None else sketch.union(corpus.sketch())
    return sketch


def compute_item_keys(corpora: list[TokenizedCorpus]) -> np.ndarray:
    return np.unique(np.concatenate([hash_items(corpus.tokens, corpus.bounds) for corpus in corpora]))


def load_item_keys(model_directory: Path) -> np.ndarray | None:
    """Return the hashes of a list model's training items, or None if they are unknown."""
    if (model_directory / ITEMS_FILE).is_file():
        return np.load(model_directory / ITEMS_FILE)
    corpora = find_export_corpora(model_directory)
    return compute_item_keys(corpora) if corpora else None
