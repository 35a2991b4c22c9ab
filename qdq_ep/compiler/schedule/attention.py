"""The kernel of attention, and how it is cut among workgroups and threads."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from ...dtypes import FLOAT16
from ..address import Space
from ..dims import Size, power_of_two, product, round_up
from ..layout import QUAD
from ..shader import Shader
from ..spec import Context, Numbers, Spec
from ..target import MatrixShape, Subgroup, Target
from ..tensor import Tensor

_FEW_QUERIES = 4
_MANY_QUERIES = 4096  # in all heads
_FEW_KEYS = 256
# As (own rows, row threads, key threads).
_SMALL, _NARROW, _WIDE = (2, 8, 16), (4, 8, 8), (4, 8, 16)
_LIGHT, _TALL, _TALLEST = (1, 16, 8), (2, 16, 8), (2, 32, 8)
_TILES = _SMALL, _NARROW, _WIDE, _LIGHT, _TALL, _TALLEST
_MATRIX_TILES = (2, 16, 8), (2, 16, 16), (2, 8, 16), (4, 8, 8), (1, 16, 8)  # best first


class MaskedRows(StrEnum):
    """The result of a row whose every score is minus infinity."""

    NAN = auto()
    ZERO = auto()
    ZERO_FOR_NAN_TOO = auto()


class Scoring(NamedTuple):
    """An expression that turns products, or earlier scores, into scores. `given` stands for those in it."""

    given: Tensor
    scores: Tensor


class AttentionTile(NamedTuple):
    staged: bool
    own_rows: int
    row_threads: int
    key_threads: int
    value_threads: int
    subgroup: Subgroup | None = None
    matrix_shape: MatrixShape | None = None
    interleaved: int = 1  # rows whose threads alternate


class _StageParts(NamedTuple):
    """Where things lie in the stage of attention/matrix_products.wgsl.jinja, in vectors. The queries come first."""

    depth_vectors: int
    width_vectors: int
    sums_pitch: int
    keys: int
    weights: int
    sums: int
    end: int


class AttentionKey(NamedTuple):
    queries: int  # in all heads; 0 where each head has few
    keys: int


def _with_subgroups(tile: AttentionTile, target: Target) -> AttentionTile:
    subgroup = target.subgroup
    return (
        tile._replace(subgroup=subgroup) if subgroup and tile.row_threads * tile.key_threads >= subgroup.lanes else tile
    )


@dataclass(frozen=True)
class Attention(Spec[AttentionTile]):
    """Each operand is [...][token][width], with the same number of heads in its leading axes."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scoring: tuple[Scoring, ...]
    masked_rows: MaskedRows
    reach: Tensor | None = None  # for each query: its first key, the end of its keys, and its own place among them

    package, template = "attention", "attention/online.wgsl.jinja"
    can_widen_range = True

    @property
    def sizes(self) -> dict[str, Size]:
        return {"heads": product(self.queries.shape[:-2]), "rows": self.queries.shape[-2], "keys": self.keys.shape[-2]}

    @property
    def widths(self) -> tuple[int, int]:
        return int(self.keys.shape[-1]), int(self.values.shape[-1])

    @property
    def operations(self) -> Size:
        return 2 * product(self.sizes.values()) * sum(self.widths)

    @property
    def form(self) -> Context:
        depth, width = self.widths
        return {"depth": depth, "width": width, "masked_rows": self.masked_rows.value}

    def define(self, shader: Shader) -> Context:
        shader.include("elementwise")
        for name, operand in (("query", self.queries), ("key", self.keys), ("values", self.values)):
            # With the head apart from the position, the divisions in an address stay out of the loop over the keys.
            *heads, token, width = range(operand.rank)
            shader.function(name, operand, Space(operand.shape, tuple(heads), (token, width)))
        if self.reach:
            shader.by_row("reach", self.reach)
        for index, (given, scores) in enumerate(self.scoring):
            shader.function(f"score{index}", scores, Space.along(given.shape, given.rank - 1), {given: "value"})
        return self.form | {"stages": len(self.scoring), "reach": bool(self.reach)}

    def key(self, sizes: Numbers) -> AttentionKey:
        queries = sizes.bucket("heads", 1) * sizes.bucket("rows", 128) if sizes["rows"] > _FEW_QUERIES else 0
        return AttentionKey(queries, sizes.bucket("keys"))

    def _tile(self, staged: bool, own_rows: int, row_threads: int, key_threads: int) -> AttentionTile:
        value_threads = min(key_threads, power_of_two(-(-self.widths[1] // QUAD)))
        return AttentionTile(staged, own_rows, row_threads, key_threads, value_threads, interleaved=1 + staged)

    def _workgroup_bytes(self, tile: AttentionTile) -> int:
        depth, width = (-(-size // QUAD) | 1 for size in self.widths)
        rows, threads = tile.own_rows * tile.row_threads, tile.row_threads * tile.key_threads
        staged = rows * depth + QUAD * tile.key_threads * max(depth, width)
        return 16 * (staged + rows * (tile.key_threads + 1) + 2 * threads * (1 + (tile.key_threads > 16)))

    def _fitted(self, own_rows: int, row_threads: int, key_threads: int, target: Target) -> AttentionTile:
        for smaller in ((own_rows, row_threads, key_threads), _NARROW, (2, 8, 8), (2, 8, 4)):
            if self._workgroup_bytes(tile := self._tile(True, *smaller)) <= target.workgroup_bytes:
                return tile
        return self._tile(False, 4, 4, 16)

    def _stage_parts(self, tile: AttentionTile) -> _StageParts:
        assert tile.matrix_shape
        rows, keys = tile.own_rows * tile.row_threads, QUAD * tile.key_threads
        units = tile.matrix_shape.depth, tile.matrix_shape.columns
        depth, width = (int(round_up(size, unit)) // 8 for size, unit in zip(self.widths, units))
        sums_pitch = max(keys // QUAD, 2 * width) + 2
        sizes = rows * (depth + 1), keys * (max(depth, width) + 1), 2 * rows * (keys // 8 + 1), rows * sums_pitch
        return _StageParts(depth, width, sums_pitch, *itertools.accumulate(sizes))

    def _on_matrix_units(self, target: Target) -> Iterator[AttentionTile]:
        """Those that fit, best first."""
        shape = target.matrix_shape(is_integer=False)
        if shape and target.ieee_half and all(x.dtype == FLOAT16 for x in (self.queries, self.keys, self.values)):
            for own_rows, row_threads, key_threads in _MATRIX_TILES:
                tile = AttentionTile(True, own_rows, row_threads, key_threads, key_threads, shape.subgroup, shape)
                threads = row_threads * key_threads
                reductions = 2 * threads * (key_threads > shape.subgroup.lanes)
                is_whole = own_rows * row_threads >= shape.rows and threads >= shape.subgroup.lanes
                if is_whole and 16 * (self._stage_parts(tile).end + reductions) <= target.workgroup_bytes:
                    yield tile

    def _threads(self, key: AttentionKey, target: Target) -> tuple[int, int, int]:
        """Where subgroups make a row's reductions cheap, more threads with fewer rows each do better."""
        width = max(self.widths)
        is_short = key.keys <= _FEW_KEYS and width <= 64
        if is_short and target.subgroup:
            is_full = key.queries >= 8 * _MANY_QUERIES and width <= 32
            return _LIGHT if key.queries < 4 * _MANY_QUERIES else _TALLEST if is_full else _TALL
        return _SMALL if key.queries < _MANY_QUERIES else _NARROW if is_short or width <= 32 else _WIDE

    def default(self, key: AttentionKey, target: Target) -> AttentionTile:
        if not key.queries:
            tile = self._tile(False, 1, 1, min(256, max(32, power_of_two(-(-key.keys // QUAD)))))
        else:
            is_few = key.queries < _MANY_QUERIES
            on_units = sorted(self._on_matrix_units(target), key=lambda tile: is_few and tile.key_threads < 16)
            tile = on_units[0] if on_units else self._fitted(*self._threads(key, target), target)
        return _with_subgroups(tile, target)

    def candidates(self, key: AttentionKey, target: Target) -> Iterator[AttentionTile]:
        for tile in *(self._tile(False, 1, 1, n) for n in (32, 256)), *(self._fitted(*n, target) for n in _TILES):
            yield from (tile, _with_subgroups(tile, target))
        yield from self._on_matrix_units(target)

    def context(self, config: AttentionTile) -> Context:
        shape = config.matrix_shape
        return config._asdict() | {"matrix": bool(shape), "parts": shape and self._stage_parts(config)}

    def workgroups(self, sizes: Numbers, config: AttentionTile) -> int:
        return sizes["heads"] * -(-sizes["rows"] // (config.own_rows * config.row_threads))
