"""The memory through which a piece's results reach the host, and the wait for them."""

import time

import numpy as np
import wgpu

from ..errors import GpuFault
from .commands import Clear
from .device import READBACK, Device
from .host_threads import LARGE_BYTES
from .resident import abandon

MOST_HOST_BYTES = 256 << 20  # in one buffer; the host cannot swap such memory out

_FLAG_BYTES = 4096  # numpy lets other threads run while it counts so many
_SPIN_SECONDS = 5e-3


class Outlet:
    """A buffer that is mapped once the GPU has filled it."""

    lends = False  # whether its bytes outlast `release`, and are worth lending

    def __init__(self, buffer: wgpu.GPUBuffer) -> None:
        self.buffer, self.size = buffer, buffer.size
        self.clears: list[Clear] = []  # they must end the commands that fill it
        self._promise: wgpu.GPUPromise | None = None

    def arm(self) -> None:
        """Before those commands are submitted."""

    def request(self) -> None:
        """After that."""
        self._promise = self.buffer.map_async(wgpu.MapMode.READ)

    def _await(self) -> None:
        assert self._promise
        self._promise.sync_wait()
        self._promise = None

    def wait(self) -> np.ndarray:
        """Its bytes, until `release`."""
        self._await()
        return np.frombuffer(self.buffer.read_mapped(copy=False), np.uint8)

    def release(self) -> None:
        self.buffer.unmap()

    def give_up(self) -> None:
        """After an error. It must not be used again."""
        abandon(self._promise)


class _HostOutlet(Outlet):
    """One in the host's own memory. The commands end by clearing a flag there."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.lends = nbytes >= LARGE_BYTES
        buffer, memory = device.host_buffer(nbytes + _FLAG_BYTES, wgpu.BufferUsage.COPY_DST, self.lends)
        super().__init__(buffer)
        self.size -= _FLAG_BYTES
        self.clears = [Clear(buffer, self.size, _FLAG_BYTES)]
        self._data, self._flag = memory[: self.size].data, memory[self.size :]
        self._queue, self._spins = device.queue, not device.is_software

    def arm(self) -> None:
        self._flag[-1] = 1

    def request(self) -> None:
        self._promise = self._queue.on_submitted_work_done_async()

    def wait(self) -> np.ndarray:
        """The driver would put this thread to sleep, and waking takes longer than many a run."""
        end = time.perf_counter() + _SPIN_SECONDS
        while self._spins and np.count_nonzero(self._flag) and time.perf_counter() < end:
            pass
        self._await()  # only this promises that the results can be seen
        if self._flag[-1]:
            raise GpuFault("the device is lost: its work has ended without a result")
        return np.frombuffer(self._data, np.uint8)  # a new one, which lives as long as any view of it

    def release(self) -> None:
        pass


def outlet(device: Device, nbytes: int) -> Outlet:
    if device.has_host_memory and nbytes <= MOST_HOST_BYTES:
        return _HostOutlet(device, nbytes)
    return Outlet(device.buffer(nbytes, READBACK))
