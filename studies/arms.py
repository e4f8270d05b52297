"""The arms of an ablation: what they must share, and how they differ."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from ..evaluation.flops import estimate_flops_per_token, estimate_training_flops_per_token
from ..preprocessing.config import DataConfig
from ..records.run_directory import read_existing_run
from ..records.schema import TrainingBudget
from ..runtime.errors import UsageError
from ..training.data_loading import build_dataset
from ..training.run_config import RunConfig
from ..training.setup import get_sequence_length

# With equal parameters, an arm may differ from the baseline by this fraction.
PARAMETER_TOLERANCE = 0.01


def parse_arm(arm: str) -> tuple[str, dict[str, str]]:
    preset, *changes = re.split(r",(?=\w+=)", arm)
    return preset, dict(change.split("=", 1) for change in changes)


def get_arm_sequence_length(config: RunConfig) -> int:
    return get_sequence_length(config.model.build_placeholder(has_weights=False), config.recipe)


def match_baseline_data(first: RunConfig, config: RunConfig) -> RunConfig:
    """Give `config` the first arm's data, tokenizer and token count."""
    if config.known_text_size:  # How much of a default stream is read depends on the model's speed.
        config = replace(config, recipe=replace(config.recipe, max_tokens=first.recipe.max_tokens))
    for name in (*(field.name for field in fields(DataConfig)), "packing", "min_document_tokens"):
        if getattr(config.recipe, name) != getattr(first.recipe, name):
            raise UsageError(f"The arms would see different data: they differ in {name}. Give it one value with `set`.")
    if get_arm_sequence_length(config) != get_arm_sequence_length(first):
        raise UsageError("The arms differ in context; give them one `set` sequence_length")
    if config.tokenizer.is_list != first.tokenizer.is_list:
        raise UsageError("Names presets and text presets cannot share a tokenizer, so they cannot share an ablation")
    if config.tokenizer.kind == first.tokenizer.kind and config.tokenizer.size != first.tokenizer.size:
        raise UsageError("The arms share one tokenizer; give them one `set` vocab_size")
    budget = first.budget
    if budget.steps:
        steps, remainder = divmod(budget.steps * first.recipe.batch_size, config.recipe.batch_size)
        if remainder:
            raise UsageError("`max_steps` x the first arm's batch_size must divide by every arm's batch_size")
        budget = TrainingBudget(steps)
    recipe = replace(config.recipe, score_chars=first.recipe.score_chars, prefix_space=first.recipe.prefix_space)
    baseline_record = read_existing_run(first.directory)
    shared = {
        "sources": first.sources,
        "tokenizer": first.tokenizer,
        "repeated_data": baseline_record.data if baseline_record else None,
    }
    return replace(config, recipe=recipe, budget=budget, **shared)


def equalize_flops(configs: list[tuple[str, RunConfig]], dry_run: bool) -> list[tuple[str, RunConfig]]:
    """Give each arm the number of steps that takes as many FLOPs as the first arm's."""
    corpus = None if dry_run else build_dataset(configs[0][1])[0]

    def estimate_cost(config: RunConfig) -> float:
        if corpus is None:
            model = config.model.build_placeholder(has_weights=False)
            return estimate_training_flops_per_token(model, get_sequence_length(model, config.recipe))
        model = config.model.build(corpus).model
        return estimate_flops_per_token(model, get_sequence_length(model, config.recipe))

    costs = {arm: estimate_cost(config) for arm, config in dict(configs).items()}
    baseline = costs[configs[0][0]]
    return [
        (arm, replace(config, budget=TrainingBudget(max(1, round((config.budget.steps or 1) * baseline / costs[arm])))))
        for arm, config in configs
    ]


def count_planned_parameters(config: RunConfig) -> int:
    return config.model.build_placeholder(False).num_parameters()


def match_parameter_count(arm: str, baseline: RunConfig, resolve_config: Callable[..., RunConfig]) -> dict[str, int]:
    """Return the MLP size that gives the arm as many parameters as `baseline`. `resolve_config` takes overrides."""
    expected = count_planned_parameters(baseline)
    config = resolve_config()
    actual = count_planned_parameters(config)
    size = config.settings.config.get("intermediate_size")
    overrides = {}
    if actual != expected and size and "intermediate_size" not in parse_arm(arm)[1]:
        parameters_per_unit = count_planned_parameters(resolve_config(intermediate_size=size + 1)) - actual
        change = max(1 - size, round((expected - actual) / max(1, parameters_per_unit)))
        overrides = {"intermediate_size": size + change}
        actual += change * parameters_per_unit
    if abs(actual / expected - 1) > PARAMETER_TOLERANCE:
        raise UsageError(
            f"`equal` params changes intermediate_size, which brings {arm} no closer than {actual:,} parameters to the "
            f"baseline's {expected:,}. Give the arm another size."
        )
    return overrides


def list_differences(configs: Mapping[str, RunConfig]) -> dict[str, dict[str, Any]]:
    """Return each setting in which the arms differ, with its value by arm. An arm that lacks a setting is left out."""
    settings = {
        arm: {
            "architecture": config.model.build_placeholder(False).config.model_type,
            "steps": config.budget.steps,
            **config.settings.config,
            **config.settings.recipe,
        }
        for arm, config in configs.items()
    }
    names = dict.fromkeys(name for values in settings.values() for name in values)
    first, *others = settings.values()
    return {
        name: {arm: values[name] for arm, values in settings.items() if name in values}
        for name in names
        if any(values.get(name, ...) != first.get(name, ...) for values in others)
    }
