"""Runs nodes on the CPU: optimized for a model's CPU islands, or literally for the oracle."""

import itertools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from .. import dtypes
from ..errors import InputError, ModelError, first_line
from ..graph.graph import Graph, is_op
from ..graph.types import schema
from . import ort
from .float_operands import harmful_optimizers
from .fusion import misfused_values
from .reference import ReferenceNode, needs_reference
from .rewrite import node_protos

_PROTOBUF_BUDGET = 1 << 30  # bytes of constants in one message; the rest are fed at run time
_FEW_NODES = 8  # below this, a literal session is not worth a thread pool


def _input_info(graph: Graph, value: ir.Value, example: Any, literal: bool) -> onnx.ValueInfoProto:
    name = str(value.name)
    if value.is_graph_input() and (stated := graph.declared.type_of(value)).WhichOneof("value"):
        if literal and stated.HasField("tensor_type"):  # the oracle also fills tables, from inputs of other shapes
            stated.tensor_type.ClearField("shape")
        return helper.make_value_info(name, stated)
    if value.type and not isinstance(value.type, ir.TensorType):
        return helper.make_value_info(name, ir.serde.serialize_type(value.type))
    # Only the rank is passed on: onnx's inference and onnxruntime disagree on some sizes.
    rank = None if value.shape is None else [None] * len(value.shape)
    return helper.make_tensor_value_info(name, value.dtype or dtypes.of(example.dtype), rank)


class _OrtNodes:
    """Consecutive nodes in one onnxruntime session."""

    def __init__(self, owner: "CpuIsland", nodes: list[ir.Node], wanted: set[ir.Value], examples: Mapping) -> None:
        graph, literal = owner.graph, owner.options is None
        self.nodes, self.inputs = nodes, graph.boundary(nodes)
        made = [value for node in nodes for value in node.outputs if value.name]
        inside = set(nodes)
        self.outputs = [
            value
            for value in made
            if value in wanted
            or any(user in owner.members and user not in inside for user in graph.users.get(value, ()))
        ] or made[-1:]
        if not literal:
            self.outputs = list(dict.fromkeys([*self.outputs, *misfused_values(graph, nodes)]))

        self._fed: dict[str, np.ndarray] = {}
        initializers, budget = [], _PROTOBUF_BUDGET
        for value in dict.fromkeys(value for node in nodes for value in graph.reads[node]):
            if value.producer() not in inside and (array := graph.constant(value)) is not None:
                if array.nbytes > budget:
                    self._fed[str(value.name)] = array
                else:
                    budget -= array.nbytes
                    initializers.append(numpy_helper.from_array(array, value.name))
        infos = [_input_info(graph, value, examples.get(value), literal) for value in self.inputs]
        infos += [helper.make_tensor_value_info(name, dtypes.of(a.dtype), a.shape) for name, a in self._fed.items()]
        protos = [proto for node in nodes for proto in node_protos(graph, node, literal)]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in self.outputs]
        body = helper.make_graph(protos, "island", infos, outputs, initializers)

        options = owner.options or ort.literal_options(1 if len(nodes) < _FEW_NODES and not owner.threaded else 0)
        opsets = {"": 15, **graph.model.opset_imports}
        disabled = [] if literal else [*owner.disabled_optimizers, *harmful_optimizers(graph, nodes)]
        settings = options, owner.providers, disabled
        try:
            self.session = ort.OrtSession(ort.make_model(body, opsets), *settings)
        except ort.OrtError:
            older = ort.newest_opset()
            if graph.opset <= older or not all(_is_unchanged_since(graph, node, older) for node in nodes):
                raise
            self.session = ort.OrtSession(ort.make_model(body, opsets | {"": older}), *settings)
        self._named = [(str(value.name), value) for value in self.inputs]

    def run(self, values: Mapping[ir.Value, Any], run_options: onnxruntime.RunOptions | None) -> list[Any]:
        return self.session.run({name: values[value] for name, value in self._named} | self._fed, run_options)


def _is_unchanged_since(graph: Graph, node: ir.Node, opset: int) -> bool:
    definition = schema(node.domain, node.op_type, graph.opset)
    # Newer versions of Q and DQ only add types, and nodes with those never reach onnxruntime.
    return not definition or definition.since_version <= opset or is_op(node, "QuantizeLinear", "DequantizeLinear")


