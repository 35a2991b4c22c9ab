"""From a file or bytes to a checked model in memory."""

import copy
import gc
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ..errors import ModelError, first_line
from .declared import Declared, has_map

ModelSource = str | os.PathLike | bytes | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
_ORT_FORMAT = b"ORTM"
_UNCOLLECTED_BYTES = 16 << 20
_read_sizes: list[int] = []  # since the last collection


def describe(source: ModelSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


class Loaded(NamedTuple):
    label: str
    model: ir.Model
    declared: Declared


def read(source: ModelSource) -> Loaded:
    if not isinstance(source, ModelSource):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path, label = Path(source) if isinstance(source, str | os.PathLike) else None, describe(source)
    _collect_earlier_models()
    try:
        proto = copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else _parse(path or source)
        _check_header(proto)
        declared = Declared.of(proto)
        _simplify(proto)
        model = ir.serde.deserialize_model(proto)
        _map_external_data(model, path)
        tensors = [value.const_value for value in model.graph.initializers.values()]
        _read_sizes.append(sum(tensor.nbytes for tensor in tensors if tensor is not None))
    except OSError as error:
        raise ModelError(f"{label}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{label}: {error}") from None
    except (ir.serde.SerdeError, ValueError, IndexError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{label}: not a valid ONNX graph: {first_line(cause)}") from error
    return Loaded(label, model, declared)


def _collect_earlier_models() -> None:
    """A graph is full of cycles, and Python times its collections by the count of objects, blind to large tensors."""
    if sum(_read_sizes) > _UNCOLLECTED_BYTES:
        _read_sizes.clear()
        gc.collect()


def _parse(source: Any) -> onnx.ModelProto:
    data = source.read_bytes() if isinstance(source, Path) else source
    if not data:
        raise ModelError("the file is empty")
    if data.startswith(_LFS_POINTER):
        raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    if data[4:8] == _ORT_FORMAT:
        raise ModelError("this is onnxruntime's .ort format; give the .onnx file that it was made from")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError("not an ONNX model, or cut short") from None


def _check_header(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError("not an ONNX model, or cut short: it has no graph or no opset")
    newest = onnx.defs.onnx_opset_version()
    for opset in proto.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > newest:
            raise ModelError(
                f"opset {opset.version} is newer than {newest}, the newest that onnx {onnx.__version__} has"
            )


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _simplify(proto: onnx.ModelProto) -> None:
    """Into what onnx_ir can hold."""
    graph = proto.graph
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    for info in [*graph.input, *graph.output, *graph.value_info]:
        if has_map(info.type):
            info.ClearField("type")
    inputs = {info.name: info for info in graph.input}
    for info in [*graph.output, *graph.value_info]:
        if info.name in inputs:  # onnx_ir would let this description replace the input's
            info.CopyFrom(inputs[info.name])
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for node in graph.node:
        for attribute in node.attribute if node.op_type == "Constant" else ():
            if attribute.name == "sparse_value":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _map_external_data(model: ir.Model, path: Path | None) -> None:
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        for graph in [root, *root.subgraphs()]:
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = _mapped(value.const_value, path)
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if isinstance(attribute.value, ir.ExternalTensor):
                        node.attributes[name] = ir.AttrTensor(name, _mapped(attribute.value, path))


def _mapped(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.TensorProtocol:
    """onnx refuses symlinked data, which is how a Hugging Face cache holds it. This accepts what onnxruntime does."""
    location = os.fspath(tensor.location)
    if model_path is None:
        raise ModelError(f"its external data {location!r} can be found only if the model is given by its path")
    file = (model_path.parent / location).resolve()
    if not any(file.is_relative_to(folder) for folder in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise ModelError(f"its external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"its external data {location!r} is missing")
    offset, shape = tensor.offset or 0, tensor.shape.numpy()
    if offset < 0 or file.stat().st_size < offset + tensor.nbytes:
        raise ModelError(f"its external data {location!r} is cut short, or a Git LFS pointer")
    data = np.memmap(file, np.uint8, "r", offset, (tensor.nbytes,)) if tensor.nbytes else np.empty(0, np.uint8)
    if tensor.dtype.bitwidth < 8:
        return ir.tensor(onnx.helper.make_tensor(tensor.name, tensor.dtype, shape, data.tobytes(), raw=True))
    return ir.Tensor(np.asarray(data).view(tensor.dtype.numpy()).reshape(shape), name=tensor.name)
