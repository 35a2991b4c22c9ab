"""The geometry of a sliding window, shared by convolutions and pools. One dimension is a height of 1."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..compiler.builder import Builder
from ..compiler.dims import Shape, Size, ceil_div, product, same
from ..compiler.tensor import Tensor, View
from ..graph.graph import attributes
from .registry import require


class Phasing(NamedTuple):
    """Along one axis of a transposed convolution, the taps that reach each phase of the stride."""

    divisor: int  # of the phases that any tap reaches
    period: int  # between the taps of a phase
    inverse: int  # its first tap is `phase / divisor * inverse % period`
    length: int  # the most taps of a phase

    @classmethod
    def of(cls, kernel: int, stride: int, dilation: int) -> Phasing:
        divisor = gcd(stride, dilation)
        period = stride // divisor
        return cls(divisor, period, pow(dilation // divisor, -1, period), -(-kernel // period))

    def taps(self, phase: int, kernel: int) -> np.ndarray:
        """`kernel` stands for one that is missing."""
        first = kernel if phase % self.divisor else phase // self.divisor * self.inverse % self.period
        return np.minimum(first + self.period * np.arange(self.length), kernel)


@dataclass(frozen=True)
class Window:
    """Transposed, it is one plain window for each phase of the stride, so that none visits the holes."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    input: Shape
    output: Shape
    is_transposed: bool = False

    @property
    def phasing(self) -> tuple[Phasing, ...]:
        return tuple(map(Phasing.of, self.kernel, self.strides, self.dilations)) if self.is_transposed else ()

    @property
    def phases(self) -> int:
        return prod(self.strides) if self.is_transposed else 1

    @property
    def taps(self) -> int:
        """That one result visits."""
        return prod([axis.length for axis in self.phasing] or self.kernel)

    @property
    def _grid(self) -> Shape:
        return tuple(map(ceil_div, self.output, self.strides)) if self.is_transposed else self.output

    @property
    def positions(self) -> Size:
        """In each image and phase."""
        return product(self._grid)

    @property
    def sizes(self) -> dict[str, Size]:
        return by_axis(extent=self.input, out=self.output, grid=self._grid, pad=self.before)

    @property
    def context(self) -> dict[str, Hashable]:
        steps = {"kernel": self.kernel, "strides": self.strides, "dilations": self.dilations}
        return steps | {"taps": self.taps, "phasing": self.phasing, "transposed": self.is_transposed}

    @property
    def is_pointwise(self) -> bool:
        is_padded = not all(same(pad, 0) for pad in self.before + self.after)
        return prod(self.kernel) == 1 and not is_padded and not self.is_transposed


def by_axis(**shapes: Shape) -> dict[str, Size]:
    """As `name0`, `name1` and so on."""
    return {f"{name}{axis}": size for name, shape in shapes.items() for axis, size in enumerate(shape)}


def input_sizes(source: View, unit: int) -> dict[str, Size]:
    """Where a channels-last image lies, in units of so many bytes."""
    image, _, *spatial = (0 if same(n, 1) else stride // unit for n, stride in zip(source.shape, source.strides))
    return {"input_start": source.offset // unit, "image_stride": image, **by_axis(input_stride=tuple(spatial))}


def check_dimensions(node: ir.Node, weights: ir.Value | None = None) -> None:
    kernel = attributes(node).get("kernel_shape") or (weights.shape[2:] if weights and weights.shape else ())
    require(len(kernel) <= 3, f"a {len(kernel)}-D {node.op_type} has no kernel")


def as_image(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(x, (*x.shape[:2], *_at_least_two(x.shape[2:], 1)))


def result_shape(x: Tensor, channels: Size, window: Window) -> Shape:
    """Kernels count result rows as (image, y, x), so a 1-D result needs no reshape."""
    return (x.shape[0], channels, *window.output[2 - x.rank :])


def _at_least_two(values: Sequence, fill: int, rank: int = 0) -> tuple:
    return (*[fill] * (max(2, rank) - len(values)), *values)


def _unslid(
    size: Shape, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> Window:
    """With every attribute spelled out, and no output yet."""
    rank = len(size)
    require(1 <= rank <= 3, f"its input has rank {rank + 2}, not 3, 4 or 5")
    agree = len(kernel) == rank and {len(strides), len(dilations), len(pads) / 2} <= {0, rank}
    require(agree, "its attributes disagree")
    require(min((*kernel, *strides, *dilations)) > 0 and min(pads, default=0) >= 0, "an attribute is out of range")
    size, kernel, strides, dilations = (_at_least_two(v, 1, rank) for v in (size, kernel, strides, dilations))
    before, after = (_at_least_two(half, 0, rank) for half in (pads[:rank], pads[rank:]))
    return Window(kernel, strides, dilations, before, after, size, ())


def slide(
    size: Shape, kernel: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (),
    pads: Sequence[int] = (), auto_pad: str = "NOTSET", ceil_mode: int = 0,
) -> Window:  # fmt: skip
    window = _unslid(size, kernel, strides, dilations, pads if auto_pad == "NOTSET" else ())
    before, after, output = list(window.before), list(window.after), []
    for axis, (length, stride) in enumerate(zip(window.input, window.strides)):
        reach = (window.kernel[axis] - 1) * window.dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            require(window.dilations[axis] == 1, "onnxruntime does not define auto_pad SAME with dilations")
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
    return replace(window, before=tuple(before), after=tuple(after), output=tuple(output))


def spread(
    size: Shape, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int],
    auto_pad: str, output_padding: Sequence[int], output_shape: Sequence[int],
) -> Window:  # fmt: skip
    """The window of a transposed convolution."""
    window = _unslid(size, kernel, strides, dilations, pads if auto_pad == "NOTSET" else ())
    require(product(size) > 0, "its input is empty")
    require(len(output_padding) in (0, len(size)) and min(output_padding, default=0) >= 0, "output_padding is amiss")
    wanted = _at_least_two(output_shape[-len(size) :], 1, len(size))
    before, after, output = list(window.before), list(window.after), []
    for axis, extra in enumerate(_at_least_two(output_padding, 0, len(size))):
        length, stride = window.input[axis], window.strides[axis]
        full = (length - 1) * stride + (window.kernel[axis] - 1) * window.dilations[axis] + 1 + extra
        if output_shape or auto_pad.startswith("SAME"):
            total = full - (wanted[axis] if output_shape else length * stride)
            require(total >= 0 or not output_shape, "output_shape asks for more than the input covers")
            total = max(total, 0)
            before[axis] = (total + (auto_pad != "SAME_UPPER")) // 2
            after[axis] = total - before[axis]
        output.append(full - before[axis] - after[axis])
        require(output[-1] > 0, "its padding leaves no output")
    return replace(window, before=tuple(before), after=tuple(after), output=tuple(output), is_transposed=True)
