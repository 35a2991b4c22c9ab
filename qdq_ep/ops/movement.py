"""Ops that only rearrange elements. Most change how a later kernel addresses its operand, and cost no dispatch."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Dim, Shape, Size, ceil_div, lesser, multiple_of, product, same, same_shape
from ..compiler.layout import QUAD
from ..compiler.rearrange import broadcast_shape
from ..compiler.splitting import bindable_parts
from ..compiler.tensor import Joined, Tensor, View, is_cache, is_inlinable, walk
from ..dtypes import INT32, INT64, STORABLE
from ..graph.graph import Graph, attributes
from .elementwise import compare, filled, subtract, where
from .registry import Aliasing, normalize_axis, op, require

# The scale-only type has no encoding in kernels, so it cannot be written back.
MOVABLE = STORABLE - {ir.DataType.FLOAT8E8M0}
_WHOLE_BYTES = frozenset(dtype for dtype in MOVABLE if dtypes.storage_bits(dtype) >= 8)


def sizes(values: np.ndarray | Sequence[int]) -> list[Size]:
    return values.reshape(-1).tolist() if isinstance(values, np.ndarray) else list(values)


def _with(shape: Shape, axis: int, *replacement: Size) -> Shape:
    return (*shape[:axis], *replacement, *shape[axis + 1 :])


@op("Identity", types=MOVABLE, rows_apart=True, aliasing=Aliasing.REARRANGES)
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


@op("Reshape", types=MOVABLE, known={1}, rows_apart=True, sizing={1}, aliasing=Aliasing.REARRANGES)
def reshape(b: Builder, x: Tensor, target: np.ndarray, *, allowzero: int = 0) -> Tensor:
    shape = sizes(target)
    for axis, size in enumerate(shape):
        if not allowzero and size == 0:
            require(axis < x.rank, "its shape copies an axis that the input lacks")
            shape[axis] = x.shape[axis]
    unknown = [axis for axis, size in enumerate(shape) if size < 0]
    if unknown:
        rest = product(size for axis, size in enumerate(shape) if axis not in unknown)
        require(len(unknown) == 1 and shape[unknown[0]] == -1 and rest != 0, "its shape is ambiguous")
        shape[unknown[0]] = product(x.shape) // rest
    require(product(shape) == product(x.shape), "its shape does not hold its input")
    return b.reshape(x, tuple(shape))


@op("Flatten", types=MOVABLE, rows_apart=True, aliasing=Aliasing.REARRANGES)
def flatten(b: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is outside rank {x.rank}")
    return b.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@op("Squeeze", types=MOVABLE, known={1}, rows_apart=True, aliasing=Aliasing.REARRANGES)
def squeeze(b: Builder, x: Tensor, listed: np.ndarray | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = {normalize_axis(axis, x.rank) for axis in sizes(axes if listed is None else listed)}
    chosen = chosen or {axis for axis, size in enumerate(x.shape) if size == 1}
    require(all(x.shape[axis] == 1 for axis in chosen), "it removes an axis that is longer than 1")
    return b.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in chosen))


@op("Unsqueeze", types=MOVABLE, known={1}, rows_apart=True, aliasing=Aliasing.REARRANGES)
def unsqueeze(b: Builder, x: Tensor, listed: np.ndarray | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    added = sizes(axes if listed is None else listed)
    rank = x.rank + len(added)
    chosen, rest = {normalize_axis(axis, rank) for axis in added}, iter(x.shape)
    require(len(chosen) == len(added), "it names an axis twice")
    return b.reshape(x, tuple(1 if axis in chosen else next(rest) for axis in range(rank)))


@op("Transpose", types=MOVABLE, rows_apart=True, aliasing=Aliasing.REARRANGES)
def transpose(b: Builder, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    order = tuple(perm or reversed(range(x.rank)))
    require(sorted(order) == list(range(x.rank)), "perm is not a permutation of the axes")
    if not is_inlinable(x):
        x = b.make_cheap(x, order)  # the kernel writes it transposed, which often saves the next reshape a copy
    return b.move(x, tuple(x.shape[axis] for axis in order), lambda view: layout.transpose(view, order))


def expand(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    shape = broadcast_shape(x.shape, shape)
    x = b.with_static_ones(x, shape)
    return x if same_shape(x.shape, shape) else b.move(x, shape, lambda view: layout.broadcast(view, shape))


@op("Expand", types=MOVABLE, known={1}, rows_apart=True, sizing={1})
def expand_op(b: Builder, x: Tensor, shape: np.ndarray) -> Tensor:
    require(all(size >= 0 for size in sizes(shape)), "its shape is negative")
    return expand(b, x, tuple(sizes(shape)))


@op("ConstantOfShape", types={INT64}, known={0}, rows_apart=True, sizing={0})
def constant_of_shape(b: Builder, shape: np.ndarray, *, value: np.ndarray | None = None) -> Tensor:
    return expand_op(b, layout.constant(np.float32(0) if value is None else value.reshape(())), shape)


@op("Range", types=dtypes.INTEGERS, known={0, 1, 2})
def arange(b: Builder, start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, result_type: ir.DataType) -> Tensor:
    first, last, step = start.item(), limit.item(), int(delta.item())
    require(step and all(-(2**31) < n < 2**31 for n in (first, last, step)), "it does not count in 32 bits")
    count = max(ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step), 0)
    return replace(layout.coordinate((count,), 0, first, step), dtype=result_type)


def window(b: Builder, x: Tensor, axis: int, start: Size, size: Size, step: int = 1, overhangs: bool = False) -> Tensor:
    if same(start, 0) and same(size, x.shape[axis]) and step == 1:
        return x
    b.symbols.entangle(start, size, x.shape[axis])
    return b.move(x, _with(x.shape, axis, size), lambda view: layout.window(view, axis, start, size, step, overhangs))


def slice_bounds(length: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """The first index and the count, clamped as onnxruntime clamps them."""
    require(step, "its step is zero")
    runs_to_the_start = step < 0 and end in dtypes.OPEN_ENDS
    start, end = (bound + length if bound < 0 else bound for bound in (start, end))
    if step > 0:
        start, end = (lesser(length, max(0, bound)) for bound in (start, end))
        return start, max(ceil_div(end - start, step), 0)
    start, end = lesser(length - 1, max(0, start)), -1 if runs_to_the_start else lesser(length - 1, max(-1, end))
    return start, max(ceil_div(start - end, -step), 0)


@op("Slice", types=MOVABLE, known={1, 2, 3, 4}, since=10, rows_apart=True, aliasing=Aliasing.SELECTS)
def slice_op(
    b: Builder, x: Tensor, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray | None = None,
    steps: np.ndarray | None = None,
) -> Tensor:  # fmt: skip
    chosen = [normalize_axis(axis, x.rank) for axis in sizes(range(starts.size) if axes is None else axes)]
    strides = [1] * starts.size if steps is None else [int(step) for step in sizes(steps)]
    require(starts.size == ends.size == len(set(chosen)) == len(strides), "its bounds differ in length")
    for axis, start, end, step in zip(chosen, sizes(starts), sizes(ends), strides):
        first, count = slice_bounds(x.shape[axis], start, end, step)
        x = window(b, x, axis, first, count, 1 if same(count, 1) or abs(step) >= 2**31 else step)
    return x


@op("Split", types=MOVABLE, known={1}, rows_apart=True, aliasing=Aliasing.SELECTS)
def split_op(
    b: Builder, x: Tensor, listed: np.ndarray | None = None, *, axis: int = 0, split: Sequence[int] = (),
    num_outputs: int = 0, result_count: int,
) -> list[Tensor]:  # fmt: skip
    axis = normalize_axis(axis, x.rank)
    lengths = sizes(split if listed is None else listed)
    if not lengths:
        each = ceil_div(x.shape[axis], result_count)
        lengths = [*[each] * (result_count - 1), x.shape[axis] - each * (result_count - 1) if num_outputs else each]
    is_whole = len(lengths) == result_count and sum(lengths) == x.shape[axis] and min(lengths) >= 0
    require(is_whole, "its parts do not add up to its input")
    x = b.make_cheap(x)
    return [window(b, x, axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def positions(shape: Shape, axis: int, start: Size = 0) -> View:
    """`start` plus the index along one axis, to broadcast against `shape`."""
    return layout.coordinate(tuple(size if other == axis else 1 for other, size in enumerate(shape)), axis, start)


def is_before(b: Builder, shape: Shape, axis: int, limit: Size) -> Tensor:
    return compare("less", b, positions(shape, axis), layout.integer(limit))


def _grows_a_cache(node: ir.Node) -> dict[int, int]:
    return {0: 0} if len(node.inputs) == 2 and attributes(node).get("axis") in (2, -2) else {}


def _only_shuffles(b: Builder, parts: Sequence[Tensor]) -> bool:
    """Whether they are two pieces of one tensor, little changed, as where the halves of a head change places."""
    is_short = len(parts) == 2 and all(map(is_inlinable, parts)) and len(walk(*parts)) <= 3
    return is_short and dtypes.is_float(parts[0].dtype) and all(b.bindings(*p) == 1 for p in (parts, *zip(parts)))


@op("Concat", types=_WHOLE_BYTES, rows_apart=True, grows=_grows_a_cache)
def concat(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, parts[0].rank)
    others = _with(parts[0].shape, axis)
    require(
        all(p.rank == parts[0].rank and _with(p.shape, axis) == others for p in parts), "its inputs differ in shape"
    )
    b.symbols.entangle(*(part.shape[axis] for part in parts))
    shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    if is_cache(parts[0]) and len(shape) == 4 and isinstance(shape[2], Dim) and multiple_of(shape[3], QUAD):
        return b.grow(parts[0], parts[1], shape)
    parts = tuple(part for part in parts if not same(part.shape[axis], 0)) or parts[:1]
    if len(parts) == 1:
        return parts[0]
    along = next((found for found in map(b.quad_axis, parts) if found is not None), len(shape) - 1)
    shuffles = axis == len(shape) - 1 and _only_shuffles(b, parts)
    if not shuffles and (along != axis or all(multiple_of(part.shape[axis], QUAD) for part in parts[:-1])):
        return Joined(parts[0].dtype, shape, parts, axis, along, origin=b.origin)

    # Some word holds elements of two parts, or the result is better not stored. So one invocation reads both.
    def join(left: Tensor, right: Tensor) -> Tensor:
        left, right = (left, right) if shuffles else (b.make_cheap(left), b.make_cheap(right))
        boundary, total = left.shape[axis], left.shape[axis] + right.shape[axis]
        is_left = is_before(b, _with(shape, axis, total), axis, boundary)
        spread = (
            window(b, part, axis, start, total, overhangs=True) for part, start in ((left, 0), (right, -boundary))
        )
        return where(b, is_left, *spread)

    return functools.reduce(join, parts)


def pick(b: Builder, x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Gather with indices that are known to be in range."""
    b.symbols.entangle(x.shape[axis])
    x = b.make_inlinable(x, 3)
    shape = _with(x.shape, axis, *index.shape)
    index = b.reshape(b.make_inlinable(index, 2, steps=16), (*index.shape, *[1] * (x.rank - 1 - axis)))

    def movement(view: View) -> View:
        spliced, block = layout.splice(view, axis, shape[axis : len(shape) - (x.rank - 1 - axis)]), view.block(axis)
        if same(view.strides[axis], 0):
            return spliced
        chosen = b.apply("elementwise.block_index", INT32, index, literals=(str(block),)) if block > 1 else index
        return replace(spliced, picks=(*spliced.picks, (chosen, view.strides[axis])), origin=b.origin)

    return b.move(x, shape, movement)


