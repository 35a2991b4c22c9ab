"""Convolutions of 8-bit codes with packed weights, summed in int32."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Shape, Size
from ..compiler.shader import Shader
from ..compiler.spec import Condition, Context, Spec
from ..compiler.tensor import Tensor, View
from ..dtypes import INT32
from ..errors import Cause
from . import gemm
from .depthwise import Depthwise, Separable
from .gemm import Operand, Weights
from .registry import require
from .window import (
    Phasing,
    Window,
    as_image,
    input_sizes,
    result_shape,
)


def _pack(
    codes: Known, scale: Known | None, zero: Known | None, shape: tuple[int, ...], groups: int,
    phasing: tuple[Phasing, ...], depthwise: bool, by_column: bool,
) -> Weights:  # fmt: skip
    transposed = bool(phasing)

    def by_filter(values: np.ndarray) -> np.ndarray:
        """As [column][tap][channel]. ConvTranspose keeps its columns on the second axis, within each group."""
        full = np.broadcast_to(values, shape).reshape(*shape[:2], -1)
        if transposed:
            full = np.concatenate([group.swapaxes(0, 1) for group in np.split(full, groups)])
        return full.swapaxes(1, 2)

    def for_each_filter(parameter: Known | None) -> np.ndarray | None:
        values = parameter.read() if parameter else None
        if values is None or values.size == 1 or (not transposed and values.size == len(values)):
            return values
        full = by_filter(values)
        require(
            (full == full[:, :1, :1]).all(),
            "its weights are quantized along another axis than the filters",
            Cause.GRANULARITY,
        )
        return full[:, 0, 0]

    parameters = for_each_filter(scale), for_each_filter(zero)
    if not transposed:
        return gemm.pack_weights(lambda: by_filter(codes.read()), *parameters, by_column, groups, depthwise)

    def of_phase(phase: tuple[int, ...]) -> np.ndarray:
        filters = by_filter(codes.read())
        kernel = (1,) * (len(phasing) + 2 - len(shape)) + shape[2:]
        # One more tap along each axis, of real zeros, stands for those that a phase lacks.
        padded = np.empty((len(filters), *(size + 1 for size in kernel), filters.shape[2]), filters.dtype)
        padded[:] = 0 if parameters[1] is None else parameters[1].reshape(-1, *[1] * (padded.ndim - 1))
        padded[:, *map(slice, kernel)] = filters.reshape(len(filters), *kernel, -1)
        taps = map(Phasing.taps, phasing, phase, kernel)
        return padded[np.ix_(np.arange(len(filters)), *taps)].reshape(len(filters), -1, filters.shape[2])

    phases = np.ndindex(*(axis.divisor * axis.period for axis in phasing))
    readers = (functools.partial(of_phase, at) for at in phases)
    return gemm.in_phases([gemm.pack_weights(read, *parameters, by_column, groups) for read in readers])


def _subsample(source: View, window: Window) -> View:
    strides = (*source.strides[:2], *(stride * step for stride, step in zip(source.strides[2:], window.strides)))
    return replace(source, shape=(*source.shape[:2], *window.output), strides=strides)


@dataclass(frozen=True)
class _Pointwise(gemm.PackedProduct):
    package, fewest_rows = "conv", 64


@dataclass(frozen=True)
class _Windowed(_Pointwise):
    window: Window

    template = "conv/window.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        unit = 16 if gemm.is_wide(self.source, 1, self.weights) else 4
        counts = {"batches": self.window.phases * self.weights.groups, "rows": self.shape[0] * self.window.positions}
        return super().sizes | counts | self.window.sizes | input_sizes(self.source, unit)

    @property
    def operations(self) -> Size:
        return super().operations * self.window.phases

    def locate_rows(self, shader: Shader) -> Context:
        weights = self.weights
        phases = {"sum_columns": self.window.is_transposed, "depth": weights.taps * weights.depth}
        return {"groups": weights.groups, **phases, **self.window.context}


def _sums(b: Builder, x: Operand, weights: Weights, window: Window, shape: Shape, is_depthwise: bool) -> Tensor:
    zero = b.make_inlinable(gemm.to_signed(b, x.zero and b.reshape(x.zero, ()), x.codes.dtype))
    bindings = 2 + gemm.extra_bindings(b, weights, zero)

    def reading(codes: View) -> Spec:
        source = as_image(b, codes)
        assert isinstance(source, View)
        if is_depthwise:
            return Depthwise(source, weights, zero, window, shape)
        if window.is_pointwise:
            return _Pointwise(_subsample(source, window), 1, shape, weights, zero)
        return _Windowed(source, 1, shape, weights, zero, window)

    keeps_size = window.is_pointwise and max(window.strides) == 1 and not is_depthwise
    fused = Separable.of(b, x.codes, weights) if keeps_size else None
    if not fused:
        return b.anchor(INT32, shape, 1, reading(b.store_aligned(x.codes, 1)), bindings)
    small, large = fused.fork()
    ways: list[tuple[Spec, Condition]] = [(fused, small)]
    if b.may_hold(large):
        with b.only_if(large):
            ways.append((reading(b.copy_aligned(x.codes, 1)), large))
    return b.anchor(INT32, shape, 1, ways, max(bindings, b.bindings(fused.codes) + 1))


def convolve_codes(b: Builder, x: Operand, w: Operand, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    """Raises Declined, before it has stored anything, unless the scales can be taken out of the sum."""
    require(all(map(layout.is_single, x.parameters)), "its activations have more than one scale", Cause.GRANULARITY)
    known = [b.known(tensor, pin_inputs=True) for tensor in w]
    is_known = all(values for tensor, values in zip(w, known) if tensor)
    require(is_known, "its weights are not known ahead", Cause.NOT_CONSTANT)
    filters = tuple(map(int, w.codes.shape))
    depthwise = groups == filters[0] > 1 and filters[1] == 1 and len(window.kernel) == 2 and not window.is_transposed
    weights = b.remember(_pack, *known, filters, groups, window.phasing, depthwise, gemm.packs_by_column(b))
    shape = result_shape(x.codes, weights.columns, window)
    sums = _sums(b, x, weights, window, shape, depthwise)
    return gemm.real_values(b, sums, 1, x, weights, bias and b.reshape(bias, (shape[1], *[1] * (len(shape) - 2))))
