"""Elementwise ops. Each is a call in an expression; chains of them become one kernel, or another kernel's epilogue."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.tensor import Tensor
from ..dtypes import BOOL, FLOAT, INT64, INTEGERS, REALS
from ..errors import Cause
from ..graph.graph import Graph
from ..graph.passes.discards import CHOSEN_CAST
from ..graph.passes.steps import Step
from . import bounds
from .quantize import may_be_subnormal
from .registry import CONTRIB, ONNX, Follow, Work, op, require

_COMPARABLE = REALS | INTEGERS | dtypes.BYTES | {BOOL}

# WGSL bounds the error of these, where IEEE 754 would fix their result.
_INEXACT = {
    "Softsign": ("softsign", bounds.rounded),
    "Sqrt": ("square_root", bounds.rounded),
    "Exp": ("exponential", bounds.exponential),
    "Log": ("logarithm", bounds.activation),
    "Sigmoid": ("sigmoid", bounds.activation),
    "Tanh": ("hyperbolic_tangent", bounds.activation),
    "Erf": ("error_function", bounds.activation),
    "HardSwish": ("hard_swish", bounds.activation),
}
# The result of these fits the type of their argument.
_UNROUNDED = {"Relu": "relu", "Sign": "sign_of", "Floor": "round_down", "Ceil": "round_up"}
_COMPARISONS = {
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_or_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_or_equal",
}  # fmt: skip
_LOGIC = {"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not"}


def filled(value: float, dtype: DataType) -> Tensor:
    return layout.constant(np.array(value, dtype.numpy()))


def real(value: float) -> Tensor:
    return filled(value, FLOAT)


def call(b: Builder, function: str, *arguments: Tensor, exact: bool = True) -> Tensor:
    return b.apply(f"elementwise.{function}", FLOAT, *arguments, exact=exact)


def _common_type(*tensors: Tensor) -> DataType:
    """Of a function that only picks among its arguments."""
    is_mixed = len({tensor.dtype for tensor in tensors}) > 1 and dtypes.is_float(tensors[0].dtype)
    return FLOAT if is_mixed else tensors[0].dtype


def _for_type(function: str, x: Tensor) -> str:
    return f"elementwise.{function}" + ("" if dtypes.is_float(x.dtype) else "_integers")


def arithmetic(function: str, b: Builder, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype in INTEGERS:
        checked = left.dtype == INT64
        suffix = "_checked" if checked else "_wrapping"
        return b.apply(f"elementwise.{function}{suffix}", left.dtype, left, right, checked=checked)
    return call(b, function + ("_ieee" if may_be_subnormal(left) or may_be_subnormal(right) else ""), left, right)


add, subtract, multiply = (functools.partial(arithmetic, name) for name in ("add", "subtract", "multiply"))


def gives_integers(node: ir.Node) -> bool:
    return node.outputs[0].dtype in INTEGERS


@op("Div", types=REALS | INTEGERS, fuses=True, rows_apart=True, bound=bounds.rounded, exact_if=gives_integers)
def divide(b: Builder, left: Tensor, right: Tensor, *, as_ieee: bool = False) -> Tensor:
    if left.dtype in INTEGERS:
        return b.apply("elementwise.divide_checked", left.dtype, left, right, checked=True)
    return call(b, "divide_ieee" if as_ieee else "divide", left, right, exact=False)


@op("Reciprocal", fuses=True, rows_apart=True, bound=bounds.rounded)
def reciprocal(b: Builder, x: Tensor, *, as_ieee: bool = False) -> Tensor:
    return divide(b, real(1), x, as_ieee=as_ieee)


def compare(function: str, b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return b.apply(_for_type(function, left), BOOL, left, right)


def _function(function: str, exact: bool) -> Callable[..., Tensor]:
    return lambda b, *arguments: call(b, function, *arguments, exact=exact)


def _unrounded(function: str, b: Builder, x: Tensor) -> Tensor:
    return b.apply(_for_type(function, x), x.dtype, x)


def logic(function: str, b: Builder, *arguments: Tensor) -> Tensor:
    return b.apply(f"elementwise.{function}", BOOL, *arguments)


def extreme(function: str, b: Builder, *arguments: Tensor) -> Tensor:
    return functools.reduce(lambda x, y: b.apply(_for_type(function, x), _common_type(x, y), x, y), arguments)


for _name, _lower in (("Add", add), ("Sub", subtract), ("Mul", multiply)):
    op(_name, types=REALS | INTEGERS, fuses=True, rows_apart=True)(_lower)
for _name, _wgsl in _UNROUNDED.items():
    op(_name, fuses=True, rows_apart=True)(functools.partial(_unrounded, _wgsl))
op("PRelu", fuses=True, rows_apart=True)(_function("leaky_relu", exact=True))
for _name, (_wgsl, _bound) in _INEXACT.items():
    op(_name, fuses=True, rows_apart=True, bound=_bound)(_function(_wgsl, exact=False))
op("Round", fuses=True, rows_apart=True, work=Work.ROUNDS)(_function("round_to_even", exact=True))
for _name, _wgsl in _COMPARISONS.items():
    op(_name, types=_COMPARABLE, fuses=True, rows_apart=True)(functools.partial(compare, _wgsl))
for _name, _wgsl in _LOGIC.items():
    op(_name, types={BOOL}, fuses=True, rows_apart=True)(functools.partial(logic, _wgsl))
for _name, _wgsl in (("Max", "maximum"), ("Min", "minimum")):
    op(_name, types=REALS | INTEGERS | dtypes.BYTES, fuses=True, rows_apart=True)(functools.partial(extreme, _wgsl))


@op("Mod", types=INTEGERS, fuses=True, rows_apart=True)
def modulo(b: Builder, left: Tensor, right: Tensor, *, fmod: int = 0) -> Tensor:
    literals = (str(not fmod).lower(),)
    return b.apply("elementwise.remainder_checked", left.dtype, left, right, literals=literals, checked=True)


@op("Neg", types=REALS | INTEGERS, fuses=True, rows_apart=True)
def negate(b: Builder, x: Tensor) -> Tensor:
    return subtract(b, filled(0, x.dtype), x) if x.dtype in INTEGERS else _unrounded("negate", b, x)


@op("Abs", types=REALS | INTEGERS, fuses=True, rows_apart=True)
def absolute(b: Builder, x: Tensor) -> Tensor:
    return extreme("maximum", b, x, negate(b, x)) if x.dtype in INTEGERS else _unrounded("absolute", b, x)


@op("ThresholdedRelu", fuses=True, rows_apart=True)
def thresholded_relu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(b, compare("greater", b, x, real(alpha)), x, real(0))


@op("Shrink", fuses=True, rows_apart=True)
def shrink(b: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    above = where(b, compare("greater", b, x, real(lambd)), subtract(b, x, real(bias)), real(0))
    return where(b, compare("less", b, x, real(-lambd)), add(b, x, real(bias)), above)


@op("IsInf", fuses=True, rows_apart=True)
def is_infinite(b: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    literals = tuple(str(bool(flag)).lower() for flag in (detect_negative, detect_positive))
    return b.apply("elementwise.test_infinity", BOOL, x, literals=literals)


@op("IsNaN", fuses=True, rows_apart=True)
def is_nan(b: Builder, x: Tensor) -> Tensor:
    return b.apply("elementwise.test_nan", BOOL, x)


@op("Sum", fuses=True, rows_apart=True, bound=bounds.summed)
def sum_all(b: Builder, *terms: Tensor) -> Tensor:
    return functools.reduce(functools.partial(add, b), terms)


@op("Where", types={BOOL}, fuses=True, rows_apart=True)
def where(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return b.apply(_for_type("choose", x), _common_type(x, y), condition, x, y)


@op("Clip", types=REALS | INTEGERS | dtypes.BYTES, fuses=True, rows_apart=True)
def clip(
    b: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None, *, min: float = -np.inf,
    max: float = np.inf,
) -> Tensor:  # fmt: skip
    if x.dtype not in REALS:
        x = extreme("maximum", b, x, b.reshape(low, ())) if low else x
        return extreme("minimum", b, x, b.reshape(high, ())) if high else x
    limit = float(np.finfo(x.dtype.numpy()).max)
    low, high = (b.reshape(v, ()) if v else real(np.clip(d, -limit, limit)) for v, d in ((low, min), (high, max)))
    return call(b, "clip", x, low, high)


@op("LeakyRelu", fuses=True, rows_apart=True)
def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return call(b, "leaky_relu", x, real(alpha))


@op("HardSigmoid", fuses=True, rows_apart=True, bound=bounds.activation)
def hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return call(b, "hard_sigmoid", x, real(alpha), real(beta), exact=False)


@op("BiasGelu", domains=CONTRIB, fuses=True, rows_apart=True, bound=bounds.activation)
@op("Gelu", domains=ONNX + CONTRIB, fuses=True, rows_apart=True, bound=bounds.activation)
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


def _check_cast(graph: Graph, node: ir.Node) -> None:
    source, target = node.inputs[0].dtype, node.outputs[0].dtype  # type: ignore[union-attr]
    assert source and target
    allowed = dtypes.FLOATS | INTEGERS | {BOOL, source} | (dtypes.BYTES if source == BOOL else set())
    require(target in allowed, f"a Cast from {dtypes.name(source)} to {dtypes.name(target)} has no kernel", Cause.TYPE)


_CAST: dict = {
    "types": dtypes.FLOATS | dtypes.QUANTIZED_INTEGERS | INTEGERS | {BOOL}, "check": _check_cast, "fuses": True,
    "rows_apart": True,
}  # fmt: skip


@op("Cast", **_CAST)
def cast(b: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = DataType(to)
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return b.apply(_for_type("to_bool", x), BOOL, x)
    if dtype in dtypes.FLOATS:
        return b.apply("elementwise.unchanged" if x.dtype in dtypes.FLOATS else "lib.to_float", FLOAT, x)
    if x.dtype in dtypes.FLOATS:
        return b.apply("elementwise.truncate_checked", dtype, x, checked=True)
    return b.apply("elementwise.unchanged_integers", dtype, x)


@op("CastLike", **_CAST)
def cast_like(b: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(b, x, to=like.dtype)


@op(CHOSEN_CAST[1], domains=CHOSEN_CAST[:1], types=(), fuses=True, rows_apart=True)
def chosen_cast(
    b: Builder, x: Tensor, condition: Tensor, *, parts: Sequence[Step], is_then: bool, follow: Follow
) -> Tensor:
    choices = (x, filled(0, x.dtype))[:: 1 if is_then else -1]
    return follow(parts, {parts[0].inputs[0]: where(b, condition, *choices)})
