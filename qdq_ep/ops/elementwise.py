"""Elementwise ops. Each is a call in an expression; chains of them become one kernel, or another kernel's epilogue."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.tensor import Tensor
from ..dtypes import BOOL, FLOAT, INT32, INT64
from ..errors import Cause
from ..graph.graph import Graph
from . import bounds
from .quantize import may_be_subnormal, narrow
from .registry import CONTRIB, ONNX, Work, op, require

_REALS = frozenset({FLOAT, DataType.FLOAT16})
_INTEGERS = frozenset({INT32, INT64})
_COMPARABLE = _REALS | _INTEGERS | dtypes.BYTES | {BOOL}
_POWERS = (0.5, 1, 2, 3, 4)

# WGSL bounds the error of these, where IEEE 754 would fix their result.
_INEXACT = {
    "Div": ("divide", bounds.rounded),
    "Sqrt": ("square_root", bounds.rounded),
    "Reciprocal": ("reciprocal", bounds.rounded),
    "Exp": ("exponential", bounds.exponential),
    "Log": ("logarithm", bounds.activation),
    "Sigmoid": ("sigmoid", bounds.activation),
    "Tanh": ("hyperbolic_tangent", bounds.activation),
    "Erf": ("error_function", bounds.activation),
    "HardSwish": ("hard_swish", bounds.activation),
}
_EXACT = {
    "Relu": "relu", "Neg": "negate", "Abs": "absolute", "Floor": "round_down", "Ceil": "round_up",
    "PRelu": "leaky_relu",
}  # fmt: skip
_COMPARISONS = {
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_or_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_or_equal",
}  # fmt: skip
_LOGIC = {"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not"}


def real(value: float) -> Tensor:
    return layout.constant(np.float32(value))


def call(b: Builder, function: str, *arguments: Tensor, exact: bool = True) -> Tensor:
    """A float function, rounded to the type of its first argument."""
    return narrow(b, b.apply(f"elementwise.{function}", FLOAT, *arguments, exact=exact), arguments[0].dtype)


def _for_type(function: str, x: Tensor) -> str:
    return f"elementwise.{function}" + ("" if dtypes.is_float(x.dtype) else "_integers")


def arithmetic(function: str, b: Builder, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype in _INTEGERS:
        checked = left.dtype == INT64
        suffix = "_checked" if checked else "_wrapping"
        return b.apply(f"elementwise.{function}{suffix}", left.dtype, left, right, checked=checked)
    return call(b, function + ("_ieee" if may_be_subnormal(left) or may_be_subnormal(right) else ""), left, right)


add, subtract, multiply = (functools.partial(arithmetic, name) for name in ("add", "subtract", "multiply"))


def divide(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return call(b, "divide", left, right, exact=False)


def compare(function: str, b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return b.apply(_for_type(function, left), BOOL, left, right)


def _function(function: str, exact: bool) -> Callable[..., Tensor]:
    return lambda b, *arguments: call(b, function, *arguments, exact=exact)


def _logic(function: str, b: Builder, *arguments: Tensor) -> Tensor:
    return b.apply(f"elementwise.{function}", BOOL, *arguments)


def _extreme(function: str, b: Builder, *arguments: Tensor) -> Tensor:
    return functools.reduce(lambda x, y: b.apply(_for_type(function, x), x.dtype, x, y), arguments)


for _name, _lower in (("Add", add), ("Sub", subtract), ("Mul", multiply)):
    op(_name, types=_REALS | _INTEGERS, fuses=True, rows_apart=True)(_lower)
for _name, _wgsl in _EXACT.items():
    op(_name, types=_REALS, fuses=True, rows_apart=True)(_function(_wgsl, exact=True))
for _name, (_wgsl, _bound) in _INEXACT.items():
    op(_name, types=_REALS, fuses=True, rows_apart=True, bound=_bound)(_function(_wgsl, exact=False))
op("Round", types=_REALS, fuses=True, rows_apart=True, work=Work.ROUNDS)(_function("round_to_even", exact=True))
for _name, _wgsl in _COMPARISONS.items():
    op(_name, types=_COMPARABLE, fuses=True, rows_apart=True)(functools.partial(compare, _wgsl))
for _name, _wgsl in _LOGIC.items():
    op(_name, types={BOOL}, fuses=True, rows_apart=True)(functools.partial(_logic, _wgsl))
for _name, _wgsl in (("Max", "maximum"), ("Min", "minimum")):
    op(_name, types=_REALS | _INTEGERS | dtypes.BYTES, fuses=True, rows_apart=True)(functools.partial(_extreme, _wgsl))


@op("IsNaN", types=_REALS, fuses=True, rows_apart=True)
def is_nan(b: Builder, x: Tensor) -> Tensor:
    return b.apply("elementwise.test_nan", BOOL, x)


@op("Sum", fuses=True, rows_apart=True, bound=bounds.summed)
def sum_all(b: Builder, *terms: Tensor) -> Tensor:
    return functools.reduce(functools.partial(add, b), terms)


@op("Where", types={BOOL}, fuses=True, rows_apart=True)
def where(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return b.apply(_for_type("choose", x), x.dtype, condition, x, y)


@op("Clip", types=_REALS, fuses=True, rows_apart=True)
def clip(
    b: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None, *, min: float = -np.inf,
    max: float = np.inf,
) -> Tensor:  # fmt: skip
    limit = float(np.finfo(x.dtype.numpy()).max)
    low, high = (b.reshape(v, ()) if v else real(np.clip(d, -limit, limit)) for v, d in ((low, min), (high, max)))
    return call(b, "clip", x, low, high)


@op("LeakyRelu", types=_REALS, fuses=True, rows_apart=True)
def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return call(b, "leaky_relu", x, real(alpha))


@op("HardSigmoid", types=_REALS, fuses=True, rows_apart=True, bound=bounds.activation)
def hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return call(b, "hard_sigmoid", x, real(alpha), real(beta), exact=False)


@op("BiasGelu", domains=CONTRIB, types=_REALS, fuses=True, rows_apart=True, bound=bounds.activation)
@op("Gelu", domains=ONNX + CONTRIB, types=_REALS, fuses=True, rows_apart=True, bound=bounds.activation)
def gelu(b: Builder, x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    return call(b, "gelu_tanh" if approximate == "tanh" else "gelu", add(b, x, bias) if bias else x, exact=False)


@op("FastGelu", domains=CONTRIB, fuses=True, rows_apart=True, bound=bounds.activation)
def fast_gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(b, x, bias, approximate="tanh")


@op("Swish", fuses=True, rows_apart=True, bound=bounds.activation)
def swish(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return multiply(b, x, call(b, "sigmoid", multiply(b, x, real(alpha)), exact=False))


@op("QuickGelu", domains=CONTRIB, fuses=True, rows_apart=True, bound=bounds.activation)
def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(b, x, alpha=alpha)


def _check_power(graph: Graph, node: ir.Node) -> None:
    exponent = graph.constant(node.inputs[1])
    is_simple = exponent is not None and exponent.size == 1 and exponent.item() in _POWERS
    require(is_simple, f"WGSL's pow is undefined below zero, so the exponent must be a constant among {_POWERS}")


@op("Pow", check=_check_power, known={1}, fuses=True, rows_apart=True, bound=bounds.rounded)
def power(b: Builder, x: Tensor, exponent: np.ndarray) -> Tensor:
    x = b.reshape(x, (1,) * (exponent.ndim - x.rank) + x.shape)
    if exponent.item() == 0.5:
        return call(b, "square_root", x, exact=False)
    result = x
    for _ in range(int(exponent.item()) - 1):
        result = call(b, "multiply", result, x, exact=exponent.item() == 2)
    return result


def _check_cast(graph: Graph, node: ir.Node) -> None:
    source, target = node.inputs[0].dtype, node.outputs[0].dtype  # type: ignore[union-attr]
    assert source and target
    allowed = dtypes.FLOATS | _INTEGERS | {BOOL, source} | (dtypes.BYTES if source == BOOL else set())
    require(target in allowed, f"a Cast from {dtypes.name(source)} to {dtypes.name(target)} has no kernel", Cause.TYPE)


@op(
    "Cast", types=dtypes.FLOATS | dtypes.QUANTIZED_INTEGERS | _INTEGERS | {BOOL}, check=_check_cast, fuses=True,
    rows_apart=True,
)  # fmt: skip
def cast(b: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = DataType(to)
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return b.apply(_for_type("to_bool", x), BOOL, x)
    if dtype in dtypes.FLOATS:
        wide = b.apply("elementwise.unchanged" if x.dtype in dtypes.FLOATS else "lib.to_float", FLOAT, x)
        return narrow(b, wide, dtype)
    if x.dtype in dtypes.FLOATS:
        return b.apply("elementwise.truncate_checked", dtype, x, checked=True)
    return b.apply("elementwise.unchanged_integers", dtype, x)
