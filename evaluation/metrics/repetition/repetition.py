"""Repetition-4 and distinct-n as an `evaluate` module."""

from importlib import import_module
from typing import Any

import datasets
import evaluate


class Repetition(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="How much generated texts repeat themselves.",
            citation="",
            inputs_description="predictions: the texts. tokenizer: counts its tokens in place of words.",
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(self, *, predictions: Any = None, references: object = None, **options: Any) -> dict[str, float]:
        # `evaluate` runs a copy of this file outside the package.
        tokenizer = options.get("tokenizer")
        encode = import_module("slmzoo.preprocessing.tokenization").encode_texts
        samples = [text.split() for text in predictions] if tokenizer is None else encode(tokenizer, predictions)
        return import_module("slmzoo.evaluation.repetition").compute_repetition_metrics(samples)
