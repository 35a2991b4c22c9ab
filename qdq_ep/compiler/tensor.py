"""Lazy tensors: a value is an expression until a kernel needs it in memory."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from onnx_ir import DataType

from .buffers import Buffer, Constant, Input
from .dims import Shape, Size


@dataclass(eq=False)
class Tensor:
    dtype: DataType
    shape: Shape
    # The graph node that made it, by which a dispatch knows what it computes.
    origin: Hashable = field(default=None, kw_only=True)
    memory: View | None = field(default=None, kw_only=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def current(self) -> Tensor:
        """What a kernel reads for this tensor: its memory once it has been stored."""
        return self.memory or self

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return ()


@dataclass(eq=False)
class View(Tensor):
    """Element `i` is at `offset + sum(i // blocks * strides) + sum(index[i] * stride for each pick)`.

    With no buffer the address itself is the value, which gives ranges and coordinates.
    """

    buffer: Buffer | None
    strides: Shape
    offset: Size = 0
    blocks: tuple[int, ...] | None = None
    picks: tuple[tuple[Tensor, Size], ...] = ()
    overhangs: bool = False  # whether it reaches past what it is a view of; the values there must be discarded

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(index for index, _ in self.picks)

    @property
    def is_plain(self) -> bool:
        return self.buffer is not None and self.blocks is None and not self.picks and not self.overhangs

    @property
    def is_scalar_constant(self) -> bool:
        return self.is_plain and isinstance(self.buffer, Constant) and self.buffer.is_scalar

    def block(self, axis: int) -> int:
        return self.blocks[axis] if self.blocks else 1


@dataclass(eq=False)
class Apply(Tensor):
    """A WGSL function of a kernel package, named `package.function`, applied to broadcast arguments."""

    function: str
    arguments: tuple[Tensor, ...]
    literals: tuple[str, ...] = ()  # WGSL constants, passed after the arguments
    exact: bool = True  # whether it rounds exactly as the oracle does
    checked: bool = False  # whether it can set the status word that sends a run to the CPU

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.arguments

    @property
    def package(self) -> str:
        return self.function.partition(".")[0]


@dataclass(eq=False)
class Dequantized(Apply):
    """Kept recognizable, so that integer kernels can read the codes instead."""

    may_be_subnormal: bool = field(kw_only=True)

    @property
    def codes(self) -> Tensor:
        return self.arguments[0].current

    @property
    def scale(self) -> Tensor:
        return self.arguments[1].current

    @property
    def zero(self) -> Tensor | None:
        return self.arguments[2].current if len(self.arguments) > 2 else None


@dataclass(eq=False)
class RowReduction(Tensor):
    """A reduction of one axis to size 1. An expression over several of them is still one kernel."""

    kind: str
    source: Tensor
    axis: int

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (self.source,)


@dataclass(eq=False)
class Joined(Tensor):
    """A concatenation whose parts can still be written straight into place."""

    parts: tuple[Tensor, ...]
    axis: int
    quad_axis: int  # the parts share no quad along it

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.parts


def walk(*roots: Tensor) -> list[Tensor]:
    """The expression that a kernel would inline for `roots`, operands first."""
    order: dict[Tensor, None] = {}

    def visit(tensor: Tensor) -> None:
        tensor = tensor.memory or tensor
        if tensor not in order:
            for operand in tensor.operands:
                visit(operand)
            order[tensor] = None

    for root in roots:
        visit(root)
    return list(order)


def is_cache(tensor: Tensor | None) -> bool:
    return isinstance(tensor, View) and isinstance(tensor.buffer, Input) and tensor.buffer.is_cache


def is_inlinable(tensor: Tensor) -> bool:
    """Whether any kernel can compute any of its elements on the spot."""
    return all(isinstance(part, View | Apply) for part in walk(tensor))
