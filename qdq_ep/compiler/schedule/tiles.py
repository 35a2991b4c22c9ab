"""How a matrix product is cut among workgroups and threads.

The thresholds and weights come from timing up to thirty tiles on each of 200 shapes, on an H100 or an H200.
"""

from typing import NamedTuple

from ..dims import power_of_two
from ..target import Target

_BUSY_THREADS = 40_000  # enough to hide the latency of memory
_STAGED_RESULTS = 180_000  # quads; from here on, tiles large enough to share loads still fill the GPU
_PARTIAL_SUMS = 1024  # quads in workgroup memory
_UNITS = 132  # that run workgroups side by side
_LONG_DEPTH = 8  # steps for one thread
_FEW_SEPARABLE_RESULTS = 5000  # quads; wide tiles of so few would leave units idle
SEPARABLE_STEPS = 128


class Tile(NamedTuple):
    """The fields of `tile` in lib/gemm_threads.wgsl.jinja."""

    staged: bool
    rows: int
    quads: int
    row_threads: int
    quad_threads: int
    split: int
    steps: int
    stretch: int = 0
    branchless: bool = False
    step_vectors: int = 1  # the size of its `Words`

    @property
    def threads(self) -> int:
        return self.row_threads * self.quad_threads * self.split

    @property
    def height(self) -> int:
        return self.rows * self.row_threads

    @property
    def width(self) -> int:
        """In quads."""
        return self.quads * self.quad_threads

    @property
    def depth(self) -> int:
        """The steps of one round of the loop."""
        return self.steps * self.split

    @property
    def round_rows(self) -> int:
        """How many of a thread's rows are summed across the split at a time."""
        return min(self.rows, max(1, _PARTIAL_SUMS // (self.threads * self.quads)))

    @property
    def left_pitch(self) -> int:
        """The slack spreads the stores of neighbouring steps over the memory banks."""
        return self.row_threads + (2 if self.steps * self.split <= 4 else 1)

    @property
    def workgroup_bytes(self) -> int:
        one_step = self.rows * self.left_pitch + 4 * self.quads * self.quad_threads
        staged = self.depth * self.step_vectors * one_step if self.staged else 0
        return 16 * (staged + (self.threads * self.round_rows * self.quads if self.split > 1 else 0))


def _direct(batches: int, rows: int, quads: int, steps: int) -> Tile:
    """For few results, or little depth. Threads divide the depth until there are enough, each with little to do."""
    own_rows = 1 if rows == 1 else 2 if rows <= 16 else 4
    threads = batches * -(-rows // own_rows) * quads
    split = 1
    while 2 * split <= min(steps, 64 if rows == 1 else 32) and (
        threads * split < _BUSY_THREADS or (steps > _LONG_DEPTH * split and threads * split < 3 * _BUSY_THREADS)
    ):
        split *= 2
    quad_threads = 4 if split >= 32 or (split == 1 and -quads % 8 >= 4) else 8
    row_threads = 1 if rows == 1 else max(2, 128 // (quad_threads * split))
    return Tile(False, own_rows, 1, row_threads, quad_threads, split, 2 if 2 * split <= steps and split <= 8 else 1)


def for_packed(batches: int, rows: int, quads: int, steps: int) -> Tile:
    results = batches * rows * quads
    if steps <= 2 or rows < 32 or results < _STAGED_RESULTS * (2 if steps >= 128 else 1):
        return _direct(batches, rows, quads, steps)
    threads = (16, 8) if -quads % 16 >= 8 else (8, 16)
    return Tile(True, 8 if results >= 4 * _STAGED_RESULTS else 4, 1, *threads, 1, 4)


def _with_depth(tile: Tile, steps: int) -> Tile:
    return tile._replace(steps=min(tile.steps, power_of_two(steps)))


def for_few_results(batches: int, rows: int, quads: int, steps: int) -> Tile | None:
    """For plain matrices whose operands are computed as they are loaded; None where they are worth sharing."""
    if rows >= 32 and (batches * rows * quads >= _STAGED_RESULTS // 4 or steps < 16):
        return None
    return Tile(False, 8, 1, 1, 8, 16, 1) if rows >= 64 and steps >= 64 else _direct(batches, rows, quads, steps)


def for_codes(batches: int, rows: int, quads: int, steps: int) -> Tile:
    """8-bit operands that are packed as they are loaded are shared early, and by many rows."""
    results = batches * rows * quads
    if results < _STAGED_RESULTS // 2 and steps >= 8:
        return Tile(True, 4, 1, 8, 8, 2, 4)
    is_wide = results >= 4 * _STAGED_RESULTS and rows >= 96 and quads >= 16
    own_rows = 8 if results >= 2 * _STAGED_RESULTS and rows >= 96 else 4
    return _with_depth(Tile(True, own_rows, 1 + is_wide, 16, 8, 1, 4), steps)


_FLOAT_TILES = [
    Tile(True, *shape)
    for shape in (
        (8, 2, 16, 8, 1, 4), (6, 2, 16, 8, 1, 4), (8, 1, 8, 16, 1, 4), (8, 1, 16, 8, 1, 4), (4, 1, 16, 8, 1, 4),
        (7, 2, 8, 8, 4, 2), (6, 2, 8, 8, 4, 2), (8, 1, 8, 8, 4, 2), (8, 1, 4, 8, 8, 2), (4, 1, 4, 8, 8, 2),
        (4, 1, 4, 4, 16, 1),
    )
]  # fmt: skip


def workgroups(batches: int, rows: int, quads: int, height: int, width: int) -> int:
    return batches * -(-rows // height) * -(-quads // width)


def waves(batches: int, rows: int, quads: int, height: int, width: int) -> int:
    """Of workgroups with tiles of that size. A last one that is half empty takes as long as a full one."""
    return -(-workgroups(batches, rows, quads, height, width) // _UNITS)


def for_floats(batches: int, rows: int, quads: int, steps: int) -> Tile:
    def cost(tile: Tile) -> float:
        height, width = tile.height, 4 * tile.width
        depth = steps + -steps % tile.depth
        products, loads, results = height * width * depth, (height + width) * depth, height * width * tile.split
        latency = 64 / tile.threads  # in waves
        return (waves(batches, rows, quads, height, tile.width) + latency) * (products + 32 * loads + 4 * results)

    return _direct(batches, rows, quads, steps) if rows < 32 else _with_depth(min(_FLOAT_TILES, key=cost), steps)


SCALED_BYTE_TILES = [
    Tile(True, *shape, step_vectors=3)
    for shape in ((8, 2, 16, 8, 1, 2), (8, 1, 8, 16, 1, 2), (4, 1, 16, 8, 1, 2), (4, 1, 8, 8, 2, 2), (2, 1, 8, 4, 4, 1))
]


def for_scaled_bytes(batches: int, rows: int, quads: int, steps: int) -> Tile:
    """The largest that leaves each unit two workgroups."""
    busy = (t for t in SCALED_BYTE_TILES if workgroups(batches, rows, quads, t.height, t.width) > 1.9 * _UNITS)
    return next((tile for tile in busy if tile.height <= rows), SCALED_BYTE_TILES[-1])


def for_separable(batches: int, rows: int, quads: int, steps: int) -> Tile:
    """Computing the left rows is most of the work, so a full workgroup shares few of them.

    Up to SEPARABLE_STEPS, they take no more than half of the least workgroup memory that WebGPU allows.
    """
    widest = 8 if steps > 32 and rows * quads <= _FEW_SEPARABLE_RESULTS else 16
    quad_threads = max(4, min(widest, power_of_two(quads)))
    split = min(max(2, power_of_two(-(-steps // 2))), 256 // quad_threads, 32)
    own_steps = min(4, power_of_two(-(-steps // split)))
    return Tile(False, 2, 1, 256 // (quad_threads * split), quad_threads, split, own_steps)


def fitted(tile: Tile, target: Target) -> Tile:
    while tile.workgroup_bytes > target.workgroup_bytes:
        tile = tile._replace(split=tile.split // 2) if tile.split > 1 else tile._replace(steps=tile.steps // 2)
    return tile
