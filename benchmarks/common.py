"""Where the benchmarks find real text, how they measure and remember, and how they print."""

import hashlib
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

DATA = Path(os.environ.get("SLMZOO_SHARED") or Path(__file__).parents[2] / "shared").resolve() / "data"
ENGLISH = [DATA / "en_wikipedia.jsonl.gz"]
HINDI = [DATA / "hi_wikipedia.jsonl.gz", DATA / "hi_web.jsonl.gz"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
OUTPUT_DIRECTORY = Path("runs/bench").resolve()
FULL = "--full" in sys.argv


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def load_or_measure(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`. The full tier stores each result, so that it resumes where it stopped."""
    key = json.dumps([function.__name__, *arguments])
    path = OUTPUT_DIRECTORY / "results" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not FULL:
        return function(*arguments)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps([key, function(*arguments)]))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())[1]


def run_in_subprocess(directory: str, *call: Any, seconds: float | None = None) -> tuple[Any, float]:
    """Call a function of the running script in a new process. Gives its result and the peak memory in GB."""
    environment = os.environ | {"SLMZOO_CACHE": f"{directory}/cache", "SLMZOO_SHARED": str(DATA.parent)}
    command = [sys.executable, os.path.abspath(sys.argv[0]), "--measure", json.dumps(call)]
    output = subprocess.check_output(command, cwd=directory, env=environment, timeout=seconds)
    result, peak = json.loads(output.splitlines()[-1])
    return result, peak / 1e9


def get_peak_bytes() -> int:
    """Return the peak memory of the GPU if one was used, and otherwise of the process."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def handle_subprocess_call(functions: dict[str, Any]) -> None:
    """Call the function that `run_in_subprocess` requested and exit, if it started this process."""
    if sys.argv[1:2] == ["--measure"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps([functions[name](*arguments), get_peak_bytes()]))
        sys.exit()


def require_data() -> None:
    if not DATA.is_dir():
        raise SystemExit(f"Skipped: {DATA} is absent. Set SLMZOO_SHARED to the directory that holds data/.")
