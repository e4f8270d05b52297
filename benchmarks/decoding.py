"""Decoding in torch, beside the stock model of the same shape and the memory's limit.

python benchmarks/decoding.py [--full]
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from common import ENGLISH, FULL, HINDI, load_or_measure, print_header, print_row, require_data
from reference_models import build_reference_model
from slmzoo.presets.registry import get_preset
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.runtime.device import get_device, synchronize
from slmzoo.training.data_loading import build_dataset
from slmzoo.training.overrides import make_config
from slmzoo.training.pretrain import initialize_model
from transformers import pipeline
from transformers.utils import logging

NEW_TOKENS = 128
TIMINGS = 3
COPY_HEAD_TIMINGS = 7
PROMPT = "The history of the city begins"
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def measure_median_seconds(*actions: Callable[[], object], timing_count: int = TIMINGS) -> list[float]:
    """Time the actions in alternation, so that transient load does not bias one of them."""

    def seconds(action: Callable[[], object]) -> float:
        start_time = time.perf_counter()
        action()
        synchronize(get_device())
        return time.perf_counter() - start_time

    rounds = [[seconds(action) for action in actions] for _ in range(timing_count)]
    return [statistics.median(timings) for timings in zip(*rounds, strict=True)]


def build_paper_model(preset: str, **changes: Any) -> Any:
    """With fresh weights, which are as fast as trained ones, and no end token."""
    selected = get_preset(preset)
    return (
        initialize_model(make_config(selected.model_type, selected.shape("paper") | changes), 0, False)
        .eval()
        .to(get_device())
    )


def load_paper_tokenizer(preset: str = "c4-gpt-mini") -> Any:
    config = resolve_train_config(preset, HINDI if preset == "hindi-gpt" else ENGLISH, out="unused", size="paper")
    return build_dataset(config)[0].load_tokenizer()


def make_generate_call(
    model: Any, rows: int = 1, length: int = 8, new: int = NEW_TOKENS, **options: Any
) -> Callable[[], Any]:
    ids = torch.randint(1000, (rows, length), device=model.device)
    return partial(model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)


def time_both_models(preset: str, dtype: str) -> list[Any]:
    slmzoo_result = build_paper_model(preset)
    stock = build_reference_model(slmzoo_result, 0).eval().to(slmzoo_result.device)
    stock.generation_config.eos_token_id = None
    return [model.to(DTYPES[dtype]) for model in (slmzoo_result, stock)]


def compare_with_stock(preset: str, dtype: str) -> dict[str, list[float]]:
    models = time_both_models(preset, dtype)
    tokenizer = load_paper_tokenizer()
    rates = {}
    tokenizer.eos_token = None
    pipelines = [pipeline("text-generation", model, tokenizer=tokenizer) for model in models]
    for sampled, label in ((False, "greedy"), (True, "sampled")):
        options = {"do_sample": sampled, "max_new_tokens": NEW_TOKENS, "eos_token_id": []}
        rates[f"`generate`, {label}"] = measure_median_seconds(
            *(make_generate_call(model, do_sample=sampled) for model in models)
        )
        rates[f"Pipeline, {label}"] = measure_median_seconds(*(partial(each, "The", **options) for each in pipelines))
    rates = {config: [NEW_TOKENS / seconds for seconds in timings] for config, timings in rates.items()}
    for config, rows, length, new in (("Batch 16", 16, 8, 32), ("400-token prompt", 1, 400, 64)):
        timings = measure_median_seconds(*(make_generate_call(model, rows, length, new) for model in models))
        rates[config] = [rows * new / seconds for seconds in timings]
    return rates


def compare_with_memory_bandwidth(preset: str, dtype: str) -> list[float]:
    """Compare with the time to read as many bytes as the weights have, as one block."""
    models = time_both_models(preset, dtype)
    new = 32
    block = torch.ones(sum(weight.nbytes for weight in models[0].parameters()) // 4, device=models[0].device)
    timings = measure_median_seconds(
        *(make_generate_call(model, new=new) for model in models), lambda: [block.sum() for _ in range(new)]
    )
    return [new / seconds for seconds in timings]


def measure_recursion() -> dict[str, list[float]]:
    model = build_paper_model("mor", vocab_size=8192)  # With 50,257 tokens, the head costs more than the blocks.
    shallow, deep = measure_median_seconds(*(make_generate_call(model, new=64, depth=depth) for depth in (1, 5)))
    # The prompt's own pass is not a step, so it is taken out.
    prompt, cached, recomputed = measure_median_seconds(
        make_generate_call(model, length=384, new=1, depth=5),
        make_generate_call(model, length=384, new=33, depth=5),
        make_generate_call(model, length=400, new=2, depth=5, use_cache=False),
    )
    return {
        "Depth 1, against depth 5": [64 / shallow, 64 / deep],
        "Cached at 400 tokens, against recomputing": [32 / (cached - prompt), 2 / recomputed],
    }


def measure_copy_head(size: str) -> list[float]:
    """Return `sprint`'s tokens a second with its copy head and without."""
    preset = get_preset("sprint")
    configs = (make_config(preset.model_type, preset.shape(size) | {"copy_head": value}) for value in (True, False))
    calls = (make_generate_call(initialize_model(config, 0, False).eval().to(get_device())) for config in configs)
    return [NEW_TOKENS / seconds for seconds in measure_median_seconds(*calls, timing_count=COPY_HEAD_TIMINGS)]


def show(model: str, config: str, slmzoo_result: float, peer_result: float) -> None:
    print_row([model, config, f"{slmzoo_result:,.0f}", f"{peer_result:,.0f}", f"{slmzoo_result / peer_result:.2f}x"])


if __name__ == "__main__":
    require_data()
    logging.set_verbosity_error()
    print_header(["Model", "Job", "Tokens/s", "Peer", "Ratio"])
    for name, kind in product(("c4-gpt-mini", "hindi-gpt")[: 1 + FULL], DTYPES):
        for case, figures in load_or_measure(compare_with_stock, name, kind).items():
            show(f"`{name}`, {kind}", case, *figures)
    for kind in DTYPES:
        own, plain, limit = load_or_measure(compare_with_memory_bandwidth, "gdr-a", kind)
        show(f"`gdr-a`, {kind}", "`generate`, greedy", own, plain)
        show(f"`gdr-a`, {kind}", "Against the memory's limit", own, limit)
    for case, figures in load_or_measure(measure_recursion).items():
        show("`mor`, fp32", case, *figures)
    for size_name in ("small", "paper"):
        show(f"`sprint`, {size_name}, fp32", "Against no copy head", *load_or_measure(measure_copy_head, size_name))
