"""`slmzoo finetune`."""

import os
from collections.abc import Sequence
from typing import Any, Literal, overload

from transformers import TrainerCallback

from ..inference.loading import ModelName
from ..preprocessing.labeled_examples import find_label_field
from ..preprocessing.sources import DataArgument, to_sources
from ..records.run_record import RunRecord
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from ..training.classifier_config import resolve_classifier_config
from ..training.classifier_run import execute_classifier_run
from ..training.finetune import FinetuneOptions, resolve_finetune_config
from ..training.overrides import Overrides
from ..training.plan import RunPlan, check_plan_arguments, plan_run
from ..training.run import execute_run

TASKS = ("generate", "classify")


@overload
def finetune(*arguments: Any, dry_run: Literal[True], **options: Any) -> RunPlan: ...


@overload
def finetune(
    model: ModelName,
    data: DataArgument,
    *,
    out: str | os.PathLike[str] | None = None,
    task: str | None = None,
    lora: bool | None = None,
    lora_rank: int | None = None,
    extend_vocab: int | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    set: Overrides | None = None,
    license: str | None = None,
    language: str | list[str] | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    trust_remote_code: bool = False,
    dry_run: Literal[False] = False,
) -> RunRecord: ...


def finetune(  # pyright: ignore[reportInconsistentOverload]
    model: ModelName,
    data: DataArgument,
    *,
    out: str | os.PathLike[str] | None = None,
    task: str | None = None,
    lora: bool | None = None,
    lora_rank: int | None = None,
    extend_vocab: int | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    set: Overrides | None = None,
    license: str | None = None,
    language: str | list[str] | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    trust_remote_code: bool = False,
    dry_run: bool = False,
    tflops: float | None = None,
) -> RunRecord | RunPlan:
    """Continue training any causal language model, on text, on the replies of conversations, or as a classifier.

    The same call resumes the run, and takes any omitted argument from its record.

    Args:
        model: A directory or a Hub id.
        data: The sources, as for `train`.
        out: The run's directory. With LoRA it holds the merged model, and the adapter in `adapter/`.
        task: "generate" (the default), or "classify" to train a sequence classifier on labeled records.
        lora: Train LoRA adapters instead of all weights.
        lora_rank: Their rank. The default is 16.
        extend_vocab: The number of tokens to add for the text's script.
        max_steps: A budget in optimizer steps.
        minutes: A budget in training time.
        seed: The random seed. The default is 0.
        set: Recipe fields.
        license: A Hub license id for the card.
        language: One or more ISO 639 codes for the card.
        callbacks: Further callbacks for Trainer.
        trust_remote_code: Allow a model that brings its own code.
        dry_run: Return a plan instead, and write nothing.
        tflops: With `dry_run`, plan for a machine that sustains this many TFLOP/s.

    Returns:
        The run's record, or with `dry_run` its plan.

    Raises:
        UsageError: If an argument or the data is invalid, `out` holds another run, or training diverges.
    """
    check_plan_arguments(dry_run, tflops)
    if out is None and not dry_run:
        raise UsageError("Name the run's directory with `out`")
    if task not in (None, *TASKS):
        raise UsageError(f"`task` must be {' or '.join(TASKS)}, not {task!r}")
    options = FinetuneOptions(
        out=out,
        lora=lora,
        lora_rank=lora_rank,
        extend_vocab=extend_vocab,
        max_steps=max_steps,
        minutes=minutes,
        seed=seed,
        set=set,
        license=license,
        language=language,
        callbacks=callbacks,
        trust_remote_code=trust_remote_code,
        tflops=tflops,
    )
    recorded = options.read_previous_run(model)[0]
    if (task or recorded.task) == "classify":
        config, splits = resolve_classifier_config(model, data, options)
        return plan_run(config, tflops) if dry_run else execute_classifier_run(config, splits)
    if task is None and not recorded.recipe and (label_field := find_label_field(to_sources(data))):
        log_info(f"The column {label_field!r} is not used. To learn to predict it, add --task classify.")
    config = resolve_finetune_config(model, data, options)
    return plan_run(config, tflops) if dry_run else execute_run(config)
