"""Arms compared over paired seeds, with the same data, order, tokenizer and budget."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..cards.update import save_with_card
from ..evaluation.flops import measure_flops_per_token
from ..evaluation.lm_eval_tasks import expand_tasks, run_tasks
from ..evaluation.statistics import compute_paired_difference
from ..inference.loading import load
from ..modeling.loss import IGNORE_INDEX
from ..preprocessing.sources import DataArgument
from ..presets.run_config import resolve_train_config
from ..records.run_record import RunRecord, to_json_dict
from ..runtime.errors import UsageError
from ..training.data_loading import build_dataset
from ..training.dataset import StepBatchDataset
from ..training.overrides import Overrides
from ..training.run_config import RunConfig
from ..training.setup import get_sequence_length
from .ablation_report import format_ablation_report, write_ablation_tables
from .arms import (
    equalize_flops,
    list_differences,
    match_baseline_data,
    match_parameter_count,
    parse_arm,
)
from .common import (
    get_command_subject,
    get_held_out_loss,
    get_run_directory,
    open_study_directory,
    plan_study,
    run_allowing_divergence,
    write_result,
)
from .curves import draw_seed_curves
from .gdr_criteria import GDR_PAIRS, check_gdr_gates

TRAIN_LOSS_BATCHES = 16
# Choosing a best step would give the arms different budgets.
STUDY_SETTINGS = {"keep_best": False, "patience": None, "samples": 0, "validations": 4}


def add_study_metrics(config: RunConfig, record: RunRecord, tasks: list[str], limit: int | None) -> None:
    """Add to a finished run's record what only a study needs."""
    missing_tasks = [task for task in tasks if task not in record.tasks]
    if record.status != "finished" or (record.training.seen_text_loss is not None and not missing_tasks):
        return
    model, tokenizer = load(config.directory)
    corpus, _ = build_dataset(config, record.data)
    batches = StepBatchDataset(
        corpus, config.recipe, get_sequence_length(model, config.recipe), model.config.isolates_documents, config.seed
    )
    nats = tokens = 0.0
    for step in np.unique(np.linspace(0, max(0, record.training.steps - 1), TRAIN_LOSS_BATCHES).astype(int)):
        batch = {name: value.to(model.device) for name, value in batches[int(step)].items()}
        with torch.no_grad():
            nats += model(**batch, num_items_in_batch=1, return_logits=False, use_cache=False).loss.item()
        tokens += (batch.pop("shift_labels") != IGNORE_INDEX).sum().item()
        if step == 0:
            record.training.forward_flops_per_token = measure_flops_per_token(model, batch)
    record.training.seen_text_loss = nats / tokens
    if missing_tasks:
        record.tasks |= run_tasks(model, tokenizer, missing_tasks, limit)
    save_with_card(config.directory, record)


def summarize_run(record: RunRecord) -> dict[str, Any]:
    stat_names = ("tokens", "seconds", "seen_text_loss", "forward_flops_per_token", "hardware")
    test = record.scores.get("test")
    return {name: record.training[name] for name in stat_names} | {
        "seed": record.settings and record.settings.seed,
        "parameters": record.parameters,
        "held_out": get_held_out_loss(record, "test"),
        "bits_per_byte": test and test.bits_per_byte,
        "mean_depth": test and test.mean_depth,
        "tasks": to_json_dict(record.tasks),
    }


