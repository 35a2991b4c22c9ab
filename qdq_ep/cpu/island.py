"""Runs nodes on the CPU: optimized for a model's CPU islands, or literally for the oracle."""

import itertools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ..errors import InputError, ModelError, one_line
from ..graph.graph import Graph
from ..graph.types import schema
from ..ort.opening import OrtError
from ..ort.options import literal_options
from . import ort
from .reference import ReferenceNode, needs_reference
from .segment import OrtSegment, Setup, needs_example

_FEW_NODES = 8  # below this, a literal session is not worth a thread pool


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
        self.inputs = graph.boundary(self.nodes)
        self.options, self.providers, self.threaded = options, providers, threaded
        self.disabled_optimizers = disabled_optimizers
        self._segments: list[OrtSegment | ReferenceNode] | None = None
        self._lock = threading.Lock()

    @property
    def reference_nodes(self) -> list[ir.Node]:
        """Those that onnx.reference runs in onnxruntime's place."""
        return [segment.node for segment in self._segments or () if isinstance(segment, ReferenceNode)]

    @property
    def only_segment(self) -> OrtSegment | None:
        """Where onnxruntime runs all of it as one model."""
        segments = self._segments or []
        return segments[0] if len(segments) == 1 and isinstance(segments[0], OrtSegment) else None

    @property
    def sessions(self) -> list[onnxruntime.InferenceSession]:
        return [wrapper.session for wrapper in self.ort_sessions]

    @property
    def ort_sessions(self) -> list[ort.OrtSession]:
        return [s for segment in self._segments or () if isinstance(segment, OrtSegment) for s in segment.sessions]

    def prepare(self, examples: Mapping[ir.Value, Any]) -> None:
        """Open the sessions, unless that must wait for a value to tell an input's type or rank."""
        with self._lock:
            if self._segments is None and all(v in examples or not needs_example(self.graph, v) for v in self.inputs):
                segments: list[OrtSegment | ReferenceNode] = []
                for by_reference, group in itertools.groupby(self.nodes, lambda n: needs_reference(self.graph, n)):
                    nodes = list(group)
                    segments += (
                        [ReferenceNode(self.graph, n) for n in nodes] if by_reference else self._open(nodes, examples)
                    )
                self._segments = segments

    def _segment(self, nodes: list[ir.Node], examples: Mapping[ir.Value, Any]) -> OrtSegment:
        made = [value for node in nodes for value in node.outputs if value.name]
        wanted, others = set(self.outputs), self.members.difference(nodes)
        outputs = [v for v in made if v in wanted or not others.isdisjoint(self.graph.users.get(v, ()))] or made[-1:]
        is_literal = self.options is None
        threaded = self.threaded or (is_literal and len(nodes) >= _FEW_NODES)
        setup = Setup(self.options or literal_options(), is_literal, self.providers, self.disabled_optimizers, threaded)
        return OrtSegment(self.graph, nodes, outputs, examples, setup)

    def _open(self, nodes: list[ir.Node], examples: Mapping[ir.Value, Any]) -> list[OrtSegment | ReferenceNode]:
        """One session if onnxruntime takes them all; else halve them until what it refuses stands alone."""
        try:
            return [self._segment(nodes, examples)]
        except OrtError as error:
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
            except OrtError as error:
                raise InputError(f"{self.graph.label}: {error}") from error
        return [values[value] for value in self.outputs]

    def _run_reference(self, segment: ReferenceNode, values: Mapping[ir.Value, Any]) -> list[Any]:
        try:
            # onnx.reference may give a view of an input, or a scalar where onnxruntime takes only an array.
            return [np.array(x) if isinstance(x, np.ndarray | np.generic) else x for x in segment.run(values)]
        except (ValueError, TypeError, RuntimeError, IndexError, AssertionError) as error:
            name = self.graph.names[segment.node]
            raise InputError(f"{self.graph.label}: node {name!r}: {one_line(error.__cause__ or error)}") from error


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

    def forget(self) -> None:
        self._singles.clear()
