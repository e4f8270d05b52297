"""`slmzoo settings`."""

from dataclasses import dataclass

from ..presets.registry import get_preset
from ..runtime.dataclass_utils import get_field_docs
from ..training.overrides import DERIVED_FIELDS, list_config_fields, make_config
from ..training.preset import Preset
from ..training.pretrain import get_default_recipe
from ..training.recipes import GROUPS


@dataclass(frozen=True)
class SettingInfo:
    group: str
    name: str
    value: object
    meaning: str


def list_settings(preset: str | Preset = "sprint", *, size: str = "small", recipe: str = "fast") -> list[SettingInfo]:
    """List the keys that `set` accepts for a preset.

    Args:
        preset: The preset or its name.
        size: "tiny", "small" or "paper".
        recipe: "fast" or "published".

    Returns:
        Each key with its value and its meaning.

    Raises:
        UsageError: If the preset, size or recipe is unknown.
    """
    resolved_preset = get_preset(preset)
    config = make_config(resolved_preset.model_type, resolved_preset.shape(size))
    resolved_recipe = get_default_recipe(resolved_preset, recipe, size, True)
    field_docs = get_field_docs(type(config))
    names = [field.name for field in list_config_fields(resolved_preset.model_type) if field.name not in DERIVED_FIELDS]
    settings = [SettingInfo("Model", name, getattr(config, name), field_docs[name]) for name in names]
    for title, group in GROUPS.items():
        settings += [
            SettingInfo(title, name, getattr(resolved_recipe, name), text)
            for name, text in get_field_docs(group).items()
        ]
    return settings
