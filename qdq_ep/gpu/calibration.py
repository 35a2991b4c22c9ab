"""What an adapter costs and what it can reach, measured once in a process."""

import functools
import timeit
from collections.abc import Callable

import numpy as np

from ..compiler.buffers import Constant, Input, Temporary
from ..compiler.kernel import Kernel
from ..compiler.target import MatrixShape
from . import probes
from .device import Device
from .implementations import TIMESTAMPS
from .probes import THREADS
from .runner import Piece, Runner
from .timing import measure_tick, time_dispatches, time_sustained

_Probe = Callable[[int], tuple[Kernel, int]]  # a kernel of so many workgroups, and its operations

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


def _multiply_adds(integer: bool, workgroups: int) -> tuple[Kernel, int]:
    source = Constant(32 * THREADS, lambda: np.random.default_rng(0).standard_normal(8 * THREADS, np.float32))
    context = {"integer": integer, "side": _SIDE, "rounds": _ROUNDS}
    kernel = probes.kernel("arithmetic", source, Temporary(16 * THREADS), workgroups, (), **context)
    return kernel, workgroups * THREADS * _ROUNDS * _SIDE**2 * (8 if integer else 2)


def _matrix_products(shape: MatrixShape, workgroups: int) -> tuple[Kernel, int]:
    count = probes.MATRIX_SIDE * (shape.rows + shape.columns) * shape.depth
    values = np.random.default_rng(0).integers(-100, 100, count).astype(np.int8 if shape.is_integer else np.float16)
    kernel = probes.matrix_products(shape, Constant(values.nbytes, lambda: values), workgroups, _ROUNDS)
    matrices = workgroups * THREADS // shape.subgroup.lanes * _ROUNDS * probes.MATRIX_SIDE**2
    return kernel, 2 * matrices * shape.rows * shape.columns * shape.depth


_PACKED_BYTES, _FLOATS = functools.partial(_multiply_adds, True), functools.partial(_multiply_adds, False)


class Calibration:
    """Each figure is measured when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._matrix_ceilings: dict[MatrixShape, float] = {}

    def prepare(self) -> None:
        """Start compiling the probes, which also starts the driver's compiler, while the model is being planned."""
        kernels = [probes.kernel("copy", Temporary(16), Temporary(16), 1), _PACKED_BYTES(1)[0]]
        self._device.compile(probes.piece(self._device, kernels).plan.dispatches)

    @property
    def tick(self) -> float | None:
        """Seconds in a unit of the adapter's timestamps; None where it has none, or none that count."""
        return self._measured_tick if TIMESTAMPS in self._device.target.features else None

    @functools.cached_property
    def _measured_tick(self) -> float | None:
        piece, _, _ = self._arithmetic(_PACKED_BYTES, tick=None)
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

    def _arithmetic(self, probe: _Probe, tick: float | None) -> tuple[Piece, int, float]:
        """With enough workgroups to time it. Its operations and its seconds come with it."""
        runner, workgroups = Runner(self._device), 8
        while True:
            kernel, operations = probe(workgroups)
            piece = probes.piece(self._device, [kernel])
            seconds = max(float(time_dispatches(runner, piece, tick, 1)[0, 0]), 1e-9)
            if seconds >= _LONG_ENOUGH or workgroups >= 1 << 15:
                return piece, operations, seconds
            workgroups *= 16

    @functools.cached_property
    def quick_operations(self) -> float:
        """8-bit operations a second at whatever clock the GPU has now: no more than its ceiling, but found at once."""
        _, operations, seconds = self._arithmetic(_PACKED_BYTES, self.tick)
        return operations / seconds

    def _ceiling(self, probe: _Probe) -> float:
        piece, operations, _ = self._arithmetic(probe, self.tick)
        return operations / float(time_sustained(Runner(self._device), piece, self.tick)[0])

    @functools.cached_property
    def integer_operations(self) -> float:
        """8-bit multiplications and additions a second."""
        return self._ceiling(_PACKED_BYTES)

    @functools.cached_property
    def float_operations(self) -> float:
        return self._ceiling(_FLOATS)

    def matrix_operations(self, is_integer: bool) -> float | None:
        """The same for the matrix units, if the adapter has any of that kind."""
        shape = self._device.target.matrix_shape(is_integer)
        if shape and shape not in self._matrix_ceilings:
            self._matrix_ceilings[shape] = self._ceiling(functools.partial(_matrix_products, shape))
        return shape and self._matrix_ceilings[shape]

    @functools.cached_property
    def has_ieee_half(self) -> bool:
        """Whether the float16 built-ins round to nearest even and keep subnormals, which WGSL does not promise."""
        codes = np.arange(1 << 16, dtype=np.uint16)
        with np.errstate(all="ignore"):
            values = codes.view(np.float16).astype(np.float32)
            normal_ties = np.where(np.isfinite(values), values.view(np.uint32) + (1 << 12), 0).astype(np.uint32)
            subnormal_ties = (values + np.copysign(np.float32(2**-25), values)).view(np.uint32)
            ties = np.where(codes & 0x7C00, normal_ties, subnormal_ties)
            quads = np.stack([codes, ties - 1, ties, ties + 1], axis=1).astype(np.uint32)
            expected = np.column_stack([values, quads[:, 1:].view(np.float32).astype(np.float16)]).astype(np.float32)
        found = probes.ask(self._device, "half", quads, codes.size)
        return bool(
            np.where(np.isnan(expected), np.isnan(found), found.view(np.uint32) == expected.view(np.uint32)).all()
        )


calibration = functools.cache(Calibration)
