"""The part of a kernel that no configuration changes: its bindings, its uniforms, and the expressions it inlines."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from . import layout
from .address import Address, Space, locate, span
from .buffers import STATUS, Buffer, Constant
from .dims import Dim, Size, pin, same_shape
from .target import Target
from .tensor import Apply, Tensor, View

BINDING_ALIGNMENT = 256  # the strictest offset alignment that WebGPU allows an adapter
_USES = dict.fromkeys(["transcendental", "attention"], ("elementwise",))  # the packages whose functions another calls


class Binding(NamedTuple):
    buffer: Buffer
    writable: bool
    window: tuple[int, int] | None = None  # (offset, size) in a buffer that is too large to bind whole


class Position(NamedTuple):
    """An `Address` with its sizes spelled in WGSL."""

    offset: str
    terms: tuple[tuple[str, str, str | None, int, str], ...]
    access: str
    picks: tuple[tuple[str, str], ...] = ()


class Step(NamedTuple):
    """A `let` in a generated function: a call, a uniform, a coordinate, or a load from a binding."""

    name: str
    kind: str
    dtype: DataType
    target: str = ""
    arguments: tuple[str, ...] = ()
    position: Position | None = None
    strays: bool = False  # whether a load's address can lie outside its buffer, for a lane whose value is discarded

    @property
    def access(self) -> str:
        """That of its address, or "uniform" where the whole kernel reads one element."""
        position = self.position
        return position.access if position and (position.terms or position.picks) else "uniform"


class Function(NamedTuple):
    name: str
    dtype: DataType
    parameter: DataType | None  # of `value`, the kernel's own result
    steps: tuple[Step, ...]
    result: str
    live: tuple[str, str, str] | None  # (all columns, padded and true length of the last axis)


def quad_element(dtype: DataType) -> str:
    """The WGSL type that a buffer is bound as: the smallest that holds a quad."""
    return {32: "vec4u", 16: "vec2u"}.get(dtypes.storage_bits(dtype), "u32")


def quad_type(dtype: DataType) -> str:
    """The WGSL type in which kernels compute on a quad."""
    return "vec4f" if dtypes.is_float(dtype) else "vec4i"


def _as_register(data: np.ndarray, dtype: DataType) -> int:
    """The bits of the f32 or i32 in which kernels carry a value."""
    if dtypes.is_float(dtype):
        return data.astype(np.float32).view(np.uint32).item()
    return int(dtypes.narrow_int64(data.view(np.uint8) if dtype in dtypes.MINIFLOATS else data).item())


class Shader:
    def __init__(self, target: Target, columns: range | None = None) -> None:
        """With `columns`, a buffer that is too large is bound only where those columns read it."""
        self.target, self.columns = target, columns
        self._bindings: dict[tuple[Binding, str], str] = {}
        self._uniforms: list[Size] = []
        self._fields: dict[str, str] = {}
        self._functions: list[Function] = []
        self._packages: dict[str, None] = {}
        self._origins: dict[Hashable, None] = {}
        self._output: tuple[DataType, str, Position] | None = None
        self._stores: list[tuple[DataType, str, Position, str]] = []
        self.destination: View | None = None
        self.elements: Size = 0  # in its result
        self.loads: dict[Tensor, Step] = {}

    @property
    def bindings(self) -> tuple[Binding, ...]:
        return tuple(binding for binding, _ in self._bindings)

    @property
    def uniforms(self) -> tuple[Size, ...]:
        return tuple(self._uniforms) or (0,)  # a WGSL struct cannot be empty

    @property
    def origins(self) -> tuple[Hashable, ...]:
        return tuple(origin for origin in self._origins if origin is not None)

    @property
    def fits(self) -> bool:
        """Whether the adapter can bind everything."""
        sizes = (b.window[1] if b.window else b.buffer.nbytes for b, _ in self._bindings)
        return all(size <= self.target.binding_bytes for size in sizes)

    def uniform(self, value: Size) -> str:
        self._uniforms.append(value)
        return f"uniforms.u{len(self._uniforms) - 1}"

    def size(self, size: Size) -> str:
        """What the model fixes is baked in; what varies between runs is a uniform."""
        if not isinstance(size, Dim):
            return f"{size % 2**32}u"
        if repr(size) not in self._fields:
            self._fields[repr(size)] = self.uniform(size)
        return self._fields[repr(size)]

    def bind(self, buffer: Buffer, element: str, writable: bool = False, window: tuple[int, int] | None = None) -> str:
        """What it already writes, it reads through the same binding, since WebGPU refuses a second one."""
        writable = writable or (Binding(buffer, True, window), element) in self._bindings
        return self._bindings.setdefault((Binding(buffer, writable, window), element), f"data{len(self._bindings)}")

    def position(self, address: Address, offset: str | None = None) -> Position:
        terms = tuple(
            (index, self.size(divisor), None if extent is None else self.size(extent), block, self.size(stride))
            for index, divisor, extent, block, stride in address.terms
        )
        return Position(offset or self.size(address.offset), terms, address.access)

    def row_start(self, view: View, axis: int) -> Position:
        """Where the elements along `axis` start, for each `row`."""
        start = locate(view, Space.along(view.shape, axis))
        return self.position(start._replace(terms=tuple(term for term in start.terms if term.counter == "row")))

    def _reach(self, view: View, address: Address, writable: bool = False) -> tuple[str, Position]:
        assert view.buffer
        bits = dtypes.storage_bits(view.dtype)
        element = quad_element(view.dtype)
        if self.columns is None or view.picks or view.buffer.nbytes <= self.target.binding_bytes:
            return self.bind(view.buffer, element, writable), self.position(address)
        low, high = span(address, self.columns.start, self.columns.stop - 1)
        start = max(low, 0) * bits // 8 // BINDING_ALIGNMENT * BINDING_ALIGNMENT
        stop = min(high * bits // 8 + 16, pin(view.buffer.nbytes) + 15) // 16 * 16
        offset = self.uniform(address.offset - start * 8 // bits)
        return self.bind(view.buffer, element, writable, (start, stop - start)), self.position(address, offset)

    def _view_step(self, name: str, view: View, space: Space, picks: tuple[tuple[str, str], ...], even: bool) -> Step:
        if view.is_scalar_constant:
            assert isinstance(view.buffer, Constant)
            return Step(name, "uniform", view.dtype, self.uniform(_as_register(view.buffer.read(), view.dtype)))
        address = locate(view if same_shape(view.shape, space.shape) else layout.broadcast(view, space.shape), space)
        if not even or (address.access == "straddle" and (picks or view.blocks)):
            address = address._replace(access="lanes")
        if view.buffer is None:
            return Step(name, "coordinate", view.dtype, position=self.position(address)._replace(picks=picks))
        binding, position = self._reach(view, address)
        strays = view.overhangs or bool(picks)
        return Step(name, "load", view.dtype, binding, position=position._replace(picks=picks), strays=strays)

    def function(self, name: str, root: Tensor, space: Space, given: Mapping[Tensor, str] | None = None) -> None:
        """Define `name(row, col)`, the quad of `root` there. `given` names what the kernel computes itself."""
        names = dict(given or {})
        parameter = next((tensor.dtype for tensor, text in names.items() if text == "value"), None)
        self._origins |= dict.fromkeys(tensor.origin for tensor in names)
        steps: list[Step] = []
        even: set[Tensor] = set()  # the same in all four lanes
        checked = False

        def visit(tensor: Tensor) -> str:
            nonlocal checked
            tensor = tensor.current
            if tensor in names:
                return names[tensor]
            operands = tuple(map(visit, tensor.operands))
            is_even = all(operand.current in even for operand in tensor.operands)
            step_name = names[tensor] = f"v{len(steps)}"
            self._origins[tensor.origin] = None
            if isinstance(tensor, View):
                picks = tuple((index, self.size(stride)) for index, (_, stride) in zip(operands, tensor.picks))
                steps.append(self._view_step(step_name, tensor, space, picks, is_even))
                self.loads[tensor] = steps[-1]
                is_even = steps[-1].access in ("uniform", "splat")
            else:
                assert isinstance(tensor, Apply)
                package, function = tensor.function.split(".")
                self.include(package)
                checked |= tensor.checked
                arguments = (*operands, *tensor.literals, *["live"] * tensor.checked)
                steps.append(Step(step_name, "call", tensor.dtype, function, arguments))
            if is_even:
                even.add(tensor)
            return step_name

        result = visit(root)
        live = None
        if checked:
            self._bindings.setdefault((Binding(STATUS, True), "u32"), "status")
            last = space.col_axes[-1]
            live = (self.size(space.cols), self.size(space.extent(last)), self.size(space.shape[last]))
        self._functions.append(Function(name, root.dtype, parameter, tuple(steps), result, live))

    def by_row(self, name: str, root: Tensor, given: Mapping[Tensor, str] | None = None) -> None:
        """The same where `col` runs along the last axis."""
        self.function(name, root, Space.along(root.shape, root.rank - 1), given)

    def store(self, name: str, destination: View) -> None:
        """Define `encode_name` and `store_name`, for what it writes besides its result. `col` is as in `by_row`."""
        address = locate(destination, Space.along(destination.shape, destination.rank - 1))
        self._stores.append((destination.dtype, *self._reach(destination, address, writable=True), f"_{name}"))

    def credit(self, origin: Hashable) -> None:
        """Count the kernel as part of a node that none of its expressions came from."""
        self._origins[origin] = None

    def include(self, package: str) -> None:
        self._packages |= dict.fromkeys([*_USES.get(package, ()), package])

    def result(self, root: Tensor, destination: View, space: Space, given: Mapping[Tensor, str] | None = None) -> None:
        """Define `result(row, col)` as `root`, and `store(row, col, quad)` into `destination`."""
        self._origins[root.origin] = None
        if isinstance(root, Apply) and root.function == "lib.narrow":
            root = root.arguments[0]  # storing rounds anyway
        self.function("result", root, space, given)
        address = locate(destination, space)._replace(access="vector")
        self.destination = destination
        self._output = (destination.dtype, *self._reach(destination, address, writable=True))
        self.elements = len(self.columns) if self.columns else space.rows * space.cols

    def prelude(self) -> dict[str, Hashable]:
        """The context of lib/prelude.wgsl.jinja."""
        return {
            "bindings": tuple((name, element, b.writable) for (b, element), name in self._bindings.items()),
            "uniform_count": len(self.uniforms),
            "packages": tuple(package for package in self._packages if package != "lib"),
            "functions": tuple(self._functions),
            "output": self._output,
            "stores": tuple(self._stores),
            "ieee_half": self.target.ieee_half,
        }
