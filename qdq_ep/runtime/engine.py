"""A graph made ready to run: its claims, its islands, and what happens when the GPU cannot or should not take one."""

import copy
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from ..cpu.island import Oracle
from ..errors import AdapterError, Cause, ClosedError, Declined, GpuFault, InputError, Reason, warn
from ..gpu.device import check_process
from ..gpu.edges import Kept
from ..gpu.host_threads import PendingCodes
from ..gpu.interrupts import deferred_interrupts
from ..gpu.resident import GpuArray
from ..gpu.runner import NONE_KEPT
from ..graph.graph import Graph
from ..graph.partition import Island, Repetition, partition
from ..lowering.island import Setting
from . import cost
from .cpu_islands import CpuIslands
from .feeds import Feeds
from .gpu_island import GpuIsland, Run
from .placement import place
from .providers import PROVIDER
from .quantized_inputs import QuantizedInputs
from .recent import Recent
from .routes import Family, Route, Routes, Selection
from .settings import Settings

_HEAVY_BYTES = 64 << 20  # of weights
_MOST_REFUSALS = 64  # in one run; past that, such as for an empty batch, an island that has one more goes to the CPU


class Executed(NamedTuple):
    """What an island did in a run."""

    island: Island
    run: Run | None  # None on the CPU
    reason: Reason | None  # why an island that was claimed ran on the CPU


class Latest(NamedTuple):
    route: Route
    steps: list[Executed]
    refused: dict[ir.Node, Reason]  # the nodes that these inputs took out of their islands


@dataclass(slots=True)
class Request:
    """One run in progress."""

    values: dict[ir.Value, Any]  # each island adds its outputs
    run_options: onnxruntime.RunOptions | None = None
    kept: Kept = field(default_factory=dict)
    weighs: bool = False  # whether an island goes to the GPU only if that should be faster
    is_alone: bool = False  # whether there is just one island
    refused: dict[ir.Node, Reason] = field(default_factory=dict)


