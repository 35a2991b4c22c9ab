"""Runs the plans of one island: one upload, one submit and one readback for each piece of a run."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import wgpu

from .. import dtypes
from ..compiler.program import Plan, Program
from ..compiler.tensor import Buffer
from ..errors import Declined
from .checking import assert_no_strays
from .commands import STATUS_BYTES, Extents, Recording
from .device import READBACK, UNIFORM, Device, Pipeline, gpu_faults, padded
from .resident import GpuArray, abandon

_GROWTH = 1.25  # a buffer that must grow takes some room for the next, slightly larger, shape
_MOST_STAGED = 64 << 20  # bytes of weights; wgpu keeps a copy of what is written until the queue has run
_LONG_UPLOAD = 2 << 20  # bytes; from here on, it is worth finishing the commands on another thread meanwhile


class Piece(NamedTuple):
    plan: Plan
    inputs: Mapping[str, Any]


@dataclass
class Prepared:
    """The commands for one piece of a run."""

    uniforms: np.ndarray  # stands for the latest plan that they served, which would keep its program alive
    recording: Recording
    encoder: wgpu.GPUCommandEncoder | None = None  # holds the next run


@dataclass
class Loaded:
    """A program's share of the device."""

    pipelines: list[Pipeline]
    uniforms: wgpu.GPUBuffer
    written: np.ndarray | None = None  # what `uniforms` holds
    groups: list[wgpu.GPUBindGroup] = field(default_factory=list)
    pieces: dict[int, Prepared] = field(default_factory=dict)


