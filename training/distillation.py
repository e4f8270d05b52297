"""The student's loss: cross-entropy against the distributions of its teachers and of a 5-gram."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..evaluation.kneser_ney import KneserNeyModel
from ..modeling.loss import IGNORE_INDEX
from ..preprocessing.token_cache import TokenizedCorpus
from .checkpoints import StateDict
from .dataset import Batch

# The 5-gram's weight in the targets. Past this many tokens of text, it falls with their fourth root.
MAX_NGRAM_WEIGHT = 0.2
MAX_NGRAM_WEIGHT_TOKENS = 20_000


class NgramTeacher:
    """A 5-gram's whole distribution at each position, computed on `device`."""

    def __init__(self, ngram: KneserNeyModel, device: torch.device) -> None:
        self.ngram = ngram
        self.device = device
        self.keys = [torch.from_numpy(table.keys).to(device) for table in ngram.orders]
        self.discounted_probs = [torch.from_numpy(probs).to(device) for probs, _ in ngram.tables]

    def predict(self, input_ids: np.ndarray) -> Tensor:
        """Return the next-token probabilities [batch, length, vocabulary] after `input_ids` [batch, length]."""
        vocabulary = self.ngram.vocabulary
        probs = torch.zeros(input_ids.size, vocabulary, device=self.device)
        # The product of the higher orders' backoff weights [tokens].
        scales = torch.ones(input_ids.size, device=self.device)
        for order, (context_ids, backoff_weights) in reversed([*enumerate(self.ngram.find_contexts(input_ids))]):
            keys = self.keys[order]
            if order == 0:
                probs[:, keys] += scales[:, None] * self.discounted_probs[order]
            else:
                first_keys = torch.from_numpy(context_ids * vocabulary).to(self.device)
                starts = torch.searchsorted(keys, first_keys)
                counts = torch.searchsorted(keys, first_keys + vocabulary) - starts
                rows = torch.repeat_interleave(counts)
                entries = torch.arange(len(rows), device=self.device) + (starts + counts - counts.cumsum(0))[rows]
                probs[rows, keys[entries] % vocabulary] += scales[rows] * self.discounted_probs[order][entries]
            scales = scales * torch.from_numpy(backoff_weights).to(self.device)
        return probs.add_(scales[:, None] / vocabulary).view(*input_ids.shape, vocabulary)


class TeacherEnsemble:
    """Copies of `model` with each of `teacher_weights`, and a 5-gram of `corpus`."""

    def __init__(self, model: PreTrainedModel, teacher_weights: list[StateDict], corpus: TokenizedCorpus) -> None:
        self.models = [copy.deepcopy(model).eval().requires_grad_(False) for _ in teacher_weights]
        for teacher, weights in zip(self.models, teacher_weights, strict=True):
            teacher.load_state_dict(weights, strict=False)
        ngram = KneserNeyModel(corpus.tokens, model.config.vocab_size, corpus.separator)
        self.ngram = NgramTeacher(ngram, model.device)
        self.ngram_weight = MAX_NGRAM_WEIGHT * min(1.0, MAX_NGRAM_WEIGHT_TOKENS / len(corpus.tokens)) ** 0.25

    def compute_summed_loss(self, student: nn.Module, batch: Batch, step: int) -> Tensor:
        """Return the loss against one teacher. Its mean over steps is the loss against the teachers' mean."""
        inputs = {name: value for name, value in batch.items() if name != "shift_labels"}
        with torch.no_grad():
            teacher = self.models[step % len(self.models)]
            targets = teacher(**inputs, use_cache=False).logits.softmax(-1, dtype=torch.float32)
            targets.lerp_(self.ngram.predict(batch["input_ids"].cpu().numpy()), self.ngram_weight)
            targets *= (batch["shift_labels"] != IGNORE_INDEX)[..., None]
        logits = student(**inputs, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(0, 1), reduction="sum")
