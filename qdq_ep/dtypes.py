"""Element types, and how their values are laid out in GPU memory."""

import functools

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from .errors import Cause, Declined

FLOAT = DataType.FLOAT
FLOAT16 = DataType.FLOAT16
INT32 = DataType.INT32
INT64 = DataType.INT64
BOOL = DataType.BOOL

REALS = frozenset({FLOAT, FLOAT16})  # the floats that every op takes
FLOATS = REALS | {DataType.BFLOAT16}
INTEGERS = frozenset({INT32, INT64})
BYTES = frozenset({DataType.INT8, DataType.UINT8})
# Kernels carry these as raw codes; only QuantizeLinear and DequantizeLinear give them a value.
MINIFLOATS = frozenset(t for t in DataType if t.name.startswith(("FLOAT8E4", "FLOAT8E5", "FLOAT6", "FLOAT4")))
QUANTIZED_INTEGERS = BYTES | {DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (2, 4, 16)}
STORABLE = FLOATS | MINIFLOATS | QUANTIZED_INTEGERS | {INT32, INT64, BOOL, DataType.FLOAT8E8M0}

FEW = 16  # elements in a value that may be a flag or a size; enough for a shape, or for the pads of one

# To onnxruntime, a Slice to these runs as far as it can, backwards too.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)
BEYOND_INT32 = "an int64 value does not fit the 32-bit integers of WGSL"


def name(dtype: DataType) -> str:
    return dtype.numpy().name


@functools.cache
def of(dtype: np.dtype) -> DataType:
    return DataType.from_numpy(dtype)


@functools.cache
def storage_bits(dtype: DataType) -> int:
    """WGSL has no 64-bit integer, and 6 bits do not divide a word."""
    return {64: 32, 6: 8}.get(dtype.bitwidth, dtype.bitwidth)


def is_float(dtype: DataType) -> bool:
    """Whether kernels compute on this type as f32. They carry every other type as i32."""
    return dtype in FLOATS or dtype == DataType.FLOAT8E8M0


def integer_range(dtype: DataType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype.numpy())
    return int(info.min), int(info.max)


def division_type(opset: int, scale: DataType, precision: int = 0) -> DataType:
    """The type in which QuantizeLinear divides."""
    dtype = DataType(precision) if precision else scale
    return dtype if opset >= 23 and dtype in FLOATS else FLOAT


def narrow_int64(array: np.ndarray) -> np.ndarray:
    narrow = array.astype(np.int32)
    if np.count_nonzero(narrow != array):
        raise Declined(BEYOND_INT32, Cause.INT64)
    return narrow


def to_storage(array: np.ndarray) -> np.ndarray:
    """The bytes that hold `array` on the GPU."""
    dtype = of(array.dtype)
    flat = np.ascontiguousarray(narrow_int64(array) if dtype == INT64 else array).reshape(-1).view(np.uint8)
    bits = storage_bits(dtype)
    if bits >= 8:
        return flat
    per_byte = 8 // bits
    packed = np.zeros(-(-flat.size // per_byte), np.uint8)
    for field in range(per_byte):
        values = flat[field::per_byte]
        packed[: values.size] |= (values & (2**bits - 1)) << (field * bits)
    return packed


def from_storage(data: np.ndarray, dtype: DataType, count: int) -> np.ndarray:
    """The first `count` values in GPU bytes: a view of `data` where the layouts agree."""
    bits = storage_bits(dtype)
    if bits < 8:
        fields = np.empty((data.size, 8 // bits), np.uint8)
        for field in range(8 // bits):
            fields[:, field] = (data >> (field * bits)) & (2**bits - 1)
        return fields.reshape(-1)[:count].view(dtype.numpy())
    return data[: count * bits // 8].view(np.int32 if dtype == INT64 else dtype.numpy())
