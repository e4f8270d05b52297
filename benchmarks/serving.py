"""`slmzoo serve` with one client and with eight, beside llama-server, and its memory over a thousand requests.

python benchmarks/serving.py [--full]    Set LLAMA_CPP_BIN, or have llama-server on the path, for its row.
"""

import gzip
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import openai
import psutil
import slmzoo
import torch
from common import DATA, FULL, SMOLLM, load_or_measure, print_header, print_row, require_data
from end_to_end import train_small_model

CLIENTS = 8
NEW_TOKENS = 64
TURNS = 3
REQUESTS = 1000
WARMING_REQUESTS = 200


def prompts(count: int) -> list[str]:
    """Openings of different lengths."""
    with gzip.open(DATA / "flores_dev_en.jsonl.gz", "rt", encoding="utf-8") as file:
        sentences = [json.loads(line)["text"].split() for line in file]
    return [" ".join(words[: 2 + index % 7]) for index, words in enumerate(islice(cycle(sentences), count))]


@contextmanager
def run_server(*command: object) -> Iterator[tuple[partial, psutil.Process]]:
    """Return a server's greedy completions, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            models = []
            while not models and process.poll() is None:
                with suppress(openai.APIError):
                    models = client.models.list().data
                time.sleep(0.5)
            yield partial(client.completions.create, model=models[0].id, temperature=0), psutil.Process(process.pid)
        finally:
            process.terminate()


def start_slmzoo_server(name: str, precision: str) -> list[object]:
    source = name if name == SMOLLM else train_small_model(name)
    return [sys.executable, "-m", "slmzoo", "serve", source, *(["--int8"] if precision == "int8" else [])]


def time_requests(complete: partial, clients: int) -> tuple[float, list[str]]:
    start_time = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda prompt: complete(prompt=prompt, max_tokens=NEW_TOKENS), prompts(CLIENTS)))
    rate = sum(answer.usage.completion_tokens for answer in answers) / (time.perf_counter() - start_time)
    return rate, [answer.choices[0].text for answer in answers]


def time_single_and_concurrent(command: list[object]) -> tuple[float, float, int]:
    """Tokens a second, and the fewest clients that got the text that they get alone."""
    with run_server(*command) as (complete, _):
        time_requests(complete, CLIENTS)
        messages = [(time_requests(complete, 1), time_requests(complete, CLIENTS)) for _ in range(TURNS)]
    alone, together = (statistics.median(rate for rate, _ in side) for side in zip(*messages, strict=True))
    return alone, together, min(sum(map(str.__eq__, one[1], many[1])) for one, many in messages)


def measure_slmzoo(name: str, precision: str) -> tuple[float, float, int]:
    return time_single_and_concurrent(start_slmzoo_server(name, precision))


def start_llama_server(program: str) -> tuple[float, float, int]:
    with tempfile.TemporaryDirectory() as directory:
        file = slmzoo.export(SMOLLM, "gguf", Path(directory, "model.gguf"), precision="q8_0")
        return time_single_and_concurrent(
            [program, "-m", file, "-np", CLIENTS, "-c", 2048, "-t", torch.get_num_threads()]
        )


def memory(precision: str) -> list[float]:
    """Megabytes after warming up, and after each half of the requests."""
    sizes = []
    with (
        run_server(*start_slmzoo_server("sprint", precision)) as (complete, process),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for count in (WARMING_REQUESTS, REQUESTS // 2, REQUESTS // 2):
            list(pool.map(lambda prompt: complete(prompt=prompt, max_tokens=16), prompts(count)))
            sizes.append(process.memory_info().rss / 1e6)
    return sizes


def show(label: str, alone: float, together: float, same: int) -> None:
    print_row([label, f"{alone:,.0f}", f"{together:,.0f}", f"{together / alone:.1f}x", f"{same} of {CLIENTS}"])


if __name__ == "__main__":
    require_data()
    warnings.simplefilter("ignore", DeprecationWarning)  # The client's, about /v1/completions.
    print_header(["Model", "One client, tokens/s", "Eight", "Ratio", "The same text"])
    for chosen in ("sprint", "mor-token", SMOLLM)[: 3 if FULL else 1]:
        for kind in ("fp32", "int8"):
            show(f"`{chosen}`, {kind}", *load_or_measure(measure_slmzoo, chosen, kind))
    if FULL and (found := shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))):
        show("The same in llama-server, Q8_0", *load_or_measure(start_llama_server, found))
    print_header(["`sprint`", "MB after warming up", "After 500 requests", "After 1,000"])
    for kind in ("fp32", "int8")[: 1 + FULL]:
        print_row([kind, *(f"{size:,.0f}" for size in load_or_measure(memory, kind))])
