"""Finding adapters, and the one device that a process keeps on each."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import wgpu

from ..errors import AdapterError, GpuFault
from . import checking
from .device import Device, gpu_faults

ADAPTER_VARIABLE = "QDQ_EP_ADAPTER"
BASELINE_VARIABLE = "QDQ_EP_BASELINE"

_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_lock = threading.Lock()
_process: int | None = None
_devices: dict[tuple["Adapter", bool, bool], Device] = {}


@dataclass(frozen=True)
class Adapter:
    index: int
    name: str
    backend: str
    kind: str
    timestamps: bool
    binding_bytes: int
    handle: wgpu.GPUAdapter = field(repr=False, compare=False)

    @property
    def is_software(self) -> bool:
        return self.kind == "CPU"

    def __str__(self) -> str:
        return f"{self.name} ({self.backend})"


@contextlib.contextmanager
def _runtime_directory() -> Iterator[None]:
    """Mesa prints an error where this variable is unset, as it is in containers."""
    missing = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    try:
        yield
    finally:
        if missing:
            del os.environ["XDG_RUNTIME_DIR"]


@functools.cache
def _enumerate() -> list[Adapter]:
    with _runtime_directory():
        handles = wgpu.gpu.enumerate_adapters_sync()
    handles.sort(
        key=lambda h: (
            h.info["adapter_type"] == "CPU",
            h.info["backend_type"] == "OpenGL",
            _KINDS.index(h.info["adapter_type"]),
        )
    )
    return [
        Adapter(
            index,
            handle.info["device"],
            handle.info["backend_type"],
            handle.info["adapter_type"],
            "timestamp-query" in handle.features,
            handle.limits["max-storage-buffer-binding-size"],
            handle,
        )
        for index, handle in enumerate(handles)
    ]


def list_adapters() -> list[Adapter]:
    """Best first."""
    global _process
    _process = _process or os.getpid()
    check_process(_process)  # before the lock, which a fork may have copied while it was held
    with _lock:
        return _enumerate()


def check_process(process: int) -> None:
    if process != os.getpid():
        raise AdapterError("the GPU was opened before this process forked; start workers with the 'spawn' method")


def find_adapter(wanted: int | str | None = None) -> Adapter | None:
    """By index, or by part of the name or back end. None only where nothing was asked for and there is no adapter."""
    adapters = list_adapters()
    wanted = os.environ.get(ADAPTER_VARIABLE) or None if wanted is None else wanted
    if wanted is None:
        return adapters[0] if adapters else None
    text = str(wanted).lower()
    for adapter in adapters:
        if text == str(adapter.index) if text.isdecimal() else text in str(adapter).lower():
            return adapter
    known = ", ".join(f"{adapter.index}: {adapter}" for adapter in adapters) or "none"
    raise AdapterError(f"no adapter matches {wanted!r}; the adapters are {known}")


def _is_lost(device: Device) -> bool:
    """wgpu-py does not report a loss, but a lost device refuses to make a buffer."""
    try:
        with device.exclusive, gpu_faults():
            device.buffer(0)
    except GpuFault:
        return True
    return False


def open_device(adapter: Adapter) -> Device:
    key = adapter, bool(os.environ.get(BASELINE_VARIABLE)), bool(os.environ.get(checking.VARIABLE))
    with _lock:
        if key not in _devices or _is_lost(_devices[key]):
            _devices[key] = Device(adapter.handle, *key[1:])
        return _devices[key]
