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
from .assumptions import broken_assumptions
from .device import Device, check_process
from .implementations import HOST_MEMORY, TIMESTAMPS, WGPU, Wgpu, dawn

ADAPTER_VARIABLE = "QDQ_EP_ADAPTER"
BASELINE_VARIABLE = "QDQ_EP_BASELINE"

_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_FEATURE_NAMES = {TIMESTAMPS: "timestamps", HOST_MEMORY: "host memory"}
_lock = threading.Lock()
_process: int | None = None
_devices: dict[tuple[Adapter, bool, bool], Device] = {}


@dataclass(frozen=True)
class Adapter:
    index: int
    name: str
    backend: str
    kind: str
    timestamps: bool
    binding_bytes: int
    implementation: str
    features: tuple[str, ...]  # the optional ones that qdq_ep uses
    driver: str
    handle: wgpu.GPUAdapter = field(repr=False, compare=False)
    owner: Wgpu = field(repr=False, compare=False)

    @property
    def is_software(self) -> bool:
        return self.kind == "CPU"

    @property
    def chip(self) -> tuple[int, int, str]:
        return self.handle.info["vendor_id"], self.handle.info["device_id"], self.name

    def __str__(self) -> str:
        return f"{self.name} ({self.backend}{'' if self.owner is WGPU else ', Dawn'})"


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


def _rank(handle: wgpu.GPUAdapter) -> tuple[bool, bool, int]:
    kind = handle.info["adapter_type"]
    return kind == "CPU", handle.info["backend_type"] == "OpenGL", _KINDS.index(kind)


def _describe(index: int, owner: Wgpu, handle: wgpu.GPUAdapter) -> Adapter:
    info, limit = handle.info, handle.limits["max-storage-buffer-binding-size"]
    features = [name for feature, name in _FEATURE_NAMES.items() if feature in owner.features(handle)]
    features += map(str, owner.matrix_shapes(handle))
    return Adapter(
        index, info["device"], info["backend_type"], info["adapter_type"], TIMESTAMPS in handle.features, limit,
        owner.name, tuple(features), info["description"], handle, owner,
    )  # fmt: skip


@functools.cache
def _enumerate() -> list[Adapter]:
    with _runtime_directory():
        owners = filter(None, (WGPU, dawn()))
        found = [(owner, handle) for owner in owners for handle in sorted(owner.adapters(), key=_rank)]
    return [_describe(index, owner, handle) for index, (owner, handle) in enumerate(found)]


def list_adapters() -> list[Adapter]:
    """Those of wgpu, best first, and then those of Dawn."""
    global _process
    _process = _process or os.getpid()
    check_process(_process)  # before the lock, which a fork may have copied while it was held
    with _lock:
        return _enumerate()


@functools.cache
def _is_sound(adapter: Adapter) -> bool:
    try:
        return not broken_assumptions(open_device(adapter))
    except GpuFault:
        return False


def _default(adapters: list[Adapter], uses_software: bool) -> Adapter:
    """The best GPU: through Dawn if that finds it too, and passes the known-answer test there."""
    best = adapters[0]
    twins = [other for other in adapters[1:] if other.owner is not best.owner and other.chip == best.chip]
    twin = min(twins, key=lambda twin: twin.backend != best.backend, default=None)
    return twin if twin and (uses_software or not twin.is_software) and _is_sound(twin) else best


def find_adapter(wanted: int | str | None = None, uses_software: bool = True) -> Adapter | None:
    """By index, or by words from its name, back end and implementation.

    None only where nothing was asked for and there is no adapter. Without `uses_software`, no such adapter is tested.
    """
    adapters = list_adapters()
    wanted = os.environ.get(ADAPTER_VARIABLE) or None if wanted is None else wanted
    if wanted is None:
        return _default(adapters, uses_software) if adapters else None
    text = str(wanted).lower()
    names = [f"{adapter} {adapter.implementation}".lower() for adapter in adapters]
    for parts in [text], text.split():
        for adapter, name in zip(adapters, names):
            if text == str(adapter.index) if text.isdecimal() else all(part in name for part in parts):
                return adapter
    known = ", ".join(f"{adapter.index}: {adapter}" for adapter in adapters) or "none"
    raise AdapterError(f"no adapter matches {wanted!r}; the adapters are {known}")


def open_device(adapter: Adapter) -> Device:
    key = adapter, bool(os.environ.get(BASELINE_VARIABLE)), bool(os.environ.get(checking.VARIABLE))
    with _lock:
        if key not in _devices or _devices[key].find_loss():
            _devices[key] = Device(adapter.owner, adapter.handle, *key[1:])
        return _devices[key]
