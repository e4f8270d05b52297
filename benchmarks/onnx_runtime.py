"""Decoding in ONNX Runtime, beside llama.cpp and beside torch, and what rounding costs.

python benchmarks/onnx_runtime.py [--full] Each llama-bench in LLAMA_CPP_BIN's directories, or on the path, gets a
column.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import slmzoo
import torch
from common import DATA, FULL, SMOLLM, load_or_measure, print_header, print_row, require_data
from decoding import NEW_TOKENS, build_paper_model, load_paper_tokenizer, make_generate_call, measure_median_seconds
from end_to_end import train_small_model
from slmzoo.inference.loading import load_model
from transformers.utils import logging

TURNS = 7
ENDLESS = {"eos_token_id": [], "pad_token_id": 0}


def run_llama_bench(program: str, file: Path) -> tuple[float, str]:
    """Tokens a second with the better of its two attentions, and its build. It chooses no tokens, where we do."""
    options = {"-m": file, "-p": 0, "-n": NEW_TOKENS, "-r": 1, "-t": torch.get_num_threads(), "-fa": "0,1", "-ngl": 0}
    command = [program, "-o", "json", *(str(part) for option in options.items() for part in option)]
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return max(result["avg_ts"] for result in results), results[0]["build_commit"]


def find_llama_builds() -> list[str]:
    directories = (os.environ.get("LLAMA_CPP_BIN") or os.environ["PATH"]).split(os.pathsep)
    return [program for directory in directories if (program := shutil.which("llama-bench", path=directory))]


def compare_with_llama_cpp(preset: str, programs: list[str]) -> dict[str, float]:
    """Tokens a second: ours first, and then each build's."""
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for part in (build_paper_model(preset), load_paper_tokenizer(preset)):
            part.save_pretrained(directory)
        file = slmzoo.export(directory, "gguf", Path(directory, "model.gguf"), precision="q8_0")
        model = slmzoo.load(slmzoo.export(directory, "onnx", Path(directory, "out"), precision="int8"))[0]
        for _ in range(TURNS):
            rates["slmzoo"].append(
                NEW_TOKENS / measure_median_seconds(make_generate_call(model, length=1, **ENDLESS))[0]
            )
            for program in programs:
                rate, commit = run_llama_bench(program, file)
                rates[commit].append(rate)
    return {name: statistics.median(figures) for name, figures in rates.items()}


def compare_precisions(name: str) -> list[list[float]]:
    """Tokens a second and bits per byte in torch, and then in ONNX Runtime's fp32, int8 and int4."""
    source = name if name == SMOLLM else train_small_model(name)
    with tempfile.TemporaryDirectory() as directory:
        default = slmzoo.export(source, "onnx", Path(directory, "usual"))
        smallest = slmzoo.export(source, "onnx", Path(directory, "smallest"), precision="int4")
        pairs = [slmzoo.load(default), slmzoo.load(default, int8=True), slmzoo.load(smallest)]
    pairs.insert(0, (load_model(source), pairs[0][1]))
    timings = measure_median_seconds(*(make_generate_call(model, do_sample=False, **ENDLESS) for model, _ in pairs))
    scores = [
        slmzoo.eval(model_and_tokenizer, DATA / "flores_dev_en.jsonl.gz", limit=100)["bits_per_byte"]
        for model_and_tokenizer in pairs
    ]
    return [[NEW_TOKENS / seconds for seconds in timings], scores]


if __name__ == "__main__":
    require_data()
    logging.set_verbosity_error()
    if builds := find_llama_builds():
        print_header(["Model, `paper` size", "int8, tokens/s", *["llama.cpp's Q8_0"] * len(builds)])
        for chosen in ("c4-gpt-mini", "hindi-gpt", "gdr-a")[: 3 if FULL else 1]:
            (_, own), *peers = load_or_measure(compare_with_llama_cpp, chosen, builds).items()
            cells = [f"{peer:,.0f} at {commit}, {own / peer:.2f}x" for commit, peer in peers]
            print_row([f"`{chosen}`", f"{own:,.0f}", *cells])
    print_header(["Model", "torch, tokens/s", "fp32", "int8", "int4", "Bits per byte in int8", "In int4"])
    for chosen in ("gdr-d", "gdr-b", "mor", "mor-token", "sprint", SMOLLM)[: 6 if FULL else 1]:
        (plain, *rates), (exact, _, *rounded) = load_or_measure(compare_precisions, chosen)
        speeds = [f"{rate:,.0f}, {rate / plain:.1f}x" for rate in rates]
        print_row([f"`{chosen}`", f"{plain:,.0f}", *speeds, *(f"{bits / exact - 1:+.2%}" for bits in rounded)])
