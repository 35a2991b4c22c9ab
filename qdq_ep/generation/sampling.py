"""From logits to the next token."""

from math import inf
from numbers import Integral

import numpy as np

from ..errors import InputError, ModelError

_NEGATIVE_INFINITY = np.float16(-inf).view(np.uint16)


def _largest(logits: np.ndarray) -> int:
    """numpy compares float16 slowly. As integers, their bits are in order too, or in reverse if all are negative."""
    if logits.dtype != np.float16:
        return int(logits.argmax())
    bits, unsigned = logits.view(np.int16), logits.view(np.uint16)
    if unsigned[lowest := unsigned.argmax()] > _NEGATIVE_INFINITY:  # a NaN counts as the largest, whatever its sign
        return int(lowest)
    return int(best if bits[best := bits.argmax()] >= 0 else bits.argmin())


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not 0 <= temperature < inf:
            raise InputError(f"temperature is {temperature}, not zero or more")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 1):
            raise InputError(f"top_k is {top_k}, not a whole number from 1 on")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p is {top_p}, not above 0 and at most 1")
        if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
            raise InputError(f"seed is {seed}, not a whole number from 0 on")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._rng = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: np.ndarray) -> int:
        best = _largest(logits)
        if not np.isfinite(logits[best]):
            raise ModelError(f"the model's largest logit is {logits[best]}; float16 may be too narrow for it")
        return self._draw(self._rng, logits.astype(np.float32) - np.float32(logits[best])) if self._rng else best

    def _draw(self, rng: np.random.Generator, logits: np.ndarray) -> int:
        """top_k comes first. top_p then keeps the fewest of the likeliest that make up that share."""
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp(logits[tokens].astype(np.float64) / self._temperature)
        if self._top_p and self._top_p < 1:
            # Those that are together less than the rest of the share need no sorting.
            (likely,) = np.nonzero(weights >= (1 - self._top_p) * (total := weights.sum()) / len(weights))
            likely = likely[np.argsort(-weights[likely], kind="stable")]
            kept = likely[: np.searchsorted(weights[likely].cumsum(), self._top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        ends = weights.cumsum()
        return int(tokens[np.searchsorted(ends, rng.random() * ends[-1], side="right")])
