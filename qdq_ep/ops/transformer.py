"""onnxruntime's fused transformer ops, and RotaryEmbedding. Each is traced as the ops that it stands for."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Size, product
from ..compiler.tensor import Tensor
from ..dtypes import INT32
from . import bounds
from .elementwise import add, cast, compare, filled, multiply, where
from .movement import concat, gather, window
from .normalization import layer_normalization, standardized_bound
from .quantize import dequantize, narrow
from .reduce import reduce
from .registry import CONTRIB, Work, never_read, op, require


def _with_skip(b: Builder, x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require(x.rank in (2, 3) and 1 < skip.rank <= x.rank and skip.shape[-2:] == x.shape[-2:], "its skip does not fit")
    total = add(b, x, skip)
    require(total.shape == x.shape and (not bias or bias.shape == x.shape[-1:]), "its skip or bias does not fit")
    return add(b, total, bias) if bias else total


def _skip_bound(bias_place: int, sample: bounds.Sample) -> tuple[float, np.ndarray]:
    skip, gain, *_ = sample.others
    terms = [sample.x, skip, *(bias for bias in sample.others[bias_place:] if bias is not None)]
    total = functools.reduce(np.add, terms)
    roundings, reach = standardized_bound(sample.result, total, gain, (-1,), sample.attributes.get("epsilon", 1e-12))
    return roundings, reach + np.abs(gain) * sum(map(np.abs, terms)) / (total.std(-1, keepdims=True) + 1e-30)


_SKIPPING: dict[str, Any] = {"domains": CONTRIB, "check": never_read(1, 2), "rows_apart": True, "cpu_passes": 2}


@op("SkipLayerNormalization", bound=functools.partial(_skip_bound, 3), **_SKIPPING)
def skip_layer_normalization(
    b: Builder, x: Tensor, skip: Tensor, gain: Tensor, shift: Tensor | None = None, bias: Tensor | None = None,
    is_centred: bool = True, *, epsilon: float = 1e-12,
) -> list[Tensor | None]:  # fmt: skip
    total = _with_skip(b, x, skip, bias)
    require(
        all(not vector or vector.shape == x.shape[-1:] for vector in (gain, shift)), "its gamma or beta does not fit"
    )
    return [layer_normalization(b, total, gain, shift, is_centred, epsilon=epsilon), None, None, total]


@op("SkipSimplifiedLayerNormalization", bound=functools.partial(_skip_bound, 2), **_SKIPPING)
def skip_rms_normalization(
    b: Builder, x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    return skip_layer_normalization(b, x, skip, gain, None, bias, False, epsilon=epsilon)


def _rows_of(b: Builder, table: Tensor, ids: Tensor) -> Tensor:
    """Unlike Gather, these ops take no negative index. One beyond the table sends the run to the CPU as well."""
    require(table.rank == 2, "its table is no matrix")
    beyond = replace(layout.integer(table.shape[0]), dtype=ids.dtype)
    return gather(b, table, where(b, compare("less", b, ids, filled(0, ids.dtype)), beyond, ids))


def _embedding_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    return 64, sample.result + sample.result.max(-1, keepdims=True)


@op("EmbedLayerNormalization", domains=CONTRIB, types={INT32}, rows_apart=True, bound=_embedding_bound, cpu_passes=4)
def embed_and_normalize(
    b: Builder, ids: Tensor, segment_ids: Tensor | None, words: Tensor, places: Tensor, segments: Tensor | None,
    gain: Tensor, shift: Tensor, mask: Tensor | None = None, position_ids: Tensor | None = None, *,
    epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[Tensor]:  # fmt: skip
    is_alike = all(not other or other.shape == ids.shape for other in (segment_ids, mask))
    require(ids.rank == 2 and is_alike and bool(segments) == bool(segment_ids), "its inputs do not fit its ids")
    batch, length = ids.shape
    require(position_ids or length <= places.shape[0], "it has more tokens than positions")
    positions = _rows_of(b, places, position_ids) if position_ids else window(b, places, 0, 0, length)
    total = add(b, _rows_of(b, words, ids), positions)
    if segments and segment_ids:
        total = add(b, total, _rows_of(b, segments, segment_ids))
    require(total.shape == (batch, length, *gain.shape) and shift.shape == gain.shape, "its tables differ in width")
    counts: Tensor = layout.broadcast(layout.integer(0), (batch,))
    if mask:
        counts = reduce("sum", b, cast(b, compare("equal", b, mask, filled(1, INT32)), to=INT32), [1], keep=False)
    return [layer_normalization(b, total, gain, shift, epsilon=epsilon), counts, total]


@op(
    "QEmbedLayerNormalization", domains=CONTRIB, types={INT32}, rows_apart=True, work=Work.DEQUANTIZES,
    bound=_embedding_bound, cpu_passes=4,
)  # fmt: skip
def embed_codes_and_normalize(
    b: Builder, ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Tensor]:
    """Five tables, the mask, then five scales and five zero points."""
    tables: list[Any] = [x and dequantize(b, x, *rest) for x, *rest in zip(inputs[:5], inputs[6:11], inputs[11:])]
    require(len(tables) == 5, "it lacks a scale or a zero point")
    words, places, segments, gain, shift = tables
    return embed_and_normalize(b, ids, segment_ids, words, places, segments, gain, shift, inputs[5], epsilon=epsilon)


def _rotation_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    largest = max(
        np.abs(table).max(initial=0) for table in sample.others if table is not None and table.dtype.kind == "f"
    )
    return 4, sample.result + 2 * np.abs(sample.x).max(-1, keepdims=True) * float(largest)


def _rotate(b: Builder, x: Tensor, cos: Tensor, sin: Tensor, heads: Size, interleaved: int, width: Size) -> Tensor:
    """`cos` and `sin` are [batch or 1][token][pair]. The first `width` elements of each head turn; 0 stands for all."""
    shape, is_flat = x.shape, x.rank == 3
    if is_flat:
        require(heads > 0 and shape[2] % heads == 0, "its heads do not divide its width")
        x = b.reshape(x, (*shape[:2], heads, shape[2] // heads))
    x, width = b.make_cheap(x), width or x.shape[3]
    half, length = width // 2, shape[1 if is_flat else 2]
    fits = cos.shape == sin.shape and cos.shape[1:] == (length, half) and 2 * half == width <= x.shape[3]
    require(fits and (cos.shape[0] == shape[0] or cos.shape[0] == 1), "its tables do not match its input")
    pair, angle = ((half, 2), (half, 1)) if interleaved else ((2, half), (1, half))
    pairs = b.reshape(window(b, x, 3, 0, width), (*x.shape[:3], *pair))
    partners = window(b, pairs, 4 if interleaved else 3, 1, 2, -1)
    cos, sin = (b.reshape(t, (t.shape[0], *((length, 1) if is_flat else (1, length)), *angle)) for t in (cos, sin))
    signs = layout.constant(np.array([-1, 1] if interleaved else [[-1], [1]], np.float32))
    turned = add(b, multiply(b, pairs, cos), multiply(b, partners, multiply(b, sin, signs)))
    turned = b.reshape(narrow(b, turned, x.dtype), (*x.shape[:3], width))
    return b.reshape(concat(b, turned, window(b, x, 3, width, x.shape[3] - width), axis=3), shape)


@op("RotaryEmbedding", rows_apart=True, bound=_rotation_bound, cpu_passes=2)
def rotary_embedding(
    b: Builder, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    require(x.rank in (3, 4), f"its input has rank {x.rank}, not 3 or 4")
    if position_ids:
        cos, sin = (_rows_of(b, table, position_ids) for table in (cos, sin))
    return _rotate(b, x, cos, sin, num_heads, interleaved, rotary_embedding_dim)


@op("RotaryEmbedding", domains=CONTRIB, rows_apart=True, bound=_rotation_bound, cpu_passes=2)
def contrib_rotary_embedding(
    b: Builder, x: Tensor, position_ids: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0, scale: float = 1.0, is_packed_batching: int = 0,
) -> Tensor:  # fmt: skip
    """A single position is that of the first token."""
    require(x.rank in (3, 4) and cos.rank == 2 and cos.shape[1] > 0, "its input or its tables have another rank")
    require(scale == 1 and not is_packed_batching, "scaled positions and packed batches have no kernel")
    if position_ids.rank < 2:
        require(product(position_ids.shape) == 1, "it has neither one position nor one for each token")
        steps = layout.coordinate((1, x.shape[x.rank - 2]), 1)
        position_ids = add(b, b.reshape(position_ids, ()), steps)
    heads = num_heads if rotary_embedding_dim else x.shape[2] // (2 * cos.shape[1])
    cos, sin = (_rows_of(b, table, position_ids) for table in (cos, sin))
    return _rotate(b, x, cos, sin, heads, interleaved, rotary_embedding_dim)
