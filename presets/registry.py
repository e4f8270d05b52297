"""Every preset by name. Importing this needs no torch."""

from ..runtime.errors import UsageError, suggest_name
from ..training.preset import Preset
from . import char_models, gdr, gpt_mini, indic_gpt, mor, sprint

PRESETS = {
    preset.name: preset for family in (mor, gdr, indic_gpt, gpt_mini, sprint, char_models) for preset in family.PRESETS
}
# The preset that `train` uses when no preset is named.
DEFAULT_PRESET = "sprint"
BUILT_IN = frozenset(PRESETS)


def get_preset(name: str | Preset) -> Preset:
    if isinstance(name, Preset):
        return name
    if name not in PRESETS:
        raise UsageError(
            f"There is no preset {name!r}. {suggest_name(name, list(PRESETS))} One of your own needs `plugin` FILE."
        )
    return PRESETS[name]


def list_presets() -> list[Preset]:
    """List the presets.

    Returns:
        Every built-in preset, followed by those that have been registered.
    """
    return list(PRESETS.values())
