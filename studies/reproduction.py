"""A write-up's own experiment, at full scale or within a time limit, and its figures beside ours."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..cards.markdown import escape_markdown, format_metric, format_table
from ..preprocessing.sources import DataArgument, to_sources
from ..presets.registry import get_preset
from ..presets.run_config import resolve_train_config
from ..records.run_record import to_json_dict
from ..runtime.atomic_io import write_text
from ..runtime.distributed import get_training_speed
from ..training.auto_size import SEQUENCE_LENGTH, choose_batch_size
from .ablation import run_ablation
from .ablation_report import compute_mean
from .char_model_comparison import run_ladder
from .common import RESULT_FILE, open_study_directory, plan_study, run_allowing_divergence, write_result
from .publications import Publication
from .table_formats import format_csv, format_latex_table

# A scaled-down run takes the largest size that gets this many tokens for each parameter.
MIN_TOKENS_PER_PARAMETER = 1
# Scoring a scaled-down run on more would take longer than training it.
SCALED_SCORE_CHARS = 100_000
TOKENS_PER_VALIDATION = 500_000


@dataclass(frozen=True)
class Scale:
    """What a time limit changes of the published experiment."""

    size: str = "paper"
    # The budget of each run.
    max_steps: int | None = None
    minutes: float | None = None
    settings: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment:
    publication: Publication
    data: DataArgument | None
    directory: Path
    seeds: int

    def execute(self, scale: Scale, dry_run: bool = False, tflops: float | None = None) -> dict[str, Any]:
        """Return the result of the study or the run that the publication describes, or its plan."""
        publication = self.publication
        out = self.directory / "runs" / publication.experiment
        options: dict[str, Any] = {
            "out": out,
            "max_steps": scale.max_steps or publication.steps,
            "set": publication.settings | scale.settings,
            "recipe": "published",
            "dry_run": dry_run,
            "tflops": tflops,
        }
        if publication.experiment == "ladder":
            return run_ladder(self.data, **options)
        if publication.experiment == "ablation":
            return run_ablation(publication.presets, self.data, size=scale.size, seeds=self.seeds, **options)
        (preset,) = publication.presets
        config = resolve_train_config(preset, self.data, size=scale.size, minutes=scale.minutes, **options)
        if dry_run:
            return plan_study("run", [(preset, config)], tflops)
        record = run_allowing_divergence(config)
        scores = {split: to_json_dict(score) for split, score in record.scores.items()}
        return scores | {"parameters": record.parameters, "tokens": record.training.tokens}

    def choose_scale(self, minutes: float | None, tflops: float | None) -> Scale:
        """Return the largest size, batch and budget with which all runs together train for `minutes`."""
        if minutes is None:
            return Scale()
        # The size follows from a nominal speed, so that a machine always chooses the same.
        nominal_tflops = get_training_speed(tflops) / 1e12
        # A plan must not read the runs of an earlier call, whose sizes it does not share.
        planner = replace(self, directory=self.directory / "plan")
        if self.publication.experiment == "ladder":
            fraction = minutes / planner.execute(Scale(), True, tflops)["minutes"]
            return Scale(max_steps=max(1, round(min(1, fraction) * (self.publication.steps or 1))))
        recipe = get_preset(self.publication.presets[0]).published
        scale = Scale()
        for size in ("paper", "small", "tiny"):
            plan = planner.execute(Scale(size), True, nominal_tflops)
            if size == "paper" and plan["minutes"] <= minutes:
                return scale
            run = plan["runs"][0]
            tokens = run["tokens"] * min(1, minutes / plan["minutes"])
            batch_size = min(
                recipe.batch_size, max(1, choose_batch_size(tokens) * SEQUENCE_LENGTH // run["sequence_length"])
            )
            validations = min(recipe.validations, max(1, round(tokens / TOKENS_PER_VALIDATION)))
            settings = {"batch_size": batch_size, "score_chars": SCALED_SCORE_CHARS, "validations": validations}
            scale = Scale(size, settings=dict(settings))
            if self.data is None:
                scale.settings["max_tokens"] = max(2**20, round(2 * tokens))
            if tokens >= MIN_TOKENS_PER_PARAMETER * plan["parameters"]:
                break
        if self.publication.experiment == "run":
            return replace(scale, minutes=minutes, settings=scale.settings | {"max_epochs": recipe.default_epochs})
        # Arms need equal tokens, so the time becomes a number of steps.
        plan = planner.execute(scale, True, tflops)
        return replace(scale, max_steps=max(1, round(plan["runs"][0]["steps"] * minutes / plan["minutes"])))


def summarize_experiment(publication: Publication, result: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the publication's figures refer to, with the largest run's parameters and tokens."""
    if publication.experiment == "ladder":
        return {entry["rung"]: entry["test"] for entry in result["rungs"]}
    if publication.experiment == "run":
        return result
    differences: dict[str, dict[str, float]] = {}
    for entry in result["comparisons"]:
        differences.setdefault(entry["arm"], {})[entry["against"]] = entry["held_out"]["mean"]
    return {
        "seen_text_loss": {arm: compute_mean(runs, "seen_text_loss") for arm, runs in result["runs"].items()},
        "difference": differences,
        **{name: max(runs[0][name] for runs in result["runs"].values()) for name in ("parameters", "tokens")},
    }


