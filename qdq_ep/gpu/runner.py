"""Runs the plans of one island: one upload, one submit and one readback for each piece of a run."""

import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import wgpu

from .. import dtypes
from ..errors import Declined
from ..lower import layout
from ..lower.program import Plan, Program
from ..lower.tensor import Buffer
from .device import READBACK, UNIFORM, Device, Pipeline, gpu_faults, padded
from .resident import GpuArray, abandon

_MOST_WORKGROUPS = 65535  # in one dimension
_GROWTH = 1.25  # a slot that must grow takes some room for the next, slightly larger, shape
_STATUS_BYTES = 16
_PREPARED = 8


class Piece(NamedTuple):
    plan: Plan
    inputs: Mapping[str, Any]


@dataclass
class Loaded:
    """A program's share of the device."""

    pipelines: list[Pipeline]
    uniforms: wgpu.GPUBuffer
    written: np.ndarray | None = None  # what `uniforms` holds
    groups: list[wgpu.GPUBindGroup] = field(default_factory=list)


def grid(workgroups: int) -> tuple[int, int]:
    height = max(1, -(-workgroups // _MOST_WORKGROUPS))
    return -(-workgroups // height), height


def _regions(plan: Plan, resident: bool) -> dict[str, tuple[int, int]]:
    """Where each output lies in the readback buffer, after the status word."""
    regions, offset = {}, _STATUS_BYTES
    for name, output in () if resident else plan.program.outputs.items():
        size = int(layout.nbytes(output.dtype, prod(plan.output_shapes[name])))
        regions[name] = (offset, padded(size))
        offset += padded(size)
    return regions


class Runner:
    """Not thread-safe: its owner runs one plan at a time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._constants: weakref.WeakKeyDictionary[Buffer, wgpu.GPUBuffer] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakKeyDictionary[Program, Loaded] = weakref.WeakKeyDictionary()
        self._slots: list[wgpu.GPUBuffer] = []
        self._readbacks: dict[int, wgpu.GPUBuffer] = {}
        self._status: wgpu.GPUBuffer | None = None
        self._prepared: OrderedDict[tuple[Plan, int], wgpu.GPUCommandBuffer] = OrderedDict()
        self._previous: list[Plan] = []

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size for buffer in self._constants.values())

    @property
    def activation_bytes(self) -> int:
        return sum(buffer.size for buffer in self._slots)

    def trim(self) -> None:
        """Free everything but the weights."""
        self._slots, self._readbacks, self._status, self._previous = [], {}, None, []
        self._forget_bindings()

    def _forget_bindings(self) -> None:
        self._prepared.clear()
        for loaded in self._loaded.values():
            loaded.groups = []

    def _load(self, program: Program) -> Loaded:
        if program not in self._loaded:
            for constant in program.constants:
                if constant not in self._constants:
                    assert constant.data is not None
                    data = dtypes.to_storage(constant.data)
                    buffer = self.device.buffer(data.size)
                    self.device.write(buffer, data)
                    self._constants[constant] = buffer
            uniforms = self.device.buffer(program.uniform_offsets[-1], UNIFORM)
            self._loaded[program] = Loaded(self.device.pipelines(program.dispatches), uniforms)
        return self._loaded[program]

    def _reserve(self, plan: Plan) -> None:
        for slot, size in enumerate(plan.slot_bytes):
            if slot == len(self._slots):
                self._slots.append(self.device.buffer(size))
            elif self._slots[slot].size < size:
                roomy = min(int(self._slots[slot].size * _GROWTH), self.device.limits.binding_bytes)
                self._forget_bindings()
                self._slots[slot] = self.device.buffer(max(size, roomy))
        if plan.program.status and not self._status:
            self._status = self.device.buffer(_STATUS_BYTES)

    def _memory(self, program: Program, buffer: Buffer) -> wgpu.GPUBuffer:
        if buffer is program.status:
            assert self._status
            return self._status
        return self._constants[buffer] if buffer.data is not None else self._slots[program.slots[buffer]]

    def _bind(self, program: Program, loaded: Loaded) -> None:
        """Whole buffers are bound, so that a new shape needs only new uniforms and grids."""
        groups = []
        offsets = program.uniform_offsets
        for dispatch, pipeline, start, stop in zip(program.dispatches, loaded.pipelines, offsets, offsets[1:]):
            resources = [{"buffer": loaded.uniforms, "offset": start, "size": stop - start}]
            for binding in dispatch.bindings:
                memory = self._memory(program, binding.buffer)
                offset, size = binding.window or (0, min(memory.size, self.device.limits.binding_bytes))
                resources.append({"buffer": memory, "offset": offset, "size": size})
            entries = [{"binding": index, "resource": resource} for index, resource in enumerate(resources)]
            groups.append(self.device.handle.create_bind_group(layout=pipeline.layout, entries=entries))
        loaded.groups = groups

    def stage(self, piece: Piece) -> Loaded:
        """Put everything that a plan reads on the device."""
        plan, device = piece.plan, self.device
        loaded = self._load(plan.program)
        self._reserve(plan)
        if not loaded.groups:
            self._bind(plan.program, loaded)
        if loaded.written is not plan.uniforms:
            device.write(loaded.uniforms, plan.uniforms.view(np.uint8))
            loaded.written = plan.uniforms
        for name, buffer in plan.program.inputs.items():
            value, memory = piece.inputs[name], self._memory(plan.program, buffer)
            if isinstance(value, GpuArray) and value.device is device:
                value.copy_to(memory)
            else:
                device.write(memory, dtypes.to_storage(np.asarray(value)))
        return loaded

    def _encode(self, plan: Plan, index: int, resident: bool = False) -> wgpu.GPUCommandBuffer:
        program, loaded = plan.program, self._loaded[plan.program]
        encoder = self.device.handle.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, group, workgroups in zip(loaded.pipelines, loaded.groups, plan.workgroups):
            compute.set_pipeline(pipeline.handle)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*grid(workgroups))
        compute.end()
        regions = _regions(plan, resident)
        size = _STATUS_BYTES + sum(size for _, size in regions.values())
        if index not in self._readbacks or self._readbacks[index].size < size:
            self._prepared.clear()
            roomy = int(self._readbacks[index].size * _GROWTH) if index in self._readbacks else 0
            self._readbacks[index] = self.device.buffer(
                max(size, min(roomy, self.device.limits.buffer_bytes)), READBACK
            )
        for name, region in regions.items():
            encoder.copy_buffer_to_buffer(
                self._memory(program, program.outputs[name].buffer), 0, self._readbacks[index], *region
            )
        if program.status:
            encoder.copy_buffer_to_buffer(self._status, 0, self._readbacks[index], 0, _STATUS_BYTES)
            encoder.clear_buffer(self._status)
        return encoder.finish()

    def run(self, pieces: Sequence[Piece], resident: bool = False) -> dict[str, Any]:
        """Outputs of several pieces are joined along their first axis. `resident` leaves them on the device."""
        waiting = None
        try:
            with self.device.exclusive, gpu_faults():
                for index, piece in enumerate(pieces):
                    self.stage(piece)
                    ready = None if resident else self._prepared.pop((piece.plan, index), None)
                    self.device.queue.submit([ready or self._encode(piece.plan, index, resident)])
                plans = [piece.plan for piece in pieces]
                results = self._keep(plans[0]) if resident else self._allocate_results(plans)
                if resident and not plans[0].program.status:
                    return results
                done = dict.fromkeys(results, 0)
                for index, plan in enumerate(plans):
                    waiting = self._readbacks[index].map_async(wgpu.MapMode.READ)
                    if index == 0 and not resident:
                        self._prepare(plans)
                    waiting.sync_wait()
                    self._collect(plan, self._readbacks[index], results, done, resident)
                return results
        except Declined:
            raise
        except BaseException:
            # An interrupted run may leave a buffer mapped, which the next submit would abort on.
            abandon(waiting)
            self.trim()
            raise

    def _prepare(self, plans: list[Plan]) -> None:
        """While the GPU works, encode the next run, if the shapes seem to repeat."""
        if plans == self._previous or not self._previous:
            for index, plan in enumerate(plans):
                if self._loaded[plan.program].groups:
                    self._prepared[plan, index] = self._encode(plan, index)
            while len(self._prepared) > max(_PREPARED, len(plans)):
                self._prepared.popitem(last=False)
        self._previous = plans

    def _keep(self, plan: Plan) -> dict[str, Any]:
        return {
            name: GpuArray.copy_of(
                self.device, self._memory(plan.program, output.buffer), output.dtype, plan.output_shapes[name]
            )
            for name, output in plan.program.outputs.items()
        }

    @staticmethod
    def _allocate_results(plans: list[Plan]) -> dict[str, Any]:
        results = {}
        for name, output in plans[0].program.outputs.items():
            shape = plans[0].output_shapes[name]
            if len(plans) > 1:
                shape = (sum(plan.output_shapes[name][0] for plan in plans), *shape[1:])
            results[name] = np.empty(shape, output.dtype.numpy())
        return results

    def _collect(
        self, plan: Plan, readback: wgpu.GPUBuffer, results: dict[str, Any], done: dict[str, int], resident: bool
    ) -> None:
        data = np.frombuffer(readback.read_mapped(copy=False), np.uint8)
        gave_up = plan.program.status and data[0]
        for name, (offset, size) in _regions(plan, resident).items():
            count = prod(plan.output_shapes[name])
            values = dtypes.from_storage(data[offset : offset + size], plan.program.outputs[name].dtype, count)
            self.device.copy(results[name].reshape(-1)[done[name] : done[name] + count], values)
            done[name] += count
        readback.unmap()
        if gave_up:
            raise Declined("an index is out of range, or an int64 result does not fit the 32-bit integers of WGSL")
