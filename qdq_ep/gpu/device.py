"""A wgpu device: its limits, its buffers and its cache of pipelines."""

import contextlib
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import wgpu

from ..compiler import library
from ..compiler.kernel import Dispatch
from ..compiler.target import Target
from ..errors import GpuFault, QdqError, one_line
from .checking import with_checks

T = TypeVar("T")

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
_WANTED_FEATURES = frozenset({"timestamp-query"})
_MOST_BINDINGS = 16  # more would only make kernels slow to compile
_CACHED_PIPELINES = 2048
_COPY_PIECE = 1 << 20  # bytes; a smaller copy is not worth a thread
_COPY_THREADS = 6


class Pipeline(NamedTuple):
    handle: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


@contextlib.contextmanager
def gpu_faults() -> Iterator[None]:
    try:
        yield
    except QdqError:  # some are RuntimeErrors too
        raise
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise GpuFault(one_line(error)) from error


def padded(nbytes: int) -> int:
    """Kernels read and write whole quads."""
    return max(16, -(-nbytes // 16) * 16)


class Device:
    def __init__(self, adapter: wgpu.GPUAdapter, baseline: bool = False, checks_bounds: bool = False) -> None:
        """With `baseline`, it has WebGPU's default limits and no optional feature."""
        self.checks_bounds = checks_bounds
        features = frozenset() if baseline else _WANTED_FEATURES.intersection(adapter.features)
        binding, buffer, bindings, workgroup = (
            Target()[:4] if baseline else (adapter.limits[name] for name in _LIMIT_NAMES)
        )
        self.target = Target(
            min(binding, buffer) // 16 * 16, buffer // 16 * 16, min(bindings, _MOST_BINDINGS), workgroup, features
        )
        required = dict(zip(_LIMIT_NAMES, self.target[:4]))
        if checks_bounds:  # the checks take a binding of their own
            required[_BINDINGS] = min(self.target.storage_bindings + 1, adapter.limits[_BINDINGS])
            self.target = self.target._replace(storage_bindings=required[_BINDINGS] - 1)
        self.is_threaded = adapter.info["backend_type"] != "OpenGL"
        self._workers = ThreadPoolExecutor(os.cpu_count(), "qdq_ep")
        self._workers.submit(library.preload)  # while the driver starts
        with gpu_faults():
            self.handle = adapter.request_device_sync(
                required_features=sorted(features),
                required_limits=required,
            )
        self.queue = self.handle.queue
        self.process = os.getpid()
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

    def buffer(self, nbytes: int, usage: int = STORAGE) -> wgpu.GPUBuffer:
        """It is freed with its last reference. Destroying one that a command buffer names would abort the process."""
        buffer = self.handle.create_buffer(size=padded(nbytes), usage=usage)
        with self._buffers_lock:
            self._buffers.add(buffer)
        return buffer

    def wait(self) -> None:
        """Until everything queued so far has finished."""
        self.queue.submit([])
        self.queue.on_submitted_work_done_sync()

    def start(self, work: Callable[[], T]) -> Callable[[], T]:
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

    def write(self, buffer: wgpu.GPUBuffer, data: np.ndarray) -> None:
        """`data` is flat uint8."""
        whole = data.size // 4 * 4
        if whole >= 2 * _COPY_PIECE:
            self._in_pieces(lambda piece: self.queue.write_buffer(buffer, piece.start, data[piece]), whole, whole)
        elif whole:
            self.queue.write_buffer(buffer, 0, data[:whole])
        if whole < data.size:
            self.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def copy(self, destination: np.ndarray, source: np.ndarray) -> None:
        """Between flat host arrays."""
        if source.nbytes < 2 * _COPY_PIECE:
            destination[...] = source
        else:
            self._in_pieces(lambda piece: np.copyto(destination[piece], source[piece]), source.size, source.nbytes)

    def digest(self, data: np.ndarray) -> bytes:
        """Of flat uint8. Threads share the work on a large array."""
        if data.size <= _COPY_PIECE:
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
        group_layout, layout = self._layout(writable)
        module = self.handle.create_shader_module(code=source)
        compute = {"module": module, "entry_point": "main"}
        return Pipeline(self.handle.create_compute_pipeline(layout=layout, compute=compute), group_layout)

    def compile(self, dispatches: Sequence[Dispatch]) -> list[Callable[[], Pipeline]]:
        """Cached by source. Drivers compile without the interpreter's lock, so new ones compile side by side."""
        keys = [(d.source, tuple(binding.writable for binding in d.kernel.bindings)) for d in dispatches]
        compiling = {key: self.start(functools.partial(self._pipeline, *key)) for key in dict.fromkeys(keys)}
        return [compiling[key] for key in keys]
