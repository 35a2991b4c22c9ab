"""Rotary embeddings, as an expression that any kernel can inline."""

from typing import NamedTuple

import numpy as np

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Size, product
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT
from . import bounds
from .elementwise import add, where
from .movement import is_before, positions, rows_of, window
from .quantize import narrow
from .registry import CONTRIB, op, require


class Turns(NamedTuple):
    """A cosine and a sine for each element of a head. The first `end` turn, in pairs that lie `distance` apart."""

    cos: Tensor
    sin: Tensor
    distance: int
    end: int

    @classmethod
    def of(cls, b: Builder, cos: Tensor, sin: Tensor, width: Size, interleaved: int) -> Turns:
        """From tables that have an entry for each pair along their last axis."""
        axis, pairs, shape = cos.rank - 1, int(cos.shape[-1]), (*cos.shape[:-1], width)

        def spread(table: Tensor) -> Tensor:
            if interleaved:
                return b.move(table, shape, lambda view: layout.repeat(view, axis, 2, width, 2 * pairs < width))
            table = b.make_inlinable(table, 3, steps=12)
            halves = (window(b, table, axis, start, width, overhangs=True) for start in (0, -pairs))
            return where(b, is_before(b, shape, axis, pairs), *halves)

        return cls(spread(cos), spread(sin), 1 if interleaved else pairs, 2 * pairs)

    def apply(self, b: Builder, x: Tensor) -> Tensor:
        x, axis = b.make_cheap(x), x.rank - 1
        partners = (
            window(b, x, axis, start, x.shape[axis], overhangs=True) for start in (-self.distance, self.distance)
        )
        operands = x, *partners, self.cos, self.sin, positions(x.shape, axis)
        return b.apply("attention.turn", FLOAT, *operands, literals=(str(self.distance), str(self.end)))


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
    width, dtype = width or x.shape[3], x.dtype
    half, length = width // 2, shape[1 if is_flat else 2]
    fits = cos.shape == sin.shape and cos.shape[1:] == (length, half) and 0 < 2 * half == width <= x.shape[3]
    require(fits and (cos.shape[0] == shape[0] or cos.shape[0] == 1), "its tables do not match its input")
    cos, sin = (b.reshape(t, (t.shape[0], *((length, 1) if is_flat else (1, length)), half)) for t in (cos, sin))
    return b.reshape(narrow(b, Turns.of(b, cos, sin, x.shape[3], interleaved).apply(b, x), dtype), shape)


@op("RotaryEmbedding", rows_apart=True, bound=_rotation_bound, cpu_passes=2)
def rotary_embedding(
    b: Builder, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    require(x.rank in (3, 4), f"its input has rank {x.rank}, not 3 or 4")
    if position_ids:
        cos, sin = (rows_of(b, table, position_ids) for table in (cos, sin))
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
    cos, sin = (rows_of(b, table, position_ids) for table in (cos, sin))
    return _rotate(b, x, cos, sin, heads, interleaved, rotary_embedding_dim)
