"""onnxruntime's GroupQueryAttention: causal attention over a cache, which it may update in place."""

import numpy as np
import onnx_ir as ir

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Size, product, same
from ..compiler.layout import QUAD
from ..compiler.schedule.attention import MaskedRows
from ..compiler.schedule.caches import Append, NewEntries
from ..compiler.tensor import Tensor, View, is_cache
from ..dtypes import INT32
from ..graph.graph import Graph, attributes, input_at
from . import bounds
from .attention import attend, attention_bound, is_one_query, scored
from .elementwise import add, compare, filled, multiply, where
from .movement import expand, positions, rows_of, window
from .multi_head import capped, for_each_query_head, join_heads, score_scale, split_heads, three_parts
from .quantize import narrow
from .registry import CONTRIB, never_read, op, require
from .rotary import Turns

_FURTHER_INPUTS = ("attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight")
_FIRST_FURTHER_INPUT = 10
# The values of further attributes that change nothing.
_NEUTRAL = {
    "causal": (1,), "smooth_softmax": (-1, 0), "qk_output": (0,), "sliding_window_cache": (0,),
    "k_quant_type": ("NONE",), "v_quant_type": ("NONE",), "kv_cache_bit_width": (0,),
}  # fmt: skip


def _check(graph: Graph, node: ir.Node) -> None:
    never_read(3)(graph, node)
    for place, value in enumerate(node.inputs[_FIRST_FURTHER_INPUT:]):
        name = _FURTHER_INPUTS[place] if place < len(_FURTHER_INPUTS) else _FIRST_FURTHER_INPUT + place
        require(not value, f"its input {name} has no kernel")
    for name, given in attributes(node).items():
        require(given in _NEUTRAL.get(name, [given]), f"its attribute {name} has no kernel")
    floats = (input_at(node, index) for index in (0, 1, 2, 3, 4))
    require(len({value.dtype for value in floats if value}) == 1, "its cache has another type than its queries")


def _caches(node: ir.Node) -> dict[int, int]:
    return {1: 3, 2: 4} if len(node.outputs) > 2 else {}


def _bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    """In float16, queries and keys are rounded once they have turned. The oracle's are not."""
    keys, values, past_keys, past_values, last, _, cos, *_ = [*sample.others, None, None]
    heads, key_heads, queries = sample.attributes["num_heads"], sample.attributes["kv_num_heads"], sample.x
    if keys is None:
        ends = np.cumsum([heads, key_heads]) * queries.shape[-1] // (heads + 2 * key_heads)
        queries, keys, values = np.split(queries, ends, -1)
    depth = queries.shape[-1] // heads

    def attended(new: np.ndarray, past: np.ndarray | None) -> np.ndarray:
        earlier = [] if past is None else [past[:, :, : last.max() + 1]]
        return np.concatenate([x.reshape(-1, depth) for x in (new, *earlier)])

    keys, values = attended(keys, past_keys), attended(values, past_values)
    scale = sample.attributes.get("scale") or depth**-0.5
    roundings, terms = attention_bound(sample, queries, keys, values, depth, scale)
    if sample.attributes.get("do_rotary") and cos is not None and cos.dtype == np.float16:
        lengths = np.linalg.norm(keys.astype(np.float64), axis=-1)
        roundings += 2**13 * abs(scale) * np.abs(queries).max() * lengths.max(initial=0, where=np.isfinite(lengths))
    return roundings, terms


def _as_tensor(b: Builder, total: Tensor | Size) -> Tensor:
    return b.reshape(b.make_inlinable(total, 1), ()) if isinstance(total, Tensor) else layout.integer(total)


def _reach(
    b: Builder, last: Tensor, total: Tensor | Size, batch: Size, tokens: Size, room: Size, span: int, stops: bool
) -> View:
    """[batch][1][token][field], as attention/functions.wgsl.jinja describes it."""
    shape = (batch, 1, tokens, QUAD)
    ends = b.reshape(b.make_inlinable(last, 2), (batch, 1, 1, 1)), _as_tensor(b, total)
    operands = *ends, positions(shape, 2), *map(layout.integer, (tokens, batch, room, span)), positions(shape, 3)
    return b.store_dense(
        b.apply("attention.reach_in_cache", INT32, *operands, literals=(str(stops).lower(),), checked=True)
    )


def _turns(
    b: Builder, cos: Tensor, sin: Tensor, reach: View, ids: Tensor | None, total: Tensor | Size, width: int,
    interleaved: int,
) -> Turns:  # fmt: skip
    """Of a first prompt, onnxruntime reads only the first position id."""
    shape = reach.shape[:3]
    places = b.reshape(window(b, reach, 3, 2, 1), shape)
    if ids:
        require(ids.shape == (shape[0], shape[2]), "its position ids do not match its tokens")
        ids = b.reshape(b.make_cheap(ids), shape)
        counted = add(b, window(b, window(b, ids, 0, 0, 1), 2, 0, 1), positions(shape, 2))
        places = b.store(where(b, compare("equal", b, _as_tensor(b, total), layout.integer(shape[2])), counted, ids))
    turns = Turns.of(b, rows_of(b, cos, places), rows_of(b, sin, places), width, interleaved)
    return turns._replace(cos=b.store_dense(turns.cos), sin=b.store_dense(turns.sin))


