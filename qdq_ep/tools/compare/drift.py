"""How far our run and optimized onnxruntime's each move from the literal graph, tensor by tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...cpu import peers
from ...cpu.ort import is_narrow
from ...graph.graph import Graph, is_op
from ...ort.opening import cause
from ..accuracy import quantized
from ..accuracy.noise import Noise
from ..running import Feed
from .verdict import Verdict, distance


@dataclass(frozen=True)
class Gap:
    """From the literal graph."""

    sqnr: float  # in dB
    differing: float  # the share of elements
    largest: float  # in steps for integers, else absolute
    same_top1: float | None  # the share of rows, for an output that is a float matrix


@dataclass(frozen=True)
class Drift:
    tensor: str
    node: str
    op_type: str
    is_output: bool
    ours: Gap | None
    onnxruntime: Gap | None


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc"


def _gap(expected: np.ndarray, result: Any, real: Sequence[np.ndarray] | None, is_output: bool) -> Gap | None:
    """`real` holds the numbers that the codes of both stand for."""
    if not _is_numbers(result) or (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return None
    with np.errstate(all="ignore"):
        apart = distance(result, expected)
        is_float = expected.dtype.kind == "f"
        largest = np.abs(result - expected).max(initial=0, where=apart > 0) if is_float else apart.max(initial=0)
    is_scores = is_output and is_float and expected.ndim == 2 and expected.size
    top1 = float(np.mean(result.argmax(1) == expected.argmax(1))) if is_scores else None
    noise = Noise().add(*(real or (expected, result)))
    return Gap(noise.sqnr, int(np.count_nonzero(apart)) / max(apart.size, 1), float(largest), top1)


def _lies_between_fusions(graph: Graph, value: ir.Value) -> bool:
    """Reading a value inside a unit would keep onnxruntime from fusing that unit."""
    is_inner = is_op(value.producer(), "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
    return not is_inner and not any(is_op(user, "QuantizeLinear") for user in graph.users.get(value, ()))


def _optimized(graph: Graph, feed: Feed, taps: Sequence[ir.Value]) -> dict[ir.Value, Any]:
    """The outputs come from the untouched model, since a tap may still stop a rewrite."""
    model = ir.serde.serialize_model(graph.model)
    found = dict(zip(graph.outputs, peers.open_on_cpu(model).run(None, feed)))
    if taps:
        names = [str(value.name) for value in taps]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        found |= zip(taps, peers.open_on_cpu(model).run(names, feed))
    return found


def measure_drift(graph: Graph, verdict: Verdict) -> tuple[list[Drift], str | None]:
    """In graph order; and why onnxruntime alone cannot run the model, if it cannot."""
    literal, outputs = verdict.literal, set(graph.outputs)
    values = [
        value
        for node in graph.nodes
        for value in node.outputs
        if value in verdict.ours and _is_numbers(literal.get(value))
        if value in outputs or (literal[value].size > 1 and _lies_between_fusions(graph, value))
    ]
    taps = [value for value in values if value not in outputs and not is_narrow(literal[value].dtype)]
    try:
        theirs, refusal = _optimized(graph, {name: literal[v] for v in graph.inputs if (name := v.name)}, taps), None
    except Exception as error:  # onnxruntime's exceptions have no public base class
        theirs, refusal = {}, cause(error)

    activations = {
        activation.codes: activation
        for activation in quantized.activations(graph)
        if all(v in literal or graph.is_constant(v) for v in (activation.scale, activation.zero_point) if v)
    }

    def gap(value: ir.Value, result: Any) -> Gap | None:
        real = None
        if value in activations and np.shape(result) == literal[value].shape and result is not None:
            real = [activations[value].dequantized(graph, run) for run in (literal, literal | {value: result})]
        return _gap(literal[value], result, real, value in outputs)

    rows = []
    for value in values:
        activation = activations.get(value)
        node = (activation and activation.source and activation.source.producer()) or value.producer()
        assert node
        ours, other = gap(value, verdict.ours[value]), gap(value, theirs.get(value))
        rows.append(Drift(str(value.name), graph.names[node], node.op_type, value in outputs, ours, other))
    return rows, refusal
