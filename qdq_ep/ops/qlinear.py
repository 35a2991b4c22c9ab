"""The operator-oriented spellings. Each is the QDQ unit that it stands for."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from .. import dtypes
from ..compiler.builder import Builder
from ..compiler.dims import product
from ..compiler.tensor import Tensor
from ..dtypes import BYTES, FLOAT
from ..errors import Cause
from ..graph.graph import Graph, input_at
from ..graph.passes.tables import WHOLE_UNITS
from . import bounds, elementwise, movement
from .conv import geometry
from .dynamic_quantize import dynamic_quantize
from .gemm import Operand
from .integer_conv import convolve_codes
from .matmul import as_matrices, integer_product, without_added_axes
from .normalization import softmax_along
from .pool import average_pool
from .quantize import dequantize, quantize
from .reduce import global_pool
from .registry import CONTRIB, Check, Work, op, require
from .window import check_dimensions


def _weights_at(*indices: int) -> Check:
    def check(graph: Graph, node: ir.Node) -> None:
        values = [input_at(node, index) for index in indices]
        check_dimensions(node, values[0])
        is_fixed = all(value is None or graph.is_constant(value) or value.is_graph_input() for value in values)
        require(is_fixed, "its weights are computed by the graph, so they cannot be packed ahead", Cause.NOT_CONSTANT)

    return check


def _convolution_operands(b: Builder, x: Operand, w: Operand) -> tuple[Operand, Operand]:
    """The input has one scale and zero point; the weights have one, or one for each filter."""
    require(
        all(product(parameter.shape) == 1 for parameter in x.parameters),
        "its input has more than one scale",
        Cause.GRANULARITY,
    )
    x_scale, x_zero = (parameter and b.reshape(parameter, ()) for parameter in x[1:])
    w_scale, w_zero = (p and b.reshape(p, (product(p.shape), *[1] * (w.codes.rank - 1))) for p in w[1:])
    return Operand(x.codes, x_scale, x_zero), Operand(w.codes, w_scale, w_zero)


@op(
    "QLinearConv", types=BYTES, check=_weights_at(3, 4, 5), attributes_of=[geometry], rows_apart=True,
    work=Work.QUANTIZES | Work.MULTIPLIES, bound=bounds.rounded, result_scale=6,
)  # fmt: skip
def qlinear_conv(
    b: Builder, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor, scale: Tensor,
    zero: Tensor, bias: Tensor | None = None, **attributes: Any,
) -> Tensor:  # fmt: skip
    operands = _convolution_operands(b, Operand(x, x_scale, x_zero), Operand(w, w_scale, w_zero))
    return quantize(b, convolve_codes(b, *operands, bias, *geometry(x, w, bias, **attributes)), scale, zero)


@op(
    "ConvInteger", types=BYTES, check=_weights_at(1, 3), attributes_of=[geometry], rows_apart=True,
    work=Work.MULTIPLIES,
)  # fmt: skip
def conv_integer(
    b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    operands = _convolution_operands(b, Operand(x, None, x_zero), Operand(w, None, w_zero))
    return convolve_codes(b, *operands, None, *geometry(x, w, None, **attributes))


def _product(b: Builder, left: Operand, right: Operand, bias: Tensor | None = None) -> Tensor:
    """A vector of parameters runs along the rows of the left operand, or the columns of the right."""

    def arranged(parameter: Tensor | None, trailing: tuple[int, ...]) -> Tensor | None:
        if parameter is None or parameter.rank > 1:
            return parameter
        return b.reshape(parameter, () if product(parameter.shape) == 1 else parameter.shape + trailing)

    matrices = as_matrices(b, left.codes, right.codes)
    result = integer_product(
        b,
        Operand(matrices[0], arranged(left.scale, (1,)), arranged(left.zero, (1,))),
        Operand(matrices[1], arranged(right.scale, ()), arranged(right.zero, ())),
        bias,
    )
    require(result, "its parameters vary along the depth, or its sums could overflow int32", Cause.SUM_OVERFLOW)
    assert result
    return without_added_axes(b, result, left.codes, right.codes)


@op("MatMulInteger", types=BYTES, rows_apart=True, work=Work.MULTIPLIES)
def matmul_integer(
    b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return _product(b, Operand(x, None, x_zero), Operand(w, None, w_zero))


def _is_scalar(scale: Tensor) -> bool:
    return scale.rank <= 1 and product(scale.shape) == 1


def _scaled_product(b: Builder, left: Operand, right: Operand, bias: Tensor | None) -> Tensor:
    """onnxruntime applies a scale of any but the usual shapes to the finished result, bias and all."""
    assert left.scale and right.scale
    ranks = left.codes.rank, right.codes.rank
    require(max(left.scale.rank, right.scale.rank) <= max(1, min(ranks)), "its scales have more axes than its operands")
    require(not bias or (_is_scalar(left.scale) and right.scale.rank <= 1), "onnxruntime would scale its bias too")
    require(not bias or (ranks[1] > 1 and bias.shape == right.codes.shape[-1:]), "its bias does not match its columns")
    return _product(b, left, right, bias)


@op(
    "MatMulIntegerToFloat", domains=CONTRIB, types=BYTES, rows_apart=True,
    work=Work.DEQUANTIZES | Work.MULTIPLIES, bound=bounds.summed_unseen,
)  # fmt: skip
def matmul_integer_to_float(
    b: Builder, x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, x_zero: Tensor | None = None,
    w_zero: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The fusion that makes this op cannot tell its scales apart, so their shapes decide which is which."""
    if _is_scalar(x_scale):
        is_swapped = w_scale.rank > 1 and w_scale.shape[-2] != 1
    else:
        is_swapped = x_scale.rank == 1 or x_scale.shape[-1] != 1
    x_scale, w_scale = (w_scale, x_scale) if is_swapped else (x_scale, w_scale)
    require(_is_scalar(x_scale) or x_scale.rank > 1, "both of its scales run along the columns")
    return _scaled_product(b, Operand(x, x_scale, x_zero), Operand(w, w_scale, w_zero), bias)


