"""Islands: runs of nodes on one provider, with no path that leaves one and comes back."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from .graph import Graph, is_op


@dataclass(frozen=True)
class Island:
    on_gpu: bool
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]

    def __hash__(self) -> int:
        return hash(self.outputs[:1])  # each run looks its islands up, so this must not grow with their size


def partition(graph: Graph, claimed: Collection[ir.Node], units: bool, keep_cpu_units: bool) -> list[Island]:
    """The islands in the order they run.

    Each node joins the earliest island that can hold it; even stages are the CPU's. With `units`, a DequantizeLinear
    is repeated in each GPU island that reads it, so that only codes cross. With `keep_cpu_units`, so it is in CPU
    islands, where onnxruntime can then fuse it. That of an unfolded weight always stays with a reader on the CPU.
    """
    stage_of: dict[ir.Node, int] = {}
    members: dict[int, list[ir.Node]] = defaultdict(list)
    outputs = set(graph.outputs)

    def follows(node: ir.Node, user_on_gpu: bool) -> bool:
        if not is_op(node, "DequantizeLinear"):
            return False
        if user_on_gpu:
            return units and node in claimed
        return keep_cpu_units or (graph.is_weight(node) and (units or node not in graph.folded))

    def earliest(node: ir.Node, on_gpu: bool) -> int:
        stage = 0
        for value in graph.reads[node]:
            if (producer := value.producer()) in stage_of:
                assert producer
                repeated = follows(producer, on_gpu)
                stage = max(stage, inputs_ready[producer] if repeated else stage_of[producer])
        return stage

    inputs_ready: dict[ir.Node, int] = {}
    for node in graph.nodes:
        if node in graph.folded:
            continue
        on_gpu = node in claimed
        inputs_ready[node] = max((stage_of.get(value.producer(), 0) for value in graph.reads[node]), default=0)  # type: ignore[arg-type]
        stage = earliest(node, on_gpu)
        stage_of[node] = stage + (stage % 2 != on_gpu)

    needed_in_place: set[ir.Node] = set()
    for node in reversed(graph.nodes):
        if node not in stage_of:
            continue
        if node in needed_in_place or outputs.intersection(node.outputs):
            members[stage_of[node]].append(node)
            for value in graph.reads[node]:
                if producer := value.producer():
                    if follows(producer, node in claimed):
                        members[stage_of[node]].append(producer)
                        needed_in_place.update(filter(None, (v.producer() for v in graph.reads[producer])))
                    else:
                        needed_in_place.add(producer)

    groups = {stage: tuple(sorted(set(members[stage]), key=graph.position.__getitem__)) for stage in sorted(members)}
    inputs = {stage: tuple(graph.boundary(nodes)) for stage, nodes in groups.items()}
    wanted = outputs.union(*inputs.values())
    islands = []
    for stage, nodes in groups.items():
        made = (value for node in nodes if stage_of.get(node) == stage for value in node.outputs)
        islands.append(Island(stage % 2 == 1, nodes, inputs[stage], tuple(v for v in made if v in wanted)))
    return islands


def components(graph: Graph, nodes: Collection[ir.Node]) -> list[list[ir.Node]]:
    """The groups of `nodes` that values connect."""
    unseen = set(nodes)
    groups = []
    for start in nodes:
        if start in unseen:
            unseen.remove(start)
            group = [start]
            for node in group:
                producers = [value.producer() for value in graph.reads[node]]
                for neighbour in producers + [user for value in node.outputs for user in graph.users.get(value, ())]:
                    if neighbour in unseen:
                        assert neighbour
                        unseen.remove(neighbour)
                        group.append(neighbour)
            groups.append(group)
    return groups
