"""onnxruntime's ops on weights of a few bits. The weights stay in those bits."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import ceil_div, product
from ..compiler.schedule.rows import FEW_ROWS
from ..compiler.tensor import Tensor, View
from ..dtypes import FLOAT
from ..errors import Cause, Declined
from ..graph.graph import Graph, attributes
from ..graph.passes.steps import Step
from . import bounds, movement
from .block_tiles import rounding_bound, tiled_product
from .block_weights import Blocking, BlockWeights, in_bindable_parts, unpack_last_axis
from .elementwise import add, multiply
from .few_rows import few_rows_product, side_by_side
from .matmul import matmul
from .quantize import dequantize, spread
from .registry import CONTRIB, Follow, Work, normalize_axis, op, require

# The values of bitsandbytes' two 4-bit codes, by `quant_type`: FP4, and the NF4 of QLoRA (Dettmers et al., 2023).
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
_CODE_BOOKS = [layout.constant(np.array(values, np.float32)) for values in ([*_FP4, *-_FP4], _NF4)]
_PRODUCT: dict = {"rows_apart": True, "work": Work.DEQUANTIZES | Work.MULTIPLIES}


def _check_weights(graph: Graph, node: ir.Node) -> None:
    require(attributes(node).get("bits", 4) in (2, 4, 8), "its weights do not have 2, 4 or 8 bits")
    is_fixed = all(value is None or graph.is_constant(value) for value in node.inputs[1:5])
    require(is_fixed, "its weights are not constant", Cause.NOT_CONSTANT)


def _middle(bits: int) -> View:
    """The zero point of unsigned codes that state none."""
    return layout.constant(np.array(1 << (bits - 1), DataType[f"UINT{bits}"].numpy()))


def _by_depth(rows: Known, N: int, length: int, bits: int) -> View:
    """One of the weights of MatMulNBits, which has a row for each column, as a matrix of this length by N."""
    if rows.dtype != DataType.UINT8:
        return layout.deferred(rows.dtype, (length, N), lambda: rows.read().reshape(N, length).T)
    dtype = DataType[f"UINT{bits}"]
    return layout.deferred(dtype, (length, N), lambda: unpack_last_axis(rows.read().reshape(N, -1), bits, length).T)


def _is_within(indices: Known, count: int) -> bool:
    return bool(((indices.read() >= 0) & (indices.read() < count)).all())


def _by_blocks(b: Builder, left: Tensor, parts: Sequence[BlockWeights], accuracy_level: int) -> Tensor:
    require(left.rank and left.shape[-1] == parts[0].depth, "its operands differ in depth")
    if product(left.shape[:-1]) <= FEW_ROWS:
        results = [few_rows_product(b, left, weights) for weights in parts]
    else:
        results = [tiled_product(b, left, weights, accuracy_level) for weights in parts]
    return movement.concat(b, *results, axis=-1)


def _together(b: Builder, steps: tuple[Step, ...], follow: Follow, dtype: DataType) -> list[Tensor] | None:
    origin, products = b.origin, []
    for step in steps:
        b.origin = step.node  # under which its weights are remembered
        with contextlib.suppress(Declined):  # its own turn will say why
            products.append(follow([step], {}))
    b.origin = origin
    return side_by_side(b, products, dtype) if len(products) == len(steps) else None


@op("MatMulNBits", domains=CONTRIB, check=_check_weights, stores_input=True, bound=rounding_bound, **_PRODUCT)
def matmul_n_bits(
    b: Builder, left: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None = None, order: Tensor | None = None,
    bias: Tensor | None = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
    trio: tuple[Step, ...] = (), place: int = 0, follow: Follow, result_type: DataType,
) -> Tensor:  # fmt: skip
    """`order` has the block of each position along K."""
    if trio and product(left.shape[:-1]) <= FEW_ROWS and (results := b.once(_together, trio, follow, result_type)):
        return results[place]
    require(min(K, N, block_size) > 0, "K, N or block_size is not positive")
    blocks, has_float_zeros = ceil_div(K, block_size), bool(zeros and zeros.dtype != DataType.UINT8)
    zero_count = blocks if has_float_zeros else ceil_div(blocks * bits, 8)
    counts = [(packed, blocks * block_size * bits // 8), (scales, blocks), (zeros, zero_count)]
    require(all(not x or product(x.shape) == N * count for x, count in counts), "its weights do not match K and N")
    require(not bias or bias.shape == (N,), "its bias does not match N")
    if not order and block_size >= 16 and block_size.bit_count() == 1:
        given = *map(b.known, (packed, scales, zeros)), Blocking(K, bits, block_size), N, b.target.binding_bytes
        result = _by_blocks(b, left, b.remember(in_bindable_parts, *given), accuracy_level)
        return add(b, result, bias) if bias else result
    codes, scale = (b.remember(_by_depth, b.known(x), N, length, bits) for x, length in ((packed, K), (scales, blocks)))
    zero = b.remember(_by_depth, b.known(zeros), N, blocks, bits) if zeros else _middle(bits)
    parameters: list[Tensor] = [scale, layout.broadcast(zero, scale.shape)]
    if order:
        is_sound = order.rank == 1 and order.shape[0] >= K and b.remember(_is_within, b.known(order), blocks)
        require(is_sound, "g_idx does not name a block for each position along K")
        order = movement.window(b, order, 0, 0, K)
        parameters, block_size = [movement.pick(b, parameter, order, 0) for parameter in parameters], 1
    if not has_float_zeros and not order:
        return matmul(
            b, left, dequantize(b, codes, *parameters, axis=0, block_size=block_size, output_dtype=FLOAT), bias
        )
    if not order:
        parameters = [spread(b, parameter, codes.shape, 0, block_size) for parameter in parameters]
    function, literals = ("dequantize_shifted", ()) if has_float_zeros else ("dequantize", ("false",))
    return matmul(b, left, b.apply(f"dequantize_linear.{function}", FLOAT, codes, *parameters, literals=literals), bias)


def _bnb_matrix(packed: Known, largest: Known, K: int, N: int, block_size: int) -> tuple[View, View]:
    """Its codes run through the rows of [N][K], high half first, and a block may span two rows."""
    step = gcd(K, block_size)

    def codes() -> np.ndarray:
        pairs = packed.read().reshape(-1, 1) >> np.array([4, 0], np.uint8) & 15
        return pairs.reshape(-1)[: N * K].reshape(N, K).T.view(DataType.UINT4.numpy())

    def scales() -> np.ndarray:
        return np.repeat(largest.read(), block_size // step)[: N * K // step].reshape(N, -1).T

    return layout.deferred(DataType.UINT4, (K, N), codes), layout.deferred(largest.dtype, (K // step, N), scales)


@op("MatMulBnb4", domains=CONTRIB, check=_check_weights, bound=bounds.summed_unseen, **_PRODUCT)
def matmul_bnb4(
    b: Builder, left: Tensor, packed: Tensor, largest: Tensor, *, K: int, N: int, block_size: int, quant_type: int,
    transB: int = 1, training_mode: int = 0,
) -> Tensor:  # fmt: skip
    require(min(K, N, block_size) > 0 and quant_type in (0, 1), "an attribute is out of range")
    fits = product(packed.shape) == ceil_div(K * N, 2) and product(largest.shape) == ceil_div(K * N, block_size)
    require(fits, "its weights do not match K and N")
    codes, scales = b.remember(_bnb_matrix, b.known(packed), b.known(largest), K, N, block_size)
    values = replace(_CODE_BOOKS[quant_type], shape=codes.shape, strides=(0, 0), picks=((codes, 1),))
    weights = multiply(b, values, spread(b, scales, codes.shape, 0, gcd(K, block_size)))
    return matmul(b, left, weights if transB else movement.transpose(b, weights))


def _check_table(graph: Graph, node: ir.Node) -> None:
    packed = [value for value in node.inputs[::3] if value and value.dtype == DataType.UINT8]
    require(all(map(graph.is_constant, packed)), "its packed table is not constant", Cause.NOT_CONSTANT)


def _unpacked(packed: Known, bits: int, length: int) -> View:
    shape = (*packed.shape[:-1], length)
    return layout.deferred(DataType[f"UINT{bits}"], shape, lambda: unpack_last_axis(packed.read(), bits, length))


@op(
    "GatherBlockQuantized", domains=CONTRIB, types={DataType.INT4, DataType.UINT4, DataType.UINT8}, check=_check_table,
    rows_apart=True, work=Work.DEQUANTIZES, cpu_passes=4,
)  # fmt: skip
def gather_block_quantized(
    b: Builder, codes: Tensor, indices: Tensor, scale: Tensor, zero: Tensor | None = None, *, gather_axis: int = 0,
    quantize_axis: int = 1, block_size: int = 128, bits: int = 4,
) -> Tensor:  # fmt: skip
    if codes.dtype == DataType.UINT8:
        is_last = normalize_axis(quantize_axis, codes.rank) == codes.rank - 1 == scale.rank - 1
        require(is_last and bits in (2, 4, 8), "its bytes are not packed along the last axis, in 2, 4 or 8 bits")
        blocks = int(scale.shape[-1])
        require(not zero or zero.shape == (*scale.shape[:-1], ceil_div(blocks * bits, 8)), "its zero points do not fit")
        codes = b.remember(_unpacked, b.known(codes), bits, int(codes.shape[-1]) * 8 // bits)
        zero = (
            b.remember(_unpacked, b.known(zero), bits, blocks) if zero else layout.broadcast(_middle(bits), scale.shape)
        )
    table = dequantize(b, codes, scale, zero, axis=quantize_axis, block_size=block_size)
    return movement.gather(b, table, indices, axis=gather_axis)
