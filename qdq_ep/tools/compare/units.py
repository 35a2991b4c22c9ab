"""Cuts a GPU island into the kernels that ran, and each kernel into the stages that can be judged alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ... import dtypes
from ...graph.graph import Graph, is_op
from ...graph.partition import Island
from ...graph.passes.steps import Step
from ...lowering.island import Lowering
from ...lowering.traced import Traced
from ...ops.quantize import ends_a_stage


class Kernel(NamedTuple):
    whole: Island
    stages: list[Island]


class _Cutter:
    """A compound step is never cut. Shape arithmetic stays with its reader, which so sees the same symbolic sizes."""

    def __init__(self, graph: Graph, compounds: Mapping[ir.Node, Step], on_host: Collection[ir.Node]) -> None:
        self._graph, self._compounds, self._on_host = graph, compounds, on_host

    def _members(self, last: ir.Node, inside: Collection[ir.Node], ends: Callable[[ir.Value], bool]) -> list[ir.Node]:
        members: set[ir.Node] = set()
        visited, pending = {last}, [last]
        while pending:
            step = self._compounds.get(node := pending.pop())
            members.update(step.stands_for if step else [node])
            for value in step.reads if step else () if is_op(node, "Shape", "Size") else self._graph.reads[node]:
                producer = value.producer()
                is_new = producer in inside and producer not in visited
                if producer and is_new and (producer in self._on_host or not ends(value)):
                    visited.add(producer)
                    pending.append(producer)
        return sorted(members, key=self._graph.position.__getitem__)

    def cut(self, whole: Island, ends: Callable[[ir.Value], bool]) -> list[Island]:
        """Islands in running order, each of which ends at one node."""
        inside, needed, pieces = set(whole.nodes), set(whole.outputs), []
        for node in reversed(whole.nodes):
            if node not in self._on_host and (made := tuple(value for value in node.outputs if value in needed)):
                members = self._members(node, inside, ends)
                inputs = self._graph.boundary(members)
                readers = [member for member in members if not is_op(member, "Shape", "Size")]
                needed.update(set(inputs).intersection(self._graph.boundary(readers)))
                pieces.append(Island(True, tuple(members), tuple(inputs), made))
        return pieces[::-1]


def _is_one_stage(unit: Island) -> bool:
    last = unit.nodes[-1]
    x, codes = last.inputs[0], last.outputs[0]
    return is_op(last, "QuantizeLinear") and ends_a_stage(x.dtype if x else None, codes.dtype)


def kernels(lowering: Lowering, traced: Traced) -> list[Kernel]:
    """A stage ends at each Q and each 16-bit float. But for a unit that ends in a Q, each node is judged alone.

    A dequantized value stays with its reader, which takes the codes behind it. So does a part of a constant.
    """
    cutter = _Cutter(lowering.setting.graph, lowering.compounds, traced.on_host)

    def is_stored(value: ir.Value) -> bool:
        producer = value.producer()
        has_siblings = producer is not None and len(producer.outputs) > 1
        return (
            (value in traced.stored and value not in traced.taken_apart) or has_siblings or not lowering.setting.fuses
        )

    def is_rounded(value: ir.Value) -> bool:
        is_narrow = value.dtype in dtypes.FLOATS - {dtypes.FLOAT} and value not in traced.taken_apart
        return is_narrow or is_op(value.producer(), "QuantizeLinear")

    found = []
    for whole in cutter.cut(lowering.island, is_stored):
        stages = []
        for stage in cutter.cut(whole, is_rounded):
            is_whole = _is_one_stage(stage)
            stages += [stage] if is_whole else cutter.cut(stage, lambda value: value not in traced.taken_apart)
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
