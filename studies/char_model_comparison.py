"""Every model of the names ladder at one seed and budget, with comparisons of schedules and initializations."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..cards.markdown import format_table
from ..cards.plots import create_chart
from ..inference.loading import load_model
from ..preprocessing.sources import DataArgument
from ..presets import char_models
from ..presets.run_config import resolve_train_config
from ..runtime.formatting import format_duration
from ..training.data_loading import build_dataset
from ..training.dataset import Batch, StepBatchDataset
from ..training.overrides import Overrides
from ..training.run_config import RunConfig
from .common import (
    format_loss,
    get_command_subject,
    get_held_out_loss,
    get_run_directory,
    open_study_directory,
    plan_study,
    run_allowing_divergence,
    write_result,
)
from .curves import draw_curves

CHAR_PRESET_NAMES = [preset.name for preset in char_models.PRESETS]
SCHEDULES = {"constant": "constant", "decayed": "step", "cyclical": "cyclical"}
INITIALIZATIONS = {
    "plain": {"kaiming_init": False},
    "Kaiming": {},
    "BatchNorm": {"kaiming_init": False, "batch_norm": True},
}
SATURATION_THRESHOLD = 0.99
ConfigFactory = Callable[..., RunConfig]


def train_char_presets(resolve_config: ConfigFactory, directory: Path) -> list[dict[str, Any]]:
    preset_results = []
    records = {name: run_allowing_divergence(resolve_config(name, name)) for name in CHAR_PRESET_NAMES}
    draw_curves(records, "time", directory / "curves.png")
    for name, record in records.items():
        preset_results.append(
            {"rung": name, "parameters": record.parameters, "seconds": record.training.seconds}
            | {split: get_held_out_loss(record, split) for split in ("validation", "test")}
            | {"samples": record.samples.texts[:5] if record.samples else []}
        )
    with create_chart(directory / "ladder.png", "Test nats per character", "") as axes:
        for row, preset_result in enumerate(preset_results):
            if preset_result["test"] is not None:
                axes.plot(preset_result["test"], row, "o", color="C0")
                axes.annotate(
                    f"{preset_result['test']:.3f}",
                    (preset_result["test"], row),
                    (7, 0),
                    textcoords="offset points",
                    va="center",
                )
        axes.set_yticks(
            range(len(preset_results)),
            [preset_result["rung"].removeprefix("names-") for preset_result in preset_results],
        )
        axes.margins(x=0.12)
        axes.invert_yaxis()
    return preset_results


def compare_schedules(resolve_config: ConfigFactory, directory: Path) -> list[dict[str, Any]]:
    results = []
    with create_chart(
        directory / "schedules.png", "Step", "Validation nats per character", "The MLP under SGD"
    ) as axes:
        for label, schedule in SCHEDULES.items():
            record = run_allowing_divergence(resolve_config("names-mlp", f"sgd-{label}", True, schedule=schedule))
            points = record.validation_curve
            axes.plot([point.step for point in points], [point.loss for point in points], label=label)
            results.append({"schedule": label, "test": get_held_out_loss(record, "test")})
    return results


@torch.no_grad()
def collect_tanh_outputs(model: nn.Module, batch: Batch) -> torch.Tensor:
    model.eval().get_submodule("model.norm").train()  # A fresh BatchNorm has no running statistics yet.
    states = model.get_submodule("model")(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    return states[batch["attention_mask"]].flatten()


def compare_initializations(resolve_config: ConfigFactory, directory: Path) -> list[dict[str, Any]]:
    results = []
    with create_chart(directory / "saturation.png", "Output of the tanh layer", "Density", "Before training") as axes:
        for label, changes in INITIALIZATIONS.items():
            config = resolve_config("names-mlp", f"start-{label}" if changes else "sgd-decayed", True, **changes)
            record = run_allowing_divergence(config)
            corpus, _ = build_dataset(config, record.data)
            untrained_model = config.model.build(corpus).model
            batch = StepBatchDataset(
                corpus, config.recipe, untrained_model.config.max_position_embeddings, True, config.seed
            )[0]
            before = collect_tanh_outputs(untrained_model, batch)
            after = collect_tanh_outputs(load_model(config.directory), batch) if record.status == "finished" else None
            axes.hist(before.numpy(), bins=50, range=(-1, 1), density=True, histtype="step", log=True, label=label)
            fractions = [
                None if outputs is None else (outputs.abs() > SATURATION_THRESHOLD).float().mean().item()
                for outputs in (before, after)
            ]
            results.append(
                {
                    "start": label,
                    "saturated_before": fractions[0],
                    "saturated_after": fractions[1],
                    "test": get_held_out_loss(record, "test"),
                }
            )
    return results


def run_ladder(
    data: DataArgument | None = None,
    *,
    out: str | os.PathLike[str],
    max_steps: int = 2000,
    seed: int = 0,
    recipe: str = "fast",
    set: Overrides | None = None,
    dry_run: bool = False,
    tflops: float | None = None,
) -> dict[str, Any]:
    """Train every model of the names ladder.

    Args:
        data: A list with one item a line. The default is makemore's names.
        out: The study's directory.
        max_steps: The steps of each run.
        seed: The seed of each run.
        recipe: The recipe of the ladder's models. The comparisons of the MLP always use "published".
        set: Recipe fields for every run, such as `split`.
        dry_run: Return a plan instead, and write nothing.
        tflops: With `dry_run`, plan for a machine that sustains this many TFLOP/s.

    Returns:
        The content of `study.json`.

    Raises:
        UsageError: If the data cannot be read, or `out` holds another study.
    """

    def resolve_config(preset: str, name: str, uses_published_recipe: bool = False, **changes: object) -> RunConfig:
        settings = ({"validations": 16, "samples": 0} if uses_published_recipe else {}) | dict(set or {}) | changes
        return resolve_train_config(
            preset,
            data,
            out=get_run_directory(Path(out), name),
            recipe="published" if uses_published_recipe else recipe,
            max_steps=max_steps,
            seed=seed,
            set=settings,
        )

    if dry_run:
        configs = [(name, resolve_config(name, name)) for name in CHAR_PRESET_NAMES]
        # One run serves both comparisons.
        comparison_count = len(SCHEDULES) + len(INITIALIZATIONS) - 1
        configs += [("names-mlp under SGD", resolve_config("names-mlp", "sgd-decayed", True))] * comparison_count
        return plan_study("ladder", configs, tflops)
    subject = get_command_subject({"set": set, "recipe": None if recipe == "fast" else recipe})
    with open_study_directory(out, "ladder", subject) as directory:
        preset_results = train_char_presets(resolve_config, directory)
        schedules = compare_schedules(resolve_config, directory)
        initializations = compare_initializations(resolve_config, directory)
        result = {
            "study": "ladder",
            **subject,
            "rungs": preset_results,
            "schedules": schedules,
            "starts": initializations,
        }
        preset_rows = [
            (
                preset_result["rung"],
                f"{preset_result['parameters']:,}",
                format_duration(preset_result["seconds"]),
                format_loss(preset_result["validation"]),
                format_loss(preset_result["test"]),
                ", ".join(preset_result["samples"]),
            )
            for preset_result in preset_results
        ]
        initialization_rows = [
            (
                row["start"],
                *(
                    fraction if fraction is None else f"{fraction:.1%}"
                    for fraction in (row["saturated_before"], row["saturated_after"])
                ),
                format_loss(row["test"]),
            )
            for row in initializations
        ]
        report = [
            "# The names ladder",
            f"Seed {seed}, {max_steps:,} steps. Losses are nats per character, the end mark included. "
            "One seed shows large gaps only.",
            format_table(("Rung", "Parameters", "Time", "Validation", "Test", "Samples"), preset_rows),
            "![Loss by rung](ladder.png)",
            "![The rungs' curves](curves.png)",
            "## Learning-rate schedules",
            format_table(
                ("The MLP under SGD", "Test"), [(row["schedule"], format_loss(row["test"])) for row in schedules]
            ),
            "![Loss by schedule](schedules.png)",
            "## Tanh saturation",
            f"The share of the tanh layer's outputs beyond \u00b1{SATURATION_THRESHOLD}, where it passes "
            "almost no gradient. "
            "The BatchNorm model starts from the plain weights.",
            format_table(("Start", "Before training", "After", "Test"), initialization_rows),
            "![Tanh outputs](saturation.png)",
        ]
        write_result(directory, result, report)
    return result
