"""The schedule of every kernel that extends lib/gemm.wgsl.jinja."""

from collections.abc import Iterator
from typing import NamedTuple

from ..dims import hint, multiple_of
from ..spec import Context, Numbers, Spec
from ..target import MatrixShape, Target
from . import matrix_tiles, tiles
from .matrix_tiles import MatrixTile
from .tiles import Tile

# A float sum that has grown large rounds small terms away, so a long one is taken in stretches. Both are in steps.
_LONGEST_SUM, _STRETCH = 96, 64
_FEWEST_MATRIX_ROWS = 8
_MANY_ROWS = 1024  # beyond it a key never understates them, since one row too many can add a wave of workgroups
_LONG_DEPTH = 48  # steps
_MANY_ROUNDS = 3  # of a staged loop, beside which one more load of a tile is cheap


class GemmKey(NamedTuple):
    batches: int
    rows: int
    quads: int
    steps: int


def _typical(sizes: Numbers, name: str, smallest: int) -> int:
    """Images of 7 x 7 times a power of two come out exact."""
    return sizes.bucket(name, smallest) * 49 // 64 if name in sizes.varying else sizes[name]


class Gemm(Spec[Tile | MatrixTile]):
    """Its sizes include the batches, rows, quads and steps of the template."""

    can_widen_range = True
    fewest_rows = 256  # that get a tile of their own, but for a single row

    def tile(self, key: GemmKey) -> Tile:
        return tiles.for_packed(*key)

    @property
    def suits_matrix_units(self) -> bool:
        """Whether its operands are bytes or float16 values, whose products those units get exactly."""
        return self.is_integer

    def fills_matrices(self, key: GemmKey) -> bool:
        return key.rows >= _FEWEST_MATRIX_ROWS and key.quads > 1

    def _matrix_shape(self, target: Target) -> MatrixShape | None:
        is_exact = self.suits_matrix_units and (self.is_integer or target.ieee_half)
        return target.matrix_shape(self.is_integer) if is_exact else None

    def key(self, sizes: Numbers) -> GemmKey:
        rows = 1 if sizes["rows"] == 1 else _typical(sizes, "rows", self.fewest_rows)
        if sizes["rows"] > max(rows, _MANY_ROWS):
            rows = sizes.bucket("rows")
        return GemmKey(sizes.bucket("batches", 1), rows, _typical(sizes, "quads", 64), _typical(sizes, "steps", 64))

    def _for_threads(self, key: GemmKey, target: Target) -> Tile:
        return self._adapted(self.tile(key), key, target)

    def _adapted(self, tile: Tile, key: GemmKey, target: Target) -> Tile:
        tile = tiles.fitted(tile, target)
        tile = tile._replace(branchless=tile.staged and key.steps >= _MANY_ROUNDS * tile.depth)
        is_short = key.steps <= max(_LONGEST_SUM, _STRETCH * tile.split)
        return tile if self.is_integer or is_short else tile._replace(stretch=_STRETCH)

    def default(self, key: GemmKey, target: Target) -> Tile | MatrixTile:
        if (shape := self._matrix_shape(target)) and self.fills_matrices(key):
            return matrix_tiles.default(shape, target.workgroup_bytes, *key)
        return self._for_threads(key, target)

    def candidates(self, key: GemmKey, target: Target) -> Iterator[Tile | MatrixTile]:
        """The defaults of larger and smaller products suit smaller and larger GPUs."""
        shape = self._matrix_shape(target)
        for factor in (1,) if shape and self.fills_matrices(key) else (1 / 64, 1 / 16, 1 / 4, 4, 16, 64):
            yield self._for_threads(key._replace(rows=max(1, round(key.rows * factor))), target)
            yield self._for_threads(key._replace(quads=max(1, round(key.quads * factor))), target)
        if shape:
            yield from matrix_tiles.candidates(shape, target.workgroup_bytes, *key)

    def workgroups(self, sizes: Numbers, config: Tile | MatrixTile) -> int:
        return tiles.workgroups(sizes["batches"], sizes["rows"], sizes["quads"], config.height, config.width)

    def context(self, config: Tile | MatrixTile) -> Context:
        shape = config.shape if isinstance(config, MatrixTile) else None
        return {
            "tile": config,
            "matrix": bool(shape),
            "matrix_shape": shape,
            "subgroup": shape and shape.subgroup,
            "split": config.split > 1,
            "ragged": not multiple_of(self.sizes["steps"], config.depth),
            "integer": self.is_integer,
            "is_deep": hint(self.sizes["steps"]) >= _LONG_DEPTH,
        }
