"""MatMulNBits for many rows: on the matrix units, with rows of 8 bits, or in float32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx_ir import DataType

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Size, product
from ..compiler.layout import QUAD
from ..compiler.schedule import tiles
from ..compiler.schedule.gemm import Gemm, GemmKey
from ..compiler.schedule.matrix_tiles import MatrixTile
from ..compiler.schedule.rows import FEW_ROWS
from ..compiler.schedule.tiles import Tile
from ..compiler.shader import Shader
from ..compiler.spec import Context, Numbers
from ..compiler.target import Target
from ..compiler.tensor import Tensor, View
from ..dtypes import FLOAT, FLOAT16
from . import bounds
from .block_weights import Blocking, BlockWeights, define_weights, unpack_last_axis
from .elementwise import absolute, divide, extreme, multiply, real
from .movement import transpose
from .quantize import narrow

_BYTE_RUN, _HALF_RUN = 32, 8
_HALF_ROOM = 15  # the exponent that scaled operands stay below, clear of both overflow and subnormals
_SLAB = 1024  # columns that a bound dequantizes at a time


def _may_round(accuracy_level: int, bits: int, has_float_zeros: bool) -> bool:
    """Only where onnxruntime's own CPU kernel does, since ours must be no less accurate."""
    return accuracy_level == 4 and bits > 2 and not has_float_zeros


