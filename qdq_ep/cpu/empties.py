"""Keeps empty tensors from onnxruntime's quantized kernels, some of which crash on them or return garbage.

An island that has such kernels gets a second, careful session for the runs in which that could happen. Empty inputs
are seen before the run. What turns out empty inside it meets a guard first, which fails the run.
"""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from ..graph.graph import Graph, attributes, dequantizer, input_at, is_op, subgraphs
from .rewriter import INTEGER_OPERANDS, Rewriter, is_several

GUARD = "qdq_ep.guard"  # in the name of each guard, and so in onnxruntime's message when one fails

type Use = tuple[ir.Node, int]  # an input of a node

_ELEMENTWISE = {"QLinearAdd": (0, 3), "QLinearMul": (0, 3), "QLinearSoftmax": (0,)}
_PRODUCTS = {op_type: operands for op_type, operands in INTEGER_OPERANDS.items() if "Conv" not in op_type}
_UNITS = {"Add": (0, 1), "Mul": (0, 1), "Softmax": (0,), "MatMul": (1,), "Gemm": (1,)}
_SEEN_THROUGH = ("Transpose", "Identity", "Dropout", "Cast", "Expand", "Reshape", "Squeeze", "Unsqueeze")
# The size of their results depends on values.
_SIZED_BY_VALUES = """Compress ConstantOfShape Expand If Loop NonMaxSuppression NonZero OneHot Pad Range Resize Scan
    SequenceAt ConcatFromSequence Slice Split Tile TopK Unique Upsample""".split()


def _fragile_uses(node: ir.Node, fused: bool) -> list[Use]:
    """The codes that must not be empty. A product fails only without depth, which its right operand shows."""
    if is_op(node, *_ELEMENTWISE):
        return [(node, index) for index in _ELEMENTWISE[node.op_type]]
    if is_op(node, *_PRODUCTS):
        return [(node, _PRODUCTS[node.op_type].weights)]
    if not fused or not is_op(node, *_UNITS):
        return []
    sources = [dequantizer(value, lambda step: is_op(step, *_SEEN_THROUGH)) for value in node.inputs[:2]]
    if not all(sources):
        return []
    return [(source, 0) for index, source in enumerate(sources) if source and index in _UNITS[node.op_type]]


def _is_filled(value: ir.Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) and size > 0 for size in value.shape)


def _may_empty(graph: Graph, node: ir.Node) -> bool:
    """Whether it can make an empty tensor of tensors that are not."""
    if is_op(node, "Pad", "Resize", "Split"):
        # Its pads, scales or sizes.
        given = graph.constant(node.inputs[-1] if is_op(node, "Resize") else input_at(node, 1))
        return given is None or not given.size or given.min() < (0 if is_op(node, "Pad") else 1)
    if is_op(node, "Slice") and (axes := graph.constant(input_at(node, 3))) is not None:
        shape = node.outputs[0].shape
        return shape is None or not all(isinstance(size := shape[int(a)], int) and size > 0 for a in axes.flat)
    return is_op(node, *_SIZED_BY_VALUES) or not is_op(node, node.op_type)


class Empties:
    def __init__(self, graph: Graph, nodes: Sequence[ir.Node], fused: bool) -> None:
        """`fused` says whether onnxruntime will turn QDQ units into quantized kernels."""
        self._graph, self._nodes = graph, nodes
        self._fragile = {use for node in nodes for use in _fragile_uses(node, fused)}
        self._holders = {node for node in nodes if any(self._is_fragile_body(body, fused) for body in subgraphs(node))}
        self._reaches: dict[tuple[ir.Value, ...], bool] = {}
        self.guarded = self._first_reached((), by_values=True) if self._fragile else set()

    def _is_fragile_body(self, body: ir.Graph, fused: bool) -> bool:
        codes = (user.inputs[i] for node in body.all_nodes() for user, i in _fragile_uses(node, fused))
        return any(value and value.const_value is None and not self._graph.is_constant(value) for value in codes)

    def _first_reached(self, empty: Collection[ir.Value], by_values: bool) -> set[Use]:
        """The fragile uses that may meet an empty tensor, even if none before them has."""
        graph, doubtful, reached = self._graph, set(empty), set()
        for node in self._nodes:
            for index, value in enumerate(node.inputs):
                is_empty = (stored := graph.stored(value)) is not None and not stored.size
                if (node, index) in self._fragile and (value in doubtful or is_empty):
                    reached.add((node, index))
            unchecked = set(graph.reads[node]) - {v for i, v in enumerate(node.inputs) if (node, i) in reached}
            passes_on = unchecked <= doubtful if is_op(node, "Concat") else not doubtful.isdisjoint(unchecked)
            if passes_on and node in self._holders and not by_values:
                reached.add((node, 0))
            if (passes_on and not is_op(node, "Shape", "Size")) or (by_values and _may_empty(graph, node)):
                doubtful.update(value for value in node.outputs if not _is_filled(value))
        return reached

    def reach_a_kernel(self, empty: tuple[ir.Value, ...]) -> bool:
        """Whether these inputs, being empty, may do so."""
        if empty not in self._reaches:
            self._reaches[empty] = bool(self._first_reached(empty, by_values=False))
        return self._reaches[empty]


