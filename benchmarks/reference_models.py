"""The peer: a stock Transformers class of one of our shapes, under an unmodified Trainer."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from slmzoo.conversion.export import to_stock
from slmzoo.runtime.device import get_device, synchronize
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments


def build_reference_model(slmzoo_result: Any, dropout: float) -> Any:
    """GPT-2 or Llama in the shape of `measure_slmzoo`, with its own initial weights."""
    config = to_stock(slmzoo_result).config
    if config.model_type == "gpt2":
        config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = dropout
    else:
        config.mlp_bias = False
    return AutoModelForCausalLM.from_config(config)


class StepTimerCallback(TrainerCallback):
    def __init__(self) -> None:
        self.seconds = []
        self.began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        synchronize(get_device())
        self.seconds.append(time.perf_counter() - self.began)
        self.began = time.perf_counter()


def train_stock(
    model: Any,
    rows: Sequence[torch.Tensor],
    dtype: torch.dtype,
    **options: Any,
) -> float:
    """Train, and give the median seconds of a step after the first, which warms up and compiles."""
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments("stock", use_cpu=get_device().type == "cpu", **precision, **quiet, **options)
    clock = StepTimerCallback()
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=[clock])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return statistics.median(clock.seconds[1:])
