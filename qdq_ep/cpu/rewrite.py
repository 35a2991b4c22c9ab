"""Equal graphs for what onnxruntime would refuse or get wrong."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from .. import dtypes
from ..graph.graph import Graph, attributes, input_at, is_op, subgraphs
from . import empties
from .fusion import clamped_bias
from .rewriter import INTEGER_OPERANDS, Rewriter, is_several
from .saturation import unsigned_inner_weights, unsigned_weights

_EXTREMES = ("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool")
_HALF = ir.TensorType(ir.DataType.FLOAT16)
# Their result depends on the type, or they only move what may be a large weight.
_KEEP_HALVES = "QuantizeLinear DequantizeLinear Cast CastLike BitCast Clip Gather Identity Reshape Transpose".split()


def _keeping_zeros(opset: int) -> dict[str, Any]:
    return {"allowzero": 1} if opset >= 14 else {}


def _batch_normalization(rewriter: Rewriter, node: ir.Node, opset: int) -> None:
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
    flat = rewriter.constant([-1])
    proto.input[1:] = [rewriter.add("Reshape", name, flat) for name in proto.input[1:]]
    if per_activation:
        proto.input[0] = rewriter.add("Flatten", proto.input[0], axis=1)
    else:
        columns = rewriter.add("Concat", flat, rewriter.add("Shape", proto.input[1]), axis=0)
        proto.input[0] = rewriter.add("Reshape", proto.input[0], columns)
    rewriter.wrap_output("Reshape", shape, **_keeping_zeros(opset))


def _for_each_row(rewriter: Rewriter, node: ir.Node, index: int, to: int) -> str:
    """A parameter of the left operand, shaped to broadcast against the product."""
    parameter, right = node.inputs[index], node.inputs[INTEGER_OPERANDS[node.op_type].weights]
    assert parameter and right
    wide = rewriter.add("Cast", str(parameter.name), to=to)
    is_vector = len(parameter.shape or ()) == 1 and len(right.shape or (0, 0)) > 1
    return rewriter.add("Reshape", wide, rewriter.constant([-1, 1])) if is_vector else wide


def _ones_like(rewriter: Rewriter, name: str, dtype: int) -> str:
    one = numpy_helper.from_array(np.ones(1, helper.tensor_dtype_to_np_dtype(dtype)))
    return rewriter.add("ConstantOfShape", rewriter.add("Shape", name), value=one)


def _row_zero_points(rewriter: Rewriter, node: ir.Node) -> None:
    """onnxruntime takes only one. sum((a - za) * b) = sum(a * b) - za * sum(1 * b)"""
    inputs, operands = [*rewriter.node.input, ""], INTEGER_OPERANDS[node.op_type]
    right = inputs[operands.weights], "", inputs[operands.weights_zero]
    assert node.inputs[0] and node.inputs[0].dtype
    columns = rewriter.add("MatMulInteger", _ones_like(rewriter, inputs[0], node.inputs[0].dtype), *right)
    shift = rewriter.add("Mul", _for_each_row(rewriter, node, operands.zero, TensorProto.INT32), columns)
    if is_op(node, "QLinearMatMul"):
        right_scale, scale = (rewriter.add("Cast", inputs[index], to=TensorProto.FLOAT) for index in (4, 6))
        rewriter.wrap_output("QuantizeLinear", scale, inputs[7], axis=-2 if is_several(node.inputs[6]) else 0)
        rewriter.wrap_output(
            "Mul", rewriter.add("Mul", _for_each_row(rewriter, node, 1, TensorProto.FLOAT), right_scale)
        )
        rewriter.wrap_output("Cast", to=TensorProto.FLOAT)
    rewriter.wrap_output("Sub", shift)
    rewriter.node.op_type, rewriter.node.input[:] = "MatMulInteger", [inputs[0], *right]


def _filter_zero_points(rewriter: Rewriter, rank: int) -> None:
    """The same for the weights of ConvInteger."""
    x, weights, x_zero, zero = rewriter.node.input
    del rewriter.node.input[3]
    ones = _ones_like(rewriter, weights, TensorProto.UINT8)
    windows = rewriter.again("ConvInteger", x, ones, x_zero)
    wide = rewriter.add("Cast", zero, to=TensorProto.INT32)
    by_filter = rewriter.add("Reshape", wide, rewriter.constant([-1, *[1] * (rank - 2)]))
    rewriter.wrap_output("Sub", rewriter.add("Mul", by_filter, windows))


def _several_zero_points(rewriter: Rewriter, node: ir.Node) -> None:
    operands = INTEGER_OPERANDS[node.op_type]
    x, weights = node.inputs[0], input_at(node, operands.weights)
    if not x or not weights:
        return
    if is_op(node, "MatMulInteger", "QLinearMatMul") and x.dtype and is_several(input_at(node, operands.zero)):
        _row_zero_points(rewriter, node)
    elif is_op(node, "ConvInteger") and weights.shape and is_several(input_at(node, operands.weights_zero)):
        _filter_zero_points(rewriter, len(weights.shape))


def _unpack_zero_points(rewriter: Rewriter, node: ir.Node, is_widened: bool) -> None:
    """With `g_idx`, onnxruntime's CPU kernel of MatMulNBits ignores packed zero points. It does apply float ones."""
    given, scales, zeros = attributes(node), input_at(node, 2), input_at(node, 3)
    if not (scales and zeros and input_at(node, 4)) or zeros.dtype != ir.DataType.UINT8 or given.get("bits", 4) != 4:
        return
    rows = rewriter.constant([given.get("N", 0), -1, 1])
    packed = rewriter.add("Cast", rewriter.add("Reshape", str(zeros.name), rows), to=TensorProto.INT32)
    halves = rewriter.add("Div", packed, rewriter.constant(np.array([1, 16], np.int32)))
    codes = rewriter.add("Flatten", rewriter.add("Mod", halves, rewriter.constant(np.int32(16))), axis=1)
    blocks = -(-given.get("K", 0) // max(given.get("block_size", 0), 1))
    used = rewriter.add("Gather", codes, rewriter.constant(np.arange(blocks)), axis=1)
    flat = rewriter.add("Reshape", used, rewriter.constant([-1]))
    rewriter.node.input[3] = rewriter.add("Cast", flat, to=TensorProto.FLOAT if is_widened else scales.dtype)


def _backwards_to_the_start(rewriter: Rewriter, graph: Graph, node: ir.Node) -> None:
    """onnxruntime's shape inference takes such a Slice for empty, and the run then fails on a reused buffer."""
    ends, steps = (graph.constant(input_at(node, index)) for index in (2, 4))
    if ends is not None and steps is not None and ends.shape == steps.shape:
        is_open = np.isin(ends, dtypes.OPEN_ENDS) & (steps < 0)
        if is_open.any():
            rewriter.node.input[2] = rewriter.constant(np.where(is_open, np.iinfo(ends.dtype).min, ends))


def _is_nan(rewriter: Rewriter) -> str:
    return rewriter.add("IsNaN", rewriter.add("Cast", rewriter.node.input[0], to=TensorProto.FLOAT))


def _propagate_nan(rewriter: Rewriter, node: ir.Node) -> None:
    """onnxruntime's maximum depends on where a NaN lies, and that of a pool of minus infinity on the pool's size."""
    x, *others = rewriter.node.input
    op_type = "ReduceMax" if is_op(node, "ReduceMin") else node.op_type

    def anywhere(flags: str) -> str:
        found = rewriter.again(op_type, rewriter.add("Cast", flags, to=TensorProto.FLOAT), *others)
        return rewriter.add("Greater", found, rewriter.constant(np.float32(0)))

    lowest, nan = (rewriter.constant(np.float32(value)) for value in (-np.inf, np.nan))
    rewriter.wrap_output("Where", anywhere(_is_nan(rewriter)), nan, position=2)
    if "Pool" in op_type and not attributes(node).get("dilations"):
        rewriter.wrap_output("Where", anywhere(rewriter.add("Greater", x, lowest)), lowest, position=1)


def _find_nan(rewriter: Rewriter, node: ir.Node) -> None:
    """The position of a NaN, where there is one."""
    flags = rewriter.add("Cast", _is_nan(rewriter), to=TensorProto.FLOAT)
    position = rewriter.again("ArgMax", flags)
    axis, keep = node.attributes.get_int("axis", 0), node.attributes.get_int("keepdims", 1)
    # Behind as many zeros, the first largest flag is at 0 unless there is a NaN.
    lowered = rewriter.add("Concat", rewriter.add("Sub", flags, flags), flags, axis=axis)
    has_nan = rewriter.add("Cast", rewriter.add("ArgMax", lowered, axis=axis, keepdims=keep), to=TensorProto.BOOL)
    rewriter.wrap_output("Where", has_nan, position, position=2)


def _ignore_nan(rewriter: Rewriter) -> None:
    """In its place, the bottom of the range: that leaves the range as it is, and quantizes to 0."""
    x, is_nan, zero = rewriter.node.input[0], _is_nan(rewriter), rewriter.constant(np.float32(0))
    bottom = rewriter.add("ReduceMin", rewriter.add("Where", is_nan, zero, x))
    rewriter.node.input[0] = rewriter.add("Where", is_nan, bottom, x)


def _in_float32(rewriter: Rewriter, node: ir.Node) -> None:
    """Left to itself, onnxruntime drops the roundings between float16 nodes, wherever nothing else reads them."""
    halves = [index for index, value in enumerate(node.inputs) if value and value.type == _HALF]
    if not halves or not is_op(node, node.op_type) or is_op(node, *_KEEP_HALVES) or subgraphs(node):
        return
    if all(isinstance(value.type, ir.TensorType) for value in (*node.inputs, *node.outputs) if value and value.name):
        for index in halves:
            rewriter.node.input[index] = rewriter.add("Cast", rewriter.node.input[index], to=TensorProto.FLOAT)
        for index, value in enumerate(node.outputs):
            if value.name and value.type == _HALF:
                rewriter.wrap_output("Cast", output=index, to=TensorProto.FLOAT16)


def _for_the_oracle(rewriter: Rewriter, graph: Graph, node: ir.Node) -> None:
    """Where onnxruntime leaves the result open, docs/numerics.md settles it."""
    dtype = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
    _in_float32(rewriter, node)
    if is_op(node, "MatMulNBits"):
        for attribute in rewriter.node.attribute:
            if attribute.name == "accuracy_level":  # a licence to round the activations, which the oracle declines
                attribute.i = 1
    elif is_op(node, *_EXTREMES) and dtype in dtypes.REALS and graph.opset >= 9:
        _propagate_nan(rewriter, node)
    elif is_op(node, "ArgMax", "ArgMin") and dtype in dtypes.REALS and graph.opset >= 9:
        _find_nan(rewriter, node)
    elif is_op(node, "DynamicQuantizeLinear", "DynamicQuantizeMatMul") and graph.opset >= 9:
        _ignore_nan(rewriter)


class Form(NamedTuple):
    """Of the model that onnxruntime gets."""

    literal: bool  # for the oracle
    careful: bool  # for empty tensors
    guarded: Collection[empties.Use]
    shifted: Collection[ir.Value]  # weights that it holds as uint8
    must_not_saturate: bool  # on a CPU that would


def node_protos(graph: Graph, node: ir.Node, form: Form) -> list[onnx.NodeProto]:
    rewriter = Rewriter(node)
    if node in graph.invalid:
        return rewriter.protos
    unsigned_weights(rewriter, graph, node, form.shifted, form.literal or form.careful)
    if form.must_not_saturate:
        unsigned_inner_weights(rewriter, graph, node)
    for index in range(len(node.inputs)):
        if (node, index) in form.guarded:
            empties.guard(rewriter, index)
    if form.careful:
        empties.withstand(rewriter, graph, node)
    if form.literal:
        _for_the_oracle(rewriter, graph, node)
    if is_op(node, "BatchNormalization") and len(node.inputs) == 5:
        _batch_normalization(rewriter, node, graph.opset)
    elif is_op(node, "MatMulNBits"):
        _unpack_zero_points(rewriter, node, form.literal)
    elif is_op(node, "Slice"):
        _backwards_to_the_start(rewriter, graph, node)
    elif is_op(node, *INTEGER_OPERANDS):
        _several_zero_points(rewriter, node)
    elif not form.literal and (bias := clamped_bias(graph, node)):
        rewriter.node.input[2] = rewriter.add("DequantizeLinear", *map(rewriter.constant, bias), axis=0)
    return rewriter.protos
