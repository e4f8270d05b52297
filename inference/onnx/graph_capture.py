"""From the modules that train to one ONNX graph for prompts and single tokens, with any batch and a cache."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from onnxscript import FLOAT
from onnxscript import opset23 as op
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache
from transformers.pytorch_utils import Conv1D

from ...configuration.third_party_registry import add_attention
from ...modeling.cache import CACHE_NAME
from ...modeling.layers import Attention
from ...runtime.state_isolation import clone_sharing_weights
from .attention import TracedCacheLayer, apply_fused_rotary, build_attention_bias, compute_traced_attention
from .constants import IN_PLACE, LOGITS_TO_KEEP, TOKEN_INPUTS, get_past_names, get_present_names
from .quantization import PRODUCT
from .recurrent_loop import loop_over_tokens

OPSET = 23
ATTENTION = "slmzoo_onnx"
# The sizes that are traced. They differ, and none is 1, so that the tracer takes none for a constant or for another.
ROWS = 2
PAST = 5
LENGTH = 3


class ExportWrapper(nn.Module):
    """A model as a function of the graph's inputs."""

    def __init__(self, model: PreTrainedModel, depth: int | None) -> None:
        super().__init__()
        self.model = model
        self.options = {} if depth is None else {"depth": depth}

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, logits_to_keep: Tensor, pasts: list[Tensor]
    ) -> list[Tensor | None]:
        length = ids.shape[1]
        cache = DynamicCache()
        past = mask.shape[1] - length
        torch._check(past >= 2)
        layers = [TracedCacheLayer(keys, values, past) for keys, values in zip(pasts[::2], pasts[1::2], strict=True)]
        cache.layers.extend(layers)
        columns = ((torch.arange(length) >= length - logits_to_keep) | (logits_to_keep == 0)).nonzero()[:, 0]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, CACHE_NAME: cache}
        output = self.model(**inputs, use_cache=True, logits_to_keep=columns, **self.options)
        presents = [states for layer in layers if layer.new is not None for states in (layer.keys, layer.values)]
        return [output.logits, *presents, *([output["depths"]] if "depths" in output else [])]


def compute_traced_linear(input: FLOAT, weight: FLOAT, bias: FLOAT | None = None) -> FLOAT | None:
    """Apply a linear layer as one operator that no optimizer rewrites, so that quantization can choose its kernel."""
    product = op.Einsum(input, weight, equation=PRODUCT)
    return product if bias is None or product is None else op.Add(product, bias)


def make_traceable_copy(model: PreTrainedModel) -> PreTrainedModel:
    eval_model = clone_sharing_weights(model)
    for name, module in list(eval_model.named_modules()):
        if isinstance(module, Conv1D):  # GPT-2's linear layer, whose weight is transposed.
            linear = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight = nn.Parameter(module.weight.T.contiguous())
            linear.bias = module.bias
            eval_model.set_submodule(name, linear)
        elif isinstance(module, Attention):
            module.rotate = apply_fused_rotary
    return eval_model


def build_example_cache(model: PreTrainedModel, depth: int | None) -> list[Tensor]:
    """Return the keys and values of every cache layer, with placeholders for those that stay empty at `depth`."""
    max_depth = depth or getattr(model.config, "max_depth", None)
    options = {CACHE_NAME: DynamicCache(), "use_cache": True} | ({"depth": max_depth} if max_depth else {})
    states = []
    for layer in model(torch.zeros(ROWS, PAST, dtype=torch.long), **options)[CACHE_NAME].layers:
        if layer.get_seq_length():
            states += [layer.keys.contiguous(), layer.values.contiguous()]
        else:
            states += [torch.zeros(ROWS, 1, PAST, 1), torch.zeros(ROWS, 1, PAST, 1)]
    return states


def capture_program(wrapper: ExportWrapper, pasts: list[Tensor], length: int) -> ExportedProgram:
    ids = torch.zeros(ROWS, length, dtype=torch.long)
    mask = torch.ones(ROWS, PAST + length, dtype=torch.long)
    inputs = (ids, mask, ids + torch.arange(PAST, PAST + length), torch.tensor(1), pasts)
    tokens = {0: Dim.DYNAMIC, 1: Dim.AUTO}
    states = {0: Dim.AUTO, 2: Dim.AUTO}
    return torch.export.export(wrapper, inputs, dynamic_shapes=(tokens, tokens, tokens, None, [states] * len(pasts)))


