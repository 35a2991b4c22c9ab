"""Scales and zero points that cannot fit their tensor, found at load."""

from math import prod

import onnx_ir as ir

from .declared import stated_shape


def _fixed_shape(value: ir.Value | None) -> list[int] | None:
    shape = value.shape if value else None
    return (
        list(shape.numpy()) if shape is not None and shape.is_static() and min(shape.numpy(), default=0) >= 0 else None
    )


def misfit(node: ir.Node) -> str | None:
    """What is wrong with the parameters of a QuantizeLinear or DequantizeLinear, as far as the model fixes them."""
    x, scale, zero = [*node.inputs, None, None, None][:3]
    sizes, zero_sizes = _fixed_shape(scale), _fixed_shape(zero)
    if x is None or sizes is None:
        return None
    if zero_sizes is not None and prod(zero_sizes) != prod(sizes):
        return f"its scale has shape {sizes}, but its zero point has shape {zero_sizes}"
    shape = stated_shape(x)
    if prod(sizes) == 1 or not shape:
        return None
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    if not -len(shape) <= axis < len(shape):
        return f"its scale has shape {sizes}, but axis {axis} is outside its input's rank {len(shape)}"
    # onnx's inference and onnxruntime disagree on some sizes, so only those that the file states count.
    needed = [size if isinstance(size, int) and not x.producer() else None for size in shape]
    if block <= 0:
        needed = [needed[axis]]
    elif length := needed[axis]:
        needed[axis] = -(-length // block)
    if len(needed) == len(sizes) and all(want in (None, size) for want, size in zip(needed, sizes)):
        return None
    shown = ", ".join("?" if size is None else str(size) for size in needed)
    form = f"blocks of {block} on axis {axis} need" if block > 0 else f"axis {axis} needs"
    return f"its scale has shape {sizes}, but {form} [{shown}]"
