"""Symbolic sizes.

A lowering is ordinary integer code, run once on sizes that remember how they were computed. Every branch on such a
size leaves a guard. The result serves each later shape that passes the guards, at the cost of a few multiplications.
A fed integer that sizes something, such as the bound of a slice, is a symbol in the same way.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any


class Symbols:
    """The sizes of one trace: free ones, those derived from them, and the guards on both."""

    def __init__(self) -> None:
        self._free: list[str] = []
        self._derived: dict[str, str] = {}
        self._roots: dict[str, frozenset[str]] = {}
        self._guards: dict[str, None] = {}
        self._entangled: set[str] = set()
        self._positive: set[str] = set()
        self._functions: dict[tuple[Callable[..., int], tuple[Hashable, ...]], str] = {}

    def free(self, value: int, is_positive: bool = True) -> Dim:
        name = f"d{len(self._free)}"
        self._free.append(name)
        if is_positive:
            self._positive.add(name)
        self._roots[name] = frozenset([name])
        return Dim(self, value, 1, (name,), 0)

    def derive(self, left: Size, symbol: str, right: Size, value: int) -> Dim:
        name = self._derived.setdefault(f"{left} {symbol} {right}", f"t{len(self._derived)}")
        self._roots[name] = self.roots(left) | self.roots(right)
        return Dim(self, value, 1, (name,), 0)

    def call(self, function: Callable[..., int], constants: tuple[Hashable, ...], size: Dim) -> Dim:
        alias = self._functions.setdefault((function, constants), f"f{len(self._functions)}")
        name = self._derived.setdefault(f"{alias}({size})", f"t{len(self._derived)}")
        self._roots[name] = self.roots(size)
        return Dim(self, function(*constants, size.value), 1, (name,), 0)

    def is_positive(self, atom: str) -> bool:
        return atom in self._positive

    def roots(self, size: Size) -> frozenset[str]:
        return frozenset().union(*(self._roots[atom] for atom in size.atoms)) if isinstance(size, Dim) else frozenset()

    def guard(self, condition: str) -> None:
        self._guards[condition] = None

    def entangle(self, *sizes: Size) -> None:
        """Note that results depend on these sizes, or that elements interact along them."""
        for size in sizes:
            self._entangled |= self.roots(size)

    def is_entangled(self, size: Size) -> bool:
        return bool(self.roots(size) & self._entangled)

    def compile(self, sizes: Iterable[Size]) -> Callable[..., Sequence[int] | None]:
        """A function from the free sizes to `sizes`, or to None where a guard fails."""
        # The source holds only integers and names made above: no text from a model.
        body = [f"{name} = {expression}" for expression, name in self._derived.items()]
        body += [f"if not ({condition}): return None" for condition in self._guards]
        body.append(f"return [{', '.join(map(str, sizes))}]")
        source = f"def evaluate({', '.join(self._free)}):\n  try:\n    " + "\n    ".join(body)
        scope: dict[str, Any] = {alias: functools.partial(f, *given) for (f, given), alias in self._functions.items()}
        exec(source + "\n  except ArithmeticError: return None", scope)
        return scope["evaluate"]


def _comparison(symbol: str, compare: Callable[[int, int], bool]) -> Callable[[Dim, Any], bool]:
    def method(self: Dim, other: Any) -> bool:
        if not isinstance(other, int | Dim):
            return NotImplemented
        result = compare(self.value, hint(other))
        if not same(self, other) and not self.exceeds(other):
            self.symbols.guard(f"{'' if result else 'not '}{self} {symbol} {other}")
            if symbol in ("==", "!=") and self.value == hint(other):
                self.symbols.entangle(self, other)
        return result

    return method


class Dim:
    """`coefficient * product(atoms) + constant`: a form in which equality and divisibility can be proved."""

    __slots__ = ("symbols", "value", "coefficient", "atoms", "constant")

    def __init__(self, symbols: Symbols, value: int, coefficient: int, atoms: tuple[str, ...], constant: int) -> None:
        self.symbols, self.value = symbols, value
        self.coefficient, self.atoms, self.constant = coefficient, atoms, constant

    def __repr__(self) -> str:
        return f"({self.coefficient}*{'*'.join(self.atoms)}+{self.constant})"

    def exceeds(self, other: Size) -> bool:
        """Whether it is larger for every shape."""
        grows = self.coefficient > 0 and all(map(self.symbols.is_positive, self.atoms))
        return grows and not isinstance(other, Dim) and self.coefficient + self.constant > other

    def _with(self, value: int, coefficient: int, atoms: tuple[str, ...], constant: int = 0) -> Size:
        return Dim(self.symbols, value, coefficient, atoms, constant) if coefficient and atoms else value

    def monomial(self) -> Dim:
        """With no constant. The common factor comes out first, so that the order of a product does not matter."""
        if not self.constant:
            return self
        factor = math.gcd(self.coefficient, self.constant)
        (atom,) = self.symbols.derive(self // factor, "+", 0, self.value // factor).atoms
        return Dim(self.symbols, self.value, factor, (atom,), 0)

    def __add__(self, other: Size) -> Size:
        value = self.value + hint(other)
        if not isinstance(other, Dim):
            return self._with(value, self.coefficient, self.atoms, self.constant + other)
        if other.atoms == self.atoms:
            return self._with(value, self.coefficient + other.coefficient, self.atoms, self.constant + other.constant)
        return self.symbols.derive(self, "+", other, value)

    def __mul__(self, other: Size) -> Size:
        value = self.value * hint(other)
        if not isinstance(other, Dim):
            return self._with(value, self.coefficient * other, self.atoms, self.constant * other)
        left, right = self.monomial(), other.monomial()
        return self._with(value, left.coefficient * right.coefficient, tuple(sorted(left.atoms + right.atoms)))

    def __floordiv__(self, other: Size) -> Size:
        if other == 0:  # leaves a guard, without which `size // size` would be 1 for an empty size too
            raise ZeroDivisionError
        value = self.value // hint(other)
        if not isinstance(other, Dim) and self.coefficient % other == 0:
            return self._with(value, self.coefficient // other, self.atoms, self.constant // other)
        exact = quotient(self, other)
        return self.symbols.derive(self, "//", other, value) if exact is None else exact

    def __rfloordiv__(self, other: int) -> Size:
        return self.symbols.derive(other, "//", self, other // self.value)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Using a size as a plain number ties the trace to its value."""
        self.symbols.entangle(self)
        return pin(self)

    __radd__, __rmul__ = __add__, __mul__
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


