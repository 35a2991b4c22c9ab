"""Shape arithmetic on the host, over arrays of symbolic sizes. What is missing here, the oracle evaluates."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler.dims import Dim, Size, product
from ..ops.movement import has_symbols, sizes, slice_bounds


def _axes(listed: np.ndarray | None, axes: Sequence[int] | None) -> tuple[int, ...] | None:
    return tuple((axes or ()) if listed is None else listed.reshape(-1).tolist()) or None


def _slice(x: np.ndarray, *bounds: np.ndarray | None) -> np.ndarray | None:
    if x.ndim != 1 or len(bounds) < 2 or any(bound is None or bound.size != 1 for bound in bounds):
        return None
    given = [bound.item() for bound in bounds if bound is not None]
    start, end, axis, step = given + [0, 1][len(given) - 2 :]
    if axis not in (0, -1):
        return None
    first, count = slice_bounds(len(x), start, end, step)
    return x[[first + step * index for index in range(count)]]


def _reshape(x: np.ndarray, shape: np.ndarray, **attributes: int) -> np.ndarray | None:
    is_plain = not has_symbols(shape) and all(size == -1 or size > 0 for size in sizes(shape))
    return x.reshape(sizes(shape)) if is_plain else None


def _divide(left: Any, right: Any) -> Any:
    quotient = (left if left >= 0 else -left) // (right if right >= 0 else -right)
    return quotient if (left >= 0) == (right >= 0) else -quotient


def _elementwise(function: Callable[..., Any], inputs: int = 2) -> Callable[..., Any]:
    return np.frompyfunc(function, inputs, 1)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def function(left: Any, right: Any) -> bool:
        for size, other in ((left, right), (right, left)):
            if isinstance(size, Dim) and not size.exceeds(other):  # a smaller batch might compare otherwise
                size.symbols.entangle(size)
        return compare(left, right)

    return _elementwise(function)


# Each takes the inputs as given, and the attributes as keywords. None leaves the node to another route.
_ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Div": _elementwise(_divide),
    "Neg": _elementwise(operator.neg, 1),
    "Equal": _comparison(operator.eq),
    "Less": _comparison(operator.lt),
    "Greater": _comparison(operator.gt),
    "Where": _elementwise(lambda condition, x, y: x if condition else y, 3),
    "Mod": lambda x, y, fmod=0: None if fmod else _elementwise(operator.mod)(x, y),
    "Cast": lambda x, to, **_: x if to in (ir.DataType.INT64, ir.DataType.INT32) else None,
    "Identity": lambda x: x,
    "Concat": lambda *parts, axis: np.concatenate([part.astype(object) for part in parts], axis),
    "Gather": lambda x, index, axis=0: None if has_symbols(index) else np.take(x, index, axis),
    "Unsqueeze": lambda x, listed=None, axes=None: np.expand_dims(x, _axes(listed, axes) or ()),
    "Squeeze": lambda x, listed=None, axes=None: np.squeeze(x, _axes(listed, axes)),
    "Reshape": _reshape,
    "Slice": lambda x, *bounds, **old: (
        None if old or any(b is not None and has_symbols(b) for b in bounds) else _slice(x, *bounds)
    ),
}


def evaluate(node: ir.Node, inputs: Sequence[np.ndarray | None], attributes: dict[str, Any]) -> np.ndarray | None:
    """The result of an integer node, with its symbols intact; None if this module cannot compute it."""
    dtype = node.outputs[0].dtype
    is_integer = all(array is None or array.dtype.kind in "iubO" for array in inputs)
    if node.op_type not in _ON_SYMBOLS or not is_integer or dtype is None:
        return None
    try:
        result = _ON_SYMBOLS[node.op_type](*inputs, **attributes)
    except ValueError, IndexError, ZeroDivisionError:
        return None  # the oracle names the fault
    return None if result is None else _as_array(result, dtype)


def _wrapped(value: Size, low: int, high: int) -> Size:
    """As a typed integer holds it. A symbol stays one for as long as it fits."""
    return value if low <= value <= high else (int(value) - low) % (high - low + 1) + low


def _as_array(values: Any, dtype: ir.DataType) -> np.ndarray:
    array = np.array(values, dtype=object)
    if dtype.is_integer():
        limits = dtypes.integer_range(dtype)
        array.flat[:] = [_wrapped(value, *limits) for value in array.flat]
    return array if has_symbols(array) else array.astype(dtype.numpy())


def measure(node: ir.Node, shape: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray:
    """Shape and Size."""
    part = product(shape) if node.op_type == "Size" else list(shape[attributes.get("start") : attributes.get("end")])
    return _as_array(part, ir.DataType.INT64)
