"""One onnxruntime session over some nodes, taking and giving narrow types as ml_dtypes arrays."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ..errors import first_line

# Optimizations that change results by more than rounding: docs/numerics.md.
_UNSAFE_OPTIMIZERS = ("DoubleQDQPairsRemover", "QDQPropagationTransformer")
_SAFE_ENTRIES = {"session.disable_double_qdq_remover": "1", "session.qdq_matmulnbits_accuracy_level": "1"}
_QUIET = 4  # onnxruntime logs each error that it also raises
_IR_VERSION = 10


class OrtError(Exception):
    """onnxruntime's exceptions have no public base class."""


@contextlib.contextmanager
def _ort_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise OrtError(first_line(error).split(" : ", 3)[-1]) from error


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is one of ml_dtypes' types, which onnxruntime's `run` does not convert."""
    return dtype.isbuiltin == 2


def literal_options(threads: int = 0) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = _QUIET, threads
    return options


def safe_options(options: ort.SessionOptions | None = None) -> ort.SessionOptions:
    """The caller's options, with each safe setting that they leave open. onnxruntime offers no way to copy them."""
    if options is None:
        options = ort.SessionOptions()
        options.log_severity_level = _QUIET
    for key, value in (_SAFE_ENTRIES | ({"session.x64quantprecision": "1"} if saturates() else {})).items():
        if _entry(options, key) is None:
            options.add_session_config_entry(key, value)
    return options


def _entry(options: ort.SessionOptions, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def make_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = [helper.make_opsetid(*item) for item in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)


def _probe(op_type: str, opset: int, **inputs: np.ndarray) -> np.ndarray:
    constants = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
    node = helper.make_node(op_type, list(inputs), ["y"])
    graph = helper.make_graph([node], "probe", [], [helper.make_empty_tensor_value_info("y")], constants)
    return OrtSession(make_model(graph, {"": opset}), literal_options(1)).run({})[0]


@functools.cache
def saturates() -> bool:
    """Whether this CPU's uint8 x int8 sums saturate, as they do on x86 without VNNI."""
    left, right = np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    return bool((_probe("MatMulInteger", 13, a=left, b=right) != 255 * 127 * 64).any())


@functools.cache
def newest_opset() -> int:
    """The newest opset in which onnxruntime still runs QuantizeLinear."""
    for opset in range(onnx.defs.onnx_opset_version(), 21, -1):
        with contextlib.suppress(OrtError):
            _probe("QuantizeLinear", opset, x=np.ones(1, np.float32), scale=np.ones((), np.float32))
            return opset
    return 21


def _from_ort_value(value: ort.OrtValue) -> np.ndarray:
    if not is_narrow(helper.tensor_dtype_to_np_dtype(value.element_type())):
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(helper.make_tensor("", value.element_type(), value.shape(), data, raw=True)).copy()


class OrtSession:
    def __init__(self, model: onnx.ModelProto, options: ort.SessionOptions, providers: Sequence[Any] = ()) -> None:
        merges_pairs = _entry(options, "session.disable_double_qdq_remover") == "0"
        with _ort_errors():
            self.session = ort.InferenceSession(
                model.SerializeToString(),
                options,
                providers=[*providers] or ["CPUExecutionProvider"],
                disabled_optimizers=_UNSAFE_OPTIMIZERS[merges_pairs:],
            )
        edges = [*self.session.get_inputs(), *self.session.get_outputs()]
        narrow = ("(bfloat16", "(float8", "(float6", "(float4", "int4)", "int2)")
        self._has_narrow_edge = any(edge.type.startswith("tensor") and n in edge.type for edge in edges for n in narrow)
        self._outputs = [output.name for output in model.graph.output]

    def run(self, feed: Mapping[str, Any], run_options: ort.RunOptions | None = None) -> list[Any]:
        with _ort_errors():
            if not self._has_narrow_edge:
                return self.session.run(self._outputs, feed, run_options)
            binding = self.session.io_binding()
            packed = {}  # keeps the memory alive until the run is over
            for name, array in feed.items():
                tensor = numpy_helper.from_array(array)
                packed[name] = np.frombuffer(tensor.raw_data or b"\0", np.uint8)
                binding.bind_input(name, "cpu", 0, tensor.data_type, array.shape, packed[name].ctypes.data)
            for name in self._outputs:
                binding.bind_output(name)
            self.session.run_with_iobinding(binding, run_options)
            return [_from_ort_value(value) for value in binding.get_outputs()]
