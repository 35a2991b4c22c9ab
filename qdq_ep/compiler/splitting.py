"""Cuts an expression whose weights the adapter cannot bind whole."""

import functools
from dataclasses import replace

import numpy as np

from . import layout
from .buffers import Constant
from .builder import Builder
from .constants import Known
from .dims import Size, same
from .layout import QUAD
from .rearrange import push_down
from .tensor import Tensor, View, is_inlinable, walk

_FILL = 7 / 8  # of a binding; packing may pad a part


def _by_itself(known: Known) -> View:
    """In the order that it had, so that a table and the product that is tied to it still share their bytes."""
    order = sorted(range(len(known.shape)), key=lambda axis: -known.strides[axis])
    shape = tuple(known.shape[axis] for axis in order)
    view = layout.deferred(known.dtype, shape, lambda: known.read().transpose(order), known.buffer.is_gathered)
    return layout.transpose(view, np.argsort(order).tolist())


def _part(b: Builder, axis: int, start: int, size: int, view: View) -> View | None:
    part = layout.window(view, axis, start, size)
    if not part or not view.buffer or view.buffer.nbytes <= b.target.binding_bytes or not (known := b.known(part)):
        return part
    return replace(layout.broadcast(b.remember(_by_itself, known), part.shape), origin=view.origin)


def bindable_parts(b: Builder, x: Tensor, axis: int) -> list[tuple[Size, Tensor]]:
    """Windows along an axis, each with its start. There is only one where that will do, or where no more would."""
    views = (part for part in walk(x) if isinstance(part, View) and isinstance(part.buffer, Constant))
    largest = max((int(view.buffer.nbytes) for view in views if view.buffer), default=0)
    if largest <= b.target.binding_bytes or not is_inlinable(x) or same(x.shape[axis], 1):
        return [(0, x)]
    length = int(x.shape[axis])
    step = int(length * _FILL * b.target.binding_bytes / largest) // QUAD * QUAD
    parts: list[tuple[Size, Tensor]] = []
    for start in range(0, length, step) if step else ():
        size = min(step, length - start)
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        if not (part := push_down(x, shape, functools.partial(_part, b, axis, start, size))):
            return [(0, x)]
        parts.append((start, part))
    return parts or [(0, x)]
