"""An ablation's report and plot."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from ..cards.markdown import escape_markdown, format_key_value_table, format_metric, format_table
from ..cards.plots import create_chart
from ..runtime.atomic_io import write_text
from ..runtime.formatting import format_count, format_duration
from .common import format_loss
from .table_formats import format_csv, format_latex_table

RUN_COLUMNS = (
    *("seed", "parameters", "tokens", "seconds", "forward_flops_per_token"),
    *("seen_text_loss", "held_out", "bits_per_byte", "mean_depth"),
)


def compute_mean(runs: list[dict[str, Any]], name: str) -> float | None:
    values = [run[name] for run in runs]
    return None if None in values else fmean(values)


def format_interval(difference: dict[str, Any]) -> str:
    mean = format_metric(difference["mean"], "{:+.4f}") or ""
    return mean if difference["low"] is None else f"{mean} ({difference['low']:+.4f} to {difference['high']:+.4f})"


def plot_differences(result: dict[str, Any], path: Path) -> None:
    comparisons = result["comparisons"]
    runs = result["runs"]
    with create_chart(path, "Difference in held-out nats per token (left is better)", "", with_svg=True) as axes:
        axes.axvline(0, color="black", linewidth=0.8)
        for row, comparison in enumerate(comparisons):
            pairs = zip(runs[comparison["arm"]], runs[comparison["against"]], strict=True)
            seed_differences = [
                a["held_out"] - b["held_out"] for a, b in pairs if None not in (a["held_out"], b["held_out"])
            ]
            axes.plot(
                seed_differences,
                [row + 0.2] * len(seed_differences),
                ".",
                color="grey",
                label=None if row else "One seed",
            )
            if (difference := comparison["held_out"])["low"] is not None:
                label = None if row else "Mean and interval"
                axes.errorbar(
                    difference["mean"],
                    row,
                    xerr=difference["high"] - difference["mean"],
                    fmt="o",
                    color="C0",
                    capsize=3,
                    label=label,
                )
        axes.set_yticks(range(len(comparisons)), [f"{entry['arm']} \u2212 {entry['against']}" for entry in comparisons])
        axes.set_ylim(len(comparisons) - 0.4, -1.2)


def format_differences(differences: dict[str, dict[str, Any]], arms: list[str]) -> str:
    if not differences:
        return "The arms differ in no setting."
    rows = [
        (name, *(json.dumps(values[arm], ensure_ascii=False).strip('"') if arm in values else None for arm in arms))
        for name, values in differences.items()
    ]
    return format_table(("Setting", *arms), rows)


def write_ablation_tables(result: dict[str, Any], directory: Path) -> None:
    """Write each run and each comparison as CSV, and the arms as a LaTeX table."""
    runs = result["runs"]
    comparisons = result["comparisons"]
    run_rows = [(arm, *(run[name] for name in RUN_COLUMNS)) for arm, arm_runs in runs.items() for run in arm_runs]
    write_text(directory / "runs.csv", format_csv(("arm", *RUN_COLUMNS), run_rows))
    comparison_rows = [(entry["arm"], entry["against"], *entry["held_out"].values()) for entry in comparisons]
    write_text(
        directory / "comparisons.csv", format_csv(("arm", "against", *comparisons[0]["held_out"]), comparison_rows)
    )
    baseline = next(iter(runs))
    intervals = {
        entry["arm"]: format_interval(entry["held_out"]) for entry in comparisons if entry["against"] == baseline
    }
    arm_rows = [
        (
            arm,
            f"{arm_runs[0]['parameters']:,}",
            format_loss(compute_mean(arm_runs, "bits_per_byte")),
            format_loss(compute_mean(arm_runs, "held_out")),
            intervals.get(arm),
        )
        for arm, arm_runs in runs.items()
    ]
    header = ("Arm", "Parameters", "Bits per byte", "Held-out loss", "Difference (95% interval)")
    write_text(directory / "table.tex", format_latex_table(header, arm_rows))


def format_ablation_report(result: dict[str, Any], directory: Path) -> list[str]:
    runs = result["runs"]
    comparisons = result["comparisons"]
    plot_differences(result, directory / "differences.png")
    baseline_runs = next(iter(runs.values()))
    arm_rows = [
        (
            arm,
            f"{arm_runs[0]['parameters']:,}",
            format_metric(flops and flops / 1e6, "{:.2f}"),
            format_metric(compute_mean(arm_runs, "tokens"), "{:,.0f}"),
            format_duration(compute_mean(arm_runs, "seconds") or 0),
            format_loss(compute_mean(arm_runs, "seen_text_loss")),
            format_loss(compute_mean(arm_runs, "held_out")),
            format_loss(compute_mean(arm_runs, "bits_per_byte")),
        )
        for arm, arm_runs in runs.items()
        for flops in [compute_mean(arm_runs, "forward_flops_per_token")]
    ]
    differences = [
        (
            entry["arm"],
            entry["against"],
            format_interval(entry["held_out"]),
            "{wins} of {seeds}".format(**entry["held_out"]),
            entry["held_out"]["verdict"],
            format_interval(entry["seen_text_loss"]),
        )
        for entry in comparisons
    ]
    task_rows = [
        (arm, task, metric, f"{fmean(run['tasks'][task]['metrics'][metric] for run in arm_runs):.4f}")
        for arm, arm_runs in runs.items()
        if all(run["tasks"] for run in arm_runs)
        for task, entry in arm_runs[0]["tasks"].items()
        for metric in entry["metrics"]
    ]
    return [
        "# Ablation",
        f"Means over {format_count(len(baseline_runs), 'paired seed')}, on "
        f"{escape_markdown(baseline_runs[0]['hardware'])}. "
        "Losses are nats per token.",
        format_table(
            (
                "Arm",
                "Parameters",
                "Forward MFLOPs a token",
                "Tokens",
                "Time",
                "Training text",
                "Held out",
                "Bits per byte",
            ),
            arm_rows,
        ),
        "## What differs",
        format_differences(result["differences"], list(runs)),
        "## Verdicts",
        format_table(
            ("Arm", "Against", "Held-out difference", "Wins", "Verdict", "Training-text difference"), differences
        ),
        "The intervals are paired t intervals, widened so that together they hold at 95%. "
        "They cover the chance in seeds, not in the choice of text or scale. "
        "One seed, or a diverged run, gives no verdict.",
        "![Paired differences](differences.png)",
        "![Validation curves](curves.png)",
        format_key_value_table("The GDR authors' gates", result["gates"]),
        format_table(("Arm", "Task", "Metric", "Mean"), task_rows) if task_rows else "",
        "## Held-out loss by seed",
        format_table(
            ("Arm", *(f"Seed {run['seed']}" for run in baseline_runs)),
            [(arm, *(format_loss(run["held_out"]) for run in arm_runs)) for arm, arm_runs in runs.items()],
        ),
    ]
