"""`slmzoo.register`: a researcher's own architecture, from a file outside the package."""

import importlib.util
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING

from ..configuration.base import ZooConfig
from ..modeling.causal_lm import ZooForCausalLM
from ..modeling.registry import register_architecture
from ..modeling.remote_code import collect_flat_sources, has_source
from ..runtime.errors import UsageError
from ..training.overrides import make_config
from ..training.preset import ConfigOverrides, Preset
from ..training.pretrain import count_parameters
from ..training.recipes import Recipe
from .gpt_mini import C4_GPT_MINI
from .registry import BUILT_IN, PRESETS, get_preset


def list_export_formats(model: type[ZooForCausalLM], config: ZooConfig) -> tuple[str, ...]:
    try:
        with torch.device("meta"):
            builtin_config, _ = model(config).to_stock()
    except ValueError:
        return ()
    return ("transformers", "gguf") if builtin_config.model_type in ("gpt2", "llama") else ("transformers",)


def find_family_preset(config: type[ZooConfig]) -> Preset:
    """Return the first built-in preset whose config class `config` subclasses, or else C4 GPT-mini."""
    built_in_presets = (preset for preset in PRESETS.values() if preset.name in BUILT_IN)
    return next(
        (preset for preset in built_in_presets if issubclass(config, CONFIG_MAPPING[preset.model_type])), C4_GPT_MINI
    )


def register(
    model: type[ZooForCausalLM],
    name: str | None = None,
    *,
    base: str | None = None,
    summary: str | None = None,
    sizes: dict[str, ConfigOverrides] | None = None,
    fast: Recipe | None = None,
    published: Recipe | None = None,
) -> Preset:
    """Add an architecture to the Auto classes, and a preset of it to the zoo.

    Args:
        model: The architecture's causal language model class.
        name: The preset's name. The default is the config's `model_type`.
        base: The preset whose sizes, recipes, tokenizer and data it inherits. The default is the first preset of the
            built-in architecture that `model` subclasses, or else C4 GPT-mini.
        summary: One line for `slmzoo list`. The default is the first line of the config's docstring.
        sizes: Config fields for "tiny", "small" or "paper", over the base's.
        fast: The default recipe, in place of the base's.
        published: The published recipe, in place of the base's.

    Returns:
        The preset.

    Raises:
        UsageError: If a built-in has the name, or a checkpoint could not carry the classes.
    """
    class_attributes = vars(model) if isinstance(model, type) and issubclass(model, ZooForCausalLM) else {}
    config = class_attributes.get("config_class")
    model_config = getattr(class_attributes.get("model_class"), "config_class", None)
    if config is None or model_config is not config or not vars(config).get("model_type"):
        raise UsageError(
            "register takes a subclass of ZooForCausalLM that sets model_class and config_class, whose model_class "
            "sets the same config_class, and whose config sets a model_type"
        )
    name = name or str(config.model_type)
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f"A preset's name takes letters, digits, - _ and . only, not {name!r}")
    is_builtin = model.__module__.startswith("slmzoo.")
    if name in BUILT_IN or (
        not is_builtin and any(PRESETS[existing].model_type == config.model_type for existing in BUILT_IN)
    ):
        raise UsageError(f"The zoo has a preset {name!r} or a model_type {config.model_type!r} already; choose others")
    base_preset = get_preset(base) if base else find_family_preset(config)
    if unknown := (sizes or {}).keys() - base_preset.sizes.keys():
        raise UsageError(f"sizes may name {', '.join(base_preset.sizes)}, not {', '.join(sorted(unknown))}")
    classes = {cls.__name__: cls for cls in (config, model.model_class, model)}
    try:  # Fail at registration, not when the trained model is saved.
        if all(map(has_source, classes.values())):
            collect_flat_sources(classes)
    except ValueError as error:
        raise UsageError(str(error)) from error
    register_architecture(model)

    shapes = {
        size: {key: value for key, value in shape.items() if hasattr(config, key)} | (sizes or {}).get(size, {})
        for size, shape in base_preset.sizes.items()
    }
    configs = [make_config(config.model_type, shapes[size]) for size in ("small", "paper") if size in shapes]
    is_related = issubclass(config, CONFIG_MAPPING[base_preset.model_type])
    inherited_recipe = base_preset.fast if base or is_related else Recipe(warm_start=config.has_attention)
    PRESETS[name] = replace(
        base_preset,
        name=name,
        summary=summary or str(config.__doc__ or name).strip().partition("\n")[0],
        model_type=config.model_type,
        sizes=shapes,
        # The base's sizing rule would override the caller's sizes, and knows nothing of an unrelated architecture.
        scale=base_preset.scale if is_related and not sizes else None,
        fast=fast or inherited_recipe,
        published=published or base_preset.published,
        parameters=tuple(map(count_parameters, configs)),
        exports=list_export_formats(model, configs[0]),
    )
    return PRESETS[name]


def load_plugin(file: str | os.PathLike[str]) -> None:
    """Run a Python file that calls `slmzoo.register`."""
    path = Path(file).resolve()
    name = "slmzoo_plugin_" + re.sub(r"\W", "_", path.stem)
    spec = importlib.util.spec_from_file_location(name, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UsageError(f"`plugin` {file}: no such Python file")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
