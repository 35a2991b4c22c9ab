"""Reductions: the Reduce ops, the global pools, ArgMax and CumSum."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..compiler import layout
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Size, ceil_div, product
from ..compiler.layout import QUAD
from ..compiler.shader import Shader, quad_type
from ..compiler.spec import Context, Numbers, Spec
from ..compiler.target import Target
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT, INT32, INT64, INTEGERS, REALS
from . import bounds
from .elementwise import call, compare, divide, filled, gives_integers, is_nan, logic, multiply, negate, where
from .movement import positions, window
from .registry import normalize_axis, op, require

_ITEMS_PER_THREAD = 4


class _Slices(NamedTuple):
    slices: int  # threads that share a result
    threads: int = 256


@dataclass(frozen=True)
class _Columns(Spec[_Slices]):
    kind: str
    source: Tensor
    others: tuple[int, ...]  # the axes that stay, but for `along`
    reduced: tuple[int, ...]
    along: int

    package, template = "reduce", "reduce/columns.wgsl.jinja"
    sums_floats = True

    @property
    def sizes(self) -> dict[str, Size]:
        shape = self.source.shape
        count, rows = (product(shape[axis] for axis in group) for group in (self.reduced, self.others))
        return {"rows": rows, "quads": ceil_div(shape[self.along], QUAD), "count": count}

    def define(self, shader: Shader) -> Context:
        shader.function("source", self.source, Space(self.source.shape, self.others + self.reduced, (self.along,)))
        return {"kind": self.kind, "type": quad_type(self.source.dtype)}

    def key(self, sizes: Numbers) -> int:
        return sizes.bucket("count")

    def default(self, key: int, target: Target) -> _Slices:
        most = 64 if key <= 4096 else 256  # fewer keep neighbouring threads on neighbouring memory
        return _Slices(min(most, 1 << (max(key // _ITEMS_PER_THREAD, 1).bit_length() - 1)))

    def candidates(self, key: int, target: Target) -> list[_Slices]:
        return [_Slices(slices) for slices in (1, 4, 16, 64, 256) if slices <= key]

    def workgroups(self, sizes: Numbers, config: _Slices) -> int:
        return -(-sizes["rows"] * sizes["quads"] // (config.threads // config.slices))


def _per(b: Builder, total: Tensor, count: Size) -> Tensor:
    return divide(b, total, b.apply("lib.to_float", FLOAT, layout.integer(count)))


def row_mean(b: Builder, x: Tensor, axis: int) -> Tensor:
    return _per(b, b.reduce_rows("sum", x, axis), x.shape[axis])


def _reduce_columns(b: Builder, kind: str, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if len(axes) == x.rank:  # the kernel needs an axis to take quads along
        total = _reduce_columns(b, kind, b.reshape(x, (1, *x.shape)), [axis + 1 for axis in axes], keep)
        return b.reshape(total, total.shape[1:])
    source = b.make_inlinable(x, 3, steps=12)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    along = b.quad_axis(source)
    along = along if along in kept else kept[-1]
    assert along is not None
    spec = _Columns(kind, source, tuple(axis for axis in kept if axis != along), tuple(axes), along)
    dtype = x.dtype if x.dtype in INTEGERS else FLOAT
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)
    return b.anchor(dtype, shape, along if keep else kept.index(along), spec, b.bindings(source), kind == "max")


def _reversed(b: Builder, x: Tensor) -> Tensor:
    """In the opposite order. Unlike its negative, an integer's complement cannot overflow."""
    return b.apply("elementwise.complement", x.dtype, x) if x.dtype in INTEGERS else negate(b, x)


def _as_terms(b: Builder, x: Tensor, count: Size) -> Tensor:
    if x.dtype not in INTEGERS:
        return x
    return b.apply("elementwise.checked_term", x.dtype, b.make_inlinable(x, 1), layout.integer(count), checked=True)


