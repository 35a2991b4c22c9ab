"""Broadcasting, and moving the elements of a whole expression."""

from collections.abc import Callable
from dataclasses import replace

from ..errors import Declined
from . import layout
from .dims import Shape, Size, hint, same
from .tensor import Apply, Tensor, View, walk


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


def push_down(root: Tensor, shape: Shape, movement: Callable[[View], View | None]) -> Tensor | None:
    """The expression with `movement` applied to each view in it; None if some view cannot follow."""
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
