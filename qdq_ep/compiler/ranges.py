"""The kernel that stores a float32 tensor can find its range on the way, which saves a pass over it."""

from typing import NamedTuple

import numpy as np

from ..dtypes import FLOAT
from .buffers import Buffer, Planned
from .dims import product, same
from .kernel import Kernel
from .target import Target
from .tensor import Tensor, View

PARTS = 256  # of a range, so that few atomic operations meet at one


class RangeParts(NamedTuple):
    """Where those of one tensor lie. Each is a pair of words, as in lib/extremes.wgsl.jinja."""

    buffer: Buffer
    first: int


def _stores_exactly(kernel: Kernel, view: View) -> bool:
    """Whether it stores the elements that the view shows, in any order, and no padding."""
    stored = kernel.destination
    if not (stored and stored.buffer is view.buffer and stored.dtype == view.dtype == FLOAT):
        return False
    repeats = any(same(stride, 0) and not same(size, 1) for size, stride in zip(view.shape, view.strides))
    return not repeats and same(kernel.elements, product(view.shape))


class Ranges:
    """Those of one trace. They share a table, since every run must first fill it with zeros."""

    def __init__(self, target: Target, kernels: list[Kernel]) -> None:
        self._target, self._kernels, self._parts = target, kernels, 0
        self._table = Planned(0, lambda parts: np.zeros((parts, 2), np.uint32).ravel(), (0,))

    def _can_widen(self, kernel: Kernel, view: View) -> bool:
        has_room = len(kernel.bindings) < self._target.storage_bindings
        return kernel.spec.can_widen_range and not kernel.widens_range and has_room and _stores_exactly(kernel, view)

    def of(self, tensor: Tensor) -> RangeParts | None:
        """None unless the kernels that have stored it can do so."""
        view = tensor.current
        if not (self._target.subgroup and isinstance(view, View) and view.is_plain):
            return None
        writers = [k for k in self._kernels if any(b.writable and b.buffer is view.buffer for b in k.bindings)]
        if not writers or not all(self._can_widen(kernel, view) for kernel in writers):
            return None
        found, self._parts = RangeParts(self._table, self._parts), self._parts + PARTS
        self._table.nbytes, self._table.arguments = 8 * self._parts, (self._parts,)
        for kernel in writers:
            kernel.widen_range(*found, PARTS)
        return found
