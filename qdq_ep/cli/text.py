"""Figures and names as people read them."""

import math
from collections.abc import Sequence


def printable(text: object) -> str:
    """Control characters are spelled out, so that a name from a model cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def _scaled(value: float, units: dict[str, float]) -> str:
    """In the largest unit that it fills, to three figures."""
    unit = next((unit for unit, size in reversed(units.items()) if abs(value) >= size), next(iter(units)))
    scaled = value / units[unit]
    return f"{scaled:.3g} {unit}" if abs(scaled) < 100 else f"{scaled:.0f} {unit}"


def seconds(value: float) -> str:
    return _scaled(value, {"us": 1e-6, "ms": 1e-3, "s": 1})


def size(value: float) -> str:
    return _scaled(value, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9})


def bandwidth(value: float) -> str:
    return _scaled(value, {"MB/s": 1e6, "GB/s": 1e9})


def throughput(value: float) -> str:
    return _scaled(value, {"GOP/s": 1e9, "TOP/s": 1e12})


def share(value: float) -> str:
    return "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}"


def decibels(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f} dB"


def count(value: int) -> str:
    return f"{value:,}"


def number(value: float) -> str:
    return f"{value:.6g}"


def plural(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'s' * (value != 1)}"


def some(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def tensor_type(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype} {list(shape)}"
