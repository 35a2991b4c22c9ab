"""How a matrix product is cut among workgroups and threads."""

from typing import NamedTuple

from ..lower.program import Limits


class Tile(NamedTuple):
    """The fields of `tile` in lib/gemm.wgsl.jinja."""

    staged: bool
    rows: int
    quads: int
    row_threads: int
    quad_threads: int
    split: int
    steps: int

    @property
    def workgroup_bytes(self) -> int:
        rows, quads = self.rows * self.row_threads, self.quads * self.quad_threads
        staged = self.steps * self.split * (rows + 2 + 4 * quads) if self.staged else 0
        return 16 * (staged + (self.split * rows * quads if self.split > 1 else 0))


def choose_tile(batches: int, rows: int, quads: int, steps: int, form: str, limits: Limits) -> Tile:
    if batches * rows * quads >= 1 << 17:
        return Tile(True, 8, 1, 16, 16, 1, 4)
    return Tile(False, 4, 1, 2, 8, 16 if steps >= 16 else 2, 1)
