"""Cuts a GPU island into the kernels that ran, and each kernel into the stages that can be judged alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from .. import dtypes
from ..graph.graph import Graph, is_op
from ..graph.partition import Island
from ..ops.traced import Traced


class Kernel(NamedTuple):
    whole: Island
    stages: list[Island]


def _cut(
    graph: Graph, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], ends: Callable[[ir.Value], bool]
) -> list[Island]:
    """Islands in running order, each of which ends at one node."""
    inside = set(nodes)
    read = {value for node in nodes for value in graph.reads[node]}
    pieces = []
    for node in nodes:
        made = tuple(value for value in node.outputs if value in outputs or (value in read and ends(value)))
        if made:
            members = graph.ancestors(made, lambda value: value.producer() in inside and not ends(value))
            pieces.append(Island(True, tuple(members), tuple(graph.boundary(members)), made))
    return pieces


def kernels(graph: Graph, island: Island, traced: Traced, fused: bool) -> list[Kernel]:
    """A stage ends at each Q. What does not end in a Q is judged node by node, since each op has its own bound.

    A dequantized value stays with its reader, which takes the codes behind it.
    """

    def is_stored(value: ir.Value) -> bool:
        kept = value in traced.stored and value not in traced.dequantized
        return kept or not fused or value.producer() in traced.on_host or len(value.producer().outputs) > 1  # type: ignore[union-attr]

    found = []
    for whole in _cut(graph, island.nodes, island.outputs, is_stored):
        if whole.nodes[-1] in traced.on_host:
            continue
        stages = []
        for stage in _cut(graph, whole.nodes, whole.outputs, lambda value: is_op(value.producer(), "QuantizeLinear")):
            if is_op(stage.nodes[-1], "QuantizeLinear"):
                stages.append(stage)
            else:
                stages += _cut(graph, stage.nodes, stage.outputs, lambda value: value not in traced.dequantized)
        found.append(Kernel(whole, stages))
    return found


def unit_model(
    graph: Graph, nodes: Sequence[ir.Node], inputs: Mapping[ir.Value, Any], outputs: Sequence[ir.Value]
) -> onnx.ModelProto:
    """Some nodes as a model of their own. It takes `inputs`, typed and shaped as given; other constants are kept."""
    read = dict.fromkeys(value for node in nodes for value in graph.reads[node])
    kept = {value.name: graph.constant(value) for value in read if value not in inputs}
    constants = [numpy_helper.from_array(array, name) for name, array in kept.items() if array is not None]
    body = helper.make_graph(
        [ir.serde.serialize_node(node) for node in nodes],
        "unit",
        [helper.make_tensor_value_info(str(v.name), dtypes.of(a.dtype), np.shape(a)) for v, a in inputs.items()],
        [helper.make_tensor_value_info(str(value.name), value.dtype or 0, None) for value in outputs],
        constants,
    )
    opsets = [helper.make_opsetid(*item) for item in graph.model.opset_imports.items()]
    return helper.make_model(body, opset_imports=opsets, ir_version=max(graph.model.ir_version, 4))
