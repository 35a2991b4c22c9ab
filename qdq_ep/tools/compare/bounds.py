"""How far a stage's result may lie from the oracle's: docs/numerics.md, as code."""

import functools
from collections.abc import Iterable, Mapping

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from ... import dtypes
from ...cpu.island import Oracle
from ...cpu.reference import spread
from ...graph.graph import Graph, attributes, dequantizer
from ...graph.passes.steps import Step
from ...ops.bounds import Sample, rounded, summed_unseen
from ...ops.registry import OPS, Work, keeps_codes
from .units import unit_model

type Values = Mapping[ir.Value, np.ndarray]

_TIE_WINDOW = 1 / 64  # steps


def operands(graph: Graph, reader: ir.Node | Step, values: Values) -> list:
    return [value and (values[value] if value in values else graph.constant(value)) for value in reader.inputs]


def _evaluate(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> np.ndarray:
    unit = Graph(model)
    return Oracle(unit)(unit.nodes, dict(zip(unit.inputs, inputs)), unit.outputs)[0]


def in_float32(graph: Graph, step: Step, values: Values) -> np.ndarray:
    """A compound step with no rounding between its nodes, as its kernel computes it."""
    given = {value: values[value] if value in values else np.asarray(graph.constant(value)) for value in step.reads}
    inputs = {value: x.astype(np.float32) if x.dtype == np.float16 else x for value, x in given.items()}
    model = unit_model(graph, step.stands_for, inputs, step.outputs)
    model.graph.output[0].type.tensor_type.elem_type = dtypes.FLOAT
    for target in (attribute for node in model.graph.node for attribute in node.attribute if attribute.name == "to"):
        target.i = dtypes.FLOAT
    with np.errstate(over="ignore"):
        return _evaluate(model, inputs.values()).astype(values[step.outputs[0]].dtype)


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
    model = unit_model(graph, [node], inputs, node.outputs[:1])
    return np.abs(_evaluate(model, inputs.values()).astype(np.float64))


def float_bound(graph: Graph, step: Step, output: ir.Value, values: Values) -> np.ndarray:
    """Float32 roundings of the op's terms, and one rounding to the result's own type."""
    (x, *others), expected, record = operands(graph, step, values), values[output], OPS.get(step.op)
    result = np.abs(expected.astype(np.float64))
    on_magnitudes = functools.partial(_on_magnitudes, graph, step.node, values)
    sample = Sample(x.astype(np.float64), others, result, step.attributes, on_magnitudes)
    bound = record.bound if record and record.bound else rounded
    roundings, terms = (bound if output is step.outputs[0] else summed_unseen)(sample)
    error = roundings * _epsilon(np.dtype(np.float32))
    if record and record.work & Work.MULTIPLIES:  # an integer kernel takes codes, and skips their rounding to 16 bits
        rounded_types = [
            v.dtype
            for v in step.reads
            if v.dtype and v.dtype in dtypes.FLOATS - {dtypes.FLOAT} and dequantizer(v, keeps_codes)
        ]
        error += sum(_epsilon(dtype.numpy()) / 2 for dtype in rounded_types)
    own = ml_dtypes.finfo(expected.dtype)
    flushed = max(float(np.finfo(np.float32).smallest_normal), float(own.smallest_subnormal))
    return error * terms + float(own.eps) * result + flushed


def near_tie(graph: Graph, quantize: ir.Node, values: Values) -> np.ndarray:
    """Where the oracle's own input to a Q is so close to a tie that rounding upstream decides the step."""
    x, scale, *_ = operands(graph, quantize, values)
    steps = x.astype(np.float64) / spread(x, scale, attributes(quantize))
    window = _TIE_WINDOW + np.abs(steps) * max(2.0**-16, 2 * _epsilon(x.dtype))
    return np.abs(np.abs(steps - np.rint(steps)) - 0.5) <= window
