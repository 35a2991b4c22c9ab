"""A program's dispatches and readback, encoded with room for similar shapes."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import wgpu

from ..compiler import layout
from ..compiler.program import Plan
from .device import Pipeline, padded

STATUS_BYTES = 16  # they lead the readback

_MOST_WORKGROUPS = 65535  # in one dimension
_MOST_WASTE = 3  # how many times a plan's own extents may serve it, beyond the following, which cost next to nothing
_FREE_WORKGROUPS = 1000
_FREE_BYTES = 512 << 10


class Extents(NamedTuple):
    """How much a command buffer launches and copies out. Kernels ignore spare workgroups."""

    workgroups: list[int]
    output_bytes: list[int]

    @classmethod
    def of(cls, plan: Plan, copied: Iterable[str]) -> "Extents":
        outputs = ((plan.program.outputs[name].dtype, plan.output_shapes[name]) for name in copied)
        return cls(plan.workgroups, [padded(int(layout.nbytes(dtype, prod(shape)))) for dtype, shape in outputs])

    def widened(self, needed: "Extents") -> "Extents":
        """Extents that serve both, unless they would waste too much on `needed`. What has grown may grow on."""
        workgroups = [
            own if own >= other else other + other // 4 for own, other in zip(self.workgroups, needed.workgroups)
        ]
        wider = Extents(workgroups, list(map(max, self.output_bytes, needed.output_bytes)))
        limits = (
            _MOST_WASTE * sum(own) + free * len(own) for own, free in zip(needed, (_FREE_WORKGROUPS, _FREE_BYTES))
        )
        return wider if all(sum(wide) <= limit for wide, limit in zip(wider, limits)) else needed


def grid(workgroups: int) -> tuple[int, int]:
    height = max(1, -(-workgroups // _MOST_WORKGROUPS))
    return -(-workgroups // height), height


class Copy(NamedTuple):
    source: wgpu.GPUBuffer
    destination: wgpu.GPUBuffer
    offset: int  # in the destination
    size: int


class Recording:
    """Everything that one command buffer does. A command buffer runs only once, so it is encoded for every run."""

    def __init__(
        self, workgroups: list[int], pipelines: list[Pipeline], groups: list[wgpu.GPUBindGroup], copies: list[Copy],
        cleared: wgpu.GPUBuffer | None,
    ) -> None:  # fmt: skip
        handles = [pipeline.handle for pipeline in pipelines]
        changes = [handle if handle is not before else None for handle, before in zip(handles, [None, *handles])]
        self._dispatches = [(change, group, *grid(count)) for change, group, count in zip(changes, groups, workgroups)]
        self._copies, self._cleared = copies, cleared

    def encode(self, device: wgpu.GPUDevice) -> wgpu.GPUCommandEncoder:
        encoder = device.create_command_encoder()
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
        for source, destination, offset, size in self._copies:
            encoder.copy_buffer_to_buffer(source, 0, destination, offset, size)
        if self._cleared:
            encoder.clear_buffer(self._cleared)
        return encoder
