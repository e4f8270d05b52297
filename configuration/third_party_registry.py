"""Everything that the zoo writes into other libraries' tables. Where a table is gone, nothing is written."""

import sys
from collections.abc import Callable, Iterable

import transformers
from transformers import AttentionInterface, AttentionMaskInterface


def add_to_table(module: str, table: str, key: str, value: object) -> None:
    mapping = getattr(sys.modules.get(module), table, None)
    if isinstance(mapping, dict):
        mapping.setdefault(key, value)


def add_lora_targets(model_type: str, targets: Iterable[str]) -> None:
    """Register LoRA's default targets, which PEFT looks up by model type."""
    add_to_table("peft.utils.constants", "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING", model_type, [*targets])


def add_causal_lm_name(name: str) -> None:
    """Register a class name, because under label smoothing Trainer shifts labels only for names that it knows."""
    add_to_table("transformers.models.auto.modeling_auto", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", f"slmzoo.{name}", name)


def add_auto_classes(classes: dict[str, type]) -> None:
    """Register an architecture's `classes`, which are keyed by the name of the Auto class that loads each."""
    config = classes["AutoConfig"]
    for name, cls in classes.items():
        getattr(transformers, name).register(config.model_type if cls is config else config, cls, exist_ok=True)


def add_attention(name: str, attend: Callable[..., object], make_mask: Callable[..., object]) -> None:
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, make_mask)
