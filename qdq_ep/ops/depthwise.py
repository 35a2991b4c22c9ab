"""Depthwise convolution: as a kernel of its own, or inside the 1x1 convolution after it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnx_ir import DataType

from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size
from ..compiler.layout import QUAD
from ..compiler.schedule import tiles
from ..compiler.schedule.gemm import Gemm, GemmKey
from ..compiler.schedule.tiles import Tile
from ..compiler.shader import Shader
from ..compiler.spec import Anchor, Condition, Context, Numbers, Spec, fork
from ..compiler.target import Target
from ..compiler.tensor import Tensor, View, walk
from . import gemm
from .gemm import Weights
from .window import Window, input_sizes

_BUSY_QUADS = 1 << 17  # results enough to fill a GPU even when each thread takes several
_MOST_REPEATED_RESULTS = 49 << 14  # beyond this, computing them for each tile of columns costs more than a dispatch
_TILE_COLUMNS = 32


class DepthwiseConfig(NamedTuple):
    pixels: int  # neighbouring results for each thread
    threads: int = 128


@dataclass(frozen=True)
class Depthwise(Spec[DepthwiseConfig]):
    source: View
    weights: Weights
    zero: Tensor
    window: Window
    shape: Shape

    package, template = "conv", "conv/depthwise.wgsl.jinja"
    is_integer = True

    @property
    def space(self) -> Space:
        return Space.along(self.shape, 1)

    @property
    def quads(self) -> int:
        return -(-self.weights.columns // QUAD)

    @property
    def operations(self) -> Size:
        return 2 * self.space.rows * self.weights.columns * self.weights.taps

    @property
    def sizes(self) -> dict[str, Size]:
        return {"rows": self.space.rows, **self.window.sizes, **input_sizes(self.source, 4)}

    def define(self, shader: Shader) -> Context:
        assert self.source.buffer
        shader.function("left_zero", self.zero, self.space)
        return {
            "input": shader.bind(self.source.buffer, "u32"),
            "filters": shader.bind(self.weights.buffer, "u32"),
            "sum_rows": gemm.define_right_zero(shader, self.weights, self.shape, 1),
            "unsigned": self.source.dtype == DataType.UINT8,
            "channel_quads": self.quads,
            **self.window.context,
        }

    def key(self, sizes: Numbers) -> bool:
        return sizes.bucket("rows") * self.quads >= _BUSY_QUADS

    def default(self, key: bool, target: Target) -> DepthwiseConfig:
        return DepthwiseConfig(4 if key and self.window.kernel[1] <= 7 else 1)

    def candidates(self, key: bool, target: Target) -> Iterator[DepthwiseConfig]:
        return (DepthwiseConfig(pixels, threads) for pixels in (1, 2, 4) for threads in (64, 128))

    def workgroups(self, sizes: Numbers, config: DepthwiseConfig) -> int:
        lines, runs = sizes["rows"] // sizes["out1"], -(-sizes["out1"] // config.pixels)
        return -(-lines * runs * self.quads // config.threads)

    def context(self, config: DepthwiseConfig) -> Context:
        stride, dilation, taps = self.window.strides[1], self.window.dilations[1], self.window.kernel[1]
        reach = {pixel * stride + tap * dilation for pixel in range(config.pixels) for tap in range(taps)}
        return config._asdict() | {"reach": tuple(sorted(reach))}


@dataclass(frozen=True)
class Separable(Gemm):
    """A 1x1 convolution that computes the small depthwise one before it."""

    inner: Depthwise
    inner_sums: Anchor
    codes: Tensor  # what the epilogue makes of those, as signed bytes
    weights: Weights

    package, template = "conv", "conv/separable.wgsl.jinja"
    is_integer, suits_matrix_units, fewest_rows = True, False, 64

    @classmethod
    def of(cls, b: Builder, codes: Tensor, weights: Weights) -> Separable | None:
        """None unless `codes` come from a depthwise convolution that is not yet stored, and may be small enough."""
        anchor = next((part for part in walk(codes) if isinstance(part, Anchor)), None)
        if anchor is None or not isinstance(inner := anchor.specs[0][0], Depthwise) or inner.weights.taps > 9:
            return None
        is_plain = weights.groups == 1 and not weights.zero and not inner.weights.zero
        if not is_plain or weights.steps > tiles.SEPARABLE_STEPS or b.bindings(codes) + 4 > b.target.storage_bindings:
            return None
        fused = cls(inner, anchor, gemm.to_signed(b, codes, codes.dtype), weights)
        return fused if anchor in walk(fused.codes) and b.may_hold(fused.fork()[0]) else None

    def fork(self) -> tuple[Condition, Condition]:
        """Between this kernel and two."""
        column_tiles = -(-self.weights.columns // _TILE_COLUMNS)
        return fork(self.inner.space.rows * self.weights.depth * column_tiles, _MOST_REPEATED_RESULTS)

    @property
    def sizes(self) -> dict[str, Size]:
        return {"batches": 1, "quads": self.weights.quads, "steps": self.weights.steps, **self.inner.sizes}

    @property
    def operations(self) -> Size:
        return self.inner.operations + 2 * self.inner.space.rows * self.weights.columns * self.weights.depth

    def define(self, shader: Shader) -> Context:
        shader.function("source", self.codes, self.inner.space, {self.inner_sums: "value"})
        return {**self.weights.bind(shader), "row_words": QUAD * self.weights.steps, **self.inner.define(shader)}

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_separable(*key)