def _has_elements(rewriter: Rewriter, name: str) -> str:
    return rewriter.add("Cast", rewriter.add("Size", name), to=TensorProto.BOOL)


def guard(rewriter: Rewriter, index: int) -> None:
    """Pass an input through a Slice of all of it, whose step is 0, and so an error, if it is empty."""
    codes = rewriter.node.input[index]
    is_filled = _has_elements(rewriter, codes)
    step = rewriter.add("Reshape", rewriter.add("Cast", is_filled, to=TensorProto.INT64), rewriter.constant([1]))
    start, end = rewriter.constant([0]), rewriter.constant([2**63 - 1])
    rewriter.node.input[index] = rewriter.add("Slice", codes, start, end, start, step)
    rewriter.before[-1].name = f"{GUARD}/{rewriter.node.input[index]}"


def _branch(nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
    return helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])


def _skip_if_empty(rewriter: Rewriter, node: ir.Node) -> None:
    proto, dtype = rewriter.node, node.outputs[0].dtype or TensorProto.UINT8
    operands = [rewriter.add("Cast", proto.input[i], to=TensorProto.FLOAT) for i in _ELEMENTWISE[node.op_type]]
    broadcast = rewriter.add("Sum", *operands)
    is_filled = _has_elements(rewriter, broadcast)
    name, proto.output[0] = proto.output[0], f"{broadcast}/filled"
    nothing = helper.make_node("Cast", [broadcast], [f"{broadcast}/empty"], to=dtype)
    branches = {"then_branch": _branch([proto]), "else_branch": _branch([nothing])}
    rewriter.node = helper.make_node("If", [is_filled], [name], **branches)  # type: ignore[arg-type]


def _deepen(rewriter: Rewriter, node: ir.Node) -> None:
    """One more step of depth, at which the left operand is zero."""
    operands, given = _PRODUCTS[node.op_type], attributes(node)
    left, right = node.inputs[0], node.inputs[operands.weights]
    zero = input_at(node, operands.zero) if operands.zero else None
    if not left or not right or not left.shape or not right.shape or is_several(zero):
        return
    inputs = rewriter.node.input
    fill = [rewriter.add("Reshape", inputs[operands.zero], rewriter.constant(np.empty(0, np.int64)))] if zero else []
    depths = -2 if given.get("transA") else -1, -1 if given.get("transB") or len(right.shape) == 1 else -2
    for index, rank, axis, value in zip((0, operands.weights), (len(left.shape), len(right.shape)), depths, (fill, [])):
        pads = np.zeros(2 * rank, np.int64)
        pads[axis] = 1
        inputs[index] = rewriter.add("Pad", inputs[index], rewriter.constant(pads), *value)


def withstand(rewriter: Rewriter, graph: Graph, node: ir.Node) -> None:
    """For the careful session, which fuses nothing: a form of the node that is right on empty tensors too."""
    if is_op(node, *_ELEMENTWISE):
        _skip_if_empty(rewriter, node)
    elif is_op(node, *_PRODUCTS) and graph.opset >= 11:
        weights = node.inputs[_PRODUCTS[node.op_type].weights]
        if weights and not _is_filled(weights):
            _deepen(rewriter, node)
