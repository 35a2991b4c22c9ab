"""Which nodes the GPU takes, and the reason for each that it does not."""

from collections.abc import Collection

import onnx_ir as ir

from .. import dtypes
from ..compiler.assumptions import Assumption
from ..errors import Declined
from ..graph.graph import Graph, is_op, producers
from ..graph.partition import Island, components, partition
from ..ops.conv import VIEW_OPS
from ..ops.registry import OPS, require
from ..ops.reliance import relies_on
from ..ops.tables import find_tables
from .shapes import shape_nodes

PLACEMENTS = ("auto", "all", "qdq")
_LONE_OPS = ("QuantizeLinear", "DequantizeLinear", "BatchNormalization")
_NOT_GLUE = "float work is claimed only beside quantized work or BatchNormalization"


def check_kernel(graph: Graph, node: ir.Node) -> None:
    """Raises Declined unless the node has a lowering for its types and attributes."""
    require(node not in graph.invalid, f"it breaks its schema: {graph.invalid.get(node)}")
    found = OPS.get((node.domain, node.op_type))
    require(found, f"{node.op_type} has no kernel")
    assert found
    require(graph.opset >= found.since, f"{node.op_type} has a kernel only from opset {found.since}")
    for name in node.attributes:
        require(name in found.keywords, f"its attribute {name} has no kernel")
    for name in found.required:
        require(name in node.attributes, f"it breaks its schema: it lacks the attribute {name}")
    tensors = [value for index, value in enumerate(node.inputs) if value and index not in found.known]
    for value in [*tensors, *(value for value in node.outputs[:1] if value.name)]:
        require(isinstance(value.type, ir.TensorType), "it works on a value that is no tensor, or of unknown type")
        assert value.dtype
        require(value.dtype in dtypes.STORABLE, f"WGSL has no {dtypes.name(value.dtype)}")
    first = node.inputs[0] and node.inputs[0].dtype
    require(first in found.types, f"{node.op_type} has no kernel for {dtypes.name(first) if first else 'its input'}")
    if found.check:
        found.check(graph, node)


def has_kernel(graph: Graph, node: ir.Node) -> bool:
    try:
        check_kernel(graph, node)
    except Declined:
        return False
    return True


class Claims:
    def __init__(self, graph: Graph, placement: str, broken: Collection[Assumption] = ()) -> None:
        self._graph, self._placement = graph, placement
        self._broken = [assumption for assumption in Assumption if assumption in broken]
        self.reasons: dict[ir.Node, str] = {}
        nodes = [node for node in graph.nodes if node not in graph.folded]
        self.claimed: dict[ir.Node, None] = {}
        self._shape_nodes = set() if placement == "qdq" else shape_nodes(graph, nodes)
        tabled = set() if placement == "qdq" or broken else self._only_in_tables(nodes)
        for node in nodes:
            try:
                if node not in self._shape_nodes and node not in tabled:
                    self._check(node)
                self.claimed[node] = None
            except Declined as reason:
                self.reasons[node] = str(reason)
        if placement == "auto":
            self._keep_cpu_units()
        self._drop_lone_glue(self.claimed)
        # An island's glue may have been joined to quantized work only through a later island.
        while any([self._drop_lone_glue(island.nodes) for island in self.islands() if island.on_gpu]):  # noqa: C419
            pass

    def _only_in_tables(self, nodes: list[ir.Node]) -> set[ir.Node]:
        """Nodes that need no lowering, because only tables read them."""
        tables = find_tables(self._graph, nodes)
        inside = {node for table in tables.values() for node in table.nodes}
        found = set(tables)
        for node in reversed(nodes):
            users = self._graph.users.get(node.outputs[0], ()) if node in inside else None
            if users and not node.outputs[0].is_graph_output() and found.issuperset(users):
                found.add(node)
        # A node that others read too, and that has no kernel, goes to the CPU, which breaks the tables after it.
        broken = {node for node in inside - found if not has_kernel(self._graph, node)}
        return self._only_in_tables([node for node in nodes if node not in broken]) if broken else found

    def _check(self, node: ir.Node) -> None:
        require(
            self._placement != "qdq" or is_op(node, *_LONE_OPS), "placement qdq takes only Q, DQ and BatchNormalization"
        )
        check_kernel(self._graph, node)
        for assumption in self._broken:
            require(not relies_on(node, assumption), f"the adapter fails the known-answer test of {assumption.value}")
        for index, value in enumerate(node.inputs):
            producer = value.producer() if value else None
            if index in OPS[node.domain, node.op_type].known:
                is_known = producer not in self.claimed or producer in self._shape_nodes
                require(is_known, f"its input {index} is computed on the GPU, but is needed to plan the kernel")
            elif is_op(node, "Conv", "ConvTranspose") and index < 2:
                is_claimed = all(step in self.claimed for step in producers(value, VIEW_OPS))
                require(is_claimed, "its operands are dequantized on the CPU")

    def _decline(self, node: ir.Node, reason: str) -> None:
        self.claimed.pop(node, None)
        self.reasons[node] = reason

    def _keep_cpu_units(self) -> None:
        """Leave a declined node its Q, so that onnxruntime can fuse the unit and only codes cross."""
        for node in list(self.claimed):
            producer = node.inputs[0].producer() if is_op(node, "QuantizeLinear") and node.inputs[0] else None
            if producer and producer in self.reasons and not is_op(producer, "QuantizeLinear"):
                self._decline(node, f"it stays with its {producer.op_type}, which runs on the CPU")

    def _is_quantized(self, node: ir.Node) -> bool:
        found = OPS.get((node.domain, node.op_type))
        return found is not None and found.quantized

    def _drop_lone_glue(self, nodes: Collection[ir.Node]) -> bool:
        lone = [group for group in components(self._graph, nodes) if not any(map(self._is_quantized, group))]
        for node in (node for group in lone for node in group):
            self._decline(node, _NOT_GLUE)
        return bool(lone)

    def islands(self, declined: Collection[ir.Node] = ()) -> list[Island]:
        claimed = {node for node in self.claimed if node not in declined}
        return partition(self._graph, claimed, self._placement != "qdq", keep_cpu_units=self._placement == "auto")