class Engine:
    def __init__(self, graph: Graph, settings: Settings, with_ifs: Engine | None = None) -> None:
        """`with_ifs` runs the model as it was before branches were chosen. It holds on the CPU what they can share."""
        self.graph, self.settings, self._with_ifs = graph, settings, with_ifs
        self.oracle = Oracle(graph)
        self.feeds = Feeds(graph.inputs)
        self.adapter, self.device, self.claims, self.cpu_reason = place(graph, settings, self.oracle)
        self.is_closed = False
        self.latest: Latest | None = None
        self._lock = threading.Lock()
        self._outputs = {str(value.name): value for value in graph.outputs}
        self._on_gpu: dict[Island, GpuIsland] = {}
        self._faults: dict[Island, Reason] = {}
        self._splits: dict[tuple[Island, ir.Node], tuple[list[Island], dict[ir.Node, Reason]]] = {}
        self._recent = Recent[Selection]()
        on_host, tabled = (self.claims.on_host, self.claims.tabled) if self.claims else ((), ())
        self.setting = Setting(graph, self.oracle, on_host, tabled, fuses=settings.placement != "qdq")
        self.islands = self.claims.islands() if self.claims else partition(graph, (), Repetition())
        splits_units = bool(self.claims) and settings.placement == "qdq"
        others = with_ifs.cpu_islands if with_ifs else None
        self.cpu_islands: CpuIslands = CpuIslands(graph, settings, splits_units, others)
        self._routes = self._open_routes()
        self.quantized_inputs = QuantizedInputs(graph, bool(self.claims) and settings.placement == "auto")
        # Outputs belong to the caller, so those that are inputs or constants too are copied.
        self._borrowed = {value for value in graph.outputs if value.producer() is None or graph.is_constant(value)}

    def open_cpu_islands(self) -> None:
        """Ahead of the first run, so that a fault of the model is found when it is opened."""
        for island in self.islands:
            if not island.on_gpu:
                self.cpu_islands.get(island, is_alone=len(self.islands) == 1).prepare({})

    def check_usable(self) -> None:
        if self.is_closed:
            raise ClosedError("the session is closed")
        if self.device:
            check_process(self.device.process)

    def gpu_island(self, island: Island) -> GpuIsland:
        assert self.device
        if found := self._on_gpu.get(island):
            return found
        check_process(self.device.process)
        with self._lock:
            self.check_usable()
            if island not in self._on_gpu:
                self._on_gpu[island] = GpuIsland(self.setting, island, self.device)
            return self._on_gpu[island]

    @property
    def gpu_islands(self) -> list[GpuIsland]:
        return list(self._on_gpu.values())

    def _open_routes(self) -> Routes:
        graph, settings = self.graph, self.settings
        claims = self.claims if settings.placement == "auto" else None
        # A profiler needs every session until its end.
        is_heavy = bool(claims) and not settings.profiler and graph.weight_bytes(graph.nodes) > _HEAVY_BYTES
        return Routes(graph, self.islands, claims, is_heavy, self.cpu_islands.keep_only)

    def _cool(self, idle: Selection) -> None:
        in_use = {island for selection in self._recent.items for island in selection.gpu_islands}
        for island in idle.gpu_islands - in_use:
            if on_gpu := self._on_gpu.get(island):
                on_gpu.trim()

    def outputs(self, names: Sequence[str] | None) -> Sequence[ir.Value]:
        return [self._outputs[name] for name in names] if names else self.graph.outputs

    def lasting_route(self, outputs: Sequence[ir.Value], feed: Mapping[str, Any]) -> Route | None:
        """The one that such inputs will always take. A heavy model's can change, and then closes its islands."""
        if self._routes.is_heavy:
            return None
        route = self._routes.find(self._routes.select(outputs), self.feeds.check(feed).values(), ())
        return route if route.is_settled else None

    def run(
        self, feed: Mapping[str, Any], names: Sequence[str] | None = None,
        run_options: onnxruntime.RunOptions | None = None, kept: Kept = NONE_KEPT,
    ) -> list[Any]:  # fmt: skip
        """The named outputs, or all. Those in `kept` stay on the GPU, if a GPU island makes them."""
        self.check_usable()
        routes, inputs = self._routes, self.feeds.check(feed).values()
        outputs = self.outputs(names)
        selection = routes.select(outputs)
        for idle in self._recent.use(selection):
            self._cool(idle)
        route = routes.find(selection, inputs, kept)
        if self._with_ifs and routes.is_heavy and not any(island.on_gpu for island in route.islands):
            self.cpu_islands.keep_only(())
            self.latest = Latest(route, [Executed(island, None, None) for island in route.islands], {})
            return self._with_ifs.run(feed, names, run_options, kept)
        values = dict(zip(self.graph.inputs, inputs))
        request = Request(values, run_options, kept, not route.is_settled, len(route.islands) == 1)
        steps: list[Executed] = []
        for island in route.islands:
            steps += self.run_island(island, request)
        self.latest = latest = Latest(route, steps, request.refused)
        if not route.is_settled:
            on_gpu = {node for step in steps if step.run for node in step.island.nodes}
            routes.settle(selection, Family.of(inputs, kept), _given_back(latest, on_gpu), on_gpu)
        return [self._borrow(value, request) if value in self._borrowed else values[value] for value in outputs]

    def _borrow(self, value: ir.Value, request: Request) -> Any:
        result = request.values[value] if value in request.values else self.graph.constant(value)
        if isinstance(result, GpuArray):
            return result.shared() if value.name in request.kept else np.asarray(result)
        return np.array(result) if isinstance(result, np.ndarray) else copy.deepcopy(result)

    def run_island(self, island: Island, request: Request) -> list[Executed]:
        """It runs in parts if the inputs rule out the kernel of some node."""
        pending, steps = [island], []
        while pending:
            part = pending.pop()
            step = self._try_the_gpu(part, request) if part.on_gpu else Executed(part, None, None)
            if step.reason and step.reason.node and len(request.refused) < _MOST_REFUSALS:
                parts, along = self._split(part, step.reason.node)
                request.refused |= {step.reason.node: step.reason, **along}
                request.is_alone &= len(parts) == 1
                pending += reversed(parts)
                continue
            if not step.run:
                self._run_on_cpu(part, request)
            steps.append(step)
        return steps

    def _run_on_cpu(self, island: Island, request: Request) -> None:
        values = request.values
        if quantizes_an_input(island, request.refused):
            values[island.outputs[0]] = self.quantized_inputs.pending(island.inputs[0], values[island.inputs[0]])
            return
        inputs = [np.asarray(x) if isinstance(x := values[v], GpuArray | PendingCodes) else x for v in island.inputs]
        values.update(zip(island.outputs, self.cpu_islands.run(island, inputs, request.run_options, request.is_alone)))

    def _split(self, island: Island, node: ir.Node) -> tuple[list[Island], dict[ir.Node, Reason]]:
        assert self.claims
        if (island, node) not in self._splits:
            self._splits[island, node] = self.claims.around(island, node)
        return self._splits[island, node]

    def _try_the_gpu(self, island: Island, request: Request) -> Executed:
        if self._faults and (reason := self._faults.get(island)):
            return Executed(island, None, reason)
        if request.run_options and request.run_options.terminate:
            raise InputError(f"{self.graph.label}: the run options' terminate flag is set")
        try:
            return Executed(island, self._run_on_gpu(island, request).without_inputs(), None)
        except Declined as declined:
            return Executed(island, None, declined.reason)
        except GpuFault as fault:
            return Executed(island, None, self._give_up(island, fault))

    def _run_on_gpu(self, island: Island, request: Request) -> Run:
        profiler, values = self.settings.profiler, request.values
        start = time.time_ns() if profiler else 0
        self.quantized_inputs.decline_large(island, values)
        on_gpu = self.gpu_island(island)
        inputs = {str(value.name): values[value] for value in island.inputs}
        run = on_gpu.prepare(inputs, bool(request.kept), request.kept)
        with deferred_interrupts():
            if request.weighs:
                cost.require_gain(on_gpu, run, request.kept)
            results = on_gpu.run(run, request.kept)
        values.update([(value, results[str(value.name)]) for value in island.outputs])
        if profiler:
            name = f"{self.graph.names[island.nodes[-1]]}_kernel_time"
            profiler.record(name, start, op_name="Island", provider=PROVIDER, nodes=len(island.nodes))
        return run

    def _give_up(self, island: Island, fault: GpuFault) -> Reason:
        reason = Reason(f"the GPU failed: {fault}", Cause.GPU_FAULT)
        if not self.settings.fallback:
            raise AdapterError(reason.text) from fault
        with self._lock:
            is_first = not self._faults
            self._faults[island] = reason
            self._on_gpu.pop(island, None)
        if is_first:
            warn(f"qdq_ep moves work to the CPU: {reason.text}")
        return reason

    def trim(self) -> None:
        """Free the activations, and keep the weights."""
        self.check_usable()
        for island in self.gpu_islands:
            island.trim()

    def close(self) -> None:
        if not self.is_closed:
            self.trim()
            with self._lock:
                self.is_closed = True
                self._on_gpu.clear()
                self.cpu_islands.keep_only(())
                self.setting.memory.clear()
                self.oracle.forget()
                self.graph.release()


def quantizes_an_input(island: Island, refused: Mapping[ir.Node, Reason]) -> bool:
    reason = refused.get(island.nodes[0]) if len(island.nodes) == 1 else None
    return reason is not None and reason.code is Cause.FEWER_BYTES


def _given_back(latest: Latest, on_gpu: Collection[ir.Node]) -> dict[ir.Node, Reason]:
    """What should stay on the CPU for inputs like these. What only their very values or sizes ruled out should not."""
    if not any(step.reason and step.reason.code in (Cause.SLOWER, Cause.GPU_FAULT) for step in latest.steps):
        return {}
    given_back = {node: step.reason for step in latest.steps if step.reason for node in step.island.nodes}
    return {node: reason for node, reason in given_back.items() if node not in on_gpu} | latest.refused
