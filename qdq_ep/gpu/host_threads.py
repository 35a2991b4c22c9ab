"""Large arrays on their way to or from the GPU, moved by several cores.

The threads are onnxruntime's, because Python's are slow to hand on the interpreter's lock.
"""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from ..ort.opening import make_model, open_session
from ..ort.options import literal_options

LARGE_BYTES = 2 << 20  # a smaller array is not worth waking a thread for
_MOST_THREADS = 12  # more do not raise the memory's speed


@functools.cache
def _session(op_type: str, inputs: tuple[np.dtype, ...], result: np.dtype) -> onnxruntime.InferenceSession:
    names = [f"x{index}" for index in range(len(inputs))]
    *given, made = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip([*names, "y"], [*inputs, result])
    )
    graph = helper.make_graph([helper.make_node(op_type, names, ["y"], axis=0)], op_type, given, [made])
    options = literal_options(min(os.cpu_count() or 1, _MOST_THREADS))
    return open_session(make_model(graph, {"": 13}).SerializeToString(), options, ["CPUExecutionProvider"])


def _compute(op_type: str, destination: np.ndarray, *inputs: np.ndarray) -> None:
    session = _session(op_type, tuple([array.dtype for array in inputs]), destination.dtype)
    binding = session.io_binding()
    for index, array in enumerate(inputs):
        binding.bind_cpu_input(f"x{index}", array)
    binding.bind_output("y", "cpu", 0, destination.dtype, destination.shape, destination.ctypes.data)
    session.run_with_iobinding(binding)


def copy(destination: np.ndarray, source: np.ndarray) -> None:
    """Between flat, contiguous arrays of one type."""
    if source.nbytes < LARGE_BYTES:
        destination[...] = source
    else:
        _compute("Concat", destination.view(np.uint8), source.view(np.uint8))


@dataclass(frozen=True)
class PendingCodes:
    """The result of a QuantizeLinear to bytes, computed only once it is known where they should lie."""

    values: np.ndarray
    scale: np.ndarray
    zero: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.zero.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    nbytes = size

    def __getitem__(self, rows: slice) -> PendingCodes:
        return replace(self, values=self.values[rows])

    def write_into(self, memory: np.ndarray) -> None:
        """`memory` is flat, and has a byte for each."""
        _compute("QuantizeLinear", memory.view(self.dtype), self.values.ravel(), self.scale, self.zero)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.write_into(codes := np.empty(self.size, self.dtype))
        return np.asarray(codes.reshape(self.shape), dtype)
