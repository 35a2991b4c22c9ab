"""How far a stage's result may lie from the oracle's: docs/numerics.md, as code."""

import functools
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...cpu.island import Oracle
from ...cpu.reference import spread
from ...graph.graph import Graph, attributes
from ...ops.bounds import Sample, rounded
from ...ops.registry import record_of
from .units import unit_model

Values = Mapping[ir.Value, np.ndarray]

_TIE_WINDOW = 1 / 64  # steps


def operands(graph: Graph, node: ir.Node, values: Values) -> list:
    return [value and (values[value] if value in values else graph.constant(value)) for value in node.inputs]


def _epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _on_magnitudes(graph: Graph, node: ir.Node, values: Values, *negated: int) -> np.ndarray:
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
    (x, *others), expected, record = operands(graph, node, values), values[node.outputs[0]], record_of(node)
    result = np.abs(expected.astype(np.float64))
    on_magnitudes = functools.partial(_on_magnitudes, graph, node, values)
    sample = Sample(x.astype(np.float64), others, result, attributes(node), on_magnitudes)
    roundings, terms = (record.bound if record and record.bound else rounded)(sample)
    own = ml_dtypes.finfo(expected.dtype)
    flushed = max(float(np.finfo(np.float32).smallest_normal), float(own.smallest_subnormal))
    return roundings * _epsilon(np.dtype(np.float32)) * terms + float(own.eps) * result + flushed


def near_tie(graph: Graph, quantize: ir.Node, values: Values) -> np.ndarray:
    """Where the oracle's own input to a Q is so close to a tie that rounding upstream decides the step."""
    x, scale, *_ = operands(graph, quantize, values)
    steps = x.astype(np.float64) / spread(x, scale, attributes(quantize))
    window = _TIE_WINDOW + np.abs(steps) * max(2.0**-16, 2 * _epsilon(x.dtype))
    return np.abs(np.abs(steps - np.rint(steps)) - 0.5) <= window
