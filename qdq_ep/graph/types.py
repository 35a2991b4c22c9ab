"""Types and shapes of every value, node by node: from onnx's inference, or else from onnxruntime's."""

import functools
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir
import onnxruntime

from ..errors import one_line
from ..ort.opening import make_model
from ..ort.types import output_types
from .declared import has_map

_CHANNELS_LAST = "com.ms.internal.nhwc"
DOMAINS = ("", "com.microsoft", _CHANNELS_LAST)  # those whose ops we know by name

_SMALL_CONSTANT = 64  # elements; enough for a shape or a list of axes


@functools.cache
def schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type


def _described(name: str, value: ir.Value) -> onnx.ValueInfoProto:
    """Some ops check the shapes of their weights. Of other shapes only the rank is sure."""
    shape = value.shape
    if shape is not None and value.const_value is None:
        shape = ir.Shape([None] * len(shape))
    return ir.serde.serialize_value(ir.Value(name=name, type=value.type, shape=shape))


def _ask_onnxruntime(
    node: ir.Node, opsets: Mapping[str, int], options: onnxruntime.SessionOptions | None
) -> Sequence[ir.DataType | None]:
    """The types of the results of an op that onnx does not know."""
    if node.domain == _CHANNELS_LAST:  # onnxruntime has these only for its GPU providers
        return [value.dtype if value else None for value in node.inputs[:1]]
    # With its own names gone, a node is equal to its twins in other layers, and they share one answer.
    inputs = [f"x{index}" if value else "" for index, value in enumerate(node.inputs)]
    outputs = [f"y{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    bare = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    bare.attribute.extend(ir.serde.serialize_node(node).attribute)
    typed = [_described(name, value) for name, value in zip(inputs, node.inputs) if value]
    graph = onnx.helper.make_graph([bare], "types", typed, [onnx.ValueInfoProto(name=name) for name in outputs if name])
    model = make_model(graph, {"": 15, **opsets}).SerializeToString()
    found = output_types(model, None if node.domain in DOMAINS else options)
    return [found.get(name) for name in outputs]


def infer_types(
    model: ir.Model, reads: Mapping[ir.Node, Sequence[ir.Value]], options: onnxruntime.SessionOptions | None
) -> dict[ir.Node, str]:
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
        if not definition and all(value.type for value in values):
            for value, dtype in zip(node.outputs, _ask_onnxruntime(node, model.opset_imports, options)):
                if value.name and dtype:
                    value.type = ir.TensorType(dtype)
    return invalid


def infer_element_types(model: ir.Model, body: ir.Graph) -> None:
    """Inside a subgraph. Its shapes stay as they are stated, since onnxruntime will see them."""
    stated = {value: value.shape for node in body.all_nodes() for value in node.outputs}
    infer_types(model, {node: [value for value in node.inputs if value] for node in body.all_nodes()}, None)
    for value, shape in stated.items():
        value.shape = shape
