"""Fitting the bigram by counting."""

import time

import numpy as np
import torch
from transformers import PreTrainedModel

from ..modeling.bigram import BigramForCausalLM
from ..preprocessing.token_cache import TokenizedCorpus
from ..records.schema import TrainingStats
from ..runtime.device import describe_device


def fit_by_counting(model: PreTrainedModel, corpus: TokenizedCorpus) -> TrainingStats:
    assert isinstance(model, BigramForCausalLM), "prepare_training checks the model type"
    start_time = time.perf_counter()
    size = model.config.vocab_size
    tokens = corpus.tokens
    counts = np.zeros(size * size, np.int64)
    for start in range(0, len(tokens), 2**24):
        indices = np.arange(start, min(start + 2**24, len(tokens)))
        pairs = tokens[indices].astype(np.int64) * size + tokens[(indices + 1) % len(tokens)]
        counts += np.bincount(pairs, minlength=len(counts))
    model.fit_counts(torch.from_numpy(counts).view(size, size))
    seconds = time.perf_counter() - start_time
    hardware = describe_device(torch.device("cpu"))
    return TrainingStats(tokens=len(tokens), seconds=seconds, hardware=hardware)
