"""QDQ units that onnxruntime's fused kernels would get wrong by more than a step."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.graph import Graph, attributes, input_at, is_op

_LARGE_BIAS = 2**30
_SLIGHT = 1 / 32  # of a step of the result


def _quantized(graph: Graph, value: ir.Value | None) -> list[Any] | None:
    """The codes, scale and zero point behind a dequantized value; each is None unless it is constant."""
    producer = value and value.producer()
    if not producer or not is_op(producer, "DequantizeLinear"):
        return None
    return [graph.constant(input_at(producer, index)) for index in range(3)]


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
    codes, scale, _ = bias
    if any(part is None for part in (x[1], weights[1], codes, scale)) or x[1].size != 1:
        return None
    expected, actual = (x[1] * weights[1]).reshape(-1), scale.reshape(-1)
    if expected.size not in (1, actual.size) and actual.size != 1 or not np.allclose(actual, expected, 1e-6, 0):
        return None
    if (np.abs(codes.astype(np.int64)) < _LARGE_BIAS).all():
        return codes
    room, users = _bias_room(node, *weights[::2]), graph.users.get(node.outputs[0], [])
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
    return None if codes is None or np.array_equal(codes, operands[2][0]) else (codes, operands[2][1])


def misfused_values(graph: Graph, nodes: list[ir.Node]) -> Iterator[ir.Value]:
    """Results of units that onnxruntime's fused kernels get wrong. It does not fuse a node that is a graph output."""
    for node in nodes:
        overhangs = is_op(node, "AveragePool") and all(map(attributes(node).get, ("ceil_mode", "count_include_pad")))
        operands = _quantized_operands(graph, node)
        if overhangs or (operands and _fusable_bias(graph, node, *operands) is None):
            yield node.outputs[0]
