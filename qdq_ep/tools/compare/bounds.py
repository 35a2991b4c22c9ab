"""How far a stage's result may lie from the oracle's: docs/numerics.md, as code."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...cpu.island import Oracle
from ...cpu.reference import spread
from ...graph.graph import Graph, attributes, is_op
from .units import unit_model

Values = Mapping[ir.Value, np.ndarray]

_SUMS = """Conv ConvTranspose MatMul Gemm AveragePool GlobalAveragePool ReduceMean ReduceSum ReduceL2
    Resize Sum""".split()
_OPAQUE_SUMS = ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")
_ACTIVATIONS = """Sigmoid Tanh Erf Log HardSigmoid HardSwish Gelu BiasGelu FastGelu QuickGelu Swish""".split()
_ROUNDED = (
    "Div",
    "Sqrt",
    "Reciprocal",
    "Pow",
    "Exp",
    "Softmax",
    "LogSoftmax",
    "LayerNormalization",
    "BatchNormalization",
)
_LEVEL = 32
_TIE_WINDOW = 1 / 64  # steps


def is_inexact(node: ir.Node) -> bool:
    """Whether WGSL, or the order of a sum, keeps the node from matching the oracle bit for bit."""
    if is_op(node, "Resize"):
        return attributes(node).get("mode", "nearest") != "nearest"
    is_operator = node.op_type.startswith("QLinear") and not is_op(
        node, "QLinearConcat", "QLinearSigmoid", "QLinearLeakyRelu"
    )
    return is_operator or is_op(node, *_SUMS, *_OPAQUE_SUMS, *_ACTIVATIONS, *_ROUNDED)


def operands(graph: Graph, node: ir.Node, values: Values) -> list:
    return [value and (values[value] if value in values else graph.constant(value)) for value in node.inputs]


def _epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _on_magnitudes(graph: Graph, node: ir.Node, values: Values, negated: Sequence[int] = ()) -> np.ndarray:
    """The node on the magnitudes of its float inputs, which adds up its terms with no cancellation."""
    inputs = {}
    for index, (value, array) in enumerate(zip(node.inputs, operands(graph, node, values))):
        if value:
            inputs[value] = (
                array if array.dtype.kind in "iu" else np.asarray(-abs(array) if index in negated else abs(array))
            )
    unit = Graph(unit_model(graph, [node], inputs, node.outputs[:1]))
    return np.abs(Oracle(unit)(unit.nodes, dict(zip(unit.inputs, inputs.values())), unit.outputs)[0].astype(np.float64))


def float_bound(graph: Graph, node: ir.Node, values: Values) -> np.ndarray:
    """Float32 roundings of the op's terms, and one rounding to the result's own type."""
    x, *others = operands(graph, node, values)
    expected = values[node.outputs[0]]
    result, x = np.abs(expected.astype(np.float64)), x.astype(np.float64)
    if is_op(node, "BatchNormalization"):
        roundings, terms = 4.0, _on_magnitudes(graph, node, values, negated=[3])
    elif is_op(node, *_SUMS):
        filters = others[0].size // len(others[0]) if is_op(node, "Conv", "ConvTranspose") else 1
        depth = max(x.size // max(result.size, 1), filters, *x.shape[-2:])
        roundings, terms = 8 + 2 * depth**0.5, _on_magnitudes(graph, node, values) + result
    elif is_op(node, *_OPAQUE_SUMS):
        roundings, terms = 8 + 2 * x.shape[-1] ** 0.5, result.max(initial=0) + result
    elif is_op(node, "LayerNormalization"):
        given = attributes(node)
        axes = tuple(range(given.get("axis", -1) % x.ndim, x.ndim))
        deviation = np.sqrt(x.var(axes, keepdims=True) + given.get("epsilon", 1e-5))
        reach = (np.abs(x) + np.abs(x).mean(axes, keepdims=True)) / deviation
        # onnxruntime may take the variance as E[x^2] - E[x]^2, which cancels as the mean grows.
        roundings, terms = (
            16.0,
            result + np.abs(others[0]) * reach * (1 + (x.mean(axes, keepdims=True) / deviation) ** 2),
        )
    elif is_op(node, "Softmax", "Exp"):
        roundings, terms = 16.0, result * (1 + np.abs(np.log(np.maximum(result, 1e-38))))
    elif is_op(node, "LogSoftmax", *_ACTIVATIONS):
        # An error of the inner sigmoid or erf grows with x, but only until that function has levelled out.
        level = 0 if is_op(node, "LogSoftmax") else _LEVEL / np.abs(attributes(node).get("alpha", 1.0) or 1e-30)
        roundings, terms = 16.0, result + 1 + np.minimum(np.abs(x), level)
    else:
        roundings, terms = 4.0, result
    own = ml_dtypes.finfo(expected.dtype)
    flushed = max(float(np.finfo(np.float32).smallest_normal), float(own.smallest_subnormal))
    return roundings * _epsilon(np.dtype(np.float32)) * terms + float(own.eps) * result + flushed


def near_tie(graph: Graph, quantize: ir.Node, values: Values) -> np.ndarray:
    """Where the oracle's own input to a Q is so close to a tie that rounding upstream decides the step."""
    x, scale, *_ = operands(graph, quantize, values)
    steps = x.astype(np.float64) / spread(x, scale, attributes(quantize))
    window = _TIE_WINDOW + np.abs(steps) * max(2.0**-16, 2 * _epsilon(x.dtype))
    return np.abs(np.abs(steps - np.rint(steps)) - 0.5) <= window
