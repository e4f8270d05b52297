"""`make test-gpu`: the tests that run on a device, then timings beside stock Transformers, as one report to send us.

python benchmarks/device_report.py [REPORT]    It downloads nothing. On a CPU it runs in miniature.
"""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common import handle_subprocess_call, run_in_subprocess
from decoding import NEW_TOKENS, make_generate_call, measure_median_seconds
from reference_models import build_reference_model
from slmzoo.runtime.allocator import keep_freed_memory
from slmzoo.runtime.device import choose_dtype, describe_device, get_device, measure_matmul_flops
from training_throughput import ON_GPU, measure_slmzoo, measure_stock, prepare

ROOT = Path(__file__).parents[1]
# Whatever has not run by then is reported as such.
TEST_SECONDS = 220
ALL_SECONDS = 450
STEPS = (("c4-gpt-mini", "paper"), ("gdr-a", "paper"), ("gdr-a", "small")) if ON_GPU else (("gdr-a", "tiny"),)
DECODED = ("c4-gpt-mini", "paper") if ON_GPU else ("c4-gpt-mini", "tiny")
DEADLINE = time.monotonic() + ALL_SECONDS


class MeasurementError(Exception):
    pass


def measure_decoding_rates(preset: str, size: str) -> list[float]:
    model = prepare(preset, size, {})[0]
    peer = build_reference_model(model, 0)
    dtype = choose_dtype("auto", get_device())
    peer.generation_config.eos_token_id = None
    new = min(NEW_TOKENS, model.config.max_position_embeddings // 2)
    calls = [make_generate_call(each.eval().to(get_device(), dtype), new=new) for each in (model, peer)]
    return [new / seconds for seconds in measure_median_seconds(*calls)]


def measure(function: Any, *arguments: object) -> Any:
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            return run_in_subprocess(
                temp_directory, function.__name__, *arguments, seconds=DEADLINE - time.monotonic()
            )[0]
    except subprocess.TimeoutExpired:
        raise MeasurementError("out of time") from None
    except subprocess.CalledProcessError:
        raise MeasurementError("failed") from None


def run_tests() -> tuple[str, str]:
    """Return the outcome, and the end of pytest's output."""
    workers = ["-n", str(min(4, os.cpu_count() or 1))] if ON_GPU and find_spec("xdist") else []
    selected = ["tests"] if ON_GPU else ["tests/integration/test_device.py", "-k", "resumed"]
    options = ["-q", "--tb=short", "-m", "on_device", "-p", "no:cacheprovider", *workers, *selected]
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        command = [sys.executable, "-m", "pytest", *options]
        try:
            code = subprocess.call(command, cwd=ROOT, stdout=output, stderr=output, timeout=TEST_SECONDS)
            outcome = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        output.seek(0)
        # The report is for sending, so it names no directory of this machine.
        return outcome, re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", output.read()[-6000:])


def format_step_rows() -> list[list[str]]:
    """Compiled peers take longest, so they come last."""
    rows = {}
    rates = {}
    peak = measure_matmul_flops(get_device(), 4096 if ON_GPU else 512)
    for preset, size in STEPS:
        rows[preset, size] = row = [f"`{preset}`, {size}"]
        try:
            local = measure(measure_slmzoo, preset, size, 0, "auto", {})
            rates[preset, size] = local["rate"]
            row += [f"{local['rate']:,.0f}", f"{local['rate'] * local['flops'] / peak:.0%}"]
        except MeasurementError as reason:
            row += [str(reason), ""]
    for compiled, liger in ((False, False), (False, True), (True, False)):
        for (preset, size), row in rows.items():
            if liger and not (ON_GPU and find_spec("liger_kernel")):
                row.append("needs CUDA and liger-kernel")
            elif liger and preset == "c4-gpt-mini":
                row.append("has no GPT-2")
            elif (compiled and not ON_GPU) or (preset, size) not in rates:
                row.append("not run")
            else:
                try:
                    row.append(
                        f"{rates[preset, size] / measure(measure_stock, preset, size, 0, 'auto', compiled, liger):.2f}x"
                    )
                except MeasurementError as reason:
                    row.append(str(reason))
    return [*rows.values()]


def format_decoding_line() -> str:
    try:
        local, peer_result = measure(measure_decoding_rates, *DECODED)
    except MeasurementError as reason:
        return f"Decoding: {reason}."
    speedup = local / peer_result
    return f"Decoding `{DECODED[0]}`, {DECODED[1]}, at batch 1: {local:,.0f} tokens/s, {speedup:.2f}x stock `generate`."


def main(report: Path) -> bool:
    os.environ.setdefault("SLMZOO_DEVICE", "auto")
    os.environ["HF_HUB_OFFLINE"] = "1"
    outcome, output = run_tests()
    decoded = format_decoding_line()
    rows = format_step_rows()
    header = ["Training steps", "Tokens/s", "Of a large product's FLOP/s", "Against stock", "With Liger", "Compiled"]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate"))
    lines = [
        f"# slmzoo on {describe_device(get_device())}\n",
        f"Python {platform.python_version()}, {libraries}.\n",
        *("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)),
        f"\n{decoded}\n",
        f"Tests: {outcome}.\n\n```\n{output.strip()}\n```\n",
    ]
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text("\n".join(lines), encoding="utf-8")
    print(*lines, f"This is also in {report}.", sep="\n")
    return outcome == "passed" and "failed" not in decoded and not any("failed" in row[1] for row in rows)


if __name__ == "__main__":
    keep_freed_memory()  # For both sides.
    handle_subprocess_call(globals())
    sys.exit(0 if main(Path(sys.argv[1] if sys.argv[1:] else "runs/device-report.md")) else 1)
