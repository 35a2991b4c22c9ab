"""Lowerings, a file for each family of ops. Importing the package registers them all."""

from . import conv, elementwise, matmul, movement, normalization, pool, qlinear, quantize, reduce, resize

__all__ = [
    "conv",
    "elementwise",
    "matmul",
    "movement",
    "normalization",
    "pool",
    "qlinear",
    "quantize",
    "reduce",
    "resize",
]
