"""What convolutions and matrix products share: packed 8-bit weights, the launch, and the way back to real values."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from ..dtypes import FLOAT, INT32
from ..lower import layout, library
from ..lower.address import Space, locate
from ..lower.builder import Builder
from ..lower.dims import Dim, Shape, Size, bucket, ceil_div, multiple_of
from ..lower.layout import QUAD
from ..lower.shader import Shader
from ..lower.tensor import Buffer, Dequantized, Tensor, View
from . import tiles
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
    def of(cls, x: Tensor) -> "Operand | None":
        return cls(x.codes, x.scale, x.zero) if isinstance(x, Dequantized) and x.codes.shape == x.shape else None

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in (self.scale, self.zero) if parameter]


def to_signed(b: Builder, values: Tensor | None, dtype: DataType) -> Tensor:
    """Codes or a zero point as int32, shifted into the signed range that dot4I8Packed takes."""
    shift = 128 if dtype == DataType.UINT8 else 0
    known = np.zeros(()) if values is None else b.known(values)
    if known is not None and known.size == 1:
        return layout.constant(np.int32(int(known.item()) - shift))
    assert values
    return subtract(b, b.apply("elementwise.unchanged_integers", INT32, values), layout.constant(np.int32(shift)))


@dataclass(frozen=True)
class Weights:
    """Constant weights in the order that a kernel reads them, with what follows from them for each column."""

    buffer: Buffer
    groups: int
    taps: int
    depth: int  # channels in each tap of a group
    scale: np.ndarray | None
    sums: np.ndarray  # of the weights less their zero point
    zero: View | None  # None where all are zero

    @property
    def columns(self) -> int:
        return self.sums.size

    @property
    def tap_words(self) -> int:
        return -(-self.depth // 4)

    @property
    def steps(self) -> int:
        return -(-self.taps * self.tap_words // 4)


def _pad(array: np.ndarray, axis: int, factor: int) -> np.ndarray:
    missing = -array.shape[axis] % factor
    return np.pad(array, [(0, missing * (a == axis)) for a in range(array.ndim)]) if missing else array


def _merge_groups(codes: np.ndarray, zero: np.ndarray, groups: int) -> tuple[np.ndarray, int]:
    """Join groups, with real zeros between them, until each starts on a whole quad of channels and of columns."""
    columns, taps, depth = codes.shape
    joined = next(
        (n for n in (1, 2, 4) if not (groups % n or n * depth % QUAD or n * columns // groups % QUAD)), groups
    )
    if joined == 1:
        return codes, groups
    wide = np.empty((columns, taps, joined, depth), np.int8)
    wide[:] = zero[:, None, None, None]
    wide[np.arange(columns), :, np.arange(columns) // (columns // groups) % joined] = codes
    return wide.reshape(columns, taps, -1), groups // joined


def pack_weights(
    codes: np.ndarray, scale: np.ndarray | None, zero: np.ndarray | None, groups: int = 1, depthwise: bool = False
) -> Weights:
    """`codes` is [column][tap][channel]; the parameters have one value, or one for each column."""
    columns, taps, _ = codes.shape
    shift = np.uint8(128 if codes.dtype == np.uint8 else 0)
    codes = (codes ^ shift).view(np.int8) if shift else codes.astype(np.int8, copy=False)
    zero = np.broadcast_to((np.zeros(1) if zero is None else zero).astype(np.int32).reshape(-1) - int(shift), columns)
    if scale is not None:
        scale = np.broadcast_to(scale.astype(np.float32).reshape(-1), columns)
        if codes[0].size * 255 * 255 >= 2**31:  # an Integer op wraps around, in onnxruntime too
            largest = np.abs(codes - zero[:, None, None]).sum((1, 2)).max() * 255
            require(largest < 2**31, "its sums could overflow int32")
    sums = (codes.sum((1, 2), np.int64) - codes[0].size * zero.astype(np.int64)).astype(np.int32)
    if depthwise:
        packed = _pad(codes[:, :, 0].T, 1, QUAD)
    else:
        codes, groups = _merge_groups(codes, zero, groups)
        bytes_ = _pad(_pad(codes, 2, 4).reshape(groups, columns // groups, -1), 2, STEP_BYTES)
        packed = _pad(np.ascontiguousarray(bytes_).view(np.int32), 1, QUAD).transpose(0, 2, 1)
    buffer = layout.constant(packed).buffer
    assert buffer
    return Weights(buffer, groups, taps, codes.shape[2], scale, sums, layout.constant(zero) if zero.any() else None)


def real_values(b: Builder, sums: Tensor, axis: int, left: Operand, weights: Weights, bias: Tensor | None) -> Tensor:
    """From a kernel's sums of `code * (weight - its zero point)` to the op's result. `axis` holds the columns."""
    shape = (weights.columns, *[1] * (sums.rank - 1 - axis))
    zero = to_signed(b, left.zero, left.codes.dtype)
    known_zero, known_scale = (
        v.item() if v is not None and v.size == 1 else None for v in map(b.known, (zero, left.scale))
    )
    known_bias = b.known(bias)
    if (
        known_bias is not None
        and known_bias.size > 1
        and known_bias.shape[-len(shape) :] != (known_bias.size, *shape[1:])
    ):
        known_bias = None

    is_integer_bias = bias is not None and bias.dtype == INT32
    # A known integer bias joins the offsets, unless they are yet to be multiplied by the zero point.
    known_bias = None if is_integer_bias and known_zero is None else known_bias

    def fold() -> list[View]:
        offsets = weights.sums * np.int32(-1 if known_zero is None else -known_zero)
        biases = np.zeros(weights.columns, np.float32)
        if known_bias is not None:
            (offsets if is_integer_bias else biases)[:] += known_bias.reshape(-1)
        if weights.scale is None:
            return layout.constants(offsets.reshape(shape))
        scale = weights.scale * np.float32(1 if known_scale is None else known_scale)
        return layout.constants(*(terms.reshape(shape) for terms in (offsets, scale, biases)))

    offsets, *terms = b.remember("terms", fold)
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


def _typical(size: Size, smallest: int) -> int:
    """Images of 7 x 7 times a power of two come out exact."""
    return bucket(size, smallest) * 49 // 64 if isinstance(size, Dim) else size


def launch(
    b: Builder, shader: Shader, package: str, facts: Mapping[str, Hashable], sizes: Mapping[str, Size],
    operations: Size, integer: bool, **context: Hashable,
) -> None:  # fmt: skip
    """`sizes` holds at least the batches, rows, quads and steps of lib/gemm.wgsl.jinja."""
    batches, rows, quads, steps = (sizes[name] for name in ("batches", "rows", "quads", "steps"))
    one_row = rows <= 1 if facts["form"] == "weight_only" else False
    tile = tiles.choose_tile(
        bucket(batches, 1),
        1 if one_row else _typical(rows, 64 if package == "conv" else 256),
        _typical(quads, 64),
        _typical(steps, 64),
        str(facts["form"]),
        b.limits,
    )
    shader.launch(
        library.choose(package, split=tile.split > 1, one_row=one_row, **facts),
        batches * ceil_div(rows, tile.rows * tile.row_threads) * ceil_div(quads, tile.quads * tile.quad_threads),
        sizes,
        operations,
        integer,
        tile=tile,
        ragged=not multiple_of(steps, tile.steps * tile.split),
        **{"depth_major": False, "sum_columns": False, **context},
    )


def launch_packed(
    b: Builder, shader: Shader, package: str, form: str, source: View, axis: int, shape: Shape, weights: Weights,
    zero: Tensor, sizes: Mapping[str, Size], **context: Hashable,
) -> None:  # fmt: skip
    """Multiply the bytes along `axis` of `source` by packed weights, for a result of `shape`."""
    assert source.buffer
    space = Space.along(shape, axis)
    wide = is_wide(source, axis, weights)
    shader.function("left_zero", zero, space)
    if form in ("pointwise", "packed"):
        start = locate(source, Space.along(source.shape, axis))
        context["start"] = shader.position(start._replace(terms=tuple(t for t in start.terms if t.counter == "row")))
    quads = -(-weights.columns // weights.groups // QUAD)
    launch(
        b,
        shader,
        package,
        {"form": form, "wide": wide},
        {"batches": weights.groups, "rows": space.rows, "quads": quads, "steps": weights.steps, **sizes},
        2 * space.rows * weights.columns * weights.taps * weights.depth,
        integer=True,
        input=shader.bind(source.buffer, "vec4u" if wide else "u32"),
        wide=wide,
        unsigned=source.dtype == DataType.UINT8,
        taps=weights.taps,
        tap_words=weights.tap_words,
        last_word_mask=2 ** (8 * (weights.depth % 4 or 4)) - 1,
        weights=shader.bind(weights.buffer, "vec4u"),
        sum_rows=define_right_zero(shader, weights, shape, axis),
        **context,
    )


def is_wide(source: View, axis: int, weights: Weights) -> bool:
    """Whether a step of the depth is one aligned load."""
    return weights.tap_words % 4 == 0 and layout.is_aligned(source, axis, STEP_BYTES)


def extra_bindings(b: Builder, weights: Weights, zero: Tensor) -> int:
    """Those that a packed product needs for its zero points."""
    return (weights.zero is not None) + (b.known(zero) is None)
