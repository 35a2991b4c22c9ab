"""What an adapter costs and what it can reach, measured once in a process."""

import functools
import timeit

import numpy as np

from ..compiler.buffers import Constant, Input, Temporary
from ..compiler.kernel import Kernel
from . import probes
from .device import Device
from .probes import THREADS
from .runner import Piece, Runner
from .timing import measure_tick, time_dispatches, time_sustained

_SIDE = 8
_ROUNDS = 256
_CHAIN = 32  # dispatches
_BUS_BYTES = 4 << 20
_COPY_BYTES = 256 << 20  # well past any cache
_LONG_ENOUGH = 4e-4  # seconds; a shorter dispatch measures its own launch


def _copies(device: Device, nbytes: int, count: int = 1, crossing: bool = True) -> Piece:
    buffers = [Input(nbytes, "x") if crossing else Temporary(nbytes), *(Temporary(nbytes) for _ in range(count))]
    kernels = [probes.kernel("copy", *pair, -(-nbytes // 16 // THREADS)) for pair in zip(buffers, buffers[1:])]
    return probes.piece(device, kernels, np.ones(nbytes, np.uint8) if crossing else None)


def _multiply_adds(workgroups: int, integer: bool) -> Kernel:
    source = Constant(32 * THREADS, lambda: np.random.default_rng(0).standard_normal(8 * THREADS, np.float32))
    context = {"integer": integer, "side": _SIDE, "rounds": _ROUNDS}
    return probes.kernel("arithmetic", source, Temporary(16 * THREADS), workgroups, (), **context)


class Calibration:
    """Each figure is measured when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def prepare(self) -> None:
        """Start compiling the probes, which also starts the driver's compiler, while the model is being planned."""
        kernels = [probes.kernel("copy", Temporary(16), Temporary(16), 1), _multiply_adds(1, integer=True)]
        self._device.compile(probes.piece(self._device, kernels).plan.dispatches)

    @property
    def tick(self) -> float | None:
        """Seconds in a unit of the adapter's timestamps; None where it has none, or none that count."""
        return self._measured_tick if "timestamp-query" in self._device.target.features else None

    @functools.cached_property
    def _measured_tick(self) -> float | None:
        piece, _, _ = self._arithmetic(integer=True, tick=None)
        return measure_tick(Runner(self._device), piece)

    def _trip(self, nbytes: int, dispatches: int = 1) -> float:
        runner, piece = Runner(self._device), _copies(self._device, nbytes, dispatches)
        return min(timeit.repeat(lambda: runner.run([piece]), number=1, repeat=6))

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
        nbytes = min(_COPY_BYTES, self._device.target.binding_bytes)
        piece = _copies(self._device, nbytes, crossing=False)
        return 2 * nbytes / float(time_sustained(Runner(self._device), piece, self.tick)[0])

    def _arithmetic(self, integer: bool, tick: float | None) -> tuple[Piece, int, float]:
        """A probe that is long enough to time, with its operations and its seconds."""
        runner, workgroups = Runner(self._device), 8
        while True:
            piece = probes.piece(self._device, [_multiply_adds(workgroups, integer)])
            seconds = max(float(time_dispatches(runner, piece, tick, 1)[0, 0]), 1e-9)
            if seconds >= _LONG_ENOUGH or workgroups >= 1 << 15:
                return piece, workgroups * THREADS * _ROUNDS * _SIDE**2 * (8 if integer else 2), seconds
            workgroups *= 16

    @functools.cached_property
    def quick_operations(self) -> float:
        """8-bit operations a second at whatever clock the GPU has now: no more than its ceiling, but found at once."""
        _, operations, seconds = self._arithmetic(True, self.tick)
        return operations / seconds

    def _ceiling(self, integer: bool) -> float:
        piece, operations, _ = self._arithmetic(integer, self.tick)
        return operations / float(time_sustained(Runner(self._device), piece, self.tick)[0])

    @functools.cached_property
    def integer_operations(self) -> float:
        """8-bit multiplications and additions a second."""
        return self._ceiling(integer=True)

    @functools.cached_property
    def float_operations(self) -> float:
        return self._ceiling(integer=False)

    @functools.cached_property
    def has_ieee_half(self) -> bool:
        """Whether the float16 built-ins round to nearest even and keep subnormals, which WGSL does not promise."""
        codes = np.arange(1 << 16, dtype=np.uint16)
        with np.errstate(all="ignore"):
            values = codes.view(np.float16).astype(np.float32)
            ties = np.where(np.isfinite(values), values.view(np.uint32) + (1 << 12), 0).astype(np.uint32)
            ties = np.where(codes & 0x7C00, ties, (values + np.copysign(np.float32(2**-25), values)).view(np.uint32))
            quads = np.stack([codes, ties - 1, ties, ties + 1], axis=1).astype(np.uint32)
            expected = np.column_stack([values, quads[:, 1:].view(np.float32).astype(np.float16)]).astype(np.float32)
        found = probes.ask(self._device, "half", quads, codes.size)
        return bool(
            np.where(np.isnan(expected), np.isnan(found), found.view(np.uint32) == expected.view(np.uint32)).all()
        )


calibration = functools.cache(Calibration)
