"""Resize, as gathers whose indices and weights the host computes in float32, as onnxruntime does."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.dims import same
from ..compiler.tensor import Tensor
from ..dtypes import FLOAT
from ..graph.graph import Graph, attributes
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


def _check(graph: Graph, node: ir.Node) -> None:
    given = attributes(node)
    mode, transformation = given.get("mode", "nearest"), given.get("coordinate_transformation_mode", "half_pixel")
    require(mode in ("nearest", "linear") and not given.get("antialias"), "only nearest and plain linear have kernels")
    require(mode == "nearest" or node.outputs[0].dtype == FLOAT, "linear interpolation of integers has no kernel")
    require(transformation in _COORDINATES, f"coordinate mode {transformation} has no kernel")
    require(given.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keeping the aspect ratio has no kernel")


@op("Resize", types=dtypes.BYTES | {FLOAT}, check=_check, known={1, 2, 3}, since=11, rows_apart=True, sizing={3})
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
    resized = []  # for each axis that may change: its scale, and its two lengths
    for axis, target in zip(chosen, sizes(targets)):
        if target == 1 if by_scale else same(target, x.shape[axis]) or target == x.shape[axis]:
            continue
        old = int(x.shape[axis])
        scale = np.float32(target) if by_scale else np.float32(int(target)) / np.float32(max(old, 1))
        require(old > 0 and 0 < scale * old < 2**31, "it resizes from nothing, or by a scale that is out of range")
        new = int(scale * np.float32(old)) if by_scale else int(target)
        require(new > 0, "it resizes to nothing")
        resized.append((axis, scale, old, new))
    if all(old == new for _, _, old, new in resized):  # onnxruntime then copies, whatever the scales
        return x
    blends = []
    x = b.make_cheap(x)
    for axis, scale, old, new in resized:
        positions = _COORDINATES[coordinate_transformation_mode](np.arange(new, dtype=np.float32), scale, old, new)
        if mode == "nearest":
            x = pick(b, x, layout.constant(_NEAREST[nearest_mode](positions).clip(0, old - 1).astype(np.int32)), axis)
        else:
            positions = positions.clip(0, old - 1)
            low = positions.astype(np.int32)
            blends.append((axis, low, np.minimum(low + 1, old - 1), (positions - low).astype(np.float32)))
    if not blends:
        return x
    # One buffer for all axes keeps the kernel within WebGPU's bindings.
    tables = iter(layout.constants(*(table for _, *arrays in blends for table in arrays)))
    corners = [x]
    weights = []
    for axis, *_ in blends:
        low_index, high_index, weight = next(tables), next(tables), next(tables)
        corners = [pick(b, corner, index, axis) for corner in corners for index in (low_index, high_index)]
        weights.append(b.reshape(weight, (*weight.shape, *[1] * (x.rank - 1 - axis))))
    for fraction in reversed(weights):
        corners = [call(b, "interpolate", *pair, fraction, exact=False) for pair in zip(corners[::2], corners[1::2])]
    return corners[0]