def compare_arms(runs: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    baseline, *others = runs
    pairs = [(arm, baseline) for arm in others] + [pair for pair in GDR_PAIRS if set(pair) <= runs.keys()]
    pairs = list({frozenset(pair): pair for pair in pairs}.values())

    def compute_difference(pair: tuple[str, str], metric: str) -> dict[str, object]:
        arm_losses, other_losses = ([run[metric] for run in runs[arm]] for arm in pair)
        return asdict(compute_paired_difference(arm_losses, other_losses, len(pairs)))

    return [
        {"arm": pair[0], "against": pair[1]}
        | {name: compute_difference(pair, name) for name in ("held_out", "seen_text_loss")}
        for pair in pairs
    ]


def run_ablation(
    arms: Sequence[str],
    data: DataArgument | None = None,
    *,
    out: str | os.PathLike[str],
    seeds: int = 5,
    max_steps: int | None = None,
    minutes: float | None = None,
    equal: str = "tokens",
    set: Overrides | None = None,
    tasks: str | Sequence[str] | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    tflops: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Compare arms over paired seeds.

    Args:
        arms: Each is `PRESET[,key=value]...`. The first is the baseline.
        data: The training data, as for `train`.
        out: The study's directory.
        seeds: The number of seeds.
        max_steps: The first arm's steps.
        minutes: Gives every arm equal time instead.
        equal: "tokens"; "flops", which changes the arms' steps; or "params", which changes their MLPs' size.
        set: Recipe and config fields for every arm.
        tasks: lm-evaluation-harness tasks to run on each model.
        limit: The maximum number of examples for each task.
        dry_run: Return a plan instead, and write nothing.
        tflops: With `dry_run`, plan for a machine that sustains this many TFLOP/s.
        **options: Further arguments of `train`.

    Returns:
        The content of `study.json`.

    Raises:
        UsageError: If the arms would see different data, or `out` holds another study.
    """
    if equal not in ("tokens", "flops", "params") or (equal == "flops" and minutes is not None):
        raise UsageError("`equal` takes tokens, flops or params. With `minutes`, time is equal, so flops cannot be.")
    subject = get_command_subject(options | {"set": set, "equal": equal})
    if len(arms) < 2 or len({*arms}) < len(arms) or seeds < 1:
        raise UsageError("An ablation needs two or more different arms and at least one seed")
    # One size for all arms, whatever each would choose.
    options |= {
        "size": options.get("size", "small"),
        "minutes": minutes,
        "max_steps": 300 if max_steps is None and minutes is None else max_steps,
    }

    def resolve_config(arm: str, seed: int, **overrides: object) -> RunConfig:
        preset, changes = parse_arm(arm)
        return resolve_train_config(
            preset,
            data,
            out=get_run_directory(Path(out), f"{arm}-seed{seed}"),
            seed=seed,
            set=STUDY_SETTINGS | dict(set or {}) | changes | overrides,
            dry_run=dry_run,
            tflops=tflops,
            **options,
        )

    first = resolve_config(arms[0], 0)
    resizing = {
        arm: match_parameter_count(arm, first, partial(resolve_config, arm, 0)) if equal == "params" else {}
        for arm in arms
    }
    configs = [
        (arm, match_baseline_data(first, resolve_config(arm, seed, **resizing[arm])))
        for seed in range(seeds)
        for arm in arms
    ]
    if dry_run:
        configs = equalize_flops(configs, True) if equal == "flops" else configs
        return plan_study("ablation", configs, tflops) | {"differences": list_differences(dict(configs))}
    records: dict[str, list[RunRecord]] = {arm: [] for arm in arms}
    with open_study_directory(out, "ablation", subject) as directory:
        configs = equalize_flops(configs, False) if equal == "flops" else configs
        for arm, config in configs:
            records[arm].append(run_allowing_divergence(config))
            add_study_metrics(config, records[arm][-1], expand_tasks(tasks or []), limit)
        against = "time" if minutes else "flops" if equal == "flops" else "tokens"
        draw_seed_curves(records, against, directory / "curves.png")
        runs = {arm: list(map(summarize_run, arm_records)) for arm, arm_records in records.items()}
        result = {
            "study": "ablation",
            **subject,
            "differences": list_differences(dict(configs)),
            "runs": runs,
            "comparisons": compare_arms(runs),
            "gates": check_gdr_gates(runs),
        }
        write_ablation_tables(result, directory)
        write_result(directory, result, format_ablation_report(result, directory))
    return result
