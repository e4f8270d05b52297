"""What running a graph needs to know of its model, which is an export's `config.json`."""

import json
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel

from ...configuration.base import ZooConfig
from ...preprocessing.text_mode import get_text_mode
from ...records.weights_digest import hash_parameters
from ...runtime.errors import UsageError
from .constants import CONFIG_SECTION

VERSION = 1


class OnnxModelConfig(ZooConfig):
    """The config of an ONNX export. `num_hidden_layers` counts the cache layers."""

    model_type = "slmzoo_onnx"
    extrapolates_depth = True

    source_type: str = ""
    # A digest of the weights that were traced.
    source_weights: str = ""
    routed: bool = False
    # The graph contains the head. This field only selects the default sampling.
    copy_head: bool = False
    # The model's maximum recursion depth, and the depth that the export fixed.
    deepest: int | None = None
    depth: int | None = None

    @property
    def is_routed(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.routed

    @property
    def max_depth(self) -> int | None:
        return self.deepest


SHARED_FIELDS = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
SECTION_FIELDS = ("source_type", "source_weights", "character_level", "routed", "deepest", "depth", "copy_head")


def build_onnx_config(model: PreTrainedModel, context: int, depth: int | None = None) -> OnnxModelConfig:
    config = model.config.get_text_config()
    layer_count = getattr(config, "cache_slots", config.num_hidden_layers)
    if hasattr(config, "count_cache_layers"):
        layer_count = config.count_cache_layers(depth)
    fields = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": layer_count,
        "max_position_embeddings": context,
        "source_type": config.model_type,
        "source_weights": hash_parameters(model),
        "character_level": get_text_mode(config).is_list,
        "routed": getattr(config, "is_routed", False),
        "copy_head": getattr(config, "copy_head", False),
        "deepest": getattr(config, "max_depth", None),
        "depth": depth,
    }
    return OnnxModelConfig(**fields)


def to_config_dict(config: OnnxModelConfig, key_shape: tuple[int, int]) -> dict[str, object]:
    """Return `config.json`, which calls the model a Llama because other runtimes drive only types that they know.

    `key_shape` is the head count and head size of the first cache layer.
    """
    heads, size = key_shape
    return {
        "model_type": "llama",
        **{name: getattr(config, name) for name in SHARED_FIELDS},
        # Optimum ignores `head_dim` and derives the head size from this field.
        "num_attention_heads": max(config.hidden_size // size, heads),
        "num_key_value_heads": heads,
        "head_dim": size,
        CONFIG_SECTION: {"version": VERSION, **{name: getattr(config, name) for name in SECTION_FIELDS}},
    }


def to_classifier_config_dict(config: OnnxModelConfig, source: PreTrainedConfig) -> dict[str, object]:
    """Return `config.json`, which calls the model a DistilBERT because its graph has the same inputs and outputs."""
    settings = to_config_dict(config, (1, config.hidden_size))
    return {
        "model_type": "distilbert",
        "architectures": ["DistilBertForSequenceClassification"],
        "id2label": source.id2label,
        "pad_token_id": source.pad_token_id,
        **{name: settings[name] for name in (*SHARED_FIELDS, CONFIG_SECTION)},
    }


def read_onnx_config(directory: Path) -> OnnxModelConfig:
    try:
        settings = json.loads((directory / "config.json").read_bytes())
        if settings[CONFIG_SECTION]["version"] > VERSION:
            raise UsageError(f"{directory} was exported by a newer slmzoo; upgrade to use it")
        section = {"copy_head": False} | settings[CONFIG_SECTION]  # This key is optional.
        fields = {name: settings[name] for name in SHARED_FIELDS} | {name: section[name] for name in SECTION_FIELDS}
        return OnnxModelConfig(**fields)
    except UsageError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{directory} lacks the config.json that `slmzoo export --format onnx` writes") from error
