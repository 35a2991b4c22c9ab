"""Resize, as gathers whose indices and weights the host computes for each shape, in float32 as onnxruntime does."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import Size, applied, same
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT, INT32
from ..graph.graph import Graph, attributes
from . import bounds
from .elementwise import call
from .movement import pick, sizes
from .registry import normalize_axis, op, require

_HALF = np.float32(0.5)
_TIE = 1e-6  # onnxruntime takes a position this close to halfway as halfway

# From result positions, the scale, and the two lengths, to positions in the input.
_COORDINATES: dict[str, Callable[[np.ndarray, np.float32, int, int], np.ndarray]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + _HALF) / scale - _HALF if new > 1 else x * 0,
    "align_corners": lambda x, scale, old, new: x * np.float32(old - 1) / np.float32(max(new - 1, 1)),
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + _HALF) / scale,
}
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x.astype(np.float64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(np.float64) + 0.5 + _TIE),
}


def _in_float32(scale: float, length: int) -> int:
    return int(np.float32(scale) * np.float32(length))


def _scaled(scale: float, length: Size) -> Size:
    """A whole scale keeps the length in a form that later ops can reason about."""
    if scale.is_integer() and length * int(scale) < 2**24:
        return length * int(scale)
    return applied(_in_float32, scale, to=length)


def _nearest(positions: np.ndarray, length: int, mode: str) -> np.ndarray:
    return _NEAREST[mode](positions).clip(0, length - 1).astype(np.int32)


def _neighbours(positions: np.ndarray, length: int) -> list[np.ndarray]:
    """The index on either side of each position, and the weight of the second."""
    positions = positions.clip(0, length - 1)
    low = positions.astype(np.int32)
    return [low, np.minimum(low + 1, length - 1), (positions - low).astype(np.float32)]


def _is_nearest(node: ir.Node) -> bool:
    return attributes(node).get("mode", "nearest") == "nearest"


def _check(graph: Graph, node: ir.Node) -> None:
    given = attributes(node)
    mode, transformation = given.get("mode", "nearest"), given.get("coordinate_transformation_mode", "half_pixel")
    require(mode in ("nearest", "linear") and not given.get("antialias"), "only nearest and plain linear have kernels")
    require(mode == "nearest" or node.outputs[0].dtype in dtypes.REALS, "interpolation of integers has no kernel")
    require(transformation in _COORDINATES, f"coordinate mode {transformation} has no kernel")
    require(given.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keeping the aspect ratio has no kernel")


@op(
    "Resize", types=dtypes.BYTES | dtypes.REALS, check=_check, known={1, 2, 3}, since=11, rows_apart=True, sizing={3},
    bound=bounds.summed, exact_if=_is_nearest, cpu_passes=4,
)  # fmt: skip
def resize(
    b: Builder, x: Tensor, roi: np.ndarray | None = None, scales: np.ndarray | None = None,
    lengths: np.ndarray | None = None, *, mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", axes: Sequence[int] = (), antialias: int = 0, cubic_coeff_a: float = 0,
    exclude_outside: int = 0, extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:  # fmt: skip
    chosen = [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    by_scale = scales is not None and scales.size > 0
    targets = scales if by_scale else lengths
    require(targets is not None and targets.size == len(chosen), "it has no scale or size for each axis")
    assert targets is not None
    resized: list[tuple[int, float | None, Size, Size]] = []  # each axis that may change, its scale, and two lengths
    for axis, target in zip(chosen, sizes(targets)):
        old = x.shape[axis]
        if target == 1 if by_scale else same(target, old) or target == old:
            continue
        is_sound = old > 0 and (not by_scale or 0 < target < 2**31)
        require(is_sound, "it resizes from nothing, or by a scale that is out of range")
        new = _scaled(float(target), old) if by_scale else target
        require(0 < new < 2**31, "it resizes to nothing, or beyond 32 bits")
        resized.append((axis, float(target) if by_scale else None, old, new))
    if all(old == new for _, _, old, new in resized):  # onnxruntime then copies, whatever the scales
        return x

    def fill(*lengths: int) -> list[np.ndarray]:
        tables = []
        for (_, given, *_), old, new in zip(resized, lengths[::2], lengths[1::2]):
            scale = np.float32(new) / np.float32(old) if given is None else np.float32(given)
            positions = _COORDINATES[coordinate_transformation_mode](np.arange(new, dtype=np.float32), scale, old, new)
            tables += _neighbours(positions, old) if mode == "linear" else [_nearest(positions, old, nearest_mode)]
        return tables

    # One buffer for all axes keeps the kernel within WebGPU's bindings.
    types = (INT32, INT32, FLOAT) if mode == "linear" else (INT32,)
    both_lengths = tuple(length for *_, old, new in resized for length in (old, new))
    tables = iter(layout.planned(fill, both_lengths, *((dtype, new) for *_, new in resized for dtype in types)))
    corners, weights = [b.make_cheap(x)], []
    for axis, *_ in resized:
        indices = [next(tables) for dtype in types if dtype == INT32]
        corners = [pick(b, corner, index, axis) for corner in corners for index in indices]
        if mode == "linear":
            weight = next(tables)
            weights.append(b.reshape(weight, (*weight.shape, *[1] * (x.rank - 1 - axis))))
    for fraction in reversed(weights):
        corners = [call(b, "interpolate", *pair, fraction, exact=False) for pair in zip(corners[::2], corners[1::2])]
    return corners[0]
