"""MaxPool and AveragePool."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from .. import dtypes
from ..compiler import library
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import ceil_div, product
from ..compiler.layout import QUAD
from ..compiler.maps import THREADS
from ..compiler.shader import Shader
from ..compiler.tensor import Dequantized, Tensor
from ..dtypes import FLOAT
from ..graph.graph import Graph
from .quantize import is_per_tensor
from .registry import only_first_output, op, require
from .window import Window, check_dimensions, result_shape, slide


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
    source = b.make_inlinable(x)
    rows, quads = x.shape[0] * product(window.output), ceil_div(x.shape[1], QUAD)
    padded = [length + before + after for length, before, after in zip(window.input, window.before, window.after)]

    def emit(shader: Shader) -> None:
        shader.function("source", source, Space.along(x.shape, 1))
        shader.launch(
            library.choose("pool", kind=kind),
            ceil_div(rows * quads, THREADS),
            {"rows": rows, "quads": quads, "padded_height": padded[0], "padded_width": padded[1], **window.sizes},
            kind=kind,
            type="vec4f" if x.dtype == FLOAT else "vec4i",
            count_padding=count_padding,
            threads=THREADS,
            **window.context,  # type: ignore[arg-type]
        )

    return b.anchor(x.dtype, result_shape(x, x.shape[1], window), 1, emit, exact=kind == "max")


@op("MaxPool", types=dtypes.BYTES | {FLOAT}, check=_check, rows_apart=True)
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


@op("AveragePool", check=_check, rows_apart=True)
def average_pool(
    b: Builder, x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (),
    pads: Sequence[int] = (), auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
) -> Tensor:  # fmt: skip
    window = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(b, "sum", x, window, bool(count_include_pad))
