"""The geometry of a sliding window, shared by convolutions and pools. One dimension is a height of 1."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size, ceil_div, same
from ..compiler.tensor import Tensor, View
from ..graph.graph import attributes
from .registry import require


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    input: Shape
    output: Shape

    @property
    def sizes(self) -> dict[str, Size]:
        names = ("height", "width", "out_height", "out_width", "pad_top", "pad_left")
        return dict(zip(names, (*self.input, *self.output, *self.before)))

    @property
    def context(self) -> dict[str, Hashable]:
        return {"kernel": self.kernel, "strides": self.strides, "dilations": self.dilations}

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == (1, 1) and all(same(pad, 0) for pad in self.before + self.after)


def input_sizes(source: View, unit: int) -> dict[str, Size]:
    """Where a channels-last image lies, in units of so many bytes."""
    strides = (0 if same(source.shape[axis], 1) else source.strides[axis] for axis in (0, 2, 3))
    names = ("input_start", "image_stride", "line_stride", "pixel_stride")
    return {name: size // unit for name, size in zip(names, (source.offset, *strides))}


def check_dimensions(node: ir.Node, weights: ir.Value | None = None) -> None:
    kernel = attributes(node).get("kernel_shape") or (weights.shape[2:] if weights and weights.shape else ())
    require(len(kernel) <= 2, f"a {len(kernel)}-D {node.op_type} has no kernel")


def as_image(b: Builder, x: Tensor) -> Tensor:
    require(x.rank in (3, 4), f"its input has rank {x.rank}, not 3 or 4")
    return x if x.rank == 4 else b.reshape(x, (*x.shape[:2], 1, x.shape[2]))


def result_shape(x: Tensor, channels: Size, window: Window) -> Shape:
    """Kernels count result rows as (image, y, x), so a 1-D result needs no reshape."""
    return (x.shape[0], channels, *window.output[4 - x.rank :])


def in_two_dimensions(values: Sequence, fill: int) -> tuple:
    return (*[fill] * (2 - len(values)), *values)


def split_pads(pads: Sequence[int]) -> tuple[Shape, Shape]:
    return in_two_dimensions(pads[: len(pads) // 2], 0), in_two_dimensions(pads[len(pads) // 2 :], 0)


def slide(
    size: Shape, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int],
    auto_pad: str, ceil_mode: int = 0,
) -> Window:  # fmt: skip
    rank = len(size)
    require(
        len(kernel) == rank and {len(strides), len(dilations), len(pads) / 2} <= {0, rank}, "its attributes disagree"
    )
    require(min((*kernel, *strides, *dilations)) > 0 and min(pads, default=0) >= 0, "an attribute is out of range")
    size, kernel, strides, dilations = (in_two_dimensions(values, 1) for values in (size, kernel, strides, dilations))
    before, after = map(list, split_pads(pads if auto_pad == "NOTSET" else ()))
    output = []
    for axis, (length, stride) in enumerate(zip(size, strides)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            require(dilations[axis] == 1, "onnxruntime does not define auto_pad SAME with dilations")
            total = (ceil_div(length, stride) - 1) * stride + reach - length
            require(
                total >= 0 or reach == 1 and total == -1, "onnxruntime crops where auto_pad SAME comes out negative"
            )
            total = max(total, 0)
            before[axis] = (total + (auto_pad == "SAME_LOWER")) // 2
            after[axis] = total - before[axis]
        room = length + before[axis] + after[axis] - reach
        require(room >= 0 and length > 0, "its window is larger than its input")
        count = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        output.append(count - 1 if ceil_mode and (count - 1) * stride >= length + before[axis] else count)
    return Window(kernel, strides, dilations, tuple(before), tuple(after), size, tuple(output))
