"""One onnxruntime session over some nodes, taking and giving narrow types as ml_dtypes arrays."""

import contextlib
import ctypes
import functools
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ..errors import first_line
from ..graph.load import ModelSource

# Optimizations that change results by more than rounding: docs/numerics.md.
_UNSAFE_OPTIMIZERS = ("DoubleQDQPairsRemover", "QDQPropagationTransformer")
_SAFE_ENTRIES = {"session.disable_double_qdq_remover": "1", "session.qdq_matmulnbits_accuracy_level": "1"}
_QUIET = 4  # onnxruntime logs each error that it also raises
_IR_VERSION = 10
_MOST_THREAD_POOLS = 256
_NARROW_TYPES = ("(bfloat16", "(float8", "(float6", "(float4", "int4)", "int2)")
_options_lock = threading.Lock()
_Session = ort.InferenceSession  # as it is now: a program may put our class in its place, for a library to find


class OrtError(Exception):
    """onnxruntime's exceptions have no public base class."""


def _restated(error: Exception) -> OrtError:
    return OrtError(first_line(error).split(" : ", 3)[-1])


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is one of ml_dtypes' types, which onnxruntime's `run` does not convert."""
    return dtype.isbuiltin == 2


def literal_options(threads: int = 0) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = _QUIET, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it runs once, between other work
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


def options_among(others: int) -> ort.SessionOptions:
    """For one of several islands. Each has a thread pool of its own, which must not spin while the next one works."""
    options = safe_options()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.intra_op_num_threads = int(others >= _MOST_THREAD_POOLS)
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


def from_ort_value(value: ort.OrtValue) -> np.ndarray:
    if not is_narrow(helper.tensor_dtype_to_np_dtype(value.element_type())):
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(helper.make_tensor("", value.element_type(), value.shape(), data, raw=True)).copy()


@contextlib.contextmanager
def _own_files(options: ort.SessionOptions) -> Iterator[None]:
    """Islands share the caller's options, but none may overwrite another's profile, or save itself as the model."""
    with _options_lock:
        prefix, optimized = options.profile_file_prefix, options.optimized_model_filepath
        options.profile_file_prefix, options.optimized_model_filepath = f"{prefix}_{uuid.uuid4().hex[:8]}", ""
        try:
            yield
        finally:
            options.profile_file_prefix, options.optimized_model_filepath = prefix, optimized


def _open(
    model: Any, options: ort.SessionOptions, providers: Sequence[Any], disabled: Collection[str]
) -> ort.InferenceSession:
    merges_pairs = _entry(options, "session.disable_double_qdq_remover") == "0"
    try:
        return _Session(
            model,
            options,
            providers=[*providers] or ["CPUExecutionProvider"],
            disabled_optimizers=[*_UNSAFE_OPTIMIZERS[merges_pairs:], *disabled],
            enable_fallback=False,  # it would print, and try again with every optimizer on
        )
    except Exception as error:
        raise _restated(error) from error


def save_optimized(model: ModelSource, options: ort.SessionOptions, providers: Sequence[Any]) -> None:
    """Write the whole model to `options.optimized_model_filepath`."""
    _open(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options, providers, ())


class OrtSession:
    def __init__(
        self,
        model: onnx.ModelProto,
        options: ort.SessionOptions,
        providers: Sequence[Any] = (),
        disabled_optimizers: Collection[str] = (),
    ) -> None:
        writes_files = options.enable_profiling or options.optimized_model_filepath
        data = model.SerializeToString()
        with _own_files(options) if writes_files else contextlib.nullcontext():
            self.opened_ns = time.time_ns()
            self.session = _open(data, options, providers, disabled_optimizers)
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
            raise _restated(error) from error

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
