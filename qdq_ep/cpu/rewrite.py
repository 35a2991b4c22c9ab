"""Equal graphs for what onnxruntime would refuse or get wrong."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from ..graph.graph import Graph, attributes, input_at, is_op
from . import ort
from .fusion import clamped_bias

# For each integer op: the inputs that hold its activations, its weights and their zero point.
_INTEGER_OPERANDS = {
    "MatMulInteger": (0, 1, 3),
    "ConvInteger": (0, 1, 3),
    "QLinearConv": (0, 3, 5),
    "QLinearMatMul": (0, 3, 5),
    "QGemm": (0, 3, 5),
    "MatMulIntegerToFloat": (0, 1, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
}


class _Rewriter:
    """A node, with more nodes around it."""

    def __init__(self, node: ir.Node) -> None:
        self.node = ir.serde.serialize_node(node)
        self._prefix = f"{self.node.output[0] if self.node.output else ''}/qdq_ep"
        self.before: list[onnx.NodeProto] = []
        self.after: list[onnx.NodeProto] = []

    def _name(self) -> str:
        return f"{self._prefix}{len(self.before) + len(self.after)}"

    def add(self, op_type: str, *inputs: str, **given: object) -> str:
        self.before.append(helper.make_node(op_type, inputs, [self._name()], **given))  # type: ignore[arg-type]
        return self.before[-1].output[0]

    def constant(self, value: np.generic | np.ndarray) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def wrap_output(self, op_type: str, *inputs: str, **given: object) -> None:
        inner = self._name()
        self.after.insert(0, helper.make_node(op_type, [inner, *inputs], [self.node.output[0]], **given))  # type: ignore[arg-type]
        self.node.output[0] = inner


def _batch_normalization(rewriter: _Rewriter, node: ir.Node, opset: int) -> None:
    """Channels first, and one float type throughout: the only form that onnxruntime has."""
    proto = rewriter.node
    types = [value.dtype for value in node.inputs if value]
    is_mixed = len(set(types)) > 1 or types[0] == ir.DataType.BFLOAT16
    if is_mixed and all(types) and sum(bool(name) for name in proto.output) == 1:
        wide = TensorProto.DOUBLE if ir.DataType.DOUBLE in types else TensorProto.FLOAT
        proto.input[:] = [rewriter.add("Cast", name, to=wide) for name in proto.input]
        rewriter.wrap_output("Cast", to=types[0])
    if not node.domain:
        return
    proto.domain = ""
    per_activation = not attributes(node).get("spatial", 1)
    kept = [attribute for attribute in proto.attribute if attribute.name == "epsilon"]
    del proto.attribute[:]
    proto.attribute.extend(kept)
    # As rows of one statistic a column, either layout is plain BatchNormalization, whatever the rank.
    shape = rewriter.add("Shape", proto.input[0])
    flat = rewriter.constant(np.array([-1]))
    proto.input[1:] = [rewriter.add("Reshape", name, flat) for name in proto.input[1:]]
    if per_activation:
        proto.input[0] = rewriter.add("Flatten", proto.input[0], axis=1)
    else:
        columns = rewriter.add("Concat", flat, rewriter.add("Shape", proto.input[1]), axis=0)
        proto.input[0] = rewriter.add("Reshape", proto.input[0], columns)
    rewriter.wrap_output("Reshape", shape, **({"allowzero": 1} if opset >= 14 else {}))


def _unsigned_weights(rewriter: _Rewriter, weights: int, zero: int) -> None:
    """uint8 x uint8 sums do not saturate, and shifting both weights and zero point changes nothing."""
    inputs = rewriter.node.input
    inputs.extend([""] * (zero + 1 - len(inputs)))
    for index in (weights, zero):
        wide = rewriter.add("Cast", inputs[index] or rewriter.constant(np.int8(0)), to=TensorProto.INT32)
        shifted = rewriter.add("Add", wide, rewriter.constant(np.int32(128)))
        inputs[index] = rewriter.add("Cast", shifted, to=TensorProto.UINT8)


def node_protos(graph: Graph, node: ir.Node, literal: bool) -> list[onnx.NodeProto]:
    rewriter = _Rewriter(node)
    if is_op(node, "BatchNormalization") and len(node.inputs) == 5:
        _batch_normalization(rewriter, node, graph.opset)
    elif not literal and (bias := clamped_bias(graph, node)):
        rewriter.node.input[2] = rewriter.add("DequantizeLinear", *map(rewriter.constant, bias), axis=0)
    elif is_op(node, "MatMulNBits") and literal:
        for attribute in rewriter.node.attribute:
            if attribute.name == "accuracy_level":  # a licence to round the activations, which the oracle declines
                attribute.i = 1
    elif is_op(node, *_INTEGER_OPERANDS) and node not in graph.invalid and ort.saturates():
        x, weights, zero = (input_at(node, index) for index in _INTEGER_OPERANDS[node.op_type])
        cured_by_option = not literal and graph.is_constant(weights)
        if x and weights and x.dtype != ir.DataType.INT8 == weights.dtype and not cured_by_option:
            _unsigned_weights(rewriter, *_INTEGER_OPERANDS[node.op_type][1:])
    return [*rewriter.before, rewriter.node, *rewriter.after]
