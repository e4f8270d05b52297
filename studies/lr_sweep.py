"""Learning rates, as a grid or a range test. Only validation text is consulted."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..cards.markdown import escape_markdown, format_table
from ..cards.plots import create_chart
from ..preprocessing.sources import DataArgument
from ..presets.run_config import resolve_train_config
from ..runtime.errors import UsageError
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

RANGE_POINTS = 40
# In a range test, the loss is lowest near divergence, well above the best learning rate for a full run.
RANGE_LR_DIVISOR = 10


def run_range_test(config: RunConfig) -> list[dict[str, Any]]:
    record = run_allowing_divergence(config)
    steps = config.budget.steps or 1
    points: list[dict[str, Any]] = [
        {"rate": config.recipe.compute_learning_rate((point.step - 1) / steps, 1 / steps), "validation": point.loss}
        for point in record.validation_curve
    ]
    if record.status == "diverged":
        points.append(
            {"rate": config.recipe.compute_learning_rate(record.training.steps / steps, 1 / steps), "validation": None}
        )
    return points


def plot_sweep(points: list[dict[str, Any]], best: float | None, path: Path) -> None:
    finished = [(point["rate"], point["validation"]) for point in points if point["validation"] is not None]
    with create_chart(path, "Learning rate", "Validation nats per token") as axes:
        axes.set_xscale("log")
        if finished and best:
            learning_rates, losses = zip(*finished, strict=True)
            axes.plot(learning_rates, losses, "o-", ms=4)
            axes.axvline(best, color="C2", linestyle="--", label=f"Chosen: {best:.3g}")
            if max(losses) > 1.5 * losses[0]:  # Diverging losses would dominate the y axis.
                axes.set_ylim(0.97 * min(losses), 1.5 * losses[0])
        if diverged := [point["rate"] for point in points if point["validation"] is None]:
            axes.plot(
                diverged,
                [0.97] * len(diverged),
                "x",
                color="C3",
                label="Diverged",
                transform=axes.get_xaxis_transform(),
            )


def run_lr_sweep(
    preset: str,
    data: DataArgument | None = None,
    *,
    out: str | os.PathLike[str],
    rates: Sequence[float] | None = None,
    range_test: bool = False,
    max_steps: int = 200,
    set: Overrides | None = None,
    dry_run: bool = False,
    tflops: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Search for a learning rate on validation text.

    Args:
        preset: The preset's name.
        data: The training data, as for `train`.
        out: The study's directory.
        rates: The learning rates. The default is five around the recipe's.
        range_test: Make one run whose learning rate rises from the smallest of `rates` to the largest.
        max_steps: The steps of each run.
        set: Recipe and config fields.
        dry_run: Return a plan instead, and write nothing.
        tflops: With `dry_run`, plan for a machine that sustains this many TFLOP/s.
        **options: Further arguments of `train`.

    Returns:
        The content of `study.json`.

    Raises:
        UsageError: If there is no validation text, or `out` holds another study.
    """

    def resolve_config(name: str, **changes: object) -> RunConfig:
        settings = {"samples": 0, "validations": 4} | dict(set or {}) | changes
        return resolve_train_config(
            preset,
            data,
            out=get_run_directory(Path(out), name),
            max_steps=max_steps,
            set=settings,
            dry_run=dry_run,
            tflops=tflops,
            **options,
        )

    options.setdefault("size", "small")
    default = resolve_config("usual").recipe
    if default.optimizer == "count" or not default.held_out:
        raise UsageError("A sweep needs a preset that has a learning rate, and held-out text")
    factors = (0.001, 300) if range_test else (0.1, 0.3, 1, 3, 10)
    grid = sorted({*(rates or (float(f"{default.learning_rate * factor:.3g}") for factor in factors))})
    if len(grid) < 2 or grid[0] <= 0:
        raise UsageError("A sweep needs two or more rates above 0")

    if dry_run:
        return plan_study("sweep", [(preset, resolve_config("usual"))] * (1 if range_test else len(grid)), tflops)
    subject = get_command_subject(options | {"preset": preset, "set": set})
    with open_study_directory(out, "sweep", subject) as directory:
        if range_test:
            range_overrides = {
                "schedule": "range",
                "warmup": 0,
                "learning_rate": grid[-1],
                "final_rate": grid[0] / grid[-1],
            }
            points = run_range_test(resolve_config("range", validations=RANGE_POINTS, **range_overrides))
        else:
            records = [
                run_allowing_divergence(resolve_config(f"rate-{learning_rate}", learning_rate=learning_rate))
                for learning_rate in grid
            ]
            draw_curves(
                {f"{learning_rate:g}": record for learning_rate, record in zip(grid, records, strict=True)},
                "tokens",
                directory / "curves.png",
            )
            points = [
                {"rate": learning_rate, "validation": get_held_out_loss(record, "validation")}
                for learning_rate, record in zip(grid, records, strict=True)
            ]
        finished = [point for point in points if point["validation"] is not None]
        lowest = min(finished, key=lambda point: point["validation"], default=None)
        best = lowest and lowest["rate"] / (RANGE_LR_DIVISOR if range_test else 1)
        verdict = "Every rate diverged." if not best else f"The best rate is {best:.3g}"
        if best:
            verdict += (
                ", a tenth of the one with the lowest validation loss." if range_test else ", by validation loss."
            )
            if lowest in (points[0], points[-1]):
                verdict += " That is at the edge of what was tried, so try further."
        result = {
            "study": "sweep",
            **subject,
            "preset": preset,
            "range_test": range_test,
            "points": points,
            "best_rate": best,
        }
        plot_sweep(points, result["best_rate"], directory / "sweep.png")
        rows = [(f"{point['rate']:.3g}", format_loss(point["validation"])) for point in points]
        report = [f"# Learning rates for {escape_markdown(preset)}", verdict, "![Loss against rate](sweep.png)"]
        if not range_test:
            report.append("![The runs' curves](curves.png)")
        write_result(directory, result, [*report, format_table(("Rate", "Validation nats per token"), rows)])
    return result
