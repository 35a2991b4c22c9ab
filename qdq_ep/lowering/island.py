"""An island made ready to trace: its steps after the passes, and what is the same for every shape."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from ..compiler.constants import Memory
from ..compiler.target import Target
from ..graph.graph import Evaluate, Graph, input_at, is_op
from ..graph.partition import Island
from ..graph.passes.attention import ATTENTION, fuse_attention
from ..graph.passes.discards import cast_only_the_chosen
from ..graph.passes.hoisting import hoist_quantizers
from ..graph.passes.norms import widen_norms
from ..graph.passes.projections import mark_projections
from ..graph.passes.quotients import mark_quotients
from ..graph.passes.steps import OURS, Flow, Step, drop_unread
from ..graph.passes.tables import tabulate
from ..ops.registry import OPS, Aliasing, record_of


@dataclass(frozen=True)
class Setting:
    """What the islands of one graph share."""

    graph: Graph
    evaluate: Evaluate
    on_host: Collection[ir.Node] = ()
    tabled: Collection[ir.Node] = ()  # claimed as parts of tables, whether or not they have kernels
    fuses: bool = True
    memory: Memory = field(default_factory=dict)  # so that a weight is packed once, whichever island reads it


def _shared_values(steps: Sequence[Step], outputs: Collection[ir.Value]) -> set[ir.Value]:
    """Values that several kernels read. One whose readers all end in the same kernel need not be stored."""
    readers: dict[ir.Value, set[Step | None]] = defaultdict(set, {value: {None} for value in outputs})
    kernels: dict[ir.Value, set[Step | None]] = defaultdict(set, {value: {None} for value in outputs})
    an_attention = next((step for step in steps if step.op == ATTENTION), None)
    storing = dict.fromkeys(step for step in steps if step.op in OPS and OPS[step.op].stores_input)
    for step in reversed(steps):
        if step.reads_only_shapes:
            continue
        ends = set().union(*(kernels[value] for value in step.outputs))
        joins = len(ends) == 1 and None not in ends and step.op in OPS and OPS[step.op].fuses
        end = ends.pop() if joins else step
        for value in step.reads:
            readers[value].add(step)
            # Stored, a mask would grow with the square of the length, so all attention counts as one reader.
            is_mask = step.op == ATTENTION and value not in step.inputs[:3]
            is_seen_to = step in storing and value is step.inputs[0]
            kernels[value].add(an_attention if is_mask else next(iter(storing)) if is_seen_to else end)
    return {value for value in readers if len(readers[value]) > 1 and len(kernels[value]) > 1}


class Cache(NamedTuple):
    past: str  # the input that an output continues
    is_updated: bool  # in place, or else it grows


def _caches(graph: Graph, island: Island) -> dict[str, Cache]:
    """By their outputs. Nothing else may read the past, so that a run that is repeated finds all that it needs."""
    found = {}
    for node in island.nodes:
        record = record_of(node)
        continues = record and (record.updates or record.grows)
        for output, source in continues(node).items() if record and continues else ():
            past, present = input_at(node, source), node.outputs[output]
            if not past or past.producer() or past not in island.inputs or past.is_graph_output():
                continue
            is_private = all(user is node or is_op(user, "Shape", "Size") for user in graph.users[past])
            if is_private and node.inputs.count(past) == 1 and present in island.outputs:
                found[str(present.name)] = Cache(str(past.name), bool(record and record.updates))
    return found


class Lowering:
    def __init__(self, setting: Setting, island: Island, target: Target) -> None:
        self.setting, self.island, self.target = setting, island, target
        self.stated: dict[ir.Value, Any] = {value: value.shape for value in island.inputs}
        graph, steps = setting.graph, [Step.of(node) for node in island.nodes]
        if setting.fuses:
            steps = mark_quotients(graph, drop_unread(tabulate(graph, steps, setting.evaluate), island.outputs))
            steps = cast_only_the_chosen(Flow(steps, island.outputs), steps)
            flow = Flow(
                [step for step in steps if step.node not in setting.on_host or step.reads_only_shapes], island.outputs
            )
            steps = drop_unread(widen_norms(flow, fuse_attention(graph, flow, steps)), island.outputs)
            steps = mark_projections(hoist_quantizers(graph, steps, set(island.outputs), self._rearranges))
        self.steps, self.caches = steps, _caches(graph, island) if setting.fuses else {}
        self.shared = _shared_values(steps, island.outputs) if setting.fuses else set()

    @property
    def compounds(self) -> dict[ir.Node, Step]:
        """The steps that stand for several nodes, by the last of those."""
        return {step.node: step for step in self.steps if step.op[0] == OURS}

    def _rearranges(self, step: Step) -> bool:
        return step.node not in self.setting.on_host and step.op in OPS and OPS[step.op].aliasing == Aliasing.REARRANGES
