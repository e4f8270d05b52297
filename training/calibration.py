"""Fitting a copy head's gate and the model's temperature on validation text.

A model learns how far to trust its softmax on text that it has partly memorized, and on shorter rows than its context.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from ..evaluation.perplexity import EvalWindow, iterate_rolling_windows, tokenize_documents
from ..modeling.loss import IGNORE_INDEX

MAX_TOKENS = 8192
MAX_EVALUATIONS = 10
# Standard deviations of a normal prior on the changes, which keeps a short validation text from overfitting: the log of
# the final norm's scale, then the gate's two biases.
PRIOR_STDS = (0.1, 1.0, 2.0)


def iterate_first_windows(tokenizer: PreTrainedTokenizerFast, texts: list[str], length: int) -> Iterator[EvalWindow]:
    """Yield the documents' first windows, then their later ones, until there are MAX_TOKENS targets."""
    sequences = [sequence for group in tokenize_documents(tokenizer, texts, False) for sequence in group]
    ranked_windows = [
        (rank, window)
        for sequence in sequences
        for rank, window in enumerate(iterate_rolling_windows(sequence.input_ids, sequence.labels, length, 0))
    ]
    token_count = 0
    for _, window in sorted(ranked_windows, key=lambda pair: pair[0]):
        if token_count < MAX_TOKENS:
            token_count += len(window.labels)
            yield window


def calibrate_model(model: Any, tokenizer: PreTrainedTokenizerFast, texts: list[str]) -> None:
    """Fit three numbers to `texts`, and fold them into the final norm and the copy head's gate."""
    batches = []
    with torch.no_grad():
        for input_ids, labels, _ in iterate_first_windows(tokenizer, texts, model.config.max_position_embeddings):
            padded_labels = np.pad(labels, (len(input_ids) - len(labels), 0), constant_values=IGNORE_INDEX)
            rows = torch.from_numpy(np.stack([input_ids, padded_labels])).to(model.device, torch.long)
            hidden_states, step = model.model.run(rows[:1], use_cache=False)
            batches.append((hidden_states, step, rows[1:]))
    if not batches:
        return
    token_count = sum(int((targets != IGNORE_INDEX).sum()) for _, _, targets in batches)
    prior_stds = torch.tensor(PRIOR_STDS, device=model.device)
    standardized = torch.zeros_like(prior_stds, requires_grad=True)
    optimizer = torch.optim.LBFGS([standardized], max_eval=MAX_EVALUATIONS, line_search_fn="strong_wolfe")
    gate_bias = model.copy_head.gate.bias

    def compute_loss() -> float:
        optimizer.zero_grad()
        total = 0.0
        for hidden_states, step, targets in batches:
            changes = standardized * prior_stds
            scaled = hidden_states * changes[0].exp()
            weights = {"gate.bias": gate_bias.detach() + changes[1:]}
            votes = torch.func.functional_call(model.copy_head, weights, (scaled, step, slice(None)))
            penalty = standardized.square().sum() / 2 / len(batches)
            loss = (model.compute_summed_loss(scaled, votes, targets, step) + penalty) / token_count
            loss.backward(inputs=[standardized])
            total += loss.item()
        return total

    optimizer.step(compute_loss)
    with torch.no_grad():
        changes = (standardized * prior_stds).nan_to_num(0, 0, 0)
        for weight in model.model.norm.parameters():
            weight *= changes[0].exp()
        gate_bias += changes[1:]
