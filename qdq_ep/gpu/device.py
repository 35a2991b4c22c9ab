"""A WebGPU device: its limits, its buffers and its cache of pipelines."""

import contextlib
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import wgpu

from ..compiler import library
from ..compiler.kernel import Dispatch
from ..compiler.target import Target
from ..compiler.tuning import Winners
from ..errors import AdapterError, GpuFault
from . import host_threads
from .checking import with_checks
from .implementations import HOST_MEMORY, Faults, Wgpu

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
UNIFORM = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST

_BINDINGS = "max-storage-buffers-per-shader-stage"
_LIMIT_NAMES = (
    "max-storage-buffer-binding-size",
    "max-buffer-size",
    _BINDINGS,
    "max-compute-workgroup-storage-size",
)
_MOST_BINDINGS = 16  # more would only make kernels slow to compile
_CACHED_PIPELINES = 2048
_COPY_PIECE = 1 << 20  # bytes; a smaller copy is not worth a thread
_COPY_THREADS = 6
_RELAY_BYTES = 8 << 20


class Pipeline(NamedTuple):
    handle: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


def check_process(process: int) -> None:
    if process != os.getpid():
        raise AdapterError("the GPU was opened before this process forked; start workers with the 'spawn' method")


def padded(nbytes: int) -> int:
    """Kernels read and write whole quads."""
    return max(16, -(-nbytes // 16) * 16)


class Device:
    def __init__(
        self, implementation: Wgpu, adapter: wgpu.GPUAdapter, baseline: bool = False, checks_bounds: bool = False
    ) -> None:
        """With `baseline`, it has WebGPU's default limits and no optional feature."""
        self.implementation, self.checks_bounds = implementation, checks_bounds
        features = frozenset() if baseline else implementation.features(adapter)
        binding, buffer, bindings, workgroup = (
            Target()[:4] if baseline else (adapter.limits[name] for name in _LIMIT_NAMES)
        )
        self.target = Target(
            min(binding, buffer) // 16 * 16, buffer // 16 * 16, min(bindings, _MOST_BINDINGS), workgroup, features
        )
        if not baseline:
            self.target = self.target._replace(matrix_shapes=implementation.matrix_shapes(adapter))
        required = dict(zip(_LIMIT_NAMES, self.target[:4]))
        if checks_bounds:  # the checks take a binding of their own
            required[_BINDINGS] = min(self.target.storage_bindings + 1, adapter.limits[_BINDINGS])
            self.target = self.target._replace(storage_bindings=required[_BINDINGS] - 1)
        self.is_threaded = adapter.info["backend_type"] != "OpenGL"
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self.has_host_memory = HOST_MEMORY in features
        self._relays: list[wgpu.GPUBuffer] = []
        self._relays_lock = threading.Lock()
        self._workers = ThreadPoolExecutor(os.cpu_count(), "qdq_ep")
        self._workers.submit(library.preload)  # while the driver starts
        with Faults(implementation):
            self.handle = implementation.open(adapter, features, required)
        self.queue = self.handle.queue
        self.process = os.getpid()
        self.loss: str | None = None
        # OpenGL has one context, which wgpu locks with a timeout and a panic.
        self.exclusive: contextlib.AbstractContextManager = (
            contextlib.nullcontext() if self.is_threaded else threading.RLock()
        )
        self._buffers: weakref.WeakSet[wgpu.GPUBuffer] = weakref.WeakSet()
        self._buffers_lock = threading.Lock()
        self.constants: weakref.WeakValueDictionary[bytes, wgpu.GPUBuffer] = weakref.WeakValueDictionary()  # by digest
        self._layout = functools.cache(self._make_layout)
        self._pipeline = functools.lru_cache(_CACHED_PIPELINES)(self._compile)

    @property
    def allocated_bytes(self) -> int:
        with self._buffers_lock:
            return sum(buffer.size for buffer in self._buffers)

    def winners(self) -> Winners:
        """What has been tuned for it so far."""
        info = self.handle.adapter.info
        return Winners(self.implementation.name, *(info[key] for key in ("device", "backend_type", "description")))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around any work with it. What fails meanwhile raises GpuFault, by the end of the block at the latest."""
        with self.exclusive, Faults(self.implementation, self.handle):
            yield

    def find_loss(self) -> str | None:
        """Neither implementation reports a lost device, and Dawn lets work on one vanish until something is mapped."""
        try:
            with self.exclusive, Faults(self.implementation):
                probe = self.handle.create_buffer(size=16, usage=READBACK)
                if self.implementation.hides_loss:
                    probe.map_sync(wgpu.MapMode.READ)
        except GpuFault as fault:
            self.loss = str(fault)
        return self.loss

    def buffer(self, nbytes: int, usage: int = STORAGE) -> wgpu.GPUBuffer:
        """It is freed with its last reference. Destroying one that a command buffer names would abort the process."""
        with Faults(self.implementation, self.handle):  # at once, or a cache might keep a failed one
            buffer = self.handle.create_buffer(size=padded(nbytes), usage=usage)
        with self._buffers_lock:
            self._buffers.add(buffer)
        return buffer

    def host_buffer(self, nbytes: int, usage: int, is_private: bool = False) -> tuple[wgpu.GPUBuffer, np.ndarray]:
        """One that lies in the host's memory; and that memory."""
        with Faults(self.implementation, self.handle):
            return self.implementation.host_buffer(self.handle, padded(nbytes), usage, is_private)

    def wait(self) -> None:
        """Until everything queued so far has finished."""
        self.queue.submit([])
        self.queue.on_submitted_work_done_sync()

    def start[T](self, work: Callable[[], T]) -> Callable[[], T]:
        """Begins `work`, and gives a function that waits for its result."""
        if self.is_threaded:
            return self._workers.submit(work).result
        result = work()
        return lambda: result

    def _in_pieces(self, copy: Callable[[slice], object], count: int, nbytes: int) -> None:
        """Threads share a large copy, and the page faults of a fresh destination."""
        step = padded(-(-count // min(_COPY_THREADS, nbytes // _COPY_PIECE)))
        own, *others = (slice(start, min(start + step, count)) for start in range(0, count, step))
        pending = [self.start(functools.partial(copy, piece)) for piece in others]
        try:
            copy(own)
        finally:
            for wait in pending:
                wait()

    def copy_buffer(self, source: wgpu.GPUBuffer, destination: wgpu.GPUBuffer, nbytes: int, start: int = 0) -> None:
        encoder = self.handle.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, 0, destination, start, nbytes)
        self.queue.submit([encoder.finish()])

    def _relay(self, buffer: wgpu.GPUBuffer, data: np.ndarray) -> None:
        """Through two staging buffers that are kept. One is filled while the GPU copies from the other."""
        with self._relays_lock:
            for start in range(0, data.size, _RELAY_BYTES):
                piece, usage = (
                    data[start : start + _RELAY_BYTES],
                    wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC,
                )
                relay = (
                    self._relays.pop(0)
                    if self._relays[1:]
                    else self.handle.create_buffer(size=_RELAY_BYTES, usage=usage)
                )
                relay.map_sync(wgpu.MapMode.WRITE)
                relay.write_mapped(piece)
                relay.unmap()
                self.copy_buffer(relay, buffer, piece.size, start)
                self._relays.append(relay)

    def write(self, buffer: wgpu.GPUBuffer, data: np.ndarray) -> None:
        """`data` is flat uint8."""
        whole = data.size // 4 * 4
        if whole >= 2 * _COPY_PIECE and not self.implementation.keeps_write_memory:
            self._relay(buffer, data[:whole])
        elif whole >= 2 * _COPY_PIECE:
            self._in_pieces(lambda piece: self.queue.write_buffer(buffer, piece.start, data[piece]), whole, whole)
        elif whole:
            self.queue.write_buffer(buffer, 0, data[:whole])
        if whole < data.size:
            self.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def read(self, buffer: wgpu.GPUBuffer, nbytes: int) -> np.ndarray:
        return np.frombuffer(self.queue.read_buffer(buffer, 0, nbytes), np.uint8)

    def copy(self, destination: np.ndarray, source: np.ndarray) -> None:
        """Between flat host arrays."""
        if source.dtype == destination.dtype:
            host_threads.copy(destination, source)
        elif source.nbytes < 2 * _COPY_PIECE:
            destination[...] = source
        else:
            self._in_pieces(lambda piece: np.copyto(destination[piece], source[piece]), source.size, source.nbytes)

    def digest(self, data: np.ndarray) -> bytes:
        """Of flat uint8. Threads share the work on a large array."""
        if data.size <= 4 * _COPY_PIECE:  # the threads may be busy compiling
            return hashlib.sha256(data.data).digest()
        pieces = (data[start : start + _COPY_PIECE].data for start in range(0, data.size, _COPY_PIECE))
        return b"".join(piece.digest() for piece in self._workers.map(hashlib.sha256, pieces))

    def _make_layout(self, writable: tuple[bool, ...]) -> tuple[wgpu.GPUBindGroupLayout, wgpu.GPUPipelineLayout]:
        kinds = ["uniform", *("storage" if flag else "read-only-storage" for flag in writable)]
        entries = [
            {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for index, kind in enumerate(kinds)
        ]
        layout = self.handle.create_bind_group_layout(entries=entries)
        return layout, self.handle.create_pipeline_layout(bind_group_layouts=[layout])

    def _compile(self, source: str, writable: tuple[bool, ...]) -> Pipeline:
        if self.checks_bounds:
            source, writable = with_checks(source, len(writable) + 1), (*writable, True)
        with Faults(self.implementation, self.handle):
            group_layout, layout = self._layout(writable)
            compute = {"module": self.handle.create_shader_module(code=source), "entry_point": "main"}
            return Pipeline(self.handle.create_compute_pipeline(layout=layout, compute=compute), group_layout)

    def compile(self, dispatches: Sequence[Dispatch]) -> list[Callable[[], Pipeline]]:
        """Cached by source. Drivers compile without the interpreter's lock, so new ones compile side by side."""
        keys = [(d.source, tuple(binding.writable for binding in d.kernel.bindings)) for d in dispatches]
        compiling = {key: self.start(functools.partial(self._pipeline, *key)) for key in dict.fromkeys(keys)}
        return [compiling[key] for key in keys]
