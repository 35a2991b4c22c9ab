"""Conv and ConvTranspose on 8-bit codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Known
from ..compiler.dims import Shape, Size, product
from ..compiler.shader import Shader
from ..compiler.spec import Condition, Context, Spec
from ..compiler.tensor import Tensor, View
from ..dtypes import INT32
from ..errors import Cause
from ..graph.graph import Graph, dequantizer
from . import bounds, gemm
from .depthwise import Depthwise, Separable
from .gemm import Operand, Weights
from .registry import Work, keeps_codes, op, require
from .window import Window, as_image, check_dimensions, in_two_dimensions, input_sizes, result_shape, slide, split_pads


def _bound(sample: bounds.Sample) -> tuple[float, np.ndarray]:
    filters = sample.others[0]
    return bounds.summed(sample, filters.size // len(filters))


def check_weights(graph: Graph, node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    check_dimensions(node, values[0])
    is_fixed = all(value is None or graph.is_constant(value) or value.is_graph_input() for value in values)
    require(is_fixed, "its weights are computed by the graph, so they cannot be packed ahead", Cause.NOT_CONSTANT)


def _check_unit(graph: Graph, node: ir.Node) -> None:
    x, weights = dequantizer(node.inputs[0], keeps_codes), dequantizer(node.inputs[1], keeps_codes)
    require(
        x and weights,
        f"a float {node.op_type} is onnxruntime's; quantize its input and its weights",
        Cause.NOT_QUANTIZED,
    )
    assert x and weights and x.inputs[0] and weights.inputs[0]
    require(x.inputs[0].dtype in dtypes.BYTES, "its activations are not 8-bit integers", Cause.NOT_QUANTIZED)
    require(
        weights.inputs[0].dtype in gemm.WEIGHT_TYPES,
        "its weights are not integers of at most 8 bits",
        Cause.NOT_QUANTIZED,
    )
    scale = graph.stored(x.inputs[1])
    require(scale is None or scale.size == 1, "its activations have more than one scale", Cause.GRANULARITY)
    require(not weights.attributes.get_int("block_size"), "its weights are quantized in blocks", Cause.GRANULARITY)
    check_weights(graph, node, weights.inputs)


def _pack(
    codes: Known, scale: Known | None, zero: Known | None, shape: tuple[int, ...], groups: int, transposed: bool,
    depthwise: bool,
) -> Weights:  # fmt: skip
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
    return gemm.pack_weights(lambda: by_filter(codes.read()), *parameters, groups, depthwise)


def _subsample(source: View, window: Window) -> View:
    strides = (*source.strides[:2], *(stride * step for stride, step in zip(source.strides[2:], window.strides)))
    return replace(source, shape=(*source.shape[:2], *window.output), strides=strides)


@dataclass(frozen=True)
class _Pointwise(gemm.PackedProduct):
    package, fewest_rows = "conv", 64


@dataclass(frozen=True)
class _Windowed(_Pointwise):
    window: Window
    upsampling: tuple[int, ...] | None

    template = "conv/window.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        unit = 16 if gemm.is_wide(self.source, 1, self.weights) else 4
        return super().sizes | self.window.sizes | input_sizes(self.source, unit)

    def locate_rows(self, shader: Shader) -> Context:
        return {"transposed": self.upsampling is not None, "upsampling": self.upsampling, **self.window.context}


def _sums(
    b: Builder, x: Operand, weights: Weights, window: Window, shape: Shape, upsampling: tuple[int, ...] | None,
    is_depthwise: bool,
) -> Tensor:  # fmt: skip
    zero = b.make_inlinable(gemm.to_signed(b, x.zero and b.reshape(x.zero, ()), x.codes.dtype))
    bindings = 2 + gemm.extra_bindings(b, weights, zero)

    def reading(codes: View) -> Spec:
        source = as_image(b, codes)
        assert isinstance(source, View)
        if is_depthwise:
            return Depthwise(source, weights, zero, window, shape)
        if window.is_pointwise and upsampling is None:
            return _Pointwise(_subsample(source, window), 1, shape, weights, zero)
        return _Windowed(source, 1, shape, weights, zero, window, upsampling)

    keeps_size = window.is_pointwise and window.strides == (1, 1) and upsampling is None and not is_depthwise
    fused = Separable.of(b, x.codes, weights) if keeps_size else None
    if not fused:
        return b.anchor(INT32, shape, 1, reading(b.store_aligned(x.codes, 1)), bindings)
    small, large = fused.fork()
    ways: list[tuple[Spec, Condition]] = [(fused, small)]
    if b.may_hold(large):
        with b.only_if(large):
            ways.append((reading(b.copy_aligned(x.codes, 1)), large))
    return b.anchor(INT32, shape, 1, ways, max(bindings, b.bindings(fused.codes) + 1))


def _convolve(
    b: Builder, x: Operand, w: Operand, bias: Tensor | None, window: Window, groups: int,
    upsampling: tuple[int, ...] | None = None,
) -> Tensor:  # fmt: skip
    transposed = upsampling is not None
    first, second = (int(size) for size in w.codes.shape[:2])
    channels, columns = (first, second * groups) if transposed else (second * groups, first)
    require(
        groups > 0 and first % groups == 0 and x.codes.shape[1] == channels > 0, "its channels do not match its weights"
    )
    require(
        columns > 0 and all(map(layout.is_single, x.parameters)),
        "its activations have more than one scale",
        Cause.GRANULARITY,
    )
    require(not bias or bias.shape == (columns,), "its bias does not match its filters")
    depthwise = groups == channels == columns > 1 and not transposed
    known = [b.known(tensor, pin_inputs=True) for tensor in w]
    require(
        all(values for tensor, values in zip(w, known) if tensor), "its weights are not known ahead", Cause.NOT_CONSTANT
    )
    weights = b.remember(_pack, *known, tuple(map(int, w.codes.shape)), groups, transposed, depthwise)
    shape = result_shape(x.codes, columns, window)
    sums = _sums(b, x, weights, window, shape, upsampling, depthwise)
    return gemm.real_values(b, sums, 1, x, weights, bias and b.reshape(bias, (columns, *[1] * (len(shape) - 2))))


def convolve(
    b: Builder, x: Operand, w: Operand, bias: Tensor | None, *, kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (), dilations: Sequence[int] = (), pads: Sequence[int] = (), auto_pad: str = "NOTSET",
    group: int = 1,
) -> Tensor:  # fmt: skip
    kernel = _kernel(x, w, kernel_shape)
    return _convolve(b, x, w, bias, slide(x.codes.shape[2:], kernel, strides, dilations, pads, auto_pad), group)


def _kernel(x: Operand, w: Operand, kernel_shape: Sequence[int]) -> tuple[int, ...]:
    require(x.codes.rank == w.codes.rank and x.codes.rank in (3, 4), "it is neither 1-D nor 2-D")
    kernel = tuple(map(int, w.codes.shape[2:]))
    require(not kernel_shape or tuple(kernel_shape) == kernel, "kernel_shape does not match its weights")
    return kernel


def _operands(x: Tensor, w: Tensor) -> tuple[Operand, Operand]:
    left, right = Operand.of(x), Operand.of(w)
    require(
        left and right and left.codes.dtype in dtypes.BYTES,
        "its operands do not reach it as 8-bit codes",
        Cause.NOT_QUANTIZED,
    )
    assert left and right
    return left, right


@op(
    "Conv", check=_check_unit, quantized=True, attributes_of=convolve, rows_apart=True, work=Work.MULTIPLIES,
    bound=_bound, as_codes={0, 1},
)  # fmt: skip
def conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    return convolve(b, *_operands(x, w), bias, **attributes)


@op(
    "ConvTranspose", check=_check_unit, quantized=True, rows_apart=True, work=Work.MULTIPLIES, bound=_bound,
    as_codes={0, 1},
)  # fmt: skip
def conv_transpose(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (), dilations: Sequence[int] = (), pads: Sequence[int] = (), auto_pad: str = "NOTSET",
    group: int = 1, output_padding: Sequence[int] = (), output_shape: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    left, right = _operands(x, w)
    size, kernel, steps, spacing = (
        in_two_dimensions(values, 1) for values in (x.shape[2:], _kernel(left, right, kernel_shape), strides, dilations)
    )
    require(product(size) > 0 and min(steps + spacing) > 0, "its input is empty, or an attribute is out of range")
    wanted = in_two_dimensions(output_shape[2 - x.rank :], 1)
    before, after = map(list, split_pads(pads if auto_pad == "NOTSET" else ()))
    output = []
    for axis, extra in enumerate(in_two_dimensions(output_padding, 0)):
        full = (size[axis] - 1) * steps[axis] + (kernel[axis] - 1) * spacing[axis] + 1 + extra
        if output_shape or auto_pad.startswith("SAME"):
            total = full - (wanted[axis] if output_shape else size[axis] * steps[axis])
            require(total >= 0 or not output_shape, "output_shape asks for more than the input covers")
            total = max(total, 0)
            before[axis] = (total + (auto_pad != "SAME_UPPER")) // 2
            after[axis] = total - before[axis]
        output.append(full - before[axis] - after[axis])
        require(output[-1] > 0, "its padding leaves no output")
    # The window steps over the spread input, one result at a time, and the padding moves it forward.
    window = Window(kernel, (1, 1), spacing, tuple(-pad for pad in before), tuple(after), size, tuple(output))
    return _convolve(b, left, right, bias, window, group, upsampling=steps)