@op(
    "DynamicQuantizeMatMul", domains=CONTRIB, types={FLOAT}, work=Work.QUANTIZES | Work.MULTIPLIES,
    bound=bounds.summed_unseen,
)  # fmt: skip
def dynamic_quantize_matmul(
    b: Builder, x: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    return _scaled_product(b, Operand(*dynamic_quantize(b, x)), Operand(w, w_scale, w_zero), bias)


@op(
    "QLinearMatMul", types=BYTES, rows_apart=True, work=Work.QUANTIZES | Work.MULTIPLIES,
    bound=bounds.rounded, result_scale=6,
)  # fmt: skip
def qlinear_matmul(
    b: Builder, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor, scale: Tensor,
    zero: Tensor,
) -> Tensor:  # fmt: skip
    result = _product(b, Operand(x, x_scale, x_zero), Operand(w, w_scale, w_zero))
    return quantize(b, result, scale, zero, axis=-2, precision=FLOAT)


def _check_gemm(graph: Graph, node: ir.Node) -> None:
    require(bool(input_at(node, 7)) == bool(input_at(node, 8)), "it has only one of y_scale and y_zero_point")


@op(
    "QGemm", domains=CONTRIB, types=BYTES, check=_check_gemm, rows_apart=True,
    work=Work.QUANTIZES | Work.MULTIPLIES, bound=bounds.summed_unseen, result_scale=7,
)  # fmt: skip
def qgemm(
    b: Builder, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    bias: Tensor | None = None, scale: Tensor | None = None, zero: Tensor | None = None, *, alpha: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    require(x.rank == w.rank == 2, "its operands are not matrices")
    left, right = (movement.transpose(b, codes) if flipped else codes for codes, flipped in ((x, transA), (w, transB)))
    x_scale = x_scale if alpha == 1 else elementwise.multiply(b, x_scale, elementwise.real(alpha))
    result = _product(b, Operand(left, x_scale, x_zero), Operand(right, w_scale, w_zero), bias)
    return quantize(b, result, scale, zero) if scale else result


def _unit(lower: Callable[..., Tensor], operands: int) -> Callable[..., Tensor]:
    """An op whose inputs are (codes, scale, zero point) for each operand, then the result's scale and zero point."""

    def unit(b: Builder, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
        values = [dequantize(b, *inputs[3 * index : 3 * index + 3]) for index in range(operands)]
        rank = values[0].rank
        if channels_last:
            values = [movement.transpose(b, values[0], perm=(0, rank - 1, *range(1, rank - 1)))]
        codes = quantize(b, lower(b, *values, **attributes), *inputs[3 * operands :], output_dtype=inputs[0].dtype)
        return movement.transpose(b, codes, perm=(0, *range(2, rank), 1)) if channels_last else codes

    return unit


def _check_pool(graph: Graph, node: ir.Node) -> None:
    check_dimensions(node)
    counts_overhang = node.attributes.get_int("ceil_mode") and node.attributes.get_int("count_include_pad")
    require(not counts_overhang, "onnxruntime's op counts the ceil_mode overhang, unlike AveragePool")


def _softmax(b: Builder, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    """`opset` says whether the axes from `axis` on are merged, but does not change its default."""
    return softmax_along(b, x, axis, merged=opset < 13)


_UNITS: list[tuple[str, Callable[..., Tensor], int]] = [
    ("QLinearAdd", elementwise.add, 2),
    ("QLinearMul", elementwise.multiply, 2),
    ("QLinearLeakyRelu", elementwise.leaky_relu, 1),
    ("QLinearSigmoid", lambda b, x: elementwise.call(b, "sigmoid", x, exact=False), 1),
    ("QLinearSoftmax", _softmax, 1),
    ("QLinearGlobalAveragePool", lambda b, x: global_pool("mean", b, x), 1),
    ("QLinearAveragePool", average_pool, 1),
]
for _name, _lower, _operands in _UNITS:
    op(
        _name,
        domains=CONTRIB,
        types=BYTES,
        check=_check_pool if _lower is average_pool else None,
        fuses="Pool" not in _name,
        attributes_of=[_lower],
        rows_apart=True,
        work=Work.QUANTIZES,
        bound=None if _name in WHOLE_UNITS else bounds.rounded,
        result_scale=3 * _operands,
    )(_unit(_lower, _operands))


@op(
    "QLinearConcat", domains=CONTRIB, types={FLOAT}, rows_apart=True, work=Work.QUANTIZES,
    result_scale=0,
)  # fmt: skip
def qlinear_concat(b: Builder, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = (dequantize(b, *inputs[index : index + 3]) for index in range(0, len(inputs), 3))
    return movement.concat(b, *(quantize(b, part, scale, zero) for part in parts), axis=axis)


@op(
    "QLinearWhere", domains=CONTRIB, types={dtypes.BOOL}, fuses=True, rows_apart=True,
    work=Work.QUANTIZES, bound=bounds.rounded,
)  # fmt: skip
def qlinear_where(b: Builder, condition: Tensor, *inputs: Tensor) -> Tensor:
    chosen = elementwise.where(b, condition, dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:6]))
    return quantize(b, chosen, *inputs[6:])
