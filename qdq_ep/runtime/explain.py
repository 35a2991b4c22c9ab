"""Where each node of the model ran, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ..errors import Cause, Reason
from ..graph.graph import is_op
from ..graph.passes.flattening import GivenNode
from .engine import Engine, Executed, Latest
from .gpu_island import Run
from .routes import Route

VIEW = "view"  # the kernel of a node that only changes how another kernel addresses its operand

_WITH_ITS_READER = Reason("it stays with the node that reads it", Cause.NEIGHBOUR)
_FOR_OTHER_OUTPUTS = Reason("it stays with the island that holds its weights", Cause.NEIGHBOUR)


@dataclass(frozen=True)
class NodeRecord:
    name: str
    op_type: str
    provider: str  # "wgpu", "cpu" or "folded"
    kernel: str | None  # None off the GPU, and before the first run has chosen one
    reason: str | None  # why it is not on the GPU
    island: int | None
    code: Cause | None = None  # the kind of that reason, for a node on the CPU


class _Place(NamedTuple):
    provider: str
    kernel: str | None = None
    reason: str | None = None
    island: int | None = None
    code: Cause | None = None


def kernels_of(engine: Engine, step: Executed, run: Run) -> dict[ir.Node, str]:
    """A node that left no trace in a kernel's code belongs to the kernel of its first reader."""
    kernels = {origin: dispatch.variant for dispatch in run.dispatches for origin in dispatch.kernel.origins}
    found: dict[ir.Node, str] = {}
    for node in reversed(step.island.nodes):
        users = (user for value in node.outputs for user in engine.graph.users.get(value, ()) if user in found)
        if node not in run.traced.on_host:
            found[node] = kernels.get(node) or next((found[user] for user in users), VIEW)
    return found


def _shared_by(engine: Engine, node: ir.Node, reason: Reason | None) -> Reason | None:
    """The reason of a whole island, as it applies to one of its nodes."""
    if reason and reason.node and reason.node is not node:
        culprit = engine.graph.names[reason.node]
        return Reason(f"it stays with node {culprit!r}, which is in its island", Cause.NEIGHBOUR)
    return reason


def _placements(engine: Engine) -> dict[ir.Node, _Place]:
    unrun = Latest(Route(engine.islands), [Executed(island, None, None) for island in engine.islands], {})
    route, steps, refused = engine.latest or unrun
    reasons = (engine.claims.reasons if engine.claims else {}) | route.declined | refused
    placed = dict.fromkeys(engine.graph.folded, _Place("folded", reason="it is constant, so it is computed at load"))
    for index, step in enumerate(steps):
        kernels = kernels_of(engine, step, step.run) if step.run else {}
        for node in step.island.nodes:
            if not step.island.on_gpu or step.reason:
                own = _shared_by(engine, node, step.reason) or engine.cpu_reason or reasons.get(node)
                reason = own or (_WITH_ITS_READER if is_op(node, "DequantizeLinear") else _FOR_OTHER_OUTPUTS)
                placed[node] = _Place("cpu", None, reason.text, index, reason.code)
            elif step.run and node not in kernels:
                text = "it is shape arithmetic, computed on the host when planning"
                placed[node] = _Place("folded", None, text, index)
            elif node not in placed or placed[node].provider != "cpu":
                placed[node] = _Place("wgpu", kernels.get(node), None, index)
    return placed


def _place_of(given: GivenNode, placed: Mapping[ir.Node, _Place]) -> _Place:
    """A call of a local function reports the part of it that is furthest from the GPU."""
    unused = _Place("folded", reason="no output depends on it")
    places = [placed.get(node, unused) for node in given.nodes]
    worst = min(places, key=lambda place: ("cpu", "wgpu", "folded").index(place.provider), default=unused)
    if given.branch and worst.provider != "cpu":
        return _Place("folded", reason=f"the host knows its condition, so its {given.branch} runs in its place")
    return worst


def explain(engine: Engine) -> list[NodeRecord]:
    placed = _placements(engine)
    return [NodeRecord(given.name, given.op_type, *_place_of(given, placed)) for given in engine.graph.given]
