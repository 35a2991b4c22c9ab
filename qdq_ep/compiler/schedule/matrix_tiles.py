"""How a matrix product is cut among the subgroups that drive the matrix units.

The thresholds come from timing twenty to fifty tiles on each of 300 shapes, on an H100 or an H200,
whose matrices are 16 x 16.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from ..dims import power_of_two
from ..target import MatrixShape
from .tiles import waves

# The vectors that a thread holds on their way to the stage, by whether they are integers. Floats wait unpacked.
_MOST_LOADS = {True: 11, False: 8}
_MANY_THOUSANDS = 2000  # of results, whose workgroups hide the latency of one another

# A rung serves below so many thousand results and so many vectors of depth. Its tiles are (rows, columns, row groups,
# column groups, split, vectors). Those of three rows fill the last wave of workgroups where a power of two would not.
_LADDER = (
    (40, 48, [(1, 1, 2, 1, 4, 32)]),
    (40, inf, [(1, 1, 1, 1, 8, 64)]),
    (75, 48, [(1, 1, 2, 1, 2, 16)]),
    (75, inf, [(1, 1, 2, 1, 4, 32)]),
    (140, 64, [(1, 1, 2, 2, 2, 16)]),
    (140, inf, [(1, 2, 2, 1, 4, 16)]),
    (280, 56, [(1, 1, 2, 1, 2, 8)]),
    (280, inf, [(1, 2, 2, 2, 2, 16)]),
    (500, 64, [(1, 2, 4, 1, 1, 8)]),
    (500, inf, [(2, 2, 2, 2, 2, 8), (3, 2, 1, 2, 4, 16)]),
    (1000, 16, [(1, 2, 4, 1, 1, 4)]),
    (1000, 32, [(2, 2, 2, 2, 1, 4)]),
    (1000, 64, [(2, 2, 4, 2, 1, 8)]),
    (1000, inf, [(2, 2, 4, 2, 1, 8), (3, 2, 1, 4, 2, 16)]),
    (2200, 48, [(2, 2, 2, 2, 1, 4)]),
    (2200, 128, [(4, 2, 2, 4, 1, 8), (3, 2, 2, 4, 1, 8)]),
    (2200, inf, [(4, 2, 2, 4, 1, 8), (3, 4, 2, 2, 2, 8)]),
    (inf, 3, [(2, 2, 2, 2, 1, 2)]),
    (8000, inf, [(3, 2, 2, 4, 1, 4), (4, 2, 2, 4, 1, 4)]),
    (inf, 32, [(4, 2, 2, 4, 1, 4)]),
    (inf, 128, [(3, 2, 2, 4, 1, 4)]),
    (inf, inf, [(4, 4, 2, 4, 1, 4)]),
)


class MatrixTile(NamedTuple):
    """The fields of `tile` in lib/gemm_matrices.wgsl.jinja. All but `rows` are powers of two."""

    shape: MatrixShape
    rows: int
    columns: int
    row_groups: int
    column_groups: int
    split: int
    vectors: int

    @property
    def threads(self) -> int:
        return self.row_groups * self.column_groups * self.split * self.shape.subgroup.lanes

    @property
    def height(self) -> int:
        return self.rows * self.row_groups * self.shape.rows

    @property
    def width(self) -> int:
        """In quads."""
        return self.columns * self.column_groups * self.shape.columns // 4

    @property
    def depth(self) -> int:
        """The steps of one round of the loop."""
        return self.vectors * (1 if self.shape.is_integer else 2)

    @property
    def pitch(self) -> int:
        """The slack spreads neighbouring lines over the memory banks, as does that of the sums."""
        return self.vectors + 1

    @property
    def sums_pitch(self) -> int:
        return self.width + 2

    @property
    def operand_vectors(self) -> int:
        return (self.height + 4 * self.width) * self.pitch

    def _sums_vectors(self, rows: int) -> int:
        return self.split * rows * self.row_groups * self.shape.rows * self.sums_pitch

    @property
    def round_rows(self) -> int:
        """As many as fit where the operands were."""
        divisors = (rows for rows in range(self.rows, 1, -1) if self.rows % rows == 0)
        return next((rows for rows in divisors if self._sums_vectors(rows) <= self.operand_vectors), 1)

    @property
    def round_length(self) -> int:
        return self.round_rows * self.row_groups * self.shape.rows

    @property
    def together(self) -> int:
        """The results of a round that a thread finishes at a time."""
        return next((n for n in (4, 3, 2) if self.round_length * self.width % (n * self.threads) == 0), 1)

    @property
    def stage_vectors(self) -> int:
        return max(self.operand_vectors, self._sums_vectors(self.round_rows))

    @property
    def workgroup_bytes(self) -> int:
        """With the sums of rows and columns that zero points need."""
        return 16 * (self.stage_vectors + self.width) + 4 * self.height * -(-self.vectors // self.shape.subgroup.lanes)


def _halved(tile: MatrixTile) -> MatrixTile:
    """Half as wide. One of three rows would then have too little to do, so it gets a fourth."""
    if tile.column_groups == 1:
        return tile._replace(columns=tile.columns // 2)
    return tile._replace(column_groups=tile.column_groups // 2, rows=tile.rows + (tile.rows == 3 and tile.split == 1))


def _fitted(tile: MatrixTile, workgroup_bytes: int, quads: int, vectors: int) -> MatrixTile:
    """No wider or deeper than the product, and within the adapter's memory. Each quad needs a thread."""
    narrowest = tile.shape.columns // 4
    while tile.width > narrowest and -quads % tile.width >= max(tile.width // 2, quads // 6):
        tile = _halved(tile)
    if tile.width <= 2 * narrowest and tile.split == 1:  # with so little to share, more threads beat more rows for each
        tile = tile._replace(rows=min(tile.rows, 2), row_groups=4 if tile.width == narrowest else tile.row_groups)
    fewest = max(2, tile.shape.depth_bytes // 16)
    tile = tile._replace(vectors=max(fewest, min(tile.vectors, power_of_two(vectors))))
    while True:
        tile = tile._replace(split=min(tile.split, 16 * tile.vectors // tile.shape.depth_bytes))
        is_too_large = tile.workgroup_bytes > workgroup_bytes
        loads = (tile.height + 4 * tile.width) * tile.vectors / tile.threads
        if tile.vectors > fewest and (is_too_large or loads > _MOST_LOADS[tile.shape.is_integer]):
            tile = tile._replace(vectors=tile.vectors // 2)
        elif (is_too_large or tile.threads < tile.width) and tile.width > narrowest:
            tile = tile._replace(column_groups=1, columns=max(1, tile.columns // 2))
        else:
            return tile


def _rung(
    shape: MatrixShape, workgroup_bytes: int, batches: float, rows: int, quads: int, vectors: int
) -> Iterator[MatrixTile]:
    thousands = 4 * batches * rows * quads / 1000
    for numbers in next(tiles for most, deepest, tiles in _LADDER if thousands < most and vectors < deepest):
        tile = MatrixTile(shape, *numbers)
        while tile.rows > 1 and tile.height >= 2 * rows:
            tile = tile._replace(rows=-(-tile.rows // 2))
        if thousands >= _MANY_THOUSANDS and vectors < 16 and vectors % 4 in (1, 2):
            tile = tile._replace(vectors=2)  # which pads a short depth less
        yield _fitted(tile, workgroup_bytes, quads, vectors)


def _vectors(shape: MatrixShape, steps: int) -> int:
    return steps if shape.is_integer else -(-steps // 2)


def default(shape: MatrixShape, workgroup_bytes: int, batches: int, rows: int, quads: int, steps: int) -> MatrixTile:
    """Of its rung, the tile that leaves the busiest unit the fewest results."""
    tiles = _rung(shape, workgroup_bytes, batches, rows, quads, _vectors(shape, steps))
    return min(tiles, key=lambda tile: waves(batches, rows, quads, tile.height, tile.width) * tile.height * tile.width)


def candidates(
    shape: MatrixShape, workgroup_bytes: int, batches: int, rows: int, quads: int, steps: int
) -> Iterator[MatrixTile]:
    """The tiles of larger and smaller products, and the nearest of those at other depths."""
    vectors = _vectors(shape, steps)
    for factor in (1, 1 / 2, 2, 1 / 4, 4, 1 / 16, 16, 64):
        for tile in _rung(shape, workgroup_bytes, batches * factor, rows, quads, vectors):
            for depth in (tile.vectors, tile.vectors // 2, 2 * tile.vectors)[: 3 if factor == 1 else 1]:
                yield _fitted(tile._replace(vectors=depth), workgroup_bytes, quads, vectors)
