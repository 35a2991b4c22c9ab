"""Elementwise ops that take a series, or more than one exponential."""

import functools

import numpy as np

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT, REALS
from . import bounds
from .elementwise import call, cast, real
from .registry import op

_MULTIPLIED = (1, 2, 3, 4)  # exponents


def _call(function: str, b: Builder, *arguments: Tensor) -> Tensor:
    return b.apply(f"transcendental.{function}", FLOAT, *arguments, exact=False)


def _tangent_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    return 16, (sample.result + 1) ** 2


_FUNCTIONS = {
    "Sin": ("sine", bounds.absolute),
    "Cos": ("cosine", bounds.absolute),
    "Tan": ("tangent", _tangent_bound),
    "Asin": ("arc_sine", bounds.absolute),
    "Acos": ("arc_cosine", bounds.absolute),
    "Atan": ("arc_tangent", bounds.absolute),
    "Sinh": ("hyperbolic_sine", bounds.exponential),
    "Cosh": ("hyperbolic_cosine", bounds.exponential),
    "Asinh": ("area_sine", bounds.absolute),
    "Acosh": ("area_cosine", bounds.absolute),
    "Atanh": ("area_tangent", bounds.absolute),
    "Softplus": ("softplus", bounds.activation),
    "Mish": ("mish", bounds.activation),
}
for _name, (_wgsl, _bound) in _FUNCTIONS.items():
    op(_name, fuses=True, rows_apart=True, bound=_bound, cpu_passes=4)(functools.partial(_call, _wgsl))


def _unit_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    given = sample.attributes
    return 16, sample.result + abs(given.get("alpha", 2) * given.get("gamma", 1))


@op("Selu", fuses=True, rows_apart=True, bound=_unit_bound)
def selu(b: Builder, x: Tensor, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232) -> Tensor:
    return _call("exponential_unit", b, x, real(alpha), real(gamma), real(1))


@op("Elu", fuses=True, rows_apart=True, bound=_unit_bound)
def elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return selu(b, x, alpha=alpha, gamma=1)


@op("Celu", fuses=True, rows_apart=True, bound=_unit_bound)
def celu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _call("exponential_unit", b, x, real(alpha), real(1), real(alpha))


def _power_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    exponent = sample.others[0]
    is_simple = exponent.size == 1 and exponent.item() in (0.5, *_MULTIPLIED)
    return bounds.rounded(sample) if is_simple else bounds.exponential(sample)


@op("Pow", fuses=True, rows_apart=True, bound=_power_bound)
def power(b: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    known = b.scalar(exponent) if layout.is_single(exponent) else None
    if known not in (0.5, *_MULTIPLIED):
        return _call("power", b, x, exponent if exponent.dtype in REALS else cast(b, exponent, to=FLOAT))
    x = b.reshape(x, (1,) * (exponent.rank - x.rank) + x.shape)
    if known == 0.5:
        return call(b, "square_root", x, exact=False)
    result = x
    for _ in range(int(known) - 1):
        result = call(b, "multiply", result, x, exact=known == 2)
    return result
