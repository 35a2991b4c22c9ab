"""The ops that spell attention as one node: onnx's Attention, and onnxruntime's three."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size, product
from ..compiler.schedule.attention import MaskedRows
from ..compiler.tensor import Tensor
from ..dtypes import BOOL, FLOAT
from . import bounds
from .attention import as_mask, as_operand, attend, attention_bound, scored
from .elementwise import add, call, cast, compare, divide, filled, logic, multiply, real, where
from .indexing import is_at_most
from .matmul import matmul
from .movement import concat, positions, transpose, window
from .qlinear import matmul_integer_to_float
from .quantize import narrow
from .registry import CONTRIB, Work, never_read, op, require

_LOWEST = float(np.finfo(np.float32).min)
_BY_HEAD = (0, 2, 1, 3)


def split_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    require(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, "its heads do not divide its width")
    return transpose(b, b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), perm=_BY_HEAD)


def join_heads(b: Builder, x: Tensor, dtype: DataType) -> Tensor:
    images, heads, tokens, width = x.shape
    return b.reshape(transpose(b, narrow(b, x, dtype), perm=_BY_HEAD), (images, tokens, heads * width))


def _after(b: Builder, past: Tensor | None, new: Tensor) -> Tensor:
    return concat(b, past if past.dtype == new.dtype else cast(b, past, to=FLOAT), new, axis=2) if past else new


def for_each_query_head(b: Builder, x: Tensor, heads: Size) -> Tensor:
    """Neighbouring heads of the queries share one of these keys or values."""
    batch, key_heads, *rest = x.shape
    return as_operand(b, b.reshape(x, (batch, key_heads, 1, *rest)), (batch, key_heads, heads // key_heads))


def capped(b: Builder, scores: Tensor, softcap: float) -> Tensor:
    if softcap <= 0:
        return scores
    return multiply(b, call(b, "hyperbolic_tangent", divide(b, scores, real(softcap))), real(softcap))


def _attend(
    b: Builder,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    score: Callable[[Tensor], Tensor],
    masked_rows: MaskedRows,
) -> Tensor:
    """Of [batch][head][token][width]."""
    require(queries.rank == keys.rank == 4 and keys.shape[:3] == values.shape[:3], "its keys and values differ")
    (batch, heads, rows, _), (_, key_heads, count, _) = queries.shape, keys.shape
    require(keys.shape[0] == batch and key_heads > 0 and heads % key_heads == 0, "its keys do not match its queries")
    shape, (keys, values) = (batch, heads, rows, count), (for_each_query_head(b, x, heads) for x in (keys, values))
    return attend(b, as_operand(b, queries, (batch, heads)), keys, values, [scored(shape, score)], shape, masked_rows)


def score_scale(scale: float | None, queries: Tensor) -> Tensor:
    return real(scale or max(int(queries.shape[-1]), 1) ** -0.5)


def _operands_bound(past: Sequence[int], sample: bounds.Sample) -> tuple[float, np.ndarray]:
    """`past` says where the earlier keys and values are among the other inputs."""
    x, given, others = sample.x, sample.attributes, dict(enumerate(sample.others))
    depth = x.shape[-1] // (given.get("q_num_heads", given.get("num_heads", 1)) if x.ndim == 3 else 1)
    keys, values = (
        np.concatenate([part.ravel() for index in pair if (part := others.get(index)) is not None])
        for pair in enumerate(past)
    )
    return attention_bound(sample, x, keys, values, depth, given.get("scale") or depth**-0.5)


@op("Attention", check=never_read(3), rows_apart=True, bound=functools.partial(_operands_bound, (3, 4)))
def attention(
    b: Builder, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None,
    past_keys: Tensor | None = None, past_values: Tensor | None = None, lengths: Tensor | None = None, *,
    is_causal: int = 0, q_num_heads: int = 0, kv_num_heads: int = 0, scale: float | None = None, softcap: float = 0.0,
    softmax_precision: int = 1, qk_matmul_output_mode: int = 0, result_type: DataType,
) -> list[Tensor]:  # fmt: skip
    require(
        not (lengths and past_keys) and bool(past_keys) == bool(past_values), "its cache is given in part, or twice"
    )
    require(not mask or mask.dtype in dtypes.REALS | {BOOL}, "its mask is neither boolean nor float")
    require(softmax_precision != DataType.DOUBLE and scale != 0, "it asks for a float64 Softmax, or has no scale")
    if is_flat := queries.rank == 3:
        queries = split_heads(b, queries, q_num_heads)
        keys, values = (split_heads(b, x, kv_num_heads) for x in (keys, values))
    keys, values = _after(b, past_keys, keys), _after(b, past_values, values)
    require(not mask or mask.shape[-1:] == keys.shape[-2:-1], "its mask is shorter than its keys")
    mask = mask and as_mask(b, mask)

    def score(products: Tensor) -> Tensor:
        shape, scores = products.shape, capped(b, multiply(b, products, score_scale(scale, queries)), softcap)
        allowed = [mask] if mask and mask.dtype == BOOL else []
        if lengths:
            ends = b.reshape(b.make_inlinable(lengths, 1), (product(lengths.shape), 1, 1, 1))
            # With a causal mask, the last query stands at the last key that counts.
            earlier = positions(shape, 2, 1 - shape[2]) if is_causal else filled(0, ends.dtype)
            allowed.append(compare("less", b, positions(shape, 3), add(b, ends, earlier)))
        elif is_causal:
            allowed.append(is_at_most(b, shape, past_keys.shape[2] if past_keys else 0))
        scores = add(b, scores, mask) if mask and mask.dtype != BOOL else scores
        for condition in allowed:
            scores = where(b, condition, scores, real(-np.inf))
        return scores

    result = _attend(b, queries, keys, values, score, MaskedRows.ZERO)
    return [join_heads(b, result, result_type) if is_flat else result, keys, values]


def _is_attended(b: Builder, mask: Tensor, shape: Shape) -> Tensor:
    """onnxruntime's mask: the end of each sequence, its end and then its start, or flags for each key or score."""
    batch, _, rows, count = shape
    mask = b.make_inlinable(mask, 1)
    if mask.rank > 1:
        require(mask.shape in ((batch, count), (batch, rows, count)), "its mask has a shape with no kernel")
        flags = b.reshape(mask, (batch, 1, mask.shape[1] if mask.rank == 3 else 1, count))
        return compare("greater", b, flags, filled(0, mask.dtype))
    require(mask.shape in ((batch,), (2 * batch,)), "its mask has a shape with no kernel")
    is_pair, keys = mask.shape != (batch,), positions(shape, 3)
    ends = b.reshape(window(b, mask, 0, 0, batch) if is_pair else mask, (batch, 1, 1, 1))
    if not is_pair:
        return compare("less", b, keys, ends)
    starts = b.reshape(window(b, mask, 0, batch, batch), ends.shape)
    return logic("logical_and", b, compare("less", b, keys, ends), compare("greater_or_equal", b, keys, starts))


