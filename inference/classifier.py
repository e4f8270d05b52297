"""Loading and running a sequence classifier, in torch or in ONNX Runtime."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerFast

from ..runtime.device import get_device
from ..runtime.errors import UsageError
from ..runtime.state_isolation import preserve_rng_state
from .capabilities import get_context_length
from .loading import ModelName, is_classifier, load_model, load_tokenizer, move_to_device, translate_load_errors
from .onnx import require_onnx_runtime
from .onnx.constants import is_export

BATCH_TOKENS = 4096
# Only this much of a text is tokenized, for each token of the context.
MAX_CHARS_PER_TOKEN = 100


class Prediction(NamedTuple):
    label: str
    # The probability of `label`.
    score: float
    # The probability of every label, the likeliest first.
    scores: dict[str, float]


def encode_for_classifier(tokenizer: PreTrainedTokenizerFast, texts: Sequence[str], max_length: int) -> list[list[int]]:
    """Tokenize as the text-classification pipeline does, keeping the start of a text that is too long."""
    beginnings = [text[: MAX_CHARS_PER_TOKEN * max_length].encode(errors="replace").decode() for text in texts]
    sequences: Any = tokenizer(beginnings, truncation=True, max_length=max_length)["input_ids"]
    for number, (text, token_ids) in enumerate(zip(texts, sequences, strict=True), 1):
        if not text.strip() or not token_ids:
            raise UsageError(f"Text {number} is empty, so it cannot be classified")
    return sequences


def pad_sequences(sequences: Sequence[list[int]], pad_token_id: int) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask`. The padding is on the right, where it moves no position."""
    lengths = torch.tensor([len(token_ids) for token_ids in sequences])
    rows = [torch.tensor(token_ids) for token_ids in sequences]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_token_id)
    return {"input_ids": input_ids, "attention_mask": (torch.arange(input_ids.shape[1]) < lengths[:, None]).long()}


@dataclass
class Classifier:
    tokenizer: PreTrainedTokenizerFast
    labels: list[str]
    max_length: int
    # None if the model cannot find the end of a padded row, and so takes one text at a time.
    pad_token_id: int | None
    # Maps `input_ids` and `attention_mask` to logits [batch, labels].
    compute_logits: Callable[[dict[str, Tensor]], Tensor]
    # Calling a tokenizer changes its truncation settings.
    tokenizer_lock: threading.Lock = field(default_factory=threading.Lock)

    def compute_logprobs(self, texts: Sequence[str]) -> np.ndarray:
        """Return the log-probabilities [texts, labels]."""
        with self.tokenizer_lock:
            sequences = encode_for_classifier(self.tokenizer, texts, self.max_length)
        logprobs = np.zeros((len(texts), len(self.labels)))
        order = sorted(range(len(texts)), key=lambda index: -len(sequences[index]))
        start = 0
        while start < len(order):
            size = 1 if self.pad_token_id is None else max(1, BATCH_TOKENS // len(sequences[order[start]]))
            indices = order[start : start + size]
            logits = self.compute_logits(pad_sequences([sequences[index] for index in indices], self.pad_token_id or 0))
            logprobs[indices] = logits.float().log_softmax(-1).cpu().numpy()
            start += size
        return logprobs

    def classify(self, texts: Sequence[str]) -> list[Prediction]:
        predictions = []
        for probabilities in np.exp(self.compute_logprobs(texts)) if texts else []:
            scores = {self.labels[index]: float(probabilities[index]) for index in np.argsort(-probabilities)}
            predictions.append(Prediction(*next(iter(scores.items())), scores))
        return predictions


def get_labels(id2label: dict[Any, str]) -> list[str]:
    return [str(label) for _, label in sorted(id2label.items(), key=lambda entry: int(entry[0]))]


def wrap_classifier(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> Classifier:
    @torch.no_grad()
    def compute_logits(batch: dict[str, Tensor]) -> Tensor:
        return model(**{name: value.to(model.device) for name, value in batch.items()}).logits

    config = model.config
    max_length = min(get_context_length(config), tokenizer.model_max_length)
    return Classifier(tokenizer, get_labels(config.id2label or {}), max_length, config.pad_token_id, compute_logits)


def load_classifier_model(name: ModelName, trust_remote_code: bool = False) -> PreTrainedModel:
    """Load a sequence classifier in fp32 on the CPU."""
    if is_export(name) or not is_classifier(name):
        load_model(name, trust_remote_code)  # Raises if there is no model at all.
        raise UsageError(
            f"{name} is a language model. `slmzoo finetune` with `task` classify makes a classifier of it."
        )
    with translate_load_errors(os.fspath(name), "a classifier"), preserve_rng_state():
        loaded: Any = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    model, report = loaded
    if report["missing_keys"]:
        raise UsageError(f"{name} lacks weights that its model needs: {', '.join(sorted(report['missing_keys'])[:5])}")
    if model.config.problem_type not in (None, "single_label_classification") or model.config.num_labels < 2:
        raise UsageError(f"{name} does not choose one of several labels. Run it with transformers.pipeline.")
    return model


def load_model_or_classifier(name: ModelName, trust_remote_code: bool = False) -> PreTrainedModel:
    return (load_classifier_model if is_classifier(name) else load_model)(name, trust_remote_code)


def load_classifier(name: ModelName, trust_remote_code: bool = False, int8: bool = False) -> Classifier:
    """Load a sequence classifier from a directory, a Hub id or an ONNX export."""
    if not (is_export(name) and is_classifier(name)):
        model = load_classifier_model(name, trust_remote_code)
        if int8:
            raise UsageError("For a classifier, `int8` needs its ONNX export, which `slmzoo export` writes")
        return wrap_classifier(move_to_device(model, get_device()), load_tokenizer(name, trust_remote_code))
    require_onnx_runtime()
    from .onnx.model import choose_graph
    from .onnx.session import open_runtime

    runtime = open_runtime(choose_graph(Path(name), int8)[0])
    settings = json.loads(Path(name, "config.json").read_bytes())

    def compute_logits(batch: dict[str, Tensor]) -> Tensor:
        return torch.from_numpy(runtime.run(["logits"], {name: value.numpy() for name, value in batch.items()})[0])

    labels = get_labels(settings["id2label"])
    return Classifier(
        load_tokenizer(name), labels, settings["max_position_embeddings"], settings["pad_token_id"], compute_logits
    )
