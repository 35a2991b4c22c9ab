"""Runs the plans of one island: one submit, and at most one readback, for each piece of a run."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import wgpu

from .. import dtypes
from ..compiler.buffers import STATUS, Buffer, Temporary
from ..compiler.kernel import Dispatch, Kernel
from ..compiler.program import Plan, Program
from ..errors import Declined
from .checking import assert_no_strays
from .commands import STATUS_BYTES, Copy, Extents, Recording
from .device import UNIFORM, Device, Pipeline, gpu_faults, padded
from .memory import Memory, Placed
from .next_run import NextRun
from .readback import Readback
from .resident import GpuArray, Storage, WhileAlive, abandon

# The outputs that stay on the GPU, each with the array to write it into, if the caller has one.
Kept = Mapping[str, GpuArray | None]
NONE_KEPT: Kept = MappingProxyType({})

_LONG_UPLOAD = 2 << 20  # bytes; from here on, it is worth finishing the commands on another thread meanwhile
_KEPT_COMMANDS = 16  # for each program
_KEPT_GROUPS = 4096


class Piece(NamedTuple):
    plan: Plan
    inputs: Mapping[str, Any]


class _Edges(NamedTuple):
    """Where the inputs and outputs of one piece lie."""

    uploads: dict[Buffer, np.ndarray]
    placed: dict[Buffer, Storage]
    kept: dict[str, GpuArray]

    @property
    def upload_bytes(self) -> int:
        return sum([data.size for data in self.uploads.values()])


@dataclass
class _Commands:
    uniforms: np.ndarray  # stands for the latest plan that they served, which would keep its program alive
    extents: Extents
    recording: Recording
    readback: wgpu.GPUBuffer
    regions: dict[str, slice]  # of the readback
    will_recur: bool  # whether they are likely to run again
    encoder: wgpu.GPUCommandEncoder | None = None  # holds their next run


@dataclass
class _Loaded:
    """A program's share of the device."""

    uniforms: wgpu.GPUBuffer
    written: np.ndarray | None = None  # what `uniforms` holds
    reserved: tuple[Buffer, ...] | None = None  # the buffers that lay elsewhere when slots were reserved for that
    groups: WhileAlive[wgpu.GPUBindGroup] = field(default_factory=lambda: WhileAlive(_KEPT_GROUPS))
    commands: WhileAlive[_Commands] = field(default_factory=lambda: WhileAlive(_KEPT_COMMANDS))


class Staged(NamedTuple):
    """What each dispatch of a plan needs in order to be launched alone."""

    pipelines: list[Pipeline]
    groups: list[wgpu.GPUBindGroup]


