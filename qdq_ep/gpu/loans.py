"""A large result need not be copied out of the host memory that the GPU wrote it to: the caller borrows that memory.

Outlets then take turns, and none is filled again while an array, or any view of one, still shows it.
"""

import os
import weakref

import numpy as np

_MOST_LOANS = 2  # a loop holds its last result while it asks for the next; whoever keeps more gets copies


class Loans:
    """Of one runner's outlets."""

    forks = 0  # of this process

    def __init__(self) -> None:
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}
        self._forks = Loans.forks

    @property
    def predate_a_fork(self) -> bool:
        """An old kernel may then leave the GPU the child's copy of a page, so those outlets must not be used again."""
        return self._forks != Loans.forks

    def free_turn(self) -> int:
        turn = 0
        while turn in self._lent and self._lent[turn]() is not None:
            turn += 1
        return turn

    def offer(self, turn: int, data: np.ndarray) -> bool:
        """Whether views of `data`, which nothing else holds, may be given away."""
        if turn == _MOST_LOANS:
            return False
        self._lent[turn] = weakref.ref(data)
        return True


def _count_fork() -> None:
    Loans.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