def checked_index(b: Builder, indices: Tensor, length: Size) -> Tensor:
    """Counted from the start. One that is out of range sends the run to the CPU."""
    require(length > 0, "it gathers from nothing")
    index = b.make_inlinable(indices, 1)
    return b.apply("elementwise.checked_index", INT32, index, layout.integer(length), checked=True)


@op("Gather", types=MOVABLE, rows_apart=True, cpu_passes=4)
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    length = x.shape[axis]
    index = b.scalar(indices) if layout.is_single(indices) else None
    if index is not None:
        require(-length <= index < length, "its index is out of range")
        line = window(b, x, axis, index + length if index < 0 else index, 1)
        return b.reshape(line, _with(x.shape, axis, *indices.shape))
    checked, ((_, first), *others) = checked_index(b, indices, length), bindable_parts(b, x, axis)
    result = pick(b, first, b.store(checked) if others else checked, axis)
    for start, part in others:  # a load that strays from its part is clamped, and then discarded
        within = subtract(b, checked, layout.integer(start))
        is_earlier = compare("less", b, within, layout.integer(0))
        is_earlier = b.reshape(is_earlier, (*indices.shape, *[1] * (x.rank - 1 - axis)))
        result = where(b, is_earlier, result, pick(b, part, within, axis))
    return result


