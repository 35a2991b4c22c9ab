"""QuantizeLinear and DequantizeLinear."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Shape, ceil_div, hint, product
from ..compiler.spec import Anchor
from ..compiler.tensor import Apply, Dequantized, Joined, RowReduction, Tensor, View
from ..dtypes import FLOAT, INT32
from ..graph.graph import Graph, input_at
from .code_sums import quantized_sum
from .registry import CONTRIB, ONNX, Work, normalize_axis, op, require

_CODES = dtypes.QUANTIZED_INTEGERS | dtypes.MINIFLOATS
_TAME_SCALES = (2.0**-40, 2.0**40)  # within these, neither dequantized values nor their products are subnormal
_SMALLEST_SAFE_SCALE = 2.0**-100  # below it, a flushed subnormal would have been a nonzero step


def narrow(b: Builder, x: Tensor, dtype: DataType) -> Tensor:
    """Round a float to a 16-bit type. Kernels compute in f32, so a wider type needs nothing."""
    return x if dtype == FLOAT else b.apply("lib.narrow", dtype, x, literals=(dtype.name,))


def spread(b: Builder, parameter: Tensor, shape: Shape, axis: int, block: int) -> Tensor:
    """A scale or zero point, arranged to broadcast against its tensor."""
    if product(parameter.shape) == 1:
        return b.reshape(parameter, ())
    axis = normalize_axis(axis, len(shape))
    expected = (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :]) if block else (shape[axis],)
    require(
        parameter.shape == expected,
        f"a scale or zero point has shape {[*map(hint, parameter.shape)]}, not {[*map(hint, expected)]}",
    )
    if not block:
        return b.reshape(parameter, tuple(size if a == axis else 1 for a, size in enumerate(shape)))
    blocks = tuple(block if a == axis else 1 for a in range(len(shape)))
    return replace(b.store(parameter), shape=shape, blocks=blocks if block > 1 else None)


def _side_by_side(scales: Known, zeros: Known) -> list[View]:
    return layout.constants(scales.read().astype(np.float32), zeros.read().astype(np.int32))


def _in_one_buffer(b: Builder, scale: Tensor, zero: Tensor) -> Sequence[Tensor]:
    """Constant vectors share a binding, so that a unit with three pairs of them is within WebGPU's eight."""
    scales, zeros = b.known(scale), b.known(zero)
    if scales is None or zeros is None or scales.size <= 1 or scales.shape != zeros.shape:
        return scale, zero
    return b.remember(_side_by_side, scales, zeros)


def _parameters(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int) -> list[Tensor]:
    require(block >= 0, "block_size is negative")
    require(not zero or product(zero.shape) == product(scale.shape), "the scale and the zero point differ in shape")
    if zero and scale.rank == 1 and zero.dtype not in dtypes.MINIFLOATS:
        scale, zero = _in_one_buffer(b, scale, zero)
    return [spread(b, parameter, x.shape, axis, block) for parameter in (scale, zero) if parameter]


def _extremes(scale: Known) -> tuple[float, float]:
    magnitudes = np.abs(scale.read().astype(np.float32, copy=False))
    return float(magnitudes.min()), float(magnitudes.max())


def _magnitudes(b: Builder, scale: Tensor) -> tuple[float, float] | None:
    """The least and greatest magnitude of a constant scale."""
    known = b.known(scale)
    return b.remember(_extremes, known) if known and known.size else None


def _are_tame(magnitudes: tuple[float, float] | None) -> bool:
    return magnitudes is not None and _TAME_SCALES[0] <= magnitudes[0] and magnitudes[1] <= _TAME_SCALES[1]


def may_be_subnormal(x: Tensor) -> bool:
    return isinstance(x, Dequantized) and x.may_be_subnormal


def is_per_tensor(x: Dequantized) -> bool:
    return all(map(layout.is_single, x.arguments[1:]))


def _check_dequantize(graph: Graph, node: ir.Node) -> None:
    value = input_at(node, 2)
    zero = graph.constant(value) if value and value.dtype and value.dtype.name.startswith("FLOAT8") else None
    if zero is not None:
        require(not zero.astype(np.float32).any(), "a float8 zero point must be zero")