def find_value(summary: Any, path: tuple[str, ...]) -> float | None:
    """Return the value under the nested keys `path`, or None where a diverged run has none."""
    for key in path:
        summary = summary.get(key) if summary else None
    return summary


def describe_scale(experiment: Experiment, scale: Scale, summary: dict[str, Any]) -> list[str]:
    """Return the ways in which the experiment was scaled down."""
    publication = experiment.publication
    reasons = []
    if experiment.data is not None:
        names = ", ".join(source.name for source in to_sources(experiment.data))
        reasons.append(f"The data is {names}, in place of the default. Losses on different texts cannot be compared.")
    if experiment.data is None and scale == Scale():
        return reasons
    for name in ("parameters", "tokens"):
        if (published := getattr(publication, name)) and summary.get(name):
            reasons.append(
                f"A run has {summary[name]:,} {name}, {summary[name] / published:.2%} of their {published:,}."
            )
    if scale.size != "paper":
        reasons.append(f"The size is {scale.size}, with a smaller vocabulary, so losses per token cannot be compared.")
    if "batch_size" in scale.settings:
        reasons.append(f"A batch has {scale.settings['batch_size']} sequences, at the published learning rate.")
    if scale.max_steps and publication.steps and scale.max_steps != publication.steps:
        reasons.append(f"A run has {scale.max_steps:,} steps in place of {publication.steps:,}.")
    return reasons


def write_report(experiment: Experiment, result: dict[str, Any]) -> None:
    publication = experiment.publication
    header = ("Figure", "Ours", "Published")
    rows = [(figure["label"], figure["measured"], figure["published"]) for figure in result["figures"]]
    cells = [
        (label, format_metric(measured, "{:.4f}") or "none", format_metric(published, "{:g}") or "not stated")
        for label, measured, published in rows
    ]
    write_text(experiment.directory / "table.csv", format_csv(header, rows))
    write_text(experiment.directory / "table.tex", format_latex_table(header, cells))
    report = [f"# {publication.title}", f"A reproduction of {publication.credit}.", format_table(header, cells)]
    for title, reasons in (
        ("Scaled down", result["scaled_down"]),
        ("Differences at any scale", publication.differences),
    ):
        if reasons:
            report += [f"## {title}", "\n".join(f"- {escape_markdown(reason)}" for reason in reasons)]
    details = "README.md" if publication.experiment == "run" else "report.md"
    report.append(f"[The full report](runs/{publication.experiment}/{details}) has the curves.")
    write_result(experiment.directory, result, report)


def run_reproduction(name: str, experiment: Experiment, minutes: float | None) -> dict[str, Any]:
    """Start or resume the experiment, and return the content of `study.json`."""
    identity = {"study": "reproduction", "publication": name, "minutes": minutes}
    with open_study_directory(experiment.directory, "reproduction", identity) as directory:
        # The scale may depend on a timing, so a resumed experiment keeps the first one.
        stored_scale = json.loads((directory / RESULT_FILE).read_bytes()).get("scale")
        scale = Scale(**stored_scale) if stored_scale else experiment.choose_scale(minutes, None)
        write_result(directory, identity | {"scale": asdict(scale)})
        summary = summarize_experiment(experiment.publication, experiment.execute(scale))
        figures = [
            {"label": label, "measured": find_value(summary, path), "published": published}
            for label, path, published in experiment.publication.figures
        ]
        scaled_down = describe_scale(experiment, scale, summary)
        result = identity | {"scale": asdict(scale), "figures": figures, "scaled_down": scaled_down}
        write_report(experiment, result)
    return result
