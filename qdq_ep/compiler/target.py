"""What the compiler knows of the device that it compiles for."""

from enum import Enum
from typing import NamedTuple


class Assumption(Enum):
    """What the kernels take for granted, though WGSL does not promise it or drivers have got it wrong."""

    TIES = "rounding of ties"
    SUBNORMALS = "subnormal scales"
    NAN = "NaN and infinity"
    DOT_PRODUCTS = "packed dot products"
    CONTRACTION = "separate roundings"


class Target(NamedTuple):
    """The defaults are core WebGPU's, which every kernel must be able to run on."""

    binding_bytes: int = 128 << 20
    buffer_bytes: int = 256 << 20
    storage_bindings: int = 8
    workgroup_bytes: int = 16 << 10
    features: frozenset[str] = frozenset()  # the optional ones that the device was opened with
    ieee_half: bool = False  # whether its float16 built-ins have been found exact
