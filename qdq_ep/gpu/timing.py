"""GPU time of each dispatch of a plan."""

import math
import time

import numpy as np
import wgpu

from .commands import Launch, grid
from .device import READBACK, Device
from .runner import Piece, Runner

_PASSES_PER_QUERY_SET = 2048  # WebGPU allows 4096 queries in a set
_TICK_SECONDS = 0.008  # of work, beside which a round trip is short
_BURST_SECONDS = 0.03
_STEADY_SECONDS = 0.4  # with no gain


def _record(encoder: wgpu.GPUCommandEncoder, launch: Launch, repeats: int, **how: object) -> None:
    compute = encoder.begin_compute_pass(**how)  # type: ignore[arg-type]
    compute.set_pipeline(launch.pipeline)
    compute.set_bind_group(0, launch.group)
    for _ in range(repeats):
        compute.dispatch_workgroups(*grid(launch.workgroups))
    compute.end()


def _ticks(device: Device, launches: list[Launch], repeats: int) -> tuple[np.ndarray, float]:
    """The ticks of each launch with its repeats, and the seconds of them all by the host's clock."""
    queries = device.handle.create_query_set(type="timestamp", count=2 * len(launches))
    resolved = device.buffer(16 * len(launches), wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
    readback = device.buffer(resolved.size, READBACK)
    encoder = device.handle.create_command_encoder()
    for position, launch in enumerate(launches):
        writes = {"beginning_of_pass_write_index": 2 * position, "end_of_pass_write_index": 2 * position + 1}
        _record(encoder, launch, repeats, timestamp_writes={"query_set": queries, **writes})
    encoder.resolve_query_set(queries, 0, 2 * len(launches), resolved, 0)
    encoder.copy_buffer_to_buffer(resolved, 0, readback, 0, resolved.size)
    commands, start = encoder.finish(), time.perf_counter()
    device.queue.submit([commands])
    readback.map_sync(wgpu.MapMode.READ)
    seconds, stamps = time.perf_counter() - start, np.frombuffer(readback.read_mapped(), np.int64)
    return (stamps[1::2] - stamps[::2]).clip(0), seconds


def _by_host_clock(device: Device, launch: Launch, repeats: int) -> float:
    encoder = device.handle.create_command_encoder()
    _record(encoder, launch, repeats)
    commands = encoder.finish()
    start = time.perf_counter()
    device.queue.submit([commands])
    device.queue.on_submitted_work_done_sync()
    return (time.perf_counter() - start) / repeats


def time_launches(device: Device, launches: list[Launch], tick: float | None, repeats: int = 1) -> list[float]:
    """The seconds of each. Without a `tick` the host's clock is used, and the repeats share a round trip."""
    if tick is None:
        return [_by_host_clock(device, launch, repeats) for launch in launches]
    sets = (launches[start : start + _PASSES_PER_QUERY_SET] for start in range(0, len(launches), _PASSES_PER_QUERY_SET))
    return [float(n) * tick / repeats for part in sets for n in _ticks(device, part, repeats)[0]]


def measure_tick(runner: Runner, piece: Piece) -> float | None:
    """Seconds in a unit of the timestamps, by the host's clock; None if they do not count the time of this dispatch.

    WebGPU says nanoseconds, but wgpu passes on the GPU's own ticks, and Metal may leave them all zero.
    """
    device = runner.device
    with device.in_use():
        launches = runner.stage(piece)
        device.wait()
        once = min(_by_host_clock(device, launches[0], 1) for _ in range(2))
        samples = [_ticks(device, launches[:1], math.ceil(_TICK_SECONDS / once)) for _ in range(3)]
    # The host's time includes the way there and back, so the least quotient is the best.
    tick = min(seconds / ticks[0] if ticks[0] else math.inf for ticks, seconds in samples)
    if not 1e-10 < tick < 1e-6:
        return None
    return 1e-9 if 0.95e-9 < tick < 1.5e-9 else float(tick)


def time_dispatches(runner: Runner, piece: Piece, tick: float | None, samples: int) -> np.ndarray:
    """Seconds, as [sample][dispatch]. Each sample runs the plan in order."""
    device = runner.device
    seconds = np.zeros((samples, len(piece.plan.workgroups)))
    with device.in_use():
        for sample in seconds:
            launches = runner.stage(piece)
            device.wait()
            sample[:] = time_launches(device, launches, tick)
    return seconds


def time_sustained(runner: Runner, piece: Piece, tick: float | None) -> np.ndarray:
    """The best seconds of each dispatch under steady load. An idle GPU lowers its clock, and is slow to raise it."""
    device = runner.device
    with device.in_use():
        launches = runner.stage(piece)
        device.wait()
        best = np.array(time_launches(device, launches, tick))
        repeats = int(np.clip(_BURST_SECONDS / max(best.sum(), 1e-6), 1, 1000))
        end = time.perf_counter() + _STEADY_SECONDS
        while time.perf_counter() < end:
            sample = time_launches(device, launches, tick, repeats)
            if sum(sample) < 0.97 * best.sum():
                end = time.perf_counter() + _STEADY_SECONDS
            best = np.minimum(best, sample)
    return best
