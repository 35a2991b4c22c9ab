"""In a loop of short runs, the next one's command buffer is finished while the host waits for the GPU anyway.

wgpu frees a finished command buffer, and all the memory that it names, only once it has run. So one that turns out not
to be needed is run for nothing, on whatever lies in its runner's slots. Its status word is then set beforehand, which
keeps it from updating any cache.
"""

import atexit
import contextlib
import functools
import queue
import threading
import time

import numpy as np
import wgpu

from ..compiler.program import Plan
from ..errors import GpuFault
from .device import Device
from .interrupts import deferred_interrupts

_STREAK = 8  # short runs of one plan in a row, so that few are ever wasted
_SHORT_SECONDS, _SHORT_TOKEN_SECONDS = 3e-3, 20e-3  # a decoder's loop is long, so it can afford to waste more
_PATIENCE_SECONDS = 0.1  # a longer pause ends the loop


class NextRun:
    """One runner's. It must call `take` before it writes to its memory, so that no wasted run comes after the write."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._commands: list[wgpu.GPUCommandBuffer] | None = None
        self._uniforms: object = None  # stand for the latest plan, which would keep its program alive
        self._caches: list[int] = []  # the serials of their memory
        self._status: wgpu.GPUBuffer | None = None
        self._streak, self._started = 0, 0.0
        self._is_watched = False

    @property
    def is_likely(self) -> bool:
        return self._streak >= _STREAK

    def take(self, plan: Plan | None, caches: list[int]) -> list[wgpu.GPUCommandBuffer] | None:
        """The commands that were kept, if they are this plan's on these caches. None is a run that is not to recur."""
        with self._lock:
            if not plan or plan.uniforms is not self._uniforms or caches != self._caches or self._has_paused:
                self._waste()
            self._uniforms, self._caches, self._started = plan and plan.uniforms, caches, time.perf_counter()
            commands, self._commands = self._commands, None
        return commands

    def keep(self, commands: list[wgpu.GPUCommandBuffer] | None, status: wgpu.GPUBuffer | None) -> None:
        """At the end of each run that may be repeated, when its readback is no longer mapped."""
        with self._lock:
            self._commands, self._status = commands, status
            is_short = time.perf_counter() - self._started < (_SHORT_TOKEN_SECONDS if self._caches else _SHORT_SECONDS)
            self._streak = self._streak + 1 if is_short else 0
            if commands and not self._is_watched:
                self._watch()

    def release(self) -> None:
        """Returns when the memory that it named is free."""
        with deferred_interrupts(), self._lock:
            self._waste(wait=True)

    def look_again(self) -> None:
        with self._lock:
            self._is_watched = False
            if self._has_paused:
                self._waste(wait=True)
            elif self._commands:
                self._watch()

    @property
    def _has_paused(self) -> bool:
        return time.perf_counter() - self._started > _PATIENCE_SECONDS

    def _watch(self) -> None:
        _watched().put((time.perf_counter() + _PATIENCE_SECONDS, self))
        self._is_watched = True

    def _waste(self, wait: bool = False) -> None:
        commands, self._commands, self._streak = self._commands, None, 0
        if commands:
            with contextlib.suppress(GpuFault), self._device.in_use():
                if self._status:
                    self._device.write(self._status, np.ones(4, np.uint8))
                # On a lost device `finish` raises, where `submit` would abort the process.
                self._device.queue.submit([*commands, self._device.handle.create_command_encoder().finish()])
                if wait:
                    self._device.wait()


@functools.cache
def _watched() -> queue.SimpleQueue[tuple[float, NextRun]]:
    """One thread looks after these when they are due, also those of sessions that were dropped without `close`."""
    watched: queue.SimpleQueue[tuple[float, NextRun]] = queue.SimpleQueue()
    busy = threading.Lock()

    def look_after(due: float, next_run: NextRun) -> None:
        time.sleep(max(due - time.perf_counter(), 0))
        with busy:
            next_run.look_again()

    def serve() -> None:
        while True:
            look_after(*watched.get())

    threading.Thread(target=serve, name="qdq_ep.next_run", daemon=True).start()
    atexit.register(busy.acquire, timeout=1)  # it must not be inside the driver when that is unloaded
    return watched
