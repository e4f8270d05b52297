"""Tracing a sequence classifier to a graph from `input_ids` and `attention_mask` to `logits`."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import PreTrainedModel

from ...runtime.errors import UsageError, truncate_message
from ...runtime.logging_utils import log_info
from ...runtime.state_isolation import preserve_rng_state
from .export import TOLERANCE, save_graph
from .graph_capture import convert_program, make_traceable_copy, remove_metadata, suppress_logging, use_traced_attention
from .session import open_runtime

INPUT_NAMES = ("input_ids", "attention_mask")


class ClassifierWrapper(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def make_padded_batch(model: PreTrainedModel, rows: int, length: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(model.config.get_text_config().vocab_size, (rows, length), generator=generator)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[0, -1] = 0
    input_ids[0, -1] = model.config.pad_token_id
    return input_ids, attention_mask


def trace_classifier(model: PreTrainedModel) -> ir.Model:
    traceable_model = make_traceable_copy(model)
    traceable_model.config.use_cache = False
    if hasattr(model, "model_class"):
        use_traced_attention(traceable_model)
    axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    with suppress_logging():
        inputs = make_padded_batch(model, 2, 3)
        program = torch.export.export(ClassifierWrapper(traceable_model).eval(), inputs, dynamic_shapes=(axes, axes))
        traced = convert_program(program)
    remove_metadata(traced.graph)
    for value, name in zip(traced.graph.inputs, INPUT_NAMES, strict=True):
        value.name = name
        value.shape = ir.Shape(["batch_size", "sequence_length"])
    traced.graph.outputs[0].name = "logits"
    traced.graph.outputs[0].shape = ir.Shape(["batch_size", model.config.num_labels])
    return traced


@torch.no_grad()
def write_classifier_graphs(model: PreTrainedModel, precisions: Iterable[str], directory: Path) -> None:
    """Write the graphs, once the trace has been checked against the model at other sizes."""
    log_info("Tracing the model for ONNX Runtime")
    prefix = f"This {model.config.model_type} classifier cannot be traced to ONNX"
    if model.config.pad_token_id is None:
        raise UsageError(f"{prefix}: its config needs a pad_token_id")
    try:
        with preserve_rng_state():
            traced = trace_classifier(model)
    except Exception as error:  # Model code and the tracer can fail in any way.
        raise UsageError(f"{prefix}: {truncate_message(error, 200)}") from error
    directory.mkdir(exist_ok=True)
    inputs = make_padded_batch(model, 3, 8)
    expected = ClassifierWrapper(model)(*inputs).numpy()
    with tempfile.TemporaryDirectory(dir=directory) as temp_directory:
        feeds = {name: tensor.numpy() for name, tensor in zip(INPUT_NAMES, inputs, strict=True)}
        actual = open_runtime(save_graph(traced, "f32", Path(temp_directory))).run(["logits"], feeds)[0]
    if not abs(actual - expected).max() <= TOLERANCE * max(1, abs(expected).max()):
        raise UsageError(f"{prefix}: the graph's logits differ from the model's")
    for precision in precisions:
        save_graph(traced, precision, directory)
