"""Islands: runs of nodes on one provider, with no path that leaves one and comes back."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from .graph import Graph, is_op

_LIGHT_BYTES = 16 << 20  # of weights


@dataclass(frozen=True)
class Island:
    on_gpu: bool
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]

    def __hash__(self) -> int:
        return hash(self.outputs[:1])  # each run looks its islands up, so this must not grow with their size


class Repetition(NamedTuple):
    """Which nodes are repeated in each island that reads them, so that codes cross and floats do not."""

    on_gpu: bool = False  # a claimed DequantizeLinear, and the nodes after it that `keeps_codes` accepts
    on_cpu: bool = False  # any DequantizeLinear, so that onnxruntime can fuse it; that of a weight is repeated anyway
    keeps_codes: Callable[[ir.Node], bool] = lambda node: False


class _Partition:
    """Each node joins the earliest stage that can hold it. Even stages are the CPU's."""

    def __init__(self, graph: Graph, nodes: Sequence[ir.Node], claimed: Collection[ir.Node], rules: Repetition) -> None:
        self._graph, self._claimed, self._rules = graph, claimed, rules
        self.stage_of: dict[ir.Node, int] = {}
        self._carries_codes: set[ir.Node] = set()
        inputs_ready: dict[ir.Node, int] = {}
        for node in nodes:
            sources = [source for source in self._sources(node) if source in self.stage_of]
            on_gpu = node in claimed
            inputs_ready[node] = max((self.stage_of[source] for source in sources), default=0)
            ready = (inputs_ready[s] if not on_gpu and self._follows(s, node) else self.stage_of[s] for s in sources)
            stage = max(ready, default=0)
            self.stage_of[node] = stage + (stage % 2 != on_gpu)
            first = node.inputs[0] if on_gpu and rules.keeps_codes(node) else None
            if on_gpu and (is_op(node, "DequantizeLinear") or (first and first.producer() in self._carries_codes)):
                self._carries_codes.add(node)

    def _sources(self, node: ir.Node) -> list[ir.Node]:
        return [producer for value in self._graph.reads[node] if (producer := value.producer())]

    def _follows(self, source: ir.Node, reader: ir.Node) -> bool:
        graph, rules = self._graph, self._rules
        if reader in self._claimed:
            return rules.on_gpu and source in self._carries_codes
        if not is_op(source, "DequantizeLinear"):
            return False
        if source in graph.folded:
            return rules.on_gpu
        return source in self.stage_of and (rules.on_cpu or graph.is_weight(source))

    def members(self, outputs: Collection[ir.Value]) -> dict[int, set[ir.Node]]:
        """The nodes of each stage that these outputs need."""
        members: dict[int, set[ir.Node]] = defaultdict(set)
        in_place = {value.producer() for value in outputs}
        for node, stage in reversed(self.stage_of.items()):
            pending = [node] if node in in_place else []
            while pending:
                members[stage].add(reader := pending.pop())
                for source in self._sources(reader):
                    if (reader is node or node in self._claimed) and self._follows(source, node):
                        pending += [source] * (source not in members[stage])
                    else:
                        in_place.add(source)
        return members


def partition(
    graph: Graph, claimed: Collection[ir.Node], rules: Repetition, within: Island | None = None
) -> list[Island]:
    """The islands of the graph, or of one of its islands, in the order that they run."""
    nodes = [node for node in (within or graph).nodes if node not in graph.folded]
    outputs, stages = (within or graph).outputs, _Partition(graph, nodes, claimed, rules)
    members = stages.members(outputs)
    groups = {stage: tuple(sorted(members[stage], key=graph.position.__getitem__)) for stage in sorted(members)}
    inputs = {stage: tuple(graph.boundary(group)) for stage, group in groups.items()}
    wanted = set(outputs).union(*inputs.values())
    islands = []
    for stage, group in groups.items():
        made = (value for node in group if stages.stage_of.get(node) == stage for value in node.outputs)
        islands.append(Island(stage % 2 == 1, group, inputs[stage], tuple(v for v in made if v in wanted)))
    return islands


def _computing_only(graph: Graph, island: Island, outputs: tuple[ir.Value, ...]) -> Island:
    inside = set(island.nodes)
    nodes = graph.ancestors(outputs, lambda value: value.producer() in inside)
    if island.on_gpu or (len(nodes) < len(inside) and graph.weight_bytes(inside) <= _LIGHT_BYTES):
        return Island(island.on_gpu, tuple(nodes), tuple(graph.boundary(nodes)), outputs)
    return island


def pruned(graph: Graph, islands: Sequence[Island], outputs: Collection[ir.Value]) -> list[Island]:
    """What these outputs need of the islands. A heavy one on the CPU stays whole, so as to hold its weights once."""
    needed, kept = set(outputs), []
    for island in reversed(islands):
        if wanted := tuple(value for value in island.outputs if value in needed):
            kept.append(island if wanted == island.outputs else _computing_only(graph, island, wanted))
            needed.update(kept[-1].inputs)
    return kept[::-1]
