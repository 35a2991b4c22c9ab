"""Which nodes the GPU takes, and the reason for each that it does not."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from .. import dtypes
from ..compiler.target import Assumption
from ..errors import Cause, Declined, Reason
from ..graph.graph import Graph, is_op
from ..graph.partition import Island, Repetition, partition
from ..graph.passes.tables import find_tables
from ..ops.registry import keeps_codes, record_of, require
from .host import host_nodes

PLACEMENTS = ("auto", "all", "qdq")
_LONE_OPS = ("QuantizeLinear", "DequantizeLinear", "BatchNormalization")


def check_kernel(graph: Graph, node: ir.Node) -> None:
    """Raises Declined unless the node has a lowering for its types and attributes."""
    require(node not in graph.invalid, f"it breaks its schema: {graph.invalid.get(node)}", Cause.SCHEMA)
    require(node not in graph.if_numbers, "the host does not know its condition before the run", Cause.CONDITION)
    found = record_of(node)
    require(found, f"{node.op_type} has no kernel", Cause.NO_KERNEL)
    assert found
    require(graph.opset >= found.since, f"{node.op_type} has a kernel only from opset {found.since}", Cause.OPSET)
    for name in node.attributes:
        require(name in found.keywords, f"its attribute {name} has no kernel")
    for name in found.required:
        require(name in node.attributes, f"it breaks its schema: it lacks the attribute {name}", Cause.SCHEMA)
    tensors = [value for index, value in enumerate(node.inputs) if value and index not in found.known]
    for value in [*tensors, *(value for value in node.outputs[:1] if value.name)]:
        require(isinstance(value.type, ir.TensorType), "it works on a value that is no tensor, or of unknown type")
        assert value.dtype
        require(value.dtype in dtypes.STORABLE, f"WGSL has no {dtypes.name(value.dtype)}", Cause.TYPE)
    first = node.inputs[0] and node.inputs[0].dtype
    shown = dtypes.name(first) if first else "its input"
    require(first in found.types, f"{node.op_type} has no kernel for {shown}", Cause.TYPE)
    if found.check:
        found.check(graph, node)


def has_kernel(graph: Graph, node: ir.Node) -> bool:
    try:
        check_kernel(graph, node)
    except Declined:
        return False
    return True


def only_in_tables(graph: Graph, nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Nodes that need no lowering, because only tables read them."""
    tables = find_tables(graph, nodes)
    inside = {node for table in tables.values() for node in table.nodes}
    found = set(tables)
    for node in reversed(nodes):
        users = graph.users.get(node.outputs[0], ()) if node in inside else None
        if users and not node.outputs[0].is_graph_output() and found.issuperset(users):
            found.add(node)
    # A node that others read too, and that has no kernel, goes to the CPU, which breaks the tables after it.
    broken = {node for node in inside - found if not has_kernel(graph, node)}
    return only_in_tables(graph, [node for node in nodes if node not in broken]) if broken else found


class Claims:
    def __init__(self, graph: Graph, placement: str, broken: Collection[Assumption] = ()) -> None:
        self._graph, self._placement = graph, placement
        self._broken = [assumption for assumption in Assumption if assumption in broken]
        self._rules = Repetition(placement != "qdq", placement == "auto", keeps_codes)
        self.reasons: dict[ir.Node, Reason] = {}
        nodes = [node for node in graph.nodes if node not in graph.folded]
        self.claimed: dict[ir.Node, None] = {}
        self.on_host = set() if placement == "qdq" else host_nodes(graph, nodes)
        self.tabled = set() if placement == "qdq" or broken else only_in_tables(graph, nodes)
        for node in nodes:
            try:
                if node not in self.on_host and node not in self.tabled:
                    self._check(node)
                self.claimed[node] = None
            except Declined as declined:
                self.reasons[node] = declined.reason
        for node, reason in self._unit_ends(self.reasons).items():
            self._decline(node, reason)

    def _check(self, node: ir.Node) -> None:
        is_allowed = self._placement != "qdq" or is_op(node, *_LONE_OPS)
        require(is_allowed, "placement qdq takes only Q, DQ and BatchNormalization", Cause.PLACEMENT)
        check_kernel(self._graph, node)
        found = record_of(node)
        assert found
        for assumption in self._broken:
            reason = f"the adapter fails the known-answer test of {assumption.value}"
            require(not found.relies_on(node, assumption), reason, Cause.FLAWED_ADAPTER)
        for index, value in enumerate(node.inputs):
            producer = value.producer() if value else None
            if index in found.known:
                reason = f"its input {index} is computed on the GPU, but is needed to plan the kernel"
                require(producer not in self.claimed or producer in self.on_host, reason, Cause.NOT_CONSTANT)

    def _decline(self, node: ir.Node, reason: Reason) -> None:
        self.claimed.pop(node, None)
        self.reasons[node] = reason

    def _unit_ends(self, declined: Collection[ir.Node]) -> dict[ir.Node, Reason]:
        """`auto` leaves a declined node its Q, so that onnxruntime can fuse the unit and only codes cross."""
        return {
            user: Reason(f"it stays with its {node.op_type}, which runs on the CPU", Cause.NEIGHBOUR)
            for node in (declined if self._placement == "auto" else ())
            for value in node.outputs
            for user in self._graph.users.get(value, ())
            if user in self.claimed and user.inputs[0] is value
            if is_op(user, "QuantizeLinear") and not is_op(node, "QuantizeLinear")
        }

    def islands(self, declined: Collection[ir.Node] = ()) -> list[Island]:
        return partition(self._graph, {node for node in self.claimed if node not in declined}, self._rules)

    def around(self, island: Island, node: ir.Node) -> tuple[list[Island], dict[ir.Node, Reason]]:
        """The island in parts, with one node on the CPU; and why any others go there with it."""
        along = self._unit_ends([node])
        return partition(self._graph, set(island.nodes) - {node, *along}, self._rules, island), along
