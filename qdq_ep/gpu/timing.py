"""GPU time of each dispatch of a plan."""

import math
import time

import numpy as np
import wgpu

from .commands import grid
from .device import READBACK, Device, gpu_faults
from .runner import Piece, Runner, Staged

_PASSES_PER_QUERY_SET = 2048  # WebGPU allows 4096 queries in a set
_TICK_SECONDS = 0.008  # of work, beside which a round trip is short
_BURST_SECONDS = 0.03
_STEADY_SECONDS = 0.4  # with no gain


def _record(
    encoder: wgpu.GPUCommandEncoder, staged: Staged, piece: Piece, index: int, repeats: int, **how: object
) -> None:
    compute = encoder.begin_compute_pass(**how)  # type: ignore[arg-type]
    compute.set_pipeline(staged.pipelines[index].handle)
    compute.set_bind_group(0, staged.groups[index])
    for _ in range(repeats):
        compute.dispatch_workgroups(*grid(piece.plan.workgroups[index]))
    compute.end()


def _ticks(device: Device, staged: Staged, piece: Piece, indices: range, repeats: int) -> tuple[np.ndarray, float]:
    """The ticks of each dispatch with its repeats, and the seconds of them all by the host's clock."""
    queries = device.handle.create_query_set(type="timestamp", count=2 * len(indices))
    resolved = device.buffer(16 * len(indices), wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
    readback = device.buffer(resolved.size, READBACK)
    encoder = device.handle.create_command_encoder()
    for position, index in enumerate(indices):
        writes = {"beginning_of_pass_write_index": 2 * position, "end_of_pass_write_index": 2 * position + 1}
        _record(encoder, staged, piece, index, repeats, timestamp_writes={"query_set": queries, **writes})
    encoder.resolve_query_set(queries, 0, 2 * len(indices), resolved, 0)
    encoder.copy_buffer_to_buffer(resolved, 0, readback, 0, resolved.size)
    commands, start = encoder.finish(), time.perf_counter()
    device.queue.submit([commands])
    readback.map_sync(wgpu.MapMode.READ)
    seconds, stamps = time.perf_counter() - start, np.frombuffer(readback.read_mapped(), np.int64)
    return (stamps[1::2] - stamps[::2]).clip(0), seconds


def _by_host_clock(device: Device, staged: Staged, piece: Piece, index: int, repeats: int) -> float:
    encoder = device.handle.create_command_encoder()
    _record(encoder, staged, piece, index, repeats)
    commands = encoder.finish()
    start = time.perf_counter()
    device.queue.submit([commands])
    device.queue.on_submitted_work_done_sync()
    return (time.perf_counter() - start) / repeats


def _sample(device: Device, staged: Staged, piece: Piece, tick: float | None, repeats: int) -> list[float]:
    indices = range(len(piece.plan.workgroups))
    if tick is None:
        return [_by_host_clock(device, staged, piece, index, repeats) for index in indices]
    sets = (indices[start : start + _PASSES_PER_QUERY_SET] for start in indices[::_PASSES_PER_QUERY_SET])
    return [float(n) * tick / repeats for part in sets for n in _ticks(device, staged, piece, part, repeats)[0]]


def measure_tick(runner: Runner, piece: Piece) -> float | None:
    """Seconds in a unit of the timestamps, by the host's clock; None if they do not count the time of this dispatch.

    WebGPU says nanoseconds, but wgpu passes on the GPU's own ticks, and Metal may leave them all zero.
    """
    device = runner.device
    with device.exclusive, gpu_faults():
        staged = runner.stage(piece)
        device.wait()
        once = min(_by_host_clock(device, staged, piece, 0, 1) for _ in range(2))
        samples = [_ticks(device, staged, piece, range(1), math.ceil(_TICK_SECONDS / once)) for _ in range(3)]
    # The host's time includes the way there and back, so the least quotient is the best.
    tick = min(seconds / ticks[0] if ticks[0] else math.inf for ticks, seconds in samples)
    if not 1e-10 < tick < 1e-6:
        return None
    return 1e-9 if 0.95e-9 < tick < 1.5e-9 else float(tick)


def time_dispatches(runner: Runner, piece: Piece, tick: float | None, samples: int) -> np.ndarray:
    """Seconds, as [sample][dispatch]. Each sample runs the plan in order.

    Without a `tick` the host's clock is used, and each figure includes a round trip.
    """
    device = runner.device
    seconds = np.zeros((samples, len(piece.plan.workgroups)))
    with device.exclusive, gpu_faults():
        for sample in seconds:
            staged = runner.stage(piece)
            device.wait()
            sample[:] = _sample(device, staged, piece, tick, 1)
    return seconds


def time_sustained(runner: Runner, piece: Piece, tick: float | None) -> np.ndarray:
    """The best seconds of each dispatch under steady load. An idle GPU lowers its clock, and is slow to raise it."""
    device = runner.device
    with device.exclusive, gpu_faults():
        staged = runner.stage(piece)
        device.wait()
        best = np.array(_sample(device, staged, piece, tick, 1))
        repeats = int(np.clip(_BURST_SECONDS / max(best.sum(), 1e-6), 1, 1000))
        end = time.perf_counter() + _STEADY_SECONDS
        while time.perf_counter() < end:
            sample = _sample(device, staged, piece, tick, repeats)
            if sum(sample) < 0.97 * best.sum():
                end = time.perf_counter() + _STEADY_SECONDS
            best = np.minimum(best, sample)
    return best
