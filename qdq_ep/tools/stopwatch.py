"""Repeated timings, and their median and spread."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

WARM_UP_SECONDS = 1.0  # an idle GPU lowers its clock, and needs about this much load to raise it


@dataclass(frozen=True)
class Spread:
    """In seconds."""

    median: float
    p10: float
    p90: float

    @classmethod
    def of(cls, samples: ArrayLike) -> Spread:
        return cls(*np.percentile(np.asarray(samples), [50, 10, 90]).tolist())


def repeat(run: Callable[[], object], fewest: int, seconds: float = 0) -> list[float]:
    """The time of each call, of as many as it takes to fill `seconds`."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < fewest:
        run()
        times.append(time.perf_counter() - start)
    return times
