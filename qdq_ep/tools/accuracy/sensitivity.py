"""What each layer costs the output: the float model, run once for each layer with that layer's errors alone put in.

A local SQNR cannot tell this, since the rest of the network damps one layer's noise and amplifies another's.
"""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from ... import dtypes
from ...cpu import ort
from ...errors import ModelError
from ...graph.graph import Graph
from ..compare.units import unit_model
from ..running import Track
from .noise import Noise


@dataclass
class Errors:
    """Of one layer, by the float model's values."""

    added: dict[ir.Value, np.ndarray] = field(default_factory=dict)  # to activations
    replaced: dict[ir.Value, np.ndarray] = field(default_factory=dict)  # weights


def _error_name(value: ir.Value) -> str:
    return f"{value.name} error"


def _with_error_inputs(
    graph: Graph, inputs: Mapping[ir.Value, np.ndarray], disturbed: Mapping[ir.Value, np.ndarray]
) -> onnx.ModelProto:
    """The graph with an Add after each disturbed value, whose other operand is a new input."""
    live = graph.ancestors(graph.outputs, lambda value: not graph.is_constant(value))
    model = unit_model(graph, live, inputs, graph.outputs)
    by_name, nodes = {value.name: value for value in disturbed}, []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if value := by_name.get(name):
                node.output[index] = f"{name} exact"
                nodes.append(helper.make_node("Add", [node.output[index], _error_name(value)], [name]))
                dtype = dtypes.of(disturbed[value].dtype)
                model.graph.input.append(helper.make_tensor_value_info(_error_name(value), dtype, None))
    body = helper.make_graph(nodes, "probe", model.graph.input, model.graph.output, model.graph.initializer)
    return ort.make_model(body, graph.model.opset_imports)


def output_noise(
    graph: Graph, inputs: Mapping[ir.Value, np.ndarray], layers: Sequence[Errors], progress: Track
) -> list[Noise]:
    """For each layer. The runs are independent, so each takes one core."""
    weights = {value: np.asarray(graph.constant(value)) for layer in layers for value in layer.replaced}
    no_errors = {v: np.zeros((), e.dtype) for layer in layers for v, e in layer.added.items() if v not in inputs}
    model = _with_error_inputs(graph, {**inputs, **weights}, no_errors)
    taken = {info.name for info in model.graph.input}
    exact = {str(value.name): array for value, array in {**inputs, **weights}.items()}
    exact |= {_error_name(value): zero for value, zero in no_errors.items()}

    def run(layer: Errors) -> list[np.ndarray]:
        feed = exact | {str(value.name): array for value, array in layer.replaced.items()}
        for value, error in layer.added.items():
            feed |= {str(value.name): inputs[value] + error} if value in inputs else {_error_name(value): error}
        results = session.run({name: array for name, array in feed.items() if name in taken})
        return [result for result in results if isinstance(result, np.ndarray) and result.dtype.kind == "f"]

    def measure(layer: Errors) -> Noise:
        noise = Noise()
        for wanted, result in zip(expected, run(layer)):
            if wanted.shape == result.shape:
                noise.add(wanted, result)
        return noise

    try:
        session = ort.OrtSession(model, ort.literal_options(1))
        expected = run(Errors())
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            return [job.result() for job in progress([pool.submit(measure, x) for x in layers], "Weighing layers")]
        finally:
            pool.shutdown(cancel_futures=True)
    except ort.OrtError as error:
        raise ModelError(f"{graph.label}: {error}") from error
