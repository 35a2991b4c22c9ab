"""Edits a decoder so that it takes one sequence, and computes the logits of its last position alone."""

import numpy as np
import onnx_ir as ir

from ..graph.graph import is_op, subgraphs
from .decoder import LOGITS

_PRODUCTS = ("MatMul", "MatMulNBits", "MatMulBnb4", "MatMulInteger", "MatMulIntegerToFloat")
_BY_ELEMENT = ("Cast", "Identity", "Add", "Mul", "Div", "Tanh")
_SLICE_OPSET = 10
_LAST_ROW = (-1, np.iinfo(np.int64).max, -2)  # a Slice's start, end and axis


def _ignores_positions(value: ir.Value | None) -> bool:
    """Whether it is a weight, or the scale or zero point of a whole tensor."""
    node = value and value.producer()
    if not value or not node:
        return not value or value.const_value is not None
    if is_op(node, "DynamicQuantizeLinear"):
        return value is not node.outputs[0]
    is_derived = is_op(node, "Constant", "Mul", "Cast", "Transpose", "Reshape", "DequantizeLinear")
    return is_derived and all(map(_ignores_positions, node.inputs))


def _sliced(graph: ir.Graph, value: ir.Value, reader: ir.Node | None) -> ir.Value:
    bounds = [ir.node("Constant", [], {"value": ir.tensor(np.array([number], np.int64))}) for number in _LAST_ROW]
    nodes = [*bounds, ir.node("Slice", [value, *(node.outputs[0] for node in bounds)])]
    for index, node in enumerate(nodes):
        node.name = node.outputs[0].name = f"{value.name}/last_position/{index}"
    graph.insert_before(reader, nodes) if reader else graph.extend(nodes)
    nodes[-1].outputs[0].type = value.type
    return nodes[-1].outputs[0]


def _last_position(graph: ir.Graph, value: ir.Value, reader: ir.Node | None) -> ir.Value:
    """For its only reader, or as an output. The cut moves up to the product that makes the logits."""
    node = value.producer()
    if not node or node.graph is not graph or len(value.uses()) + value.is_graph_output() > 1:
        return _sliced(graph, value, reader)
    varying = [index for index, x in enumerate(node.inputs) if not _ignores_positions(x)]
    source = node.inputs[varying[0]] if len(varying) == 1 else None
    if is_op(node, "If"):
        index = node.outputs.index(value)
        for branch in subgraphs(node):
            branch.outputs[index] = _last_position(branch, branch.outputs[index], None)
    elif source and is_op(node, *_PRODUCTS) and varying == [0]:
        node.replace_input_with(0, _sliced(graph, source, node))
    elif source and is_op(node, *_BY_ELEMENT):
        node.replace_input_with(varying[0], _last_position(graph, source, node))
    else:
        return _sliced(graph, value, reader)
    if value.shape is not None and len(value.shape) > 1:
        value.shape = ir.Shape([*value.shape[:-2], 1, value.shape[-1]])
    return value


def for_generation(model: ir.Model) -> None:
    graph = model.graph
    for value in graph.inputs:
        if value.shape is not None and len(value.shape) > 1 and value.const_value is None:
            value.shape = ir.Shape(
                [size if axis or isinstance(size, int) else 1 for axis, size in enumerate(value.shape)]
            )
    for index, logits in enumerate(graph.outputs):
        if logits.name == LOGITS and model.opset_imports.get("", 0) >= _SLICE_OPSET:
            graph.outputs[index] = last = _last_position(graph, logits, None)
            logits.name, last.name = f"{LOGITS}/all_positions", LOGITS
