"""What the kernels take for granted of an adapter, though WGSL does not promise it or drivers have got it wrong."""

from enum import Enum


class Assumption(Enum):
    TIES = "rounding of ties"
    SUBNORMALS = "subnormal scales"
    NAN = "NaN and infinity"
    DOT_PRODUCTS = "packed dot products"
    CONTRACTION = "separate roundings"