def rows_of(b: Builder, table: Tensor, ids: Tensor) -> Tensor:
    """A Gather that takes no negative index. One sends the run to the CPU, as one beyond the table does."""
    require(table.rank == 2, "its table is no matrix")
    beyond = replace(layout.integer(table.shape[0]), dtype=ids.dtype)
    return gather(b, table, where(b, compare("less", b, ids, filled(0, ids.dtype)), beyond, ids))


def _padded_indices(mode: Any, length: int, before: int, after: int) -> list[np.ndarray]:
    return [np.pad(np.arange(length, dtype=np.int32), (before, after), mode)]


def _check_pad(graph: Graph, node: ir.Node) -> None:
    require(attributes(node).get("mode", "constant") in ("constant", "reflect", "edge", "wrap"), "its mode is unknown")


@op("Pad", types=_WHOLE_BYTES, check=_check_pad, known={1, 3}, rows_apart=True)
def pad(
    b: Builder, x: Tensor, listed: np.ndarray | None = None, fill: Tensor | None = None, axes: np.ndarray | None = None,
    *, mode: str = "constant", pads: Sequence[int] = (), value: float = 0.0,
) -> Tensor:  # fmt: skip
    amounts = sizes(pads if listed is None else listed)
    chosen = [normalize_axis(axis, x.rank) for axis in sizes(range(x.rank) if axes is None else axes)]
    require(len(amounts) == 2 * len(chosen), "its pads do not match its axes")
    fill = b.reshape(fill, ()) if fill else layout.constant(np.array(value, x.dtype.numpy()))
    x, edges = b.make_cheap(x), []
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :]):
        if same(before, 0) and same(after, 0):
            continue
        length = x.shape[axis]
        require(length + min(before, 0) + min(after, 0) > 0, "it leaves nothing of its input")
        if mode == "constant":
            x = window(b, x, axis, -before, before + length + after, overhangs=max(before, after) > 0)
            edges += [(axis, before, True), (axis, before + length, False)]
            continue
        require(min(before, after) >= 0 and (mode == "edge" or max(before, after) < length), "it pads past its input")
        fill_indices = functools.partial(_padded_indices, mode)
        (index,) = layout.planned(fill_indices, (length, before, after), (INT32, before + length + after))
        x = pick(b, x, index, axis)
    for axis, limit, is_start in edges:
        if not same(limit, 0 if is_start else x.shape[axis]):
            x = where(b, is_before(b, x.shape, axis, limit), *((fill, x) if is_start else (x, fill)))
    return x


@op("DepthToSpace", types=MOVABLE, rows_apart=True)
def depth_to_space(b: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.rank == 4 and blocksize > 0 and x.shape[1] % blocksize**2 == 0, "its channels do not fill the blocks")
    batch, channels, height, width = x.shape[0], x.shape[1] // blocksize**2, *x.shape[2:]
    parts, order = (
        ((blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2))
        if mode == "DCR"
        else ((channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3))
    )
    blocks = transpose(b, b.reshape(x, (batch, *parts, height, width)), perm=order)
    return b.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


def has_symbols(values: np.ndarray) -> bool:
    return values.dtype == object and any(isinstance(value, Dim) for value in values.flat)
