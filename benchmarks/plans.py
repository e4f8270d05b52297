"""`--dry-run`'s minutes and peak memory beside those of the real runs.

OMP_NUM_THREADS=1 python benchmarks/plans.py    About 10 minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ENGLISH, HINDI, print_header, print_row, require_data
from end_to_end import NEPALI
from slmzoo.records.run_record import read_record

# The preset, its size, the text and the steps.
RUNS = (
    ("gdr-b", "tiny", NEPALI, 300),
    ("sprint", "auto", HINDI, 150),
    ("mor", "small", ENGLISH, 20),
    ("hindi-gpt", "paper", HINDI, 2),
)


def compare_with_plan(preset: str, size: str, data: list[Path], steps: int, directory: Path) -> None:
    options = ["--size", size, "--data", *data, "--max-steps", str(steps), "--out", directory / "run"]
    command = [sys.executable, "-m", "slmzoo", "train", preset, *options, "--set", "score_chars=20000"]
    environment = os.environ | {"SLMZOO_CACHE": str(directory / "cache")}
    plan = json.loads(subprocess.check_output([*command, "--dry-run", "--json"], env=environment))
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        peak_bytes = 1024 * os.wait4(process.pid, 0)[2].ru_maxrss
    minutes = read_record(directory / "run").training.seconds / 60
    pairs = ((plan["minutes"], minutes), (plan["peak_memory_bytes"] / 1e9, peak_bytes / 1e9))
    cells = [f"{planned:.2f} for {actual:.2f} ({planned / actual - 1:+.0%})" for planned, actual in pairs]
    print_row([f"`{preset}`, {size}", f"{plan['parameters']:,}", steps, *cells])


if __name__ == "__main__":
    require_data()
    print_header(["Run", "Parameters", "Steps", "Minutes, planned for real", "Peak GB, planned for real"])
    for run in RUNS:
        with tempfile.TemporaryDirectory() as temp_directory:
            compare_with_plan(*run, Path(temp_directory))
