"""MaxPool and AveragePool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from .. import dtypes
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Size, ceil_div
from ..compiler.layout import QUAD
from ..compiler.shader import Shader, quad_type
from ..compiler.spec import Context, PerThread
from ..compiler.tensor import Dequantized, Tensor
from ..dtypes import FLOAT
from ..graph.graph import Graph
from . import bounds
from .quantize import is_per_tensor
from .registry import Aliasing, only_first_output, op, require
from .window import Window, by_axis, check_dimensions, result_shape, slide


@dataclass(frozen=True)
class Pool(PerThread):
    """A thread visits one window, for four channels."""

    kind: str
    source: Tensor
    window: Window
    count_padding: bool

    package, template = "pool", "pool/window.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        window, (images, channels, *_) = self.window, self.source.shape
        padded = tuple(map(sum, zip(window.before, window.input, window.after)))
        counts = {"rows": images * window.positions, "quads": ceil_div(channels, QUAD)}
        return counts | window.sizes | by_axis(padded=padded)

    def define(self, shader: Shader) -> Context:
        shader.function("source", self.source, Space.along(self.source.shape, 1))
        pooling = {"kind": self.kind, "type": quad_type(self.source.dtype), "count_padding": self.count_padding}
        return {**pooling, **self.window.context}


def _check(graph: Graph, node: ir.Node) -> None:
    only_first_output(graph, node)
    check_dimensions(node)


def _pool(b: Builder, kind: str, x: Tensor, window: Window, count_padding: bool = False) -> Tensor:
    require(
        all(pad < size for pad, size in zip(window.before + window.after, window.kernel * 2)), "it pads past its window"
    )
    steps_over = (
        before > 0 and length < step for length, before, step in zip(window.input, window.before, window.dilations)
    )
    require(not any(steps_over), "its dilated window can lie wholly in the padding")
    spec = Pool(kind, b.make_inlinable(x), window, count_padding)
    return b.anchor(
        x.dtype if kind == "max" else FLOAT, result_shape(x, x.shape[1], window), 1, spec, exact=kind == "max"
    )


@op("MaxPool", types=dtypes.BYTES | dtypes.REALS, check=_check, rows_apart=True, aliasing=Aliasing.SELECTS)
def max_pool(
    b: Builder, x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (),
    pads: Sequence[int] = (), auto_pad: str = "NOTSET", ceil_mode: int = 0, storage_order: int = 0,
) -> Tensor:  # fmt: skip
    window = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if isinstance(x, Dequantized) and is_per_tensor(x) and x.codes.dtype in dtypes.BYTES:
        scale = b.scalar(x.scale)
        if scale is not None and 0 < scale < math.inf:  # dequantizing then keeps the order
            codes = _pool(b, "max", x.codes, window)
            return replace(x, shape=codes.shape, arguments=(codes, *x.arguments[1:]), memory=None)
    return _pool(b, "max", x, window)


@op("AveragePool", check=_check, rows_apart=True, bound=bounds.summed)
def average_pool(
    b: Builder, x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (),
    pads: Sequence[int] = (), auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
) -> Tensor:  # fmt: skip
    window = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(b, "sum", x, window, bool(count_include_pad))
