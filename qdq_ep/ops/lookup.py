"""The op that a pass puts in place of an 8-bit function of one 8-bit value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.tensor import Tensor, View
from ..graph.passes.tables import LOOKUP
from .registry import op


def _filled(entries: Callable[[], np.ndarray]) -> View:
    return layout.constant(entries())


@op(LOOKUP[1], domains=LOOKUP[:1], types=(), fuses=True, rows_apart=True)
def look_up(b: Builder, codes: Tensor, *, entries: Callable[[], np.ndarray], rank: int) -> Tensor:
    codes = b.reshape(codes, (1,) * (rank - codes.rank) + codes.shape)
    index = b.apply("elementwise.table_index", dtypes.INT32, codes, spare_bindings=1)
    table = b.remember(_filled, entries)
    return replace(table, shape=codes.shape, strides=(0,) * codes.rank, picks=((index, 1),), origin=b.origin)
