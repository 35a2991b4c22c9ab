"""The nodes that the host computes while planning: shape arithmetic, and that on fed sizes."""

from collections.abc import Iterable, Sequence
from math import prod

import onnx_ir as ir

from .. import dtypes
from ..graph.graph import Graph, is_op
from ..ops.registry import record_of


def is_fed_number(value: ir.Value) -> bool:
    """Whether it is an input so small that it may be a flag or a size."""
    shape = value.shape
    if value.producer() or not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        return False
    if shape is not None and shape.is_static():
        return 0 <= prod(shape.numpy()) <= dtypes.FEW
    return value.dtype == dtypes.BOOL and len(shape or ()) <= 1


def host_nodes(graph: Graph, nodes: Sequence[ir.Node], wanted: Iterable[ir.Value] = ()) -> set[ir.Node]:
    """All that follow from shapes alone. Those that need fed numbers too count if planning reads them, or `wanted`."""
    from_shapes: set[ir.Node | None] = set()
    from_feeds: set[ir.Node | None] = set()
    for node in nodes:
        reads = [value for value in graph.reads[node] if not graph.is_constant(value)]
        unknown = [value for value in reads if value.producer() not in from_shapes and not is_op(node, "Shape", "Size")]
        if not all(value.producer() in from_feeds or is_fed_number(value) for value in unknown):
            continue
        if reads and not node.domain and all(value.name for value in node.outputs) and graph.is_pure(node):
            (from_feeds if unknown else from_shapes).add(node)
    found, needed = set(), set(wanted)
    for node in reversed(nodes):
        if node in from_shapes or (node in from_feeds and needed.intersection(node.outputs)):
            found.add(node)
            needed.update(() if is_op(node, "Shape", "Size") else graph.reads[node])
        elif record := record_of(node):
            known = {*record.known, *record.known_if_possible}
            needed.update(value for index, value in enumerate(node.inputs) if value and index in known)
    return found
