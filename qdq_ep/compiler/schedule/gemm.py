"""The schedule of every kernel that extends lib/gemm.wgsl.jinja."""

from collections.abc import Iterator
from typing import NamedTuple

from ..dims import multiple_of
from ..spec import Context, Numbers, Spec
from ..target import Target
from . import tiles
from .tiles import Tile

# A float sum that has grown large rounds small terms away, so a long one is taken in stretches. Both are in steps.
_LONGEST_SUM, _STRETCH = 96, 64
_MANY_ROUNDS = 3  # of a staged loop, beside which one more load of a tile is cheap


class GemmKey(NamedTuple):
    batches: int
    rows: int
    quads: int
    steps: int


def _typical(sizes: Numbers, name: str, smallest: int) -> int:
    """Images of 7 x 7 times a power of two come out exact."""
    return sizes.bucket(name, smallest) * 49 // 64 if name in sizes.varying else sizes[name]


class Gemm(Spec[Tile]):
    """Its sizes include the batches, rows, quads and steps of the template."""

    fewest_rows = 256  # that get a tile of their own, but for a single row

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_packed(*key)

    def key(self, sizes: Numbers) -> GemmKey:
        rows = 1 if sizes["rows"] == 1 else _typical(sizes, "rows", self.fewest_rows)
        return GemmKey(sizes.bucket("batches", 1), rows, _typical(sizes, "quads", 64), _typical(sizes, "steps", 64))

    def default(self, key: GemmKey, target: Target) -> Tile:
        tile = tiles.fitted(self.tile(key), target)
        tile = tile._replace(branchless=tile.staged and key.steps >= _MANY_ROUNDS * tile.steps * tile.split)
        is_short = key.steps <= max(_LONGEST_SUM, _STRETCH * tile.split)
        return tile if self.is_integer or is_short else tile._replace(stretch=_STRETCH)

    def candidates(self, key: GemmKey, target: Target) -> Iterator[Tile]:
        """The defaults of larger and smaller products, which suit smaller and larger GPUs."""
        for factor in (1 / 64, 1 / 16, 1 / 4, 4, 16, 64):
            yield self.default(key._replace(rows=max(1, round(key.rows * factor))), target)
            yield self.default(key._replace(quads=max(1, round(key.quads * factor))), target)

    def workgroups(self, sizes: Numbers, config: Tile) -> int:
        row_tiles = -(-sizes["rows"] // (config.rows * config.row_threads))
        return sizes["batches"] * row_tiles * -(-sizes["quads"] // (config.quads * config.quad_threads))

    def context(self, config: Tile) -> Context:
        is_ragged = not multiple_of(self.sizes["steps"], config.steps * config.split)
        return {"tile": config, "split": config.split > 1, "ragged": is_ragged, "integer": self.is_integer}
