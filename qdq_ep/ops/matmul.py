"""MatMul and Gemm: in int32 where both operands are 8-bit codes, else in float with any dequantizing inlined."""

from dataclasses import dataclass

import numpy as np

from .. import dtypes
from ..compiler import layout
from ..compiler.address import Space
from ..compiler.buffers import Constant, Temporary
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Dim, Shape, Size, ceil_div, multiple_of, product, round_up, same
from ..compiler.layout import QUAD
from ..compiler.rearrange import broadcast_shape
from ..compiler.schedule import tiles
from ..compiler.schedule.gemm import Gemm, GemmKey
from ..compiler.schedule.tiles import Tile
from ..compiler.shader import Shader
from ..compiler.spec import Context, Numbers, PerThread, Threads
from ..compiler.splitting import bindable_parts
from ..compiler.target import Target
from ..compiler.tensor import Dequantized, Tensor, View, walk
from ..dtypes import FLOAT, FLOAT16, INT32
from . import bounds, gemm
from .elementwise import add, multiply, real, subtract
from .gemm import Operand, Weights
from .movement import concat, expand, transpose, window
from .registry import CONTRIB, Work, op, require

_MANY_ROWS = 1024  # enough to pay for packing the matrix that they all meet


def _is_fixed_along(parameter: Tensor, axis: int) -> bool:
    """`axis` counts from the end."""
    view = parameter.current
    if parameter.rank < -axis or same(parameter.shape[axis], 1):
        return True
    return isinstance(view, View) and not view.picks and same(view.strides[axis], 0)


def _first_along(b: Builder, parameter: Tensor | None, axis: int) -> Tensor | None:
    """A parameter that only repeats along the depth, with size 1 there, so that it broadcasts against the result."""
    if parameter is None or parameter.rank < -axis or same(parameter.shape[axis], 1):
        return parameter
    view = parameter.current
    assert isinstance(view, View)
    return layout.splice(view, view.rank + axis, (1,))


def _result_shape(left: Tensor, right: Tensor) -> Shape:
    require(left.shape[-1] == right.shape[-2], "its operands differ in depth")
    require(left.shape[-1] > 0, "its operands have no depth")
    return (*broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])


def _pack(codes: Known, scale: Known | None, zero: Known | None, shape: tuple[int, ...], by_column: bool) -> Weights:
    scales, zeros = (parameter.read() if parameter else None for parameter in (scale, zero))
    return gemm.pack_weights(lambda: np.broadcast_to(codes.read(), shape).T[:, None, :], scales, zeros, by_column)


def _packed(b: Builder, right: Operand) -> Weights | None:
    """None unless it is one constant matrix of a fixed size, with at most a scale and zero point for each column."""
    shape = right.codes.shape
    is_fixed = len(shape) == 2 and all(isinstance(size, int) and size > 0 for size in shape)
    if not is_fixed or not all(b.is_constant(tensor) for tensor in (right.codes, *right.parameters)):
        return None
    codes, scale, zero = map(b.known, right)
    if codes and codes.buffer.is_gathered:
        return None
    return b.remember(_pack, codes, scale, zero, shape, gemm.packs_by_column(b))


def _by_weights(b: Builder, left: Operand, weights: Weights, shape: Shape, bias: Tensor | None) -> Tensor:
    axis = len(shape) - 1
    source = b.store_aligned(left.codes, axis)
    zero = layout.constant(np.int32(0))  # nothing is padded
    spec = gemm.PackedProduct(source, axis, shape, weights, zero)
    sums = b.anchor(INT32, shape, axis, spec, bindings=2 + gemm.extra_bindings(b, weights, zero))
    return gemm.real_values(b, sums, axis, left, weights, bias)


def _is_zero(x: Tensor) -> bool:
    return isinstance(x, View) and isinstance(x.buffer, Constant) and x.is_scalar_constant and not x.buffer.read().any()


def _define_zeros(shader: Shader, zeros: tuple[Tensor, ...], shape: Shape) -> Context:
    """One side's zero point needs the other side's sums, unless it is known to be zero."""
    for name, zero in zip(("left_zero", "right_zero"), zeros):
        shader.function(name, zero, Space.along(shape, len(shape) - 1))
    matter = [not _is_zero(zero) for zero in zeros] or [False, False]
    return {"sum_columns": matter[0], "sum_rows": matter[1]}


@dataclass(frozen=True)
class _Pack(PerThread):
    source: Tensor
    weights: Weights

    package, template = "matmul", "matmul/pack.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        return {"rows": self.weights.steps, "quads": self.weights.quads}

    def define(self, shader: Shader) -> Context:
        shader.by_row("source", self.source)
        return self.weights.bind(shader, writable=True) | {"depth": self.weights.depth}

    def default(self, key: tuple, target: Target) -> Threads:
        return Threads(128)


@dataclass(frozen=True)
class _FreshlyPackedProduct(gemm.PackedProduct):
    """Its weights' zero point is an expression, as they are."""

    right_zero: Tensor

    def define_zeros(self, shader: Shader) -> Context:
        return _define_zeros(shader, (self.zero, self.right_zero), self.shape)


