"""Turns an expression that fits one kernel into dispatches."""

from collections.abc import Sequence

from ..errors import Declined
from . import layout
from .address import Space
from .dims import hint, pin, product
from .maps import emit_map, emit_rows
from .program import Dispatch, Limits
from .shader import Shader
from .tensor import Anchor, Buffer, RowReduction, Tensor, View, walk

_MAX_ELEMENTS = 2**31  # addresses are 32-bit
_PIECE_ALIGNMENT = 1024  # elements; pieces of a split map share no word
_MOST_PIECES = 256


class Emitter:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.status = Buffer(4)  # a kernel sets it to send the run to the CPU
        self.dispatches: list[Dispatch] = []
        self.oversize = False  # whether some buffer passes the adapter's limits

    def emit(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        """The kernel that computes `tensor` into `destination`, which is laid out in `order`."""
        tensor = tensor.current
        count = product(tensor.shape)
        if count <= 0:
            return
        self.oversize |= count >= _MAX_ELEMENTS
        parts = walk(tensor)
        anchor = next((part for part in parts if isinstance(part, Anchor)), None)
        reductions = [part for part in parts if isinstance(part, RowReduction)]
        if anchor is None and not reductions:
            self._write_map(tensor, destination, order)
            return
        shader = self.shader()
        if anchor:
            shader.result(tensor, destination, Space.along(tensor.shape, anchor.axis), {anchor: "value"})
            anchor.emit(shader)
        else:
            emit_rows(shader, tensor, destination, reductions)
        self.submit(shader)

    def _write_map(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        """A map whose buffers cannot be bound whole is halved until they can."""
        if not tensor.rank:
            destination = layout.broadcast(destination, (1,))
        space = Space(destination.shape, (), tuple(order or range(destination.rank)), padded=bool(order))
        shaders = [self.shader()]
        emit_map(shaders[0], tensor, destination, space, None)
        piece = count = hint(space.cols)
        while not all(shader.fits for shader in shaders) and piece > _PIECE_ALIGNMENT and len(shaders) <= _MOST_PIECES:
            for size in space.shape:
                pin(size)
            piece = -(-piece // (2 * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT
            shaders = []
            for start in range(0, count, piece):
                columns = range(start, min(start + piece, count))
                shaders.append(self.shader(columns))
                emit_map(shaders[-1], tensor, destination, space, columns)
        for shader in shaders:
            self.submit(shader)

    def shader(self, columns: range | None = None) -> Shader:
        return Shader(self.status, self.limits, columns)

    def submit(self, shader: Shader) -> None:
        assert shader.dispatch
        if len(shader.dispatch.bindings) > self.limits.storage_bindings:
            raise Declined(f"a kernel needs more than the adapter's {self.limits.storage_bindings} storage bindings")
        self.oversize |= not shader.fits
        self.dispatches.append(shader.dispatch)
