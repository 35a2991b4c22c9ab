"""A spec says what a kernel computes. Its configurations say how, and are chosen after the trace, for each shape."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .dims import Size, power_of_two, same
from .shader import Shader
from .target import Target
from .tensor import Tensor

type Context = dict[str, Hashable]

_SMALLEST_BUCKET = 256  # most texts are shorter, so a stream of them needs one set of shaders


class Numbers:
    """A spec's sizes, for one shape."""

    def __init__(self, values: Mapping[str, int], varying: Collection[str]) -> None:
        self._values, self.varying = values, varying

    def __getitem__(self, name: str) -> int:
        return self._values[name]

    def bucket(self, name: str, smallest: int = _SMALLEST_BUCKET) -> int:
        """An upper bound to choose by. For a size that varies it is a power of two, so that many shapes share it."""
        value = self._values[name]
        return max(smallest, power_of_two(value)) if name in self.varying else value


class Spec[Config: tuple](ABC):  # Config is a NamedTuple
    """Subclass it as a frozen dataclass of the operands. Only `sizes` and `define` run while tracing."""

    can_widen_range = False  # whether its template ends by calling `widen_range`, where it is asked to
    is_awaited = False  # whether a sequence that grows will come to need it, so that it is best compiled ahead
    unscheduled: Collection[str] = ()  # sizes that decide neither its configuration nor its workgroups

    @property
    @abstractmethod
    def package(self) -> str:
        """The folder whose manifest names its variants."""

    @property
    @abstractmethod
    def template(self) -> str:
        """The entry point."""

    @property
    @abstractmethod
    def sizes(self) -> Mapping[str, Size]:
        """The templates see them as WGSL expressions, and the methods below as numbers."""

    @property
    def operations(self) -> Size:
        """Multiplications and additions, if they are what bounds it."""
        return 0

    @property
    def is_integer(self) -> bool:
        """Whether those are 8-bit."""
        return False

    @property
    def sums_floats(self) -> bool:
        """If so, its configurations may differ in how its results round."""
        return not self.is_integer and not same(self.operations, 0)

    @abstractmethod
    def define(self, shader: Shader) -> Context:
        """Bind the operands. Returns what the templates see in every configuration."""

    def beside(self, other: Spec) -> Spec | None:
        """A spec that computes both, if there is one. The other's result is `second_value` in its template."""
        return None

    def key(self, sizes: Numbers) -> Any:
        """The rounded sizes that a configuration is chosen by."""
        return ()

    @abstractmethod
    def default(self, key: Any, target: Target) -> Config: ...

    def candidates(self, key: Any, target: Target) -> Iterable[Config]:
        """Others that are right for every shape with this key, and may be faster on some adapter."""
        return ()

    @abstractmethod
    def workgroups(self, sizes: Numbers, config: Config) -> int: ...

    def context(self, config: Config) -> Context:
        """What the templates see of a configuration."""
        return config._asdict()  # type: ignore[attr-defined]


class Threads(NamedTuple):
    """The configuration of a kernel whose threads share nothing."""

    threads: int = 256


class PerThread(Spec[Threads]):
    """Each thread has one item of work, such as a quad of the result."""

    def count(self, sizes: Numbers) -> int:
        return sizes["rows"] * sizes["quads"]

    def default(self, key: Any, target: Target) -> Threads:
        return Threads(256)

    def candidates(self, key: Any, target: Target) -> list[Threads]:
        return [Threads(64), Threads(128)]

    def workgroups(self, sizes: Numbers, config: Threads) -> int:
        return -(-self.count(sizes) // config.threads)


class Condition(NamedTuple):
    """Where the best way to compute something depends on a size, both ways are traced, and each plan takes one."""

    amount: Size
    limit: int
    is_above: bool

    def holds(self, amount: int) -> bool:
        return (amount > self.limit) == self.is_above


def fork(amount: Size, limit: int) -> tuple[Condition, Condition]:
    """That the amount is at most the limit, and that it is above it."""
    return Condition(amount, limit, False), Condition(amount, limit, True)


@dataclass(eq=False)
class Anchor(Tensor):
    """The result of a kernel that is not elementwise. What is applied to it becomes that kernel's epilogue."""

    axis: int  # the kernel produces four neighbours along this axis at a time
    specs: tuple[tuple[Spec, Condition | None], ...]  # one, or one for each side of a fork
    bindings: int  # for its own operands
    exact: bool
    inlined: tuple[Tensor, ...] = ()  # further operands, whose bindings it may share with its epilogue or a partner


def joint_specs(anchors: Sequence[Anchor]) -> tuple[tuple[Spec, Condition | None], ...] | None:
    """Those of one kernel that computes all the anchors; None if there is no such kernel."""
    first, *others = anchors
    if not others:
        return first.specs
    if len(others) > 1 or not len(first.specs) == len(others[0].specs) == 1:
        return None
    both = first.specs[0][0].beside(others[0].specs[0][0])
    return ((both, None),) if both else None
