"""Training steps beside stock Trainer, plain and compiled, at the same shape, precision and dropout.

python benchmarks/training_throughput.py [--full | --fp32]    Each measurement has a process of its own.
"""

import statistics
import sys
import tempfile
import time
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from common import FULL, handle_subprocess_call, load_or_measure, print_header, print_row, run_in_subprocess
from reference_models import build_reference_model, train_stock
from slmzoo.evaluation.flops import measure_flops_per_token
from slmzoo.presets.registry import get_preset
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.records.schema import TrainingBudget
from slmzoo.runtime.allocator import keep_freed_memory
from slmzoo.runtime.device import choose_dtype, get_device, synchronize
from slmzoo.training.callbacks import CheckpointCallback
from slmzoo.training.compile import should_compile
from slmzoo.training.dataset import StepBatchDataset
from slmzoo.training.overrides import make_config
from slmzoo.training.pretrain import initialize_model
from slmzoo.training.setup import TrainingInputs
from slmzoo.training.training_session import TrainingSession

ON_GPU = get_device().type != "cpu"
TOKENS_PER_STEP = 16384 if ON_GPU else 4096
NAME_LENGTH = 16


def prepare(preset: str, size: str, changes: dict[str, Any]) -> tuple[Any, torch.Tensor]:
    """Return a fresh model, and rows of random tokens for each step."""
    selected = get_preset(preset)
    config = make_config(selected.model_type, selected.shape(size) | changes)
    reach = getattr(config, "attention_window", None) or config.max_position_embeddings
    length = NAME_LENGTH if config.character_level else reach
    steps = 4 if size == "paper" and not ON_GPU else 12
    return initialize_model(config, 0, True), torch.randint(
        1, config.vocab_size, (steps, TOKENS_PER_STEP // length, length)
    )


def measure_slmzoo(preset: str, size: str, dropout: float, precision: str, changes: dict[str, Any]) -> dict[str, Any]:
    model, rows = prepare(preset, size, changes)
    steps, batch, length = rows.shape
    # Compiled if a run of the preset's default length would be.
    default = get_preset(preset).recipe("fast", size)
    compiled = should_compile(
        model.to(get_device()), default, TrainingBudget(default.default_steps), default.batch_size * length
    )
    compiled &= ON_GPU or not dropout
    settings = {"batch_size": batch, "sequence_length": length, "packing": True, "precision": precision}
    settings |= {"dropout": "always" if dropout else "never", "compile": "always" if compiled else "never"}
    config = resolve_train_config(preset, out="run", size=size, max_steps=steps, set=settings)
    corpus = SimpleNamespace(tokens=rows.flatten().numpy(), separator=0, is_chat=False, texts=lambda _: [])
    batches = StepBatchDataset(corpus, config.recipe, length, False, 0)
    dtype = choose_dtype(precision, get_device())
    session = TrainingSession(
        TrainingInputs(config, corpus, model, None, model.num_parameters(), batches, config.budget, dtype), None
    )
    marks = []

    def mark(*_: Any) -> None:
        synchronize(get_device())
        marks.append(time.perf_counter())

    session.trainer.remove_callback(CheckpointCallback)
    session.optimizer.register_step_pre_hook(mark)
    session.optimizer.register_step_post_hook(mark)
    session.train()
    seconds = statistics.median(end - start for start, end in pairwise(marks[1::2]))
    optimizer = statistics.median(end - start for start, end in zip(marks[2::2], marks[3::2], strict=True))
    # One row's logits are few enough to stay below the peak.
    flops = 3 * measure_flops_per_token(model, {"input_ids": rows[0, :1]})
    return {"rate": TOKENS_PER_STEP / seconds, "optimizer": optimizer / seconds, "flops": flops, "compiled": compiled}


def measure_stock(preset: str, size: str, dropout: float, precision: str, compiled: bool, liger: bool = False) -> float:
    model, rows = prepare(preset, size, {})
    model = build_reference_model(model, dropout)
    dtype = choose_dtype(precision, get_device())
    options = {"per_device_train_batch_size": rows.shape[1], "max_steps": len(rows), "torch_compile": compiled}
    return TOKENS_PER_STEP / train_stock(model, rows.flatten(0, 1), dtype, use_liger_kernel=liger, **options)


def measure(*call: Any) -> tuple[Any, float]:
    with tempfile.TemporaryDirectory() as temp_directory:
        return run_in_subprocess(temp_directory, *call)


def compare_with_stock(preset: str, size: str, dropout: float, precision: str = "auto") -> None:
    case = (preset, size, dropout, precision)
    local, own_peak = load_or_measure(measure, "measure_slmzoo", *case, {})
    plain, peak = load_or_measure(measure, "measure_stock", *case, False)
    compiled = load_or_measure(measure, "measure_stock", *case, True)[0] if size == "paper" else None
    print_row(
        [
            f"`{preset}`, {size}, fp32" if precision == "fp32" else f"`{preset}`, {size}",
            dropout or "none",
            f"{local['rate']:,.0f}" + (" (compiled)" if local["compiled"] else ""),
            f"{local['optimizer']:.0%}",
            f"{local['rate'] / plain:.2f}x",
            f"{local['rate'] / compiled:.2f}x" if compiled else "",
            f"{own_peak:.2f} of {peak:.2f} ({own_peak / peak:.0%})",
        ]
    )


def compare_with_dense(dense: tuple[str, dict[str, Any]], *presets: str) -> None:
    rates = []
    for preset, changes in (dense, *((preset, {}) for preset in presets)):
        local, _ = load_or_measure(measure, "measure_slmzoo", preset, "small", 0, "auto", changes)
        rates.append(local["rate"] * local["flops"] / 1e9)
        label = f"`{preset}` at one pass" if changes else f"`{preset}`"
        print_row([label, f"{local['rate']:,.0f}", f"{rates[-1]:.0f}", f"{rates[-1] / rates[0]:.0%}"])


if __name__ == "__main__":
    keep_freed_memory()  # For both sides.
    handle_subprocess_call(globals())
    print_header(["Model", "Dropout", "Tokens/s", "In the optimizer", "Stock", "Compiled stock", "Peak GB, of stock's"])
    compare_with_stock("c4-gpt-mini", "small", 0, "fp32")
    if "--fp32" in sys.argv:
        sys.exit()
    for arguments in (("names-transformer", 0.1), ("c4-gpt-mini", 0.1), ("c4-gpt-mini", 0), ("gdr-a", 0)):
        compare_with_stock(arguments[0], "small", arguments[1])
    if FULL:
        for arguments in (("c4-gpt-mini", 0.1), ("hindi-gpt", 0.1), ("gdr-a", 0), ("c4-gpt-mini", 0)):
            compare_with_stock(arguments[0], "paper", arguments[1])
        print_header(["Model, small", "Tokens/s", "GFLOP/s", "Of the dense one's"])
        compare_with_dense(("gdr-a", {}), "gdr-b", "gdr-d")
        compare_with_dense(("mor", {"recursion_depths": [1, 1, 1]}), "mor", "mor-token")