type Size = int | Dim
type Shape = tuple[Size, ...]


def hint(size: Size) -> int:
    """The value in this trace, with no guard: only for choices that are right whichever way they go."""
    return size.value if isinstance(size, Dim) else size


def pin(size: Size) -> int:
    if isinstance(size, Dim):
        size.symbols.guard(f"{size} == {size.value}")
    return hint(size)


def same(left: Size, right: Size) -> bool:
    """Equal for every shape. Like `multiple_of` and `quotient`, it leaves no guard."""
    if left is right:
        return True
    if type(left) is not Dim:
        return type(right) is not Dim and left == right
    if type(right) is not Dim or left.value != right.value:
        return False
    left, right = left.monomial(), right.monomial()
    return left.coefficient == right.coefficient and left.atoms == right.atoms


def same_shape(left: Shape, right: Shape) -> bool:
    return left is right or (len(left) == len(right) and all(map(same, left, right)))


def multiple_of(size: Size, factor: int) -> bool:
    if isinstance(size, Dim):
        return size.coefficient % factor == 0 and size.constant % factor == 0
    return size % factor == 0


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` where that is whole for every shape."""
    if not isinstance(divisor, Dim):
        return size // divisor if divisor and multiple_of(size, divisor) else None
    if not isinstance(size, Dim) or not divisor.value:
        return None
    size, divisor = size.monomial(), divisor.monomial()
    atoms = list(size.atoms)
    for atom in divisor.atoms:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    if size.coefficient % divisor.coefficient:
        return None
    return size._with(size.value // divisor.value, size.coefficient // divisor.coefficient, tuple(atoms))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def lesser(left: Size, right: Size) -> Size:
    """On a tie it is the one that varies, so that a size at its limit shares the trace of the sizes below."""
    return min(left, right) if isinstance(left, Dim) else min(right, left)


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def round_up(size: Size, factor: int) -> Size:
    return ceil_div(size, factor) * factor


def applied(function: Callable[..., int], *constants: Hashable, to: Size) -> Size:
    """`function(*constants, size)`, computed anew for each shape. It leaves no guard."""
    return to.symbols.call(function, constants, to) if isinstance(to, Dim) else function(*constants, to)
