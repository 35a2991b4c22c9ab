"""Conv and ConvTranspose: in int32 where both operands are 8-bit codes, and else in float32."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler.builder import Builder
from ..compiler.tensor import Tensor
from ..errors import Declined
from ..graph.graph import Graph
from . import bounds, gemm
from .elementwise import add
from .float_conv import convolve_floats
from .gemm import Operand
from .integer_conv import convolve_codes
from .registry import CONTRIB, OPS, Work, op, require
from .window import Window, check_dimensions, slide, spread


def convolution_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    filters = sample.others[0]
    return bounds.summed(sample, filters.size // len(filters))


def _check(graph: Graph, node: ir.Node) -> None:
    check_dimensions(node, node.inputs[1])


def _kernel(x: Tensor, w: Tensor, kernel_shape: Sequence[int]) -> tuple[int, ...]:
    require(x.rank == w.rank > 2, "its input and its weights differ in rank, or have no spatial axis")
    kernel = tuple(map(int, w.shape[2:]))
    require(not kernel_shape or tuple(kernel_shape) == kernel, "kernel_shape does not match its weights")
    return kernel


def _check_channels(x: Tensor, w: Tensor, bias: Tensor | None, groups: int, is_transposed: bool) -> None:
    first, second = map(int, w.shape[:2])
    channels, columns = (first, second * groups) if is_transposed else (second * groups, first)
    fits = min(groups, columns) > 0 and first % groups == 0 and x.shape[1] == channels > 0
    require(fits, "its channels do not match its weights")
    require(not bias or bias.shape == (columns,), "its bias does not match its filters")


def geometry(
    x: Tensor, w: Tensor, bias: Tensor | None, *, kernel_shape: Sequence[int] = (), strides: Sequence[int] = (),
    dilations: Sequence[int] = (), pads: Sequence[int] = (), auto_pad: str = "NOTSET", group: int = 1,
) -> tuple[Window, int]:  # fmt: skip
    """The window and the groups of a Conv."""
    window = slide(x.shape[2:], _kernel(x, w, kernel_shape), strides, dilations, pads, auto_pad)
    _check_channels(x, w, bias, group, is_transposed=False)
    return window, group


def _convolve(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    left, right = Operand.of(x), Operand.of(w)
    if left and right and left.codes.dtype in dtypes.BYTES and right.codes.dtype in gemm.WEIGHT_TYPES:
        with contextlib.suppress(Declined):
            return convolve_codes(b, left, right, bias, window, groups)
    return convolve_floats(b, x, w, bias, window, groups)


@op("Conv", check=_check, attributes_of=[geometry], rows_apart=True, work=Work.MULTIPLIES, bound=convolution_bound)
def conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    return _convolve(b, x, w, bias, *geometry(x, w, bias, **attributes))


@op("ConvTranspose", check=_check, rows_apart=True, work=Work.MULTIPLIES, bound=convolution_bound)
def conv_transpose(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (), dilations: Sequence[int] = (), pads: Sequence[int] = (), auto_pad: str = "NOTSET",
    group: int = 1, output_padding: Sequence[int] = (), output_shape: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    kernel = _kernel(x, w, kernel_shape)
    window = spread(x.shape[2:], kernel, strides, dilations, pads, auto_pad, output_padding, output_shape)
    _check_channels(x, w, bias, group, is_transposed=True)
    return _convolve(b, x, w, bias, window, group)


def _fused_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    x, w = np.abs(sample.x), np.abs(sample.others[0].astype(np.float64))
    return 8 + 2 * w[0].size ** 0.5, sample.result + 1 + x.max(initial=0) * w.reshape(len(w), -1).sum(1).max()


_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "LeakyRelu": ("alpha",),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
}


@op(
    "FusedConv",
    domains=CONTRIB,
    check=_check,
    attributes_of=[geometry],
    rows_apart=True,
    work=Work.MULTIPLIES,
    bound=_fused_bound,
)
def fused_conv(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, *,
    activation: str = "", activation_params: Sequence[float] = (), **attributes: Any,
) -> Tensor:  # fmt: skip
    y = conv(b, x, w, bias, **attributes)
    require(not residual or residual.shape == y.shape, "what it adds differs in shape from its result")
    y = add(b, y, residual) if residual else y
    if not activation:
        return y
    names = _ACTIVATIONS.get(activation)
    require(names is not None and len(names) == len(activation_params), "its activation has no kernel")
    return OPS["", activation].lower(b, y, **dict(zip(names or (), activation_params)))