def reduce(kind: str, b: Builder, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    chosen = sorted({normalize_axis(axis, x.rank) for axis in axes})
    count = product(x.shape[axis] for axis in chosen)
    require(chosen and count > 0, "there is nothing to reduce")
    if kind == "min":
        return _reversed(b, reduce("max", b, _reversed(b, x), axes, keep))
    source = multiply(b, x, x) if kind == "l2" else _as_terms(b, x, count) if kind == "sum" else x
    combine = "max" if kind == "max" else "sum"
    is_rows = chosen == [x.rank - 1] and x.dtype not in INTEGERS
    total = b.reduce_rows(combine, source, x.rank - 1) if is_rows else _reduce_columns(b, combine, source, chosen, keep)
    if kind == "mean":
        total = _per(b, total, count)
    elif kind == "l2":
        total = call(b, "square_root", total, exact=False)
    return b.reshape(total, x.shape[:-1]) if is_rows and not keep else total


def _reduce_op(
    kind: str, b: Builder, x: Tensor, listed: np.ndarray | None = None, *, axes: Sequence[int] = (), keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:  # fmt: skip
    axes = axes if listed is None else listed.reshape(-1).tolist()
    return reduce(kind, b, x, axes if axes or noop_with_empty_axes else range(x.rank), bool(keepdims))


def global_pool(kind: str, b: Builder, x: Tensor) -> Tensor:
    return reduce(kind, b, x, range(2, x.rank))


for _name, _kind, _types, _bound in (
    ("ReduceMean", "mean", REALS, bounds.summed),
    ("ReduceL2", "l2", REALS, bounds.summed),
    ("ReduceSum", "sum", REALS | INTEGERS, bounds.summed),
    ("ReduceMax", "max", REALS | INTEGERS, None),
    ("ReduceMin", "min", REALS | INTEGERS, None),
):
    op(
        _name, types=_types, known={1}, fuses=True, rows_apart=True, bound=_bound, exact_if=gives_integers,
        cpu_passes=2,
    )(functools.partial(_reduce_op, _kind))  # fmt: skip
for _name, _kind in (("GlobalAveragePool", "mean"), ("GlobalMaxPool", "max")):
    op(_name, rows_apart=True, bound=None if _kind == "max" else bounds.summed)(functools.partial(global_pool, _kind))


def _position_of(
    kind: str, b: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    """A NaN counts as the extreme."""
    axis, x = normalize_axis(axis, x.rank), b.make_cheap(x)
    if x.dtype in dtypes.BYTES:
        x = b.apply("elementwise.unchanged_integers", INT32, x)
    is_extreme = compare("equal", b, x, b.make_cheap(reduce(kind, b, x, [axis])))
    if x.dtype in REALS:
        is_extreme = logic("logical_or", b, is_extreme, is_nan(b, x))
    choice, never = ("max", -1) if select_last_index else ("min", 2**31 - 1)
    candidates = where(b, is_extreme, replace(positions(x.shape, axis), dtype=INT64), filled(never, INT64))
    return reduce(choice, b, candidates, [axis], bool(keepdims))


for _name, _kind in (("ArgMax", "max"), ("ArgMin", "min")):
    op(_name, types=REALS | INTEGERS | dtypes.BYTES, rows_apart=True)(functools.partial(_position_of, _kind))


@dataclass(frozen=True)
class _RunningSum(Spec[_Slices]):
    source: Tensor
    axis: int
    is_exclusive: bool

    package, template = "reduce", "reduce/running_sum.wgsl.jinja"
    sums_floats = True

    @property
    def sizes(self) -> dict[str, Size]:
        space = Space.along(self.source.shape, self.axis)
        return {"rows": space.rows, "quads": space.cols // QUAD}

    def define(self, shader: Shader) -> Context:
        shader.function("source", self.source, Space.along(self.source.shape, self.axis))
        return {"type": quad_type(self.source.dtype), "exclusive": self.is_exclusive}

    def key(self, sizes: Numbers) -> int:
        return sizes.bucket("quads", 64)

    def default(self, key: int, target: Target) -> _Slices:
        """Each thread adds up those before it, so about the square root of the length is best."""
        return _Slices(min(256, 1 << (key.bit_length() // 2)))

    def candidates(self, key: int, target: Target) -> list[_Slices]:
        return [_Slices(slices) for slices in (1, 16, 256)]

    def workgroups(self, sizes: Numbers, config: _Slices) -> int:
        return -(-sizes["rows"] // (config.threads // config.slices))


def _running_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    """onnxruntime adds one term at a time, and with equal terms its roundings all go one way."""
    return 8 + sample.x.shape[sample.others[0].item()] / 2, sample.on_magnitudes()


@op("CumSum", types=REALS | INTEGERS, known={1}, rows_apart=True, bound=_running_bound, exact_if=gives_integers)
def cumulative_sum(b: Builder, x: Tensor, along: np.ndarray, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    require(along.size == 1, "it has more than one axis")
    axis = normalize_axis(along.item(), x.rank)
    length = x.shape[axis]
    b.symbols.entangle(length)

    def in_order(values: Tensor) -> Tensor:
        return window(b, values, axis, length - 1, length, -1) if reverse else values

    source = b.make_inlinable(_as_terms(b, in_order(x), length), 3, steps=12)
    spec = _RunningSum(source, axis, bool(exclusive))
    return in_order(b.anchor(x.dtype if x.dtype in INTEGERS else FLOAT, x.shape, axis, spec, b.bindings(source)))
