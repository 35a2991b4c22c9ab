"""From a file or bytes to a checked model in memory."""

import copy
import gc
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ..errors import ModelError, one_line
from . import wire
from .declared import Declared, has_map
from .tensors import attach, open_external_data, slots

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
    files: list[Path]  # all that it was read from
    options: onnxruntime.SessionOptions | None = None  # the caller's, which may bring ops of their own

    def copy(self) -> Loaded:
        """A graph edits its model. The copies share their tensors."""
        return self._replace(model=self.model.clone())


def read(source: ModelSource, data_folder: str | None = None, edit: Callable[[ir.Model], None] | None = None) -> Loaded:
    """`edit` sees the model before its external data is looked for, by default beside it."""
    if not isinstance(source, ModelSource):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    paths, label = [Path(source)] if isinstance(source, str | os.PathLike) else [], describe(source)
    _collect_earlier_models()
    try:
        proto, detached = (copy.deepcopy(source), []) if isinstance(source, onnx.ModelProto) else _parse(source)
        _check_header(proto)
        declared = Declared.of(proto)
        _simplify(proto)
        model = ir.serde.deserialize_model(proto)
        attach(model, detached)
        if edit:
            edit(model)
        beside = [folder for path in paths for folder in (path.parent, path.resolve().parent)]
        paths += open_external_data(model, label, [Path(data_folder)] if data_folder else beside)
        _read_sizes.append(sum(slot.tensor.nbytes for slot in slots(model)))
    except OSError as error:
        raise ModelError(f"{label}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{label}: {str(error).removeprefix(f'{label}: ')}") from None
    except (ir.serde.SerdeError, ValueError, IndexError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{label}: not a valid ONNX graph: {one_line(cause)}") from error
    return Loaded(label, model, declared, paths)


def _collect_earlier_models() -> None:
    """A graph is full of cycles, and Python times its collections by the count of objects, blind to large tensors."""
    if sum(_read_sizes) > _UNCOLLECTED_BYTES:
        _read_sizes.clear()
        gc.collect()


def _parse(source: str | os.PathLike | bytes) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    with io.BufferedReader(io.BytesIO(source)) if isinstance(source, bytes) else open(source, "rb") as stream:
        head = stream.peek()
        if not head:
            raise ModelError("the file is empty")
        if head.startswith(_LFS_POINTER):
            raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
        if head[4:8] == _ORT_FORMAT:
            raise ModelError("this is onnxruntime's .ort format; give the .onnx file that it was made from")
        try:
            return wire.parse(stream)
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
