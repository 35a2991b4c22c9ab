"""onnxruntime's fused transformer ops. Each is traced as the ops that it stands for."""

import functools
from typing import Any

import numpy as np

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.tensor import Tensor
from ..dtypes import INT32
from . import bounds
from .elementwise import add, cast, compare, filled
from .movement import rows_of, window
from .normalization import layer_normalization, standardized_bound
from .quantize import dequantize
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
    positions = rows_of(b, places, position_ids) if position_ids else window(b, places, 0, 0, length)
    total = add(b, rows_of(b, words, ids), positions)
    if segments and segment_ids:
        total = add(b, total, rows_of(b, segments, segment_ids))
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
