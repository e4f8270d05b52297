"""`slmzoo.get_config`: a preset's model config, for the user's own script."""

from typing import Any

from ..runtime.errors import UsageError, suggest_name
from ..training.auto_size import ModelDimensions, choose_head_count
from ..training.overrides import list_config_fields, make_config
from ..training.preset import ConfigOverrides, Preset
from .registry import DEFAULT_PRESET, get_preset

# These must be consistent with the hidden size.
WIDTH_FIELDS = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "grade_sizes")


def derive_dependent_fields(preset: Preset, shape: ConfigOverrides, overrides: dict[str, Any]) -> ConfigOverrides:
    """Return new values for the fields of `shape` that `overrides` would make inconsistent."""
    fields: ConfigOverrides = {}
    width = overrides.get("hidden_size")
    if preset.scale and isinstance(width, int) and width > 0:
        heads = overrides.get("num_attention_heads") or choose_head_count(width)
        scaled = preset.scale(ModelDimensions(width, 1, heads, vocabulary=1, dropout=0, tokens=1, epochs=1))
        fields = {name: scaled[name] for name in WIDTH_FIELDS if name in scaled}
    layers = overrides.get("num_hidden_layers")
    if isinstance(layers, int) and hasattr(make_config(preset.model_type, shape), "perception_layers"):
        fields |= dict.fromkeys(("perception_layers", "expression_layers"), max(1, layers // 3))
    if shape.get("value_embeddings") and "vocab_size" in overrides:
        fields["value_embeddings"] = overrides["vocab_size"]
    return fields


def get_config(preset: str | Preset = DEFAULT_PRESET, size: str = "small", **overrides: Any) -> Any:
    """Return a preset's config, for `AutoModelForCausalLM.from_config`.

    Args:
        preset: A preset or its name.
        size: "tiny", "small" or "paper".
        **overrides: Config fields. Those that depend on an overridden size, such as GDR's `grade_sizes`, follow it.

    Returns:
        An instance of the architecture's config class.

    Raises:
        UsageError: If the preset, the size or a field is unknown, or a value is invalid.
    """
    if size == "auto":
        raise UsageError("size 'auto' depends on a run's text and budget; choose tiny, small or paper")
    selected_preset = get_preset(preset)
    names = [field.name for field in list_config_fields(selected_preset.model_type)]
    if unknown := sorted(overrides.keys() - names):
        raise UsageError(f"There is no config field {unknown[0]!r}. {suggest_name(unknown[0], names)}")
    shape = selected_preset.shape(size)
    return make_config(
        selected_preset.model_type, shape | derive_dependent_fields(selected_preset, shape, overrides) | overrides
    )
