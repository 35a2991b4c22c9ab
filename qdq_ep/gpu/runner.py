"""Runs the plans of one island: one set of commands, and at most one readback, for each piece of a run."""

import contextlib
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import wgpu

from ..compiler.buffers import STATUS, Buffer
from ..compiler.kernel import Dispatch, Kernel
from ..compiler.program import Plan, Program
from ..errors import Declined, GpuFault
from .checking import assert_no_strays
from .commands import STATUS_BYTES, Clear, Commands, Copy, Extents, Launch
from .device import UNIFORM, Device, Pipeline, padded
from .edges import Edges, Kept
from .implementations import Faults
from .interrupts import deferred_interrupts
from .memory import Memory, Placed
from .next_run import NextRun
from .outlets import MOST_HOST_BYTES, Outlet
from .readback import Readback
from .resident import WhileAlive

NONE_KEPT: Kept = MappingProxyType({})

_LONG_UPLOAD = 2 << 20  # bytes; from here on, it is worth finishing the commands on another thread meanwhile
_KEPT_COMMANDS = 16  # for each program
_KEPT_GROUPS = 4096


class Piece(NamedTuple):
    plan: Plan
    inputs: Mapping[str, Any]


@dataclass
class _Prepared:
    """Commands for a piece, and the memory through which the host meets them."""

    uniforms: np.ndarray  # stands for the latest plan that they served, which would keep its program alive
    extents: Extents
    commands: Commands
    staged: list[np.ndarray]  # where each upload is put; none if the queue writes them
    outlet: Outlet | None  # if the host waits for anything
    turn: int  # the outlet's, among those that are lent
    regions: dict[str, slice]  # of the outlet
    will_recur: bool  # whether they are likely to run again


@dataclass
class _Loaded:
    """A program's share of the device."""

    uniforms: wgpu.GPUBuffer
    written: np.ndarray | None = None  # what `uniforms` holds
    reserved: tuple[Buffer, ...] | None = None  # the buffers that lay elsewhere when slots were reserved for that
    groups: WhileAlive[wgpu.GPUBindGroup] = field(default_factory=lambda: WhileAlive(_KEPT_GROUPS))
    prepared: WhileAlive[_Prepared] = field(default_factory=lambda: WhileAlive(_KEPT_COMMANDS))


