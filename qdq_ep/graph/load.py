"""From a file or bytes to a checked model in memory."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..errors import ModelError, first_line

ModelSource = str | os.PathLike | bytes | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"


def describe(source: ModelSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def load(source: ModelSource) -> ir.Model:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        proto = source if isinstance(source, onnx.ModelProto) else _parse(path.read_bytes() if path else source)
        _check_opsets(proto)
        model = ir.serde.deserialize_model(proto)
        _map_external_data(model, path)
    except OSError as error:
        raise ModelError(f"{describe(source)}: {error.strerror}") from error
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{describe(source)}: not a valid ONNX graph: {first_line(cause)}") from error
    except ModelError as error:
        raise ModelError(f"{describe(source)}: {error}") from None
    return model


def _parse(data: object) -> onnx.ModelProto:
    if not isinstance(data, bytes):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(data).__name__}")
    if not data:
        raise ModelError("the file is empty")
    if data.startswith(_LFS_POINTER):
        raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError("not an ONNX model, or cut short") from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError("not an ONNX model, or cut short: it has no graph or no opset")
    return proto


def _check_opsets(proto: onnx.ModelProto) -> None:
    newest = onnx.defs.onnx_opset_version()
    for opset in proto.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > newest:
            raise ModelError(
                f"opset {opset.version} is newer than {newest}, the newest that onnx {onnx.__version__} has"
            )


def _map_external_data(model: ir.Model, path: Path | None) -> None:
    for graph in model.graphs():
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
