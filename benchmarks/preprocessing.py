"""Preparing text: time and memory by size, beside `datasets.map` and the bare tokenizer.

python benchmarks/preprocessing.py [--full]    Each measurement has a process of its own.
"""

import gzip
import json
import os
import random
import tempfile
import time
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from common import (
    DATA,
    FULL,
    handle_subprocess_call,
    load_or_measure,
    print_header,
    print_row,
    require_data,
    run_in_subprocess,
)


def write_corpus(path: Path, megabytes: int) -> None:
    """Wikipedia over and over, with its words in another order each time, so that none of it is dropped as a copy."""
    with gzip.open(DATA / "en_wikipedia.jsonl.gz", "rt", encoding="utf-8") as source:
        articles = [json.loads(line)["text"].split(" ") for line in source]
    shuffle = random.Random(0).shuffle
    with path.open("wb") as file:
        for words in cycle(articles):
            file.write(json.dumps({"text": " ".join(words)}, ensure_ascii=False).encode() + b"\n")
            shuffle(words)
            if file.record_choice() >= megabytes * 10**6:
                return


def prepare(data: str, tokenizer: str | None = None) -> float:
    from slmzoo.preprocessing import token_cache
    from slmzoo.presets.run_config import resolve_train_config

    # With the tokenizer given and nothing held out, the work is the same as the peers'.
    start_time = time.perf_counter()
    settings = {"vocab_size": 8192} | ({"held_out": 0} if tokenizer else {})
    config = resolve_train_config("c4-gpt-mini", data, out="run", tokenizer=tokenizer, set=settings)
    corpus = token_cache.build_or_load_corpus(config.sources, config.recipe, config.tokenizer)
    seconds = time.perf_counter() - start_time
    corpus.load_tokenizer().save_pretrained("tokenizer")
    return seconds


def map_and_group(data: str) -> float:
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained("tokenizer")

    def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        joined = {name: list(chain.from_iterable(rows)) for name, rows in batch.items()}
        return {name: [ids[i : i + 256] for i in range(0, len(ids) - 255, 256)] for name, ids in joined.items()}

    start_time = time.perf_counter()
    options = {"batched": True, "num_proc": os.cpu_count()}
    rows: Any = load_dataset("json", data_files=data, split="train", cache_dir="datasets-cache")
    rows.map(lambda batch: tokenizer(batch["text"]), remove_columns=["text"], **options).map(group, **options)
    return time.perf_counter() - start_time


def bare_tokenizer(data: str) -> float:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file("tokenizer/tokenizer.json")
    texts = [json.loads(line)["text"] for line in Path(data).read_bytes().splitlines()]
    start_time = time.perf_counter()
    for start in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
    return time.perf_counter() - start_time


def first_step(data: str) -> float:
    """From the first import to the end of the first step."""
    start_time = time.perf_counter()
    import slmzoo
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            raise TimeoutError

    try:
        slmzoo.train("c4-gpt-mini", data, out=tempfile.mkdtemp(dir="."), set={"vocab_size": 8192}, callbacks=[Stop()])
    except TimeoutError:
        return time.perf_counter() - start_time
    raise RuntimeError("The run took no step")


def refusal(data: str) -> float:
    from slmzoo import UsageError, train

    start_time = time.perf_counter()
    try:
        train("c4-gpt-mini", data, out="refused")
    except UsageError:
        return time.perf_counter() - start_time
    raise RuntimeError("The line was not refused")


def measure_size(megabytes: int, peers: bool) -> dict[str, tuple[float, float]]:
    configs = {
        "with splitting and fitting the tokenizer": ["prepare"],
        "a second run to the end of its first step": ["first_step"],
    }
    if peers:
        configs["tokenizer given"] = ["prepare", "tokenizer"]
        configs["`datasets.map` to tokenise and group"] = ["map_and_group"]
        configs["the tokenizer's batch call alone"] = ["bare_tokenizer"]
    with tempfile.TemporaryDirectory() as temp_directory:
        write_corpus(Path(temp_directory, "text.jsonl"), megabytes)
        return {
            f"{megabytes} MB, {label}": run_in_subprocess(temp_directory, name, "text.jsonl", *more)
            for label, (name, *more) in configs.items()
        }


def measure_refusal() -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as temp_directory:
        Path(temp_directory, "line.txt").write_text("word " * 20_000_000)
        return {"One line of 100 MB, until it is refused": run_in_subprocess(temp_directory, "refusal", "line.txt")}


if __name__ == "__main__":
    require_data()
    handle_subprocess_call(globals())
    print_header(["Job", "Seconds", "Peak GB"])
    results = load_or_measure(measure_size, 100, True) | (load_or_measure(measure_size, 1000, False) if FULL else {})
    for job, (seconds, peak) in (results | load_or_measure(measure_refusal)).items():
        print_row([job, f"{seconds:.1f}", f"{peak:.2f}"])
