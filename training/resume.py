"""What a run's directory holds already, and whether the run can resume from it."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ..cards.update import refresh_card, save_merge_base
from ..modeling.hub_upload import CARD_FILE
from ..records.run_directory import archive_run
from ..records.run_record import RunRecord, read_record
from ..records.schema import DatasetInfo
from ..records.weights_digest import hash_weight_files, read_verified_record
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from .checkpoints import Checkpoint, read_checkpoint
from .run_config import RunConfig
from .setup import TrainingInputs
from .state import DivergenceError

MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def list_differences(previous: Mapping[str, object], current: Mapping[str, object]) -> list[str]:
    """List the changed settings. One that the earlier record lacks did not exist then, and is ignored."""
    differences = []
    for name, value in current.items():
        old = previous.get(name, value)
        if isinstance(value, dict) and isinstance(old, dict):
            differences += list_differences(old, value)
        elif old != value:
            differences.append(f"{name} was {old!r}, now {value!r}")
    # A different preset or size explains the rest.
    return sorted(differences, key=lambda line: not line.startswith(("kind ", "preset ", "size ")))


def require_same_run(config: RunConfig, previous_record: RunRecord | None) -> None:
    if previous_record is None:
        return
    previous = {"kind": previous_record.kind} | vars(previous_record.settings)
    current = {"kind": config.kind} | vars(config.settings)
    if changed := list_differences(previous, current):
        raise UsageError(f"{config.directory} holds a different run ({'; '.join(changed[:3])}); choose another `out`")


def has_whole_model(inputs: TrainingInputs) -> bool:
    """Return whether the directory has a complete model. Reject replaced weights, which resuming would overwrite."""
    directory = inputs.config.directory
    try:
        has_weights = hash_weight_files(directory)[1] > 0
    except UsageError:
        return False
    if has_weights:
        read_verified_record(directory)
    return has_weights and all((directory / name).exists() for name in MODEL_FILES)


def get_finished_record(inputs: TrainingInputs, previous_record: RunRecord | None) -> RunRecord | None:
    """Return the directory's record, if there is nothing left to do."""
    config = inputs.config
    if previous_record is None:
        return None
    max_steps = inputs.budget.most_steps or math.inf
    may_add_rounds = config.recipe.max_teachers and previous_record.training.steps == max_steps
    has_exhausted_data = config.recipe.optimizer == "count" or (
        previous_record.training.steps >= max_steps and not may_add_rounds
    )
    if previous_record.budget != inputs.budget and not has_exhausted_data:
        return None
    if previous_record.status == "diverged":
        raise DivergenceError(previous_record.training.failure)
    if previous_record.status != "finished" or not has_whole_model(inputs):
        return None
    hint = "A larger budget would extend it."
    if has_exhausted_data:
        hint = "This model can learn no more from its text; choose another --out for a larger budget."
    log_info(f"{config.directory} is already finished. {hint}")
    metadata = replace(previous_record.about, **config.metadata_overrides)
    if metadata != previous_record.about or not (config.directory / CARD_FILE).exists():
        refresh_card(config.directory, config.metadata_overrides)
    return read_record(config.directory)


def require_resumable(inputs: TrainingInputs, previous_record: RunRecord, checkpoint: Checkpoint | None) -> None:
    directory = inputs.config.directory
    budget = inputs.budget
    if checkpoint is None:
        if previous_record.status != "diverged" and inputs.config.recipe.optimizer != "count":
            hint = "Continue it with `slmzoo finetune`" if hash_weight_files(directory)[1] else "Choose another `out`"
            raise UsageError(f"{directory} has lost its checkpoint, so it cannot go on. {hint}.")
        return
    shapes = {name: weight.shape for name, weight in inputs.model.state_dict().items()}
    if any(shapes.get(name) != weight.shape for name, weight in checkpoint.weights.items()):
        raise UsageError(
            f"The checkpoint in {directory} is of another model. Restore the right one, or choose another `out`."
        )
    progress = checkpoint.progress
    if progress.get_budget_fraction(budget) > 1 and budget != previous_record.budget:
        raise UsageError(
            f"{directory} has already trained for {progress.steps} steps and {progress.seconds / 60:.2f} minutes; "
            "give at least that, or choose another `out`"
        )


def create_record(inputs: TrainingInputs, data: DatasetInfo, previous_record: RunRecord | None) -> RunRecord:
    """Return the record of a running run, with what still holds of `previous_record` in its directory."""
    config = inputs.config
    record = RunRecord(
        config.kind,
        status="running",
        settings=config.settings,
        about=replace(previous_record.about if previous_record else config.about, **config.metadata_overrides),
        budget=inputs.budget,
        data=data,
        ancestor_fingerprints=config.base and config.base.data_fingerprints,
        parameters=inputs.parameter_count,
    )
    if previous_record is None:
        return record
    if previous_record.budget == inputs.budget:  # The weights will be the same, so their scores hold.
        record = replace(record, scores=previous_record.scores, tasks=previous_record.tasks)
    return replace(
        record,
        base_scores=previous_record.base_scores,
        samples_erased=previous_record.samples_erased,
        example=previous_record.example,
    )


def prepare_resume(inputs: TrainingInputs, previous_record: RunRecord) -> Checkpoint | None:
    """Return the checkpoint to resume from. A finished run that is being extended is archived first."""
    directory = inputs.config.directory
    checkpoint = read_checkpoint(directory)
    require_resumable(inputs, previous_record, checkpoint)
    save_merge_base(directory)
    if previous_record.budget != inputs.budget:
        if previous_record.status == "finished" and has_whole_model(inputs):
            archive_run(directory, f"finished-{previous_record.training.steps}")
        if checkpoint:
            checkpoint.progress.validations_since_best = 0
    return checkpoint
