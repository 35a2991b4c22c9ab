"""Strided views: layouts, and the movements that need no copy."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from .buffers import Buffer, Constant, Planned, Temporary
from .constants import Known
from .dims import Dim, Shape, Size, ceil_div, multiple_of, product, quotient, round_up, same, same_shape
from .tensor import Tensor, View

QUAD = 4  # kernels work on four neighbouring elements at a time


def order_with_last(rank: int, axis: int) -> tuple[int, ...]:
    return (*(other for other in range(rank) if other != axis), axis)


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def nbytes(dtype: DataType, count: Size) -> Size:
    return ceil_div(count * dtypes.storage_bits(dtype), 8)


def allocate(dtype: DataType, shape: Shape, order: Sequence[int] | None = None) -> View:
    """New memory. With an order, its last axis is innermost and padded to whole quads; without, it is dense."""
    if not order:
        return View(dtype, shape, Temporary(nbytes(dtype, product(shape))), dense_strides(shape))
    extents = (*(shape[axis] for axis in order[:-1]), round_up(shape[order[-1]], QUAD))
    strides = dict(zip(order, dense_strides(extents)))
    return View(dtype, shape, Temporary(nbytes(dtype, product(extents))), tuple(strides[a] for a in range(len(shape))))


def deferred(
    dtype: DataType, shape: tuple[int, ...], read: Callable[[], np.ndarray], is_gathered: bool = False
) -> View:
    """A constant whose values are fetched each time that they are needed."""
    count = product(shape)
    buffer = Constant(nbytes(dtype, count), lambda: np.asarray(read(), order="C"), count == 1, is_gathered)
    return View(dtype, shape, buffer, dense_strides(shape))


def constant(value: np.ndarray | np.generic) -> View:
    array = np.asarray(value, order="C")
    return deferred(dtypes.of(array.dtype), array.shape, lambda: array)


def in_order(known: Known, order: tuple[int, ...]) -> View:
    """A constant laid out as `allocate` would lay it out."""
    view = allocate(known.dtype, known.shape, order)
    assert view.buffer

    def read() -> np.ndarray:
        array = known.read().transpose(order)
        padded = np.zeros((*array.shape[:-1], int(round_up(array.shape[-1], QUAD))), array.dtype)
        padded[..., : array.shape[-1]] = array
        return padded

    return replace(view, buffer=Constant(view.buffer.nbytes, read))


def _in_whole_quads(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.pad(array.reshape(-1).view(np.int32), (0, -array.size % QUAD)) for array in arrays])


def _side_by_side(buffer: Buffer | None, parts: Sequence[tuple[DataType, Shape]]) -> list[View]:
    views: list[View] = []
    offset: Size = 0
    for dtype, shape in parts:
        views.append(View(dtype, shape, buffer, dense_strides(shape), offset))
        offset = offset + round_up(product(shape), QUAD)
    return views


def constants(*arrays: np.ndarray) -> list[View]:
    """Arrays of 32-bit values in one buffer, so that together they take one binding."""
    parts = [(dtypes.of(array.dtype), array.shape) for array in arrays]
    return _side_by_side(constant(_in_whole_quads(arrays)).buffer, parts)


def planned(fill: Callable[..., Sequence[np.ndarray]], sizes: Shape, *tables: tuple[DataType, Size]) -> list[View]:
    """The same for the tables that `fill(*sizes)` gives, each of this type and length."""
    if not any(isinstance(size, Dim) for size in sizes):
        return constants(*fill(*sizes))
    words = sum(round_up(length, QUAD) for _, length in tables)
    buffer = Planned(4 * words, lambda *numbers: _in_whole_quads(fill(*numbers)), sizes)
    return _side_by_side(buffer, [(dtype, (length,)) for dtype, length in tables])


def coordinate(shape: Shape, axis: int, start: Size = 0, step: Size = 1) -> View:
    """`start + step * index` along one axis."""
    return View(dtypes.INT32, shape, None, tuple(step if a == axis else 0 for a in range(len(shape))), start)


def integer(value: Size) -> View:
    return View(dtypes.INT32, (), None, (), value)


def is_single(tensor: Tensor) -> bool:
    return all(same(size, 1) for size in tensor.shape)


def varying_axes(view: View) -> list[int]:
    return [a for a, size in enumerate(view.shape) if not same(size, 1) and not same(view.strides[a], 0)]


def is_dense(view: View) -> bool:
    expected = dense_strides(view.shape)
    return (
        view.is_plain
        and same(view.offset, 0)
        and all(same(size, 1) or same(stride, want) for size, stride, want in zip(view.shape, view.strides, expected))
    )


def is_aligned(view: View, axis: int, elements: int = QUAD) -> bool:
    """Whether every run along `axis` is contiguous and starts on a multiple of `elements`."""
    starts = [view.offset, *(view.strides[other] for other in varying_axes(view) if other != axis)]
    contiguous = same(view.strides[axis], 1) or same(view.shape[axis], 1)
    return view.is_plain and contiguous and all(multiple_of(start, elements) for start in starts)


def _select(view: View, shape: Shape, sources: Sequence[int | None]) -> View:
    """A view whose axes are the given axes of `view`; None repeats it along a new axis."""
    strides = tuple(0 if axis is None else view.strides[axis] for axis in sources)
    blocks = view.blocks and tuple(1 if axis is None else view.block(axis) for axis in sources)
    return replace(view, shape=shape, strides=strides, blocks=blocks)


def broadcast(view: View, shape: Shape) -> View:
    added = len(shape) - view.rank
    kept = (None if same(size, 1) and not same(shape[added + a], 1) else a for a, size in enumerate(view.shape))
    return _select(view, shape, [*[None] * added, *kept])


def transpose(view: View, permutation: Sequence[int]) -> View:
    return _select(view, tuple(view.shape[axis] for axis in permutation), permutation)


def with_new_axis(view: View, axis: int) -> View:
    return _select(view, (*view.shape[:axis], 1, *view.shape[axis:]), [*range(axis), None, *range(axis, view.rank)])


def splice(view: View, axis: int, shape: Shape) -> View:
    """Replace an axis by others, along which the view repeats its first entry."""
    sources = [*range(axis), *[None] * len(shape), *range(axis + 1, view.rank)]
    return _select(view, (*view.shape[:axis], *shape, *view.shape[axis + 1 :]), sources)


def window(view: View, axis: int, start: Size, size: Size, step: int = 1, overhangs: bool = False) -> View | None:
    """A slice, which reaches outside the view only if it says so."""
    if view.block(axis) > 1:
        return None
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = size, view.strides[axis] * step
    offset = view.offset + start * view.strides[axis]
    overhangs = view.overhangs or (overhangs and not same(strides[axis], 0))
    return replace(view, shape=tuple(shape), strides=tuple(strides), offset=offset, overhangs=overhangs)


def repeat(view: View, axis: int, times: int, size: Size, overhangs: bool = False) -> View:
    """Each entry of an axis so many times over, up to `size`."""
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    blocks = tuple(view.block(a) * (times if a == axis else 1) for a in range(view.rank))
    return replace(view, shape=shape, blocks=blocks, overhangs=view.overhangs or overhangs)


def merge_repeats(view: View, shape: Shape) -> View | None:
    """The reshape that merges an outer axis with the next, along which the view only repeats."""
    for axis, times in enumerate(view.shape[1:-1]):
        merged = (*view.shape[:axis], view.shape[axis] * times, *view.shape[axis + 2 :])
        if isinstance(times, int) and times > 1 and same(view.strides[axis + 1], 0) and same_shape(merged, shape):
            return repeat(splice(view, axis + 1, ()), axis, times, shape[axis])
    return None


def reshape(view: View, shape: Shape) -> View | None:
    if view.blocks:
        return None
    runs: list[tuple[Size, Size]] = []  # contiguous (size, stride), outermost first
    for size, stride in zip(view.shape, view.strides):
        if same(size, 1):
            continue
        outer = runs.pop()[0] if runs and same(runs[-1][1], stride * size) else 1
        runs.append((outer * size, stride))
    strides: list[Size] = []
    left, stride = runs.pop() if runs else (1, 1)
    for size in reversed(shape):
        if same(left, 1) and runs and not same(size, 1):
            left, stride = runs.pop()
        strides.append(stride)
        rest = quotient(left, size) if runs else left  # the outermost run takes whatever remains
        if rest is None:
            return None
        left, stride = rest, stride * size
    return None if runs else replace(view, shape=shape, strides=tuple(reversed(strides)))
