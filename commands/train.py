"""`slmzoo train`."""

import os
from collections.abc import Sequence
from typing import Any, Literal, overload

from transformers import TrainerCallback

from ..preprocessing.sources import DataArgument
from ..presets.run_config import resolve_train_config
from ..records.run_record import RunRecord
from ..training.overrides import Overrides
from ..training.plan import RunPlan, check_plan_arguments, plan_run
from ..training.preset import Preset
from ..training.run import execute_run

PathLike = str | os.PathLike[str]


@overload
def train(*arguments: Any, dry_run: Literal[True], **options: Any) -> RunPlan: ...


@overload
def train(
    preset: str | Preset | None = None,
    data: DataArgument | None = None,
    *,
    out: PathLike | None = None,
    size: str | None = None,
    recipe: str | None = None,
    tokenizer: PathLike | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    set: Overrides | None = None,
    license: str | None = None,
    language: str | list[str] | None = None,
    config: PathLike | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    dry_run: Literal[False] = False,
) -> RunRecord: ...


def train(  # pyright: ignore[reportInconsistentOverload]
    preset: str | Preset | None = None,
    data: DataArgument | None = None,
    *,
    out: PathLike | None = None,
    size: str | None = None,
    recipe: str | None = None,
    tokenizer: PathLike | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    set: Overrides | None = None,
    license: str | None = None,
    language: str | list[str] | None = None,
    config: PathLike | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    dry_run: bool = False,
    tflops: float | None = None,
) -> RunRecord | RunPlan:
    """Train a preset from scratch.

    The same call resumes the run, and takes any omitted argument from its record.

    Args:
        preset: A preset or its name. The default is "sprint".
        data: A location, `Source`, `Texts` or `datasets.Dataset`, or a list of them. The default is the preset's.
        out: The run's directory.
        size: "auto" (the default), "tiny", "small" or "paper".
        recipe: "fast" (the default) or "published".
        tokenizer: A tokenizer's directory or Hub id. By default one is trained on the data.
        max_steps: A budget in optimizer steps.
        minutes: A budget in training time.
        seed: The random seed. The default is 0.
        set: Recipe and config fields, which `slmzoo.settings` lists.
        license: A Hub license id for the card.
        language: One or more ISO 639 codes for the card.
        config: A TOML file of these arguments, or the `run.json` of a run to repeat.
        callbacks: Further callbacks for Trainer.
        dry_run: Return a plan instead, and write nothing.
        tflops: With `dry_run`, plan for a machine that sustains this many TFLOP/s.

    Returns:
        The run's record, or with `dry_run` its plan.

    Raises:
        UsageError: If an argument or the data is invalid, `out` holds another run, or training diverges.
    """
    check_plan_arguments(dry_run, tflops)
    run_config = resolve_train_config(
        preset,
        data,
        out=out,
        size=size,
        recipe=recipe,
        tokenizer=tokenizer,
        max_steps=max_steps,
        minutes=minutes,
        seed=seed,
        set=set,
        license=license,
        language=language,
        config=config,
        callbacks=callbacks,
        dry_run=dry_run,
        tflops=tflops,
    )
    return plan_run(run_config, tflops) if dry_run else execute_run(run_config)
