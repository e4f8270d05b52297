"""What studies share: a directory of ordinary runs, a JSON result and a report."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..inference.loading import get_display_name
from ..preprocessing.splits import hash_text
from ..records.run_directory import lock_directory, read_existing_run
from ..records.run_record import RunRecord, read_record
from ..runtime.atomic_io import stage_directory
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from ..training.plan import plan_run
from ..training.run import execute_run
from ..training.run_config import RunConfig
from ..training.state import DivergenceError

RESULT_FILE = "study.json"


@contextmanager
def open_study_directory(
    out: str | os.PathLike[str], kind: str, subject: dict[str, object] | None = None
) -> Iterator[Path]:
    """Lock the study's directory. `subject` distinguishes studies of one kind that have no runs to compare."""
    directory = Path(out)
    identity = {"study": kind} | (subject or {})
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("Studies run in one process")
    with lock_directory(directory, RESULT_FILE):
        result_path = directory / RESULT_FILE
        if not result_path.exists():
            write_result(directory, identity)
        stored_study = json.loads(result_path.read_bytes())
        # A key that the stored study lacks was added in a later release, and is ignored.
        if changed := [name for name, value in identity.items() if stored_study.get(name, value) != value]:
            raise UsageError(
                f"{directory} holds a different {changed[0]} ({stored_study[changed[0]]}); choose another `out`"
            )
        try:
            yield directory
        finally:
            with suppress(OSError):  # Remove the files of a study that has no run and no report.
                if (directory / "runs").exists():
                    (directory / "runs").rmdir()
                if not (directory / "report.md").exists():
                    result_path.unlink()


def write_result(directory: Path, result: Mapping[str, object], report: list[str] | None = None) -> None:
    with stage_directory(directory) as staging:
        (staging / RESULT_FILE).write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        if report is not None:
            (staging / "report.md").write_text("\n\n".join(filter(None, report)) + "\n", encoding="utf-8")


def get_run_directory(study: Path, name: str) -> Path:
    sanitized_name = re.sub(r"[^\w.=-]+", "_", name)
    return (
        study
        / "runs"
        / (sanitized_name if len(sanitized_name) <= 100 else f"{sanitized_name[:80]}-{hash_text(name):x}")
    )


def run_allowing_divergence(config: RunConfig) -> RunRecord:
    """Start or resume a run, and return its record even if it diverges."""
    log_info(f"== {config.directory.name}")
    # An extended run has decayed its rate twice, and cannot be compared with a fresh one.
    if (previous_record := read_existing_run(config.directory)) and replace(
        previous_record.budget, most_steps=None
    ) != replace(config.budget, most_steps=None):
        raise UsageError(
            f"{config.directory} was run with another budget; a study's runs need the same, so choose another `out`"
        )
    try:
        return execute_run(config)
    except DivergenceError as error:
        log_info(str(error))
        return read_record(config.directory)


def get_command_subject(provided: Mapping[str, Any]) -> dict[str, object]:
    """Return the options that identify a study.

    Its runs resume with their recorded settings, and new ones must match.
    """
    explicit = {
        name: get_display_name(value) if name == "tokenizer" else value for name, value in provided.items() if value
    }
    return {"command": json.loads(json.dumps(explicit, default=str))}


def get_held_out_loss(record: RunRecord, split: str) -> float | None:
    if record.status == "diverged":
        return None
    if split not in record.scores:
        raise UsageError("A study needs held-out text, so held_out must be above 0")
    return record.scores[split].nats_per_token


def format_loss(loss: float | None) -> str:
    return "diverged" if loss is None else f"{loss:.4f}"


def plan_study(kind: str, configs: Sequence[tuple[str, RunConfig]], tflops: float | None) -> dict[str, Any]:
    """Return the plan of a study's runs. Runs with one label differ only in what costs nothing, such as the seed."""
    run_counts = Counter(label for label, _ in configs)
    plans = {label: plan_run(config, tflops) for label, config in dict(configs).items()}
    totals = {
        name: sum(getattr(plan, name) * run_counts[label] for label, plan in plans.items())
        for name in ("tokens", "steps", "minutes", "flops", "disk_bytes")
    }
    maxima = {
        name: max(getattr(plan, name) for plan in plans.values())
        for name in ("parameters", "epochs", "peak_memory_bytes")
    }
    runs = [asdict(plan) | {"name": label, "count": run_counts[label]} for label, plan in plans.items()]
    return {"study": kind, **maxima, **totals, "hardware": runs[0]["hardware"], "runs": runs}
