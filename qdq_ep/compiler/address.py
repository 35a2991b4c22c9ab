"""How a kernel finds an operand's elements from its own position."""

from typing import NamedTuple

from .dims import Shape, Size, hint, multiple_of, product, round_up, same
from .layout import QUAD, order_with_last
from .tensor import View


class Space(NamedTuple):
    """An iteration over `shape`. `row` counts through some axes and `col`, a quad at a time, through the others."""

    shape: Shape
    row_axes: tuple[int, ...]
    col_axes: tuple[int, ...]
    padded: bool = True  # whether the last axis is rounded up to whole quads

    @classmethod
    def along(cls, shape: Shape, axis: int) -> Space:
        return cls(shape, order_with_last(len(shape), axis)[:-1], (axis,))

    def extent(self, axis: int) -> Size:
        return round_up(self.shape[axis], QUAD) if self.padded and axis == self.col_axes[-1] else self.shape[axis]

    @property
    def rows(self) -> Size:
        return product(self.shape[axis] for axis in self.row_axes)

    @property
    def cols(self) -> Size:
        return product(map(self.extent, self.col_axes))


class Term(NamedTuple):
    """`counter / divisor % extent / block * stride`. The outermost term needs no modulus, and has no extent."""

    counter: str  # row or col
    divisor: Size
    extent: Size | None
    block: int
    stride: Size


class Address(NamedTuple):
    offset: Size
    terms: tuple[Term, ...]
    # vector: a quad is one aligned load. splat: its lanes share an element.
    # straddle: they span at most two elements. lanes: each has an address of its own.
    access: str


def _terms(index: str, axes: tuple[int, ...], space: Space, view: View) -> list[Term]:
    """Innermost first, with neighbouring axes merged wherever the view runs through both evenly."""
    runs: list[tuple[Size, int, Size]] = []
    for axis in reversed(axes):
        extent = space.extent(axis)
        if same(extent, 1):
            continue
        stride, block = view.strides[axis], view.block(axis)
        if runs and block == 1:
            inner, inner_block, inner_stride = runs[-1]
            if multiple_of(inner, inner_block) and same(stride, inner // inner_block * inner_stride):
                runs[-1] = (inner * extent, inner_block, inner_stride)
                continue
        runs.append((extent, block, stride))
    terms: list[Term] = []
    divisor: Size = 1
    for position, (extent, block, stride) in enumerate(runs, 1):
        terms.append(Term(index, divisor, None if position == len(runs) else extent, block, stride))
        divisor = divisor * extent
    return terms


def _access(view: View, rows: list[Term], cols: list[Term]) -> str:
    if not cols:
        return "splat"
    _, _, extent, block, stride = cols[0]
    whole_quads = extent is None or multiple_of(extent, QUAD)
    if whole_quads and (same(stride, 0) or block % QUAD == 0):
        return "splat"
    starts = [view.offset, *(term.stride for term in rows + cols[1:]), *(step for _, step in view.picks)]
    if whole_quads and same(stride, 1) and block == 1 and all(multiple_of(start, QUAD) for start in starts):
        return "vector"
    if same(stride, 0) and extent is not None and extent > QUAD:
        return "straddle"
    return "lanes"


def locate(view: View, space: Space) -> Address:
    """`view` must have the shape of the space."""
    rows, cols = _terms("row", space.row_axes, space, view), _terms("col", space.col_axes, space, view)
    terms = tuple(term for term in cols + rows if not same(term.stride, 0))
    return Address(view.offset, terms, _access(view, rows, cols))


def span(address: Address, first: int, last: int) -> tuple[int, int]:
    """The lowest and highest element read while `col` goes from `first` to `last`, in a space with no rows."""
    extremes = _extremes(address.terms, first, last)
    return hint(address.offset) + min(extremes), hint(address.offset) + max(extremes)


def _extremes(terms: tuple[Term, ...], first: int, last: int) -> list[int]:
    """Under the outermost term, a range is a ragged start, whole steps, and a ragged end."""
    if not terms:
        return [0]
    _, divisor, extent, block, stride = terms[-1]
    divisor = hint(divisor)
    start, stop = first // divisor, last // divisor
    steps = {start, min(start + 1, stop), max(stop - 1, start), stop}
    if extent is not None and (wrap := stop - stop % hint(extent)) > start:
        steps |= {wrap - 1, wrap, max(wrap - hint(extent), start)}  # the last wrap may be the ragged end
    return [
        (step if extent is None else step % hint(extent)) // block * hint(stride) + inner
        for step in steps
        for inner in _extremes(terms[:-1], max(first - step * divisor, 0), min(last - step * divisor, divisor - 1))
    ]
