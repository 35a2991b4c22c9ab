"""MLGraphBuilder: WebNN's names, and its checks of each call."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx

from .. import dtypes
from ..errors import OperandError, one_line
from ..runtime.feeds import native
from ..session import InferenceSession
from . import spelling
from .operand import DATA_TYPES, MLOperand, constant, node, to_model

type Options = Mapping[str, Any]

_FLOATS = ("float32", "float16")
_CODES = ("int4", "uint4", "int8", "uint8", "int32", "uint32")
_NUMBERS = tuple(name for name in DATA_TYPES if not name.endswith("int4"))


@dataclass(frozen=True)
class MLContext:
    """Where graphs run, in InferenceSession's terms."""

    placement: str = "auto"
    adapter: int | str | None = None


class MLGraph:
    def __init__(self, model: onnx.ModelProto, context: MLContext) -> None:
        self.model = model
        self.session = InferenceSession(model, placement=context.placement, adapter=context.adapter)

    def compute(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return dict(zip((output.name for output in self.model.graph.output), self.session.run(None, inputs)))

    def destroy(self) -> None:
        self.session.close()


class _Call:
    """The checks of one call. Its errors name the method, and the label if there is one."""

    def __init__(self, method: str, operands: Collection[MLOperand], options: Options | None, *known: str) -> None:
        self._operands, self.options = operands, options or {}
        self.label = self.options.get("label")
        self._title = f"{method} [{self.label}]" if self.label else method
        for key in self.options:
            self.require(key in ("label", *known), f"there is no option {key!r}")

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise OperandError(f"{self._title}: {message}")

    def operand(self, role: str, x: Any, types: Collection[str], shape: tuple[int, ...] | None = None) -> None:
        self.require(isinstance(x, MLOperand) and x in self._operands, f"{role} is not an operand of this builder")
        self.require(x.dataType in types, f"{role} has type {x.dataType}, not {' or '.join(types)}")
        self.require(shape in (None, x.shape), f"{role} has shape {list(x.shape)}, not {list(shape or ())}")

    def blocks(self, x: MLOperand, scale: MLOperand) -> None:
        shapes = f"scale has shape {list(scale.shape)} and input {list(x.shape)}"
        self.require(len(scale.shape) == len(x.shape), f"{shapes}, but their ranks must be equal")
        divides = not any(length % size for length, size in zip(x.shape, scale.shape))
        self.require(divides, f"{shapes}, but each size of the scale must divide the input's")

    def descriptor(self, descriptor: Options) -> tuple[str, tuple[int, ...]]:
        self.require(isinstance(descriptor, Mapping), "a descriptor is a dict of dataType and shape")
        data_type, shape = descriptor.get("dataType"), descriptor.get("shape")
        self.require(data_type in DATA_TYPES, f"dataType is {data_type!r}, not one of {', '.join(DATA_TYPES)}")
        is_valid = isinstance(shape, list | tuple) and all(
            isinstance(size, int | np.integer) and size > 0 for size in shape
        )
        self.require(is_valid, f"shape is {shape!r}, not a list of positive integers")
        return str(data_type), tuple(map(int, descriptor["shape"]))


class MLGraphBuilder:
    """Builds one graph. Descriptors and options are dicts with WebNN's keys."""

    def __init__(self, context: MLContext | None = None) -> None:
        self._context = context or MLContext()
        self._operands: weakref.WeakSet[MLOperand] = weakref.WeakSet()
        self._labels: dict[MLOperand, str] = {}
        self._input_names: set[str] = set()
        self._has_built = False

    def _call(self, method: str, options: Options | None = None, *known: str) -> _Call:
        call = _Call(method, self._operands, options, *known)
        call.require(not self._has_built, "the builder has already built its graph")
        return call

    def _own(self, call: _Call, operand: MLOperand) -> MLOperand:
        self._operands.add(operand)
        if call.label:
            self._labels[operand] = call.label
        return operand

    def input(self, name: str, descriptor: Options) -> MLOperand:
        call = self._call("input")
        call.require(name and isinstance(name, str), "the name is empty, or no string")
        call.require(name not in self._input_names, f"there is already an input {name!r}")
        operand = MLOperand(*call.descriptor(descriptor), name=name)
        self._input_names.add(name)
        return self._own(call, operand)

    def constant(self, descriptor: Options | str, buffer: Any) -> MLOperand:
        """`buffer` is an array, a list of numbers or packed bytes, and is copied. A type's name makes a scalar."""
        call = self._call("constant")
        full = {"dataType": descriptor, "shape": []} if isinstance(descriptor, str) else descriptor
        data_type, shape = call.descriptor(full)
        dtype, count = DATA_TYPES[data_type], prod(shape)
        if isinstance(buffer, bytes | bytearray | memoryview):
            data, nbytes = np.frombuffer(buffer, np.uint8), -(-count * dtypes.of(dtype).bitwidth // 8)
            call.require(data.size == nbytes, f"the buffer has {data.size} bytes, not {nbytes}")
            buffer = dtypes.from_storage(data, dtypes.of(dtype), count) if "int4" in data_type else data.view(dtype)
        elif isinstance(buffer, np.ndarray):
            call.require(native(buffer).dtype == dtype, f"the buffer has type {buffer.dtype.name}, not {data_type}")
        try:
            array = np.array(buffer, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise OperandError(f"constant: the buffer does not hold {data_type} values: {one_line(error)}") from None
        call.require(array.size == count, f"the buffer has {array.size} values, not {count}")
        return self._own(call, constant(array.reshape(shape)))

    def quantizeLinear(
        self, input: MLOperand, scale: MLOperand, zeroPoint: MLOperand, options: Options | None = None
    ) -> MLOperand:
        call = self._call("quantizeLinear", options)
        call.operand("input", input, _FLOATS)
        call.operand("scale", scale, [input.dataType])
        call.operand("zeroPoint", zeroPoint, _CODES, scale.shape)
        call.blocks(input, scale)
        return self._own(call, spelling.quantize(input, scale, zeroPoint))

    def dequantizeLinear(
        self, input: MLOperand, scale: MLOperand, zeroPoint: MLOperand, options: Options | None = None
    ) -> MLOperand:
        call = self._call("dequantizeLinear", options)
        call.operand("input", input, _CODES)
        call.operand("scale", scale, _FLOATS)
        call.operand("zeroPoint", zeroPoint, [input.dataType], scale.shape)
        call.blocks(input, scale)
        return self._own(call, spelling.dequantize(input, scale, zeroPoint))

    def batchNormalization(
        self, input: MLOperand, mean: MLOperand, variance: MLOperand, options: Options | None = None
    ) -> MLOperand:
        call = self._call("batchNormalization", options, "scale", "bias", "axis", "epsilon")
        call.operand("input", input, _FLOATS)
        axis, scale, bias = call.options.get("axis", 1), call.options.get("scale"), call.options.get("bias")
        call.require(axis in range(len(input.shape)), f"axis {axis} is outside rank {len(input.shape)}")
        optional = {role: x for role, x in (("scale", scale), ("bias", bias)) if x is not None}
        for role, x in ({"mean": mean, "variance": variance} | optional).items():
            call.operand(role, x, [input.dataType], (input.shape[axis],))
        epsilon = float(call.options.get("epsilon", 1e-5))
        return self._own(call, spelling.batch_normalize(input, scale, bias, mean, variance, axis, epsilon))

    def _binary(self, op_type: str, a: MLOperand, b: MLOperand, options: Options | None) -> MLOperand:
        call = self._call(op_type.lower(), options)
        call.operand("a", a, _NUMBERS)
        call.operand("b", b, [a.dataType])
        fits = all(left == right or 1 in (left, right) for left, right in zip(a.shape[::-1], b.shape[::-1]))
        call.require(fits, f"shapes {list(a.shape)} and {list(b.shape)} do not broadcast")
        return self._own(call, node(op_type, a, b, shape=np.broadcast_shapes(a.shape, b.shape)))

    def add(self, a: MLOperand, b: MLOperand, options: Options | None = None) -> MLOperand:
        return self._binary("Add", a, b, options)

    def sub(self, a: MLOperand, b: MLOperand, options: Options | None = None) -> MLOperand:
        return self._binary("Sub", a, b, options)

    def mul(self, a: MLOperand, b: MLOperand, options: Options | None = None) -> MLOperand:
        return self._binary("Mul", a, b, options)

    def build(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """The graph holds only the operands that these outputs need."""
        call = self._call("build")
        call.require(outputs, "there are no outputs")
        for name, x in outputs.items():
            call.require(name and isinstance(name, str), "an output's name is empty, or no string")
            call.require(name not in self._input_names, f"ONNX cannot name both an input and an output {name!r}")
            call.operand(f"output {name!r}", x, DATA_TYPES)
            call.require(x.op_type, f"output {name!r} is an input or a constant")
        self._has_built = True
        return MLGraph(to_model(outputs, self._labels), self._context)
