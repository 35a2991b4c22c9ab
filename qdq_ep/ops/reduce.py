"""Reductions: the Reduce ops and the global pools."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler import layout
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Size, ceil_div, product
from ..compiler.layout import QUAD
from ..compiler.shader import Shader
from ..compiler.spec import Context, Numbers, Spec
from ..compiler.target import Target
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT
from . import bounds
from .elementwise import call, divide, multiply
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

    @property
    def sizes(self) -> dict[str, Size]:
        shape = self.source.shape
        count, rows = (product(shape[axis] for axis in group) for group in (self.reduced, self.others))
        return {"rows": rows, "quads": ceil_div(shape[self.along], QUAD), "count": count}

    def define(self, shader: Shader) -> Context:
        shader.function("source", self.source, Space(self.source.shape, self.others + self.reduced, (self.along,)))
        return {"kind": self.kind, "type": "vec4f"}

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
    source = b.make_inlinable(x)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    along = b.quad_axis(source)
    along = along if along in kept else kept[-1]
    assert along is not None
    spec = _Columns(kind, source, tuple(axis for axis in kept if axis != along), tuple(axes), along)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)
    return b.anchor(FLOAT, shape, along if keep else kept.index(along), spec, exact=kind == "max")


def reduce(kind: str, b: Builder, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    chosen = sorted({normalize_axis(axis, x.rank) for axis in axes})
    count = product(x.shape[axis] for axis in chosen)
    require(chosen and count > 0, "there is nothing to reduce")
    source = multiply(b, x, x) if kind == "l2" else x
    combine = "max" if kind == "max" else "sum"
    is_rows = chosen == [x.rank - 1]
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


for _name, _kind in (("ReduceMean", "mean"), ("ReduceSum", "sum"), ("ReduceMax", "max"), ("ReduceL2", "l2")):
    _bound = None if _kind == "max" else bounds.summed
    op(_name, known={1}, fuses=True, rows_apart=True, bound=_bound, cpu_passes=2)(functools.partial(_reduce_op, _kind))
for _name, _kind in (("GlobalAveragePool", "mean"), ("GlobalMaxPool", "max")):
    op(_name, rows_apart=True, bound=None if _kind == "max" else bounds.summed)(functools.partial(global_pool, _kind))