@dataclass(frozen=True)
class _Floats(Gemm):
    left: Tensor
    weights: BlockWeights

    package, template = "matmul_n_bits", "matmul_n_bits/floats.wgsl.jinja"

    @property
    def _steps(self) -> int:
        return -(-self.weights.depth // QUAD)

    @property
    def sizes(self) -> dict[str, Size]:
        rows, quads = product(self.left.shape[:-1]), -(-self.weights.columns // QUAD)
        return {"batches": 1, "rows": rows, "quads": quads, "steps": self._steps}

    @property
    def operations(self) -> Size:
        return 2 * product(self.left.shape) * self.weights.columns

    def define(self, shader: Shader) -> Context:
        shader.by_row("left", self.left)
        return define_weights(shader, [self.weights], QUAD) | {"sum_rows": False}

    def key(self, sizes: Numbers) -> GemmKey:
        """A tile must suit the most rows of its bucket, since one row too many can add a wave."""
        return super().key(sizes)._replace(rows=sizes.bucket("rows", 64))

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_floats(*key._replace(rows=max(key.rows, 32)))


@dataclass(frozen=True)
class _Halves(_Floats):
    left: View
    is_exact: bool

    template = "matmul_n_bits/halves.wgsl.jinja"
    suits_matrix_units = True

    @property
    def _steps(self) -> int:
        return super()._steps * (1 + self.is_exact)

    def define(self, shader: Shader) -> Context:
        assert self.left.buffer
        rows = {
            "input": shader.bind(self.left.buffer, "vec4u"),
            "start": shader.row_start(self.left, self.left.rank - 1),
        }
        return define_weights(shader, [self.weights], _HALF_RUN) | rows | {"exact": self.is_exact, "sum_rows": False}

    def fills_matrices(self, key: GemmKey) -> bool:
        return True

    def candidates(self, key: GemmKey, target: Target) -> Iterator[Tile | MatrixTile]:
        return (tile for tile in super().candidates(key, target) if isinstance(tile, MatrixTile))


@dataclass(frozen=True)
class _Bytes(_Floats):
    """`left` only gives the shape."""

    codes: View
    largest: View

    template = "matmul_n_bits/bytes.wgsl.jinja"
    is_integer = sums_floats = True
    suits_matrix_units = False

    @property
    def _steps(self) -> int:
        return self.weights.depth // _BYTE_RUN

    def define(self, shader: Shader) -> Context:
        assert self.codes.buffer
        shader.by_row("largest", self.largest)
        rows = {"input": shader.bind(self.codes.buffer, "vec4u"), "sum_rows": False}
        return define_weights(shader, [self.weights], _BYTE_RUN) | rows

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_scaled_bytes(*key)

    def candidates(self, key: GemmKey, target: Target) -> Iterator[Tile | MatrixTile]:
        return (self._adapted(tile, key, target) for tile in tiles.SCALED_BYTE_TILES)

    def _adapted(self, tile: Tile, key: GemmKey, target: Target) -> Tile:
        """WGSL cannot select between structs, as a ragged end without a branch would need."""
        tile = super()._adapted(tile, key, target)
        return tile._replace(branchless=tile.branchless and key.steps % tile.depth == 0)


def _largest_of_rows(b: Builder, x: Tensor) -> Tensor:
    return b.reduce_rows("max", absolute(b, x), x.rank - 1)


def _as_bytes(b: Builder, x: Tensor, bits: int) -> tuple[View, View]:
    """Each run with a scale of its own, and in the order in which its weights become bytes."""
    runs = b.reshape(x, (*x.shape[:-1], x.shape[-1] // _BYTE_RUN, _BYTE_RUN))
    largest, outer, planes = b.store(_largest_of_rows(b, runs)), runs.shape[:-1], 8 // bits
    by_word = b.reshape(runs, (*outer, _BYTE_RUN // (QUAD * planes), QUAD, planes))
    by_plane = transpose(b, by_word, perm=(*range(runs.rank), runs.rank + 1, runs.rank))
    codes = b.apply("matmul_n_bits.to_bytes", DataType.INT8, by_plane, b.reshape(largest, (*outer, 1, 1, 1)))
    return b.store_dense(codes), largest


def _as_halves(b: Builder, x: Tensor) -> tuple[View, Tensor | None]:
    """Float32 rows are first divided by a factor, so that they fit."""
    factor = None
    if x.dtype != FLOAT16:
        scaled = multiply(b, _largest_of_rows(b, x), real(2.0**-_HALF_ROOM))
        factor = b.store(extreme("maximum", b, scaled, real(2.0**-126)))
        x = narrow(b, divide(b, x, factor), FLOAT16)
    view = b.store(x, range(x.rank))
    return view if layout.is_aligned(view, x.rank - 1, _HALF_RUN) else b.copy_aligned(view, x.rank - 1), factor


def _half_gain(scale: Known, bits: int) -> float:
    """The power of two that lifts the largest weight near the top of float16's range."""
    scales = np.abs(scale.read())
    codes = scales.view(f"u{scales.itemsize}")  # in the same order, and far quicker to compare than float16
    finite = codes * (codes < np.array(np.inf, scales.dtype).view(codes.dtype))
    _, exponent = math.frexp(finite.max().view(scales.dtype))
    return 2.0 ** min(max(_HALF_ROOM - bits - exponent, -120), 120)


def _on_matrix_units(b: Builder, left: Tensor, weights: BlockWeights, is_exact: bool) -> Tensor:
    rows, factor = b.once(_as_halves, left)
    gain = b.remember(_half_gain, b.known(weights.scale), weights.blocking.bits)
    spec = _Halves(rows, replace(weights, scale=multiply(b, weights.scale, real(gain))), is_exact)
    sums = multiply(b, _anchor(b, spec, 1), real(1 / gain))
    return multiply(b, sums, factor) if factor else sums


def _anchor(b: Builder, spec: _Floats, left_bindings: int) -> Tensor:
    shape = (*spec.left.shape[:-1], spec.weights.columns)
    return b.anchor(FLOAT, shape, len(shape) - 1, spec, left_bindings + spec.weights.bindings)


def tiled_product(b: Builder, left: Tensor, weights: BlockWeights, accuracy_level: int) -> Tensor:
    (depth, bits, block), left = weights.blocking, b.make_cheap(left)
    may_round = _may_round(accuracy_level, bits, weights.zeros == "float")
    has_units = b.target.matrix_shape(is_integer=False) and b.target.ieee_half
    is_half = left.dtype == weights.scale.dtype == FLOAT16 and weights.zeros != "float"
    if has_units and depth % _HALF_RUN == 0 and (may_round or is_half):
        return _on_matrix_units(b, left, weights, is_exact=not may_round)
    if may_round and depth % _BYTE_RUN == block % _BYTE_RUN == 0 and (bits < 8 or not weights.zero):
        return _anchor(b, _Bytes(left, weights, *b.once(_as_bytes, left, bits)), 2)
    return _anchor(b, _Floats(left, weights), b.bindings(left))


def _dequantized(sample: bounds.Sample, blocking: Blocking) -> Iterator[np.ndarray]:
    """[depth][column], some columns at a time."""
    (depth, bits, block), columns = blocking, sample.attributes["N"]
    given: list[Any] = [x if x is None else x.reshape(columns, -1) for x in [*sample.others, None][:3]]
    codes, scales, zeros = given
    for chosen in (slice(start, start + _SLAB) for start in range(0, columns, _SLAB)):
        zero = 2 ** (bits - 1) if zeros is None else unpack_last_axis(zeros[chosen], bits, blocking.blocks)[..., None]
        by_block = unpack_last_axis(codes[chosen], bits, blocking.blocks * block).reshape(-1, blocking.blocks, block)
        steps = by_block.astype(np.float32) - np.asarray(zero, np.float32)
        yield (steps * scales[chosen, :, None]).reshape(len(steps), -1)[:, :depth].T


def rounding_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    """Where rows may be rounded: what 8 bits do to these very values, and float16 at its worst."""
    given, x, (roundings, terms) = sample.attributes, sample.x, bounds.summed_unseen(sample)
    blocking = Blocking(given["K"], given.get("bits", 4), given["block_size"])
    zeros = [*sample.others, None][2]
    may_round = _may_round(given.get("accuracy_level", 0), blocking.bits, zeros is not None and zeros.dtype != np.uint8)
    if not may_round or x.size <= FEW_ROWS * blocking.depth:
        return roundings, terms
    moved, doubt = np.zeros_like(x), np.abs(x) * 2.0**-10
    if blocking.depth % _BYTE_RUN == 0:
        runs = x.reshape(-1, _BYTE_RUN)
        step = np.maximum(np.abs(runs).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
        off = np.rint(runs / step) - runs / step
        moved, doubt = (off * step).reshape(x.shape), doubt + (step * (np.abs(off) > 0.4999)).reshape(x.shape)
    errors = [np.abs(moved @ weights) + doubt @ np.abs(weights) for weights in _dequantized(sample, blocking)]
    return roundings, terms + np.concatenate(errors, -1) / (roundings * np.finfo(np.float32).eps)
