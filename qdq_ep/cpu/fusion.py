"""QDQ units that onnxruntime's fused kernels would get wrong by more than a step."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..graph.graph import Graph, attributes, input_at, is_op

_LARGE_BIAS = 2**30
_SLIGHT = 1 / 32  # of a step of the result


def _quantized(graph: Graph, value: ir.Value | None) -> list[Any] | None:
    """What lies behind a dequantized value: its codes, unread, then its scale and zero point if they are constant."""
    producer = value and value.producer()
    if not producer or not is_op(producer, "DequantizeLinear"):
        return None
    codes, *parameters = (input_at(producer, index) for index in range(3))
    return [codes, *map(graph.constant, parameters)]


def _bias_room(node: ir.Node, weights: np.ndarray | None, zero: np.ndarray | None) -> np.ndarray:
    """For each filter, the largest bias that cannot overflow a fused kernel's 32-bit sum."""
    if weights is None or is_op(node, "ConvTranspose"):
        return np.array([_LARGE_BIAS])
    filters = weights.T if is_op(node, "Gemm") and not attributes(node).get("transB") else weights
    steps = filters.reshape(len(filters), -1).astype(np.int64) - (0 if zero is None else zero.reshape(-1, 1))
    return 2**31 - 1 - 255 * np.abs(steps).sum(1)


def _fusable_bias(graph: Graph, node: ir.Node, x: list[Any], weights: list[Any], bias: list[Any]) -> np.ndarray | None:
    """Bias codes with which a fused kernel is right; None if there are none.

    It takes the bias to count in steps of the other two scales' product, and adds it in 32 bits. onnxruntime's own
    quantizer leaves the bias of a dead channel just short of 2^31, where a slight clamp keeps the sum from wrapping.
    """
    codes, scale = graph.constant(bias[0]), bias[1]
    if codes is None or any(part is None for part in (x[1], weights[1], scale)) or x[1].size != 1:
        return None
    expected, actual = (x[1] * weights[1]).reshape(-1), scale.reshape(-1)
    if expected.size not in (1, actual.size) and actual.size != 1 or not np.allclose(actual, expected, 1e-6, 0):
        return None
    if (np.abs(codes.astype(np.int64)) < _LARGE_BIAS).all():
        return codes
    room, users = _bias_room(node, graph.constant(weights[0]), weights[2]), graph.users.get(node.outputs[0], [])
    step = graph.constant(users[0].inputs[1]) if len(users) == 1 and is_op(users[0], "QuantizeLinear") else None
    if step is None or graph.opset < 13 or codes.ndim != 1 or room.size not in (1, codes.size):
        return None
    clamped = codes.astype(np.int64).clip(-room, room)
    return clamped.astype(np.int32) if (np.abs(clamped - codes) * actual <= _SLIGHT * step.min()).all() else None


def _quantized_operands(graph: Graph, node: ir.Node) -> list[list[Any]]:
    """Those of a unit with a quantized bias; else none."""
    operands = [_quantized(graph, input_at(node, i)) for i in range(3) if is_op(node, "Conv", "ConvTranspose", "Gemm")]
    return [operand for operand in operands if operand] if all(operands) else []


def clamped_bias(graph: Graph, node: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The codes and scale to give a unit in place of its own bias, if it can be fused only with those."""
    operands = _quantized_operands(graph, node)
    codes = _fusable_bias(graph, node, *operands) if operands else None
    return (
        None
        if codes is None or np.array_equal(codes, np.asarray(graph.constant(operands[2][0])))
        else (codes, operands[2][1])
    )


def misfused_values(graph: Graph, nodes: list[ir.Node]) -> Iterator[ir.Value]:
    """Results of units that onnxruntime's fused kernels get wrong. It does not fuse a node that is a graph output."""
    for node in nodes:
        overhangs = is_op(node, "AveragePool") and all(map(attributes(node).get, ("ceil_mode", "count_include_pad")))
        operands = _quantized_operands(graph, node)
        if overhangs or (operands and _fusable_bias(graph, node, *operands) is None):
            yield node.outputs[0]


def exposed_values(graph: Graph, nodes: list[ir.Node], outputs: Collection[ir.Value]) -> list[ir.Value]:
    """Floats that need a reader of their own, so that onnxruntime does not quantize them where they stand.

    It moves a Q above a Transpose if that is its input's only reader. It counts neither an output nor a subgraph.
    """
    if not all(any(is_op(node, op_type) for node in nodes) for op_type in ("Transpose", "QuantizeLinear")):
        return []
    read = {value for node in nodes for value in node.inputs}
    captured = [value for node in nodes for value in graph.reads[node] if value not in node.inputs]
    return [v for v in dict.fromkeys([*outputs, *captured]) if v in read and v.dtype in (*dtypes.FLOATS, None)]
