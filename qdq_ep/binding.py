"""IOBinding and OrtValue: onnxruntime's way to keep inputs and outputs on the GPU between runs and between models."""

import contextlib
import copy
import ctypes
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Protocol

import numpy as np
import onnxruntime
from onnx_ir import DataType

from . import dtypes
from .errors import Declined, GpuFault, InputError
from .gpu.adapters import find_adapter, open_device
from .gpu.edges import Kept, Rebound
from .gpu.resident import GpuArray
from .graph.declared import NodeArg, element_name
from .runtime.engine import Engine
from .runtime.feeds import Holder, native, require_memory, unknown_name
from .runtime.repeats import Repeat

type Call[T] = Callable[[list[str], dict[str, Any], Kept], T]

GPU = "wgpu"
# A program that was written for another GPU provider keeps its name for the device.
_GPU_NAMES = (GPU, "webgpu", "gpu", "cuda", "dml")

_handles: weakref.WeakValueDictionary[int, OrtValue] = weakref.WeakValueDictionary()


def _is_gpu(device_type: str) -> bool:
    if device_type != "cpu" and device_type not in _GPU_NAMES:
        raise InputError(f"device_type is {device_type!r}, not 'cpu' or {GPU!r}")
    return device_type != "cpu"


def _numpy_type(element_type: Any) -> np.dtype:
    """onnxruntime takes a numpy type or onnx's number for one."""
    return DataType(element_type).numpy() if isinstance(element_type, int) else np.dtype(element_type)


def _upload(array: np.ndarray, device_id: int) -> np.ndarray | GpuArray:
    """A copy, which stays on the host if the GPU cannot hold it."""
    adapter = find_adapter(device_id or None)
    if adapter and dtypes.of(array.dtype) in dtypes.STORABLE:
        with contextlib.suppress(Declined, GpuFault):
            return GpuArray.from_numpy(open_device(adapter), array)
    return np.array(array)


def _require_like(what: str, array: Any, shape: Sequence[int], dtype: np.dtype) -> None:
    if (tuple(array.shape), array.dtype) != (tuple(shape), dtype):
        raise InputError(f"{what} is {array.dtype.name} {list(array.shape)}, not {dtype.name} {list(shape)}")


class OrtValue(Holder):
    """A tensor on the host, or one for the GPU. The latter may lie on the host: see `is_resident`."""

    def __init__(self, array: Any, on_gpu: bool = False, device_id: int = 0) -> None:
        self.array, self._on_gpu, self._device_id = array, on_gpu, device_id

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the host it shares the array's memory. `device_id` is an adapter's index, and 0 is the default one."""
        array = np.asarray(numpy_obj)
        require_memory("a value", array.shape, array.dtype)
        on_gpu = _is_gpu(device_type)
        return cls(_upload(native(array), device_id) if on_gpu else native(array), on_gpu, device_id)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Zeros. They take no GPU memory until something is written."""
        dtype = _numpy_type(element_type)
        require_memory("a value", shape, dtype)
        return cls(np.zeros(shape, dtype), _is_gpu(device_type), device_id)

    @property
    def is_resident(self) -> bool:
        """Whether it lies in GPU memory. What a CPU island made, or what WGSL has no type for, does not."""
        return isinstance(self.array, GpuArray)

    def numpy(self) -> Any:
        return np.array(self.array) if self._on_gpu and self.is_tensor() else self.array

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        array = data.array if isinstance(data, OrtValue) else native(np.asarray(data))
        _require_like("the new data", array, self.array.shape, self.array.dtype)
        if self._on_gpu:
            self.array = array.shared() if isinstance(array, GpuArray) else _upload(array, self._device_id)
        else:
            assert isinstance(self.array, np.ndarray)
            self.array[...] = np.asarray(array)

    def data_ptr(self) -> int:
        """For the GPU this is no address, but a handle that `bind_input` and `bind_output` take."""
        if self._on_gpu:
            _handles[id(self)] = self
            return id(self)
        assert isinstance(self.array, np.ndarray)
        if not self.array.flags.c_contiguous:
            self.array = np.array(self.array, order="C")
        return self.array.ctypes.data

    def device_name(self) -> str:
        return GPU if self._on_gpu else "cpu"

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def element_type(self) -> int:
        return int(dtypes.of(self.array.dtype))

    def data_type(self) -> str:
        return f"tensor({element_name(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        return -(-prod(self.array.shape) * dtypes.of(self.array.dtype).bitwidth // 8)

    def is_tensor(self) -> bool:
        return isinstance(self.array, np.ndarray | GpuArray)

    def has_value(self) -> bool:
        return self.array is not None


def _at_pointer(name: str, device_type: str, element_type: Any, shape: Sequence[int], pointer: int) -> OrtValue:
    dtype = _numpy_type(element_type)
    if _is_gpu(device_type):
        if (value := _handles.get(pointer)) is None:
            raise InputError(f"{name!r}: wgpu cannot use another library's GPU memory; bind a qdq_ep.OrtValue")
        _require_like(f"the value bound to {name!r}", value.array, shape, dtype)
        return value
    if dtypes.of(dtype).bitwidth < 8:
        raise InputError(f"{name!r}: {dtype.name} cannot be bound by address; bind an ml_dtypes array or an OrtValue")
    nbytes = prod(shape) * dtype.itemsize
    if nbytes and not pointer:
        raise InputError(f"{name!r}: buffer_ptr is null")
    return OrtValue(np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(pointer)).view(dtype).reshape(shape))


