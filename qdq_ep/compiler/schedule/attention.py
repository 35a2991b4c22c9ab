"""The kernel of attention, and how it is cut among workgroups and threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from ..address import Space
from ..dims import Size, power_of_two, product
from ..layout import QUAD
from ..shader import Shader
from ..spec import Context, Numbers, Spec
from ..target import Target
from ..tensor import Tensor

_FEW_QUERIES = 4
_MANY_QUERIES = 4096  # in all heads
# As (own rows, row threads, key threads).
_SMALL, _NARROW, _WIDE = _TILES = (2, 8, 16), (4, 8, 8), (4, 8, 16)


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


class AttentionKey(NamedTuple):
    queries: int  # in all heads; 0 where each head has few
    keys: int


@dataclass(frozen=True)
class Attention(Spec[AttentionTile]):
    """Each operand is [...][token][width], with the same number of heads in its leading axes."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scoring: tuple[Scoring, ...]
    masked_rows: MaskedRows

    package, template = "attention", "attention/online.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        return {"heads": product(self.queries.shape[:-2]), "rows": self.queries.shape[-2], "keys": self.keys.shape[-2]}

    @property
    def _widths(self) -> tuple[int, int]:
        return int(self.keys.shape[-1]), int(self.values.shape[-1])

    @property
    def operations(self) -> Size:
        return 2 * product(self.sizes.values()) * sum(self._widths)

    def define(self, shader: Shader) -> Context:
        shader.include("elementwise")
        for name, operand in (("query", self.queries), ("key", self.keys), ("values", self.values)):
            shader.function(name, operand, Space.along(operand.shape, operand.rank - 1))
        for index, (given, scores) in enumerate(self.scoring):
            shader.function(f"score{index}", scores, Space.along(given.shape, given.rank - 1), {given: "value"})
        depth, width = self._widths
        return {"depth": depth, "width": width, "stages": len(self.scoring), "masked_rows": self.masked_rows.value}

    def key(self, sizes: Numbers) -> AttentionKey:
        queries = sizes.bucket("heads", 1) * sizes.bucket("rows", 128) if sizes["rows"] > _FEW_QUERIES else 0
        return AttentionKey(queries, sizes.bucket("keys"))

    def _tile(self, staged: bool, own_rows: int, row_threads: int, key_threads: int) -> AttentionTile:
        value_threads = min(key_threads, power_of_two(-(-self._widths[1] // QUAD)))
        return AttentionTile(staged, own_rows, row_threads, key_threads, value_threads)

    def _workgroup_bytes(self, tile: AttentionTile) -> int:
        depth, width = (-(-size // QUAD) | 1 for size in self._widths)
        rows, threads = tile.own_rows * tile.row_threads, tile.row_threads * tile.key_threads
        staged = rows * depth + QUAD * tile.key_threads * max(depth, width)
        return 16 * (staged + rows * (tile.key_threads + 1) + 2 * threads * (1 + (tile.key_threads > 16)))

    def _fitted(self, own_rows: int, row_threads: int, key_threads: int, target: Target) -> AttentionTile:
        for smaller in ((own_rows, row_threads, key_threads), _NARROW, (2, 8, 8), (2, 8, 4)):
            if self._workgroup_bytes(tile := self._tile(True, *smaller)) <= target.workgroup_bytes:
                return tile
        return self._tile(False, 4, 4, 16)

    def default(self, key: AttentionKey, target: Target) -> AttentionTile:
        if not key.queries:
            return self._tile(False, 1, 1, min(256, max(32, power_of_two(-(-key.keys // QUAD)))))
        tile = _SMALL if key.queries < _MANY_QUERIES else _NARROW if max(self._widths) <= 32 else _WIDE
        return self._fitted(*tile, target)

    def candidates(self, key: AttentionKey, target: Target) -> Iterator[AttentionTile]:
        yield from (self._tile(False, 1, 1, key_threads) for key_threads in (32, 256))
        yield from (self._fitted(*tile, target) for tile in _TILES)

    def workgroups(self, sizes: Numbers, config: AttentionTile) -> int:
        return sizes["heads"] * -(-sizes["rows"] // (config.own_rows * config.row_threads))
