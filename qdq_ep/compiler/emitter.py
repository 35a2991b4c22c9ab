"""Turns an expression that fits one kernel into that kernel."""

import contextlib
from collections.abc import Iterator, Sequence

from ..errors import Cause, Declined
from . import layout
from .address import Space
from .dims import Dim, hint, pin, product
from .kernel import Kernel
from .schedule.map import Map
from .schedule.rows import Rows
from .shader import Shader
from .spec import Anchor, Condition, Spec, joint_specs
from .target import Target
from .tensor import RowReduction, Tensor, View, walk

_MAX_ELEMENTS = 2**31  # addresses are 32-bit
_PIECE_ALIGNMENT = 1024  # elements; pieces of a split map share no word
_MOST_PIECES = 256


class Emitter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.kernels: list[Kernel] = []
        self.oversize = False  # whether some buffer passes the adapter's limits
        self._conditions: tuple[Condition, ...] = ()

    @staticmethod
    def may_hold(condition: Condition | None) -> bool:
        return condition is None or isinstance(condition.amount, Dim) or condition.holds(condition.amount)

    @contextlib.contextmanager
    def only_if(self, condition: Condition | None) -> Iterator[None]:
        """Kernels that are emitted meanwhile run only in the plans that meet it."""
        outer = self._conditions
        self._conditions = (*outer, condition) if condition else outer
        try:
            yield
        finally:
            self._conditions = outer

    def launch(self, spec: Spec, condition: Condition | None = None) -> None:
        """A kernel with no epilogue: its spec defines what it writes."""
        if self.may_hold(condition):
            with self.only_if(condition):
                self._add(Kernel(spec, Shader(self.target), self._conditions))

    def emit(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        """The kernel that computes `tensor` into `destination`, which is laid out in `order`."""
        tensor = tensor.current
        count = product(tensor.shape)
        if count <= 0:
            return
        self.oversize |= count >= _MAX_ELEMENTS
        parts = walk(tensor)
        if anchors := [part for part in parts if isinstance(part, Anchor)]:
            given: dict[Tensor, str] = dict(zip(anchors, ("value", "second_value")))
            for spec, condition in joint_specs(anchors) or ():
                shader = Shader(self.target)
                shader.result(tensor, destination, Space.along(tensor.shape, anchors[0].axis), given)
                with self.only_if(condition):
                    self._add(Kernel(spec, shader, self._conditions))
        elif reductions := [part for part in parts if isinstance(part, RowReduction)]:
            self.launch(Rows(tensor, destination, reductions))
        else:
            self._emit_map(tensor, destination, order)

    def _emit_map(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        """A map whose buffers cannot be bound whole is halved until they can."""
        if not tensor.rank:
            destination = layout.broadcast(destination, (1,))
        space = Space(destination.shape, (), tuple(order or range(destination.rank)), padded=bool(order))

        def kernel_for(columns: range | None) -> Kernel:
            shader = Shader(self.target, columns)
            return Kernel(Map.of(shader, tensor, destination, space), shader, self._conditions)

        kernels = [kernel_for(None)]
        piece = count = hint(space.cols)
        while not all(kernel.fits for kernel in kernels) and piece > _PIECE_ALIGNMENT and len(kernels) <= _MOST_PIECES:
            for size in space.shape:
                pin(size)
            piece = -(-piece // (2 * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT
            kernels = [kernel_for(range(start, min(start + piece, count))) for start in range(0, count, piece)]
        for kernel in kernels:
            self._add(kernel)

    def _add(self, kernel: Kernel) -> None:
        if len(kernel.bindings) > (most := self.target.storage_bindings):
            raise Declined(f"a kernel needs more than the adapter's {most} storage bindings", Cause.TOO_LARGE)
        self.oversize |= not kernel.fits
        self.kernels.append(kernel)
