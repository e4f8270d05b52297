"""Registers architectures with the Auto classes: every one in this directory on import, and others on request."""

import pkgutil
from importlib import import_module
from pathlib import Path

from ..configuration.third_party_registry import add_auto_classes
from .causal_lm import ZooForCausalLM

CLASSES: dict[str, type] = {}
LANGUAGE_MODELS: dict[str, type[ZooForCausalLM]] = {}


def register_architecture(language_model: type[ZooForCausalLM]) -> None:
    config = vars(language_model)["config_class"]
    model = language_model.model_class
    classes = language_model.auto_classes() | {"AutoModel": model, "AutoModelForCausalLM": language_model}
    add_auto_classes(classes)
    CLASSES.update({cls.__name__: cls for cls in classes.values()})
    LANGUAGE_MODELS[config.model_type] = language_model


def register_builtin_architectures() -> None:
    for module_info in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f".{module_info.name}", __package__)
        for cls in list(vars(module).values()):
            if isinstance(cls, type) and issubclass(cls, ZooForCausalLM) and "config_class" in vars(cls):
                register_architecture(cls)


register_builtin_architectures()
