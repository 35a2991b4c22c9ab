"""BatchNormalization, and the normalizations that reduce each row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Shape, product
from ..compiler.tensor import Tensor, View, is_inlinable
from ..dtypes import FLOAT
from ..errors import Cause
from ..graph.graph import Graph, attributes
from ..graph.passes.norms import WIDE_NORM, WIDE_SOFTMAX
from ..graph.passes.steps import Step
from . import bounds
from .elementwise import add, call, divide, multiply, real, subtract
from .movement import expand
from .reduce import reduce, row_mean
from .registry import Follow, normalize_axis, only_first_output, op, require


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
    return b.apply("batch_normalization.batch_normalize", FLOAT, x, mean, gain, bias, exact=False)


@op(
    "BatchNormalization", types=dtypes.FLOATS, check=_check_inference, fuses=True, rows_apart=True,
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
    "BatchNormalization", domains=["com.ms.internal.nhwc"], types=dtypes.FLOATS, check=_check_inference,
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


for _name, _logarithm, _bound in (("Softmax", False, bounds.exponential), ("LogSoftmax", True, bounds.absolute)):
    op(_name, fuses=True, rows_apart=True, bound=_bound, cpu_passes=2)(functools.partial(_softmax, _logarithm))


def standardized_bound(
    result: np.ndarray, x: np.ndarray, gain: np.ndarray, axes: tuple[int, ...], epsilon: float
) -> tuple[float, np.ndarray]:
    deviation = np.sqrt(x.var(axes, keepdims=True) + epsilon)
    reach = (np.abs(x) + np.abs(x).mean(axes, keepdims=True)) / deviation
    # onnxruntime may take the variance as E[x^2] - E[x]^2, which cancels as the mean grows.
    cancellation = 1 + (x.mean(axes, keepdims=True) / deviation) ** 2
    return 16, result + np.abs(gain) * reach * cancellation


def _layer_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    x, given = sample.x, sample.attributes
    axes = tuple(range(given.get("axis", -1) % x.ndim, x.ndim))
    return standardized_bound(sample.result, x, sample.others[0], axes, given.get("epsilon", 1e-5))


def _over_root_mean_square(b: Builder, x: Tensor, mean: Callable[[Tensor], Tensor], epsilon: float) -> Tensor:
    return divide(b, x, call(b, "square_root", add(b, mean(multiply(b, x, x)), real(epsilon)), exact=False))


@op("LayerNormalization", check=only_first_output, fuses=True, rows_apart=True, bound=_layer_bound, cpu_passes=2)
def layer_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, is_centred: bool = True, *, axis: int = -1,
    epsilon: float = 1e-5, stash_type: int = 1,
) -> Tensor:  # fmt: skip
    axis = normalize_axis(axis, x.rank)
    x = x if is_centred or is_inlinable(x) else b.make_cheap(x)  # or its square would be stored, and then it as well
    rows, mean = _as_rows(b, x, axis), functools.partial(row_mean, b, axis=axis)
    centred = subtract(b, rows, mean(rows)) if is_centred else rows
    scaled = multiply(b, b.reshape(_over_root_mean_square(b, centred, mean, epsilon), x.shape), scale)
    return add(b, scaled, bias) if bias else scaled


def root_mean_square_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    return 8 + 2 * sample.x.shape[-1] ** 0.5, sample.result


@op(
    "RMSNormalization", "SimplifiedLayerNormalization", check=only_first_output, attributes_of=[layer_normalization],
    fuses=True, rows_apart=True, bound=root_mean_square_bound, cpu_passes=2,
)  # fmt: skip
def rms_normalization(b: Builder, x: Tensor, scale: Tensor, **attributes: Any) -> Tensor:
    return layer_normalization(b, x, scale, None, False, **attributes)


def _unrounded(b: Builder, x: Tensor, *, parts: Sequence[Step], follow: Follow) -> Tensor:
    return follow(parts, {})


for (_domain, _name), _bound in ((WIDE_NORM, root_mean_square_bound), (WIDE_SOFTMAX, bounds.absolute)):
    op(_name, domains=[_domain], types=(), fuses=True, rows_apart=True, bound=_bound)(_unrounded)


def _group_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    x, gain = sample.x, sample.others[0]
    shape = len(x), int(sample.attributes.get("num_groups") or x.shape[1]), -1
    gains = np.repeat(gain, x[0].size // gain.size).reshape(shape[1:])
    epsilon = sample.attributes.get("epsilon", 1e-5)
    roundings, terms = standardized_bound(sample.result.reshape(shape), x.reshape(shape), gains, (2,), epsilon)
    return roundings + 2 * terms.shape[2] ** 0.5, terms.reshape(x.shape)


@op("GroupNormalization", since=18, rows_apart=True, bound=_group_bound, cpu_passes=3)
def group_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21 there is a scale and a bias for each group, not for each channel."""
    require(x.rank > 1 and num_groups > 0 and x.shape[1] % num_groups == 0, "its channels do not fill its groups")
    channels, x = x.shape[1], b.make_cheap(x)
    count = num_groups if b.opset < 21 else channels
    require(scale.shape == bias.shape == (count,), "its scale or bias does not match its channels")

    def for_each_channel(values: Tensor) -> Tensor:
        images, given = values.shape[:2]
        repeated = expand(b, b.reshape(values, (images, given, 1)), (images, given, channels // given))
        return b.reshape(repeated, (images, channels, *[1] * (x.rank - 2)))

    def mean(values: Tensor) -> Tensor:
        """By channel first, so that the kernel reads whole quads, and more threads have work."""
        means = reduce("mean", b, values, range(2, x.rank)) if x.rank > 2 else values
        if channels == num_groups:
            return means
        return for_each_channel(
            reduce("mean", b, b.reshape(means, (x.shape[0], num_groups, channels // num_groups)), [2])
        )

    normal = _over_root_mean_square(b, subtract(b, x, b.make_cheap(mean(x))), lambda v: b.make_cheap(mean(v)), epsilon)
    scale, bias = (for_each_channel(b.reshape(parameter, (1, count))) for parameter in (scale, bias))
    return add(b, multiply(b, normal, scale), bias)


@op("InstanceNormalization", rows_apart=True, bound=_group_bound, cpu_passes=3)
def instance_normalization(b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(x.rank > 2, "its input has no spatial axis")
    return group_normalization(b, x, scale, bias, num_groups=int(x.shape[1]), epsilon=epsilon)