class CpuIsland:
    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[ir.Node],
        outputs: Sequence[ir.Value],
        options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] = (),
        threaded: bool = False,
        disabled_optimizers: Collection[str] = (),
    ) -> None:
        """Without options this is the oracle: the literal graph, with no optimization."""
        self.graph, self.nodes, self.outputs, self.members = graph, list(nodes), list(outputs), set(nodes)
        self.options, self.providers, self.threaded = options, providers, threaded
        self.disabled_optimizers = disabled_optimizers
        self._segments: list[_OrtNodes | ReferenceNode] | None = None
        self._lock = threading.Lock()

    @property
    def reference_nodes(self) -> list[ir.Node]:
        """Those that onnx.reference runs in onnxruntime's place."""
        return [segment.node for segment in self._segments or () if isinstance(segment, ReferenceNode)]

    @property
    def sessions(self) -> list[onnxruntime.InferenceSession]:
        return [wrapper.session for wrapper in self.ort_sessions]

    @property
    def ort_sessions(self) -> list[ort.OrtSession]:
        return [segment.session for segment in self._segments or () if isinstance(segment, _OrtNodes)]

    def prepare(self, examples: Mapping[ir.Value, Any]) -> None:
        """Open the sessions, unless that must wait for a value to tell an input's type."""
        with self._lock:
            if self._segments is None and all(v.type or v in examples for v in self.graph.boundary(self.nodes)):
                segments: list[_OrtNodes | ReferenceNode] = []
                for by_reference, group in itertools.groupby(self.nodes, lambda n: needs_reference(self.graph, n)):
                    nodes = list(group)
                    segments += (
                        [ReferenceNode(self.graph, n) for n in nodes] if by_reference else self._open(nodes, examples)
                    )
                self._segments = segments

    def _open(self, nodes: list[ir.Node], examples: Mapping[ir.Value, Any]) -> list[_OrtNodes | ReferenceNode]:
        """One session if onnxruntime takes them all; else halve them until what it refuses stands alone."""
        try:
            return [_OrtNodes(self, nodes, set(self.outputs), examples)]
        except ort.OrtError as error:
            halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
            node = nodes[0]
            if len(nodes) > 1 and all(v.type or v in examples for v in self.graph.boundary(halves[1])):
                return [segment for half in halves for segment in self._open(half, examples)]
            is_defined = schema(node.domain, node.op_type, self.graph.model.opset_imports.get(node.domain, 0))
            if len(nodes) == 1 and is_defined and node not in self.graph.invalid:
                return [ReferenceNode(self.graph, node)]
            where = f"node {self.graph.names[node]!r}: " if len(nodes) == 1 else ""
            raise ModelError(f"{self.graph.label}: {where}{self.graph.invalid.get(node, error)}") from error

    def run(self, inputs: Mapping[ir.Value, Any], run_options: onnxruntime.RunOptions | None = None) -> list[Any]:
        if self._segments is None:
            self.prepare(inputs)
        values = dict(inputs)
        for segment in self._segments or ():
            if isinstance(segment, ReferenceNode):
                values.update(zip((v for v in segment.node.outputs if v.name), self._run_reference(segment, values)))
                continue
            try:
                values.update(zip(segment.outputs, segment.run(values, run_options)))
            except ort.OrtError as error:
                raise InputError(f"{self.graph.label}: {error}") from error
        return [values[value] for value in self.outputs]

    def _run_reference(self, segment: ReferenceNode, values: Mapping[ir.Value, Any]) -> list[Any]:
        try:
            # onnx.reference may give a view of an input, or a scalar where onnxruntime takes only an array.
            return [np.array(x) if isinstance(x, np.ndarray | np.generic) else x for x in segment.run(values)]
        except (ValueError, TypeError, RuntimeError, IndexError, AssertionError) as error:
            name = self.graph.names[segment.node]
            raise InputError(f"{self.graph.label}: node {name!r}: {first_line(error.__cause__ or error)}") from error


class Oracle:
    """Evaluates any nodes of a graph literally. It keeps the sessions of single nodes, which planning asks for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._singles: dict[tuple, CpuIsland] = {}

    def __call__(
        self, nodes: Sequence[ir.Node], inputs: Mapping[ir.Value, Any], outputs: Sequence[ir.Value]
    ) -> list[Any]:
        island = CpuIsland(self._graph, nodes, outputs)
        if len(nodes) == 1 and inputs:
            island = self._singles.setdefault((nodes[0], *outputs), island)
        return island.run(inputs)