class Bindable(Protocol):
    """What a binding asks of its session."""

    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def get_overridable_initializers(self) -> list[NodeArg]: ...


class IOBinding:
    """The inputs and outputs of `session.run_with_iobinding`. Give each thread its own."""

    def __init__(self, session: Bindable) -> None:
        self.session = session
        self._known = {
            "input": [arg.name for arg in [*session.get_inputs(), *session.get_overridable_initializers()]],
            "output": [arg.name for arg in session.get_outputs()],
        }
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | bool] = {}  # where to write, or whether a new value is for the GPU
        self._results: list[OrtValue] | None = None
        self._updated: list[OrtValue] = []  # where they lay, by the latest run
        self._latest: tuple[list[Any] | None, Repeat | None] = None, None

    def _checked(self, kind: str, name: str) -> str:
        if name not in self._known[kind]:
            raise unknown_name(kind, name, self._known[kind])
        return name

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[self._checked("input", name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue | onnxruntime.OrtValue) -> None:
        self._inputs[self._checked("input", name)] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _at_pointer(name, device_type, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run makes a new value, on the session's own adapter."""
        if buffer_ptr is None:
            self._outputs[self._checked("output", name)] = _is_gpu(device_type)
        elif element_type is None or shape is None:
            raise InputError(f"{name!r}: buffer_ptr needs element_type and shape")
        else:
            self.bind_ortvalue_output(name, _at_pointer(name, device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | onnxruntime.OrtValue) -> None:
        """Each run writes into it."""
        self._outputs[self._checked("output", name)] = ortvalue

    def _kept(self) -> Kept:
        """A bound value is written where it lies, unless this run or another value would see the change.

        One that is bound to an input too is left to the kernels that can update it.
        """
        targets = {name: y for name, y in self._outputs.items() if y is True or (y and y.device_name() == GPU)}
        kept: dict[str, GpuArray | Rebound | None] = dict.fromkeys(targets)
        if not (values := {name: y for name, y in targets.items() if isinstance(y, OrtValue)}):
            return kept
        inputs = {name: x for name, x in self._inputs.items() if isinstance(x, OrtValue)}
        input_names = {x: name for name, x in inputs.items()}
        uses = Counter([id(value.array) for value in (*inputs.values(), *values.values())])
        for name, y in values.items():
            array, source = y.array, input_names.get(y)
            is_exclusive = isinstance(array, GpuArray) and not array.is_shared and uses[id(array)] == 1 + bool(source)
            if source:
                kept[name] = Rebound(source, is_exclusive)
            elif is_exclusive and isinstance(array, GpuArray):
                kept[name] = array
        return kept

    def _arrays(self) -> dict[str, Any]:
        return {name: x.array if type(x) is OrtValue else x for name, x in self._inputs.items()}

    def _state(self, arrays: dict[str, Any]) -> list[Any]:
        """All that a run depends on, but for the contents of its arrays."""
        forms = [
            (x, x.is_shared) if type(x) is GpuArray else _form_on_the_host(x)
            for x in (*arrays.values(), *[y.array for y in self._updated])
        ]
        return [*arrays, *forms, *self._outputs, *self._outputs.values()]

    def run_again(self, engine: Engine) -> bool:
        """A loop that updates its values in place, and reads the rest back, soon needs no decision. Else False."""
        state, repeat = self._latest
        if not repeat or repeat.engine is not engine or self._state(arrays := self._arrays()) != state:
            return False
        if not (results := repeat.run(arrays)):
            return False
        self._results = [y if type(y) is OrtValue else OrtValue(x) for y, x in zip(self._outputs.values(), results)]
        return True

    def run(self, execute: Call[list[Any]], repeat: Call[Repeat | None]) -> None:
        """The session's part. Each takes the names, the feed, and the outputs that may stay on the GPU."""
        if not self._outputs:
            raise InputError("no output is bound")
        names, targets, kept = list(self._outputs), self._outputs.values(), self._kept()
        results = execute(names, self._inputs, kept)
        for (name, target), result in zip(self._outputs.items(), results):
            if not isinstance(target, bool):
                _require_like(f"output {name!r}", result, target.shape(), _numpy_type(target.element_type()))
        updated = [y for y, result in zip(targets, results) if type(y) is OrtValue and y.array is result]
        self._results = [*map(_deliver, targets, results)]
        self._updated, (earlier, _), self._latest = updated, self._latest, (None, None)
        if updated and len(updated) == len(kept) == sum(map(bool, targets)):
            state = self._state(arrays := self._arrays())
            self._latest = state, repeat(names, arrays, kept) if state == earlier else None

    def get_outputs(self) -> list[OrtValue]:
        """Those of the latest run, in the order in which they were bound."""
        if self._results is None:
            raise InputError("the IOBinding has no outputs until it has run")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            value.numpy() if value.device_name() == GPU else copy.deepcopy(value.numpy())
            for value in self.get_outputs()
        ]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._latest = {}, (None, None)

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results, self._updated, self._latest = {}, None, [], (None, None)

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a device has one queue, and reading a value waits for it."""

    synchronize_outputs = synchronize_inputs


def _form_on_the_host(x: Any) -> object:
    """What must be converted first equals nothing."""
    return (x.dtype.str, x.shape) if type(x) is np.ndarray and x.dtype.isnative else object()


def _deliver(target: OrtValue | bool, result: Any) -> OrtValue:
    if isinstance(target, bool):
        return OrtValue(result, target)
    if target.device_name() == GPU:
        target.array = result
    else:
        target.update_inplace(np.asarray(result))
    return target
