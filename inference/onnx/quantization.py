"""Choosing the kernels of a traced graph's matrix products and lookups: fp32, int8 or int4."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from .constants import RUNTIME_DOMAIN

# The Einsum that tracing makes of each linear layer.
PRODUCT = "...k,nk->...n"
BITS = {"f32": None, "int8": 8, "int4": 4}
# How many weights may share a scale. The first that divides a row is taken.
BLOCKS = {8: (128, 64, 32, 16), 4: (32, 16)}
# Smaller layers would gain no speed for the precision that they lose, and smaller tables would save little memory.
MIN_QUANTIZED_WEIGHTS = 2**12
MIN_QUANTIZED_TABLE = 2**20
# MatMulNBits then rounds each block of a token's activations to 8 bits, so no token affects another.
INTEGER_ARITHMETIC = 4


class QuantizedWeight(NamedTuple):
    integers: ir.Value  # [rows, blocks, bytes]
    scales: ir.Value  # [rows, blocks]
    block: int


def quantize_blocks(weight: np.ndarray, bits: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each block to unsigned integers around their midpoint, with its largest-magnitude weight at 0."""
    blocks = weight.reshape(len(weight), -1, block)
    middle = 2 ** (bits - 1)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -middle
    integers = (np.rint(blocks / np.where(scales == 0, 1, scales)) + middle).clip(0, 2 * middle - 1).astype(np.uint8)
    return integers if bits == 8 else integers[..., ::2] | integers[..., 1::2] << 4, scales[..., 0]


def get_weight_matrix(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None or not value.is_initializer():
        return None
    array = value.const_value.numpy()
    return array if array.ndim == 2 and array.dtype == np.float32 else None


class WeightQuantizer:
    def __init__(self, graph: ir.Graph, bits: int | None) -> None:
        self.graph = graph
        self.bits = bits
        # A weight that several operators read, as a tied or looped one is, is stored once.
        self.packed: dict[ir.Value, QuantizedWeight] = {}

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        if name not in self.graph.initializers:
            self.graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return self.graph.initializers[name]

    def pack(self, weight: ir.Value, min_count: int) -> QuantizedWeight | None:
        matrix = get_weight_matrix(weight)
        if weight not in self.packed and self.bits and matrix is not None and matrix.size >= min_count:
            block = next((size for size in BLOCKS[self.bits] if matrix.shape[1] % size == 0), None)
            if block:
                integers, scales = quantize_blocks(matrix, self.bits, block)
                stored = (
                    self.constant(f"{weight.name}.integers", integers),
                    self.constant(f"{weight.name}.scales", scales),
                )
                self.packed[weight] = QuantizedWeight(*stored, block)
        return self.packed.get(weight)

    def product(self, input: ir.Value, weight: ir.Value) -> list[ir.Node]:
        if (packed := self.pack(weight, MIN_QUANTIZED_WEIGHTS)) is None or not self.bits or not weight.const_value:
            transposed = ir.node("Transpose", [weight], {"perm": [1, 0]})
            return [transposed, ir.node("MatMul", [input, transposed.outputs[0]])]
        rows, columns = weight.const_value.shape.numpy()
        settings = {
            "K": columns,
            "N": rows,
            "bits": self.bits,
            "block_size": packed.block,
            "accuracy_level": INTEGER_ARITHMETIC,
        }
        return [ir.node("MatMulNBits", [input, packed.integers, packed.scales], settings, domain=RUNTIME_DOMAIN)]

    def lookup(self, table: ir.Value, ids: ir.Value) -> list[ir.Node]:
        if (packed := self.pack(table, MIN_QUANTIZED_TABLE)) is None or not self.bits:
            return []
        rows = ir.node("Reshape", [packed.integers, self.constant("whole_rows", np.array([0, -1], np.int64))])
        settings = {"bits": self.bits, "block_size": packed.block, "gather_axis": 0, "quantize_axis": 1}
        return [
            rows,
            ir.node("GatherBlockQuantized", [rows.outputs[0], ids, packed.scales], settings, domain=RUNTIME_DOMAIN),
        ]


def replace_node(node: ir.Node, nodes: list[ir.Node]) -> None:
    if nodes and node.graph is not None:
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, nodes[-1].outputs)


def convert_precision(traced: ir.Model, precision: str) -> ir.Model:
    model = traced.clone()
    quantizer = WeightQuantizer(model.graph, BITS[precision])
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if node.op_type == "Einsum" and node.attributes.get_string("equation") == PRODUCT:
            replace_node(node, quantizer.product(*filter(None, node.inputs)))
    for node in nodes:
        if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
            replace_node(node, quantizer.lookup(*filter(None, node.inputs)))
    model.opset_imports[RUNTIME_DOMAIN] = 1
    return NameFixPass()(RemoveUnusedNodesPass()(model).model).model
