"""What the compiler knows of the device that it compiles for."""

from enum import Enum
from typing import NamedTuple

from .tuning import Winners


class Assumption(Enum):
    """What the kernels take for granted, though WGSL does not promise it or drivers have got it wrong."""

    TIES = "rounding of ties"
    SUBNORMALS = "subnormal scales"
    NAN = "NaN and infinity"
    DOT_PRODUCTS = "packed dot products"
    CONTRACTION = "separate roundings"
    MATRICES = "matrix units"


class Subgroup(NamedTuple):
    """Threads that run in step, and can read each other's values."""

    lanes: int
    is_stated: bool = False  # whether a shader asks for that many, since the driver could choose another number


class MatrixShape(NamedTuple):
    """What a subgroup can multiply at once: `rows` x `depth` by `depth` x `columns`, with 32-bit sums."""

    is_integer: bool  # signed bytes, or else float16
    rows: int
    columns: int
    depth: int
    subgroup: Subgroup

    @property
    def depth_bytes(self) -> int:
        return self.depth * (1 if self.is_integer else 2)

    def __str__(self) -> str:
        return f"{'int8' if self.is_integer else 'float16'} matrices {self.rows}x{self.columns}x{self.depth}"


class Target(NamedTuple):
    """The defaults are core WebGPU's, which every kernel must be able to run on."""

    binding_bytes: int = 128 << 20
    buffer_bytes: int = 256 << 20
    storage_bindings: int = 8
    workgroup_bytes: int = 16 << 10
    features: frozenset[str] = frozenset()  # the optional ones that the device was opened with
    ieee_half: bool = False  # whether its float16 built-ins have been found exact
    matrix_shapes: tuple[MatrixShape, ...] = ()  # at most one of each kind
    winners: Winners | None = None

    @property
    def subgroup(self) -> Subgroup | None:
        """Its size is known only from the matrix units' shapes."""
        return self.matrix_shapes[0].subgroup if self.matrix_shapes else None

    def matrix_shape(self, is_integer: bool) -> MatrixShape | None:
        return next((shape for shape in self.matrix_shapes if shape.is_integer == is_integer), None)
