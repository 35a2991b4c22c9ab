"""Attention as one kernel. Scaling and masking are an expression of the products, which the kernel inlines."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Dim, Shape
from ..compiler.rearrange import broadcast_shape
from ..compiler.schedule.attention import Attention, MaskedRows, Scoring
from ..compiler.schedule.caches import NewEntries
from ..compiler.schedule.one_query import OneQuery
from ..compiler.spec import Anchor, Condition, Spec
from ..compiler.tensor import Tensor, walk
from ..dtypes import FLOAT
from ..errors import Cause, Declined
from ..graph.passes.attention import ATTENTION
from ..graph.passes.steps import Step
from . import bounds
from .movement import expand, transpose
from .registry import Follow, op, require

_WIDEST_HEAD = 512  # a thread keeps its share of a row in registers


def as_mask(b: Builder, mask: Tensor) -> Tensor:
    """Computed for each score where it can be, since stored it may grow with the square of the length."""
    return b.make_inlinable(mask, 3 if b.target.storage_bindings > 8 else 2, steps=24)


def scored(shape: Shape, score: Callable[[Tensor], Tensor]) -> Scoring:
    """Applies `score` to what the kernel will compute."""
    given = Anchor(FLOAT, shape, len(shape) - 1, (), 3, exact=False)
    scores = score(given)
    require(given in walk(scores), "its masks are larger than its scores, or too many for one kernel", Cause.TOO_LARGE)
    return Scoring(given, scores)


def attend(
    b: Builder, queries: Tensor, keys: Tensor, values: Tensor, scoring: Sequence[Scoring], shape: Shape,
    masked_rows: MaskedRows, reach: Tensor | None = None, entries: NewEntries | None = None,
) -> Tensor:  # fmt: skip
    """`shape` is that of the scores. The leading axes of the operands count the same heads, in any shape.

    Only one query can bring `entries`, which are appended when the result is stored.
    """
    widths = keys.shape[-1], values.shape[-1]
    require(all(0 < width <= _WIDEST_HEAD for width in widths), f"its heads are empty, or wider than {_WIDEST_HEAD}")
    require(
        queries.shape[-1] == widths[0] and keys.shape[-2] == values.shape[-2] > 0, "its keys do not fit, or are none"
    )
    b.symbols.entangle(keys.shape[-2])
    spec = Attention(queries, keys, values, tuple(scoring), masked_rows, reach)
    operands = filter(None, [queries, keys, values, reach, *(entries or ())])
    bindings = b.bindings(*operands) + sum(b.bindings(scores) - 3 for _, scores in scoring)
    require(bindings < b.target.storage_bindings, "its masks are too many for one kernel")
    ways: Spec | list[tuple[OneQuery, Condition]] = spec
    if is_one_query(queries):
        whole, part, merge = OneQuery(spec, entries).ways()
        b.launch(*part)
        ways = [whole, merge]
    return b.anchor(FLOAT, (*shape[:-1], widths[1]), len(shape) - 1, ways, bindings)


def is_one_query(queries: Tensor) -> bool:
    return queries.shape[-2] < 2


def as_queries(b: Builder, x: Tensor, heads: Shape) -> Tensor:
    """A single one is loaded so seldom that its rotation is better not stored."""
    if is_one_query(x) and b.target.storage_bindings > 8:
        return expand(b, b.make_inlinable(x, 3, steps=24), (*heads, *x.shape[-2:]))
    return as_operand(b, x, heads)


def as_operand(b: Builder, x: Tensor, heads: Shape) -> Tensor:
    return expand(b, b.make_inlinable(x, 1), (*heads, *x.shape[-2:]))


def attention_bound(
    sample: bounds.Sample, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, depth: int, scale: float
) -> tuple[float, np.ndarray]:
    """A weight is off by as many roundings as its score is large."""
    q, k, v = (float(np.abs(x).max(initial=0, where=np.isfinite(x))) for x in (queries, keys, values))
    return 16 + 2 * (keys.size / max(depth, 1)) ** 0.25 + 2 * depth * q * k * abs(scale), sample.result + v


def _pattern_bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    keys, values, *_ = sample.others
    return attention_bound(sample, sample.x, keys, values, sample.x.shape[-1], scale=1)


def _reshaped(step: Step, shape: Shape, follow: Follow) -> Shape:
    after = follow([step], {step.inputs[0]: layout.broadcast(layout.integer(0), shape)}).shape
    require(len(after) > 1 and after[-2:] == shape[-2:], "a Reshape mixes its scores")
    return after


def _fused(
    b: Builder, queries: Tensor, keys: Tensor, values: Tensor, masks: dict[ir.Value | None, Tensor],
    parts: Sequence[Step], follow: Follow,
) -> Tensor:  # fmt: skip
    require(min(queries.rank, keys.rank, values.rank) > 1, "an operand is a vector")
    require(not any(isinstance(x.shape[-1], Dim) for x in (queries, values)), "the width of its heads varies")
    heads = broadcast_shape(queries.shape[:-2], keys.shape[:-2])
    shape, scoring, is_weighted = (*heads, queries.shape[-2], keys.shape[-1]), [], False
    for before, step in zip(parts, parts[1:-1]):
        if step.op[1] == "Reshape":
            shape = _reshaped(step, shape, follow)
        elif step.op[1] == "Softmax":
            axis = step.attributes.get("axis", -1 if b.opset >= 13 else 1)
            require(axis in (-1, len(shape) - 1), "its Softmax is not along the keys")
            is_weighted = True
        elif not is_weighted:
            scoring.append(scored(shape, lambda x: follow([step], masks | {before.outputs[0]: x})))  # noqa: B023
    require(broadcast_shape(shape[:-2], values.shape[:-2]) == shape[:-2], "its values have more heads than its scores")
    keys = transpose(b, keys, perm=(*range(keys.rank - 2), keys.rank - 1, keys.rank - 2))
    operands = as_queries(b, queries, heads), as_operand(b, keys, heads), as_operand(b, values, shape[:-2])
    zeroes = any(step.op[1] == "IsNaN" for step in parts)
    return attend(b, *operands, scoring, shape, MaskedRows.ZERO_FOR_NAN_TOO if zeroes else MaskedRows.NAN)


@op(ATTENTION[1], domains=ATTENTION[:1], types=(), rows_apart=True, bound=_pattern_bound)
def recognized_attention(
    b: Builder, queries: Tensor, keys: Tensor, values: Tensor, *others: Tensor, parts: Sequence[Step],
    masks: Sequence[ir.Value], follow: Follow,
) -> Tensor:  # fmt: skip
    """Only the shapes tell whether the steps are attention. If not, they run one by one."""
    try:
        return _fused(b, queries, keys, values, {v: as_mask(b, x) for v, x in zip(masks, others)}, parts, follow)
    except Declined:
        return follow(parts, {})
