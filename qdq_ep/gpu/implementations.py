"""The two implementations of WebGPU, and all that differs between them. Their objects have the same methods."""

import contextlib
import functools
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

import numpy as np
import wgpu

from ..compiler.target import MatrixShape, Subgroup
from ..errors import GpuFault, QdqError, one_line

TIMESTAMPS, MATRICES, HOST_MEMORY = "timestamp-query", "chromium-experimental-subgroup-matrix", "host-mapped-pointer"

_LANE_CONTROL = "subgroup-size-control"
_SUM_TYPES = {"i8": "i32", "f16": "f32"}
_ERROR_KINDS = ("internal", "out-of-memory", "validation")


class Wgpu:
    """wgpu-native, which runs everything."""

    name = "wgpu"
    optional_features = frozenset({TIMESTAMPS})
    # Whether a command buffer is a mere list until it is submitted. Finishing one is then quick, dropping one is
    # harmless, and submitting one takes the time.
    records_on_submit = False
    hides_loss = False  # whether calls on a lost device may seem to succeed
    keeps_write_memory = True  # whether `write_buffer` reuses its staging memory, however much it needs
    errors: tuple[type[Exception], ...] = (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError)

    def adapters(self) -> list[wgpu.GPUAdapter]:
        return wgpu.gpu.enumerate_adapters_sync()

    def features(self, adapter: wgpu.GPUAdapter) -> frozenset[str]:
        return self.optional_features.intersection(adapter.features)

    def matrix_shapes(self, adapter: wgpu.GPUAdapter) -> tuple[MatrixShape, ...]:
        """The largest of each kind."""
        return ()

    def open(self, adapter: wgpu.GPUAdapter, features: frozenset[str], limits: Mapping[str, int]) -> wgpu.GPUDevice:
        return adapter.request_device_sync(required_features=sorted(features), required_limits=dict(limits))

    def host_buffer(
        self, device: wgpu.GPUDevice, nbytes: int, usage: int, is_private: bool
    ) -> tuple[wgpu.GPUBuffer, np.ndarray]:
        """A buffer that lies in the host's memory, and that memory. It needs the feature HOST_MEMORY.

        Unless it is private, a forked child shares it.
        """
        raise NotImplementedError

    def enter(self, device: wgpu.GPUDevice | None) -> None:
        """Before a thread's calls. With a `device`, its errors may then wait for `leave`."""

    def leave(self, device: wgpu.GPUDevice | None) -> Exception | None:
        """The first error that has waited."""
        return None


class Faults:
    """A block of calls to an implementation, which raises its errors as GpuFault.

    Name the device unless the calls have succeeded before, so that only its loss can make them fail: that costs time.
    """

    __slots__ = "_device", "_implementation"

    def __init__(self, implementation: Wgpu, device: wgpu.GPUDevice | None = None) -> None:
        self._implementation, self._device = implementation, device

    def __enter__(self) -> None:
        self._implementation.enter(self._device)

    def __exit__(self, kind: object, raised: BaseException | None, frames: TracebackType | None) -> None:
        try:
            waiting = self._implementation.leave(self._device)
        except self._implementation.errors as failure:
            waiting = failure
        error = raised or waiting
        if isinstance(error, self._implementation.errors) and not isinstance(error, QdqError):  # some are RuntimeErrors
            raise GpuFault(one_line(waiting or error)) from error


@contextlib.contextmanager
def _without_dawns_remarks() -> Iterator[None]:
    """Dawn comments on each adapter straight to standard error. Whatever else arrives there meanwhile is passed on."""
    with tempfile.TemporaryFile() as captured, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            captured.seek(0)
            original.writelines(
                line for line in captured if not line.startswith((b"Warning: ", b" - While", b"    at "))
            )


