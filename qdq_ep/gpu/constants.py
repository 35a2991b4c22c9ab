"""Weights on the GPU. Equal bytes lie there once, whichever node, branch or session they belong to."""

import weakref
from collections.abc import Iterable

import wgpu

from .. import dtypes
from ..compiler.buffers import Buffer, Constant
from .device import Device

_MOST_STAGED = 64 << 20  # bytes; wgpu keeps a copy of what is written until the queue has run


class Constants:
    """One runner's hold on them. A weight is freed when the last hold goes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: weakref.WeakKeyDictionary[Buffer, wgpu.GPUBuffer] = weakref.WeakKeyDictionary()

    def __getitem__(self, constant: Buffer) -> wgpu.GPUBuffer:
        return self._held[constant]

    @property
    def buffers(self) -> set[wgpu.GPUBuffer]:
        return set(self._held.values())

    def upload(self, constants: Iterable[Constant]) -> None:
        device, staged = self._device, 0
        for constant in constants:
            buffer = device.constants.get(constant.digest or b"")
            if buffer is None:
                data = dtypes.to_storage(constant.read())
                constant.digest = device.digest(data)
                buffer = device.constants.get(constant.digest)
                if buffer is None:
                    device.write(buffer := device.buffer(data.size), data)
                    device.constants[constant.digest] = buffer
                    staged += data.size
            self._held[constant] = buffer
            if staged > _MOST_STAGED:
                device.wait()
                staged = 0