class Runner:
    """Not thread-safe: its owner runs one plan at a time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._constants: weakref.WeakKeyDictionary[Buffer, wgpu.GPUBuffer] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakKeyDictionary[Program, Loaded] = weakref.WeakKeyDictionary()
        self._slots: list[wgpu.GPUBuffer] = []
        self._readbacks: dict[int, wgpu.GPUBuffer] = {}
        self._status: wgpu.GPUBuffer | None = None
        self._strays = device.buffer(4) if device.checks_bounds else None

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size for buffer in self._constants.values())

    @property
    def activation_bytes(self) -> int:
        return sum(buffer.size for buffer in self._slots)

    def trim(self) -> None:
        """Free everything but the weights."""
        self._slots, self._readbacks, self._status = [], {}, None
        self._forget_bindings()

    def _forget_bindings(self) -> None:
        for loaded in self._loaded.values():
            loaded.groups, loaded.pieces = [], {}

    def _upload_constants(self, constants: list[Buffer]) -> None:
        staged = 0
        for constant in constants:
            assert constant.read
            data = dtypes.to_storage(constant.read())
            buffer = self.device.buffer(data.size)
            self.device.write(buffer, data)
            self._constants[constant] = buffer
            staged += data.size
            if staged > _MOST_STAGED:
                self.device.wait()
                staged = 0

    def _load(self, program: Program) -> Loaded:
        if program not in self._loaded:
            compiling = self.device.compile(program.dispatches)
            self._upload_constants([constant for constant in program.constants if constant not in self._constants])
            uniforms = self.device.buffer(program.uniform_offsets[-1], UNIFORM)
            self._loaded[program] = Loaded([pipeline() for pipeline in compiling], uniforms)
        return self._loaded[program]

    def _grown(self, buffer: wgpu.GPUBuffer, size: int) -> int:
        return max(size, min(int(buffer.size * _GROWTH), self.device.limits.binding_bytes))

    def _reserve(self, plan: Plan) -> None:
        for slot, size in enumerate(plan.slot_bytes):
            if slot == len(self._slots):
                self._slots.append(self.device.buffer(size))
            elif self._slots[slot].size < size:
                self._forget_bindings()
                self._slots[slot] = self.device.buffer(self._grown(self._slots[slot], size))
        if plan.program.status and not self._status:
            self._status = self.device.buffer(STATUS_BYTES)

    def _memory(self, program: Program, buffer: Buffer) -> wgpu.GPUBuffer:
        if buffer is program.status:
            assert self._status
            return self._status
        return self._constants[buffer] if buffer.read else self._slots[program.slots[buffer]]

    def _bind(self, plan: Plan, loaded: Loaded) -> None:
        """Whole buffers are bound, so that a new shape needs only new uniforms and grids. Checks need exact sizes."""
        program, groups = plan.program, []
        offsets = program.uniform_offsets
        for dispatch, pipeline, start, stop in zip(program.dispatches, loaded.pipelines, offsets, offsets[1:]):
            resources = [{"buffer": loaded.uniforms, "offset": start, "size": stop - start}]
            for binding in dispatch.bindings:
                memory = self._memory(program, binding.buffer)
                used = padded(plan.size(binding.buffer.nbytes)) if self._strays else memory.size
                offset, size = binding.window or (0, min(used, self.device.limits.binding_bytes))
                resources.append({"buffer": memory, "offset": offset, "size": size})
            if self._strays:
                resources.append({"buffer": self._strays, "offset": 0, "size": self._strays.size})
            entries = [{"binding": index, "resource": resource} for index, resource in enumerate(resources)]
            groups.append(self.device.handle.create_bind_group(layout=pipeline.layout, entries=entries))
        loaded.groups = groups

    def _make_ready(self, plan: Plan) -> Loaded:
        loaded = self._load(plan.program)
        if loaded.written is not plan.uniforms or not loaded.groups:
            self._reserve(plan)
            if self._strays:
                self._forget_bindings()
            if not loaded.groups:
                self._bind(plan, loaded)
            self.device.write(loaded.uniforms, plan.uniforms.view(np.uint8))
            loaded.written = plan.uniforms
        return loaded

    def _as_stored(self, piece: Piece) -> dict[Buffer, np.ndarray | GpuArray]:
        stored = {}
        for name, buffer in piece.plan.program.inputs.items():
            value = piece.inputs[name]
            is_resident = isinstance(value, GpuArray) and value.device is self.device
            stored[buffer] = value if is_resident else dtypes.to_storage(np.asarray(value))
        return stored

    def _upload(self, program: Program, inputs: dict[Buffer, np.ndarray | GpuArray]) -> None:
        for buffer, value in inputs.items():
            if isinstance(value, GpuArray):
                value.copy_to(self._memory(program, buffer))
            else:
                self.device.write(self._memory(program, buffer), value)

    def stage(self, piece: Piece) -> Loaded:
        """Put everything that a plan reads on the device."""
        loaded = self._make_ready(piece.plan)
        self._upload(piece.plan.program, self._as_stored(piece))
        return loaded

    def _readback(self, index: int, size: int) -> wgpu.GPUBuffer:
        old = self._readbacks.get(index)
        if old is None or old.size < size:
            for loaded in self._loaded.values():
                loaded.pieces.pop(index, None)
            self._readbacks[index] = self.device.buffer(self._grown(old, size) if old else size, READBACK)
        return self._readbacks[index]

    def _prepare(self, plan: Plan, loaded: Loaded, index: int, resident: bool) -> Prepared:
        """Commands that were encoded for a similar shape are kept, so a stream of new lengths finds them ready."""
        program, known = plan.program, loaded.pieces.get(index)
        if known and resident == bool(known.recording.offsets):
            known = None  # it reads back where this run keeps its outputs on the device, or the reverse
        if known and known.uniforms is plan.uniforms:
            return known
        extents = Extents(plan.workgroups, []) if resident else Extents.of(plan)
        if self._strays:  # as a stream of similar shapes would launch them
            extents = extents._replace(workgroups=[count + 2 for count in extents.workgroups])
        if known:
            extents = known.recording.extents.widened(extents)
            if extents == known.recording.extents:
                known.uniforms = plan.uniforms
                return known
        outputs = [] if resident else [self._memory(program, output.buffer) for output in program.outputs.values()]
        readback = self._readback(index, STATUS_BYTES + sum(extents.output_bytes))
        status = self._status if program.status else None
        recording = Recording(extents, loaded.pipelines, loaded.groups, outputs, status, readback)
        loaded.pieces[index] = Prepared(plan.uniforms, recording)
        return loaded.pieces[index]

    def _submit(self, piece: Piece, index: int, resident: bool) -> Prepared:
        """wgpu never frees a finished command buffer that is not submitted, so it is finished only now."""
        inputs = self._as_stored(piece)
        prepared = self._prepare(piece.plan, self._make_ready(piece.plan), index, resident)
        encoder, prepared.encoder = prepared.encoder or prepared.recording.encode(self.device.handle), None
        is_long = sum(value.size for value in inputs.values() if isinstance(value, np.ndarray)) >= _LONG_UPLOAD
        finished = self.device.start(encoder.finish) if is_long else encoder.finish
        self._upload(piece.plan.program, inputs)
        self.device.queue.submit([finished()])
        return prepared

    def run(self, pieces: Sequence[Piece], resident: bool = False) -> dict[str, Any]:
        """Outputs of several pieces are joined along their first axis. `resident` leaves them on the device."""
        device, waiting = self.device, None
        try:
            with device.exclusive, gpu_faults():
                submitted = [self._submit(piece, index, resident) for index, piece in enumerate(pieces)]
                plans = [piece.plan for piece in pieces]
                if self._strays:
                    kernels = [dispatch.kernel for dispatch in plans[0].program.dispatches]
                    assert_no_strays(device.queue, self._strays, kernels)
                results = self._keep(plans[0]) if resident else self._allocate_results(plans)
                # The next run is encoded while the GPU works on this one.
                for prepared in submitted:
                    prepared.encoder = prepared.recording.encode(device.handle)
                done = dict.fromkeys(results, 0)
                for plan, prepared in zip(plans, submitted):
                    if plan.program.status or not resident:
                        waiting = prepared.recording.readback.map_async(wgpu.MapMode.READ)
                        waiting.sync_wait()
                        self._collect(plan, prepared.recording, results, done)
                return results
        except Declined:
            raise
        except BaseException:
            # An interrupted run may leave a buffer mapped, which the next submit would abort on.
            abandon(waiting)
            self.trim()
            raise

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

    def _collect(self, plan: Plan, recording: Recording, results: dict[str, Any], done: dict[str, int]) -> None:
        data = np.frombuffer(recording.readback.read_mapped(copy=False), np.uint8)
        gave_up = plan.program.status and data[0]
        regions = zip(plan.program.outputs.items(), recording.offsets, recording.extents.output_bytes)
        for (name, output), offset, size in regions:
            count = prod(plan.output_shapes[name])
            values = dtypes.from_storage(data[offset : offset + size], output.dtype, count)
            self.device.copy(results[name].reshape(-1)[done[name] : done[name] + count], values)
            done[name] += count
        recording.readback.unmap()
        if gave_up:
            raise Declined("an index is out of range, or an int64 result does not fit the 32-bit integers of WGSL")
