"""Builds expressions, and decides where one kernel ends and the next begins."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from ..errors import Declined
from . import layout
from .address import Space
from .dims import Shape, Size, Symbols, hint, pin, product, same, same_shape
from .maps import emit_map, emit_rows
from .program import Dispatch, Limits
from .shader import Shader, is_scalar_constant, quad_element
from .tensor import Anchor, Apply, Buffer, Dequantized, Joined, RowReduction, Tensor, View, is_inlinable, walk

T = TypeVar("T")

_MAX_STEPS = 72  # in one kernel; bounds compile time and recursion
_MAX_ELEMENTS = 2**31  # addresses are 32-bit
_PIECE_ALIGNMENT = 1024  # elements; pieces of a split map share no word


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if same(size, 1) or same(size, known):
                continue
            if same(known, 1) or (known != size and known == 1):
                result[axis] = size
            elif known != size and size != 1:
                shown = " and ".join(str([hint(size) for size in shape]) for shape in shapes)
                raise Declined(f"shapes {shown} do not broadcast")
    return tuple(result)


def _bindings(parts: list[Tensor]) -> int:
    views = [part for part in parts if isinstance(part, View) and part.buffer and not is_scalar_constant(part)]
    buffers = {(view.buffer, quad_element(view.dtype)) for view in views}
    is_checked = any(isinstance(part, Apply) and part.checked for part in parts)
    return len(buffers) + is_checked + sum(part.bindings for part in parts if isinstance(part, Anchor))


class Builder:
    def __init__(
        self, limits: Limits, inputs: Mapping[str, np.ndarray], memory: dict[Hashable, Any] | None = None
    ) -> None:
        """`memory` outlives the trace, so that every program of an island shares its packed weights."""
        self.limits, self._inputs, self._memory = limits, inputs, {} if memory is None else memory
        self.symbols = Symbols()
        self.status = Buffer(4)
        self.dispatches: list[Dispatch] = []
        self.pinned: dict[str, np.ndarray] = {}  # inputs whose values shaped the program
        self.oversize = False  # whether some buffer passes the adapter's limits
        self.origin: Hashable = None
        self.opset = 0
        self._volatile: Hashable = self  # the latest node that read values which the next trace may find changed
        self._copies: dict[tuple[Tensor, int], View] = {}

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Work on the current node's constants, done once for all shapes."""
        if (self.origin, key) in self._memory:
            return self._memory[self.origin, key]
        result = make()
        if self._volatile is not self.origin:
            self._memory[self.origin, key] = result
        return result

    def known(self, tensor: Tensor | None, pin_inputs: bool = False) -> np.ndarray | None:
        """The values of a constant, with size 1 along the axes where it only repeats."""
        view = tensor and tensor.current
        if not isinstance(view, View) or not view.is_plain or view.buffer is None:
            return None
        data, name = view.buffer.data, view.buffer.input
        if data is None and name is not None and pin_inputs:
            data = self.pinned.setdefault(name, np.array(self._inputs[name], order="C"))
        if data is None:
            return None
        if name is not None or view.buffer.follows_shapes:
            self._volatile = self.origin
        flat = data.reshape(-1).view(view.dtype.numpy())
        if flat.size == 1:
            return flat.reshape([1] * view.rank)
        shape = [1 if same(stride, 0) else int(size) for size, stride in zip(view.shape, view.strides)]
        strides = [int(stride) * flat.itemsize for stride in view.strides]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), int(view.offset) * flat.itemsize, strides)

    def apply(
        self, function: str, dtype: DataType, *arguments: Tensor, kind: type[Apply] = Apply, spare_bindings: int = 0,
        **how: Any,
    ) -> Apply:  # fmt: skip
        shape = broadcast_shape(*(argument.shape for argument in arguments))
        operands = [self.with_static_ones(argument, shape) for argument in arguments]
        self._make_fusable(operands, shape, spare_bindings + how.get("checked", False))
        return kind(dtype, shape, function, tuple(operands), origin=self.origin, **how)

    def with_static_ones(self, tensor: Tensor, shape: Shape) -> Tensor:
        """Kernels broadcast only along static axes, so a symbolic axis that is 1 in this trace becomes one."""
        if same_shape(tensor.shape, shape):
            return tensor
        sizes = tuple(
            size if hint(size) == hint(full) else 1
            for size, full in zip(tensor.shape, shape[len(shape) - tensor.rank :])
        )
        return tensor if same_shape(sizes, tensor.shape) else self.reshape(tensor, sizes)

    def _make_fusable(self, operands: list[Tensor], shape: Shape, spare: int) -> None:
        """Store operands until one kernel can compute a function of the rest."""
        while not self._is_one_kernel(walk(*operands), shape, spare):
            lazy = [operand for operand in operands if not self.is_cheap(operand)]
            misfits = [operand for operand in lazy if not self._is_one_kernel(walk(operand), shape)]
            blocking = [operand for operand in lazy if not is_inlinable(operand)]
            if lazy:
                self.settle((misfits or blocking or sorted(lazy, key=lambda operand: len(walk(operand))))[-1])
            else:
                self.store(max(operands, key=lambda operand: len(walk(operand))))

    def _is_one_kernel(self, parts: list[Tensor], shape: Shape, spare: int = 0) -> bool:
        if len(parts) > _MAX_STEPS or _bindings(parts) + spare + 1 > self.limits.storage_bindings:
            return False
        if any(isinstance(part, Joined) for part in parts):
            return False
        anchors = [part for part in parts if isinstance(part, Anchor)]
        reductions = [part for part in parts if isinstance(part, RowReduction)]
        if anchors:
            return len(anchors) == 1 and not reductions and same_shape(anchors[0].shape, shape)
        return all(
            part.axis == reductions[0].axis
            and same_shape(part.source.shape, reductions[0].source.shape)
            and (same_shape(shape, part.shape) or same_shape(shape, part.source.shape))
            for part in reductions
        )

    def reduce_rows(self, kind: str, source: Tensor, axis: int) -> Tensor:
        self.symbols.entangle(source.shape[axis])
        shape = (*source.shape[:axis], 1, *source.shape[axis + 1 :])
        reduction = RowReduction(source.dtype, shape, kind, source, axis, origin=self.origin)
        if not self._is_one_kernel(walk(reduction), source.shape):
            self.settle(source)
        return reduction

    def anchor(
        self, dtype: DataType, shape: Shape, axis: int, emit: Callable[[Shader], None], bindings: int = 2,
        exact: bool = False,
    ) -> Anchor:  # fmt: skip
        return Anchor(dtype, shape, axis, emit, bindings, exact or dtype == dtypes.INT32, origin=self.origin)

    @staticmethod
    def bindings(*tensors: Tensor) -> int:
        """How many a kernel needs to inline these."""
        return _bindings(walk(*tensors))

    @staticmethod
    def is_cheap(tensor: Tensor) -> bool:
        """Whether reading it twice costs no more than storing it: a view, perhaps dequantized."""
        tensor = tensor.current
        parts = tensor.operands if isinstance(tensor, Dequantized) else (tensor,)
        return all(isinstance(part.current, View) and not part.current.operands for part in parts)

    def settle(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Make a tensor cheap. Quantized values are stored as their codes."""
        tensor = tensor.current
        if isinstance(tensor, Dequantized):
            for argument in tensor.arguments:
                self.settle(argument, order if argument.rank == tensor.rank else None)
            return tensor
        return tensor if self.is_cheap(tensor) else self.store(tensor, order)

    def operand(self, tensor: Tensor, bindings: int = 2, steps: int = 6) -> Tensor:
        """A tensor that a kernel can compute again and again, in so many steps and through so many bindings."""
        if not (is_inlinable(tensor) and len(walk(tensor)) <= steps and self.bindings(tensor) <= bindings):
            tensor = self.settle(tensor)
        return tensor.current if self.bindings(tensor) <= bindings else self.store(tensor)

    def quad_axis(self, tensor: Tensor) -> int | None:
        """The axis along which a kernel for this tensor best takes its quads; None for a flat walk."""
        parts = walk(tensor)
        for part in reversed(parts):
            if isinstance(part, Anchor | RowReduction | Joined):
                return part.quad_axis if isinstance(part, Joined) else part.axis
        views = [p for p in parts if isinstance(p, View) and p.buffer and p.rank == tensor.rank]
        leader = max(views, key=lambda view: len(layout.varying_axes(view)) + len(view.picks), default=None)
        if leader is None or layout.is_dense(leader):
            return None
        return next((axis for axis in reversed(layout.varying_axes(leader)) if same(leader.strides[axis], 1)), None)

    def store(self, tensor: Tensor, order: Sequence[int] | None = None) -> View:
        """Compute a tensor into memory, in `order` if its kernel allows."""
        tensor = tensor.current
        if isinstance(tensor, View) and tensor.is_plain:
            return tensor
        if dtypes.storage_bits(tensor.dtype) < 8:
            return self.dense(tensor)
        axis = self.quad_axis(tensor)
        if not order or (order[-1] != axis and not is_inlinable(tensor)):
            order = None if axis is None else layout.order_with_last(tensor.rank, axis)
        view = layout.allocate(tensor.dtype, tensor.shape, order)
        self.write(tensor, view, order)
        tensor.memory = view
        return view

    def aligned(self, tensor: Tensor, axis: int) -> View:
        """In memory, with whole quads along `axis`."""
        order = layout.order_with_last(tensor.rank, axis)
        view = self.store(tensor, order)
        if layout.is_aligned(view, axis):
            return view
        if (view, axis) not in self._copies:
            self._copies[view, axis] = layout.allocate(view.dtype, view.shape, order)
            self.write(view, self._copies[view, axis], order)
        return self._copies[view, axis]

    def dense(self, tensor: Tensor) -> View:
        """In memory as numpy would hold it."""
        tensor = tensor.current
        if not is_inlinable(tensor):
            if dtypes.storage_bits(tensor.dtype) < 8:
                for operand in tensor.operands:
                    self.settle(operand)
            else:
                self.settle(tensor) if not self._can_write_dense(tensor) else self.store(tensor)
                tensor = tensor.current
        if isinstance(tensor, View) and layout.is_dense(tensor):
            return tensor
        view = layout.allocate(tensor.dtype, tensor.shape)
        self.write(tensor, view, None)
        if not isinstance(tensor, View) or not tensor.is_plain:
            tensor.memory = view
        return view

    def _can_write_dense(self, tensor: Tensor) -> bool:
        axis = self.quad_axis(tensor)
        order = None if axis is None else layout.order_with_last(tensor.rank, axis)
        return layout.is_dense(layout.allocate(tensor.dtype, tensor.shape, order))

    def write(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        """Emit the kernels that compute `tensor` into `destination`, which is laid out in `order`."""
        tensor = tensor.current
        count = product(tensor.shape)
        if count <= 0:
            return
        self.oversize |= count >= _MAX_ELEMENTS
        if isinstance(tensor, Joined):
            assert order
            self._write_parts(tensor, destination, order)
            return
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

    def _write_parts(self, joined: Joined, destination: View, order: Sequence[int]) -> None:
        start: Size = 0
        for part in joined.parts:
            if isinstance(part.current, Joined) or (not is_inlinable(part) and self.quad_axis(part) != order[-1]):
                part = self.settle(part)
            place = layout.window(destination, joined.axis, start, part.shape[joined.axis])
            assert place
            self.write(part, replace(place, shape=part.shape), order)
            start = start + part.shape[joined.axis]

    def _write_map(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        if not tensor.rank:
            destination = layout.broadcast(destination, (1,))
        space = Space(destination.shape, (), tuple(order or range(destination.rank)), padded=bool(order))
        shaders = [self.shader()]
        emit_map(shaders[0], tensor, destination, space, None)
        piece = count = hint(space.cols)
        while not all(shader.fits for shader in shaders) and piece > _PIECE_ALIGNMENT and len(shaders) <= 256:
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

    def move(self, tensor: Tensor, shape: Shape, movement: Callable[[View], View | None]) -> Tensor:
        """Rearrange a tensor by rearranging the views that it reads. It is copied only where that fails."""
        if not is_inlinable(tensor):
            tensor = self.settle(tensor)
        moved = _push(tensor, shape, movement)
        if moved is None and isinstance(tensor.current, Dequantized):
            codes, *parameters = tensor.current.operands
            if all(map(layout.is_single, parameters)):
                return replace(tensor.current, shape=shape, arguments=(self.move(codes, shape, movement), *parameters))
        moved = moved or movement(self.dense(tensor))
        assert moved
        return moved

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if same_shape(tensor.shape, shape):
            return tensor
        return self.move(tensor, shape, lambda view: layout.reshape(view, shape))


def _push(root: Tensor, shape: Shape, movement: Callable[[View], View | None]) -> Tensor | None:
    moved: dict[Tensor, Tensor] = {}
    for part in walk(root):
        operands = tuple(moved[operand.current] for operand in part.operands)
        if layout.is_single(part) and part is not root.current and part.rank <= len(shape):
            moved[part] = part
        elif isinstance(part, View):
            picks = tuple((index, stride) for index, (_, stride) in zip(operands, part.picks))
            view = movement(replace(layout.broadcast(part, root.shape), picks=picks))
            if view is None:
                return None
            moved[part] = view
        else:
            assert isinstance(part, Apply)
            moved[part] = replace(part, shape=shape, arguments=operands)
    return moved[root.current]
