"""A model made ready to run: its claims, its islands, and what happens when the GPU cannot or should not take one."""

import copy
import functools
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from ..cpu.island import CpuIsland, Oracle
from ..cpu.saturation import may_saturate
from ..errors import AdapterError, ClosedError, Declined, GpuFault, InputError, warn
from ..gpu.adapters import Adapter, check_process, find_adapter, open_device
from ..gpu.assumptions import broken_assumptions
from ..gpu.calibration import calibration
from ..gpu.device import Device
from ..gpu.interrupts import deferred_interrupts
from ..gpu.resident import GpuArray
from ..graph.graph import Graph, is_op
from ..graph.partition import Island, partition
from ..lowering.claims import PLACEMENTS, Claims
from ..ort.options import UNIT_FUSION, options_among, safe_options
from . import cost
from .feeds import Feeds
from .gpu_island import GpuIsland, Run
from .profiling import Profiler
from .providers import PROVIDER
from .routes import Route, Routes

_HEAVY_BYTES = 64 << 20  # of weights


@dataclass
class Settings:
    placement: str = "auto"
    adapter: int | str | None = None
    options: onnxruntime.SessionOptions | None = None
    providers: Sequence[Any] = ()  # onnxruntime's, for the CPU islands
    cpu_only: str | None = None  # a reason to leave the GPU alone
    disabled_optimizers: Collection[str] = ()
    fallback: bool = True  # whether work moves to the CPU when the GPU fails
    profiler: Profiler | None = None


class Executed(NamedTuple):
    """What an island did in a run."""

    island: Island
    run: Run | None  # None on the CPU
    reason: str | None  # why an island that was claimed ran on the CPU


@functools.cache
def say_once(message: str) -> None:
    warn(message)


def _keep_only(on_cpu: dict[Island, CpuIsland], route: Route) -> None:
    for island in {*on_cpu} - {replace(island, on_gpu=False) for island in route.islands}:
        on_cpu.pop(island, None)


