"""BatchNormalization, and the normalizations that reduce each row."""

import functools

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Shape, product
from ..compiler.tensor import Tensor, View
from ..dtypes import FLOAT
from ..errors import Cause
from ..graph.graph import Graph, attributes
from . import bounds
from .elementwise import add, call, divide, multiply, real, subtract
from .quantize import narrow
from .reduce import row_mean
from .registry import normalize_axis, only_first_output, op, require


def _check_inference(graph: Graph, node: ir.Node) -> None:
    is_training = attributes(node).get("training_mode") or sum(bool(value.name) for value in node.outputs) > 1
    require(not is_training, "training mode has no kernel", Cause.TRAINING)


def _statistics_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    return 4, sample.on_magnitudes(3)  # the mean is subtracted


def _fold(parameters: tuple[Known, ...], shapes: tuple[tuple[int, ...], ...], epsilon: float) -> list[View]:
    scale, bias, mean, variance = (np.broadcast_to(p.read(), s).astype(np.float32) for p, s in zip(parameters, shapes))
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt((variance + np.float32(epsilon)).astype(np.float64))
        return layout.constants(mean, gain.astype(np.float32), bias)


def _normalize(b: Builder, x: Tensor, parameters: tuple[Tensor, ...], shape: Shape, epsilon: float) -> Tensor:
    """`shape` is the one in which the parameters broadcast against x."""
    require(all(product(p.shape) == product(shape) for p in parameters), "the statistics do not match the channels")
    if all(map(b.is_constant, parameters)):
        shapes = tuple(tuple(map(int, parameter.shape)) for parameter in parameters)
        folded = b.remember(_fold, tuple(map(b.known, parameters)), shapes, epsilon)
        mean, gain, bias = (b.reshape(view, shape) for view in folded)
    else:
        scale, bias, mean, variance = (b.reshape(parameter, shape) for parameter in parameters)
        gain = b.apply("batch_normalization.normalization_gain", FLOAT, scale, variance, real(epsilon), exact=False)
    return narrow(b, b.apply("batch_normalization.batch_normalize", FLOAT, x, mean, gain, bias, exact=False), x.dtype)


@op(
    "BatchNormalization", types=dtypes.FLOATS, check=_check_inference, quantized=True, fuses=True, rows_apart=True,
    bound=_statistics_bound,
)  # fmt: skip
def batch_normalization(
    b: Builder, x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, spatial: int = 1, momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:  # fmt: skip
    require(x.rank > 0, "a scalar has no channels")
    shape = (x.shape[1], *[1] * (x.rank - 2)) if spatial and x.rank > 1 else x.shape[1:]
    return _normalize(b, x, parameters, shape, epsilon)


@op(
    "BatchNormalization", domains=["com.ms.internal.nhwc"], types=dtypes.FLOATS, check=_check_inference, quantized=True,
    fuses=True, rows_apart=True, bound=_statistics_bound,
)  # fmt: skip
def batch_normalization_channels_last(
    b: Builder, x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, spatial: int = 1, momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:  # fmt: skip
    return _normalize(b, x, parameters, x.shape[-1:] if spatial else x.shape[1:], epsilon)


def _as_rows(b: Builder, x: Tensor, axis: int) -> Tensor:
    """Merge the axes from `axis` on."""
    return b.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))


def softmax_along(b: Builder, x: Tensor, axis: int, merged: bool, logarithm: bool = False) -> Tensor:
    """With `merged`, along all the axes from `axis` on."""
    axis = normalize_axis(axis, x.rank)
    rows = _as_rows(b, x, axis) if merged else x
    shifted = subtract(b, rows, b.reduce_rows("max", rows, axis))
    weights = call(b, "exponential", shifted, exact=False)
    total = b.reduce_rows("sum", weights, axis)
    if logarithm:
        return b.reshape(subtract(b, shifted, call(b, "logarithm", total, exact=False)), x.shape)
    return b.reshape(divide(b, weights, total), x.shape)


def _softmax(logarithm: bool, b: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    is_old = b.opset < 13
    return softmax_along(b, x, (1 if is_old else -1) if axis is None else axis, is_old, logarithm)


def _log_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    return 16, sample.result + 1


for _name, _logarithm, _bound in (("Softmax", False, bounds.exponential), ("LogSoftmax", True, _log_bound)):
    op(_name, fuses=True, rows_apart=True, bound=_bound, cpu_passes=2)(functools.partial(_softmax, _logarithm))


def _layer_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    x, given = sample.x, sample.attributes
    axes = tuple(range(given.get("axis", -1) % x.ndim, x.ndim))
    deviation = np.sqrt(x.var(axes, keepdims=True) + given.get("epsilon", 1e-5))
    reach = (np.abs(x) + np.abs(x).mean(axes, keepdims=True)) / deviation
    # onnxruntime may take the variance as E[x^2] - E[x]^2, which cancels as the mean grows.
    cancellation = 1 + (x.mean(axes, keepdims=True) / deviation) ** 2
    return 16, sample.result + np.abs(sample.others[0]) * reach * cancellation


@op("LayerNormalization", check=only_first_output, fuses=True, rows_apart=True, bound=_layer_bound, cpu_passes=2)
def layer_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:  # fmt: skip
    axis = normalize_axis(axis, x.rank)
    rows = _as_rows(b, x, axis)
    centred = subtract(b, rows, row_mean(b, rows, axis))
    variance = row_mean(b, multiply(b, centred, centred), axis)
    deviation = call(b, "square_root", add(b, variance, real(epsilon)), exact=False)
    scaled = multiply(b, b.reshape(divide(b, centred, deviation), x.shape), scale)
    return add(b, scaled, bias) if bias else scaled
