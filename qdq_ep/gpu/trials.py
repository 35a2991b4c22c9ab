"""A plan's kernels in other configurations, each on the very inputs that a run gives it."""

import time

import numpy as np

from .. import dtypes
from ..compiler.kernel import Dispatch
from .commands import Launch, Recording
from .device import padded
from .runner import Piece, Runner
from .timing import time_launches

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 64
_ROUNDS_A_SUBMIT = 8
_HOST_CLOCK_REPEATS = 16
_ROUNDINGS = {4: 1e-4, 2: 2**-6, 1: 2**-2}  # of the largest result, by the size of a float


def _agree(dispatch: Dispatch, found: np.ndarray, expected: np.ndarray) -> bool:
    """Bit for bit, but that float sums in another order may round otherwise, and so quantize otherwise."""
    if np.array_equal(found, expected):
        return True
    if not dispatch.kernel.spec.sums_floats:
        return False
    assert dispatch.kernel.destination
    dtype = dispatch.kernel.destination.dtype
    count = 8 * found.size // dtypes.storage_bits(dtype)
    with np.errstate(all="ignore"):
        ours, theirs = (dtypes.from_storage(data, dtype, count).astype(np.float64) for data in (found, expected))
        largest = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
        tolerance = largest * _ROUNDINGS[dtype.numpy().itemsize] if dtypes.is_float(dtype) else 1
        return np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


class Trials:
    """It steps through the plan, so kernels must be asked for in order. The runner may do nothing else meanwhile."""

    def __init__(self, runner: Runner, piece: Piece) -> None:
        self._runner, self._device, self._plan = runner, runner.device, piece.plan
        with self._device.in_use():
            self._launches, self._done = runner.stage(piece), 0

    def _submit(self, launches: list[Launch]) -> None:
        self._device.queue.submit([Recording(launches).encode(self._device.handle).finish()])

    def _reach(self, index: int, candidates: list[Dispatch]) -> list[Launch]:
        """Runs the kernels before it. A kernel never writes to what it reads, so it can be repeated."""
        assert index >= self._done
        compiling = self._device.compile(candidates)
        self._submit(self._launches[self._done : index])
        self._done, group = index, self._launches[index].group
        counts = (self._plan.using(index, dispatch).workgroups[index] for dispatch in candidates)
        return [Launch(wait().handle, group, count) for wait, count in zip(compiling, counts)]

    def check(self, index: int, candidates: list[Dispatch]) -> list[bool]:
        """Whether each gives what the first does."""
        device, destination = self._device, candidates[0].kernel.destination
        assert destination and destination.buffer
        memory = self._runner.memory.find(self._plan.program, destination.buffer, {})
        nbytes = padded(self._plan.size(destination.buffer.nbytes))

        def result(launch: Launch) -> np.ndarray:
            encoder = device.handle.create_command_encoder()
            encoder.clear_buffer(memory, 0, nbytes)  # so that no earlier result can stand in for this one
            device.queue.submit([encoder.finish()])
            self._submit([launch])
            return device.read(memory, nbytes)

        with device.in_use():
            first, *others = self._reach(index, candidates)
            before, expected = device.read(memory, nbytes), result(first)  # other kernels may have written parts of it
            verdicts = [True, *(_agree(candidates[0], result(launch), expected) for launch in others)]
            device.write(memory, before)
        return verdicts

    def time(self, index: int, candidates: list[Dispatch], tick: float | None, seconds: float) -> list[float]:
        """Their medians, from about `seconds` of taking turns: so all meet the same clock, and cold code."""
        with self._device.in_use():
            launches = self._reach(index, candidates)
            turns, repeats = (_ROUNDS_A_SUBMIT, 1) if tick else (1, _HOST_CLOCK_REPEATS)
            rounds = [time_launches(self._device, launches, tick)]
            turns = max(1, min(turns, int(seconds / max(sum(rounds[0]), 1e-9))))
            end = time.perf_counter() + seconds
            while len(rounds) < _LEAST_ROUNDS or (time.perf_counter() < end and len(rounds) < _MOST_ROUNDS):
                times = time_launches(self._device, launches * turns, tick, repeats)
                rounds += np.reshape(times, (turns, -1)).tolist()
        return np.median(rounds[1:], axis=0).tolist()
