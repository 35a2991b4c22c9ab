"""Depthwise convolution: as a kernel of its own, or inside the 1x1 convolution after it."""

from dataclasses import dataclass
from typing import Any

from onnx_ir import DataType

from ..compiler import library
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size, bucket, ceil_div
from ..compiler.layout import QUAD
from ..compiler.shader import Shader
from ..compiler.tensor import Anchor, Tensor, View, walk
from ..dtypes import INT32
from . import gemm
from .gemm import Weights
from .window import Window, input_sizes

_THREADS = 128
_BUSY_QUADS = 1 << 17  # results enough to fill a GPU even when each thread takes several
_MOST_REPEATED_RESULTS = 1 << 20  # beyond this, computing them for each tile of columns costs more than a dispatch
_TILE_COLUMNS = 32


@dataclass(frozen=True)
class Depthwise:
    """Calling it emits its kernel."""

    source: View
    weights: Weights
    zero: Tensor
    window: Window
    shape: Shape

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

    def bind(self, shader: Shader) -> dict[str, Any]:
        """The context of conv/depthwise_taps.wgsl.jinja."""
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

    def __call__(self, shader: Shader) -> None:
        (lines, width), stride, dilation = self.window.output, self.window.strides[1], self.window.dilations[1]
        taps = self.window.kernel[1]
        pixels = 4 if bucket(self.space.rows) * self.quads >= _BUSY_QUADS and taps <= 7 else 1
        shader.launch(
            library.choose("conv", form="depthwise"),
            ceil_div(self.shape[0] * lines * ceil_div(width, pixels) * self.quads, _THREADS),
            self.sizes,
            self.operations,
            integer=True,
            threads=_THREADS,
            pixels=pixels,
            reach=tuple(sorted({pixel * stride + tap * dilation for pixel in range(pixels) for tap in range(taps)})),
            **self.bind(shader),
        )


def separable(b: Builder, codes: Tensor, weights: Weights, shape: Shape) -> Anchor | None:
    """The sums of a 1x1 convolution of `codes`, if those come from a small depthwise one that is not yet stored."""
    anchor = next((part for part in walk(codes) if isinstance(part, Anchor)), None)
    if anchor is None or not isinstance(inner := anchor.emit, Depthwise) or inner.weights.taps > 9:
        return None
    repeated = bucket(inner.space.rows, 64) * weights.depth * -(-weights.columns // _TILE_COLUMNS)
    is_plain = weights.groups == 1 and not weights.zero and not inner.weights.zero
    if repeated > _MOST_REPEATED_RESULTS or not is_plain or b.bindings(codes) + 4 > b.limits.storage_bindings:
        return None
    signed = gemm.to_signed(b, codes, codes.dtype)
    if anchor not in walk(signed):
        return None

    def emit(shader: Shader) -> None:
        shader.function("source", signed, inner.space, {anchor: "value"})
        gemm.launch(
            b,
            shader,
            "conv",
            {"form": "separable"},
            {"batches": 1, "quads": -(-weights.columns // QUAD), "steps": weights.steps, **inner.sizes},
            inner.operations + 2 * inner.space.rows * weights.columns * weights.depth,
            integer=True,
            weights=shader.bind(weights.buffer, "vec4u"),
            **inner.bind(shader),
        )

    return b.anchor(INT32, shape, 1, emit, bindings=b.bindings(signed) + 1)