class Runner:
    """Not thread-safe: its owner runs one plan at a time."""

    def __init__(self, device: Device) -> None:
        self.device, self.memory = device, Memory(device)
        self._loaded: weakref.WeakKeyDictionary[Program, _Loaded] = weakref.WeakKeyDictionary()
        self._pipelines: weakref.WeakKeyDictionary[Dispatch, Pipeline] = weakref.WeakKeyDictionary()
        self._tables: tuple[np.ndarray, dict[Buffer, np.ndarray]] | None = None
        self._strays = device.buffer(4) if device.checks_bounds else None
        self._next_run = NextRun(device)
        self._mapping: wgpu.GPUPromise | None = None  # of a readback, until it is done

    def trim(self) -> None:
        """Free everything but the weights."""
        self.memory.trim()
        self._tables = None
        self._forget_bindings()
        self._next_run.release()

    def _forget_bindings(self) -> None:
        for program, loaded in list(self._loaded.items()):
            self._loaded[program] = _Loaded(loaded.uniforms)

    def _tables_of(self, plan: Plan) -> dict[Buffer, np.ndarray]:
        """They may be as large as a tensor, so only the latest are kept."""
        if self._tables is None or self._tables[0] is not plan.uniforms:
            self._tables = plan.uniforms, plan.tables()
        return self._tables[1]

    def _edges(self, piece: Piece, kept: Kept) -> _Edges:
        plan, edges = piece.plan, _Edges({}, {}, {})
        for name, source in plan.program.inputs.items():
            value = piece.inputs[name]
            if isinstance(value, GpuArray) and value.device is self.device:
                edges.placed[source] = value.storage
            else:
                edges.uploads[source] = dtypes.to_storage(np.asarray(value))
        if plan.program.tables:
            edges.uploads.update(self._tables_of(plan))
        for name, (buffer, dtype, _) in plan.program.outputs.items() if kept else ():
            if name not in kept:
                continue
            shape, nbytes, array = plan.output_shapes[name], plan.size(buffer.nbytes), kept[name]
            is_alike = array and (array.device, array.element_type, array.shape) == (self.device, dtype, shape)
            if not array or not is_alike or array.storage.buffer.size < nbytes:
                array = self.memory.recyclers[name].array(dtype, shape, nbytes)
            array.on_host, edges.kept[name] = None, array
            if isinstance(buffer, Temporary):  # else no kernel writes it, and it is copied
                edges.placed.setdefault(buffer, array.storage)
        return edges

    def _compile(self, plan: Plan) -> list[Pipeline]:
        """New weights are uploaded while the driver compiles."""
        new = [dispatch for dispatch in plan.dispatches if dispatch not in self._pipelines]
        compiling = self.device.compile(new)
        if plan.program not in self._loaded:
            self.memory.constants.upload(plan.program.constants)
            self._loaded[plan.program] = _Loaded(self.device.buffer(plan.uniforms.nbytes, UNIFORM))
        self._pipelines.update({dispatch: wait() for dispatch, wait in zip(new, compiling)})
        return [self._pipelines[dispatch] for dispatch in plan.dispatches]

    def _load(self, plan: Plan, placed: Placed) -> _Loaded:
        if (loaded := self._loaded.get(plan.program)) is None:
            self._compile(plan)
            loaded = self._loaded[plan.program]
        if loaded.written is not plan.uniforms or loaded.reserved != tuple(placed):
            if self.memory.reserve(plan, placed) or self._strays:
                self._forget_bindings()
                loaded = self._loaded[plan.program]
            self.device.write(loaded.uniforms, plan.uniforms.view(np.uint8))
            loaded.written, loaded.reserved = plan.uniforms, tuple(placed)
        return loaded

    def _group(self, plan: Plan, loaded: _Loaded, kernel: Kernel, pipeline: Pipeline, placed: Placed) -> Any:
        """Whole buffers are bound, so that a new shape needs only new uniforms and grids. Checks need exact sizes."""
        uniforms, storages = plan.program.uniform_ranges[kernel], [placed.get(b.buffer) for b in kernel.bindings]
        key = uniforms.start, *[storage and storage.serial for storage in storages]
        if group := loaded.groups.get(key):
            return group
        resources = [{"buffer": loaded.uniforms, "offset": uniforms.start, "size": len(uniforms)}]
        for binding in kernel.bindings:
            memory = self.memory.find(plan.program, binding.buffer, placed)
            used = padded(plan.size(binding.buffer.nbytes)) if self._strays else memory.size
            offset, size = binding.window or (0, min(used, self.device.target.binding_bytes))
            resources.append({"buffer": memory, "offset": offset, "size": size})
        if self._strays:
            resources.append({"buffer": self._strays, "offset": 0, "size": self._strays.size})
        entries = [{"binding": index, "resource": resource} for index, resource in enumerate(resources)]
        group = self.device.handle.create_bind_group(layout=pipeline.layout, entries=entries)
        loaded.groups.put(key, group, filter(None, storages))
        return group

    def _bind(self, plan: Plan, loaded: _Loaded, placed: Placed) -> Staged:
        pipelines = self._compile(plan)
        pairs = zip(plan.dispatches, pipelines)
        return Staged(pipelines, [self._group(plan, loaded, d.kernel, pipeline, placed) for d, pipeline in pairs])

    def _upload(self, program: Program, edges: _Edges) -> None:
        for buffer, data in edges.uploads.items():
            self.device.write(self.memory.find(program, buffer, edges.placed), data)

    def stage(self, piece: Piece) -> Staged:
        """Put everything that a plan reads on the device."""
        self._next_run.release()
        edges = self._edges(piece, {})
        staged = self._bind(piece.plan, self._load(piece.plan, edges.placed), edges.placed)
        self._upload(piece.plan.program, edges)
        return staged

    def _commands(self, plan: Plan, index: int, edges: _Edges) -> _Commands:
        """Those that were encoded for a similar shape are kept, so a stream of new lengths finds them ready."""
        program, (_, placed, kept), loaded = plan.program, edges, self._load(plan, edges.placed)
        storages = [*placed.values(), *[array.storage for array in kept.values()]]
        key = index, plan.dispatches, tuple(placed), *kept, *[s.serial for s in storages]
        known = loaded.commands.get(key)
        if known:
            known.will_recur = True
            if known.uniforms is plan.uniforms:
                return known
        read_back = [name for name in program.outputs if name not in kept]
        copied = [name for name, x in kept.items() if placed.get(program.outputs[name].buffer) is not x.storage]
        extents = Extents.of(plan, read_back + copied)
        if self._strays:  # as a stream of similar shapes would launch them
            extents = extents._replace(workgroups=[count + 2 for count in extents.workgroups])
        if known:
            extents = known.extents.widened(extents)
            if extents == known.extents:
                known.uniforms = plan.uniforms
                return known

        sizes = dict(zip(read_back + copied, extents.output_bytes))
        offsets = list(itertools.accumulate((sizes[name] for name in read_back), initial=STATUS_BYTES))
        readback = self.memory.readback(index, offsets[-1])
        places = [*((readback, offset) for offset in offsets[:-1]), *((kept[n].storage.buffer, 0) for n in copied)]
        copies = [
            Copy(self.memory.find(program, program.outputs[name].buffer, placed), *place, size)
            for (name, size), place in zip(sizes.items(), places)
        ]
        status = self.memory.find(program, STATUS, placed) if program.has_status else None
        copies += [Copy(status, readback, 0, STATUS_BYTES)] if status else []
        recording = Recording(extents.workgroups, *self._bind(plan, loaded, placed), copies, status)
        regions = {name: slice(*ends) for name, ends in zip(read_back, itertools.pairwise(offsets))}
        commands = _Commands(plan.uniforms, extents, recording, readback, regions, bool(known) or not storages)
        loaded.commands.put(key, commands, storages)
        return commands

    def _may_repeat(self, plan: Plan, edges: _Edges) -> bool:
        """Whether it can run once more for nothing: on no memory of the caller's, and trusting no table in a slot."""
        is_contained = not (edges.placed or edges.kept or plan.program.tables or self._strays)
        return is_contained and self.device.is_threaded and edges.upload_bytes > 0  # an upload finds a lost device

    def _submit(self, plan: Plan, index: int, edges: _Edges, ready: wgpu.GPUCommandBuffer | None) -> _Commands:
        commands = self._commands(plan, index, edges)
        if ready:
            self._upload(plan.program, edges)
        else:
            encoder, commands.encoder = commands.encoder or commands.recording.encode(self.device.handle), None
            finished = self.device.start(encoder.finish) if edges.upload_bytes >= _LONG_UPLOAD else encoder.finish
            self._upload(plan.program, edges)
            ready = finished()
        self.device.queue.submit([ready])
        return commands

    def _wait_for(self, commands: _Commands) -> wgpu.GPUCommandBuffer | None:
        """Maps the readback. Returns the next run's commands, if they were worth finishing meanwhile."""
        self._mapping, ready = commands.readback.map_async(wgpu.MapMode.READ), None
        if commands.encoder and self._next_run.is_likely:
            ready, commands.encoder = commands.encoder.finish(), None
        self._mapping.sync_wait()
        self._mapping = None
        return ready

    def _run(self, pieces: Sequence[Piece], kept: Kept) -> dict[str, Any]:
        device, plans, submitted = self.device, [piece.plan for piece in pieces], []
        for index, piece in enumerate(pieces):
            edges = self._edges(piece, kept if len(pieces) == 1 else {})
            may_repeat = len(pieces) == 1 and self._may_repeat(piece.plan, edges)
            ready = self._next_run.take(piece.plan if may_repeat else None)
            submitted.append(self._submit(piece.plan, index, edges, ready))
        if self._strays:
            assert_no_strays(device.queue, self._strays, [d.kernel.spec.template for d in plans[0].dispatches])
        readback = Readback(device, plans, submitted[0].regions)
        for commands in submitted:  # the next run is encoded while the GPU works on this one
            if commands.will_recur:
                commands.encoder = commands.recording.encode(device.handle)
        for plan, commands in zip(plans, submitted):
            if plan.program.has_status or commands.regions:
                ready = self._wait_for(commands)
                readback.collect(plan, commands.readback, commands.regions)
                if may_repeat:
                    self._next_run.keep(ready)
        return readback.results() | edges.kept

    def run(self, pieces: Sequence[Piece], kept: Kept = NONE_KEPT) -> dict[str, Any]:
        """Outputs of several pieces are joined along their first axis, so only those of a single one can be kept."""
        try:
            with self.device.exclusive, gpu_faults():
                return self._run(pieces, kept)
        except Declined:
            raise
        except BaseException:
            # An interrupted run may leave a buffer mapped, which the next submit would abort on.
            abandon(self._mapping)
            self._mapping = None
            self.trim()
            raise
