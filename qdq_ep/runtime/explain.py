"""Where each node of the model ran, and why."""

from dataclasses import dataclass

import onnx_ir as ir

from ..graph.graph import is_op
from .engine import Engine, Executed
from .gpu_island import Run

VIEW = "view"  # the kernel of a node that only changes how another kernel addresses its operand


@dataclass(frozen=True)
class NodeRecord:
    name: str
    op_type: str
    provider: str  # "wgpu", "cpu" or "folded"
    kernel: str | None  # None off the GPU, and before the first run has chosen one
    reason: str | None  # why it is not on the GPU
    island: int | None


def kernels_of(engine: Engine, step: Executed, run: Run) -> dict[ir.Node, str]:
    """A node that left no trace in a kernel's code belongs to the kernel of its first reader."""
    kernels = {origin: d.kernel for d in run.traced.program.dispatches for origin in d.origins}
    found: dict[ir.Node, str] = {}
    for node in reversed(step.island.nodes):
        users = (user for value in node.outputs for user in engine.graph.users.get(value, ()) if user in found)
        if node not in run.traced.on_host:
            found[node] = kernels.get(node) or next((found[user] for user in users), VIEW)
    return found


def _placements(engine: Engine) -> dict[ir.Node, tuple[str, str | None, str | None, int | None]]:
    route, executed = engine.latest or (engine.route, [Executed(island, None, None) for island in engine.route.islands])
    reasons = (engine.claims.reasons if engine.claims else {}) | route.declined
    placed: dict[ir.Node, tuple[str, str | None, str | None, int | None]] = dict.fromkeys(
        engine.graph.folded, ("folded", None, "it is constant, so it is computed at load", None)
    )
    for index, step in enumerate(executed):
        kernels = kernels_of(engine, step, step.run) if step.run else {}
        for node in step.island.nodes:
            if not step.island.on_gpu or step.reason:
                follows = "it stays with the node that reads it" if is_op(node, "DequantizeLinear") else None
                placed[node] = ("cpu", None, step.reason or engine.cpu_reason or reasons.get(node) or follows, index)
            elif step.run and node not in kernels:
                placed[node] = ("folded", None, "it is shape arithmetic, computed on the host when planning", index)
            elif node not in placed or placed[node][0] != "cpu":
                placed[node] = ("wgpu", kernels.get(node), None, index)
    return placed


def explain(engine: Engine) -> list[NodeRecord]:
    """A call of a local function reports the part of it that is furthest from the GPU."""
    placed = _placements(engine)
    unused = ("folded", None, "no output depends on it", None)
    order = ("cpu", "wgpu", "folded")
    return [
        NodeRecord(
            given.name,
            given.op_type,
            *min((placed.get(node, unused) for node in given.nodes), key=lambda p: order.index(p[0]), default=unused),
        )
        for given in engine.graph.given
    ]