@op(
    "DequantizeLinear", domains=ONNX + CONTRIB, types=_CODES | {INT32}, check=_check_dequantize,
    fuses=True, rows_apart=True, work=Work.DEQUANTIZES,
)  # fmt: skip
def dequantize(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    dtype = DataType(output_dtype) if output_dtype else scale.dtype
    require(dtype in dtypes.FLOATS, f"it cannot give {dtypes.name(dtype)}")
    any_scale = not _are_tame(_magnitudes(b, scale))
    literals = [*["vec4i()"] * (zero is None), str(any_scale).lower()]
    function = "dequantize_linear.dequantize"
    if x.dtype in dtypes.MINIFLOATS:
        function, literals = function + "_minifloat", [*literals, x.dtype.name]
    if dtype != FLOAT:
        function, literals = function + "_narrow", [*literals, dtype.name]
    parameters = _parameters(b, x, scale, zero, axis, block_size)
    how: dict[str, Any] = {"kind": Dequantized, "literals": tuple(literals), "may_be_subnormal": any_scale}
    return b.apply(function, dtype, x, *parameters, **how)


def _is_exact(x: Tensor) -> bool:
    """Whether it has the oracle's very bits, given the oracle's codes, 16-bit floats and stored tensors."""
    x = x.current
    if isinstance(x, View | Dequantized) or (isinstance(x, Anchor) and x.exact) or isinstance(x, Joined):
        return True
    if isinstance(x, RowReduction):
        return x.kind == "max"
    return isinstance(x, Apply) and (x.function == "lib.narrow" or (x.exact and all(map(_is_exact, x.arguments))))


def ends_a_stage(values: DataType | None, codes: DataType | None) -> bool:
    """Whether the roundings before a Q are far below its step. Else it must be exact, and is judged alone."""
    return values == FLOAT and codes is not None and codes.bitwidth <= 8


def _undoes(b: Builder, x: Tensor, dtype: DataType, scale: Tensor, zero: Tensor | None) -> bool:
    """Whether quantizing gives back the very codes that x was dequantized from."""
    if not isinstance(x, Dequantized) or x.codes.dtype != dtype or may_be_subnormal(x) or not is_per_tensor(x):
        return False
    if x.dtype != FLOAT:  # rounding may have moved it by a step
        return False
    zeros = [0 if tensor is None else b.scalar(tensor) for tensor in (x.zero, zero)]
    return all(old is not None and old == new for old, new in [(b.scalar(x.scale), b.scalar(scale)), zeros])


@op(
    "QuantizeLinear", domains=ONNX + CONTRIB, types=dtypes.FLOATS | {INT32}, fuses=True,
    rows_apart=True, work=Work.QUANTIZES,
)  # fmt: skip
def quantize(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Tensor:  # fmt: skip
    dtype = zero.dtype if zero else DataType(output_dtype or DataType.UINT8)
    require(dtype in _CODES, f"it cannot give {dtypes.name(dtype)}")
    require(not precision or DataType(precision) in dtypes.FLOATS, "it divides in neither float32 nor a 16-bit float")
    division = dtypes.division_type(b.opset, scale.dtype, precision)
    magnitudes = _magnitudes(b, scale)
    parameters = _parameters(b, x, scale, zero, axis, block_size)
    is_plain = division == FLOAT and dtype in dtypes.QUANTIZED_INTEGERS
    x = x.current
    if is_plain and layout.is_single(parameters[0]):
        if isinstance(x, Joined) and dtype.bitwidth >= 8:
            parts = tuple(quantize(b, part, scale, zero, output_dtype=dtype, precision=FLOAT) for part in x.parts)
            return replace(x, dtype=dtype, parts=parts, origin=b.origin)
        if _undoes(b, x, dtype, scale, zero):
            assert isinstance(x, Dequantized)
            return x.codes
        if _are_tame(magnitudes) and (codes := quantized_sum(b, x, dtype, parameters[0], [*parameters, None][1])):
            return codes

    x, parameters[0] = (_to_division_type(b, operand, division) for operand in (x, parameters[0]))
    exact = _is_exact(x)
    require(
        exact or not magnitudes or magnitudes[0] >= _SMALLEST_SAFE_SCALE,
        "its scale is so small that subnormal inputs matter, and GPUs flush those",
    )
    function = "quantize_linear.quantize"
    if dtype in dtypes.MINIFLOATS:
        minus_zero, rounding = f"vec4i({1 << (dtype.bitwidth - 1)})", dtype if division == FLOAT else division
        formats = (*[minus_zero] * (zero is None), dtype.name, str(bool(saturate)).lower(), rounding.name)
        return b.apply(function + "_minifloat", dtype, x, *parameters, literals=formats)
    literals = ["vec4i()"] * (zero is None) + [f"{limit}.0" for limit in dtypes.integer_range(dtype)]
    if division != FLOAT:
        function, literals = function + "_narrow", [*literals, division.name]
    elif not exact and ends_a_stage(x.dtype, dtype) and _are_tame(magnitudes) and (known := b.known(parameters[0])):
        parameters[0] = layout.constant(1 / known.read().astype(np.float32))
        if steps := _sums_as_steps(b, x, parameters[0]):
            return b.apply("quantize_linear.to_integer", dtype, steps, *parameters[1:], literals=tuple(literals))
        function += "_by_reciprocal"
    return b.apply(function, dtype, x, *parameters, literals=tuple(literals))


def _sums_as_steps(b: Builder, x: Tensor, reciprocal: Tensor) -> Tensor | None:
    """Where `x` is an integer kernel's result, the reciprocal joins its terms, which many results share."""
    if not isinstance(x, Apply) or x.function != "lib.rescale":
        return None
    if not all(found and found[1] <= _TAME_SCALES[1] for found in (_magnitudes(b, term) for term in x.arguments[1:])):
        return None
    steps = b.apply("lib.rescale_to_steps", FLOAT, *x.arguments, reciprocal, exact=False)
    steps.origin = x.origin
    return steps


def _to_division_type(b: Builder, operand: Tensor, division: DataType) -> Tensor:
    if operand.dtype == INT32:
        operand = b.apply("lib.to_float", FLOAT, operand)
    return operand if operand.dtype == division else narrow(b, operand, division)
