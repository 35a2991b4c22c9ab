"""The tensors that a model holds, and where their bytes come from: the model's own file, or external data."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from .weights import LARGE, Bytes, DataFile, Place, Weight, as_tensor
from .wire import DETACHED


class Slot(NamedTuple):
    name: str | None  # of the initializer that onnxruntime makes of it, if it makes one
    tensor: ir.TensorProtocol
    replace: Callable[[ir.TensorProtocol], None]


def _initializer(value: ir.Value, tensor: ir.TensorProtocol) -> Slot:
    return Slot(value.name, tensor, lambda new: setattr(value, "const_value", new))


def _attribute(node: ir.Node, key: str, is_named: bool) -> Slot:
    name = node.outputs[0].name if is_named and node.op_type == "Constant" else None
    return Slot(name, node.attributes[key].value, lambda new: node.attributes.add(ir.AttrTensor(key, new)))


def slots(model: ir.Model) -> Iterator[Slot]:
    """Every initializer and tensor attribute, those of subgraphs and functions too."""
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        for graph in [root, *root.subgraphs()]:
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield _initializer(value, value.const_value)
            for node in graph:
                for key, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield _attribute(node, key, root is model.graph)


def drop_tensors(model: ir.Model) -> None:
    """Even a small one keeps the whole message that it was parsed from."""
    for slot in slots(model):
        slot.replace(ir.Tensor(np.empty(0, np.uint8)))


def attach(model: ir.Model, detached: Sequence[np.ndarray]) -> None:
    """Give back what `wire.parse` took out."""
    for _, tensor, replace in slots(model) if detached else ():
        if isinstance(tensor, ir.ExternalTensor) and tensor.location == DETACHED:
            data = detached[tensor.offset or 0]
            if data.size != tensor.nbytes:
                raise ModelError(f"tensor {tensor.name!r} is damaged: it has {data.size} bytes, not {tensor.nbytes}")
            replace(Weight(Bytes(data, data.size), tensor))


def _locate(location: str, folders: Sequence[Path]) -> Path:
    """onnx refuses symlinked data, which is how a Hugging Face cache holds it. This accepts what onnxruntime does."""
    if not folders:
        raise ModelError(f"its external data {location!r} can be found only if the model is given by its path")
    file = (folders[0] / location).resolve()
    if not any(file.is_relative_to(folder.resolve()) for folder in folders):
        raise ModelError(f"its external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"its external data {location!r} is missing")
    return file


def open_external_data(model: ir.Model, label: str, folders: Sequence[Path]) -> list[Path]:
    """Locations are relative to the first folder, and must lead into one of them. Returns the files."""
    paths: dict[str, Path] = {}
    files: dict[str, DataFile] = {}  # only those that a large tensor needs stay open
    for _, tensor, replace in slots(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        location, offset = os.fspath(tensor.location), tensor.offset or 0
        if location not in paths:
            paths[location] = _locate(location, folders)
        if offset < 0 or paths[location].stat().st_size < offset + tensor.nbytes:
            raise ModelError(f"its external data {location!r} is cut short, or a Git LFS pointer")
        file = files.get(location) or DataFile(paths[location], f"{label}: its external data {location!r}")
        data = Bytes(Place(file, offset), tensor.nbytes)
        if tensor.nbytes < LARGE:
            replace(as_tensor(data, tensor.dtype, tensor.shape.numpy(), tensor.name))
        else:
            files[location] = file
            replace(Weight(data, tensor))
    return list(paths.values())
