"""GPU time of each dispatch of a plan."""

import time

import numpy as np
import wgpu

from .commands import grid
from .device import READBACK, Device, gpu_faults
from .runner import Loaded, Piece, Runner

_PASSES_PER_QUERY_SET = 2048  # WebGPU allows 4096 queries in a set
_BURST_SECONDS = 0.03
_STEADY_SECONDS = 0.4  # with no gain


def wait(device: Device) -> None:
    """Until everything queued so far has finished."""
    device.queue.submit([])
    device.queue.on_submitted_work_done_sync()


def _record(
    encoder: wgpu.GPUCommandEncoder, loaded: Loaded, piece: Piece, index: int, repeats: int, **how: object
) -> None:
    compute = encoder.begin_compute_pass(**how)  # type: ignore[arg-type]
    compute.set_pipeline(loaded.pipelines[index].handle)
    compute.set_bind_group(0, loaded.groups[index])
    for _ in range(repeats):
        compute.dispatch_workgroups(*grid(piece.plan.workgroups[index]))
    compute.end()


def _by_timestamps(device: Device, loaded: Loaded, piece: Piece, indices: range, repeats: int) -> list[float]:
    queries = device.handle.create_query_set(type="timestamp", count=2 * len(indices))
    resolved = device.buffer(16 * len(indices), wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
    readback = device.buffer(resolved.size, READBACK)
    encoder = device.handle.create_command_encoder()
    for position, index in enumerate(indices):
        writes = {"beginning_of_pass_write_index": 2 * position, "end_of_pass_write_index": 2 * position + 1}
        _record(encoder, loaded, piece, index, repeats, timestamp_writes={"query_set": queries, **writes})
    encoder.resolve_query_set(queries, 0, 2 * len(indices), resolved, 0)
    encoder.copy_buffer_to_buffer(resolved, 0, readback, 0, resolved.size)
    device.queue.submit([encoder.finish()])
    readback.map_sync(wgpu.MapMode.READ)
    stamps = np.frombuffer(readback.read_mapped(), np.int64)
    return ((stamps[1::2] - stamps[::2]).clip(0) * 1e-9 / repeats).tolist()


def _by_host_clock(device: Device, loaded: Loaded, piece: Piece, index: int, repeats: int) -> float:
    encoder = device.handle.create_command_encoder()
    _record(encoder, loaded, piece, index, repeats)
    commands = encoder.finish()
    start = time.perf_counter()
    device.queue.submit([commands])
    device.queue.on_submitted_work_done_sync()
    return (time.perf_counter() - start) / repeats


def _sample(device: Device, loaded: Loaded, piece: Piece, repeats: int) -> list[float]:
    indices = range(len(piece.plan.workgroups))
    if not device.has_timestamps:
        return [_by_host_clock(device, loaded, piece, index, repeats) for index in indices]
    sets = (indices[start : start + _PASSES_PER_QUERY_SET] for start in indices[::_PASSES_PER_QUERY_SET])
    return [seconds for part in sets for seconds in _by_timestamps(device, loaded, piece, part, repeats)]


def time_dispatches(runner: Runner, piece: Piece, samples: int, repeats: int = 1) -> np.ndarray:
    """Seconds, as [sample][dispatch]. Each sample runs the plan in order, and each dispatch `repeats` times over.

    Without timestamp queries the host's clock is used, and each figure includes a round trip.
    """
    device = runner.device
    seconds = np.zeros((samples, len(piece.plan.workgroups)))
    with device.exclusive, gpu_faults():
        for sample in seconds:
            loaded = runner.stage(piece)
            wait(device)
            sample[:] = _sample(device, loaded, piece, repeats)
    return seconds


def time_sustained(runner: Runner, piece: Piece) -> np.ndarray:
    """The best seconds of each dispatch under steady load. An idle GPU lowers its clock, and is slow to raise it."""
    device = runner.device
    with device.exclusive, gpu_faults():
        loaded = runner.stage(piece)
        wait(device)
        best = np.array(_sample(device, loaded, piece, 1))
        repeats = int(np.clip(_BURST_SECONDS / max(best.sum(), 1e-6), 1, 1000))
        end = time.perf_counter() + _STEADY_SECONDS
        while time.perf_counter() < end:
            sample = _sample(device, loaded, piece, repeats)
            if sum(sample) < 0.97 * best.sum():
                end = time.perf_counter() + _STEADY_SECONDS
            best = np.minimum(best, sample)
    return best
