"""Applying `--set` to a recipe and a model config."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..configuration.base import ZooConfig, matches_type
from ..runtime.errors import UsageError, suggest_name
from .recipes import Recipe

# These follow from the tokenizer and the preset.
DERIVED_FIELDS = ("pad_token_id", "bos_token_id", "eos_token_id", "character_level", "use_cache")
# A value for each field by name, as it is or as command-line text.
Overrides = Mapping[str, object]


def parse_field_value(name: str, value: object, kind: Any) -> object:
    """Read command-line text as the field's type."""
    if isinstance(value, str) and not matches_type(value, kind):
        text = value.lower().replace("none", "null").replace("_", "")
        for candidate in (text, f"[{text}]", f"0{text}"):
            try:
                parsed = json.loads(candidate)
            except ValueError:
                continue
            should_cast_to_int = isinstance(parsed, float) and parsed.is_integer() and not matches_type(parsed, kind)
            if matches_type(parsed := int(parsed) if should_cast_to_int else parsed, kind):
                return parsed
    if not matches_type(value, kind):
        expected = " or ".join(get_args(kind)) if get_origin(kind) is Literal else getattr(kind, "__name__", kind)
        raise UsageError(f"{name} must be {expected}, not {value!r}")
    return value


def list_config_fields(model_type: str) -> list[dataclasses.Field[object]]:
    """Return the config's fields, less those that every Transformers model has."""
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [field for field in dataclasses.fields(CONFIG_MAPPING[model_type]) if field.name not in inherited]


def apply_overrides(recipe: Recipe, model_type: str | None, overrides: Overrides) -> tuple[Recipe, dict[str, object]]:
    """Return the changed recipe, and the changes that belong to the model's config."""
    recipe_fields = {field.name: field.type for field in dataclasses.fields(Recipe)}
    config_fields = {field.name: field.type for field in list_config_fields(model_type)} if model_type else {}
    field_types = recipe_fields | {name: kind for name, kind in config_fields.items() if name not in DERIVED_FIELDS}
    if unknown := sorted(overrides.keys() - field_types):
        raise UsageError(f"There is no setting {unknown[0]!r}. {suggest_name(unknown[0], list(field_types))}")
    values = {name: parse_field_value(name, value, field_types[name]) for name, value in overrides.items()}
    changed = dataclasses.replace(recipe, **{name: values.pop(name) for name in recipe_fields if name in values})
    return changed, values


def check_length(recipe: Recipe, overrides: Overrides, context: int) -> None:
    """Reject a `sequence_length` override above the context. A recipe's own length is clamped instead."""
    if "sequence_length" in overrides and (recipe.sequence_length or 0) > context:
        raise UsageError(f"sequence_length exceeds the model's context, max_position_embeddings={context}")


def make_config(model_type: str, shape: Mapping[str, object]) -> ZooConfig:
    from transformers.activations import ACT2FN

    if (activation := str(shape.get("hidden_act", "gelu"))) not in ACT2FN:
        raise UsageError(f"There is no activation {activation!r}. {suggest_name(activation, list(ACT2FN))}")
    try:
        return CONFIG_MAPPING[model_type](**shape)  # pyright: ignore[reportReturnType, reportArgumentType]
    except ValueError as error:
        raise UsageError(str(error)) from error
