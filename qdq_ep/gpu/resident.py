"""Arrays that stay on the GPU between runs."""

import itertools
import threading
import weakref
from collections.abc import Hashable, Iterable
from math import prod
from typing import Any

import numpy as np
import wgpu
from onnx_ir import DataType

from .. import dtypes
from ..compiler import layout
from ..compiler.buffers import BY_POSITION
from ..errors import AdapterError, GpuFault
from .device import Device, check_process, padded
from .interrupts import deferred_interrupts

_RECYCLED = 3  # buffers for each output
_HEADROOM = 64 << 10  # bytes; with less, a cache that grows by a row in each run would soon need new memory again
_CACHE_HEADROOM = 256 << 10

_abandoned: list[wgpu.GPUPromise] = []


def abandon(promise: wgpu.GPUPromise | None) -> None:
    """Keep a promise that nobody waits for alive: it owns a callback that the driver has yet to call."""
    if promise:
        _abandoned.append(promise)


class Storage:
    """The memory of an array. Commands that were prepared for it are dropped with it."""

    _serials, _lending = itertools.count(), threading.Lock()

    def __init__(self, device: Device, nbytes: int) -> None:
        self.buffer, self.serial = device.buffer(nbytes), next(self._serials)
        self._prefixes: list[weakref.ref[GpuArray]] = []  # the caches that lie in it, shortest first

    def lend(self, past: GpuArray | None, longer: GpuArray) -> bool:
        """What follows `past` in it, unless some array still shows that."""
        with self._lending:
            alive = [array for held in self._prefixes if (array := held())]
            if past and alive[-1].shape[2] > past.shape[2]:
                return False
            self._prefixes = [*map(weakref.ref, alive), weakref.ref(longer)]
            return True


class GpuArray:
    """An array in GPU memory. It changes only as the bound output of a run, and only if it has one holder."""

    def __init__(
        self, device: Device, dtype: DataType, shape: tuple[int, ...], storage: Storage, by_position: bool = False
    ) -> None:
        self.device, self.element_type, self.shape, self.storage = device, dtype, shape, storage
        self.dtype: np.dtype = dtype.numpy()
        self.by_position = by_position  # whether it lies in `BY_POSITION` order, or else dense
        self.is_shared = by_position  # a longer cache may start with it
        self.on_host: np.ndarray | None = None  # a copy of a tiny one, which may be a flag or a size

    @classmethod
    def from_numpy(cls, device: Device, array: np.ndarray) -> GpuArray:
        data = dtypes.to_storage(array)
        with device.in_use():
            result = cls(device, dtypes.of(array.dtype), array.shape, Storage(device, data.size))
            device.write(result.storage.buffer, data)
        result.on_host = array.copy() if array.size <= dtypes.FEW else None
        return result

    @classmethod
    def grown(
        cls, device: Device, dtype: DataType, shape: tuple[int, ...], past: GpuArray | None, may_lend: bool
    ) -> GpuArray:
        """A cache that starts with its past, and whose further positions are yet to be written."""
        nbytes = prod(shape) * dtypes.storage_bits(dtype) // 8
        if past and may_lend and nbytes <= past.storage.buffer.size:
            array = cls(device, dtype, shape, past.storage, by_position=True)
            if past.storage.lend(past, array):
                return array
        room = min(nbytes + nbytes // 2 + _CACHE_HEADROOM, device.target.binding_bytes)
        with device.in_use():
            array = cls(device, dtype, shape, Storage(device, room), by_position=True)
            array.storage.lend(None, array)
            if past:
                device.copy_buffer(past.storage.buffer, array.storage.buffer, nbytes // shape[2] * past.shape[2])
        return array

    @property
    def size(self) -> int:
        return prod(self.shape)

    def shared(self) -> GpuArray:
        """For one more holder."""
        self.is_shared = True
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_process(self.device.process)
        if self.on_host is not None:
            return np.array(self.on_host, dtype)
        nbytes = padded(int(layout.nbytes(self.element_type, self.size)))
        try:
            with deferred_interrupts(), self.device.in_use():
                data = self.device.read(self.storage.buffer, nbytes)
        except GpuFault as fault:
            self.device.find_loss()  # so that later runs know
            raise AdapterError(f"a value that lay on the GPU cannot be read back: {fault}") from fault
        values = dtypes.from_storage(data, self.element_type, self.size)
        order = BY_POSITION if self.by_position else range(len(self.shape))
        values = values.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
        return np.array(values, dtype or self.dtype, order="C")


class Recycler:
    """Memory for one output that stays on the GPU. A loop then goes round a few buffers, whose commands are kept."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lent: dict[Storage, weakref.ref[GpuArray]] = {}

    def array(self, dtype: DataType, shape: tuple[int, ...], nbytes: int) -> GpuArray:
        free = [storage for storage, user in self._lent.items() if user() is None]
        storage = next((s for s in free if nbytes <= s.buffer.size <= 2 * (nbytes + _HEADROOM)), None)
        if storage is None:
            is_growing = any(earlier.buffer.size < nbytes for earlier in self._lent)
            room = min(nbytes + nbytes // 4 + _HEADROOM, self._device.target.binding_bytes) if is_growing else 0
            for dropped in free or list(self._lent)[: 1 - _RECYCLED]:
                del self._lent[dropped]
            storage = Storage(self._device, max(nbytes, room))
        result = GpuArray(self._device, dtype, shape, storage)
        self._lent[storage] = weakref.ref(result)
        return result


class WhileAlive[T]:
    """A cache of things that name the memory of arrays, and so must not outlive it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: dict[Hashable, tuple[T, list[weakref.ref]]] = {}

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: T, storages: Iterable[Storage]) -> None:
        cache = weakref.ref(self)

        def drop(_: object) -> None:
            if alive := cache():
                alive._entries.pop(key, None)

        self._entries[key] = value, [weakref.ref(storage, drop) for storage in storages]
        if len(self._entries) > self._most:
            self._entries.pop(list(self._entries)[0], None)
