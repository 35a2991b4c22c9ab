"""The graph that a feed runs: the model, with the chosen branch in place of each If whose condition the host knows."""

import threading
from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from ..compiler.target import Target
from ..cpu.island import Oracle
from ..errors import Declined
from ..graph.graph import Graph, is_op
from ..graph.load import Loaded
from ..graph.partition import Island
from ..graph.tensors import drop_tensors
from .claims import has_kernel, only_in_tables
from .host import host_nodes, is_fed_number
from .island import Lowering, Setting
from .programs import Programs

_KEPT_GRAPHS = 128
_UNBOUNDED = Target(1 << 40, 1 << 40)  # nothing is run, so nothing need fit


class _Conditions:
    """Those of a graph's Ifs that follow from constants, fed numbers and shapes. A trace gives the shapes."""

    def __init__(self, graph: Graph) -> None:
        oracle = Oracle(graph)
        graph.fold_constants(oracle, keep_weights=True)
        nodes = [node for node in graph.nodes if node not in graph.folded]
        ifs = {graph.if_numbers[node]: graph.reads[node][0] for node in nodes if node in graph.if_numbers}
        on_host, tabled = host_nodes(graph, nodes, ifs.values()), only_in_tables(graph, nodes)

        def leading_to(*values: ir.Value) -> list[ir.Node]:
            varying = [value for value in values if not graph.is_constant(value)]
            return graph.ancestors(varying, lambda value: not graph.is_constant(value))

        def is_known(value: ir.Value) -> bool:
            is_on_host = graph.is_constant(value) or is_fed_number(value) or value.producer() in on_host
            is_traceable = (node in on_host or node in tabled or has_kernel(graph, node) for node in leading_to(value))
            return value.dtype == ir.DataType.BOOL and is_on_host and all(is_traceable)

        self.values = {number: value for number, value in ifs.items() if is_known(value)}
        outputs = tuple(dict.fromkeys(self.values.values()))
        needed = leading_to(*outputs)
        inputs = dict.fromkeys([*graph.boundary(needed), *(value for value in outputs if value in graph.inputs)])
        self._names = [str(value.name) for value in inputs]
        island = Island(True, tuple(needed), tuple(inputs), outputs)
        self._programs = Programs(
            Lowering(Setting(graph, oracle, on_host, tabled), island, _UNBOUNDED), on_the_host=True
        )

    def decide(self, inputs: Mapping[str, Any]) -> dict[int, bool]:
        """An If that is left out runs on the CPU, where onnxruntime names any fault of the feed."""
        try:
            traced, plan = self._programs.plan({name: inputs[name] for name in self._names})
        except Declined:
            return {}
        results = traced.host_results(plan)
        found = {number: results[str(value.name)] for number, value in self.values.items()}
        return {number: bool(array.item()) for number, array in found.items() if array.size == 1}


def _has_if(model: ir.Model) -> bool:
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    return any(is_op(node, "If") for body in bodies for node in body)


class Branches:
    """A condition may rest on the result of another If, so they are decided in rounds, each on a graph of its own."""

    def __init__(self, loaded: Loaded, overridden: Collection[str] = ()) -> None:
        """`loaded` is left as it is only if the model has an If."""
        self._loaded, self._overridden = loaded, overridden
        self.graph = Graph(loaded.copy() if _has_if(loaded.model) else loaded, overridden)
        self._rounds: dict[tuple, tuple[Graph, _Conditions | None]] = {}
        self._lock = threading.Lock()

    def _round(self, chosen: Mapping[int, bool]) -> tuple[Graph, _Conditions | None]:
        key = tuple(chosen.items())
        if key not in self._rounds:
            graph = Graph(self._loaded.copy(), self._overridden, chosen) if chosen else self.graph
            conditions = _Conditions(graph) if any(node in graph.if_numbers for node in graph.nodes) else None
            self._rounds[key] = graph, conditions if conditions and conditions.values else None
            if len(self._rounds) > _KEPT_GRAPHS:
                del self._rounds[next(old for old in self._rounds if old)]
        return self._rounds[key]

    @property
    def can_choose(self) -> bool:
        with self._lock:
            return self._round({})[1] is not None

    def graph_for(self, inputs: Mapping[str, Any]) -> Graph:
        """The inputs must have been checked."""
        chosen: dict[int, bool] = {}
        with self._lock:
            while True:
                graph, conditions = self._round(chosen)
                if not conditions or not (decided := conditions.decide(inputs)):
                    return graph
                chosen |= decided

    def release(self) -> None:
        with self._lock:
            for graph, _ in self._rounds.values():
                graph.release()
            self._rounds.clear()
            drop_tensors(self._loaded.model)