def has_fixed_length(program: ExportedProgram) -> bool:
    name = next(iter(program.graph_signature.user_inputs))
    length = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[1]
    return is_concrete_int(length)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Suppress the exporter's logs and warnings, none of which a user can act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def drop_round_trips(graph: ir.Graph) -> None:
    """Remove reshapes that split heads and join them again, since the fused operators take the joined form."""
    for node in graph:
        result = source = node.outputs[0]
        while source and (producer := source.producer()) and producer.op_type == "Reshape":
            source = producer.inputs[0]
        if source and source is not result and keeps_shape(source, result) and not result.is_graph_output():
            result.replace_all_uses_with(source)


def keeps_shape(source: ir.Value, result: ir.Value) -> bool:
    return source.shape is not None and not source.shape.has_unknown_dim() and source.shape == result.shape


def remove_metadata(graph: ir.Graph) -> None:
    """Remove the tracer's notes, which hold paths of this machine, and its guesses at shapes."""
    for node in graph:
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = None  # The tracer's guesses would not hold for one token, or an empty cache.
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()


def name_inputs_and_outputs(graph: ir.Graph, slots: list[int]) -> None:
    """Give the inputs, outputs and axes Optimum's names, and drop cache layers that the model never wrote."""
    ids, mask, positions, logits_to_keep, *pasts = graph.inputs
    logits, *others = graph.outputs
    for value, name in zip((ids, mask, positions), TOKEN_INPUTS, strict=True):
        value.name = name
        value.shape = ir.Shape(["batch_size", "total_sequence_length" if value is mask else "sequence_length"])
    logits_to_keep.name = LOGITS_TO_KEEP
    logits.name = "logits"
    set_axes(logits, {0: "batch_size", 1: "logits_length"})
    used = [pasts[2 * slot + half] for slot in slots for half in (0, 1)]
    names = [
        name_pair for slot in slots for name_pair in zip(get_past_names(slot), get_present_names(slot), strict=True)
    ]
    for past, present, (past.name, present.name) in zip(used, others, names, strict=False):
        set_axes(past, {0: "batch_size", 2: "past_sequence_length"})
        set_axes(present, {0: "batch_size", 2: "present_sequence_length"})
    for depths in others[len(used) :]:
        depths.name = "depths"
        depths.shape = ir.Shape(["batch_size", "sequence_length"])
    graph.inputs[4:] = used


def set_axes(value: ir.Value, names: dict[int, str]) -> None:
    value.shape = ir.Shape([names.get(axis, size) for axis, size in enumerate(value.shape or ())])


def find_in_place_slots(graph: ir.Graph, slots: list[int]) -> list[int]:
    """Return the cache layers that only fused attention reads."""
    readers = {value.name: [node.op_type for node in value.consumers()] for value in graph.inputs}
    return [slot for slot in slots if all(readers[name] == ["GroupQueryAttention"] for name in get_past_names(slot))]


def use_traced_attention(model: PreTrainedModel) -> None:
    add_attention(ATTENTION, compute_traced_attention, build_attention_bias)
    model.set_attn_implementation(ATTENTION)
    # Keeping packed documents apart would take a quarter of the graph's operators.
    model.config.one_document_a_row = True


def convert_program(program: ExportedProgram) -> ir.Model:
    kernels = {torch.ops.aten.linear.default: compute_traced_linear}
    exported = torch.onnx.export(program, opset_version=OPSET, custom_translation_table=kernels, verbose=False)
    assert exported is not None
    return exported.model


@torch.no_grad()
def trace_model(model: PreTrainedModel, depth: int | None = None) -> ir.Model:
    """Trace `model`, which is in fp32 on the CPU. `depth` fixes the recursion depth."""
    eval_model = make_traceable_copy(model)
    pasts = build_example_cache(eval_model, depth)
    wrapper = ExportWrapper(eval_model, depth).eval()
    use_traced_attention(eval_model)
    with suppress_logging():
        program = capture_program(wrapper, pasts, LENGTH)
        # A loop in Python, such as a recurrent model's, is traced for one token and repeated in the graph.
        if is_recurrent := has_fixed_length(program):
            program = capture_program(wrapper, pasts, 1)
        traced = convert_program(program)
    slots = [slot for slot, keys in enumerate(traced.graph.inputs[4::2]) if keys.uses()]
    drop_round_trips(traced.graph)
    remove_metadata(traced.graph)
    name_inputs_and_outputs(traced.graph, slots)
    if is_recurrent:
        loop_over_tokens(traced.graph)
    logits_to_keep = traced.graph.inputs[3]
    # A default, so that callers may leave it out.
    logits_to_keep.const_value = ir.tensor(0, ir.DataType.INT64, LOGITS_TO_KEEP)
    traced.graph.register_initializer(logits_to_keep)
    traced.metadata_props[IN_PLACE] = " ".join(map(str, find_in_place_slots(traced.graph, slots)))
    return traced
