"""An island on the GPU: finds or traces the program for each shape, and cuts large batches into pieces."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from ..errors import Declined
from ..gpu.adapters import check_process
from ..gpu.calibration import calibration
from ..gpu.device import Device
from ..gpu.runner import Piece, Runner
from ..graph.graph import Evaluate, Graph
from ..graph.partition import Island
from ..lower.program import Plan
from ..ops.lowering import Lowering, Traced

Shapes = Mapping[str, tuple[int, ...]]

_CACHED_PROGRAMS = 32
_CACHED_PLANS = 512
# A piece's upload overlaps with the computing of the one before. But small pieces leave the GPU idle, and each costs
# the host an encoding, so cutting pays only where computing takes much longer than uploading.
_OPERATIONS_PER_BYTE = 4000
_PIECE_BYTES = 8 << 20
_MOST_OVERLAPPED_PIECES = 4


class Planned(NamedTuple):
    traced: Traced
    plan: Plan


class Run(NamedTuple):
    """How an island runs on some inputs."""

    traced: Traced
    pieces: list[Piece]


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

    def prepare(self, inputs: Mapping[str, Any], whole: bool = False) -> Run:
        """Raises Declined if no kernel serves these shapes. `whole` cuts the batch only where it must."""
        with self.lock:
            traced, plan = self._plan(inputs)
            if not traced.oversize and (whole or not traced.batched):
                return Run(traced, [Piece(plan, inputs)])
            batch = inputs[min(traced.batched)].shape[0] if traced.batched else 1
            upload = sum(inputs[name].nbytes for name in traced.batched if isinstance(inputs[name], np.ndarray))
            overlaps = upload >= 2 * _PIECE_BYTES and plan.operations >= _OPERATIONS_PER_BYTE * upload
            count = max(1 + traced.oversize, min(upload // _PIECE_BYTES, _MOST_OVERLAPPED_PIECES) * overlaps)
            if count == 1 or (batch == 1 and not traced.oversize):
                return Run(traced, [Piece(plan, inputs)])
            rows = batch
            while rows > 1:
                rows = -(-batch // count)
                parts = [
                    {
                        name: np.asarray(x)[start : start + rows] if name in traced.batched else x
                        for name, x in inputs.items()
                    }
                    for start in range(0, batch, rows)
                ]
                planned = [self._plan(part) for part in parts]
                if not any(found.traced.oversize for found in planned):
                    return Run(planned[0].traced, [Piece(found.plan, part) for found, part in zip(planned, parts)])
                count *= 2
            raise Declined("a tensor is larger than the adapter can bind, and cutting the batch does not help")

    def run(self, run: Run, resident: bool = False) -> dict[str, Any]:
        check_process(self.device.process)
        with self.lock:
            results = self.runner.run(run.pieces, resident and len(run.pieces) == 1)
        return results | {name: array.copy() for name, array in run.traced.host_outputs.items()}

    def trim(self) -> None:
        with self.lock:
            self.runner.trim()
