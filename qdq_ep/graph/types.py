"""Types and shapes of every value, inferred node by node so that onnxruntime's own ops do not stop the inference."""

import functools
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from ..errors import one_line
from .declared import has_map

DOMAINS = ("", "com.microsoft", "com.ms.internal.nhwc")  # those whose ops we know by name

_SMALL_CONSTANT = 64  # elements; enough for a shape or a list of axes

# onnx has no schema for these. Each result has the type of the given input, or else the default.
_CONTRIB_RESULTS = {
    "QuantizeLinear": (2, ir.DataType.UINT8),
    "QGemm": (8, ir.DataType.FLOAT),
    **dict.fromkeys(["DequantizeLinear", "QLinearConcat", "QLinearWhere"], (1, None)),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "GatherBlockQuantized"], (2, None)),
    **dict.fromkeys(
        """QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool
    MatMulNBits QLinearGlobalAveragePool Gelu FastGelu BiasGelu QuickGelu BatchNormalization""".split(),
        (0, None),
    ),
}


@functools.cache
def schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type


def infer_types(model: ir.Model, reads: Mapping[ir.Node, Sequence[ir.Value]]) -> dict[ir.Node, str]:
    """Set what can be inferred, and return the nodes that break their schema, with the cause.

    Shapes that the file states for intermediate values are dropped: edits to a model often leave them stale.
    """
    opsets = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    types: dict[ir.Value, onnx.TypeProto] = {}
    invalid = {}
    for node, values in reads.items():
        inferred: Mapping[str, onnx.TypeProto] = {}
        definition = schema(node.domain, node.op_type, model.opset_imports.get(node.domain, 0))
        if node.outputs and node.outputs[0].const_value is not None:
            continue
        if definition and all(value.type for value in values):
            for value in values:
                if value not in types:
                    types[value] = _type_proto(value)
            data = {
                str(value.name): ir.serde.serialize_tensor(tensor)
                for value in values
                if (tensor := value.const_value) is not None
                and not value.is_graph_input()
                and tensor.size <= _SMALL_CONSTANT
                and node.op_type not in ("QuantizeLinear", "DequantizeLinear")
            }
            given = {str(value.name): types[value] for value in values} | {"": onnx.TypeProto()}
            try:
                inferred = onnx.shape_inference.infer_node_outputs(
                    definition, ir.serde.serialize_node(node), given, data, opset_imports=opsets
                )
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
                invalid[node] = one_line(error)
        for value in node.outputs:
            value.shape = None
            proto = inferred.get(str(value.name))
            if proto and has_map(proto):
                continue
            if proto and (found := ir.serde.deserialize_type_proto_for_type(proto)) and found.dtype:
                value.type, value.shape, types[value] = found, ir.serde.deserialize_type_proto_for_shape(proto), proto
        if node.domain and node.domain in DOMAINS and node.op_type in _CONTRIB_RESULTS:
            index, default = _CONTRIB_RESULTS[node.op_type]
            like = node.inputs[index] if index < len(node.inputs) else None
            if dtype := like.dtype if like else default:
                node.outputs[0].dtype = dtype
    return invalid
