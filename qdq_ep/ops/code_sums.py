"""The unit Q(DQ(a) + DQ(b)) in integers. Two bytes have so few values that a formula can be checked on every pair."""

from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.tensor import Apply, Dequantized, Tensor
from ..dtypes import FLOAT, INT32

_SIGNS = {"elementwise.add": 1, "elementwise.subtract": -1}
_NUDGES = np.array([0, 1, -1, 2, -2, 3, -3])  # of a weight, from the nearest integer
_NEAR_A_TIE = 2**-8  # steps; pairs further away cannot tell the nudges apart


class Coding(NamedTuple):
    dtype: DataType
    scale: float
    zero: int


class Formula(NamedTuple):
    """`clamp((a * left + b * right + offset) >> shift, lowest, highest)`, in int32."""

    left: int
    right: int
    offset: int
    shift: int
    lowest: int
    highest: int


def fit(left: Coding, right: Coding, result: Coding, sign: int, has_relu: bool) -> Formula | None:
    """None where no straight line separates the results, as when ties are exact and go to the even side."""
    a, b = (np.arange(256) + dtypes.integer_range(coding.dtype)[0] for coding in (left, right))
    x, y = ((codes - c.zero).astype(np.float32) * np.float32(c.scale) for codes, c in ((a, left), (b, right)))
    steps = (x[:, None] + np.float32(sign) * y) / np.float32(result.scale)
    lowest, highest = dtypes.integer_range(result.dtype)
    lowest = max(lowest, result.zero) if has_relu else lowest
    shift = 30 - int(np.ceil(np.log2(float(np.abs(steps).max()) + 512)))
    if shift < 16 or result.scale < 0:
        return None
    nearest = np.rint(steps)
    wanted = (nearest.astype(np.int32) + result.zero).clip(lowest, highest)
    ratios = left.scale / result.scale, sign * right.scale / result.scale
    lefts, rights = (round(ratio * 2**shift) + _NUDGES for ratio in ratios)
    ideal = ((2 * result.zero + 1) << (shift - 1)) - left.zero * lefts[:, None] - right.zero * rights

    # Each pair near a tie bounds the offset from one side.
    i, j = np.nonzero(np.abs(steps - nearest) > 0.5 - _NEAR_A_TIE)
    room = (wanted[i, j].astype(np.int64) << shift) - a[i] * lefts[:, None, None] - b[j] * rights[:, None]
    least = room.max(2, initial=-(2**62), where=wanted[i, j] > lowest)
    most = room.min(2, initial=2**62, where=wanted[i, j] < highest) + (1 << shift) - 1
    feasible = np.argwhere(least <= most)
    if not len(feasible):
        return None
    k, m = feasible[0]
    offset = np.clip(ideal[k, m], least[k, m], most[k, m])
    sums = a[:, None] * lefts[k] + (b * rights[m] + offset)
    if np.abs(sums).max() < 2**31 and np.array_equal((sums >> shift).clip(lowest, highest), wanted):
        return Formula(int(lefts[k]), int(rights[m]), int(offset), shift, lowest, highest)
    return None


def _coding(b: Builder, dtype: DataType, scale: Tensor, zero: Tensor | None) -> Coding | None:
    numbers = b.scalar(scale), 0 if zero is None else b.scalar(zero)
    return Coding(dtype, *numbers) if dtype in dtypes.BYTES and scale.dtype == FLOAT and None not in numbers else None


def _integer(value: int) -> Tensor:
    return layout.constant(np.int64(value).astype(np.int32))


def quantized_sum(b: Builder, x: Tensor, dtype: DataType, scale: Tensor, zero: Tensor | None) -> Tensor | None:
    """The codes of `x`, if it is such a sum or difference, perhaps with a Relu. `scale` is neither tiny nor huge."""
    has_relu = isinstance(x, Apply) and x.function == "elementwise.relu"
    total = x.operands[0].current if has_relu else x
    if not isinstance(total, Apply) or total.function not in _SIGNS:
        return None
    terms = [term for operand in total.arguments if isinstance(term := operand.current, Dequantized)]
    codings = [_coding(b, t.codes.dtype, t.scale, t.zero) for t in terms if t.dtype == FLOAT and not t.may_be_subnormal]
    codings.append(_coding(b, dtype, scale, zero))
    if len(codings) < 3 or not all(codings):
        return None
    if not (formula := b.remember(fit, *codings, _SIGNS[total.function], has_relu)):
        return None
    weighted = [b.apply("lib.weigh_codes", INT32, term.codes, _integer(weight)) for term, weight in zip(terms, formula)]
    sums = b.apply("lib.offset_sums", INT32, *weighted)
    for part, replaced in zip((*weighted, sums), (*terms, total)):
        part.origin = replaced.origin
    return b.apply("lib.fixed_point_to_codes", dtype, sums, *map(_integer, formula[2:]))
