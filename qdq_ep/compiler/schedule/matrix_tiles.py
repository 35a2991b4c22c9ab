"""How a matrix product is cut among the subgroups that drive the matrix units.

The thresholds come from timing about fifty tiles on each of 130 shapes, on an H200, whose matrices are 16 x 16.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..dims import power_of_two
from ..target import MatrixShape

_MOST_LOADS = 8  # vectors that a thread holds on their way to the stage

# As (rows, columns, row groups, column groups, split, vectors). Each rung has the results, in thousands, below which
# it serves; a tile for little depth; the vectors from which the depth is long; and a tile for that.
_LADDER = (
    (40, (1, 1, 2, 1, 4, 32), 48, (1, 1, 1, 1, 8, 64)),
    (75, (1, 1, 2, 1, 2, 16), 48, (1, 1, 2, 1, 4, 32)),
    (140, (1, 1, 2, 2, 2, 16), 64, (1, 2, 2, 1, 4, 16)),
    (280, (1, 1, 2, 1, 2, 8), 56, (1, 2, 2, 1, 2, 16)),
    (500, (1, 2, 4, 1, 1, 8), 64, (2, 2, 2, 2, 2, 8)),
    (1000, (1, 2, 4, 1, 1, 4), 16, (2, 2, 4, 2, 1, 8)),
    (2000, (2, 2, 2, 2, 1, 4), 24, (4, 2, 2, 4, 1, 8)),
)
_TALL, _WIDE, _LARGEST, _SHALLOW = (4, 2, 2, 2, 1, 4), (4, 2, 2, 4, 1, 4), (4, 4, 4, 2, 1, 4), (2, 2, 2, 2, 1, 2)


class MatrixTile(NamedTuple):
    """The fields of `tile` in lib/gemm_matrices.wgsl.jinja. All are powers of two."""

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
        rows = self.rows
        while rows > 1 and self._sums_vectors(rows) > self.operand_vectors:
            rows //= 2
        return rows

    @property
    def stage_vectors(self) -> int:
        return max(self.operand_vectors, self._sums_vectors(self.round_rows))

    @property
    def workgroup_bytes(self) -> int:
        """With the sums of rows and columns that zero points need."""
        parts = -(-self.vectors // 4)
        return 16 * self.stage_vectors + 4 * (
            self.height * -(-self.vectors // self.shape.subgroup.lanes) + 4 * self.width * parts
        )


def _fitted(tile: MatrixTile, workgroup_bytes: int, quads: int, vectors: int) -> MatrixTile:
    """No wider or deeper than the product, and within the adapter's memory."""
    narrowest = tile.shape.columns // 4
    while tile.width > narrowest and -quads % tile.width >= max(tile.width // 2, quads // 6):
        is_grouped = tile.column_groups > 1
        tile = (
            tile._replace(column_groups=tile.column_groups // 2)
            if is_grouped
            else tile._replace(columns=tile.columns // 2)
        )
    if tile.width <= 2 * narrowest and tile.split == 1:  # with so little to share, more threads beat more rows for each
        tile = tile._replace(rows=min(tile.rows, 2), row_groups=4 if tile.width == narrowest else tile.row_groups)
    fewest = max(2, tile.shape.depth_bytes // 16)
    tile = tile._replace(vectors=max(fewest, min(tile.vectors, power_of_two(vectors))))
    while True:
        tile = tile._replace(split=min(tile.split, 16 * tile.vectors // tile.shape.depth_bytes))
        is_too_large = tile.workgroup_bytes > workgroup_bytes
        if tile.vectors > fewest and (
            is_too_large or (tile.height + 4 * tile.width) * tile.vectors > _MOST_LOADS * tile.threads
        ):
            tile = tile._replace(vectors=tile.vectors // 2)
        elif is_too_large and tile.width > narrowest:
            tile = tile._replace(column_groups=1, columns=max(1, tile.columns // 2))
        else:
            return tile


def _by_size(results: int, quads: int, vectors: int) -> tuple[int, ...]:
    for most, shallow, long_depth, deep in _LADDER:
        if results < 1000 * most:
            return deep if vectors >= long_depth else shallow
    if vectors <= (4 if results > 8e6 else 2):
        return _SHALLOW
    if results > 8e6 and vectors >= 128:
        return _LARGEST
    tile = _WIDE if quads >= 128 and vectors >= 8 else _TALL
    return (*tile[:-1], 2) if vectors < 16 and vectors % 4 in (1, 2) else tile  # which pads a short depth less


def _vectors(shape: MatrixShape, steps: int) -> int:
    return steps if shape.is_integer else -(-steps // 2)


def default(shape: MatrixShape, workgroup_bytes: int, batches: int, rows: int, quads: int, steps: int) -> MatrixTile:
    vectors = _vectors(shape, steps)
    tile = MatrixTile(shape, *_by_size(4 * batches * rows * quads, quads, vectors))
    while tile.rows > 1 and tile.height >= 2 * rows:
        tile = tile._replace(rows=tile.rows // 2)
    return _fitted(tile, workgroup_bytes, quads, vectors)


def candidates(
    shape: MatrixShape, workgroup_bytes: int, batches: int, rows: int, quads: int, steps: int
) -> Iterator[MatrixTile]:
    """The tiles of larger and smaller products, and the nearest of those at other depths."""
    vectors = _vectors(shape, steps)
    for factor in (1, 1 / 2, 2, 1 / 4, 4, 1 / 16, 16, 64):
        tile = MatrixTile(shape, *_by_size(round(4 * batches * rows * quads * factor), quads, vectors))
        for depth in (tile.vectors, tile.vectors // 2, 2 * tile.vectors)[: 3 if 1 / 2 <= factor <= 2 else 1]:
            yield _fitted(tile._replace(vectors=depth), workgroup_bytes, quads, vectors)
