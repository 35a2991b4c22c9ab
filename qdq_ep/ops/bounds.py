"""How far a float result may lie from the oracle's: so many float32 roundings of the op's terms (docs/numerics.md)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_LEVEL = 32


class Sample(NamedTuple):
    """A node on the oracle's values."""

    x: np.ndarray  # its first input, in float64
    others: list[Any]
    result: np.ndarray  # its magnitudes, in float64
    attributes: dict[str, Any]
    # The node on the magnitudes of its float inputs, those at the given places negated: its terms, with no cancelling.
    on_magnitudes: Callable[..., np.ndarray]


type Bound = Callable[[Sample], tuple[float, np.ndarray]]


def rounded(sample: Sample) -> tuple[float, np.ndarray]:
    return 4, sample.result


def summed(sample: Sample, depth: int = 1) -> tuple[float, np.ndarray]:
    depth = max(sample.x.size // max(sample.result.size, 1), depth, *sample.x.shape[-2:])
    return 8 + 2 * depth**0.5, sample.on_magnitudes() + sample.result


def summed_unseen(sample: Sample) -> tuple[float, np.ndarray]:
    """For a product whose terms are made inside the op."""
    return 8 + 2 * sample.x.shape[-1] ** 0.5, sample.result.max(initial=0) + sample.result


def absolute(sample: Sample) -> tuple[float, np.ndarray]:
    """For a function whose error does not vanish where its result does."""
    return 16, sample.result + 1


def exponential(sample: Sample) -> tuple[float, np.ndarray]:
    return 16, sample.result * (1 + np.abs(np.log(np.maximum(sample.result, 1e-38))))


def activation(sample: Sample) -> tuple[float, np.ndarray]:
    """An error of the inner sigmoid or erf grows with x, but only until that function has levelled out."""
    level = _LEVEL / np.abs(sample.attributes.get("alpha", 1.0) or 1e-30)
    return 16, sample.result + 1 + np.minimum(np.abs(sample.x), level)
