"""A program's dispatches and readback, encoded with room for similar shapes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import wgpu

from ..compiler import layout
from ..compiler.program import Plan
from .device import Device, padded

STATUS_BYTES = 16  # they lead the readback

_MOST_WORKGROUPS = 65535  # in one dimension
_LONG_WORKGROUPS = 400  # in the average dispatch
_MOST_WASTE = 3  # how many times a plan's own extents may serve it, beyond the following, which cost next to nothing
_FREE_WORKGROUPS = 1000
_FREE_BYTES = 512 << 10


class Extents(NamedTuple):
    """How much a command buffer launches, and copies in and out. Kernels ignore spare workgroups."""

    workgroups: list[int]
    input_bytes: list[int]
    output_bytes: list[int]

    @classmethod
    def of(cls, plan: Plan, input_bytes: Iterable[int], copied: Iterable[str]) -> Extents:
        outputs = ((plan.program.outputs[name].dtype, plan.output_shapes[name]) for name in copied)
        output_bytes = [padded(int(layout.nbytes(dtype, prod(shape)))) for dtype, shape in outputs]
        return cls(plan.workgroups, list(map(padded, input_bytes)), output_bytes)

    def widened(self, needed: Extents) -> Extents:
        """Extents that serve both, unless they would waste too much on `needed`. What has grown may grow on."""
        workgroups = [
            own if own >= other else other + other // 4 for own, other in zip(self.workgroups, needed.workgroups)
        ]
        wider = Extents(workgroups, *(list(map(max, own, other)) for own, other in zip(self[1:], needed[1:])))
        allowances = _FREE_WORKGROUPS, _FREE_BYTES, _FREE_BYTES
        limits = (_MOST_WASTE * sum(own) + free * len(own) for own, free in zip(needed, allowances))
        return wider if all(sum(wide) <= limit for wide, limit in zip(wider, limits)) else needed


def grid(workgroups: int) -> tuple[int, int]:
    height = max(1, -(-workgroups // _MOST_WORKGROUPS))
    return -(-workgroups // height), height


class Launch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    group: wgpu.GPUBindGroup
    workgroups: int


class Copy(NamedTuple):
    source: wgpu.GPUBuffer
    source_offset: int
    destination: wgpu.GPUBuffer
    destination_offset: int
    size: int


class Clear(NamedTuple):
    buffer: wgpu.GPUBuffer
    offset: int
    size: int


class Recording:
    """Everything that one command buffer does. A command buffer runs only once, so it is encoded for every run."""

    def __init__(
        self, launches: Sequence[Launch], before: Sequence[Copy] = (), after: Sequence[Copy] = (),
        clears: Sequence[Clear] = (),
    ) -> None:  # fmt: skip
        self._dispatches = [
            (None if last and pipeline is last.pipeline else pipeline, group, *grid(workgroups))
            for (pipeline, group, workgroups), last in zip(launches, [None, *launches])
        ]
        self._before, self._after, self._clears = before, after, clears

    def encode(self, device: wgpu.GPUDevice) -> wgpu.GPUCommandEncoder:
        encoder = device.create_command_encoder()
        for copy in self._before:
            encoder.copy_buffer_to_buffer(*copy)
        compute = encoder.begin_compute_pass()
        set_pipeline, set_bind_group, dispatch = (
            compute.set_pipeline,
            compute.set_bind_group,
            compute.dispatch_workgroups,
        )
        for pipeline, group, width, height in self._dispatches:
            if pipeline:
                set_pipeline(pipeline)
            set_bind_group(0, group)
            dispatch(width, height)
        compute.end()
        for copy in self._after:
            encoder.copy_buffer_to_buffer(*copy)
        for clear in self._clears:
            encoder.clear_buffer(*clear)
        return encoder


def _part_ends(launches: Sequence[Launch]) -> Iterator[int]:
    """Where submitting takes the time, the GPU works on each part while the next and longer one is submitted.

    A part costs the host as much as ten dispatches, so a short run, which waits for the host, has few.
    """
    is_long = sum(launch.workgroups for launch in launches) > _LONG_WORKGROUPS * len(launches)
    end = 3 if is_long else 16
    while 3 * end <= len(launches):
        yield end
        end *= 5


class Commands:
    """What is submitted for one piece of a run, with its next run prepared as far as the implementation allows."""

    def __init__(
        self,
        device: Device,
        launches: list[Launch],
        before: list[Copy],
        after: list[Copy],
        clears: list[Clear],
    ) -> None:
        self._handle, self._finishes_ahead = device.handle, device.implementation.records_on_submit
        ends = [0, *(_part_ends(launches) if self._finishes_ahead else ()), len(launches)]
        *heads, last = (launches[start:stop] for start, stop in itertools.pairwise(ends))
        self._recordings = [Recording(head, () if index else before) for index, head in enumerate(heads)]
        self._recordings.append(Recording(last, () if heads else before, after, clears))
        self._ahead: Callable[[], list[wgpu.GPUCommandBuffer]] | None = None

    @property
    def is_prepared(self) -> bool:
        return self._ahead is not None

    def prepare(self) -> None:
        encoders = [recording.encode(self._handle) for recording in self._recordings]
        if self._finishes_ahead:
            self._ahead = [encoder.finish() for encoder in encoders].copy
        else:
            self._ahead = lambda: [encoder.finish() for encoder in encoders]

    def take(self) -> Callable[[], list[wgpu.GPUCommandBuffer]]:
        """A function that gives the command buffers of one run."""
        if not self._ahead:
            self.prepare()
        ahead, self._ahead = self._ahead, None
        assert ahead
        return ahead
