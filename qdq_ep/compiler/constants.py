"""Values that are known while tracing, and the work on them that later traces may reuse."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType

from .buffers import Constant

type Memory = dict[Hashable, Any]


@dataclass(frozen=True)
class Known:
    """Which elements of a constant buffer a tensor shows. Two that are equal have equal values."""

    buffer: Constant
    dtype: DataType
    shape: tuple[int, ...]  # 1 along the axes where it only repeats
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return prod(self.shape)

    def read(self) -> np.ndarray:
        flat = self.buffer.read().reshape(-1).view(self.dtype.numpy())
        if not self.size:
            return np.empty(self.shape, flat.dtype)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides)


class Memo:
    """One trace's use of a memory that outlives it, so that every program of a graph shares its packed weights."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._calls: Counter[Hashable] = Counter()

    def call[T](self, origin: Hashable, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """Each call of a node keeps only its latest result, so a weight that keeps changing does not pile up."""
        assert function.__closure__ is None, "what a function reads besides its arguments could go stale"
        self._calls[origin, function] += 1
        key = origin, function, self._calls[origin, function]
        kept = self._memory.get(key)  # read once: another island's trace may replace it meanwhile
        if kept is None or kept[0] != arguments:
            kept = self._memory[key] = arguments, function(*arguments)
        return kept[1]
