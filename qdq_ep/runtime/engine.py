"""A model made ready to run: its claims, its islands, and what happens when the GPU cannot or should not take one."""

import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from ..cpu.island import CpuIsland, Oracle
from ..cpu.ort import safe_options
from ..errors import Declined, FallbackWarning, GpuFault, InputError
from ..gpu.adapters import Adapter, check_process, find_adapter, open_device
from ..gpu.device import Device
from ..gpu.resident import GpuArray
from ..graph.graph import Graph
from ..graph.partition import Island, partition
from ..ops.claims import PLACEMENTS, Claims
from . import cost
from .feeds import check_feed
from .gpu_island import GpuIsland, Run

_REMEMBERED_SHAPES = 1024


@dataclass
class Settings:
    placement: str = "auto"
    adapter: int | str | None = None
    options: onnxruntime.SessionOptions | None = None
    providers: Sequence[Any] = ()  # onnxruntime's, for the CPU islands
    cpu_only: str | None = None  # a reason to leave the GPU alone


class Executed(NamedTuple):
    """What an island did in a run."""

    island: Island
    run: Run | None  # None on the CPU
    reason: str | None  # why an island that was claimed ran on the CPU


@dataclass
class Route:
    """The islands for one set of input shapes, once `auto` has given some back to the CPU."""

    islands: list[Island]
    declined: dict[ir.Node, str] = field(default_factory=dict)
    is_settled: bool = False


@functools.cache
def say_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=5)


class Engine:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        if settings.placement not in PLACEMENTS:
            raise InputError(f"placement is {settings.placement!r}, not one of {', '.join(PLACEMENTS)}")
        self.graph, self.settings = graph, settings
        self.oracle = Oracle(graph)
        self.inputs = {str(value.name): value for value in graph.inputs}
        self.adapter: Adapter | None = None
        self.device: Device | None = None
        self.claims: Claims | None = None
        self.cpu_reason = settings.cpu_only or self._open_device()
        self._options = safe_options(settings.options)
        self._lock = threading.Lock()
        self._on_cpu: dict[Island, CpuIsland] = {}
        self._on_gpu: dict[Island, GpuIsland] = {}
        self._faults: dict[Island, str] = {}
        self._routes: dict[tuple, Route] = {}
        self._partitions: dict[frozenset[ir.Node], list[Island]] = {}
        if self.device:
            graph.fold_constants(self.oracle, keep_weights=settings.placement != "qdq")
            self.claims = Claims(graph, settings.placement)
        islands = self.claims.islands() if self.claims else partition(graph, (), units=False, keep_cpu_units=False)
        self.route = Route(islands, is_settled=settings.placement != "auto" or not any(i.on_gpu for i in islands))
        self.latest: tuple[Route, list[Executed]] | None = None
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
                return None
            except GpuFault as fault:
                reason = f"{self.adapter} cannot be opened: {fault}"
        say_once(f"qdq_ep runs everything on the CPU: {reason}")
        return reason

    def cpu_island(self, island: Island) -> CpuIsland:
        with self._lock:
            if island not in self._on_cpu:
                self._on_cpu[island] = CpuIsland(
                    self.graph, island.nodes, island.outputs, self._options, self.settings.providers
                )
            return self._on_cpu[island]

    def gpu_island(self, island: Island) -> GpuIsland:
        assert self.device
        check_process(self.device.process)
        with self._lock:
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
        values = check_feed(self.inputs, feed)
        route = self.route
        if not route.is_settled:
            shapes = tuple(getattr(value, "shape", None) for value in values.values())
            route = self._routes.get(shapes, route)
        executed = [
            self.run_island(island, values, run_options, resident, not route.is_settled) for island in route.islands
        ]
        self.latest = route, executed
        if not route.is_settled:
            self._settle(shapes, executed)
        return [self._owned(value, values) for value in self.graph.outputs]

    def _owned(self, value: ir.Value, values: Mapping[ir.Value, Any]) -> Any:
        """Outputs belong to the caller, so an input or a constant that is an output too is copied."""
        result = values[value] if value in values else self.graph.constant(value)
        is_borrowed = value not in values or value.producer() is None
        return np.array(result) if is_borrowed and isinstance(result, np.ndarray) else result

    def run_island(
        self, island: Island, values: dict[ir.Value, Any], run_options: onnxruntime.RunOptions | None = None,
        resident: bool = False, weigh: bool = False,
    ) -> Executed:  # fmt: skip
        """Adds the island's outputs to `values`. With `weigh`, it goes to the GPU only if that should be faster."""
        reason = self._faults.get(island)
        if island.on_gpu and not reason:
            try:
                on_gpu = self.gpu_island(island)
                run = on_gpu.prepare({str(value.name): values[value] for value in island.inputs}, whole=resident)
                if weigh:
                    cost.require_gain(on_gpu, run)
                results = on_gpu.run(run, resident)
                values.update((value, results[str(value.name)]) for value in island.outputs)
                return Executed(island, run, None)
            except Declined as declined:
                reason = str(declined)
            except GpuFault as fault:
                reason = self._give_up(island, fault)
        inputs = {v: np.asarray(x) if isinstance(x := values[v], GpuArray) else x for v in island.inputs}
        values.update(zip(island.outputs, self.cpu_island(island).run(inputs, run_options)))
        return Executed(island, None, reason)

    def _give_up(self, island: Island, fault: GpuFault) -> str:
        with self._lock:
            is_first = not self._faults
            reason = self._faults[island] = f"the GPU failed: {fault}"
            self._on_gpu.pop(island, None)
        if is_first:
            warnings.warn(f"qdq_ep moves work to the CPU: {reason}", FallbackWarning, stacklevel=5)
        return reason

    def _settle(self, shapes: tuple, executed: list[Executed]) -> None:
        """Join what `auto` gave back with the CPU islands around it, so that onnxruntime can fuse across them."""
        assert self.claims
        declined = {node: step.reason for step in executed if step.reason for node in step.island.nodes}
        for step in executed:
            for node in step.island.nodes if step.run else ():
                declined.pop(node, None)
        with self._lock:
            key = frozenset(declined)
            if key not in self._partitions:
                self._partitions[key] = self.claims.islands(key) if key else self.route.islands
            if len(self._routes) >= _REMEMBERED_SHAPES:
                del self._routes[next(iter(self._routes))]
            self._routes[shapes] = Route(self._partitions[key], declined, is_settled=True)
