"""Signal and noise, summed as tensors stream by."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .quantized import code_range

_CHUNK = 1 << 17  # elements; the passes over a chunk stay in the cache, and float32 sums of it stay accurate


def _energy(array: np.ndarray) -> float:
    return float(np.vdot(array, array))


def _count(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))


@dataclass
class Noise:
    signal: float = 0
    noise: float = 0

    def add(self, reference: np.ndarray, other: np.ndarray) -> Noise:
        with np.errstate(all="ignore"):
            for start in range(0, reference.size, _CHUNK):
                left, right = (
                    np.asarray(x.reshape(-1)[start : start + _CHUNK], np.float32) for x in (reference, other)
                )
                signal, noise = _energy(left), _energy(left - right)
                if not math.isfinite(signal + noise):
                    signal, noise = _wide_energies(left, right)
                self.signal, self.noise = self.signal + signal, self.noise + noise
        return self

    @property
    def sqnr(self) -> float:
        """In dB; infinite where nothing differs."""
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal and math.isfinite(self.noise) else -math.inf


def _wide_energies(left: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """A mask's values overflow float32 when squared. An infinity or NaN on both sides is neither signal nor noise."""
    counted = np.isfinite(left) | ~((left == right) | (np.isnan(left) & np.isnan(right)))
    left, right = left[counted].astype(np.float64), right[counted].astype(np.float64)
    return _energy(left), _energy(left - right)


class TensorTally:
    """What one quantized activation has shown so far. Its size does not depend on how much it has seen."""

    def __init__(self) -> None:
        self.local, self.raw_local, self.accumulated = Noise(), Noise(), Noise()
        self.elements = self.clipped = 0
        self.lowest, self.highest = math.inf, -math.inf
        self.dtype: np.dtype | None = None
        self.has_twin = False

    def add(
        self,
        codes: np.ndarray,
        scale: np.ndarray,
        zero_point: np.ndarray,
        source: np.ndarray | None,
        twin: np.ndarray | None,
        clamp: tuple[float, float] | None,
    ) -> None:
        """`clamp` holds the limits of an activation function that the range stands in for, whose work is no error."""
        self.dtype, self.elements = codes.dtype, self.elements + codes.size
        self.has_twin |= twin is not None
        arrays: list[Any] = [x if x is None or not x.ndim else x.reshape(-1) for x in (scale, zero_point)]
        arrays += [x if x is None else x.reshape(-1) for x in (codes, source, twin)]
        with np.errstate(all="ignore"):
            for start in range(0, codes.size, _CHUNK):
                self._add_chunk(clamp, *(x if x is None or not x.ndim else x[start : start + _CHUNK] for x in arrays))

    def _add_chunk(
        self,
        clamp: tuple[float, float] | None,
        scale: np.ndarray,
        zero_point: np.ndarray,
        codes: np.ndarray,
        source: np.ndarray | None,
        twin: np.ndarray | None,
    ) -> None:
        low, high = code_range(codes.dtype)
        lowest, highest = float(codes.min()), float(codes.max())
        self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
        restored = codes.astype(np.float32)
        restored -= zero_point
        restored *= scale
        if twin is not None:
            self.accumulated.add(twin, restored)
        # Without the op's own floats, the twin's tell what lies outside the range.
        unrounded = twin if source is None else source
        if source is not None:
            self.raw_local.add(source, restored)
            if clamp:
                unrounded = source.clip(*clamp)
                self.local.add(unrounded, restored)
            else:
                self.local = self.raw_local
        if unrounded is None:
            self.clipped += _count(codes == high) + (0 if clamp else _count(codes == low))
            return
        if lowest == low:
            self.clipped += _count(unrounded < (low - 0.5 - zero_point) * scale)
        if highest == high:
            self.clipped += _count(unrounded > (high + 0.5 - zero_point) * scale)

    @property
    def range_used(self) -> float:
        if self.dtype is None or not self.elements:
            return 0
        low, high = code_range(self.dtype)
        return (self.highest - self.lowest) / (high - low)
