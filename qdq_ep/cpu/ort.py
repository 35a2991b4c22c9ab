"""One onnxruntime session over some nodes, taking and giving narrow types as ml_dtypes arrays."""

import contextlib
import ctypes
import functools
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ..graph.load import ModelSource
from ..ort.opening import OrtError, cause, make_model, open_session
from ..ort.options import borrowed, literal_options
from .model_files import Large, with_weights

_NARROW_TYPES = ("(bfloat16", "(float8", "(float6", "(float4", "int4)", "int2)")


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is one of ml_dtypes' types, which onnxruntime's `run` does not convert."""
    return dtype.isbuiltin == 2


def _probe(op_type: str, opset: int, *inputs: np.ndarray | np.generic) -> np.ndarray:
    constants = [numpy_helper.from_array(np.asarray(array), f"x{index}") for index, array in enumerate(inputs)]
    node = helper.make_node(op_type, [constant.name for constant in constants], ["y"])
    graph = helper.make_graph([node], "probe", [], [helper.make_empty_tensor_value_info("y")], constants)
    return OrtSession(make_model(graph, {"": opset}), literal_options(1)).run({})[0]


@functools.cache
def saturates() -> bool:
    """Whether this CPU's uint8 x int8 sums saturate, as they do on x86 without VNNI."""
    left, right = np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    return bool((_probe("MatMulInteger", 13, left, right) != 255 * 127 * 64).any())


@functools.cache
def newest_opset() -> int:
    """The newest opset in which onnxruntime still runs QuantizeLinear."""
    for opset in range(onnx.defs.onnx_opset_version(), 21, -1):
        with contextlib.suppress(OrtError):
            _probe("QuantizeLinear", opset, np.ones(1, np.float32), np.float32(1))
            return opset
    return 21


def from_ort_value(value: ort.OrtValue) -> np.ndarray:
    if not is_narrow(helper.tensor_dtype_to_np_dtype(value.element_type())):
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(helper.make_tensor("", value.element_type(), value.shape(), data, raw=True)).copy()


def save_optimized(model: ModelSource, options: ort.SessionOptions, providers: Sequence[Any]) -> None:
    """Write the whole model to `options.optimized_model_filepath`."""
    open_session(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options, providers)


class OrtSession:
    def __init__(
        self,
        model: onnx.ModelProto,
        options: ort.SessionOptions,
        providers: Sequence[Any] = (),
        disabled_optimizers: Collection[str] = (),
        weights: Mapping[str, Large] | None = None,
        **settings: Any,
    ) -> None:
        """`weights` are further initializers of the model, too large to be put in it."""
        with with_weights(model, weights or {}) as source, borrowed(options):
            # Islands share the caller's options, but none may overwrite another's profile, or save itself as the model.
            prefix = f"{options.profile_file_prefix}_{uuid.uuid4().hex[:8]}"
            settings |= {"profile_file_prefix": prefix, "optimized_model_filepath": ""}
            self.opened_ns = time.time_ns()
            providers = providers or ["CPUExecutionProvider"]
            self.session = open_session(source, options, providers, disabled_optimizers, **settings)
        types = [edge.type for edge in [*self.session.get_inputs(), *self.session.get_outputs()]]
        self._has_narrow_edge = any(narrow in name for name in types for narrow in _NARROW_TYPES)
        if self._has_narrow_edge and any(not name.startswith("tensor") or "string" in name for name in types):
            raise OrtError("onnxruntime cannot pass narrow types beside strings, sequences or maps")
        self._outputs = [output.name for output in model.graph.output]

    def run(self, feed: Mapping[str, Any], run_options: ort.RunOptions | None = None) -> list[Any]:
        try:
            if self._has_narrow_edge:
                return self._run_bound(feed, run_options)
            return self.session.run(self._outputs, feed, run_options)
        except MemoryError:
            raise
        except Exception as error:
            raise OrtError(cause(error)) from error

    def _run_bound(self, feed: Mapping[str, np.ndarray], run_options: ort.RunOptions | None) -> list[Any]:
        binding = self.session.io_binding()
        memory = {}  # alive until the run is over
        for name, array in feed.items():
            if is_narrow(array.dtype):
                memory[name] = np.frombuffer(numpy_helper.from_array(array).raw_data or b"\0", np.uint8)
            else:
                memory[name] = np.ascontiguousarray(array)
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            binding.bind_input(name, "cpu", 0, element, array.shape, memory[name].ctypes.data)
        for name in self._outputs:
            binding.bind_output(name)
        self.session.run_with_iobinding(binding, run_options)
        return [from_ort_value(value) for value in binding.get_outputs()]
