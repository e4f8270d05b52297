"""`int8=True` for a model that was not exported: it is traced once, and its graph is kept in the cache."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers import PreTrainedModel
from xxhash import xxh3_128_hexdigest

from ... import __version__
from ...runtime.atomic_io import get_cache_directory, stage_directory
from ...runtime.errors import UsageError
from .config import build_onnx_config
from .constants import GRAPH_FILES
from .model import OnnxForCausalLM, SessionCache
from .session import OnnxSession


def load_int8_model(load: Callable[[], PreTrainedModel], model: PreTrainedModel, context: int) -> OnnxForCausalLM:
    """Wrap the cached int8 graphs of `model`.

    `load` reloads it for tracing, so its fp32 weights need not stay in memory.
    """
    config = build_onnx_config(model, context)
    identity = (__version__, config.source_weights, model.config.to_json_string())
    threads = torch.get_num_threads()  # A graph may be opened within `generate`, where torch has one thread.

    def open_at_depth(depth: int | None) -> OnnxSession:
        directory = get_cache_directory() / "int8" / xxh3_128_hexdigest(repr((identity, depth)).encode())
        try:
            return OnnxSession(directory / GRAPH_FILES["int8"], threads)
        except UsageError:  # It is absent, or damaged.
            write_graph(depth, directory)
        return OnnxSession(directory / GRAPH_FILES["int8"], threads)

    def write_graph(depth: int | None, directory: Path) -> None:
        from .export import write_graphs  # The exporter takes seconds to import.

        source = load()
        if build_onnx_config(source, context).source_weights != config.source_weights:
            raise UsageError(f"The weights of {config.name_or_path} have changed since it was loaded; load it again")
        with stage_directory(directory) as staging:
            write_graphs(source, config, depth, ["int8"], staging)

    config.name_or_path = model.name_or_path
    converted = OnnxForCausalLM(config, SessionCache(open_at_depth), "int8")
    converted.generation_config = model.generation_config
    return converted