def _as_onnxruntime(
    b: Builder, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, bias: Tensor | None, past: Size, *,
    scale: float = 0.0, unidirectional: int = 0, mask_filter_value: float = -10000.0, result_type: DataType,
) -> Tensor:  # fmt: skip
    """Its masks are finite, so a row that is wholly masked still has weights."""
    bias = bias and as_mask(b, bias)

    def score(products: Tensor) -> Tensor:
        shape, offsets = products.shape, real(0)
        require(not bias or (bias.rank == 4 and bias.shape[2:] == shape[2:]), "its attention bias does not fit")
        if mask:
            offsets = where(b, _is_attended(b, mask, shape), offsets, real(mask_filter_value))
        if unidirectional:
            require(past + shape[2] == shape[3], "it is causal, but its keys are not those of its queries")
            offsets = where(b, is_at_most(b, shape, past), offsets, real(_LOWEST))
        scores = multiply(b, products, score_scale(scale, queries))
        return add(b, add(b, scores, bias) if bias else scores, offsets)

    return join_heads(b, _attend(b, queries, keys, values, score, MaskedRows.NAN), result_type)


def three_parts(b: Builder, x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    require(x.rank and len(widths) == 3 and sum(widths) == x.shape[-1], "its weights do not match its widths")
    return [window(b, x, x.rank - 1, sum(widths[:index]), width) for index, width in enumerate(widths)]


@op(
    "MultiHeadAttention", domains=CONTRIB, check=never_read(3), attributes_of=[_as_onnxruntime], rows_apart=True,
    bound=functools.partial(_operands_bound, (5, 6)),
)  # fmt: skip
def multi_head_attention(
    b: Builder, queries: Tensor, keys: Tensor | None = None, values: Tensor | None = None, bias: Tensor | None = None,
    mask: Tensor | None = None, attention_bias: Tensor | None = None, past_keys: Tensor | None = None,
    past_values: Tensor | None = None, *sharing: Tensor | None, num_heads: int, **attributes: Any,
) -> list[Tensor]:  # fmt: skip
    require(keys and values and queries.rank == 3, "packed queries, keys and values have no kernel")
    assert keys and values
    require(not any(sharing) and bool(past_keys) == bool(past_values), "a shared or partial cache has no kernel")
    require(keys.rank == 3 or not (past_keys or bias), "its keys are a cache already")
    operands = [queries, keys, values]
    if bias:
        operands = [add(b, x, part) for x, part in zip(operands, three_parts(b, bias, [x.shape[2] for x in operands]))]
    queries, keys, values = (x if x.rank == 4 else split_heads(b, x, num_heads) for x in operands)
    keys, values = _after(b, past_keys, keys), _after(b, past_values, values)
    past = past_keys.shape[2] if past_keys else 0
    return [_as_onnxruntime(b, queries, keys, values, mask, attention_bias, past, **attributes), keys, values]


def _from_projection(
    b: Builder, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None, *, num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (), do_rotary: int = 0, rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0, result_count: int, **attributes: Any,
) -> list[Tensor]:  # fmt: skip
    require(not do_rotary and not past_present_share_buffer, "rotation and a shared cache have no kernel")
    parts = three_parts(b, b.make_cheap(projected), qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    queries, keys, values = (split_heads(b, part, num_heads) for part in parts)
    if past:
        require(past.rank == 5 and past.shape[0] == 2, "its past does not hold keys and values")
        earlier = [b.reshape(window(b, past, 0, index, 1), past.shape[1:]) for index in (0, 1)]
        keys, values = map(functools.partial(_after, b), earlier, (keys, values))
    result = _as_onnxruntime(b, queries, keys, values, mask, bias, past.shape[3] if past else 0, **attributes)
    return [result] + [
        concat(b, *(b.reshape(x, (1, *x.shape)) for x in (keys, values)), axis=0) for _ in range(1, result_count)
    ]


def _projected_bound(sample: bounds.Sample, projected: np.ndarray, past: np.ndarray | None) -> tuple[float, np.ndarray]:
    """The projection's own roundings reach the scores too."""
    given = sample.attributes
    depth = given.get("qkv_hidden_sizes", [projected.shape[-1] // 3])[0] // given["num_heads"]
    everything = np.concatenate([projected.ravel(), () if past is None else past.ravel()])
    roundings, terms = attention_bound(
        sample, projected, everything, everything, depth, given.get("scale") or depth**-0.5
    )
    return 2 * roundings + 2 * sample.x.shape[-1] ** 0.5, terms


def _packed_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    weights, *optional = sample.others
    bias, _, past = [*optional, None, None, None][:3]
    return _projected_bound(sample, sample.x @ weights + (0 if bias is None else bias), past)


def _quantized_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    weights, bias, x_scale, scale, *rest = sample.others
    optional = [*rest[1:], None, None, None]
    x_zero, zero = (0.0 if array is None else array.astype(np.float64) for array in optional[:2])
    return _projected_bound(sample, (sample.x - x_zero) @ (weights - zero) * x_scale * scale + bias, optional[2])


_PROJECTING: dict[str, Any] = {
    "domains": CONTRIB,
    "attributes_of": (_from_projection, _as_onnxruntime),
    "rows_apart": True,
}


@op("Attention", bound=_packed_bound, **_PROJECTING)
def packed_attention(
    b: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None, mask: Tensor | None = None,
    past: Tensor | None = None, attention_bias: Tensor | None = None, past_length: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:  # fmt: skip
    require(
        x.rank == 3 and weights.rank == 2 and (not bias or bias.shape == weights.shape[1:]), "its weights do not fit"
    )
    return _from_projection(b, matmul(b, x, weights, bias), mask, past, attention_bias, **attributes)


@op("QAttention", types=dtypes.BYTES, work=Work.DEQUANTIZES | Work.MULTIPLIES, bound=_quantized_bound, **_PROJECTING)
def quantized_attention(
    b: Builder, x: Tensor, weights: Tensor, bias: Tensor, x_scale: Tensor, w_scale: Tensor, mask: Tensor | None = None,
    x_zero: Tensor | None = None, zero: Tensor | None = None, past: Tensor | None = None, **attributes: Any,
) -> list[Tensor]:  # fmt: skip
    require(x.rank == 3 and weights.rank == 2, "its weights do not fit")
    projected = matmul_integer_to_float(b, x, weights, x_scale, w_scale, x_zero, zero, bias)
    return _from_projection(b, projected, mask, past, None, **attributes)
