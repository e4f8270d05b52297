"""`run.json`: what is known about a model directory. It holds no local path."""

import json
import platform
from dataclasses import dataclass, field, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from .. import __version__
from ..runtime.atomic_io import write_text
from ..runtime.dataclass_utils import from_json
from ..runtime.errors import UsageError, truncate_message
from .migrations import MIGRATIONS
from .schema import (
    ArchitectureInfo,
    ClassifierMetrics,
    DatasetInfo,
    EvalMetrics,
    GeneratedSamples,
    LogEntry,
    ModelMetadata,
    RepetitionReport,
    RunSettings,
    TaskResult,
    TrainingBudget,
    TrainingStats,
    UsageExample,
)

FORMAT_VERSION = 2
RECORD_FILE = "run.json"


def get_library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("transformers", "torch", "tokenizers", "accelerate")}
    return {"slmzoo": __version__, "python": platform.python_version()} | libraries


@dataclass(repr=False)
class RunRecord:
    kind: Literal["trained", "finetuned", "imported", "unknown"]
    status: Literal["running", "stopped", "diverged", "finished"] = "finished"
    format_version: int = FORMAT_VERSION
    # Only `train` and `finetune` have settings. Another trainer's uploads are told apart by `run_id`.
    settings: RunSettings | None = None
    run_id: str | None = None
    budget: TrainingBudget = TrainingBudget()
    about: ModelMetadata = field(default_factory=ModelMetadata)
    architecture: ArchitectureInfo | None = None
    parameters: int | None = None
    weights_digest: str | None = None
    data: DatasetInfo | None = None
    # The data fingerprints of all the runs that a fine-tuned model descends from, if all are known.
    ancestor_fingerprints: list[str] | None = None
    training: TrainingStats = field(default_factory=TrainingStats)
    curve: list[LogEntry] = field(default_factory=list)
    validation_curve: list[LogEntry] = field(default_factory=list)
    # By name: "validation", "test", and each saved evaluation.
    scores: dict[str, EvalMetrics] = field(default_factory=dict)
    # The base model's scores on the same held-out text, before fine-tuning.
    base_scores: dict[str, EvalMetrics] = field(default_factory=dict)
    tasks: dict[str, TaskResult] = field(default_factory=dict)
    # A classifier's results, by the same names as `scores`.
    classification: dict[str, ClassifierMetrics] | None = None
    repetition: RepetitionReport | None = None
    # These two quote the model or its text, and are never uploaded. `samples_erased` prevents regeneration.
    samples: GeneratedSamples | None = None
    example: UsageExample | None = None
    samples_erased: bool = False
    versions: dict[str, str] = field(default_factory=get_library_versions)

    def __repr__(self) -> str:
        parts = [self.settings and self.settings.preset or self.kind, self.status]
        if self.parameters:
            parts.append(f"{self.parameters:,} parameters")
        if self.training.steps:
            parts.append(f"{self.training.steps:,} steps")
        if "test" in self.scores:
            parts.append(f"test {self.scores['test'].bits_per_byte:.4f} bits per byte")
        if test := (self.classification or {}).get("test"):
            parts.append(f"test accuracy {test.accuracy:.3f}")
        return f"<Record: {', '.join(parts)}>"

    @property
    def loss_to_base(self) -> float | None:
        """The fraction by which fine-tuning made the test score worse, or None if it did not."""
        if "test" not in self.scores or "test" not in self.base_scores:
            return None
        change = self.scores["test"].bits_per_byte / self.base_scores["test"].bits_per_byte - 1
        return change if change > 0 else None

    def save(self, directory: Path) -> None:
        write_text(directory / RECORD_FILE, json.dumps(to_json_dict(self), indent=1, ensure_ascii=False) + "\n")


def to_json_dict(value: object) -> Any:
    """Convert dataclasses to dictionaries, omitting optional fields that are None."""
    if is_dataclass(value):
        field_names = (
            dataclass_field.name
            for dataclass_field in fields(value)
            if getattr(value, dataclass_field.name) is not None or dataclass_field.default is not None
        )
        return {name: to_json_dict(getattr(value, name)) for name in field_names}
    if isinstance(value, dict):
        return {name: to_json_dict(entry) for name, entry in value.items()}
    return [to_json_dict(entry) for entry in value] if isinstance(value, list | tuple) else value


def read_record_file(path: Path) -> RunRecord:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{path} was written by a newer slmzoo; upgrade to open it")
        while content["format_version"] < FORMAT_VERSION:
            content = MIGRATIONS[content["format_version"]](content)
        return from_json(RunRecord, content)
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not an slmzoo run record ({truncate_message(error, 200)})") from error


def read_record(directory: Path) -> RunRecord:
    if not (directory / RECORD_FILE).is_file():
        raise UsageError(f"{directory} has no {RECORD_FILE}; `slmzoo train`, `finetune` and `import` write one")
    return read_record_file(directory / RECORD_FILE)