def _present(b: Builder, past: Tensor | None, new: Tensor, reach: View, room: Size) -> View:
    """The cache that the new tokens go into: the past itself, or its earlier positions followed by zeros."""
    shape = (*new.shape[:2], room, new.shape[3])
    if not past or same(past.shape[2], 0):
        return layout.allocate(new.dtype, shape)
    past = b.reshape(past, (*shape[:2], past.shape[2], shape[3]))  # a model may leave its head size symbolic
    if is_cache(past) and isinstance(past, View) and layout.is_dense(past) and same(past.shape[2], room):
        return past
    start = window(b, window(b, reach, 2, 0, 1), 3, 2, 1)
    earlier = window(b, b.make_cheap(past), 2, 0, room, overhangs=True)
    return b.copy_aligned(where(b, compare("less", b, positions(shape, 2), start), earlier, filled(0, new.dtype)), 3)


def _lengths(total: Tensor | np.ndarray, tokens: Size, past: Size) -> tuple[Tensor | Size, Size]:
    """The total length, and that of the present. Where only the GPU knows the total, it must lie within the past."""
    require(product(total.shape) == 1, "its total length is no scalar")
    if isinstance(total, Tensor):
        require(past >= tokens, "its total length is computed on the GPU, and its cache has no room")
        return total, past
    length = total.item()
    require(0 < tokens <= length and (length <= past or length == past + tokens), "its total length does not fit")
    return length, past if length <= past else length


@op(
    "GroupQueryAttention", domains=CONTRIB, check=_check, known_if_possible={6}, updates=_caches, bound=_bound,
    further_keywords=_NEUTRAL,
)  # fmt: skip
def group_query_attention(
    b: Builder, queries: Tensor, keys: Tensor | None, values: Tensor | None, past_keys: Tensor | None,
    past_values: Tensor | None, last: Tensor, total_length: Tensor | np.ndarray, cos: Tensor | None = None,
    sin: Tensor | None = None, position_ids: Tensor | None = None, *absent: None, num_heads: int, kv_num_heads: int,
    scale: float = 0.0, softcap: float = 0.0, local_window_size: int = -1, do_rotary: int = 0,
    rotary_interleaved: int = 0, **neutral: int | str,
) -> list[Tensor]:  # fmt: skip
    """`last` has the position of each sequence's last token."""
    counts, dtype = (num_heads, kv_num_heads, kv_num_heads), queries.dtype
    require(queries.rank == 3 and min(counts) > 0 == num_heads % kv_num_heads, "its heads do not match")
    require(bool(keys) == bool(values) and bool(past_keys) == bool(past_values), "it has keys without values")
    operands = [b.make_cheap(x) for x in (queries, keys, values) if x]
    if not keys:
        operands = three_parts(b, operands[0], [queries.shape[2] // sum(counts) * count for count in counts])
    queries, keys, values = (split_heads(b, x, count) for x, count in zip(operands, counts))
    (batch, _, tokens, _), width = queries.shape, int(queries.shape[3])
    require(keys.shape == values.shape == (batch, kv_num_heads, tokens, width), "its keys do not match its queries")
    require(width % 8 == 0 and product(last.shape) == batch > 0, "its head size or its seqlens_k does not fit")
    past = past_keys.shape[2] if past_keys and past_keys.rank == 4 else 0
    is_whole = all(not x or x.shape == (batch, kv_num_heads, past, width) for x in (past_keys, past_values))
    require(is_whole, "its cache does not match its keys")
    total, room = _lengths(total_length, tokens, past)
    count = room if isinstance(total, Tensor) else total
    require(local_window_size >= -1 and softcap >= 0, "its window or its softcap is negative")
    # onnxruntime has another kernel for a softcap, which gives padding another window.
    reach = b.once(_reach, last, total, batch, tokens, room, min(local_window_size, 2**30), softcap > 0)

    if do_rotary:
        require(cos and sin and cos.rank == 2 and cos.shape == sin.shape, "it lacks its cosines or its sines")
        assert cos
        require(width % 16 == cos.shape[1] % 8 == 0 < 2 * cos.shape[1] <= width, "its cosines do not match its heads")
        require(isinstance(total, Tensor) or cos.shape[0] >= total, "its cosines end before its total length")
        turns = b.once(_turns, cos, sin, reach, position_ids, total, width, rotary_interleaved)
        queries, keys = (narrow(b, turns.apply(b, x), dtype) for x in (queries, keys))

    caches = [_present(b, x, new, reach, room) for x, new in ((past_keys, keys), (past_values, values))]
    entries = NewEntries(keys, values, *caches)
    appends = is_one_query(queries) and b.bindings(queries, reach, *entries) < b.target.storage_bindings
    if not appends:
        b.launch(Append(entries, expand(b, reach, (*keys.shape[:3], QUAD))))
    keys, values = (for_each_query_head(b, window(b, cache, 2, 0, count), num_heads) for cache in caches)
    shape, factor = (batch, num_heads, tokens, count), score_scale(scale, queries)
    scoring = [scored(shape, lambda products: capped(b, multiply(b, products, factor), softcap))]
    limits = expand(b, reach, (*shape[:3], QUAD)), entries if appends else None
    result = attend(b, queries, keys, values, scoring, shape, MaskedRows.ZERO, *limits)
    return [b.make_cheap(join_heads(b, result, dtype)), *caches]
