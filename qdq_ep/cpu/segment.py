"""Consecutive nodes as one model for onnxruntime."""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from .. import dtypes
from ..graph.graph import Graph, is_op, subgraphs
from ..graph.types import schema
from ..ort.opening import OrtError, make_model
from ..ort.options import QUIET, UNSATURATED, entry
from . import ort
from .empties import GUARD, Empties
from .float_operands import harmful_optimizers
from .fusion import exposed_values, misfused_values
from .model_files import Large
from .reference import needs_reference
from .rewrite import Form, node_protos
from .saturation import shifted_name, shifted_weights

_ONE_THREAD: dict[str, Any] = {"intra_op_num_threads": 1}
_UNOPTIMIZED: dict[str, Any] = {"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL}


class Setup(NamedTuple):
    options: onnxruntime.SessionOptions
    literal: bool  # whether it serves the oracle
    providers: Sequence[Any]
    disabled_optimizers: Collection[str]
    threaded: bool  # else it starts no thread pool


def _is_scanned(graph: Graph, value: ir.Value) -> bool:
    return any(is_op(user, "Scan") for user in graph.users.get(value, ()))


def needs_example(graph: Graph, value: ir.Value) -> bool:
    """Whether only a run tells enough of an input. onnxruntime's Scan must infer the rank of all that it makes."""
    return not value.type or (value.shape is None and _is_scanned(graph, value))


def _input_info(graph: Graph, value: ir.Value, example: Any, literal: bool) -> onnx.ValueInfoProto:
    name = str(value.name)
    if value.is_graph_input() and (stated := graph.declared.type_of(value)).WhichOneof("value"):
        if literal and stated.HasField("tensor_type"):  # the oracle also fills tables, from inputs of other shapes
            stated.tensor_type.ClearField("shape")
        return helper.make_value_info(name, stated)
    if value.type and not isinstance(value.type, ir.TensorType):
        return helper.make_value_info(name, ir.serde.serialize_type(value.type))
    # Only the rank is passed on: onnx's inference and onnxruntime disagree on some sizes.
    rank: list[Any] | None = None if value.shape is None else [None] * len(value.shape)
    if _is_scanned(graph, value) and isinstance(example, np.ndarray):
        rank = [None] * example.ndim
    if _is_scanned(graph, value) and value.dtype == dtypes.INT64 and value.shape and value.shape.is_static():
        rank = list(value.shape)  # it may be a shape, which gives a rank
    return helper.make_tensor_value_info(name, value.dtype or dtypes.of(example.dtype), rank)


def _with_deferred(graph: Graph, nodes: list[ir.Node]) -> list[ir.Node]:
    """onnxruntime folds for itself what we have put off folding."""

    def is_deferred(value: ir.Value) -> bool:
        producer = value.producer()
        return producer is not None and producer in graph.deferred and not needs_reference(graph, producer)

    earlier = graph.ancestors(
        [value for node in nodes for value in graph.reads[node] if is_deferred(value)], is_deferred
    )
    return sorted({*earlier, *nodes}, key=graph.position.__getitem__) if earlier else nodes


def _constants(
    graph: Graph, nodes: list[ir.Node], shifted: Collection[ir.Value]
) -> tuple[list[onnx.TensorProto], dict[str, Large]]:
    """The small ones as initializers, and the large ones unread."""
    inside, small, large = set(nodes), [], {}
    for value in dict.fromkeys(value for node in nodes for value in graph.reads[node]):
        if value.producer() in inside or (stored := graph.stored(value)) is None:
            continue
        if graph.is_large(value):
            tensor = ir.Tensor(stored) if isinstance(stored, np.ndarray) else stored
            large[shifted_name(value) if value in shifted else str(value.name)] = Large(tensor, value in shifted)
        else:
            small.append(numpy_helper.from_array(np.asarray(graph.constant(value)), value.name))
    return small, large


def _names_read(protos: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for proto in protos:
        yield from proto.input
        for body in (body for attribute in proto.attribute for body in (attribute.g, *attribute.graphs)):
            yield from _names_read(body.node)
            yield from (output.name for output in body.output)


def _is_unchanged_since(graph: Graph, node: ir.Node, opset: int) -> bool:
    definition = schema(node.domain, node.op_type, graph.opset)
    # Newer versions of Q and DQ only add types, and nodes with those never reach onnxruntime.
    return not definition or definition.since_version <= opset or is_op(node, "QuantizeLinear", "DequantizeLinear")


class OrtSegment:
    def __init__(
        self, graph: Graph, nodes: list[ir.Node], outputs: list[ir.Value], examples: Mapping, setup: Setup
    ) -> None:
        self._graph, self._nodes, self._setup = graph, _with_deferred(graph, nodes), setup
        self.outputs = outputs
        self.inputs = {str(value.name): value for value in graph.boundary(nodes)}
        self._infos = [_input_info(graph, v, examples.get(v), setup.literal) for v in self.inputs.values()]
        self._empties = Empties(graph, self._nodes, fused=not setup.literal)
        self._lock = threading.Lock()
        self.sessions = [self._open(careful=False)]
        # A guard that fails is no error of the caller's, so onnxruntime must not log it as one.
        self._quiet = onnxruntime.RunOptions() if self._empties.guarded else None
        if self._quiet:
            self._quiet.log_severity_level = QUIET

    def _open(self, careful: bool) -> ort.OrtSession:
        graph, nodes, (options, literal, providers, disabled, threaded) = self._graph, self._nodes, self._setup
        has_the_cure = entry(options, UNSATURATED) == "1" and ort.saturates()
        shifted = shifted_weights(graph, nodes) if has_the_cure else ()
        bodies_too = has_the_cure or (literal and any(map(subgraphs, nodes)) and ort.saturates())
        form = Form(literal, careful, () if careful else self._empties.guarded, shifted, bodies_too)
        protos = [proto for node in nodes for proto in node_protos(graph, node, form)]
        names = [str(value.name) for value in self.outputs]
        if not literal:
            for value in exposed_values(graph, nodes, self.outputs):
                protos.append(helper.make_node("Identity", [str(value.name)], [copy := f"{value.name}/qdq_ep.copy"]))
                names = [copy if name == value.name else name for name in names] + [copy] * (value not in self.outputs)
            names += [str(value.name) for value in misfused_values(graph, nodes) if value.name not in names]
            disabled = [*disabled, *harmful_optimizers(graph, nodes)]
        small, weights = _constants(graph, nodes, shifted)
        read = set(_names_read(protos))  # onnxruntime warns of each constant that a rewrite has left unread
        initializers = [tensor for tensor in small if tensor.name in read]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        body = helper.make_graph(protos, "island", self._infos, outputs, initializers)

        def in_opsets(opsets: Mapping[str, int]) -> ort.OrtSession:
            settings = (_UNOPTIMIZED if careful else {}) | ({} if threaded else _ONE_THREAD)
            return ort.OrtSession(make_model(body, opsets), options, providers, disabled, weights, **settings)

        opsets = {"": 15, **graph.model.opset_imports}
        try:
            return in_opsets(opsets)
        except OrtError:
            older = ort.newest_opset()
            if graph.opset <= older or not all(_is_unchanged_since(graph, node, older) for node in nodes):
                raise
            return in_opsets(opsets | {"": older})

    def _careful(self) -> ort.OrtSession:
        with self._lock:
            if len(self.sessions) == 1:
                self.sessions.append(self._open(careful=True))
        return self.sessions[1]

    def run_plainly(self, feed: Mapping[str, Any], run_options: onnxruntime.RunOptions | None) -> list[Any]:
        """For a feed with no empty tensor. Where one arises on the way, it may raise OrtError, and `run` is needed."""
        return self.sessions[0].run(feed, run_options or self._quiet)

    def run(self, values: Mapping[ir.Value, Any], run_options: onnxruntime.RunOptions | None) -> list[Any]:
        """The outputs, perhaps followed by others."""
        feed = {name: values[value] for name, value in self.inputs.items()}
        empty = tuple([self.inputs[name] for name, x in feed.items() if getattr(x, "size", 1) == 0])
        if not (empty and self._empties.reach_a_kernel(empty)):
            try:
                return self.run_plainly(feed, run_options)
            except OrtError as error:
                # Some fused float kernels refuse an empty tensor that their parts take.
                if GUARD not in str(error) and (not empty or self._setup.literal):
                    raise
        return self._careful().run(feed, run_options)