def _by_packing(b: Builder, left: Tensor, right: Tensor, shape: Shape, zeros: tuple[Tensor, Tensor]) -> Tensor:
    """`left` has codes, and `right` is one matrix of signed ones, which a kernel packs on every run."""
    (depth, columns), (left_zero, right_zero) = map(int, right.shape), zeros
    buffer = Temporary(int(round_up(depth, gemm.STEP_BYTES) * round_up(columns, QUAD)))
    weights = Weights(buffer, 1, 1, depth, None, np.zeros(columns, np.int32), None, gemm.packs_by_column(b))
    b.launch(_Pack(right, weights))
    no_zero = layout.constant(np.int32(0))

    def times_weights(codes: Tensor, shape: Shape) -> Tensor:
        axis = len(shape) - 1
        spec = _FreshlyPackedProduct(b.store_aligned(codes, axis), axis, shape, weights, no_zero, right_zero)
        return b.anchor(INT32, shape, axis, spec, bindings=2 + b.bindings(right_zero))

    if _is_zero(left_zero):
        return times_weights(left, shape)
    # Every tile of rows would otherwise sum the columns again.
    column_sums = b.store(times_weights(layout.constant(np.ones((1, depth), np.int8)), (1, columns)))
    return subtract(b, times_weights(left, shape), multiply(b, column_sums, left_zero))


@dataclass(frozen=True)
class _ExpressionProduct(Gemm):
    """With `zeros`, the operands are signed codes and these are their zero points."""

    left: Tensor
    right: Tensor
    shape: Shape
    zeros: tuple[Tensor, ...]

    package, template = "matmul", "matmul/expressions.wgsl.jinja"

    @property
    def is_integer(self) -> bool:
        return bool(self.zeros)

    @property
    def suits_matrix_units(self) -> bool:
        return self.is_integer or self.left.dtype == self.right.dtype == FLOAT16

    @property
    def _step(self) -> int:
        return gemm.STEP_BYTES if self.zeros else QUAD

    @property
    def sizes(self) -> dict[str, Size]:
        *batch, rows, columns = self.shape
        # One matrix on the right: the batch is only more rows.
        batches, rows = (1, product(batch) * rows) if self.right.rank == 2 else (product(batch), rows)
        depth = self.left.shape[-1]
        counts = {"quads": ceil_div(columns, QUAD), "steps": ceil_div(depth, self._step)}
        return {"batches": batches, "rows": rows, "depth": depth, **counts}

    @property
    def operations(self) -> Size:
        return 2 * product(self.shape) * self.left.shape[-1]

    def define(self, shader: Shader) -> Context:
        for name, operand in (("left", self.left), ("right", self.right)):
            shader.by_row(name, operand)
        leader = next(part for part in walk(self.right) if isinstance(part, View))
        return _define_zeros(shader, self.zeros, self.shape) | {
            "ragged_depth": not multiple_of(self.left.shape[-1], self._step),
            "depth_major": leader.rank > 1 and same(leader.strides[-2], 1),
        }

    def key(self, sizes: Numbers) -> GemmKey:
        """A float tile must suit the most rows of its bucket, since one row too many can add a wave."""
        key = super().key(sizes)
        return key if self.is_integer or key.rows == 1 else key._replace(rows=sizes.bucket("rows", 128))

    def fills_matrices(self, key: GemmKey) -> bool:
        """With so little depth, packing the operands is most of the work."""
        return super().fills_matrices(key) and key.steps > 2

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_few_results(*key) or (tiles.for_codes if self.is_integer else tiles.for_floats)(*key)


def _by_expression(b: Builder, left: Tensor, right: Tensor, shape: Shape, zeros: tuple[Tensor, ...] = ()) -> Tensor:
    left = expand(b, left, (*shape[:-2], *left.shape[-2:]))
    right = right if right.rank == 2 else expand(b, right, (*shape[:-2], *right.shape[-2:]))
    spec = _ExpressionProduct(left, right, shape, zeros)
    return b.anchor(INT32 if zeros else FLOAT, shape, len(shape) - 1, spec, bindings=b.bindings(left, right, *zeros))


def _columns_of(b: Builder, x: Tensor | None, start: Size, part: Tensor) -> Tensor | None:
    """A parameter or a bias, for the part of the weights that starts there."""
    return window(b, x, x.rank - 1, start, part.shape[-1]) if x and x.rank and x.shape[-1] != 1 else x


def integer_product(b: Builder, left: Operand, right: Operand, bias: Tensor | None = None) -> Tensor | None:
    """Both operands have rank 2 or more. None if their parameters cannot be taken out of the sum."""
    if len(parts := bindable_parts(b, right.codes, right.codes.rank - 1)) == 1:
        return _integer_product(b, left, right, bias)
    results = []
    for start, codes in parts:
        scale, zero, own_bias = (_columns_of(b, x, start, codes) for x in (right.scale, right.zero, bias))
        if not (result := _integer_product(b, left, Operand(codes, scale, zero), own_bias)):
            return None
        results.append(result)
    return concat(b, *results, axis=-1)


