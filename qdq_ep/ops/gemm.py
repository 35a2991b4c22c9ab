"""What convolutions and matrix products share: packed 8-bit weights, their spec, and the way back to real values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.address import Space
from ..compiler.buffers import Constant, Temporary
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Shape, Size, round_up
from ..compiler.layout import QUAD
from ..compiler.schedule.gemm import Gemm
from ..compiler.shader import Shader
from ..compiler.spec import Context
from ..compiler.tensor import Dequantized, Tensor, View
from ..dtypes import FLOAT, INT32
from ..errors import Cause
from .elementwise import multiply, real, subtract
from .registry import require

WEIGHT_TYPES = frozenset(dtype for dtype in dtypes.QUANTIZED_INTEGERS if dtype.bitwidth <= 8)
STEP_BYTES = 16


class Operand(NamedTuple):
    """Codes with the parameters that broadcast against them. The Integer ops have no scale."""

    codes: Tensor
    scale: Tensor | None
    zero: Tensor | None

    @classmethod
    def of(cls, x: Tensor) -> Operand | None:
        return cls(x.codes, x.scale, x.zero) if isinstance(x, Dequantized) and x.codes.shape == x.shape else None

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in (self.scale, self.zero) if parameter]


def to_signed(b: Builder, values: Tensor | None, dtype: DataType) -> Tensor:
    """Codes or a zero point as int32, shifted into the signed range that dot4I8Packed takes."""
    shift = 128 if dtype == DataType.UINT8 else 0
    known = 0 if values is None else b.scalar(values)
    if known is not None:
        return layout.constant(np.int32(int(known) - shift))
    assert values
    return subtract(b, b.apply("elementwise.unchanged_integers", INT32, values), layout.constant(np.int32(shift)))


@dataclass(frozen=True, eq=False)
class Weights:
    """Weights in the order that a kernel reads them, with what follows from them for each column."""

    buffer: Constant | Temporary
    groups: int
    taps: int
    depth: int  # channels in each tap of a group
    scale: np.ndarray | None
    sums: np.ndarray  # of the weights less their zero point
    zero: View | None  # None where all are zero
    by_column: bool  # as in lib/packed_weights.wgsl.jinja

    @property
    def columns(self) -> int:
        return self.sums.size

    @property
    def quads(self) -> int:
        """Of columns, in each group."""
        return -(-self.columns // self.groups // QUAD)

    @property
    def tap_words(self) -> int:
        return -(-self.depth // 4)

    @property
    def steps(self) -> int:
        return -(-self.taps * self.tap_words // 4)

    def bind(self, shader: Shader, writable: bool = False) -> Context:
        return {"weights": shader.bind(self.buffer, "vec4u", writable), "by_column": self.by_column}


def packs_by_column(b: Builder) -> bool:
    return b.target.matrix_shape(is_integer=True) is not None


def _pad(array: np.ndarray, axis: int, factor: int) -> np.ndarray:
    missing = -array.shape[axis] % factor
    return np.pad(array, [(0, missing * (a == axis)) for a in range(array.ndim)]) if missing else array


def _signed(codes: np.ndarray) -> np.ndarray:
    return (codes ^ np.uint8(128)).view(np.int8) if codes.dtype == np.uint8 else codes.astype(np.int8, copy=False)


def _groups_to_join(columns: int, depth: int, groups: int) -> int:
    """So many that each joined group starts on a whole quad of channels and of columns."""
    return next((n for n in (1, 2, 4) if not (groups % n or n * depth % QUAD or n * columns // groups % QUAD)), groups)


def _join_groups(codes: np.ndarray, zero: np.ndarray, groups: int, joined: int) -> np.ndarray:
    """With real zeros between them."""
    columns, taps, depth = codes.shape
    wide = np.empty((columns, taps, joined, depth), np.int8)
    wide[:] = zero[:, None, None, None]
    wide[np.arange(columns), :, np.arange(columns) // (columns // groups) % joined] = codes
    return wide.reshape(columns, taps, -1)


def _words_by_column(rows: np.ndarray) -> np.ndarray:
    """From bytes as [group][column][depth] to words as [group][word][column]."""
    if rows.strides[2] == 1:
        return np.ascontiguousarray(rows).view(np.int32).transpose(0, 2, 1)
    # A matrix lies by depth. Interleaving its rows is several times faster than transposing it twice.
    return np.stack([rows[:, :, byte::4].transpose(0, 2, 1) for byte in range(4)], axis=3).view(np.int32)[..., 0]


def pack_weights(
    read: Callable[[], np.ndarray], scale: np.ndarray | None, zero: np.ndarray | None, by_column: bool,
    groups: int = 1, depthwise: bool = False,
) -> Weights:  # fmt: skip
    """`read` gives the codes as [column][tap][channel]; the parameters have one value, or one for each column.

    The codes are read here for their sums, and again, to be packed, only when a run uploads them.
    """
    codes = read()
    columns, taps, depth = codes.shape
    shift = 128 if codes.dtype == np.uint8 else 0
    codes = _signed(codes)
    zeros = np.broadcast_to((np.zeros(1) if zero is None else zero).astype(np.int32).reshape(-1) - shift, columns)
    if scale is not None:
        scale = np.broadcast_to(scale.astype(np.float32).reshape(-1), columns)
        if taps * depth * 255 * 255 >= 2**31:  # an Integer op wraps around, in onnxruntime too
            largest = max(np.abs(column - zero).sum() for column, zero in zip(codes, zeros)) * 255
            require(largest < 2**31, "its sums could overflow int32", Cause.SUM_OVERFLOW)
    sums = (codes.sum((1, 2), np.int64) - taps * depth * zeros.astype(np.int64)).astype(np.int32)
    joined = 1 if depthwise else _groups_to_join(columns, depth, groups)

    def by_tap() -> np.ndarray:
        return _pad(_signed(read())[:, :, 0].T, 1, QUAD)

    def by_step() -> np.ndarray:
        """Words as [group][step][column][word % 4], or with [column % 4][column / 4] for the columns."""
        filters = _signed(read()) if joined == 1 else _join_groups(_signed(read()), zeros, groups, joined)
        rows = _pad(_pad(filters, 2, 4).reshape(groups // joined, columns // groups * joined, -1), 2, STEP_BYTES)
        words = _pad(_words_by_column(rows), 2, QUAD)
        vectors = words.reshape(len(words), -1, 4, words.shape[2] // QUAD, QUAD).transpose(0, 1, 3, 4, 2)
        return vectors if by_column else vectors.swapaxes(2, 3)

    if depthwise:
        buffer = Constant(taps * round_up(columns, QUAD), by_tap)
    else:
        column_bytes = round_up(taps * round_up(depth * joined, 4), STEP_BYTES)
        buffer = Constant(groups // joined * round_up(columns // groups * joined, QUAD) * column_bytes, by_step)
    zero_view = layout.constant(zeros) if zeros.any() else None
    return Weights(buffer, groups // joined, taps, depth * joined, scale, sums, zero_view, by_column)


def in_phases(phases: list[Weights]) -> Weights:
    """Those of a transposed convolution. Each phase has other sums, so the kernel takes them itself."""
    first = phases[0]
    parts = [phase.buffer for phase in phases if isinstance(phase.buffer, Constant)]
    buffer = Constant(first.buffer.nbytes * len(parts), lambda: np.stack([part.read() for part in parts]))
    return replace(first, buffer=buffer, sums=np.zeros_like(first.sums))


def _column_terms(
    weights: Weights, shape: tuple[int, ...], zero: int | None, scale: float | None, bias: Known | None
) -> list[View]:
    """Offsets, then scales and biases, with what is known of the left operand and the bias folded in."""
    offsets = weights.sums * np.int32(-1 if zero is None else -zero)
    biases = np.zeros(weights.columns, np.float32)
    if bias:
        (offsets if bias.dtype == INT32 else biases)[:] += bias.read().reshape(-1)
    if weights.scale is None:
        return layout.constants(offsets.reshape(shape))
    scales = weights.scale * np.float32(1 if scale is None else scale)
    return layout.constants(*(terms.reshape(shape) for terms in (offsets, scales, biases)))


def real_values(b: Builder, sums: Tensor, axis: int, left: Operand, weights: Weights, bias: Tensor | None) -> Tensor:
    """From a kernel's sums of `code * (weight - its zero point)` to the op's result. `axis` holds the columns."""
    shape = (weights.columns, *[1] * (sums.rank - 1 - axis))
    zero = to_signed(b, left.zero, left.codes.dtype)
    known_zero, known_scale, known_bias = b.scalar(zero), b.scalar(left.scale), b.known(bias)
    if known_bias and known_bias.size != 1 and known_bias.shape[-len(shape) :] != (known_bias.size, *shape[1:]):
        known_bias = None

    is_integer_bias = bias is not None and bias.dtype == INT32
    # A known integer bias joins the offsets, unless they are yet to be multiplied by the zero point.
    known_bias = None if is_integer_bias and known_zero is None else known_bias
    offsets, *terms = b.remember(_column_terms, weights, shape, known_zero, known_scale, known_bias)
    exact = b.apply("lib.offset_sums", INT32, sums, multiply(b, offsets, zero) if known_zero is None else offsets)
    if left.scale is None:
        return exact
    scale = multiply(b, terms[0], left.scale) if known_scale is None else terms[0]
    return rescale(b, exact, scale, bias if known_bias is None else None if is_integer_bias else terms[1])


def rescale(b: Builder, sums: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """The int32 bias of a QLinear op is part of its 32-bit sum, and wraps with it as in onnxruntime."""
    if bias and bias.dtype == INT32:
        sums, bias = b.apply("lib.offset_sums", INT32, sums, bias), None
    return b.apply("lib.rescale", FLOAT, sums, scale, bias or real(0), exact=False)


def define_right_zero(shader: Shader, weights: Weights, shape: Shape, axis: int) -> bool:
    """False where the weights have no zero point, so that the kernel need not sum its rows."""
    if weights.zero:
        strides = tuple(int(other == axis) for other in range(len(shape)))
        shader.function("right_zero", View(INT32, shape, weights.zero.buffer, strides), Space.along(shape, axis))
    return weights.zero is not None


@dataclass(frozen=True)
class PackedProduct(Gemm):
    """The bytes along `axis` of `source` times packed weights, for a result of `shape`."""

    source: View
    axis: int
    shape: Shape
    weights: Weights
    zero: Tensor  # what padding reads as

    package, template = "matmul", "lib/packed_rows.wgsl.jinja"
    is_integer = True

    @property
    def sizes(self) -> dict[str, Size]:
        weights, rows = self.weights, Space.along(self.shape, self.axis).rows
        return {"batches": weights.groups, "rows": rows, "quads": weights.quads, "steps": weights.steps}

    @property
    def operations(self) -> Size:
        return 2 * self.sizes["rows"] * self.weights.columns * self.weights.taps * self.weights.depth

    def locate_rows(self, shader: Shader) -> Context:
        return {"start": shader.row_start(self.source, self.axis)}

    def define_zeros(self, shader: Shader) -> Context:
        shader.function("left_zero", self.zero, Space.along(self.shape, self.axis))
        return {"sum_rows": define_right_zero(shader, self.weights, self.shape, self.axis)}

    def define(self, shader: Shader) -> Context:
        assert self.source.buffer
        weights, wide = self.weights, is_wide(self.source, self.axis, self.weights)
        context = self.define_zeros(shader) | self.locate_rows(shader)
        return context | {
            "input": shader.bind(self.source.buffer, "vec4u" if wide else "u32"),
            "wide": wide,
            "unsigned": self.source.dtype == DataType.UINT8,
            "taps": weights.taps,
            "tap_words": weights.tap_words,
            "last_word_mask": 2 ** (8 * (weights.depth % 4 or 4)) - 1,
            **weights.bind(shader),
        }


def is_wide(source: View, axis: int, weights: Weights) -> bool:
    """Whether a step of the depth is one aligned load."""
    return weights.tap_words % 4 == 0 and layout.is_aligned(source, axis, STEP_BYTES)


def extra_bindings(b: Builder, weights: Weights, zero: Tensor) -> int:
    """Those that a packed product needs for its zero points."""
    return (weights.zero is not None) + (not b.is_constant(zero))
