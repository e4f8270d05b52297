"""The card's summary of a model's config."""

import json
from pathlib import Path

from transformers import CONFIG_MAPPING

from ..configuration.base import ZooConfig
from ..modeling.hub_upload import get_pipeline_tag
from ..preprocessing.text_mode import get_text_mode
from ..records.run_record import RunRecord
from ..records.schema import ArchitectureInfo
from ..runtime.errors import UsageError
from ..runtime.formatting import format_name_list

# What most causal language models have, by Llama's name and then GPT-2's. The rest comes from `card_facts`.
COMMON_FIELDS = {
    "Vocabulary": ("vocab_size",),
    "Context": ("max_position_embeddings", "n_positions"),
    "Width": ("hidden_size", "n_embd"),
    "Layers": ("num_hidden_layers", "n_layer"),
    "Attention heads": ("num_attention_heads", "n_head"),
    "Key-value heads": ("num_key_value_heads",),
    "Feed-forward width": ("intermediate_size",),
    "Activation": ("hidden_act",),
    "Rotary base": ("rope_theta",),
    "Head tied to the embedding": ("tie_word_embeddings",),
}


def format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value == round(value) else f"{value:g}"
    return str(value)


def load_zoo_config(model_type: str, fields: dict[str, object]) -> ZooConfig | None:
    """Build the zoo config of `model_type`. Return None for a stock architecture, or a plugin that is not loaded."""
    config_class = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401
    return config_class.from_dict(dict(fields)) if config_class and issubclass(config_class, ZooConfig) else None


def describe_architecture(directory: Path, record: RunRecord) -> ArchitectureInfo:
    try:
        fields = json.loads((directory / "config.json").read_bytes())
        model_type = fields["model_type"]
        zoo_config = load_zoo_config(model_type, fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{directory} has no valid config.json. If its run is unfinished, run the command again."
        ) from error
    previous = record.architecture
    if zoo_config is None and previous and previous.model_type == model_type:
        return previous
    common = {
        label: next((fields[key] for key in keys if key in fields), None) for label, keys in COMMON_FIELDS.items()
    }
    info = (
        {"Model type": model_type, "Parameters": record.parameters}
        | common
        | (zoo_config.card_facts() if zoo_config else {})
    )
    pipeline_tag = get_pipeline_tag(fields)
    if pipeline_tag != "text-generation":
        info["Labels"] = format_name_list([str(label) for label in fields.get("id2label", {}).values()], 50) or None
        info["Head tied to the embedding"] = None
    elif fields.get("copy_head"):
        info["Copy head"] = True
    architecture = ArchitectureInfo(
        title=model_type,
        model_type=model_type,
        has_own_code="auto_map" in fields,
        has_chat_template=(directory / "chat_template.jinja").exists() or None,
        pipeline_tag=None if pipeline_tag == "text-generation" else pipeline_tag,
        context=common["Context"],
        facts={label: format_value(value) for label, value in info.items() if value is not None},
    )
    # A stock export keeps the name and credit of the design that it came from.
    origin = record.about.exported_from
    source_config = zoo_config or (
        load_zoo_config(origin, record.settings.config if record.settings else {}) if origin else None
    )
    if previous and not zoo_config:
        architecture.title = previous.title
        architecture.credit = previous.credit
        architecture.is_list = previous.is_list
        architecture.reported = previous.reported
    elif source_config:
        architecture.title = source_config.title or model_type
        architecture.credit = source_config.get_attribution()
        architecture.is_list = get_text_mode(source_config).is_list
        if record.kind == "imported":
            architecture.reported = source_config.reported_figures.get(record.about.origin or "", {})
    return architecture
