"""What a model says of itself, in the form that onnxruntime's API reports it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import onnx_ir as ir

type Sizes = list[int | str | None]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # such as "tensor(float)"
    shape: Sizes


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declared(NamedTuple):
    metadata: ModelMetadata
    edges: Mapping[str, bytes]  # the serialized type of each input and output; a proto would keep the file in memory

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Declared:
        graph = model.graph
        version = model.model_version if model.HasField("model_version") else 2**63 - 1
        properties = {entry.key: entry.value for entry in model.metadata_props}
        return cls(
            ModelMetadata(
                model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string, version, properties
            ),
            {info.name: info.type.SerializeToString() for info in [*graph.output, *graph.input]},
        )

    def type_of(self, value: ir.Value) -> onnx.TypeProto:
        """The declared type of an input or output, or else the inferred one."""
        stated = onnx.TypeProto.FromString(self.edges[str(value.name)])
        return stated if stated.WhichOneof("value") else ir.serde.serialize_value(value).type

    def node_arg(self, value: ir.Value) -> NodeArg:
        stated, inferred = self.type_of(value), stated_shape(value) or []
        shape = _sizes(ir.serde.deserialize_tensor_shape(stated.tensor_type.shape)) or inferred
        if len(shape) == len(inferred):
            shape = [size if isinstance(size, int) or given is None else given for given, size in zip(shape, inferred)]
        return NodeArg(str(value.name), type_name(stated), shape)


def _sizes(shape: ir.Shape) -> Sizes:
    return [size.value if isinstance(size, ir.SymbolicDim) else size if size >= 0 else None for size in shape]


def stated_shape(value: ir.Value) -> Sizes | None:
    return None if value.shape is None or not isinstance(value.type, ir.TensorType) else _sizes(value.shape)


def element_name(element: int) -> str:
    return onnx.TensorProto.DataType.Name(element).lower()


def type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element_name(proto.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element_name(proto.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(proto.map_type.key_type)},{type_name(proto.map_type.value_type)})"
    return "unknown"


def has_map(proto: onnx.TypeProto) -> bool:
    """onnx_ir has no type for maps, so such values stay untyped, and on the CPU."""
    return proto.WhichOneof("value") != "tensor_type" and "map(" in type_name(proto)
