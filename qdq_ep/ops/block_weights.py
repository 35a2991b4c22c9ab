"""The weights of MatMulNBits, which kernels read as the file has them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.buffers import Constant
from ..compiler.constants import Known
from ..compiler.layout import QUAD
from ..compiler.shader import Shader
from ..compiler.spec import Context
from ..compiler.tensor import Tensor, View


def unpack_last_axis(packed: np.ndarray, bits: int, length: int) -> np.ndarray:
    """uint8 that holds several narrow values, as an array of those."""
    dtype = DataType[f"UINT{bits}"]
    values = dtypes.from_storage(np.ascontiguousarray(packed).reshape(-1), dtype, packed.size * 8 // bits)
    return values.reshape(*packed.shape[:-1], -1)[..., :length]


class Blocking(NamedTuple):
    depth: int
    bits: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    @property
    def column_bytes(self) -> int:
        return self.blocks * self.block * self.bits // 8


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """`scale` and `zero` have a row for each block of each column."""

    blocking: Blocking
    columns: int
    codes: Constant
    scale: Tensor
    zero: View | None

    @property
    def depth(self) -> int:
        return self.blocking.depth

    @property
    def zeros(self) -> str | None:
        """Their kind, if the file states them."""
        return ("float" if dtypes.is_float(self.zero.dtype) else "integer") if self.zero else None

    @property
    def bindings(self) -> int:
        return 2 + bool(self.zero)


def define_weights(shader: Shader, matrices: Sequence[BlockWeights], run: int) -> Context:
    """For matmul_n_bits/weights.wgsl.jinja. The matrices are alike in all but their values."""
    first = matrices[0]
    for index, weights in enumerate(matrices):
        for name, parameter in (("scale", weights.scale), ("zero", weights.zero)):
            if parameter:
                shader.by_row(f"{name}{index}", parameter)
    words = min(run * first.blocking.bits // 32, QUAD)
    return first.blocking._asdict() | {
        "matrices": tuple(shader.bind(w.codes, f"vec{words}u" if words > 1 else "u32") for w in matrices),
        "blocks": first.blocking.blocks,
        "columns": first.columns,
        "zeros": first.zeros,
        "run": run,
    }


def in_bindable_parts(
    codes: Known, scale: Known, zero: Known | None, blocking: Blocking, columns: int, binding_bytes: int
) -> list[BlockWeights]:
    """Of whole columns, and as few as the adapter allows."""
    blocks, bits = blocking.blocks, blocking.bits
    most = max(QUAD, binding_bytes // blocking.column_bytes // QUAD * QUAD)

    def part(chosen: slice) -> BlockWeights:
        count = chosen.stop - chosen.start

        def rows(known: Known) -> np.ndarray:
            return np.ascontiguousarray(known.read().reshape(columns, -1)[chosen])

        def by_block(known: Known) -> View:
            if known.dtype == DataType.UINT8:
                dtype, read = DataType[f"UINT{bits}"], lambda: unpack_last_axis(rows(known), bits, blocks)
            else:
                dtype, read = known.dtype, lambda: rows(known)
            return replace(layout.deferred(dtype, (count * blocks, 1), read), strides=(1, 0))

        buffer = Constant(count * blocking.column_bytes, lambda: rows(codes))
        return BlockWeights(blocking, count, buffer, by_block(scale), by_block(zero) if zero else None)

    return [part(slice(start, min(start + most, columns))) for start in range(0, columns, most)]