class Dawn(Wgpu):
    """Chrome's implementation, which reaches the matrix units."""

    name = "dawn"
    optional_features = frozenset({TIMESTAMPS, MATRICES, HOST_MEMORY, _LANE_CONTROL, "subgroups", "shader-f16"})
    records_on_submit, hides_loss, keeps_write_memory = True, True, False

    def __init__(self) -> None:
        import wgpudawn
        from wgpudawn.backends.dawn import extras

        self._gpu, self._extras = wgpudawn.gpu, extras
        self.errors = (wgpudawn.GPUError, wgpudawn.GPUPipelineError, RuntimeError)
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()
        self._gate, self._blocks = threading.Lock(), 0
        self._unfreed: list[weakref.ref[memoryview]] = []  # the memory of host buffers that were dropped

    def adapters(self) -> list[wgpu.GPUAdapter]:
        found: list[Any] = []
        with contextlib.suppress(OSError, *self.errors), _without_dawns_remarks():  # wgpu serves in its place
            with contextlib.suppress(RuntimeError):  # the program has started Dawn itself, with toggles of its own
                self._extras.set_instance_extras(enable_toggles=["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia"])
            found = self._gpu.enumerate_adapters_sync()
        return [adapter for adapter in found if "implicit-device-synchronization" in adapter.features]

    def matrix_shapes(self, adapter: Any) -> tuple[MatrixShape, ...]:
        can_ask, largest = _LANE_CONTROL in adapter.features, {}
        listed = self._extras.get_adapter_properties(adapter).get("subgroup_matrix_configs", [])
        for config in sorted(listed, key=lambda config: config["m"] * config["n"] * config["k"]):
            kind, lanes = config["component_type"], config["max_subgroup_size"]
            shape = MatrixShape(kind == "i8", config["m"], config["n"], config["k"], Subgroup(lanes, can_ask))
            has_types = _SUM_TYPES.get(kind) == config["result_component_type"]
            has_types &= shape.is_integer or "shader-f16" in adapter.features
            has_sizes = {shape.rows, shape.columns, shape.depth} <= {8, 16, 32}
            if has_types and has_sizes and (can_ask or config["min_subgroup_size"] == lanes):
                largest[kind] = shape
        return tuple(largest.values())

    def open(self, adapter: Any, features: frozenset[str], limits: Mapping[str, int]) -> Any:
        if adapter in self._used:  # an adapter gives one device, so another needs it to be found anew
            adapter = next((fresh for fresh in self.adapters() if fresh.info == adapter.info), adapter)
        self._used.add(adapter)
        # The kernels clamp each index that could stray, and write workgroup memory before they read it.
        return self._extras.request_device_sync(
            adapter,
            required_features=[*sorted(features), "implicit-device-synchronization"],  # type: ignore[list-item]
            required_limits=dict(limits),
            enable_toggles=["disable_robustness", "disable_workgroup_init"],
            disable_toggles=[
                "timestamp_quantization",
                "enable_spirv_validation",
            ],
        )

    def host_buffer(self, device: Any, nbytes: int, usage: int, is_private: bool) -> tuple[Any, np.ndarray]:
        alignment = self._extras.get_host_memory_alignment(device)
        nbytes += -nbytes % alignment
        flags = [mmap.MAP_PRIVATE] if is_private and hasattr(os, "fork") else []
        pages = mmap.mmap(-1, nbytes + alignment, *flags)
        memory = memoryview(pages)[-np.frombuffer(pages, np.uint8).ctypes.data % alignment :][:nbytes]
        buffer = self._extras.create_buffer_from_host_memory(device, memory, usage=usage)
        weakref.finalize(buffer, self._unfreed.append, weakref.ref(memory)).atexit = False
        return buffer, np.frombuffer(memory, np.uint8)

    def enter(self, device: Any) -> None:
        """Error scopes belong to a thread. Outside one, wgpudawn raises an error in whichever thread calls it next."""
        with self._gate:
            self._blocks += 1
        for kind in _ERROR_KINDS if device else ():
            device.push_error_scope(kind)

    def leave(self, device: Any) -> Exception | None:
        try:
            errors = [device.pop_error_scope_async().sync_wait() for _ in _ERROR_KINDS] if device else ()
            return next(filter(None, errors), None)
        finally:
            with self._gate:
                self._blocks -= 1
                if self._unfreed and not self._blocks:
                    self._free_host_memory()

    def _free_host_memory(self) -> None:
        """Only while no thread waits for a promise, since this would take its event from it."""
        self._extras.process_events()
        for memory in [memory for memory in self._unfreed if memory() is None]:
            self._unfreed.remove(memory)


WGPU = Wgpu()


@functools.cache
def dawn() -> Dawn | None:
    """None where the extra is not installed, or its library does not load on this system."""
    try:
        return Dawn()
    except ImportError, OSError:
        return None