def _integer_product(b: Builder, left: Operand, right: Operand, bias: Tensor | None) -> Tensor | None:
    if left.codes.dtype not in dtypes.BYTES or right.codes.dtype not in gemm.WEIGHT_TYPES:
        return None
    if not all(_is_fixed_along(p, axis) for operand, axis in ((left, -1), (right, -2)) for p in operand.parameters):
        return None
    shape = _result_shape(left.codes, right.codes)
    left, right = (
        Operand(operand.codes, _first_along(b, operand.scale, axis), _first_along(b, operand.zero, axis))
        for operand, axis in ((left, -1), (right, -2))
    )
    if weights := _packed(b, right):
        return _by_weights(b, left, weights, shape, bias)
    if left.scale and left.codes.shape[-1] * 255 * 255 >= 2**31:
        return None

    def signed(tensor: Tensor | None, operand: Operand) -> Tensor:
        return gemm.to_signed(b, tensor and b.make_inlinable(tensor, 1, steps=1), operand.codes.dtype)

    zeros = signed(left.zero, left), signed(right.zero, right)
    right_codes = expand(b, signed(right.codes, right), right.codes.shape)
    is_fixed = right_codes.rank == 2 and not any(isinstance(size, Dim) for size in right_codes.shape)
    if is_fixed and product(shape[:-1]) >= _MANY_ROWS:
        sums = _by_packing(b, left.codes, right_codes, shape, zeros)
    else:
        sums = _by_expression(b, expand(b, signed(left.codes, left), left.codes.shape), right_codes, shape, zeros)
    return gemm.rescale(b, sums, multiply(b, left.scale, right.scale), bias) if left.scale and right.scale else sums


def _product(b: Builder, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    operands = Operand.of(left), Operand.of(right)
    if operands[0] and operands[1] and (result := integer_product(b, operands[0], operands[1], bias)):
        return result
    shape = _result_shape(left, right)
    left = b.make_inlinable(left, 1 + isinstance(left, Dequantized))
    parts = [b.make_inlinable(part, 4) for _, part in bindable_parts(b, right, right.rank - 1)]
    results = [_by_expression(b, left, part, (*shape[:-1], part.shape[-1])) for part in parts]
    result = concat(b, *results, axis=-1) if results[1:] else results[0]
    return add(b, result, bias) if bias else result


def as_matrices(b: Builder, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    require(left.rank and right.rank, "an operand is a scalar")
    return b.reshape(left, (1,) * (left.rank == 1) + left.shape), b.reshape(
        right, right.shape + (1,) * (right.rank == 1)
    )


def without_added_axes(b: Builder, result: Tensor, left: Tensor, right: Tensor) -> Tensor:
    *batch, rows, columns = result.shape
    return b.reshape(result, (*batch, *[rows] * (left.rank > 1), *[columns] * (right.rank > 1)))


@op("MatMul", rows_apart=True, work=Work.MULTIPLIES, bound=bounds.summed)
def matmul(b: Builder, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return without_added_axes(b, _product(b, *as_matrices(b, left, right), bias), left, right)


@op("Gemm", rows_apart=True, work=Work.MULTIPLIES, bound=bounds.summed)
def general_matmul(
    b: Builder, left: Tensor, right: Tensor, bias: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    require(left.rank == right.rank == 2, "its operands are not matrices")
    left, right = (transpose(b, x) if flipped else x for x, flipped in ((left, transA), (right, transB)))
    shape = (left.shape[0], right.shape[1])
    require(not bias or broadcast_shape(shape, bias.shape) == shape, "its bias is larger than its result")
    if bias and beta != 1:
        bias = multiply(b, bias, real(beta)) if beta else None
    if alpha == 1:
        return _product(b, left, right, bias)
    scaled = multiply(b, _product(b, left, right), real(alpha))
    return add(b, scaled, bias) if bias else scaled


def _batch_first(b: Builder, x: Tensor, is_moved: int, is_transposed: int) -> Tensor:
    order = [*range(1, x.rank - 1), 0, x.rank - 1] if is_moved else list(range(x.rank))
    order[-2:] = order[-2:][:: -1 if is_transposed else 1]
    return x if order == sorted(order) else transpose(b, x, perm=order)


@op("FusedMatMul", domains=CONTRIB, rows_apart=True, work=Work.MULTIPLIES, bound=bounds.summed)
def fused_matmul(
    b: Builder, left: Tensor, right: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
    transBatchA: int = 0, transBatchB: int = 0,
) -> Tensor:  # fmt: skip
    require(not (transBatchA or transBatchB) or left.rank == right.rank > 2, "it transposes a batch that is not there")
    result = matmul(b, _batch_first(b, left, transBatchA, transA), _batch_first(b, right, transBatchB, transB))
    return result if alpha == 1 else multiply(b, result, real(alpha))
