"""What an adapter costs and what it can reach, measured once in a process."""

import functools
import time
from collections.abc import Callable

import numpy as np

from .. import dtypes
from ..lower import library
from ..lower.dims import Symbols
from ..lower.program import Dispatch, Output, Program
from ..lower.shader import Shader
from ..lower.tensor import Buffer
from .device import Device
from .runner import Piece, Runner
from .timing import time_dispatches

_THREADS = 256
_SIDE = 8
_ROUNDS = 256
_CHAIN = 32  # dispatches
_BUS_BYTES = 4 << 20
_COPY_BYTES = 256 << 20  # well past any cache
_LONG_ENOUGH = 1e-3  # seconds; a shorter dispatch measures its own launch


def _dispatch(template: str, source: Buffer, destination: Buffer, workgroups: int, **context: int) -> Dispatch:
    shader = Shader(Buffer(0), 0)
    shader.launch(
        library.Variant("probe", template, "", (f"probe/{template}.wgsl.jinja",), {}),
        workgroups,
        {"rounds": _ROUNDS},
        integer=bool(context.get("integer")),
        source=shader.bind(source, "vec4u"),
        destination=shader.bind(destination, "vec4u", writable=True),
        count=shader.uniform(destination.nbytes // 16),
        threads=_THREADS,
        side=_SIDE,
    )
    assert shader.dispatch
    return shader.dispatch


def _piece(device: Device, dispatches: list[Dispatch], upload: np.ndarray | None = None) -> Piece:
    """With `upload`, that is the input, and as much is read back."""
    result = dispatches[-1].bindings[-1].buffer
    outputs = {} if upload is None else {"y": Output(result, dtypes.of(upload.dtype), upload.shape)}
    plan = Program(Symbols(), dispatches, outputs, Buffer(0), device.limits).plan([])
    assert plan
    return Piece(plan, {"x": upload})


def _copies(device: Device, nbytes: int, count: int = 1, crossing: bool = True) -> Piece:
    buffers = [Buffer(nbytes, input="x" if crossing else None), *(Buffer(nbytes) for _ in range(count))]
    dispatches = [_dispatch("copy", *pair, -(-nbytes // 16 // _THREADS)) for pair in zip(buffers, buffers[1:])]
    return _piece(device, dispatches, np.ones(nbytes, np.uint8) if crossing else None)


def _median_seconds(run: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:]))


class Calibration:
    """Each figure is measured when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def _trip(self, nbytes: int, dispatches: int = 1) -> float:
        runner, piece = Runner(self._device), _copies(self._device, nbytes, dispatches)
        return _median_seconds(lambda: runner.run([piece]), 8)

    @functools.cached_property
    def round_trip(self) -> float:
        """Seconds to upload a little, run one dispatch and read back."""
        return self._trip(256)

    @functools.cached_property
    def dispatch(self) -> float:
        """Seconds that each further small dispatch adds."""
        return max(self._trip(256, 1 + _CHAIN) - self.round_trip, 0) / _CHAIN

    @functools.cached_property
    def bus_bytes(self) -> float:
        """Bytes a second between numpy and the GPU, either way."""
        return 2 * _BUS_BYTES / max(self._trip(_BUS_BYTES) - self.round_trip, 1e-6)

    @functools.cached_property
    def memory_bytes(self) -> float:
        """Bytes a second that a copy kernel reads and writes."""
        nbytes = min(_COPY_BYTES, self._device.limits.binding_bytes)
        piece = _copies(self._device, nbytes, crossing=False)
        return 2 * nbytes / float(time_dispatches(Runner(self._device), piece, 4, 4).min())

    def _operations(self, integer: bool) -> float:
        runner, workgroups = Runner(self._device), 4
        while True:
            source = Buffer(32 * _THREADS, np.random.default_rng(0).standard_normal(8 * _THREADS, np.float32))
            dispatch = _dispatch("arithmetic", source, Buffer(16 * _THREADS), workgroups, integer=integer)
            seconds = float(time_dispatches(runner, _piece(self._device, [dispatch]), 2).min())
            if seconds >= _LONG_ENOUGH or workgroups >= 1 << 16:
                return workgroups * _THREADS * _ROUNDS * _SIDE**2 * (8 if integer else 2) / max(seconds, 1e-9)
            workgroups *= 8

    @functools.cached_property
    def integer_operations(self) -> float:
        """8-bit multiplications and additions a second."""
        return self._operations(True)

    @functools.cached_property
    def float_operations(self) -> float:
        return self._operations(False)


calibration = functools.cache(Calibration)
