"""Bits per byte as an `evaluate` module."""

from importlib import import_module
from typing import Any

import datasets
import evaluate


class BitsPerByte(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="A causal language model's bits per UTF-8 byte, by slmzoo's scoring rule.",
            citation="",
            inputs_description="predictions: the documents. model_id: a directory or Hub id.",
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(self, *, predictions: Any = None, references: object = None, **options: Any) -> dict[str, float]:
        # `evaluate` runs a copy of this file outside the package.
        slmzoo = import_module("slmzoo")
        return slmzoo.eval(options.pop("model_id"), slmzoo.Texts(predictions), **options)
