"""Any causal language model or sequence classifier as a directory in Optimum's layout."""

import json
from pathlib import Path

from tokenizers import pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..inference.capabilities import get_capabilities, get_context_length
from ..inference.onnx.classifier_export import write_classifier_graphs
from ..inference.onnx.config import build_onnx_config, to_classifier_config_dict, to_config_dict
from ..inference.onnx.constants import GRAPH_DIRECTORY, GRAPH_FILES
from ..inference.onnx.export import write_graphs
from ..preprocessing.sentencepiece_converter import split_before_spaces

DEFAULT_PRECISIONS = ("f32", "int8")


def write_onnx(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    precision: str | None,
    depth: int | None,
    directory: Path,
) -> None:
    config = build_onnx_config(model, get_context_length(model.config), depth)
    precisions = [precision] if precision else DEFAULT_PRECISIONS
    if get_capabilities(model).is_classifier:
        config.max_position_embeddings = min(config.max_position_embeddings, tokenizer.model_max_length)
        write_classifier_graphs(model, precisions, directory / GRAPH_DIRECTORY)
        settings = to_classifier_config_dict(config, model.config)
        tokenizer.padding_side = "right"
    else:
        settings = to_config_dict(config, write_graphs(model, config, depth, precisions, directory / GRAPH_DIRECTORY))
        model.generation_config.save_pretrained(directory)
    external_data_counts = {
        name: 1 for name in GRAPH_FILES.values() if (directory / GRAPH_DIRECTORY / f"{name}_data").exists()
    }
    default = {"f32": "fp32", "int8": "int8", "int4": "q4"}[precisions[0]]
    settings["transformers.js_config"] = {"dtype": default, "use_external_data_format": external_data_counts}
    (directory / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    backend = tokenizer.backend_tokenizer
    if repr(backend.pre_tokenizer) == repr(pre_tokenizers.Split(" ", "merged_with_next")):
        backend.pre_tokenizer = split_before_spaces()
    # Transformers.js reads a chat template only from the tokenizer's settings.
    tokenizer.save_pretrained(directory, save_jinja_files=False)
