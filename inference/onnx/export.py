"""Writes a model's graphs, once the trace has been checked against the model."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from ...modeling.cache import preallocate_cache
from ...runtime.errors import UsageError, truncate_message
from ...runtime.logging_utils import log_info
from ...runtime.state_isolation import preserve_rng_state
from .config import OnnxModelConfig
from .constants import GRAPH_FILES
from .graph_capture import trace_model
from .quantization import convert_precision
from .session import OnnxSession

# Protobuf holds no more than 2 GiB, so larger weights go into a file beside the graph.
MAX_FILE_BYTES = 2 * 10**9
# A fraction of the largest logit.
TOLERANCE = 1e-3
PROBE_ROWS = 3
PROBE_TOKENS = 8


def save_graph(traced: ir.Model, precision: str, directory: Path) -> Path:
    model = convert_precision(traced, precision)
    path = directory / GRAPH_FILES[precision]
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(model, path, external_data=f"{path.name}_data" if size > MAX_FILE_BYTES else None)
    return path


@torch.no_grad()
def check_logits_match(
    model: PreTrainedModel, session: OnnxSession, config: OnnxModelConfig, depth: int | None
) -> bool:
    """Compare the graph with the model on a padded prompt and then single tokens, at untraced sizes."""
    length = min(PROBE_TOKENS, config.max_position_embeddings)
    ids = torch.randint(config.vocab_size, (PROBE_ROWS, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, 0] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    options = {} if depth is None else {"depth": depth}
    expected = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False, **options).logits
    cache = preallocate_cache(config.count_cache_layers(), length)
    ends = range(max(1, length // 2), length + 1)
    parts = [
        session.run(ids[:, start:end], mask[:, :end], positions[:, start:end], 0, cache)["logits"]
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    errors = (torch.from_numpy(np.concatenate(parts, 1)) - expected)[mask.bool()]
    return bool(errors.abs().max() <= TOLERANCE * expected.abs().max())


def write_graphs(
    model: PreTrainedModel, config: OnnxModelConfig, depth: int | None, precisions: Iterable[str], directory: Path
) -> tuple[int, int]:
    """Write the graphs, and return the head count and head size of the first cache layer."""
    log_info("Tracing the model for ONNX Runtime")
    prefix = f"This {config.source_type} model cannot be traced to ONNX"
    try:
        with preserve_rng_state():
            traced = trace_model(model, depth)
    except Exception as error:  # Model code and the tracer can fail in any way.
        raise UsageError(f"{prefix}: {truncate_message(error, 200)}") from error
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temp_directory:
        session = OnnxSession(save_graph(traced, "f32", Path(temp_directory)))
        if not check_logits_match(model, session, config, depth):
            raise UsageError(f"{prefix}: the graph's logits differ from the model's")
        key_shape = session.shapes[0][0]
        del session
    for precision in precisions:
        save_graph(traced, precision, directory)
    return key_shape
