"""The files, inputs and outputs of an ONNX export, by Optimum's and Transformers.js's names."""

import os
from pathlib import Path

GRAPH_DIRECTORY = "onnx"
# Our part of an export's config.json.
CONFIG_SECTION = "slmzoo_onnx"
GRAPH_FILES = {"f32": "model.onnx", "int8": "model_int8.onnx", "int4": "model_q4.onnx"}
TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
LOGITS_TO_KEEP = "num_logits_to_keep"
# The operators that ONNX Runtime adds to the standard.
RUNTIME_DOMAIN = "com.microsoft"
# In a graph's metadata: the cache slots whose outputs may be written over their inputs.
IN_PLACE = "slmzoo.in_place_slots"


def get_past_names(slot: int) -> tuple[str, str]:
    return f"past_key_values.{slot}.key", f"past_key_values.{slot}.value"


def get_present_names(slot: int) -> tuple[str, str]:
    return f"present.{slot}.key", f"present.{slot}.value"


def is_export(directory: str | os.PathLike[str]) -> bool:
    """Return whether `directory` is an ONNX export. A downloaded repo that has the weights too is not."""
    config_path = Path(directory, "config.json")
    has_graph = any(Path(directory, GRAPH_DIRECTORY, name).is_file() for name in GRAPH_FILES.values())
    has_config_section = config_path.is_file() and f'"{CONFIG_SECTION}"'.encode() in config_path.read_bytes()
    return (has_graph or has_config_section) and not any(Path(directory).glob("*.safetensors"))
