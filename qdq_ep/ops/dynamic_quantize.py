"""DynamicQuantizeLinear: one kernel for a small tensor or one whose range is known, and else two."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from onnx_ir import DataType

from ..compiler import layout
from ..compiler.address import Space
from ..compiler.buffers import Temporary
from ..compiler.builder import Builder
from ..compiler.dims import Size, applied, ceil_div, multiple_of, product
from ..compiler.layout import QUAD
from ..compiler.ranges import PARTS, RangeParts
from ..compiler.shader import Shader
from ..compiler.spec import Context, Numbers, PerThread, Spec, Threads, fork
from ..compiler.target import Subgroup, Target
from ..compiler.tensor import Tensor, View
from ..dtypes import FLOAT
from .registry import Work, op, require

_THREADS = PARTS  # a workgroup joins the parts of a range, one for each thread
_SINGLE_PASS_QUADS = 1 << 15
_MANY_QUADS = 1 << 18  # enough to fill a GPU whose threads take several at a time


@dataclass(frozen=True)
class _Scan:
    """What both kernels know of the tensor."""

    source: Tensor
    space: Space
    range: RangeParts
    parts: Size
    origin: Hashable

    package = "dynamic_quantize_linear"

    @property
    def sizes(self) -> dict[str, Size]:
        quads = self.space.cols // QUAD
        count, length = self.space.rows * quads, self.space.shape[self.space.col_axes[0]]
        return {"count": count, "quads": quads, "length": length, "parts": self.parts}

    def define_source(self, shader: Shader) -> Context:
        shader.credit(self.origin)
        shader.function("source", self.source, self.space)
        return {"ragged": not multiple_of(self.sizes["length"], QUAD)}


@dataclass(frozen=True)
class _Ranges(_Scan, PerThread):
    template = "dynamic_quantize_linear/range.wgsl.jinja"

    def define(self, shader: Shader) -> Context:
        return self.define_source(shader) | {"ranges": shader.bind(self.range.buffer, "vec2u", writable=True)}

    def workgroups(self, sizes: Numbers, config: Threads) -> int:
        return sizes["parts"]


class _Grid(NamedTuple):
    most_workgroups: int
    repeats: int  # quads that a thread takes at a time
    subgroup: Subgroup | None
    threads: int = _THREADS


@dataclass(frozen=True)
class _Quantize(_Scan, Spec[_Grid]):
    result: Tensor
    codes: View
    scale: View
    zero: View
    is_single_pass: bool  # then each workgroup reads the whole tensor

    template = "dynamic_quantize_linear/quantize.wgsl.jinja"

    def define(self, shader: Shader) -> Context:
        assert self.scale.buffer
        context = self.define_source(shader)
        given = {self.source.current: "value", self.scale: "scale", self.zero: "zero_point"}
        shader.result(self.result, self.codes, self.space, given)
        return context | {
            "single_pass": self.is_single_pass,
            "ranges": None if self.is_single_pass else shader.bind(self.range.buffer, "vec2u"),
            "first_part": shader.uniform(self.range.first),
            "scale_and_zero": shader.bind(self.scale.buffer, "u32", writable=True),
        }

    def key(self, sizes: Numbers) -> bool:
        return sizes.bucket("count") > _MANY_QUADS

    def default(self, key: bool, target: Target) -> _Grid:
        return _Grid(16 if self.is_single_pass else 512 if key else 256, 4 if key else 1, target.subgroup)

    def candidates(self, key: bool, target: Target) -> list[_Grid]:
        counts = (1, 4, 64) if self.is_single_pass else (128, 512, 2048)
        return [_Grid(most, repeats, target.subgroup) for most in counts for repeats in (1, 4)]

    def workgroups(self, sizes: Numbers, config: _Grid) -> int:
        return min(config.most_workgroups, -(-sizes["count"] // (config.threads * config.repeats)))


@op("DynamicQuantizeLinear", types={FLOAT}, work=Work.QUANTIZES)
def dynamic_quantize(b: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require(product(x.shape) > 0, "an empty tensor has no range")
    source = b.make_inlinable(x if x.shape else b.reshape(x, (1,)))
    axis = b.quad_axis(source)
    space = Space.along(source.shape, source.rank - 1 if axis is None else axis)
    parameters = Temporary(32)
    scale, zero = View(FLOAT, (), parameters, ()), View(DataType.UINT8, (), parameters, (), offset=16)
    codes = layout.allocate(DataType.UINT8, space.shape, (*space.row_axes, *space.col_axes))
    codes.origin = b.origin
    result = b.apply("quantize_linear.quantize", DataType.UINT8, source, scale, zero, literals=("0.0", "255.0"))

    results, count = (result, codes, scale, zero), space.rows * (space.cols // QUAD)
    if found := b.ranges.of(source):
        b.launch(_Quantize(source, space, found, PARTS, b.origin, *results, is_single_pass=False))
    else:
        parts = applied(min, PARTS, to=ceil_div(count, 2 * _THREADS))
        scan = source, space, RangeParts(Temporary(8 * PARTS), 0), parts, b.origin
        small, large = fork(count, _SINGLE_PASS_QUADS)
        b.launch(_Quantize(*scan, *results, is_single_pass=True), small)
        b.launch(_Ranges(*scan), large)
        b.launch(_Quantize(*scan, *results, is_single_pass=False), large)
    return b.reshape(codes, x.shape), scale, zero