class Runner:
    """Not thread-safe: its owner runs one plan at a time."""

    def __init__(self, device: Device) -> None:
        self.device, self.memory = device, Memory(device)
        self._loaded: weakref.WeakKeyDictionary[Program, _Loaded] = weakref.WeakKeyDictionary()
        self._pipelines: weakref.WeakKeyDictionary[Dispatch, Pipeline] = weakref.WeakKeyDictionary()
        self._strays = device.buffer(4) if device.checks_bounds else None
        self._next_run = NextRun(device)
        self._finishes_slowly = device.is_threaded and not device.implementation.records_on_submit
        self._awaited: Outlet | None = None

    def trim(self) -> None:
        """Free everything but the weights."""
        self._drop_memory()
        if self.device.has_host_memory:  # which Dawn frees in the submit that follows a finished one
            with contextlib.suppress(GpuFault), deferred_interrupts(), Faults(self.device.implementation):
                self.device.wait()
                self.device.wait()

    def _drop_memory(self) -> None:
        self.memory.trim()
        self._forget_bindings()
        self._next_run.release()

    def _forget_bindings(self) -> None:
        for program, loaded in list(self._loaded.items()):
            self._loaded[program] = _Loaded(loaded.uniforms)

    def _compile(self, plan: Plan) -> list[Pipeline]:
        """New weights are uploaded while the driver compiles."""
        wanted = (*plan.dispatches, *(() if plan.program in self._loaded else plan.awaited()))
        new = [dispatch for dispatch in wanted if dispatch not in self._pipelines]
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

    def _bind(self, plan: Plan, loaded: _Loaded, placed: Placed, workgroups: list[int]) -> list[Launch]:
        return [
            Launch(pipeline.handle, self._group(plan, loaded, dispatch.kernel, pipeline, placed), count)
            for dispatch, pipeline, count in zip(plan.dispatches, self._compile(plan), workgroups)
        ]

    def stage(self, piece: Piece) -> list[Launch]:
        """Put everything that a plan reads on the device."""
        self._next_run.release()
        edges = Edges(self.device, self.memory, *piece, NONE_KEPT)
        launches = self._bind(piece.plan, self._load(piece.plan, edges.placed), edges.placed, piece.plan.workgroups)
        edges.upload()
        return launches

    def _prepare(self, plan: Plan, index: int, edges: Edges) -> _Prepared:
        """Commands that were encoded for a similar shape are kept, so a stream of new lengths finds them ready."""
        program, placed, kept, loaded = plan.program, edges.placed, edges.kept, self._load(plan, edges.placed)
        storages = [*placed.values(), *[array.storage for array in kept.values()]]
        # Staging memory is filled again by the next run, so only a run that waits for the GPU can use it.
        is_staged = (
            self.device.has_host_memory and len(kept) < len(program.outputs) and edges.upload_bytes <= MOST_HOST_BYTES
        )
        turn = self.memory.loans.free_turn()
        key = index, turn, plan.dispatches, is_staged, tuple(placed), *kept, *[s.serial for s in storages]
        known = loaded.prepared.get(key)
        if known:
            known.will_recur = True
            if known.uniforms is plan.uniforms:
                return known
        read_back = [name for name in program.outputs if name not in kept]
        copied = [name for name, x in kept.items() if placed.get(program.outputs[name].buffer) is not x.storage]
        extents = Extents.of(plan, [data.size for data in edges.uploads.values() if is_staged], read_back + copied)
        if self._strays:  # as a stream of similar shapes would launch them
            extents = extents._replace(workgroups=[count + 2 for count in extents.workgroups])
        if known:
            extents = known.extents.widened(extents)
            if extents == known.extents:
                known.uniforms = plan.uniforms
                return known

        staged, before = edges.staging(index, extents.input_bytes)
        sizes = dict(zip(read_back + copied, extents.output_bytes))
        offsets = list(itertools.accumulate((sizes[name] for name in read_back), initial=STATUS_BYTES))
        outlet = self.memory.outlet(index, turn, offsets[-1])
        places = [*((outlet.buffer, offset) for offset in offsets[:-1]), *((kept[n].storage.buffer, 0) for n in copied)]
        after = [
            Copy(self.memory.find(program, program.outputs[name].buffer, placed), 0, *place, size)
            for (name, size), place in zip(sizes.items(), places)
        ]
        clears = list(outlet.clears) if (waits := bool(read_back or program.has_status)) else []
        if program.has_status:
            status = self.memory.find(program, STATUS, placed)
            after.append(Copy(status, 0, outlet.buffer, 0, STATUS_BYTES))
            clears.insert(0, Clear(status, 0, status.size))
        with self.device.in_use():
            commands = Commands(
                self.device, self._bind(plan, loaded, placed, extents.workgroups), before, after, clears
            )
        regions = {name: slice(*ends) for name, ends in zip(read_back, itertools.pairwise(offsets))}
        recurs = bool(known) or not storages
        prepared = _Prepared(plan.uniforms, extents, commands, staged, outlet if waits else None, turn, regions, recurs)
        loaded.prepared.put(key, prepared, storages)
        return prepared

    def _may_repeat(self, plan: Plan, edges: Edges) -> bool:
        """Whether it can run once more for nothing: trusting no table, and on no memory of the caller's but caches."""
        only_updates = len(edges.placed) == len(edges.kept) == len(edges.updated)
        is_contained = only_updates and not (plan.program.tables or self._strays)
        return is_contained and edges.upload_bytes > 0  # an upload finds a lost device

    def _submit(self, prepared: _Prepared, edges: Edges, ready: list[wgpu.GPUCommandBuffer] | None) -> None:
        finished = ready.copy if ready else prepared.commands.take()
        if not ready and self._finishes_slowly and edges.upload_bytes >= _LONG_UPLOAD:
            finished = self.device.start(finished)
        edges.upload(prepared.staged)
        if prepared.outlet:
            prepared.outlet.arm()
        for part in finished():
            self.device.queue.submit([part])

    def _collect(self, plan: Plan, prepared: _Prepared, readback: Readback) -> list[wgpu.GPUCommandBuffer] | None:
        """Returns the next run's commands, if they were worth finishing during the wait."""
        if not (outlet := prepared.outlet):
            return None
        self._awaited = outlet
        outlet.request()
        ready = prepared.commands.take()() if self._next_run.is_likely and prepared.commands.is_prepared else None
        data = outlet.wait()
        readback.collect(plan, data, prepared.regions, outlet.lends and self.memory.loans.offer(prepared.turn, data))
        outlet.release()
        self._awaited = None
        return ready

    def _run(self, pieces: Sequence[Piece], kept: Kept, earlier: Edges | None) -> dict[str, Any]:
        device, plans, submitted, may_repeat = self.device, [piece.plan for piece in pieces], [], False
        if device.has_host_memory and self.memory.loans.predate_a_fork:
            self._drop_memory()
        for index, piece in enumerate(pieces):
            edges = earlier.refill(piece.inputs) if earlier else Edges(device, self.memory, *piece, kept)
            ready = None
            if self._finishes_slowly:
                may_repeat = len(pieces) == 1 and self._may_repeat(piece.plan, edges)
                ready = self._next_run.take(piece.plan if may_repeat else None, edges.updated)
            submitted.append(prepared := self._prepare(piece.plan, index, edges))
            if ready or prepared.commands.is_prepared:
                self._submit(prepared, edges, ready)
            else:
                with device.in_use():
                    self._submit(prepared, edges, ready)
        if self._strays:
            assert_no_strays(device.queue, self._strays, [d.kernel.spec.template for d in plans[0].dispatches])
        readback = Readback(device, plans, submitted[0].regions)
        for prepared in submitted:  # the next run is encoded while the GPU works on this one
            if prepared.will_recur:
                prepared.commands.prepare()
        for plan, prepared in zip(plans, submitted):
            ready = self._collect(plan, prepared, readback)
            if may_repeat:
                self._next_run.keep(ready, self.memory.find(plan.program, STATUS, {}) if edges.updated else None)
        return readback.results() | edges.kept

    def run(self, pieces: Sequence[Piece], kept: Kept = NONE_KEPT, earlier: Edges | None = None) -> dict[str, Any]:
        """Outputs of several pieces are joined along their first axis, so only those of a single one can be kept.

        With the edges of an `earlier` run that still hold, a decoder's step need not look at each of its caches.
        """
        if self.device.loss:
            raise GpuFault(self.device.loss)
        try:
            with self.device.exclusive, Faults(self.device.implementation):
                return self._run(pieces, kept if len(pieces) == 1 else NONE_KEPT, earlier)
        except Declined:
            raise
        except BaseException:
            # An interrupted run may leave a buffer mapped, which the next submit would abort on.
            if self._awaited:
                self._awaited.give_up()
            self._awaited = None
            self._drop_memory()
            raise
