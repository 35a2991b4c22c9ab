"""Operands, which remember the ONNX node that makes them, and the model that some of them need."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 21  # the first with blocks and 4-bit types
_IR_VERSION = 10

DATA_TYPES = {
    np.dtype(scalar).name: np.dtype(scalar)
    for scalar in (
        *(np.float32, np.float16, np.int64, np.uint64, np.int32, np.uint32, np.int8, np.uint8),
        *(ml_dtypes.int4, ml_dtypes.uint4),
    )
}

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class MLOperand:
    """An input if it has a name, a constant if it has data, and else the result of a node."""

    dataType: str
    shape: tuple[int, ...]
    name: str | None = field(default=None, repr=False)
    data: np.ndarray | None = field(default=None, repr=False)
    op_type: str | None = field(default=None, repr=False)
    inputs: tuple[MLOperand, ...] = field(default=(), repr=False)
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    serial: int = field(default_factory=_serials.__next__, repr=False)  # greater than that of any of its inputs


def element_type(data_type: str) -> int:
    return helper.np_dtype_to_tensor_dtype(DATA_TYPES.get(data_type) or np.dtype(data_type))


def constant(array: np.ndarray | np.generic) -> MLOperand:
    return MLOperand(array.dtype.name, array.shape, data=np.asarray(array))


def node(
    op_type: str, *inputs: MLOperand, data_type: str = "", shape: tuple[int, ...] | None = None, **attributes: Any
) -> MLOperand:
    """The result has the type and shape of the first input, unless they are given."""
    shape = inputs[0].shape if shape is None else shape
    return MLOperand(data_type or inputs[0].dataType, shape, op_type=op_type, inputs=inputs, attributes=attributes)


def _needed(outputs: Mapping[str, MLOperand]) -> list[MLOperand]:
    found, pending = set(), list(outputs.values())
    while pending:
        if (operand := pending.pop()) not in found:
            found.add(operand)
            pending += operand.inputs
    return sorted(found, key=lambda operand: operand.serial)


def to_model(outputs: Mapping[str, MLOperand], labels: Mapping[MLOperand, str]) -> onnx.ModelProto:
    operands = _needed(outputs)
    inputs = {operand.name: operand for operand in operands if operand.name}
    fresh = (name for index in itertools.count() if (name := f"operand{index}") not in inputs and name not in outputs)
    names = {operand: operand.name or next(fresh) for operand in operands}
    names |= {operand: name for name, operand in reversed(list(outputs.items()))}
    nodes, node_names = [], set()
    for index, operand in enumerate(operand for operand in operands if operand.op_type):
        # WebNN's labels may repeat, but onnxruntime's node names may not.
        label = labels.get(operand) or f"{operand.op_type}_{index}"
        while label in node_names:
            label += f"_{index}"
        node_names.add(label)
        reads = [names[source] for source in operand.inputs]
        nodes.append(helper.make_node(str(operand.op_type), reads, [names[operand]], label, **operand.attributes))
    nodes += [helper.make_node("Identity", [names[x]], [name]) for name, x in outputs.items() if names[x] != name]
    takes, gives = (
        [helper.make_tensor_value_info(name, element_type(x.dataType), x.shape) for name, x in edges.items()]
        for edges in (inputs, outputs)
    )
    constants = [numpy_helper.from_array(x.data, names[x]) for x in operands if x.data is not None]
    graph = helper.make_graph(nodes, "webnn", takes, gives, constants)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="qdq_ep.webnn")
