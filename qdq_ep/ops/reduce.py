"""Reductions: the Reduce ops and the global pools."""

import functools
from collections.abc import Sequence

import numpy as np

from ..compiler import layout, library
from ..compiler.address import Space
from ..compiler.builder import Builder
from ..compiler.dims import Size, bucket, ceil_div, product
from ..compiler.layout import QUAD
from ..compiler.maps import THREADS
from ..compiler.shader import Shader
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT
from .elementwise import call, divide, multiply
from .registry import normalize_axis, op, require

_ITEMS_PER_THREAD = 4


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
    others = [axis for axis in kept if axis != along]
    count, rows = (product(x.shape[axis] for axis in group) for group in (axes, others))
    quads = ceil_div(x.shape[along], QUAD)
    most_slices = 64 if bucket(count) <= 4096 else THREADS  # fewer keep neighbouring threads on neighbouring memory
    slices = min(most_slices, 1 << (max(bucket(count) // _ITEMS_PER_THREAD, 1).bit_length() - 1))

    def emit(shader: Shader) -> None:
        shader.function("source", source, Space(x.shape, (*others, *axes), (along,)))
        shader.launch(
            library.choose("reduce", rows=False),
            ceil_div(rows * quads, THREADS // slices),
            {"rows": rows, "quads": quads, "count": count},
            kind=kind,
            type="vec4f",
            threads=THREADS,
            slices=slices,
        )

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)
    return b.anchor(FLOAT, shape, along if keep else kept.index(along), emit, exact=kind == "max")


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
    op(_name, known={1}, fuses=True, rows_apart=True)(functools.partial(_reduce_op, _kind))
for _name, _kind in (("GlobalAveragePool", "mean"), ("GlobalMaxPool", "max")):
    op(_name, rows_apart=True)(functools.partial(global_pool, _kind))
