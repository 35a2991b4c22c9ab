"""On x86 without VNNI, sums of uint8 x int8 saturate. Shifting weights and their zero point by 128 cures that.

onnxruntime has an option for it, whose pass takes about 4 s for a gigabyte. So it gets large weights already shifted,
and no option where every weight fits 7 bits, which cannot saturate.
"""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from ..graph.graph import Graph, input_at, is_op, subgraphs
from ..graph.types import infer_element_types
from ..graph.weights import shift
from . import ort
from .rewriter import INTEGER_OPERANDS, Rewriter

_SAFE_MAGNITUDE = 64


def _is_wide(graph: Graph, value: ir.Value) -> bool:
    if value.dtype != ir.DataType.INT8 or value.shape is None or len(value.shape) < 2:
        return False
    codes = graph.constant(value)
    return codes is not None and bool(codes.min(initial=0) < -_SAFE_MAGNITUDE or codes.max(initial=0) > _SAFE_MAGNITUDE)


def may_saturate(graph: Graph) -> bool:
    """Whether onnxruntime needs its option on this CPU. Weights that it has yet to compute may be anything."""

    def hides_weights(node: ir.Node) -> bool:
        is_folded = node not in graph.folded and is_op(node, "QuantizeLinear") and graph.is_constant(node.inputs[0])
        return is_folded or bool(subgraphs(node))

    return ort.saturates() and (
        any(map(hides_weights, graph.nodes)) or any(_is_wide(graph, value) for value in graph.users)
    )


def _places(node: ir.Node) -> tuple[int, int] | None:
    """Of the weights and their zero point among the inputs."""
    if is_op(node, "DequantizeLinear"):
        return 0, 2
    is_unsigned = is_op(node, *INTEGER_OPERANDS) and node.inputs[0] and node.inputs[0].dtype != ir.DataType.INT8
    return INTEGER_OPERANDS[node.op_type][1:] if is_unsigned else None


def shifted_weights(graph: Graph, nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The large constants that these nodes read only as int8 weights, and that need the cure."""
    inside = set(nodes)

    def is_only_weights(value: ir.Value, node: ir.Node) -> bool:
        places = _places(node)
        if not places or node in graph.invalid or [i for i, v in enumerate(node.inputs) if v is value] != [places[0]]:
            return False
        parameters = node.inputs[1:] if is_op(node, "DequantizeLinear") else [input_at(node, places[1])]
        return all(parameter is None or graph.is_constant(parameter) for parameter in parameters)

    large = {v for node in nodes for v in graph.reads[node] if graph.is_large(v) and v.producer() not in inside}
    return {
        value
        for value in large
        if all(is_only_weights(value, user) for user in graph.users[value] if user in inside) and _is_wide(graph, value)
    }


def shifted_name(value: ir.Value) -> str:
    return f"{value.name}/qdq_ep.unsigned"


def unsigned_weights(
    rewriter: Rewriter, graph: Graph, node: ir.Node, shifted: Collection[ir.Value], literal: bool
) -> None:
    """Make the node read uint8 weights, unless onnxruntime's option will."""
    places = _places(node)
    weights, zero = (input_at(node, index) for index in places) if places else (None, None)
    if not places or not weights or weights.dtype != ir.DataType.INT8:
        return
    inputs, is_integer_op = rewriter.node.input, not is_op(node, "DequantizeLinear")
    if weights in shifted:
        like = np.int8(0) if is_integer_op else graph.constant(node.inputs[1])
        inputs.extend([""] * (places[1] + 1 - len(inputs)))
        inputs[places[0]] = shifted_name(weights)
        inputs[places[1]] = rewriter.constant(
            shift(np.asarray(graph.constant(zero)) if zero else np.zeros_like(like, np.int8))
        )
    elif is_integer_op and (literal or not graph.is_constant(weights)) and ort.saturates():
        _shift_in_the_graph(rewriter, places, is_integer_op)


def _shift_in_the_graph(rewriter: Rewriter, places: tuple[int, int], is_integer_op: bool) -> None:
    inputs = rewriter.node.input
    inputs.extend([""] * (places[1] + 1 - len(inputs)))
    if not inputs[places[1]]:
        zero = rewriter.constant(np.int8(0))
        inputs[places[1]] = zero if is_integer_op else rewriter.add("Expand", zero, rewriter.add("Shape", inputs[1]))
    for index in places:
        wide = rewriter.add("Cast", inputs[index], to=TensorProto.INT32)
        moved = rewriter.add("Add", wide, rewriter.constant(np.int32(128)))
        inputs[index] = rewriter.add("Cast", moved, to=TensorProto.UINT8)


def _is_fixed(graph: Graph, value: ir.Value | None) -> bool:
    if value is None or value.const_value is not None or graph.is_constant(value):
        return True
    node = value.producer()
    return node is not None and not subgraphs(node) and all(_is_fixed(graph, source) for source in node.inputs)


def unsigned_inner_weights(rewriter: Rewriter, graph: Graph, node: ir.Node) -> None:
    """The same inside its subgraphs, where onnxruntime's option does not reach the weights of an outer graph."""
    for attribute in (attribute for attribute in rewriter.node.attribute if attribute.HasField("g")):
        body, protos = node.attributes[attribute.name].as_graph(), []
        if node in graph.position:
            infer_element_types(graph.model, body)
        for inner in body:
            own, places = Rewriter(inner), _places(inner)
            weights, is_integer_op = input_at(inner, places[0]) if places else None, is_op(inner, *INTEGER_OPERANDS)
            is_signed = weights is not None and weights.dtype == ir.DataType.INT8
            if places and is_signed and (is_integer_op or _is_fixed(graph, weights)):
                _shift_in_the_graph(own, places, is_integer_op)
            unsigned_inner_weights(own, graph, inner)
            protos += own.protos
        del attribute.g.node[:]
        attribute.g.node.extend(protos)
