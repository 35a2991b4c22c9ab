"""An island on the GPU: finds or traces the program for each shape, and cuts large batches into pieces."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from ..compiler.program import Plan
from ..errors import Declined
from ..gpu.adapters import check_process
from ..gpu.calibration import calibration
from ..gpu.device import Device
from ..gpu.runner import Piece, Runner
from ..graph.graph import Evaluate, Graph
from ..graph.partition import Island
from ..lowering.traced import Traced
from ..lowering.tracer import Lowering

Shapes = Mapping[str, tuple[int, ...]]

_CACHED_PROGRAMS = 32
_CACHED_PLANS = 512
# A piece's upload overlaps with the computing of the one before. But small pieces leave the GPU idle, and each costs
# the host an encoding, so cutting pays only where computing takes much longer than uploading.
_OPERATIONS_PER_BYTE = 4000
_PIECE_BYTES = 16 << 20
_MOST_OVERLAPPED_PIECES = 4


class Planned(NamedTuple):
    traced: Traced
    plan: Plan


class Run(NamedTuple):
    """How an island runs on some inputs."""

    traced: Traced
    pieces: list[Piece]


def _overlapped_pieces(plan: Plan, inputs: list[Any]) -> int:
    upload = sum(array.nbytes for array in inputs if isinstance(array, np.ndarray))
    count = min(upload // _PIECE_BYTES, _MOST_OVERLAPPED_PIECES)
    return count if count > 1 and plan.operations >= _OPERATIONS_PER_BYTE * upload else 1


class GpuIsland:
    def __init__(self, graph: Graph, island: Island, evaluate: Evaluate, device: Device, fuse: bool = True) -> None:
        self.island, self.device = island, device
        values = (value for node in island.nodes for value in (*graph.reads[node], *node.outputs))
        ieee_half = any(value.dtype == DataType.FLOAT16 for value in values) and calibration(device).has_ieee_half
        self.lowering = Lowering(graph, island, evaluate, device.limits._replace(ieee_half=ieee_half), fuse)
        self.runner = Runner(device)
        self.lock = threading.RLock()
        self._programs: list[Traced] = []
        self._plans: OrderedDict[tuple, Planned | str] = OrderedDict()

    def _plan(self, inputs: Mapping[str, Any]) -> Planned:
        shapes = {name: getattr(value, "shape", ()) for name, value in inputs.items()}
        key = tuple(shapes.values())
        found = self._plans.get(key)
        if found is None or (isinstance(found, Planned) and not found.traced.holds_for(inputs)):
            try:
                found = self._find_program(inputs, shapes)
            except Declined as reason:
                if self.lowering.reads_values:
                    raise
                found = str(reason)
            self._plans[key] = found
            if len(self._plans) > _CACHED_PLANS:
                self._plans.popitem(last=False)
        if isinstance(found, str):
            raise Declined(found)
        return found

    def _find_program(self, inputs: Mapping[str, Any], shapes: Shapes) -> Planned:
        for traced in reversed(self._programs):
            if (plan := traced.plan(shapes)) and traced.holds_for(inputs):
                return Planned(traced, plan)
        traced = self.lowering.trace(inputs)
        self._programs.append(traced)
        if len(self._programs) > _CACHED_PROGRAMS:
            oldest = self._programs.pop(0)
            self._plans = OrderedDict(
                (key, found)
                for key, found in self._plans.items()
                if isinstance(found, str) or found.traced is not oldest
            )
        plan = traced.plan(shapes)
        assert plan
        return Planned(traced, plan)

    def _cut(self, inputs: Mapping[str, Any], batched: frozenset[str], rows: int) -> Run | None:
        """None unless every piece fits the adapter and keeps its rows apart."""
        arrays = {name: np.asarray(inputs[name]) for name in batched}
        starts = range(0, len(arrays[min(batched)]), rows)
        parts = [{**inputs, **{name: array[at : at + rows] for name, array in arrays.items()}} for at in starts]
        planned = [self._plan(part) for part in parts]
        if any(traced.oversize or traced.batched != batched for traced, _ in planned):
            return None
        return Run(planned[0].traced, [Piece(plan, part) for (_, plan), part in zip(planned, parts)])

    def prepare(self, inputs: Mapping[str, Any], whole: bool = False) -> Run:
        """Raises Declined if no kernel serves these shapes. `whole` cuts the batch only where it must."""
        with self.lock:
            traced, plan = self._plan(inputs)
            batch = rows = inputs[min(traced.batched)].shape[0] if traced.batched else 1
            if not traced.oversize:
                count = 1 if whole or batch == 1 else _overlapped_pieces(plan, [inputs[n] for n in traced.batched])
                cut = self._cut(inputs, traced.batched, -(-batch // count)) if count > 1 else None
                return cut or Run(traced, [Piece(plan, inputs)])
            while rows > 1:
                rows = -(-rows // 2)
                if cut := self._cut(inputs, traced.batched, rows):
                    return cut
            raise Declined("a tensor is larger than the adapter can bind, and cutting the batch does not help")

    def run(self, run: Run, resident: bool = False) -> dict[str, Any]:
        check_process(self.device.process)
        with self.lock:
            results = self.runner.run(run.pieces, resident and len(run.pieces) == 1)
        return results | {name: array.copy() for name, array in run.traced.host_outputs.items()}

    def trim(self) -> None:
        with self.lock:
            self.runner.trim()
