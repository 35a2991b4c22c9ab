"""Builds expressions, and decides where one kernel ends and the next begins."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from . import layout
from .buffers import BY_POSITION, Buffer, Constant, Input
from .constants import Known, Memo, Memory
from .dims import Dim, Shape, Size, Symbols, hint, same, same_shape
from .emitter import Emitter
from .ranges import Ranges
from .rearrange import broadcast_shape, push_down
from .shader import quad_element
from .spec import Anchor, Condition, Spec, joint_specs
from .target import Target
from .tensor import Apply, Dequantized, Joined, RowReduction, Tensor, View, is_inlinable, walk

_MAX_STEPS = 72  # in one kernel; bounds compile time and recursion


def _bindings(parts: list[Tensor]) -> int:
    parts = parts + walk(*(x for part in parts if isinstance(part, Anchor) for x in part.inlined))
    views = [part for part in parts if isinstance(part, View) and part.buffer and not part.is_scalar_constant]
    buffers = {(view.buffer, quad_element(view.dtype)) for view in views}
    is_checked = any(isinstance(part, Apply) and part.checked for part in parts)
    return len(buffers) + is_checked + sum(part.bindings for part in parts if isinstance(part, Anchor))


class Builder(Emitter):
    def __init__(self, target: Target, inputs: Mapping[str, np.ndarray], memory: Memory) -> None:
        super().__init__(target)
        self._inputs, self._memo = inputs, Memo(memory)
        self.symbols, self.ranges = Symbols(), Ranges(target, self.kernels)
        self.pinned: dict[str, np.ndarray] = {}  # inputs whose values shaped the program
        self.grown: dict[Tensor, str | None] = {}  # caches, each with the input that its memory must start with
        self.origin: Hashable = None
        self.opset = 0
        self._copies: dict[tuple[Tensor, int], View] = {}
        self._made: dict[Hashable, Any] = {}

    def remember[T](self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(*arguments)`, reused if an earlier trace had equal arguments here. Pass tensors as `Known`."""
        return self._memo.call(self.origin, function, arguments)

    def once[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(self, *arguments)`, shared by the nodes of this trace that ask with the same tensors and sizes."""
        key = function, *(repr(x) if isinstance(x, Dim) else x for x in arguments)
        if key not in self._made:
            self._made[key] = function(self, *arguments)
        return self._made[key]

    @staticmethod
    def is_constant(tensor: Tensor | None) -> bool:
        view = tensor and tensor.current
        return isinstance(view, View) and view.is_plain and isinstance(view.buffer, Constant)

    def known(self, tensor: Tensor | None, pin_inputs: bool = False) -> Known | None:
        """A constant, which ties the program to the part that it shows; with `pin_inputs`, an input's values too."""
        view = tensor and tensor.current
        if not isinstance(view, View) or not view.is_plain or view.buffer is None:
            return None
        buffer: Buffer | None = view.buffer
        if pin_inputs and isinstance(buffer, Input) and not buffer.by_position:
            array = self.pinned.setdefault(buffer.name, np.array(self._inputs[buffer.name], order="C"))
            buffer = layout.constant(array).buffer
        if not isinstance(buffer, Constant):
            return None
        if buffer.is_scalar:
            return Known(buffer, view.dtype, (1,) * view.rank, (0,) * view.rank, 0)
        shape = tuple(1 if same(stride, 0) else int(size) for size, stride in zip(view.shape, view.strides))
        return Known(buffer, view.dtype, shape, tuple(map(int, view.strides)), int(view.offset))

    def scalar(self, tensor: Tensor | None) -> Any:
        """The number that a constant has everywhere; None for any other tensor."""
        view = tensor and tensor.current
        known = self.known(view) if isinstance(view, View) and not layout.varying_axes(view) else None
        return known and known.read().item()

    def apply(
        self, function: str, dtype: DataType, *arguments: Tensor, kind: type[Apply] = Apply, spare_bindings: int = 0,
        **how: Any,
    ) -> Apply:  # fmt: skip
        shapes = [argument.shape for argument in arguments]
        if any(isinstance(size, Dim) for shape in shapes[1:] for size in shape):
            # Equal sizes may be spelled differently. An epilogue must keep the spelling of its kernel.
            shapes = [argument.shape for argument in sorted(arguments, key=is_inlinable)]
        shape = broadcast_shape(*shapes)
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
                self.make_cheap((misfits or blocking or sorted(lazy, key=lambda operand: len(walk(operand))))[-1])
            else:
                self.store(max(operands, key=lambda operand: len(walk(operand))))

    def _is_one_kernel(self, parts: list[Tensor], shape: Shape, spare: int = 0) -> bool:
        if len(parts) > _MAX_STEPS or _bindings(parts) + spare + 1 > self.target.storage_bindings:
            return False
        if any(isinstance(part, Joined) for part in parts):
            return False
        anchors = [part for part in parts if isinstance(part, Anchor)]
        reductions = [part for part in parts if isinstance(part, RowReduction)]
        if anchors:
            fits = all(same_shape(anchor.shape, shape) for anchor in anchors)
            return fits and not reductions and joint_specs(anchors) is not None
        return all(
            part.axis == reductions[0].axis
            and same_shape(part.source.shape, reductions[0].source.shape)
            and (same_shape(shape, part.shape) or same_shape(shape, part.source.shape))
            for part in reductions
        )

    def reduce_rows(self, kind: str, source: Tensor, axis: int) -> Tensor:
        self.symbols.entangle(source.shape[axis])
        shape = (*source.shape[:axis], 1, *source.shape[axis + 1 :])
        reduction = RowReduction(dtypes.FLOAT, shape, kind, source, axis, origin=self.origin)
        if not self._is_one_kernel(walk(reduction), source.shape):
            self.make_cheap(source)
        return reduction

    def anchor(
        self, dtype: DataType, shape: Shape, axis: int, spec: Spec | Sequence[tuple[Spec, Condition]],
        bindings: int = 2, exact: bool = False, inlined: tuple[Tensor, ...] = (),
    ) -> Anchor:  # fmt: skip
        """The result of `spec`, or of whichever of several has its condition met."""
        specs = ((spec, None),) if isinstance(spec, Spec) else tuple(way for way in spec if self.may_hold(way[1]))
        return Anchor(dtype, shape, axis, specs, bindings, exact or dtype == dtypes.INT32, inlined, origin=self.origin)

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

    def make_cheap(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Store as little as makes it cheap to read twice. Quantized values are stored as their codes."""
        tensor = tensor.current
        if isinstance(tensor, Dequantized):
            for argument in tensor.arguments:
                self.make_cheap(argument, order if argument.rank == tensor.rank else None)
            return tensor
        return tensor if self.is_cheap(tensor) else self.store(tensor, order)

    def make_inlinable(self, tensor: Tensor, bindings: int = 2, steps: int = 6) -> Tensor:
        """Store it unless a kernel can compute it on the spot, in so many steps and through so many bindings."""
        if not (is_inlinable(tensor) and len(walk(tensor)) <= steps and self.bindings(tensor) <= bindings):
            tensor = self.make_cheap(tensor)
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
            return self.store_dense(tensor)
        axis = self.quad_axis(tensor)
        if not order or (order[-1] != axis and not is_inlinable(tensor)):
            order = None if axis is None else layout.order_with_last(tensor.rank, axis)
        view = layout.allocate(tensor.dtype, tensor.shape, order)
        self._write(tensor, view, order)
        tensor.memory = view
        return view

    def store_aligned(self, tensor: Tensor, axis: int) -> View:
        """In memory, with whole quads along `axis`."""
        order = layout.order_with_last(tensor.rank, axis)
        view = self.store(tensor, order)
        if layout.is_aligned(view, axis):
            return view
        if (view, axis) not in self._copies:
            self._copies[view, axis] = self.copy_aligned(view, axis)
        return self._copies[view, axis]

    def copy_aligned(self, tensor: Tensor, axis: int) -> View:
        """The same in new memory that no other reader will find, so that it may be written under a condition."""
        order = layout.order_with_last(tensor.rank, axis)
        view = layout.allocate(tensor.dtype, tensor.shape, order)
        self._write(tensor, view, order)
        return view

    def rearrange_constants(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        """The same values, with the constant that they mostly come from laid out in `order` ahead of the run."""
        tensor = tensor.current
        if isinstance(tensor, Dequantized):
            return replace(tensor, arguments=(self.rearrange_constants(tensor.codes, order), *tensor.arguments[1:]))
        known = self.known(tensor) if tensor.rank == len(order) else None
        if known is None or known.buffer.is_gathered or known.size <= 1:
            return tensor
        return layout.broadcast(self.remember(layout.in_order, known, order), tensor.shape)

    def store_dense(self, tensor: Tensor) -> View:
        """In memory as numpy would hold it."""
        tensor = tensor.current
        if not is_inlinable(tensor) and dtypes.storage_bits(tensor.dtype) < 8:  # only a map packs below a byte
            for operand in tensor.operands:
                self.make_cheap(operand)
        elif not is_inlinable(tensor):
            tensor = self.store(tensor) if self._can_write_dense(tensor) else self.make_cheap(tensor)
        if isinstance(tensor, View) and layout.is_dense(tensor):
            return tensor
        view = layout.allocate(tensor.dtype, tensor.shape)
        self._write(tensor, view, None)
        if not isinstance(tensor, View) or not tensor.is_plain:
            tensor.memory = view
        return view

    def grow(self, past: Tensor, new: Tensor, shape: Shape) -> View:
        """A cache with more positions. A past that has itself grown so is not copied, but lends its memory."""
        assert isinstance(past, View) and isinstance(past.buffer, Input)
        grown, is_lent = layout.allocate(past.dtype, shape, BY_POSITION), past.buffer.by_position
        self.grown[grown] = past.buffer.name if is_lent else None
        rest = layout.window(grown, 2, past.shape[2], new.shape[2]) if is_lent else grown
        assert rest
        self._write(Joined(past.dtype, rest.shape, (new,) if is_lent else (past, new), 2, 3), rest, BY_POSITION)
        return grown

    def _can_write_dense(self, tensor: Tensor) -> bool:
        axis = self.quad_axis(tensor)
        order = None if axis is None else layout.order_with_last(tensor.rank, axis)
        return layout.is_dense(layout.allocate(tensor.dtype, tensor.shape, order))

    def _write(self, tensor: Tensor, destination: View, order: Sequence[int] | None) -> None:
        joined = tensor.current
        if not isinstance(joined, Joined):
            self.emit(tensor, destination, order)
            return
        assert order
        start: Size = 0
        for part in joined.parts:
            if isinstance(part.current, Joined) or (not is_inlinable(part) and self.quad_axis(part) != order[-1]):
                part = self.make_cheap(part)
            place = layout.window(destination, joined.axis, start, part.shape[joined.axis])
            assert place
            self.emit(part, replace(place, shape=part.shape), order)
            start = start + part.shape[joined.axis]

    def move(self, tensor: Tensor, shape: Shape, movement: Callable[[View], View | None]) -> Tensor:
        """Rearrange a tensor by rearranging the views that it reads. It is copied only where that fails."""
        if not is_inlinable(tensor):
            tensor = self.make_cheap(tensor)
        moved = push_down(tensor, shape, movement)
        if moved is None and isinstance(tensor.current, Dequantized):
            codes, *parameters = tensor.current.operands
            if all(map(layout.is_single, parameters)):
                return replace(tensor.current, shape=shape, arguments=(self.move(codes, shape, movement), *parameters))
        moved = moved or movement(self.store_dense(tensor))
        assert moved
        return moved

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if same_shape(tensor.shape, shape):
            return tensor
        return self.move(tensor, shape, lambda view: layout.reshape(view, shape) or layout.merge_repeats(view, shape))
