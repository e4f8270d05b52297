"""Makes a graph that reads one token read any number, by repeating it in an ONNX Loop."""

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape


def clone_value(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape)


def make_integer_constant(tape: Tape, value: int | list[int]) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value, np.int64))})


def build_loop_body(graph: ir.Graph, past: ir.Value) -> ir.Graph:
    """Move the graph's nodes into a loop body, which carries the cache and stacks the other outputs."""
    ids, mask, positions, _, *pasts = graph.inputs
    column = ir.val("column", ir.DataType.INT64, [])
    active = ir.val("going", ir.DataType.BOOL, [])
    carried = [clone_value(value, f"carried.{value.name}") for value in pasts]
    tape = Tape()
    input_uses = [list(value.uses()) for value in graph.inputs]
    zero = make_integer_constant(tape, [0])
    one = make_integer_constant(tape, [1])
    start = tape.op("Unsqueeze", [column, zero])
    end = tape.op("Add", [start, one])
    parts = [
        tape.op("Slice", [ids, start, end, one]),
        tape.op("Slice", [mask, zero, tape.op("Add", [past, end]), one]),
        tape.op("Slice", [positions, start, end, one]),
        make_integer_constant(tape, 0),
    ]
    for uses, part in zip(input_uses, [*parts, *carried], strict=True):
        for node, index in uses:
            node.replace_input_with(index, part)
    is_still_active = tape.op("Identity", [active])
    nodes = list(graph)
    logits, *others = graph.outputs
    results = [*others[: len(pasts)], logits, *others[len(pasts) :]]
    graph.outputs[:] = [clone_value(value, str(value.name)) for value in graph.outputs]
    for value in results:
        value.name = f"token.{value.name}"
        value.shape = None
    graph.remove(nodes)
    return ir.Graph([column, active, *carried], [is_still_active, *results], nodes=[*tape.nodes, *nodes], name="token")


def loop_over_tokens(graph: ir.Graph) -> None:
    ids, mask, _, logits_to_keep, *pasts = graph.inputs
    tape = Tape()
    past = ir.Value(name="past_length")
    body = build_loop_body(graph, past)
    length, total = (tape.op("Shape", [value], {"start": 1}) for value in (ids, mask))
    tape.op("Sub", [total, length], output=past)
    count = tape.op("Squeeze", [length])
    results = tape.op_multi_out("Loop", [count, None, *pasts], {"body": body}, num_outputs=len(graph.outputs))
    zero = make_integer_constant(tape, [0])
    stacked = [
        tape.op("Squeeze", [value, make_integer_constant(tape, [2])]) for value in results[len(pasts) :]
    ]  # [length, batch, ...]
    first = tape.op("Unsqueeze", [tape.op("Neg", [logits_to_keep]), zero])
    logits = tape.op("Transpose", [tape.op("Slice", [stacked[0], first, length, zero])], {"perm": [1, 0, 2]})
    depths = [tape.op("Transpose", [value]) for value in stacked[1:]]
    for result, output in zip([logits, *results[: len(pasts)], *depths], graph.outputs, strict=True):
        tape.op("Identity", [result], output=output)
    graph.extend(tape.nodes)
