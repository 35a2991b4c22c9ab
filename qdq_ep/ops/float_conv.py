"""Convolutions that sum in float32. Their operands are expressions, dequantized as they are loaded."""

from dataclasses import dataclass, replace
from math import prod

from .. import dtypes
from ..compiler import layout
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size, ceil_div, product, round_up
from ..compiler.layout import QUAD
from ..compiler.schedule import tiles
from ..compiler.schedule.gemm import Gemm, GemmKey
from ..compiler.schedule.tiles import Tile
from ..compiler.shader import Shader
from ..compiler.spec import Context, Numbers, PerThread
from ..compiler.tensor import Dequantized, Tensor
from ..dtypes import FLOAT, FLOAT16
from . import movement
from .elementwise import add
from .window import Window, result_shape


@dataclass(frozen=True)
class _Operands:
    source: Tensor  # as [image][group][channel][...]
    filters: Tensor  # as [group][column][channel][...]
    window: Window

    package = "conv"

    @property
    def operations(self) -> Size:
        positions = product(self.window.input if self.window.is_transposed else self.window.output)
        return 2 * self.source.shape[0] * positions * product(self.filters.shape)


@dataclass(frozen=True)
class _Product(_Operands, Gemm):
    template, fewest_rows = "conv/float.wgsl.jinja", 64

    @property
    def suits_matrix_units(self) -> bool:
        return self.source.dtype == self.filters.dtype == FLOAT16

    @property
    def sizes(self) -> dict[str, Size]:
        (groups, columns, channels, *_), window = self.filters.shape, self.window
        counts = {"quads": ceil_div(columns, QUAD), "steps": window.taps * ceil_div(channels, QUAD)}
        rows = self.source.shape[0] * window.positions
        return {"batches": window.phases * groups, "rows": rows, **counts, **window.sizes}

    def define(self, shader: Shader) -> Context:
        groups, _, channels, *kernel = map(int, self.filters.shape)
        shader.function("source", self.source, Space.along(self.source.shape, 2))
        shader.function("filters", self.filters, Space(self.filters.shape, (0, *range(3, self.filters.rank), 2), (1,)))
        counts = {"groups": groups, "channels": channels, "kernel_taps": prod(kernel)}
        return {"sum_rows": False, "pointwise": self.window.is_pointwise, **counts, **self.window.context}

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_floats(*key)


@dataclass(frozen=True)
class _Depthwise(_Operands, PerThread):
    template = "conv/float_depthwise.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        rows, quads = self.source.shape[0] * self.window.positions, ceil_div(self.filters.shape[0], QUAD)
        return {"batches": self.window.phases, "rows": rows, "quads": quads, **self.window.sizes}

    def define(self, shader: Shader) -> Context:
        shader.function("source", self.source, Space.along(self.source.shape, 1))
        shader.function("filters", self.filters, Space.along(self.filters.shape, 0))
        return self.window.context

    def count(self, sizes: Numbers) -> int:
        return sizes["batches"] * sizes["rows"] * sizes["quads"]


def _in_groups(b: Builder, x: Tensor, axis: int, groups: int) -> Tensor:
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    if groups > 1:
        return b.reshape(x, shape)
    return b.move(x, shape, lambda view: layout.with_new_axis(view, axis))  # which a blocked view can follow too


def _channels_last(b: Builder, x: Tensor) -> Tensor:
    """It is read once for each tap and each tile of columns, so a copy pays."""
    x = b.make_cheap(x, layout.order_with_last(x.rank, 1))
    if isinstance(x, Dequantized) and x.codes.shape == x.shape and dtypes.storage_bits(x.codes.dtype) >= 8:
        return replace(x, arguments=(b.store_aligned(x.codes, 1), *x.arguments[1:]))
    return b.store_aligned(x, 1)


def convolve_floats(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    w = _in_groups(b, b.reshape(b.make_inlinable(w, 3), tuple(map(int, w.shape))), 0, groups)
    if window.is_transposed:
        w = movement.transpose(b, w, perm=(0, 2, 1, *range(3, w.rank)))
    _, columns, channels, *_ = map(int, w.shape)
    source = _in_groups(b, b.make_inlinable(_channels_last(b, x), 2), 1, groups)
    shape: Shape = result_shape(x, groups * columns, window)
    spec: _Depthwise | _Product
    if columns == channels == 1 and groups > 1:
        spec = _Depthwise(source, b.rearrange_constants(w, (*range(1, w.rank), 0)), window)
    else:
        spec = _Product(source, b.rearrange_constants(w, (0, *range(3, w.rank), 2, 1)), window)
    bindings = b.bindings(spec.source, spec.filters)
    if isinstance(spec, _Product) and groups > 1 and columns % QUAD:
        # Each group is padded to whole quads, which are then left out.
        padded = b.anchor(FLOAT, result_shape(x, groups * round_up(columns, QUAD), window), 1, spec, bindings)
        y = b.reshape(movement.window(b, _in_groups(b, padded, 1, groups), 2, 0, columns), shape)
    else:
        y = b.anchor(FLOAT, shape, 1, spec, bindings)
    return add(b, y, b.reshape(bias, (groups * columns, *[1] * (x.rank - 2)))) if bias else y
