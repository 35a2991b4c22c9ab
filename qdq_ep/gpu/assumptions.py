"""The known-answer test that an adapter takes before its first use, on the kernels' own functions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..compiler.buffers import Input
from ..compiler.target import Assumption, MatrixShape
from . import probes
from .device import Device
from .interrupts import deferred_interrupts
from .runner import Piece, Runner

_NAN, _INFINITY = float("nan"), float("inf")


def _to_int16(steps: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.rint(steps), nan=-_INFINITY).clip(-32768, 32767)


def _dot_bytes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x.view(np.int8).astype(np.int32) * y.view(np.int8)).reshape(-1, 4).sum(1)


# In the order of kernels/probe/assumptions.wgsl.jinja.
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "quantize": lambda x, y, z: _to_int16(x / y),
    "quantize_by_reciprocal": lambda x, y, z: _to_int16(x * y),
    "dequantize": lambda x, y, z: x * y,
    "round_to_even": lambda x, y, z: np.rint(x),
    "add_ieee": lambda x, y, z: x + y,
    "multiply_add": lambda x, y, z: x * y + z,
    "add_subtract": lambda x, y, z: x + y - z,
    "divide": lambda x, y, z: x / y,
    "relu_of_larger": lambda x, y, z: np.maximum(np.maximum(x, y), 0),
    "exponential": lambda x, y, z: np.exp(x),
    "square_root": lambda x, y, z: np.sqrt(x),
    "logarithm": lambda x, y, z: np.log(x),
    "dot_bytes": lambda x, y, z: _dot_bytes(x, y),
}


def _questions() -> Iterator[tuple[Assumption, str, tuple[Any, ...]]]:
    """Each has a multiple of four values for up to three operands."""
    rng = np.random.default_rng(0)
    halves, scales = np.arange(-128, 128, dtype=np.float32) + 0.5, rng.uniform(0.001, 3, 256).astype(np.float32)
    for direction in (-_INFINITY, halves * scales, _INFINITY):
        yield Assumption.TIES, "quantize", (np.nextafter(halves * scales, direction), scales)
    yield Assumption.TIES, "quantize_by_reciprocal", (halves, 1)
    yield Assumption.TIES, "round_to_even", (halves,)

    tiny = [1e-45, 1e-40, -3e-39, 2e-38]
    yield Assumption.SUBNORMALS, "quantize", (tiny, 1e-41)
    yield Assumption.SUBNORMALS, "dequantize", ([3, -127, 2, 255], tiny)
    yield Assumption.SUBNORMALS, "add_ieee", (tiny, -1.5e-38)

    special = [_NAN, _INFINITY, -_INFINITY, 0]
    for function in ("quantize", "quantize_by_reciprocal", "divide", "relu_of_larger"):
        yield Assumption.NAN, function, (special, 2)
    yield Assumption.NAN, "relu_of_larger", (2, special)
    yield Assumption.NAN, "divide", ([0, 1, -1, _INFINITY], 0)
    yield Assumption.NAN, "multiply_add", (special, [1, 0, 1, 1], [1, 1, _INFINITY, _NAN])
    yield Assumption.NAN, "exponential", ([_NAN, _INFINITY, -_INFINITY, -3e38],)
    for function in ("square_root", "logarithm"):
        yield Assumption.NAN, function, ([_NAN, _INFINITY, -1, 0],)

    codes = np.concatenate([np.repeat([-128, 127], 8).astype(np.int8), rng.integers(-128, 128, 48, np.int8)]).view(
        np.float32
    )
    yield Assumption.DOT_PRODUCTS, "dot_bytes", (codes, codes)
    yield Assumption.DOT_PRODUCTS, "dot_bytes", (codes, np.roll(codes, 2))

    x, y = rng.uniform(1, 2, (2, 16)).astype(np.float32)
    yield Assumption.CONTRACTION, "multiply_add", (x, y, -(x * y))
    yield Assumption.CONTRACTION, "add_subtract", (x, 1024 * y, 1024 * y)


def _broken_by_functions(device: Device) -> frozenset[Assumption]:
    rows, expected, topics = [], [], []
    for assumption, function, given in _questions():
        operands = np.stack(np.broadcast_arrays(*(np.float32(values) for values in (*given, 0, 0)[:3])))
        number = np.full(operands.shape[1], list(_FUNCTIONS).index(function), np.uint32).view(np.float32)
        rows.append(np.vstack([number, operands]).reshape(4, -1, 4).swapaxes(0, 1))
        with np.errstate(all="ignore"):
            expected.append(_FUNCTIONS[function](*operands).astype(np.float32).reshape(-1, 4))
        topics += [assumption] * len(rows[-1])
    packages = "quantize_linear", "dequantize_linear", "elementwise"
    answers = probes.ask(device, "assumptions", np.concatenate(rows), len(topics), packages)
    right = np.concatenate(expected)
    is_right = ((answers == right) | (np.isnan(answers) & np.isnan(right))).all(1)
    return frozenset(topic for topic, passed in zip(topics, is_right) if not passed)


def _matrix_question(device: Device, shape: MatrixShape) -> tuple[Piece, np.ndarray]:
    """With its answer. Small integers keep float sums exact in any order."""
    rows, columns = probes.MATRIX_SIDE * shape.rows, probes.MATRIX_SIDE * shape.columns
    lines: np.ndarray = np.random.default_rng(0).integers(-128, 128, (rows + columns, shape.depth), np.int8)
    lines[[0, rows]], lines[[1, rows + 1]] = -128, 127
    if not shape.is_integer:
        lines = lines.astype(np.float16)
        lines[2] *= np.float16(2**-24)  # subnormal
        lines[[3, 4, rows + 2], [0, 1, 2]] = _NAN, _INFINITY, 0
    with np.errstate(invalid="ignore"):
        answer = (lines[:rows, None].astype(np.float64) * lines[rows:]).sum(2)
    kernel = probes.matrix_products(shape, Input(lines.nbytes, "x"), workgroups=1, rounds=1)
    return probes.piece(device, [kernel], lines.view(np.int32 if shape.is_integer else np.float32)), answer.ravel()


@functools.cache
def broken_assumptions(device: Device) -> frozenset[Assumption]:
    with deferred_interrupts():
        questions = [_matrix_question(device, shape) for shape in device.target.matrix_shapes]
        device.compile([piece.plan.dispatches[0] for piece, _ in questions])  # side by side with the other shader
        broken = _broken_by_functions(device)
        for piece, answer in questions:
            if not np.array_equal(Runner(device).run([piece])["y"], answer, equal_nan=True):
                return broken | {Assumption.MATRICES}
    return broken
