"""The graph that a feed runs: the model, with the chosen branch in place of each If whose condition the host knows."""

import threading
from collections import defaultdict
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

_MOST_GRAPHS = 128
_UNBOUNDED = Target(1 << 40, 1 << 40)  # nothing is run, so nothing need fit


class _Probe:
    """Gives some conditions for any inputs, from a trace that runs nothing."""

    def __init__(self, setting: Setting, conditions: Mapping[int, ir.Value]) -> None:
        graph, self._conditions = setting.graph, conditions
        outputs = tuple(dict.fromkeys(conditions.values()))
        nodes = _leading_to(graph, *outputs)
        inputs = dict.fromkeys([*graph.boundary(nodes), *(value for value in outputs if value in graph.inputs)])
        self._names = [str(value.name) for value in inputs]
        island = Island(True, tuple(nodes), tuple(inputs), outputs)
        self._programs = Programs(Lowering(setting, island, _UNBOUNDED), on_the_host=True)

    def decide(self, inputs: Mapping[str, Any]) -> dict[int, bool]:
        """An If that is left out runs on the CPU, where onnxruntime names any fault of the feed."""
        try:
            traced, plan = self._programs.plan({name: inputs[name] for name in self._names})
        except Declined:
            return {}
        results = traced.host_results(plan)
        found = {number: results[str(value.name)] for number, value in self._conditions.items()}
        return {number: bool(array.item()) for number, array in found.items() if array.size == 1}


def _leading_to(graph: Graph, *values: ir.Value) -> list[ir.Node]:
    varying = [value for value in values if not graph.is_constant(value)]
    return graph.ancestors(varying, lambda value: not graph.is_constant(value))


def _probes(graph: Graph) -> list[_Probe]:
    """For the Ifs whose conditions follow from constants, fed numbers and shapes."""
    ifs = {graph.if_numbers[node]: graph.reads[node][0] for node in graph.nodes if node in graph.if_numbers}
    if not ifs:
        return []
    oracle = Oracle(graph)
    graph.fold_constants(oracle, keep_weights=True)
    nodes = [node for node in graph.nodes if node not in graph.folded]
    on_host, tabled = host_nodes(graph, nodes, ifs.values()), only_in_tables(graph, nodes)
    # A new fed float means a new trace, so conditions that need no kernel's shapes stay apart from those that do.
    by_need: dict[bool, dict[int, ir.Value]] = defaultdict(dict)
    for number, value in ifs.items():
        is_on_host = graph.is_constant(value) or is_fed_number(value) or value.producer() in on_host
        traced = [node for node in _leading_to(graph, value) if node not in on_host]
        if value.dtype == ir.DataType.BOOL and is_on_host and all(n in tabled or has_kernel(graph, n) for n in traced):
            by_need[bool(traced)][number] = value
    return [_Probe(Setting(graph, oracle, on_host, tabled), conditions) for conditions in by_need.values()]


def _has_if(model: ir.Model) -> bool:
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    return any(is_op(node, "If") for body in bodies for node in body)


class Branches:
    """A condition may rest on the result of another If, so they are decided in rounds, each on a graph of its own."""

    def __init__(self, loaded: Loaded, overridden: Collection[str] = ()) -> None:
        """`loaded` is left as it is only if the model has an If."""
        self._loaded, self._overridden = loaded, overridden
        self.graph = Graph(loaded.copy() if _has_if(loaded.model) else loaded, overridden)
        self._rounds: dict[tuple, tuple[Graph, list[_Probe]]] = {}
        self._lock = threading.Lock()

    def _round(self, chosen: Mapping[int, bool]) -> tuple[Graph, list[_Probe]]:
        key = tuple(chosen.items())
        if key not in self._rounds:
            graph = Graph(self._loaded.copy(), self._overridden, chosen) if chosen else self.graph
            self._rounds[key] = graph, _probes(graph)
        return self._rounds[key]

    @property
    def can_choose(self) -> bool:
        with self._lock:
            return bool(self._round({})[1])

    def graph_for(self, inputs: Mapping[str, Any]) -> Graph:
        """The inputs must have been checked. Once there are many graphs, further choices are left to the CPU."""
        chosen: dict[int, bool] = {}
        with self._lock:
            graph, probes = self._round(chosen)
            while decided := [item for probe in probes for item in probe.decide(inputs).items()]:
                chosen.update(decided)
                if len(self._rounds) >= _MOST_GRAPHS and tuple(chosen.items()) not in self._rounds:
                    break
                graph, probes = self._round(chosen)
            return graph

    def release(self) -> None:
        with self._lock:
            for graph, _ in self._rounds.values():
                graph.release()
            self._rounds.clear()
            drop_tensors(self._loaded.model)