class Engine:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        if settings.placement not in PLACEMENTS:
            raise InputError(f"placement is {settings.placement!r}, not one of {', '.join(PLACEMENTS)}")
        self.graph, self.settings = graph, settings
        self.oracle = Oracle(graph)
        self.inputs = {str(value.name): value for value in graph.inputs}
        self.adapter: Adapter | None = None
        self.device: Device | None = None
        self.cpu_reason = settings.cpu_only or self._open_device()
        self.is_closed = False
        self._feeds = Feeds(self.inputs)
        self._lock = threading.Lock()
        self._on_cpu: dict[Island, CpuIsland] = {}
        self._on_gpu: dict[Island, GpuIsland] = {}
        self._faults: dict[Island, str] = {}
        self.claims = self._claim(self.device) if self.device else None
        islands = self.claims.islands() if self.claims else partition(graph, (), units=False, keep_cpu_units=False)
        self.route = Route(islands, is_settled=settings.placement != "auto" or not any(i.on_gpu for i in islands))
        self._routes = None
        if self.claims and not self.route.is_settled:
            weights = sum(stored.nbytes for value in graph.users if (stored := graph.stored(value)) is not None)
            is_heavy = weights > _HEAVY_BYTES and not settings.profiler  # which needs every session until its end
            self._routes = Routes(self.route, self.claims, is_heavy, functools.partial(_keep_only, self._on_cpu))
        self.latest: tuple[Route, list[Executed]] | None = None
        # Outputs belong to the caller, so those that are inputs or constants too are copied.
        self._borrowed = [v for v in graph.outputs if v.producer() is None or graph.is_constant(v)]
        for island in islands:
            if not island.on_gpu:
                self.cpu_island(island).prepare({})

    def _open_device(self) -> str | None:
        """The reason to run everything on the CPU, if there is one."""
        self.adapter = find_adapter(self.settings.adapter)
        if self.adapter is None:
            reason = "no WebGPU adapter was found"
        elif self.adapter.is_software and self.settings.placement == "auto":
            reason = f"{self.adapter} is a software adapter, slower than the CPU; placement 'all' uses it anyway"
        else:
            try:
                self.device = open_device(self.adapter)
                if self.settings.placement == "auto":
                    calibration(self.device).prepare()
                return None
            except GpuFault as fault:
                reason = f"{self.adapter} cannot be opened: {fault}"
        return self._leave_the_gpu(reason)

    def _leave_the_gpu(self, reason: str) -> str:
        self.device = None
        say_once(f"qdq_ep runs everything on the CPU: {reason}")
        return reason

    def _claim(self, device: Device) -> Claims | None:
        """An adapter takes its known-answer test only once a model has work for it."""
        graph, placement = self.graph, self.settings.placement
        graph.fold_constants(self.oracle, keep_weights=placement != "qdq")
        claims = Claims(graph, placement)
        try:
            broken = broken_assumptions(device) if claims.claimed else None
        except GpuFault as fault:
            self.cpu_reason = self._leave_the_gpu(f"{self.adapter} cannot run its known-answer test: {fault}")
            return None
        return Claims(graph, placement, broken) if broken else claims

    def check_usable(self) -> None:
        if self.is_closed:
            raise ClosedError("the session is closed")
        if self.device:
            check_process(self.device.process)

    @functools.cached_property
    def _saturates(self) -> bool:
        return may_saturate(self.graph)

    def cpu_island(self, island: Island) -> CpuIsland:
        """One that `auto` gives back as it is shares its onnxruntime sessions with the island that it becomes."""
        key = replace(island, on_gpu=False) if island.on_gpu else island
        if found := self._on_cpu.get(key):
            return found
        with self._lock:
            self.check_usable()
            is_alone = {*island.outputs, *self._borrowed}.issuperset(self.graph.outputs) and all(
                value.producer() is None for value in island.inputs
            )
            if is_alone or self.settings.options:
                options = safe_options(self.settings.options, self._saturates)
            else:
                options = options_among(len(self._on_cpu), self._saturates, self._widens_weights(island))
            providers, disabled = self.settings.providers, self.settings.disabled_optimizers
            if self.claims and self.settings.placement == "qdq":  # no unit is left whole, and half a one is slower
                disabled = [*disabled, UNIT_FUSION]
            made = CpuIsland(self.graph, key.nodes, key.outputs, options, providers, disabled_optimizers=disabled)
            return self._on_cpu.setdefault(key, made)

    def _widens_weights(self, island: Island) -> bool:
        """Whether it dequantizes large weights for float work, which onnxruntime then does on every run."""
        graph, inside = self.graph, set(island.nodes)
        weights = [node for node in island.nodes if graph.is_weight(node) and graph.is_large(graph.reads[node][0])]
        readers = (user for node in weights for user in graph.users[node.outputs[0]] if user in inside)
        sources = (graph.reads[reader][0].producer() for reader in readers)
        return any(source not in inside or not is_op(source, "DequantizeLinear") for source in sources)

    def gpu_island(self, island: Island) -> GpuIsland:
        assert self.device
        check_process(self.device.process)
        with self._lock:
            self.check_usable()
            if island not in self._on_gpu:
                fuse = self.settings.placement != "qdq"
                self._on_gpu[island] = GpuIsland(self.graph, island, self.oracle, self.device, fuse)
            return self._on_gpu[island]

    @property
    def cpu_islands(self) -> list[CpuIsland]:
        return list(self._on_cpu.values())

    @property
    def gpu_islands(self) -> list[GpuIsland]:
        return list(self._on_gpu.values())

    def run(
        self, feed: Mapping[str, Any], run_options: onnxruntime.RunOptions | None = None, resident: bool = False
    ) -> list[Any]:
        """The graph's outputs. With `resident`, those that a GPU island makes stay on the GPU."""
        self.check_usable()
        values = self._feeds.check(feed)
        route = self.route
        if self._routes:
            shapes = tuple([getattr(values[value], "shape", None) for value in self.graph.inputs])
            route = self._routes.find(shapes)
        executed = [
            self.run_island(island, values, run_options, resident, not route.is_settled) for island in route.islands
        ]
        self.latest = route, executed
        if self._routes and not route.is_settled:
            given_back = {step.island: step.reason for step in executed if step.reason}
            self._routes.settle(shapes, given_back, [step.island for step in executed if step.run])
        for value in self._borrowed:
            result = values[value] if value in values else self.graph.constant(value)
            if isinstance(result, GpuArray):
                values[value] = result if resident else np.asarray(result)
            else:
                values[value] = np.array(result) if isinstance(result, np.ndarray) else copy.deepcopy(result)
        return [values[value] for value in self.graph.outputs]

    def run_island(
        self, island: Island, values: dict[ir.Value, Any], run_options: onnxruntime.RunOptions | None = None,
        resident: bool = False, weigh: bool = False,
    ) -> Executed:  # fmt: skip
        """Adds the island's outputs to `values`. With `weigh`, it goes to the GPU only if that should be faster."""
        reason = self._faults.get(island) if island.on_gpu else None
        if island.on_gpu and not reason:
            if run_options and run_options.terminate:
                raise InputError(f"{self.graph.label}: the run options' terminate flag is set")
            try:
                return Executed(island, self._run_on_gpu(island, values, resident, weigh), None)
            except Declined as declined:
                reason = str(declined)
            except GpuFault as fault:
                reason = self._give_up(island, fault)
        inputs = {v: np.asarray(x) if isinstance(x := values[v], GpuArray) else x for v in island.inputs}
        values.update(zip(island.outputs, self.cpu_island(island).run(inputs, run_options)))
        return Executed(island, None, reason)

    def _run_on_gpu(self, island: Island, values: dict[ir.Value, Any], resident: bool, weigh: bool) -> Run:
        profiler = self.settings.profiler
        start = time.time_ns() if profiler else 0
        on_gpu = self.gpu_island(island)
        run = on_gpu.prepare({str(value.name): values[value] for value in island.inputs}, whole=resident)
        with deferred_interrupts():
            if weigh:
                cost.require_gain(on_gpu, run)
            results = on_gpu.run(run, resident)
        values.update((value, results[str(value.name)]) for value in island.outputs)
        if profiler:
            name = f"{self.graph.names[island.nodes[-1]]}_kernel_time"
            profiler.record(name, start, op_name="Island", provider=PROVIDER, nodes=len(island.nodes))
        return run

    def _give_up(self, island: Island, fault: GpuFault) -> str:
        reason = f"the GPU failed: {fault}"
        if not self.settings.fallback:
            raise AdapterError(reason) from fault
        with self._lock:
            is_first = not self._faults
            self._faults[island] = reason
            self._on_gpu.pop(island, None)
        if is_first:
            warn(f"qdq_ep moves work to the CPU: {reason}")
        return reason

    def trim(self) -> None:
        """Free the activations, and keep the weights."""
        self.check_usable()
        for island in self.gpu_islands:
            island.trim()
        for step in self.latest[1] if self.latest else ():
            if step.run:  # `explain` needs its plans, but not its inputs, which may lie on the GPU
                step.run.pieces[:] = [piece._replace(inputs={}) for piece in step.run.pieces]

    def close(self) -> None:
        if not self.is_closed:
            self.trim()
            with self._lock:
                self.is_closed = True
                self._on_gpu.clear()
                self._on_cpu.clear()
                self.oracle = Oracle(self.graph)
                self.graph.release()
