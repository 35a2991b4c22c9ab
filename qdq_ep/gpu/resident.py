"""Arrays that stay on the GPU between runs."""

from math import prod
from typing import Any

import numpy as np
import wgpu
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..errors import AdapterError, GpuFault
from .adapters import check_process
from .device import Device, gpu_faults, padded
from .interrupts import deferred_interrupts

_abandoned: list[wgpu.GPUPromise] = []


def abandon(promise: wgpu.GPUPromise | None) -> None:
    """Keep a promise that nobody waits for alive: it owns a callback that the driver has yet to call."""
    if promise:
        _abandoned.append(promise)


class GpuArray:
    """A dense array in GPU memory. It never changes, and is freed with its last reference."""

    def __init__(self, device: Device, dtype: DataType, shape: tuple[int, ...]) -> None:
        self.device, self.element_type, self.shape = device, dtype, shape
        self._nbytes = padded(int(layout.nbytes(dtype, prod(shape))))
        self._buffer = device.buffer(self._nbytes)

    @classmethod
    def from_numpy(cls, device: Device, array: np.ndarray) -> "GpuArray":
        with device.exclusive, gpu_faults():
            result = cls(device, dtypes.of(array.dtype), array.shape)
            device.write(result._buffer, dtypes.to_storage(array))
        return result

    @classmethod
    def copy_of(cls, device: Device, source: wgpu.GPUBuffer, dtype: DataType, shape: tuple[int, ...]) -> "GpuArray":
        result = cls(device, dtype, shape)
        result._copy(source, result._buffer)
        return result

    @property
    def dtype(self) -> np.dtype:
        return self.element_type.numpy()

    def _copy(self, source: wgpu.GPUBuffer, destination: wgpu.GPUBuffer) -> None:
        encoder = self.device.handle.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, 0, destination, 0, self._nbytes)
        self.device.queue.submit([encoder.finish()])

    def copy_to(self, destination: wgpu.GPUBuffer) -> None:
        self._copy(self._buffer, destination)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_process(self.device.process)
        try:
            with deferred_interrupts(), self.device.exclusive, gpu_faults():
                data = np.frombuffer(self.device.queue.read_buffer(self._buffer), np.uint8)
        except GpuFault as fault:
            raise AdapterError(f"a value that lay on the GPU cannot be read back: {fault}") from fault
        values = dtypes.from_storage(data, self.element_type, prod(self.shape))
        return np.array(values.reshape(self.shape), dtype or self.dtype)
