"""Ops that choose each element by its position, or by indices of their own."""

from dataclasses import replace

import numpy as np

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size, same
from ..compiler.tensor import Tensor
from .elementwise import compare, filled, where
from .movement import MOVABLE, checked_index, expand, positions, sizes, window
from .registry import normalize_axis, op, require


@op("Tile", types=MOVABLE, known={1}, rows_apart=True, sizing={1})
def tile(b: Builder, x: Tensor, repeats: np.ndarray) -> Tensor:
    counts = sizes(repeats)
    require(len(counts) == x.rank and all(count >= 0 for count in counts), "it has no count for each axis")
    pairs = list(zip(counts, x.shape))
    b.symbols.entangle(*(n for pair in pairs if not any(same(n, 1) for n in pair) for n in pair))
    spaced = b.reshape(x, tuple(n for size in x.shape for n in (1, size)))
    copies = expand(b, spaced, tuple(n for pair in pairs for n in pair))
    return b.reshape(copies, tuple(count * size for count, size in pairs))


def is_at_most(b: Builder, shape: Shape, diagonal: Size, or_beyond: bool = False) -> Tensor:
    """Of matrices of this shape, where the column is at most the row plus `diagonal`; or at least that."""
    b.symbols.entangle(diagonal, *shape[-2:])
    rows, columns = positions(shape[-2:], 0, diagonal), positions(shape[-2:], 1)
    return compare("greater_or_equal" if or_beyond else "less_or_equal", b, columns, rows)


@op("Trilu", types=MOVABLE, known={1}, fuses=True, rows_apart=True)
def triangle(b: Builder, x: Tensor, diagonal: np.ndarray | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2 and (diagonal is None or diagonal.size == 1), "it needs matrices, and one diagonal")
    offset = 0 if diagonal is None else max(-(2**30), min(diagonal.item(), 2**30))
    return where(b, is_at_most(b, x.shape, offset, bool(upper)), x, filled(0, x.dtype))


@op("GatherElements", types=MOVABLE, cpu_passes=4)
def gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    others = [other for other in range(x.rank) if other != axis]
    fits = indices.rank == x.rank and all(indices.shape[other] <= x.shape[other] for other in others)
    require(fits, "its indices do not fit its input")
    b.symbols.entangle(x.shape[axis])
    view = b.store(x)
    picks = ((checked_index(b, indices, x.shape[axis]), view.strides[axis]),)
    return replace(layout.splice(view, axis, (1,)), shape=indices.shape, picks=picks, origin=b.origin)


@op("GatherND", types=MOVABLE, cpu_passes=4)
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(0 <= batch_dims < indices.rank, "batch_dims is out of range")
    *outer, count = indices.shape
    picked = range(batch_dims, batch_dims + int(count))
    fits = 0 < len(picked) <= x.rank - batch_dims and x.shape[:batch_dims] == indices.shape[:batch_dims]
    require(fits, "its indices do not fit its input")
    view, indices, inner = b.store(x), b.store(indices), x.shape[picked.stop :]
    picks = []
    for place, axis in enumerate(picked):
        index = b.reshape(window(b, indices, len(outer), place, 1), (*outer, *[1] * len(inner)))
        picks.append((checked_index(b, index, x.shape[axis]), view.strides[axis]))
    strides = (*view.strides[:batch_dims], *[0] * (len(outer) - batch_dims), *view.strides[picked.stop :])
    return replace(view, shape=(*outer, *inner), strides=strides, picks=tuple(picks), origin=b.origin)
