"""WebNN's ops in ONNX's. The operands have been checked."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from .operand import DATA_TYPES, MLOperand, constant, element_type, node

_WIDE_CODES = ("int32", "uint32")


def _cast(x: MLOperand, data_type: str) -> MLOperand:
    if x.dataType == data_type:
        return x
    if x.data is not None:
        return constant(x.data.astype(data_type))
    return node("Cast", x, data_type=data_type, to=element_type(data_type))


def _moved(x: MLOperand, move: Callable[[MLOperand], MLOperand]) -> MLOperand:
    """onnxruntime moves no 4-bit values, so they travel as bytes."""
    return _cast(move(_cast(x, "int8")), x.dataType) if x.dataType.endswith("int4") else move(x)


def _reshape(x: MLOperand, shape: tuple[int, ...]) -> MLOperand:
    if x.shape == shape:
        return x
    if x.data is not None:
        return constant(x.data.reshape(shape))
    return _moved(x, lambda x: node("Reshape", x, constant(np.array(shape, np.int64)), shape=shape))


def _repeat(x: MLOperand, axis: int, length: int) -> MLOperand:
    indices = np.arange(length, dtype=np.int64) // (length // x.shape[axis])
    if x.data is not None:
        return constant(x.data.take(indices, axis))
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return _moved(x, lambda x: node("Gather", x, constant(indices), shape=shape, axis=axis))


def _expand(x: MLOperand, shape: tuple[int, ...]) -> MLOperand:
    for axis, length in enumerate(shape):
        x = x if x.shape[axis] == length else _repeat(x, axis, length)
    return x


def _onnx_form(shape: tuple[int, ...], *parameters: MLOperand) -> tuple[list[MLOperand], dict[str, Any]]:
    """Scale and zero point in per-tensor, per-axis or blocked form, with the attributes that say which."""
    sizes = parameters[0].shape
    varying = [axis for axis, size in enumerate(sizes) if size > 1]
    if not varying:
        return [_reshape(parameter, ()) for parameter in parameters], {}
    if len(varying) == 1 and prod(sizes) == shape[varying[0]]:
        return [_reshape(parameter, (prod(sizes),)) for parameter in parameters], {"axis": varying[0]}
    # ONNX has blocks on one axis only. Keeping the longest expands the least.
    block, axis = max((length // size, axis) for axis, (length, size) in enumerate(zip(shape, sizes)))
    expanded = (*shape[:axis], sizes[axis], *shape[axis + 1 :])
    return [_expand(parameter, expanded) for parameter in parameters], {"axis": axis, "block_size": block}


def _broadcastable(shape: tuple[int, ...], parameter: MLOperand, data_type: str) -> MLOperand:
    sizes = tuple(length if size > 1 else 1 for length, size in zip(shape, parameter.shape))
    return _expand(_cast(parameter, data_type), sizes)


def quantize(x: MLOperand, scale: MLOperand, zero: MLOperand) -> MLOperand:
    if zero.dataType not in _WIDE_CODES:
        parameters, attributes = _onnx_form(x.shape, scale, zero)
        if x.op_type in ("Add", "Mul") and (attributes or any(source.attributes for source in x.inputs)):
            # onnxruntime 1.30 would fuse the unit into an op that takes only scalar scales, and then refuse that.
            x = node("Reshape", x, constant(np.array(x.shape, np.int64)))
        return node("QuantizeLinear", x, *parameters, data_type=zero.dataType, **attributes)
    # ONNX cannot quantize to 32 bits. float64 holds every such code, and NaN gives the least, as for other types.
    limits = np.iinfo(zero.dataType)
    low, high = constant(np.float64(limits.min)), constant(np.float64(limits.max))
    steps = node("Round", node("Div", _cast(x, "float32"), _broadcastable(x.shape, scale, "float32")))
    codes = node("Add", _cast(steps, "float64"), _broadcastable(x.shape, zero, "float64"))
    is_nan = node("IsNaN", steps, data_type="bool")
    return _cast(node("Where", is_nan, low, node("Clip", codes, low, high), data_type="float64"), zero.dataType)


def dequantize(x: MLOperand, scale: MLOperand, zero: MLOperand) -> MLOperand:
    is_unshifted = x.dataType == "int32" and zero.data is not None and not zero.data.any()
    if x.dataType not in _WIDE_CODES or is_unshifted:
        parameters, attributes = _onnx_form(x.shape, scale, zero)
        return node("DequantizeLinear", x, *parameters, data_type=scale.dataType, **attributes)
    # ONNX has no uint32 codes, and no zero point for int32. The difference may need 33 bits.
    steps = node("Sub", _cast(x, "int64"), _broadcastable(x.shape, zero, "int64"))
    return _cast(node("Mul", _cast(steps, "float32"), _broadcastable(x.shape, scale, "float32")), scale.dataType)


def batch_normalize(
    x: MLOperand,
    scale: MLOperand | None,
    bias: MLOperand | None,
    mean: MLOperand,
    variance: MLOperand,
    axis: int,
    epsilon: float,
) -> MLOperand:
    scale = scale or constant(np.ones(mean.shape, DATA_TYPES[x.dataType]))
    bias = bias or constant(np.zeros(mean.shape, DATA_TYPES[x.dataType]))
    # Merging the axes before the channels makes them the second axis, and moves nothing.
    folded = _reshape(x, (prod(x.shape[:axis]), *x.shape[axis:]))
    return _reshape(node("BatchNormalization", folded, scale, bias, mean, variance, epsilon=epsilon), x.shape)
